"""The selector language: from text to `Selector`. It knows nothing of models."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import math
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeGuard

from torch import nn

from accessmix.core.sites import functions
from accessmix.core.sites.functions import is_torch_function
from accessmix.core.sites.kinds import FUNCTION, INPUT, OUTPUT, REGISTERED, SiteKind
from accessmix.core.sites.wildcards import Pattern
from accessmix.errors import AccessError, check_keys

MAX_LENGTH = 2000
MAX_ALTERNATIVES = 1024
MAX_LIST_DEPTH = 32

Segment = str | type[nn.Module]
Sites = str | int | type[nn.Module] | Iterable["Sites"]

_BRACES = re.compile(r"\{([^{}]*)\}")
_RANGE = re.compile(r"(-?[0-9]{1,9})\.\.(-?[0-9]{1,9})(?:\.\.([1-9][0-9]{0,8}))?")
_PATH_END = re.compile(r"[:/]")
_AFTER_COLON = {"input": INPUT, "output": OUTPUT}


class Selector(NamedTuple):
    """One alternative of a selector: `blocks.{1,3}` gives two."""

    text: str
    path: tuple[Segment, ...]
    kind: SiteKind
    pattern: Pattern

    def covers(self, key: str) -> bool:
        """Whether this selector yields the site with `key`, at a module that it matches."""
        return self.kind.covers(self.pattern, key)


class SiteName(NamedTuple):
    """A site's text, taken apart."""

    path: str
    kind: SiteKind
    keys: str | None


def output_of(path: str) -> Selector:
    """The output of the module at `path`, whatever characters the path holds."""
    return Selector(path, split_path(path), OUTPUT, ())


def spelled(selectors: Iterable[Selector]) -> list[Sites]:
    """What `parse_all` would read as these selectors."""
    return [
        each.path[-1] if each.path and isinstance(each.path[-1], type) else each.text
        for each in selectors
    ]


def split_path(path: str) -> tuple[str, ...]:
    return tuple(path.split(".")) if path else ()


def parse_all(sites: Sites, depth: int = 0) -> list[Selector]:
    """Parse a selector, a class, or any nesting of lists of them."""
    if isinstance(sites, str):
        return list(_parse(sites))
    if isinstance(sites, type) and issubclass(sites, nn.Module):
        return [Selector(f"**.<{sites.__name__}>", ("**", sites), OUTPUT, ())]
    if isinstance(sites, int) and not isinstance(sites, bool):
        return list(_parse(str(sites)))  # YAML reads the name of a Sequential's child as a number.
    if type(sites) is tuple or _is_list_like(sites):
        if depth == MAX_LIST_DEPTH:
            raise AccessError(f"Lists of selectors nest at most {depth} deep. Pass a flat list.")
        # The order of a set differs from process to process.
        ordered = sorted(sites, key=repr) if isinstance(sites, (set, frozenset)) else sites
        return [selector for site in ordered for selector in parse_all(site, depth + 1)]
    shown = f"an instance of {type(sites).__name__}" if hasattr(sites, "to") else repr(sites)
    raise AccessError(
        f"A selector is a path such as 'blocks.3', a module class, or a list of them, not {shown}. "
        "In YAML, put quotes around one that starts with * or { or looks like a number."
    )


def _is_list_like(sites: object) -> TypeGuard[Iterable[Sites]]:
    """Whether `sites` is a collection. Mappings, tensors and modules iterate too, but aren't."""
    return isinstance(sites, Iterable) and not hasattr(sites, "keys") and not hasattr(sites, "to")


def check_ordered(sites: object, why: str) -> None:
    if isinstance(sites, (set, frozenset)) and len(sites) > 1:
        raise AccessError(f"A set of selectors has no order, but {why}. Pass a list.")
    for each in sites if isinstance(sites, (list, tuple)) else ():
        check_ordered(each, why)


def parse_required(sites: Sites) -> list[Selector]:
    selectors = parse_all(sites)
    if not selectors:
        raise AccessError(
            "No site was given. Pass a selector such as 'blocks.3', or '**' for every module."
        )
    return selectors


def with_config_sites(
    function: Callable[..., object], sites: tuple[Sites, ...], more: dict[str, Any]
) -> tuple[Sites, ...]:
    """Let `function(model, **cfg.node)` work, with the selectors under the key `sites`."""
    valid = [
        name for name in inspect.signature(function).parameters if name not in ("model", "more")
    ]
    check_keys(more, valid, f"the options of {function.__name__}")
    return sites if more.get("sites") is None else (*sites, more["sites"])


@functools.lru_cache(maxsize=16384)
def _parse(text: str) -> tuple[Selector, ...]:
    if len(text) > MAX_LENGTH:
        raise _bad(text[:40] + "...", f"it is longer than {MAX_LENGTH} characters. Split it up")
    pieces = _BRACES.split(text)
    if any("{" in piece or "}" in piece for piece in pieces):
        raise _bad(text, "its braces are unmatched or nested. Write them as in 'blocks.{1,3}'")
    choices = [_choices(p, text) if index % 2 else [p] for index, p in enumerate(pieces)]
    if math.prod(map(len, choices)) > MAX_ALTERNATIVES:
        raise _bad(text, f"it expands to more than {MAX_ALTERNATIVES} alternatives. Use * instead")
    # Repeats stay, because a term pairs its sites with its inputs' sites by position.
    alternatives = ["".join(parts) for parts in itertools.product(*choices)]
    if "" in alternatives and text:
        raise _bad(text, "one of its alternatives is empty. Write '' alone for the root")
    return tuple(map(_parse_alternative, alternatives))


def _choices(inside_braces: str, text: str) -> list[str]:
    choices = []
    for choice in map(str.strip, inside_braces.split(",")):
        bounds = _RANGE.fullmatch(choice)
        choices += [choice] if bounds is None else _numbers(*bounds.groups("1"), text=text)
    return choices


def _numbers(*bounds: str, text: str) -> list[str]:
    """What `first..last..step` stands for. As in a shell, it may count down, and `08` is padded."""
    first, last, step = map(int, bounds)
    if (first < 0) != (last < 0):
        raise _bad(
            text,
            "a range counts from the start of a list or from its end, not from both. "
            "Write it as '{2..11}' or as '{-10..-1}'",
        )
    direction = 1 if first <= last else -1
    # One more than the limit is enough for the caller to refuse the selector.
    numbers = range(first, last + direction, step * direction)[: MAX_ALTERNATIVES + 1]
    width = max([len(bound) for bound in bounds[:2] if bound.startswith("0")], default=0)
    return [str(number).zfill(width) for number in numbers]


def _parse_alternative(text: str) -> Selector:
    as_function = _split_at_function(text)
    try:
        return _selector(text, split_site(text))
    except AccessError:
        if as_function is None:
            raise
        return _selector(text, as_function)


def readings(selector: Selector) -> list[Selector]:
    """All that a selector may mean, in order. Only a model tells where the path ends in `acc@top`,
    or in `glue/mnli`.
    """
    text, options = selector.text, []
    for start in (0, *(end.end() for end in _PATH_END.finditer(text))):
        for split in (_split_at_module, _split_at_function):
            with contextlib.suppress(AccessError):
                if (name := split(text, start)) is not None:
                    options.append(_selector(text, name))
    return list(dict.fromkeys(options)) if selector in options else [selector]


def _selector(text: str, name: SiteName) -> Selector:
    path, kind, keys = name
    segments, pattern = split_path(path), kind.pattern(keys)
    if "" in segments or "" in pattern:
        raise _bad(text, "it has an empty part. Remove the stray '.', ',' or '/'")
    if any("**" in segment and segment != "**" for segment in set(segments)):
        raise _bad(text, "'**' must be a whole segment, as in 'encoder.**.mlp'")
    # `**.**` means the same as `**`, and would walk the model twice.
    while ".**.**." in f".{path}.":
        path = f".{path}.".replace(".**.**.", ".**.")[1:-1]
    return Selector(text, split_path(path), kind, pattern)


def _bad(text: str, cause: str) -> AccessError:
    return AccessError(f"Can't read the selector {text!r}: {cause}.")


def split_site(site: str) -> SiteName:
    """Take a site's text apart. With no model, `a@b` is a function site if torch has a `b`."""
    name = _split_at_function(site) if "@" in site else None
    if name is not None:
        function = functions.parsed(name.keys or "").function
        if "*" in function or is_torch_function(function):
            return name
    return _split_at_module(site)


def _split_at_function(site: str, start: int = 0) -> SiteName | None:
    """Read `site` as a function site, if it can be. Before `start`, `:` and `/` are in the path."""
    end = _PATH_END.search(site, start)
    at = site.rfind("@", start, len(site) if end is None else end.start())
    key = functions.read(site[at + 1 :]) if at >= 0 else None
    return None if key is None else SiteName(site[:at], FUNCTION, str(key))


def _split_at_module(site: str, start: int = 0) -> SiteName:
    for end in _PATH_END.finditer(site, start):
        path, rest = site[: end.start()], site[end.end() :]
        if end.group() == "/":
            return SiteName(path, REGISTERED, rest)
        word, dot, keys = rest.partition(".")
        if word in _AFTER_COLON:
            return SiteName(path, _AFTER_COLON[word], keys if dot else None)
    return SiteName(site, OUTPUT, None)


def is_class_segment(segment: Segment) -> bool:
    return not isinstance(segment, str) or (segment[0] == "<" and segment[-1] == ">")
