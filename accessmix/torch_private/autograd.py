"""Autograd's engine and graph, checkpoints, and the backward pass of a compiled graph."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from accessmix.torch_private.finding import lookup, missing
from accessmix.torch_private.modes import backward_id

# The attribute of a checkpoint's frame, and of a reentrant one's context, that backward runs again.
RECOMPUTE = "recompute_fn"
RECOMPUTE_REENTRANT = "run_function"

# The function of `torch.autograd` through which `backward` and `grad` start the engine.
RUN_BACKWARD = "_engine_run_backward"


def next_node_number() -> int:
    """Each thread numbers the nodes of autograd's graph in the order in which it makes them."""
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
    """A checkpoint raises this, and catches it, once it has all the tensors that it needs."""
    return type(error).__name__ == "_StopRecomputationError"


def checkpoint_frame_class() -> type | None:
    found: type | None = lookup("torch.utils.checkpoint", "_CheckpointFrame")
    return found


def is_traced_input(tensor: Tensor) -> bool:
    """Tracing gives a graph's inputs a node that raises, in the place of their history."""
    return tensor.grad_fn is not None and tensor.grad_fn.name() == "torch::autograd::Error"


def outputs_computed_from(tensor: Tensor) -> list[int]:
    """If `tensor` is an output of a compiled graph: the other outputs that the graph makes from it.

    They are read off the backward graph, which adds their part to the tensor's gradient before it
    does anything else with that. Where that graph can't be read, any other output may be one.
    """
    node, own = tensor.grad_fn, tensor.output_nr
    if node is None or node.name() != "CompiledFunctionBackward":
        return []
    function = node._forward_cls  # type: ignore[attr-defined]
    known = _output_uses.get(function)
    if known is None:
        try:
            known = _read_output_uses(function)
        except (AttributeError, LookupError, ValueError):
            return [index for index in range(len(node._input_metadata)) if index != own]
        _output_uses[function] = known
    return known.get(own, [])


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
