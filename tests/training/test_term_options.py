"""The options of a term, on each front, against the formula written by hand."""

import copy
import weakref

import pytest
import torch
import torch.nn.functional as F
from support.fronts import Front, all_fronts, eager_fronts, evaluating_fronts
from support.helpers import WIDTH, Net, assert_same_gradients, batch, by_hand
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.testing import assert_close

import accessmix as am


class Drops(nn.Module):
    """LayerDrop. The layers are defined in one order, and may run in the other."""

    def __init__(self, dropped=(), backwards=False):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.order = [i for i in (range(3)[::-1] if backwards else range(3)) if i not in dropped]

    def forward(self, x):
        outputs = {}
        for index in self.order:
            x = outputs[index] = self.layers[index](x)
        return outputs


@all_fronts
@pytest.mark.parametrize(("sites", "backwards"), [("layers.*", True), ("layers.{0..2}", False)])
def test_a_site_that_did_not_fire_is_left_out_with_its_partner_and_weight(kind, sites, backwards):
    net, teacher = Drops([1], backwards), Drops(backwards=backwards)
    reference = copy.deepcopy(net)
    term = am.Term(sites, F.mse_loss, [0.2, 0.5, 0.9], inputs=[{"teacher": sites}], optional=True)
    _, losses = Front(kind, net, {"t": term}, teacher=teacher)(batch())
    losses.total.backward()
    own, taught = reference(batch()), teacher(batch())
    first, last = (F.mse_loss(own[i], taught[i].detach()) for i in (0, 2))
    ((0.2 * first + 0.9 * last) / 2).backward()
    assert_same_gradients(net, reference)
    assert_close(losses.parts["t"], (first + last).detach() / 2)


@all_fronts
def test_if_no_site_fired_the_term_is_zero_and_takes_nothing(kind):
    term = am.Term("layers.1", torch.mean, 0.3, optional=True, takes_from_main=True)
    _, losses = Front(kind, Drops([1]), {"t": term})(batch())
    assert (losses.total, losses.parts["t"], losses.main_weight) == (0, 0, 1)


@all_fronts
def test_a_site_whose_partner_did_not_fire_is_left_out(kind):
    net = Drops([1])
    inputs = [{"site": "layers.{1,2}"}]
    front = Front(
        kind, net, {"t": am.Term("layers.{2,0}", F.mse_loss, inputs=inputs, optional=True)}
    )
    outputs = net(batch())
    assert_close(front(batch())[1].total, F.mse_loss(outputs[0], outputs[2]))


class Masks(nn.Module):
    """Its second expert runs on no tokens."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))

    def forward(self, x, mask=None):
        return self.experts[1](x[:0]), self.experts[0](x)


@eager_fronts
def test_an_expert_that_ran_on_no_tokens_is_left_out(kind):
    net = Masks()
    front = Front(kind, net, {"t": am.Term("experts.*", torch.mean, optional=True)})
    assert_close(front(batch())[1].total, net(batch())[1].mean())


def test_an_optional_mask_is_found_in_the_call_and_a_misspelt_one_is_reported():
    def terms(entry):
        return {"t": am.Term("experts.0", am.losses.L2(), inputs=[{**entry, "optional": True}])}

    net, mask = Masks(), torch.tensor([[1, 0], [1, 1], [0, 0], [1, 0]])
    expected = net(batch())[1][mask.bool()].square().mean()
    assert_close(
        am.WithAuxLosses(net, terms({"given": "mask"}))(batch(), mask=mask)[1].total, expected
    )
    with pytest.raises(am.AccessError, match=r"names no argument of forward\. Nearest: 'mask'"):
        am.WithAuxLosses(net, terms({"site": ":input.maks"}))
    with pytest.raises(am.AccessError, match=r"optional input 'maks'\. Is that 'mask'"):
        am.WithAuxLosses(net, terms({"given": "maks"}))(batch(), aux_inputs={"mask": mask})
    with am.attach(net, terms({"given": "mask"})).collect() as losses:
        net(batch(), mask)
    assert_close(losses.total, expected)


def test_an_optional_mask_leaves_the_order_of_firing():
    net, mask = Drops(backwards=True), {"site": "layers.0:output.mask", "optional": True}
    term = am.Term("layers.*", lambda hidden, _: hidden.mean(), [1, 0, 0], inputs=[mask])
    assert_close(am.WithAuxLosses(net, {"t": term})(batch())[1].total, net(batch())[2].mean() / 3)


@eager_fronts
def test_materialize_sizes_the_heads_that_layerdrop_skips(kind):
    class DropsInTraining(Drops):
        def forward(self, x):
            self.order = [0] if self.training else [0, 1]
            return super().forward(x)

    options = {"head": nn.LazyLinear(2), "per_site": True, "optional": True}
    front = Front(kind, DropsInTraining(), {"t": am.Term("layers.*", torch.mean, **options)})
    with pytest.warns(UserWarning, match="Some heads of the terms 't' have no size"):
        front.aux.materialize(batch())
    sized = [not nn.parameter.is_lazy(head.weight) for head in front.aux.terms.t.heads.values()]
    assert (sized, front.module.training) == ([True, True, False], True)


@eager_fronts
def test_optional_hides_no_misspelt_site(kind):
    with pytest.raises(am.AccessError, match="'layers' can never fire"):
        Front(kind, Drops(), {"t": am.Term("layers", torch.mean, optional=True)})
    front = Front(kind, Drops(), {"t": am.Term("layers.0:output.x", torch.mean, optional=True)})
    with pytest.raises(am.AccessError, match="ran, but had no tensor there"):
        front(batch())


@eager_fronts
def test_weights_by_site(kind):
    net = Net()
    options = {"reduction": "sum", "takes_from_main": True}
    front = Front(kind, net, {"t": am.Term("blocks.{0,-1}", torch.mean, [0.2, 0.3], **options)})
    sites = by_hand(net, batch())[1]
    first, last = sites["blocks.0"].mean(), sites["blocks.2"].mean()
    _, losses = front(batch())
    assert_close((losses.total, losses.main_weight), (0.2 * first + 0.3 * last, 0.5))
    front.aux.set_weight("t", [0.1, 0.1, 0.1])
    with pytest.raises(am.AccessError, match="'t': weight lists 3 numbers for the sites"):
        front(batch())


@evaluating_fronts
@pytest.mark.parametrize("recompute", [False, True])
def test_a_chain_of_new_modules_and_the_models_own(kind, recompute):
    net, lens = Net(), nn.Linear(WIDTH, WIDTH)
    reference = copy.deepcopy(nn.ModuleList([net, lens, copy.deepcopy(lens)]))
    chain = [lens, "blocks.2.act", net.head]
    term = am.Term("blocks.{0,1}", am.losses.L2(), head=chain, per_site=True, recompute=recompute)
    front = Front(kind, net, {"t": term})
    front(batch())[1].total.backward()
    sites = by_hand(reference[0], batch())[1]
    exits = [reference[0].head(reference[i + 1](sites[f"blocks.{i}"]).relu()) for i in (0, 1)]
    (sum(each.square().mean() for each in exits) / 2).backward()
    assert_same_gradients(front.module, reference)
    assert sum("terms" in key for key in front.aux.state_dict()) == 4


@eager_fronts
@pytest.mark.parametrize("recompute", [False, True])
def test_recompute_holds_no_logits_until_backward(kind, recompute):
    net, logits = Net(), []
    reference, head = (
        copy.deepcopy(net),
        nn.Sequential(nn.ReLU(inplace=True), nn.Dropout(), nn.Tanh()),
    )
    head.register_forward_hook(lambda _, __, out: logits.append(weakref.ref(out.untyped_storage())))
    front = Front(kind, net, {"t": am.Term("blocks.*", torch.mean, head=head, recompute=recompute)})
    torch.manual_seed(1)
    _, losses = front(batch())
    assert [each() is None for each in logits] == [recompute] * 3
    losses.total.backward()
    torch.manual_seed(1)
    sites = by_hand(reference, batch())[1]
    (sum(head(sites[f"blocks.{i}"].clone()).mean() for i in range(3)) / 3).backward()
    assert_same_gradients(net, reference)


@all_fronts
def test_transformed_and_optional_inputs(kind):
    def loss(hidden, target, mean, absent, absent_site):
        assert absent is None
        assert absent_site is None
        return (hidden * target * mean).mean()

    net, target = Net(), torch.randn(WIDTH)
    reference, before = copy.deepcopy(net), target.clone()
    inputs = [
        {"given": "target", "fn": "torch.relu_"},
        {"site": "blocks.{0,1}", "fn": torch.cos, "reduction": "mean"},
        {"given": "mask", "fn": torch.cos, "optional": True},
        {"site": "embed:output.mask", "optional": True},
    ]
    front = Front(kind, net, {"t": am.Term("blocks.2", loss, inputs=inputs)})
    front(batch(), target=target)[1].total.backward()
    sites = by_hand(reference, batch())[1]
    mean = (sites["blocks.0"].cos() + sites["blocks.1"].cos()) / 2
    (sites["blocks.2"] * before.relu() * mean).mean().backward()
    assert_same_gradients(net, reference)
    assert_close(target, before)


@eager_fronts
def test_a_module_as_fn_is_trained_and_saved(kind):
    fn = nn.Linear(WIDTH, WIDTH)
    inputs = [{"site": "embed", "detach": True, "fn": fn}]
    front = Front(kind, Net(), {"t": am.Term("blocks.2", F.mse_loss, inputs=inputs)})
    front(batch())[1].total.backward()
    assert fn.weight.grad.any()
    assert any(parameter is fn.weight for parameter in front.module.parameters())
    assert "terms.t.fn0.weight" in front.aux.state_dict()


@all_fronts
def test_a_term_that_has_ended_is_skipped_with_its_teacher(kind):
    teacher, calls = Net(), torch.zeros(())
    teacher.embed.register_forward_hook(lambda *_: (calls.add_(1), None)[1])
    schedule = am.Schedule(hold=1, decay=1)
    options = {"inputs": [{"teacher": "embed"}], "schedule": schedule, "skip_when_ended": True}
    front = Front(kind, Net(), {"t": am.Term("embed", F.mse_loss, **options)}, teacher=teacher)
    ran = []
    for _ in range(4):
        ran.append("t" in front(batch())[1].parts)
        front.aux.after_optimizer_step()
    assert (ran, calls) == ([True, True, False, False], 2)
    front.aux.set_step(0)
    assert "t" in front(batch())[1].parts


def test_a_schedule_that_rises_must_leave_the_main_loss_some_weight():
    term = am.Term(
        "embed", torch.mean, 0.5, takes_from_main=True, schedule={"decay": 2, "final": 3}
    )
    with pytest.raises(am.AccessError, match="leave it none"):
        am.attach(Net(), {"t": term})


def test_set_weight_compiles_no_new_graph():
    torch.compiler.reset()
    model, counter = am.WithAuxLosses(Net(), {"t": am.Term("embed", torch.mean)}), CompileCounter()
    compiled, counts = torch.compile(model, backend=counter), []
    for weight in (0.5, 0.0, 2.0, 3.0):
        model.set_weight("t", weight)
        _, losses = compiled(batch())
        assert_close(losses.total, weight * losses.parts["t"])
        counts.append(counter.frame_count)
    assert len(set(counts)) == 1
    with pytest.raises(am.AccessError, match=r"no term 'u'\. Nearest: 't'"):
        model.set_weight("u", 1.0)


@pytest.mark.parametrize("masked", [False, True])
def test_shift(masked):
    logits, labels = torch.randn(2, 5, 7, requires_grad=True), torch.randint(7, (2, 5))
    labels[0, 3] = -100
    mask = torch.tensor([[1, 1, 1, 1, 0], [0, 1, 1, 1, 1]]) if masked else torch.ones(2, 5)
    counted = (mask[:, :-2] * mask[:, 2:]).bool()
    expected = F.cross_entropy(logits[:, :-2][counted], labels[:, 2:][counted])
    spoilt = logits.masked_fill(mask[..., None] == 0, torch.nan)
    value = am.losses.DeepSupervision(shift=2)(spoilt, labels, mask if masked else None)
    assert_close(value, expected)
    assert_close(torch.autograd.grad(value, logits), torch.autograd.grad(expected, logits))


@pytest.mark.parametrize("loss", [am.losses.LoadBalance(2), am.losses.RouterZ()])
def test_a_mask_fits_router_logits_that_come_flattened(loss):
    logits, mask = torch.randn(2, 3, 4), torch.tensor([[1, 0, 0], [1, 1, 0]])
    assert_close(loss(logits.flatten(0, 1), mask), loss(logits[mask.bool()]))
    with pytest.raises(am.AccessError, match="needs a mask with"):
        loss(logits.flatten(0, 1)[1:], mask)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weight": [0.1, "a"]}, r"weight\[1\] must be a finite number"),
        ({"weight": []}, "weight must be a finite number"),
        ({"head": []}, "head must be"),
        ({"head": ["head", "haed"]}, "head: .*Nearest: 'head'"),
        ({"head": [{"teacher": "embed"}]}, "head: .*Pass teacher="),
        ({"optional": "yes"}, "optional must be true or false"),
        ({"count": 3}, "count must be 'examples'"),
        ({"count": "torch.nonsense"}, "count: can't import"),
        ({"gradient_share": 0.1, "weight": 0}, "can't scale a weight of 0"),
        ({"gradient_share": 0}, "gradient_share must be above 0"),
        ({"gradient_share": 0.1, "detach": True}, "gradient_share .* with detach"),
        ({"skip_when_ended": True, "schedule": {"warmup": 3}}, "skip_when_ended needs a schedule"),
        ({"inputs": [{"given": "y", "fn": "torch.nope"}]}, r"inputs\[0\]\.fn: can't import"),
        ({"inputs": [{"given": "y", "fn": {"_target_": "torch.sum"}}]}, r"fn: .*_partial_: true"),
        ({"inputs": [{"given": "y", "detach": True}]}, r"'detach' in inputs\[0\]"),
        ({"inputs": ["y", {"site": "embed", "reduction": "max"}]}, r"inputs\[1\]\.reduction"),
        ({"loss": am.losses.LoadBalance(1, sync=True), "optional": True}, "none is optional"),
    ],
)
def test_a_wrong_config_names_the_term_and_the_key(options, message):
    with pytest.raises(am.AccessError, match=f"(?s)In the term 'mine': .*{message}"):
        am.attach(Net(), {"mine": {"sites": "embed", "loss": "torch.mean", **options}})
