"""Ready heads for terms."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accessmix.core.module_call import signature_of
from accessmix.errors import AccessError, check_count, check_number
from accessmix.gather import gather
from accessmix.model.decoder import Decoder
from accessmix.pickling import Pickled

__all__ = [
    "Center",
    "DecoderLayer",
    "Join",
    "LastToken",
    "MeanOfTokens",
    "ModelHead",
    "RandomMask",
    "Residual",
    "ReverseGradient",
]


class ModelHead(Pickled):
    """A language model's own way from its last block to its logits, as a term's head.

    That is its final norm, its output layer, and any projection, scale or soft cap. They stay the
    model's. The way is compared once, on a few tokens, with the model's own logits.

    >>> early_exit = am.Term(
    ...     "**.2/hidden_states", am.losses.DeepSupervision(), head=am.heads.ModelHead(),
    ...     inputs=["labels"],
    ... )
    """

    def __repr__(self) -> str:
        return "ModelHead()"


class FunctionStage(Pickled, nn.Module):
    """A function among the stages of a head."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def extra_repr(self) -> str:
        return str(getattr(self.function, "__name__", self.function))


class ForModel(Pickled, nn.Module):
    """A head that makes its layers when its term is put on a language model."""

    def build_once(self, root: nn.Module) -> None:
        if not [*self.children()]:
            decoder = Decoder(root, type(self).__name__)
            self.build(decoder)
            decoder.place(self)

    def build(self, decoder: Decoder) -> None:
        raise NotImplementedError


class DecoderLayer(ForModel):
    """A new layer of the same kind as a language model's last one, followed by a new final norm.

    It is a copy of the model's decoder with one layer and no embeddings, so that it has the
    family's own positions and masks.
    """

    def build(self, decoder: Decoder) -> None:
        config = copy.deepcopy(decoder.config)
        count = config.num_hidden_layers
        for key, value in list(vars(config).items()):
            if "layer" in key and isinstance(value, list) and len(value) == count:
                setattr(config, key, value[-1:])
        if getattr(config, "first_k_dense_replace", count) < count:
            config.first_k_dense_replace = 0
        config.num_hidden_layers, config.vocab_size, config.pad_token_id = 1, 1, None
        self.decoder = decoder.model_class(config)
        self.decoder.set_input_embeddings(nn.Identity())

    def forward(
        self, hidden: Tensor, attention_mask: Tensor | None = None, documents: Tensor | None = None
    ) -> Tensor:
        hidden = hidden.to(next(self.parameters()).dtype)
        takes_positions = "position_ids" in signature_of(self.decoder).named
        if documents is None:
            tokens: dict[str, Any] = {"attention_mask": attention_mask}
            if takes_positions and attention_mask is not None:  # Padding may come first.
                tokens["position_ids"] = (attention_mask.cumsum(1) - 1).clamp(min=0)
        elif takes_positions:
            tokens = {"position_ids": _positions_in(documents)}
        else:
            raise AccessError(f"A {type(self.decoder).__name__} can't keep packed documents apart.")
        return self.decoder(inputs_embeds=hidden, use_cache=False, **tokens)[0]  # type: ignore[no-any-return]


def _positions_in(documents: Tensor) -> Tensor:
    steps = torch.arange(documents.shape[1], device=documents.device)
    is_first = documents != documents.roll(1, 1)
    return steps - (steps * is_first).cummax(1).values


def _real_tokens(
    head: nn.Module, hidden: Tensor, mask: Tensor | None, documents: Tensor | None
) -> Tensor:
    if hidden.dim() != 3 or (mask is not None and mask.shape != hidden.shape[:2]):
        raise AccessError(
            f"{type(head).__name__} needs [batch, tokens, features], and a mask [batch, tokens]."
        )
    if documents is not None and (documents[:, 0] != documents[:, -1]).any():
        raise AccessError(f"{type(head).__name__} needs one document in a row. Don't pack them.")
    return torch.ones_like(hidden[..., 0], dtype=torch.bool) if mask is None else mask != 0


class LastToken(Pickled, nn.Module):
    """Takes `[batch, tokens, features]` to the features of each row's last real token."""

    def forward(
        self, hidden: Tensor, attention_mask: Tensor | None = None, documents: Tensor | None = None
    ) -> Tensor:
        last = _real_tokens(self, hidden, attention_mask, documents).cumsum(1).argmax(1)
        return hidden[torch.arange(len(hidden), device=hidden.device), last]


class MeanOfTokens(Pickled, nn.Module):
    """Takes `[batch, tokens, features]` to each row's mean over its real tokens."""

    def forward(
        self, hidden: Tensor, attention_mask: Tensor | None = None, documents: Tensor | None = None
    ) -> Tensor:
        real = _real_tokens(self, hidden, attention_mask, documents)[..., None]
        return torch.where(real, hidden / real.sum(1, keepdim=True).clamp(min=1), 0.0).sum(1)


class RandomMask(Pickled, nn.Module):
    """Zeroes all features of a random `ratio` of the positions in training, and scales nothing.

    Args:
        dim: The dimension of the features, which is 1 for a convolution's maps.
    """

    def __init__(self, ratio: float, dim: int) -> None:
        super().__init__()
        self.ratio, self.dim = check_number(ratio, "ratio"), dim
        if not 0 <= self.ratio < 1:
            raise AccessError(f"ratio must be at least 0 and below 1, not {ratio}.")

    def forward(self, tensor: Tensor) -> Tensor:
        if not self.training:
            return tensor
        shape = tensor.narrow(self.dim, 0, 1).shape
        return tensor.masked_fill(torch.rand(shape, device=tensor.device) < self.ratio, 0.0)


class Join(Pickled, nn.Module):
    """Joins the tensor and the stage's inputs along `dim`."""

    def __init__(self, dim: int = -1) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, *tensors: Tensor) -> Tensor:
        return torch.cat(tensors, self.dim)


class Residual(Pickled, nn.Sequential):
    """Adds the result of its layers to their input."""

    def forward(self, input: Tensor) -> Tensor:
        return input + super().forward(input)  # type: ignore[no-untyped-call,no-any-return]


class Center(Pickled, nn.Module):
    """Subtracts a running mean from `[examples, features]`, as DINO does from its teacher's logits.

    After each step, the mean keeps `momentum` of itself, and takes the rest from that step's
    examples on all ranks.
    """

    center: Tensor

    def __init__(self, features: int, momentum: float = 0.9) -> None:
        super().__init__()
        self.momentum = check_number(momentum, "momentum")
        self.register_buffer("center", torch.zeros(check_count(features, "features", least=1)))
        self._sums: Tensor | None = None
        """This rank's sum of the step's examples, and then their number."""

    def forward(self, tensor: Tensor) -> Tensor:
        if tensor.shape[1:] != self.center.shape:
            raise AccessError(
                f"Center needs [examples, {len(self.center)}], not {list(tensor.shape)}."
            )
        if self.training and torch.is_grad_enabled():
            sums = F.pad(tensor.detach().float(), (0, 1), value=1.0).sum(0)
            self._sums = sums if self._sums is None else self._sums + sums
        return tensor - self.center.to(tensor.device)

    @torch.no_grad()
    def after_optimizer_step(self) -> None:
        own = F.pad(0 * self.center.float(), (0, 1)) if self._sums is None else self._sums
        sums, self._sums = gather(own[None]).sum(0).to(self.center.device), None
        mean = sums[:-1] / sums[-1]  # It is no number if a step had no examples, or overflowed.
        moved = self.center.lerp(mean.to(self.center.dtype), 1 - self.momentum)
        self.center.copy_(torch.where(mean.isfinite().all(), moved, self.center))


class ReverseGradient(Pickled, nn.Module):
    """Passes its input on, and multiplies the gradient by `-scale`.

    The later stages then learn the term's task, while the model learns to defeat them. Ganin et al.
    2016, "Domain-Adversarial Training of Neural Networks", arXiv:1505.07818.
    """

    def __init__(self, scale: float = 1.0) -> None:
        super().__init__()
        self.scale = check_number(scale, "scale")

    def forward(self, tensor: Tensor) -> Tensor:
        return tensor.detach() - self.scale * (tensor - tensor.detach())
