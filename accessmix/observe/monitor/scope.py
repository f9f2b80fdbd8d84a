"""`monitor`: statistics of values and gradients over training."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from accessmix.core.call_schedule import CallSchedule
from accessmix.core.compat import torch_private
from accessmix.core.compat.module_classes import is_helper
from accessmix.core.gradients.tap import GradientRecord
from accessmix.core.local_shards import warn_of_local_shards
from accessmix.core.matching import Match
from accessmix.core.route_set import MODEL, RouteSet
from accessmix.core.scope import Scope
from accessmix.core.sites.selectors import Selector, Sites, output_of, parse_all
from accessmix.core.sites.tree import Tree
from accessmix.errors import AccessError, check_count, check_flag, listed, warn
from accessmix.observe.common import with_config_sites
from accessmix.observe.monitor import plots
from accessmix.observe.monitor.arrivals import Arrival, Arrivals
from accessmix.observe.monitor.causes import summarise
from accessmix.observe.monitor.findings import Summary
from accessmix.observe.monitor.history import History, Measurement
from accessmix.observe.monitor.locator import Locator
from accessmix.observe.monitor.nonfinite import NonFinite, Source
from accessmix.observe.monitor.parameters import ParameterWatch, named_parameters
from accessmix.observe.monitor.point import BUILT_IN
from accessmix.observe.monitor.statistics import Custom, Meter
from accessmix.observe.monitor.taps import (
    BackwardContext,
    MeasureGradient,
    MeasureValue,
    StatisticsRecord,
    StepRecord,
    Steps,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class _Options(NamedTuple):
    """The options of `monitor` that have these names."""

    every: int
    history: int
    grad: bool
    stats: Custom
    raise_on_nonfinite: bool
    locate_nonfinite: bool
    parameters: bool


class Monitor(Scope):
    """What `monitor` returns. It can be read while it is open and after."""

    def __init__(
        self, model: nn.Module, selectors: list[Selector], options: _Options, strict: bool
    ) -> None:
        super().__init__(model, strict)
        self._selectors = selectors
        self._options = options
        self._history = History(options.history, list(options.stats), options.raise_on_nonfinite)
        self._context = BackwardContext(None)
        self._parameters: ParameterWatch | None = None
        self._meters: list[Meter] = []
        self._step = -1
        self._arrivals = Arrivals()
        self._counts_passes = True
        self._steps: Steps | None = None

    def __getstate__(self) -> dict[str, object]:
        """A copy can be read, but has no model to watch."""
        return {
            "_history": self._read(),
            "_options": self._options._replace(stats={}),
            "_model": None,
            "_opening": None,
            "_log": None,
            "_strict": False,
        }

    def _add_taps(self, routes: RouteSet) -> list[Match]:
        options = self._options
        first, every = self._step + 1, options.every
        steps = self._steps = Steps(CallSchedule(lambda n: n % every == 0, first, every, first))
        # Call ids restart at each opening, so the map from id to step has to as well.
        self._arrivals = Arrivals()
        if first == 0 and self._counts_passes:
            steps.too_early = {}
        routes.add(steps.deliver_to(self._on_step), MODEL if self._counts_passes else [])
        selectors = self._selectors or _leaf_selectors(routes.tree)
        context = self._context = BackwardContext(Locator() if options.locate_nonfinite else None)
        self._meters = [Meter(options.stats, of_values) for of_values in (True, False)]
        values = MeasureValue(steps, self._meters[0], context).deliver_to(self._on_value)
        matches = routes.add(values, selectors)
        if options.grad:
            gradients = MeasureGradient(
                steps, self._meters[1], context, self._history, self._arrivals
            )
            routes.add(gradients.deliver_to(self._on_gradient_expected), selectors)
            context.loss_scale.open()
        if options.grad or options.parameters:
            selected = [route.module for match in matches for route in match.routes]
            parameters = named_parameters(
                routes.tree, selected if self._selectors else [self._model]
            )
            self._parameters = ParameterWatch(
                parameters, self._history, context, options.grad, options.parameters
            )
            self._parameters.open()
        if context.locator is not None:
            context.locator.__enter__()  # type: ignore[no-untyped-call]
        return matches if self._selectors else []

    def _check(self, routes: RouteSet, required: list[Match]) -> None:
        super()._check(routes, required)
        if not self._selectors:
            measured = [route for route in routes.routes() if isinstance(route.tap, MeasureValue)]
            warn_of_local_shards(self._model, measured)

    def _finish(self) -> None:
        self._context.loss_scale.close()
        for meter in self._meters:
            meter.forget()
        if self._parameters is not None:
            self._parameters.close()
            self._parameters = None
        if (locator := self._context.locator) is not None:
            locator.is_on = False
            torch_private.remove_function_mode(locator)

    def _close(self, strict: bool) -> None:
        was_open = self._opening is not None
        self._drain()
        # With no step, no site can have fired, and that is the cause to name.
        super()._close(strict and self._step >= 0)
        if was_open and strict and self._step < 0:
            raise AccessError(
                f"The monitor saw no step: the {type(self._model).__name__} was never called. A "
                "step is one model(x), on this thread. Monitor the module that you call, or pass "
                "strict=False."
            )

    def _on_step(self, record: StepRecord) -> None:
        self._begin_step(record.has_graph)
        assert self._steps is not None
        too_early, self._steps.too_early = self._steps.too_early, None
        if too_early:
            warn(
                f"{listed(too_early)} ran before the first call of the model, and so in no step of "
                "the monitor. Later calls outside the model's count towards the step before them. "
                "To follow a part that is called by itself, as an encoder is in generate, give it "
                "a monitor of its own."
            )

    def _begin_step(self, has_graph: bool) -> None:
        self._step += 1
        every = self._options.every
        is_measured = self._step % every == 0
        self._context.begin_step(is_measured and self._opening is not None)
        if self._parameters is not None and has_graph:
            self._parameters.begin_step(self._step, is_measured)
        self._arrivals.forget_until(self._step - every * self._options.history)

    def _on_value(self, record: StatisticsRecord) -> None:
        site, history = record.site, self._history
        history.classes[site] = type(record.route.module).__name__
        if record.is_integer:
            history.integer_sites.add(site)
        count, statistics = record.elements, record.statistics
        history.add(
            Measurement(site, "forward", self._step, count, statistics, source=record.source)
        )

    def _on_gradient_expected(self, record: GradientRecord) -> None:
        if record.refusal:
            self._history.explain_gradient(record.site, record.refusal)
        else:
            self._arrivals[record.call_id] = Arrival(self._step)

    @torch_private.eager_only
    def _read(self) -> History:
        self._drain()
        return self._history

    @property
    def sites(self) -> list[str]:
        """The sites that have fired, in order."""
        return self._read().sites()

    @property
    def first_nonfinite(self) -> NonFinite | None:
        """Site, step and direction of the first NaN or infinity, in order of execution."""
        fault = self._read().first_fault()
        return None if fault is None else fault.where

    @property
    def nonfinite_source(self) -> Source | None:
        """The function, file and line that made it. None if there is none, or it was compiled."""
        if not self._options.locate_nonfinite:
            raise AccessError("This monitor doesn't follow functions. Pass locate_nonfinite=True.")
        fault = self._read().first_fault()
        return None if fault is None else fault.source

    @property
    def parameters(self) -> list[str]:
        """The parameters whose statistics are kept."""
        return self._read().parameters()

    @property
    def skipped_steps(self) -> list[int]:
        """The monitored steps whose gradients overflowed under a gradient scaler."""
        return self._read().skipped_steps()

    def series(self, site: str, stat: str = "rms", grad: bool = False) -> Tensor:
        """One value for each monitored step in the history, on the CPU."""
        values = list(self._read().series(site, stat, grad).values())
        return torch.tensor(values, dtype=torch.float32, device="cpu")

    def steps(self, site: str, grad: bool = False, stat: str = "rms") -> list[int]:
        """The steps, counted from 0, to which `series` belongs."""
        return list(self._read().series(site, stat, grad))

    def latest(self) -> dict[str, float]:
        """The last monitored step, for any logger: `"rms/blocks.3"`, `"grad_rms/blocks.3"`, ..."""
        return self._read().latest()

    def summary(self) -> Summary:
        """The likely causes of what looks wrong, the origin first. Its `.all` has every finding."""
        return summarise(self._read())

    def plot_over_time(
        self, stat: str = "rms", *, grad: bool = False, log: bool = True, parameters: bool = False
    ) -> Figure:
        """One line for each site, and one panel for each kind of layer."""
        return plots.over_time(plots.select(self._read(), stat, grad, log, parameters))

    def plot_depth(
        self,
        stat: str = "rms",
        *,
        grad: bool = False,
        log: bool = True,
        step: int | None = None,
        parameters: bool = False,
    ) -> Figure:
        """One step, by default the last: a line for each kind of layer, with outliers labelled."""
        return plots.across_depth(plots.select(self._read(), stat, grad, log, parameters), step)

    def plot_heatmap(
        self, stat: str = "rms", *, grad: bool = False, log: bool = True, parameters: bool = False
    ) -> Figure:
        """Steps across, and sites down, in one band for each kind of layer."""
        return plots.heatmap(plots.select(self._read(), stat, grad, log, parameters))


def _leaf_selectors(tree: Tree) -> list[Selector]:
    modules = tree.modules().values()
    helpers = {id(part) for _, module in modules if is_helper(module) for part in module.modules()}
    return [
        output_of(path)
        for path, module in modules
        if id(module) not in helpers
        # Attention uses the weights of its child `out_proj`, but never calls it.
        and (
            isinstance(module, nn.MultiheadAttention)
            or helpers.issuperset(map(id, module.children()))
        )
    ]


def monitor(
    model: nn.Module,
    *sites: Sites,
    every: int = 1,
    history: int = 500,
    grad: bool = True,
    stats: Custom | None = None,
    raise_on_nonfinite: bool = False,
    locate_nonfinite: bool = False,
    parameters: bool = False,
    strict: bool = True,
    **more: Any,
) -> Monitor:
    """Keep statistics of the values and gradients at `sites`; with none, at every leaf module.

    >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU())
    >>> with am.monitor(model, every=2) as mon:
    ...     for _ in range(5):
    ...         model(torch.ones(4)).sum().backward()
    >>> mon.steps("1"), mon.series("1", "rms", grad=True)
    ([0, 2, 4], tensor([1., 1., 1.]))

    A step is one call of `model`. A site's calls within a step are pooled.

    Args:
        every: Measure one step in this many.
        history: Keep this many measured steps.
        grad: Measure gradients too.
        stats: Name -> a function from a float tensor to one number, beside `rms`, `norm`, `mean`,
            `std`, `absmax` and `zeros`.
        raise_on_nonfinite: Raise `NonFiniteError` at the site. It waits for the device at each.
        locate_nonfinite: Find the function and the line that made the first NaN or infinity. It
            waits for the device after each torch function.
        parameters: Keep statistics of parameters, their gradients and their updates too.
        strict: Raise, when the scope ends, if there was no step or a selector yielded nothing.
    """
    stats = {} if stats is None else stats
    if not isinstance(stats, Mapping) or not all(map(callable, stats.values())):
        raise AccessError(f"stats must be a dict from name to function, not {stats!r}.")
    for name in set(stats) & set(BUILT_IN):
        raise AccessError(f"The statistic {name!r} is built in. Give yours another name.")
    selectors = parse_all(with_config_sites(monitor, sites, more))
    options = _Options(
        check_count(every, "every", least=1),
        check_count(history, "history", least=1),
        check_flag(grad, "grad"),
        dict(stats),
        check_flag(raise_on_nonfinite, "raise_on_nonfinite"),
        check_flag(locate_nonfinite, "locate_nonfinite"),
        check_flag(parameters, "parameters"),
    )
    return Monitor(model, selectors, options, check_flag(strict, "strict"))
