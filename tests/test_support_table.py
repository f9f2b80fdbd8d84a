"""docs/reference/support.md holds the expected outcome of each combination."""

import re

import pytest
import torch
import torch.distributed as dist
from support.combinations import (
    FEATURES,
    Setup,
    compile_blocks,
    compile_blocks_in_place,
    compile_whole,
    ddp,
    fsdp,
    function_sites,
    outcome,
    then,
)
from support.helpers import ROOT, skip_on_old_torch
from support.ranks import on_ranks
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper


def with_accelerate(model, net):
    from accelerate.hooks import ModelHook, add_hook_to_module

    for module in (*net.blocks, next(net.blocks[1].children())):
        add_hook_to_module(module, ModelHook())
    return model


def with_checkpoint_wrappers(model, net):
    for index, block in enumerate(net.blocks):
        net.blocks[index] = checkpoint_wrapper(block)
    return model


def scripted(model, net):
    for index, block in enumerate(net.blocks):
        net.blocks[index] = torch.jit.script(block)
    return model


BF16 = {"rtol": 0.05, "atol": 0.02}
# The reference rounds its scores and weights to bf16, and the fused kernel doesn't.
BF16_ATTENTION = {"rtol": 0.05, "atol": 0.04}
SETUPS = {
    "eager": Setup(),
    "bf16 autocast": Setup(autocast=True, tolerance=BF16),
    "compile, whole model": Setup(compile_whole(), depth=2),
    "compile, whole model, inductor": Setup(compile_whole("inductor"), depth=2),
    "compile, each block": Setup(compile_blocks),
    "`block.compile()`": Setup(compile_blocks_in_place),
    "checkpoint": Setup(reentrant=False),
    "checkpoint, bf16 autocast": Setup(reentrant=False, autocast=True, tolerance=BF16),
    "`checkpoint_wrapper`": Setup(with_checkpoint_wrappers),
    "checkpoint inside compile": Setup(compile_whole(), reentrant=False),
    "checkpoint around compiled blocks": Setup(compile_blocks, reentrant=False),
    "reentrant checkpoint": Setup(reentrant=True),
    "reentrant checkpoint inside compile": Setup(compile_whole(), reentrant=True),
    "reentrant checkpoint around compiled blocks": Setup(compile_blocks, reentrant=True),
    "accelerate's `forward`": Setup(with_accelerate),
    "accelerate's `forward`, compiled": Setup(then(with_accelerate, compile_whole()), depth=2),
    "scripted blocks": Setup(scripted, refusal="Use the module before it is scripted"),
    "function sites": function_sites(),
    "function sites, bf16 autocast": function_sites(autocast=True, tolerance=BF16_ATTENTION),
    "function sites, compile": function_sites(compile_whole()),
    "function sites, checkpoint around and inside the block": function_sites(
        reentrant=False, reentrant_inside=False
    ),
    "function sites, reentrant checkpoint around and inside the block": function_sites(
        reentrant=True, reentrant_inside=True
    ),
    "function sites, checkpoint inside compiled blocks": function_sites(
        compile_blocks, reentrant_inside=False
    ),
    "function sites, checkpoint inside compile": function_sites(compile_whole(), reentrant=False),
    "function sites, accelerate's `forward`": function_sites(with_accelerate),
}
DISTRIBUTED = {
    "DDP": Setup(ddp()),
    "DDP, auxiliary loss alone": Setup(ddp(), main=0),
    "DDP, `find_unused_parameters`, side branch": Setup(
        ddp(find_unused_parameters=True), side=True
    ),
    "DDP, `static_graph`, auxiliary loss alone": Setup(ddp(static_graph=True), main=0),
    "DDP, `no_sync`": Setup(ddp(), accumulate=True),
    "DDP, checkpoint, auxiliary loss alone": Setup(ddp(), reentrant=False, main=0),
    "DDP, reentrant checkpoint": Setup(ddp(), reentrant=True),
    "DDP, compile, auxiliary loss alone": Setup(then(compile_whole(), ddp()), main=0, depth=2),
    "FSDP2": Setup(fsdp),
    "FSDP2, auxiliary loss alone": Setup(fsdp, main=0, sites=("blocks.1/hidden",)),
    "FSDP2, side branch": Setup(fsdp, side=True),
    "FSDP2, accumulation": Setup(fsdp, accumulate=True),
    "FSDP2, checkpoint, `block.compile()`": Setup(
        then(compile_blocks_in_place, fsdp), reentrant=False, side=True
    ),
    "FSDP2, checkpoint, compiled blocks, auxiliary loss alone": Setup(
        then(compile_blocks, fsdp), reentrant=False, main=0
    ),
    "function sites, DDP, auxiliary loss alone": function_sites(ddp(), main=0),
    "function sites, FSDP2, checkpoint": function_sites(fsdp, reentrant=False),
}


# Each row of the page's table, with the setups that it stands for.
ROWS = {
    "Eager code, also under bf16 autocast": ["eager", "bf16 autocast"],
    "`torch.compile` of the whole model or of each block, and `block.compile()`": [
        "compile, whole model",
        "compile, each block",
        "`block.compile()`",
    ],
    "`torch.compile` with inductor": ["compile, whole model, inductor"],
    "Activation checkpointing, reentrant or not, and `checkpoint_wrapper`": [
        "checkpoint",
        "checkpoint, bf16 autocast",
        "reentrant checkpoint",
        "`checkpoint_wrapper`",
    ],
    "Either kind of checkpoint, inside compiled code or around compiled blocks": [
        "checkpoint inside compile",
        "checkpoint around compiled blocks",
        "reentrant checkpoint inside compile",
        "reentrant checkpoint around compiled blocks",
    ],
    "A `forward` that accelerate has wrapped, eager or compiled": [
        "accelerate's `forward`",
        "accelerate's `forward`, compiled",
    ],
    "DDP, also with `find_unused_parameters`, `static_graph` or `no_sync`": [
        "DDP",
        "DDP, auxiliary loss alone",
        "DDP, `find_unused_parameters`, side branch",
        "DDP, `static_graph`, auxiliary loss alone",
        "DDP, `no_sync`",
    ],
    "DDP with checkpointing, or with compile": [
        "DDP, checkpoint, auxiliary loss alone",
        "DDP, reentrant checkpoint",
        "DDP, compile, auxiliary loss alone",
    ],
    "FSDP2, also with gradient accumulation": [
        "FSDP2",
        "FSDP2, auxiliary loss alone",
        "FSDP2, side branch",
        "FSDP2, accumulation",
    ],
    "FSDP2 with checkpointed, compiled blocks": [
        "FSDP2, checkpoint, `block.compile()`",
        "FSDP2, checkpoint, compiled blocks, auxiliary loss alone",
    ],
    "Function sites, also with autocast, compile, checkpointing or accelerate": [
        "function sites",
        "function sites, bf16 autocast",
        "function sites, compile",
        "function sites, checkpoint around and inside the block",
        "function sites, reentrant checkpoint around and inside the block",
        "function sites, checkpoint inside compiled blocks",
        "function sites, checkpoint inside compile",
        "function sites, accelerate's `forward`",
    ],
    "Function sites under DDP or FSDP2": [
        "function sites, DDP, auxiliary loss alone",
        "function sites, FSDP2, checkpoint",
    ],
    "Blocks that are scripted with `torch.jit.script`": ["scripted blocks"],
}
SECTION = (ROOT / "docs/reference/support.md").read_text("utf-8").split("\n## ")[1]


def documented():
    """The result that the page gives for each of its rows."""
    lines = [line for line in SECTION.splitlines() if line.startswith("| ")]
    return dict(line.strip("| ").split(" | ") for line in lines[1:])


def test_the_table_has_every_setup_and_no_other():
    assert list(documented()) == list(ROWS)
    assert sorted(setup for row in ROWS.values() for setup in row) == sorted(
        [*SETUPS, *DISTRIBUTED]
    )


def test_the_page_names_every_feature_and_no_other():
    listed = re.search(r"features: ([^.]*)\.", " ".join(SECTION.split()))[1]
    assert re.split(", | and the ", listed.replace("`", "")) == list(FEATURES)


def promised(setup):
    (row,) = [row for row, setups in ROWS.items() if setup in setups]
    return documented()[row]


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize("setup", SETUPS)
def test_combination(setup, feature):
    skip_on_old_torch("checkpoint inside compile" in setup or "function sites, compile" in setup)
    assert outcome(feature, SETUPS[setup]) == promised(setup)


@on_ranks(2)
@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize("setup", DISTRIBUTED)
def test_combination_on_ranks(setup, feature):
    warm_up = "static" not in setup  # A static graph must not change after the first step.
    assert outcome(feature, DISTRIBUTED[setup], dist.get_rank(), 2, warm_up) == promised(setup)
