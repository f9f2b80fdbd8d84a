"""`monitor`: statistics of values and gradients over training."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from accessmix import torch_private
from accessmix.capture.counting import CallSchedule
from accessmix.core.gradients.tap import GradientRecord
from accessmix.core.matching import Match
from accessmix.core.route_set import MODEL, RouteSet
from accessmix.core.scope import Scope, switched
from accessmix.core.sites.kinds import OUTPUT
from accessmix.core.sites.selectors import Selector, Sites, output_of, parse_all, with_config_sites
from accessmix.core.sites.tree import ATTACHED_CHILD, Tree
from accessmix.core.state import here
from accessmix.engines import optimizer_steps
from accessmix.engines.local_shards import layout_of
from accessmix.engines.module_classes import is_helper
from accessmix.errors import AccessError, check_count, check_flag
from accessmix.nodes import function_of
from accessmix.observe.monitor import plots
from accessmix.observe.monitor.causes import summarise
from accessmix.observe.monitor.history import History, Measurement
from accessmix.observe.monitor.locator import Locator
from accessmix.observe.monitor.nonfinite import NonFinite, Source
from accessmix.observe.monitor.parameters import ParameterWatch, named_parameters
from accessmix.observe.monitor.point import BUILT_IN
from accessmix.observe.monitor.statistics import Custom, Meter
from accessmix.observe.monitor.symptoms import Summary
from accessmix.observe.monitor.taps import (
    Arrival,
    Arrivals,
    BackwardContext,
    MeasureGradient,
    MeasureValue,
    PassRecord,
    SkipPassesWithoutGraph,
    StatisticsRecord,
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
    """The scope that `monitor` returns. Its statistics can be read while it is open and after."""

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
        self._passes = 0
        """The passes with a graph, since an optimiser last stepped."""
        self._first_step = self._first_training_step = 0
        """This opening's first step, and its first after any passes without a graph."""
        self._optimizer_holds_model = False
        self._stop_following: Callable[[], object] = tuple
        self._arrivals = Arrivals()
        self._counts_passes, self._needs_graph = True, False
        self._steps: Steps | None = None

    def __getstate__(self) -> dict[str, object]:
        """The state of a copy, which can be read, but has no model to watch."""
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
        schedule = CallSchedule(lambda n: n % every == 0, first, every, first)
        steps = self._steps = Steps(schedule, first_is_due=first == 0 and self._counts_passes)
        self._first_step = self._first_training_step = first
        # Call ids restart at each opening, so the map from id to step has to as well.
        self._arrivals, self._passes = Arrivals(), 0
        routes.add(steps.deliver_to(self._on_pass), MODEL if self._counts_passes else [])
        if self._needs_graph:
            routes.add(SkipPassesWithoutGraph(steps), MODEL)
        selectors = self._selectors or _leaf_selectors(routes.tree)
        context = self._context = BackwardContext(Locator() if options.locate_nonfinite else None)
        context.begin_step(is_measured=first == 0 and self._counts_passes)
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
            self._parameters.begin_step(0, is_measured=first == 0)  # The model may never be called.
        self._stop_following = optimizer_steps.follow(self)
        if context.locator is not None:
            context.locator.__enter__()  # type: ignore[no-untyped-call]
        return matches if self._selectors else []

    def _finish(self) -> None:
        self._stop_following()
        if self._steps is not None and self._steps.follows_optimizer and not self._passes:
            self._step -= 1  # The step that the optimiser began has had no pass.
        self._steps = None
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
                f"The monitor saw no step: the {type(self._model).__name__} was never called on "
                "this thread. Monitor the module that you call, or pass strict=False."
            )

    def _on_pass(self, record: PassRecord) -> None:
        if self._steps is None or not self._steps.follows_optimizer:
            self._begin_step()
        if record.has_graph:
            self._begin_training_pass()
        elif not self._passes:
            self._first_training_step = self._step + 1

    def _begin_step(self) -> None:
        self._step += 1
        self._context.begin_step(self._is_measured() and self._opening is not None)
        self._arrivals.forget_until(self._step - self._options.every * self._options.history)

    def _begin_training_pass(self) -> None:
        self._passes += 1
        if self._parameters is not None:
            self._parameters.begin_step(self._step, self._is_measured())

    def _is_measured(self) -> bool:
        return self._step % self._options.every == 0

    def before_optimizer(self, optimizer: Optimizer, has_closure: bool) -> None:
        if self._parameters is not None:
            self._parameters.before_optimizer(optimizer, has_closure)

    def after_optimizer(self, optimizer: Optimizer) -> None:
        if self._parameters is not None:
            self._parameters.after_optimizer()
        self.after_skipped(optimizer)

    def after_skipped(self, optimizer: Optimizer) -> None:
        """End the step, if the optimiser trains the model."""
        steps, is_here = self._steps, self._log is here.state.log
        if steps is None or not (self._counts_passes and is_here):
            return
        self._drain()
        # An optimiser that steps inside backward does so for each parameter, in each pass.
        if not steps.has_run or torch_private.backward_id() != -1:
            return
        is_frozen = not any(parameter.requires_grad for parameter in self._model.parameters())
        if not (is_frozen or self._is_trained_by(optimizer)):
            return
        if not steps.follows_optimizer:  # Only now is it known that the passes so far were one.
            step, was_called = self._first_step, self._step >= self._first_step
            steps.follows_optimizer = True
            steps.needs_graph = self._passes > 0 or not (was_called or is_frozen)
            first_kept = self._first_training_step if self._passes else step
            # With `every`, only some of them were measured, which must not pass for all.
            is_whole = self._options.every == 1 or self._step <= step
            self._history.join_steps(step, first_kept if is_whole else self._step + 1)
            for arrival in self._arrivals.values():
                arrival.step = step
            self._step = step
            steps.start_again()
        steps.has_run, steps.needs_training_mode = False, self._model.training
        self._begin_step()
        self._begin_training_pass()
        self._passes = 0
        steps.begin()

    def _is_trained_by(self, optimizer: Optimizer) -> bool:
        held = [each for group in optimizer.param_groups for each in group["params"]]
        if not set(map(id, held)).isdisjoint(map(id, self._model.parameters())):
            self._optimizer_holds_model = True
            return True
        # An engine's optimiser may step plain tensors, which are copies of the parameters.
        return not (self._optimizer_holds_model or any(isinstance(p, nn.Parameter) for p in held))

    def _on_value(self, record: StatisticsRecord) -> None:
        site, history = record.site, self._history
        history.classes[site] = type(record.route.module).__name__
        if record.is_integer:
            history.integer_sites.add(site)
        count, statistics, step = record.elements, record.statistics, max(self._step, 0)
        history.add(Measurement(site, "forward", step, count, statistics, source=record.source))

    def _on_gradient_expected(self, record: GradientRecord) -> None:
        if record.refusal:
            self._history.explain_gradient(record.site, record.refusal)
        else:
            self._arrivals[record.call_id] = Arrival(max(self._step, 0))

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
        """The function, file and line of the first NaN or infinity; None if none or compiled."""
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
        """A statistic at `site`, on the CPU: one value for each monitored step in the history."""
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
        """Plot a line for each site, and one panel for each kind of layer."""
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
        """Plot one step, by default the last: a line per kind of layer, with outliers named."""
        return plots.across_depth(plots.select(self._read(), stat, grad, log, parameters), step)

    def plot_heatmap(
        self, stat: str = "rms", *, grad: bool = False, log: bool = True, parameters: bool = False
    ) -> Figure:
        """Plot the steps across, and sites down, in one band for each kind of layer."""
        return plots.heatmap(plots.select(self._read(), stat, grad, log, parameters))


def _leaf_selectors(tree: Tree) -> list[Selector]:
    modules = tree.modules().values()
    helpers = {id(part) for _, module in modules if is_helper(module) for part in module.modules()}
    layout = layout_of(tree.root)
    return [
        output_of(path)
        for path, module in modules
        if id(module) not in helpers
        # Under tensor parallelism, the statistics of a shard would pass for those of the whole.
        and not (layout and layout.may_shard(module, OUTPUT))
        # Attention uses the weights of its child `out_proj`, but never calls it.
        and (
            isinstance(module, nn.MultiheadAttention)
            or all(id(m) in helpers or n == ATTACHED_CHILD for n, m in module.named_children())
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
    enabled: bool = True,
    **more: Any,
) -> Monitor:
    """Keep statistics of the values and gradients at `sites`; with none, at every leaf module.

    >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU())
    >>> with am.monitor(model, every=2) as mon:
    ...     for _ in range(5):
    ...         model(torch.ones(4)).sum().backward()
    >>> mon.steps("1"), mon.series("1", "rms", grad=True)
    ([0, 2, 4], tensor([1., 1., 1.]))

    A step is one of the model's optimiser, or one call of `model` if it has none. A site's calls
    within a step are pooled.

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
        enabled: If off, the scope does nothing, and stays empty.
    """
    stats = {} if stats is None else stats
    if isinstance(stats, Mapping):
        stats = {n: f if callable(f) else function_of(f, f"stats.{n}") for n, f in stats.items()}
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
    scope = Monitor(model, selectors, options, check_flag(strict, "strict"))
    return switched(scope, check_flag(enabled, "enabled"))


class TrainerSteps:
    """Opens a monitor for a trainer, which knows when a step begins whichever modules it calls."""

    def __init__(self, monitor: Monitor, first_step: int, needs_graph: bool = False) -> None:
        monitor._needs_graph = needs_graph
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
