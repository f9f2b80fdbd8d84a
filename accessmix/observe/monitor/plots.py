"""A monitor's plots. With many sites, they are grouped by the kind of layer, in order of depth."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

from accessmix.errors import AccessError
from accessmix.observe import drawing
from accessmix.observe.drawing import ALARM, LITERAL, MOST_TICKS
from accessmix.observe.layer_kinds import OTHERS, Kinds, kinds_to_draw, layer_kinds
from accessmix.observe.monitor.history import UPDATE_STATISTICS, History
from accessmix.observe.monitor.symptoms import unlike_their_kind

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_OUTLIER_LABELS = 4
_MOST_IN_A_LEGEND = 8
_FEW_SITES = 12  # This many lines are still clear in one panel.


class PlotData(NamedTuple):
    """What a plot shows."""

    series: dict[str, dict[int, float]]
    classes: dict[str, str]
    title: str
    grad: bool
    log: bool


def select(history: History, stat: str, grad: bool, log: bool, parameters: bool) -> PlotData:
    """The data to plot, without what is no fault: a mask's depth, and a scaler's skipped steps."""
    series = history.all_series(stat, grad, parameters)
    if grad and history.first_fault() is None:
        skipped = set(history.skipped_steps())
        series = {s: {t: v for t, v in series[s].items() if t not in skipped} for s in series}
    elif not grad and stat != "zeros":
        points = history.fetch()
        masks = {s for s in series if any(p.is_masked for p in points.get((s, False), {}).values())}
        series = {site: series[site] for site in series if site not in masks} or series
    if not (series := {site: values for site, values in series.items() if values}):
        raise AccessError("The gradient scaler skipped every monitored step. Run some more.")
    what = "gradient" if grad else "value"
    title = f"{stat} of the {what}{' of the parameters' * parameters}"
    classes = {site: history.classes.get(site, "") for site in series}
    return PlotData(series, classes, stat if stat in UPDATE_STATISTICS else title, grad, log)


def _step_axis(axes: Any) -> None:
    axes.set_xlabel("step")
    axes.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)


def over_time(plotted: PlotData) -> Figure:
    series = plotted.series
    kinds = kinds_to_draw(plotted.classes) if len(series) > _FEW_SITES else {"": list(series)}
    columns = 1 if len(kinds) == 1 else 2 if len(kinds) <= 4 else 3 if len(kinds) <= 9 else 4
    rows = math.ceil(len(kinds) / columns)
    size = (max(10, 3.2 * columns), max(5.5, 2.5 * rows + 0.5))
    figure = drawing.new_figure(f"{plotted.title}, over time", size)
    from matplotlib import cm, colormaps, colors

    places = {site: place for place, site in enumerate(series)}
    palette = colormaps["viridis"].resampled(len(series))
    bad = [step for values in series.values() for step, v in values.items() if not math.isfinite(v)]
    labels = drawing.short_labels(kinds)
    panels: list[Any] = []
    for index, (kind, sites) in enumerate(kinds.items()):
        axes = figure.add_subplot(rows, columns, index + 1, sharex=panels[0] if panels else None)
        panels.append(axes)
        has_legend = kind == OTHERS and len(sites) <= _MOST_IN_A_LEGEND
        for number, site in enumerate(sites):
            style: dict[str, Any] = {"color": palette(places[site])}
            if has_legend:  # Sites that have no like are often neighbours, and alike in colour.
                style = {**drawing.line_style(number), "label": drawing.label(site)}
            style["marker"] = "o" if len(series[site]) == 1 else ""
            width = 1.2 if len(sites) < 30 else 0.6
            axes.plot(list(series[site]), list(series[site].values()), lw=width, **style)
        if bad:
            meaning = "first non-finite value" if index == 0 else None
            axes.axvline(min(bad), color=ALARM, linestyle="--", label=meaning)
        if has_legend or (bad and index == 0):
            drawing.legend(axes, loc="best", fontsize=7)
        if plotted.log:
            drawing.log_scale(axes, [value for site in sites for value in series[site].values()])
        _step_axis(axes)
        if index + columns < len(kinds):
            axes.set_xlabel("")
        if kind:
            axes.set_title(labels[kind], fontsize=9, **LITERAL)
            axes.tick_params(which="both", labelsize=7)
    scale = cm.ScalarMappable(colors.Normalize(-0.5, len(series) - 0.5), palette)
    bar = figure.colorbar(scale, ax=panels, aspect=40)
    drawing.name_ticks(bar.ax.yaxis, drawing.landmarks(list(series)))
    bar.ax.invert_yaxis()
    return figure


def across_depth(plotted: PlotData, step: int | None) -> Figure:
    steps = {each for values in plotted.series.values() for each in values}
    step = max(steps) if step is None else step
    if step not in steps:
        raise AccessError(
            f"Step {step} was not monitored, was skipped by a gradient scaler, or has left the "
            f"history, which runs from step {min(steps)} to {max(steps)}."
        )
    values = {site: series[step] for site, series in plotted.series.items() if step in series}
    classes = {site: plotted.classes[site] for site in values}
    figure = drawing.new_figure(f"{plotted.title}, in step {step}")
    axes = figure.subplots()
    drawing.draw_along_depth(axes, values, kinds_to_draw(classes))
    if plotted.log:
        drawing.log_scale(axes, list(values.values()))
    _label_outliers(axes, values, layer_kinds(classes), plotted.grad)
    bad_places = [place for place, value in enumerate(values.values()) if not math.isfinite(value)]
    drawing.mark_on_top(axes, bad_places, "x", ALARM, "non-finite")
    drawing.legend(axes)
    return figure


def _outliers(values: dict[str, float], kinds: Kinds, grad: bool) -> list[str]:
    """The sites that are unlike their kind, in the order in which the signal flows."""
    if any(value < 0 for value in values.values()):
        return []  # What changes sign passes near 0 by chance.
    flow = reversed(values) if grad else values
    sizes = {site: values[site] for site in flow if 0 < values[site] < math.inf}
    outlying = unlike_their_kind(sizes, kinds, grad)
    return [site for site in sizes if site in outlying]


def _spaced(sites: list[str], places: dict[str, int], gap: float) -> list[str]:
    """A few of `sites`, the first ones first, whose labels would not overlap."""
    chosen: list[str] = []
    for site in sites:
        if all(abs(places[site] - places[other]) > gap for other in chosen):
            chosen.append(site)
    return chosen[:_MOST_OUTLIER_LABELS]


def _label_outliers(axes: Any, values: dict[str, float], kinds: Kinds, grad: bool) -> None:
    outliers = _outliers(values, kinds, grad)
    places = {site: place for place, site in enumerate(values)}
    for site in outliers:
        axes.plot(places[site], values[site], "o", color=ALARM, markerfacecolor="none", ms=9)
    style = {
        "color": ALARM,
        "va": "center",
        "fontsize": 9,
        "textcoords": "offset points",
        **LITERAL,
    }
    style["bbox"] = {"fc": "white", "ec": "none", "alpha": 0.8, "pad": 1}
    for site in _spaced(outliers, places, len(values) / 6):
        offset, side = (-8, "right") if places[site] > len(values) / 3 else (8, "left")
        axes.annotate(
            drawing.label(site), (places[site], values[site]), (offset, 0), ha=side, **style
        )


def heatmap(plotted: PlotData) -> Figure:
    series, is_grouped = plotted.series, len(plotted.series) > MOST_TICKS
    kinds = kinds_to_draw(plotted.classes) if is_grouped else {"": list(series)}
    sites = [site for members in kinds.values() for site in members]
    height = min(max(5.5, len(sites) / 14), 12)
    figure = drawing.new_figure(f"{plotted.title}, by site and step", (10, height))
    axes = figure.subplots()
    import numpy
    from matplotlib import colormaps, colors

    steps = sorted({step for values in series.values() for step in values})
    values = numpy.array([[series[site].get(s, numpy.nan) for s in steps] for site in sites])
    measured = numpy.array([[s in series[site] for s in steps] for site in sites])
    finite = values[numpy.isfinite(values)]
    norm: Any = colors.Normalize()
    if plotted.log and (finite < 0).any():
        norm = colors.SymLogNorm(numpy.abs(finite[finite != 0]).min())
    elif plotted.log and (finite > 0).any():
        norm = colors.LogNorm()
    spacing = steps[1] - steps[0] if len(steps) > 1 else 1
    edges = (numpy.array([*steps, steps[-1] + spacing]) - 0.5, numpy.arange(len(sites) + 1) - 0.5)
    mesh = axes.pcolormesh(
        *edges, numpy.ma.masked_invalid(values), norm=norm, cmap=colormaps["viridis"]
    )
    keys = []
    for cells, color, meaning in (
        (measured & ~numpy.isfinite(values), ALARM, "red: non-finite"),
        ((values == 0) & isinstance(norm, colors.LogNorm), "black", "black: zero"),
    ):
        if cells.any():
            shown = numpy.ma.masked_where(~cells, numpy.ones_like(values))
            axes.pcolormesh(*edges, shown, cmap=colors.ListedColormap([color]))
            keys.append(meaning)
    figure.colorbar(mesh, ax=axes, label=", ".join(keys), aspect=40)
    _step_axis(axes)
    if len(kinds) > 1:
        _name_bands(axes, kinds)
        _name_outlying_rows(axes, plotted, sites, steps[-1])
    else:
        drawing.name_ticks(axes.yaxis, dict(enumerate(sites)))
    axes.invert_yaxis()
    return figure


def _name_bands(axes: Any, kinds: Kinds) -> None:
    labels, names, start = drawing.short_labels(kinds), {}, 0
    for kind, sites in kinds.items():
        names[start + (len(sites) - 1) / 2] = f"{labels[kind]} ({len(sites)})"
        if start:
            axes.axhline(start - 0.5, color="white", lw=1.5)
        start += len(sites)
    drawing.name_ticks(axes.yaxis, names)
    axes.set_ylabel("in each band, the first block is at the top", fontsize=8)


def _name_outlying_rows(axes: Any, plotted: PlotData, rows: list[str], step: int) -> None:
    """Name the rows that stand out in the last step, as a band's rows have no names."""
    values = {site: series[step] for site, series in plotted.series.items() if step in series}
    places = {site: place for place, site in enumerate(rows)}
    outliers = _outliers(values, layer_kinds(plotted.classes), plotted.grad)
    if named := _spaced(outliers, places, len(rows) / 40):
        right = axes.secondary_yaxis("right").yaxis
        drawing.name_ticks(right, {places[site]: site for site in named}, color=ALARM)
