"""The mask of a packed batch, whose rows TRL pads without saying where."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

MASK = "attention_mask"
_KEYS = ("input_ids", "labels", "position_ids")


def mask_of(batch: Mapping[str, Any], pad_token_id: int) -> Tensor | None:
    """The padding of a row is its last sequence, if that has only pad tokens and no label."""
    ids, labels, positions = tensors = [batch.get(key) for key in _KEYS]
    if batch.get(MASK) is not None or "cu_seq_lens_q" not in batch:
        return None
    if not (isinstance(ids, Tensor) and isinstance(positions, Tensor)):
        return None
    if any(getattr(each, "shape", None) != ids.shape for each in tensors):
        return None
    sequences = (positions == 0).cumsum(-1)
    is_last = sequences == sequences[..., -1:]
    looks_padded = (ids == pad_token_id) & (labels == -100)
    is_padding = is_last & (looks_padded | ~is_last).all(-1, keepdim=True)
    return (~is_padding).long()
