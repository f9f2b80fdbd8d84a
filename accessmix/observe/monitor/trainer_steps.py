"""`TrainerSteps`: a monitor whose steps are those of a trainer, and not the calls of a model."""

from __future__ import annotations

from accessmix.observe.monitor.scope import Monitor


class TrainerSteps:
    """Opens a monitor for a trainer, which knows when a step begins whichever modules it calls."""

    def __init__(self, monitor: Monitor, first_step: int) -> None:
        monitor._counts_passes, monitor._step = False, first_step - 1
        self._monitor = monitor.open()
        assert monitor._steps is not None
        self._steps = monitor._steps

    def begin_batch(self, begins_step: bool) -> None:
        self._monitor._drain()
        if begins_step:
            self._monitor._begin_step()
            self._steps.begin()
        self._steps.resume()
        self._monitor._context.begin_step(self._monitor._is_measured())
        self._monitor._begin_training_pass()

    def end_batch(self) -> bool:
        """Measure nothing until the next batch. Returns whether this one was measured."""
        self._monitor._drain()
        self._monitor._context.begin_step(is_measured=False)
        return self._steps.pause()

    def close(self, after_error: bool = False) -> None:
        self._monitor._close(self._monitor._strict and not after_error)
