"""The kinds of site. Each knows how its sites are spelled, and where their tensors are."""

from __future__ import annotations

from torch import Tensor

from accessmix.core.sites import functions, nested
from accessmix.core.sites.nested import Leaf
from accessmix.core.sites.wildcards import Pattern, glob, has_wildcard
from accessmix.errors import AccessError


class SiteKind:
    """A kind of site. A site is a module's path, a kind and a key: `blocks.3`, `:input`, `mask`."""

    name: str
    list_name: str
    """The list of a `RouteTable` that has the routes of this kind."""
    fires_in_call = True
    """Whether the site fires only in the module's call, and not from any of its methods."""

    @property
    def selected_as(self) -> SiteKind:
        """The kind of the selectors that lead to such a site."""
        return self

    def site(self, path: str, key: str) -> str:
        """The one spelling under which a site is reported."""
        raise NotImplementedError

    def pattern(self, keys: str | None) -> Pattern:
        """Read what follows the kind in a selector."""
        return () if keys is None else tuple(keys.split("."))

    def covers(self, pattern: Pattern, key: str) -> bool:
        """Whether `pattern` yields the site with this key."""
        if not (pattern and has_wildcard(pattern)):
            return ".".join(pattern) == key
        keys = key.split(".")
        return len(keys) >= len(pattern) and all(glob(p, keys[i]) for i, p in enumerate(pattern))

    def find(self, value: object, name: str, patterns: tuple[Pattern, ...]) -> list[Leaf]:
        """The tensors in `value` that any of `patterns` selects.

        `name` is a registered one, or says which part of which call of a function `value` is.
        """
        return _one_for_each_key([x for pattern in patterns for x in nested.find(value, pattern)])

    def keys(self, value: object, name: str) -> set[str]:
        """The keys that a selector could have asked for."""
        return {"", *(leaf.key for leaf in nested.leaves(value))}

    def __reduce__(self) -> str:
        return self.name.upper()  # A pickle names the one instance of this kind.


class _Input(SiteKind):
    name, list_name = "input", "inputs"

    def site(self, path: str, key: str) -> str:
        return path + ":input." + key if key else path + ":input"


class _Output(SiteKind):
    name, list_name = "output", "outputs"

    def site(self, path: str, key: str) -> str:
        return path + ":output." + key if key else path


class _Registered(SiteKind):
    name, list_name = "registered", "names"
    fires_in_call = False

    def site(self, path: str, key: str) -> str:
        return path + "/" + key

    def pattern(self, keys: str | None) -> Pattern:
        return (keys or "",)  # A name is one key, even if it holds dots.

    def covers(self, pattern: Pattern, key: str) -> bool:
        return glob(pattern[0], key)

    def find(self, value: object, name: str, patterns: tuple[Pattern, ...]) -> list[Leaf]:
        if isinstance(value, Tensor) and any([glob(pattern[0], name) for pattern in patterns]):
            return [Leaf(name, (), value)]
        return []

    def keys(self, value: object, name: str) -> set[str]:
        return {name}


class _Declared(SiteKind):
    """An output that a transformers model gives a name; see `recorders` in `tree.py`.

    Only routes have this kind, and their patterns are a name and a position in the output.
    """

    name, list_name = "declared", "outputs"

    @property
    def selected_as(self) -> SiteKind:
        return REGISTERED

    def site(self, path: str, key: str) -> str:
        return REGISTERED.site(path, key)

    def covers(self, pattern: Pattern, key: str) -> bool:
        return pattern[0] == key

    def find(self, value: object, name: str, patterns: tuple[Pattern, ...]) -> list[Leaf]:
        if isinstance(value, Tensor):
            return [Leaf(key, (), value) for key, _ in patterns]
        leaves = []
        for key, position in patterns:
            if isinstance(value, tuple) and -len(value) <= int(position) < len(value):
                index = int(position) % len(value)
                if isinstance(value[index], Tensor):
                    leaves.append(Leaf(key, (index,), value[index]))
        return leaves


class _Function(SiteKind):
    """A call of a function. The key is all that follows the `@`; see `sites/functions.py`."""

    name, list_name = "function", "functions"

    def site(self, path: str, key: str) -> str:
        return path + "@" + key

    def pattern(self, keys: str | None) -> Pattern:
        return (keys or "",)

    def covers(self, pattern: Pattern, key: str) -> bool:
        keys = functions.keys_to_compare(pattern[0], key)
        return keys is not None and OUTPUT.covers(keys[0], keys[1])

    def find(self, value: object, name: str, patterns: tuple[Pattern, ...]) -> list[Leaf]:
        leaves = []
        for calls, part, keys in functions.searches(patterns, name):
            for leaf in nested.find(value, keys):
                key = functions.spell(calls, part, leaf.key)
                leaves.append(Leaf(key, leaf.address, leaf.tensor))
        return _one_for_each_key(leaves)

    def keys(self, value: object, name: str) -> set[str]:
        call = functions.parsed(name)
        leaves = nested.leaves(value)
        return {functions.spell(call.function, call.part, leaf.key) for leaf in leaves}


def _one_for_each_key(leaves: list[Leaf]) -> list[Leaf]:
    by_key: dict[str, Leaf] = {}
    for leaf in leaves:
        if leaf.key in by_key and by_key[leaf.key].address != leaf.address:
            raise AccessError(
                f"Two tensors of one module's input or output both have the key {leaf.key!r}. "
                "Rename one of them, or select the sites that they come from."
            )
        by_key[leaf.key] = leaf
    return list(by_key.values())


INPUT, OUTPUT, REGISTERED, FUNCTION = _Input(), _Output(), _Registered(), _Function()
DECLARED = _Declared()
KINDS = {kind.name: kind for kind in (INPUT, OUTPUT, REGISTERED, DECLARED, FUNCTION)}
