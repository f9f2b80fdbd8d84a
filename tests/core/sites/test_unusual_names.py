"""Every name that the library reports can be selected."""

import pytest
import torch
from support.helpers import Calls
from torch import nn
from torch.testing import assert_close

import accessmix as am

X = torch.arange(3.0, requires_grad=True)


class Head(nn.Module, am.AccessMixin):
    def forward(self, x):
        return self.register_accessible_tensor("pre/act", x + 1).sin()


class Tasks(nn.ModuleDict):
    def forward(self, x):
        return [head(x * (index + 1)) for index, head in enumerate(self.values())]


@pytest.mark.parametrize("name", ["glue/mnli", "task:qa", "a/b:c/d", "acc@1/val"])
def test_a_module_with_a_separator_in_its_name(name, tmp_path):
    model = Tasks({"glue": nn.Tanh(), name: Head()})
    expected = {
        name: (2 * X + 1).sin(),
        f"{name}:input": 2 * X,
        f"{name}/pre/act": 2 * X + 1,
        f"{name}@sin": (2 * X + 1).sin(),
    }
    with am.capture(model, *expected) as run:
        model(X)
    assert_close(dict(run), expected)
    run.save(tmp_path / "dump")
    for recording in (run, am.load(tmp_path / "dump")):
        assert_close(recording.stack(list(expected)), torch.stack(list(expected.values())))
    with am.edit(model, {name: torch.zeros_like}):
        assert not model(X)[1].any()
    aux = am.WithAuxLosses(model, {"t": am.Term(name, am.losses.L2())})(X)[1]
    assert_close(aux.total, expected[name].square().mean())


def test_an_output_key_with_dots():
    model = Calls(lambda x: {"layer1.0": x + 1, "layer1": x + 2, "layer2.0": {"a.b": x + 3}})
    with am.capture(model, ":output.*") as every:
        model(X)
    assert list(every) == [":output.layer1.0", ":output.layer1", ":output.layer2.0.a.b"]
    with am.capture(model, *every) as run:
        model(X)
    assert_close(run.stack(list(every)), torch.stack([X + 1, X + 2, X + 3]))
    with am.edit(model, {":output.layer*.0": torch.neg}):
        out = model(X)
    assert_close(out, {"layer1.0": -X - 1, "layer1": X + 2, "layer2.0": {"a.b": -X - 3}})


@pytest.mark.parametrize("output", [{"a.b": X, "a": {"b": -X}}, {1: X, "1": -X}], ids=str)
def test_two_tensors_with_one_key_are_refused(output):
    model = Calls(lambda x: output)
    with pytest.raises(am.AccessError, match="both have the key"), am.capture(model, ":output.*"):
        model(X)


@pytest.mark.parametrize(("inside", "site"), [(X, ":output.*"), (None, "")])
def test_an_output_that_doubles_forty_times_is_refused(inside, site):
    for _ in range(40):
        inside = (inside, inside)
    model = Calls(lambda x: inside)
    with pytest.raises(am.AccessError, match="over 250,000"), am.capture(model, site):
        model(X)


def test_a_set_is_refused_where_its_order_would_matter():
    sites, hint = {"0", "1"}, am.losses.Hint()
    model = nn.Sequential(nn.Tanh(), nn.Tanh())
    with am.capture(model, sites) as run:
        model(X)
    for use in (
        lambda: am.Term(sites, hint, inputs=[{"teacher": ["0", "1"]}]),
        lambda: am.Term(sites, hint, inputs=[{"teacher": "*"}]),
        lambda: am.Term(["0", "1"], hint, inputs=[{"teacher": sites}]),
        lambda: am.Term([sites], am.losses.L2(), weight=[1, 2]),
        lambda: run.stack(sites),
    ):
        with pytest.raises(am.AccessError, match="has no order"):
            use()
    total = am.WithAuxLosses(model, {"t": am.Term(sites, am.losses.L2())})(X)[1].total
    assert_close(total, (run["0"].square().mean() + run["1"].square().mean()) / 2)
