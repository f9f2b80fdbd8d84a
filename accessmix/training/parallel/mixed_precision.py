"""Keeps the terms' inputs from the casts of FSDP's mixed precision, which are for the model's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from accessmix import torch_private
from accessmix.core.sites import nested
from accessmix.training.terms.term import Batch

T = TypeVar("T")

UNCAST = "_accessmix_uncast"
"""The key under which `aux_inputs` holds itself a second time, to pass FSDP unseen."""


class Envelope(Generic[T]):
    """Hides a value from FSDP, which looks for tensors only in containers and dataclasses."""

    def __init__(self, value: T) -> None:
        self.value = value


def before_casts(call: Callable[..., object]) -> Callable[..., object]:
    """Wrap a `__call__` to hide inputs from the casts, as FSDP's hook runs before any other."""

    @torch_private.no_graph_of_its_own
    def __call__(self: Any, /, *args: object, **kwargs: Any) -> object:
        return call(self, *args, **self._with_uncast(args, kwargs))

    return __call__


def with_uncast_inputs(kwargs: dict[str, Any]) -> dict[str, Any]:
    given = kwargs.get("aux_inputs")
    if not isinstance(given, dict) or UNCAST in given:
        return kwargs
    return {**kwargs, "aux_inputs": {**given, UNCAST: Envelope(given)}}


def restored(given: Batch) -> Batch:
    """The inputs in the dtypes that they were given in, on the device to which FSDP moved them."""
    if UNCAST not in given:
        return given
    result = {key: value for key, value in given.items() if key != UNCAST}
    before = {leaf.key: leaf.tensor for leaf in nested.leaves(given[UNCAST].value)}
    for leaf in nested.leaves(result):
        original = before.get(leaf.key, leaf.tensor)
        if original.dtype != leaf.tensor.dtype:
            result = nested.replace(result, leaf.address, original.to(leaf.tensor.device))
    return result
