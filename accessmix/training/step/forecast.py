"""The counts of a step's later micro-batches: read from their batches, or found by a short pass.

A count either depends on masks and labels, which are then looked up in the batch, or on the site's
shape alone, which is then related to the shapes of the batch's tensors.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from torch import Tensor, nn

from accessmix.model.positions import MASK
from accessmix.model.probing import leaving_no_trace, restoring_state
from accessmix.training.step import batches
from accessmix.training.teachers.arguments import Arguments
from accessmix.training.terms import pairing
from accessmix.training.terms.criteria import Number
from accessmix.training.terms.evaluator import Evaluator
from accessmix.training.terms.masking import Basis
from accessmix.training.terms.pairing import Evaluation
from accessmix.training.terms.term import Batch

Key = tuple[str, str, str]
"""A term, one of its sites, and the number of that site's call."""


class Tally(NamedTuple):
    """What one evaluation of a term has counted."""

    key: Key
    count: Number  # type: ignore[assignment]
    shape: Sequence[int] = ()
    """The site's shape, if the loss doesn't count."""
    basis: Callable[[], Basis] | None = None


def key_of(name: str, evaluation: Evaluation) -> Key:
    return name, f"{evaluation.position} {evaluation.calls.site}", f"{evaluation.call}"


def count_by_passes(
    evaluator: Evaluator,
    names: list[str],
    calls: Sequence[tuple[Arguments, Batch]],
    like: Sequence[Tally],
) -> list[list[Tally]]:
    """Count each of `calls` by a pass. `like`, from a whole pass, shows if one may stop early."""
    is_optional = any(evaluator.term(name).term.optional for name in names)
    stop = not is_optional and all(part.key[2] == "0" for part in like if part.key[0] in names)
    stop = stop and not evaluator.selection.reads_later_calls(names)
    found: list[list[Tally]] = []
    with restoring_state(evaluator.terms), leaving_no_trace(evaluator.net):
        for call, given in calls:
            _, tensors = evaluator.run_pass(names, *call, given, only_counts=True, stop=stop)
            found.append([])
            for name, (evaluations, _) in evaluator.pair(tensors, given).items():
                values = evaluator.values(name, evaluations, given, only_counts=True)
                for evaluation, value in zip(evaluations, values, strict=True):
                    # The basis is made now, as its function holds the site's tensor.
                    basis = None if value.basis is None else _returning(value.basis())
                    found[-1].append(Tally(key_of(name, evaluation), value.count, (), basis))
    return found


def _returning(basis: Basis) -> Callable[[], Basis]:
    return lambda: basis


Tensors = dict[str, Tensor]
Measure = tuple[str, int, int]
"""A key of the batch, and a range of that tensor's dimensions, whose sizes are multiplied."""


class Forecast:
    """Predicts one evaluation's count for other batches.

    It is kept from step to step, and each batch that it observes rules relations out.
    """

    def __init__(self) -> None:
        self.has_failed = False
        self.signature: object = None
        """A value that two forecasts of one term share only if they give the same counts."""
        self._count: Callable[[Sequence[Any]], Number] | None = None
        self._sources: list[tuple[str | None, Any]] = []
        self._known_keys: dict[tuple[int, str | None], str] = {}
        self._is_sure = False
        self._ratios: dict[Measure, Fraction] | None = None
        self._exact: list[Measure] = []
        """The measures whose sizes are the site's positions themselves."""
        self._observations = self._last_count = 0

    @property
    def may_be_random(self) -> bool:
        return any(fn is not None for _, fn in self._sources)

    def observe(self, basis: Basis, count: Number, batch: Tensors) -> None:
        self._count, self._is_sure = basis.count, True
        self._sources = [
            (self._key(index, name, tensor, batch) if fn is None else name, fn)
            for index, (name, tensor, fn) in enumerate(basis.tensors)
        ]
        self.signature = (basis.shape, basis.axes, *self._sources) if self._sources else id(self)
        if not self._sources and basis.count is not None:
            self._relate([basis.shape[dim] for dim in basis.dims], int(count), batch)

    def _key(self, index: int, name: str | None, tensor: Tensor, batch: Tensors) -> str | None:
        keys = batches.keys_of(tensor, batch, compare=False)
        if not keys and self._known_keys.get((index, name)) in batch:
            return self._known_keys[index, name]
        keys = keys or batches.keys_of(tensor, batch, compare=True)
        # A decoder calls its own mask by the name that the batch has for the encoder's.
        if not keys or (name == MASK and sum(key.endswith("mask") for key in keys) > 1):
            self._is_sure = False
            return name if name in batch and batch[str(name)].shape == tensor.shape else None
        self._known_keys[index, name] = str(name) if name in keys else keys[0]
        return self._known_keys[index, name]

    def _relate(self, sizes: list[int], count: int, batch: Tensors) -> None:
        leading = [(key, 0, end) for key, t in batch.items() for end in range(1, t.dim() + 1)]
        single = [(key, 1, 2) for key, tensor in batch.items() if tensor.dim() > 1]
        exact = [m for m in leading + single if list(batch[m[0]].shape[m[1] : m[2]]) == sizes]
        # Routers flatten the tokens.
        tokens = [m for m in leading if m[0].endswith("input_ids") and m[2] == 2]
        exact += [each for each in tokens if sizes == [_size(each, batch)]]
        exact = [each for each in exact if each[1] == 0] or exact
        ratios = {m: Fraction(count, n) for m in {*leading, *exact} if (n := _size(m, batch))}
        if self._ratios is not None and {key for key, *_ in self._ratios} <= set(batch):
            ratios = {m: ratio for m, ratio in self._ratios.items() if ratios.get(m) == ratio}
        self._ratios, self._exact = ratios, [each for each in exact if each in ratios]
        self._observations, self._last_count = self._observations + 1, count

    def counts(self, all_batches: list[Tensors], insist: bool) -> list[Number] | None:
        """Each batch's count, if the batches tell. `insist` takes the likeliest relation."""
        if self._count is None or self.has_failed:
            return None
        if not self._sources:
            return self._by_shapes(all_batches, insist)
        has_all = all(key in batch for key, _ in self._sources for batch in all_batches)
        if not (has_all and (self._is_sure or insist)):
            return None
        if not self.may_be_random:
            return [self._count([b[str(key)] for key, _ in self._sources]) for b in all_batches]
        with restoring_state(nn.Identity()):
            inputs = [[pairing.apply(f, b[str(k)]) for k, f in self._sources] for b in all_batches]
        return [self._count(each) for each in inputs]

    def _by_shapes(self, all_batches: list[Tensors], insist: bool) -> list[Number] | None:
        ratios = self._ratios or {}
        of_examples = [each for each in ratios if each[1:] == (0, 1)]
        tiers = [[m for m in self._exact if m in of_examples or m[0].endswith("input_ids")]]
        tiers += [list(ratios)] if self._exact or self._observations > 1 else []
        for measures in tiers + ([self._exact, list(ratios), of_examples] if insist else []):
            found = {tuple(ratios[m] * _size(m, batch) for batch in all_batches) for m in measures}
            if len(found) == 1:
                return [float(count) for count in found.pop()]
        return [self._last_count] * len(all_batches) if insist and not any(all_batches) else None


def _size(measure: Measure, batch: Tensors) -> int:
    key, start, end = measure
    return math.prod(batch[key].shape[start:end]) if key in batch else 0
