"""Terms on models, and in hands, that do the unexpected."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.combinations import penalty
from support.helpers import ROOT, WIDTH, Block, Net, assert_same_gradients, batch, by_hand
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import accessmix as am

both_ways = pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])


def maybe_compiled(model, compiled):
    torch.compiler.reset()
    return torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model


def hint(sites="embed", taught="embed", **options):
    return am.Term(sites, F.mse_loss, inputs=[{"teacher": taught}], **options)


@both_ways
def test_a_head_or_a_loss_that_works_in_place_changes_no_other_term(compiled):
    net = Net(2)
    terms = {
        "head": am.Term("embed", penalty, head=nn.ReLU(inplace=True)),
        "loss": am.Term(
            "blocks.*", lambda h, other: penalty(other.sub_(h)), inputs=[{"site": "embed"}]
        ),
        "plain": am.Term("embed", am.losses.L2()),
    }
    parts = maybe_compiled(am.WithAuxLosses(net, terms), compiled)(batch())[1].parts
    sites = by_hand(net, batch())[1]
    differences = [penalty(sites["embed"] - sites[f"blocks.{i}"]) for i in (0, 1)]
    expected = [penalty(sites["embed"].relu()), sum(differences) / 2, penalty(sites["embed"])]
    assert_close(list(parts.values()), expected)


@pytest.mark.parametrize("through_meta", [False, True])
def test_to_empty_keeps_the_teacher_and_the_step(through_meta):
    teacher, head = Net(1), nn.Linear(WIDTH, WIDTH)
    terms = {"hint": hint("**/*", "embed", schedule={"warmup": 9}, head=head, per_site=True)}
    model = am.WithAuxLosses(Net(1), terms, teacher=teacher)
    model.set_step(5)
    expected = copy.deepcopy((teacher.state_dict(), head.state_dict()))
    nn.Sequential(model.to("meta") if through_meta else model).to_empty(device="cpu")
    assert_close((teacher.state_dict(), head.state_dict()), expected)
    assert model.step == 5


def test_an_offloaded_teacher_stays_where_it_is():
    from accelerate import cpu_offload

    net = Net(1)
    teacher = cpu_offload(copy.deepcopy(net), execution_device="cpu")
    model = am.WithAuxLosses(net, {"hint": hint()}, teacher=teacher).to("cpu")
    assert model(batch())[1].total == 0


@both_ways
def test_what_is_assigned_later_takes_effect(compiled):
    net = Net(1)
    model = am.WithAuxLosses(net, {"h": hint(), "size": am.Term("head", penalty)}, teacher=Net(1))
    call, keys = maybe_compiled(model, compiled), list(model.state_dict())
    before = call(batch())[1].parts
    model.terms.size.weight = 10
    model.main_weight = 0.5
    aux = call(batch())[1]
    assert_close((aux.total, aux.main_weight), (before["h"] + 10 * before["size"], 0.5))
    model.teacher = copy.deepcopy(net)
    assert (call(batch())[1].parts["h"], list(model.state_dict())[:-1]) == (0, keys)
    model.terms.size.training_only = True
    assert list(call.eval()(batch())[1].parts) == ["h"]
    assert model.terms.size.weight == 10


@pytest.mark.parametrize(
    ("assign", "message"),
    [
        (lambda model: setattr(model, "teacher", None), "Pass teacher="),
        (lambda model: setattr(model, "teacher", nn.ReLU()), "matches no module"),
        (lambda model: setattr(model.terms.h, "weight", "heavy"), "'h': weight must be"),
        (lambda model: setattr(model.terms.h, "sites", "head"), "can't be changed"),
        (lambda model: setattr(model.terms, "new", hint()), "can't be added"),
    ],
)
def test_what_cannot_be_assigned_is_refused(assign, message):
    model = am.WithAuxLosses(Net(1), {"h": hint()}, teacher=Net(1))
    before = model(batch())[1].total
    with pytest.raises(am.AccessError, match=message):
        assign(model)
    assert model(batch())[1].total == before


@pytest.mark.parametrize(
    ("sites", "taught"),
    [
        (["blocks.0", "blocks.0", "blocks.1"], ["blocks.0", "blocks.1", "blocks.1"]),
        ("blocks.{0,0,1}", "blocks.{0,1,1}"),
    ],
)
def test_sites_that_are_listed_twice_are_paired_twice(sites, taught):
    net, teacher = Net(2), Net(2)
    total = am.WithAuxLosses(net, {"h": hint(sites, taught)}, teacher=teacher)(batch())[1].total
    own, other = by_hand(net, batch())[1], by_hand(teacher, batch())[1]
    pairs = [F.mse_loss(own[f"blocks.{i}"], other[f"blocks.{j}"]) for i, j in ("00", "01", "11")]
    assert_close(total, sum(pairs) / 3)


def test_a_site_that_two_selectors_yield_counts_once_without_partners():
    net = Net(2)
    totals = [
        am.WithAuxLosses(net, {"size": am.Term(sites, penalty)})(batch())[1].total
        for sites in (["blocks.*", "blocks.0"], "blocks.*")
    ]
    assert_close(*totals)


@both_ways
@pytest.mark.parametrize("options", [{"schedule": {"start": 1}}, {"weight": 0}], ids=list)
def test_a_term_that_is_nan_while_its_weight_is_zero(compiled, options):
    net, head = Net(1), nn.Linear(WIDTH, 2)
    reference = copy.deepcopy(net)
    term = am.Term("embed", lambda h: (-1 - h.square()).sqrt().mean(), head=head, **options)
    out, aux = maybe_compiled(am.WithAuxLosses(net, {"late": term}), compiled)(batch())
    aux.combine(penalty(out)).backward()
    penalty(reference(batch())).backward()
    assert (aux.total, aux.parts["late"].isnan()) == (0, True)
    assert_same_gradients(net, reference)
    assert not head.weight.grad.any()  # DDP needs it to have a gradient.


@pytest.mark.parametrize("depth", [1, 2], ids=["one checkpoint", "nested"])
def test_a_term_on_a_tensor_with_no_graph_in_a_reentrant_checkpoint(depth):
    class Detaches(Block):
        def forward(self, x, depth=depth):
            if depth:
                return checkpoint(self.forward, x, depth - 1, use_reentrant=True)
            self.register_accessible_tensor("cut", self.up(x).detach())
            return self.down(x)

    model = am.WithAuxLosses(Detaches(), {"size": am.Term("/cut", penalty)})
    with pytest.raises(am.AccessError, match="'/cut' would train nothing"):
        model(batch().requires_grad_())[1].total.backward()


@pytest.mark.parametrize("per_site", [False, True])
def test_a_lazy_head_follows_its_site(per_site):
    head = nn.Sequential(nn.LazyLinear(3), nn.Linear(3, 2))
    terms = {"deep": am.Term("embed", penalty, head=head, per_site=per_site)}
    model = am.WithAuxLosses(Net(1).bfloat16(), copy.deepcopy(terms)).materialize(
        batch().bfloat16()
    )
    assert {p.dtype for p in model.terms.parameters()} == {torch.bfloat16}
    with torch.autocast("cpu", dtype=torch.bfloat16):
        model = am.WithAuxLosses(Net(1), terms).materialize(batch())
    assert {p.dtype for p in model.terms.parameters()} == {torch.float32}


def test_materialize_keeps_a_layer_that_the_first_pass_builds():
    class Builds(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers, self.is_built, self.norm = nn.ModuleList(), False, nn.BatchNorm1d(2)

        def forward(self, x):
            if not self.is_built:
                self.layers.append(nn.Linear(x.shape[-1], 3))
                self.is_built = True
            return self.layers[-1](self.norm(x))

    net = Builds()
    model = am.WithAuxLosses(net, {"size": am.Term("", penalty)}).materialize(batch())
    parameters = list(model.parameters())
    assert (len(parameters), net.norm.num_batches_tracked) == (4, 0)
    model(batch())[1].total.backward()
    assert all(p.grad is not None for p in parameters)


@both_ways
def test_a_wrapper_that_was_left_in_eval_mode_is_refused(compiled):
    def wrapper():
        return am.WithAuxLosses(
            Net(1).eval(), {"size": am.Term("head", penalty, training_only=True)}
        )

    with pytest.raises(am.AccessError, match=r"Call \.train\(\)"):
        maybe_compiled(wrapper(), compiled)(batch())
    assert wrapper().eval()(batch())[1].parts == {}
    with torch.no_grad():
        assert wrapper()(batch())[1].parts == {}


@pytest.mark.parametrize("root", ["wrapper", "net"])
def test_resetting_the_registry_clears_the_teachers(root):
    model = am.WithAuxLosses(Net(1), {"h": hint("head", "head")}, teacher=Net(1))
    am.AccessMixin.set_access_enabled(True)
    model(batch())
    assert am.AccessMixin.get_module_registry(model.teacher)
    am.AccessMixin.reset_registry(model if root == "wrapper" else model.net)
    assert am.AccessMixin.get_module_registry(model.teacher) == {}


@pytest.mark.parametrize(
    ("options", "key"),
    [({"sites": "blocks.99"}, "sites"), ({"sites": "embed", "head": "haed"}, "head")],
)
def test_a_path_that_the_model_lacks_names_the_term_and_the_key(options, key):
    with pytest.raises(am.AccessError, match=f"In the term 'deep': {key}: "):
        am.WithAuxLosses(Net(), {"deep": {**options, "loss": "torch.mean"}})


@pytest.mark.parametrize("version", [1, 2, 4])
def test_a_stored_pickle_loads_and_trains(version):
    """`tests/stored/write_pickle.py` wrote it, with the results that its release gave."""
    stored = torch.load(ROOT / f"tests/stored/with_aux_losses_v{version}.pt", weights_only=False)
    for model in (copy.deepcopy(stored["model"]), stored["model"]):
        out, aux = model(stored["x"], aux_inputs={"target": stored["target"]})
        aux.combine(out.square().mean()).backward()
        assert_close(aux.parts, stored["parts"])
        assert_close({name: p.grad for name, p in model.named_parameters()}, stored["gradients"])
        assert model.step == 3
    assert list(model.eval()(stored["x"])[1].parts) == ["hint", "tied"]
    assert_close(stored["captures"](stored["x"])[1]["0"], model.net[0](stored["x"]))


def test_a_loss_that_changes_a_given_input_in_place():
    net, target = Net(2), torch.ones(4, 2, WIDTH)
    term = am.Term("blocks.*", lambda h, t: F.mse_loss(h, t.div_(2)), inputs=["target"])
    total = am.WithAuxLosses(net, {"half": term})(batch(), aux_inputs={"target": target})[1].total
    sites = by_hand(net, batch())[1]
    assert_close(total, sum(F.mse_loss(sites[f"blocks.{i}"], target / 2) for i in (0, 1)) / 2)


@both_ways
def test_the_parameters_of_a_loss_that_is_nan_while_its_weight_is_zero(compiled):
    class Tempered(nn.Module):
        def __init__(self):
            super().__init__()
            self.temperature = nn.Parameter(torch.ones(()))

        def forward(self, h):
            return (-h.square() * self.temperature).sqrt().mean()

    loss = Tempered()
    model = am.WithAuxLosses(Net(1), {"late": am.Term("embed", loss, schedule={"start": 1})})
    call = maybe_compiled(model, compiled)
    call(batch())[1].total.backward()
    assert loss.temperature.grad == 0
    model.after_optimizer_step()
    call(batch())[1].total.backward()
    assert loss.temperature.grad.isnan()


def test_lazy_heads_for_each_site_can_be_converted():
    term = am.Term("blocks.*", penalty, head=nn.LazyLinear(2), per_site=True)
    model = am.WithAuxLosses(Net(2), {"deep": term}).materialize(batch()).bfloat16()
    model.main_weight = np.float32(0.5)
    assert model(batch().bfloat16())[1].main_weight == 0.5
    assert {p.dtype for p in model.to_empty(device="cpu").parameters()} == {torch.bfloat16}
