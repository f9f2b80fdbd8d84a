"""The patch that turns off the fast path of torch's Transformer encoder.

In eval mode, that path skips the encoder's children and passes on nested tensors. It also leaves
zeros at the padding, which a model may depend on, as when it takes a mean over all positions. So
those zeros are put in where it would have made them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.backends import mha

from accessmix.engines.patch import AttributePatch, Override

MODULE_SWITCHES = {
    nn.TransformerEncoder: "use_nested_tensor",
    nn.TransformerEncoderLayer: "activation_relu_or_gelu",
}
"""The attributes that traced code sets to false, as it can't reach the global switch."""


def _would_nest(encoder: Any, src: Tensor, mask: Tensor | None, padding: Tensor | None) -> bool:
    """Whether the encoder would have passed on nested tensors."""
    if torch.compiler.is_compiling() or padding is None or mask is not None:
        return False
    first = encoder.layers[0]
    if not getattr(encoder, "use_nested_tensor", False) or first.training:
        return False
    if src.is_nested or src.dim() != 3 or src.device.type not in ("cpu", "cuda", "xpu"):
        return False
    parts = (first.self_attn.out_proj, first.norm1, first.norm2, first.linear1, first.linear2)
    tensors = [src, first.self_attn.in_proj_weight, first.self_attn.in_proj_bias]
    tensors += [tensor for part in parts for tensor in (part.weight, part.bias)]
    # torch's own test of this would take a watch on functions for a subclass.
    has_subclass = any(type(tensor) not in (Tensor, nn.Parameter) for tensor in tensors)
    if torch.is_autocast_enabled() or has_subclass:
        return False
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return False
    padding = padding != 0
    is_at_the_end = not (padding[:, :-1] & ~padding[:, 1:]).any()
    return is_at_the_end or not getattr(encoder, "mask_check", True)


def _with_zeros_at_padding(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    would_nest, namespace = _would_nest, SimpleNamespace

    def forward(
        self: Any,
        src: Tensor,
        mask: Any = None,
        src_key_padding_mask: Any = None,
        *a: Any,
        **k: Any,
    ) -> Tensor:
        if not would_nest(self, src, mask, src_key_padding_mask):
            return original(self, src, mask, src_key_padding_mask, *a, **k)
        without_norm = namespace(layers=self.layers, norm=None)
        output = original(without_norm, src, mask, src_key_padding_mask, *a, **k)
        output = output.masked_fill((src_key_padding_mask != 0)[..., None], 0.0)
        return output if self.norm is None else self.norm(output)

    # `torch.jit.script` reads the original's source, and looks its names up in these globals.
    names = original.__globals__
    in_torch = FunctionType(forward.__code__, names, None, (None, None), forward.__closure__)
    return functools.update_wrapper(in_torch, original)


class _NoFastPath(AttributePatch):
    _was_enabled: bool | None = None

    def install(self) -> None:
        if self._was_enabled is None:
            self._was_enabled = mha.get_fastpath_enabled()
        if self._was_enabled:
            super().install()
        mha.set_fastpath_enabled(False)

    def uninstall(self) -> None:
        super().uninstall()
        if self._was_enabled:
            mha.set_fastpath_enabled(True)
        self._was_enabled = None


def _overrides() -> list[Override]:
    encoder = nn.TransformerEncoder
    return [Override(encoder, "forward", _with_zeros_at_padding(encoder.forward))]


patch = _NoFastPath(_overrides)
