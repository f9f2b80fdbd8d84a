"""Weights for micro-batches, with which their mean is the loss of the whole step's batch.

A term that is a mean over n things in a micro-batch gets the factor n / (the mean of n over all of
the step's micro-batches and ranks). Accumulation and DDP then take plain means, as they always do.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from accessmix import losses
from accessmix.core.compat.operators import lasting_copy
from accessmix.core.compat.tensors import whole
from accessmix.core.sites import nested
from accessmix.core.sites.kinds import INPUT
from accessmix.errors import AccessError, listed, nearest, warn
from accessmix.losses.check_operator import checked
from accessmix.losses.maths import is_not_whole
from accessmix.training import devices, ranks
from accessmix.training.pairing import apply
from accessmix.training.term import Count, Given, GivenInput, SiteInput, Term

Number = Tensor | float
EXAMPLES = "examples"
MAIN = "."
"""The main loss's name among the terms', none of which holds a dot."""

_TOKEN_KEYS = ("input_ids", "labels")
"""A site with no mask has as many rows as one of these has tokens, or else a number per example."""

_DECIDING_INPUTS: dict[object, tuple[int, ...]] = {
    **dict.fromkeys((losses.L1, losses.L2, losses.RouterZ, losses.LoadBalance), (0,)),
    **dict.fromkeys((losses.Hint, losses.SoftTargets, losses.Cosine), (1,)),
    losses.AttentionRelations: (1,),
    losses.DeepSupervision: (0, 1),
    F.cross_entropy: (0,),
}
"""For each loss that is a mean over tokens, the further arguments that decide which tokens."""
_OVER_EXAMPLES = (losses.InterCTC, losses.AttentionTransfer)


def _kind(loss: object) -> object:
    return loss if loss is F.cross_entropy else type(loss)


def _tokens(loss: object, inputs: Sequence[Any]) -> Tensor | None:
    """How many tokens a ready loss counts. None if it counts all rows of its first argument."""
    first: Any
    first, second = [each if each is None else whole(each) for each in [*inputs, None, None][:2]]
    second = devices.moved(second, devices.device_of(first))
    if isinstance(loss, losses.DeepSupervision):
        return loss.counted_targets(first, None if second is None else second != 0)[1].sum()
    if loss is F.cross_entropy:
        return None if first.is_floating_point() else (first != -100).sum()
    mask = (first, second)[_DECIDING_INPUTS[_kind(loss)][0]]
    return None if mask is None else (mask != 0).sum()


def _key_in_batch(entry: GivenInput | SiteInput) -> str | None:
    """An argument of the model's call usually has the same name in the batch."""
    if isinstance(entry, GivenInput):
        return entry.key
    selector = entry.selectors[0]
    is_argument = selector.kind is INPUT and not selector.path and len(selector.pattern) == 1
    return selector.pattern[0] if is_argument and not entry.from_teacher else None


def examples(batch: Given) -> int:
    """The length of the batch's first tensor. `input_ids` goes first, as TRL doubles only that."""
    tensors = nested.tensors([batch.get("input_ids"), *batch.values()])
    lengths = [tensor.shape[0] for tensor in tensors if tensor.dim() > 0]
    return lengths[0] if lengths else 1


def _packed_examples(batch: Given) -> Number:
    """Each example's positions start at 0. So does a row's padding, which has no label."""
    positions, labels = batch["position_ids"], batch.get("labels")
    if positions.dim() != 2 or len(positions) != examples(batch):
        return examples(batch)
    starts = (positions == 0) | (torch.arange(positions.shape[1], device=positions.device) == 0)
    if not isinstance(labels, Tensor) or labels.shape != positions.shape:
        return starts.sum()  # type: ignore[no-any-return]
    labelled = torch.zeros(starts.numel() + 1, dtype=torch.int64, device=starts.device)
    labelled = labelled.index_add(0, starts.flatten().cumsum(0), (labels != -100).flatten().long())
    return (labelled > 0).sum()


def _written_count(count: Count, batch: Given) -> Number:
    if count == EXAMPLES:
        positions = batch.get("position_ids")
        is_packed = isinstance(positions, Tensor) and batch.get("attention_mask") is None
        return _packed_examples(batch) if is_packed else examples(batch)
    if not isinstance(count, str):
        number = count(batch)
        if not (
            number.numel() == 1 if isinstance(number, Tensor) else type(number) in (int, float)
        ):
            raise AccessError(f"count must return one number, not {number!r}.")
        return whole(number.detach()).reshape(()) if isinstance(number, Tensor) else number
    mask = batch.get(count)
    if not isinstance(mask, Tensor):
        hint = "" if is_dynamo_compiling() else nearest(count, [EXAMPLES, *map(str, batch)])
        raise AccessError(f"count is {count!r}, but the batch has no tensor there.{hint}")
    mask = whole(mask)
    message = (
        f"count needs a mask, but {count!r} holds a negative number or a fraction. For labels, "
        "give a function, such as lambda batch: (batch['labels'] != -100).sum()."
    )
    return checked((mask != 0).sum(), (mask < 0) | is_not_whole(mask), message)


class Counter(NamedTuple):
    """How one term, or the main loss, is counted."""

    written: Count | None
    loss: Callable[..., Tensor] | None = None
    """A ready loss, if its count is inferred."""
    inputs: Sequence[GivenInput | SiteInput] = ()

    def ahead(self, batch: Given) -> Number | None:
        """None if it is the number of the site's rows, which is known only after the pass."""
        if self.written is not None:
            return _written_count(self.written, batch)
        values: list[object] = [None] * len(self.inputs)
        for index in _DECIDING_INPUTS[_kind(self.loss)]:
            if index < len(values):
                entry = self.inputs[index]
                values[index] = apply(entry.fn, batch.get(str(_key_in_batch(entry))))
        lacks_target = isinstance(self.loss, losses.DeepSupervision) or self.loss is F.cross_entropy
        return None if lacks_target and values[0] is None else _tokens(self.loss, values)

    def actual(self, inputs: Sequence[object], shape: torch.Size | None) -> Number | None:
        """What an inferred count should have been, from what the loss was called with."""
        if self.loss is None or not shape:
            return None
        tokens = _tokens(self.loss, inputs)
        rows = shape[0] if self.loss is F.cross_entropy else math.prod(shape[:-1])
        if isinstance(self.loss, losses.AttentionRelations):
            rows = shape[0] * shape[-2]  # Its heads may stand between the batch and the tokens.
        return rows if tokens is None else tokens


def counter_of(term: Term, loss: Callable[..., Tensor] | None) -> Counter | None:
    if term.count is not None:
        return Counter(term.count)
    if type(loss) in _OVER_EXAMPLES:
        return Counter(EXAMPLES)
    is_local_balance = isinstance(loss, losses.LoadBalance) and not loss.sync
    if _kind(loss) not in _DECIDING_INPUTS or is_local_balance:
        return None
    deciding = [term._inputs[i] for i in _DECIDING_INPUTS[_kind(loss)] if i < len(term._inputs)]
    is_known_ahead = all([_key_in_batch(entry) is not None for entry in deciding])
    return Counter(None, loss, term._inputs) if is_known_ahead else None


def count_of(name: str, counter: Counter, batch: Given) -> Number | None:
    try:
        count = counter.ahead(batch)
    except AccessError as error:
        raise AccessError(f"{describe(name)}: {error.args[0]}") from error
    return None if count is None else _plain(count)


def size_in_means(count: Number | None, actual: Number | None, batch: Given) -> Number:
    """How much a batch counts outside a step, as in evaluation."""
    return next(size for size in (actual, count, examples(batch)) if size is not None)


def _sizes(batch: Given) -> dict[str, int]:
    """What the number of a site's rows may be proportional to."""
    tensors = {key: batch.get(key) for key in _TOKEN_KEYS}
    sizes = {key: t.numel() if isinstance(t, Tensor) else 0 for key, t in tensors.items()}
    return {**sizes, EXAMPLES: examples(batch)}


def _plain(number: Number) -> Number:
    """Eager code needs no gate for a number that it can see isn't 0."""
    return number if is_dynamo_compiling() else float(number)


class Step:
    """The counts of one optimiser step's micro-batches, and what has come of them so far.

    Its numbers are tensors, as compiled code would guard on the value of any other.
    """

    def __init__(
        self,
        counters: Mapping[str, Counter],
        batches: Sequence[Given],
        group: ranks.Group,
        device: torch.device,
    ) -> None:
        self._group, self._device = group, device
        own = dict.fromkeys(counters, 0.0)
        for name, counter in counters.items():
            own[name] = sum(_checked(name, count_of(name, counter, batch)) for batch in batches)
        sizes = [_sizes(batch) for batch in batches]
        kinds = [*_TOKEN_KEYS, EXAMPLES]
        local = [len(batches), *own.values(), *(sum(s[kind] for s in sizes) for kind in kinds)]
        count, *totals = ranks.reduce(local, group, device)
        means = [_tensor(total / count or 1.0) for total in totals]
        self.micro_batches = int(count)
        """On all ranks together."""
        self._mean_counts = dict(zip(own, means, strict=False))
        self._mean_sizes = dict(zip(kinds, means[len(own) :], strict=True))
        self._announced = {"": float(len(batches)), **own}
        self._seen = {name: _tensor(0.0) for name in self._announced}
        # If an inferred count is right, the true count divided by the factor is always the same.
        self._lowest = {name: _tensor(math.inf) for name in own}
        self._highest = {name: _tensor(0.0) for name in own}

    def counts(self, name: str) -> bool:
        return name in self._mean_counts

    def note_micro_batch(self, counts: Mapping[str, Number | None]) -> None:
        for name, count in {"": 1.0, **counts}.items():
            if count is not None and name in self._seen:
                self._seen[name] = _lasting(self._seen[name] + count)

    def factor(
        self, name: str, count: Number | None, actual: Number | None, batch: Given
    ) -> Number:
        if count is not None:
            factor = count / self._mean_counts[name]
        else:
            sizes, kind = _sizes(batch), EXAMPLES
            for key in reversed(_TOKEN_KEYS):
                kind = key if not isinstance(actual, Tensor) and sizes[key] == actual else kind
            factor = sizes[kind] / self._mean_sizes[kind]
        if actual is not None:
            implied = actual / factor  # It is NaN for a micro-batch that is all padding.
            self._lowest[name] = _lasting(self._lowest[name].to(implied.device).fmin(implied))
            self._highest[name] = _lasting(self._highest[name].to(implied.device).fmax(implied))
        return _plain(factor)

    def check_batches(self, skipped: Sequence[str]) -> None:
        """Raise unless the micro-batches that ran are those that were announced.

        The `skipped` terms were off for some of them.
        """
        for name, announced in self._announced.items():
            seen = float(self._seen[name])
            if name not in skipped and not math.isclose(seen, announced, rel_tol=1e-6):
                what = f"a count of {seen:g} ({describe(name)})" if name else f"{seen:g} of them"
                raise AccessError(
                    f"The micro-batches that ran are not those that the step began with: they had "
                    f"{what}, and not {announced:g}, so their weights were wrong. Give begin_step "
                    "the batches as the terms get them. A trainer that changes its batches after "
                    "it has fetched them can't be served."
                )

    def wrongly_inferred(self) -> list[str]:
        """The terms whose micro-batches were not weighted by what their losses counted."""
        names = list(self._lowest)
        local = [number for n in names for number in (self._highest[n], -self._lowest[n])]
        ends = ranks.reduce(local, self._group, self._device, dist.ReduceOp.MAX)
        return [n for i, n in enumerate(names) if ends[2 * i] > -ends[2 * i + 1] * 1.0001]


def describe(name: str) -> str:
    return "main_count" if name == MAIN else f"In the term {name!r}"


def _tensor(number: float) -> Tensor:
    return torch.tensor(number, dtype=torch.float64, device="cpu")


def _lasting(tensor: Tensor) -> Tensor:
    """It is read in the next micro-batch, by when a CUDA graph has reused its outputs."""
    return lasting_copy(tensor) if is_dynamo_compiling() and not tensor.is_cpu else tensor


def _checked(name: str, count: Number | None) -> float:
    number = 0.0 if count is None else float(count)
    if not 0 <= number < math.inf:
        raise AccessError(f"{describe(name)}: count must be 0 or more, not {number}.")
    return number


class Counting:
    """One evaluator's current step, and the warnings that it has given."""

    def __init__(self) -> None:
        self.step: Step | None = None
        self.has_begun = False
        """Whether any step has."""
        self._warned: set[str] = set()

    def begin(
        self,
        counters: Mapping[str, Counter | None],
        batches: Sequence[Given],
        group: ranks.Group,
        device: torch.device,
    ) -> None:
        known = {name: counter for name, counter in counters.items() if counter is not None}
        self.has_begun = True
        self.step = Step(known, batches, group, device)
        if self.step.micro_batches > 1:
            self._warn_once(
                [name for name in counters if name not in known],
                "The terms {} don't say what they are means over, so all micro-batches count "
                "alike, whatever their sizes. Set count= to 'examples', the key of a mask, or a "
                "function of the batch.",
            )

    def end(self, skipped: Sequence[str]) -> None:
        step, self.step = self.step, None
        if step is not None:
            wrong = step.wrongly_inferred()
            step.check_batches(skipped)
            self._warn_once(
                wrong,
                "The terms {} were means over other numbers of tokens than the batches showed, so "
                "their micro-batches are weighted only roughly. Set count= on them.",
            )

    def _warn_once(self, names: list[str], message: str) -> None:
        if new := [name for name in names if name not in self._warned]:
            self._warned.update(new)
            warn(message.format(listed(new)))
