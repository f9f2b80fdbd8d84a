"""Hooks on tensors that may be views, and the aliases that the library makes."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import TensorWeakRef, WeakIdKeyDictionary

from accessmix import torch_private
from accessmix.engines.followed_views import FollowedView, FollowedViews
from accessmix.engines.patch import AttributePatch, Override, wrap
from accessmix.engines.tensor_hooks import GradientHook, add_hook, find_hook
from accessmix.torch_private import RUN_BACKWARD, base_of


class _Alias(NamedTuple):
    """What an alias, which the library has made, stands for."""

    source: Tensor
    version: int | None
    followed: weakref.ref[FollowedView] | None


_aliases = WeakIdKeyDictionary()  # Each alias's `_Alias`.
_aliases_of_views = WeakIdKeyDictionary()  # For a view of the model's, weak references to them.


_followed: dict[tuple[int, bool], FollowedViews] = {}  # By thread, and by whether they are traced.


def _key(thread: int | None = None) -> tuple[int, bool]:
    return (thread or threading.get_ident(), torch_private.in_autograd_trace())


def hook_on(tensor: Tensor, others: Sequence[Tensor] = ()) -> GradientHook:
    """The hook for the gradient of `tensor`. Uses of `others` don't count, if they share memory."""
    hook = find_hook(tensor)
    if hook is not None:
        return hook
    if not torch_private.is_view(tensor) or tensor.is_nested:
        return add_hook(tensor, GradientHook())
    return _follow(tensor, others).hook


def _follow(view: Tensor, others: Sequence[Tensor]) -> FollowedView:
    followed = FollowedView(view, [other for other in others if base_of(other) is base_of(view)])
    if (key := _key()) not in _followed:
        _followed[key] = FollowedViews()
    _followed[key].add(followed)
    return followed


def make_alias(tensor: Tensor) -> Tensor:
    """Another name for `tensor`, with a gradient of its own.

    It is a true view, so a change through either name reaches the other, in value and in gradient.
    """
    alias = with_attributes_of(tensor, tensor.view_as(tensor))
    followed = None
    if torch_private.in_autograd_trace() or not torch_private.in_shape_propagation():
        followed = _follow(alias, [tensor])
        followed.outer = _followed_alias(tensor)
    _aliases[alias] = _Alias(
        tensor, torch_private.version(tensor), None if followed is None else weakref.ref(followed)
    )
    if torch_private.is_view(own := alias_chain(tensor)[-1]):
        alive = [
            reference for reference in _aliases_of_views.get(own, []) if reference() is not None
        ]
        _aliases_of_views[own] = [*alive, TensorWeakRef(alias)]
    return alias


def _followed_alias(tensor: Tensor) -> FollowedView | None:
    alias: _Alias | None = _aliases.get(tensor)
    return alias.followed() if alias is not None and alias.followed is not None else None


def with_attributes_of(tensor: Tensor, twin: Tensor) -> Tensor:
    """Share the attributes that a model sets on a tensor. A subclass keeps its own state there."""
    if type(tensor) is type(twin) is Tensor:
        twin.__dict__ = tensor.__dict__
    return twin


def alias_chain(tensor: Tensor) -> list[Tensor]:
    """`tensor`, what it is an alias of, and so on. The last is the model's own tensor."""
    chain = [tensor]
    while (alias := _aliases.get(chain[-1])) is not None:
        chain.append(alias.source)
    return chain


def widest_alias(tensor: Tensor) -> Tensor:
    """Of the names behind `tensor`, the last through which its gradient flows."""
    while (alias := _aliases.get(tensor)) is not None:
        # After a change, the gradient of an alias goes to the base, past a source that is a view.
        if torch_private.is_view(alias.source) and torch_private.version(tensor) != alias.version:
            break
        tensor = alias.source
    return tensor


def bypassing_aliases(tensor: Tensor) -> list[Tensor]:
    """The other names of the same tensor of the model, whose gradients don't flow through it."""
    own = alias_chain(tensor)[-1]
    chain = [own, *(reference() for reference in _aliases_of_views.get(own, []))]
    return [name for name in chain if name is not None and widest_alias(name) is not tensor]


def after_call(alias: Tensor, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    """A module that was given `alias` has returned. What it did is clearer now than later."""
    followed = _followed_alias(alias)
    if followed is None:
        return
    base = base_of(alias)
    if torch_private.version(alias) == followed.version:
        followed.stays_in_module = not any(base_of(output) is base for output in outputs)
    elif sum(base_of(tensor) is base for tensor in inputs) == 1:
        followed.is_used_after_change = True  # The module had no other way to that memory.
    else:
        followed.sharers += [t for t in inputs if base_of(t) is base and t is not alias]
    if not followed.stays_in_module and (group := _followed.get(_key())) is not None:
        group.look_at(base)


def settle_all(thread: int | None = None) -> None:
    """Take a last look at a thread's views, and let go of them."""
    if _followed and (followed := _followed.pop(_key(thread), None)) is not None:
        for view in followed.take_all():
            if not torch_private.in_autograd_trace():
                view.stop_following()


def end_of_graph(inputs: list[object], outputs: list[object]) -> list[object]:
    """The last call in each compiled graph that has a gradient tap."""
    if torch_private.in_autograd_trace() and (followed := _followed.pop(_key(), None)) is not None:
        outputs = list(outputs)
        for view in followed.take_all():
            view.leave_graph([t for t in inputs if isinstance(t, Tensor)], outputs)
    return outputs


def _start_backward(run: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    if not torch_private.in_autograd_trace():
        settle_all()
        # The forward pass may have run on another thread, which may be in its next pass by now.
        for (_, is_traced), followed in list(_followed.items()):
            if not is_traced:
                followed.look()
    return run(*args, **kwargs)


def _overrides() -> list[Override]:
    if not hasattr(torch.autograd, RUN_BACKWARD):
        raise torch_private.missing(f"torch.autograd.{RUN_BACKWARD}", "A gradient at a site")
    return [wrap(torch.autograd, RUN_BACKWARD, _start_backward)]


patch = AttributePatch(_overrides)
