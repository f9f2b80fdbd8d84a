"""Heads and losses over a vocabulary run in chunks, and give what whole logits give."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from support.helpers import skip_on_old_python, skip_on_old_torch
from support.vocabulary import (
    CLASSES,
    WIDTH,
    assert_same_gradients,
    distilled,
    divergence,
    documents,
    labels_of,
    language_model,
    never_whole,
    next_token_loss,
    packed,
    padded,
    with_twin,
)
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import accessmix as am
from accessmix.losses import DeepSupervision, SoftTargets

BATCH = padded()
REAL = BATCH["attention_mask"] != 0


def early_exit(**options):
    head = am.heads.ModelHead()
    return am.Term(
        "**.0/hidden_states", DeepSupervision(shift=1), head=head, inputs=["y"], **options
    )


def exit_by_hand(model, blocks=1):
    """A model that has only its first blocks has the logits of that exit."""
    layers, model.model.layers = model.model.layers, model.model.layers[:blocks]
    logits = model(**BATCH).logits
    model.model.layers = layers
    return logits


def soft_targets(site="", loss=None, **options):
    return am.Term(site, loss or SoftTargets(2.0), inputs=[{"teacher": site}], **options)


def total_of(aux, model, **given):
    """Only the backbone runs, so any logits are the terms'."""
    with aux.collect(y=labels_of(BATCH), **given) as losses:
        model.get_decoder()(**BATCH)
    return losses.total


def attach(model, term, teacher=None):
    """The teacher's inputs are named, as the model itself is not called."""
    inputs = {key: key for key in BATCH}
    aux = am.attach(model, {"term": term}, teacher and am.Teacher(teacher, inputs=inputs))
    return lambda: total_of(aux, model, **BATCH)


def check(total, model, expected, twin, tolerance=1e-4):
    with never_whole():
        value = total()
        (3 * value).backward()
    (3 * expected).backward()
    assert_close(value, expected, rtol=tolerance, atol=0)
    assert_same_gradients(model, twin, tolerance)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("llama", {"tie_word_embeddings": True}),
        ("gemma2", {}),
        ("phi", {}),
        ("cohere", {}),
    ],
)
def test_an_early_exit(family, options, recompute):
    model, twin = with_twin(language_model(family, **options))
    total = attach(model, early_exit(recompute=recompute))
    check(total, model, next_token_loss(exit_by_hand(twin), BATCH), twin)


@pytest.mark.parametrize("site", ["", ":output.logits", "lm_head"])
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_the_logits_as_a_site(family, site):
    (model, twin), teacher = with_twin(language_model(family)), language_model(family, seed=1)
    total = attach(model, soft_targets(site), teacher)
    check(total, model, distilled(twin, teacher, BATCH, temperature=2.0), twin)
    assert all(parameter.grad is None for parameter in teacher.parameters())


OPTIONS = [
    {"divergence": "reverse"},
    {"divergence": "jsd", "beta": 0.2, "temperature": 0.5},
    {"top_k": 5, "temperature": 2.0},
    {"top_k": 5, "divergence": "reverse"},
    {"top_k": 5, "divergence": "jsd", "classes": 4001},
    {"classes": 4001},
]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_divergences(options):
    teacher = language_model(seed=1, classes=4128 if "classes" in options else CLASSES)
    model, twin = with_twin(language_model())
    total = attach(model, soft_targets(loss=SoftTargets(**options)), teacher)
    check(total, model, distilled(twin, teacher, BATCH, **options), twin)


@pytest.mark.parametrize("tokens", [3, 300])
@pytest.mark.parametrize("options", [{}, *OPTIONS], ids=str)
def test_a_plain_call_with_a_gradient_for_both_sides(options, tokens):
    logits = [(2 * torch.randn(tokens, CLASSES)).requires_grad_() for _ in range(2)]
    real = torch.arange(tokens) % 3 > 0
    value = SoftTargets(**options)(*logits, real)
    expected = divergence(logits[0][real], logits[1][real], **options)
    assert_close(value, expected, rtol=1e-4, atol=0)
    assert_close(torch.autograd.grad(value, logits), torch.autograd.grad(expected, logits))


@pytest.mark.parametrize(
    ("beta", "options"),
    [(0, {}), (1, {"divergence": "reverse"}), (0.3, {"divergence": "jsd", "beta": 0.3})],
)
def test_the_divergences_are_trls(beta, options):
    skip_on_old_python()
    from trl.experimental.gkd import GKDTrainer

    student, teacher = torch.randn(2, 1, 6, 50)
    theirs = GKDTrainer.generalized_jsd_loss(student, teacher, torch.zeros(1, 6), beta, 2.0)
    assert_close(SoftTargets(2.0, **options)(student, teacher), 4 * theirs)


@pytest.mark.parametrize("options", [{}, *OPTIONS[:4]], ids=str)
def test_classes_that_both_rule_out_add_nothing(options):
    student, teacher = torch.randn(2, 4, 9)
    wide = [F.pad(each, (0, 3), value=-torch.inf).requires_grad_() for each in (student, teacher)]
    value = SoftTargets(**options)(*wide)
    assert_close(value, divergence(student, teacher, **options))
    assert torch.autograd.grad(value, wide[0])[0].isfinite().all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"divergence": "kl"}, "divergence must be 'forward', 'reverse', 'symmetric', 'jsd'"),
        ({"beta": 0.5}, "beta is for divergence='jsd'"),
        ({"divergence": "jsd", "beta": 1}, "between 0 and 1"),
        ({"top_k": 0}, "top_k must be a whole number"),
        ({}, "set classes to the size of the tokenizer's"),
        ({"classes": 6}, "Lower classes"),
    ],
)
def test_wrong_options_are_refused(options, message):
    with pytest.raises(am.AccessError, match=message):
        SoftTargets(**options)(torch.zeros(2, 5), torch.zeros(2, 6))


class Focal(am.losses.TokenLoss, nn.Module):
    ignore_index = -100

    def __init__(self):
        nn.Module.__init__(self)
        super().__init__(shift=1)
        self.sharpness = nn.Parameter(torch.tensor(0.7))
        self.register_buffer("seen", torch.tensor(0))

    def per_token(self, logits, target):
        self.seen += len(target)
        entropy = F.cross_entropy(logits.mul_(self.sharpness), target, reduction="none")
        return entropy * (1 - (-entropy).exp())


def test_a_token_loss_of_ones_own_sees_each_real_token_once():
    (model, twin), (loss, own_loss) = with_twin(language_model("gemma2")), with_twin(Focal())
    total = attach(model, am.Term("lm_head", loss, inputs=["y"]))
    labels = labels_of(BATCH)[:, 1:]
    logits = twin(**BATCH).logits[:, :-1][labels != -100]
    check(total, model, own_loss.per_token(logits, labels[labels != -100]).mean(), twin)
    assert_close(loss.sharpness.grad, own_loss.sharpness.grad)
    assert loss.seen == own_loss.seen


@pytest.mark.parametrize(
    "loss",
    [
        F.cross_entropy,
        nn.CrossEntropyLoss(torch.rand(CLASSES), label_smoothing=0.1),
        nn.CrossEntropyLoss(reduction="sum"),
        DeepSupervision(label_smoothing=0.1),
    ],
    ids=["function", "weighted", "sum", "ready"],
)
def test_a_new_head(loss):
    model, twin = with_twin(language_model())
    head, own_head = with_twin(
        nn.Sequential(nn.Flatten(0, 1), nn.Tanh(), nn.Linear(WIDTH, CLASSES))
    )
    labels = {"given": "y", "fn": torch.flatten}
    total = attach(model, am.Term("model.norm", loss, head=head, inputs=[labels]))
    logits = own_head(twin.model(**BATCH).last_hidden_state)
    by_torch = (
        nn.CrossEntropyLoss(label_smoothing=0.1) if isinstance(loss, DeepSupervision) else loss
    )
    check(total, model, by_torch(logits, labels_of(BATCH).flatten()), twin)
    assert_same_gradients(head, own_head)


def test_several_exits_learn_from_the_models_own_last_logits():
    model, twin = with_twin(language_model(num_hidden_layers=3))
    inputs, head = [{"site": "lm_head", "detach": True}], am.heads.ModelHead()
    term = am.Term("**.{0,1}/hidden_states", SoftTargets(), head=head, inputs=inputs)
    last = twin(**BATCH).logits[REAL].detach()
    expected = sum(divergence(exit_by_hand(twin, blocks)[REAL], last) for blocks in (1, 2)) / 2
    check(attach(model, term), model, expected, twin)


def test_a_teachers_output_layer_as_the_head():
    (model, twin), teacher = with_twin(language_model()), language_model("gemma2", seed=1)
    term = am.Term(
        "model.norm", DeepSupervision(shift=1), head={"teacher": "lm_head"}, inputs=["y"]
    )
    raw = F.linear(twin.model(**BATCH).last_hidden_state, teacher.lm_head.weight.detach())
    check(attach(model, term, teacher), model, next_token_loss(3 * (raw / 3).tanh(), BATCH), twin)
    assert teacher.lm_head.weight.grad is None


def with_lora(model):
    skip_on_old_python()
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=2, target_modules=["q_proj", "lm_head"], init_lora_weights=False)
    return get_peft_model(model, config)


def test_lora_on_the_output_layer_with_the_base_model_as_the_teacher():
    base = language_model()
    model, twin = with_twin(with_lora(copy.deepcopy(base)))
    teacher = am.Teacher(adapters=False, inputs={key: key for key in BATCH})
    aux = am.attach(model, {"term": soft_targets()}, teacher)
    expected = distilled(twin, base, BATCH, temperature=2.0)
    check(lambda: total_of(aux, model, **BATCH), model, expected, twin)


def test_a_hook_on_the_output_layer_runs():
    model, twin = with_twin(language_model())
    shift, own_shift = with_twin(nn.Parameter(torch.randn(CLASSES)))
    model.lm_head.register_forward_hook(lambda _, __, logits: logits + shift)
    expected = next_token_loss(exit_by_hand(twin) + own_shift, BATCH)
    check(attach(model, early_exit()), model, expected, twin)
    assert_close(shift.grad, own_shift.grad)


@pytest.mark.parametrize("site", ["lm_head", ":output.logits"])
def test_an_edit_of_the_logits_reaches_the_term(site):
    model, scale = language_model(), torch.linspace(0, 2, 90)[:, None]
    aux = am.attach(model, {"term": am.Term("", DeepSupervision(shift=1), inputs=["y"])})
    with am.edit(model, {site: lambda logits: logits * scale}):
        with aux.collect(y=labels_of(BATCH)) as losses:
            logits = model(**BATCH).logits
    assert_close(losses.total, next_token_loss(logits, BATCH))
    with pytest.raises(am.AccessError, match=r"Open am\.edit outside aux\.collect"):
        with aux.collect(y=labels_of(BATCH)), am.edit(model, {site: torch.neg}):
            model(**BATCH)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_and_a_gradient_scaler(dtype):
    """The term's weight is so small that its gradient is 0 in float16, unless it is scaled."""
    model, twin = with_twin(language_model())
    total, scale = attach(model, early_exit(weight=1e-6)), 2.0**24
    with never_whole():
        with torch.autocast("cpu", dtype):
            value = total()
        (value * scale).backward()
    with torch.autocast("cpu", dtype):
        expected = 1e-6 * next_token_loss(exit_by_hand(twin), BATCH)
    (expected * scale).backward()
    assert_close(value, expected, rtol=1e-4, atol=0)
    assert_same_gradients(model, twin, 0.05 if dtype is torch.bfloat16 else 0.01)


def test_two_backward_passes_and_a_second_order():
    model, twin = with_twin(language_model(attn_implementation="eager", tie_word_embeddings=True))
    values = attach(model, early_exit())(), next_token_loss(exit_by_hand(twin), BATCH)
    for value, each in zip(values, (model, twin), strict=True):
        value.backward(retain_graph=True)
        value.backward(retain_graph=True)
        (gradient,) = torch.autograd.grad(value, each.lm_head.weight, create_graph=True)
        gradient.square().sum().backward()
    assert_same_gradients(model, twin)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_blocks(reentrant):
    model, twin = with_twin(language_model())
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    check(attach(model, early_exit()), model, next_token_loss(exit_by_hand(twin), BATCH), twin)


def test_a_wrapper_inside_a_checkpoint():
    model, twin = with_twin(language_model())
    wrapper = am.WithAuxLosses(model, {"exit": early_exit()})

    def total():
        return wrapper(**BATCH, logits_to_keep=1, aux_inputs={"y": labels_of(BATCH)})[1].total

    expected = next_token_loss(exit_by_hand(twin), BATCH)
    check(lambda: checkpoint(total, use_reentrant=False), model, expected, twin)


def test_a_compiled_wrapper():
    skip_on_old_torch()
    model, twin = with_twin(language_model(num_hidden_layers=1))
    teacher = language_model("gemma2", seed=1, num_hidden_layers=1)
    wrapper = am.WithAuxLosses(model, {"soft": soft_targets()}, teacher=teacher)
    compiled = torch.compile(wrapper, fullgraph=True, backend="eager")
    expected = distilled(twin, teacher, BATCH, temperature=2.0)
    compiled(**BATCH, logits_to_keep=1)[1].total.backward()
    expected.backward()
    assert_same_gradients(model, twin)


def test_a_gradient_share_is_measured_at_the_last_hidden_state():
    model, teacher = language_model(), language_model(seed=1)
    aux = am.attach(model, {"soft": soft_targets(gradient_share=0.25)}, teacher)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    for step in range(2):
        optimizer.zero_grad()
        with aux.collect() as losses:
            main = model(**BATCH, labels=labels_of(BATCH)).loss
        losses.combine(main).backward()
        if step == 0:  # The term trains nothing until it has been measured.
            twin = language_model()
            twin(**BATCH, labels=labels_of(BATCH)).loss.backward()
            assert_same_gradients(model, twin)
        optimizer.step()
    assert aux.gradient_stats()["soft"].ratio == pytest.approx(0.25, rel=1e-3)


def test_a_batch_of_padding_gives_zeros():
    model = language_model()
    aux = am.attach(model, {"exit": early_exit()})
    with aux.collect(y=torch.full_like(BATCH["input_ids"], -100)) as losses:
        model.model(**BATCH)
    losses.total.backward()
    assert losses.total == 0
    assert not model.lm_head.weight.grad.any()


def test_a_function_of_ones_own_gets_the_whole_logits():
    model, teacher = language_model("gemma2"), language_model(seed=1)
    term = soft_targets(loss=lambda student, teacher: (student * teacher).mean())
    expected = (model(**BATCH).logits * teacher(**BATCH).logits).mean()
    assert_close(attach(model, term, teacher)(), expected)


def test_a_detached_site_of_logits_trains_nothing_in_the_model():
    model, head = language_model(), nn.Linear(CLASSES, 2)
    attach(model, am.Term("", am.losses.L2(), head=head, detach=True))().backward()
    assert [p for p in model.parameters() if p.grad is not None] == list(head.parameters())


@pytest.mark.parametrize(
    "options", [{}, {"divergence": "reverse"}, {"divergence": "jsd", "beta": 0.3}, {"top_k": 5}]
)
def test_a_student_that_equals_its_teacher_gets_no_gradient_but_has_a_curvature(options):
    """Rounding errors in its place would be scaled up by a `gradient_share`."""
    teacher, direction = torch.randn(2, 7, 50)
    student = teacher.clone().requires_grad_()
    found = []
    for loss in (SoftTargets(2.0, **options), lambda *both: divergence(*both, 2.0, **options)):
        (gradient,) = torch.autograd.grad(loss(student, teacher), student, create_graph=True)
        found += [gradient, *torch.autograd.grad((gradient * direction).sum(), student)]
    assert not found[0].any()
    assert_close(found[1], found[3], rtol=1e-3, atol=1e-6)


class Tempered(am.losses.TokenLoss, nn.Module):
    def __init__(self):
        nn.Module.__init__(self)
        self.temperature, self.calls = 2.0, nn.Buffer(torch.zeros(()))

    def per_token(self, logits):
        self.calls += 1
        return (logits / self.temperature).logsumexp(-1) * self.calls


@pytest.mark.parametrize("recompute", [False, True])
def test_a_loss_runs_again_with_the_state_that_it_had(recompute):
    (model, twin), loss = with_twin(language_model()), Tempered()
    total = attach(model, am.Term("", loss, recompute=recompute))()
    loss.temperature = 0.5
    total.backward()
    chunks = (twin(**BATCH).logits[REAL] / 2).logsumexp(-1).split(64)
    (sum(each.sum() * (n + 1) for n, each in enumerate(chunks)) / REAL.sum()).backward()
    assert_same_gradients(model, twin)
    assert (loss.calls, loss.temperature) == (len(chunks), 0.5)


def test_a_token_loss_with_a_call_of_its_own_is_refused():
    class Calling(am.losses.TokenLoss):
        def __call__(self, *args):
            return super().__call__(*args)

        def per_token(self, x):
            return x.sum(-1)

    with pytest.raises(am.AccessError, match="write only per_token"):
        attach(language_model(), am.Term("model.norm", Calling()))


@pytest.mark.parametrize(
    ("site", "head", "target"),
    [
        ("", None, {"site": "", "detach": True}),
        ("model.norm", "lm_head", {"site": "", "detach": True}),
        ("model.norm", nn.Linear(WIDTH, CLASSES), "y"),
    ],
)
def test_torchs_cross_entropy_is_refused_on_logits_by_token(site, head, target):
    total = attach(language_model(), am.Term(site, F.cross_entropy, head=head, inputs=[target]))
    with pytest.raises(am.AccessError, match="DeepSupervision"):
        total()


def test_a_teacher_that_reads_across_documents_is_refused_on_packed_rows():
    teacher = transformers.MambaForCausalLM(
        transformers.MambaConfig(vocab_size=CLASSES, hidden_size=8, num_hidden_layers=1)
    )
    wrapper = am.WithAuxLosses(language_model(), {"soft": soft_targets()}, teacher=teacher)
    rows = documents((5, 3))
    wrapper(**packed(rows[:1]))
    with pytest.raises(am.AccessError, match="would read across"):
        wrapper(**packed(rows))
