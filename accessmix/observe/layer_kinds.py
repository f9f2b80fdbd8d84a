"""Which sites play the same part in different blocks, such as every `h.*.mlp.c_fc`.

Sizes differ widely between the layers of one block, and little between the same layer of
neighbouring blocks. So findings compare, and plots join, only sites of one kind.
"""

from __future__ import annotations

import re
from collections.abc import Mapping

Kinds = dict[str, list[str]]
"""The sites of each kind, by its label, in the order in which they were given."""

OTHERS = "others"
_NUMBER = re.compile(r"(\d+)")
_MOST_PARTS_OF_A_BLOCK = 4
_MOST_TO_DRAW = 19


def layer_kinds(classes: Mapping[str, str]) -> Kinds:
    """Group sites whose names differ only in numbers, and whose modules have the same class.

    `classes` gives each site's class name, which is empty where it isn't known.

    >>> list(layer_kinds({f"h.{i}.fc{j}": "Linear" for i in range(3) for j in (1, 2)}))
    ['h.*.fc1', 'h.*.fc2']
    """
    families: dict[tuple[str, ...], dict[str, list[str]]] = {}
    for site, cls in classes.items():
        pieces = _NUMBER.split(site)
        families.setdefault((cls, *pieces[::2]), {})[site] = pieces
    patterns: dict[str, str] = {}
    for family in families.values():
        depths = _places_of_depth(list(family.values()))
        for site, pieces in family.items():
            patterns[site] = "".join("*" if i in depths else p for i, p in enumerate(pieces))
    classes_of: dict[str, set[str]] = {}
    for site, pattern in patterns.items():
        classes_of.setdefault(pattern, set()).add(classes[site])
    kinds: Kinds = {}
    for site, cls in classes.items():
        pattern = patterns[site]
        needs_class = cls and (len(classes_of[pattern]) > 1 or not pattern.strip("*."))
        kinds.setdefault(f"{pattern} ({cls})" if needs_class else pattern, []).append(site)
    return kinds


def _places_of_depth(names: list[list[str]]) -> list[int]:
    """Which pieces of the names count blocks.

    Of several numbers that vary, the last tells a block's parts apart if it takes few values, as in
    `fc1` and `fc2`.
    """
    counts = [len(set(column)) for column in zip(*names, strict=True)]
    varying = [place for place, count in enumerate(counts) if count > 1]
    if len(varying) > 1 and counts[varying[-1]] <= _MOST_PARTS_OF_A_BLOCK:
        varying.pop()
    return varying


def kinds_to_draw(classes: Mapping[str, str]) -> Kinds:
    """Few enough kinds to tell apart in a plot. The sites that have no like come last, together."""
    kinds = {label: sites for label, sites in layer_kinds(classes).items() if len(sites) > 1}
    if len(kinds) > _MOST_TO_DRAW:
        kinds = {}
        for site, cls in classes.items():
            name = _NUMBER.sub("*", site).rpartition(".")[2]
            kinds.setdefault(cls if cls and name == "*" else name, []).append(site)
        kinds = {label: sites for label, sites in kinds.items() if len(sites) > 2}
        largest = sorted(kinds, key=lambda label: -len(kinds[label]))[:_MOST_TO_DRAW]
        kinds = {label: sites for label, sites in kinds.items() if label in largest}
    placed = {site for sites in kinds.values() for site in sites}
    if others := [site for site in classes if site not in placed]:
        kinds[OTHERS] = [*kinds.pop(OTHERS, []), *others]
    return kinds
