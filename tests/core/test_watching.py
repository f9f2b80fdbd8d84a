"""Watching changes nothing: outputs, containers and attributes are as they would be without it."""

import collections
import dataclasses
import types

import pytest
import torch
from support.helpers import Calls
from tensordict import TensorDict
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close
from transformers.modeling_outputs import BaseModelOutput

import accessmix as am

TOOLS = {
    "gradient": lambda model, site: am.capture(model, site, grad=True),
    "monitor": am.monitor,
    "gradient edit": lambda model, site: am.edit(model, {site: lambda g: None}, grad=True),
    "edit": lambda model, site: am.edit(model, {site: lambda h: None}),
}
all_tools = pytest.mark.parametrize("tool", TOOLS)
watchers = pytest.mark.parametrize("tool", ["gradient", "monitor"])
frozen_or_not = pytest.mark.parametrize("trains", [True, False], ids=["trains", "frozen"])


@all_tools
@frozen_or_not
@pytest.mark.parametrize("compiled", [False, True])
def test_a_model_output_keeps_an_added_key(tool, trains, compiled):
    def make(x):
        out = BaseModelOutput(last_hidden_state=x)
        out["aux_loss"] = x.sum()
        return out

    torch.compiler.reset()
    model = Calls(make)
    call = torch.compile(model, backend="aot_eager") if compiled else model
    with TOOLS[tool](model, ""):
        out = call(torch.ones(2, requires_grad=trains))
    assert list(out) == ["last_hidden_state", "aux_loss"]
    assert out["aux_loss"] == 2


@pytest.mark.parametrize("kept", [lambda w: w, lambda w: w + 0], ids=["parameter", "computed"])
def test_a_dict_that_the_module_keeps(kept):
    weight = nn.Parameter(torch.ones(1))
    model = Calls(lambda _: model.state)
    model.state = {"w": (before := kept(weight))}
    with am.edit(model, {"": torch.neg}, grad=True):
        model(None)["w"].backward()
    assert weight.grad == -1
    with am.capture(model, "", grad=True) as run:
        assert model(None) is model.state
        (3 * model.state["w"]).backward()
    assert model.state["w"] is before
    model(None)["w"].backward()
    assert (weight.grad, run.grad[""]) == (3, 3)


@dataclasses.dataclass
class State:
    h: torch.Tensor


def annotate(state):
    state.note = "seen"
    state.h.note = "on the input"
    out = state.h * 2
    out.note = "on the output"
    return out


@watchers
@frozen_or_not
@pytest.mark.parametrize("site", ["", ":input"])
def test_attributes_that_a_module_sets(tool, trains, site):
    model, x = Calls(annotate), torch.ones(1, requires_grad=trains)
    state = State(x)
    with TOOLS[tool](model, site):
        out = model(state)
    assert (state.note, x.note, out.note) == ("seen", "on the input", "on the output")
    assert state.h is x


def test_attributes_under_an_edit():
    model = Calls(annotate)
    with TOOLS["edit"](model, ""):
        assert model(State(torch.ones(1))).note == "on the output"
    with (
        pytest.raises(am.AccessError, match="changes the container"),
        TOOLS["edit"](model, ":input"),
    ):
        model(State(torch.ones(1)))


def test_a_batch_dict_that_passes_through_the_model():
    def pool(features):
        features["pooled"] = features["tokens"].sum()
        return features

    model, x = Calls(pool), torch.ones(2)
    features = {"tokens": x}
    with am.capture(model, ":input", grad=True) as run:
        assert model(features) is features
        (features["pooled"] + 2 * features["tokens"].sum()).backward()
    assert features["tokens"] is x
    assert run.grad[":input"].tolist() == [3, 3]


def test_code_that_only_works_on_a_frozen_tensor():
    def as_in_wav2vec2(x):
        x = x[:, None]
        x.requires_grad = True
        return x

    model = Calls(as_in_wav2vec2)
    with pytest.raises(am.AccessError, match=r"':input' need a gradient.*Select a site after"):
        with am.capture(model, ":input", grad=True):
            model(torch.ones(2))


class Averages(nn.Module):
    def __init__(self, in_place):
        super().__init__()
        self.in_place = in_place
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, x):
        if self.in_place:
            self.mean.mul_(0.5).add_(x.mean())
        else:
            self.mean = 0.5 * self.mean + x.mean()
        return x * 2


@pytest.mark.parametrize("in_place", [False, True])
def test_a_buffer_after_a_frozen_site_stays_plain(in_place):
    model = nn.Sequential(nn.Tanh(), Averages(in_place))
    buffer = model[1].mean
    with am.capture(model, "0", grad=True) as run:
        for _ in range(2):
            model(torch.zeros(2)).sum().backward()
            assert not model[1].mean.requires_grad
    assert (model[1].mean is buffer) == in_place
    assert run.grad.stack().unique().tolist() == [2]


@all_tools
def test_a_keyword_with_the_name_of_a_positional_only_parameter(tool):
    class Model(nn.Module):
        def forward(self, x, /, **more):
            return x + 10 * more["x"]

    model = Model()
    with am.capture(model, ":input") as run, TOOLS[tool](model, ":input"):
        assert model(torch.ones(1, requires_grad=True), x=torch.full((1,), 2.0)) == 21
    assert run[":input"] == 1


class Pair(tuple):
    def __new__(cls, first, second):
        pair = super().__new__(cls, (first, second))
        pair.first = first
        return pair


@all_tools
@frozen_or_not
@pytest.mark.parametrize(
    ("make", "read"),
    [
        (lambda x: Pair(x, 1), lambda out: out.first),
        (lambda x: TensorDict({"x": x}).lock_(), lambda out: out["x"]),
        (lambda x: x[None].max(0), lambda out: out.values),
        (lambda x: collections.defaultdict(list, x=x), lambda out: out["x"]),
    ],
    ids=["tuple subclass", "locked TensorDict", "torch.return_types", "defaultdict"],
)
def test_unusual_containers(tool, trains, make, read):
    model, x = Calls(make), torch.ones(2, requires_grad=trains)
    with TOOLS[tool](model, "") as scope:
        out = model(x)
    assert type(out) is type(make(x))
    assert getattr(out, "is_locked", True)
    assert read(out).tolist() == [1, 1]
    if tool == "gradient":
        (3 * read(out)).sum().backward()
        assert scope.grad[""].tolist() == [3, 3]


def test_a_read_only_container_and_one_that_holds_itself():
    model, x = Calls(lambda x: types.MappingProxyType({"x": x})), torch.ones(1, requires_grad=True)
    with am.capture(model, "", grad=True) as run:
        assert model(x)["x"] is x
    with pytest.raises(am.AccessError, match="read-only"):
        run.grad[""]
    with pytest.raises(am.AccessError, match="read-only"), am.edit(model, {"": torch.neg}):
        model(x)

    model, loop = nn.Identity(), [x]
    loop.append(loop)
    with am.capture(model, ":output.*") as run:
        model(loop)
    assert list(run) == [":output.0"]


@pytest.mark.filterwarnings("ignore:.*nested tensors is in prototype")
@frozen_or_not
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged], ids=str)
def test_nested_tensors(trains, layout):
    model = nn.Sequential(nn.Linear(2, 2), nn.Identity()).requires_grad_(trains)
    x = torch.nested.nested_tensor([torch.ones(1, 2), torch.ones(3, 2)], layout=layout)
    assert am.trace(model, x)[1].outputs[0][::2] == (2, 2)
    with am.edit(model, {"0": lambda h: h * 2}), am.capture(model, "*", grad=True) as run:
        with am.monitor(model) as monitor:
            out = model(x)
            sum(3 * part.sum() for part in out.unbind()).backward()
    expected = 2 * model(torch.ones(3, 2))
    assert_close(out.unbind()[1], expected)
    assert_close(monitor.series("0", "mean"), expected.mean()[None])
    assert [run.grad[site].unbind()[1].unique().tolist() for site in "01"] == [[3], [3]]


@frozen_or_not
def test_forward_mode_derivatives(trains):
    model = nn.Sequential(nn.Linear(2, 2), nn.Identity()).requires_grad_(trains)
    with forward_ad.dual_level(), am.capture(model, "*", "0:input", grad=True) as run:
        out, tangent = forward_ad.unpack_dual(
            model(forward_ad.make_dual(torch.ones(2), torch.ones(2)))
        )
    assert_close(tangent, model[0].weight.sum(1))
    out.sum().backward()
    assert_close(run.grad["0:input"], model[0].weight.sum(0))


@pytest.mark.parametrize("transform", [torch.func.grad, torch.vmap])
def test_a_scope_inside_a_torch_func_transform(transform):
    model, runs = nn.Sequential(nn.Linear(2, 2)), []

    def function(x, scope):
        with scope as run:
            runs.append(run)
            return model(x).sum()

    x = torch.ones(3, 2)
    found = transform(lambda x: function(x, am.capture(model, "0", grad=True)))(x)
    assert_close(found, transform(lambda x: model(x).sum())(x))
    with pytest.raises(am.AccessError, match=r"torch\.func"):
        runs[0].grad["0"]
    for tool in ("monitor", "gradient edit"):
        with pytest.raises(am.AccessError, match=r"torch\.func"):
            transform(lambda x, tool=tool: function(x, TOOLS[tool](model, "0")))(x)
