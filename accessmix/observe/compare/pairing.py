"""`compare`: pair the calls of two runs, and judge each pair."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from accessmix.capture.gradients import Gradients
from accessmix.capture.recording import ModelRecording, Recording
from accessmix.core.fields import TUPLE, Field, take_apart
from accessmix.core.taps import SiteRecord
from accessmix.engines.tensors import same_shape, shape_of
from accessmix.errors import AccessError, check_number
from accessmix.observe.compare.distance import Distance, distance, usual_rtol
from accessmix.observe.compare.rename import Rename, partners
from accessmix.observe.compare.report import Report, Row
from accessmix.torch_private import eager_only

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
        """Each call's `generate`, from 0, and its number. Only a capture knows them."""
        if not isinstance(self._source, ModelRecording):
            return None
        records = cast("Sequence[SiteRecord]", self._calls[site])
        numbers = [each.call_number or (0, n) for n, each in enumerate(records)]
        return [(max(generate - 1, 0), number) for generate, number in numbers]

    def firings(self) -> list[Firing]:
        """All firings in the order of execution, which for gradients is that of backward."""
        firings = [(site, call) for site in self.sites for call in range(self.count(site))]
        source = self._source
        if isinstance(source, Recording):
            return sorted(firings, key=lambda firing: source._turn(*firing))
        return sorted(firings, key=lambda firing: firing[1])


def _read_dict(source: Mapping[str, object], side: str) -> dict[str, Sequence[object]]:
    """The calls under each name. Fields of a dict or a named tuple are named as in a capture."""
    calls_by_name: dict[str, list[object]] = {}
    for site, value in source.items():
        is_list = isinstance(value, (list, tuple)) and not _fields_of(value)
        calls = list(cast("Sequence[object]", value)) if is_list else [value]
        for call in calls:
            if fields := _fields_of(call):
                for field, tensor in fields:
                    calls_by_name.setdefault(field.name_at(site), []).append(tensor)
            elif call is None or hasattr(call, "__array__"):
                calls_by_name.setdefault(site, []).append(call)
            else:
                raise _not_a_tensor(value, site, side)
        if not calls:
            raise _not_a_tensor(value, site, side)
    return dict(calls_by_name)


def _as_tensor(value: Any) -> Tensor:
    """`value` as a tensor, even if it is reversed, has long doubles or another byte order."""
    dtype: Any = getattr(value, "dtype", None)
    if hasattr(dtype, "newbyteorder"):
        value = value.astype("d" if dtype.char == "g" else dtype.newbyteorder("="), order="C")
    return torch.as_tensor(value)


def _fields_of(value: object) -> list[tuple[Field, Tensor]]:
    """The fields of `value`. A plain tuple has none here, as it stands for several calls."""
    return [(field, t) for field, t in take_apart(value) or () if field.container != TUPLE]


def _not_a_tensor(value: object, site: str, side: str) -> AccessError:
    return AccessError(
        f"{side}[{site!r}] must be a tensor or an array, or a list with one for each call, not "
        f"a {type(value).__name__} such as {str(value)[:40]!r}."
    )


_WIDER_FOR_GRADIENTS = 3  # They carry the rounding of both passes.


class _Call(NamedTuple):
    generate: int
    number: int
    repeat: int
    """How often this number has come before, as a capture that is reopened counts from 0."""


class _Pair(NamedTuple):
    """One call on each side. One that has no partner has None for the other."""

    a: Firing | None
    b: Firing | None
    call: _Call


class _OpenRow(NamedTuple):
    """A row whose tolerance is still open, as that may depend on other rows."""

    row: Row
    distance: Distance | None = None
    usual_rtol: float = 0.0


@eager_only
def compare(
    a: Mapping[str, object],
    b: Mapping[str, object],
    rename: Rename | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> Report:
    """Find where two runs first differ. `a` is the reference.

    >>> model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))
    >>> with am.capture(model, "*") as a:
    ...     _ = model(torch.ones(4))
    >>> model[1] = nn.Hardtanh()
    >>> with am.capture(model, "*") as b:
    ...     _ = model(torch.ones(4))
    >>> am.compare(a, b).first.site
    '1'

    Args:
        a, b: Each is a capture, its `.grad`, a dump, or a dict of tensors or arrays.
        rename: A dict from names in `a` to names in `b`, or a function. A key also renames all
            that lies below it, and `*` stands for a part of a name.
        rtol: The error that is allowed, as a share of the tensor's size. The default suits the
            coarsest dtype that the runs have used up to each site.
        atol: The error that is allowed on top of that. The default is 0.
    """
    rtol, atol = _tolerance(rtol, "rtol"), _tolerance(atol, "atol") or 0.0
    run_a, run_b = Run(a, "a"), Run(b, "b")
    with torch.no_grad():
        measured = [_measure(pair, run_a, run_b) for pair in _pairs(run_a, run_b, rename)]
    are_gradients = run_a.is_gradient or run_b.is_gradient
    # Under autocast, a float32 tensor carries the rounding of the narrower ones before it. Every
    # gradient comes after the whole forward pass.
    coarsest = max(each.usual_rtol for each in measured) if are_gradients else 0.0
    widening = _WIDER_FOR_GRADIENTS if are_gradients else 1
    rows = []
    for row, gap, usual in measured:
        coarsest = max(coarsest, usual)
        if gap is not None:
            allowed = (coarsest * widening if usual else 0.0) if rtol is None else rtol
            row = _judged(row, gap, allowed, atol)
        rows.append(row)
    return Report(rows, are_gradients)


def _tolerance(value: object, name: str) -> float | None:
    if value is None:
        return None
    if (number := check_number(value, name)) < 0:
        raise AccessError(f"{name} must be 0 or more, not {value!r}.")
    return number


def _pairs(a: Run, b: Run, rename: Rename | None) -> list[_Pair]:
    names = partners(a.sites, b.sites, rename)
    if b.is_gradient and not a.is_gradient:  # Only `b` knows the order of the backward pass.
        backwards = {name: site for site, name in names.items()}
        return [_Pair(pair.b, pair.a, pair.call) for pair in _in_order(b, a, backwards)]
    return _in_order(a, b, names)


def _calls(run: Run, site: str, other: Run, partner: str | None) -> list[_Call]:
    """The calls that a run holds. A dump or a dict is taken to hold those of its partner."""
    count, theirs = run.count(site), None if partner is None else other.numbers(partner)
    numbers = run.numbers(site)
    if numbers is None and theirs and theirs != [(0, n) for n in range(len(theirs))]:
        if len(theirs) != count:
            raise AccessError(
                f"Can't pair the calls of {site!r}: one run has kept {len(theirs)} with calls=, "
                f"and the other holds {count} with no numbers. Capture both with the same calls=."
            )
        numbers = theirs
    repeats: dict[object, Iterator[int]] = defaultdict(itertools.count)
    numbers = numbers or [(0, n) for n in range(count)]
    return [_Call(*each, next(repeats[each])) for each in numbers]


def _in_order(a: Run, b: Run, names: dict[str, str]) -> list[_Pair]:
    """The pairs in `a`'s order. A call of `b` alone follows the pair that it follows in `b`."""
    backwards = {name: site for site, name in names.items()}
    calls_a = {site: _calls(a, site, b, names.get(site)) for site in a.sites}
    calls_b = {site: _calls(b, site, a, backwards.get(site)) for site in b.sites}
    in_b: dict[tuple[str | None, _Call], Firing]
    in_b = {(site, calls_b[site][at]): (site, at) for site, at in b.firings()}
    pairs = []
    for site, at in a.firings():
        call = calls_a[site][at]
        pairs.append(_Pair((site, at), in_b.get((names.get(site), call)), call))
    paired = {pair.b for pair in pairs}
    following: dict[Firing | None, list[_Pair]] = {}
    previous = None
    for (_, call), firing in in_b.items():
        if firing in paired:
            previous = firing
        else:
            following.setdefault(previous, []).append(_Pair(None, firing, call))
    merged = following.pop(None, [])
    for pair in pairs:
        merged += [pair, *following.get(pair.b, [])]
    return merged


def _measure(pair: _Pair, run_a: Run, run_b: Run) -> _OpenRow:
    firing = pair.a or pair.b
    assert firing is not None
    row = Row(firing[0], pair.call.number, "close", site_b=pair.b[0] if pair.b else None)
    row = row._replace(generate=pair.call.generate)
    if pair.a is None or pair.b is None:
        return _OpenRow(row._replace(status="only in a" if pair.a else "only in b"))
    a, b = run_a.read(*pair.a), run_b.read(*pair.b)
    if isinstance(a, str) and isinstance(b, str):
        return _OpenRow(row._replace(status="no gradient", detail=a))
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        side, reason = ("a", a) if isinstance(a, str) else ("b", b)
        return _OpenRow(row._replace(status="one gradient", detail=f"In {side}: {reason}"))
    usual = max(usual_rtol(a), usual_rtol(b))
    if not same_shape(a, b):
        shapes = f"{list(shape_of(a))} in a, {list(shape_of(b))} in b"
        return _OpenRow(row._replace(status="shape", detail=shapes), None, usual)
    if a.is_meta or b.is_meta:
        raise AccessError(f"{row.site!r} is on the meta device, which has no values to compare.")
    return _OpenRow(row, distance(a, b), usual)


def _judged(row: Row, gap: Distance, rtol: float, atol: float) -> Row:
    status = "close" if gap.is_within(rtol, atol) else "differs"
    return row._replace(
        status="nonfinite" if gap.nonfinite else status,
        abs_error=gap.abs_error,
        rel_error=gap.rel_error,
        cosine=gap.cosine,
        rtol=rtol,
        detail=gap.nonfinite,
    )
