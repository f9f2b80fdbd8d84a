"""Masks for a head with attention, so that it reads no padding, and no other document."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from accessmix.core.module_call import signature_of
from accessmix.errors import AccessError
from accessmix.model import positions
from accessmix.model.positions import MASK, PADDING_MASK, Tokens

_TORCHS, _CAUSAL_BLOCK, _BLOCK, _UNMASKED = "torch's", "causal block", "block", "unmasked"


def way_to_mask(head: nn.Module) -> str:
    """How `head` takes a mask: a kind of layer, or its argument's name. Empty if it needs none."""
    names = signature_of(head).named
    if isinstance(head, (nn.TransformerEncoder, nn.TransformerEncoderLayer)):
        return _TORCHS
    if MASK in names and type(head).__module__.startswith("transformers."):
        is_causal = any(getattr(each, "is_causal", False) for each in head.modules())
        return _CAUSAL_BLOCK if is_causal else _BLOCK
    for name in names:
        if name == MASK or name.endswith(PADDING_MASK):
            return name
    return _UNMASKED if any(isinstance(m, nn.MultiheadAttention) for m in head.modules()) else ""


def layers_of(head: nn.Module) -> list[nn.Module]:
    """A `Sequential` passes no mask on, so if a layer in it takes one, they run one by one."""
    if type(head) is not nn.Sequential:
        return [head]
    return [layer for child in head for layer in layers_of(child)]


def masks_for(head: Any, way: str, value: object, tokens: Tokens, axes: str) -> dict[str, Tensor]:
    if not way or not isinstance(value, Tensor) or value.dim() != 3:
        return {}
    sizes, is_time_first = value.shape[:2], axes == positions.TIME_FIRST
    real = documents = positions.laid_documents(tokens, sizes, axes)
    if tokens.mask is not None:
        table = positions.real_tokens(tokens)[0]
        real = positions.laid_mask(table, tokens.name, sizes, axes, is_written=False)
    if real is None:
        return {}
    real = (torch.ones_like(real, dtype=torch.bool) if tokens.mask is None else real).to(
        value.device
    )
    real = real.T if is_time_first else real
    if way == _UNMASKED or (way.endswith(PADDING_MASK) and documents is not None):
        raise AccessError(
            f"its head has attention, which would read padding or other documents. Give the head's "
            f"forward an argument {MASK}, or set the term's mask to None."
        )
    if way.endswith(PADDING_MASK):
        return {way: ~real & real.any(-1, keepdim=True)}  # An empty row would give NaN.
    if way == MASK and documents is None:
        return {MASK: real.long()}
    attends = real[:, None, :].expand(-1, real.shape[1], -1)
    if documents is not None:
        documents = (documents.T if is_time_first else documents).to(value.device)
        attends = attends & (documents[:, :, None] == documents[:, None, :])
    if way == MASK:
        return {MASK: attends[:, None]}
    attends = attends | torch.eye(real.shape[1], dtype=torch.bool, device=value.device)
    if way == _TORCHS:
        is_stack = isinstance(head, nn.TransformerEncoder)
        heads = (head.layers[0] if is_stack else head).self_attn.num_heads
        return {"mask" if is_stack else "src_mask": ~attends.repeat_interleave(heads, 0)}
    attends = attends.tril() if way == _CAUSAL_BLOCK else attends
    return {MASK: (~attends[:, None]).to(value.dtype) * torch.finfo(value.dtype).min}
