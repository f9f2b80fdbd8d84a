"""It runs only where DeepSpeed is installed: `make test-deepspeed`. The workers hold the cases."""

import importlib
import importlib.util

import pytest
from support.helpers import ROOT, Net, run_on_two_ranks, run_python

import accessmix as am

if importlib.util.find_spec("deepspeed") is None:
    pytest.skip("needs deepspeed", allow_module_level=True)

WORKERS = ("zero_worker", "zero_trainer_worker")
CASES = [(worker, case) for worker in WORKERS for case in importlib.import_module(worker).cases()]


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    """Starting the ranks is slow, so each worker runs once, with all of its cases."""
    folders = {}

    def run(worker):
        if worker not in folders:
            folder = folders[worker] = tmp_path_factory.mktemp(worker)
            run_on_two_ranks(ROOT / "tests" / f"{worker}.py", folder)
        return folders[worker]

    return run


@pytest.mark.parametrize(("worker", "case"), CASES)
def test_on_two_ranks(folder_of, worker, case):
    for rank in (0, 1):
        outcome = (folder_of(worker) / f"{case}.{rank}").read_text()
        assert outcome == "passed", f"On rank {rank}: {outcome}"


@pytest.mark.parametrize("case", ["heads_outside_the_engine", "another_version", "flag", "scope"])
def test_on_one_rank(case, tmp_path):
    done = run_python(ROOT / "tests" / "zero_one_rank_worker.py", case, cwd=tmp_path)
    assert "passed" in done.stdout


def test_lightnings_strategy_is_refused():
    import lightning as L

    from accessmix.integrations.lightning import add_aux_losses

    trainer = L.Trainer(accelerator="cpu", strategy="deepspeed_stage_2", logger=False)
    with pytest.raises(am.AccessError, match="but not DeepSpeedStrategy"):
        add_aux_losses(trainer, Net(), {})
