"""Losses against labels, for a head on an intermediate layer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from accessmix import torch_private
from accessmix.engines import graphs
from accessmix.engines.vocabulary import classes_of, has_sharded_classes
from accessmix.errors import AccessError, check_count, check_flag, check_number
from accessmix.losses.maths import (
    Loss,
    checked,
    is_not_whole,
    mismatch,
    rows,
    token_mean,
    tokens,
    warn_of_constant,
    widen,
)
from accessmix.losses.token_loss import TokenLoss


class DeepSupervision(TokenLoss):
    """Cross-entropy of a head's logits `[..., classes]` against class indices `[...]`.

    `-log softmax(logits)[target]`, averaged over the positions that are in the mask and whose
    target is not `ignore_index`. Lee et al. 2015, "Deeply-Supervised Nets", arXiv:1409.5185.

    With `shift=1`, position t predicts the target at t + 1, as in a causal language model. Both
    positions then have to be in the mask. In a term, a model's own `labels` are by default shifted
    as the model's own loss shifts them.
    """

    is_over_classes = True

    def __init__(
        self,
        label_smoothing: float = 0.0,
        ignore_index: int = -100,
        shift: int | None = None,
        dim: int | None = None,
    ) -> None:
        super().__init__(dim, shift)
        smoothing = check_number(label_smoothing, "label_smoothing")
        if not 0 <= smoothing <= 1:
            raise AccessError(f"label_smoothing must be between 0 and 1, not {smoothing}.")
        self.label_smoothing = smoothing
        if isinstance(ignore_index, bool) or not isinstance(ignore_index, int):
            raise AccessError(f"ignore_index must be a whole number, not {ignore_index!r}.")
        self.ignore_index = ignore_index

    def check_shapes(self, tensors: Sequence[Any]) -> None:
        logits, target = tensors
        if target.shape != logits.shape[:-1]:
            need = "logits [..., classes] and a target [...]"
            raise mismatch(self, need, logits, target, "Set dim, or pool in the head.")
        if target.is_floating_point():
            raise AccessError("DeepSupervision needs class indices as its target, not floats.")
        if logits.shape[-1] == 1:
            warn_of_constant(self, "there is one class. Give the head 2 outputs or more.")

    def mean(self, tensors: Sequence[Any], real: Tensor | None) -> Tensor:
        if real is None:  # These are the real tokens of a chunk.
            return token_mean(self.per_token(widen(tensors[0]), tensors[1].long()), None)
        logits, real = rows(widen(tensors[0])), real.reshape(-1)
        target = torch.where(real, tensors[1].reshape(-1).long(), 0)
        return token_mean(self.per_token(_without_gradient_at_padding(logits, real), target), real)

    def per_token(self, logits: Tensor, target: Tensor) -> Tensor:
        # Torch's kernel refuses a class that is too large, and doesn't make the host wait for that.
        # It would skip a -100 that isn't our ignore_index, so negative classes are made too large.
        classes = logits.shape[-1]
        target = torch.where(target < 0, classes, target)
        if has_sharded_classes(logits):
            target = checked(target, target >= classes, _NO_CLASS)
            return _sharded_cross_entropy(logits, target, self.label_smoothing)
        if target.is_cpu and torch.compiler.is_compiling():
            target = checked(target, target >= classes, _NO_CLASS)
        try:
            return F.cross_entropy(
                logits, target, reduction="none", label_smoothing=self.label_smoothing
            )
        except IndexError:
            raise AccessError(_NO_CLASS) from None


def _sharded_cross_entropy(logits: Tensor, target: Tensor, smoothing: float) -> Tensor:
    classes, (own,) = classes_of(logits)
    log_q = classes.log_softmax(own)
    losses = -classes.at(log_q, target[:, None])[:, 0]
    return losses.lerp(-classes.sum(log_q) / classes.count, smoothing) if smoothing else losses


_NO_CLASS = (
    "DeepSupervision got a target that is negative or beyond the logits' classes, and isn't its "
    "ignore_index. Set ignore_index to your padding value, or give the head one output for each "
    "class."
)


def _without_gradient_at_padding(logits: Tensor, counted: Tensor) -> Tensor:
    """`logits` with no gradient at padding, whose NaN softmax would hand back even if unused."""
    is_plain = type(logits) is Tensor and not torch.compiler.is_compiling()
    if not is_plain or torch_private.transform_level() is not None:
        return tokens(logits, counted)
    # A language model's logits are its largest tensor, so they are not copied. The gradient that
    # arrives at this view comes from softmax alone, and may be changed in place.
    logits = logits.view_as(logits)
    if logits.requires_grad:
        padding = ~counted.unsqueeze(-1)
        logits.register_hook(lambda g: None if g is None else g.masked_fill_(padding, 0.0))
    return logits


class InterCTC(Loss):
    """CTC of a decoder's scores `[batch, time, classes]` against targets `[batch, length]`.

    `-log P(target | softmax(scores))` for each sequence, divided by its target's length (at least
    1), then averaged over the batch: `F.ctc_loss`'s "mean". With `per_token=False` there is no
    division by length. Scores may be logits or log-probabilities. With `zero_infinity`, a target
    too long for its input counts as 0.

    Without `input_lengths`, all frames count. Without `target_lengths`, negative labels such as
    -100 are padding, and so are blanks after the last label.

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
        input_lengths = self._lengths(scores, input_lengths, "input_lengths")
        if target_lengths is None:
            targets, target_lengths = self._without_padding(targets)
        else:
            target_lengths = self._lengths(targets, target_lengths, "target_lengths")
        targets = self._checked_targets(targets, target_lengths, scores.shape[-1])
        if scores.numel() == 0:
            return tokens(scores, None).sum()  # This is 0. Torch's CTC refuses an empty tensor.
        log_probs = tokens(scores, _within(scores, input_lengths)).log_softmax(-1).transpose(0, 1)
        # Torch's CTC gives a NaN gradient to a class of probability 0. The true gradient is 0.
        log_probs = torch.where(log_probs == float("-inf"), log_probs.detach(), log_probs)
        arguments = (log_probs, targets, input_lengths, target_lengths, self.blank)
        if torch.compiler.is_compiling():
            values = torch.ops.accessmix.ctc(*arguments, self.zero_infinity)[0]
        else:
            values = F.ctc_loss(*arguments, reduction="none", zero_infinity=self.zero_infinity)
        if self.per_token:
            values = values / target_lengths.to(values.device).clamp(min=1)
        return token_mean(values, None)

    def _lengths(self, padded: Tensor, lengths: Tensor | None, name: str) -> Tensor:
        if lengths is None:
            return torch.full((padded.shape[0],), padded.shape[1], device=padded.device)
        lengths = torch.as_tensor(lengths)
        if lengths.shape != padded.shape[:1]:
            fix = "For a padding mask, pass mask.sum(-1)."
            raise mismatch(self, "one length for each sequence", padded, lengths, fix)
        whole = lengths.long()
        return checked(
            whole,
            is_not_whole(lengths) | (whole < 0) | (whole > padded.shape[1]),
            f"InterCTC needs {name} that are whole numbers from 0 to the padded length. Multiply "
            "relative lengths by that length and round them. If the model subsamples its frames, "
            "pass the lengths after subsampling.",
        ).to(padded.device)

    def _without_padding(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The targets with their labels moved to the front, and the number of labels in each."""
        targets = targets if targets.is_floating_point() else targets.long()
        targets = targets.gather(1, (targets < 0).int().argsort(dim=1, stable=True))
        # A blank between labels then lies within the length, where `_checked_targets` refuses it.
        padding = (targets < 0) | (targets == self.blank)
        return targets, (~padding).sum(1)

    def _checked_targets(self, targets: Tensor, lengths: Tensor, classes: int) -> Tensor:
        """The targets, checked: torch's CTC reads unrelated memory for a label out of range."""
        within, labels = _within(targets, lengths), targets.long()
        wrong = is_not_whole(targets) | (labels < 0) | (labels >= classes) | (labels == self.blank)
        return checked(
            torch.where(within, labels, self.blank),
            within & wrong,
            "InterCTC got a label that is the blank, or isn't one of the scores' classes. Check "
            "that target_lengths leave out the padding, that blank is your vocabulary's blank, "
            "and that the head has one output for each class, the blank included.",
        )


def _within(padded: Tensor, lengths: Tensor) -> Tensor:
    """A mask `[batch, length]` that is true before the end of each sequence."""
    return torch.arange(padded.shape[1], device=padded.device) < lengths[:, None]


def _ctc(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor,
    target_lengths: Tensor,
    blank: int,
    zero_infinity: bool,
) -> tuple[Tensor, Tensor]:
    """Each sequence's loss and its gradient, as an operator whose output shapes are fixed.

    Torch's own returns a table whose shape depends on the lengths, so no full graph can hold it.
    """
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


graphs.define(
    "ctc(Tensor log_probs, Tensor targets, Tensor input_lengths, Tensor target_lengths, "
    "int blank, bool zero_infinity) -> (Tensor, Tensor)",
    _ctc,
    _shapes,
)
torch.library.register_autograd("accessmix::ctc", _backward, setup_context=_save)
