"""Every private torch name that the library uses, and what happens when one is missing.

Each has a test in `tests/test_torch_private.py`. Importing this file never fails for a missing
name and never imports Dynamo, which takes seconds.
"""

from __future__ import annotations

import importlib
import sys
import warnings
from collections.abc import Callable
from types import CodeType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from accessmix.errors import AccessError

F = TypeVar("F", bound=Callable[..., Any])

# Attributes of a module. `nn.Module.__call__` hands over to CALL when that is set, and otherwise to
# CALL_WITH_HOOKS. `nn.DataParallel` copies a module with REPLICATE.
CALL = "_compiled_call_impl"
CALL_WITH_HOOKS = "_call_impl"
REPLICATE = "_replicate_for_data_parallel"
CAN_INTERCEPT_CALLS = hasattr(nn.Module, CALL) and hasattr(nn.Module, CALL_WITH_HOOKS)

# Wrappers that site paths see through: class name -> the child that holds the wrapped module.
WRAPPED_CHILD = {
    "OptimizedModule": "_orig_mod",
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "ActivationWrapper": "_checkpoint_wrapped_module",
}

# Methods that run first and last in a data-parallel forward pass.
DDP_METHODS = ("_pre_forward", "_post_forward")
FSDP_METHODS = ("_root_pre_forward", "_register_pre_backward_hook")
FSDP_PACKAGE = "torch.distributed.fsdp"

# The attribute of a checkpoint's frame, and of a reentrant one's context, that backward runs again.
RECOMPUTE = "recompute_fn"
RECOMPUTE_REENTRANT = "run_function"

# Dynamo 2.9 misses attributes that traced code sets on a module, drops side effects that it is
# told to allow in a checkpoint, and skips CALL unless the instance has its own `__call__`.
# The releases up to 2.13 are treated alike.
OLD_DYNAMO = torch.__version__ < "2.13"


def lookup(module: str, *attributes: str) -> Any:
    """An attribute of a torch module, or None if it isn't there."""
    try:
        found: Any = importlib.import_module(module)
    except ImportError:
        return None
    for attribute in attributes:
        found = getattr(found, attribute, None)
    return found


def missing(name: str, feature: str) -> AccessError:
    return AccessError(
        f"{feature} needs {name}, which torch {torch.__version__} doesn't have. "
        "Install a torch version that accessmix is tested with, or upgrade accessmix."
    )


def _probe(path: str, usual: object, detects: str) -> Callable[[], Any]:
    def blind() -> object:
        warnings.warn(str(missing(f"torch._C.{path}", f"Detecting {detects}")), stacklevel=1)
        return usual

    return lookup("torch._C", *path.split(".")) or blind


backward_id = _probe("_current_graph_task_id", -1, "recomputation outside torch.utils.checkpoint")
transform_level = _probe("_functorch.maybe_current_level", None, "vmap and torch.func")
outside_autograd_function = _probe("_is_fwd_grad_enabled", True, "a custom checkpoint function")
is_jit_tracing = _probe("_is_tracing", False, "torch.jit.trace")


def children(module: nn.Module) -> dict[str, nn.Module | None]:
    """Unlike `named_children`, keeps every name of a child that has several."""
    return module._modules


def is_replica(module: object) -> bool:
    return "_is_replica" in module.__dict__


def version(tensor: Tensor) -> int | None:
    """A number that each in-place change raises, or None where torch doesn't count them."""
    if torch.compiler.is_dynamo_compiling():
        return _traced_version()
    return None if tensor.is_inference() else tensor._version


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def convert(module: nn.Module, function: Callable[[Tensor], Tensor]) -> None:
    """Convert parameters and buffers, as `.to()` does."""
    module._apply(function)


class FollowsConversions(nn.Module):
    """A module that is told of `.to()`, `.cuda()` and the like, also when called on a parent."""

    def on_convert(self, function: Callable[[Tensor], Tensor]) -> None:
        raise NotImplementedError

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        if recurse:
            self.on_convert(fn)
        return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]


def checkpoint_frame_class() -> Any:
    return lookup("torch.utils.checkpoint", "_CheckpointFrame")


def fsdp_state_class() -> Any:
    return lookup(f"{FSDP_PACKAGE}._fully_shard._fsdp_state", "FSDPState")


def is_fsdp_root(module: nn.Module) -> bool:
    """Whether `module` is sharded and ran with no sharded module around it."""
    get_state = getattr(type(module), "_get_fsdp_state", None)
    return get_state is not None and bool(get_state(module)._is_root)


def inside_ddp() -> bool:
    # Without the attribute, assume so: what follows from it is only slower.
    ddp = nn.parallel.DistributedDataParallel
    return getattr(ddp, "_active_ddp_module", True) is not None


def _skip_frame(function: F, callees_too: bool) -> F:
    frames = lookup("torch._C", "_dynamo", "eval_frame")
    try:
        action = frames._FrameAction
        callees = action.SKIP if callees_too else action.DEFAULT
        strategy = frames._FrameExecStrategy(action.SKIP, callees)
        frames.set_code_exec_strategy(function.__code__, strategy)
    except AttributeError:
        pass  # Dynamo then compiles the function as a graph of its own: slower, and as right.
    return function


def no_graph_of_its_own(function: F) -> F:
    """Dynamo may inline `function` and compile what it calls, but starts no graph in it."""
    return _skip_frame(function, callees_too=False)


def no_graph_from_here(function: F) -> F:
    """Dynamo may inline `function`, but starts no graph in it or in what it calls."""
    return _skip_frame(function, callees_too=True)


def eager_only(function: F) -> F:
    """`torch.compiler.disable`, without its import of Dynamo and its cost per call."""
    function.__dict__["_torchdynamo_disable"] = True
    function.__dict__["_torchdynamo_disable_msg"] = (
        "accessmix opens and reads scopes and registries outside compiled code. Move this call "
        "out of the compiled function, or use WithCaptures or WithAuxLosses."
    )
    return no_graph_from_here(function)


def run_while_tracing(function: F) -> F:
    """`torch.compiler.assume_constant_result`, without its import of Dynamo."""
    function.__dict__["_dynamo_marked_constant"] = True
    return function


def with_side_effects(function: Callable[..., Any], *args: Any) -> Any:
    """In traced code, call `function` and let it record, even inside a checkpoint."""
    utils = torch._dynamo.utils
    if not OLD_DYNAMO and hasattr(
        utils, "_disable_side_effect_safety_checks_for_current_subtracer"
    ):
        return utils._disable_side_effect_safety_checks_for_current_subtracer(function, *args)
    return function(*args)  # Dynamo refuses this inside a checkpoint, and only there.


def _traced_frame() -> Any:
    translator = sys.modules["torch._dynamo.symbolic_convert"].InstructionTranslator
    return translator.current_tx().output.current_tx


def traced_stack() -> list[tuple[CodeType, int]] | None:
    """Code and offset of each call that Dynamo is inside, innermost first; None if unknown."""
    try:
        frame, stack = _traced_frame(), []
        while frame is not None:
            stack.append((frame.f_code, frame.current_instruction.offset))
            frame = frame.parent
    except (KeyError, AttributeError):
        return None
    return stack


@run_while_tracing
def _traced_version() -> int | None:
    """The version of the stand-in for the caller's `tensor`."""
    try:
        variable = _traced_frame().symbolic_locals["tensor"]
        return version(variable.as_proxy().node.meta["example_value"])
    except (KeyError, AttributeError):
        warnings.warn(
            str(missing("Dynamo's InstructionTranslator", "Detecting an in-place change")),
            stacklevel=1,
        )
        return None


def dynamo_is_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def ctc_with_gradient(log_probs: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    """Each sequence's CTC loss and its gradient, where autograd is not available."""
    if not (hasattr(torch, "_ctc_loss") and hasattr(torch.ops.aten, "_ctc_loss_backward")):
        raise missing("torch._ctc_loss", "InterCTC in compiled code")
    *sequences, blank, zero_infinity = arguments
    values, alpha = torch._ctc_loss(log_probs, *arguments)
    gradient = torch.ops.aten._ctc_loss_backward(
        torch.ones_like(values), log_probs, *sequences, values, alpha, blank, zero_infinity
    )
    return values, gradient
