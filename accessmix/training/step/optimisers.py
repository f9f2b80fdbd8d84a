"""Tells each step of what the optimisers do, and finds the heads and steps that they miss."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.hooks import RemovableHandle

from accessmix.core.compat import torch_private, zero
from accessmix.core.compat.patch import AttributePatch, wrap
from accessmix.errors import AccessError, listed


class Follower(Protocol):
    def before_optimizer(self, optimizer: Optimizer, has_closure: bool) -> None: ...
    def after_optimizer(self, optimizer: Optimizer) -> None: ...
    def after_skipped(self, optimizer: Optimizer) -> None: ...


_followers: weakref.WeakValueDictionary[object, Any] = weakref.WeakValueDictionary()
"""In the order in which they came, which is the same on all ranks."""
_stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def follow(follower: Follower) -> Callable[[], object]:
    """The hooks stay while any follower lives, or until the function that is returned is called."""
    holder = object()
    _followers[holder] = follower
    _HOOKS.acquire(holder)
    return weakref.finalize(follower, _forget, holder)


def _forget(holder: object) -> None:
    _followers.pop(holder, None)
    _HOOKS.release(holder)


def _open_steps() -> int:
    """An optimiser may call another's step, or its base class's, and go on afterwards."""
    frame, depth = inspect.currentframe(), 0
    while frame is not None:
        code, frame = frame.f_code, frame.f_back
        depth += code.co_name == "wrapper" and code.co_filename == inspect.getfile(Optimizer)
    return depth


def _is_skipped(optimizer: Optimizer) -> bool:
    """A scaler calls a fused optimiser even after an overflow, and leaves the skipping to it."""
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


def refuse_heads_left_out(terms: nn.Module, optimizers: Iterable[Optimizer]) -> None:
    known = parameter_ids(optimizers)
    trained = {n: p for n, p in terms.named_parameters() if p.requires_grad}
    if left_out := [name for name, parameter in trained.items() if id(parameter) not in known]:
        raise _in_no_optimiser(left_out)


def _in_no_optimiser(names: list[str]) -> AccessError:
    return AccessError(
        f"The heads' parameters {listed(names)} are in no optimiser that steps with the model's, "
        "so they would never learn. Attach and materialize before you build the optimiser, or add "
        "aux.terms.parameters() to it. If they are meant to stay as they are, freeze them."
    )


class HeadsLeftOut:
    """Refuses a head that has a gradient at two steps of one optimiser, and has been in none.

    At the first of them, an optimiser of the head's own may be yet to come.
    """

    def __init__(self, terms: nn.Module) -> None:
        self._terms = terms
        self._held: set[int] = set()
        self._waiting: weakref.WeakKeyDictionary[Optimizer, list[str]] = weakref.WeakKeyDictionary()

    def check(self, optimizer: Optimizer, stepped: Iterable[Optimizer]) -> None:
        heads = {name: id(p) for name, p in self._terms.named_parameters() if p.grad is not None}
        if not self._held.issuperset(heads.values()):
            self._held |= parameter_ids(stepped)
        before = self._waiting.get(optimizer, [])
        now = self._waiting[optimizer] = [name for name in heads if heads[name] not in self._held]
        if left_out := [name for name in now if name in before]:
            raise _in_no_optimiser(left_out)


class UnseenSteps:
    """Refuses a run whose weights change while no optimiser is seen to step.

    One change is allowed, and so is one that is taken back, as sharpness-aware training makes both.
    """

    def __init__(self) -> None:
        self._samples: list[Tensor] = []

    def check(self, modules: list[nn.Module]) -> None:
        trained = [p for module in modules for p in module.parameters() if p.requires_grad]
        trained = [p for p in trained if not (nn.parameter.is_lazy(p) or p.is_meta)]
        spread = trained[:: max(len(trained) // 8, 1)]
        ends = [zero.local(p).flatten()[-64:].float() for p in spread]
        sample = torch.cat([each.to(ends[0].device) for each in ends]) if ends else torch.zeros(0)
        if not self._samples or (sample.shape, sample.device) != (
            self._samples[0].shape,
            self._samples[0].device,
        ):
            self._samples = [sample]
            return
        first, last = self._samples[0], self._samples[-1]
        from_first, from_last = torch.stack([sample.dist(first), sample.dist(last)]).tolist()
        if from_first <= 0.1 * from_last:
            self._samples = [sample]
        elif from_last > 0 and len(self._samples) == 1:
            self._samples.append(sample)
        elif from_last > 0:
            self._samples = []
            raise AccessError(
                "The model's weights change, but no torch optimiser that holds them has stepped, "
                "so schedules, moving averages and shares stand still. Call "
                "after_optimizer_step() on the terms after each update."
            )
