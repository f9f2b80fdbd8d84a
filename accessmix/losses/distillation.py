"""Losses between a student's tensor and a teacher's. None of them detaches the teacher."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from accessmix.engines.vocabulary import Classes, classes_of
from accessmix.errors import AccessError, check_count, check_number, listed
from accessmix.losses.maths import (
    Loss,
    check_dim,
    features_last,
    mismatch,
    no_autocast,
    read_mask,
    rescaled,
    rows,
    token_count,
    token_mean,
    tokens,
    unit_length,
    warn_of_constant,
    widen,
)
from accessmix.losses.token_loss import ReadyTokenLoss


class Hint(ReadyTokenLoss):
    """`(student - teacher)^2`, averaged over the features and then over the tokens.

    The term's head is the regressor. Romero et al. 2015, "FitNets: Hints for Thin Deep Nets",
    arXiv:1412.6550, whose half sum of squares differs from this mean by a constant factor.
    """

    needs_dim = False

    def per_token(self, student: Tensor, teacher: Tensor) -> Tensor:
        return (student - teacher).square().mean(-1)


class TopClasses(NamedTuple):
    """A teacher's likeliest classes, in the place of its logits."""

    numbers: Tensor
    """`[..., k]`, the likeliest first."""
    log_probabilities: Tensor
    """`[..., k + 1]`. The last is that of all other classes together."""
    temperature: float

    @staticmethod
    def of(logits: Tensor, count: int, temperature: float) -> TopClasses:
        classes = Classes(logits.shape[-1])
        log_p = _log_probabilities(classes, widen(logits), temperature)
        numbers = classes.top(log_p, count)
        return TopClasses(numbers, _with_rest(classes, log_p, numbers), temperature)


class SoftTargets(ReadyTokenLoss):
    """`T^2 * KL(softmax(teacher / T) || softmax(student / T))` of logits `[..., classes]`.

    Summed over the classes, averaged over the tokens. A class that the teacher rules out, with -inf
    or a very low logit, adds 0; one that only the student rules out makes the loss infinite. Hinton
    et al. 2015, "Distilling the Knowledge in a Neural Network", arXiv:1503.02531.

    Args:
        divergence: "forward" is the formula above, and "reverse" is `KL(student || teacher)`.
            "symmetric" is the mean of the two.
            "jsd" is `beta * KL(teacher || m) + (1 - beta) * KL(student || m)`, with
            `m = beta * teacher + (1 - beta) * student`. Agarwal et al. 2024, "On-Policy
            Distillation of Language Models", arXiv:2306.13649. All are times `T^2`.
        beta: The teacher's part in "jsd", between 0 and 1. By default it is 0.5.
        top_k: Compare the teacher's k likeliest classes, and one more that holds all the rest.
        classes: Compare the first n classes of both, whose vocabularies may be padded differently.
    """

    is_over_classes = True
    divergence = "forward"
    beta = 0.5
    top_k: int | None = None
    classes: int | None = None

    def __init__(
        self,
        temperature: float = 1.0,
        dim: int | None = None,
        *,
        divergence: str = "forward",
        beta: float | None = None,
        top_k: int | None = None,
        classes: int | None = None,
    ) -> None:
        super().__init__(dim)
        self.temperature = check_temperature(temperature)
        if divergence not in _DIVERGENCES:
            raise AccessError(f"divergence must be {listed(_DIVERGENCES)}, not {divergence!r}.")
        if divergence != "forward":
            self.divergence = divergence
        if beta is not None:
            self.beta = check_number(beta, "beta")
            if divergence != "jsd" or not 0 < self.beta < 1:
                raise AccessError(
                    f"beta is for divergence='jsd', and lies between 0 and 1, but it is {beta} "
                    f"with {divergence!r}. For either end, write 'forward' or 'reverse'."
                )
        if top_k is not None:
            self.top_k = check_count(top_k, "top_k", least=1)
        if classes is not None:
            self.classes = check_count(classes, "classes", least=2)

    def check_shapes(self, tensors: Sequence[Any]) -> None:
        student, teacher = tensors
        sizes = (student.shape[-1], teacher.shape[-1])
        if student.shape[:-1] != teacher.shape[:-1] or (
            self.classes is None and sizes[0] != sizes[1]
        ):
            fix = (
                "Give the term a head that maps the first onto the second. If one vocabulary is "
                "only padded further, set classes to the size of the tokenizer's."
            )
            raise mismatch(self, "two tensors of one shape", student, teacher, fix)
        if self.classes is not None and self.classes > min(sizes):
            raise mismatch(
                self, f"{self.classes} classes or more", student, teacher, "Lower classes."
            )
        if getattr(teacher, "refusal", "") and self.classes not in (None, sizes[1]):
            raise AccessError(
                f"The teacher's top classes were stored out of {sizes[1]}, so they can't be "
                f"compared over {self.classes}. Pass classes={self.classes} to dump_teacher too."
            )
        if sizes[0] == 1:
            warn_of_constant(self, "there is one class. Put the classes last, and give 2 or more.")

    def per_token(self, student: Tensor, teacher: Any) -> Tensor:
        classes, both = classes_of(student, teacher)
        log_q, log_p = [
            self._over_first(classes, each) if isinstance(each, Tensor) else each for each in both
        ]
        if isinstance(log_p, TopClasses):
            numbers, log_p = self._top_of_stored(log_p)
        elif self.top_k is not None and self.top_k < (self.classes or classes.count):
            numbers = classes.top(log_p, self.top_k)
            log_p = _with_rest(classes, log_p, numbers)
        else:
            return classes.sum(self._by_class(log_p, log_q)) * self.temperature**2
        log_q = _with_rest(classes, log_q, numbers)
        return self._by_class(log_p, log_q).sum(-1) * self.temperature**2

    def _over_first(self, classes: Classes, logits: Tensor) -> Tensor:
        logits = logits if self.classes is None else classes.first(logits, self.classes)
        return _log_probabilities(classes, logits, self.temperature)

    def _top_of_stored(self, top: TopClasses) -> tuple[Tensor, Tensor]:
        stored, count = top.numbers.shape[-1], self.top_k
        if count is None or count > stored or self.temperature != top.temperature:
            raise AccessError(
                f"The teacher's dump holds its top {stored} classes at the temperature "
                f"{top.temperature:g}. Write SoftTargets({top.temperature:g}, top_k={stored}), or "
                "dump it again."
            )
        kept, others = top.log_probabilities.split([count, stored + 1 - count], -1)
        return top.numbers[..., :count], torch.cat([kept, others.logsumexp(-1, True)], -1)

    def _by_class(self, log_p: Tensor, log_q: Tensor) -> Tensor:
        if self.divergence == "forward":
            return _relative_entropies(log_p, log_q)
        if self.divergence == "reverse":
            return _relative_entropies(log_q, log_p)
        if self.divergence == "symmetric":
            return (_relative_entropies(log_p, log_q) + _relative_entropies(log_q, log_p)) / 2
        # At -inf on both sides, the mixture's gradient would be NaN.
        log_p, log_q = [each.clamp(min=torch.finfo(each.dtype).min / 2) for each in (log_p, log_q)]
        log_m = torch.logaddexp(log_p + math.log(self.beta), log_q + math.log1p(-self.beta))
        # Where both agree, the mixture must have no rounding error.
        log_m = torch.where(log_p == log_q, torch.lerp(log_q, log_p, self.beta), log_m)
        of_student, of_teacher = [_relative_entropies(each, log_m) for each in (log_q, log_p)]
        return torch.lerp(of_student, of_teacher, self.beta)


_DIVERGENCES = ("forward", "reverse", "symmetric", "jsd")


def check_temperature(temperature: object) -> float:
    number = check_number(temperature, "temperature")
    if number <= 0:
        raise AccessError(f"temperature must be above 0, not {number}.")
    return number


def _log_probabilities(classes: Classes, logits: Tensor, temperature: float) -> Tensor:
    if temperature < 1:
        # The division would overflow a row that is all `finfo.min`. Softmax ignores a shift.
        logits = logits - classes.largest(logits)
    return classes.log_softmax(logits if temperature == 1 else logits / temperature)


def _with_rest(classes: Classes, log_p: Tensor, numbers: Tensor) -> Tensor:
    """The log-probabilities of the classes `numbers`, and then that of all others together."""
    rest = classes.logsumexp(classes.without(log_p, numbers))
    return torch.cat([classes.at(log_p, numbers), rest[..., None]], -1)


def _relative_entropies(log_p: Tensor, log_q: Tensor) -> Tensor:
    """Each class's part of the KL. The `q - p` add up to 0, and cancel the gradient where p is q.

    Without them, a student that starts as its teacher would get rounding errors as its gradient,
    which a `gradient_share` would scale up.
    """
    p = log_p.exp()
    # Where p is 0 the ratio may be infinite or NaN, and multiplying it by 0 would give NaN.
    return torch.addcmul(log_q.exp() - p, p, torch.where(p == 0, 0.0, log_p - log_q))


class Cosine(ReadyTokenLoss):
    """`1 - cos(student, teacher)` along the features, averaged over the tokens.

    The cosine with a zero vector is 0. Sanh et al. 2019, "DistilBERT, a distilled version of BERT",
    arXiv:1910.01108.
    """

    def per_token(self, student: Tensor, teacher: Tensor) -> Tensor:
        return 1 - (unit_length(student) * unit_length(teacher)).sum(-1)


class AttentionTransfer(Loss):
    """`(Q(student) - Q(teacher))^2` of feature maps `[batch, channels, *positions]`.

    `Q` is the mean square over the channels, flattened and scaled to unit length, so the channel
    counts may differ. Averaged over batch and positions. Zagoruyko and Komodakis 2017, "Paying More
    Attention to Attention", arXiv:1612.03928, whose equation has the norm in place of this mean.
    """

    def __call__(self, student: Tensor, teacher: Tensor) -> Tensor:
        if student.dim() < 3 or (len(student), student.shape[2:]) != (
            len(teacher),
            teacher.shape[2:],
        ):
            need = "maps [batch, channels, *positions] that differ only in channels"
            raise mismatch(self, need, student, teacher, "Pool or resize in the term's head.")
        return token_mean((self._attention(student) - self._attention(teacher)).square(), None)

    def _attention(self, maps: Tensor) -> Tensor:
        return unit_length(rescaled(widen(maps).flatten(2), (1, 2)).square().mean(1))


class SimilarityPreserving(Loss):
    """`||G(student) - G(teacher)||_F^2 / batch^2` of tensors `[batch, ...]`.

    `G` holds the dot products between the batch's flattened samples, each row scaled to unit
    length. With a mask, padding is zeroed, and samples that are all padding don't count. Tung and
    Mori 2019, "Similarity-Preserving Knowledge Distillation", arXiv:1907.09682.
    """

    def __call__(self, student: Tensor, teacher: Tensor, mask: Tensor | None = None) -> Tensor:
        if student.dim() < 2 or teacher.dim() < 2 or len(student) != len(teacher):
            need = "tensors [batch, ...] of one batch"
            raise mismatch(self, need, student, teacher, "Put the batch first.")
        if isinstance(mask, Tensor) and student.shape[:-1] != teacher.shape[:-1]:
            need = "tensors that differ only in their last dimension, if there is a mask"
            raise mismatch(self, need, student, teacher, "Put the features last.")
        mask = read_mask(self, student, mask)
        with no_autocast(student):
            difference = self._similarities(student, mask) - self._similarities(teacher, mask)
        samples = None if mask is None else mask.unsqueeze(-1).flatten(1).any(1)
        return difference.square().sum() / token_count(difference.diagonal(), samples) ** 2

    def _similarities(self, tensor: Tensor, mask: Tensor | None) -> Tensor:
        samples = rescaled(tokens(tensor, mask).flatten(1), (0, 1))
        return unit_length(samples @ samples.T)


class LinearCKA(Loss):
    """`1 - ||X^T Y||_F^2 / (||X^T X||_F ||Y^T Y||_F)` of tensors `[..., features]`.

    `X` and `Y` have a row for each token and centred columns; their widths may differ. The loss is
    0 where either has no variance, as with fewer than two tokens. Kornblith et al. 2019,
    "Similarity of Neural Network Representations Revisited", arXiv:1905.00414.
    """

    dim: int | None = None

    def __init__(self, dim: int | None = None) -> None:
        if dim is not None:
            self.dim = check_dim(dim)

    def __call__(self, student: Tensor, teacher: Tensor, mask: Tensor | None = None) -> Tensor:
        student, teacher = features_last([student, teacher], -1 if self.dim is None else self.dim)
        return self.along_last(student, teacher, mask)

    def along_last(self, student: Tensor, teacher: Tensor, mask: Tensor | None) -> Tensor:
        if student.shape[:-1] != teacher.shape[:-1]:
            need = "tensors that differ only in their last dimension"
            raise mismatch(self, need, student, teacher, "Set dim, or flatten them.")
        mask = read_mask(self, student, mask)
        with no_autocast(student):
            x, y = self._centred(student, mask), self._centred(teacher, mask)
            y = y.to(x.dtype)
            cross = (x.T @ y).square().sum()
            scale = (x.T @ x).square().sum() * (y.T @ y).square().sum()
        flat = scale == 0
        return torch.where(flat, 0.0, 1 - cross * torch.where(flat, 1.0, scale).rsqrt())

    def _centred(self, tensor: Tensor, mask: Tensor | None) -> Tensor:
        mask = None if mask is None else mask.reshape(-1)
        matrix = tokens(rows(tensor), mask)
        if matrix.numel() == 0:
            return matrix
        # The mean of equal numbers is rounded, so subtracting it would leave an error that counts
        # as variance. Subtracting one real token first makes a constant column exactly 0.
        first = matrix[:1] if mask is None else matrix[mask.int().argmax(0, keepdim=True)]
        matrix = tokens(matrix - first.detach(), mask)
        matrix = tokens(matrix - matrix.sum(0) / token_count(matrix[:, 0], mask), mask)
        # CKA ignores scale, and its eighth powers would leave float32's range.
        return unit_length(matrix.flatten()).reshape(matrix.shape)
