"""docs/support.md holds the expected outcome of each combination."""

import json
import re

import pytest
import torch
from distributed_worker import SETUPS as DISTRIBUTED
from support.combinations import (
    FEATURES,
    Setup,
    compile_blocks,
    compile_blocks_in_place,
    compile_whole,
    function_sites,
    outcome,
    then,
)
from support.helpers import ROOT, run_python, skip_on_old_torch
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
    "compile, whole model": Setup(compile_whole()),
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
    "accelerate's `forward`, compiled": Setup(then(with_accelerate, compile_whole())),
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
SECTION = (ROOT / "docs/support.md").read_text("utf-8").split("\n## ")[1]


def documented():
    """The result that the page gives for each of its rows."""
    lines = [line for line in SECTION.splitlines() if line.startswith("| ")]
    return dict(line.strip("| ").split(" | ") for line in lines[1:])


@pytest.fixture(scope="session")
def distributed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    run_python(ROOT / "tests/distributed_worker.py", "table", folder)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


def test_the_table_has_every_setup_and_no_other():
    assert list(documented()) == list(ROWS)
    assert sorted(setup for row in ROWS.values() for setup in row) == sorted(
        [*SETUPS, *DISTRIBUTED]
    )


def test_the_page_names_every_feature_and_no_other():
    listed = re.search(r"features: ([^.]*)\.", " ".join(SECTION.split()))[1]
    assert re.split(", | and the ", listed.replace("`", "")) == list(FEATURES)


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize(
    "setup",
    [*SETUPS, *(pytest.param(s, marks=pytest.mark.xdist_group("ranks")) for s in DISTRIBUTED)],
)
def test_combination(setup, feature, request):
    skip_on_old_torch("checkpoint inside compile" in setup or "function sites, compile" in setup)
    if setup in SETUPS:
        results = [outcome(feature, SETUPS[setup])]
    else:
        results = [rank[setup][feature] for rank in request.getfixturevalue("distributed")]
    (row,) = [row for row, setups in ROWS.items() if setup in setups]
    assert set(results) == {documented()[row]}
