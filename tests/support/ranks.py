"""Runs a test on several ranks.

    @on_ranks(2)
    @pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
    def test_something(wrapper, tmp_path):
        assert dist.get_world_size() == 2

The test's body runs on each rank, with a process group and torchrun's variables, in `tmp_path`.
It fails if any rank fails. Its parameters and fixtures are made in pytest's process and pickled,
so give a name in place of a lambda. Each rank has a `monkeypatch` of its own. Fixtures that patch
or capture, and `filterwarnings` marks, act on pytest's process alone.

The ranks serve one test after another, and are replaced after a failure. The options are:

- `fresh=True`: ranks for this test alone, which have no process group yet, as a script has none.
- `setup=function`: it is called once on each rank, for patches that can't be undone. Only tests
  with the same `setup` share those ranks.
- `device="cuda"`: a GPU for each rank, with NCCL. Without enough GPUs, the test is skipped.

Ranks are forked with the big libraries imported. To test what an import does, use `run_python`.
"""

import faulthandler
import gc
import inspect
import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import socket
import sys
import traceback

import pytest
import torch
import torch.distributed as dist

from support.helpers import LOOPBACK, fresh_state, spend_less_time

on_ranks = pytest.mark.on_ranks

# Those that pytest has imported are imported once more, by the server that forks all ranks.
_SLOW_IMPORTS = [
    "torch",
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.distributed.pipelining",
    "lightning",
    "transformers.trainer",
    "transformers.models.llama.modeling_llama",
    "trl.trainer.sft_trainer",
]
_shared = {}


def rank_device():
    """On a rank, the type of the device that it has."""
    return "cuda" if dist.get_backend() == "nccl" else "cpu"


class _Ranks:
    """Processes that call functions together."""

    def __init__(self, count, fresh, setup, device):
        # Like torchrun, this process holds the store, so its port is never free for another.
        listener = socket.create_server(("127.0.0.1", 0))
        host, port = listener.getsockname()
        self._store = dist.TCPStore(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        self._variables = LOOPBACK | {
            "MASTER_ADDR": host,
            "MASTER_PORT": str(port),
            "WORLD_SIZE": str(count),
            "LOCAL_WORLD_SIZE": str(count),
            "GROUP_RANK": "0",
            "TORCHELASTIC_RUN_ID": "tests",
            "TORCHELASTIC_RESTART_COUNT": "0",
            "TORCHELASTIC_USE_AGENT_STORE": "True",
        }
        can_fork = sys.platform == "linux" and device == "cpu"
        context = multiprocessing.get_context("forkserver" if can_fork else "spawn")
        if can_fork:
            context.set_forkserver_preload([name for name in _SLOW_IMPORTS if name in sys.modules])
        self._pipes, self._processes = [], []
        for rank in range(count):
            ours, theirs = context.Pipe()
            arguments = (theirs, self._environment(rank), fresh, setup, device)
            process = context.Process(target=_serve, args=arguments)
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    def _environment(self, rank):
        return {**os.environ, **self._variables, "RANK": str(rank), "LOCAL_RANK": str(rank)}

    def call(self, function, folder):
        """Calls `function` on each rank, in `folder`. After an error, the ranks must be closed."""
        __tracebackhide__ = True
        for rank, pipe in enumerate(self._pipes):
            pipe.send((self._environment(rank), folder, pickle.dumps(function)))
        waiting = list(self._pipes)
        while waiting:
            try:
                pipe = multiprocessing.connection.wait(waiting)[0]
            except pytest.fail.Exception:  # The time is up, so each rank prints where it waits.
                for process in self._processes:
                    process.terminate()
                for process in self._processes:
                    process.join(10)
                raise
            waiting.remove(pipe)
            try:
                outcome, text = pipe.recv()
            except (EOFError, ConnectionError):
                outcome, text = "failed", "Its process has died."
            if outcome == "skipped":
                pytest.skip(text)
            if outcome == "failed":  # The others may be waiting for this one, and never answer.
                pytest.fail(f"On rank {self._pipes.index(pipe)}:\n{text}", pytrace=False)

    def close(self):
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.join()


def _serve(pipe, environment, fresh, setup, device):
    os.environ.update(environment)
    gc.freeze()
    spend_less_time()
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)
    multiprocessing.set_start_method(None, force=True)  # A DataLoader starts its workers as usual.
    if device == "cuda":
        torch.cuda.set_device(int(environment["LOCAL_RANK"]))
    if not fresh:
        dist.init_process_group("nccl" if device == "cuda" else "gloo")
    if setup:
        setup()
    while True:
        try:
            environment, folder, pickled = pipe.recv()
        except EOFError:
            return
        try:
            _run(environment, folder, pickled)
            if not fresh:
                dist.barrier()
            pipe.send(("passed", ""))
        except pytest.skip.Exception as skip:
            pipe.send(("skipped", skip.msg))
        except BaseException:  # The failures of pytest are no `Exception`.
            pipe.send(("failed", traceback.format_exc()))


def _run(environment, folder, pickled):
    function = pickle.loads(pickled)
    with fresh_state(), pytest.MonkeyPatch.context() as monkeypatch:
        os.environ.update(environment)
        os.chdir(folder)
        torch.compiler.reset()
        if "monkeypatch" in inspect.signature(function).parameters:
            function(monkeypatch=monkeypatch)
        else:
            function()
    if state := sys.modules.get("accelerate.state"):  # It would serve the next test's trainer.
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()


def run_on_ranks(function, folder, count, *, fresh=False, setup=None, device="cpu"):
    """What the mark does with a test. Call it where pytest's process goes on with the results."""
    __tracebackhide__ = True
    if device == "cuda" and torch.cuda.device_count() < count:
        pytest.skip(f"needs {count} GPUs")
    key = (count, setup, device)
    ranks = None if fresh else _shared.pop(key, None)
    ranks = ranks or _Ranks(count, fresh, setup, device)
    try:
        ranks.call(function, folder)
    except BaseException:
        ranks.close()
        raise
    if fresh:
        ranks.close()
    else:
        _shared[key] = ranks


def close_shared_ranks():
    while _shared:
        _shared.popitem()[1].close()
