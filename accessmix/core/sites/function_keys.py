"""What follows the `@` of a function site, such as `add.1:input.other`.

A selector's pattern and a site's key are both this text. The functions that a forward pass calls
here are cached, and Dynamo takes their results as constants, so no text is parsed in a pass.
"""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

from accessmix.core.sites.function_names import ATTENTION, usual_name
from accessmix.core.sites.wildcards import Pattern, glob
from accessmix.torch_private import run_while_tracing

ARGUMENTS, RESULT = ":input", ":output"
SCORES, WEIGHTS = "/scores", "/weights"

_KEY = re.compile(
    r"(?P<function>[A-Za-z_*][\w*]*)(?:\.(?P<number>[0-9*]+))?"
    r"(?:(?P<side>:input|:output)(?P<keys>(?:\.[^.]+)*)|(?P<inner>/[\w*]+))?"
)


class FunctionKey(NamedTuple):
    function: str
    number: str
    """Which of the function's calls within one call of the module; empty for all of them."""
    part: str
    """`ARGUMENTS`, `RESULT`, or a tensor inside the function, such as `WEIGHTS`."""
    keys: Pattern

    @property
    def calls(self) -> str:
        return self.function + "." + self.number if self.number else self.function

    def __str__(self) -> str:
        return spell(self.calls, self.part, ".".join(self.keys))

    def reaches(self, function: str, number: int, part: str) -> bool:
        return (
            glob(self.function, function)
            and glob(self.number or "*", str(number))
            and (glob(self.part, part) and (part in (ARGUMENTS, RESULT) or function == ATTENTION))
        )


def spell(calls: str, part: str, key: str) -> str:
    if key:
        return calls + part + "." + key
    return calls if part == RESULT else calls + part


@functools.lru_cache(maxsize=4096)
def read(text: str) -> FunctionKey | None:
    """None if `text` has another form."""
    found = _KEY.fullmatch(text)
    if found is None:
        return None
    function = found["function"] if "*" in found["function"] else usual_name(found["function"])
    part = found["side"] or found["inner"] or RESULT
    keys = tuple((found["keys"] or "").split(".")[1:])
    return FunctionKey(function, found["number"] or "", part, keys) if function else None


def parsed(text: str) -> FunctionKey:
    key = read(text)
    assert key is not None, text
    return key


def firing_name(function: str, number: int, part: str) -> str:
    """Names one part of one call, for `dispatch.fire`."""
    return f"{function}.{number}{part}"


@run_while_tracing
def wanted_parts(patterns: tuple[Pattern, ...], function: str, number: int) -> tuple[str, ...]:
    """The parts of this call that any of a route's patterns selects."""
    return _wanted_parts(patterns, function, number)


@functools.lru_cache(maxsize=16384)
def _wanted_parts(patterns: tuple[Pattern, ...], function: str, number: int) -> tuple[str, ...]:
    return tuple(
        part
        for part in (ARGUMENTS, SCORES, WEIGHTS, RESULT)
        if any(parsed(text).reaches(function, number, part) for (text,) in patterns)
    )


@run_while_tracing
def searches(patterns: tuple[Pattern, ...], name: str) -> tuple[tuple[str, str, Pattern], ...]:
    """For each pattern that selects the firing `name`: its site's calls and part, and its keys."""
    return _searches(patterns, name)


@functools.lru_cache(maxsize=16384)
def _searches(patterns: tuple[Pattern, ...], name: str) -> tuple[tuple[str, str, Pattern], ...]:
    firing = parsed(name)
    return tuple(
        (firing.calls if wanted.number else firing.function, firing.part, wanted.keys)
        for wanted in (parsed(text) for (text,) in patterns)
        if wanted.reaches(firing.function, int(firing.number), firing.part)
    )


@run_while_tracing
def keys_to_compare(pattern: str, key: str) -> tuple[Pattern, str] | None:
    """If `pattern` selects the calls and the part that `key` names: the keys into that of each."""
    wanted, site = parsed(pattern), parsed(key)
    if bool(wanted.number) != bool(site.number):
        return None
    is_reached = wanted.reaches(site.function, int(site.number or 0), site.part)
    return (wanted.keys, ".".join(site.keys)) if is_reached else None
