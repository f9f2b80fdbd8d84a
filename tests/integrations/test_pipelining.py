"""`CarryAuxLosses`, called in one process as a schedule calls it."""

import copy
import gc
import pickle

import pytest
import torch
import torch.nn.functional as F
from support.pipeline_model import Model, mean_square, token_loss
from torch import nn
from torch.distributed import pipelining
from torch.distributed.pipelining import stage as torch_stage
from torch.testing import assert_close

import accessmix as am
from accessmix.integrations.pipelining import CarryAuxLosses, pop_logs, with_aux_loss

L2 = am.losses.L2()


def _halves(placeholder=None):
    torch.manual_seed(0)
    model = Model()
    front, back = copy.deepcopy(model), copy.deepcopy(model)
    front.out, back.embed = placeholder, placeholder
    for part, others in ((front, "123"), (back, "0")):
        for name in others:
            if placeholder is None:
                del part.layers[name]
            else:
                part.layers[name] = placeholder
    return model, front, back


def _stages(terms, placeholder=None, **options):
    model, front, back = _halves(placeholder)
    first = CarryAuxLosses(front, terms, first=True, whole=model, **options)
    return model, first, CarryAuxLosses(back, terms, first=False, whole=model, **options)


def _batch():
    return torch.randint(11, (4, 3)), torch.randint(5, (4, 3))


@pytest.mark.parametrize(
    ("setting", "value"),
    [("weight", 0.6), ("reduction", "sum"), ("head", nn.Linear(8, 2)), ("loss", nn.PReLU())],
)
def test_a_term_over_stages_keeps_the_settings_that_it_was_split_by(setting, value):
    terms = {"all": am.Term("layers.*", L2), "own": am.Term("layers.3", L2)}
    *_, last = _stages(terms)
    for stage in (last, pickle.loads(pickle.dumps(last))):
        with pytest.raises(am.AccessError, match=f"{setting} of the term 'all'.* set_weight"):
            setattr(stage.terms.all, setting, value)
        setattr(stage.terms.own, setting, value)
        assert getattr(stage.terms.own, setting) == value


def test_only_a_term_over_stages_that_has_a_schedule_can_be_given_another():
    terms = {"plain": am.Term("layers.*", L2), "timed": am.Term("layers.*", L2, schedule={})}
    for stage in _stages(terms)[1:]:
        stage.terms.timed.schedule = am.Schedule(start=3)
        assert stage.terms.timed.schedule.start == 3
        with pytest.raises(am.AccessError, match="schedule of the term 'plain'"):
            stage.terms.plain.schedule = am.Schedule(start=3)


def test_a_stage_has_no_main_weight_to_set():
    *_, last = _stages({"all": am.Term("layers.*", L2)})
    with pytest.raises(am.AccessError, match="inside the function that you give to with_aux_loss"):
        last.main_weight = 0.5


def test_announced_micro_batches_need_no_aux_inputs():
    model, first, last = _stages({"all": am.Term("layers.*", L2)}, main_count="examples")
    x, y = _batch()
    parts = [{"x": x[part], "y": y[part]} for part in (slice(0, 1), slice(1, 4))]
    first.begin_step(parts)
    last.begin_step(parts)
    loss = sum(with_aux_loss(token_loss)(last(*first(each["x"])), each["y"]) for each in parts) / 2
    logits, _, outputs = model.by_hand(x)
    assert_close(loss, token_loss(logits, y) + mean_square(outputs))


@pytest.mark.parametrize("placeholder", [None, nn.Identity()])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_term_over_stages_of_unequal_sizes(reduction, placeholder):
    terms = {"small": am.Term("layers.*", L2, 0.5, reduction=reduction)}
    model, first, last = _stages(terms, placeholder)
    x, y = _batch()
    logits, _, outputs = model.by_hand(x)
    main, factor = token_loss(logits, y), 1 if reduction == "mean" else 4
    loss_fn = with_aux_loss(token_loss)
    assert_close(loss_fn(last(*first(x)), y), main + 0.5 * factor * mean_square(outputs))
    weights = [1.0, 2.0, 3.0, 4.0]
    for stage in (first, last):
        stage.set_weight("small", weights)
    weighted = sum(w * h.square().mean() for w, h in zip(weights, outputs, strict=True))
    assert_close(loss_fn(last(*first(x)), y), main + factor * weighted / 4)


def test_without_the_whole_model_the_stages_totals_add_up():
    a, b, x = nn.Sequential(nn.Linear(3, 3)), nn.Sequential(nn.Linear(3, 3)), torch.randn(2, 3)
    terms = {"small": am.Term("0", L2, 0.5)}
    output = CarryAuxLosses(b, terms, first=False)(*CarryAuxLosses(a, terms, first=True)(x))
    expected = F.mse_loss(b(a(x)), x) + 0.5 * (a(x).square().mean() + b(a(x)).square().mean())
    assert_close(with_aux_loss(F.mse_loss)(output, x), expected)
    with pytest.raises(am.AccessError, match="grow with the number of stages"):
        CarryAuxLosses(a, {"small": am.Term("*", L2)}, first=True)


def test_several_outputs_and_keywords_of_the_loss():
    class Two(nn.Module):
        def forward(self, a, b=None):
            return (a, 2 * a) if b is None else (a + b, b)

    output = CarryAuxLosses(Two(), None, first=False)(
        *CarryAuxLosses(Two(), None, first=True)(torch.ones(2))
    )
    loss_fn = with_aux_loss(lambda pair, target, by: by * (pair[0] * pair[1] - target).sum())
    assert loss_fn(output, 1.0, by=3) == 30


def test_schedules_advance_with_the_optimiser_and_are_saved():
    terms = {"small": am.Term("layers.0", L2, schedule={"warmup": 4})}
    _, first, _ = _stages(terms)
    x, _ = _batch()
    assert_close(first(x)[-1], first(x)[-1])
    for _ in range(2):
        first.after_optimizer_step()
    resumed = _stages(terms)[1]
    resumed.load_state_dict(first.state_dict())
    factor = am.Schedule(warmup=4)(torch.tensor(2))
    for stage in (first, resumed, copy.deepcopy(first), pickle.loads(pickle.dumps(first))):
        output, carried = stage(x)
        assert_close(carried[0, 0], factor * output.square().mean())


def test_a_stages_schedule_follows_its_optimiser():
    terms = {"small": am.Term("0", L2, schedule={"warmup": 4})}
    stage = CarryAuxLosses(nn.Sequential(nn.Linear(3, 3)), terms, first=True)
    for step, ends in ((0, False), (0, True), (1, True), (2, False)):
        output, carried = stage(torch.ones(2, 3))
        assert_close(carried[0, 0], step / 4 * output.square().mean())
        if ends:
            torch.optim.SGD(stage.parameters()).step()


def test_a_loss_that_drops_the_total_is_refused():
    _, first, last = _stages({"small": am.Term("layers.0", L2)})
    x, y = _batch()
    with pytest.raises(am.AccessError, match="with_aux_loss"):
        token_loss(last(*first(x))[0], y).backward()


def test_stages_that_do_not_fit_together_are_refused():
    _, front, back = _halves()
    x, y = _batch()
    with pytest.raises(am.AccessError, match="first=True if it is the first"):
        CarryAuxLosses(back, None, first=False)(front(x))
    with pytest.raises(am.AccessError, match="first stage alone"):
        CarryAuxLosses(back, None, first=True)(*CarryAuxLosses(front, None, first=True)(x))
    with pytest.raises(am.AccessError, match="Wrap the module of every stage"):
        with_aux_loss(token_loss)(back(front(x)), y)
    with pytest.raises(am.AccessError, match="takes a PipelineStage"):
        pop_logs([CarryAuxLosses(front, None, first=True)])


def test_the_stages_together_cannot_take_all_of_the_main_weight():
    terms = {f"t{i}": am.Term(f"layers.{i}", L2, 0.6, takes_from_main=True) for i in (0, 3)}
    _, first, last = _stages(terms)
    with pytest.raises(am.AccessError, match="all of the main loss's weight"):
        last(*first(_batch()[0]))


@pytest.mark.parametrize(
    ("term", "message"),
    [
        (am.Term("layers.7", L2), "layers.7"),
        (am.Term("", L2), "site of the model itself"),
        (am.Term("layers.*", L2, head=nn.Linear(8, 2)), "per_site=True"),
        (am.Term("layers.*", L2, gradient_share=0.1), "gradient_share"),
        (am.Term("layers.*", F.mse_loss, inputs=[{"site": "layers.3"}]), "other sites"),
        (am.Term("layers.*", L2, optional=True), "reduction='sum'"),
        (am.Term("layers.*", L2, weight=[1, 2]), "2 numbers for 4 sites"),
        (am.Term("layers.0", am.losses.LoadBalance(2, sync=True)), "other stages"),
    ],
)
def test_terms_that_cannot_be_cut(term, message):
    with pytest.raises(am.AccessError, match=message):
        _stages({"term": term})


def test_a_cut_module_other_paths_and_a_teacher_of_activations_are_refused():
    model, _, back = _halves()
    whole, part = nn.Sequential(model), nn.Sequential(back)
    with pytest.raises(am.AccessError, match="only a part of the module"):
        CarryAuxLosses(part, {"term": am.Term("0", L2)}, first=False, whole=whole)
    with pytest.raises(am.AccessError, match="keep the paths"):
        CarryAuxLosses(part, None, first=False, whole=model)
    with pytest.raises(am.AccessError, match="student's activations"):
        CarryAuxLosses(back, None, first=False, whole=model, teacher=Model())


class _Skip(nn.Module):
    """A stand-in that takes a layer's further arguments, as Hugging Face's models need."""

    def forward(self, x, *args, **kwargs):
        return x


def _gap(a, b):
    return (a.mean() - b.mean()).square()


def _chain(terms, *parts, whole):
    """The loss of the stages, with a main loss of 0."""
    output = (torch.ones(2, 3),)
    for index, part in enumerate(parts):
        output = CarryAuxLosses(part, terms, first=index == 0, whole=whole)(*output)
    return with_aux_loss(lambda output, _: 0 * output.sum())(output, None)


def _linears(count=6):
    torch.manual_seed(0)
    return nn.Sequential(*[nn.Linear(3, 3) for _ in range(count)])


@pytest.mark.parametrize("placeholder", [None, nn.Identity(), _Skip()])
@pytest.mark.parametrize(
    ("term", "by_hand"),
    [
        (am.Term(["layers.*", "layers.0"], L2), mean_square),
        (am.Term("layers.-4", L2), lambda h: mean_square(h[:1])),
        (
            am.Term("layers.0", _gap, inputs=[{"site": "layers.-4"}]),
            lambda h: _gap(h[0], h[0]),
        ),
    ],
)
def test_selectors_mean_what_they_do_in_the_whole_model(term, by_hand, placeholder):
    model, first, last = _stages({"term": term}, placeholder)
    x, y = _batch()
    logits, _, outputs = model.by_hand(x)
    expected = token_loss(logits, y) + by_hand(outputs)
    assert_close(with_aux_loss(token_loss)(last(*first(x)), y), expected)


def test_negative_indices_count_the_whole_list():
    model, x = _linears(), torch.ones(2, 3)
    terms = {"term": am.Term("-3", _gap, head="-4", inputs=[{"site": "-5"}])}
    expected = _gap(model[2](model[:4](x)), model[:2](x))
    assert_close(_chain(terms, model[:5], model[5:], whole=model), expected)


def test_a_module_of_the_whole_model_is_the_stages_copy_of_it():
    model, _, back = _halves()
    terms = {"exit": am.Term("layers.2", L2, head=model.out)}
    last = CarryAuxLosses(back, terms, first=False, whole=model)
    assert not [*last.terms.parameters()]
    front = CarryAuxLosses(nn.Identity(), None, first=True)
    last(*front(torch.ones(2, 8)))[-1][0, 0].backward()
    assert back.out.weight.grad is not None
    assert model.out.weight.grad is None


@pytest.mark.parametrize("placeholder", [None, nn.Identity(), _Skip()])
@pytest.mark.parametrize(
    ("term", "message"),
    [
        (am.Term("layers.0", L2, head="out"), "'out' lies in another stage"),
        (am.Term("layers.*", L2, head=["out"]), "'out' lies in another stage"),
        (am.Term("layers.0", _gap, inputs=[{"site": "layers.3"}]), "another stage"),
        (
            am.Term("layers.0", _gap, inputs=[{"site": "layers.*.up", "reduction": "mean"}]),
            "another stage",
        ),
        (am.Term("layers.0", _gap, inputs=[{"site": ":output"}]), "the module that makes it"),
        (am.Term("layers.3", _gap, inputs=[{"site": ":input"}]), "Pass it in aux_inputs"),
    ],
)
def test_heads_and_inputs_of_other_stages_are_refused(term, message, placeholder):
    with pytest.raises(am.AccessError, match=message):
        _stages({"term": term}, placeholder)


def test_a_moving_average_of_a_stage_has_no_sites_of_other_stages():
    model, front, back = _halves(nn.Identity())
    terms = {"term": am.Term("layers.0", _gap, inputs=[{"teacher": "layers.3"}])}
    with pytest.raises(am.AccessError, match="modules of one stage alone"):
        CarryAuxLosses(front, terms, first=True, whole=model, teacher=am.Teacher(ema=0.9))
    teacher = am.Teacher(ema=0.9, inputs=["ids"])
    with pytest.raises(am.AccessError, match="first stage alone"):
        CarryAuxLosses(back, None, first=False, whole=model, teacher=teacher)


@pytest.mark.parametrize("site", ["0", "3", "5", "*"])
def test_layers_that_were_numbered_again_are_refused(site):
    """The second stage alone has a layer "3", which is the whole model's layer 5."""
    model = _linears()
    with pytest.raises(am.AccessError, match="exactly once"):
        _chain({"term": am.Term(site, L2)}, model[:2], nn.Sequential(*model[2:]), whole=model)


def test_a_stage_that_was_not_given_the_terms_is_refused():
    model, front, back = _halves()
    first = CarryAuxLosses(front, {"term": am.Term("layers.*", L2)}, first=True, whole=model)
    x, y = _batch()
    with pytest.raises(am.AccessError, match="the same terms"):
        with_aux_loss(token_loss)(CarryAuxLosses(back, None, first=False)(*first(x)), y)


def test_a_module_that_the_model_uses_in_two_stages():
    model = _linears(4)
    model[1] = model[3] = nn.Tanh()
    loss = _chain({"term": am.Term("{0,2}", L2)}, model[:2], model[2:], whole=model)
    assert_close(loss, mean_square([model[:end](torch.ones(2, 3)) for end in (1, 3)]))
    with pytest.raises(am.AccessError, match="exactly once"):
        _chain({"term": am.Term("1", L2)}, model[:2], model[2:], whole=model)


def test_a_loss_that_drops_the_total_is_refused_behind_a_frozen_stage():
    _, first, last = _stages({"small": am.Term("layers.3", L2)})
    x, y = _batch()
    with pytest.raises(am.AccessError, match="with_aux_loss"):
        token_loss(last(*first.requires_grad_(False)(x))[0], y).backward()


@pytest.mark.filterwarnings("ignore:.*LeafSpec")
def test_sites_that_tracing_has_changed_are_refused():
    class Two(nn.Linear):
        def forward(self, x):
            return (inner := super().forward(x)).tanh(), inner  # Traced, `inner` comes first.

    class Net(nn.Sequential):
        def forward(self, x):
            return self[1](torch.add(*self[0](x)))

    model, cuts = Net(Two(3, 3), nn.Linear(3, 3)), {"1": pipelining.SplitPoint.BEGINNING}
    pipe = pipelining.pipeline(model, (torch.ones(2, 3),), split_spec=cuts)
    for index, site in [(0, "0"), (1, "1:input"), (1, "1@linear")]:
        with pytest.raises(am.AccessError, match="traced stage"):
            CarryAuxLosses(pipe.get_stage_module(index), {"term": am.Term(site, L2)}, first=True)


def test_torch_is_put_back_when_the_last_stage_is_gone():
    gc.collect()
    before = torch_stage.stage_backward_weight
    stage = CarryAuxLosses(nn.Identity(), None, first=True)
    assert torch_stage.stage_backward_weight is not before
    del stage
    gc.collect()
    assert torch_stage.stage_backward_weight is before
