"""Each test has a case for CUDA, and one in which the CPU imitates it."""

import contextlib
import copy
import functools
import types

import pytest
import torch
import torch.nn.functional as F
from support.helpers import WIDTH, Net, assert_same_gradients, batch, by_hand, skip_on_old_torch
from support.imitated_gpu import fake_cuda, late_copies, reduce_overhead
from torch import nn
from torch.testing import assert_close

import accessmix as am
from accessmix import losses
from accessmix.engines import cpu_copy

needs_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
needs_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_a_gpu)])
SITE = "blocks.1.up"


@on_each_device
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_copy_to_the_cpu_has_its_values_and_its_graph(device, reentrant):
    model, x = Net(reentrant=reentrant).to(device), batch().to(device)
    reference = copy.deepcopy(model)
    with late_copies(device):
        am.configure({"enabled": True, "convert_to_cpu": True})
        with am.capture(model, SITE, ":input", convert_to_cpu=True, grad=True) as run:
            model(x)
        with torch.inference_mode():
            assert run[SITE] is run[SITE]
        hidden = am.AccessMixin.get_module_registry(model)["blocks.2"]["hidden"][0]
        (run[SITE].square().sum() + hidden.sum()).backward()
    sites = by_hand(reference, x)[1]
    (sites[SITE].square().sum() + sites["blocks.2/hidden"].sum()).backward()
    assert_close(run[SITE], sites[SITE].cpu())
    assert_close(hidden, sites["blocks.2/hidden"].cpu())
    assert_close(run.grad[SITE], sites[SITE].grad.cpu())
    assert_same_gradients(model, reference)


@on_each_device
def test_what_is_kept_is_not_pinned(device, monkeypatch):
    model, x = Net().to(device), batch().to(device)
    monkeypatch.setattr(cpu_copy, "_MOST_PINNED_BYTES", 2 * x.nbytes)
    with late_copies(device) as copies, torch.inference_mode():
        with am.capture(model, "**.up", convert_to_cpu=True, detach=True) as run:
            for _ in range(4):
                model(x)
    assert device != "cpu" or [each.is_done for each in copies] == [True] * 10 + [False] * 2
    pinned = {each.target.data_ptr() for each in copies}
    for kept in run.calls(SITE):
        assert not kept.is_pinned()
        assert kept.data_ptr() not in pinned
        assert_close(kept, by_hand(model, x)[1][SITE].cpu())


@on_each_device
def test_a_copy_to_the_cpu_in_a_graph(device):
    """Compiled code knows that a tensor is on the CPU, so this test goes past `capture`."""
    torch.compiler.reset()
    x = torch.randn(2, 3, device=device, requires_grad=True)
    copied = torch.compile(lambda x: cpu_copy.copy_to_cpu(x.sin(), True), fullgraph=True)
    held, arrival = copied(x)
    assert held.device == x.device
    assert held.untyped_storage().nbytes() < x.nbytes
    assert_close(arrival.wait(held), x.sin().cpu())
    arrival.wait(held).square().sum().backward()
    assert_close(x.grad, (2 * x).sin())


@on_each_device
def test_records_outlive_the_next_run_of_a_cuda_graph(device):
    torch.compiler.reset()
    model, batches = Net().to(device), [batch(seed).to(device) for seed in range(5)]
    compiled = reduce_overhead(model, device)
    am.configure({"enabled": True, "detach": True})
    with (
        am.capture(model, SITE, detach=True) as run,
        am.monitor(model, SITE, grad=False) as monitor,
    ):
        for x in batches:
            model.zero_grad()
            compiled(x).sum().backward()
    expected = [by_hand(model, x)[1] for x in batches]
    assert_close(run.calls(SITE), [sites[SITE] for sites in expected])
    registered = am.AccessMixin.get_module_registry(model)["blocks.1"]["hidden"]
    assert_close(registered, [sites["blocks.1/hidden"] for sites in expected])
    norms = torch.stack([sites[SITE].norm() for sites in expected])
    assert_close(monitor.series(SITE, "norm"), norms.cpu())


@on_each_device
def test_the_step_outlives_the_next_run_of_a_cuda_graph(device):
    skip_on_old_torch()
    torch.compiler.reset()
    terms = {"l2": am.Term(SITE, losses.L2(), schedule={"warmup": 4})}
    model, x = am.WithAuxLosses(Net().to(device), terms), batch().to(device)
    compiled, value = reduce_overhead(model, device), by_hand(model.net, x)[1][SITE].square().mean()
    for step in range(5):
        model.zero_grad()
        total = compiled(x)[1].total
        assert_close(total, value * step / 4)
        total.backward()
        torch.optim.SGD(model.parameters(), lr=0).step()


def test_no_operator_is_recorded_in_a_cuda_graph():
    names = [n for n in torch._C._dispatch_get_all_op_names() if n.startswith("accessmix::")]
    assert "accessmix::ctc" in names
    for name in names:
        operator = getattr(torch.ops.accessmix, name.removeprefix("accessmix::")).default
        assert torch.Tag.cudagraph_unsafe in operator.tags, name


@on_each_device
def test_ctc_in_a_cuda_graph_with_targets_on_the_cpu(device):
    torch.compiler.reset()
    compiled = reduce_overhead(losses.InterCTC().__call__, device)
    for length in (1, 3, 2, 1):
        scores = torch.randn(2, 7, 4, device=device, requires_grad=True)
        targets, lengths = torch.randint(1, 4, (2, 3)), torch.tensor([length, 2])
        value = compiled(scores, targets, None, lengths)
        log_probs = scores.log_softmax(-1).transpose(0, 1)
        expected = F.ctc_loss(log_probs, targets, torch.tensor([7, 7]), lengths)
        assert_close(value, expected)
        assert_close(torch.autograd.grad(value, scores), torch.autograd.grad(expected, scores))


def test_the_ctc_operator_takes_its_targets_to_the_scores(monkeypatch):
    """On CUDA, torch's own kernel refuses targets that are elsewhere."""
    from accessmix.losses import supervision

    found = []

    def kernel(log_probs, targets, *_):
        found.append(targets.device)
        return log_probs.new_empty(1), log_probs

    monkeypatch.setattr(supervision.torch_private, "ctc_with_gradient", kernel)
    one = torch.ones(1, dtype=torch.int64)
    supervision._ctc(torch.empty(2, 1, 3, device="meta"), one[None], one, one, 0, False)
    assert found == [torch.device("meta")]


class TwoHalves(nn.Module):
    def __init__(self, first, second):
        super().__init__()
        self.first, self.second = linear(WIDTH, first), linear(WIDTH, second)

    def forward(self, x):
        return self.second(self.first(x).tanh().to(self.second.weight.device))


def linear(width, device):
    """Its values are the same on each device. A fake module can't be moved."""
    layer = nn.Linear(WIDTH, width)
    layer.weight, layer.bias = (nn.Parameter(p.detach().to(device)) for p in layer.parameters())
    return layer


@pytest.fixture(
    params=[
        "cpu cpu",
        "fake:0 fake:1",
        pytest.param("cuda:0 cpu", marks=needs_a_gpu),
        pytest.param("cuda:0 cuda:1", marks=needs_two_gpus),
    ]
)
def devices(request):
    is_fake = "fake" in request.param
    with fake_cuda() if is_fake else contextlib.nullcontext():
        yield (
            [torch.device(each) for each in request.param.replace("fake", "cuda").split()],
            is_fake,
        )


def train_on(first, second):
    torch.manual_seed(0)
    deep = functools.partial(am.Term, loss=losses.DeepSupervision(), inputs=["labels"])
    terms = {
        "both": am.Term(["first", "second"], losses.L2(), inputs=["mask"], schedule={"warmup": 2}),
        "late": am.Term("second", losses.L1(), weight=0.1, takes_from_main=True),
        "head": deep("first", head=linear(3, second), schedule={"warmup": 2}),
        "own head": deep("first", head="second"),
        "pair": am.Term("second", lambda a, b: (a * b).mean(), inputs=[{"site": "first"}]),
        "teacher": am.Term(
            "first", losses.Hint(), inputs=[{"teacher": ["first", "second"], "reduction": "mean"}]
        ),
    }
    model = am.WithAuxLosses(TwoHalves(first, second), terms, teacher=TwoHalves(second, first))
    assert model.step.device == first
    model.set_step(1)
    given = {"labels": torch.randint(3, (4, 2)), "mask": (torch.rand(4, 2) < 0.7).to(first)}
    out, aux = model(torch.randn(4, 2, WIDTH).to(first), aux_inputs=given)
    assert aux.total.device == first
    return model, aux.combine(out.square().mean())


def test_terms_on_a_model_on_two_devices(devices):
    (first, second), is_fake = devices
    model, loss = train_on(first, second)
    assert loss.device == second
    if not is_fake:
        reference, expected = train_on(torch.device("cpu"), torch.device("cpu"))
        assert_close(loss.cpu(), expected)
        loss.backward()
        expected.backward()
        assert_same_gradients(model, reference, check_device=False)


def test_stack_and_cat_on_two_devices(devices):
    (first, second), is_fake = devices
    model, x = TwoHalves(first, second), torch.randn(4, WIDTH).to(first)
    model.first.twice = model.second.twice = twice = nn.Identity()
    with am.capture(model, "first", "second", "first.twice") as run:
        out = twice(model(twice(x)))
    stacked, joined = run.stack("first", "second"), run.cat("first.twice", dim=0)
    assert stacked.device == joined.device == first
    if not is_fake:
        assert_close(stacked, torch.stack([model.first(x), out.to(first)]))
        assert_close(joined, torch.cat([x, out.to(first)]))


@on_each_device
def test_a_lazy_head_is_made_on_the_device_of_its_site(device):
    """One conversion sets the device and the dtype, and the CPU can show the second."""
    terms = {"l2": am.Term("blocks.*", losses.L2(), head=nn.LazyLinear(2), per_site=True)}
    model = am.WithAuxLosses(Net().to(device, torch.float64), terms)
    model.materialize(batch().to(device, torch.float64))
    assert {(p.device.type, p.dtype) for p in model.terms.parameters()} == {(device, torch.float64)}


def test_a_teacher_follows_a_sharded_student_to_its_device():
    """The case for CUDA, with `fully_shard` itself, is in test_devices_on_ranks.py."""
    skip_on_old_torch()  # Its fake mode asks the driver when a real tensor is moved.

    class Sharded(TwoHalves):
        def unshard(self):
            """`fully_shard` gives a module this method."""

        def _get_fsdp_state(self):
            """With no mesh to shard it over, the teacher only moves."""
            return types.SimpleNamespace(_fsdp_param_group=None, _is_root=None)

    terms = {"hint": am.Term("first", losses.Hint(), inputs=[{"teacher": "first"}])}
    teacher = TwoHalves("cpu", "cpu")
    with fake_cuda():
        model = am.WithAuxLosses(Sharded("cuda:0", "cuda:0"), terms, teacher=teacher)
        model(torch.randn(2, WIDTH).to("cuda:0"))
    assert {parameter.device.type for parameter in teacher.parameters()} == {"cuda"}


def test_a_teacher_that_is_wider_than_its_student():
    teacher, x = Net(), batch().bfloat16()
    terms = {"hint": am.Term(SITE, losses.Hint(), inputs=[{"teacher": SITE}])}
    model = am.WithAuxLosses(Net().bfloat16(), terms, teacher=teacher)
    difference = by_hand(model.net, x)[1][SITE] - by_hand(teacher, x.float())[1][SITE]
    assert_close(model(x)[1].total, difference.square().mean())


def test_a_teacher_with_no_hash():
    class ComparedByValue(Net):
        def __eq__(self, other):
            return isinstance(other, Net) and torch.equal(self.head.weight, other.head.weight)

    teacher, x = ComparedByValue(), batch()
    terms = {"hint": am.Term(SITE, losses.Hint(), inputs=[{"teacher": SITE}])}
    model = am.WithAuxLosses(Net(), terms, teacher=teacher).double()
    x = x.double()
    difference = by_hand(model.net, x)[1][SITE] - by_hand(teacher, x)[1][SITE]
    assert_close(model(x)[1].total, difference.square().mean())
