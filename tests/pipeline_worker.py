"""Pipelines on two ranks, against one process with a model that returns its intermediates.

Each rank writes `<case>: ok`, or the error, to a JSON file in the folder that is given.
"""

import copy
import datetime
import json
import sys
import traceback
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from support.helpers import OLD_TORCH
from torch import nn
from torch.distributed import pipelining
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import accessmix as am
from accessmix.integrations.pipelining import CarryAuxLosses, pop_logs, with_aux_loss

WIDTH, CLASSES, LAYERS, MICRO_BATCHES = 8, 5, 4, 4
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


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Model(nn.Module):
    """A stage is a copy from which the other stages' modules are deleted, as in torchtitan."""

    checkpoints = False

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, WIDTH)
        self.layers = nn.ModuleDict({str(index): Block() for index in range(LAYERS)})
        self.out = nn.Linear(WIDTH, CLASSES)

    def forward(self, x):
        x = x if self.embed is None else self.embed(x)
        for layer in self.layers.values():
            x = checkpoint(layer, x, use_reentrant=False) if self.checkpoints else layer(x)
        return x if self.out is None else self.out(x)

    def by_hand(self, ids, edit=lambda up, index: up):
        """The logits, and each layer's `up` and output."""
        x, ups, outputs = self.embed(ids), [], []
        for index, layer in enumerate(self.layers.values()):
            ups.append(edit(layer.up(x), index))
            outputs.append(x := x + layer.down(ups[-1].tanh()))
        return self.out(x), ups, outputs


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


def token_loss(logits, target):
    return F.cross_entropy(logits.flatten(0, 1), target.flatten())


def mean_square(tensors):
    return sum(tensor.square().mean() for tensor in tensors) / len(tensors)


def terms(schedule, checkpoints=False, scale=1.0, backend=None):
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
        logs = {key: torch.tensor(value) for key, value in pop_logs(run.stages).items()}
        assert_close(logs, values)


def counted(schedule):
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


def measured(schedule):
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


def evaluation(schedule):
    run = Run(schedule)
    modules = run.carry({"small": am.Term("layers.*.up", am.losses.L2(), weight=0.3)})
    run.build({i: module.eval() for i, module in modules.items()}, with_aux_loss(token_loss))
    with torch.no_grad():
        loss = run.step("eval")
        logits, ups, _ = run.model.by_hand(run.x)
    if loss is not None:
        assert_close(loss, token_loss(logits, run.y) + 0.3 * mean_square(ups))
    assert_close(torch.tensor(pop_logs(run.stages)["eval_aux/small"]), mean_square(ups))


def watched(schedule, checkpoints=False):
    """A monitor, a dump and a capture on plain stages see each micro-batch once."""
    run = Run(schedule)
    part = run.parts[max(run.parts)]
    part.checkpoints = checkpoints
    layer = int(next(iter(part.layers)))
    site, folder = f"layers.{layer}.up", Path(sys.argv[1], f"{schedule}{checkpoints}")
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


def edited(schedule):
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


def loss_from_a_capture(schedule):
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


def registered(schedule):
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


def frozen_front(schedule):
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


def mixed_precision(schedule):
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


def traced():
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


def replicas(kind):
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


def cases():
    found = {}
    for schedule in SCHEDULES:
        name = schedule.removeprefix("Schedule")
        for case in (terms, counted, measured, evaluation, watched, edited, loss_from_a_capture):
            found[f"{name}, {case.__name__}"] = (case, schedule)
        found[f"{name}, terms, checkpoints and a scaled loss"] = (terms, schedule, True, 64.0)
        found[f"{name}, watched, checkpoints"] = (watched, schedule, True)
        found[f"{name}, registered"] = (registered, schedule)
        found[f"{name}, frozen front"] = (frozen_front, schedule)
    for schedule in ("Schedule1F1B", "ScheduleInterleavedZeroBubble"):
        found[f"{schedule.removeprefix('Schedule')}, mixed precision"] = (mixed_precision, schedule)
    found["1F1B, traced"] = (traced,)
    # torch's `eval` fails there, whatever the stages are.
    found.pop("ZBVZeroBubble, evaluation", None)
    if not OLD_TORCH:
        found["1F1B, terms, compiled"] = (terms, "Schedule1F1B", True, 64.0, "aot_eager")
    return found | {f"replicas, {kind}": (replicas, kind) for kind in ("ddp", "fsdp")}


def main():
    if OLD_TORCH:  # Its greeting between stages sends more bytes than are awaited, as NCCL allows.
        pipelining.PipelineStage._get_init_p2p_neighbors_ops = lambda stage: []
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=120))
    results = {}
    path = Path(sys.argv[1], f"rank{dist.get_rank()}.json")
    for name, (case, *arguments) in cases().items():
        if len(sys.argv) > 2 and sys.argv[2] not in name:
            continue
        try:
            case(*arguments)
            results[name] = "ok"
        except Exception:
            results[name] = traceback.format_exc()
            raise  # The other rank may be waiting in a collective.
        finally:
            path.write_text(json.dumps(results))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
