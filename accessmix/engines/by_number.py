"""Find an object by its number.

Traced code can pass only constants to a function that runs while it is traced, or to an operator.
So it passes an object's number, by which that function finds the object here. The number is text,
because Dynamo may turn an integer into a symbol once it has seen two values of it.
"""

from __future__ import annotations

import weakref
from typing import TypeVar

T = TypeVar("T")

_objects: weakref.WeakValueDictionary[str, object] = weakref.WeakValueDictionary()


def number_of(value: object) -> str:
    """Call it in eager code. A copy of the object, or an unpickled one, needs its own number."""
    number = str(id(value))
    _objects[number] = value
    return number


def find(kind: type[T], number: str) -> T:
    value = _objects[number]
    assert isinstance(value, kind)
    return value
