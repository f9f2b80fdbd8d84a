import copy
import gc
import io
import sys

import lightning as L
import matplotlib
import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from support.combinations import compile_blocks, compile_whole, penalty
from support.helpers import (
    Calls,
    Net,
    assert_same_gradients,
    batch,
    by_hand,
    leaves_no_trace,
    skip_on_old_torch,
)
from support.small_models import IDS, cnn, gpt2
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import accessmix as am
from accessmix.integrations.lightning import MonitorCallback

DIRECT = {
    "rms": lambda t: t.square().mean().sqrt(),
    "norm": torch.norm,
    "mean": torch.mean,
    "std": torch.std,
    "absmax": lambda t: t.abs().max(),
    "zeros": lambda t: (t == 0).double().mean(),
}


def assert_statistics(monitor, site, tensors, grad=False, **tolerance):
    for name, direct in DIRECT.items():
        expected = torch.stack([direct(t.detach().double()) for t in tensors]).float()
        assert_close(monitor.series(site, name, grad=grad), expected, **tolerance)


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("compiled", [None, "whole", "blocks"])
def test_statistics_equal_direct_computation(reentrant, compiled):
    skip_on_old_torch(compiled == "whole" and reentrant is not None)
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    net = Net(2, reentrant=reentrant)
    reference = copy.deepcopy(net)
    wrap = {
        None: lambda model, net: model,
        "whole": compile_whole(counter),
        "blocks": compile_blocks,
    }
    model, sites = (
        wrap[compiled](net, net),
        ("blocks.1.up", "blocks.1.act", "blocks.1.up:input", "blocks.0/hidden"),
    )
    with am.monitor(model, sites, every=3, history=2, stats={"top": torch.max}) as monitor:
        sum(penalty(model(batch(step))) for step in range(8)).backward()
    passes = [by_hand(reference, batch(step)) for step in range(8)]
    sum(penalty(out) for out, _ in passes).backward()
    assert_same_gradients(net, reference)
    for site in sites:
        tensors = [passes[step][1][site] for step in (3, 6)]
        assert monitor.steps(site) == monitor.steps(site, grad=True) == [3, 6]
        assert_statistics(monitor, site, tensors)
        assert_statistics(monitor, site, [t.grad for t in tensors], grad=True)
        assert_close(monitor.series(site, "top"), torch.stack([t.max() for t in tensors]))
    assert counter.frame_count <= 2


def test_every_leaf_of_a_cnn_and_of_a_transformer():
    for model, x in ((cnn().eval(), torch.randn(2, 3, 8, 8)), (gpt2(), IDS)):
        leaves = [path for path, module in model.named_modules() if not list(module.children())]
        with leaves_no_trace(model), am.monitor(model) as monitor:
            with am.capture(model, leaves, grad=True, strict=False) as run:
                model(x)[0].square().sum().backward()
        assert monitor.sites == list(run)
        for site in run:  # The CNN's ReLU is called twice, which is pooled.
            for grad, source in ((False, run), (True, run.grad)):
                pooled = torch.cat([t.flatten() for t in source.calls(site)])
                assert_statistics(monitor, site, [pooled], grad, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    "x",
    [
        torch.randn(600_001, generator=torch.Generator().manual_seed(0)) + 1e3,
        torch.randn(9, 64, 1000, generator=torch.Generator().manual_seed(0)).relu().transpose(0, 2),
        torch.randn(100_000, generator=torch.Generator().manual_seed(0)) * 1e-3 + 1e4,
        torch.tensor([3e38, -3e38, 0.0, 0.0]) / 2,
        torch.full((70_000,), 300.0, dtype=torch.float16),
        torch.tensor([0, -7, 3]),
        torch.tensor([1e25, -3e25]),
        torch.tensor([1e-30, -3e-30]),
    ],
    ids=[
        *("far from zero", "not contiguous", "barely varies", "near the limit"),
        *("overflows half", "integers", "huge", "tiny"),
    ],
)
def test_awkward_tensors(x):
    model = nn.Identity()
    with am.monitor(model) as monitor, torch.autocast("cpu", dtype=torch.bfloat16):
        model(x)
    assert_statistics(monitor, "", [x], rtol=1e-4, atol=0)


@pytest.mark.parametrize("first", [False, True])
def test_the_mean_of_calls_of_which_one_has_an_infinity(first):
    layer, calls = nn.Identity(), [torch.ones(2), torch.tensor([1.0, -torch.inf])]
    model = Calls(lambda _: [layer(each) for each in calls[:: -1 if first else 1]])
    model.layer = layer
    with am.monitor(model, "layer") as monitor:
        model(None)
    assert monitor.series("layer", "mean").item() == -torch.inf


class Root(nn.Module):
    def forward(self, x):
        return x.sqrt()


@pytest.mark.parametrize(
    ("bad", "expected"), [(-1.0, ("1", 2, "forward")), (0.0, ("0", 2, "backward"))]
)
def test_the_first_non_finite_value(bad, expected):
    model = nn.Sequential(nn.Identity(), Root(), nn.Identity())

    def train():
        for value in (1.0, 1.0, bad, 1.0, 1.0):
            model(torch.tensor([value, 1.0], requires_grad=True)).sum().backward()

    with am.monitor(model, history=2) as monitor:
        assert monitor.first_nonfinite is None
        train()
    assert monitor.first_nonfinite == expected
    with (
        leaves_no_trace(model),
        pytest.raises(am.NonFiniteError, match=f"'{expected[0]}' .* step 2"),
    ):
        with am.monitor(model, raise_on_nonfinite=True):
            train()


class Scale(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, x):
        return x * self.factor


def monitored(factors):
    model = nn.Sequential(*map(Scale, factors))
    with am.monitor(model) as monitor:
        for _ in range(3):
            model(torch.randn(50, requires_grad=True)).sum().backward()
    return monitor


@pytest.mark.parametrize(
    ("factors", "kind", "sites"),
    [
        ([1, 2, 1, 0.5], None, []),
        ([1, 1, 0, 1], "dead", ["2", "3"]),
        ([1, *[0.2] * 7], "vanishing", ["6", "7"]),
        ([1, *[5] * 7], "exploding", ["6", "7"]),
        ([1, 1, 100, 0.01, 1, 1], "outlying", ["2"]),
        ([1, 1, torch.inf], "nonfinite", ["2"]),
    ],
)
def test_the_summary(factors, kind, sites):
    summary = monitored(factors).summary()
    assert [(f.kind, f.site) for f in summary.all if not f.grad] == [(kind, site) for site in sites]
    assert (kind or "No layer stands out") in str(summary)


def test_memory_is_bounded_by_the_history():
    model = nn.Sequential(nn.Linear(2, 2))
    with am.monitor(model, history=5) as monitor:

        def blocks_after(steps):
            for _ in range(steps):
                model(torch.ones(2)).sum().backward()
            assert len(monitor.series("0", grad=True)) == 5
            gc.collect()
            return sys.getallocatedblocks()

        before = blocks_after(100)
        assert blocks_after(3000) - before < 1000


def test_bad_input():
    model = Net()
    with pytest.raises(am.AccessError, match="never called"), am.monitor(model):
        model.embed(batch())
    with am.monitor(model, grad=False) as monitor:
        model(batch()).sum().backward()
    for read, message in (
        (lambda: monitor.series("haed"), "Nearest: 'head'"),
        (lambda: monitor.series("head", "rsm"), "Nearest: 'rms'"),
        (lambda: monitor.series("head", grad=True), "grad=False"),
        (lambda: monitor.plot_depth(step=5), "Step 5 was not monitored"),
        (lambda: am.monitor(model, every=0), "every must be"),
    ):
        with pytest.raises(am.AccessError, match=message):
            read()


@pytest.mark.parametrize("log", [True, False])
@pytest.mark.parametrize(
    "factors", [[1, 1, 100, 0.01, 1], [1.01] * 300, [1, 0, torch.inf]], ids=len
)
def test_plots(factors, log):
    monitor, settings = monitored(factors), dict(matplotlib.rcParams.copy())
    over_time, depth = monitor.plot_over_time(log=log), monitor.plot_depth(log=log)
    heatmap = monitor.plot_heatmap("mean", grad=True, log=log)
    for figure in (over_time, depth, heatmap):
        figure.savefig(io.BytesIO())
    assert list(over_time.axes[0].lines[0].get_ydata()) == pytest.approx(
        monitor.series("0").tolist()
    )
    assert [text.get_text() for text in depth.axes[0].texts] == (["2"] if 100 in factors else [])
    assert heatmap.axes[0].collections[0].get_array().shape == (len(factors), 3)
    assert len(heatmap.axes[0].get_yticks()) <= 24
    assert dict(matplotlib.rcParams.copy()) == settings


def test_a_name_in_a_plot_stays_text():
    model = nn.Sequential()
    model.add_module(r"$\nonsense$", nn.ReLU())
    with am.monitor(model) as monitor:
        model(batch())
    for figure in (monitor.plot_over_time(), monitor.plot_heatmap(), monitor.plot_depth()):
        figure.savefig(io.BytesIO())
    assert figure.axes[0].get_xticklabels()[0].get_text() == r"$\nonsense$"


class Task(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net(1)

    def training_step(self, x):
        return penalty(self.net(x))

    def validation_step(self, x):
        self.net(x * torch.nan)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)


@pytest.mark.filterwarnings("ignore")
def test_the_lightning_callback_logs_to_tensorboard(tmp_path):
    task, callback, logger = Task(), MonitorCallback(every=2), TensorBoardLogger(tmp_path)
    options = {
        "max_epochs": 1,
        "val_check_interval": 1,
        "enable_checkpointing": False,
        "accelerator": "cpu",
    }
    with leaves_no_trace(task.net):
        trainer = L.Trainer(logger=logger, callbacks=[callback], **options)
        loader = torch.utils.data.DataLoader([batch(step) for step in range(5)], batch_size=None)
        trainer.fit(task, loader, loader)
    assert callback.monitor.first_nonfinite is None
    logged = EventAccumulator(logger.log_dir).Reload()
    outputs = [task.net(batch(step)).detach() for step in (0, 2, 4)]
    for tag, factor in (("rms", 1), ("grad_rms", 2 / outputs[0].numel())):
        values = [event.value for event in logged.Scalars(f"monitor/{tag}/net.head")]
        assert values == pytest.approx(
            [factor * DIRECT["rms"](out).item() for out in outputs], rel=1e-5
        )


@pytest.mark.filterwarnings("ignore")
def test_quantised_outputs_have_their_real_values():
    model, x = nn.Sequential(torch.ao.nn.quantized.Quantize(0.5, 10, torch.quint8)), torch.randn(9)
    with am.monitor(model) as monitor:
        out = model(x)
    assert_statistics(monitor, "0", [out.dequantize()])


@pytest.mark.parametrize(("every", "steps"), [(10**8, [0]), (5000, [0, 5000, 10000])])
def test_a_very_long_period(every, steps):
    model, x = nn.Identity(), torch.ones(1)
    with am.monitor(model, every=every) as monitor:
        for _ in range(10_001):
            model(x)
    assert monitor.steps("") == steps


def test_selective_checkpointing_that_saves_everything():
    def contexts():
        return create_selective_checkpoint_contexts(lambda *_, **__: CheckpointPolicy.MUST_SAVE)

    model, x = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Tanh()), torch.randn(3, 2)
    with am.monitor(model) as monitor:
        out = checkpoint(model, x, use_reentrant=False, context_fn=contexts)
        out.square().sum().backward()
    assert_statistics(monitor, "1", [2 * out], grad=True)


@pytest.mark.parametrize(
    "change", [lambda x: x, torch.relu_, lambda x: (x.data.abs_(), x)[1], lambda x: x[:, ::2]]
)
def test_a_large_tensor_that_comes_by_twice(change):
    model, x = nn.Sequential(nn.Identity(), Calls(change)), torch.randn(300, 1000)
    before = x.clone()
    with am.monitor(model) as monitor:
        after = model(x)
    assert_statistics(monitor, "0", [before])
    assert_statistics(monitor, "1", [after])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("late", [0.0, -0.0, -50.0, 50.0])
@pytest.mark.parametrize("position", [100, -1])
def test_a_large_tensor_that_starts_like_a_relus_output(dtype, late, position):
    x = torch.randn(600_001, dtype=dtype, generator=torch.Generator().manual_seed(0)).relu()
    x[position] = late
    model = nn.Sequential(nn.Identity())
    with am.monitor(model, grad=False) as mon:
        model(x)
    x = x.double()
    expected = {"mean": x.mean(), "std": x.std(), "absmax": x.abs().max()}
    for stat, value in {**expected, "zeros": (x == 0).double().mean()}.items():
        assert_close(mon.series("0", stat)[0], value.float(), rtol=2e-5, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("late", [-50.0, 50.0, float("nan")])
def test_a_large_gradient_that_starts_with_zeros(dtype, late):
    gradient = torch.randn(600_001, dtype=dtype, generator=torch.Generator().manual_seed(0))
    gradient[1:400_000:3], gradient[2:300_000:3], gradient[-1] = 0.0, -0.0, late
    model = nn.Sequential(nn.Tanh())
    with am.monitor(model) as mon:
        model(torch.ones_like(gradient, requires_grad=True)).backward(gradient)
    assert_statistics(mon, "0", [gradient], grad=True, rtol=5e-5, atol=0, equal_nan=True)
