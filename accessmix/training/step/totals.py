"""`Totals`: the counts of one announced step, over all of its micro-batches and ranks.

A loss that is a mean over n things gets the factor n / (the step's total) times the number of
micro-batches and ranks. Accumulation and DDP then take plain means, as they always do.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from accessmix.core.sites import nested
from accessmix.engines import sharding
from accessmix.errors import AccessError
from accessmix.training import devices
from accessmix.training.parallel import ranks
from accessmix.training.step import batches
from accessmix.training.step.batches import MAIN, CountFailed, describe
from accessmix.training.step.forecast import Forecast, Key, Tally, count_by_passes
from accessmix.training.teachers.arguments import Arguments, copy_arguments
from accessmix.training.terms import criteria
from accessmix.training.terms.criteria import Number
from accessmix.training.terms.evaluator import Evaluator
from accessmix.training.terms.masking import WRONG_MASK
from accessmix.training.terms.term import Batch, Count

ROWS = ".rows"
"""The name, among those of the written counts, of a batch's number of examples."""
Forecasts = dict[tuple[int, Key], Forecast]
"""Forecasts, by the number of the pass within its micro-batch, and by the evaluation."""

_WRITE_A_COUNT = (
    "Set the term's count to 'examples', to the batch's key of a mask, or to a function of the "
    "batch"
)


class PassTallies(NamedTuple):
    """What the step is told of one training pass."""

    number: int
    """The pass's number within its micro-batch."""
    given: Batch
    call: Arguments | None
    parts: Sequence[Tally]
    wrong_mask: Tensor | None


class _RankTotals(NamedTuple):
    totals: dict[Key, float]
    written: dict[str, float]
    untold: list[str]
    """The terms whose counts the batches don't tell."""
    lacks: str
    """Why no pass can be made on the other batches, if none can."""
    shapes: list[dict[str, tuple[int, ...]]]
    has_padding: bool
    by_examples: list[str]
    """The terms that are right only if all examples are alike."""
    micro_batches: int
    by_pass: list[str]


class Totals:
    def __init__(
        self,
        evaluator: Evaluator,
        micro_batches: Sequence[Batch],
        written: Mapping[str, Count],
        forecasts: Forecasts,
        group: ranks.Group,
        calls: Sequence[Arguments] = (),
    ) -> None:
        self.calls = calls
        """If the step was rehearsed, the model's call for each batch, which is then one pass."""
        self._evaluator, self._forecasts, self._group = evaluator, forecasts, group
        self.batches, self._counts = micro_batches, written
        tensors = [batches.tensors_of(batch) for batch in micro_batches]
        common = set(tensors[0]).intersection(*tensors)
        self._tensors = [{key: each[key] for key in each if key in common} for each in tensors]
        counts = [batches.written_count(n, c, b) for n, c in written.items() for b in micro_batches]
        numbers = iter(devices.read(counts))
        self._written = {
            n: [_valid(n, written[n], next(numbers)) for _ in micro_batches] for n in written
        }
        self._written[ROWS] = [batches.examples(batch) for batch in micro_batches]
        self._current = self._seen = 0
        self._unseen: list[int] = []
        self._sizes: dict[str, Number] = {}
        self._parts = 0
        """This rank's micro-batches, times the ranks."""
        self._totals: dict[int, dict[Key, float]] = {}
        self._written_totals: dict[str, float] = {}
        self._by_pass: set[str] = set()
        """The terms that were counted by a pass. Those counts may be random."""
        self._expected: dict[Any, float] = {}
        self._counted: list[tuple[Any, Number]] = []
        self._compared: list[tuple[Any, Number, Number]] = []
        self._wrong_masks: list[Tensor] = []

    def sizes(self, given: Batch, call: Arguments | None, is_new: bool) -> dict[str, Number]:
        """The written counts of the micro-batch that is running."""
        if is_new:
            self._unseen = self._unseen or list(range(len(self.batches)))
            self._current = self._find(given, call)
            self._unseen.remove(self._current)
            self._seen += 1
        self._sizes = {name: each[self._current] for name, each in self._written.items()}
        batch = self.batches[self._current]
        own = {key: given[key] for key in batch if given.get(key) is not None}
        if any(value is not batch[key] for key, value in own.items()):
            for name, count in self._counts.items():
                try:
                    self._sizes[name] = batches.written_count(name, count, {**batch, **own})
                except CountFailed:
                    continue
                self._expected[name] = sum(self._written[name])
        self._counted += [(name, self._sizes[name]) for name in self._counts if is_new]
        return self._sizes

    def _find(self, given: Batch, call: Arguments | None) -> int:
        """The announced batch that is running. Unless it is recognised, it is the next in turn."""
        if self.calls:
            return self._unseen[0]
        named = batches.tensors_of({**(call.kwargs if call else {}), **given})
        tensors = [*named.values(), *nested.tensors(call.args if call else ())]

        def likeness(index: int) -> tuple[int, bool]:
            own = self._tensors[index]
            same = sum(batches.is_same(a, b) for a in tensors for b in own.values())
            return same, all(own[k].shape == t.shape for k, t in named.items() if k in own)

        return max(self._unseen, key=likeness) if len(self._unseen) > 1 else self._unseen[0]

    def factors(self, this: PassTallies) -> list[Number]:
        """Each part's constant factor and its factor per count; then the main loss's factor."""
        self._wrong_masks += [] if this.wrong_mask is None else [this.wrong_mask]
        if this.number not in self._totals and self._seen == 1:
            self._add_up(this)
        totals, found = self._totals.get(this.number, self._totals[0]), list[Number]()
        fired = collections.Counter(map(self._averaged_with, [p.key for p in this.parts]))
        in_step = collections.Counter(self._averaged_with(key) for key in totals if totals[key])
        for key, count, *_ in this.parts:
            name, bound = key[0], self._evaluator.term(key[0])
            averaging = bound.criterion.averaging
            if name in self._counts:
                found += [self._written_factor(name), 0.0]
                if averaging == criteria.COUNTED and not bound.term.optional:
                    self._compared.append(((this.number, key), count, self._sizes[name]))
            elif averaging != criteria.COUNTED:
                whole = self._parts if averaging == criteria.SUM else 1.0
                found += [
                    self._written_factor(ROWS) if averaging == criteria.EXAMPLES else whole,
                    0.0,
                ]
            elif totals.get(key):
                # The pass takes its mean over the calls that it has, and the step may have more.
                group = self._averaged_with(key)
                calls = fired[group] / in_step[group] if name in self._by_pass else 1.0
                found += [0.0, calls * self._parts / totals[key]]
                self._counted.append(((this.number, key), count))
            else:  # No micro-batch was expected to count anything here, as under LayerDrop.
                found += [self._written_factor(ROWS), 0.0]
                self._counted.append(((this.number, key), count))
                if not (bound.term.optional or name in self._by_pass):
                    self._expected.setdefault((this.number, key), 0.0)
        return [*found, self._written_factor(MAIN) if MAIN in self._counts else 1.0]

    def has_unlike_passes(self) -> bool:
        """Whether the mean of the passes' means differs from the mean over all of their tokens."""
        first = self._totals.get(0, {})
        return any(
            not math.isclose(total, first.get(key, total), rel_tol=1e-6)
            for each in self._totals.values()
            for key, total in each.items()
        )

    def _averaged_with(self, key: Key) -> object:
        return key[0] if self._evaluator.term(key[0]).term.reduction == "mean" else key[:2]

    def _written_factor(self, name: str) -> Number:
        return self._sizes[name] * (self._parts / (self._written_totals[name] or 1.0))

    def _add_up(self, this: PassTallies) -> None:
        """Add up the totals. Ranks agree on whether to make passes: sharded ones are joint."""
        found = ranks.gather_objects(self._own(this, ()), self._group)
        _refuse_unlike_examples(found)
        if untold := sorted({name for each in found for name in each.untold}):
            lacks = next((each.lacks for each in found if each.lacks), "")
            found = ranks.gather_objects(self._own(this, untold, lacks), self._group)
            for name in [name for each in found for name in each.untold]:
                raise AccessError(
                    f"{describe(name)}: the step's batches don't tell how many positions its loss "
                    f"is a mean over, and the model can't be run on them to find out, as {lacks}. "
                    f"Put its masks and labels in the batches; or if a Hugging Face trainer "
                    f"changes them, pass rehearse=True. Or: {_WRITE_A_COUNT}."
                )
        self._parts = len(found) * len(self.batches)
        self._written_totals = {n: sum(each.written[n] for each in found) for n in self._written}
        self._by_pass |= {name for each in found for name in each.by_pass}
        totals = self._totals[this.number] = {}
        for key, total in [item for each in found for item in each.totals.items()]:
            totals[key] = totals.get(key, 0.0) + total

    def _own(self, this: PassTallies, untold: Sequence[str], lacks: str = "") -> _RankTotals:
        """This rank's totals. The `untold` terms are counted by passes, unless it `lacks` those."""
        terms = {part.key[0]: self._evaluator.term(part.key[0]) for part in this.parts}
        averaging = {n: t.criterion.averaging for n, t in terms.items() if n not in self._counts}
        parts = [part for part in this.parts if averaging.get(part.key[0]) == criteria.COUNTED]
        by_pass = [] if lacks else list(untold)
        counts: dict[Key, list[Number]] = {part.key: [part.count] for part in parts}
        told = self._told(this, [p for p in parts if p.key[0] not in by_pass], insist=bool(lacks))
        for index, other in self._passes(this, by_pass):
            counts.setdefault(other.key, []).append(other.count)
            self._observe(this.number, other, index)
        rows, batch = self._written[ROWS][self._current], self.batches[self._current]
        by_examples = [
            part.key[0]
            for part in this.parts
            if averaging.get(part.key[0]) == criteria.EXAMPLES and not _is_pooled(part, rows, batch)
        ]
        targets = {key for n in by_examples for key in self._evaluator.selection.given_keys(n)}
        padding = [t for b in self.batches if by_examples for t in batches.padding(b, targets)]
        lists: list[Sequence[Number]] = [
            self._wrong_masks,
            padding,
            *counts.values(),
            *told.values(),
        ]
        flat = iter(devices.read([number for each in lists for number in each]))
        wrong, padded, *numbers = [[next(flat) for _ in each] for each in lists]
        self._wrong_masks = []
        if any(wrong):
            raise AccessError(WRONG_MASK)
        totals = {key: sum(each) for key, each in zip(counts, numbers, strict=False)}
        missing = {p.key for p in parts if len(self.batches) > 1 and p.key[0] not in by_pass}
        for key, each in zip(told, numbers[len(counts) :], strict=True):
            forecast = self._forecasts[this.number, key]
            if forecast.may_be_random or math.isclose(
                each[self._current], totals[key], rel_tol=1e-5
            ):
                totals[key] = sum(each)
                missing.discard(key)
                if not (forecast.may_be_random or terms[key[0]].term.optional):
                    self._expected[this.number, key] = sum(each)
        for key in [key for key in counts if key[0] in by_pass]:
            self._expected.pop((this.number, key), None)
        needs = sorted({key[0] for key in missing})
        return _RankTotals(
            totals,
            {name: sum(each) for name, each in self._written.items()},
            needs,
            self._why_no_pass(this, needs) if needs else "",
            [batches.shapes_of_examples(each) for each in self.batches if by_examples],
            any(padded),
            by_examples,
            len(self.batches),
            by_pass,
        )

    def _observe(self, number: int, part: Tally, index: int) -> None:
        if part.basis is not None:
            forecast = self._forecasts.setdefault((number, part.key), Forecast())
            forecast.observe(part.basis(), part.count, self._tensors[index])

    def _told(self, this: PassTallies, parts: list[Tally], insist: bool) -> dict[Key, list[Number]]:
        """The counts of all of the rank's batches, where the batches tell them."""
        if len(self.batches) == 1:
            return {}
        unread = [p for p in parts if not p.basis and (this.number, p.key) not in self._forecasts]
        if unread and this.call is not None:  # Compiled code doesn't say what it counted from.
            names = sorted({part.key[0] for part in unread})
            (again,) = count_by_passes(
                self._evaluator, names, [(this.call, this.given)], this.parts
            )
            parts = [*again, *parts]
        is_alike = len({str([t.shape[1:] for t in each.values()]) for each in self._tensors}) == 1
        # How often a site fires may depend on the batch, as in a loop over its positions.
        repeated = {
            part.key[0] for part in parts if part.key[2] != "0" and not (is_alike or insist)
        }
        told, known = {}, dict[object, "list[Number] | None"]()
        for part in parts:
            if not insist:
                self._observe(this.number, part, self._current)
            forecast = self._forecasts.get((this.number, part.key))
            if forecast is not None and part.key[0] not in repeated:
                signature = (part.key[0], forecast.signature)
                if signature not in known:
                    known[signature] = forecast.counts(self._tensors, insist)
                if (counts := known[signature]) is not None:
                    told[part.key] = counts
        return {p.key: told[p.key] for p in this.parts if p.key in told}

    def _template(self, this: PassTallies, names: Sequence[str]) -> Callable[[Batch], Any]:
        assert this.call is not None
        keys = {key for name in names for key in self._evaluator.selection.given_keys(name)}
        given = {key: value for key, value in this.given.items() if key in keys}
        batch = self.batches[self._current]
        parts = [batches.template(each, batch) for each in (*this.call, given)]
        return lambda other: [each(other) for each in parts]

    def _why_no_pass(self, this: PassTallies, names: Sequence[str]) -> str:
        if this.call is None:
            return "only parts of the model were called"
        if sharding.has_empty_parameters(self._evaluator.net):
            return sharding.NO_FURTHER_PASS
        if self.calls:
            return ""
        if any(set(batch) != set(self.batches[0]) for batch in self.batches):
            return "they have different keys"
        try:
            fill = self._template(this, names)
            for batch in self.batches:
                fill(batch)
        except (batches.NotInBatch, KeyError) as error:
            return f"the argument {error.args[0]!r} is not in each of them"
        return ""

    def _call_of(self, this: PassTallies, names: list[str], index: int) -> tuple[Arguments, Batch]:
        batch = self.batches[index]
        if self.calls:
            return copy_arguments(*self.calls[index]), batch
        args, kwargs, given = self._template(this, names)(batch)
        return Arguments(args, kwargs), {**batch, **given}

    def _passes(self, this: PassTallies, names: list[str]) -> list[tuple[int, Tally]]:
        others = [index for index in range(len(self.batches)) if names and index != self._current]
        if not others:
            return []
        calls = [self._call_of(this, names, index) for index in others]
        found = count_by_passes(self._evaluator, names, calls, this.parts)
        return [(index, part) for index, parts in zip(others, found, strict=True) for part in parts]

    def check(self) -> None:
        """Raise unless the micro-batches that ran are those that were announced."""
        rounds, rest = divmod(self._seen, len(self.batches))
        if rest or not rounds:
            raise _other_batches(f"there were {self._seen} of them, and not {len(self.batches)}")
        counted = [(key, count) for key, count in self._counted if key in self._expected]
        compared = self._compared if self._parts > 1 else []
        wanted = [*(c for _, c in counted), *(n for _, *both in compared for n in both)]
        numbers = iter(devices.read([*wanted, *self._wrong_masks]))
        sums: dict[Any, float] = collections.defaultdict(float)
        for key, _ in counted:
            sums[key] += next(numbers)
        pairs = [(key, next(numbers), next(numbers)) for key, *_ in compared]
        if any(numbers):
            raise AccessError(WRONG_MASK)
        if compared:
            _refuse_wrong_counts(
                [p for each in ranks.gather_objects(pairs, self._group) for p in each]
            )
        for key, total in sums.items():
            if not math.isclose(total, rounds * self._expected[key], rel_tol=1e-5):
                name = key if isinstance(key, str) else key[1][0]
                self._forecasts.get(key, Forecast()).has_failed = True
                raise _other_batches(
                    f"they had a count of {total / rounds:g} ({describe(name)}), and not "
                    f"{self._expected[key]:g}"
                )


def _is_pooled(part: Tally, rows: float, batch: Batch) -> bool:
    """Whether the site has one row for each example, which padding then doesn't change."""
    tokens = [t for t in batches.tensors_of(batch).values() if not t.is_floating_point()]
    shape = tuple(part.shape)
    return (
        shape[:1] == (rows,)
        and len(shape) <= 2
        and all(shape != t.shape for t in tokens if t.dim() == 2)
    )


def _valid(name: str, count: Count, number: float) -> float:
    if math.isnan(number) and isinstance(count, str):
        raise AccessError(
            f"{describe(name)}: count needs a mask, but {count!r} holds a negative number or a "
            "fraction. For labels, give a function, such as "
            "lambda batch: (batch['labels'] != -100).sum()."
        )
    if not 0 <= number < math.inf:
        raise AccessError(f"{describe(name)}: count must be 0 or more, not {number}.")
    return number


def _refuse_unlike_examples(found: list[_RankTotals]) -> None:
    names = [name for each in found for name in each.by_examples]
    shapes = [shape for each in found for shape in each.shapes]
    differ = any(each.get(key, own) != own for each in shapes for key, own in shapes[0].items())
    is_split = sum(each.micro_batches for each in found) > 1
    if names and is_split and (differ or any(each.has_padding for each in found)):
        raise AccessError(
            f"{describe(names[0])}: its loss is a function that doesn't say what it is a mean "
            f"over, and the step's examples {'differ in shape' if differ else 'have padding'}, so "
            f"its micro-batches can't be weighted. {_WRITE_A_COUNT}; or subclass "
            "am.losses.TokenLoss; or for a sum, set summed=True."
        )


def _refuse_wrong_counts(pairs: list[tuple[Any, float, float]]) -> None:
    """Raise unless a written count is proportional to what the loss says it has counted."""
    first: dict[Any, tuple[float, float]] = {}
    for key, real, written in pairs:
        before = first.setdefault(key, (real, written)) if real or written else (0, 0)
        if not math.isclose(real * before[1], written * before[0], rel_tol=1e-5):
            raise AccessError(
                f"{describe(key[1][0])}: count gives {before[1]:g} and {written:g} for two "
                f"micro-batches, but its loss was a mean over {before[0]:g} and {real:g} things. "
                "Leave count out, as this loss counts for itself."
            )


def _other_batches(what: str) -> AccessError:
    return AccessError(
        f"The micro-batches that ran are not those that the step began with: {what}, so their "
        "weights were wrong. Give begin_step the batches as the model and the terms get them. If "
        "a Hugging Face trainer changes them, pass rehearse=True."
    )
