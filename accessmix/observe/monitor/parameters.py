"""The monitor's hooks on parameters and on optimisers, which no site leads to."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import (
    Optimizer,
)
from torch.utils.hooks import RemovableHandle

from accessmix import torch_private
from accessmix.core.sites.tree import Tree
from accessmix.core.state import here
from accessmix.engines import sharding
from accessmix.engines.optimizer_steps import parameter_ids
from accessmix.observe.monitor.history import Direction, History, Measurement
from accessmix.observe.monitor.point import Numbers
from accessmix.observe.monitor.statistics import as_floats, measure_built_in, rms_of
from accessmix.observe.monitor.taps import BackwardContext


def named_parameters(tree: Tree, within: Iterable[nn.Module]) -> dict[str, nn.Parameter]:
    """The parameters of some modules, under names that leave out wrappers, as paths do."""
    wanted = {id(parameter) for module in within for parameter in module.parameters()}
    parameters = {}
    for path, module in tree.modules().values():
        for name, parameter in module.named_parameters(path, recurse=False):
            if id(parameter) in wanted:
                wanted.remove(id(parameter))
                parameters[name] = parameter
    return parameters


class ParameterWatch:
    """Checks each parameter's gradient. If it `keeps` statistics, it measures updates too.

    A measured step's backward pass and update may come after later steps, as they do when
    gradients are accumulated. So it is the first of each after a measured step that is measured.
    """

    def __init__(
        self,
        parameters: dict[str, nn.Parameter],
        history: History,
        context: BackwardContext,
        grad: bool,
        keeps: bool,
    ) -> None:
        self._parameters = parameters
        self._history = history
        self._context = context
        self._grad = grad
        self._keeps = keeps
        self._state = here.state
        self._unhooked = dict(parameters)
        self._handles: list[RemovableHandle] = []
        self._step = -1  # The last measured step that can have a backward pass.
        self._is_current = False
        self._awaits_gradient: set[str] = set()
        self._awaits_update: set[str] = set()
        self._before_update: dict[str, Tensor] = {}

    def open(self) -> None:
        self._hook_trainable()

    def close(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def begin_step(self, step: int, is_measured: bool) -> None:
        self._is_current = is_measured
        if is_measured:
            self._step = step
            self._awaits_gradient = set(self._parameters)
            self._awaits_update = set(self._parameters)
            self._hook_trainable()

    def _hook_trainable(self) -> None:
        """Hook the parameters that can be by now. A frozen or lazy one can't, but may change."""
        for name, parameter in list(self._unhooked.items()):
            if not nn.parameter.is_lazy(parameter) and parameter.requires_grad:
                hook = functools.partial(self._on_gradient, name)
                self._handles.append(parameter.register_post_accumulate_grad_hook(hook))
                del self._unhooked[name]

    @torch_private.eager_only
    def _on_gradient(self, name: str, parameter: Tensor) -> None:
        self._state.log.drain()  # Compiled code may have left the start of this step there.
        if self._state.paused or not (self._is_current or name in self._awaits_gradient):
            return
        self._awaits_gradient.discard(name)
        gradient = parameter.grad if self._grad else None
        if not parameter.numel():
            return
        if self._keeps:
            self._add(name, "forward", measure_built_in(as_floats(parameter)))
        if gradient is not None and self._keeps:
            self._add(name, "backward", measure_built_in(as_floats(gradient)))
        elif gradient is not None:
            self._add(name, "backward", _finite_if_all_are(gradient))

    def _add(self, name: str, direction: Direction, statistics: Numbers) -> None:
        parameter = self._parameters[name]
        measurement = Measurement(name, direction, self._step, parameter.numel(), statistics, True)
        if direction == "backward":
            measurement = self._context.added_to(measurement)
        elif self._context.locator is not None:
            measurement = measurement._replace(source=self._context.locator.source_of(parameter))
        self._history.add(measurement)

    def before_optimizer(self, optimizer: Optimizer, has_closure: bool) -> None:
        self._state.log.drain()
        stepped = parameter_ids([optimizer]) if self._keeps else set()
        # A closure runs the model, so it can't be known yet whether its step will be measured.
        self._before_update = {
            name: parameter.detach().clone()
            for name, parameter in self._parameters.items()
            if (has_closure or name in self._awaits_update) and name not in self._unhooked
            if id(parameter) in stepped and parameter.numel()
        }

    def after_optimizer(self) -> None:
        copies, self._before_update = self._before_update, {}
        self._state.log.drain()
        for name, copy in copies.items():
            if name not in self._awaits_update:
                continue
            self._awaits_update.remove(name)
            after, before = self._parameters[name].detach(), copy
            if not copy.is_complex():  # In half precision, the difference would be rounded.
                after, before = as_floats(after), as_floats(before)
            change = rms_of(as_floats(after - before))
            ratio = torch.where(change == 0, 0, change / rms_of(as_floats(before)))
            self._add(name, "update", torch.stack([change, ratio]))


def _finite_if_all_are(gradient: Tensor) -> Numbers:
    """A number that is finite if this rank's part of a gradient is, in one pass with no copy."""
    values: Any = gradient.detach()
    values = sharding.local(values)
    values = values.coalesce().values() if values.is_sparse else values
    if values.dtype not in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        values = as_floats(values)
    if not values.numel():
        return torch.zeros(1, device=values.device)
    # A sum is faster, but it can overflow where no element has, so it can only clear a gradient.
    if values.is_cpu and math.isfinite(total := values.sum().item()):
        return (total,)
    low, high = torch.aminmax(values)
    return torch.maximum(-low, high).reshape(1)
