"""Weights for micro-batches, with which their mean is the loss of the whole step's batch.

A term that is a mean over n things in a micro-batch gets the factor n / (the mean of n over all of
the step's micro-batches and ranks). Accumulation and DDP then take plain means, as they always do.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from types import NoneType

import torch
import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from accessmix.core.compat.operators import lasting_copy
from accessmix.errors import AccessError, listed, warn
from accessmix.training import ranks
from accessmix.training.announced import Announced
from accessmix.training.counters import (
    EXAMPLES,
    SIZES,
    TOKEN_KEYS,
    Counter,
    Number,
    describe,
    plain,
)
from accessmix.training.term import Given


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
        self._batches = Announced(counters, batches)
        counts, sizes = self._batches.counts, self._batches.sizes
        own = {name: sum(_checked(name, each) for each in counts[name]) for name in counts}
        gaps = [counts[name].count(None) for name in counts]
        local = [1, len(batches), *gaps, *own.values(), *(sum(sizes[kind]) for kind in SIZES)]
        replicas, count, *totals = ranks.reduce(local, group, device)
        self._goes_by_size = {name: totals.pop(0) > 0 for name in counts}
        """Whether the term's count is unknown for some micro-batch, and so is used for none."""
        # Each rank takes the mean of its own micro-batches, of which it may have more than another.
        means = [_tensor(total / (replicas * len(batches)) or 1.0) for total in totals]
        self.micro_batches = int(count)
        """On all ranks together."""
        self._mean_counts = dict(zip(own, means, strict=False))
        self._mean_sizes = dict(zip(SIZES, means[len(own) :], strict=True))
        self._announced = {"": float(len(batches))}
        for name in counts:
            # The examples then show whether the batches that run are the same.
            self._announced[name] = sum(sizes[EXAMPLES]) if self._goes_by_size[name] else own[name]
        self._seen = {name: _tensor(0.0) for name in self._announced}
        # If an inferred count is right, the true count divided by the factor is always the same.
        self._lowest = {name: _tensor(math.inf) for name in own}
        self._highest = {name: _tensor(0.0) for name in own}

    def counts(self, name: str) -> bool:
        return name in self._mean_counts

    def count(
        self, counters: Mapping[str, Counter], batch: Given, is_new_batch: bool
    ) -> dict[str, Number | None]:
        """The counts of a pass. Several passes on one micro-batch are noted once."""
        if is_new_batch:
            self._seen[""] = self._seen[""] + 1
        position, announced = self._seen[""] - 1, self._batches
        counts = {n: announced.count(n, each, batch, position) for n, each in counters.items()}
        for name in [name for name in counts if is_new_batch and name in self._seen]:
            count = counts[name]
            if count is None or self._goes_by_size[name]:
                count = announced.size(EXAMPLES, batch, position)
            self._seen[name] = _lasting(self._seen[name] + count)
        return counts

    def factor(
        self, name: str, count: Number | None, actual: Number | None, batch: Given
    ) -> Number:
        if count is not None and not self._goes_by_size[name]:
            factor = count / self._mean_counts[name]
        else:
            sizes = {kind: self._batches.size(kind, batch, self._seen[""] - 1) for kind in SIZES}
            factor = sizes[EXAMPLES] / self._mean_sizes[EXAMPLES]
            for key in reversed(TOKEN_KEYS) if not isinstance(actual, (Tensor, NoneType)) else ():
                fits, by_tokens = sizes[key] == actual, sizes[key] / self._mean_sizes[key]
                if isinstance(fits, Tensor):
                    factor = torch.where(fits, by_tokens, factor)
                elif fits:
                    factor = by_tokens
        if actual is not None:
            implied = actual / factor  # It is NaN for a micro-batch that is all padding.
            self._lowest[name] = _lasting(self._lowest[name].to(implied.device).fmin(implied))
            self._highest[name] = _lasting(self._highest[name].to(implied.device).fmax(implied))
        return plain(factor)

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
        # A rank's factors grow with its number of micro-batches, which would look like an error.
        local = [number * self._announced[""] for number in local]
        ends = ranks.reduce(local, self._group, self._device, dist.ReduceOp.MAX)
        return [n for i, n in enumerate(names) if ends[2 * i] > -ends[2 * i + 1] * 1.0001]


def in_dtype_of(loss: Number, factor: Number) -> Number:
    """In compiled code a factor is a float64 tensor, which would widen the loss."""
    dtype = loss.dtype if isinstance(loss, Tensor) else torch.float32
    return factor.to(dtype) if isinstance(factor, Tensor) else factor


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
                "their micro-batches are weighted only roughly. Give begin_step the labels and "
                "masks under the keys that the terms read, or set count= on them.",
            )

    def _warn_once(self, names: list[str], message: str) -> None:
        if new := [name for name in names if name not in self._warned]:
            self._warned.update(new)
            warn(message.format(listed(new)))
