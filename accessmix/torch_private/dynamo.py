"""Dynamo: marks on functions, and what it knows while it traces."""

from __future__ import annotations

import functools
import operator
import os
import re
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any, TypeVar

import torch

from accessmix.torch_private.finding import lookup, missing

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")

# Dynamo 2.9 misses attributes that traced code sets on a module, drops side effects that it is
# told to allow in a checkpoint, and skips CALL_OVERRIDE unless the instance has its own
# `__call__`. The releases up to 2.13 are treated alike.
# Only the numbers are compared, because a build such as 2.13.0a0 sorts before 2.13.
OLD_DYNAMO = tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < (2, 13)

# The function of Dynamo through which traced code may record inside a checkpoint.
ALLOW_SIDE_EFFECTS = "_disable_side_effect_safety_checks_for_current_subtracer"

# The code that runs a compiled graph, a transform such as `vmap`, or a higher-order operator.
GRAPH_RUNNERS = tuple(
    os.path.join(os.path.dirname(torch.__file__), *start.split("/"))
    for start in ("_functorch/", "_inductor/", "_higher_order_ops/", "fx/", "nn/attention/flex")
)


_frames = lookup("torch._C", "_dynamo", "eval_frame")


def _skip_frame(function: F, callees_too: bool) -> F:
    try:
        action = _frames._FrameAction
        callees = action.SKIP if callees_too else action.DEFAULT
        strategy = _frames._FrameExecStrategy(action.SKIP, callees)
        _frames.set_code_exec_strategy(function.__code__, strategy)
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


def with_side_effects(function: Callable[..., T], *args: object) -> T:
    """In traced code, call `function` and let it record, even inside a checkpoint."""
    utils = torch._dynamo.utils
    if not OLD_DYNAMO and hasattr(utils, ALLOW_SIDE_EFFECTS):
        known = _count_traced_tensors()
        result: T = utils._disable_side_effect_safety_checks_for_current_subtracer(function, *args)
        _return_from_outer_checkpoints(known)
        return result
    return function(*args)  # Dynamo refuses this inside a checkpoint, and only there.


def traced_frame() -> Any:
    translator = sys.modules["torch._dynamo.symbolic_convert"].InstructionTranslator
    return translator.current_tx().output.current_tx


@run_while_tracing
def _count_traced_tensors() -> int:
    return len(getattr(traced_frame().output.current_tracer, "tracked_proxyable_vt", ()))


@run_while_tracing
def _return_from_outer_checkpoints(known: int) -> None:
    """Dynamo returns what a side effect made from the innermost checkpoint, but from no other."""
    inner = traced_frame().output.current_tracer
    outer = inner.parent
    while outer is not None and outer.parent is not None:
        outer.traced_with_externally_visible_side_effects = True
        for variable in list(getattr(inner, "tracked_proxyable_vt", ()))[known:]:
            outer.record_proxyable_vt(variable)
        outer = outer.parent


def end_traced_graph_with(function: Callable[[list[object], list[object]], list[object]]) -> None:
    """Have the graph that Dynamo is tracing return `function(inputs, outputs)` as its outputs."""

    def append_call(module: torch.fx.GraphModule) -> None:
        graph = module.graph
        if not graph.find_nodes(op="call_function", target=function):
            (output,) = graph.find_nodes(op="output")
            with graph.inserting_before(output):
                inputs = list(graph.find_nodes(op="placeholder"))
                call = graph.call_function(function, (inputs, list(output.args[0])))
                results = []
                for index, before in enumerate(output.args[0]):
                    results.append(graph.call_function(operator.getitem, (call, index)))
                    results[-1].meta.update(before.meta)
            output.args = (tuple(results),)
            module.recompile()

    traced_frame().output.add_graph_finalizer(append_call)


def keep_whole_in_graphs(*functions: Callable[..., object]) -> None:
    """Have Dynamo put calls of `functions` into its graph, where they meet real autograd."""
    for function in functions:
        torch.compiler.allow_in_graph(function)
        torch.fx.node.has_side_effect(function)


def functions_shown_to_modes() -> set[object]:
    """Dynamo's own set of the torch functions whose calls it passes to a `TorchFunctionMode`."""
    get = lookup("torch._dynamo.variables.torch", "get_overridable_functions")
    if get is None:
        raise missing("Dynamo's get_overridable_functions", "A function site")
    functions: set[object] = get()
    return functions


def traced_item_assignment() -> tuple[type, str] | None:
    """The method with which Dynamo 2.14 traces `x[i] = y` past any mode, and its class."""
    owner, name = (
        lookup("torch._dynamo.variables.tensor", "TensorVariable"),
        "mp_ass_subscript_impl",
    )
    return (owner, name) if owner is not None and name in vars(owner) else None


def assign_item_through_modes(
    original: Callable[..., object], tensor: Any, frame: Any, key: object, value: object
) -> object:
    """In the place of that method: earlier releases trace the assignment as this call."""
    if value is None or not frame.symbolic_torch_function_state.in_torch_function_mode():
        return original(tensor, frame, key, value)
    return tensor.call_method(frame, "__setitem__", [key, value], {})


def call_after_trace(function: Callable[[], None]) -> None:
    traced_frame().output.add_cleanup_hook(function)


def is_traced_checkpoint(function: object) -> bool:
    """Whether `function` is what Dynamo makes of `torch.utils.checkpoint`."""
    return function is torch.ops.higher_order.tag_activation_checkpoint


def traced_stack() -> list[tuple[CodeType, int]] | None:
    """Code and offset of each call that Dynamo is inside, innermost first; None if unknown."""
    try:
        frame, stack = traced_frame(), []
        while frame is not None:
            stack.append((frame.f_code, frame.current_instruction.offset))
            frame = frame.parent
    except (KeyError, AttributeError):
        return None
    return stack


def traced_callers() -> list[tuple[CodeType, Callable[[str], object]]]:
    """Each call that Dynamo is inside, innermost first: its code, and a reader of its variables."""

    def read(frame: Any, name: str) -> object:
        variable = frame.symbolic_locals.get(name)
        if variable is None and frame.parent is None:
            return frame.f_locals.get(name)  # Dynamo 2.14 drops the arguments that are never used.
        if name in frame.f_code.co_cellvars:
            variable = frame.output.side_effects.load_cell(variable)
        if variable is not None and not variable.is_realized():
            return variable.peek_value()  # Unlike a use of the variable, this adds no guard.
        return getattr(variable, "value", None)

    frame, callers = traced_frame(), list[tuple[CodeType, Callable[[str], object]]]()
    while frame is not None:
        callers.append((frame.f_code, functools.partial(read, frame)))
        frame = frame.parent
    return callers


def dynamo_is_loaded() -> bool:
    return "torch._dynamo" in sys.modules
