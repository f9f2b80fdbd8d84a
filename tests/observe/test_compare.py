"""`compare`, on real models and on tensors whose differences are known."""

import copy
import io
import math

import numpy
import pytest
import torch
import torch.nn.functional as F
from support.helpers import Net, batch, skip_on_old_torch
from support.small_models import IDS, gpt2
from torch import nn

import accessmix as am


def captured(model, *inputs, sites="**", grad=False):
    with am.capture(model, sites, grad=grad, strict=False) as run:
        for x in inputs:
            out = model(x)
            if grad:
                out.square().sum().backward()
    return run


def test_the_numbers_equal_direct_computation():
    a = torch.randn(2**20 + 5) * torch.linspace(1, 9, 2**20 + 5)  # It is read in two pieces.
    b = a + 0.3 * torch.randn_like(a)
    (row,) = am.compare({"x": a}, {"x": b.numpy()})
    a, b = a.double(), b.double()
    assert (row.site, row.call, row.status) == ("x", 0, "differs")
    assert row.abs_error == pytest.approx((a - b).abs().max().item())
    assert row.rel_error == pytest.approx(((a - b).norm() / a.norm()).item())
    assert row.cosine == pytest.approx(F.cosine_similarity(a, b, 0).item())


def test_another_kernel_agrees_and_another_epsilon_does_not():
    model = gpt2()
    other = copy.deepcopy(model)
    other.set_attn_implementation("eager")
    reference = captured(model, IDS)
    assert am.compare(reference, captured(other, IDS)).first is None
    other.transformer.h[1].ln_2.eps = 1e-6
    report = am.compare(reference, captured(other, IDS))
    assert report.first.site == "transformer.h.1.ln_2"
    assert len(report) == len(reference) > 40
    lines = str(report).splitlines()
    assert "first differ at transformer.h.1.ln_2" in lines[0]
    assert len(lines) < 20
    assert len(report.format(all_rows=True).splitlines()) == len(report) + 3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_the_tolerance_suits_the_dtype(dtype):
    model = gpt2()
    reference, other = captured(model, IDS), copy.deepcopy(model).to(dtype)
    assert am.compare(reference, captured(other, IDS)).first is None
    assert am.compare(reference, captured(other, IDS), rtol=0).first is not None
    other.transformer.h[2].mlp.c_fc.weight.data *= 1.3
    assert am.compare(reference, captured(other, IDS)).first.site == "transformer.h.2.mlp.c_fc"


def test_float32_after_autocast_carries_its_rounding():
    model = gpt2()
    with torch.autocast("cpu", dtype=torch.bfloat16):
        mixed = captured(model, IDS)
    report = am.compare(captured(model, IDS), mixed)
    row = next(row for row in report if row.site == "transformer.ln_f")
    assert mixed[row.site].dtype == torch.float32
    assert row.rel_error > report.rows[0].rtol
    assert report.first is None


@pytest.mark.parametrize("scale", [1e-200, 1e-9, 1.0, 1e200])
def test_the_verdict_does_not_depend_on_the_unit(scale):
    a = torch.randn(100_000, dtype=torch.float64) * scale
    one_wrong = a.clone()
    one_wrong[7] += 1e-9 * scale  # Too little for the norm to show.
    report = am.compare({"near": a, "one": a}, {"near": a * (1 + 1e-13), "one": one_wrong})
    assert [row.status for row in report] == ["close", "differs"]
    assert report.first.rel_error < report.first.rtol


def test_given_tolerances():
    a, b = {"x": torch.ones(4)}, {"x": torch.ones(4) + 0.01}
    for options, agrees in [
        ({"rtol": 0.02}, True),
        ({"rtol": 0.005}, False),
        ({"atol": 0.02}, True),
        ({"atol": 0.005}, False),
    ]:
        assert (am.compare(a, b, **options).first is None) == agrees


@pytest.mark.parametrize(
    ("a", "b", "status"),
    [
        ([1.0, math.nan], [1.0, math.nan], "nonfinite"),
        ([1.0, 2.0], [1.0, math.inf], "nonfinite"),
        ([1.0, -math.inf], [1.0, math.inf], "nonfinite"),
        ([1.0, -math.inf], [1.0, -math.inf], "close"),
        ([1.0, -3.4e38], [1.0, -math.inf], "close"),
        ([1.0, -3.4e38], [2.0, -3.4e38], "differs"),
        ([1.0, -65504.0], [2.0, -65504.0], "differs"),
        ([1.0, -1e9], [2.0, -1e9], "differs"),
        ([1.0, -9999.0], [1.1, -9999.0], "differs"),
        ([1.0, -1e9, -2e9], [1.5, -1e9, -2e9], "differs"),
        ([200.0, -1e4, -2e4], [300.0, -1e4, -2e4], "differs"),
        ([1.0, -1e30], [1.5, -1e30], "differs"),
        ([1.0, -65800.0], [1.0, -math.inf], "nonfinite"),
        ([1.0, -1e4], [1.0, -1.2e4], "differs"),
        ([1.0, 2.0], [[1.0, 2.0]], "shape"),
        ([0.0], [0.0], "close"),
        ([0.0], [1e-30], "differs"),
        ([], [], "close"),
        ([2**60], [2**60 + 1], "differs"),
        ([True], [False], "differs"),
        ([1 + 1j], [1 - 1j], "differs"),
    ],
    ids=str,
)
def test_awkward_values(a, b, status):
    coarse = torch.ones(1, dtype=torch.bfloat16)  # It must not loosen the test of integers.
    report = am.compare({"c": coarse, "x": torch.tensor(a)}, {"c": coarse, "x": torch.tensor(b)})
    assert report.rows[1].status == status
    assert (report.first is None) == (status == "close")
    assert status in str(report)
    report.plot().savefig(io.BytesIO(), dpi=10)


@pytest.mark.parametrize("others", [[], [500.0]], ids=str)
def test_a_value_near_a_usual_mask_is_compared(others):
    a, b = (torch.tensor([*others, value]) for value in (-10_000.0, -10_050.0))
    assert am.compare({"x": a}, {"x": b}).first.abs_error == 50


def test_a_mask_that_was_widened_hides_no_error():
    a, b = (torch.tensor([top, torch.finfo().min]).double() for top in (1.0, 2.0))
    assert am.compare({"x": a}, {"x": b}).first.rel_error == 1


@pytest.mark.parametrize(
    "array",
    [numpy.arange(3.0)[::-1], numpy.array([2, 1, 0], ">f4"), numpy.array([2, 1, 0], "g")],
    ids=str,
)
def test_arrays_in_layouts_that_torch_lacks(array):
    assert am.compare({"x": array}, {"x": torch.tensor([2.0, 1.0, 0.0])}).first is None


def test_what_has_no_partner_is_reported_but_hides_no_difference():
    x = torch.ones(1)
    report = am.compare({"p": x, "q": x, "r": [x, x]}, {"q": x, "new": x, "r": 2 * x})
    assert [(row.site, row.call, row.status) for row in report] == [
        ("p", 0, "only in a"),
        ("q", 0, "close"),
        ("new", 0, "only in b"),
        ("r", 0, "differs"),
        ("r", 1, "only in a"),
    ]
    assert report.first.site == "r"
    assert am.compare({"p": x, "q": x}, {"q": x}).first.status == "only in a"
    assert "rename=" in str(am.compare({"p": x}, {"q": x}))


@pytest.mark.parametrize(
    "rename",
    [
        {"blocks": "layers", "blocks.*.up": "layers.*.fc"},
        {"layers": "blocks", "layers.*.fc": "blocks.*.up"},
        lambda site: site.replace("blocks.", "layers.").replace(".up", ".fc"),
    ],
    ids=["a to b", "b to a", "function"],
)
def test_rename(rename):
    a = ["blocks.0.up", "blocks.0.up:input", "blocks.0.upper", "blocks.10/h", "blocks2"]
    b = ["layers.0.fc", "layers.0.fc:input", "layers.0.upper", "layers.10/h", "blocks2"]
    if callable(rename):
        b[2] = "layers.0.fcper"
    runs = [dict(zip(names, torch.arange(5.0), strict=True)) for names in (a, b)]
    report = am.compare(*runs, rename=rename)
    assert [(row.site, row.site_b) for row in report] == list(zip(a, b, strict=True))
    assert report.first is None


def test_rename_adds_and_removes_a_wrapper():
    bare = dict(zip(["", "fc", ":input"], torch.arange(3.0), strict=True))
    wrapped = dict(zip(["net", "net.fc", "net:input"], torch.arange(3.0), strict=True))
    assert am.compare(bare, wrapped, {"": "net"}).first is None
    assert am.compare(wrapped, bare, {"net": ""}).first is None


@pytest.mark.parametrize("stored", [False, True], ids=["capture", "dump"])
def test_calls_come_in_the_order_of_execution(stored, tmp_path):
    shared = nn.Tanh()
    model = nn.Sequential(nn.Linear(2, 2), shared, nn.Linear(2, 2), shared, nn.Linear(2, 2))
    inputs = torch.randn(2, 2)
    a = captured(model, *inputs, sites="*")
    if stored:
        with am.dump(model, tmp_path, "*") as scope:
            for x in inputs:
                model(x)
                scope.flush()
        a = am.load(tmp_path)
    with am.edit(model, {"1": torch.neg}, calls=1):
        report = am.compare(a, captured(model, *inputs, sites="*"))
    assert [row.site for row in report] == list("01214" * 2)
    assert (report.first.site, report.first.call) == ("1", 1)


def test_gradients_come_in_the_order_of_backward():
    net, sites = Net(), "blocks.*"
    a = captured(net, batch(0), batch(1), sites=sites, grad=True)
    with am.edit(net, {"blocks.1": lambda g: 2 * g}, grad=True):
        b = captured(net, batch(0), batch(1), sites=sites, grad=True)
    assert am.compare(a, b).first is None
    report = am.compare(a.grad, b.grad)
    assert [(row.site[-1], row.call) for row in report] == [(i, c) for c in (0, 1) for i in "210"]
    assert (report.first.site, report.first.rel_error) == ("blocks.1", pytest.approx(1))


def test_a_dump_of_mixed_dtypes_keeps_the_order_of_execution(tmp_path):
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(4)))
    reduce = {"0": torch.Tensor.half, "1": lambda h: h[:0], "2": None, "3": torch.Tensor.double}
    with am.dump(model, tmp_path, "*", reduce=reduce):
        model(torch.ones(2)), model(torch.ones(2))
    report = am.compare(am.load(tmp_path), am.load(tmp_path))
    assert [row.site for row in report] == list("0123" * 2)


@pytest.mark.parametrize("stored", [False, True], ids=["dict", "dump"])
def test_stored_gradients_take_the_order_of_the_other_side(stored, tmp_path):
    net = Net()
    a = captured(net, batch(), sites="blocks.*", grad=True).grad
    a.save(tmp_path)
    with am.edit(net, {"blocks.1": lambda g: 2 * g}, grad=True):
        b = captured(net, batch(), sites="blocks.*", grad=True).grad
    report = am.compare(am.load(tmp_path) if stored else dict(a), b)
    assert [row.site[-1] for row in report] == list("210")
    assert (report.first.site, report.first.rel_error) == ("blocks.1", pytest.approx(1))


@pytest.mark.parametrize("reduce", [lambda h: {"mean": h.mean()}, lambda h: h.topk(1)])
def test_the_fields_of_a_reduce(reduce):
    model = nn.Sequential(nn.Linear(2, 2))
    wrapper = nn.Sequential(model)
    with (
        am.capture(model, "", "0", reduce=reduce) as a,
        am.capture(wrapper, "0", "0.0", reduce=reduce) as b,
    ):
        wrapper(torch.ones(2))
    for rename in ({"": "0"}, {"": "0", "0": "0.0"}):
        assert am.compare(a, b, rename).first is None
    assert am.compare({"": a[""], "0": a.calls("0")}, a).first is None


@pytest.mark.parametrize("grad", [False, True])
def test_calls_are_paired_and_reported_by_their_real_numbers(grad):
    def run(calls, inputs=(0, 1, 2)):
        with am.capture(net, "head", calls=calls, grad=True) as kept:
            for seed in inputs:
                net(batch(seed)).square().sum().backward()
        return kept.grad if grad else kept

    net = Net()

    def statuses(a, b):
        return sorted((row.call, row.status) for row in am.compare(a, b))

    later, inputs = slice(2, None), [0, 1, 2, 3, 4, 5, 6]
    assert am.compare(run(later, inputs), run(later, [0, 1, 2, 3, 4, 9, 6])).first.call == 5
    assert statuses(run([0, 1]), run([1, 2])) == [(0, "only in a"), (1, "close"), (2, "only in b")]
    assert statuses(run(2), run(None)) == [(0, "only in b"), (1, "only in b"), (2, "close")]
    assert statuses({"head": run(None).calls("head")[1:]}, run([1, 2])) == [
        (1, "close"),
        (2, "close"),
    ]
    with pytest.raises(am.AccessError, match="same calls="):
        am.compare({"head": run(None).calls("head")}, run(2))


@pytest.mark.parametrize("compiled", [False, True])
def test_each_generate_numbers_its_calls_from_0(compiled):
    class Generates(nn.Sequential):
        def generate(self, steps):
            for step in range(steps):
                self(torch.tensor([float(step)]))

    skip_on_old_torch(compiled)
    model = Generates(nn.Tanh())
    if compiled:
        torch.compiler.reset()
        model.compile(backend="eager")
    with am.capture(model, "0", calls=slice(1, None)) as a:
        model.generate(5), model.generate(4)
    with am.capture(model, "0", calls=slice(1, None)) as b:
        model.generate(3), model.generate(4)
    report = am.compare(a, b)
    assert [row.call for row in report] == [1, 2, 3, 4, 1, 2, 3]
    assert [(row.generate, row.call) for row in report.differing] == [(0, 3), (0, 4)]
    assert "3 of generate 1" in str(report)


def test_a_parameter_may_have_no_gradient():
    a = {"frozen": None, "lost": torch.ones(1)}
    report = am.compare(a, dict.fromkeys(a))
    assert [row.status for row in report] == ["no gradient", "one gradient"]


def test_a_tensor_of_nan_has_no_error_to_show():
    report = am.compare({"x": torch.ones(2)}, {"x": torch.full([2], math.nan)})
    assert all(map(math.isnan, report.first[3:6]))
    report.plot().savefig(io.BytesIO(), dpi=10)


def test_a_missing_gradient_is_no_agreement():
    net = Net()
    with am.capture(net, "head", grad=True) as without:
        net(batch())
    with_one = captured(net, batch(), sites="head", grad=True)
    assert am.compare(with_one.grad, without.grad).first.status == "one gradient"
    assert am.compare(without.grad, without.grad).first.status == "no gradient"


def test_the_plot_has_a_line_for_each_kind_of_layer():
    model = gpt2()
    sites = ["transformer.h.*.ln_1", "transformer.h.*.mlp", "lm_head"]
    a = captured(model, IDS, sites=sites)
    report = am.compare(a, captured(model.bfloat16(), IDS, sites=sites))
    lines = {line.get_label(): line for line in report.plot().axes[0].lines}
    assert list(lines) == ["ln_1", "mlp", "others", "rtol"]
    expected = [row.rel_error for row in report if row.site.endswith("mlp")]
    assert list(lines["mlp"].get_ydata()) == expected


def test_bad_input():
    run = {"x": numpy.ones(1), "y": numpy.ones(1)}
    for call, message in (
        (lambda: am.compare(torch.ones(1), run), "a must be a capture"),
        (lambda: am.compare(run, {"x": "text"}), "must be a tensor"),
        (lambda: am.compare(run, am.capture(Net(), "head")), "b holds no site"),
        (lambda: am.compare(run, run, rtol=-1), "rtol must be 0 or more"),
        (lambda: am.compare(run, run, {"xx": "y"}), "Nearest: 'x'"),
        (lambda: am.compare(run, run, {"*": "y"}), "same number"),
        (lambda: am.compare(run, {"z": run["x"]}, lambda site: "z"), "both 'x' and 'y'"),
        (lambda: bool(am.compare(run, run)), "first is None"),
    ):
        with pytest.raises(am.AccessError, match=message):
            call()


def test_saved_gradients_keep_the_order_of_the_backward_pass(tmp_path):
    model = nn.Sequential(*(nn.Linear(6, 6) for _ in range(4)))
    captured(model, batch(), sites="*", grad=True).grad.save(tmp_path / "a")
    with am.edit(model, {"2": lambda gradient: 2 * gradient}, grad=True):
        captured(model, batch(), sites="*", grad=True).grad.save(tmp_path / "b")
    assert am.compare(am.load(tmp_path / "a"), am.load(tmp_path / "b")).first.site == "2"
