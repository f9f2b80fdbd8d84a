"""Pipelines on two ranks, against one process with a model that returns its intermediates."""

import copy

import pytest
import torch
import torch.distributed as dist
from support.helpers import OLD_TORCH, skip_on_old_torch
from support.pipeline_model import CLASSES, LAYERS, WIDTH, Model, mean_square, token_loss
from support.ranks import on_ranks
from torch import nn
from torch.distributed import pipelining
from torch.testing import assert_close

import accessmix as am
from accessmix.integrations.pipelining import CarryAuxLosses, pop_logs, with_aux_loss

MICRO_BATCHES = 4
# The stages of each of the two ranks.
SCHEDULES = {
    "ScheduleGPipe": [[0], [1]],
    "Schedule1F1B": [[0], [1]],
    "ScheduleInterleaved1F1B": [[0, 2], [1, 3]],
    "ScheduleInterleavedZeroBubble": [[0, 2], [1, 3]],
    "ScheduleZBVZeroBubble": [[0, 3], [1, 2]],
}

if OLD_TORCH:  # There a rank sends to itself, which gloo can't do.
    del SCHEDULES["ScheduleZBVZeroBubble"]


def skip_the_greeting():
    """torch 2.9 sends more bytes between stages than are awaited, as only NCCL allows."""
    pipelining.PipelineStage._get_init_p2p_neighbors_ops = lambda stage: []


pytestmark = on_ranks(2, setup=skip_the_greeting if OLD_TORCH else None)
all_schedules = pytest.mark.parametrize("schedule", SCHEDULES)


class Run:
    """One model and one batch, alike on both ranks, and this rank's parts of the model."""

    def __init__(self, schedule):
        torch.manual_seed(0)
        self.schedule, self.model = schedule, Model()
        self.x, self.y = torch.randint(11, (8, 3)), torch.randint(CLASSES, (8, 3))
        self.count = sum(map(len, SCHEDULES[schedule]))
        self.parts = {index: self._part(index) for index in SCHEDULES[schedule][dist.get_rank()]}

    def _part(self, index):
        part, each = copy.deepcopy(self.model), LAYERS // self.count
        part.embed = part.embed if index == 0 else None
        part.out = part.out if index == self.count - 1 else None
        for name in list(part.layers):
            if int(name) // each != index:
                del part.layers[name]
        return part

    def carry(self, terms, **options):
        return {
            index: CarryAuxLosses(part, terms, first=index == 0, whole=self.model, **options)
            for index, part in self.parts.items()
        }

    def build(self, modules, loss_fn):
        cpu = torch.device("cpu")
        self.stages = [pipelining.PipelineStage(m, i, self.count, cpu) for i, m in modules.items()]
        stages = self.stages if self.count > 2 else self.stages[0]
        self.runner = getattr(pipelining, self.schedule)(stages, MICRO_BATCHES, loss_fn=loss_fn)

    def step(self, method="step", **kwargs):
        """The mean of the micro-batches' losses, on the rank that has them."""
        args, losses = [self.x] if 0 in self.parts else [], []
        getattr(self.runner, method)(*args, target=self.y, losses=losses, **kwargs)
        return torch.stack(losses).mean() if losses else None

    def micro_batches(self):
        return list(zip(self.x.chunk(MICRO_BATCHES), self.y.chunk(MICRO_BATCHES), strict=True))

    def check_gradients(self):
        expected = dict(self.model.named_parameters())
        for part in self.parts.values():
            for name, parameter in part.named_parameters():
                assert_close(parameter.grad, expected[name].grad, msg=lambda m, n=name: f"{n}: {m}")

    def zero_grad(self):
        for module in (self.model, *(stage.submod for stage in self.stages)):
            module.zero_grad()


def check_terms(schedule, checkpoints=False, scale=1.0, backend=None):
    """Heads, a mean over all stages, a share of the main loss's weight, and a schedule."""
    run = Run(schedule)
    head, own_heads = nn.Linear(WIDTH, CLASSES), [1, 2]
    heads = {index: copy.deepcopy(head) for index in own_heads}
    exits = {"head": head, "per_site": True, "inputs": ["labels"], "takes_from_main": True}
    modules = run.carry(
        {
            "small": am.Term("layers.*.up", am.losses.L2(), 0.3, schedule={"warmup": 4}),
            "exits": am.Term("layers.{1,2}", token_loss, weight=[0.2, 0.6], **exits),
            "last": am.Term("layers.-1", token_loss, 0.1, head="out", inputs=["labels"]),
        }
    )
    for part in run.parts.values():
        part.checkpoints = checkpoints
    combined = with_aux_loss(token_loss)
    staged = modules
    if backend:
        staged = {i: torch.compile(m, backend=backend, fullgraph=True) for i, m in modules.items()}
    run.build(staged, lambda output, target: scale * combined(output, target))
    for step in range(2):
        run.zero_grad()
        loss = run.step(aux_inputs={"labels": run.y})
        logits, ups, outputs = run.model.by_hand(run.x)
        early = [token_loss(heads[index](outputs[index]), run.y) for index in heads]
        main, warm = token_loss(logits, run.y), float(am.Schedule(warmup=4)(torch.tensor(step)))
        total = 0.6 * main + 0.3 * warm * mean_square(ups) + 0.1 * main
        expected = scale * (total + (0.2 * early[0] + 0.6 * early[1]) / 2)
        for each in heads.values():
            each.zero_grad()
        expected.backward()
        run.check_gradients()
        found = 0
        for module in modules.values():
            for name, parameter in module.terms.named_parameters():
                index = int(name.split(".")[2][-1])
                assert_close(parameter.grad, getattr(heads[index], name.split(".")[-1]).grad)
                found += 1
            module.after_optimizer_step()
        layers = [int(name) for part in run.parts.values() for name in part.layers]
        assert found == 2 * len(heads.keys() & layers)
        if loss is not None:
            assert_close(loss, expected)
        values = {"aux/small": mean_square(ups), "aux/exits": sum(early) / 2, "aux/last": main}
        values |= {f"aux/exits/layers.{n}": each for n, each in enumerate(early, 1)}
        values |= {f"aux/small/layers.{n}.up": mean_square([each]) for n, each in enumerate(ups)}
        logs = {key: torch.tensor(value) for key, value in pop_logs(run.stages).items()}
        assert_close(logs, values)


@all_schedules
def test_terms(schedule):
    check_terms(schedule)


@all_schedules
def test_terms_with_checkpoints_and_a_scaled_loss(schedule):
    check_terms(schedule, checkpoints=True, scale=64.0)


def test_terms_in_compiled_stages():
    skip_on_old_torch()
    check_terms("Schedule1F1B", checkpoints=True, scale=64.0, backend="aot_eager")


@all_schedules
def test_counted(schedule):
    """Micro-batches with different numbers of labels give the loss of the whole batch."""
    run = Run(schedule)
    run.y[:3, 1:] = -100
    head = nn.Linear(WIDTH, CLASSES)
    term = am.Term("layers.0", am.losses.DeepSupervision(), 0.5, head=head, inputs=["labels"])
    reference = copy.deepcopy(head)
    modules = run.carry({"exit": term}, main_count=lambda batch: (batch["labels"] != -100).sum())
    run.build(modules, with_aux_loss(token_loss))
    for module in modules.values():
        module.begin_step([{"labels": y} for _, y in run.micro_batches()])
    run.step(aux_inputs={"labels": run.y})
    logits, _, outputs = run.model.by_hand(run.x)
    early = token_loss(reference(outputs[0]), run.y)
    (token_loss(logits, run.y) + 0.5 * early).backward()
    run.check_gradients()
    for module in modules.values():
        module.after_optimizer_step()  # It raises if it has counted a fifth micro-batch.
    assert_close(torch.tensor(pop_logs(run.stages)["aux/exit"]), early)


@all_schedules
def test_measured(schedule):
    """The gradient of a term beside the rest, and a teacher that follows one stage alone."""
    run = Run(schedule)
    modules = run.carry({"small": am.Term("layers.3.up", am.losses.L2())}, measure_gradients=True)
    if 0 in modules:
        modules[0].teacher = am.Teacher(run.parts[0], ema=0.5)
    run.build(modules, with_aux_loss(token_loss))
    run.step()
    logits, ups, _ = run.model.by_hand(run.x)
    (own,) = torch.autograd.grad(mean_square(ups[3:]), ups[3], retain_graph=True)
    (rest,) = torch.autograd.grad(token_loss(logits, run.y), ups[3])
    for index, module in modules.items():
        if index == run.count - 1:
            ratio = module.gradient_stats()["small"].ratio
            assert_close(torch.tensor(ratio), own.norm() / rest.norm())
        module.after_optimizer_step()


# torch's `eval` fails under the schedule that is left out, whatever the stages are.
@pytest.mark.parametrize("schedule", [each for each in SCHEDULES if "ZBV" not in each])
def test_evaluation(schedule):
    run = Run(schedule)
    modules = run.carry({"small": am.Term("layers.*.up", am.losses.L2(), weight=0.3)})
    run.build({i: module.eval() for i, module in modules.items()}, with_aux_loss(token_loss))
    with torch.no_grad():
        loss = run.step("eval")
        logits, ups, _ = run.model.by_hand(run.x)
    if loss is not None:
        assert_close(loss, token_loss(logits, run.y) + 0.3 * mean_square(ups))
    assert_close(torch.tensor(pop_logs(run.stages)["eval_aux/small"]), mean_square(ups))


@all_schedules
@pytest.mark.parametrize("checkpoints", [False, True])
def test_watched(schedule, checkpoints, tmp_path):
    """A monitor, a dump and a capture on plain stages see each micro-batch once."""
    run = Run(schedule)
    part = run.parts[max(run.parts)]
    part.checkpoints = checkpoints
    layer = int(next(iter(part.layers)))
    site, folder = f"layers.{layer}.up", tmp_path / "dump"
    run.build(run.parts, token_loss)
    with (
        am.monitor(part, site) as monitor,
        am.dump(part, folder, site),
        am.capture(part, site, grad=True) as capture,
        am.capture(part, site, calls=0) as first,
    ):
        run.step()
    values, gradients = [], []
    for x, y in run.micro_batches():
        logits, ups, _ = run.model.by_hand(x)
        values.append(ups[layer])
        gradients += torch.autograd.grad(token_loss(logits, y), ups[layer])
    assert monitor.steps(site) == list(range(MICRO_BATCHES))
    assert_close(monitor.series(site, "norm"), torch.stack([each.norm() for each in values]))
    norms = torch.stack([each.norm() for each in gradients])
    assert_close(monitor.series(site, "norm", grad=True), norms)
    assert_close(capture.calls(site), values)
    assert_close(capture.grad.calls(site), gradients)
    assert_close(first[site], values[0])
    dist.barrier()
    assert_close(am.load(folder).calls(site), values)


@all_schedules
def test_edited(schedule):
    """An edit of a gradient is applied once, for the weights too."""
    run = Run(schedule)
    run.build(run.parts, token_loss)
    part = next((part for part in run.parts.values() if "3" in part.layers), None)
    if part is None:
        run.step()
    else:
        with am.edit(part, {"layers.3.up": lambda gradient: 3 * gradient}, grad=True):
            run.step()

    def tripled(up, index):
        return 3 * up - 2 * up.detach() if index == 3 else up

    token_loss(run.model.by_hand(run.x, tripled)[0], run.y).backward()
    run.check_gradients()


@all_schedules
def test_loss_from_a_capture(schedule):
    """The loss function reads a capture, also while the schedule infers shapes."""
    run = Run(schedule)
    last = run.parts.get(run.count - 1)
    capture = am.capture(last or Model(), "layers.3.up", strict=False)

    def loss_fn(logits, target):
        return token_loss(logits, target) + mean_square(capture.calls("layers.3.up")[-1:])

    run.build(run.parts, loss_fn)
    with capture:
        run.step()
    logits, ups, _ = run.model.by_hand(run.x)
    (token_loss(logits, run.y) + mean_square(ups[3:])).backward()
    run.check_gradients()


class Registering(nn.Module, am.AccessMixin):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.register_accessible_tensor("output", self.layer(x))


@all_schedules
def test_registered(schedule):
    """The loss function reads the registry, which in the end holds the micro-batches alone."""
    run = Run(schedule)
    part = run.parts[max(run.parts)]
    name = list(part.layers)[-1]
    layer = part.layers[name] = Registering(part.layers[name])

    def stored():
        return am.AccessMixin.get_module_registry(layer)[""]["output"]

    run.build(run.parts, lambda *args: token_loss(*args) + mean_square(stored()[-1:]))
    am.configure({"enabled": True})
    try:
        run.step()
        expected = [run.model.by_hand(x)[2][int(name)] for x, _ in run.micro_batches()]
        assert_close(stored(), expected)
    finally:
        layer.reset_registry()


@all_schedules
def test_frozen_front(schedule):
    """The stage after the frozen ones gets no input that needs a gradient, but for the total."""
    run = Run(schedule)
    for model in (run.model, *run.parts.values()):
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(not name.startswith(("embed", "layers.0", "layers.1")))
    modules = run.carry({"small": am.Term("layers.2.up", am.losses.L2())}, measure_gradients=True)
    run.build(modules, with_aux_loss(token_loss))
    run.step()
    logits, ups, _ = run.model.by_hand(run.x)
    main, term = token_loss(logits, run.y), mean_square(ups[2:3])
    own, rest = (torch.autograd.grad(loss, ups[2], retain_graph=True)[0] for loss in (term, main))
    (main + term).backward()
    run.check_gradients()
    for module in modules.values():
        if "2" in module.net.layers:
            ratio = module.gradient_stats()["small"].ratio
            assert_close(torch.tensor(ratio), own.norm() / rest.norm())


@pytest.mark.parametrize("schedule", ["Schedule1F1B", "ScheduleInterleavedZeroBubble"])
def test_mixed_precision(schedule):
    """FSDP casts a stage's inputs. In float16, the total and its gradient would both overflow."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    run, scale = Run(schedule), 2.0**17
    terms = {
        "small": am.Term("layers.0.up", am.losses.L2(), 0.01, takes_from_main=True),
        "large": am.Term("layers.0.up", lambda up: 0 * up.float().sum() + 70001, 1.0),
    }
    modules = run.carry(terms)
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("stages", "replicas"))["replicas"]
    for module in modules.values():
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.half, torch.float))
    combined = with_aux_loss(lambda logits, y: 0.01 * token_loss(logits.float(), y))
    run.build(modules, lambda output, target: scale * combined(output, target))
    loss = run.step()
    logits, ups, _ = run.model.by_hand(run.x)
    expected = scale * (0.0099 * token_loss(logits, run.y) + 0.01 * mean_square(ups[:1]) + 70001)
    expected.backward()
    if loss is not None:
        assert_close(loss, expected)
    references = dict(run.model.named_parameters())
    for part in run.parts.values():
        for name, parameter in part.named_parameters():
            reference = references[name].grad
            assert (parameter.grad.to_local() - reference).norm() < 0.01 * reference.norm(), name


def test_traced():
    """The stages come from torch's tracer."""
    run, rank = Run("Schedule1F1B"), dist.get_rank()
    cuts = {"layers.2": pipelining.SplitPoint.BEGINNING}
    pipe = pipelining.pipeline(copy.deepcopy(run.model), (run.x[:2],), split_spec=cuts)
    run.parts = {rank: pipe.get_stage_module(rank)}
    run.build(run.carry({"small": am.Term("layers.*", am.losses.L2())}), with_aux_loss(token_loss))
    run.step()
    logits, _, outputs = run.model.by_hand(run.x)
    (token_loss(logits, run.y) + mean_square(outputs)).backward()
    run.check_gradients()


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_replicas(kind):
    """A pipeline of one stage with two replicas, each on a half of the batch."""
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    model, head, rank = Model(), nn.Linear(WIDTH, CLASSES), dist.get_rank()
    x, y = torch.randint(11, (8, 3)), torch.randint(CLASSES, (8, 3))
    y[:3, 1:] = -100
    own_x, own_y = x.chunk(2)[rank], y.chunk(2)[rank]
    loss = am.losses.DeepSupervision()
    term = am.Term("layers.1", loss, 0.5, head=copy.deepcopy(head), inputs=["labels"])
    options = {"main_count": lambda batch: (batch["labels"] != -100).sum(), "first": True}
    module = CarryAuxLosses(copy.deepcopy(model), {"exit": term}, group=dist.group.WORLD, **options)
    wrapped = fully_shard(module) if kind == "fsdp" else nn.parallel.DistributedDataParallel(module)
    alone = [dist.new_group([each]) for each in range(2)][rank]
    stage = pipelining.PipelineStage(wrapped, 0, 1, torch.device("cpu"), group=alone)
    schedule = pipelining.ScheduleGPipe(stage, 2, loss_fn=with_aux_loss(token_loss))
    module.begin_step([{"labels": labels} for labels in own_y.chunk(2)])
    schedule.step(own_x, target=own_y, aux_inputs={"labels": own_y})
    module.after_optimizer_step()
    logits, _, outputs = model.by_hand(x)
    early = token_loss(head(outputs[1]), y)
    (token_loss(logits, y) + 0.5 * early).backward()
    expected = [*model.parameters(), *head.parameters()]
    for parameter, reference in zip(module.parameters(), expected, strict=True):
        gradient = parameter.grad.full_tensor() if kind == "fsdp" else parameter.grad
        assert_close(gradient, reference.grad)
    assert_close(torch.tensor(pop_logs(stage)["aux/exit"]), early)
