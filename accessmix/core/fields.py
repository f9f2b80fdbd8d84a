"""A `reduce` may return several tensors. Each is a field, kept under a name such as `head#values`.

So a capture or a dump stays a mapping from names to tensors, whatever `reduce` returns.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

MARK = "#"
MAPPING, TUPLE, NAMED_TUPLE = CONTAINERS = ("mapping", "tuple", "named tuple")


class Field(NamedTuple):
    """Where a tensor stood in the result of a `reduce`."""

    container: str
    key: str

    def name_at(self, site: str) -> str:
        return site + MARK + self.key

    def site_of(self, name: str) -> str:
        return name.removesuffix(MARK + self.key)


def take_apart(result: Any) -> list[tuple[Field, Tensor]] | None:
    """The fields of a tuple or list of tensors, or of a map from text to them; otherwise None."""
    if isinstance(result, (tuple, list)):
        names = getattr(type(result), "__match_args__", ())
        if len(names) == len(result):
            container, keys = NAMED_TUPLE, list(names)
        else:
            container, keys = TUPLE, [str(index) for index in range(len(result))]
        tensors = list(result)
    elif isinstance(result, (dict, Mapping)):
        container, keys, tensors = MAPPING, list(result.keys()), list(result.values())
    else:
        return None
    if not keys or not all([isinstance(key, str) for key in keys]):
        return None
    if not all([isinstance(tensor, Tensor) for tensor in tensors]):
        return None
    return [(Field(container, key), tensors[index]) for index, key in enumerate(keys)]


def put_together(fields: Sequence[Field], tensors: Sequence[Tensor]) -> Any:
    keys = tuple(field.key for field in fields)
    if fields[0].container == MAPPING:
        return dict(zip(keys, tensors, strict=True))
    return tuple(tensors) if fields[0].container == TUPLE else _named_tuple(keys)(*tensors)


@functools.cache
def _named_tuple(keys: tuple[str, ...]) -> Any:
    fields = [Field(NAMED_TUPLE, key) for key in keys]
    # Pickle can't find this class by its name, so it is told how to make it again.
    methods = {"__slots__": (), "__reduce__": lambda self: (put_together, (fields, list(self)))}
    return type("Reduced", (collections.namedtuple("Reduced", keys, rename=True),), methods)
