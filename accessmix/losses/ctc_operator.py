"""CTC as an operator whose output shapes are fixed.

Torch's own operator returns a table whose shape depends on the lengths' values, so it can't be part
of a full graph.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from accessmix import torch_private
from accessmix.engines import operators


def _ctc(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor,
    target_lengths: Tensor,
    blank: int,
    zero_infinity: bool,
) -> tuple[Tensor, Tensor]:
    """Each sequence's loss, and its gradient."""
    lengths = (input_lengths.tolist(), target_lengths.tolist())
    values, gradient = torch_private.ctc_with_gradient(
        log_probs, targets.to(log_probs.device), *lengths, blank, zero_infinity
    )
    if zero_infinity:
        values = torch.where(values == float("inf"), 0.0, values)
    return values, gradient.contiguous()


def _shapes(log_probs: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return log_probs.new_empty(log_probs.shape[1]), log_probs.new_empty(log_probs.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1])


def _backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return ctx.saved_tensors[0] * gradient[None, :, None], None, None, None, None, None


operators.define(
    "ctc(Tensor log_probs, Tensor targets, Tensor input_lengths, Tensor target_lengths, "
    "int blank, bool zero_infinity) -> (Tensor, Tensor)",
    _ctc,
    _shapes,
)
torch.library.register_autograd("accessmix::ctc", _backward, setup_context=_save)
