"""Tells an optional site that is misspelt, and would be absent for ever, from one that is idle."""

from __future__ import annotations

import inspect
import types
from typing import Any

from torch import nn

from accessmix.core.matching import Match
from accessmix.core.module_call import signature_of
from accessmix.core.sites import functions
from accessmix.core.sites.functions import is_torch_function
from accessmix.core.sites.kinds import FUNCTION, INPUT
from accessmix.core.sites.selectors import Selector
from accessmix.errors import AccessError, misspelt, nearest


def refuse_unknown_argument(selector: Selector, modules: list[nn.Module]) -> None:
    """Refuse an optional input that is misspelt, and would silently be absent for ever."""
    key = selector.pattern[0] if selector.kind is INPUT and selector.pattern else "*"
    known = {name for module in modules for name in signature_of(module).named}
    if "*" in key or key in known or key.lstrip("-").isdecimal():
        return
    kinds = [p.kind for m in modules for p in inspect.signature(m.forward).parameters.values()]
    if inspect.Parameter.VAR_KEYWORD not in kinds or misspelt(key, known):
        raise AccessError(f"{selector.text!r} names no argument of forward.{nearest(key, known)}")


def refuse_unknown_function(selector: Selector) -> None:
    function = functions.parsed(selector.pattern[0]).function if selector.kind is FUNCTION else "*"
    if "*" not in function and not is_torch_function(function):
        raise AccessError(f"{selector.text!r} can never fire: torch has no function {function!r}.")


def _texts_in(cls: type) -> set[str]:
    """The strings that stand in the methods of a layer."""
    own = [base for base in cls.__mro__ if not base.__module__.startswith("torch.")]
    methods = [
        inspect.unwrap(value)
        for base in own
        for value in vars(base).values()
        if inspect.isfunction(value)
    ]
    constants: list[Any] = [getattr(method, "__code__", None) for method in methods]
    for each in constants:
        constants += (
            each.co_consts
            if isinstance(each, types.CodeType)
            else each
            if isinstance(each, tuple)
            else ()
        )
    return {each for each in constants if isinstance(each, str) and each}


def is_misspelt(match: Match) -> bool:
    """Whether a site that didn't fire is misspelt. A layer may register it in some calls only."""
    selector, routes = match
    if selector.kind.fires_in_call:
        return any(route.offered or route.fired for route in routes)
    others = {key for route in routes for key in (*route.offered, *route.fired)}
    texts = {
        value for route in routes for value in vars(route.module).values() if isinstance(value, str)
    }
    texts = (
        texts.union(*(_texts_in(cls) for cls in {type(route.module) for route in routes})) - others
    )
    name = selector.pattern[0]
    return (
        bool(others)
        and "*" not in name
        and not any(name.startswith(text) for text in texts if text)
    )
