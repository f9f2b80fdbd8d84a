"""Follow each view at a site until it is known whether its memory is changed in place.

torch has no callback for such a change. So a view is held from its site on, and looked at now and
then: at later sites, when backward starts, and when its scope closes. A look that finds no other
holder of the memory lets go of it.
"""

from __future__ import annotations

import threading
from collections.abc import Callable

from torch import Tensor
from torch.autograd.graph import Node
from torch.utils.weak import TensorWeakRef

from accessmix import torch_private
from accessmix.engines.operators import lasting_copy
from accessmix.engines.tensor_hooks import add_hook
from accessmix.engines.view_hook import (
    SHARED_MEMORY,
    Region,
    ViewHook,
    node_since_change,
    refuse_if_used,
)
from accessmix.torch_private import base_of

_LEAVES_GRAPH = (
    "it shares its memory with another input or output of a compiled graph, which hides the uses "
    "after that graph. Select the site that the tensor comes from, or compile more of the model"
)
_NEWEST = 4  # Most tensors are freed within a few sites, so a site looks past this many live ones.


class FollowedView:
    def __init__(self, view: Tensor, sharers: list[Tensor]) -> None:
        """`sharers` share the view's memory, and their uses don't count as the view's."""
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
        """If the view is an alias of a view at another site: that one."""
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
        """Returns the function that takes hold again of the tensors that are still alive."""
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
        """A view that makes a change gets the node that is numbered next after that change."""
        following = torch_private.node_number(change) + 1
        nodes = [node_since_change(t) for t in self.sharers if torch_private.is_view(t)]
        return any(node and torch_private.node_number(node) == following for node in nodes)

    def stop_following(self) -> None:
        """From now on a change is only noticed in backward, by the memory's version."""
        if self.base is not None and self.base_node is not None and not self.stays_in_module:
            counter, version = _version_counter(self.base), self.version
            refusal = SHARED_MEMORY if self.is_shared else ""
            self.hook.read_at_base(
                self.base, lambda: torch_private.version(counter) != version, refusal
            )
        self.let_go()

    def leave_graph(self, inputs: list[Tensor], outputs: list[object]) -> None:
        """AOTAutograd makes some of a graph's outputs anew from their base, without our hook."""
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
        """Go from the newest back, as the graph of a newer tensor keeps older ones alive."""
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
