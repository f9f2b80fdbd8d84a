"""What a GPU does differently, done on the CPU."""

import contextlib
import operator
from unittest import mock

import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch._subclasses import FakeTensorMode

from accessmix.engines import cpu_copy


@contextlib.contextmanager
def fake_cuda():
    """Its tensors have no values, but refuse to be mixed across devices as real ones do.

    Autograd would ask the missing device for a stream, and abort the process.
    """
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        yield


class LateCopy:
    """Its target holds NaN until somebody waits for it. It serves as the copy's event."""

    def __init__(self, source):
        self.source = source.clone()
        self.target = torch.full_like(source, float("nan") if source.is_floating_point() else -1)
        self.is_done = False

    def query(self):
        return self.is_done

    def synchronize(self):
        with torch.inference_mode(self.target.is_inference()):
            self.target.copy_(self.source)
        self.is_done = True


@contextlib.contextmanager
def late_copies(device):
    """On the CPU, have every tensor pass for one that has to be copied there. Yields the copies."""
    copies = []

    def start(tensor):
        copies.append(LateCopy(tensor))
        return copies[-1].target, copies[-1]

    with contextlib.ExitStack() as stack:
        if device == "cpu":
            stack.enter_context(mock.patch.object(cpu_copy, "start_pinned_copy", start))
            elsewhere = mock.patch.object(torch.Tensor, "is_cpu", property(lambda _: False))
            stack.enter_context(elsewhere)
        yield copies


def reduce_overhead(model, device):
    """On the CPU, each run of a graph spoils what the last one returned, as a CUDA graph may."""
    if device != "cpu":
        return torch.compile(model, mode="reduce-overhead")
    earlier = []

    def compile_forward(graph, _):
        reused = [_is_in_graphs_memory(node) for node in graph.graph.output_node().args[0]]

        def run(*args):
            while earlier:
                earlier.pop().data.fill_(77)
            outputs = graph(*args)
            earlier.extend(each for each, spoil in zip(outputs, reused, strict=True) if spoil)
            return outputs

        return make_boxed_func(run)

    backend = aot_autograd(
        fw_compiler=compile_forward, bw_compiler=lambda graph, _: make_boxed_func(graph)
    )
    return torch.compile(model, backend=backend)


def _is_in_graphs_memory(node):
    if node is None or node.op != "call_function":
        return False
    if node.target is operator.getitem or getattr(node.target, "is_view", False):
        return _is_in_graphs_memory(node.args[0])
    tags = getattr(node.target, "tags", None)
    return tags is not None and torch.Tag.cudagraph_unsafe not in tags
