"""Hooks that tell followers of each optimiser step, also of one that a gradient scaler skips."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.hooks import RemovableHandle

from accessmix import torch_private
from accessmix.engines.patch import AttributePatch, wrap


class Follower(Protocol):
    def before_optimizer(self, optimizer: Optimizer, has_closure: bool) -> None: ...
    def after_optimizer(self, optimizer: Optimizer) -> None: ...
    def after_skipped(self, optimizer: Optimizer) -> None: ...


_followers: weakref.WeakValueDictionary[object, Any] = weakref.WeakValueDictionary()
"""The followers, in the order in which they came, which is the same on all ranks."""
_stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def follow(follower: Follower) -> Callable[[], object]:
    """Tell `follower` of each step while it lives, or until the returned function is called."""
    holder = object()
    _followers[holder] = follower
    _HOOKS.acquire(holder)
    return weakref.finalize(follower, _forget, holder)


def _forget(holder: object) -> None:
    _followers.pop(holder, None)
    _HOOKS.release(holder)


def _open_steps() -> int:
    """How many steps are under way. An optimiser may call another's, or its base's, and go on."""
    frame, depth = inspect.currentframe(), 0
    while frame is not None:
        code, frame = frame.f_code, frame.f_back
        depth += code.co_name == "wrapper" and code.co_filename == inspect.getfile(Optimizer)
    return depth


def _is_skipped(optimizer: Optimizer) -> bool:
    """Whether a fused optimiser skips this step. A scaler calls it even after an overflow."""
    return bool(getattr(optimizer, "found_inf", None))


@torch_private.eager_only
def _before(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if _open_steps() <= 1 and not _is_skipped(optimizer):
        has_closure = any(map(callable, [*args[1:], *kwargs.values()]))
        for follower in list(_followers.values()):
            follower.before_optimizer(optimizer, has_closure)


@torch_private.eager_only
def _after(optimizer: Optimizer, *_: object) -> None:
    if _open_steps() <= 1 and not _is_skipped(optimizer):
        _stepped.add(optimizer)
        for follower in list(_followers.values()):
            follower.after_optimizer(optimizer)


@torch_private.eager_only
def _scaler_step(step: Callable[..., Any], scaler: Any, optimizer: Any, *a: Any, **k: Any) -> Any:
    _stepped.clear()
    result = step(scaler, optimizer, *a, **k)
    if isinstance(optimizer, Optimizer) and not _stepped:
        for follower in list(_followers.values()):
            follower.after_skipped(optimizer)
    return result


class _Hooks(AttributePatch):
    _handles: tuple[RemovableHandle, ...] = ()

    def install(self) -> None:
        super().install()
        self._handles = self._handles or (
            register_optimizer_step_pre_hook(_before),
            register_optimizer_step_post_hook(_after),
        )

    def uninstall(self) -> None:
        super().uninstall()
        if not _open_steps():  # The garbage collector may call this in torch's loop over hooks.
            handles, self._handles = self._handles, ()
            for handle in handles:
                handle.remove()


_HOOKS = _Hooks(lambda: [wrap(torch.amp.GradScaler, "step", _scaler_step)])


def parameter_ids(optimizers: Iterable[Optimizer]) -> set[int]:
    return {id(p) for each in optimizers for group in each.param_groups for p in group["params"]}
