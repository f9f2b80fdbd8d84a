"""One hook for each tensor, so that the taps on its gradient run in a known order."""

from __future__ import annotations

from collections.abc import Hashable

from torch import Tensor

from accessmix import torch_private


class WeightPass:
    """A zero-bubble schedule's second backward pass; see `pipelines`. It may use any thread."""

    is_running = False


weight_pass = WeightPass()


class Listener:
    """A receiver of the gradient of one tensor."""

    edits = False
    replaces_gradient = False
    """Whether backward has to go on with what `on_gradient` returns. Besides an edit, that holds in
    a compiled graph, which would drop an operator whose result nothing uses."""

    def on_gradient(self, gradient: Tensor, refusal: str = "") -> Tensor:
        """Take the gradient. A `refusal` says why it is not the whole of the one wanted."""
        raise NotImplementedError

    def refuse(self, refusal: str) -> None:
        """Learn, before backward, that the gradient can't be seen."""
        raise NotImplementedError


class GradientHook:
    """A tensor's hook, which calls its listeners last to first, as backward meets their sites.

    torch calls a tensor's own hooks first to last, and a module's output is often its child's too.
    """

    _has_arrived = False

    def __init__(self) -> None:
        self.listeners: dict[Hashable, Listener] = {}

    @property
    def has_editor(self) -> bool:
        return any(listener.edits for listener in self.listeners.values())

    @property
    def replaces_gradient(self) -> bool:
        return any(listener.replaces_gradient for listener in self.listeners.values())

    @torch_private.no_graph_from_here
    def __call__(self, gradient: Tensor | None) -> Tensor | None:
        return None if gradient is None else self.arrive(gradient)

    def arrive(self, gradient: Tensor) -> Tensor:
        return self.tell_listeners(gradient)

    def tell_listeners(self, gradient: Tensor, refusal: str = "") -> Tensor:
        if not weight_pass.is_running:
            self._has_arrived = True
        elif self._has_arrived:
            return gradient
        for listener in reversed(list(self.listeners.values())):
            gradient = listener.on_gradient(gradient, refusal)
        return gradient


def _hooks_of(tensor: Tensor) -> dict[int, GradientHook]:
    assert tensor.grad_fn is not None
    metadata: dict[str, dict[int, GradientHook]] = tensor.grad_fn.metadata  # type: ignore[assignment]
    return metadata.setdefault("accessmix_hooks", {})


def find_hook(tensor: Tensor) -> GradientHook | None:
    """The hook on the value that `tensor` has now. A change in place leaves hooks behind."""
    return _hooks_of(tensor).get(tensor.output_nr)


def add_hook(tensor: Tensor, hook: GradientHook) -> GradientHook:
    # This reads `grad_fn` first, without which `register_hook` crashes on a view that has changed.
    _hooks_of(tensor)[tensor.output_nr] = hook
    tensor.register_hook(hook)
    return hook
