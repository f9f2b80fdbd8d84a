"""`attach`: auxiliary losses on a model that stays itself."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from torch import nn
from typing_extensions import Self

from accessmix.core.state import here
from accessmix.errors import AccessError, check_number
from accessmix.pickling import Pickled, upgrades
from accessmix.training.attached.child import AttachedTerms
from accessmix.training.attached.connection import Connection, take_out
from accessmix.training.attached.passes import Collection
from accessmix.training.front import Front
from accessmix.training.step.state import load_file, save_file
from accessmix.training.step.step import Step
from accessmix.training.terms.term import Batch, Count


def attach(
    model: nn.Module,
    terms: Mapping[str, Any] | None,
    teacher: Any = None,
    *,
    main_weight: float = 1.0,
    main_count: Count | None = None,
    measure_gradients: bool = False,
) -> Attachment:
    """Put auxiliary losses on `model`, whose class and output stay as they are.

    >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    >>> deep = am.Term("1", F.cross_entropy, head=nn.Linear(8, 2), inputs=["target"])
    >>> aux = am.attach(model, {"deep": deep})
    >>> x, y = torch.ones(3, 4), torch.tensor([0, 1, 0])
    >>> with aux.collect(target=y) as losses:
    ...     out = model(x)
    >>> losses.combine(F.cross_entropy(out, y)).backward()

    The heads join `model.parameters()` and `model.state_dict()`, so attach before you build the
    optimiser, wrap or shard the model, and after PEFT. The arguments are those of `WithAuxLosses`.
    """
    main_weight = check_number(main_weight, "main_weight")
    return Attachment(Connection(model, terms, teacher, main_weight, main_count, measure_gradients))


class Attachment(Pickled, Front):
    """The terms that `attach` put on a model. It is a `Stateful` for distributed checkpoints."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._step = connection, connection.step

    @property
    def terms(self) -> AttachedTerms:
        return self._connection.terms

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "teacher":
            self._step.evaluator.set_teacher(value)
        elif name == "main_weight":
            self._step.set_main_weight(value)
        else:
            super().__setattr__(name, value)

    @property
    def step(self) -> int:
        """The number of optimiser steps so far, which the schedules see."""
        return int(self._step.count)

    def collect(self, /, **given: Any) -> Collection:
        """A block that evaluates the model's passes in it. The terms' `inputs` name its keys."""
        return self._connection.collect(given)

    def give(self, /, **inputs: Any) -> None:
        """Hand the terms inputs that the step has computed, such as mixed labels.

        They take the place of the batch's keys, for the passes that follow in this micro-batch.
        """
        here.state.log.drain()  # Compiled code may not have reported the passes before.
        super().give(**inputs)

    def materialize(self, *args: Any, aux_inputs: Batch | None = None, **kwargs: Any) -> Self:
        """Make and size every head from one call of the model, and leave the model as it was.

        Call it before you build the optimiser, wrap the model or load a checkpoint.
        """
        self._connection.materialize(args, kwargs, aux_inputs or {})
        return self

    def predict(self, *args: Any, aux_inputs: Batch | None = None, **kwargs: Any) -> dict[str, Any]:
        """Call the model, and return what each term's head gives, by the term's name."""
        return self._connection.predict(args, kwargs, aux_inputs or {})

    def state_dict(self) -> dict[str, Any]:
        """The heads and the state of the terms, without the model.

        It may have to gather sharded heads, so call it on all ranks.
        """
        return self._connection.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> Any:
        """Load a `state_dict()`. Call it on all ranks: whole tensors are sharded like heads."""
        return self._connection.load_state_dict(state_dict, strict)

    def save(self, path: str | os.PathLike[str], write: bool = True) -> None:
        """Write `state_dict()` as safetensors. If the heads are sharded, call it on all ranks, with
        `write=False` on those that only give their shards.
        """
        save_file(self.state_dict(), path, write)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Read what `save` wrote, or the folder of a trainer's checkpoint."""
        try:
            self.load_state_dict(load_file(path))
        except AccessError:
            raise
        except RuntimeError as error:
            raise AccessError(
                f"{os.fspath(path)!r} was saved with other terms or teachers than these. {error}"
            ) from None

    def remove(self) -> None:
        """Take the heads out of the model. They stay in `terms`. Removing twice does nothing."""
        self._connection.remove()

    def __getstate__(self) -> dict[str, Any]:
        connection = self._connection
        own = {"model": connection.model, "child": connection.terms, "count": self._step.count}
        return {
            "arguments": {**self._step.arguments(), **own, "is_attached": connection.is_attached}
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(upgrades["Attachment"](state))
        if _is_whole(vars(self)["arguments"]["model"]):
            self.__getattr__("_step")

    def __getattr__(self, name: str) -> Any:
        """Attach a copy to its model. If the model holds the copy, that waits for first use."""
        state = vars(self)
        if name not in ("_connection", "_step") or "arguments" not in state:
            raise AttributeError(f"'Attachment' object has no attribute {name!r}")
        arguments = state["arguments"]
        state.clear()
        take_out(arguments["model"])
        Attachment.__init__(self, Connection(arguments["model"], *Step.written(arguments)))
        self._step.set_count(int(arguments["count"]))
        self._step.restore(arguments)
        self.terms.load_entries(arguments["child"].copied_entries)  # It may have been loaded since.
        if not arguments["is_attached"]:
            self.remove()
        return getattr(self, name)


def _is_whole(module: nn.Module) -> bool:
    """Whether `module` has been unpickled to its end."""
    return hasattr(module, "training") and all(map(_is_whole, module.children()))


def connection_of(aux: Attachment) -> Connection:
    """What `aux` is a front on, for an integration that has to keep it in a form that pickles."""
    return aux._connection
