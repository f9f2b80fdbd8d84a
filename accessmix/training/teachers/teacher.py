"""`Teacher`: the declaration of a teacher, and reading one or several from a config."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from accessmix.errors import (
    AccessError,
    check_count,
    check_flag,
    check_keys,
    check_number,
    errors_start_with,
    misspelt,
)
from accessmix.nodes import instantiate_node, plain
from accessmix.pickling import Pickled

UNNAMED = ""
"""The name of a teacher that was given alone."""
TRAINERS = "trainer"
_KEYS = ("model", "inputs", "ema", "adapters", "dump", "mode", "ramp", "every")


class Teacher(Pickled):
    """A model that terms take inputs from, with options. Without any, pass the model itself.

    >>> noisy_student = am.Teacher(ema=0.999, inputs=["clean"])

    Args:
        model: The teacher. None stands for the student, which needs `ema` or `adapters=False`.
        inputs: Keys of the batch to call it with, in the place of the student's arguments. A dict
            from keyword to key passes them by name.
        ema: After each optimiser step, it keeps this part of its weights and takes the rest from
            the student's. If `model` is the student, a copy of it is made. With two numbers, it
            rises linearly from the first to the second.
        adapters: False runs the model with its adapters off, at no second copy of the weights. A
            name runs it with that adapter alone.
        dump: A folder that `dump_teacher` has written, which stands in for the model.
        mode: "train" runs it with dropout and the batch's statistics. Its buffers stay as they are.
        ramp: The number of updates over which `ema` rises.
        every: Update the average in one of this many steps.
    """

    dump: str | None = None
    mode = "eval"
    ramp: int | None = None
    every = 1

    def __init__(
        self,
        model: nn.Module | None = None,
        inputs: Sequence[str] | Mapping[str, str] | str | None = None,
        ema: float | Sequence[float] | None = None,
        adapters: bool | str = True,
        dump: str | os.PathLike[str] | None = None,
        *,
        mode: str = "eval",
        ramp: int | None = None,
        every: int = 1,
    ) -> None:
        if not (model is None or isinstance(model, nn.Module)):
            raise AccessError(f"A teacher's model must be an nn.Module, not {model!r}.")
        self.model = model
        self.inputs = _read_inputs(plain(inputs, "the teacher's inputs"))
        if mode not in ("eval", "train") or (mode == "train" and dump is not None):
            raise AccessError(f"mode must be 'eval', or 'train' for a model, not {mode!r}.")
        self.mode, self.every = mode, check_count(every, "every", least=1)
        self.ramp = None if ramp is None else check_count(ramp, "ramp", least=1)
        self.ema: Any = plain(ema, "ema")
        if isinstance(self.ema, tuple) != (ramp is not None) or (ema is None and self.every != 1):
            raise AccessError(
                "ramp goes with two decays, as in ema=[0.996, 1.0], ramp=1000, and every needs ema."
            )
        is_name = isinstance(adapters, str) and adapters != ""
        self.adapters = adapters if is_name else check_flag(adapters, "adapters")
        if self.ema is not None and self.adapters is not True:
            raise AccessError("With its adapters off a teacher doesn't change. Leave out ema.")
        if dump is not None:
            if not isinstance(dump, (str, os.PathLike)):
                raise AccessError(f"dump must be the path of a folder, not {dump!r}.")
            if model is not None or ema is not None or adapters is not True:
                raise AccessError(
                    "A dump stands in for the model. Leave out model, ema and adapters."
                )
            self.dump = os.path.abspath(os.path.expanduser(dump))

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "ema":
            if isinstance(value, (list, tuple)) and len(value) == 2 and self.ramp is not None:
                value = tuple(map(read_decay, value))
            elif isinstance(value, (list, tuple)):
                raise AccessError(
                    "A rising ema is two decays and a ramp: ema=[0.996, 1.0], ramp=1000."
                )
            elif value is not None:
                value = read_decay(value)
            if "ema" in vars(self) and (value is None) != (self.ema is None):
                raise AccessError("A teacher can't gain or lose its ema. Make a new am.Teacher.")
        super().__setattr__(name, value)

    def given_keys(self) -> list[str]:
        """The keys of the batch that the teacher reads."""
        inputs = self.inputs or []
        return list(inputs.values()) if isinstance(inputs, dict) else inputs


class View(Teacher):
    """A second pass of the model itself, with gradients. Its sites are named as a teacher's are.

    >>> two_views = {"code": am.View(inputs={"input_ids": "code_ids"})}

    Args:
        inputs: Keys of the batch to call the model with, as for `Teacher`. Without them, the pass
            is repeated, with other dropout.
    """

    def __init__(self, inputs: Sequence[str] | Mapping[str, str] | str | None = None) -> None:
        super().__init__(inputs=inputs)


def is_trainers(node: object) -> bool:
    """Whether `node` asks for the trainer's own teacher: as a word, or as the `model` of a dict."""
    model = node.get("model") if isinstance(node, Mapping) else node
    return isinstance(model, str) and model == TRAINERS


def read_decay(ema: object) -> float:
    decay = check_number(ema, "ema")
    if not 0 <= decay <= 1:
        raise AccessError(f"ema must be between 0 and 1, such as 0.999, not {decay}.")
    return decay


def _read_inputs(inputs: object) -> list[str] | dict[str, str] | None:
    inputs = [inputs] if isinstance(inputs, str) else inputs
    if inputs is None:
        return None
    if isinstance(inputs, (Mapping, Sequence)):
        keys = inputs.values() if isinstance(inputs, Mapping) else inputs
        if all(isinstance(key, str) for key in keys):
            return dict(inputs) if isinstance(inputs, Mapping) else list(inputs)
    raise AccessError(
        f"A teacher's inputs are a list of the batch's keys, or a dict of them, not {inputs!r}."
    )


def read_teachers(given: Any) -> dict[str, Teacher]:
    """Teachers by name, from None, one or a mapping. Each is a model, a `Teacher` or a node."""
    given = plain(given, "the teacher")
    if given is None:
        return {}
    if not isinstance(given, Mapping) or any(key in given for key in (*_KEYS, "_target_")):
        with errors_start_with("teacher"):
            return {UNNAMED: _read_teacher(given)}
    teachers = {}
    for name, node in given.items():
        if not (isinstance(name, str) and name.isidentifier()):
            raise AccessError(f"A teacher's name starts selectors, so it must be a word: {name!r}.")
        if not isinstance(node, (Mapping, nn.Module, Teacher)) and misspelt(name, _KEYS):
            check_keys([name], _KEYS, "the teacher")
        if node is not None:
            with errors_start_with(f"In the teacher {name!r}"):
                teachers[name] = _read_teacher(plain(node, "it"))
    return teachers


def _read_teacher(node: object) -> Teacher:
    if is_trainers(node):
        raise AccessError(
            f"{TRAINERS!r} is the teacher that a trainer of TRL holds, so only add_aux_losses for "
            "such a trainer can take it. Pass the model."
        )
    if isinstance(node, Mapping) and "_target_" in node:
        node = instantiate_node(node, "teacher")
    if isinstance(node, Teacher):
        return node
    if isinstance(node, nn.Module):
        return Teacher(node)
    if not isinstance(node, Mapping):
        raise AccessError(
            f"expected an nn.Module, an am.Teacher or its keys ({', '.join(_KEYS)}), not {node!r}."
        )
    check_keys(node, _KEYS, "the teacher")
    options = dict(node)
    if isinstance(options.get("model"), Mapping):
        options["model"] = instantiate_node(options["model"], "model")
    return Teacher(**options)
