"""Find and replace tensors in tuples, lists, mappings and dataclasses. Dynamo traces all of it."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from accessmix.core.selectors import Pattern, glob, has_wildcard

Address = tuple[Any, ...]  # The indices, keys and field names that lead to a tensor.
Leaf = tuple[str, Address, Tensor]  # The address as a site spells it, the address, the tensor.


def _children(value: Any) -> list[tuple[str, Any, Any]]:
    """Name, key and value of each child."""
    if isinstance(value, (tuple, list)):
        names = getattr(type(value), "__match_args__", ())
        named = len(names) == len(value)
        return [(names[i] if named else str(i), i, child) for i, child in enumerate(value)]
    if isinstance(value, (dict, Mapping)):
        return [(str(key), key, child) for key, child in value.items()]
    if hasattr(type(value), "__dataclass_fields__"):
        return [(f.name, f.name, getattr(value, f.name, None)) for f in dataclasses.fields(value)]
    return []


def _join(name: str, child: str) -> str:
    return name + "." + child if name else child


def leaves(value: Any, name: str = "", address: Address = ()) -> list[Leaf]:
    """Every tensor in `value`, depth first."""
    if isinstance(value, Tensor):
        return [(name, address, value)]
    found = []
    for child_name, key, child in _children(value):
        found.extend(leaves(child, _join(name, child_name), (*address, key)))
    return found


def _first(value: Any, name: str, address: Address) -> list[Leaf]:
    if isinstance(value, Tensor):
        return [(name, address, value)]
    for _, key, child in _children(value):
        found = _first(child, name, (*address, key))
        if found:
            return found
    return []


def find(value: Any, pattern: Pattern) -> list[Leaf]:
    """Plain keys give the first tensor under them; keys with a wildcard give every one."""
    if not pattern or (isinstance(value, Tensor) and pattern in (("*",), ("**",))):
        return _first(value, "", ())
    reached: list[tuple[str, Address, Any]] = [("", (), value)]
    for wanted in pattern:
        parents, reached = reached, []
        for name, address, parent in parents:
            children = _children(parent)
            chosen = [child for child in children if glob(wanted, child[0])]
            if not chosen and wanted.isdecimal() and int(wanted) < len(children):
                chosen = [(wanted, children[int(wanted)][1], children[int(wanted)][2])]
            for child_name, key, child in chosen:
                reached.append((_join(name, child_name), (*address, key), child))
    take = leaves if has_wildcard(pattern) else _first
    return [leaf for name, address, child in reached for leaf in take(child, name, address)]


def nodes(value: Any) -> list[Any]:
    """`value` and everything in it, tensor or not."""
    found = [value]
    if not isinstance(value, Tensor):
        for _, _, child in _children(value):
            found.extend(nodes(child))
    return found


def is_same(first: Any, second: Any) -> bool:
    """`is`. Dynamo can be relied on to compare only tensors, so there it looks at those."""
    if not is_dynamo_compiling():
        return first is second
    ours, theirs = leaves(first), leaves(second)
    return len(ours) == len(theirs) and all([a[2] is theirs[i][2] for i, a in enumerate(ours)])


def replace(value: Any, address: Address, tensor: Tensor, in_place: bool = False) -> Any:
    """`value` with `tensor` at `address`, and the same types. `in_place` spares lists and dicts."""
    if not address:
        return tensor
    key = address[0]
    if isinstance(value, tuple):
        items = list(value)
        items[key] = replace(items[key], address[1:], tensor, in_place)
        make = getattr(type(value), "_make", type(value))
        return make(items)
    if not isinstance(value, (list, dict, Mapping)):
        # Not `dataclasses.replace`, which would run `__post_init__` a second time.
        child = replace(getattr(value, key), address[1:], tensor, in_place)
        twin = _copy_of_dataclass(value)
        object.__setattr__(twin, key, child)
        return twin
    child = replace(value[key], address[1:], tensor, in_place)
    if hasattr(type(value), "__dataclass_fields__"):  # A ModelOutput, which is a dict too.
        return dataclasses.replace(value, **{key: child})  # type: ignore[type-var]
    if not in_place:
        value = value.copy() if _copies_itself(value) else copy.copy(value)  # type: ignore[union-attr]
    value[key] = child
    return value


def _copy_of_dataclass(value: Any) -> Any:
    if not is_dynamo_compiling():
        return copy.copy(value)
    twin = object.__new__(type(value))
    for name, _, child in _children(value):
        object.__setattr__(twin, name, child)
    return twin


def _copies_itself(value: Any) -> bool:
    """Whether `value.copy()` keeps the type. A subclass of dict or list gives the base."""
    inherited = getattr(type(value), "copy", None)
    return type(value) in (dict, list) or inherited not in (None, dict.copy, list.copy)
