"""Finds out how a trainer's code calls the model, by running that code without gradients."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from accessmix.core.matching import Match
from accessmix.core.module_call import ModuleCall
from accessmix.core.route_set import MODEL, RouteSet
from accessmix.core.scope import Scope, paused
from accessmix.core.sites.selectors import Selector, output_of
from accessmix.core.sites.tree import Tree
from accessmix.core.taps import CallTap, Route, SiteRecord
from accessmix.engines import no_grad_depth, patches
from accessmix.model import adapters, logits
from accessmix.training.teachers.arguments import Arguments
from accessmix.training.terms.term import LABELS, Batch

DECODER_IDS = "decoder_input_ids"
LabelsOf = Callable[[Batch, Batch], Tensor | None]
"""A trainer's way to the labels of a call, from its batch and the call's arguments."""


class StandIn(NamedTuple):
    """The modules whose calls say what a call of the model does, if that is given no tensors."""

    backbone: list[Selector]
    """That of a model of transformers, which takes the model's own arguments.

    Some trainers call the backbone alone. To get past DDP and FSDP, they may do that inside a call
    of the model that has none of its real arguments.
    """
    inner_models: list[Selector]
    """The models of transformers inside any other. A call that runs none is served from a cache."""

    def selectors(self) -> list[Selector]:
        return self.backbone + self.inner_models


def stand_in(tree: Tree) -> StandIn:
    model: Any = tree.root
    model = Tree(model.get_base_model()).root if adapters.is_peft_model(model) else model
    if not logits.is_transformers_model(model):
        paths = [
            path for path, each in tree.modules().values() if logits.is_transformers_model(each)
        ]
        outermost = [p for p in paths if not any(p.startswith(each + ".") for each in paths)]
        return StandIn([], [output_of(path) for path in outermost])
    if model.base_model is model:
        return StandIn([], [])
    return StandIn([output_of(tree.modules()[id(Tree(model.base_model).root)][0])], [])


def has_tensors(inputs: Mapping[str, object]) -> bool:
    """Whether a call's arguments hold examples, and not just containers and numbers."""
    return any([isinstance(each, Tensor) and each.dim() > 0 for each in inputs.values()])


def later_tensors(inputs: Mapping[str, object]) -> list[str]:
    """The names of a call's tensors, but for the first: that is often the batch's with noise."""
    return [key for key in inputs if isinstance(inputs[key], Tensor)][1:]


def merged(
    batch: Batch,
    inputs: Batch,
    first: Iterable[str],
    labels_of: LabelsOf | None,
) -> Batch:
    """What terms are given: a batch, and a call's `inputs`, of which those in `first` prevail."""
    given = {**inputs, **batch, **{key: inputs[key] for key in first if key in inputs}}
    if labels_of is not None and given.get(LABELS) is None:
        labels = labels_of(batch, inputs)
        return given if labels is None else {**given, LABELS: labels}
    return given


class ModelCall(NamedTuple):
    arguments: Arguments
    inputs: dict[str, object]
    """The arguments by name."""
    is_stand_in: bool


class Rehearsed(NamedTuple):
    calls: list[ModelCall]
    """The calls that would have had gradients."""
    ran_before: bool
    """Whether the model had run without gradients before the first of them."""
    result: Any
    """What the function has returned; None if it was stopped."""


class _Stopped(BaseException):
    """It passes the handlers in a trainer's code, which catch an `Exception`."""


class _Report(CallTap[SiteRecord]):
    pausable = False

    def __init__(
        self, on_enter: Callable[[ModuleCall], None], on_leave: Callable[[], None]
    ) -> None:
        self._on_enter, self._on_leave = on_enter, on_leave

    def enter(self, route: Route, call: ModuleCall) -> None:
        self._on_enter(call)

    def leave(self, route: Route, output: object) -> None:
        self._on_leave()


class _Calls(Scope):
    """Finds the calls that `PassScope` would take for passes."""

    def __init__(
        self, model: nn.Module, stand_in: StandIn, stops: Callable[[ModelCall], bool]
    ) -> None:
        super().__init__(model, strict=False)
        self._stand_in, self._stops = stand_in, stops
        self._depth = no_grad_depth.depth.blocks
        self._open: list[ModelCall | None] = []
        self._stand_ins: list[ModelCall] = []
        self.calls: list[ModelCall] = []
        self.ran_before = False

    def _add_taps(self, routes: RouteSet) -> list[Match]:
        routes.add(_Report(self._enter_model, self._leave_model), MODEL)
        routes.add(_Report(self._enter_backbone, lambda: None), self._stand_in.selectors())
        return []

    def _found(self, call: ModuleCall, is_stand_in: bool) -> ModelCall | None:
        if no_grad_depth.depth.blocks > self._depth:
            self.ran_before |= not (self.calls or self._stand_ins)
            return None
        # The model may write to a dict that it is given.
        args = tuple(dict(each) if type(each) is dict else each for each in call.args)
        call = ModuleCall(call.signature, args, dict(call.kwargs))
        found = ModelCall(Arguments(args, call.kwargs), call.inputs(), is_stand_in)
        if is_stand_in and self._stand_in.inner_models:
            found = (self._open[0] or found)._replace(is_stand_in=True)
        is_final = is_stand_in or has_tensors(found.inputs) or not self._stand_in.selectors()
        if is_final and self._stops(found):
            self.calls.append(found)
            raise _Stopped
        return found

    def _enter_model(self, call: ModuleCall) -> None:
        self._open.append(None if self._open else self._found(call, False))

    def _enter_backbone(self, call: ModuleCall) -> None:
        is_in_own_call = any(each is None or has_tensors(each.inputs) for each in self._open)
        is_part = bool(self._stand_in.inner_models) and not self._open
        if not (is_in_own_call or is_part) and (found := self._found(call, True)) is not None:
            self._stand_ins.append(found)

    def _leave_model(self) -> None:
        if (call := self._open.pop()) is not None:
            self.add_pass(call)

    def add_pass(self, call: ModelCall | None) -> None:
        if self._stand_in.selectors() and (call is None or not has_tensors(call.inputs)):
            if len(self._stand_ins) == 1:
                call = self._stand_ins[0]
            elif not self._stand_ins:
                call = None
        self.calls += [] if call is None else [call]
        self._stand_ins = []


def rehearse(
    model: nn.Module,
    stand_in: StandIn,
    function: Callable[[], object],
    stops: Callable[[ModelCall], bool],
) -> Rehearsed:
    """Run `function` unseen by any scope, up to any call of `model` that `stops` it."""
    result = None
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.callback(torch.clear_autocast_cache)  # It would hold weights that have no graph.
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(paused())
        patches.NO_GRAD_DEPTH.acquire(stack)
        stack.callback(patches.NO_GRAD_DEPTH.release, stack)
        scope = stack.enter_context(_Calls(model, stand_in, stops))
        with contextlib.suppress(_Stopped):
            result = function()
            scope.add_pass(None)
    return Rehearsed(scope.calls, scope.ran_before, result)


def tensors_by_name(call: ModelCall) -> dict[str, Tensor]:
    """A call's tensors. Those in a dict, which some models take, go by their keys."""
    named: dict[str, object] = {}
    for name, value in call.inputs.items():
        named |= dict(value) if isinstance(value, Mapping) else {name: value}
    return {name: t for name, t in named.items() if isinstance(t, Tensor) and t.dim() > 0}
