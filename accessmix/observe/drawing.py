"""What the plots of a monitor and of a comparison share. They avoid pyplot's global state."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from accessmix.observe.common import printable, require
from accessmix.observe.layer_kinds import OTHERS, Kinds, layer_kinds

if TYPE_CHECKING:
    from matplotlib.figure import Figure

ALARM = "#d62728"
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}  # A name may hold $ or \.
MOST_TICKS = 24

_LONGEST_LABEL = 40
# No kind of layer is drawn in red, which marks faults. Markers tell apart those of one colour.
_COLORS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#8c564b", "#7b52ab", "#9a9a1e")
_MARKERS = "o^s"
_FIRST_INDEX = re.compile(r"(?:^|.*?\.)\d+(?!\w)")


def new_figure(title: str, size: tuple[float, float] = (10, 5.5)) -> Figure:
    module = require("matplotlib.figure", "plot", "Plotting")
    figure: Figure = module.Figure(size, layout="constrained")
    figure.suptitle(printable(title), **LITERAL)
    return figure


def label(site: str) -> str:
    text = printable(site)
    return text if len(text) <= _LONGEST_LABEL else "…" + text[1 - _LONGEST_LABEL :]


def short_labels(kinds: Iterable[str]) -> dict[str, str]:
    """Each kind's label, without the start that all of them share."""
    named = [kind for kind in kinds if kind != OTHERS]
    segments = zip(*(kind.split(".")[:-1] for kind in named), strict=False)
    shared = list(itertools.takewhile(lambda column: len(set(column)) == 1, segments))
    start = sum(len(column[0]) + 1 for column in shared) if len(named) > 1 else 0
    return {OTHERS: OTHERS, **{kind: label(kind[start:]) for kind in named}}


def name_ticks(axis: Any, names: Mapping[Any, str], **style: Any) -> None:
    """Put each name at its place, or as many of them as there is room for."""
    places = list(names)[:: math.ceil(len(names) / MOST_TICKS)]
    axis.set_ticks(places, [label(names[at]) for at in places], fontsize=8, **LITERAL, **style)


def log_scale(axes: Any, values: list[float]) -> None:
    """Set a log scale, symmetric where a plain one would silently drop zeros and negatives."""
    sizes = [abs(value) for value in values if value and math.isfinite(value)]
    if sizes and any(value <= 0 for value in values):
        axes.set_yscale("symlog", linthresh=10.0 ** max(math.floor(math.log10(min(sizes))), -300))
        axes.autoscale_view()
    elif sizes:
        axes.set_yscale("log")


def line_style(index: int) -> dict[str, Any]:
    marker = _MARKERS[index // len(_COLORS) % len(_MARKERS)]
    return {"color": _COLORS[index % len(_COLORS)], "marker": marker}


def draw_along_depth(axes: Any, values: Mapping[str, float], kinds: Kinds) -> None:
    """Draw a line for each kind of layer, with the sites in the order of `values`."""
    places = {site: place for place, site in enumerate(values)}
    labels = short_labels(kinds)
    for index, (kind, sites) in enumerate(kinds.items()):
        style = line_style(index)
        if kind == OTHERS:
            style = {"color": "black", "marker": "D", "ls": "" if len(kinds) > 1 else "-"}
        # Where one label covers several layers of a block, a line through all would zigzag.
        chains = [sites] if kind == OTHERS else layer_kinds(dict.fromkeys(sites, "")).values()
        across, heights = [], []
        for chain in chains:
            across += [math.nan, *(places[site] for site in chain)]
            heights += [math.nan, *(values[site] for site in chain)]
        size = 4 if len(values) < 150 else 2.5
        axes.plot(across[1:], heights[1:], ms=size, lw=1, label=labels[kind], **style)
    name_ticks(axes.xaxis, landmarks(list(values)), rotation=40, ha="right", rotation_mode="anchor")
    margin = max(0.5, len(values) / 50)
    axes.set_xlim(-margin, len(values) - 1 + margin)
    axes.margins(y=0.08)
    axes.grid(alpha=0.25)


def landmarks(sites: list[str]) -> dict[int, str]:
    """The sites to name on an axis: all if there is room, or else the start of each block."""
    if len(sites) <= MOST_TICKS:
        return dict(enumerate(sites))
    starts: dict[str, int] = {}
    for place, site in enumerate(sites):
        if block := _FIRST_INDEX.match(site):
            starts.setdefault(block.group(), place)
    last = len(sites) - 1
    wanted = [*starts.items(), (sites[0], 0), (sites[last], last)]
    marks: dict[int, str] = {}
    for name, place in wanted if len(starts) > 2 else zip(sites, itertools.count()):
        if all(abs(place - other) >= len(sites) / (MOST_TICKS - 1) for other in marks):
            marks[place] = name
    return dict(sorted(marks.items()))


def mark_on_top(axes: Any, places: list[int], marker: str, color: str, meaning: str) -> None:
    """Mark the sites that have no height."""
    if places:
        style = {"transform": axes.get_xaxis_transform(), "color": color, "marker": marker}
        axes.plot(places, [0.98] * len(places), ls="", ms=5, label=meaning, **style)


def legend(axes: Any, **style: Any) -> None:
    """Put a legend beside the axes, unless `style` puts it elsewhere."""
    style = style or {"loc": "upper left", "bbox_to_anchor": (1.01, 1), "fontsize": 8}
    # Labels are set afterwards, since matplotlib leaves out one that starts with an underscore.
    lines = [line for line in axes.lines if not re.fullmatch(r"_child\d+", line.get_label())]
    texts = axes.legend(lines, ["-"] * len(lines), edgecolor="none", **style).get_texts()
    for line, text in zip(lines, texts, strict=True):
        text.set(text=line.get_label(), **LITERAL)
