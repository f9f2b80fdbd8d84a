"""The ready losses on inputs that real batches hold: padding, masked logits, extreme scales."""

import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import accessmix as am
from accessmix import losses

generator = torch.Generator().manual_seed(0)
X, Y = torch.randn(2, 3, 4, 5, generator=generator)
MASK = torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0], [1, 0, 0, 0]])
LABELS = torch.randint(1, 5, (3, 4), generator=generator)
LOWEST = torch.finfo(torch.float32).min
MASKED = {
    "L1": (losses.L1(), []),
    "L2": (losses.L2(), []),
    "Hint": (losses.Hint(), [Y]),
    "Cosine": (losses.Cosine(), [Y]),
    "SoftTargets": (losses.SoftTargets(), [Y]),
    "LinearCKA": (losses.LinearCKA(), [Y]),
    "SimilarityPreserving": (losses.SimilarityPreserving(), [Y]),
    "LoadBalance": (losses.LoadBalance(2), []),
    "RouterZ": (losses.RouterZ(), []),
    "SequenceBalance": (losses.SequenceBalance(2), []),
    "Dispersive": (losses.Dispersive(), []),
    "GramAnchoring": (losses.GramAnchoring(), [Y]),
    "DeepSupervision": (losses.DeepSupervision(), [LABELS]),
}


@pytest.fixture(params=["eager", "compiled"])
def run(request):
    """Turns a loss into the function to call."""
    if request.param == "eager":
        return lambda loss: loss
    torch.compiler.reset()
    return lambda loss: torch.compile(
        lambda *args: loss(*args), backend="aot_eager", fullgraph=True
    )


def with_gradient(loss, x, *more):
    x = x.clone().requires_grad_()
    value = loss(x, *more)
    return value, torch.autograd.grad(value, x)[0]


@pytest.mark.parametrize("name", MASKED)
def test_labels_are_no_mask(name, run):
    loss, more = MASKED[name]
    call = run(loss)
    segments = MASK * torch.tensor([1, 1, 2, 2])
    assert_close(call(X, *more, segments), loss(X, *more, MASK.bool()))
    with pytest.raises(am.AccessError, match=f"{name} needs a mask.*labels != -100"):
        call(X, *more, LABELS.masked_fill(MASK == 0, -100))


@pytest.mark.parametrize("padding", [LOWEST, -torch.inf, -1e4, 0.5, torch.nan, torch.inf])
def test_additive_masks_and_weights_are_no_mask(padding, run):
    with pytest.raises(am.AccessError, match="additive attention mask"):
        run(losses.L2())(X, torch.zeros(3, 4).masked_fill(MASK == 0, padding))


def test_a_compiled_model_raises_for_a_wrong_mask():
    torch.compiler.reset()
    terms = {"size": am.Term("0", losses.L2(), inputs=["mask"])}
    model = am.WithAuxLosses(nn.Sequential(nn.Linear(5, 5)), terms)
    call = torch.compile(model, backend="aot_eager", fullgraph=True)
    out, aux = call(X, aux_inputs={"mask": MASK})
    assert_close(aux.total, out[MASK == 1].square().mean())
    with pytest.raises(am.AccessError, match="mask holds a negative number"):
        call(X, aux_inputs={"mask": MASK - 1})


def test_the_check_works_under_vmap_and_on_meta_tensors():
    gradients = torch.func.vmap(torch.func.grad(losses.L2()))
    assert_close(gradients(X, MASK), 2 * X * (MASK / MASK.sum(1, keepdim=True))[..., None] / 5)
    with pytest.raises(am.AccessError, match="needs a mask"):
        gradients(X, MASK - 1)
    for loss, more in MASKED.values():
        assert loss(*(tensor.to("meta") for tensor in (X, *more, MASK))).is_meta


def test_graphs_that_never_wait_or_that_leave_python_hold_no_check():
    class Size(nn.Module):
        def forward(self, x, mask):
            return losses.L2()(x, mask)

    with torch.profiler.profile() as profile:
        Size()(X, MASK.bool())
    assert not {"accessmix::checked", "aten::item"} & {event.name for event in profile.events()}
    assert "ops.accessmix" not in torch.export.export(Size(), (X, MASK)).graph_module.code


SCORES = torch.randn(3, 8, 5, generator=generator)
TARGETS = torch.tensor([[1, 2, 3, 4], [2, 2, 1, 1], [3, 1, 1, 1]])
FRAMES, LENGTHS = torch.tensor([8, 8, 8]), MASK.sum(1)


def torch_ctc(scores, targets=TARGETS):
    return F.ctc_loss(scores.log_softmax(-1).transpose(0, 1), targets, FRAMES, LENGTHS)


@pytest.mark.parametrize("padding", [-100, -1, 0])
def test_ctc_finds_the_lengths_of_padded_targets(padding, run):
    padded = TARGETS.masked_fill(MASK == 0, padding)
    expected = with_gradient(torch_ctc, SCORES)
    assert_close(with_gradient(run(losses.InterCTC()), SCORES, padded), expected)
    assert_close(with_gradient(run(losses.InterCTC()), SCORES, padded, FRAMES, LENGTHS), expected)


def test_ctc_with_padding_on_the_left(run):
    padded = torch.tensor([[1, 2, 3, 4], [-100, -100, 2, 2], [-100, -100, -100, 3]])
    assert_close(run(losses.InterCTC())(SCORES, padded), torch_ctc(SCORES))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((TARGETS + 1,), "isn't one of the scores' classes"),
        ((TARGETS + 0.5,), "isn't one of the scores' classes"),
        ((TARGETS.masked_fill(TARGETS == 2, 0),), "is the blank"),
        ((TARGETS.masked_fill(MASK == 0, -100), FRAMES, LENGTHS * 0 + 4), "leave out the padding"),
        ((TARGETS, torch.tensor([1.0, 0.75, 0.5])), "input_lengths that are whole numbers"),
        ((TARGETS, FRAMES * 4), "input_lengths .* after subsampling"),
        ((TARGETS, FRAMES, LENGTHS + 1), "target_lengths that are whole numbers"),
        ((TARGETS, FRAMES, -LENGTHS), "target_lengths that are whole numbers"),
    ],
)
def test_ctc_refuses_wrong_targets_and_lengths(arguments, message, run):
    with pytest.raises(am.AccessError, match=message):
        run(losses.InterCTC())(SCORES, *arguments)


@pytest.mark.parametrize("low", [-torch.inf, LOWEST])
def test_ctc_with_a_class_ruled_out(low, run):
    scores = F.pad(SCORES, (0, 1), value=low)
    value, gradient = with_gradient(torch_ctc, SCORES)
    got = with_gradient(run(losses.InterCTC()), scores, TARGETS, FRAMES, LENGTHS)
    assert_close(got, (value, F.pad(gradient, (0, 1))))


def test_ctc_with_no_labels(run):
    only_blanks = -SCORES.log_softmax(-1)[..., 0].sum(1).mean()
    assert_close(run(losses.InterCTC())(SCORES, torch.full((3, 4), -100)), only_blanks)
    assert_close(run(losses.InterCTC())(SCORES, TARGETS[:, :0]), only_blanks)


def test_uint8_targets(run):
    logits, target = torch.randn(4, 200), torch.tensor([156, 3, 156, 199])
    got = with_gradient(run(losses.DeepSupervision()), logits, target.to(torch.uint8))
    assert_close(got, with_gradient(F.cross_entropy, logits, target))


@pytest.mark.parametrize("wrong", [-100, 5])
def test_a_target_that_is_no_class(wrong, run):
    loss, target = run(losses.DeepSupervision(ignore_index=-1)), LABELS.where(MASK == 1, wrong)
    with pytest.raises(am.AccessError, match="Set ignore_index"):
        loss(X, target)
    assert_close(loss(X, target, MASK), F.cross_entropy(X[MASK == 1], LABELS[MASK == 1]))


@pytest.mark.parametrize("mask", [None, MASK.flip(1)])
def test_cka_with_no_variance(mask, run):
    constant = torch.tensor([0.1, 0.7, 1 / 3, 1e4 / 7, -2.3]).repeat(3, 4, 1)
    for student, teacher in ((constant, Y), (X, constant)):
        value, gradient = with_gradient(run(losses.LinearCKA()), student, teacher, mask)
        assert value == 0
        assert not gradient.any()


@pytest.mark.parametrize("temperature", [0.5, 1, 4])
@pytest.mark.parametrize("lows", [(-torch.inf, LOWEST), (LOWEST, -torch.inf), (-torch.inf, -1e4)])
def test_soft_targets_with_a_class_ruled_out(lows, temperature, run):
    student, teacher = (
        F.pad(t, (0, 1), value=low).requires_grad_() for t, low in zip((X, Y), lows, strict=True)
    )
    got = run(losses.SoftTargets(temperature))(student, teacher)
    log_q, log_p = ((t[..., :5] / temperature).log_softmax(-1) for t in (student, teacher))
    expected = F.kl_div(log_q, log_p, reduction="sum", log_target=True) * temperature**2 / 12
    assert_close(got, expected)
    assert_close(*(torch.autograd.grad(value, (student, teacher)) for value in (got, expected)))


def test_soft_targets_with_every_class_at_the_lowest_logit(run):
    loss = run(losses.SoftTargets(0.5))
    assert_close(loss(X, torch.full_like(Y, LOWEST)), loss(X, torch.zeros_like(Y)))


SCALE_FREE = ["Cosine", "AttentionTransfer", "SimilarityPreserving", "LinearCKA"]


@pytest.mark.parametrize("scale", [2.0**-80, 2.0**-30, 2.0**40, 2.0**80])
@pytest.mark.parametrize("name", SCALE_FREE)
def test_a_loss_that_ignores_scale_does_so_at_any_scale(name, scale, run):
    loss = getattr(losses, name)()
    value, gradient = with_gradient(run(loss), X * scale, Y)
    assert_close((value, gradient * scale), with_gradient(loss, X, Y))


@pytest.mark.parametrize("name", SCALE_FREE)
def test_a_sample_of_zeros_has_a_moderate_gradient(name, run):
    student = X * torch.tensor([0, 1, 1])[:, None, None]
    assert with_gradient(run(getattr(losses, name)()), student, Y)[1].abs().max() < 10


@pytest.mark.parametrize("name", sorted({*losses.__all__} - {"TokenLoss", "RouterBias"}))
def test_an_empty_batch_gives_zero_and_nan_is_not_hidden(name):
    others = {
        "InfoNCE": (lambda x, y: losses.InfoNCE()(x.flatten(1), y.flatten(1)), [Y]),
        "GuidedAttention": (lambda x: losses.GuidedAttention()(x, None), []),
        "InterCTC": (losses.InterCTC(), [LABELS[:, :1]]),
        "AttentionTransfer": (losses.AttentionTransfer(), [Y]),
        "AttentionScores": (losses.AttentionScores(), [Y]),
        "AttentionRelations": (losses.AttentionRelations(), [Y]),
    }
    loss, more = {**MASKED, **others}[name]
    assert with_gradient(loss, X[:0], *(tensor[:0] for tensor in more))[0] == 0
    broken = X.clone()
    broken[1, 1, 1] = torch.nan
    assert loss(broken, *more).isnan()


def test_complex_activations_are_refused():
    with pytest.raises(am.AccessError, match="view_as_real"):
        losses.L2()(torch.complex(X, Y))


@pytest.mark.parametrize(
    "call",
    [
        lambda: losses.LoadBalance(top_k=5)(X),
        lambda: losses.SoftTargets()(X[..., :1], Y[..., :1]),
        lambda: losses.DeepSupervision()(X[..., :1], 0 * LABELS),
    ],
)
def test_a_constant_loss_warns(call):
    with pytest.warns(UserWarning, match="trains nothing"):
        call()


def test_a_loss_pickled_by_the_first_release():
    stored = (
        b"ccopy_reg\n_reconstructor\n(caccessmix.losses.supervision\nInterCTC\nc__builtin__\n"
        b"object\nNtR(dVblank\nI0\nsVper_token\nI01\nsVzero_infinity\nI01\nsb."
    )
    assert_close(pickle.loads(stored)(SCORES, TARGETS, FRAMES, LENGTHS), torch_ctc(SCORES))


@pytest.mark.parametrize("settings", [{"warmup": 2, "hold": 3}, {"final": 0.1}])
def test_a_schedule_that_would_never_end_as_written_is_refused(settings):
    with pytest.raises(am.AccessError, match="no effect without decay"):
        am.Schedule(**settings)


def test_other_schedules_are_silent():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        am.Schedule(), am.Schedule(start=3, warmup=5, final=1), am.Schedule(hold=5, decay=1)
