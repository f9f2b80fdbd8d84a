"""Every private name of torch that the library uses, and what happens when one is missing.

Each has a test. Importing this file never fails for a missing name, and never imports Dynamo,
which takes seconds.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import operator
import os
import re
import sys
import weakref
from collections.abc import Callable, Iterator
from types import CodeType, MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.nn.modules import module as torch_module
from torch.utils._python_dispatch import TorchDispatchMode

from accessmix.errors import AccessError

# Looking a name up


def lookup(module: str, *attributes: str) -> Any:
    """An attribute of a torch module, or None if it isn't there."""
    try:
        value: Any = importlib.import_module(module)
    except ImportError:
        return None
    for attribute in attributes:
        value = getattr(value, attribute, None)
    return value


def missing(name: str, feature: str) -> AccessError:
    return AccessError(
        f"{feature} needs {name}, which torch {torch.__version__} doesn't have. "
        "Install a torch version that accessmix is tested with, or upgrade accessmix."
    )


# Dynamo: marks on functions, and what it knows while it traces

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
    """Mark `function`: Dynamo may inline it and compile its callees, but starts no graph in it."""
    return _skip_frame(function, callees_too=False)


def no_graph_from_here(function: F) -> F:
    """Mark `function`: Dynamo may inline it, but starts no graph in it or in what it calls."""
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
        count_before = _count_traced_tensors()
        result: T = utils._disable_side_effect_safety_checks_for_current_subtracer(function, *args)
        _return_from_outer_checkpoints(count_before)
        return result
    return function(*args)  # Dynamo refuses this inside a checkpoint, and only there.


def traced_frame() -> Any:
    translator = sys.modules["torch._dynamo.symbolic_convert"].InstructionTranslator
    return translator.current_tx().output.current_tx


@run_while_tracing
def _count_traced_tensors() -> int:
    return len(getattr(traced_frame().output.current_tracer, "tracked_proxyable_vt", ()))


@run_while_tracing
def _return_from_outer_checkpoints(count_before: int) -> None:
    """Have outer checkpoints return what a side effect made, as Dynamo has the innermost do."""
    inner = traced_frame().output.current_tracer
    outer = inner.parent
    while outer is not None and outer.parent is not None:
        outer.traced_with_externally_visible_side_effects = True
        for variable in list(getattr(inner, "tracked_proxyable_vt", ()))[count_before:]:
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
    """Trace `x[i] = y` as a call of `__setitem__`, which modes see, as before Dynamo 2.14."""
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


# What torch is doing on this thread, and its stacks of modes


def _probe(path: str, detects: str) -> Callable[[], Any]:
    def blind() -> object:
        raise missing(f"torch._C.{path}", f"Detecting {detects}")

    return lookup("torch._C", *path.split(".")) or blind


backward_id = _probe("_current_graph_task_id", "recomputation outside torch.utils.checkpoint")
transform_level = _probe("_functorch.maybe_current_level", "vmap and torch.func")
outside_autograd_function = _probe("_is_fwd_grad_enabled", "a custom checkpoint function")
is_jit_tracing = _probe("_is_tracing", "torch.jit.trace")


class BeforeWrites(TorchDispatchMode):
    """A mode that hands `callback` each tensor that this thread is about to change."""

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


# Autograd's engine and graph, and checkpoints

# The attribute of a checkpoint's frame, and of a reentrant one's context, that backward runs again.
RECOMPUTE = "recompute_fn"
RECOMPUTE_REENTRANT = "run_function"

# The function of `torch.autograd` through which `backward` and `grad` start the engine.
RUN_BACKWARD = "_engine_run_backward"


def next_node_number() -> int:
    """The number of the next autograd node. Each thread numbers its nodes as it makes them."""
    return torch._C._autograd._get_sequence_nr()


def node_number(node: Node) -> int:
    return node._sequence_nr()


def will_run(node: Node) -> bool:
    """Whether the backward pass that is under way reaches `node`."""
    return torch._C._will_engine_execute_node(node)


def running_node() -> Node | None:
    """In a backward pass, the node that is running, or whose hooks are."""
    node: Node | None = torch._C._current_autograd_node()
    return node


def retains_graph() -> bool:
    """Whether the backward pass that is under way leaves its graph fit for another."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def call_after_backward(function: Callable[[], None]) -> bool:
    """Call `function` when the current backward pass ends. Returns False if there is none."""
    engine = getattr(torch.autograd.Variable, "_execution_engine", None)
    if engine is None or backward_id() == -1:
        return False
    engine.queue_callback(function)
    return True


def ends_recomputation_early(error: BaseException) -> bool:
    """Whether `error` is what a checkpoint raises, and catches, once it has all that it needs."""
    return type(error).__name__ == "_StopRecomputationError"


def checkpoint_frame_class() -> type | None:
    found: type | None = lookup("torch.utils.checkpoint", "_CheckpointFrame")
    return found


def is_traced_input(tensor: Tensor) -> bool:
    """Whether `tensor` is a traced graph's input, which has a node that raises as its history."""
    return tensor.grad_fn is not None and tensor.grad_fn.name() == "torch::autograd::Error"


def outputs_computed_from(tensor: Tensor) -> list[int]:
    """The other outputs that a compiled graph makes from `tensor`, if that is one of its outputs.

    They are read off the backward graph, which adds their part to the tensor's gradient before it
    does anything else with that. Where that graph can't be read, any other output may be one.
    """
    node, own = tensor.grad_fn, tensor.output_nr
    if node is None or node.name() != "CompiledFunctionBackward":
        return []
    function = node._forward_cls  # type: ignore[attr-defined]
    uses = _output_uses.get(function)
    if uses is None:
        try:
            uses = _read_output_uses(function)
        except (AttributeError, LookupError, ValueError):
            return [index for index in range(len(node._input_metadata)) if index != own]
        _output_uses[function] = uses
    return uses.get(own, [])


_output_uses: weakref.WeakKeyDictionary[type, dict[int, list[int]]] = weakref.WeakKeyDictionary()


def _read_output_uses(function: Any) -> dict[int, list[int]]:
    if function.maybe_subclass_metadata is not None:
        raise LookupError("A tensor subclass has several gradients, which shifts their numbers.")
    info, first = function._lazy_backward_info, function.metadata.num_mutated_inp_runtime_indices
    graph = (info.bw_module if hasattr(info, "bw_module") else info.bw_module_fn()).graph
    # A graph that comes from torch's cache has lost the notes on its nodes, but not their names.
    tangents = function.metadata.traced_tangents_descs
    gradients = {}  # The position of the output that each of the graph's inputs is the gradient of.
    for node in graph.find_nodes(op="placeholder"):
        if node.name.startswith("tangents"):
            output = tangents[int(node.name.rpartition("_")[2]) - 1].output
            if hasattr(output, "idx"):
                gradients[node] = first + output.idx
    sources: dict[torch.fx.Node, set[int]] = {}
    for node in graph.nodes:
        own = {gradients[node]} if node in gradients else set()
        sources[node] = own.union(*(sources[argument] for argument in node.all_input_nodes))
    return {
        position: sorted(sources[user] - {position})
        for node, position in gradients.items()
        for user in node.users
        if len(node.users) == 1 and user.target is torch.ops.aten.add.Tensor
    }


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


# A tensor's version, its memory and its base


def version(tensor: Tensor) -> int | None:
    """A number that each in-place change raises, or None where torch doesn't count them."""
    if torch.compiler.is_dynamo_compiling():
        return _traced_version()
    return None if tensor.is_inference() else tensor._version


def memory_id(tensor: Tensor) -> int | None:
    """A number that tensors on the same memory share. It holds only while they live."""
    if torch.compiler.is_dynamo_compiling():
        return _traced_memory_id()
    return _memory_id(tensor)


def _memory_id(tensor: Tensor) -> int:
    try:
        return int(tensor.untyped_storage()._cdata)
    except RuntimeError:  # A sparse tensor has no storage, nor has one inside vmap.
        return id(base_of(tensor))


def is_batched(tensor: Tensor) -> bool:
    """Whether `tensor` stands for many, under `vmap` or in a vectorised backward pass."""
    functorch = torch._C._functorch
    return bool(functorch.is_batchedtensor(tensor) or functorch.is_legacy_batchedtensor(tensor))


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that `tensor` is a view of, or else `tensor` itself."""
    base = tensor._base
    return tensor if base is None else base


@contextlib.contextmanager
def keeping_version(tensor: Tensor) -> Iterator[None]:
    """Keep the version through a change in place that alters no value, so graphs stay valid."""
    with torch.autograd.grad_mode._unsafe_preserve_version_counter(tensor):
        yield


def set_version(tensor: Tensor, version: int | None) -> None:
    if version is not None:
        torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))


def assert_on_device(condition: Tensor, message: str) -> None:
    """Fail unless `condition` holds, without waiting for the device to compute it."""
    torch._assert_async(condition, message)


def storage_id(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _callers_fake_tensor() -> Tensor:
    """What Dynamo has for the variable `tensor` of the function that it is tracing."""
    variable = traced_frame().symbolic_locals["tensor"]
    fake: Tensor = variable.as_proxy().node.meta["example_value"]
    return fake


@run_while_tracing
def _traced_version() -> int | None:
    try:
        return version(_callers_fake_tensor())
    except (KeyError, AttributeError):
        raise missing("Dynamo's InstructionTranslator", "Detecting an in-place change") from None


@run_while_tracing
def _traced_memory_id() -> int | None:
    """`memory_id` in traced code; None if Dynamo has changed, where `_traced_version` raises."""
    try:
        return _memory_id(_callers_fake_tensor())
    except (KeyError, AttributeError):
        return None


# The insides of `nn.Module`, and of the wrappers around one

# These are attributes of a module. `nn.Module.__call__` hands over to CALL_OVERRIDE when that is
# set, and otherwise to CALL_WITH_HOOKS. `nn.DataParallel` copies a module with REPLICATE.
CALL_OVERRIDE = "_compiled_call_impl"
CALL_WITH_HOOKS = "_call_impl"
REPLICATE = "_replicate_for_data_parallel"
PARAMETERS = "_parameters"
CAN_INTERCEPT_CALLS = hasattr(nn.Module, CALL_OVERRIDE) and hasattr(nn.Module, CALL_WITH_HOOKS)

# Wrappers that site paths see through: class name -> the child that holds the wrapped module.
WRAPPED_CHILD = {
    "OptimizedModule": "_orig_mod",
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "ActivationWrapper": "_checkpoint_wrapped_module",
}

# The function with which `F.multi_head_attention_forward` checks the shape of its padding mask.
CHECK_PADDING = "_check_key_padding_mask"


def children(module: nn.Module) -> dict[str, nn.Module | None]:
    """The module's children by name. Unlike `named_children`, it has every name of each."""
    return module._modules


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    return module._buffers


def forward_hooks(module: nn.Module) -> list[Callable[..., object]]:
    return list(module._forward_hooks.values())


def count_forward_hooks(module: nn.Module) -> int:
    return len(module._forward_hooks)


def has_global_forward_hooks() -> bool:
    return len(nn.modules.module._global_forward_hooks) > 0


def has_global_hooks() -> bool:
    """Whether any hook is registered for the calls of all modules."""
    forward = torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks
    backward = torch_module._global_backward_hooks or torch_module._global_backward_pre_hooks
    return bool(forward or backward)


def hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    """The dicts of all hooks that a call of `module` runs, by their handles' ids."""
    forward = [module._forward_pre_hooks, module._forward_hooks]
    return [*forward, module._backward_pre_hooks, module._backward_hooks]


def module_registration_hooks() -> dict[int, Callable[..., object]]:
    return nn.modules.module._global_module_registration_hooks


def is_replica(module: object) -> bool:
    return "_is_replica" in module.__dict__


def convert(module: nn.Module, function: Callable[[Tensor], Tensor], recurse: bool = True) -> None:
    """Convert parameters and buffers, as `.to()` does."""
    module._apply(function) if recurse else module._apply(function, recurse=False)


class FollowsConversions(nn.Module):
    """A module that is told of `.to()`, `.cuda()` and the like, also when called on a parent."""

    def converting(
        self, function: Callable[[Tensor], Tensor], recurse: bool
    ) -> contextlib.AbstractContextManager[None]:
        """A context around the conversion of the module's own parameters and buffers."""
        raise NotImplementedError

    def conversion_of_own(self, function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        return function

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> object:
        with self.converting(fn, recurse):
            return super()._apply(self.conversion_of_own(fn), recurse)  # type: ignore[no-untyped-call]


class KeepsOwnEntries(nn.Module):
    """A module whose entries in a `state_dict()` are neither parameters nor buffers."""

    optional_entries: str
    """The start of the keys that even a strict load may lack."""

    def state_entries(self) -> dict[str, Tensor]:
        """The entries, sharing memory with the state, which a distributed checkpoint loads into."""
        raise NotImplementedError

    def saved_entries(self) -> dict[str, Tensor]:
        return self.state_entries()

    def load_entries(self, entries: dict[str, Tensor]) -> None:
        """Take the loaded entries. They have the right shapes, but some may be missing."""
        raise NotImplementedError

    def has_any_shape(self, key: str) -> bool:
        """Whether `load_entries` takes this entry in other shapes than it has now."""
        return key.startswith(self.optional_entries)

    def before_load(self, keys: list[str], prefix: str) -> bool:
        """Whether entries are expected, if these are the keys of the module and its children."""
        return True

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + key: tensor for key, tensor in self.saved_entries().items()})

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *lists: Any) -> None:
        *_, missing_keys, unexpected_keys, errors = lists
        if not self.before_load([key for key in state_dict if key.startswith(prefix)], prefix):
            return
        state, children = self.state_entries(), vars(self)["_modules"]
        given = {k.removeprefix(prefix): t for k, t in state_dict.items() if k.startswith(prefix)}
        given = {key: tensor for key, tensor in given.items() if key.split(".")[0] not in children}
        missing = [key for key in self.saved_entries() if key not in given]
        missing_keys += [
            prefix + key for key in missing if not key.startswith(self.optional_entries)
        ]
        unexpected_keys += [prefix + key for key in given if key not in state]
        wrong = [key for key in state if key in given and given[key].shape != state[key].shape]
        wrong = [key for key in wrong if not self.has_any_shape(key)]
        errors += [f"size mismatch for {prefix}{key}." for key in wrong]
        if not wrong:
            self.load_entries(given)

    def __getattr__(self, name: str) -> Any:
        """Find entries as attributes too, which is how distributed checkpoints look each key up."""
        if "/" in name and name in (entries := self.state_entries()):
            return entries[name]
        return super().__getattr__(name)

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, *args: Any, **kwargs: Any
    ) -> Any:
        """List entries as own buffers, where distributed checkpoints look for keys to prefix."""
        if recurse:
            return super().named_buffers(prefix, recurse, *args, **kwargs)
        return iter(
            [(f"{prefix}.{k}".removeprefix("."), t) for k, t in self.saved_entries().items()]
        )

    def buffers(self, recurse: bool = True) -> Any:
        return super().buffers() if recurse else iter(())


def own_parameters(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's own dict of parameters. Unlike an assignment, it takes any tensor."""
    parameters: dict[str, Tensor | None] = vars(module)["_parameters"]
    return parameters


# When `nn.Module` would do nothing in a call but run `forward`, a hook may run that itself.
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
def only_calls(module: nn.Module, forward: MethodType | None) -> bool:
    """Whether CALL_WITH_HOOKS would just call `forward`, which was put on the instance.

    The module's `__dict__` is read, as that is several times faster than reading its attributes.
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
                or is_jit_tracing()
            )
        )
    except KeyError:
        return False


# DDP, FSDP, pipelines and tensor parallelism

# Methods that run first and last in a data-parallel forward pass.
DDP_METHODS = ("_pre_forward", "_post_forward")
FSDP_METHODS = ("_root_pre_forward", "_register_pre_backward_hook")
FSDP_PACKAGE = "torch.distributed.fsdp"


def fsdp_state_class() -> type | None:
    found: type | None = lookup(f"{FSDP_PACKAGE}._fully_shard._fsdp_state", "FSDPState")
    return found


def is_fsdp_root(module: nn.Module) -> bool:
    """Whether `module` is sharded and ran with no sharded module around it."""
    get_state = getattr(type(module), "_get_fsdp_state", None)
    return get_state is not None and bool(get_state(module)._is_root)


def fsdp_layout(module: Any) -> tuple[Any, Any] | None:
    """The mesh and the offload policy of a sharded module, if it has parameters of its own."""
    state = module._get_fsdp_state()  # Newer releases may give it several groups.
    group = next(iter(getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]))
    return None if group is None else (group.mesh_info.mesh, group.offload_policy)


def fsdp_state_id(module: Any) -> int:
    return id(module._get_fsdp_state())


def parameters_of_ddp(ddp: nn.Module) -> list[nn.Parameter]:
    """The parameters that the model had when it was wrapped."""
    parameters: list[nn.Parameter] = vars(ddp)["_module_parameters"]
    return parameters


def shape_inference_of_pipelines() -> tuple[object, str]:
    """The method in which a pipeline calls its stages on made-up tensors, and its class."""
    schedule = lookup("torch.distributed.pipelining.schedules", "_PipelineSchedule")
    stage = lookup("torch.distributed.pipelining.stage", "PipelineStage")
    for owner, name in ((schedule, "_initialize_pp_stages"), (stage, "_shape_inference")):
        if hasattr(owner, name):
            return owner, name
    raise missing("_PipelineSchedule._initialize_pp_stages", "Following a pipeline")


def weight_pass_of_pipelines() -> tuple[object, str]:
    """The function with which a zero-bubble schedule runs backward for weights, and its module."""
    module = lookup("torch.distributed.pipelining.stage")
    if not hasattr(module, "stage_backward_weight"):
        raise missing("stage_backward_weight", "Following a pipeline")
    return module, "stage_backward_weight"


def default_store() -> Any:
    """The table of keys and values through which the ranks have found each other."""
    return torch.distributed.distributed_c10d._get_default_store()


def inside_ddp() -> bool:
    # If the attribute is missing, the answer is yes, because what follows from that is only slower.
    ddp = nn.parallel.DistributedDataParallel
    return getattr(ddp, "_active_ddp_module", True) is not None


DTENSOR_PACKAGE = "torch.distributed.tensor"
STYLES_FILE = "torch.distributed.tensor.parallel.style"
DISTRIBUTE_MODULE_FILE = "torch.distributed.tensor._api"

# The autograd functions behind `DTensor.to_local`, and behind Hugging Face's operation that leaves
# a value as it is and sums its gradient over the ranks.
TO_LOCAL = "_ToTorchTensor"
SUM_GRADIENT = "_AllReduceBackward"


def call_hooks(module: nn.Module) -> list[Callable[..., object]]:
    """The hooks that run before the module's `forward`, and then those that run after it."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def function_of(node: Node) -> type | None:
    """The `torch.autograd.Function` that made `node`; None for one of torch's own operators."""
    return getattr(node, "_forward_cls", None)


def placements_at_to_local(node: Any) -> list[tuple[Any, Any]]:
    """The DTensor's placement, and that of its gradient, for each dimension of the mesh."""
    placements = node.dtensor_spec.placements
    return list(zip(placements, node.grad_placements or placements, strict=True))
