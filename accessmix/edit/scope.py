"""`edit`: replace the value, or the gradient, at sites."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from accessmix.capture.counting import (
    TOO_FEW_CALLS,
    Calls,
    CallSchedule,
    ChosenCalls,
    CountPerGenerate,
    CountsCalls,
    check_countable,
    counted_apart,
    read_calls,
)
from accessmix.core.gradients.tap import GradientTap
from accessmix.core.matching import Match
from accessmix.core.module_call import ModuleCall
from accessmix.core.route_set import MODEL, RouteSet
from accessmix.core.scope import Scope, switched
from accessmix.core.sites.kinds import FUNCTION
from accessmix.core.sites.selectors import Selector, Sites, parse_required
from accessmix.core.sites.tree import only_holds_modules
from accessmix.core.state import here
from accessmix.core.taps import EDIT_GRADIENT, CallTap, Editor, Route, SiteRecord
from accessmix.edit.changes import Change, read_change
from accessmix.engines.graphs import unless_traced
from accessmix.engines.tensors import same_shape, shape_of
from accessmix.errors import AccessError, check_flag, check_keys, errors_start_with, listed
from accessmix.torch_private import eager_only


class _Change(CountsCalls):
    """What the edits of values and of gradients share."""

    def __init__(self, change: Change, schedule: CallSchedule | None) -> None:
        super().__init__()
        self.change = change
        self.follow(schedule)
        self.must_recompute = torch.is_grad_enabled()

    def changed(self, route: Route, key: str, tensor: Tensor) -> Tensor:
        # There are two copies. The function may work in place on a tensor that others hold, and
        # the model may work in place on one that the user holds.
        if isinstance(self.change, Tensor):
            result: object = self.change
        else:
            copy = tensor.clone()
            result = self.change(copy)
            if result is None:
                result = copy
        if not isinstance(result, Tensor):
            raise AccessError(
                f"The edit at {route.site(key)!r} returned a {type(result).__name__}. "
                "Return one tensor, or None to leave the value alone."
            )
        if not same_shape(result, tensor):
            raise AccessError(
                f"The edit at {route.site(key)!r} gave the shape {list(shape_of(result))} where "
                f"the model has {list(shape_of(tensor))}. To broadcast, use "
                "`lambda h: v.expand_as(h)`; to edit only some calls, pass calls=."
            )
        if result.dtype != tensor.dtype or result.device != tensor.device:
            raise AccessError(
                f"The edit at {route.site(key)!r} gave dtype {result.dtype} on device "
                f"{result.device} where the model has {tensor.dtype} on {tensor.device}. "
                "Convert it, as in `lambda h: (h + v).to(h)`."
            )
        return result.clone()


class _EditValue(_Change, Editor):
    def edit(self, route: Route, key: str, tensor: Tensor) -> Tensor:
        return self.changed(route, key, tensor)


class _EditGradient(_Change, GradientTap):
    stage = EDIT_GRADIENT

    def on_gradient(self, route: Route, key: str, call_id: int, gradient: Tensor) -> Tensor:
        return self.changed(route, key, gradient)

    def on_refusal(self, route: Route, key: str, call_id: int, refusal: str) -> None:
        raise AccessError(f"Can't edit the gradient at {route.site(key)!r}: {refusal}.")


class _FollowModel(CallTap[SiteRecord]):
    """A tap that finds modules that were replaced without an assignment, as by `prepare_qat`."""

    pausable = False

    def __init__(self, routes: RouteSet) -> None:
        self._routes = weakref.ref(routes)

    def enter(self, route: Route, call: ModuleCall) -> None:
        routes = unless_traced(self._routes)
        if routes is not None and routes.tree.has_changed():
            routes.match_again(here.state)


class Edit(Scope):
    """What `edit` returns. It can be opened again; `calls` then counts from 0 again."""

    def __init__(
        self,
        model: nn.Module,
        changes: list[tuple[list[Selector], Change]],
        grad: bool,
        calls: ChosenCalls | None,
        strict: bool,
    ) -> None:
        super().__init__(model, strict)
        self._changes = changes
        self._tap = _EditGradient if grad else _EditValue
        self._calls = calls
        self._count: CountPerGenerate | None = None
        if calls is not None:
            self._advice = TOO_FEW_CALLS

    def _add_taps(self, routes: RouteSet) -> list[Match]:
        schedule = None if self._calls is None else self._calls.schedule()
        if schedule is not None:
            self._count = CountPerGenerate(routes)
            self._count.open()
        routes.add(_FollowModel(routes), MODEL)
        return [
            match
            for selectors, change in self._changes
            for group in ([selectors] if schedule is None else counted_apart(routes, selectors))
            for match in routes.add(self._tap(change, schedule), group)
        ]

    def _finish(self) -> None:
        if self._count is not None:
            self._count.close()
        self._count = None

    def _check(self, routes: RouteSet, required: list[Match]) -> None:
        super()._check(routes, required)
        # A model may use a layer's weights without calling it, which nothing can see.
        named = {
            route
            for selector, reached in required
            # `**@softmax` looks for the callers of a function, and names no module as one.
            if not (selector.kind is FUNCTION and selector.path[-1:] == ("**",))
            for route in reached
        }
        idle = [
            route.path
            for route in routes.routes()
            if route in named
            and route.kind.fires_in_call
            and not route.was_reached()
            and not only_holds_modules(route.module)
        ]
        if idle and self._calls is None:
            raise AccessError(
                f"The edit never reached {listed(idle)}, which the model didn't call. If that is "
                "expected, as with idle experts, pass strict=False."
            )


@eager_only
def edit(
    model: nn.Module,
    changes: Mapping[Any, Any] | None = None,
    *,
    sites: Sites | None = None,
    change: Any = None,
    grad: bool = False,
    calls: Calls | None = None,
    strict: bool = True,
    enabled: bool = True,
    **more: Any,
) -> Edit:
    """Replace the tensors at sites while the scope is open.

    >>> model = nn.Sequential(nn.Identity(), nn.ReLU())
    >>> with am.edit(model, {"0": lambda h: h + 2}):
    ...     model(torch.tensor([-1.0]))
    tensor([1.])

    Args:
        changes: Selector -> a tensor, or a function of the tensor. The function gets a copy, which
            it may change in place; if it returns None, the model goes on with that copy. A config
            can have "zero", `{"scale": 0.5}`, `{"add": file}` or `{"fn": dotted_path}`.
        sites: With `change`, one more entry of `changes`, in a form that a command line can set.
        grad: Replace gradients, for the forward passes made in the scope.
        calls: Edit only these calls of each site, counted from 0: a number, several, or a slice.
            Each call of the model's `generate` counts from 0 again.
        strict: Raise, when the scope ends, for a selector that edited nothing.
        enabled: If off, the scope does nothing.
    """
    check_keys(more, ("changes", "sites", "change", "grad", "calls", "strict", "enabled"), "edit")
    flags = check_flag(grad, "grad"), check_flag(strict, "strict")
    if not check_flag(enabled, "enabled"):
        return switched(Edit(model, [], flags[0], None, flags[1]), False)
    if not (isinstance(changes, Mapping) or (changes is None and sites is not None)):
        raise AccessError(
            f"edit takes a dict such as {{'blocks.3': lambda h: h + v}}, not {changes!r}. Or give "
            "it sites and a change."
        )
    if (sites is None) != (change is None):
        raise AccessError("An edit's sites and change go together. Set both, or neither.")
    parsed = []
    for where, written in [*(changes or {}).items(), *([] if sites is None else [(sites, change)])]:
        selectors = parse_required(where)
        if calls is not None:
            check_countable(selectors)
        with errors_start_with(f"The edit at {where!r}"):
            parsed.append((selectors, read_change(written)))
    return Edit(model, parsed, flags[0], None if calls is None else read_calls(calls), flags[1])
