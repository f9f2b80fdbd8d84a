"""The assertions are in the worker, on both ranks."""

from support.helpers import ROOT, run_on_two_ranks


def test_the_first_fsdp_and_sharded_heads(tmp_path):
    run_on_two_ranks(ROOT / "tests" / "sharding_worker.py", tmp_path, cwd=tmp_path)
    assert sorted(path.name for path in tmp_path.glob("*.done")) == ["0.done", "1.done"]
