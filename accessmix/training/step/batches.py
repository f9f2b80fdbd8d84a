"""What can be read from a batch without the model: its sizes, and where a tensor stands in it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from accessmix.core.sites import nested
from accessmix.engines.tensors import is_dense, is_on_mesh, whole
from accessmix.errors import AccessError, nearest
from accessmix.losses.maths import is_not_whole
from accessmix.model import positions
from accessmix.model.towers import PACKED_MASK
from accessmix.training.terms.criteria import Number
from accessmix.training.terms.term import Batch, Count

EXAMPLES = "examples"
MAIN = "."
"""The main loss's name among the terms', none of which holds a dot."""


class CountFailed(AccessError):
    """The error for a batch that lacks what a written count reads."""


def describe(name: str) -> str:
    return "main_count" if name == MAIN else f"In the term {name!r}"


def examples(batch: Batch) -> int:
    """The length of the batch's first tensor. `input_ids` goes first, as TRL doubles only that."""
    values = [batch.get("input_ids"), *batch.values()]
    outermost = [each for each in values if isinstance(each, Tensor) and each.dim() > 0]
    lengths = [each.shape[0] for each in outermost[:1] or nested.tensors(values) if each.dim() > 0]
    lists = [each for each in values if isinstance(each, (list, tuple))]
    if lists and any(length != lengths[0] for length in lengths):
        return len(lists[0])  # These tensors aren't batched, as images of many sizes can't be.
    return lengths[0] if lengths else 1


def _packed_examples(batch: Batch) -> Number:
    """The number of examples in packed rows, in which each one's positions start at 0.

    So does a row's padding, which has no label.
    """
    ids, labels = batch["position_ids"], batch.get("labels")
    if ids.dim() != 2 or len(ids) != examples(batch):
        return examples(batch)
    starts: Tensor = (ids == 0) | (torch.arange(ids.shape[1], device=ids.device) == 0)
    if not isinstance(labels, Tensor) or labels.shape != ids.shape:
        return starts.sum()
    has_label = (labels != positions.IGNORED).flatten().long()
    labelled = torch.zeros(starts.numel() + 1, dtype=torch.int64, device=starts.device)
    return (labelled.index_add(0, starts.flatten().cumsum(0), has_label) > 0).sum()


def written_count(name: str, count: Count, batch: Batch) -> Number:
    """The value of `count` for `batch`; NaN if the count names a tensor that is no mask."""
    if count == EXAMPLES:
        is_unmasked = batch.get(positions.MASK) is None or "cu_seq_lens_q" in batch
        is_packed = isinstance(batch.get("position_ids"), Tensor) and is_unmasked
        return _packed_examples(batch) if is_packed else examples(batch)
    if isinstance(count, str):
        mask = batch.get(count, batch.get(PACKED_MASK) if count == positions.MASK else None)
        if not isinstance(mask, Tensor):
            raise CountFailed(
                f"{describe(name)}: count is {count!r}, but the terms were given no tensor there."
                + nearest(count, [EXAMPLES, *map(str, batch)])
            )
        mask = whole(mask)
        return torch.where(((mask < 0) | is_not_whole(mask)).any(), torch.nan, (mask != 0).sum())
    try:
        number = count(batch)
    except (KeyError, AttributeError, TypeError) as error:
        raise CountFailed(
            f"{describe(name)}: count failed on the batch. Give the terms the keys that it reads, "
            f"in aux_inputs or to collect(), in evaluation too. It raised {error!r}."
        ).with_traceback(error.__traceback__) from None
    if not (number.numel() == 1 if isinstance(number, Tensor) else type(number) in (int, float)):
        raise AccessError(f"{describe(name)}: count must return one number, not {number!r}.")
    return whole(number.detach()).reshape(()) if isinstance(number, Tensor) else number


def tensors_of(batch: Batch) -> dict[str, Tensor]:
    return {leaf.key: leaf.tensor for leaf in nested.leaves(dict(batch)) if leaf.tensor.dim() > 0}


def shapes_of_examples(batch: Batch) -> dict[str, tuple[int, ...]]:
    size = examples(batch)
    tensors = {key: t for key, t in batch.items() if isinstance(t, Tensor) and t.dim() > 0}
    return {key: tuple(t.shape[1:]) for key, t in tensors.items() if len(t) == size}


def padding(batch: Batch, targets: Collection[str]) -> list[Tensor]:
    """For each of the batch's masks and `targets`, whether it leaves a position out."""
    found = []
    for key, tensor in tensors_of(batch).items():
        if tensor.dim() in (2, 4) and key.endswith((positions.MASK, positions.PADDING_MASK)):
            found.append(~positions.real_tokens(positions.Tokens(tensor, key))[0].all())
        elif key == PACKED_MASK or (key in targets and "mask" in key):
            found.append(~whole(tensor).all())
        elif key in targets and tensor.dtype in (torch.int64, torch.int32):
            found.append((whole(tensor) == positions.IGNORED).any())
    return found


def is_same(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors are the same memory, for which a graph hands on other objects."""
    if first is second or first.shape != second.shape or first.device != second.device:
        return first is second
    is_plain = all(is_dense(each) and not is_on_mesh(each) for each in (first, second))
    return is_plain and (first.data_ptr(), first.stride()) == (second.data_ptr(), second.stride())


def keys_of(tensor: Tensor, tensors: Mapping[str, Tensor], compare: bool) -> list[str]:
    """The keys of `tensor` in `tensors`. With `compare` a copy counts, and a GPU is waited for."""
    found = [key for key, each in tensors.items() if is_same(tensor, each)]
    if found or not compare:
        return found
    alike = {
        key: whole(each)
        for key, each in tensors.items()
        if each.shape == tensor.shape and each.is_floating_point() == tensor.is_floating_point()
    }
    tensor = whole(tensor)
    return [key for key, each in alike.items() if torch.equal(each.to(tensor), tensor)]


class NotInBatch(Exception):
    """The error for a call that was given something from outside the batch, which it names."""


def template(value: Any, batch: Batch, name: str = "") -> Callable[[Batch], Any]:
    """A function that makes from another batch what `value` is for this one."""
    if isinstance(value, Tensor) and value.dim() > 0:
        keys = keys_of(value, tensors_of(batch), compare=True)
        if not keys:
            raise NotInBatch(name)
        key, (device, dtype) = name if name in keys else keys[0], (value.device, value.dtype)
        # The model may change its input in place.
        return lambda other: tensors_of(other)[key].to(device, dtype, copy=dtype.is_floating_point)
    if type(value) in (tuple, list) and nested.tensors(value):
        items = [template(each, batch, f"{name}.{i}".lstrip(".")) for i, each in enumerate(value)]
        return lambda other: type(value)(each(other) for each in items)
    if isinstance(value, Mapping) and (nested.tensors(value) or not name):
        entries = {key: template(each, batch, str(key)) for key, each in value.items()}
        return lambda other: {key: each(other) for key, each in entries.items()}
    is_plain = value is None or isinstance(value, (bool, int, float, str, Tensor))
    for key, each in batch.items():
        if key == name or (each is value and not is_plain):
            return lambda other: other[key]
    if not is_plain and (nested.tensors(value) or not isinstance(value, (tuple, list, dict))):
        raise NotInBatch(name)
    return lambda other: value
