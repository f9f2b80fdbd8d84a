"""`TrainerSteps`: a monitor whose steps are those of a trainer, and not the calls of a model."""

from __future__ import annotations

from accessmix.observe.monitor.scope import Monitor


class TrainerSteps:
    """Opens a monitor for a trainer, which knows when a step begins whichever modules it calls."""

    def __init__(self, monitor: Monitor) -> None:
        monitor._counts_passes = False
        self._monitor = monitor.open()
        assert monitor._steps is not None
        self._steps = monitor._steps

    def begin(self) -> None:
        self._monitor._drain()
        self._monitor._begin_step(has_graph=True)
        self._steps.begin()

    def end(self) -> bool:
        """Measure nothing until the next step. Returns whether this one was measured."""
        self._monitor._drain()
        self._monitor._context.begin_step(is_measured=False)
        return self._steps.end()

    def close(self, after_error: bool = False) -> None:
        self._monitor._close(self._monitor._strict and not after_error)
