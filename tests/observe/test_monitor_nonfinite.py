"""The first NaN or infinity: what counts as one, and which function made it."""

import contextlib
import linecache
import pickle
import re

import pytest
import torch
from support.helpers import Calls, Net, assert_same_gradients, batch
from torch import nn
from torch.amp import GradScaler
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import accessmix as am
from accessmix import torch_private


class Gate(nn.Module):
    """At 0, the square root has a finite value and an infinite slope."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.zeros(2))

    def forward(self, x):
        return x * (1 + self.gain.sqrt())


def around(module):
    module = module if isinstance(module, nn.Module) else Calls(module)
    return nn.Sequential(nn.Linear(2, 2), module, nn.Linear(2, 2))


def source_of(monitor):
    function, file, line, _ = monitor.nonfinite_source
    return function, linecache.getline(file, line).strip()


@pytest.mark.parametrize("compiled", [False, True])
def test_a_parameters_gradient_alone(compiled):
    torch.compiler.reset()
    model = around(Gate())
    run = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
    with am.monitor(run) as monitor:
        run(torch.ones(2)).sum().backward()
    assert monitor.first_nonfinite == ("1.gain", 0, "backward")
    assert [finding[:3] for finding in monitor.summary().all] == [("nonfinite", "1.gain", True)]
    assert monitor.sites == ["0", "1", "2"]


def test_only_the_parameters_of_selected_modules_are_checked():
    model = around(Gate())
    with am.monitor(model, "2", raise_on_nonfinite=True):
        model(torch.ones(2)).sum().backward()
    with pytest.raises(am.NonFiniteError, match=r"gradient at '1\.gain'"):
        with am.monitor(model, "1", raise_on_nonfinite=True):
            model(torch.ones(2)).sum().backward()
    model(torch.ones(2)).sum().backward()  # The hooks are gone.


def test_a_parameter_that_is_unfrozen_later_and_a_late_backward():
    model = around(Gate().requires_grad_(False))
    with am.monitor(model, every=2) as monitor:
        for _ in range(2):
            (model(torch.ones(2)) + model(torch.ones(2))).sum().backward()
            model.requires_grad_(True)
    assert monitor.first_nonfinite == ("1.gain", 2, "backward")


def train_scaled(model, steps, scale, x=1.0, compiled=False, **options):
    scaler = GradScaler("cpu", init_scale=scale, growth_interval=2, growth_factor=64)
    optimizer, skipped = torch.optim.SGD(model.parameters(), 1e-3), []
    run = torch.compile(model, backend="aot_eager") if compiled else model
    with am.monitor(model, **options) as monitor:
        for step in range(steps):
            with torch.autocast("cpu", dtype=torch.float16):
                loss = run(x * torch.randn(64, 2)).float().square().mean()
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            if not all(p.grad.isfinite().all() for p in model.parameters()):
                skipped.append(step)
            scaler.step(optimizer)
            scaler.update()
    return monitor, skipped


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("scale", [2.0, 2.0**30])
def test_a_scaler_is_no_fault(scale, compiled):
    torch.compiler.reset()
    before, model = dict(vars(GradScaler)), around(nn.Tanh())
    monitor, skipped = train_scaled(model, 30, scale, compiled=compiled, raise_on_nonfinite=True)
    assert 3 < len(skipped) < 30
    assert monitor.skipped_steps == skipped
    assert monitor.first_nonfinite is None
    assert monitor.summary().all == []
    assert vars(GradScaler) == before


def test_a_scaler_hides_no_fault():
    monitor, _ = train_scaled(around(Gate()), 8, 2.0**14)
    assert monitor.first_nonfinite == ("1.gain", 0, "backward")
    assert "still skips steps at a scale of 128" in str(monitor.summary())
    with pytest.raises(am.NonFiniteError, match=r"'1\.gain'.* step 0.* scale of 1\."):
        train_scaled(around(Gate()), 8, 8.0, raise_on_nonfinite=True)
    monitor, _ = train_scaled(around(nn.Tanh()), 1, 8.0, x=1e6)
    assert monitor.first_nonfinite == ("0", 0, "forward")


@pytest.mark.parametrize("depth", [-torch.inf, torch.finfo().min, -1e9, -1e4])
def test_a_mask_is_no_fault(depth):
    hidden = torch.ones(8, 8, dtype=torch.bool).triu(1)
    mask = Calls(lambda scores: scores.masked_fill(hidden, depth))
    model = nn.Sequential(nn.Linear(8, 8), mask, nn.Softmax(-1), nn.Linear(8, 8))
    with am.monitor(model, raise_on_nonfinite=True) as monitor:
        model(torch.randn(8, 8)).square().sum().backward()
        assert (monitor.first_nonfinite, monitor.summary().all) == (None, [])
        assert monitor.series("1", "absmax").item() == pytest.approx(-depth)
        hidden[3] = True
        if depth == -torch.inf:
            with pytest.raises(am.NonFiniteError, match=r"'2' .* step 1"):
                model(torch.randn(8, 8))


def test_minus_infinity_that_does_harm_is_the_origin():
    model = around(lambda h: (h * torch.tensor([0, 1])).abs().log())
    with am.monitor(model, locate_nonfinite=True) as monitor:
        model(torch.randn(9, 2))
    assert monitor.first_nonfinite == ("1", 0, "forward")
    assert monitor.nonfinite_source.function == "log"


def harmless_then_harmful(h):
    safe = torch.where(h > 1e9, (-h.abs()).sqrt(), h)
    broken = torch.log(-safe.abs())
    _ = torch.zeros(1) / 0
    return broken.sin() + 1


def in_place(h):
    h = h * 0
    h /= h.detach().clone()
    return h.view(-1)


def masked_entirely(h):
    scores = h.masked_fill(torch.tensor(True), -torch.inf)
    return scores.softmax(-1)


def written_through_a_view(h):
    whole = -h.square()
    whole[:1].sqrt_()
    return whole


def read_through_attributes(h):
    broken = (-h.square()).log()[None]
    return h + broken.mT.data.T[0]


def written_through_data(h):
    whole = h.clone()
    whole.data[0] = torch.nan
    return whole + 1


def written_as_out(h):
    whole = torch.zeros(2)
    torch.sqrt(-h.detach().square()[:1], out=whole[:1])
    return whole + h


def steep(h):
    zero = h - h.detach()
    return zero.sqrt().sin() + h


class BadBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * torch.nan


def custom(h):
    return BadBackward.apply(h) + 1


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize(
    ("body", "function", "line"),
    [
        (harmless_then_harmful, "log", "broken = torch.log(-safe.abs())"),
        (in_place, "div_", "h /= h.detach().clone()"),
        (masked_entirely, "softmax", "return scores.softmax(-1)"),
        (written_through_a_view, "sqrt_", "whole[:1].sqrt_()"),
        (read_through_attributes, "log", "broken = (-h.square()).log()[None]"),
        (written_through_data, "setitem", "whole.data[0] = torch.nan"),
        (written_as_out, "sqrt", "torch.sqrt(-h.detach().square()[:1], out=whole[:1])"),
        (steep, "sqrt", "return zero.sqrt().sin() + h"),
        (custom, "BadBackwardBackward", "return BadBackward.apply(h) + 1"),
        (Gate(), "sqrt", "return x * (1 + self.gain.sqrt())"),
    ],
    ids=[
        "after a harmless one",
        "in place",
        "mask",
        "view",
        "attributes",
        "data",
        "out",
        "backward",
        "custom",
        "parameter",
    ],
)
def test_the_function_and_the_line(body, function, line, checkpointed):
    model, x = around(body), torch.ones(2)
    with am.monitor(model, locate_nonfinite=True) as monitor:
        (checkpoint(model, x, use_reentrant=False) if checkpointed else model(x)).sum().backward()
    assert source_of(monitor) == (function, line)
    assert f"{function} at {__file__}:" in monitor.summary()[0].detail
    assert source_of(pickle.loads(pickle.dumps(monitor))) == (function, line)


def test_two_writes_to_parts_of_one_tensor_are_both_named():
    def body(h):
        whole = -h.detach().square()
        whole[:1].sqrt_()
        whole[1:].log_()
        return whole[:1] + h

    with am.monitor(model := around(body), locate_nonfinite=True) as monitor:
        model(torch.ones(2))
    assert re.match(r"log_ at .*or else sqrt_ at ", str(monitor.nonfinite_source))


def test_a_source_in_the_loss_in_the_input_and_in_the_optimiser():
    model = around(nn.Tanh())
    with am.monitor(model, locate_nonfinite=True) as monitor:
        (model(torch.ones(2)) - 99).sqrt().mean().backward()
    assert monitor.nonfinite_source.function == "sqrt"

    x = torch.tensor([1.0, torch.nan])
    with pytest.raises(am.NonFiniteError, match=r"linear at .*argument of it was not finite"):
        with am.monitor(model, locate_nonfinite=True, raise_on_nonfinite=True):
            model(x)

    model = nn.Linear(2, 2).half()
    optimizer = torch.optim.Adam(model.parameters())  # Its eps is 0 in float16.
    with am.monitor(model, locate_nonfinite=True, parameters=True) as monitor:
        model(torch.zeros(2).half()).sum().backward()
        optimizer.step()
    assert monitor.first_nonfinite == ("weight", 0, "update")
    assert monitor.nonfinite_source.function == "addcdiv_"


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_locating_changes_nothing(reentrant, compiled):
    torch.compiler.reset()
    net, reference = Net(1, reentrant=reentrant), Net(1)
    reference.load_state_dict(net.state_dict())
    run = torch.compile(net, backend="aot_eager") if compiled else net
    with am.monitor(net, locate_nonfinite=True) as monitor:
        for step in range(2):
            run(batch(step)).square().sum().backward()
    for step in range(2):
        reference(batch(step)).square().sum().backward()
    assert_same_gradients(net, reference)
    assert monitor.steps("head", grad=True) == [0, 1]
    assert monitor.nonfinite_source is None


def test_locating_monitors_close_in_any_order():
    model = around(harmless_then_harmful)
    with contextlib.ExitStack() as stack:
        first, second = (
            stack.enter_context(am.monitor(model, locate_nonfinite=True, strict=False))
            for _ in range(2)
        )
        first.close()
        model(torch.ones(2))
    assert not torch.overrides.has_torch_function((torch.ones(1),))
    assert (first.nonfinite_source, second.nonfinite_source.function) == (None, "log")
    with pytest.raises(am.AccessError, match="locate_nonfinite=True"):
        _ = am.monitor(model).nonfinite_source


@pytest.mark.parametrize("accumulated", [1, 2])
def test_parameters_and_their_updates(accumulated):
    model = around(nn.Tanh())
    weight, optimizer = model[0].weight, torch.optim.Adam(model.parameters(), 0.1)
    values, gradients, updates = [], [], []
    first = 0 if accumulated == 1 else 2  # With every=2, only a part of step 0 was measured.
    with am.monitor(model, parameters=True, every=2) as monitor:
        for _ in range(6):
            values.append(weight.detach().clone())
            optimizer.zero_grad()
            for _ in range(accumulated):
                model(torch.randn(3, 2)).square().sum().backward()
            gradients.append(weight.grad.clone())
            optimizer.step()
            updates.append(weight.detach() - values[-1])
    values, gradients, updates = (
        torch.stack(tensors[first::2]).norm(dim=(1, 2)) for tensors in (values, gradients, updates)
    )
    assert_close(monitor.series("0.weight", "norm"), values)
    assert_close(monitor.series("0.weight", "norm", grad=True), gradients)
    assert_close(monitor.series("0.weight", "update_rms"), updates / 2)
    assert_close(monitor.series("0.weight", "update_ratio"), updates / values)
    assert monitor.latest()["update_rms/0.weight"] == pytest.approx(updates[-1].item() / 2)
    assert monitor.parameters == [name for name, _ in model.named_parameters()]
    (line, *_) = monitor.plot_over_time("update_ratio").axes[0].lines
    assert list(line.get_ydata()) == pytest.approx((updates / values).tolist())


def test_the_update_of_a_large_weight_is_precise():
    model = nn.Linear(4096, 2048, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    before = model.weight.detach().double()
    with am.monitor(model, parameters=True) as monitor:
        model(torch.ones(4096)).sum().backward()
        optimizer.step()
    change = model.weight.detach() - before
    expected = {"update_rms": change.std(correction=0).hypot(change.mean())}
    expected["update_ratio"] = change.norm() / before.norm()
    for stat, value in expected.items():
        assert monitor.series("weight", stat).item() == pytest.approx(value.item(), rel=1e-4)


def test_parameters_are_off_by_default():
    model = around(nn.Tanh())
    with am.monitor(model) as monitor:
        model(torch.ones(2)).sum().backward()
    assert monitor.parameters == []
    assert not any("weight" in name for name in monitor.latest())
    with pytest.raises(am.AccessError, match="parameters=True"):
        monitor.series("0.weight")


def test_a_function_mode_leaves_from_the_middle_of_the_stack():
    seen = []

    class Notes(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(self)
            return function(*args, **(kwargs or {}))

    with Notes() as lowest, contextlib.ExitStack() as stack:
        leaving = Notes().__enter__()
        upper = [stack.enter_context(Notes()) for _ in range(2)]
        for _ in range(2):  # The second time, there is nothing to remove.
            torch_private.remove_function_mode(leaving)
        torch.ones(1)
    assert seen == [*reversed(upper), lowest]
