"""What a stretch of a trainer's code has changed, so that it can be taken back or done again."""

from __future__ import annotations

import collections
import copy
import functools
import itertools
import operator
import pickle
import random
import sys
import sysconfig
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from accessmix.model.probing import RandomState

_ABSENT = object()
_ITERATORS = ("builtins", "itertools", "torch.utils.data.dataloader")
"""The modules whose iterators are only iterated over, so that a `tee` can stand in for them."""
_LIBRARIES = tuple(sysconfig.get_paths()[kind] for kind in ("stdlib", "purelib", "platlib"))
_DATA = ("train_dataset", "eval_dataset")
"""The attributes that may be huge lists, and that no step changes."""


class _Place(NamedTuple):
    """Something in a trainer that has a value."""

    read: Callable[[], Any]
    write: Callable[[Any], object]
    is_same: Callable[[Any, Any], bool]


class _Change(NamedTuple):
    write: Callable[[Any], object]
    before: Any
    after: Any


class Changes(NamedTuple):
    entries: list[_Change]
    random_state: RandomState | None

    def make_again(self) -> None:
        for write, _, after in self.entries:
            write(after)
        if self.random_state is not None:
            self.random_state.restore()


class Snapshot:
    """A trainer's attributes, what those hold, and the random state.

    It follows dicts and the user's own objects. Modules and other libraries' objects are left out.
    """

    def __init__(self, trainer: Any) -> None:
        self._random_state = RandomState([trainer.args.device])
        self._dicts: dict[int, tuple[dict[Any, Any], dict[Any, Any]]] = {}
        self._places: list[tuple[_Place, Any]] = []
        self.has_iterators = False
        self._add_dict(vars(trainer))
        for cls in filter(_is_users_class, type(trainer).__mro__):
            for name in [name for name in vars(cls) if not name.startswith("__")]:
                read = functools.partial(_of_class, cls, name)
                write = functools.partial(setattr, cls, name)
                places = (_Place(read, write, operator.is_), _place_of(read()))
                self._places += [(place, place.read()) for place in places if place is not None]

    def _add_dict(self, entries: dict[Any, Any]) -> None:
        if id(entries) in self._dicts:
            return
        before = dict(entries)
        self._dicts[id(entries)] = entries, before
        for key, value in list(before.items()):
            if isinstance(key, str) and key in _DATA:
                continue
            if isinstance(value, Iterator) and type(value).__module__ in _ITERATORS:
                entries[key], before[key] = itertools.tee(value)
                self.has_iterators = True
            elif isinstance(value, dict):
                self._add_dict(value)
            elif (place := _place_of(value)) is not None:
                self._places.append((place, place.read()))
            elif _is_users_own(value):
                self._add_dict(vars(value))

    def changes(self) -> Changes:
        """All that has changed since."""
        found = []
        for entries, before in self._dicts.values():
            for key in {**before, **entries}:
                old, new = before.get(key, _ABSENT), entries.get(key, _ABSENT)
                if old is not new:
                    new = copy.copy(new) if type(new) is _TEE else new
                    found.append(_Change(functools.partial(_put, entries, key), old, new))
        for place, old in self._places:
            if not place.is_same(old, new := place.read()):
                found.append(_Change(place.write, old, new))
        has_drawn = self._random_state.has_moved()
        return Changes(found, self._random_state.now() if has_drawn else None)

    def restore(self) -> None:
        for write, before, _ in self.changes().entries:
            write(before)
        self._random_state.restore()


_TEE: type = type(itertools.tee(())[0])


def _put(entries: dict[Any, Any], key: object, value: object) -> None:
    if value is _ABSENT:
        entries.pop(key, None)
    else:
        entries[key] = value


def _place_of(value: Any) -> _Place | None:
    """How to read and write a value that changes in place, if it is one."""
    kind = (type(value).__module__.partition(".")[0], type(value).__name__)
    if isinstance(value, (list, set, collections.deque)):
        fill = value.update if isinstance(value, set) else value.extend
        return _Place(
            lambda: list(value), lambda items: (value.clear(), fill(items)), _has_same_items
        )
    if type(value) is torch.Tensor and not (value.requires_grad or value.is_inference()):
        return _Place(value.clone, value.copy_, torch.equal)
    if isinstance(value, torch.Generator):
        return _Place(value.get_state, value.set_state, torch.equal)
    if type(value) is random.Random:
        return _Place(value.getstate, value.setstate, operator.eq)
    if kind == ("numpy", "ndarray"):
        return _Place(value.copy, functools.partial(value.__setitem__, ...), _pickles_alike)
    if kind == ("numpy", "RandomState"):
        return _Place(value.get_state, value.set_state, _pickles_alike)
    if kind == ("numpy", "Generator"):
        bits = value.bit_generator
        return _Place(lambda: bits.state, functools.partial(setattr, bits, "state"), _pickles_alike)
    return None


def _has_same_items(first: list[object], second: list[object]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _pickles_alike(first: object, second: object) -> bool:
    return pickle.dumps(first) == pickle.dumps(second)


def _is_users_own(value: object) -> bool:
    """Whether `value` is an object with attributes, such as a meter, of no installed class."""
    if isinstance(value, types.SimpleNamespace):
        return True
    is_own = _is_users_class(type(value)) and hasattr(value, "__dict__")
    return is_own and not isinstance(value, torch.nn.Module)


def _is_users_class(cls: type) -> bool:
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    is_own = cls.__module__ == "__main__" or (file is not None and not file.startswith(_LIBRARIES))
    return is_own and not cls.__module__.startswith("accessmix.")


def _of_class(cls: type, name: str) -> object:
    return vars(cls)[name]
