"""Where `attach` keeps its heads: in the model's `parameters()`, and out of its `state_dict()`."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeVar

from torch import nn

from accessmix.core.compat import torch_private
from accessmix.core.compat.module_classes import is_fully_sharded
from accessmix.core.sites.tree import ATTACHED_CHILD, Tree, only_holds_modules
from accessmix.errors import AccessError
from accessmix.training import conversion
from accessmix.training.bound_term import BoundTerms

T = TypeVar("T")
_WAYS_TO_CHILDREN = {"children", "named_children", "_modules"}
_RUN_INSIDE = "_accessmix_run_inside"


class AttachedTerms(BoundTerms, torch_private.FollowsConversions):
    """A child of the model. It holds nothing but the terms, so the model can still be copied."""

    on_conversion: weakref.WeakMethod[Callable[[conversion.Conversion], None]] | None = None
    was_loaded = False
    has_met_engine = False
    """Whether they have been checked against a DeepSpeed engine."""

    def __init__(self) -> None:
        super().__init__()
        self.register_load_state_dict_post_hook(_miss_no_heads)  # type: ignore[no-untyped-call]

    def state_dict(self, *args: Any, destination: Any = None, **kwargs: Any) -> Any:
        """A parent passes its own dict to be filled, and gets it back as it was."""
        return super().state_dict(*args, **kwargs) if destination is None else destination

    def conversion_of_own(self, function: conversion.Conversion) -> conversion.Conversion:
        # Accelerate moves a model to the meta device, and then loads what its state_dict holds.
        return conversion.keeping_values(function)

    @contextlib.contextmanager
    def converting(self, function: conversion.Conversion, recurse: bool) -> Iterator[None]:
        if recurse and self.on_conversion is not None and (follow := self.on_conversion()):
            follow(function)
        yield

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "on_conversion": None}  # type: ignore[no-untyped-call]

    def forward(self, *args: object, **kwargs: object) -> NoReturn:
        raise AccessError(
            "The model has called the heads of am.attach as if they were one of its layers, as it "
            "runs all of its children. Use WithAuxLosses for this model."
        )


def _miss_no_heads(module: nn.Module, keys: Any) -> None:
    keys.missing_keys[:] = [k for k in keys.missing_keys if ATTACHED_CHILD not in k.split(".")]


def _runs_all_children(module: nn.Module) -> bool:
    if isinstance(module, nn.Sequential) or only_holds_modules(module):
        return True
    code = getattr(type(module).forward, "__code__", None)
    return code is not None and not _WAYS_TO_CHILDREN.isdisjoint(code.co_names)


def way_to_host(root: nn.Module) -> list[nn.Module]:
    """The modules from the root down to the nearest one that doesn't mind a further child."""
    if any(ATTACHED_CHILD in torch_private.children(module) for module in root.modules()):
        raise AccessError(
            "Terms are attached to this model already. Call remove() on what attach or "
            "add_aux_losses returned, or give all terms to one call."
        )
    ways = [[root]]
    for way in ways:
        if not _runs_all_children(way[-1]):
            return way
        ways += [[*way, Tree(child).root] for child in reversed(list(way[-1].children()))]
    raise AccessError("The model is an empty container, so it has nothing to put a loss on.")


def inside_calls_of(modules: list[nn.Module], function: Callable[[], T]) -> T:
    """Run `function` as a further call of each sharded module, which gathers its parameters."""
    sharded = [module for module in modules if is_fully_sharded(module)]
    if not sharded:
        return function()
    from torch.distributed.fsdp import register_fsdp_forward_method

    # FSDP may cast what a call returns, so the result leaves by another way.
    results: list[T] = []
    vars(sharded[0])[_RUN_INSIDE] = lambda: results.append(inside_calls_of(sharded[1:], function))
    try:
        register_fsdp_forward_method(sharded[0], _RUN_INSIDE)
        getattr(sharded[0], _RUN_INSIDE)()
    finally:
        del vars(sharded[0])[_RUN_INSIDE]
    return results[0]
