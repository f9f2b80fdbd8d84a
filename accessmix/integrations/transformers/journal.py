"""What a stretch of a trainer's code has changed, so that it can be taken back or done again."""

from __future__ import annotations

import collections
import operator
import random
import sys
from typing import Any, NamedTuple

import torch

_ABSENT, _WHOLE = object(), object()
_DICTS = (dict, collections.defaultdict, collections.OrderedDict)
_COLLECTIONS = (list, set, collections.deque)
_DATA = ("train_dataset", "eval_dataset")
"""The attributes that may be huge lists, and that no step changes."""


class RandomState:
    """The state of the generators of torch, Python and NumPy."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._numpy = device, sys.modules.get("numpy")
        self._torch = [torch.get_rng_state()]
        if device.type != "cpu":
            self._torch.append(torch.get_device_module(device).get_rng_state(device))
        self._others = random.getstate(), self._numpy and self._numpy.random.get_state()

    def restore(self) -> None:
        torch.set_rng_state(self._torch[0])
        for state in self._torch[1:]:
            torch.get_device_module(self._device).set_rng_state(state, self._device)
        random.setstate(self._others[0])
        if self._numpy is not None:
            self._numpy.random.set_state(self._others[1])

    def has_moved(self) -> bool:
        now = RandomState(self._device)
        return not all(map(torch.equal, self._torch, now._torch)) or self._plain() != now._plain()

    def _plain(self) -> object:
        python, numpy = self._others
        return python, numpy and (numpy[1].tobytes(), *numpy[2:])


class _Change(NamedTuple):
    container: Any
    key: object
    """A key of a dict; or `_WHOLE`, for all items of a list or a set."""
    before: Any
    after: Any


class Changes(NamedTuple):
    entries: list[_Change]
    random_state: RandomState | None

    def make_again(self) -> None:
        for container, key, _, after in self.entries:
            _put(container, key, after)
        if self.random_state is not None:
            self.random_state.restore()


class Snapshot:
    """A trainer's attributes, what the plain containers among them hold, and the random state."""

    def __init__(self, trainer: Any) -> None:
        self._device = trainer.args.device
        self._random_state = RandomState(self._device)
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._add(vars(trainer))

    def _add(self, container: Any) -> None:
        if type(container) in _COLLECTIONS:
            self._copies[id(container)] = container, list(container)
        elif type(container) in _DICTS and id(container) not in self._copies:
            self._copies[id(container)] = container, dict(container)
            for key, value in container.items():
                if not (isinstance(key, str) and key in _DATA):
                    self._add(value)

    def changes(self) -> Changes:
        """All that has changed since."""
        entries = []
        for container, before in self._copies.values():
            if isinstance(before, dict):
                pairs = {
                    k: (before.get(k, _ABSENT), container.get(k, _ABSENT))
                    for k in {**before, **container}
                }
                entries += [
                    _Change(container, k, a, b) for k, (a, b) in pairs.items() if a is not b
                ]
            elif len(before) != len(container) or not all(map(operator.is_, before, container)):
                entries.append(_Change(container, _WHOLE, before, list(container)))
        has_drawn = self._random_state.has_moved()
        return Changes(entries, RandomState(self._device) if has_drawn else None)

    def restore(self) -> None:
        for container, key, before, _ in self.changes().entries:
            _put(container, key, before)
        self._random_state.restore()


def _put(container: Any, key: object, value: Any) -> None:
    if key is _WHOLE:
        container.clear()
        container.update(value) if isinstance(container, set) else container.extend(value)
    elif value is _ABSENT:
        container.pop(key, None)
    else:
        container[key] = value
