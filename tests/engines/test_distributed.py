from support.helpers import ROOT, run_python


def test_what_the_support_table_leaves_out(tmp_path):
    """The assertions are in the worker, on both ranks."""
    run_python(ROOT / "tests/distributed_worker.py", "others", tmp_path)
    assert sorted(path.name for path in tmp_path.glob("*.done")) == ["0.done", "1.done"]
