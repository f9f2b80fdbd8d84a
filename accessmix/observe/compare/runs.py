"""One side of a comparison: its tensors, read one at a time, in the order of execution."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from accessmix.capture.gradients import Gradients
from accessmix.capture.recording import ModelRecording, Recording
from accessmix.core.fields import TUPLE, Field, take_apart
from accessmix.core.taps import SiteRecord
from accessmix.errors import AccessError

Firing = tuple[str, int]
"""A site, and the position of a call among those that the run holds."""


class Run:
    def __init__(self, source: object, side: str) -> None:
        if not isinstance(source, Mapping) or not all(isinstance(site, str) for site in source):
            raise AccessError(
                f"{side} must be a capture, its .grad, a dump from am.load, or a dict from name to "
                f"tensor, not a {type(source).__name__}."
            )
        if not source:
            raise AccessError(f"{side} holds no site. Run the model inside the scope first.")
        self.is_gradient = isinstance(source, Gradients)
        self._source = source
        self._calls: dict[str, Sequence[object]] = (
            dict(source._sites()) if isinstance(source, Recording) else _read_dict(source, side)
        )
        self.sites = list(self._calls)

    def read(self, site: str, call: int) -> Tensor | str:
        """The tensor, or for a gradient that can't be read, the reason."""
        if not isinstance(self._source, Recording):
            value = self._calls[site][call]
            return "It is None." if value is None else _as_tensor(value)
        try:
            return self._source._read(site, call)
        except AccessError as error:
            if not self.is_gradient:
                raise
            return str(error)

    def count(self, site: str) -> int:
        return len(self._calls[site])

    def numbers(self, site: str) -> list[tuple[int, int]] | None:
        """For each call: its `generate`, from 0, and its number. Only a capture knows them."""
        if not isinstance(self._source, ModelRecording):
            return None
        records = cast("Sequence[SiteRecord]", self._calls[site])
        numbers = [each.call_number or (0, n) for n, each in enumerate(records)]
        return [(max(generate - 1, 0), number) for generate, number in numbers]

    def firings(self) -> list[Firing]:
        """In the order of execution, which for gradients is that of the backward pass."""
        firings = [(site, call) for site in self.sites for call in range(self.count(site))]
        source = self._source
        if isinstance(source, Recording):
            return sorted(firings, key=lambda firing: source._turn(*firing))
        return sorted(firings, key=lambda firing: firing[1])


def _read_dict(source: Mapping[str, object], side: str) -> dict[str, Sequence[object]]:
    """Name -> calls. A dict or a named tuple has fields, which are named as in a capture."""
    found: dict[str, list[object]] = {}
    for site, value in source.items():
        is_list = isinstance(value, (list, tuple)) and not _fields_of(value)
        calls = list(cast("Sequence[object]", value)) if is_list else [value]
        for call in calls:
            if fields := _fields_of(call):
                for field, tensor in fields:
                    found.setdefault(field.name_at(site), []).append(tensor)
            elif call is None or hasattr(call, "__array__"):
                found.setdefault(site, []).append(call)
            else:
                raise _not_a_tensor(value, site, side)
        if not calls:
            raise _not_a_tensor(value, site, side)
    return dict(found)


def _as_tensor(value: Any) -> Tensor:
    """torch takes no array that is reversed, has long doubles, or has another order of bytes."""
    dtype: Any = getattr(value, "dtype", None)
    if hasattr(dtype, "newbyteorder"):
        value = value.astype("d" if dtype.char == "g" else dtype.newbyteorder("="), order="C")
    return torch.as_tensor(value)


def _fields_of(value: object) -> list[tuple[Field, Tensor]]:
    """A plain tuple has none here, because it stands for several calls."""
    return [(field, t) for field, t in take_apart(value) or () if field.container != TUPLE]


def _not_a_tensor(value: object, site: str, side: str) -> AccessError:
    return AccessError(
        f"{side}[{site!r}] must be a tensor or an array, or a list with one for each call, not "
        f"a {type(value).__name__} such as {str(value)[:40]!r}."
    )
