"""Each feature under each way of training, against the eager model written by hand."""

import contextlib
import copy
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import accessmix as am
from support.attention_net import FUNCTION_SITES, attention_by_hand, attention_net
from support.helpers import WIDTH, Net, batch, by_hand, gradients, in_thread, scale_gradient

# A block's output, a registered name, an output that is then changed in place, and an input.
SITES = ("blocks.0", "blocks.1/hidden", "blocks.1.up", "blocks.1.up:input")
FEATURES = ("capture", "gradient capture", "edit", "gradient edit", "WithAuxLosses", "flag")


@dataclass
class Setup:
    wrap: callable = lambda model, net: model  # Gets the trained module and the Net inside it.
    reentrant: bool | None = None
    reentrant_inside: bool | None = None  # For a checkpoint inside a block with function sites.
    autocast: bool = False
    side: bool = False
    main: float = 1.0  # 0 leaves the main loss out of the graph.
    accumulate: bool = False
    depth: int = 3
    sites: tuple = SITES
    refusal: str | None = None  # What the error has to say, if the setup is expected to be refused.
    timings: tuple = ("after", "inside", "thread")
    tolerance: dict = field(default_factory=lambda: {"rtol": 1e-4, "atol": 1e-5})


def function_sites(*args, **options):
    return Setup(*args, depth=2, sites=FUNCTION_SITES, **options)


def compile_whole(backend="aot_eager"):
    return lambda model, net: torch.compile(model, backend=backend, fullgraph=True)


def compile_blocks(model, net):
    for index, block in enumerate(net.blocks):
        net.blocks[index] = torch.compile(block, backend="aot_eager", fullgraph=True)
    return model


def compile_blocks_in_place(model, net):
    for block in net.blocks:
        block.compile(backend="aot_eager", fullgraph=True)
    return model


def ddp(**options):
    return lambda model, net: DistributedDataParallel(model, **options)


def fsdp(model, net):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for block in net.blocks:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def then(*wraps):
    def wrap(model, net):
        for step in wraps:
            model = step(model, net)
        return model

    return wrap


def penalty(tensor):
    return tensor.float().square().mean()


def bend(tensor):
    return (tensor * 1.5).tanh()


def halve(gradient):
    return gradient / 2


class Trial:
    """One feature under one setup. `step` trains both models on a batch and compares them."""

    def __init__(self, feature, setup, rank=0, ranks=1):
        torch.manual_seed(0)
        self.feature, self.setup, self.rank, self.ranks = feature, setup, rank, ranks
        self.net, self.by_hand = Net(setup.depth, setup.side, setup.reentrant), by_hand
        if setup.sites is FUNCTION_SITES:
            self.net = attention_net(setup.depth, setup.reentrant, setup.reentrant_inside)
            self.by_hand = attention_by_hand
        self.sites = list(setup.sites)
        sides = [f"blocks.{i}/side" for i in range(setup.depth)] if setup.side else []
        if feature == "flag":
            self.sites = [f"blocks.{i}/hidden" for i in range(setup.depth)]
        if feature in ("capture", "WithAuxLosses", "flag"):
            self.sites += sides
        # The weights of attention have a width of their own, so they get a head that takes any.
        self.head = nn.PReLU() if setup.sites is FUNCTION_SITES else nn.Linear(WIDTH, 2)
        self.reference = nn.ModuleList([copy.deepcopy(self.net)])
        self.trained = self.net
        if feature == "WithAuxLosses":
            self.reference.append(copy.deepcopy(self.head))
            term = am.Term(self.sites, penalty, head=self.head, weight=0.5, reduction="sum")
            self.trained = am.WithAuxLosses(self.net, {"deep": term})
        self.model = setup.wrap(self.trained, self.net)

    def precision(self):
        return torch.autocast("cpu", dtype=torch.bfloat16, enabled=self.setup.autocast)

    def total(self, out, extra):
        if extra is None:
            return penalty(out)
        return self.setup.main * penalty(out) + extra if self.setup.main else extra

    def expected(self, x):
        change = {"edit": bend, "gradient edit": scale_gradient(0.5)}.get(self.feature)
        with self.precision():
            edits = change and dict.fromkeys(self.sites, change)
            out, sites = self.by_hand(self.reference[0], x, edits)
            extra = None
            if self.feature == "WithAuxLosses":
                extra = 0.5 * sum(penalty(self.reference[1](sites[s])) for s in self.sites)
            elif not change:
                extra = sum(penalty(sites[s]) for s in self.sites)
        loss = self.total(out, extra)
        (loss * 1024 / self.ranks).backward()
        return loss, [sites[s].grad * self.ranks for s in self.sites]

    def scope(self):
        if "capture" in self.feature:
            return am.capture(self.model, self.sites, grad="gradient" in self.feature)
        if "edit" in self.feature:
            grad = "gradient" in self.feature
            return am.edit(self.model, {tuple(self.sites): halve if grad else bend}, grad=grad)
        return contextlib.nullcontext()

    def actual(self, x, timing):
        with self.scope() as run:
            am.AccessMixin.set_access_enabled(self.feature == "flag")
            with self.precision():
                out, extra = self.model(x), None
            if self.feature == "WithAuxLosses":
                out, extra = out[0], out[1].total
            elif self.feature == "flag":
                registry = am.AccessMixin.get_module_registry(self.model)
                kept = {f"{p}/{n}": calls for p in registry for n, calls in registry[p].items()}
                assert {s: len(kept[s]) for s in kept} == dict.fromkeys(self.sites, 1)
                extra = sum(penalty(kept[s][0]) for s in self.sites)
            elif "capture" in self.feature:
                extra = sum(penalty(run[s]) for s in self.sites)
            loss = self.total(out, extra)
            backward = (loss * 1024).backward  # Scaled, as for half precision.
            if timing == "inside":
                backward()
                if self.feature == "flag":
                    registry = am.AccessMixin.get_module_registry(self.model)
                    assert all(len(c) == 1 for names in registry.values() for c in names.values())
            am.AccessMixin.reset_registry(self.model)
        if timing != "inside":
            in_thread(backward) if timing == "thread" else backward()
        assert am.AccessMixin.get_module_registry(self.model) == {}
        if "capture" in self.feature:
            assert all(len(run.calls(s)) == 1 for s in self.sites)
        return loss, [
            run.grad[s] for s in self.sites
        ] if self.feature == "gradient capture" else None

    def step(self, seed, timing):
        self.trained.zero_grad()
        self.reference.zero_grad()
        tolerance = self.setup.tolerance
        for last in (False, True) if self.setup.accumulate else (True,):
            batches = [batch(100 * seed + 10 * last + rank) for rank in range(self.ranks)]
            loss, at_sites = [self.expected(x) for x in batches][self.rank]
            with contextlib.nullcontext() if last else self.without_sync():
                actual_loss, actual_at_sites = self.actual(batches[self.rank], timing)
            assert_close(actual_loss, loss, **tolerance)
            if actual_at_sites is not None:
                assert_close(
                    [g / 1024 for g in actual_at_sites], [g / 1024 for g in at_sites], **tolerance
                )
        actual, expected = (
            [g / 1024 for g in gradients(m)] for m in (self.trained, self.reference)
        )
        assert any(g.any() for g in expected)
        assert_close(actual, expected, **tolerance)

    @contextlib.contextmanager
    def without_sync(self):
        if hasattr(self.model, "no_sync"):
            with self.model.no_sync():
                yield
        else:
            self.model.set_requires_gradient_sync(False)
            yield
            self.model.set_requires_gradient_sync(True)


def outcome(feature, setup, rank=0, ranks=1, warm_up=True):
    """ "right" or "refused". A wrong number, or an error that isn't the expected one, fails."""
    torch.compiler.reset()
    try:
        trial = Trial(feature, setup, rank, ranks)
        if warm_up and feature != "WithAuxLosses":
            with trial.precision():
                trial.model(batch()).sum().backward()
        for seed, timing in enumerate(setup.timings):
            trial.step(seed, timing)
    except am.AccessError as error:
        if setup.refusal is None or setup.refusal not in str(error):
            raise
        return "refused"
    finally:
        am.AccessMixin.set_access_enabled(False)
    return "right"
