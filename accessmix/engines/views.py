"""Hooks on tensors that may be views, and the aliases that the library makes.

Autograd keeps the history of a view's memory on the view's base. After a change in place, such as
`relu_` on the output of `nn.Linear`, the gradient flows through that change straight to the base,
and a hook on the view sees only the uses from before. A `FollowedView` finds such changes, and
tells its `ViewHook` where else to look.

torch has no callback for such a change. So a view is held from its site on, and looked at now and
then: at later sites, when backward starts, and when its scope closes. A look that finds no other
holder of the memory lets go of it.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.utils.weak import TensorWeakRef, WeakIdKeyDictionary

from accessmix import torch_private
from accessmix.engines.graphs import lasting_copy
from accessmix.engines.patch import AttributePatch, Override, wrap
from accessmix.engines.tensor_hooks import GradientHook, Listener, add_hook, find_hook
from accessmix.torch_private import RUN_BACKWARD, base_of

SHARED_MEMORY = (
    "its memory was changed in place while the model had another name for it, and the uses of the "
    "two can't be told apart. Select the site that the tensor comes from, or avoid that change"
)


class Region:
    """Where a view lies in its base, to read and write that part of the base's gradient."""

    def __init__(self, view: Tensor, base: Tensor) -> None:
        self.shape, self.strides = view.shape, view.stride()
        self.offset = view.storage_offset() - base.storage_offset()
        self.base_shape, self.base_strides = base.shape, base.stride()
        self.is_reshape = (
            view.numel() == base.numel() and view.is_contiguous() and base.is_contiguous()
        )
        self.is_plain = view.dtype == base.dtype and view.is_conj() == base.is_conj()

    def can_be_read(self) -> bool:
        """Whether no elements overlap, as they do after `expand`, and none is reinterpreted."""
        reach = 0
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size > 1 and stride <= reach:
                return False
            reach += stride * (size - 1)
        return self.is_plain

    def map(self, gradient: Tensor, function: Callable[[Tensor], Tensor], write: bool) -> Tensor:
        """Call `function` on the view's part of `gradient`. If `write`, put the result there."""
        if self.is_reshape:
            result = function(gradient.reshape(self.shape))
            return result.reshape(self.base_shape) if write else gradient
        buffer = gradient.new_empty_strided(self.base_shape, self.base_strides).copy_(gradient)
        result = function(buffer.as_strided(self.shape, self.strides, self.offset))
        if not write:
            return gradient
        return buffer.as_strided_scatter(result, self.shape, self.strides, self.offset)


class ViewHook(GradientHook):
    def __init__(self, region: Region) -> None:
        super().__init__()
        self.region = region
        self.refusal = ""
        self.is_told_by_base: Callable[[], bool] = lambda: False
        self._through_change: Tensor | None = None

    def arrive(self, gradient: Tensor) -> Tensor:
        """Take the gradient of the uses of the view itself."""
        if self.is_told_by_base():
            return gradient
        through_change, self._through_change = self._through_change, None
        total = gradient if through_change is None else gradient + through_change
        result = self.tell_listeners(total, self.refusal)
        return result if self.replaces_gradient else gradient

    def refuse(self, refusal: str) -> None:
        self.refusal = refusal
        for listener in self.listeners.values():
            listener.refuse(refusal)

    def add_change(self, change: Node, edge: int, view_node: Node, is_certain: bool) -> None:
        """Also count what flows from the node of a change in place, by `edge`, into the base.

        Unless it `is_certain` that the change was made through the view, that is assumed only if
        the view has no other use.
        """

        def on_part(part: Tensor) -> Tensor:
            if not torch_private.will_run(view_node):
                return self.tell_listeners(part)
            if not is_certain:
                self.refusal = SHARED_MEMORY
                return part
            # The view's own node is older than the change, so it runs later and can add this part.
            self._through_change = part
            return torch.zeros_like(part) if self.replaces_gradient else part

        @torch_private.no_graph_from_here
        def after_change(gradients: tuple[Tensor | None, ...], _: object) -> object:
            if (gradient := gradients[edge]) is None:
                return None
            mapped = self.region.map(gradient, on_part, self.replaces_gradient)
            return (*gradients[:edge], mapped, *gradients[edge + 1 :])

        change.register_hook(after_change)

    def read_at_base(self, base: Tensor, when: Callable[[], bool], refusal: str = "") -> None:
        """If `when()` holds in backward, take the base's gradient for the view's."""
        self.is_told_by_base = when
        if not (refusal or self.region.can_be_read()):
            refusal = SHARED_MEMORY
        hook = find_hook(base) or add_hook(base, GradientHook())
        hook.listeners[self] = _BaseListener(self, refusal)


class _BaseListener(Listener):
    def __init__(self, hook: ViewHook, refusal: str) -> None:
        self.hook = hook
        self.refusal = refusal
        self.replaces_gradient = hook.replaces_gradient

    def on_gradient(self, gradient: Tensor, refusal: str = "") -> Tensor:
        if not self.hook.is_told_by_base():
            return gradient
        if self.refusal:
            return self.hook.tell_listeners(gradient, self.refusal)
        return self.hook.region.map(gradient, self.hook.tell_listeners, self.hook.replaces_gradient)


def node_since_change(view: Tensor) -> Node | None:
    """The node that the model's use of `view` has given it since its memory changed, if any.

    torch makes that node when it is first asked for. So one that only our asking made is marked.
    """
    before = torch_private.next_node_number()
    node = view.grad_fn
    if node is None:
        return None
    metadata: dict[str, bool] = node.metadata  # type: ignore[assignment]
    if torch_private.next_node_number() != before:
        metadata["accessmix_unused"] = True
    return None if "accessmix_unused" in metadata else node


def refuse_if_used(view: Tensor, *listeners: Listener) -> None:
    """Refuse any gradient that reaches `view` from now on, as `listeners` would miss it."""

    def refuse(gradient: Tensor | None) -> Tensor | None:
        for listener in listeners if gradient is not None else ():
            gradient = listener.on_gradient(gradient, SHARED_MEMORY)  # type: ignore[arg-type]
        return gradient

    node_since_change(view)  # A hook goes on the view's node, so this has to be made first.
    if view.grad_fn is not None:
        view.register_hook(refuse)


_LEAVES_GRAPH = (
    "it shares its memory with another input or output of a compiled graph, which hides the uses "
    "after that graph. Select the site that the tensor comes from, or compile more of the model"
)
_NEWEST = 4  # Most tensors are freed within a few sites, so a site looks past this many live ones.


class FollowedView:
    def __init__(self, view: Tensor, sharers: list[Tensor]) -> None:
        """Follow `view`. `sharers` share its memory, and their uses don't count as the view's."""
        base = base_of(view)
        assert view.grad_fn is not None
        self.view: Tensor | None = view
        self.base: Tensor | None = base
        self.sharers = sharers
        self.is_shared = bool(sharers)
        self.view_node: Node | None = view.grad_fn
        self.base_node = base.grad_fn
        self.version = torch_private.version(base)
        self.hook = ViewHook(Region(view, base))
        self.outer: FollowedView | None = None
        """The view at another site that this one is an alias of, if any."""
        self.is_used_after_change = False
        self.stays_in_module = False
        add_hook(view, self.hook)

    def note_change(self) -> None:
        """If the memory has changed, tell the hook, and stop following."""
        if self.base is not None and torch_private.version(self.base) != self.version:
            self._on_change(self.base)
            self.let_go()

    def let_go(self) -> None:
        self.view = self.base = self.view_node = self.base_node = None
        self.sharers = []

    def hold_weakly(self) -> Callable[[], None]:
        """Hold the tensors weakly, and return the function that takes hold of the living again."""
        view, base = (None if t is None else TensorWeakRef(t) for t in (self.view, self.base))
        sharers = [TensorWeakRef(sharer) for sharer in self.sharers]
        self.view, self.base, self.sharers = None, None, []

        def hold_again() -> None:
            self.view, self.base = (None if ref is None else ref() for ref in (view, base))
            self.sharers = [sharer for ref in sharers if (sharer := ref()) is not None]
            # A leaf, such as a parameter, may live for ever.
            if self.base is None or (self.view is None and self.base_node is None):
                self.let_go()

        return hold_again

    def _on_change(self, base: Tensor) -> None:
        changes = self._changes(base)
        is_used = self.is_used_after_change or (
            self.view is not None and node_since_change(self.view) is not None
        )
        through_a_view = bool(changes) and changes[-1].name().endswith("CopySlices")
        if through_a_view and not self._sharer_made(changes[0]):
            if not self.hook.region.can_be_read():
                self.hook.refuse(SHARED_MEMORY)
            elif is_used or not self.stays_in_module:
                is_certain = is_used or not self.is_shared
                assert self.view_node is not None
                self.hook.add_change(changes[-1], 0, self.view_node, is_certain)
                outer = self.outer
                while is_used and outer is not None:
                    outer.is_used_after_change, outer = True, outer.outer
        elif not (changes or self.is_shared) and self.base_node is base.grad_fn is not None:
            self.hook.read_at_base(base, lambda: True)  # The change was made under no_grad.
        elif is_used:
            self.hook.refuse(SHARED_MEMORY)
        elif self.view is not None and self.view.requires_grad:
            # The view had no part in the change, so its own hook sees all, unless it is used again.
            refuse_if_used(self.view, *self.hook.listeners.values())

    def _changes(self, base: Tensor) -> list[Node]:
        """The nodes of the changes in place since the site, newest first."""
        changes, node = [], base.grad_fn
        while node is not None and node is not self.base_node:
            changes.append(node)
            node = node.next_functions[0][0] if node.next_functions else None
        return changes if node is self.base_node is not None else []

    def _sharer_made(self, change: Node) -> bool:
        """Whether a sharer made `change`. Such a view gets the node that is numbered next."""
        following = torch_private.node_number(change) + 1
        nodes = [node_since_change(t) for t in self.sharers if torch_private.is_view(t)]
        return any(node and torch_private.node_number(node) == following for node in nodes)

    def stop_following(self) -> None:
        """Let go of the view. A later change is noticed only in backward, by the version."""
        if self.base is not None and self.base_node is not None and not self.stays_in_module:
            counter, version = _version_counter(self.base), self.version
            refusal = SHARED_MEMORY if self.is_shared else ""
            self.hook.read_at_base(
                self.base, lambda: torch_private.version(counter) != version, refusal
            )
        self.let_go()

    def leave_graph(self, inputs: list[Tensor], outputs: list[object]) -> None:
        """Deal with outputs that AOTAutograd makes anew from the view's base, without our hook."""
        base = self.base
        shared = [o for o in outputs if isinstance(o, Tensor) and base_of(o) is base]
        is_input = any(base_of(tensor) is base for tensor in inputs)
        ours = [tensor for tensor in shared if self._leads_to_view(tensor.grad_fn)]
        if base is None or not ours or not (is_input or len(shared) > 1):
            return
        if not (self.is_shared or is_input):
            self.hook.read_at_base(base, lambda: True)
        elif self.hook.has_editor:
            for index, output in enumerate(outputs):
                if any(output is tensor for tensor in ours):
                    outputs[index] = lasting_copy(output)  # type: ignore[arg-type]
        else:
            self.hook.refuse(_LEAVES_GRAPH)

    def _leads_to_view(self, node: Node | None) -> bool:
        while node is not None and node is not self.view_node and node is not self.base_node:
            node = node.next_functions[0][0] if node.next_functions else None
        return node is self.view_node


def _version_counter(tensor: Tensor) -> Tensor:
    """A tensor whose version follows that of `tensor`, without keeping its memory alive."""
    counter = tensor.detach()
    if type(counter) is Tensor:
        counter.data = counter.new_empty(0)
    return counter


def _look_at(views: list[FollowedView]) -> bool:
    """Look at the views of one memory. Returns whether any still has to be followed."""
    # The newest come first. They tell the views that they are aliases of whether those were used,
    # and their hooks have to run before those views' hooks.
    for view in reversed(views):
        view.note_change()
    # All of them have to let go together, or each would keep the memory alive for the others.
    for hold_again in [view.hold_weakly() for view in views]:
        hold_again()
    views[:] = [view for view in views if view.base is not None]
    return bool(views)


class FollowedViews:
    """The views that one thread follows, by the id of their base, the newest last."""

    def __init__(self) -> None:
        self._views: dict[int, list[FollowedView]] = {}
        self._lock = threading.RLock()
        self._full_look_at = 0

    def add(self, view: FollowedView) -> None:
        with self._lock:
            # Looking at all of them only when their number has doubled keeps the cost linear.
            is_full = len(self._views) >= self._full_look_at
            self.look(until_alive=None if is_full else _NEWEST)
            if is_full:
                self._full_look_at = 2 * len(self._views) + _NEWEST
            self._views[id(view.base)] = [*self._views.pop(id(view.base), []), view]

    def look(self, until_alive: int | None = None) -> None:
        """Look at the views, newest first, as a newer tensor's graph keeps older ones alive."""
        with self._lock:
            alive: list[tuple[int, list[FollowedView]]] = []
            while self._views and len(alive) != until_alive:
                key, views = self._views.popitem()
                if _look_at(views):
                    alive.append((key, views))
            self._views.update(reversed(alive))

    def look_at(self, base: Tensor) -> None:
        with self._lock:
            if not _look_at(self._views.get(id(base), [])):
                self._views.pop(id(base), None)

    def take_all(self) -> list[FollowedView]:
        with self._lock:
            self.look()
            groups, self._views, self._full_look_at = self._views, {}, 0
        return [view for views in reversed(groups.values()) for view in reversed(views)]


class _Alias(NamedTuple):
    """What an alias, which the library has made, stands for."""

    source: Tensor
    version: int | None
    followed: weakref.ref[FollowedView] | None


_aliases = WeakIdKeyDictionary()  # Each alias's `_Alias`.
_aliases_of_views = WeakIdKeyDictionary()  # For a view of the model's, weak references to them.


_followed: dict[tuple[int, bool], FollowedViews] = {}  # By thread, and by whether they are traced.


def _thread_key(thread: int | None = None) -> tuple[int, bool]:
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
    if (key := _thread_key()) not in _followed:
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
    if torch_private.is_view(source := alias_chain(tensor)[-1]):
        alive = [
            reference for reference in _aliases_of_views.get(source, []) if reference() is not None
        ]
        _aliases_of_views[source] = [*alive, TensorWeakRef(alias)]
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
    """The last of the names behind `tensor` through which its gradient flows."""
    while (alias := _aliases.get(tensor)) is not None:
        # After a change, the gradient of an alias goes to the base, past a source that is a view.
        if torch_private.is_view(alias.source) and torch_private.version(tensor) != alias.version:
            break
        tensor = alias.source
    return tensor


def bypassing_aliases(tensor: Tensor) -> list[Tensor]:
    """The other names of the same tensor of the model, whose gradients don't flow through it."""
    source = alias_chain(tensor)[-1]
    chain = [source, *(reference() for reference in _aliases_of_views.get(source, []))]
    return [name for name in chain if name is not None and widest_alias(name) is not tensor]


def after_call(alias: Tensor, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    """Note what a module that has just returned did to `alias`. That is clearer now than later."""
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
    if not followed.stays_in_module and (group := _followed.get(_thread_key())) is not None:
        group.look_at(base)


def settle_all(thread: int | None = None) -> None:
    """Take a last look at a thread's views, and let go of them."""
    if _followed and (followed := _followed.pop(_thread_key(thread), None)) is not None:
        for view in followed.take_all():
            if not torch_private.in_autograd_trace():
                view.stop_following()


def end_of_graph(inputs: list[object], outputs: list[object]) -> list[object]:
    """Settle the views of a compiled graph. It is the last call in each that has a gradient tap."""
    if (
        torch_private.in_autograd_trace()
        and (followed := _followed.pop(_thread_key(), None)) is not None
    ):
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
