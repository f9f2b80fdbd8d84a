"""Run many cases in one launch of several ranks, and report each one's outcome by itself."""

import datetime
import json
import os
import sys
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from support.helpers import run_python

DEVICE = os.environ.get("DEVICE_OF_RANKS", "cpu")
"""In a worker, the type of the device that each rank has."""
needs_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


def launch(worker, folder, *names, device="cpu"):
    """For each case, the failures on all ranks."""
    run_python(worker.__file__, folder, *names, env={"DEVICE_OF_RANKS": device})
    reports = [json.loads(path.read_text()) for path in sorted(folder.glob("rank*.json"))]
    return {name: "".join(report[name] for report in reports) for name in reports[0]}


def _run(rank, ranks, cases, folder):
    torch.set_num_threads(1)
    if DEVICE == "cuda":
        torch.cuda.set_device(rank)
    dist.init_process_group(
        "nccl" if DEVICE == "cuda" else "gloo",
        init_method=(folder / "store").as_uri(),
        rank=rank,
        world_size=ranks,
        timeout=datetime.timedelta(seconds=120),
    )
    report = {}
    for name, case in cases().items():
        if len(sys.argv) > 2 and not any(part in name for part in sys.argv[2:]):
            continue
        torch.manual_seed(0)
        torch.compiler.reset()
        try:
            case()
            report[name] = ""
        except BaseException:
            report[name] = traceback.format_exc()
    (folder / f"rank{rank}.json").write_text(json.dumps(report))
    dist.barrier()
    dist.destroy_process_group()


def main(cases, ranks):
    """`cases()` gives the functions by name. Arguments after the folder choose among them."""
    torch.multiprocessing.spawn(_run, (ranks, cases, Path(sys.argv[1]).resolve()), nprocs=ranks)
