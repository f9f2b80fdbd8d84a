"""`edit`: replace the value, or the gradient, at sites."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from accessmix.core.discarded import discarded_error, is_discarded
from accessmix.core.gradients import GradientTap
from accessmix.core.scope import Scope
from accessmix.core.selectors import REGISTERED, Selector, has_wildcard, parse_required
from accessmix.core.state import Clock, Record, here
from accessmix.core.taps import EDIT, EDIT_GRADIENT, Route, Tap, Turn, take_turn
from accessmix.core.torch_private import eager_only
from accessmix.core.wiring import Request, Wiring
from accessmix.errors import AccessError, check_count, check_flag

Change = Tensor | Callable[[Tensor], Tensor | None]
Calls = int | Iterable[int] | slice

MAX_CALL = 1_000_000


class _Edit(Tap):
    rank = EDIT

    def __init__(self, change: Change, first_turn: Turn | None) -> None:
        self.change = change
        self.first_turn = first_turn
        self.always_due = first_turn is None
        self.must_replay = torch.is_grad_enabled()

    def prepare(self, routes: list[Route]) -> list[Clock]:
        clocks = super().prepare(routes)
        for route in [] if self.always_due else routes:
            names = [pattern[0] for pattern in route.patterns] if route.kind == REGISTERED else [""]
            route.turns = {name: Clock(self.first_turn) for name in names}
            clocks += route.turns.values()
        return clocks

    def is_due(self, route: Route, key: str) -> bool:
        return take_turn(route.turns[key])

    def apply(self, route: Route, key: str, tensor: Tensor) -> Tensor | None:
        if route.kind == REGISTERED and is_discarded():
            raise discarded_error(route.site(key), "an edit would change nothing")
        here.state.log.write(Record(route, key, None))
        return self.changed(route, key, tensor)

    def changed(self, route: Route, key: str, tensor: Tensor) -> Tensor:
        # Copies both ways: the function may work in place on a tensor that others hold, and the
        # model may work in place on one that the user holds.
        if isinstance(self.change, Tensor):
            result: object = self.change
        else:
            given = tensor.clone()
            result = self.change(given)
            if result is None:
                result = given
        if not isinstance(result, Tensor):
            raise AccessError(
                f"The edit at {route.site(key)!r} returned a {type(result).__name__}. "
                "Return one tensor, or None to leave the value alone."
            )
        if result.shape != tensor.shape:
            raise AccessError(
                f"The edit at {route.site(key)!r} gave the shape {list(result.shape)} where the "
                f"model has {list(tensor.shape)}. To broadcast, use `lambda h: v.expand_as(h)`; "
                "to edit only some calls, pass calls=."
            )
        if result.dtype != tensor.dtype or result.device != tensor.device:
            raise AccessError(
                f"The edit at {route.site(key)!r} gave dtype {result.dtype} on device "
                f"{result.device} where the model has {tensor.dtype} on {tensor.device}. "
                "Convert it, as in `lambda h: (h + v).to(h)`."
            )
        return result.clone()


class _EditGradient(_Edit, GradientTap):
    rank = EDIT_GRADIENT
    unfreezes = False

    def apply(self, route: Route, key: str, tensor: Tensor) -> Tensor | None:
        return GradientTap.apply(self, route, key, tensor)

    def on_gradient(self, route: Route, key: str, ticket: int, gradient: Tensor) -> Tensor:
        return self.changed(route, key, gradient)


class Edit(Scope):
    """What `edit` returns. It can be opened again; `calls` then counts from 0 again."""

    def __init__(
        self,
        model: nn.Module,
        changes: list[tuple[list[Selector], Change]],
        grad: bool,
        first_turn: Turn | None,
        strict: bool,
    ) -> None:
        super().__init__(model, strict)
        self._changes = changes
        self._tap = _EditGradient if grad else _Edit
        self._first_turn = first_turn
        if first_turn is not None:
            self._advice = " Or it was called too few times for calls=, which counts from 0."

    def _wire(self, wiring: Wiring) -> list[Request]:
        return [
            request
            for selectors, change in self._changes
            for request in wiring.add(self._tap(change, self._first_turn), selectors)
        ]


def _turns(calls: Calls) -> Turn:
    """The chain of turns for `calls`; its last link repeats for ever."""
    if isinstance(calls, slice):
        if calls.step not in (None, 1):
            raise AccessError(f"calls takes no slice with a step. Use a range for {calls!r}.")
        start = check_count(calls.start or 0, "The start of calls")
        end = start + 1 if calls.stop is None else check_count(calls.stop, "The end of calls")
        chosen, onward = set(range(start, min(end, start + MAX_CALL + 2))), calls.stop is None
    else:
        numbers = calls if isinstance(calls, Iterable) else [calls]
        chosen, onward = {check_count(number, "Each of calls") for number in numbers}, False
    if not chosen or max(chosen) > MAX_CALL:
        raise AccessError(
            f"calls must name at least one call, and none beyond {MAX_CALL:,}. "
            "For every call from n on, pass slice(n, None)."
        )
    turn = Turn(onward)
    for number in range(max(chosen), -1, -1):
        turn = Turn(number in chosen, turn)
    return turn


@eager_only
def edit(
    model: nn.Module,
    changes: Mapping[Any, Change],
    *,
    grad: bool = False,
    calls: Calls | None = None,
    strict: bool = True,
) -> Edit:
    """Replace the tensors at sites while the scope is open.

    >>> model = nn.Sequential(nn.Identity(), nn.ReLU())
    >>> with am.edit(model, {"0": lambda h: h + 2}):
    ...     model(torch.tensor([-1.0]))
    tensor([1.])

    Args:
        changes: Selector -> a tensor, or a function of the tensor. The function gets a copy, which
            it may change in place; if it returns None, the model goes on with that copy.
        grad: Replace gradients, for the forward passes made in the scope.
        calls: Edit only these calls of each site, counted from 0: a number, several, or a slice.
        strict: Raise, when the scope ends, for a selector that edited nothing.
    """
    if not isinstance(changes, Mapping):
        raise AccessError(
            f"edit takes a dict such as {{'blocks.3': lambda h: h + v}}, not {changes!r}."
        )
    parsed = []
    for sites, change in changes.items():
        if not (isinstance(change, Tensor) or callable(change)):
            raise AccessError(
                f"The edit at {sites!r} is a {type(change).__name__}. Give a tensor or a function, "
                "such as torch.zeros_like."
            )
        selectors = parse_required(sites)
        for selector in selectors:
            if calls is not None and selector.kind == REGISTERED and has_wildcard(selector.pattern):
                raise AccessError(
                    f"calls counts for each registered name, so {selector.text!r} has to spell "
                    "its names out, as in 'blocks.3/{q,k}'."
                )
        parsed.append((selectors, change))
    first_turn = None if calls is None else _turns(calls)
    return Edit(model, parsed, check_flag(grad, "grad"), first_turn, check_flag(strict, "strict"))
