"""The assertions are in the workers, on both ranks."""

import pytest
from support.helpers import ROOT, run_on_two_ranks, skip_on_old_python


@pytest.mark.parametrize(
    "job", ["attach_worker.py", "trainer_worker.py ddp", "trainer_worker.py fsdp2"]
)
def test_two_gloo_ranks(job, tmp_path):
    skip_on_old_python(job.startswith("trainer"))
    script, *arguments = job.split()
    run_on_two_ranks(ROOT / "tests" / script, tmp_path, *arguments, cwd=tmp_path)
    assert sorted(path.name for path in tmp_path.glob("*.done")) == ["0.done", "1.done"]
