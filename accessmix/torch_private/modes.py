"""What torch is doing on this thread, and its stacks of modes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from accessmix.torch_private.finding import lookup, missing


def _probe(path: str, detects: str) -> Callable[[], Any]:
    def blind() -> object:
        raise missing(f"torch._C.{path}", f"Detecting {detects}")

    return lookup("torch._C", *path.split(".")) or blind


backward_id = _probe("_current_graph_task_id", "recomputation outside torch.utils.checkpoint")
transform_level = _probe("_functorch.maybe_current_level", "vmap and torch.func")
outside_autograd_function = _probe("_is_fwd_grad_enabled", "a custom checkpoint function")
is_jit_tracing = _probe("_is_tracing", "torch.jit.trace")


class BeforeWrites(TorchDispatchMode):
    """While it is entered, `callback` gets each tensor that this thread is about to change."""

    supports_higher_order_operators = True

    def __init__(self, callback: Callable[[Tensor], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._callback = callback

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import Dynamo, which takes seconds.

    def __torch_dispatch__(
        self, func: Any, types: object, args: tuple[object, ...] = (), kwargs: Any = None
    ) -> object:
        kwargs = kwargs or {}
        schema = getattr(func, "_schema", None)
        for index, argument in enumerate(schema.arguments if schema and schema.is_mutable else ()):
            if argument.alias_info is not None and argument.alias_info.is_write:
                value = args[index] if index < len(args) else kwargs.get(argument.name)
                for tensor in value if isinstance(value, (list, tuple)) else [value]:
                    if isinstance(tensor, Tensor):
                        self._callback(tensor)
        return func(*args, **kwargs)


def in_autograd_trace() -> bool:
    """Whether AOTAutograd is running a graph, to derive its backward pass."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FUNCTIONAL) is not None


def function_modes() -> list[object]:
    """This thread's `TorchFunctionMode`s, innermost last."""
    count = torch._C._len_torch_function_stack()
    return [torch._C._get_function_stack_at(index) for index in range(count)]


def push_function_mode(mode: object) -> None:
    torch._C._push_on_torch_function_stack(mode)


def pop_function_mode() -> None:
    torch._C._pop_torch_function_stack()


def nn_builtins() -> list[tuple[str, object]]:
    """The functions behind `torch.nn.functional`, by name."""
    return list(vars(torch._C._nn).items())


def in_dispatch_mode() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def in_shape_propagation() -> bool:
    """Whether the operations that run now compute shapes alone."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def remove_function_mode(mode: torch.overrides.TorchFunctionMode) -> None:
    """Take `mode` off this thread's stack, wherever in it it is. `__exit__` only pops the top."""
    modes = torch.overrides._get_current_function_mode_stack()
    if mode in modes:
        above = [torch.overrides._pop_mode() for _ in modes[modes.index(mode) :]][:-1]
        for other in reversed(above):
            torch.overrides._push_mode(other)


_set_forward_gradients = lookup("torch._C", "_set_fwd_grad_enabled")


def set_outside_autograd_function(is_outside: bool) -> None:
    """Set what `outside_autograd_function` reads. Torch restores it when a function ends."""
    if _set_forward_gradients is not None and not torch.is_inference_mode_enabled():
        _set_forward_gradients(is_outside)
