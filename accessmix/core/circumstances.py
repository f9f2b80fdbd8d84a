"""Whether a pass is one that a tap may act on: not a trace of the model, not a foreign replay."""

from __future__ import annotations

from typing import Any

import torch

from accessmix.core.state import ThreadState
from accessmix.core.torch_private import (
    backward_id,
    is_jit_tracing,
    outside_autograd_function,
    transform_level,
)
from accessmix.errors import AccessError

ORDINARY = (-1, None, False, False, True)
_TRANSFORMS = {1: "vmap or another torch.func transform", 2: "torch.jit.trace", 3: "torch.export"}


def circumstances() -> tuple[Any, ...]:
    return (
        backward_id(),
        transform_level(),
        is_jit_tracing(),
        torch.compiler.is_exporting(),
        outside_autograd_function(),
    )


def traced_from_outside(site: str, transform: str) -> AccessError:
    return AccessError(
        f"{site!r} was reached under {transform}, where tensors are stand-ins. Close the scope and "
        "turn the flag off first. To get sites out of a transformed model, wrap it in WithCaptures."
    )


def admit(
    site: str,
    expected: tuple[Any, ...],
    state: ThreadState,
    keeps_graph: bool,
    must_replay: bool,
) -> bool:
    """Decide on a pass whose circumstances differ from those in which the scope opened."""
    if state.log.replaying:
        return True
    now = circumstances()
    for index, transform in _TRANSFORMS.items():
        if now[index] != expected[index]:
            raise traced_from_outside(site, transform)
    in_backward = now[0] != expected[0]
    in_function = expected[4] and not (
        now[4] or state.in_reentrant_checkpoint or torch.is_inference_mode_enabled()
    )
    if (in_function and keeps_graph) or ((in_function or in_backward) and must_replay):
        raise AccessError(
            f"{site!r} runs inside a custom autograd function, such as another library's "
            "activation checkpoint, so its gradients would be wrong. Use torch.utils.checkpoint. "
            "If you need no gradients, capture with detach=True, or open the edit under no_grad."
        )
    return not in_backward
