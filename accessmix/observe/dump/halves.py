"""Refuse the mask of one half of an encoder-decoder for the tokens of the other.

Shapes don't tell the two apart if sources and targets are padded to one length.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from torch import nn

from accessmix.core.sites.kinds import INPUT
from accessmix.core.sites.tree import Tree
from accessmix.core.taps import Route
from accessmix.errors import AccessError
from accessmix.observe.dump.forward import hugging_face_model
from accessmix.observe.dump.tokens import BatchKeys
from accessmix.recording import BATCH

ENCODER, DECODER = "encoder", "decoder"
_HALF_OF_MASK = {"attention_mask": ENCODER, "decoder_attention_mask": DECODER}
_DECODER_TOKENS = ("labels", "decoder_input_ids", "decoder_inputs_embeds")
_ENCODER_ARGUMENTS = ("", "0", "input_ids", "inputs_embeds", "attention_mask")
_READS_THE_ENCODER = re.compile(
    r"enc_to_dec_proj|(EncDecAttention|encoder_attn|cross_?att\w+)\.(self\.)?(k|v|key|value)(_proj)?\b"
)


class Halves:
    def __init__(self, model: nn.Module, keys: BatchKeys) -> None:
        self._keys = keys
        self._masked = _HALF_OF_MASK.get(keys.mask) if isinstance(keys.mask, str) else None
        self._has_both = False
        """Whether the batch under way has tokens for each half."""
        self._model_path = self._encoder_path = ""
        tree = Tree(model)
        inner = hugging_face_model(tree.root) if self._masked else None
        if inner is not None and getattr(inner.config, "is_encoder_decoder", False):
            paths = {key: path for key, (path, _) in tree.modules().items()}
            encoder = getattr(inner, "get_encoder", lambda: inner)()
            if encoder is not inner and id(encoder) in paths:
                self._model_path, self._encoder_path = paths[id(inner)], paths[id(encoder)]

    def check_batch(self, batch: Any) -> None:
        # With no tokens of its own, BART's decoder takes the encoder's.
        is_known = bool(self._encoder_path) and isinstance(batch, Mapping)
        self._has_both = is_known and not batch.keys().isdisjoint(_DECODER_TOKENS)
        for key in self._keys.keep if self._has_both else ():
            if getattr(batch.get(key), "ndim", 0) > 1:
                self._check(f"{BATCH}{key}", _half_of_argument(str(key)))

    def check_site(self, route: Route, key: str) -> None:
        if self._has_both:
            self._check(route.site(key), self._half_of(route, key.partition(".")[0]))

    def _half_of(self, route: Route, name: str) -> str | None:
        path = route.path
        if name.startswith("encoder_") or name == "key_value_states":
            return ENCODER
        if _is_within(path, self._encoder_path) or _READS_THE_ENCODER.search(path):
            return ENCODER
        if _is_within(self._encoder_path, path):  # The module holds both halves.
            return _half_of_argument(name) if route.kind is INPUT else DECODER
        return DECODER if _is_within(path, self._model_path) else None

    def _check(self, name: str, half: str | None) -> None:
        if half not in (None, self._masked):
            mask = self._keys.mask
            raise AccessError(
                f"{name!r} has the {half}'s tokens, which are not those that {mask!r} marks. Dump "
                "each half with its own mask, to its own folder. If you do mean this mask, pass "
                f"mask=lambda batch: batch[{mask!r}]."
            )


def _half_of_argument(name: str) -> str | None:
    if name == "labels" or name.startswith("decoder_"):
        return DECODER
    return ENCODER if name in _ENCODER_ARGUMENTS else None


def _is_within(path: str, outer: str) -> bool:
    return not outer or f"{path}.".startswith(f"{outer}.")
