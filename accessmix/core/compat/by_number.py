"""Find an object by its number.

Traced code can pass only constants to a function that runs while it is traced, or to an operator.
So it passes an object's number, by which that function finds the object here.
"""

from __future__ import annotations

import weakref
from typing import TypeVar

T = TypeVar("T")

_objects: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()


def number_of(value: object) -> int:
    """Call it in eager code. A copy of the object, or an unpickled one, needs its own number."""
    _objects[id(value)] = value
    return id(value)


def find(kind: type[T], number: int) -> T:
    value = _objects[number]
    assert isinstance(value, kind)
    return value
