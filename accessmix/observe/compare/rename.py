"""`rename`: which site of `b` is the partner of each site of `a`."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping

from accessmix.core.fields import MARK
from accessmix.errors import AccessError, listed, nearest

Rename = Mapping[str, str] | Callable[[str], str | None]

_ENDS_OF_A_SEGMENT = ".:/@" + MARK


def partners(a: list[str], b: list[str], rename: Rename | None) -> dict[str, str]:
    """The partner in `b` of each site of `a` that has one."""
    if rename is None:
        return _matched({site: site for site in a}, b)
    if callable(rename):
        return _matched({site: _called(rename, site) for site in a}, b)
    _check(rename)
    names, names_of_b = ({site: _renamed(site, rename) for site in sites} for sites in (a, b))
    if all(old == new for old, new in rename.items()) or list(names.values()) != a:
        return _matched(names, b)
    if list(names_of_b.values()) != b:  # It can only have been written from b to a.
        return {site: name for name, site in _matched(names_of_b, a).items()}
    raise AccessError(
        f"No key of rename, {listed(rename)}, names a site.{nearest(next(iter(rename)), a)}"
    )


def _matched(names: dict[str, str], others: list[str]) -> dict[str, str]:
    known, owners = set(others), {}
    # A site that was renamed to a name takes it from the site that merely has it.
    for site in sorted(names, key=lambda site: names[site] == site):
        if names[site] in known and names[site] not in owners:
            owners[names[site]] = site
        elif names[site] in known and names[site] != site:
            raise AccessError(
                f"rename pairs both {owners[names[site]]!r} and {site!r} with {names[site]!r}. "
                "Give each site a partner of its own."
            )
    return {site: name for name, site in owners.items()}


def _check(rename: object) -> None:
    if not isinstance(rename, Mapping) or not all(
        isinstance(name, str) for pair in rename.items() for name in pair
    ):
        raise AccessError(
            f"rename must be a dict from a's names to b's, or a function of a name, not {rename!r}."
        )
    for old, new in rename.items():
        if old.count("*") != new.count("*"):
            raise AccessError(f"In rename, {old!r} and {new!r} must have the same number of '*'.")


def _called(function: Callable[[str], str | None], site: str) -> str:
    name = function(site)
    if name is not None and not isinstance(name, str):
        raise AccessError(f"rename must return a name or None, but gave {name!r} for {site!r}.")
    return site if name is None else name


def _renamed(site: str, rename: Mapping[str, str]) -> str:
    """Apply the key that covers most of the start of `site`, and of those the most literal."""
    best, name = (-1, 0), site
    segment = f"([^{_ENDS_OF_A_SEGMENT}]*)"
    for old, new in rename.items():
        pattern = segment.join(map(re.escape, old.split("*")))
        match = re.match(f"{pattern}(?=[{_ENDS_OF_A_SEGMENT}]|$)" if old else "", site)
        if match and (match.end(), -old.count("*")) > best:
            best, rest = (match.end(), -old.count("*")), site[match.end() :]
            pieces = zip(new.split("*"), (*match.groups(), ""), strict=True)
            start = "".join(text + filled for text, filled in pieces)
            # The empty path is the root, whose children have no dot before their names.
            if not old and start and rest and rest[0] not in _ENDS_OF_A_SEGMENT:
                rest = "." + rest
            name = start + rest if start else rest.removeprefix(".")
    return name
