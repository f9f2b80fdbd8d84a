"""The documents of a batch of tokens, and the keys under which a teacher's dump has them."""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from accessmix.core.sites import nested
from accessmix.dump.files.shard import bytes_of
from accessmix.errors import AccessError
from accessmix.model import positions
from accessmix.model.positions import BATCH_FIRST, MASK, Tokens

_BESIDE_THE_TOKENS = (
    *("input_ids", MASK, "position_ids", "cache_position", "cu_seq_lens_q", "cu_seq_lens_k"),
    *("max_length_q", "max_length_k", "seq_idx", "labels", "shift_labels", "logits_to_keep"),
    "num_items_in_batch",
)
"""The arguments that say where the documents lie, or that only a model's loss reads."""


class Documents(NamedTuple):
    tokens: list[Tensor]
    """Each document's, on the CPU, in the order of the batch."""
    places: Tensor
    """`[batch, time]`, true where one of those tokens stands."""

    def keys(self) -> Tensor:
        """For each document, 128 bits of its tokens' hash, and its length. Dumps store these."""
        hashes = [hashlib.blake2b(bytes_of(each), digest_size=16).digest() for each in self.tokens]
        rows = [
            (*struct.unpack("<2q", h), len(t)) for h, t in zip(hashes, self.tokens, strict=True)
        ]
        return torch.tensor(rows, dtype=torch.int64, device="cpu").reshape(-1, 3)


def documents_in(arguments: Mapping[str, Any], packed_mask: Tensor | None = None) -> Documents:
    """The documents in a call's `arguments`. `packed_mask` marks a packed row's real tokens."""
    for name, value in arguments.items():
        is_neutral = name == "token_type_ids" and value is not None and not value.any()
        if name not in _BESIDE_THE_TOKENS and nested.tensors(value) and not is_neutral:
            raise AccessError(
                f"A teacher's dump finds a document by its tokens alone, but the model is given "
                f"{name!r} too. Use a live teacher. If the teacher doesn't need that input, leave "
                "it out, as with am.Teacher(dump=..., inputs={'input_ids': 'input_ids', ...})."
            )
    ids, mask = arguments.get("input_ids"), arguments.get(MASK)
    if not isinstance(ids, Tensor) or ids.dim() != 2 or ids.is_floating_point():
        raise AccessError("A teacher's dump needs input_ids, as whole numbers of [batch, time].")
    # transformers tells documents apart by their positions only if it is given no mask.
    position_ids = arguments.get("position_ids") if mask is None else None
    tokens = Tokens(mask, MASK, position_ids, arguments.get("cu_seq_lens_q"))
    numbers = positions.laid_documents(tokens, ids.shape, BATCH_FIRST)
    mask = packed_mask if mask is None else mask
    places = (
        torch.ones_like(ids, dtype=torch.bool)
        if mask is None
        else positions.real_tokens(Tokens(mask))[0]
    )
    if places.shape != ids.shape:
        raise AccessError(
            "A teacher's dump holds whole documents, so the model can't have a cache."
        )
    rows = torch.arange(len(ids), device=ids.device)[:, None].expand_as(ids)
    numbers = rows if numbers is None else numbers * len(ids) + rows
    lengths = numbers[places].unique_consecutive(return_counts=True)[1]
    return Documents(list(ids[places].to("cpu", torch.int64).split(lengths.tolist())), places)
