"""The monitor's taps: one that counts steps, one for values and one for gradients.

A gradient scaler is no part of the model, and a trainer may hide it. So `GradScaler.scale` is
patched while a monitor of gradients is open.
"""

from __future__ import annotations

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.compiler import is_dynamo_compiling

from accessmix import torch_private
from accessmix.capture.counting import CallSchedule
from accessmix.core.gradients.tap import GradientTap
from accessmix.core.module_call import ModuleCall
from accessmix.core.sites import nested
from accessmix.core.state import here
from accessmix.core.taps import CallTap, Observer, Route, SiteRecord, Tap
from accessmix.engines.graphs import drain_when_run, lasting_copy
from accessmix.engines.patch import AttributePatch, Override, wrap
from accessmix.engines.tensors import is_differentiable
from accessmix.observe.monitor.history import History, Measurement
from accessmix.observe.monitor.locator import Locator
from accessmix.observe.monitor.nonfinite import Source
from accessmix.observe.monitor.point import Numbers
from accessmix.observe.monitor.statistics import Meter

REACHED_TWICE = (
    "backward reached it twice, and the first gradient could not be kept. If it lies in a "
    "reentrant checkpoint, pass use_reentrant=False. Otherwise read it with am.capture"
)


class _Sum:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


class Arrival:
    """The gradient of one call of one site."""

    __slots__ = ("has_come", "kept", "step")

    def __init__(self, step: int) -> None:
        self.step = step
        self.has_come = False
        self.kept: weakref.ref[_Sum] | None = None

    def add(self, gradient: Tensor) -> tuple[Tensor | None, bool]:
        """Add one backward pass's gradient.

        Returns the sum so far, or None if a part is lost; and whether it may be one of several.
        Statistics don't add up, so a gradient is kept if its graph can run again. It is kept on the
        graph's node, so that it is freed together with the graph.
        """
        if self.has_come:
            total = None if self.kept is None else self.kept()
            if total is None:
                return None, True
            total.tensor = total.tensor + gradient.detach()
            return total.tensor, True
        self.has_come = True
        node: Any = torch_private.running_node() if torch_private.retains_graph() else None
        if node is not None:
            if node.name().endswith("CopySlices") and node.next_functions[0][0] is not None:
                node = node.next_functions[0][0]  # A view's gradient may come past its change.
            total = node.metadata[self] = _Sum(gradient.detach().clone())
            self.kept = weakref.ref(total)
        return gradient, node is not None


class Arrivals(OrderedDict[int, Arrival]):
    """The expected gradients, by the id of the call, oldest first."""

    def forget_until(self, step: int) -> None:
        while self and next(iter(self.values())).step <= step:
            self.popitem(last=False)


class LossScale:
    """The loss's scale, from the gradient scalers of the thread that opens it."""

    def __init__(self) -> None:
        self.factor: Tensor | None = None
        """The scale of the step under way. It stays on its device, so nothing waits for it."""
        self.thread = threading.get_ident()

    def open(self) -> None:
        _followers.add(self)
        _patch.acquire(self)

    def close(self) -> None:
        _patch.release(self)
        _followers.discard(self)


_followers: set[LossScale] = set()


@torch_private.no_graph_from_here
def _scale(original: Callable[..., object], scaler: GradScaler, outputs: object) -> object:
    scaled = original(scaler, outputs)
    if not is_dynamo_compiling() and scaler.is_enabled() and (losses := nested.tensors(outputs)):
        here.state.log.drain()  # The start of a compiled step would otherwise clear the factor.
        factor = original(scaler, torch.ones(1, dtype=torch.float32, device=losses[0].device))
        assert isinstance(factor, Tensor)
        for follower in list(_followers):
            if follower.thread == threading.get_ident():
                follower.factor = factor
    return scaled


def _overrides() -> list[Override]:
    classes = [GradScaler, *GradScaler.__subclasses__()]
    return [wrap(cls, "scale", _scale) for cls in classes if "scale" in vars(cls)]


_patch = AttributePatch(_overrides)


class BackwardContext:
    """What is known of the backward pass under way, apart from its gradients."""

    def __init__(self, locator: Locator | None) -> None:
        self.locator = locator
        self.loss_scale = LossScale()

    def begin_step(self, is_measured: bool) -> None:
        self.loss_scale.factor = None
        if self.locator is not None:
            self.locator.is_on, self.locator.in_backward = is_measured, None

    def added_to(self, gradient: Measurement) -> Measurement:
        if self.locator is None and self.loss_scale.factor is None:
            return gradient
        source = None if self.locator is None else self.locator.in_backward
        return gradient._replace(loss_scale=self.loss_scale.factor, source=source)


class PassRecord(SiteRecord):
    def __init__(self, route: Route, has_graph: bool) -> None:
        super().__init__(route, "")
        self.has_graph = has_graph


def _has_graph() -> bool:
    return torch.is_grad_enabled() or here.state.in_reentrant_checkpoint


class Steps(CallTap[PassRecord]):
    """Knows whether the pass under way is one to measure."""

    def __init__(self, schedule: CallSchedule, first_is_due: bool) -> None:
        self._schedule = schedule
        self._position = self.new_cursor(schedule.start)
        self._is_due = False
        self._is_measured = self.new_cursor(first_is_due)  # A layer may run before the model does.
        self._is_in_pass = self.new_cursor(False)
        self.is_in_other_pass = self.new_cursor(False)
        self.has_run = False
        """Whether any site has fired since the optimiser's last step."""
        self.follows_optimizer = False
        """Whether the optimiser's steps count. If not, each call of the tap's module is one."""
        # What the optimiser's passes are like. Any other is an evaluation, and part of no step.
        self.needs_graph = self.needs_training_mode = False

    def begin(self) -> None:
        self._is_due = self._schedule.advance(self._position)
        self.resume()

    def start_again(self) -> None:
        self._position.set(self._schedule.start)
        self.begin()

    def resume(self) -> None:
        self._is_measured.set(self._is_due)

    def pause(self) -> bool:
        """Measure nothing for now. Returns whether the step is one to measure."""
        self._is_measured.set(False)
        return self._is_due

    def is_measured(self) -> bool:
        """Whether to measure a site that has just fired.

        Ask it for every firing. The model's own pass may run a part without gradients.
        """
        self.has_run = True
        if self.is_in_other_pass.get():
            return False
        return self._is_measured.get() and (
            not self.needs_graph or _has_graph() or self._is_in_pass.get()
        )

    def enter(self, route: Route, call: ModuleCall) -> None:
        drain_when_run()
        has_graph = _has_graph()
        if self.follows_optimizer:
            is_in_mode = route.module.training or not self.needs_training_mode
            self._is_measured.set(
                self._is_due and is_in_mode and (has_graph or not self.needs_graph)
            )
            self._is_in_pass.set(True)
        else:
            self._is_measured.set(self._schedule.advance(self._position))
        here.state.log.write(PassRecord(route, has_graph))

    def leave(self, route: Route, output: object) -> None:
        if self.follows_optimizer:
            self._is_in_pass.set(False)
            self.resume()


class SkipPassesWithoutGraph(CallTap[PassRecord]):
    """Keeps a trainer's generation and its reference passes out of the step's statistics."""

    def __init__(self, steps: Steps) -> None:
        self._steps = steps

    def enter(self, route: Route, call: ModuleCall) -> None:
        self._steps.is_in_other_pass.set(not _has_graph())

    def leave(self, route: Route, output: object) -> None:
        self._steps.is_in_other_pass.set(False)


class _Measure(Tap[Any]):
    skips_calls = True

    def __init__(self, steps: Steps, meter: Meter, context: BackwardContext) -> None:
        super().__init__()
        self.steps = steps
        self.meter = meter
        self.context = context

    def is_due(self, route: Route, name: str) -> bool:
        return self.steps.is_measured()


class StatisticsRecord(SiteRecord):
    """One firing's statistics. It must not hold the tensor, which a graph would then return."""

    is_integer = False
    source: Source | None = None

    def __init__(self, route: Route, key: str, elements: int, statistics: Numbers) -> None:
        super().__init__(route, key)
        self.elements = elements
        self.statistics = statistics


class MeasureValue(_Measure, Observer[StatisticsRecord]):
    def observe(self, route: Route, key: str, tensor: Tensor) -> None:
        statistics = self.meter.measure(tensor, route, key)
        if is_dynamo_compiling() and isinstance(statistics, Tensor):
            # A CUDA graph's next run would overwrite one of its outputs.
            statistics = lasting_copy(statistics)
        record = StatisticsRecord(route, key, tensor.numel(), statistics)
        record.is_integer = not (is_differentiable(tensor) or tensor.is_quantized)
        if not is_dynamo_compiling() and self.context.locator is not None:
            record.source = self.context.locator.source_of(tensor)
        here.state.log.write(record)


class MeasureGradient(_Measure, GradientTap):
    def __init__(
        self,
        steps: Steps,
        meter: Meter,
        context: BackwardContext,
        history: History,
        arrivals: Arrivals,
    ) -> None:
        super().__init__(steps, meter, context)
        self.history = history
        self.arrivals = arrivals

    def on_gradient(self, route: Route, key: str, call_id: int, gradient: Tensor) -> None:
        if (arrival := self.arrivals.get(call_id)) is None:
            return
        total, is_one_of_several = arrival.add(gradient)
        if total is None:
            self.on_refusal(route, key, call_id, REACHED_TWICE)
            return
        statistics = self.meter.measure(total, route, key)
        measured = Measurement(route.site(key), "backward", arrival.step, total.numel(), statistics)
        if is_one_of_several:
            measured = measured._replace(call_id=call_id)
        self.history.add(self.context.added_to(measured))

    def on_refusal(self, route: Route, key: str, call_id: int, refusal: str) -> None:
        self.history.explain_gradient(route.site(key), refusal)
        if (arrival := self.arrivals.pop(call_id, None)) is not None:
            self.history.drop_gradient(route.site(key), arrival.step)
