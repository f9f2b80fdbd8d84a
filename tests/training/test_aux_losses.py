import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from support.combinations import penalty
from support.helpers import ROOT, WIDTH, Net, assert_same_gradients, batch, by_hand, leaves_no_trace
from torch import nn
from torch.testing import assert_close

import accessmix as am

TARGET = torch.randn(4, 2, 3, generator=torch.Generator().manual_seed(0))


def test_gradients_equal_a_model_that_returns_its_intermediates():
    net, head = Net(), nn.Linear(WIDTH, 3)
    reference = copy.deepcopy(nn.ModuleList([net, head]))
    keys = list(net.state_dict())
    terms = {
        "deep": am.Term("blocks.{0,1}.up", F.mse_loss, head=head, inputs=["target"], weight=0.3),
        "type": am.Term("**/hidden", penalty, weight=2, reduction="sum"),
    }
    with leaves_no_trace(net):
        model = am.WithAuxLosses(net, terms, main_weight=0.5)
        out, aux = model(batch(), aux_inputs={"target": TARGET})
    aux.combine(penalty(out)).backward()

    out, sites = by_hand(reference[0], batch())
    deep = sum(F.mse_loss(reference[1](sites[f"blocks.{i}.up"]), TARGET) for i in (0, 1)) / 2
    size = sum(penalty(sites[f"blocks.{i}/hidden"]) for i in range(3))
    (0.5 * penalty(out) + 0.3 * deep + 2 * size).backward()
    assert_same_gradients(model, reference)
    assert_close(aux.parts, {"deep": deep, "type": size})
    assert not aux.parts["deep"].requires_grad
    assert list(net.state_dict()) == keys


class Adapter(nn.Linear, am.AccessMixin):
    def forward(self, x):
        self.register_accessible_tensor("adapter_loss", x.sum() * self.bias.sum())
        return x + 1


@pytest.mark.parametrize(("reduction", "factor"), [("mean", (0 + 1 + 2) / 3), ("sum", 1 + 1)])
def test_a_registered_loss_over_sites_and_calls(reduction, factor):
    shared = Adapter(1, 1)
    net = nn.Sequential(shared, copy.deepcopy(shared), shared)
    model = am.WithAuxLosses(net, {"own": am.Term("**/adapter_loss", reduction=reduction)})
    assert_close(model(torch.zeros(1))[1].total, factor * shared.bias[0])


def test_one_head_for_each_site_sized_before_the_optimiser():
    net = nn.Sequential(nn.Linear(WIDTH, 5), nn.BatchNorm1d(2), nn.Linear(5, 7))
    term = am.Term("{0,2}", F.mse_loss, head=nn.LazyLinear(3), per_site=True, inputs="target")
    before = copy.deepcopy(net.state_dict())
    model = am.WithAuxLosses(net, {"deep": term}).materialize(
        batch(), aux_inputs={"target": TARGET}
    )
    assert [list(p.shape) for p in model.terms.parameters()] == [[3, 5], [3], [3, 7], [3]]
    assert_close(net.state_dict(), before)
    model(batch(), aux_inputs={"target": TARGET})[1].total.backward()
    assert all(p.grad.any() for p in model.terms.parameters())


def test_heads_for_sites_that_only_a_pass_reveals():
    term = am.Term("**/*", penalty, head=nn.LazyLinear(3), per_site=True)
    model = am.WithAuxLosses(Net(), {"deep": term}).double()
    with pytest.raises(am.AccessError, match=r"no head for 'blocks.0/hidden'.*materialize"):
        model(batch().double())
    model.materialize(batch().double())
    assert [p.dtype for p in model.terms.parameters()] == [torch.float64] * 6


@pytest.mark.parametrize("by_path", [True, False])
def test_a_head_shared_with_the_model_is_registered_once(by_path):
    net = Net()
    term = am.Term("blocks.0", penalty, head="head" if by_path else net.head)
    model = am.WithAuxLosses(net, {"deep": term})
    assert list(model.state_dict()) == [f"net.{key}" for key in net.state_dict()]
    net.head = nn.Linear(WIDTH, 5)  # As when a vocabulary is resized.
    assert_close(model(batch())[1].total, penalty(net.head(by_hand(net, batch())[1]["blocks.0"])))


def test_modules_replaced_later_are_the_ones_used():
    model = am.WithAuxLosses(Net(), {"size": am.Term("blocks.0", penalty)})
    model.net = Net()
    model = pickle.loads(pickle.dumps(copy.deepcopy(model)))
    assert_close(model(batch())[1].total, penalty(by_hand(model.net, batch())[1]["blocks.0"]))


def test_inputs_from_other_sites():
    net = Net()
    reference = copy.deepcopy(net)
    inputs = [{"site": "blocks.2", "detach": True}, {"site": "blocks.{1,0}/hidden"}]
    term = am.Term("blocks.{0,1}", lambda h, last, other: (h * last * other).sum(), inputs=inputs)
    am.WithAuxLosses(net, {"self": term})(batch())[1].total.backward()
    s = by_hand(reference, batch())[1]
    products = [
        s[f"blocks.{i}"] * s["blocks.2"].detach() * s[f"blocks.{1 - i}/hidden"] for i in (0, 1)
    ]
    (sum(products).sum() / 2).backward()
    assert_same_gradients(net, reference)


def test_a_teacher_is_frozen_in_eval_and_stopped_early():
    net, teacher = Net(2), Net(5)
    term = am.Term("blocks.*", am.losses.Hint(), inputs=[{"teacher": "blocks.{1,3}"}])
    model = am.WithAuxLosses(net, {"hint": term}, teacher=teacher).double().train()
    teacher.blocks[4].register_forward_pre_hook(lambda *_: pytest.fail("the teacher ran on"))
    teacher.embed.register_forward_pre_hook(lambda module, _: modes.append(module.training))
    modes = []
    assert not teacher.training
    teacher.train()
    x = batch().double()
    with leaves_no_trace(teacher):
        total = model(x)[1].total
    total.backward()
    own, taught = by_hand(net, x)[1], by_hand(teacher, x)[1]
    pairs = [(own["blocks.0"], taught["blocks.1"]), (own["blocks.1"], taught["blocks.3"])]
    assert_close(total, sum(F.mse_loss(*pair) for pair in pairs) / 2)
    assert model.teacher is teacher
    assert modes == [False]
    assert all(p.grad is None for p in teacher.parameters())
    assert len(model.state_dict()) == len(net.state_dict())


def scheduled():
    torch.manual_seed(0)
    schedule = am.Schedule(start=1, warmup=2, hold=1, decay=2, final=0.5)
    terms = {
        "late": am.Term("blocks.0", penalty, weight=2, schedule=schedule, head=nn.Linear(WIDTH, 2)),
        "each": am.Term("blocks.*/hidden", penalty, weight=0, head=nn.LazyLinear(2), per_site=True),
    }
    return am.WithAuxLosses(Net(2), terms).materialize(batch())


def weight_used(model):
    aux = model(batch())[1]
    if model.training:
        model.after_optimizer_step()
    return round((aux.total / aux.parts["late"]).item(), 4)


def test_a_schedule_survives_a_checkpoint():
    model = scheduled()
    weights = [weight_used(model) for _ in range(3)]
    weight_used(model.eval())  # Not a step.
    resumed = scheduled()
    resumed.load_state_dict(model.state_dict())
    weights += [weight_used(resumed) for _ in range(5)]
    assert weights == [0, 0, 1, 2, 2, 1.5, 1, 1]
    resumed.set_step(2)
    assert weight_used(resumed) == 1


def test_a_checkpoint_of_the_first_release_loads():
    stored = load_file(ROOT / "tests/stored/with_aux_losses_v1.safetensors")
    model = scheduled()
    model.load_state_dict(stored)
    assert_close({key: model.state_dict()[key] for key in stored}, stored)
    assert weight_used(model) == 1.5


def test_a_training_only_term_needs_nothing_in_eval():
    term = am.Term(
        "head", F.mse_loss, inputs=["target"], training_only=True, takes_from_main=True, weight=0.5
    )
    out, aux = am.WithAuxLosses(Net(), {"deep": term, "off": None}).eval()(batch())
    assert (aux.total, aux.parts, aux.combine(out.sum())) == (0, {}, out.sum())


def test_a_detached_term_trains_its_head_alone():
    net, head = Net(), nn.Linear(WIDTH, 2)
    model = am.WithAuxLosses(net, {"probe": am.Term("blocks.1", penalty, head=head, detach=True)})
    model(batch())[1].total.backward()
    assert head.weight.grad.any()
    assert all(p.grad is None for p in net.parameters())


def test_interctc_takes_its_weights_from_the_main_loss():
    net, x = Net(), torch.randn(2, 7, WIDTH)
    given = {
        "y": torch.tensor([[1, 2], [2, 0]]),
        "t": torch.tensor([7, 5]),
        "n": torch.tensor([2, 1]),
    }

    def ctc(scores):
        return F.ctc_loss(scores.log_softmax(-1).transpose(0, 1), *given.values())

    def model(weight):
        options = {
            "head": "head",
            "inputs": list(given),
            "reduction": "sum",
            "takes_from_main": True,
        }
        term = am.Term("blocks.{0,1}", am.losses.InterCTC(), weight, **options)
        return am.WithAuxLosses(net, {"interctc": term})

    out, aux = model(0.2)(x, aux_inputs=given)
    inner = [ctc(net.head(by_hand(net, x)[1][f"blocks.{i}"])) for i in (0, 1)]
    assert_close(aux.combine(ctc(out)), 0.6 * ctc(out) + 0.2 * sum(inner))
    with pytest.raises(am.AccessError, match="leave it none"):
        model(0.5)(x, aux_inputs=given)


@pytest.mark.parametrize(
    ("term", "message"),
    [
        (am.Term("blcks.1", penalty), "Nearest: 'blocks.1'"),
        (am.Term("blocks", penalty), "only holds modules"),
        (
            am.Term("head", F.mse_loss, inputs=["targte"]),
            r"'head' needs aux_inputs\['targte'\].*'target'",
        ),
        (am.Term("embed", penalty), "'embed' would train nothing.*detach=True"),
        (am.Term("head", lambda t: t.detach().sum()), "value with no graph"),
        (am.Term("head"), r"one number, but gave shape \[4, 2, 3\]"),
        (am.Term("head", penalty, head="blocks.*"), "one module's path"),
        (am.Term("head", torch.dist, inputs=[{"teacher": "head"}]), "Pass teacher="),
        (am.Term("blocks.*", torch.dist, inputs=[{"site": "{embed,head}"}]), "can't pair"),
        (
            am.Term("blocks.1", am.losses.Hint(), inputs=[{"site": "head"}]),
            r"at 'blocks.1', with 'head': Hint needs .* \[4, 2, 6\] and \[4, 2, 3\]",
        ),
    ],
)
def test_a_bad_term_is_refused(term, message):
    net = Net()
    net.embed.requires_grad_(False)
    with leaves_no_trace(net), pytest.raises(am.AccessError, match=message):
        am.WithAuxLosses(net, {"bad": term})(batch(), aux_inputs={"target": TARGET})
