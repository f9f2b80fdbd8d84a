"""Losses over pairs of tokens, such as attention's. None of them detaches a teacher."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from accessmix.errors import AccessError, check_count, check_flag, check_number
from accessmix.losses.maths import (
    Loss,
    mismatch,
    no_autocast,
    read_mask,
    token_mean,
    tokens,
    unit_length,
    widen,
)

_MASKED_BELOW = -5000.0
"""The limit below which a score is masked: models add -inf, the lowest number, -1e9 or -10,000."""


class AttentionScores(Loss):
    """`(student - teacher)^2` of scores `[batch, heads, queries, keys]`, from before the softmax.

    This is the attention loss of TinyBERT. It is averaged over the scores that neither side masks.
    `mask`, of `[batch, queries]`, leaves out the queries that are padding. If the numbers of heads
    differ, neighbouring heads are averaged until both sides have their greatest common divisor.
    Scores `[batch, queries, keys]` count as one head.
    """

    def __call__(self, student: Tensor, teacher: Tensor, mask: Tensor | None = None) -> Tensor:
        return self.mean_and_count(student, teacher, mask, None)[0]

    def mean_and_count(
        self, student: Tensor, teacher: Tensor, mask: Tensor | None, documents: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        if not 3 <= student.dim() == teacher.dim() <= 4 or (len(student), student.shape[-2:]) != (
            len(teacher),
            teacher.shape[-2:],
        ):
            need = "scores [batch, heads, queries, keys] that differ only in their heads"
            raise mismatch(
                self, need, student, teacher, "Select '@attention/scores' on both sides."
            )
        if student.dim() == 3:
            student, teacher = student.unsqueeze(1), teacher.unsqueeze(1)
        mask = read_mask(self, student[:, 0], mask)
        heads = math.gcd(int(student.shape[1]), int(teacher.shape[1]))
        student, teacher = (widen(s).unflatten(1, (heads, -1)) for s in (student, teacher))
        # The comparison is written this way round so that a NaN counts, and shows in the loss.
        counts = ~((student < _MASKED_BELOW).any(2) | (teacher < _MASKED_BELOW).any(2))
        if mask is not None:
            counts = counts & mask[:, None, :, None]
        if documents is not None:
            counts = counts & _in_one_document(documents)
        student, teacher = (
            torch.where(counts.unsqueeze(2), scores, 0.0).mean(2) for scores in (student, teacher)
        )
        return token_mean((student - teacher).square(), counts), counts.sum()


class AttentionRelations(Loss):
    """`KL(R(teacher) || R(student))`, where `R(a) = softmax(a a^T / sqrt(width))` for each head.

    `a` is the queries, the keys or the values, as `[batch, heads, tokens, width]` or as
    `[batch, tokens, features]`. Each side's heads are joined, and split anew into `heads` relation
    heads, so the two may differ in heads and in width. Without `heads`, there are as many as the
    student has. With `causal`, a token relates only to itself and to earlier ones. Averaged over
    the heads and the tokens; `mask` is `[batch, tokens]`. Wang et al. 2020, "MiniLMv2: Multi-Head
    Self-Attention Relation Distillation for Compressing Pretrained Transformers", arXiv:2012.15828.
    """

    def __init__(self, heads: int | None = None, causal: bool = False) -> None:
        self.heads = None if heads is None else check_count(heads, "heads", least=1)
        self.causal = check_flag(causal, "causal")

    def __call__(self, student: Tensor, teacher: Tensor, mask: Tensor | None = None) -> Tensor:
        return self.in_documents(student, teacher, mask, None)

    def in_documents(
        self, student: Tensor, teacher: Tensor, mask: Tensor | None, documents: Tensor | None
    ) -> Tensor:
        if (
            student.dim() not in (3, 4)
            or teacher.dim() not in (3, 4)
            or (len(student), student.shape[-2]) != (len(teacher), teacher.shape[-2])
        ):
            need = "tensors [batch, heads, tokens, width] of the same batch and tokens"
            raise mismatch(
                self, need, student, teacher, "Select '@attention:input.query' or the like."
            )
        heads = self.heads or (student.shape[1] if student.dim() == 4 else 1)
        student, teacher = _joined(student), _joined(teacher)
        mask = read_mask(self, student, mask)
        length = student.shape[1]
        relates = torch.ones(1, 1, length, length, dtype=torch.bool, device=student.device)
        if self.causal:
            relates = relates.tril()
        if mask is not None:
            relates = relates & mask[:, None, None, :]
        if documents is not None:
            relates = relates & _in_one_document(documents)
        with no_autocast(student):
            log_q = _log_relations(tokens(student, mask), heads, relates)
            log_p = _log_relations(tokens(teacher, mask), heads, relates)
        divergences = torch.where(relates, log_p.exp() * (log_p - log_q), 0.0).sum(-1)
        return token_mean(divergences.mean(1), mask)


class GramAnchoring(Loss):
    """`(X X^T - G G^T)^2`, where X and G are the two sides' features, each token's of length 1.

    Both are `[batch, tokens, features]`, and may differ in their features. Averaged over each
    token's partners in its own sequence, and then over the tokens. Siméoni et al. 2025, "DINOv3",
    arXiv:2508.10104.
    """

    def __call__(self, student: Tensor, teacher: Tensor, mask: Tensor | None = None) -> Tensor:
        return self.in_documents(student, teacher, mask, None)

    def in_documents(
        self, student: Tensor, teacher: Tensor, mask: Tensor | None, documents: Tensor | None
    ) -> Tensor:
        if not student.dim() == teacher.dim() == 3 or student.shape[:2] != teacher.shape[:2]:
            need = "tensors [batch, tokens, features] of the same batch and tokens"
            raise mismatch(self, need, student, teacher, "Flatten or resize the maps in the head.")
        mask = read_mask(self, student, mask)
        with no_autocast(student):
            x, g = [unit_length(tokens(each, mask)) for each in (student, teacher)]
            errors = (x @ x.mT - g @ g.mT).square()
        relates = (
            torch.ones_like(errors[:, :1], dtype=torch.bool) if mask is None else mask[:, None]
        )
        if documents is not None:
            relates = relates & _in_one_document(documents)[:, 0]
        return token_mean((errors * relates).sum(-1) / relates.sum(-1).clamp(min=1), mask)


class GuidedAttention(Loss):
    """Cross-attention's weights, each times `1 - exp(-(n / N - t / T)^2 / (2 * sigma^2))`.

    Query t of T attends to key n of N, so weight away from the diagonal costs. The weights are
    `[batch, heads, queries, keys]`. `key_mask` is `[batch, keys]` or None, and `mask` is
    `[batch, queries]`. Averaged over the heads and the real keys, and then over the real queries.
    Tachibana et al. 2018, "Efficiently Trainable Text-to-Speech System Based on Deep Convolutional
    Networks with Guided Attention", arXiv:1710.08969.
    """

    def __init__(self, sigma: float = 0.2) -> None:
        self.sigma = check_number(sigma, "sigma")
        if self.sigma <= 0:
            raise AccessError(f"sigma must be above 0, not {sigma}.")

    def __call__(
        self, weights: Tensor, key_mask: Tensor | None, mask: Tensor | None = None
    ) -> Tensor:
        return self.in_documents(weights, key_mask, mask, None)

    def in_documents(
        self,
        weights: Tensor,
        key_mask: Tensor | None,
        mask: Tensor | None,
        documents: Tensor | None,
    ) -> Tensor:
        if weights.dim() not in (3, 4) or documents is not None:
            raise AccessError(
                "GuidedAttention needs weights [batch, heads, queries, keys] of rows that aren't "
                f"packed, and got {list(weights.shape)}. Select '@attention/weights'."
            )
        weights = widen(weights).mean(1) if weights.dim() == 4 else widen(weights)
        mask, key_mask = read_mask(self, weights, mask), read_mask(self, weights.mT, key_mask)
        queries = torch.ones_like(weights[..., 0]) if mask is None else mask.to(weights)
        keys = torch.ones_like(weights[:, 0]) if key_mask is None else key_mask.to(weights)
        t, n = [(m.cumsum(1) - 1) / m.sum(1, keepdim=True).clamp(min=1) for m in (queries, keys)]
        costs = -(-(t[:, :, None] - n[:, None]).square() / (2 * self.sigma**2)).expm1()
        weights = torch.where(keys[:, None] * queries[:, :, None] > 0, weights, 0.0)
        return token_mean((weights * costs).sum(-1) / keys.sum(1, keepdim=True).clamp(min=1), mask)


def _in_one_document(documents: Tensor) -> Tensor:
    return documents[:, None, :, None] == documents[:, None, None, :]


def _joined(vectors: Tensor) -> Tensor:
    return vectors.transpose(1, 2).flatten(2) if vectors.dim() == 4 else vectors


def _log_relations(vectors: Tensor, heads: int, relates: Tensor) -> Tensor:
    if vectors.shape[-1] % heads:
        raise AccessError(
            f"AttentionRelations can't split {vectors.shape[-1]} features into {heads} heads. Set "
            "heads to a number that divides the student's features and the teacher's."
        )
    by_head = vectors.unflatten(-1, (heads, -1)).transpose(1, 2)
    products = by_head @ by_head.mT / math.sqrt(by_head.shape[-1])
    # With -inf, a token of padding that relates to nothing would give NaN.
    return torch.where(relates, products, torch.finfo(products.dtype).min).log_softmax(-1)
