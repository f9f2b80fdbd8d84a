"""The selector language: text to `Selector`, and wildcards. It knows nothing of models."""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import nn

from accessmix.errors import AccessError, nearest

MAX_LENGTH = 2000
MAX_ALTERNATIVES = 1024

INPUT = "input"
OUTPUT = "output"
REGISTERED = "registered"
CALL = "call"  # Not a tensor: the start and the end of a module's call.

Pattern = tuple[str, ...]
Segment = str | type[nn.Module]
Sites = str | int | type[nn.Module] | Iterable["Sites"]

_BRACES = re.compile(r"\{([^{}]*)\}")
_PATH_END = re.compile(r"[:/]")


class Selector(NamedTuple):
    """One alternative of a selector."""

    text: str
    path: tuple[Segment, ...]
    kind: str
    pattern: Pattern  # Keys into an input or output, or one registered name.


def parse_all(sites: Sites) -> list[Selector]:
    """Parse a selector, a class, or any nesting of lists of them."""
    if isinstance(sites, str):
        return list(_parse(sites))
    if isinstance(sites, type) and issubclass(sites, nn.Module):
        return [Selector(f"**.<{sites.__name__}>", ("**", sites), OUTPUT, ())]
    if isinstance(sites, int) and not isinstance(sites, bool):
        return list(_parse(str(sites)))  # YAML's reading of a child of nn.Sequential.
    if isinstance(sites, Iterable) and not hasattr(sites, "keys") and not hasattr(sites, "to"):
        return [selector for site in sites for selector in parse_all(site)]
    shown = f"an instance of {type(sites).__name__}" if hasattr(sites, "to") else repr(sites)
    raise AccessError(
        f"A selector is a path such as 'blocks.3', a module class, or a list of them, not {shown}. "
        "In YAML, put quotes around one that starts with * or { or looks like a number."
    )


def parse_required(sites: Sites) -> list[Selector]:
    selectors = parse_all(sites)
    if not selectors:
        raise AccessError(
            "No site was given. Pass a selector such as 'blocks.3', or '**' for every module."
        )
    return selectors


@functools.lru_cache(maxsize=16384)
def _parse(text: str) -> tuple[Selector, ...]:
    if len(text) > MAX_LENGTH:
        raise _bad(text[:40] + "...", f"it is longer than {MAX_LENGTH} characters. Split it up")
    pieces = _BRACES.split(text)
    if any("{" in piece or "}" in piece for piece in pieces):
        raise _bad(text, "its braces are unmatched or nested. Write them as in 'blocks.{1,3}'")
    choices = [
        [choice.strip() for choice in piece.split(",")] if index % 2 else [piece]
        for index, piece in enumerate(pieces)
    ]
    if math.prod(map(len, choices)) > MAX_ALTERNATIVES:
        raise _bad(text, f"it expands to more than {MAX_ALTERNATIVES} alternatives. Use * instead")
    alternatives = dict.fromkeys("".join(parts) for parts in itertools.product(*choices))
    if "" in alternatives and text:
        raise _bad(text, "one of its alternatives is empty. Write '' alone for the root")
    return tuple(map(_parse_alternative, alternatives))


def _parse_alternative(text: str) -> Selector:
    path, kind, rest = split_site(text)
    if kind not in (INPUT, OUTPUT, REGISTERED):
        hint = nearest(kind, (INPUT, OUTPUT), most=1)
        raise _bad(text, f"':' must be followed by 'input' or 'output', not {kind!r}.{hint[:-1]}")
    segments = tuple(path.split(".")) if path else ()
    pattern = () if rest is None else (rest,) if kind == REGISTERED else tuple(rest.split("."))
    if "" in segments or "" in pattern:
        raise _bad(text, "it has an empty part. Remove the stray '.', ',' or '/'")
    for segment in segments:
        if "**" in segment and segment != "**":
            raise _bad(text, "'**' must be a whole segment, as in 'encoder.**.mlp'")
    return Selector(text, segments, kind, pattern)


def _bad(text: str, cause: str) -> AccessError:
    return AccessError(f"Can't read the selector {text!r}: {cause}.")


def split_site(site: str) -> tuple[str, str, str | None]:
    """The module path, the kind, and the keys or registered name if there are any."""
    end = _PATH_END.search(site)
    if end is None:
        return site, OUTPUT, None
    path, rest = site[: end.start()], site[end.end() :]
    if end.group() == "/":
        return path, REGISTERED, rest
    kind, dot, keys = rest.partition(".")
    return path, kind, keys if dot else None


def site_name(path: str, kind: str, key: str) -> str:
    """The one spelling under which a site is reported."""
    if kind == REGISTERED:
        return path + "/" + key
    if key:
        return path + ":" + kind + "." + key
    return path + ":input" if kind == INPUT else path


def glob(pattern: str, text: str) -> bool:
    """Match with `*` alone. Plain string methods, as Dynamo has to trace it."""
    if "*" not in pattern:
        return pattern == text
    parts = pattern.split("*")
    if not text.startswith(parts[0]):
        return False
    position = len(parts[0])
    for part in parts[1:-1]:
        position = text.find(part, position)
        if position < 0:
            return False
        position += len(part)
    return len(text) - position >= len(parts[-1]) and text.endswith(parts[-1])


def has_wildcard(pattern: Pattern) -> bool:
    return "*" in "".join(pattern)


def covers(kind: str, pattern: Pattern, key: str) -> bool:
    """Whether `pattern` yields the site with these keys or this registered name."""
    if kind == REGISTERED:
        return glob(pattern[0], key)
    if not has_wildcard(pattern):
        return ".".join(pattern) == key
    keys = key.split(".")
    return len(keys) >= len(pattern) and all(glob(p, keys[i]) for i, p in enumerate(pattern))


def path_matches(segments: Sequence[str], path: str) -> bool:
    """Match a module path as text, where no model is at hand."""
    names = path.split(".") if path else []
    reached = {0}
    for segment in segments:
        if segment == "**":
            reached = set(range(min(reached), len(names) + 1))
        else:
            reached = {n + 1 for n in reached if n < len(names) and glob(segment, names[n])}
        if not reached:
            return False
    return len(names) in reached


def is_class_segment(segment: Segment) -> bool:
    return not isinstance(segment, str) or (segment[0] == "<" and segment[-1] == ">")
