"""Which module takes the labels, and how far ahead its own loss looks in them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from accessmix.core.sites import nested
from accessmix.core.sites.tree import bare_model
from accessmix.errors import AccessError
from accessmix.model import logits
from accessmix.model.probing import probing

_LENGTH = 6


def owner_of_labels(root: nn.Module, path: str) -> nn.Module | None:
    """The innermost module, at `path` or around it, whose `forward` takes `labels` for a loss."""
    owner: Any = None
    for module in logits.modules_around(root, path):
        if hasattr(type(module), "get_base_model"):
            module = bare_model(module.get_base_model())
        # Trainers replace the instance's `forward` with one that takes anything.
        if "labels" in inspect.signature(type(module).forward).parameters:
            # Gemma 3's backbone declares labels and computes no loss. `EncoderDecoderModel`
            # computes one of its own, with another shift than its decoder would.
            generates = logits.is_transformers_model(module) and module.can_generate()
            if owner is None or generates or _is_backbone(owner):
                owner = module
    return owner  # type: ignore[no-any-return]


def _is_backbone(module: Any) -> bool:
    is_bare = logits.is_transformers_model(module) and module.base_model is module
    return is_bare and not module.can_generate()


def label_shift(model: nn.Module, root: nn.Module | None = None) -> int | None:
    """The first position whose label changes the model's own loss; None if that can't be read.

    Pass `root` if a module around `model`, such as PEFT's wrapper, may be sharded.
    """
    bare: Any = bare_model(model)
    if logits.is_transformers_model(bare) and (
        not bare.can_generate() or getattr(bare.config, "is_encoder_decoder", False)
    ):
        return 0
    with probing(bare, bare if root is None else root) as run, _PreciseLoss():
        try:
            return next((at for at in range(_LENGTH) if _counts(run, bare, at)), None)
        except Exception:  # It takes something other than tokens, or returns no loss.
            return None


def _counts(run: Callable[..., Any], model: nn.Module, position: int) -> bool:
    # One label against none shows even where all logits are equal. A model of one's own may
    # ignore no label, and may have just two classes; two rows keep a tie from hiding the change.
    can_ignore = logits.is_transformers_model(model)
    for tokens in logits.few_tokens(model, 1 if can_ignore else 2, _LENGTH).split(1):
        labels = torch.full_like(tokens, -100 if can_ignore else 0)
        changed = labels.clone()
        changed[0, position] = 1
        before, again, after = [
            _loss(logits.run_on(run, model, tokens, labels=each))
            for each in (labels, labels, changed)
        ]
        if not _agree(before, again) or not (can_ignore or before.itemsize >= 4):
            raise AccessError("Noise or rounding would be taken for the label's effect.")
        if not _agree(before, after):
            return True
    return False


def _agree(first: Tensor, second: Tensor) -> bool:
    return torch.allclose(first, second, rtol=1e-6, atol=0, equal_nan=True)


def _loss(output: Any) -> Tensor:
    loss = output["loss"] if isinstance(output, Mapping) else getattr(output, "loss", output)
    (only,) = [tensor for tensor in nested.tensors(loss) if tensor.dim() == 0]
    return only


class _PreciseLoss(TorchFunctionMode):
    """Computes a loss in float32, as half precision would round one label's change away."""

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if args and func in (F.cross_entropy, F.log_softmax, torch.log_softmax, Tensor.log_softmax):
            args = (args[0].float(), *args[1:])
        return func(*args, **(kwargs or {}))
