"""Two things that `torch.distributed.pipelining` does besides the passes that it is asked for.

Before its first step, a schedule infers shapes by calling each stage on made-up tensors. That call
is no micro-batch, so nothing may count it.

A zero-bubble schedule runs backward twice: for the stage's inputs, and later for its weights. The
second pass starts from gradients that the first has saved after the hooks had run, and torch runs
those hooks again. An observer would count them twice, and an edit would be applied twice.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from accessmix import torch_private
from accessmix.core.state import here
from accessmix.engines import tensor_hooks
from accessmix.engines.patch import AttributePatch, Override, wrap

MODULE = "torch.distributed.pipelining"

after_inference: list[Callable[[range], None]] = []
"""The functions that are told the log's positions of made-up tensors, for what isn't a scope."""


def _infer_shapes(original: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    state = here.state
    with contextlib.ExitStack() as stack:
        state.log.drain()
        for route_set in state.route_sets:
            stack.enter_context(route_set.without_a_trace())
        start = state.log.position
        try:
            state.infers_shapes = True
            return original(*args, **kwargs)
        finally:
            state.infers_shapes = False
            state.log.drain()
            for forget in after_inference:
                forget(range(start, state.log.position))


def _backward_for_weights(
    original: Callable[..., object], /, *args: object, **kwargs: object
) -> object:
    try:
        tensor_hooks.weight_pass.is_running = True
        return original(*args, **kwargs)
    finally:
        tensor_hooks.weight_pass.is_running = False


def _overrides() -> list[Override]:
    return [
        wrap(*torch_private.shape_inference_of_pipelines(), _infer_shapes),
        wrap(*torch_private.weight_pass_of_pipelines(), _backward_for_weights),
    ]


patch = AttributePatch(_overrides)
