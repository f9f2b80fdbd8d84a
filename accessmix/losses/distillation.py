"""Losses between a student's tensor and a teacher's. None of them detaches the teacher."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from accessmix.errors import AccessError, check_number
from accessmix.losses.maths import (
    Loss,
    mismatch,
    no_autocast,
    rows,
    token_count,
    token_mean,
    token_pair,
    tokens,
    widen,
)


class Hint(Loss):
    """`(student - teacher)^2`, averaged over the last dimension and then over the tokens.

    The term's head is the regressor. Romero et al. 2015, "FitNets: Hints for Thin Deep Nets",
    arXiv:1412.6550, whose half sum of squares differs from this mean by a constant factor.
    """

    def __call__(self, student: Tensor, teacher: Tensor, mask: Tensor | None = None) -> Tensor:
        student, teacher = token_pair(self, student, teacher, mask)
        return token_mean((student - teacher).square().mean(-1), mask)


class SoftTargets(Loss):
    """`T^2 * KL(softmax(teacher / T) || softmax(student / T))` of logits `[..., classes]`.

    Summed over the classes, averaged over the tokens. Hinton et al. 2015, "Distilling the Knowledge
    in a Neural Network", arXiv:1503.02531.
    """

    def __init__(self, temperature: float = 1.0) -> None:
        self.temperature = check_number(temperature, "temperature")
        if self.temperature <= 0:
            raise AccessError(f"temperature must be above 0, not {self.temperature}.")

    def __call__(self, student: Tensor, teacher: Tensor, mask: Tensor | None = None) -> Tensor:
        student, teacher = token_pair(self, student, teacher, mask)
        log_q = (student / self.temperature).log_softmax(-1)
        log_p = (teacher / self.temperature).log_softmax(-1)
        # A class that the teacher rules out with -inf adds 0, not NaN.
        log_ratio = torch.where(log_p == float("-inf"), 0.0, log_p - log_q)
        return token_mean((log_p.exp() * log_ratio).sum(-1), mask) * self.temperature**2


class Cosine(Loss):
    """`1 - cos(student, teacher)` along the last dimension, averaged over the tokens.

    Sanh et al. 2019, "DistilBERT, a distilled version of BERT", arXiv:1910.01108.
    """

    def __call__(self, student: Tensor, teacher: Tensor, mask: Tensor | None = None) -> Tensor:
        student, teacher = token_pair(self, student, teacher, mask)
        return token_mean(1 - F.cosine_similarity(student, teacher, dim=-1), mask)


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
        first, second = (
            F.normalize(widen(t).square().mean(1).flatten(1)) for t in (student, teacher)
        )
        return (first - second).square().mean()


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
        with no_autocast(student):
            first, second = (tokens(self, t, mask).flatten(1) for t in (student, teacher))
            difference = F.normalize(first @ first.T) - F.normalize(second @ second.T)
        samples = None if mask is None else (mask != 0).reshape(len(mask), -1).any(1)
        return difference.square().sum() / token_count(difference[:, 0], samples) ** 2


class LinearCKA(Loss):
    """`1 - ||X^T Y||_F^2 / (||X^T X||_F ||Y^T Y||_F)` of tensors `[..., features]`.

    `X` and `Y` have a row for each token and centred columns; their widths may differ. The loss is
    0 where either has no variance, as with fewer than two tokens. Kornblith et al. 2019,
    "Similarity of Neural Network Representations Revisited", arXiv:1905.00414.
    """

    def __call__(self, student: Tensor, teacher: Tensor, mask: Tensor | None = None) -> Tensor:
        if student.shape[:-1] != teacher.shape[:-1]:
            need = "tensors that differ only in their last dimension"
            raise mismatch(self, need, student, teacher, "Put the features last, or flatten them.")
        with no_autocast(student):
            x, y = self._centred(student, mask), self._centred(teacher, mask)
            y = y.to(x.dtype)
            cross = (x.T @ y).square().sum()
            scale = (x.T @ x).square().sum() * (y.T @ y).square().sum()
        flat = scale == 0
        return torch.where(flat, 0.0, 1 - cross * torch.where(flat, 1.0, scale).rsqrt())

    def _centred(self, tensor: Tensor, mask: Tensor | None) -> Tensor:
        tensor = tokens(self, tensor, mask)
        mean = rows(tensor).sum(0) / token_count(tensor[..., 0], mask)
        centred = rows(tokens(self, tensor - mean, mask))
        # CKA ignores scale, and eighth powers would leave float32's range.
        length = centred.detach().norm()
        return centred / torch.where(length == 0, 1.0, length)
