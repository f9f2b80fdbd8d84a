"""How a function site is spelled: the function's name, and all that follows the `@`.

One operation has many spellings: `x + y`, `x += y`, `x.add(y)` and `torch.add(x, y)`. They all get
one name, so that a selector survives a change from one to another.

A selector's pattern and a site's key are both this text. The functions that a forward pass calls
here are cached, and Dynamo takes their results as constants, so no text is parsed in a pass.
"""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from accessmix.core.sites.wildcards import Pattern, glob
from accessmix.torch_private import run_while_tracing

ATTENTION = "attention"
MULTI_HEAD = "multi_head_attention_forward"

_OPERATORS = {
    **{name: name for name in ("add", "sub", "mul", "div", "pow", "matmul")},
    **{name: "bitwise_" + name for name in ("and", "or", "xor")},
    "truediv": "div",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
}
_IN_PLACE_OPERATORS = {"__setitem__", *(f"__i{name}__" for name in _OPERATORS)}
_SYNONYMS = {
    **{side + name: usual for name, usual in _OPERATORS.items() for side in ("", "r", "i")},
    "scaled_dot_product_attention": ATTENTION,
    "invert": "bitwise_not",
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
    "true_divide": "div",
    "negative": "neg",
    "concat": "cat",
    "concatenate": "cat",
}

# These compute no tensor. They ask about one, or change how it is laid out or tracked.
# The last four are how Dynamo 2.14 spells the attributes `.T`, `.mT`, `.mH` and `.H`.
_NOT_SITES = frozenset(
    """
    __get__ __set__ __len__ __iter__ __bool__ __int__ __float__ __index__ __repr__ __format__
    __hash__ __contains__ __array__ size dim ndimension numel nelement stride storage_offset item
    tolist numpy data_ptr element_size get_device is_contiguous is_floating_point is_complex
    is_inference _is_view untyped_storage _set_grad_enabled register_hook retain_grad backward
    requires_grad_ detach_ squeeze_ unsqueeze_ t_ transpose_ swapaxes_ swapdims_ resize_ resize_as_
    as_strided_ set_ share_memory_ numpy_T mT mH matrix_H
    """.split()  # noqa: SIM905 - a list would take a line for each name.
)


def usual_name(name: str) -> str:
    """The name in a site of the function whose `__name__` is `name`."""
    name = name.partition(".")[0].strip("_")  # An operator's name ends in its overload.
    return _SYNONYMS.get(name, name)


def is_torch_function(name: str) -> bool:
    namespaces = (Tensor, F, torch)
    if name in (ATTENTION, "getitem", "setitem") or any(name in _names_in(n) for n in namespaces):
        return True
    package, _, rest = name.partition("_")
    return package in ("linalg", "fft", "special") and rest in _names_in(getattr(torch, package))


@functools.cache
def _names_in(namespace: object) -> frozenset[str]:
    """The names in `namespace`. Unlike `hasattr`, this makes torch import no package."""
    return frozenset(dir(namespace))


@run_while_tracing
def describe(name: str) -> tuple[str, bool]:
    """The usual name of the function with this `__name__`, and whether it always works in place.

    The name is empty if the function's calls are no sites.
    """
    return _describe(name)


@functools.cache
def _describe(name: str) -> tuple[str, bool]:
    if name in _NOT_SITES:
        return "", False
    operator = name.partition(".")[0]
    in_place = operator in _IN_PLACE_OPERATORS or (operator[-1:] == "_" and operator[-2:] != "__")
    return usual_name(name), in_place


@run_while_tracing
def parameter_names(function: Callable[..., object]) -> tuple[str, ...]:
    """The names of a function's positional parameters, as far as they are known."""
    return _parameter_names(function)


@functools.lru_cache(maxsize=1024)
def _parameter_names(function: Callable[..., object]) -> tuple[str, ...]:
    name = usual_name(function.__name__)
    if name == ATTENTION:
        return ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
    if function is Tensor.where:
        return ("input", "condition", "other")
    is_method = "Tensor" in getattr(function, "__qualname__", "")
    if inspect.isfunction(function) and not is_method:
        return _positional(function)
    # A builtin has no signature, but torch keeps a stand-in with one for most functions. A method,
    # and a function that works in place, go by the names of the plain function.
    stand_ins: dict[Any, Callable[..., object]] = torch.overrides.get_testing_overrides()
    own, plain = stand_ins.get(function), stand_ins.get(vars(torch).get(name) or vars(F).get(name))
    names = _positional((plain or own) if is_method else (own or plain))
    if is_method:
        return ("input", *names[1:]) if names[:1] in (("input",), ("self",)) else ("input",)
    return names


def _positional(function: Callable[..., object] | None) -> tuple[str, ...]:
    parameters = inspect.signature(function).parameters.values() if function else ()
    return tuple(p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD)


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
    """The part of the call: `ARGUMENTS`, `RESULT`, or a tensor inside it, such as `WEIGHTS`."""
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
    """Parse what follows the `@`. The result is None if `text` has another form."""
    match = _KEY.fullmatch(text)
    if match is None:
        return None
    function = match["function"] if "*" in match["function"] else usual_name(match["function"])
    part = match["side"] or match["inner"] or RESULT
    keys = tuple((match["keys"] or "").split(".")[1:])
    return FunctionKey(function, match["number"] or "", part, keys) if function else None


def parsed(text: str) -> FunctionKey:
    key = read(text)
    assert key is not None, text
    return key


def firing_name(function: str, number: int, part: str) -> str:
    """The name of one part of one call, for `dispatch.fire`."""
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
    """The site's calls and part, and the keys, of each pattern that selects the firing `name`."""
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
    """The keys of `pattern` and of `key` into one part of a call; None if it selects another."""
    wanted, site = parsed(pattern), parsed(key)
    if bool(wanted.number) != bool(site.number):
        return None
    is_reached = wanted.reaches(site.function, int(site.number or 0), site.part)
    return (wanted.keys, ".".join(site.keys)) if is_reached else None
