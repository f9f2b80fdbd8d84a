"""What a term, or the main loss, is a mean over, and how many of those things a batch has."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from accessmix import losses
from accessmix.core.compat.tensors import whole
from accessmix.core.sites import nested
from accessmix.core.sites.kinds import INPUT
from accessmix.errors import AccessError, nearest
from accessmix.losses.check_operator import checked
from accessmix.losses.maths import is_not_whole
from accessmix.training import devices
from accessmix.training.pairing import apply
from accessmix.training.term import Count, Given, GivenInput, SiteInput, Term

Number = Tensor | float
EXAMPLES = "examples"
MAIN = "."
"""The main loss's name among the terms', none of which holds a dot."""

TOKEN_KEYS = ("input_ids", "labels")
"""A site with no mask has as many rows as one of these has tokens, or else a number per example."""
SIZES = (*TOKEN_KEYS, EXAMPLES)
_KEYS_OF_PACKING = (*TOKEN_KEYS, "position_ids", "attention_mask", "cu_seq_lens_q")

_DECIDING_INPUTS: dict[object, tuple[int, ...]] = {
    **dict.fromkeys((losses.L1, losses.L2, losses.RouterZ, losses.LoadBalance), (0,)),
    **dict.fromkeys((losses.Hint, losses.SoftTargets, losses.Cosine), (1,)),
    losses.AttentionRelations: (1,),
    losses.DeepSupervision: (0, 1),
    F.cross_entropy: (0,),
}
"""For each loss that is a mean over tokens, the further arguments that decide which tokens."""
_OVER_EXAMPLES = (losses.InterCTC, losses.AttentionTransfer)


class CountFailed(AccessError):
    """The user's function has raised, as it would if the batch lacked a key."""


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
    values = [batch.get("input_ids"), *batch.values()]
    outermost = [each for each in values if isinstance(each, Tensor) and each.dim() > 0]
    lengths = [each.shape[0] for each in outermost[:1] or nested.tensors(values) if each.dim() > 0]
    lists = [each for each in values if isinstance(each, (list, tuple))]
    if lists and any([length != lengths[0] for length in lengths]):
        return len(lists[0])  # These tensors aren't batched, as images of many sizes can't be.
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
        is_unmasked = batch.get("attention_mask") is None or "cu_seq_lens_q" in batch
        is_packed = isinstance(positions, Tensor) and is_unmasked
        return _packed_examples(batch) if is_packed else examples(batch)
    if not isinstance(count, str):
        try:
            number = count(batch)
        except (KeyError, AttributeError, TypeError) as error:
            raise CountFailed(
                "count failed on the batch. Give the terms the keys that it reads, in aux_inputs "
                "or to collect(), in evaluation too."
            ) from error
        if not (
            number.numel() == 1 if isinstance(number, Tensor) else type(number) in (int, float)
        ):
            raise AccessError(f"count must return one number, not {number!r}.")
        return whole(number.detach()).reshape(()) if isinstance(number, Tensor) else number
    mask = batch.get(count)
    if not isinstance(mask, Tensor):
        hint = "" if is_dynamo_compiling() else nearest(count, [EXAMPLES, *map(str, batch)])
        raise AccessError(f"count is {count!r}, but the terms were given no tensor there.{hint}")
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

    def keys_read(self) -> Sequence[object]:
        """Those that `ahead` reads of a batch, unless it calls a function of the user's."""
        if self.written is None:
            deciding = [i for i in _DECIDING_INPUTS[_kind(self.loss)] if i < len(self.inputs)]
            return [_key_in_batch(self.inputs[index]) for index in deciding]
        return _KEYS_OF_PACKING if self.written == EXAMPLES else [self.written]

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
    counter = Counter(None, loss, term._inputs)
    is_known_ahead = all([key is not None for key in counter.keys_read()])
    return counter if is_known_ahead else None


def count_of(name: str, counter: Counter, batch: Given) -> Number | None:
    try:
        count = counter.ahead(batch)
    except AccessError as error:
        raise type(error)(f"{describe(name)}: {error.args[0]}") from error
    return None if count is None else plain(count)


def size_in_means(count: Number | None, actual: Number | None, batch: Given) -> Number:
    """How much a batch counts outside a step, as in evaluation."""
    return next(size for size in (actual, count, examples(batch)) if size is not None)


def size_of(kind: str, batch: Given) -> int:
    """One of the `SIZES`, to which the number of a site's rows may be proportional."""
    if kind == EXAMPLES:
        return examples(batch)
    tokens = batch.get(kind)
    return tokens.numel() if isinstance(tokens, Tensor) else 0


def plain(number: Number) -> Number:
    """Eager code needs no gate for a number that it can see isn't 0."""
    return number if is_dynamo_compiling() else float(number)


def describe(name: str) -> str:
    return "main_count" if name == MAIN else f"In the term {name!r}"
