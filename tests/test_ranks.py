"""`on_ranks` itself: were it to miss a failure, every test on ranks would pass."""

import functools
import os
from pathlib import Path

import pytest
import torch.distributed as dist
from support.ranks import on_ranks, run_on_ranks

pytestmark = pytest.mark.xdist_group("ranks")


def its_own_ranks():
    """The failures here leave the ranks of the other tests alone."""


def note_the_process(name):
    Path(f"{name}{dist.get_rank()}").write_text(str(os.getpid()))


def end_on_rank_1(how):
    if dist.get_rank() == 0:
        dist.barrier()
    elif how == "exit":
        os._exit(0)
    else:
        assert how == "never"


def processes(name, folder):
    run_on_ranks(functools.partial(note_the_process, name), folder, 2, setup=its_own_ranks)
    return {(folder / f"{name}{rank}").read_text() for rank in range(2)}


@pytest.mark.parametrize(
    ("how", "message"),
    [("assert", "(?s)On rank 1:.*AssertionError"), ("exit", "has died|On rank 0")],
)
def test_ranks_are_shared_until_one_fails_while_the_other_waits(how, message, tmp_path):
    first = processes("first", tmp_path)
    assert len(first) == 2
    assert processes("second", tmp_path) == first
    with pytest.raises(pytest.fail.Exception, match=message):
        run_on_ranks(functools.partial(end_on_rank_1, how), tmp_path, 2, setup=its_own_ranks)
    assert not processes("third", tmp_path) & first


@pytest.fixture
def called_on_both_ranks(tmp_path):
    yield
    assert sorted(path.name for path in tmp_path.iterdir()) == ["ran0", "ran1"]


@on_ranks(2, fresh=True)
@pytest.mark.usefixtures("called_on_both_ranks")
def test_fresh_ranks_start_their_group_as_under_torchrun():
    assert not dist.is_initialized()
    dist.init_process_group("gloo")
    note_the_process("ran")
