"""Activation checkpointing: a recomputation sees exactly what its forward pass saw.

While anything listens, each checkpoint remembers the thread's scopes and flags. Backward puts them
back for as long as it recomputes, on whichever thread and however much later, and throws away the
records. So edits are replayed, Dynamo picks the same graph, and nothing is recorded twice.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction

from accessmix.core import torch_private
from accessmix.core.state import (
    Connection,
    Hold,
    Log,
    Record,
    Switches,
    ThreadState,
    here,
    override,
)
from accessmix.core.torch_private import RECOMPUTE, RECOMPUTE_REENTRANT
from accessmix.errors import AccessError

_frame_class = torch_private.checkpoint_frame_class()
CAN_REPLAY = _frame_class is not None


class _Moment:
    """A thread's scopes and flags; with no thread, a time when nothing listened."""

    def __init__(self, state: ThreadState | None) -> None:
        source = (state or here.state).switches
        self.switches = Switches(dict(source.enabled) if state else {}, source.configs)
        self.connections = state.connections if state else ()
        self.paused = state.paused if state else False
        self.times = [(clock, clock.now) for c in self.connections for clock in c.clocks]

    @contextlib.contextmanager
    def again(self) -> Iterator[Log]:
        state = here.state
        before = state.log, state.switches, state.paused
        connections = state.connections
        times = [(clock, clock.now) for clock, _ in self.times]
        log = Log(replaying=True)
        try:
            hold.acquire(log)  # For checkpoints inside this one.
            state.log, state.switches, state.paused = log, self.switches, self.paused
            _switch(state, self.connections, self.times)
            yield log
        finally:
            state.log, state.switches, state.paused = before
            _switch(state, connections, times)
            hold.release(log)


@torch_private.no_graph_from_here
def _switch(
    state: ThreadState, wanted: tuple[Connection, ...], times: list[tuple[Any, Any]]
) -> None:
    for connection in state.connections:
        if connection not in wanted:
            connection.disconnect(state)
    for connection in wanted:
        if connection not in state.connections:
            connection.connect(state)
    for clock, now in times:
        clock.set(now)


class _Replay:
    """A checkpointed function, to be run as at `moment`."""

    def __init__(self, function: Callable[..., Any], moment: _Moment) -> None:
        self.function = function
        self.moment = moment

    @torch_private.no_graph_of_its_own
    def __call__(self, *args: Any) -> Any:
        with self.moment.again():
            return self.function(*args)


def _as_replay(function: Callable[..., Any]) -> _Replay:
    """A checkpoint from before anything listened must not meet the scopes that are open now."""
    return function if isinstance(function, _Replay) else _Replay(function, _Moment(None))


def _get_recompute(frame: Any) -> _Replay:
    return _as_replay(frame.__dict__[RECOMPUTE])


def _set_recompute(frame: Any, function: Callable[..., Any]) -> None:
    frame.__dict__[RECOMPUTE] = _Replay(function, _Moment(here.state))


class _Reentrant(_Replay):
    """A reentrant checkpoint builds no graph inside, so what is kept there becomes an output."""

    carried: int | None = None

    def __init__(self, function: Callable[..., Any], moment: _Moment) -> None:
        super().__init__(function, moment)
        self.records: list[Record] = []
        self.returned_tuple = False

    @torch_private.no_graph_of_its_own
    def __call__(self, *args: Any) -> Any:
        if self.carried is None:
            output, self.records = self._run(args)
            self.carried = len(self.records)
            records = self.records
        else:
            with self.moment.again():
                output, records = self._run(args)
        if len(records) != self.carried:
            raise AccessError(
                f"A reentrant checkpoint recorded {self.carried} tensors in its forward pass and "
                f"{len(records)} when recomputed, as its code depends on the grad mode or on "
                "changing state. Pass use_reentrant=False, or capture with detach=True."
            )
        if not records:
            return output
        self.returned_tuple = isinstance(output, tuple)
        return (*(output if self.returned_tuple else (output,)), *(r.tensor for r in records))

    @torch_private.no_graph_of_its_own
    def _run(self, args: tuple[Any, ...]) -> tuple[Any, list[Record]]:
        state = here.state
        outer, state.in_reentrant_checkpoint = state.in_reentrant_checkpoint, True
        state.log.begin_region(self)
        try:
            output = self.function(*args)
        finally:
            state.in_reentrant_checkpoint = outer
            records = state.log.end_region(self)
        return output, records


@torch_private.no_graph_of_its_own
def _apply_reentrant(cls: Any, function: Callable[..., Any], *args: Any) -> Any:
    run = _Reentrant(function, _Moment(here.state))
    outputs = super(CheckpointFunction, cls).apply(run, *args)
    records, run.records = run.records, []  # The graph holds `run`, and they hold the graph.
    if not records:
        return outputs
    if torch.is_grad_enabled() and not any(isinstance(a, Tensor) and a.requires_grad for a in args):
        raise AccessError(
            f"{records[0].sink.describe(records[0])!r} is inside a reentrant checkpoint none of "
            "whose inputs requires a gradient, so a loss on it would train nothing. "
            "Pass use_reentrant=False, or capture with detach=True."
        )
    count = len(outputs) - len(records)
    for record, tensor in zip(records, outputs[count:], strict=True):
        record.reroute(tensor)
    here.state.log.stop_if_due()
    return outputs[:count] if run.returned_tuple else outputs[0]


def _intercept() -> Callable[[], None]:
    backward = CheckpointFunction.backward

    def backward_as_replay(context: Any, *gradients: Any) -> Any:
        setattr(context, RECOMPUTE_REENTRANT, _as_replay(getattr(context, RECOMPUTE_REENTRANT)))
        return backward(context, *gradients)  # type: ignore[no-untyped-call]

    changes: list[tuple[type, str, object]] = [
        (CheckpointFunction, "apply", classmethod(_apply_reentrant)),
        (CheckpointFunction, "backward", staticmethod(backward_as_replay)),
    ]
    if CAN_REPLAY:
        changes.append((_frame_class, RECOMPUTE, property(_get_recompute, _set_recompute)))
    return override(changes)


hold = Hold(_intercept)
