"""Which NaN or infinity is the first fault. Those of a mask or of a gradient scaler are none."""

from __future__ import annotations

from typing import NamedTuple

# A scaler halves its scale at each overflow. If this many halvings in a row have brought it this
# low, the trouble is not the scale.
_STUCK_FALL, _STUCK_SCALE = 32, 1024


class NonFinite(NamedTuple):
    site: str
    """A site, or the name of a parameter."""
    step: int
    direction: str
    """When it arose: "forward", "backward", or an optimiser's "update" of a parameter."""


class Source(NamedTuple):
    """The call that made a NaN or an infinity."""

    function: str
    file: str
    line: int
    note: str = ""

    def __str__(self) -> str:
        return f"{self.function} at {self.file}:{self.line}{self.note and f' ({self.note})'}"


class Fault(NamedTuple):
    where: NonFinite
    is_parameter: bool
    previous: str | None
    """The last site that was finite, in the same pass."""
    source: Source | None
    remark: str = ""

    def advice(self) -> str:
        """Whole sentences on where to look."""
        site, _, direction = self.where
        if self.source is not None:
            advice = f"It comes from {self.source}."
        elif direction == "update":
            advice = "The optimiser made it. In float16, its eps may round to 0."
        elif self.is_parameter:
            advice = f"Look at how {site!r} is used."
        elif self.previous is None:
            start = "loss" if direction == "backward" else "model's input and this layer"
            advice = f"No site comes before it, so look at the {start}."
        else:
            advice = f"It was made after {self.previous!r}, which is finite."
        return f"{advice} {self.remark}".strip()


class FirstFault:
    """Finds the first fault, from being told of every measurement in the order of execution."""

    def __init__(self, history: int) -> None:
        self.skipped: dict[int, None] = {}
        """The steps whose scaled gradients overflowed."""
        self._history = history
        self._first: Fault | None = None
        self._previous: NonFinite | None = None
        self._masked_since: dict[str, int] = {}
        self._new_mask: Fault | None = None
        self._scaled_step = -1
        self._overflow: Fault | None = None  # The first of an unbroken run of skipped steps.
        self._first_scale = self._last_scale = 1.0

    @property
    def fault(self) -> Fault | None:
        is_stuck = self._last_scale <= min(self._first_scale / _STUCK_FALL, _STUCK_SCALE)
        overflow = self._overflow if is_stuck and self._scaled_step in self.skipped else None
        if overflow and (self._first is None or overflow.where.step < self._first.where.step):
            return self._not_an_overflow(overflow)
        return self._first

    def join_steps(self, step: int) -> None:
        """Count all steps from `step` on as that one, which they have turned out to be."""
        self.skipped = {min(each, step): None for each in self.skipped}
        self._masked_since = {site: min(each, step) for site, each in self._masked_since.items()}
        self._scaled_step = min(self._scaled_step, step)
        self._first, self._overflow = (
            fault and fault._replace(where=fault.where._replace(step=min(fault.where.step, step)))
            for fault in (self._first, self._overflow)
        )

    def on_finite(self, where: NonFinite, is_parameter: bool, loss_scale: float | None) -> None:
        self._note_scale(where.step, loss_scale)
        if not is_parameter:
            self._previous, self._new_mask = where, None

    def on_minus_infinity(self, where: NonFinite, source: Source | None) -> None:
        """Note a -inf. It is taken for a mask's, unless it is new and the next site fails."""
        if self._masked_since.setdefault(where.site, where.step) != where.step:
            self._new_mask = None
        elif self._new_mask is None or self._new_mask.where.step != where.step:
            self._new_mask = self._describe(where, False, source)

    def on_nonfinite(
        self, where: NonFinite, is_parameter: bool, loss_scale: float | None, source: Source | None
    ) -> Fault | None:
        """Note a NaN or an infinity, and return the fault if it is one."""
        self._note_scale(where.step, loss_scale)
        fault = self._describe(where, is_parameter, source)
        if loss_scale is not None:
            self.skipped[where.step] = None
            if len(self.skipped) > self._history:
                del self.skipped[next(iter(self.skipped))]
            if self._overflow is None:
                self._overflow, self._first_scale = fault, loss_scale
            self._last_scale = loss_scale
            if loss_scale > 1:
                return None
            fault = self._not_an_overflow(self._overflow)
        elif self._new_mask is not None and self._new_mask.where.step == where.step:
            spread = f"Its -inf leads to NaN or infinity at {where.site!r}."
            fault = self._new_mask._replace(remark=spread)
        self._first = self._first or fault
        return fault

    def _note_scale(self, step: int, loss_scale: float | None) -> None:
        if loss_scale is not None and step != self._scaled_step:
            if self._scaled_step not in self.skipped:
                self._overflow = None
            self._scaled_step = step

    def _not_an_overflow(self, fault: Fault) -> Fault:
        remark = f"The gradient scaler still skips steps at a scale of {self._last_scale:g}."
        return fault._replace(remark=remark)

    def _describe(self, where: NonFinite, is_parameter: bool, source: Source | None) -> Fault:
        previous = self._previous
        in_same_pass = previous is not None and previous[1:] == where[1:]
        return Fault(
            where, is_parameter, previous.site if previous and in_same_pass else None, source
        )
