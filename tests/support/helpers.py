"""A small model in two forms: one that uses the library, and a reference written by hand."""

import contextlib
import gc
import inspect
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from omegaconf import DictConfig
from torch import nn
from torch._dynamo.mutation_guard import install_generation_tagging_init
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import accessmix as am

ROOT = Path(__file__).parents[2]
WIDTH = 6
OLD_PYTHON = sys.version_info < (3, 11)
OLD_TORCH = tuple(map(int, torch.__version__.split(".")[:2])) < (2, 13)
QUIET_LIGHTNING = {
    "accelerator": "cpu",
    "devices": 1,
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


class Block(nn.Module, am.AccessMixin):
    def __init__(self, side=False):
        super().__init__()
        self.up = nn.Linear(WIDTH, WIDTH)
        self.act = nn.ReLU(inplace=True)
        self.down = nn.Linear(WIDTH, WIDTH)
        self.side = nn.Linear(WIDTH, WIDTH) if side else None

    def forward(self, x):
        hidden = self.register_accessible_tensor("hidden", self.act(self.up(x)).sin())
        out = x + self.down(hidden).tanh()
        if self.side is not None:
            self.register_accessible_tensor("side", self.side(hidden))
        return out


class Net(nn.Module):
    def __init__(self, depth=3, side=False, reentrant=None):
        super().__init__()
        self.embed = nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(Block(side) for _ in range(depth))
        self.head = nn.Linear(WIDTH, 3)
        self.reentrant = reentrant

    def forward(self, x):
        x = self.embed(x)
        for block in self.blocks:
            if self.reentrant is None:
                x = block(x)
            else:
                x = checkpoint(block, x, use_reentrant=self.reentrant)
        return self.head(x)


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, value):
        return self.function(value)


def by_hand(net, x, edits=None):
    """The output of a `Net` and all its intermediates, with no call to the library."""
    sites = {}

    def at(site, tensor):
        if edits and site in edits:
            tensor = edits[site](tensor)
        sites[site] = tensor = tensor.clone()
        if tensor.requires_grad:
            tensor.retain_grad()
        return tensor

    def linear(layer, x):
        return F.linear(x, layer.weight, layer.bias)

    x = at("embed", linear(net.embed, x))
    for index, block in enumerate(net.blocks):
        path = f"blocks.{index}"
        up = at(f"{path}.up", linear(block.up, at(f"{path}.up:input", x)))
        hidden = at(f"{path}/hidden", at(f"{path}.act", up.relu()).sin())
        x = at(path, x + at(f"{path}.down", linear(block.down, hidden)).tanh())
        if block.side is not None:
            at(f"{path}/side", linear(block.side, hidden))
    return linear(net.head, x), sites


def scale_gradient(factor):
    """By hand: the same value, with its gradient multiplied."""
    return lambda t: t.detach() + factor * (t - t.detach())


def skip_on_old_torch(condition=True):
    """For what the docs list as needing torch 2.13."""
    if OLD_TORCH and condition:
        pytest.skip("needs torch 2.13")


def skip_on_old_python(condition=True):
    if OLD_PYTHON and condition:
        pytest.skip("the trainers need Python 3.11")


def batch(seed=0, size=4):
    return torch.randn(size, 2, WIDTH, generator=torch.Generator().manual_seed(seed))


def gradients(module):
    """Every parameter's gradient, with zeros for none."""
    found = [torch.zeros_like(p) if p.grad is None else p.grad for p in module.parameters()]
    return [g.full_tensor() if hasattr(g, "full_tensor") else g for g in found]


def assert_same_gradients(module, reference, **tolerance):
    expected = gradients(reference)
    assert any(g.any() for g in expected)
    assert_close(gradients(module), expected, **tolerance)


def in_thread(function):
    results = []

    def run():
        try:
            results.append((function(), None))
        except BaseException as error:
            results.append((None, error))

    thread = threading.Thread(target=run)
    thread.start()
    thread.join()
    value, error = results[0]
    if error is not None:
        raise error
    return value


@contextlib.contextmanager
def leaves_no_trace(model):
    """Fails if the model, or anything in torch that the library may patch, is left changed."""
    # Dynamo patches nn.Module when it first compiles, and that is not the library's doing.
    install_generation_tagging_init()
    patched = [
        torch.autograd,
        torch.no_grad,
        torch.inference_mode,
        torch.utils.checkpoint.CheckpointFunction,
        torch.utils.checkpoint._CheckpointFrame,
        nn.parallel.DistributedDataParallel,
        FSDPState,
        nn.Module,
        nn.TransformerEncoder,
    ]

    def footprint():
        return (
            [
                (set(vars(m)), len(m._forward_hooks), len(m._forward_pre_hooks))
                for m in model.modules()
            ],
            # Importing a submodule, or copying an instance, adds an attribute that is no patch.
            [
                {
                    n: v
                    for n, v in vars(owner).items()
                    if not inspect.ismodule(v) and n != "__slotnames__"
                }
                for owner in patched
            ],
            dict(nn.modules.module._global_module_registration_hooks),
            [each for each in sys.meta_path if "accessmix" in type(each).__module__],
            torch.backends.mha.get_fastpath_enabled(),
        )

    before = footprint()
    yield
    assert footprint() == before


def spend_less_time():
    """Settings for each process that runs tests. None of them changes a result."""
    torch.set_num_threads(1)
    gc.set_threshold(50_000)  # Imports and Dynamo make many objects, and little garbage.
    if not OLD_TORCH:  # Dynamo would format a stack for each side effect, for a log that is off.
        torch._dynamo.config.side_effect_replay_policy = "silent"


def set_aside_the_heap():
    """Trainers and tests call `gc.collect()`, which would walk all imported code each time."""
    torch.compiler.reset()  # A model that only its caches hold could never be freed later.
    gc.collect()
    gc.freeze()


@contextlib.contextmanager
def fresh_state():
    """What is around each test, in pytest's process and on ranks."""
    torch.manual_seed(0)
    environment = dict(os.environ)  # A trainer leaves its settings there for the next one.
    try:
        yield
    finally:
        if os.environ != environment:
            os.environ.clear()
            os.environ.update(environment)
        am.AccessMixin.set_access_enabled(False)
        am.set_access_cfg(DictConfig({"detach": False, "convert_to_cpu": False}))


def run_python(*arguments, cwd=None, python=sys.executable, check=True, env=None):
    """A new interpreter takes seconds, so this is for what no shared process can show."""
    done = subprocess.run(
        [str(python), *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, "MPLBACKEND": "Agg", **LOOPBACK, **(env or {})},
        capture_output=True,
        text=True,
        check=False,
    )
    assert not check or done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return done
