"""The model changes inside a scope, and a scope leaves nothing behind."""

import copy
import gc
import inspect
import linecache
import pickle
import sys
import threading
import weakref

import pytest
import torch
from support.helpers import ROOT, Net, batch, by_hand, in_thread, leaves_no_trace
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torch.testing import assert_close
from torch.utils.checkpoint import CheckpointFunction, checkpoint

import accessmix as am

ONE = torch.ones(1)


def test_code_that_is_patched_inside_a_scope_runs():
    class Layer(nn.Module):
        def forward(self, x, scale=1):
            return x + 1

    class Other(nn.Module):
        def forward(self, x):
            return x + 3

    model = nn.Sequential(Layer(), torch.fx.symbolic_trace(nn.Sequential(nn.ReLU())))
    with am.capture(model, "*") as run:
        assert list(inspect.signature(model[0].forward).parameters) == ["x", "scale"]
        Layer.forward = lambda self, x: x + 2
        model(ONE)
        model[0].__class__ = Other
        call = model[1].graph.find_nodes(op="call_module")[0]
        call.op, call.target = "call_function", torch.neg
        model[1].recompile()
        model(ONE)
    assert (run.calls("0"), run.calls("1")) == ([3, 4], [3, -4])


class Lora(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base

    def forward(self, x):
        return self.base(x) + 100


def test_a_layer_that_is_wrapped_inside_a_scope():
    model = nn.Sequential(nn.Sequential(nn.Tanh()))
    base, x = model[0][0], torch.zeros(1, requires_grad=True)
    with (
        am.capture(model, "0.0", grad=True) as run,
        am.capture(model, "**") as everything,
        am.edit(model, {"0.0": lambda h: h + 1}, calls=1),
    ):
        model(x).backward()
        model[0][0] = Lora(base)
        (2 * model(x)).backward()
    assert (run.calls("0.0"), run.grad.calls("0.0")) == ([0, 101], [1, 2])
    assert everything["0.0.base"] == 0
    assert all(vars(m).keys() - {"function"} == vars(nn.Tanh()).keys() for m in model.modules())


@pytest.mark.parametrize(
    "change",
    [lambda m: m.insert(0, nn.Tanh()), lambda m: in_thread(lambda: m.__setitem__(0, nn.Tanh()))],
    ids=["insert", "another thread"],
)
def test_a_change_that_a_scope_cannot_follow_is_reported(change):
    model = nn.Sequential(nn.ReLU())
    scope = am.capture(model, "0").open()
    model(ONE)
    change(model)
    with pytest.raises(am.AccessError, match="missed the modules that were put at '0'"):
        scope.close()


@pytest.mark.parametrize("parametrized", ["before", "inside"])
def test_copies_of_modules_that_copy_themselves_are_clean(parametrized):
    layer = nn.Linear(2, 2) if parametrized == "inside" else weight_norm(nn.Linear(2, 2))
    model = nn.Sequential(layer, torch.fx.symbolic_trace(nn.Sequential(nn.Tanh())))
    expected = [
        set(vars(m)) for m in (copy.deepcopy(model[0]), pickle.loads(pickle.dumps(model[1])))
    ]
    with am.edit(model, {"*": torch.zeros_like}, strict=False):
        if parametrized == "inside":
            weight_norm(layer)
        twins = [copy.deepcopy(model[0]), pickle.loads(pickle.dumps(model[1]))]
        assert [set(vars(twin)) for twin in twins] == expected
        assert all(twin(torch.ones(2)).all() for twin in [*twins, copy.deepcopy(model[1])])


def test_a_parametrized_layer_is_freed():
    model = nn.Sequential(weight_norm(nn.Linear(2, 2)))
    with am.capture(model, "**.<Linear>:input"), am.monitor(model):
        model(torch.ones(2))
    layer = weakref.ref(model[0])
    del model
    gc.collect()
    assert layer() is None


@pytest.mark.parametrize("edit_is_open", ["first", "last"])
def test_a_trace_and_another_threads_edit_are_independent(edit_is_open):
    class Waits(nn.Module):
        def forward(self, x):
            if threading.current_thread() is tracer:
                inside.set()
                go_on.wait()
            return x

    model, other = (nn.Sequential(Waits(), nn.Identity()) for _ in range(2))
    inside, go_on = threading.Event(), threading.Event()
    tracer = threading.Thread(target=am.trace, args=(model, ONE), daemon=True)
    edit = am.edit(model, {"1": torch.neg}, strict=False)
    with leaves_no_trace(model):
        if edit_is_open == "first":
            edit.open()
        tracer.start()
        inside.wait()
        edit.close() if edit_is_open == "first" else edit.open()
        go_on.set()
        tracer.join()
        with am.edit(other, {"*": lambda h: h + 5}):
            assert (model(ONE), other(ONE)) == (1 if edit_is_open == "first" else -1, 11)
        edit.close()


@pytest.mark.parametrize("patched", ["before", "inside"])
def test_another_librarys_patch_of_checkpoints_stays(patched, monkeypatch):
    def patch():
        original = CheckpointFunction.apply
        apply = classmethod(lambda cls, *args: calls.append(1) or original(*args))
        monkeypatch.setattr(CheckpointFunction, "apply", apply)

    model, calls = Net(1, reentrant=True), []
    monkeypatch.setattr(CheckpointFunction, "apply", CheckpointFunction.apply)  # To clean up.
    monkeypatch.setattr(CheckpointFunction, "backward", vars(CheckpointFunction)["backward"])
    if patched == "before":
        patch()
    with am.capture(model, "head", strict=False):
        if patched == "inside":
            patch()
    with am.capture(model, "blocks.0.up") as run:
        model(batch())
    model(batch())
    assert len(calls) == 2
    (gradient,) = torch.autograd.grad(
        by_hand(model, batch())[1]["blocks.0.up"].sum(), model.embed.bias
    )
    run["blocks.0.up"].sum().backward()
    assert_close(model.embed.bias.grad, gradient)


def test_an_interrupt_at_any_line_leaves_no_trace_once_closed():
    """It opens a scope, trains through checkpoints after it, and is interrupted at each line."""
    model, package = Net(1, reentrant=False), str(ROOT / "accessmix")

    def train(scope):
        with scope:
            out = checkpoint(model, batch().requires_grad_(), use_reentrant=True)
        out.sum().backward()

    seen = set()
    while True:

        def interrupt(frame, event, _):
            if not frame.f_code.co_filename.startswith(package):
                return None
            # Each line is struck once for each function that leads to it.
            place = (frame.f_code, frame.f_lineno, frame.f_back.f_code)
            if event == "line" and place not in seen and not leaves_a_with_block(frame):
                seen.add(place)
                raise KeyboardInterrupt
            return interrupt

        scope = am.capture(model, "blocks.0.up", "**/hidden", "head:input", grad=True, strict=False)
        with leaves_no_trace(model):
            before = len(seen)
            sys.settrace(interrupt)
            try:
                train(scope)
            except KeyboardInterrupt:
                pass
            finally:
                sys.settrace(None)
            scope.close()
            gc.collect(0)
        if len(seen) == before:
            break
    assert len(seen) > 300
    with am.capture(model, "head") as run:
        model(batch())
    kept = weakref.ref(run["head"])
    del run
    assert kept() is None  # No checkpoint is still waiting for records.


def leaves_a_with_block(frame):
    """A trace function could strike between a block and its `__exit__`, where a signal can't."""
    return linecache.getline(frame.f_code.co_filename, frame.f_lineno).lstrip().startswith("with ")


def test_a_transformer_that_is_assigned_inside_a_scope_leaves_its_fast_path():
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval()
    model = nn.Sequential(nn.Linear(4, 4))
    with leaves_no_trace(layer), torch.no_grad(), am.capture(model, nn.Linear) as run:
        model.append(layer)
        model(torch.ones(1, 3, 4))
    assert list(run) == ["0", "1.linear1", "1.linear2"]
