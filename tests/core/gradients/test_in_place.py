"""Models that change their tensors and containers: watching them must change no result."""

import contextlib
import copy
import dataclasses

import pytest
import torch
import torch.nn.functional as F
from support.helpers import Calls, assert_same_gradients, skip_on_old_torch
from support.small_models import IDS, gpt2
from torch import nn
from torch.testing import assert_close

import accessmix as am

X = torch.randn(3, 4, generator=torch.Generator().manual_seed(0))
WATCHERS = {
    "gradient": lambda model, site: am.capture(model, site, grad=True),
    "monitor": am.monitor,
    "edit": lambda model, site: am.edit(model, {site: lambda h: None}),
}
watchers = pytest.mark.parametrize("watcher", WATCHERS)
both_ways = pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])


class Model(nn.Module):
    def __init__(self, inner, body):
        super().__init__()
        self.linear, self.inner, self.body = nn.Linear(4, 4), inner, body

    def forward(self, x):
        return self.body(self.inner, self.linear(x)).square().sum()


def maybe_compiled(model, compiled):
    torch.compiler.reset()
    return torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model


def assert_unchanged(model, watcher, site, compiled=False):
    reference = copy.deepcopy(model)
    with WATCHERS[watcher](model, site):
        loss = maybe_compiled(model, compiled)(X)
    assert_close(loss, reference(X))
    (loss + reference(X)).backward()
    assert_same_gradients(model, reference)


@watchers
@both_ways
def test_an_input_that_the_module_changes(watcher, compiled):
    model = Model(nn.ReLU(inplace=True), lambda relu, h: (relu(h), h)[1])
    assert_unchanged(model, watcher, "inner:input", compiled)


def test_an_input_that_the_module_changes_under_inference_mode():
    model = Model(nn.ReLU(inplace=True), lambda relu, h: (relu(h), h)[1])
    with torch.inference_mode(), am.edit(model, {"inner:input": torch.neg}):
        assert_close(model(X), model.linear(X).neg().relu().square().sum())


@watchers
@both_ways
def test_a_container_that_the_module_changes(watcher, compiled):
    def body(pop, h):
        skips = [h, 2 * h]
        return pop(skips) + pop(skips)

    model = Model(Calls(lambda skips: skips.pop()), body)
    refusal = pytest.raises(am.AccessError, match=r"changes the container 'inner:input\.value'")
    with refusal if watcher == "edit" else contextlib.nullcontext():
        assert_unchanged(model, watcher, "inner:input.*", compiled)


@pytest.mark.parametrize("watcher", ["gradient", "monitor"])
@both_ways
def test_an_output_dict_that_the_caller_holds_too(watcher, compiled):
    def body(identity, h):
        data = {"h": h[:]}
        identity(data)["h"] = h.sin()
        return data["h"]

    assert_unchanged(Model(nn.Identity(), body), watcher, "inner", compiled)


def test_a_monitor_on_an_output_that_is_another_name_for_the_input():
    model = Model(nn.Identity(), lambda identity, h: identity(h).relu_().sin() + h)
    assert_unchanged(model, "monitor", "inner")


@pytest.mark.parametrize("watcher", ["gradient", "monitor"])
@both_ways
def test_a_view_that_the_next_layer_changes(watcher, compiled):
    """The loss has a gradient where the change sets `h` to 0, so a lost change would show."""
    model = Model(Calls(lambda h: h[:]), lambda view, h: (view(h).relu_(), h + 1)[1])
    assert_unchanged(model, watcher, "inner", compiled)


@pytest.mark.parametrize("watcher", ["gradient", "monitor"])
@both_ways
def test_one_tensor_as_two_arguments(watcher, compiled):
    class Twice(nn.Module):
        def forward(self, a, b):
            return a.mul_(2) + b.sin()

    assert_unchanged(Model(Twice(), lambda f, h: f(h, h) + h), watcher, "inner:input", compiled)


@dataclasses.dataclass
class Doubles:
    first: torch.Tensor
    second: torch.Tensor

    def __post_init__(self):
        self.second = 2 * self.second


@watchers
@both_ways
def test_a_dataclass_is_not_initialised_again(watcher, compiled, request):
    skip_on_old_torch("compiled-edit" in request.node.name)

    def body(make, h):
        made = make(h)
        return made.first + made.second

    assert_unchanged(Model(Calls(lambda h: Doubles(h, h.sin())), body), watcher, "inner", compiled)


@dataclasses.dataclass
class Pair:
    first: torch.Tensor
    second: torch.Tensor


def test_an_edit_of_a_field_in_one_graph():
    model = Model(Calls(lambda h: Pair(h, h.sin())), lambda make, h: make(h).second)
    expected = 4 * model(X)  # The model squares what it reads.
    with am.edit(model, {"inner:output.second": lambda h: 2 * h}):
        assert_close(maybe_compiled(model, True)(X), expected)


@both_ways
def test_an_observer_that_works_in_place_is_refused(compiled):
    model = Model(nn.Tanh(), lambda tanh, h: tanh(h))
    for scope in (
        am.capture(model, "linear", reduce=lambda h: h.relu_().sum(), detach=True),
        am.monitor(model, "linear", stats={"size": lambda h: h.abs_().sum()}),
    ):
        with pytest.raises(am.AccessError, match=r"'linear'.*in place"), torch.no_grad(), scope:
            maybe_compiled(model, compiled)(X)


@both_ways
def test_a_teacher_equal_to_the_student_has_nothing_to_teach(compiled):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell = nn.Linear(4, 4)

        def forward(self, x):
            x /= 255
            for _ in range(3):
                x = self.cell(x).tanh()
            return x

    net = Recurrent()
    term = am.Term("cell", F.mse_loss, inputs=[{"teacher": "cell"}])
    model = am.WithAuxLosses(net, {"hint": term}, teacher=copy.deepcopy(net))
    out, aux = maybe_compiled(model, compiled)(X.clone())
    assert_close(out, net(X.clone()))
    assert aux.total == 0


def test_a_teacher_has_its_own_cache():
    from transformers import DynamicCache

    net, cache = gpt2(), DynamicCache()
    term = am.Term("lm_head", F.mse_loss, inputs=[{"teacher": "lm_head"}])
    out, aux = am.WithAuxLosses(net, {"hint": term}, teacher=copy.deepcopy(net))(
        IDS, past_key_values=cache
    )
    assert_close((out.logits, aux.total), (net(IDS).logits, torch.tensor(0.0)))
    assert cache.get_seq_length() == IDS.shape[1]


@both_ways
def test_a_module_that_teacher_and_student_share_trains_for_the_student_alone(compiled):
    stem = nn.BatchNorm1d(4)
    net, teacher = (nn.Sequential(stem, nn.Linear(4, 4)) for _ in range(2))
    term = am.Term("1", F.mse_loss, inputs=[{"teacher": "1"}])
    maybe_compiled(am.WithAuxLosses(net, {"hint": term}, teacher=teacher), compiled)(X)
    assert (stem.training, teacher.training, stem.num_batches_tracked) == (True, False, 1)


def test_materialize_is_seen_by_nothing_and_keeps_modes():
    head = nn.Sequential(nn.LazyLinear(2), nn.BatchNorm1d(2).eval(), nn.BatchNorm1d(2))
    net = nn.Sequential(nn.Linear(4, 4))
    with am.capture(net, "0", strict=False) as run:
        am.WithAuxLosses(net, {"deep": am.Term("0", torch.mean, head=head)}).materialize(X)
    assert len(run) == 0
    assert (head[1].training, head[2].training, head[2].num_batches_tracked) == (False, True, 0)


@both_ways
def test_stop_keeps_the_first_call_of_a_repeated_site(compiled):
    model = Model(nn.Tanh(), lambda tanh, h: tanh(tanh(h)))
    with am.capture(model, "inner", stop=True, grad=True) as run:
        maybe_compiled(model, compiled)(X)
    run["inner"].sum().backward()
    assert_close(run["inner"], model.linear(X).tanh())
    assert_close(run.grad["inner"], torch.ones(3, 4))
