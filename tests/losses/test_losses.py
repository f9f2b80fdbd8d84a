"""Each loss against its formula, worked in numpy or taken from another library."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.spatial.distance import cosine
from scipy.special import logsumexp, rel_entr, softmax
from torch.testing import assert_close

import accessmix as am
from accessmix import losses

generator = torch.Generator().manual_seed(0)
STUDENT, TEACHER = torch.randn(2, 3, 4, 5, dtype=torch.float64, generator=generator)
LABELS = torch.randint(1, 5, (3, 4), generator=generator)
MASK = torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0], [1, 0, 0, 0]])


def cka(x, y):
    centre = np.eye(len(x)) - 1 / len(x)

    def hsic(a, b):
        return np.trace(a @ a.T @ centre @ b @ b.T @ centre)

    return 1 - hsic(x, y) / math.sqrt(hsic(x, x) * hsic(y, y))


def balance(x):
    counts = np.bincount(np.argsort(-x)[:, :2].ravel(), minlength=5)
    return 5 * (counts / counts.sum()) @ softmax(x, 1).mean(0)


# Loss, its further arguments, and the formula on one row for each token.
OVER_TOKENS = {
    "DeepSupervision": (
        losses.DeepSupervision(),
        [LABELS],
        lambda x, y: -np.log(softmax(x, 1)[np.arange(len(y)), y]).mean(),
    ),
    "Hint": (losses.Hint(), [TEACHER], lambda x, y: ((x - y) ** 2).mean()),
    "SoftTargets": (
        losses.SoftTargets(3),
        [TEACHER],
        lambda x, y: 9 * rel_entr(softmax(y / 3, 1), softmax(x / 3, 1)).sum(1).mean(),
    ),
    "Cosine": (losses.Cosine(), [TEACHER], lambda x, y: np.mean(list(map(cosine, x, y)))),
    "LinearCKA": (losses.LinearCKA(), [TEACHER[..., :3]], cka),
    "LoadBalance": (losses.LoadBalance(top_k=2), [], balance),
    "RouterZ": (losses.RouterZ(), [], lambda x: (logsumexp(x, 1) ** 2).mean()),
    "L1": (losses.L1(), [], lambda x: np.abs(x).mean()),
    "L2": (losses.L2(), [], lambda x: (x**2).mean()),
}
CTC = [LABELS[:, :2], torch.tensor([4, 3, 2]), torch.tensor([2, 1, 1])]
CALLS = {
    **{name: (loss, [*more, MASK]) for name, (loss, more, _) in OVER_TOKENS.items()},
    "SimilarityPreserving": (losses.SimilarityPreserving(), [TEACHER[..., :3], MASK]),
    "AttentionTransfer": (losses.AttentionTransfer(), [TEACHER[:, :2]]),
    "InterCTC": (losses.InterCTC(), CTC),
    "AttentionScores": (losses.AttentionScores(), [TEACHER, MASK]),
    "AttentionRelations": (losses.AttentionRelations(), [TEACHER[..., :3], MASK]),
    "GramAnchoring": (losses.GramAnchoring(), [TEACHER[..., :3], MASK]),
    "GuidedAttention": (losses.GuidedAttention(), [F.pad(MASK, (1, 0), value=1), MASK]),
    "Dispersive": (losses.Dispersive(), [MASK]),
    "SequenceBalance": (losses.SequenceBalance(2), [MASK]),
}
MASKED = [*OVER_TOKENS, "SimilarityPreserving", "AttentionScores", "AttentionRelations"]
MASKED += ["GramAnchoring", "GuidedAttention", "Dispersive", "SequenceBalance"]


def test_every_loss_is_covered():
    assert {*CALLS, "TokenLoss", "InfoNCE", "RouterBias"} == set(losses.__all__)


def test_gram_anchoring_and_the_balance_of_each_sequence():
    pairs = [
        (x[m == 1].numpy(), y[m == 1].numpy())
        for x, y, m in zip(STUDENT, TEACHER, MASK, strict=True)
    ]
    grams = [[unit_rows(each) @ unit_rows(each).T for each in pair] for pair in pairs]
    expected = np.concatenate([((x - y) ** 2).mean(1) for x, y in grams]).mean()
    assert losses.GramAnchoring()(STUDENT, TEACHER, MASK).item() == pytest.approx(expected)
    for logits in (STUDENT, STUDENT.flatten(0, 1)):
        found = losses.SequenceBalance(2)(logits, MASK)
        assert found.item() == pytest.approx(np.mean([balance(x) for x, _ in pairs]))


def test_info_nce_within_the_batch():
    similarities = unit_rows(STUDENT[0].numpy()) @ unit_rows(TEACHER[0].numpy()).T / 0.5
    expected = -np.log(softmax(similarities, 1).diagonal()).mean()
    assert losses.InfoNCE(0.5)(STUDENT[0], TEACHER[0]).item() == pytest.approx(expected)


@pytest.mark.parametrize("name", OVER_TOKENS)
def test_the_formula_with_and_without_a_mask(name):
    loss, more, formula = OVER_TOKENS[name]
    tensors = [STUDENT, *more]
    expected = formula(*(t.flatten(0, 1).numpy() for t in tensors))
    assert loss(*tensors).item() == pytest.approx(expected)
    assert loss(*(t.flatten(0, 1) for t in tensors)).item() == pytest.approx(expected)
    expected = formula(*(t[MASK == 1].numpy() for t in tensors))
    for mask in (MASK, MASK.bool(), MASK.float()):
        assert loss(*tensors, mask).item() == pytest.approx(expected)
    assert loss(*(t[None] for t in tensors), MASK[None]).item() == pytest.approx(expected)


def unit_rows(x):
    return x / np.linalg.norm(x, axis=1, keepdims=True)


def test_similarity_preserving():
    x, y = ((t * MASK[..., None]).flatten(1).numpy() for t in (STUDENT, TEACHER[..., :3]))
    expected = ((unit_rows(x @ x.T) - unit_rows(y @ y.T)) ** 2).sum() / 9
    assert losses.SimilarityPreserving()(STUDENT, TEACHER[..., :3], MASK).item() == pytest.approx(
        expected
    )


def test_attention_transfer():
    x, y = (unit_rows((t.numpy() ** 2).sum(1)) for t in (STUDENT, TEACHER[:, :2]))
    assert losses.AttentionTransfer()(STUDENT, TEACHER[:, :2]).item() == pytest.approx(
        ((x - y) ** 2).mean()
    )


def test_ctc_sums_over_the_alignments():
    p = STUDENT[:1, :2].softmax(-1)[0]
    likelihood = p[0, 3] * p[1, 3] + p[0, 3] * p[1, 0] + p[0, 0] * p[1, 3]
    assert_close(losses.InterCTC()(STUDENT[:1, :2], torch.tensor([[3]])), -likelihood.log())
    log_probs = STUDENT.log_softmax(-1).transpose(0, 1)
    assert_close(losses.InterCTC()(STUDENT, *CTC), F.ctc_loss(log_probs, *CTC))
    assert_close(
        losses.InterCTC(per_token=False)(log_probs.transpose(0, 1), *CTC),
        F.ctc_loss(log_probs, *CTC, reduction="sum") / 3,
    )
    assert losses.InterCTC()(STUDENT, CTC[0], 0 * CTC[1], 0 * CTC[2]) == 0


def test_load_balance_against_transformers():
    from transformers.models.switch_transformers.modeling_switch_transformers import (
        load_balancing_loss_func,
    )

    logits = STUDENT.float().flatten(0, 1)[None]
    theirs = load_balancing_loss_func(logits.softmax(-1), logits.argmax(-1))
    assert_close(losses.LoadBalance(top_k=1)(logits), theirs)
    even = torch.stack([torch.tensor([9.0, 8, 0, 0]).roll(shift) for shift in range(4)])
    assert losses.LoadBalance(top_k=2)(even).item() == pytest.approx(1)


@pytest.mark.parametrize("name", CALLS)
def test_gradcheck(name):
    loss, more = CALLS[name]
    assert torch.autograd.gradcheck(lambda x: loss(x, *more), STUDENT.clone().requires_grad_())


@pytest.mark.parametrize("name", CALLS)
def test_in_a_full_graph(name):
    torch.compiler.reset()
    loss, more = CALLS[name]
    results = []
    for call in (loss, torch.compile(lambda *a: loss(*a), backend="aot_eager", fullgraph=True)):
        x = STUDENT.clone().requires_grad_()
        value = call(x, *more)
        results.append((value, torch.autograd.grad(3 * value, x)))
    assert_close(*results)


@pytest.mark.parametrize("name", CALLS)
def test_half_precision_is_reduced_in_float32(name):
    loss, more = CALLS[name]
    half = [t.bfloat16() if t.is_floating_point() else t for t in (STUDENT, *more)]
    with torch.autocast("cpu", dtype=torch.bfloat16):
        value = loss(*half)
    assert_close(value, loss(*(t.double() if t.is_floating_point() else t for t in half)).float())


@pytest.mark.parametrize("name", MASKED)
def test_padding_counts_for_nothing_whatever_it_holds(name):
    loss, (*more, _) = CALLS[name]
    x = torch.where(MASK[..., None] == 1, STUDENT, torch.nan).requires_grad_()
    assert_close(loss(x, *more, MASK), loss(STUDENT, *more, MASK))
    empty = loss(x, *more, 0 * MASK)
    assert empty == 0
    assert not torch.autograd.grad(empty, x)[0].any()
    assert torch.autograd.grad(loss(x, *more, MASK), x)[0].isfinite().all()


@pytest.mark.parametrize("name", CALLS)
def test_nothing_broadcasts(name):
    loss, more = CALLS[name]
    for index in range(len(more)):
        with pytest.raises(am.AccessError, match=f"{name} needs .* shapes"):
            loss(STUDENT, *more[:index], more[index][:1], *more[index + 1 :])


def test_classes_that_the_teacher_rules_out():
    teacher = torch.tensor([[0.0, -torch.inf]])
    assert losses.SoftTargets()(torch.zeros(1, 2), teacher).item() == pytest.approx(math.log(2))
