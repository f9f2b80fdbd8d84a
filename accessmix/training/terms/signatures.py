"""The arguments that a head or a loss takes, and the refusal of one that can't be called."""

from __future__ import annotations

import inspect
from collections.abc import Collection
from typing import Any

from torch import nn

from accessmix.errors import AccessError, listed, nearest
from accessmix.heads import FunctionStage

_ROTARY = "position_embeddings"
"""The blocks of transformers give this a default of None, and then fail on that."""


def _parameters(function: Any) -> list[inspect.Parameter] | None:
    if isinstance(function, FunctionStage):
        return _parameters(function.function)
    try:
        called = function.forward if isinstance(function, nn.Module) else function
        return list(inspect.signature(called).parameters.values())
    except (TypeError, ValueError):
        return None  # It is built in, and has no signature.


def argument_names(function: Any) -> list[str]:
    parameters = _parameters(function) or []
    return [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def positional_names(function: Any) -> list[str]:
    return [p.name for p in _parameters(function) or [] if p.kind <= p.POSITIONAL_OR_KEYWORD]


def check_arguments(
    function: Any, what: str, count: int, keywords: Collection[str], filled: Collection[str] = ()
) -> None:
    """Refuse a call with `count` arguments and `keywords`. The library gives those in `filled`."""
    parameters, name = _parameters(function), getattr(function, "__name__", type(function).__name__)
    if parameters is None:
        return
    kinds, by_position = {each.kind for each in parameters}, positional_names(function)
    if count > len(by_position) and inspect.Parameter.VAR_POSITIONAL not in kinds:
        raise AccessError(
            f"{what}, {name}, takes {listed(by_position)}, but would get {count} arguments. "
            "Give it fewer inputs."
        )
    free = [each for each in argument_names(function) if each not in by_position[:count]]
    for keyword in keywords:
        takes_any = inspect.Parameter.VAR_KEYWORD in kinds and keyword not in by_position
        if keyword not in free and not takes_any:
            raise AccessError(
                f"{what}, {name}, has no further argument {keyword!r}.{nearest(keyword, free)}"
            )
    is_block = type(function).__module__.startswith("transformers.") and "attention_mask" in free
    needed = [
        p.name for p in parameters if p.default is p.empty or (is_block and p.name == _ROTARY)
    ]
    if missing := [n for n in free if n in needed and n not in (*keywords, *filled)]:
        fix = f"Write {{'module': ..., 'inputs': {{{missing[0]!r}: ...}}}} in its place."
        if _ROTARY in missing:
            fix = "For a new block of the model's own kind, use am.heads.DecoderLayer()."
        raise AccessError(
            f"{what}, {name}, needs the arguments {listed(missing)}. "
            + (fix if "head" in what else "Add them to inputs.")
        )
