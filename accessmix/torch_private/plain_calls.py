"""When `nn.Module` would do nothing in a call but run `forward`, a hook may run that itself."""

from __future__ import annotations

from types import MethodType

from torch import nn
from torch.nn.modules import module as torch_module

from accessmix.torch_private import CALL_WITH_HOOKS, no_graph_from_here

# These are the names that CALL_WITH_HOOKS reads before it decides to run `forward` alone.
_READ_FOR_A_PLAIN_CALL = (
    *("torch", "_C", "_get_tracing_state", "_slow_forward", "forward"),
    *("_backward_hooks", "_backward_pre_hooks", "_forward_hooks", "_forward_pre_hooks"),
    *("_global_backward_pre_hooks", "_global_backward_hooks"),
    *("_global_forward_hooks", "_global_forward_pre_hooks"),
    "set",  # The way with hooks starts here.
)


def _known_call() -> object:
    """CALL_WITH_HOOKS, or None if it asks other questions than `only_calls` does."""
    call = getattr(nn.Module, CALL_WITH_HOOKS, None)
    names = getattr(getattr(call, "__code__", None), "co_names", ())
    return call if names[: len(_READ_FOR_A_PLAIN_CALL)] == _READ_FOR_A_PLAIN_CALL else None


KNOWN_CALL = _known_call()


@no_graph_from_here
def only_calls(module: nn.Module, forward: MethodType) -> bool:
    """Whether CALL_WITH_HOOKS would just call `forward`, which was put on the instance.

    The caller must know that `torch.jit.trace` isn't running. The module's `__dict__` is read, as
    that is several times faster than reading its attributes.
    """
    attributes = module.__dict__
    try:
        return (
            attributes["forward"] is forward
            and type(module)._call_impl is KNOWN_CALL
            and not (
                attributes["_forward_hooks"]
                or attributes["_forward_pre_hooks"]
                or attributes["_backward_hooks"]
                or attributes["_backward_pre_hooks"]
                or torch_module._global_forward_hooks
                or torch_module._global_forward_pre_hooks
                or torch_module._global_backward_hooks
                or torch_module._global_backward_pre_hooks
                or CALL_WITH_HOOKS in attributes
            )
        )
    except KeyError:
        return False
