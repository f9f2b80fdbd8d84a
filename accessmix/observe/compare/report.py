"""What `compare` returns, and how it is printed and plotted."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from accessmix.errors import AccessError
from accessmix.observe import drawing
from accessmix.observe.common import printable
from accessmix.observe.drawing import ALARM
from accessmix.observe.layer_kinds import kinds_to_draw

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def error_by_depth(rows: list[Row], first: Row | None, are_gradients: bool) -> Figure:
    """A plot of the relative error along the depth, with the worst call of each site."""
    worst: dict[str, Row] = {}
    for row in rows:
        if row.site not in worst or _badness(row) > _badness(worst[row.site]):
            worst[row.site] = row
    sites = list(worst)
    errors = {site: row.rel_error for site, row in worst.items()}
    what = "gradients, in the order of the backward pass" if are_gradients else "values"
    figure = drawing.new_figure(f"Relative error of the {what}")
    axes = figure.subplots()
    drawing.draw_along_depth(axes, errors, kinds_to_draw(dict.fromkeys(sites, "")))
    limits = [row.rtol for row in worst.values()]
    axes.plot(limits, drawstyle="steps-mid", color="black", ls=":", lw=1, label="rtol")
    drawing.log_scale(axes, [*errors.values(), *limits])
    for label, marker, color, statuses in (
        ("non-finite", "x", ALARM, ["nonfinite"]),
        ("other shape, or one gradient", "s", ALARM, ["shape", "one gradient"]),
        ("no partner", "|", "grey", ["only in a", "only in b", "no gradient"]),
    ):
        places = [index for index, row in enumerate(worst.values()) if row.status in statuses]
        drawing.mark_on_top(axes, places, marker, color, label)
    if first is not None:
        label = f"first difference:\n{drawing.label(first.site)}"
        axes.axvline(sites.index(first.site), color=ALARM, ls="--", lw=1, label=label)
    drawing.legend(axes)
    return figure


def _badness(row: Row) -> tuple[int, float]:
    rank = {"close": 1, "differs": 2, "shape": 3, "one gradient": 3, "nonfinite": 4}
    return rank.get(row.status, 0), 0.0 if math.isnan(row.rel_error) else row.rel_error


_ONE_SIDED = ("only in a", "only in b")
_AGREEING = ("close", "no gradient")
_SHORT = 12  # A report with no more rows than this prints them all.


class Row(NamedTuple):
    """One call of one site. Numbers that could not be measured are NaN."""

    site: str
    call: int
    status: str
    """One of: close, differs, nonfinite, shape, only in a, only in b, one gradient, no gradient."""
    abs_error: float = math.nan
    """The largest difference between two elements."""
    rel_error: float = math.nan
    """The norm of the difference, over the norm of `a`."""
    cosine: float = math.nan
    rtol: float = math.nan
    site_b: str | None = None
    """The site's name in `b`, if it is there."""
    detail: str = ""
    generate: int = 0
    """Which `generate` the call was in, if `calls=` has counted several."""


class Report:
    """The result of `compare`: every call of every site, in the order of execution."""

    def __init__(self, rows: list[Row], are_gradients: bool) -> None:
        self.rows = rows
        self._are_gradients = are_gradients

    @property
    def differing(self) -> list[Row]:
        """The rows on which the two runs don't agree."""
        return [row for row in self.rows if row.status not in _AGREEING]

    @property
    def first(self) -> Row | None:
        """The first pair that differs, or else the first call that has no partner.

        A port often has sites of its own, which must not hide where the numbers part. It is None
        only if the runs agree.
        """
        differing = self.differing
        if not differing and all(row.status == "no gradient" for row in self.rows):
            return self.rows[0]  # Nothing was compared, which must not pass for agreement.
        paired = (row for row in differing if row.status not in _ONE_SIDED)
        return next(paired, differing[0] if differing else None)

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __bool__(self) -> bool:
        raise AccessError("A report is neither true nor false. Test `report.first is None`.")

    def plot(self) -> Figure:
        """Plot the relative error along the depth."""

        return error_by_depth(self.rows, self.first, self._are_gradients)

    def __repr__(self) -> str:
        return self.format()

    def format(self, all_rows: bool = False) -> str:
        """A table of the rows that matter most, or of all."""
        shown = range(len(self.rows)) if all_rows else self._notable()
        cells = [("site", "call", "abs error", "rel error", "cosine", "rtol", "status")]
        cells += [_cells(self.rows[index]) for index in shown]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        header, *body = (
            "  ".join([site.ljust(widths[0]), *map(str.rjust, numbers, widths[1:]), status])
            for site, *numbers, status in cells
        )
        lines, previous = [self._verdict(), header], -1
        for index, line in zip([*shown, len(self.rows)], [*body, None], strict=True):
            if index > previous + 1:
                lines.append(f"  ... {index - previous - 1} more")
            lines += [line] if line else []
            previous = index
        counts = Counter(row.status for row in self.rows)
        lines.append(
            f"{len(self.rows)} in all: " + ", ".join(f"{n} {s}" for s, n in counts.items())
        )
        return "\n".join(lines)

    def _verdict(self) -> str:
        first = self.first
        what = "gradients" if self._are_gradients else "runs"
        if first is None:
            return f"The {what} agree."
        place = f"{printable(first.site)}, call {_call(first)}"
        if first.status == "no gradient":
            return "Neither run has any gradient. Call backward first."
        if first.status not in _ONE_SIDED:
            return f"The {what} first differ at {place}."
        if all(row.status in _ONE_SIDED for row in self.rows):
            return "The runs have no site in common, or no call. Pair sites with rename=."
        return f"The paired sites agree, but {place} is {first.status}."

    def _notable(self) -> list[int]:
        """The rows to show: the first difference, its neighbours, the worst, one per status."""
        rows = self.rows
        if len(rows) <= _SHORT:
            return list(range(len(rows)))
        chosen = {0, len(rows) - 1}
        if (first := self.first) is not None:
            at = next(index for index, row in enumerate(rows) if row is first)
            chosen.update(range(max(at - 2, 0), min(at + 3, len(rows))))
        chosen.update({row.status: i for i, row in reversed(list(enumerate(rows)))}.values())
        if measured := [i for i, row in enumerate(rows) if not math.isnan(row.rel_error)]:
            chosen.add(max(measured, key=lambda index: rows[index].rel_error))
        return sorted(chosen)


def _call(row: Row) -> str:
    return f"{row.call} of generate {row.generate}" if row.generate else str(row.call)


def _cells(row: Row) -> tuple[str, str, str, str, str, str, str]:
    def number(value: float, style: str) -> str:
        return "-" if math.isnan(value) else format(value, style)

    partner = "" if row.site_b in (None, row.site) else f" -> {printable(row.site_b or '')}"
    return (
        printable(row.site) + partner,
        _call(row),
        number(row.abs_error, ".1e"),
        number(row.rel_error, ".1e"),
        number(row.cosine, ".6f"),
        number(row.rtol, ".2g"),
        f"{row.status}: {printable(row.detail)}" if row.detail else row.status,
    )
