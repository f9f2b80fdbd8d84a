"""The names that need a process group are covered by test_tensor_parallel.py."""

import torch
from torch import nn
from torch.distributed import tensor as dtensor
from torch.distributed.tensor.parallel import ColwiseParallel

from accessmix import torch_private


def test_the_files_that_hooks_come_from():
    assert dtensor.__name__ == torch_private.DTENSOR_PACKAGE
    assert ColwiseParallel.__module__ == torch_private.STYLES_FILE
    assert dtensor.distribute_module.__globals__["__name__"] == torch_private.DISTRIBUTE_MODULE_FILE


def test_hooks_are_listed_in_the_order_of_their_calls():
    module = nn.Identity()
    module.register_forward_hook(max)
    module.register_forward_pre_hook(min)
    assert torch_private.call_hooks(module) == [min, max]


def test_a_node_names_its_function():
    class Same(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())

    x = torch.ones(1, requires_grad=True)
    assert torch_private.function_of(Same.apply(x).grad_fn) is Same
    assert torch_private.function_of(x.sin().grad_fn) is None
