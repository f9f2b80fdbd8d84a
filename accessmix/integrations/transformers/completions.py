"""The labels of a call in TRL, whose batches hold prompts and completions in several ways."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from accessmix.model.positions import IGNORED, MASK
from accessmix.training.attached.rehearsal import DECODER_IDS
from accessmix.training.terms.term import LABELS, Batch

KEYS_OF_CALL = ("input_ids", MASK, LABELS)
_ROWS = (("chosen_labels", "rejected_labels"), ("completion_labels",))


def has_completions(batch: Batch) -> bool:
    return "completion_mask" in batch or bool(_labelled(batch))


def _labelled(batch: Batch) -> list[Tensor]:
    """The labels of whole rows, in the order in which the trainer joins those."""
    return next(([batch[key] for key in keys] for keys in _ROWS if set(keys) <= set(batch)), [])


def labels_of(batch: Batch, inputs: Batch) -> Tensor | None:
    """A call's tokens at the completions of `batch`, and else -100; None if it has other tokens."""
    is_decoders = inputs.get(DECODER_IDS) is not None
    ids = inputs.get(DECODER_IDS if is_decoders else "input_ids")
    if not (has_completions(batch) and isinstance(ids, Tensor) and ids.dim() == 2):
        return None
    if "completion_mask" in batch:
        tokens = batch.get("completion_ids", batch.get("input_ids"))
        mask = batch["completion_mask"] * batch.get("tool_mask", 1)
        if not isinstance(tokens, Tensor) or tokens.shape != mask.shape:
            return None
        missing = ids.shape[1] - tokens.shape[1]
        labels = F.pad(tokens.masked_fill(mask == 0, IGNORED), (missing, 0), value=IGNORED)
    else:
        widened = [
            F.pad(t, (0, ids.shape[1] - t.shape[1]), value=IGNORED) for t in _labelled(batch)
        ]
        labels = torch.cat(widened)
    labels = labels.to(ids.device)
    if labels.shape != ids.shape:
        return None
    # A decoder is given each label one position later.
    own, ids = (labels[:, :-1], ids[:, 1:]) if is_decoders else (labels, ids)
    return labels if ((own == ids) | (own == IGNORED)).all() else None
