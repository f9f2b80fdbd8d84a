"""`monitor`: statistics of values and gradients over training."""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from accessmix.core import torch_private
from accessmix.core.gradients import GradientTap
from accessmix.core.scope import Scope
from accessmix.core.selectors import CALL, OUTPUT, Selector, Sites, parse_all
from accessmix.core.state import Clock, Record, here
from accessmix.core.taps import Route, Tap, Turn
from accessmix.core.tree import Tree
from accessmix.core.wiring import Request, Wiring
from accessmix.errors import AccessError, check_count, check_flag
from accessmix.observe import plots
from accessmix.observe.common import BEGIN, ROOT_CALL, Passes, with_config_sites
from accessmix.observe.findings import Summary, summarise
from accessmix.observe.history import History, NonFinite
from accessmix.observe.statistics import BUILT_IN, Custom, measure

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class _Measure(Tap):
    always_due = False

    def __init__(self, clock: Clock, custom: Custom) -> None:
        self.clock = clock
        self.custom = custom

    def is_due(self, route: Route, key: str) -> bool:
        due: bool = self.clock.now.due
        return due

    def apply(self, route: Route, key: str, tensor: Tensor) -> Tensor | None:
        record = Record(route, key, measure(tensor, self.custom, route, key))
        record.extra = tensor.numel()
        here.state.log.write(record)
        return None


class _MeasureGradient(_Measure, GradientTap):
    prefers_hook = True
    unfreezes = False

    def __init__(self, clock: Clock, custom: Custom, monitor: Monitor) -> None:
        super().__init__(clock, custom)
        self.monitor = weakref.ref(monitor)

    def apply(self, route: Route, key: str, tensor: Tensor) -> Tensor | None:
        return GradientTap.apply(self, route, key, tensor)

    def on_gradient(self, route: Route, key: str, ticket: int, gradient: Tensor) -> None:
        monitor = self.monitor()
        if monitor is not None and (step := monitor._ticket_steps.get(ticket)) is not None:
            measurement = measure(gradient, self.custom, route, key)
            monitor._history.add(route.site(key), True, step, gradient.numel(), measurement)


def _is_leaf(module: nn.Module) -> bool:
    """Attention's out_proj is never called, and a parametrisation is not a layer."""
    children = set(torch_private.children(module)) - {"parametrizations"}
    return not children or isinstance(module, nn.MultiheadAttention)


class Monitor(Scope):
    """What `monitor` returns. It can be read while it is open and after."""

    def __init__(
        self,
        model: nn.Module,
        selectors: list[Selector],
        every: int,
        history: int,
        grad: bool,
        custom: Custom,
        raises: bool,
        strict: bool,
    ) -> None:
        super().__init__(model, strict)
        self._selectors = selectors
        self._every = every
        self._span = every * history
        self._grad = grad
        self._custom = custom
        self._history = History(history, list(custom), raises)
        self._step = -1
        self._ticket_steps: OrderedDict[int, int] = OrderedDict()
        self._counts_passes = True
        self._clock = Clock(Turn(False))

    def _wire(self, wiring: Wiring) -> list[Request]:
        # A ring of turns, of which one is due; the clock stands on that of the last step.
        ring = [Turn(index == 0) for index in range(self._every)]
        for index, turn in enumerate(ring):
            turn.following = ring[(index + 1) % self._every]
        self._clock = Clock(Turn(False, ring[(self._step + 1) % self._every]))
        wiring.clocks.append(self._clock)
        if self._counts_passes:
            wiring.add(Passes(BEGIN, self._clock).report_to(self), ROOT_CALL)
        selectors = self._selectors or _leaf_selectors(wiring.tree)
        requests = wiring.add(_Measure(self._clock, self._custom).report_to(self), selectors)
        if self._grad:
            wiring.add(_MeasureGradient(self._clock, self._custom, self).report_to(self), selectors)
        return requests if self._selectors else []

    def _close(self, strict: bool) -> None:
        was_open = self._open is not None
        self._drain()
        # With no step, no site can have fired, and that is the cause to name.
        super()._close(strict and self._step >= 0)
        if was_open and strict and self._step < 0:
            raise AccessError(
                f"The monitor saw no step: the {type(self._model).__name__} was never called. A "
                "step is one model(x), on this thread. Monitor the module that you call, or pass "
                "strict=False."
            )

    def _begin_step(self) -> None:
        self._step += 1
        steps = self._ticket_steps
        while steps and next(iter(steps.values())) <= self._step - self._span:
            steps.popitem(last=False)

    def _begin_batch(self) -> None:
        """For a trainer that knows when a step begins and ends, whichever modules it calls."""
        self._drain()
        self._begin_step()
        self._clock.set(self._clock.now.following)

    def _end_batch(self) -> bool:
        """Measure nothing until the next step. Returns whether this one was measured."""
        turn: Turn = self._clock.now
        self._clock.set(Turn(False, turn.following))
        return turn.due

    def deliver(self, site: str, record: Record) -> None:
        route = record.sink
        assert isinstance(route, Route)
        if route.kind == CALL:
            self._begin_step()
        elif not isinstance(route.tap, GradientTap):
            self._history.add(site, False, self._step, record.extra, record.tensor)
        elif record.extra is None:
            self._ticket_steps[int(record.tensor)] = self._step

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
        return self._read().first_nonfinite()

    def series(self, site: str, stat: str = "rms", grad: bool = False) -> Tensor:
        """One value for each monitored step in the history, on the CPU."""
        values = list(self._read().series(site, stat, grad).values())
        return torch.tensor(values, dtype=torch.float32, device="cpu")

    def steps(self, site: str, grad: bool = False) -> list[int]:
        """The steps, counted from 0, to which `series` belongs."""
        return list(self._read().series(site, "rms", grad))

    def latest(self) -> dict[str, float]:
        """The last monitored step, for any logger: `"rms/blocks.3"`, `"grad_rms/blocks.3"`, ..."""
        history = self._read()
        points = history.fetch()
        step = max((max(series) for series in points.values()), default=None)
        return {
            f"{'grad_' * grad}{name}/{site}": series[step].get(index)
            for (site, grad), series in points.items()
            if step is not None and step in series
            for index, name in enumerate(history.names)
        }

    def summary(self) -> Summary:
        """The non-finite, dead, vanishing, exploding and outlying sites."""
        return summarise(self._read())

    def plot_over_time(self, stat: str = "rms", *, grad: bool = False, log: bool = True) -> Figure:
        """One line for each site."""
        return plots.over_time(self._read(), stat, grad, log)

    def plot_depth(
        self, stat: str = "rms", *, grad: bool = False, log: bool = True, step: int | None = None
    ) -> Figure:
        """One step, by default the last, across the sites, with outliers labelled."""
        return plots.across_depth(self._read(), stat, grad, log, step)

    def plot_heatmap(self, stat: str = "rms", *, grad: bool = False, log: bool = True) -> Figure:
        """Sites down, steps across."""
        return plots.heatmap(self._read(), stat, grad, log)


def _leaf_selectors(tree: Tree) -> list[Selector]:
    return [
        Selector(path, tuple(path.split(".")) if path else (), OUTPUT, ())
        for path, module in tree.modules().values()
        if _is_leaf(module) and "parametrizations" not in path.split(".")
    ]


def monitor(
    model: nn.Module,
    *sites: Sites,
    every: int = 1,
    history: int = 500,
    grad: bool = True,
    stats: Custom | None = None,
    raise_on_nonfinite: bool = False,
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
        strict: Raise, when the scope ends, if there was no step or a selector yielded nothing.
    """
    stats = {} if stats is None else stats
    if not isinstance(stats, Mapping) or not all(map(callable, stats.values())):
        raise AccessError(f"stats must be a dict from name to function, not {stats!r}.")
    for name in set(stats) & set(BUILT_IN):
        raise AccessError(f"The statistic {name!r} is built in. Give yours another name.")
    return Monitor(
        model,
        parse_all(with_config_sites(monitor, sites, more)),
        check_count(every, "every", least=1),
        check_count(history, "history", least=1),
        check_flag(grad, "grad"),
        dict(stats),
        check_flag(raise_on_nonfinite, "raise_on_nonfinite"),
        check_flag(strict, "strict"),
    )
