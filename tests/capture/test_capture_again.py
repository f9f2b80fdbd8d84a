"""One capture that is entered again and again, and `clear`."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from support.helpers import (
    WIDTH,
    Net,
    assert_same_gradients,
    batch,
    by_hand,
    in_thread,
    leaves_no_trace,
)
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils.parametrizations import weight_norm
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import accessmix as am

X = torch.tensor([[1.0, -2.0]])


def one_pass(run, model, x=X):
    run.clear()
    with run:
        model(x)
    return dict(run)


def test_calls_add_up_until_the_capture_is_cleared():
    model = Net()
    sites = ["blocks.1", "blocks.0/hidden", "blocks.2.up:input"]
    run = am.capture(model, sites)
    for seeds in ([0, 1, 2], [3]):
        for seed in seeds:
            with leaves_no_trace(model), run:
                model(batch(seed))
            model(batch(9))
        for site in sites:
            assert_close(run.calls(site), [by_hand(model, batch(seed))[1][site] for seed in seeds])
        run.clear()
        assert not run


@pytest.mark.parametrize("stays_open", [False, True])
def test_clear_forgets_gradients_and_fields_too(stays_open):
    model = Net(1)
    run = am.capture(model, "embed", grad=True, reduce=lambda h: {"sum": h.sum()})
    if stays_open:
        run.open()
    for seed in range(2):
        if not stays_open:
            run.open()
        model(batch(seed)).sum().backward()
        out, sites = by_hand(model, batch(seed))
        out.sum().backward()
        assert_close(run["embed"], {"sum": sites["embed"].sum()})
        assert_close(run.grad["embed"], {"sum": sites["embed"].grad.sum()})
        if not stays_open:
            run.close()
        run.clear()
        assert (len(run), len(run.grad)) == (0, 0)
    run.close()


def test_clear_frees_the_tensors_and_takes_those_of_compiled_code():
    model = nn.Sequential(nn.Tanh())
    with am.capture(model, "0") as run:
        model(X)
        kept = weakref.ref(run["0"])
        torch.compile(lambda x: model(x), backend="eager")(X)
        run.clear()
        assert kept() is None
        assert not run


def test_an_unchanged_model_is_not_searched_again():
    class Counts(type):
        questions = 0

        def __instancecheck__(cls, module):
            Counts.questions += 1
            return isinstance(module, nn.Tanh)

    model = nn.Sequential(nn.Tanh(), nn.ReLU())
    run = am.capture(model, Counts("AnyTanh", (nn.Module,), {}))
    one_pass(run, model)
    asked = Counts.questions
    assert asked > 0
    assert list(one_pass(run, model)) == ["0"]
    assert Counts.questions == asked


class Box(nn.Module):
    """It calls the children that it has by then."""

    def forward(self, x):
        for child in self.children():
            x = child(x)
        return x + 1


class OtherBox(Box):
    pass


def rename(model):
    model._modules["9"] = model._modules.pop("2")


def unwrap_and_replace(model):
    model[2]._checkpoint_wrapped_module = nn.Sigmoid()


CHANGES = {
    "replaced": lambda m: m.__setitem__(0, nn.Linear(2, 2)),
    "appended": lambda m: m.append(nn.Linear(2, 2)),
    "inserted": lambda m: m.insert(0, nn.Linear(2, 2)),
    "removed": lambda m: m.__delitem__(0),
    "renamed": rename,
    "first child": lambda m: m[1].add_module("new", nn.Linear(2, 2)),
    "other class": lambda m: setattr(m[1], "__class__", OtherBox),
    "parametrized": lambda m: weight_norm(m[0]),
    "wrapped": lambda m: m.__setitem__(0, checkpoint_wrapper(m[0])),
    "inside a wrapper": unwrap_and_replace,
    "compiled": lambda m: m.__setitem__(1, torch.compile(m[1], backend="eager")),
    "compiled in place": lambda m: m[1].compile(backend="eager"),
    "own forward": lambda m: setattr(m[0], "forward", torch.neg),
    "hooked": lambda m: m[0].register_forward_hook(lambda *_: torch.ones(1, 2)),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("sites", ["*", "**", "*.*", "-1", "**.<OtherBox>", nn.Linear], ids=str)
def test_after_a_change_it_keeps_what_a_new_capture_would(change, sites):
    model = nn.Sequential(nn.Linear(2, 2), Box(), checkpoint_wrapper(nn.Tanh()), OtherBox())
    model[3].inner = nn.Linear(2, 2)
    run = am.capture(model, sites)
    for _ in range(2):
        one_pass(run, model)
    CHANGES[change](model)
    expected = one_pass(am.capture(model, sites), model)
    for _ in range(2):
        with leaves_no_trace(model):
            found = one_pass(run, model)
        assert list(found) == list(expected)
        assert_close(found, expected)


def test_a_layer_that_is_replaced_in_one_use_is_the_site_in_the_next():
    model = nn.Sequential(nn.Tanh())
    run = am.capture(model, "0")
    with run:
        model(X)
        model[0] = nn.ReLU()
    assert_close(one_pass(run, model), {"0": X.relu()})
    with pytest.raises(am.AccessError, match="'0' yielded nothing"), run:
        pass


def test_a_model_that_has_become_unreachable_is_refused():
    model = nn.Sequential(nn.Tanh())
    run = am.capture(model, "0")
    one_pass(run, model)
    model[0] = nn.DataParallel(model[0])
    with leaves_no_trace(model), pytest.raises(am.AccessError, match="in a DataParallel"):
        run.open()


@pytest.mark.filterwarnings("error")
def test_each_use_is_checked_by_itself():
    model = nn.Sequential(nn.Tanh())
    run = am.capture(model, "0")
    one_pass(run, model)
    with pytest.raises(am.AccessError, match="the module was not called"), run:
        pass


def test_between_uses_the_model_is_copied_and_compiled_as_ever():
    model = nn.Sequential(nn.Linear(2, 2), Box())
    run, pickled = am.capture(model, "*"), pickle.dumps(model)
    one_pass(run, model)
    twins = [copy.deepcopy(model), pickle.loads(pickled), pickle.loads(pickle.dumps(model))]
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    compiled(X)
    for seed in range(3):
        run.clear()
        with run:
            outputs = [each(X + seed) for each in (*twins, compiled)]
        assert_close([run["1"]] * 4, outputs)


def test_each_use_sees_the_thread_that_opened_it():
    model = nn.Sequential(nn.Identity())
    run = am.capture(model, "0")

    def use(value):
        with run:
            model(torch.tensor(value))
            in_thread(lambda: model(torch.tensor(-1)))

    use(1)
    in_thread(lambda: use(2))
    use(3)
    assert run.calls("0") == [1, 2, 3]


def test_a_use_inside_vmap_or_without_gradients_is_as_a_new_capture():
    model = nn.Sequential(nn.Linear(2, 2))
    run = am.capture(model, "0")
    with torch.no_grad():
        assert not one_pass(run, model)["0"].requires_grad
    assert one_pass(run, model)["0"].requires_grad
    assert_close(torch.vmap(lambda x: one_pass(run, model, x)["0"])(X), model(X))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_of_earlier_uses_recompute_during_a_later_one(reentrant):
    model = Net(2, reentrant=reentrant)
    reference, run = copy.deepcopy(model), am.capture(model, "blocks.*.down")
    losses = []
    with leaves_no_trace(model):
        for seed in range(3):
            run.clear()
            with run:
                out = model(batch(seed))
                if seed == 2:
                    losses.pop().backward()
            losses.append(out.sum() + run["blocks.0.down"].square().sum())
        sum(losses).backward()
    for seed in range(3):
        out, sites = by_hand(reference, batch(seed))
        (out.sum() + sites["blocks.0.down"].square().sum()).backward()
    assert_same_gradients(model, reference)


def test_a_checkpoint_that_reads_a_cleared_capture_is_refused():
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh())
    run = am.capture(model, "0")

    def loss():
        with run, am.edit(model, {"1": lambda h: h * run.calls("0")[0]}):
            return checkpoint(model, batch(), use_reentrant=False).square().sum()

    run.clear()
    loss().backward()  # Clearing before the pass does no harm.
    second = loss()  # It reads the first pass's tensor, and would read its own when recomputed.
    run.clear()
    loss()
    with pytest.raises(am.AccessError, match="cleared since the forward pass"):
        second.backward()


def test_a_capture_that_is_dropped_frees_its_model():
    model = nn.Sequential(weight_norm(nn.Linear(2, 2)))
    run = am.capture(model, "0")
    one_pass(run, model), one_pass(run, model)
    layer = weakref.ref(model[0])
    del model, run
    gc.collect()
    assert layer() is None
