"""DeepSpeed's own loop, on two ranks."""

import collections
import contextlib
import copy
import functools
from itertools import product

import pytest
import torch
import torch.distributed as dist
from support import zero_runs as runs
from support.fronts import EAGER, Front, eager_fronts
from support.ranks import on_ranks
from support.zero_runs import (
    STEPS,
    Net,
    Reference,
    by_hand,
    cross_entropy,
    engine_of,
    micro_batches,
)
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import accessmix as am

STAGES = (2, 3)
SITE = "blocks.1/hidden"
BLOCK = "support.zero_runs.Block"
pytestmark = [runs.needs_deepspeed, on_ranks(2, setup=runs.start)]
both_stages = pytest.mark.parametrize("stage", STAGES)


def bend(tensor):
    return tensor + tensor.square()


def checkpointing(kind):
    from deepspeed.runtime.activation_checkpointing import checkpointing as deepspeeds

    return {
        "none": lambda block, x: block(x),
        "torch": functools.partial(checkpoint, use_reentrant=False),
        "reentrant": functools.partial(checkpoint, use_reentrant=True),
        "deepspeed": deepspeeds.checkpoint,
        "list": lambda block, x: deepspeeds.checkpoint(lambda x: [None, block(x)], x)[1],
        "deepspeed_non_reentrant": deepspeeds.non_reentrant_checkpoint,
    }[kind]


def mean_over_micro_batches(step, loss_of):
    return sum(loss_of(**part) for rank in (0, 1) for part in micro_batches(step, rank)) / 4


@pytest.mark.parametrize(
    ("stage", "how"),
    [
        *product((1, 2, 3), ["engine", "loss.backward"]),
        *product(STAGES, ["bare", "flag", "copy=False", "compiled"]),
    ],
)
def test_captured_loss(stage, how):
    """In all steps but the second, the loss is on tensors from the middle of a module alone."""
    net = Net()
    reference, engine = Reference(net), engine_of(net, stage)
    if how == "compiled":
        engine.compile(backend="aot_eager")
    is_direct = how in ("loss.backward", "copy=False")
    sites = [SITE] if how in ("flag", "compiled") else [SITE, "blocks.0@mul"]
    sites += [""] * is_direct

    def loss_of(step, out, found, y):
        loss = sum(found[site].square().mean() for site in sites)
        return loss + cross_entropy(out, y) if step == 1 else loss

    for step in range(STEPS):
        for part in micro_batches(step, dist.get_rank()):
            if how == "flag":
                am.AccessMixin.set_access_enabled(True)
                out = engine(part["x"])
                found = {SITE: am.AccessMixin.get_module_registry(net)["blocks.1"]["hidden"][0]}
                am.AccessMixin.reset_registry(engine)
            else:
                model = net if how == "bare" else engine
                with am.capture(model, *sites, copy=how != "copy=False") as found:
                    out = engine(part["x"])
            loss = loss_of(step, out, found, part["y"])
            loss.backward() if is_direct else engine.backward(loss)
            engine.step()
        by_reference = functools.partial(by_hand, reference.modules[0])
        reference.step(
            mean_over_micro_batches(step, lambda x, y: loss_of(step, *by_reference(x), y))  # noqa: B023
        )
    reference.assert_same(net)


@both_stages
@pytest.mark.parametrize(
    "checkpoints", ["none", "torch", "reentrant", "deepspeed", "deepspeed_non_reentrant"]
)
def test_edits_and_gradients(stage, checkpoints):
    net = Net(run_block=checkpointing(checkpoints))
    reference, engine = Reference(net), engine_of(net, stage)

    def loss_by_hand(x, y, gradients=None):
        out, sites = by_hand(reference.modules[0], x, bend)
        sites["blocks.0"].register_hook(lambda gradient: 3 * gradient)
        loss = cross_entropy(out, y) + sites[SITE].square().mean()
        return loss if gradients is None else torch.autograd.grad(loss / 2, sites[gradients])[0]

    for step in range(STEPS):
        for part in micro_batches(step, dist.get_rank()):
            with am.edit(engine, {SITE: bend}):
                with am.edit(engine, {"blocks.0": lambda gradient: 3 * gradient}, grad=True):
                    with am.capture(engine, SITE, grad=True) as run:
                        out = engine(part["x"])
            engine.backward(cross_entropy(out, part["y"]) + run[SITE].square().mean())
            engine.step()
            assert_close(run.grad[SITE], loss_by_hand(**part, gradients=SITE))
        reference.step(mean_over_micro_batches(step, loss_by_hand))
    reference.assert_same(net)


@both_stages
def test_looking(stage):
    """A pass that is stopped early, a trace and a monitor leave training as it is."""
    net = Net()
    reference, engine = Reference(net), engine_of(net, stage)
    for step in range(STEPS):
        x = micro_batches(step, dist.get_rank())[0]["x"]
        with torch.no_grad(), am.capture(engine, SITE, stop=True) as run:
            engine(x)
        assert_close(run[SITE], by_hand(reference.modules[0], x)[1][SITE])
        assert "module.blocks.1.up" in [row.path for row in am.trace(engine, x)]
        for part in micro_batches(step, dist.get_rank()):
            with am.monitor(engine, "blocks.*"):
                engine.backward(cross_entropy(engine(part["x"]), part["y"]))
            engine.step()
        model = reference.modules[0]
        reference.step(mean_over_micro_batches(step, lambda x, y: cross_entropy(model(x), y)))  # noqa: B023
    reference.assert_same(net)


@both_stages
def test_released_paths(stage):
    """The engine's model is at `module`, in selectors and in results."""
    net, x = Net(), torch.ones(2, runs.WIDTH)
    plain, engine = copy.deepcopy(net), engine_of(net, stage)
    out, sites = by_hand(plain, x, bend)
    site, folder = f"module.{SITE}", "dump"
    blocks = [f"module.blocks.{index}" for index in range(3)]
    with torch.no_grad(), am.edit(engine, {site: bend}), contextlib.ExitStack() as stack:
        run = stack.enter_context(am.capture(engine, site, "module.blocks.2", "module", ""))
        by_class = stack.enter_context(am.capture(engine, "**.<Block>"))
        monitor = stack.enter_context(am.monitor(engine, "module.blocks.*"))
        stack.enter_context(am.dump(engine, folder, "module.blocks.2"))
        am.AccessMixin.set_access_enabled(True)
        engine(x)
    assert list(am.AccessMixin.get_module_registry(engine)) == blocks
    am.AccessMixin.reset_registry(engine)
    expected = {site: sites[SITE], blocks[2]: sites["blocks.2"], "module": out, "": out}
    assert_close(dict(run), expected)
    assert list(by_class) == blocks
    assert_close(by_class["blocks.2"], sites["blocks.2"])
    rms = sites["blocks.2"].square().mean().sqrt().item()
    assert float(monitor.series(blocks[2], "rms")[0]) == pytest.approx(rms, rel=1e-5)
    assert_close(am.load(folder, rank=dist.get_rank())[blocks[2]], sites["blocks.2"])
    assert [row.path for row in am.trace(engine, x)][:3] == ["", "module", "module.embed"]


@pytest.mark.parametrize("place", ["teacher", "child"])
def test_released_terms(place):
    """A teacher's engine has no optimiser, so no head has to be inside it."""
    import deepspeed

    student, own_teacher, x = Net(), Net(1), torch.ones(2, runs.WIDTH)
    teacher, head = deepspeed.initialize(model=Net(1), config=runs.config(3))[0], runs.linear(6)
    if place == "teacher":
        site, source, options = "blocks.0", {"teacher": "module.blocks.1"}, {"teacher": teacher}
        model = student
    else:
        site, source, options = "0.blocks.0", {"site": "1.module.blocks.1", "detach": True}, {}
        model = nn.ModuleList([student, teacher])
        model.forward = lambda x: (student(x), torch.no_grad()(teacher)(x))
    term = am.Term(site, am.losses.Hint(), head=head, inputs=[source])
    _, losses = am.WithAuxLosses(model, {"hint": term}, **options)(x)
    difference = head(by_hand(student, x)[1]["blocks.0"]) - by_hand(own_teacher, x)[1]["blocks.1"]
    assert_close(losses.total, difference.square().mean())


def train(front, steps, direct=False, dtype=torch.float32):
    for step in steps:
        parts = micro_batches(step, dist.get_rank())
        front.aux.begin_step(parts)
        for part in parts:
            out, losses = front(part["x"].to(dtype), **part)
            loss = losses.combine(cross_entropy(out, part["y"]))
            loss.backward() if direct else front.model.backward(loss)
            front.model.step()
        front.aux.after_optimizer_step()


def settings(stage, variant):
    zero = runs.config(stage)["zero_optimization"]
    offload = {"offload_optimizer": {"device": "cpu", "pin_memory": False}}
    return {
        "bf16": {"bf16": {"enabled": True}},
        "autocast to bf16": {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}},
        "defaults": {"zero_optimization": {"stage": stage, "reduce_bucket_size": 100}},
        "leaves": {"zero_optimization": zero | {"leaf_module": {"classes": [BLOCK]}}},
        "offload": {"zero_optimization": zero | offload, "zero_force_ds_cpu_optimizer": False},
    }.get(variant, {})


@pytest.mark.parametrize(
    ("stage", "kind", "variant"),
    [
        *product((0, 1), EAGER, ["plain"]),
        *product(
            STAGES, EAGER, ["plain", "lazy", "recompute", "bf16", "checkpoint", "loss.backward"]
        ),
        *product(STAGES, ["attach"], ["autocast to bf16", "defaults", "offload"]),
        (3, "attach", "leaves"),
        *product([3], EAGER, ["zero.Init"]),
    ],
)
def test_heads(stage, kind, variant):
    """A new head, the model's own modules as a head, and a term whose schedule ends."""
    is_late = variant == "zero.Init"
    run_block = checkpointing("list" if variant == "checkpoint" else "none")
    net = runs.partitioned(Net) if is_late else Net(run_block=run_block)
    probe, brief = nn.LazyLinear(3) if variant == "lazy" else runs.linear(), runs.linear(2)
    options = {"inputs": ["y"], "count": "examples", "recompute": variant == "recompute"}
    ends = {"schedule": am.Schedule(hold=1, decay=1), "skip_when_ended": True}
    terms = {
        "probe": am.Term(SITE, cross_entropy, 0.5, head=probe, **options),
        "exit": am.Term("blocks.0", cross_entropy, 0.3, head=["norm", "out"], **options),
        "output": am.Term("", am.losses.L2(), 0.1),
    }
    if kind == "attach":  # The schedules of the other count micro-batches.
        terms["brief"] = am.Term("blocks.2", am.losses.L2(), head=brief, **ends)
    plain = runs.plain_copy(net, Net())
    front = Front(kind, net, terms, main_count="examples")
    if variant == "lazy":
        torch.manual_seed(0)
        front.aux.materialize(torch.ones(1, 6), aux_inputs={"y": torch.tensor([0])})
    reference = Reference(plain, probe, brief)
    dtype = torch.bfloat16 if variant == "bf16" else torch.float32
    front.model = engine_of(front.module, stage, **settings(stage, variant))
    train(front, range(STEPS), variant == "loss.backward", dtype)
    model, own_probe, own_brief = reference.modules
    for step in range(STEPS):
        x, y = runs.whole_batch(step)
        out, sites = by_hand(model, x)
        loss = cross_entropy(out, y) + 0.5 * cross_entropy(own_probe(sites[SITE]), y)
        loss += 0.3 * cross_entropy(model.out(model.norm(sites["blocks.0"])), y)
        loss += 0.1 * out.square().mean()
        if "brief" in terms and step < 2:
            loss += own_brief(sites["blocks.2"]).square().mean()
        reference.step(loss)
    reference.assert_same(net, probe, brief, tolerance=0.06 if "bf16" in variant else 1e-4)


class Prototypes(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(3, runs.WIDTH)

    def forward(self, x):
        return x @ self.table.weight.T


@eager_fronts
@pytest.mark.parametrize("variant", ["plain", "defaults"])
def test_weights_that_are_read_with_no_call(kind, variant):
    """ZeRO-3 gathers those only if it takes the read to be a part of a forward pass."""
    net = Net()
    layer, table = nn.TransformerEncoderLayer(runs.WIDTH, 2, 4, dropout=0.0), Prototypes()
    reference = Reference(net, layer, table)

    def through_out(model, hidden, y):
        return cross_entropy(hidden @ model.out.weight.T, y)

    options = {"inputs": ["y"], "count": "examples"}
    terms = {
        "attention": am.Term("blocks.0", am.losses.L1(), head=[nn.Unflatten(0, (1, -1)), layer]),
        "table": am.Term(SITE, cross_entropy, head=table, **options),
        "loss": am.Term("blocks.2", functools.partial(through_out, net), **options),
    }
    front = Front(kind, net, terms, main_count="examples")
    front.model = engine_of(front.module, 3, **settings(3, variant))
    train(front, range(STEPS))
    model, own_layer, own_table = reference.modules
    for step in range(STEPS):
        x, y = runs.whole_batch(step)
        out, sites = by_hand(model, x)
        loss = cross_entropy(out, y) + own_layer(sites["blocks.0"][None]).abs().mean()
        loss += cross_entropy(own_table(sites[SITE]), y) + through_out(model, sites["blocks.2"], y)
        reference.step(loss)
    reference.assert_same(net, layer, table)


@both_stages
@eager_fronts
def test_share(stage, kind):
    """The term trains nothing in the first step, which gives the weight for the second."""
    net, probe = Net(), runs.linear()
    reference = Reference(net, probe)
    term = am.Term("blocks.1", am.losses.L2(), head=["norm", probe], gradient_share=0.2)
    front = Front(kind, net, {"l2": term}, lambda m: engine_of(m, stage), main_count="examples")
    train(front, range(2))
    (model, own_probe), weight = reference.modules, 0.0
    for step in range(2):
        x, y = runs.whole_batch(step)
        out, sites = by_hand(model, x)
        site = sites["blocks.1"]
        main, own = cross_entropy(out, y), own_probe(model.norm(site)).square().mean()
        norms = [
            torch.autograd.grad(loss, site, retain_graph=True)[0].norm() for loss in (main, own)
        ]
        reference.step(main + weight * own)
        weight = 0.2 * norms[0] / norms[1]
    reference.assert_same(net, probe)


@eager_fronts
@pytest.mark.parametrize(
    ("stage", "variant"),
    [*product(STAGES, ["frozen", "ema", "engine"]), (3, "zero.Init"), (3, "ema,zero.Init")],
)
def test_teachers(stage, kind, variant):
    import deepspeed

    is_average = variant.startswith("ema")
    net = runs.partitioned(Net) if variant == "ema,zero.Init" else Net()
    model = runs.partitioned(lambda: Net(1)) if variant == "zero.Init" else Net(1)
    own_teacher = runs.plain_copy(net if is_average else model, Net()).requires_grad_(False)
    if variant == "engine":
        model = deepspeed.initialize(model=model, config=runs.config(3))[0]
    probe = runs.linear(runs.WIDTH)
    reference = Reference(runs.plain_copy(net, Net()), probe)
    hint = am.Term("blocks.0", am.losses.Hint(), head=probe, inputs=[{"teacher": SITE}])
    lens = [{"teacher": "norm"}, {"teacher": "out"}]
    terms = {"hint": hint}
    terms["lens"] = am.Term("blocks.1", cross_entropy, head=lens, inputs=["y"], count="examples")
    options = {"teacher": am.Teacher(ema=0.5) if is_average else model, "main_count": "examples"}
    front = Front(kind, net, terms, lambda module: engine_of(module, stage), **options)
    train(front, range(STEPS))
    student, own_probe = reference.modules
    for step in range(STEPS):
        x, y = runs.whole_batch(step)
        out, sites = by_hand(student, x)
        hint = (own_probe(sites["blocks.0"]) - by_hand(own_teacher, x)[1][SITE]).square().mean()
        lens = cross_entropy(own_teacher.out(own_teacher.norm(sites["blocks.1"])), y)
        reference.step(cross_entropy(out, y) + hint + lens)
        for average, new in zip(own_teacher.parameters(), student.parameters(), strict=True):
            average.lerp_(new.detach(), 0.5 * is_average)
    reference.assert_same(net, probe)
    assert_close(runs.values(front.aux.teacher), runs.values(own_teacher))


@both_stages
@eager_fronts
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_resuming(stage, kind, precision):
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    folder, dtype = "saved", getattr(torch, precision)

    def hint(head):
        options = {"gradient_share": 0.5, "schedule": am.Schedule(warmup=6)}
        return am.Term(SITE, am.losses.Hint(), head=head, inputs=[{"teacher": SITE}], **options)

    def start(seed):
        net = Net(seed)
        term = hint(nn.Linear(runs.WIDTH, runs.WIDTH))
        front = Front(kind, net, {"hint": term}, teacher=am.Teacher(ema=0.5))
        optimizer = torch.optim.Adam(front.module.to(dtype).parameters(), lr=0.01)
        front.model = engine_of(
            front.module, stage, optimizer, bf16={"enabled": precision == "bfloat16"}
        )
        return front

    first = start(0)
    train(first, range(3), dtype=dtype)
    first.model.save_checkpoint(folder)
    if kind == "attach":
        dist.barrier()
        plain = Net(3)
        head = runs.linear(runs.WIDTH)
        am.attach(plain, {"hint": hint(head)}, am.Teacher(ema=0.5))
        exported = get_fp32_state_dict_from_zero_checkpoint(folder)
        if stage == 3:  # There the export has only the first rank's part of the average.
            with pytest.raises(am.AccessError, match="drop the keys that contain 'teacher:'"):
                plain.load_state_dict(exported)
            exported = {key: each for key, each in exported.items() if "teacher:" not in key}
        plain.load_state_dict(exported, strict=stage != 3)
        trained = runs.values(first.module, first.aux.terms)
        assert_close(runs.values(plain.to(dtype), head), trained, rtol=0, atol=0)
    train(first, range(3, 5), dtype=dtype)
    second = start(1)
    second.model.load_checkpoint(folder)
    train(second, range(3, 5), dtype=dtype)
    now, expected = (
        runs.values(each.module, each.aux.terms, each.aux.teacher) for each in (second, first)
    )
    assert_close(now, expected, rtol=0, atol=0)


@both_stages
@pytest.mark.parametrize("variant", ["plain", "defaults", "offload"])
def test_loading_heads_into_a_running_engine(stage, variant):
    """The optimiser's own copy of the heads must not put the old ones back."""
    net, saved = Net(), runs.linear()
    reference = Reference(net, saved)
    term = functools.partial(am.Term, SITE, cross_entropy, inputs=["y"], count="examples")
    state = copy.deepcopy(am.attach(Net(), {"probe": term(head=saved)}).state_dict())
    head = nn.Linear(runs.WIDTH, 3)
    terms = {"probe": term(head=head)}
    front = Front("attach", net, terms, main_count="examples")
    front.model = engine_of(net, stage, **settings(stage, variant))
    front.aux.load_state_dict(state)
    train(front, [0])
    x, y = runs.whole_batch(0)
    out, sites = by_hand(reference.modules[0], x)
    reference.step(cross_entropy(out, y) + cross_entropy(reference.modules[1](sites[SITE]), y))
    reference.assert_same(net, head)


@pytest.mark.parametrize("stage", [0, 2, 3])
@eager_fronts
def test_heads_outside_the_engine(stage, kind):
    def terms(**options):
        return {"l2": am.Term(SITE, am.losses.L2(), head=runs.linear(), **options)}

    x, net = torch.ones(1, runs.WIDTH), Net()
    engine = engine_of(net, stage)
    with pytest.raises(am.AccessError, match=r"under deepspeed.initialize but 'terms.l2.head"):
        Front(kind, engine, terms())
    if stage or kind == "attach":
        with pytest.raises(am.AccessError, match=r"deepspeed.initialize"):
            Front(kind, net, terms(), lambda model: engine if model is net else model)(x)
    if stage:
        net = Net()
        optimizer = torch.optim.SGD(net.parameters(), lr=1.0)
        with pytest.raises(am.AccessError, match=r"ZeRO trains the model but not 'terms.l2.head"):
            Front(kind, net, terms(), lambda model: engine_of(model, stage, optimizer))(x)


class Sometimes(nn.Module, am.AccessMixin):
    offers = True

    def forward(self, x):
        return self.register_accessible_tensor("logits", x) if self.offers else x


@both_stages
@eager_fronts
def test_an_optional_head(stage, kind):
    """It trains while the ranks fire alike, and all of them raise once they don't."""
    net, probe = nn.Sequential(Net(), Sometimes()), nn.Linear(3, 3)
    reference = Reference(net[0], probe)
    term = am.Term("1/logits", am.losses.L2(), head=probe, optional=True, count="examples")
    front = Front(kind, net, {"l2": term}, lambda m: engine_of(m, stage), main_count="examples")
    model, own_probe = reference.modules
    for step, offers in enumerate([True, True, False, True, True]):
        net[1].offers = offers
        train(front, [step])
        x, y = runs.whole_batch(step)
        out = model(x)
        reference.step(cross_entropy(out, y) + offers * own_probe(out).square().mean())
    reference.assert_same(net, probe)
    net[1].offers = dist.get_rank() == 0
    with pytest.raises(am.AccessError, match="'l2' is optional, and its sites have fired on some"):
        train(front, [5])


def test_an_optional_head_in_a_compiled_wrapper():
    term = am.Term("1/logits", am.losses.L2(), head=nn.Linear(3, 3), optional=True)
    model = am.WithAuxLosses(nn.Sequential(Net(), Sometimes()), {"l2": term})
    model.compile(backend="eager")
    engine = engine_of(model, 2)
    with pytest.raises(am.AccessError, match="Compile the model, and not"):
        engine(torch.ones(2, runs.WIDTH))


def test_a_partitioned_teacher_whose_layer_uses_its_childs_weights():
    def build():
        return nn.Sequential(nn.TransformerEncoderLayer(runs.WIDTH, 2, 8, dropout=0.0))

    teacher, student, x = runs.partitioned(build), build(), torch.randn(3, 2, runs.WIDTH)
    plain = runs.plain_copy(teacher, build()).eval()
    term = am.Term("0", am.losses.Hint(), inputs=[{"teacher": "0"}])
    _, losses = am.WithAuxLosses(student, {"hint": term}, teacher=teacher)(x)
    assert_close(losses.total, (student(x) - plain(x)).square().mean())
    assert all(parameter.numel() == 0 for parameter in teacher.parameters())


def test_a_linear_function_site():
    """ZeRO-3 puts a function of its own in the place of `F.linear`."""
    engine = engine_of(Net(), 3)
    with pytest.raises(am.AccessError, match="embed@linear"), am.capture(engine, "embed@linear"):
        engine(torch.ones(1, runs.WIDTH))


def test_what_cannot_be_copied():
    net, hint = runs.partitioned(Net), {"l2": am.Term(SITE, am.losses.L2())}
    with pytest.raises(am.AccessError, match="per_site can't copy"):
        am.attach(net, {"exits": am.Term("blocks.*", torch.sum, head=net.out, per_site=True)})
    with pytest.raises(am.AccessError, match="before you shard"):
        am.attach(engine_of(net, 3), hint, am.Teacher(ema=0.5))


def test_deepcompile():
    engine = engine_of(Net(), 2, compile={"deepcompile": True})
    with am.capture(engine, SITE) as run:
        engine(torch.ones(1, runs.WIDTH))
    with pytest.raises(am.AccessError, match="DeepCompile"):
        run[SITE].sum().backward()


@pytest.mark.parametrize("is_compiled", [False, True])
def test_fairscale_checkpoint(is_compiled):
    from fairscale.nn import checkpoint_wrapper

    net = Net()
    if is_compiled:
        net.blocks[1] = torch.compile(net.blocks[1], backend="aot_eager", fullgraph=True)
    net.blocks[1] = checkpoint_wrapper(nn.Sequential(net.blocks[1]))
    site = "blocks.1.0/hidden"
    for scope in (am.capture(net, site), am.edit(net, {site: bend})):
        with pytest.raises(am.AccessError, match="custom autograd function"), scope:
            net(torch.ones(1, runs.WIDTH))


def test_fairscale_fsdp():
    from fairscale.nn import FullyShardedDataParallel

    net = Net()
    groups = {"process_group_reduce_scatter": dist.group.WORLD}
    sharded = FullyShardedDataParallel(net, compute_device=torch.device("cpu"), **groups)
    with pytest.MonkeyPatch.context() as patch:  # It asks for CUDA's streams on any device.
        patch.setattr(torch.cuda, "current_stream", lambda *_: torch.cpu.current_stream())
        patch.setattr(torch.cuda, "stream", lambda _: contextlib.nullcontext())
        patch.setattr(torch.Tensor, "record_stream", lambda *_: None)
        sharded._streams = collections.defaultdict(torch.cpu.current_stream)
        sharded._setup_streams = lambda: None
        with am.capture(net, SITE) as run:
            sharded(torch.ones(1, runs.WIDTH))
        with pytest.raises(am.AccessError, match="under the first"):
            run[SITE].sum().backward()
