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


class WrappedMethods:
    """Wraps the methods of instances, which works on any subclass and leaves the class alone."""

    def __init__(self) -> None:
        self._before: list[tuple[object, str, object]] = []

    def wrap(self, instance: object, name: str, wrapper: Callable[..., Any]) -> None:
        """Replace a method of `instance` by `wrapper`, which gets it as its first argument."""
        method = getattr(instance, name)

        @functools.wraps(method)
        def wrapped(*args: object, **kwargs: object) -> object:
            return wrapper(method, *args, **kwargs)

        self._before.append((instance, name, vars(instance).get(name)))
        vars(instance)[name] = wrapped

    def restore(self) -> None:
        while self._before:
            instance, name, before = self._before.pop()
            vars(instance).pop(name, None)
            if before is not None:
                vars(instance)[name] = before


def connect(model: nn.Module, terms: Any, teacher: Any, **options: Any) -> Connection:
    """Attach terms for a trainer, whose step may give the model other labels than it got."""
    check_keys(options, ("main_weight", "main_count", "measure_gradients"), "add_aux_losses")
    connection = Connection(model, terms, teacher, **options)
    connection.call_comes_first = True
    return connection


def begin_run(step: Step, global_step: int) -> None:
    """Set the step's count, unless a checkpoint has: the trainer's includes skipped steps."""
    step.drop()
    if not (global_step and (step.was_loaded or int(step.count))):
        step.set_count(global_step)


def first_batch(loader: Any, model: nn.Module) -> Any:
    """A batch of two examples. Iterating over the loader would move its random state."""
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
        if is_stream:
            return collate(list(itertools.islice(iter(data), 2)))
        return collate([data[index] for index in range(min(2, len(data)))])
