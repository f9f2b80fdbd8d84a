"""FSDP's mixed precision casts a call's floats. It is meant for the model's, and not the terms'."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

from accessmix.core.compat import torch_private
from accessmix.core.sites import nested
from accessmix.training.term import Given

UNCAST = "_accessmix_uncast"
"""The key in `aux_inputs` under which they pass FSDP a second time, unseen."""


class _Unseen:
    def __init__(self, given: Given) -> None:
        self.given = given


def keeping_inputs(call: Callable[..., object]) -> Callable[..., object]:
    """Wrap a `__call__`. FSDP's hook runs before any other, so a hook would come too late."""

    @torch_private.no_graph_of_its_own
    def __call__(self: nn.Module, /, *args: object, **kwargs: Any) -> object:
        given = kwargs.get("aux_inputs")
        if isinstance(given, dict) and UNCAST not in given:
            kwargs["aux_inputs"] = {**given, UNCAST: _Unseen(given)}
        return call(self, *args, **kwargs)

    return __call__


def restored(given: Given) -> Given:
    """The inputs in the dtypes that they were given in, on the device to which FSDP moved them."""
    if UNCAST not in given:
        return given
    result = {key: value for key, value in given.items() if key != UNCAST}
    before = {leaf.key: leaf.tensor for leaf in nested.leaves(given[UNCAST].given)}
    for leaf in nested.leaves(result):
        original = before.get(leaf.key, leaf.tensor)
        if original.dtype != leaf.tensor.dtype:
            result = nested.replace(result, leaf.address, original.to(leaf.tensor.device))
    return result
