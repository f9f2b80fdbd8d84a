"""Losses against labels, for a head on an intermediate layer."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from accessmix.errors import AccessError, check_count, check_flag, check_number
from accessmix.losses import ctc_operator  # noqa: F401 - defines the operator.
from accessmix.losses.maths import Loss, check_mask, mismatch, token_mean, tokens, widen


class DeepSupervision(Loss):
    """Cross-entropy of a head's logits `[..., classes]` against class indices `[...]`.

    `-log softmax(logits)[target]`, averaged over the positions that are in the mask and whose
    target is not `ignore_index`. Lee et al. 2015, "Deeply-Supervised Nets", arXiv:1409.5185.
    """

    def __init__(self, label_smoothing: float = 0.0, ignore_index: int = -100) -> None:
        smoothing = check_number(label_smoothing, "label_smoothing")
        if not 0 <= smoothing <= 1:
            raise AccessError(f"label_smoothing must be between 0 and 1, not {smoothing}.")
        self.label_smoothing = smoothing
        if not isinstance(ignore_index, int):
            raise AccessError(f"ignore_index must be a whole number, not {ignore_index!r}.")
        self.ignore_index = ignore_index

    def __call__(self, logits: Tensor, target: Tensor, mask: Tensor | None = None) -> Tensor:
        if target.shape != logits.shape[:-1]:
            need = "logits [..., classes] and a target [...]"
            raise mismatch(self, need, logits, target, "Put the classes last, or pool in the head.")
        if target.is_floating_point():
            raise AccessError("DeepSupervision needs class indices as its target, not floats.")
        check_mask(self, logits, mask)
        counted = target != self.ignore_index
        if mask is not None:
            counted = counted & (mask != 0)
        values = F.cross_entropy(
            tokens(self, logits, counted).reshape(-1, logits.shape[-1]),
            torch.where(counted, target, 0).reshape(-1).long(),
            reduction="none",
            label_smoothing=self.label_smoothing,
        )
        return token_mean(values, counted.reshape(-1))


class InterCTC(Loss):
    """CTC of a decoder's scores `[batch, time, classes]` against targets `[batch, length]`.

    `-log P(target | softmax(scores))` for each sequence, divided by its target's length (at least
    1), then averaged over the batch: `F.ctc_loss`'s "mean". With `per_token=False` there is no
    division by length. Scores may be logits or log-probabilities. Lengths that are left out are
    the full ones. With `zero_infinity`, a target too long for its input counts as 0.

    With `takes_from_main` on its term, the total is `(1 - sum of w) * main + sum of w_i * CTC_i`.
    Lee and Watanabe 2021, "Intermediate Loss Regularization for CTC-based Speech Recognition",
    arXiv:2102.03216.
    """

    def __init__(self, blank: int = 0, per_token: bool = True, zero_infinity: bool = True) -> None:
        self.blank = check_count(blank, "blank")
        self.per_token = check_flag(per_token, "per_token")
        self.zero_infinity = check_flag(zero_infinity, "zero_infinity")

    def __call__(
        self,
        scores: Tensor,
        targets: Tensor,
        input_lengths: Tensor | None = None,
        target_lengths: Tensor | None = None,
    ) -> Tensor:
        if scores.dim() != 3 or targets.dim() != 2 or len(scores) != len(targets):
            need = "scores [batch, time, classes] and targets [batch, length]"
            raise mismatch(self, need, scores, targets, "Put the batch first, and pad the targets.")
        if self.blank >= scores.shape[-1]:
            raise AccessError(f"blank is {self.blank}, but there are {scores.shape[-1]} classes.")
        input_lengths = self._lengths(scores, input_lengths)
        target_lengths = self._lengths(targets, target_lengths)
        within = torch.arange(scores.shape[1], device=scores.device) < input_lengths[:, None]
        log_probs = tokens(self, scores, within).log_softmax(-1).transpose(0, 1)
        arguments = (log_probs, targets.long(), input_lengths, target_lengths, self.blank)
        if torch.compiler.is_compiling():
            values = torch.ops.accessmix.ctc(*arguments, self.zero_infinity)[0]
        else:
            values = F.ctc_loss(*arguments, reduction="none", zero_infinity=self.zero_infinity)
        return widen(values / target_lengths.clamp(min=1) if self.per_token else values).mean()

    def _lengths(self, padded: Tensor, lengths: Tensor | None) -> Tensor:
        if lengths is None:
            return torch.full((padded.shape[0],), padded.shape[1], device=padded.device)
        if lengths.shape != padded.shape[:1]:
            fix = "For a padding mask, pass mask.sum(-1)."
            raise mismatch(self, "one length for each sequence", padded, lengths, fix)
        return lengths.to(padded.device, torch.int64)
