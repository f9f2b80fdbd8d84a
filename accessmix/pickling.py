"""Pickles that name none of the library's classes by its path, so that classes can move.

They name `new` in this file, and a class's bare name. Never change either.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any, ClassVar, SupportsIndex

_classes: dict[str, type[Pickled]] = {}
upgrades: dict[str, Callable[[dict[str, Any]], dict[str, Any]]] = {}
"""What turns a class's state in any format into today's, by the class's name. `stored` fills it."""


class Pickled:
    """A class whose `__getstate__` gives only its constructor's arguments and plain state."""

    package: ClassVar[str] = "accessmix"
    """What has to be imported for the class to be defined."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__module__.startswith("accessmix."):
            _classes.setdefault(cls.__name__, cls)  # An export makes a subclass of the same name.

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        reduced, cls = object.__reduce_ex__(self, 2), type(self)
        is_ours = _classes.get(cls.__name__) is cls  # A user's subclass is pickled by its path.
        return (new, (cls.package, cls.__name__), *reduced[2:]) if is_ours else reduced


def new(package: str, name: str) -> Pickled:
    importlib.import_module(package)
    return object.__new__(_classes[name])
