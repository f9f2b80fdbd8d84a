"""Losses between a student's tensor and a teacher's. None of them detaches the teacher."""

from __future__ import annotations

import torch
from torch import Tensor

from accessmix.errors import AccessError, check_number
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


class SoftTargets(ReadyTokenLoss):
    """`T^2 * KL(softmax(teacher / T) || softmax(student / T))` of logits `[..., classes]`.

    Summed over the classes, averaged over the tokens. A class that the teacher rules out, with -inf
    or a very low logit, adds 0; one that only the student rules out makes the loss infinite. Hinton
    et al. 2015, "Distilling the Knowledge in a Neural Network", arXiv:1503.02531.
    """

    def __init__(self, temperature: float = 1.0, dim: int | None = None) -> None:
        super().__init__(dim)
        self.temperature = check_number(temperature, "temperature")
        if self.temperature <= 0:
            raise AccessError(f"temperature must be above 0, not {self.temperature}.")

    def per_token(self, student: Tensor, teacher: Tensor) -> Tensor:
        if student.shape[-1:] == (1,):
            warn_of_constant(self, "there is one class. Put the classes last, and give 2 or more.")
        log_q, log_p = self._log_probabilities(student), self._log_probabilities(teacher)
        p = log_p.exp()
        # Where p is 0 the ratio may be infinite or NaN, and multiplying it by 0 would give NaN.
        log_ratio = torch.where(p == 0, 0.0, log_p - log_q)
        return (p * log_ratio).sum(-1) * self.temperature**2

    def _log_probabilities(self, logits: Tensor) -> Tensor:
        if self.temperature < 1:
            # The division would overflow a row that is all `finfo.min`. Softmax ignores a shift.
            logits = logits - logits.detach().amax(-1, keepdim=True)
        return (logits / self.temperature).log_softmax(-1)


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
