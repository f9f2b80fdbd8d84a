"""The hook on a view, whose gradient may arrive by two ways.

Autograd keeps the history of a view's memory on the view's base. After a change in place, such as
`relu_` on the output of `nn.Linear`, the gradient flows through that change straight to the base,
and a hook on the view sees only the uses from before. `followed_views` finds such changes, and
tells the hook here where else to look.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.autograd.graph import Node

from accessmix import torch_private
from accessmix.engines.tensor_hooks import GradientHook, Listener, add_hook, find_hook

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
        """False if elements of the view share memory, as after `expand`, or reinterpret it."""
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
        whole = gradient.new_empty_strided(self.base_shape, self.base_strides).copy_(gradient)
        result = function(whole.as_strided(self.shape, self.strides, self.offset))
        if not write:
            return gradient
        return whole.as_strided_scatter(result, self.shape, self.strides, self.offset)


class ViewHook(GradientHook):
    def __init__(self, region: Region) -> None:
        super().__init__()
        self.region = region
        self.refusal = ""
        self.is_told_by_base: Callable[[], bool] = lambda: False
        self._through_change: Tensor | None = None

    def arrive(self, gradient: Tensor) -> Tensor:
        """The gradient of the uses of the view itself."""
        if self.is_told_by_base():
            return gradient
        through_change, self._through_change = self._through_change, None
        whole = gradient if through_change is None else gradient + through_change
        result = self.tell_listeners(whole, self.refusal)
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
        hook.listeners[self] = _AtBase(self, refusal)


class _AtBase(Listener):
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
    """Any gradient that reaches `view` from now on is one that `listeners` would miss."""

    def refuse(gradient: Tensor | None) -> Tensor | None:
        for listener in listeners if gradient is not None else ():
            gradient = listener.on_gradient(gradient, SHARED_MEMORY)  # type: ignore[arg-type]
        return gradient

    node_since_change(view)  # A hook goes on the view's node, so this has to be made first.
    if view.grad_fn is not None:
        view.register_hook(refuse)
