"""Heads with several inputs, terms that read each other, views and state, against plain torch."""

import copy
import functools
import pickle

import pytest
import torch
import torch.nn.functional as F
from omegaconf import OmegaConf
from support.fronts import Run
from support.helpers import ROOT
from support.vocabulary import WIDTH, documents, labels_of, language_model, packed, padded
from torch import nn
from torch.testing import assert_close

import accessmix as am
from accessmix.losses import L2, Cosine, DeepSupervision, Hint, SoftTargets

ROWS = [row % 47 + 3 for row in documents((7, 3, 1, 5))]
X, Y = torch.randn(2, 6, 4, generator=torch.Generator().manual_seed(0))
fronts = pytest.mark.parametrize("front", ["attach", "wrapper", "compiled"])
eager_fronts = pytest.mark.parametrize("front", ["attach", "wrapper"])


def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))


def llama():
    return language_model(classes=50)


class Mix(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.linear = nn.Linear(2 * width, width)

    def forward(self, x, other, scale=1.0):
        return self.linear(torch.cat([x, other.mul_(scale)], -1))


@fronts
@pytest.mark.parametrize("by_keyword", [False, True])
def test_functions_and_modules_with_inputs(front, by_keyword):
    model, mix = net(), Mix()
    inputs = {"scale": "k", "other": {"site": "2"}} if by_keyword else [{"site": "2"}, "k"]
    head = [
        "torch.sin",
        {"module": mix, "inputs": inputs},
        "4",
        functools.partial(torch.mul, other=2),
    ]
    terms = {
        "a": am.Term("0", F.mse_loss, head=head, inputs={"target": "y"}),
        "b": am.Term("2", L2()),
    }
    run, k = Run(front, model, terms), torch.tensor(3.0)
    first, third = model[0](X), model[2](model[0](X).tanh())
    expected = (
        F.mse_loss(2 * model[4](mix(first.sin(), third.clone(), k)), Y) + third.square().mean()
    )
    run.check(run(X, given={"y": Y, "k": k}).total, expected)


@fronts
def test_a_loss_with_keywords_and_parts(front):
    def loss(x, unused=None, *, target):
        return {"near": (x - target).square().mean(), "small": 0.1 * x.abs().mean()}

    run = Run(
        front, model := net(), {"t": am.Term("0", loss, 2, inputs={"target": "y"}, recompute=True)}
    )
    losses, parts = run(X, given={"y": Y}), loss(model[0](X), target=Y)
    assert_close(
        losses.parts, {"t": sum(parts.values()), **{f"t/{k}": v for k, v in parts.items()}}
    )
    run.check(losses.total, 2 * sum(parts.values()))


@fronts
@pytest.mark.parametrize("weight", [0.5, 0.0])
def test_a_heads_result_serves_other_terms_whatever_its_own_weight(front, weight):
    model, (a, b, c), calls = net(), (nn.Linear(4, 4) for _ in range(3)), []
    if front != "compiled":
        a.register_forward_hook(lambda *_: calls.append(1))
    terms = {
        "third": am.Term("2", Hint(), inputs=[{"term": "second", "detach": True}]),
        "second": am.Term({"term": "first", "stage": 0}, L2(), head=c),
        "first": am.Term("1", L2(), weight, head=[a, nn.ReLU(inplace=True), b]),
    }
    run = Run(front, model, terms)
    total = run(X).total
    assert len(calls) == (front != "compiled")
    shared = a(model[0](X).tanh())
    third = F.mse_loss(model[2](model[0](X).tanh()), c(shared).detach())
    run.check(total, weight * b(shared.relu()).square().mean() + c(shared).square().mean() + third)


@eager_fronts
def test_a_term_that_is_only_a_head_and_lazy(front):
    terms = {
        "projector": am.Term("{1,3}", head=nn.LazyLinear(4), per_site=True),
        "near": am.Term({"term": "projector"}, Hint(), head=nn.LazyLinear(4), inputs=["y"]),
    }
    run = Run(front, model := net(), terms)
    run.aux.materialize(X, aux_inputs={"y": Y})
    own, sites = run.aux.terms, (model[0](X).tanh(), model[2](model[0](X).tanh()).tanh())
    projected = [head(x) for head, x in zip(own.projector.heads.values(), sites, strict=True)]
    losses, predicted = run(X, given={"y": Y}), run.aux.predict(X)
    assert list(losses.parts) == ["near"]
    assert_close(predicted["projector"], dict(zip("13", projected, strict=True)))
    assert_close(predicted["near"]["3"], own.near.head(projected[1]))
    run.check(losses.total, sum(F.mse_loss(own.near.head(x), Y) for x in projected) / 2)


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x):
        return self.layer(self.layer(self.layer(x)))


@fronts
def test_one_call_alone(front):
    model, teacher = Twice(), Twice()
    terms = {
        "own": am.Term(
            {"site": "layer", "call": 0}, Hint(), inputs=[{"site": "layer", "call": -1}]
        ),
        "taught": am.Term(
            {"site": "layer", "call": 0}, Hint(), inputs=[{"teacher": "layer", "call": 1}]
        ),
    }
    run, first = Run(front, model, terms, teacher), model.layer(X)
    expected = F.mse_loss(first, model(X)) + F.mse_loss(
        first, teacher.layer(teacher.layer(X)).detach()
    )
    run.check(run(X).total, expected)


@fronts
def test_sites_joined_along_the_features(front):
    model, head = net(), nn.Linear(8, 8)
    target = {"site": "{3,1}", "reduction": "cat", "detach": True}
    run = Run(
        front,
        model,
        {"t": am.Term({"site": "{0,2}", "reduction": "cat"}, Hint(), head=head, inputs=[target])},
    )
    first, third = model[0](X), model[2](model[0](X).tanh())
    expected = F.mse_loss(
        head(torch.cat([first, third], -1)), torch.cat([third, first], -1).tanh().detach()
    )
    run.check(run(X).total, expected)


def test_maps_are_joined_along_a_written_dimension():
    model, x = nn.Sequential(nn.Conv1d(2, 3, 1), nn.Conv1d(3, 3, 1)), torch.randn(2, 2, 3)
    sites = {"site": "*", "reduction": "cat"}
    with pytest.raises(am.AccessError, match="dim: 1 for channels"):
        Run("wrapper", model, {"t": am.Term(sites, L2())})(x)
    run = Run("wrapper", model, {"t": am.Term(sites | {"dim": 1}, L2(), head=nn.Identity())})
    assert_close(run.aux.predict(x)["t"], torch.cat([model[0](x), model(x)], 1))


def batches_of(layout):
    if layout == "unpadded":
        return [{"input_ids": row[None]} for row in ROWS]
    make = packed if layout == "packed" else functools.partial(padded, side=layout)
    return [make(ROWS[:3]), make(ROWS[3:])]


def alone(model, row):
    output = model(row[None], output_hidden_states=True)
    return [each[0] for each in output.hidden_states], output.logits[0]


@pytest.mark.parametrize("front", ["attach", "wrapper"])
@pytest.mark.parametrize("layout", ["right", "left", "packed", "unpadded"])
def test_shifts_stay_in_their_document_and_the_step_is_the_whole_batchs(front, layout):
    model, mix, other = llama(), Mix(WIDTH), nn.Linear(WIDTH, WIDTH)
    stage = {"module": mix, "inputs": [{"site": "model.embed_tokens", "shift": 2}]}
    terms = {
        "head": am.Term("model.layers.0", L2(), head=stage),
        "reader": am.Term({"term": "head"}, L2(), head=other),
        "before": am.Term(
            "model.layers.0", F.mse_loss, inputs=[{"site": "model.norm", "shift": -1}]
        ),
        "ids": am.Term("", DeepSupervision(), inputs=[{"given": "input_ids", "shift": 3}]),
        "later": am.Term("model.norm", Hint(), inputs=[{"term": "head", "shift": 1}]),
    }
    run, batches = Run(front, model, terms), batches_of(layout)
    run.aux.begin_step(batches)
    total = sum(run(**batch, given=batch).total for batch in batches) / len(batches)
    values = {name: [] for name in terms}
    for row in ROWS:
        (embedded, first, last), logits = alone(model, row)
        mixed = mix(first[:-2], embedded[2:].clone())
        values["head"].append(mixed.square().mean(-1))
        values["reader"].append(other(mixed).square().mean(-1))
        values["before"].append((first[1:] - last[:-1]).square().mean(-1))
        values["ids"].append(F.cross_entropy(logits[:-3], row[3:], reduction="none"))
        values["later"].append((last[:-3] - mixed[1:]).square().mean(-1))
    run.check(total, sum(torch.cat(each).mean() for each in values.values()))
    run.aux.after_optimizer_step()


def test_a_compiled_shift_and_a_mask_of_later_labels():
    model, mix, batch = llama(), Mix(WIDTH), padded(ROWS)
    labels = labels_of(batch).index_fill(1, torch.arange(3), -100)
    stage = {"module": mix, "inputs": [{"site": "model.embed_tokens", "shift": 1}]}
    term = am.Term("model.layers.0", L2(), head=stage, mask={"given": "labels", "shift": 2})
    run = Run("compiled", model, {"t": term})
    states = [alone(model, row)[0] for row in ROWS]
    mixed = torch.cat([mix(first[1:-2], embedded[2:-1].clone()) for embedded, first, _ in states])
    run.check(run(**batch, given={"labels": labels}).total, mixed.square().mean())


def test_a_head_that_attends_never_gets_another_documents_value():
    seen = []
    stage = {
        "module": lambda x, ids: seen.append(ids) or x,
        "inputs": [{"given": "input_ids", "shift": 1}],
    }
    Run("attach", llama(), {"t": am.Term("model.norm", L2(), head=stage)})(**packed(ROWS))
    assert_close(seen[0][0], torch.cat([F.pad(row[1:], (0, 1)) for row in ROWS]))


@fronts
def test_a_view_has_gradients_and_its_own_mask(front):
    model, head, batch, other = (
        llama(),
        nn.Linear(WIDTH, 5),
        padded(ROWS),
        padded(ROWS[::-1], "left"),
    )
    view = am.View(inputs={"input_ids": "other", "attention_mask": "other_mask"})
    terms = {
        "pair": am.Term(
            "model.norm",
            Cosine(),
            head=[am.heads.LastToken(), head],
            inputs=[{"term": "pair", "teacher": "code"}],
        ),
        "small": am.Term({"teacher": "code.model.layers.0"}, L2()),
    }
    run = Run(front, model, terms, {"code": view}, measure_gradients=True)
    given = {"other": other["input_ids"], "other_mask": other["attention_mask"]}
    states = [alone(model, row)[0] for row in ROWS]
    last = head(torch.stack([each[2][-1] for each in states]))
    small = torch.cat([each[1] for each in states]).square().mean()
    expected = 1 - F.cosine_similarity(last, last.flip(0)).mean() + small
    run.check(run(**batch, given=given).total, expected)


@eager_fronts
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_view_repeats_the_pass_with_other_dropout(front, reentrant):
    model, batch = language_model(classes=50, attention_dropout=0.5), padded(ROWS)
    twin, real = copy.deepcopy(model), batch["attention_mask"] != 0
    if reentrant is not None:
        model.activation_checkpointing_enable({"use_reentrant": reentrant})
    term = am.Term("", SoftTargets(divergence="symmetric"), inputs=[{"teacher": ""}])
    run = Run(front, model, {"t": term}, am.View())
    torch.manual_seed(1)
    run(**batch).total.backward()
    torch.manual_seed(1)
    p, q = (twin(**batch).logits[real].log_softmax(-1) for _ in range(2))
    ((p.exp() - q.exp()) * (p - q)).sum(-1).mean().div(2).backward()
    assert_close(
        *([each.grad for each in m.parameters()] for m in (model, twin)), rtol=1e-4, atol=1e-6
    )


def byol(front, **options):
    torch.manual_seed(1)
    head = [nn.LazyLinear(4), nn.BatchNorm1d(4), nn.Linear(4, 4)]
    term = am.Term("3", Hint(), head=head, inputs=[{"term": "t", "stage": 1, "teacher": True}])
    run = Run(front, net(), {"t": term}, am.Teacher(inputs=["y"], mode="train", **options))
    run.aux.materialize(X, aux_inputs={"y": Y})
    return run


@eager_fronts
@pytest.mark.parametrize(
    ("options", "decays"),
    [
        ({"ema": [0.5, 0.9], "ramp": 2}, [0.5, 0.7, 0.9, 0.9, 0.9]),
        ({"ema": [0.5, 0.9], "ramp": 2, "every": 2}, [1, 0.5, 1, 0.7, 1]),
    ],
)
def test_an_average_of_the_head_in_train_mode_through_saves(front, options, decays):
    run = byol(front, **options)
    online = lambda: nn.Sequential(*list(run.model)[:4], *run.aux.terms.t.head)  # noqa: E731
    target = copy.deepcopy(nn.Sequential(*list(net())[:4], *run.aux.terms.t.head[:2]))
    for step, decay in enumerate(decays):
        if step == 1:
            state, run = run.module.state_dict(), byol(front, **options)
            run.module.load_state_dict(state)
        if step == 3:
            run.model, run.aux, run.module = pickle.loads(
                pickle.dumps((run.model, run.aux, run.module))
            )
            run.optimizer = None
        total = run(X, given={"y": Y}).total
        assert_close(total, F.mse_loss(online()(X), target(Y)), rtol=1e-4, atol=1e-5)
        run.step(total)
        for average, new in zip(target.parameters(), online().parameters(), strict=False):
            average.data.lerp_(new.data, 1 - decay)


@pytest.mark.parametrize("kind", [am.View, functools.partial(am.Teacher, ema=0.5)])
def test_a_head_on_another_pass_gets_that_passs_mask(kind):
    model, other = llama(), padded(ROWS[::-1])
    head = {"module": am.heads.MeanOfTokens(), "inputs": ["attention_mask"]}
    terms = {"t": am.Term("model.norm", Hint(), head=head, inputs=[{"term": "t", "teacher": True}])}
    with pytest.raises(am.AccessError, match="under the keyword 'attention_mask'"):
        Run("wrapper", model, terms, kind(inputs=["ids"]))
    run = Run("wrapper", model, terms, kind(inputs={"input_ids": "ids", "attention_mask": "mask"}))
    total = run(
        **padded(ROWS), given={"ids": other["input_ids"], "mask": other["attention_mask"]}
    ).total
    means = torch.stack([alone(model, row)[0][2].mean(0) for row in ROWS])
    assert_close(total, F.mse_loss(means, means.flip(0)))


def test_joining_a_residual_and_a_running_centre_from_yaml():
    terms = OmegaConf.create("""
    t:
      sites: "0"
      head:
        - {module: {_target_: accessmix.heads.Join}, inputs: [y]}
        - {_target_: accessmix.heads.Residual, _args_: [{_target_: torch.nn.Tanh}]}
      loss: {_target_: accessmix.losses.Hint}
      inputs:
        - given: wide
          fn: [torch.exp, {_target_: accessmix.heads.Center, features: 8, momentum: 0.75}]
    """)
    run, wide, centre = Run("attach", model := net(), terms), torch.cat([X, Y], 1), 0
    for _ in range(3):
        joined, parts = torch.cat([model[0](X), Y], 1), (slice(0, 2), slice(2, 6))
        totals = [len(X[p]) * run(X[p], given={"y": Y[p], "wide": wide[p]}).total for p in parts]
        assert_close(sum(totals) / 6, F.mse_loss(joined + joined.tanh(), wide.exp() - centre))
        run.step(sum(totals) / 6)
        centre = 0.75 * centre + 0.25 * wide.exp().mean(0)


def test_a_metric_and_a_part_of_one_name_are_refused():
    term = am.Term("0", lambda x: {"a": x.mean()}, metrics={"a": torch.mean})
    with pytest.raises(am.AccessError, match="Rename one"):
        Run("attach", net(), {"t": term})(X)


def test_a_stored_pickle_of_format_5_opens():
    stored = torch.load(ROOT / "tests/stored/with_aux_losses_v5.pt", weights_only=False)
    assert_close(stored["model"](stored["x"])[1].parts, stored["parts"])
    assert list(stored["parts"]) == ["queue", "view", "joined", "joined/mean"]


def test_a_teacher_in_train_mode_keeps_its_buffers():
    teacher = nn.Sequential(nn.BatchNorm1d(4))
    term = am.Term("0", Hint(), inputs=[{"teacher": "0"}])
    run = Run("attach", model := net(), {"t": term}, am.Teacher(teacher, mode="train"))
    run.check(run(X).total, F.mse_loss(model[0](X), F.batch_norm(X, None, None, training=True)))
    assert not teacher[0].running_mean.any()
    assert not teacher.training


@eager_fronts
def test_a_learning_rate_of_the_heads(front):
    head = nn.Linear(4, 4)
    run = Run(front, model := net(), {"t": am.Term("0", L2(), head=head, lr=0.5)})
    watched = (head.weight, model[0].weight)
    before, total = [each.clone() for each in watched], run(X).total
    gradients = torch.autograd.grad(total, watched, retain_graph=True)
    run.step(total)
    assert_close(watched, (before[0] - 0.5 * gradients[0], before[1] - 0.1 * gradients[1]))
    run(X).total.backward()
    with pytest.raises(am.AccessError, match="param_groups"):
        torch.optim.SGD(run.module.parameters(), 0.1).step()


@pytest.mark.parametrize("classes", [50, 4099])
def test_metrics_get_what_the_loss_gets(classes):
    from torchmetrics.classification import MulticlassF1Score

    model, batch = (
        language_model(classes=classes),
        padded([r % (classes - 3) + 1 for r in documents()]),
    )
    f1, expected = (MulticlassF1Score(classes) for _ in range(2))
    metrics = {"right": lambda logits, target: logits.gather(1, target[:, None]).mean(), "f1": f1}
    term = am.Term("", DeepSupervision(), inputs=["labels"], metrics=metrics, recompute=True)
    losses = Run("attach", model, {"t": term})(**batch, labels=labels_of(batch))
    losses.total.backward()
    target = labels_of(batch)[:, 1:]
    logits, target = model(**batch).logits[:, :-1][target >= 0], target[target >= 0]
    assert_close(losses.parts["t/right"], metrics["right"](logits, target))
    expected.update(logits, target)
    assert_close(f1.metric_state, expected.metric_state)


class Centred(am.losses.TokenLoss, nn.Module):
    def __init__(self):
        nn.Module.__init__(self)
        self.centre = nn.Buffer(torch.zeros(()))

    def per_token(self, x):
        return (x - self.centre).square().mean(-1)

    def after_optimizer_step(self):
        self.centre += 1


@fronts
def test_a_loss_is_told_of_each_step_once_and_saved(front):
    loss = Centred()
    run = Run(front, net(), {"a": am.Term("0", loss), "b": am.Term("2", loss)})
    for _ in range(3):
        run.step(run(X).total + run(Y).total)
    assert [t for key, t in run.module.state_dict().items() if key.endswith("a.loss.centre")] == [3]


def test_the_gradient_is_reversed_and_the_output_layer_frozen():
    model, probe = net(), nn.Linear(4, 4)
    head = [am.heads.ReverseGradient(0.5), probe, {"module": "4", "frozen": True}]
    Run("attach", model, {"t": am.Term("0", L2(), head=head)})(X).total.backward()
    expected = torch.autograd.grad(
        model[4](probe(model[0](X))).square().mean(), [model[0].bias, probe.bias]
    )
    assert_close([model[0].bias.grad, probe.bias.grad], [-0.5 * expected[0], expected[1]])
    assert model[4].bias.grad is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sites: {term: b}", "there is no term 'b'"),
        ("sites: {term: a, stage: 3}", "stage 3 of the head of 'a', which has 1"),
        ("sites: {term: t}, head: torch.sin", "t → t"),
        ("sites: {term: a, teacher: true}", "a moving average or of an am.View"),
        ("sites: {term: a}, gradient_share: 0.1", "gradient_share needs a site"),
        ("sites: {site: model.norm, shift: 1}", "shift"),
        ("sites: {site: model.norm, call: 2}", "call 2 of 'model.norm', which has had 1"),
        ("sites: {teacher: model.norm}", "can only be an input"),
        ("sites: model.norm, head: model.layers.0", "needs the arguments 'position_embeddings'"),
        ("sites: model.norm, head: torch.nn.functional.mse_loss", "needs the arguments 'target'"),
        ("sites: model.norm, head: {module: lm_head, inputs: [labels]}", "would get 2 arguments"),
        (
            "sites: model.norm, head: {module: lm_head, inputs: {mask: m}}",
            "no further argument 'mask'",
        ),
        ("sites: model.norm, head: {module: lm_head, input: [x]}", "inputs"),
        ("sites: model.norm, head: model.nrom", "model.norm"),
        ("sites: model.norm, head: torch.nn.ReLU", "must be a function"),
        ("sites: model.norm, lr: 1e-3", "it has none"),
        ("sites: model.norm, loss: torch.dist, inputs: [{site: model.norm, shift: 1}]", "left out"),
        ("sites: model.norm, inputs: {mast: attention_mask}", "'mast'"),
    ],
)
def test_refusals(text, message):
    base = OmegaConf.create("{loss: {_target_: accessmix.losses.L2}}")
    terms = {
        "a": am.Term("model.norm", L2(), head=nn.Tanh()),
        "t": {**base, **OmegaConf.create(f"{{{text}}}")},
    }
    with pytest.raises(am.AccessError, match=message):
        Run("attach", llama(), terms, llama())(ROWS[0][None])
