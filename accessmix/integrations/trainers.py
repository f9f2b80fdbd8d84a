"""What the integrations with trainers share."""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.utils.data import IterableDataset

from accessmix.errors import AccessError, check_keys
from accessmix.model.probing import restoring_state
from accessmix.training.attached.connection import Connection
from accessmix.training.step.step import Step

OPTIONS = ("main_weight", "main_count", "measure_gradients")
"""The options of `attach`."""


class WrappedMethods:
    """Wraps the methods of instances, which works on any subclass and leaves the class alone."""

    def __init__(self) -> None:
        self._wrapped: list[tuple[object, str, Any]] = []

    def wrap(self, instance: object, name: str, wrapper: Callable[..., Any]) -> None:
        """Replace a method of `instance` by `wrapper`, which gets it as its first argument."""
        method, before = getattr(instance, name), vars(instance).get(name)

        def call(*args: object, **kwargs: object) -> object:
            if wrapped.is_restored:  # Another wrapper has come on top, and still calls this one.
                return method(*args, **kwargs)
            return wrapper(method, *args, **kwargs)

        wrapped: Any = functools.update_wrapper(call, method)
        # Lightning looks through only one wrapper for a step's signature.
        wrapped.__wrapped__ = method.__wrapped__ if hasattr(before, "is_restored") else method
        wrapped.is_restored, wrapped.before = False, before
        self._wrapped.append((instance, name, wrapped))
        vars(instance)[name] = wrapped

    def restore(self) -> None:
        while self._wrapped:
            instance, name, wrapped = self._wrapped.pop()
            wrapped.is_restored = True
            while getattr(vars(instance).get(name), "is_restored", False):
                if (before := vars(instance).pop(name).before) is not None:
                    vars(instance)[name] = before


def connect(model: nn.Module, terms: Any, teacher: Any, **options: Any) -> Connection:
    """Attach terms for a trainer, whose step may give the model other labels than it got."""
    check_keys(options, OPTIONS, "add_aux_losses")
    connection = Connection(model, terms, teacher, **options)
    connection.call_comes_first = True
    return connection


def begin_run(step: Step, global_step: int) -> None:
    """Set the step's count, unless a checkpoint has: the trainer's includes skipped steps."""
    step.drop()
    if not (global_step and (step.was_loaded or int(step.count))):
        step.set_count(global_step)


def first_batch(loader: Any, model: nn.Module, size: int | None = 2) -> Any:
    """A batch of the first examples. Iterating over the loader would move its random state.

    With no `size`, each item of the dataset is a batch.
    """
    # A stream, and a collator with a generator of its own, must go on as if nothing were taken.
    data, is_stream = loader.dataset, isinstance(loader.dataset, IterableDataset)
    try:
        data = copy.deepcopy(data) if is_stream else data
        collate = copy.deepcopy(loader.collate_fn, {id(each): each for each in model.modules()})
    except (TypeError, RuntimeError) as error:
        raise AccessError(
            f"The heads can't be sized on a copy of the data ({error}). Call aux.materialize."
        ) from None
    with restoring_state(nn.Identity()):
        items = iter(data) if is_stream else (data[index] for index in range(len(data)))
        return collate(next(items) if size is None else list(itertools.islice(items, size)))
