"""The columns of a dataset that only terms read: into the batch, and not into the model."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import IterableDataset

from accessmix.errors import AccessError
from accessmix.model import adapters
from accessmix.model.positions import MASK
from accessmix.model.probing import restoring_state
from accessmix.model.towers import PACKED_MASK
from accessmix.training.attached.connection import Connection
from accessmix.training.step.batches import EXAMPLES

_SAMPLE = 32


def model_arguments(model: nn.Module) -> Mapping[str, inspect.Parameter]:
    base = model.get_base_model() if adapters.is_peft_model(model) else model  # type: ignore[operator]
    return dict(list(inspect.signature(type(base).forward).parameters.items())[1:])


class Columns:
    def __init__(self, trainer: Any, connection: Connection) -> None:
        evaluator = connection.evaluator
        read = connection.evaluator.given_keys()
        counts = [evaluator.term(name).term.count for name in evaluator.all_names()]
        read += [count for count in counts if isinstance(count, str) and count != EXAMPLES]
        trainer._set_signature_columns_if_needed()
        kept = trainer._signature_columns
        known = {*kept, *model_arguments(evaluator.net), *trainer.label_names}
        keys = [key for key in dict.fromkeys(read) if key not in known]
        data = trainer.eval_dataset if trainer.train_dataset is None else trainer.train_dataset
        with restoring_state(nn.Identity()):  # A dataset may draw random numbers.
            examples = _first_examples(data) if keys else []
        # A key that is no column, such as DPO's completion_mask, is one that the collator makes.
        names = examples[0] if examples else getattr(data, "column_names", None)
        self._keys = [key for key in keys if names is None or key in names]
        # Where the user has kept all columns, a compute_loss of their own may expect them.
        self._hides = trainer.args.remove_unused_columns or is_stock(type(trainer).compute_loss)
        collator = trainer.data_collator
        self._pad_token_id = getattr(collator, "pad_token_id", None)
        # A teacher that got such a mask would let the sequences of a row see each other.
        with_teachers = evaluator.selection.teacher_positions(evaluator.all_names())
        self._names_mask = MASK in {*read} - {*evaluator.teachers.given_keys(with_teachers)}
        if self._keys:
            trainer._signature_columns = [*kept, *self._keys]
            columns = [Column(key, key in counts or "mask" in key) for key in self._keys]
            if examples:  # One batch may not tell a vector of one size from a value for each token.
                columns = [c._replace(follows=sequences_followed(c.key, examples)) for c in columns]
            trainer.data_collator = Collator(collator, columns)
            connection.on_removal.append(
                lambda: vars(trainer).update(_signature_columns=kept, data_collator=collator)
            )

    def for_terms(self, batch: Mapping[str, Any]) -> Mapping[str, Any]:
        mask = None if self._pad_token_id is None else mask_of(batch, self._pad_token_id)
        names = [PACKED_MASK, *[MASK] * self._names_mask] if mask is not None else []
        return {**batch, **dict.fromkeys(names, mask)}

    def for_model(self, batch: Any) -> Any:
        if not (
            self._hides and isinstance(batch, Mapping) and any(key in batch for key in self._keys)
        ):
            return batch
        return {key: value for key, value in batch.items() if key not in self._keys}


def _first_examples(data: Any) -> list[Example]:
    """A dataset's first examples; none of a stream, which might not give them again."""
    if isinstance(data, (IterableDataset, dict)) or not hasattr(data, "__len__"):
        return []
    examples = [data[index] for index in range(min(len(data), _SAMPLE))]
    return [example for example in examples if isinstance(example, Mapping)]


_KEYS = ("input_ids", "labels", "position_ids")


def mask_of(batch: Mapping[str, Any], pad_token_id: int) -> Tensor | None:
    """A packed batch's mask. Padding is a row's last sequences, if all pad tokens with no label."""
    ids, labels, positions = tensors = [batch.get(key) for key in _KEYS]
    if batch.get(MASK) is not None:
        return None
    if not (isinstance(ids, Tensor) and isinstance(positions, Tensor)):
        return None
    if any(getattr(each, "shape", None) != ids.shape for each in tensors):
        return None
    sequences = (positions == 0).cumsum(-1)
    looks_padded = (ids == pad_token_id) & (labels == -100)
    last_real = sequences.masked_fill(looks_padded, 0).amax(-1, keepdim=True)
    return (sequences <= last_real).long()


Example = Mapping[str, Any]
_SEQUENCES = ("input_ids", "labels")


class Column(NamedTuple):
    key: str
    is_mask: bool
    follows: tuple[str, ...] = _SEQUENCES
    """The sequences that the column may have one value for each token of."""


def is_stock(function_or_class: object) -> bool:
    return str(function_or_class.__module__).partition(".")[0] in ("transformers", "trl")


def _length(value: object) -> int | None:
    has_length = hasattr(value, "__len__") and getattr(value, "ndim", 1) > 0
    return len(value) if has_length else None  # type: ignore[arg-type]


def sequences_followed(key: str, examples: Sequence[Example]) -> tuple[str, ...]:
    """The sequences that are as long as the column in each of `examples`."""
    lengths = [_length(example.get(key)) for example in examples]
    alike = [name for name in _SEQUENCES if lengths == [_length(e.get(name)) for e in examples]]
    return () if None in lengths else tuple(alike)


class Collator:
    """A collator that adds the terms' columns, which TRL's drop and a tokenizer can't pad."""

    def __init__(self, collator: Callable[..., Any], columns: list[Column]) -> None:
        self.collator, self.columns = collator, columns

    def __getattr__(self, name: str) -> Any:
        if "collator" not in vars(self):  # It is being unpickled, in a worker.
            raise AttributeError(name)
        return getattr(self.collator, name)

    def __call__(self, examples: Sequence[Example]) -> Any:
        if not isinstance(examples[0], Mapping):
            return self.collator(examples)
        columns = [column for column in self.columns if column.key in examples[0]]
        keeps_order = is_stock(
            self.collator if inspect.isfunction(self.collator) else type(self.collator)
        )
        hidden = [column.key for column in columns] if keeps_order else []
        batch = self.collator([{k: v for k, v in e.items() if k not in hidden} for e in examples])
        if not isinstance(batch, Mapping):  # The trainer reads the examples itself, to generate.
            return self.collator(examples) if hidden else batch
        for column in columns:
            if column.key not in batch:
                if not (keeps_order or _has_rows_in_order(examples, batch)):
                    raise AccessError(
                        f"Your data_collator drops the column {column.key!r}, and it can't be seen "
                        "to keep the examples in their order. Have it return that column."
                    )
                batch[column.key] = _collate(column, examples, batch)  # type: ignore[index]
        return batch


def _has_rows_in_order(examples: Sequence[Example], batch: Example) -> bool:
    if "input_ids" not in examples[0]:
        return False
    rows = [torch.as_tensor(example["input_ids"]) for example in examples]
    places = _places([len(row) for row in rows], "input_ids", batch)
    return places is not None and batch["input_ids"][places].tolist() == torch.cat(rows).tolist()


def _collate(column: Column, examples: Sequence[Example], batch: Example) -> object:
    try:
        values = [torch.as_tensor(example[column.key]) for example in examples]
    except (TypeError, ValueError, RuntimeError):
        return [example[column.key] for example in examples]  # It is text, or the like.
    followed = [name for name in sequences_followed(column.key, examples) if name in column.follows]
    for name in followed:
        if (places := _places([len(value) for value in values], name, batch)) is not None:
            joined = torch.cat(values)
            is_integer = not joined.is_floating_point() and joined.dtype.is_signed
            fill = -100 if is_integer and not column.is_mask else 0
            padded = joined.new_full((*places.shape, *joined.shape[1:]), fill)
            padded[places] = joined
            return padded
    if not followed and all(value.shape == values[0].shape for value in values):
        return torch.stack(values)
    raise AccessError(
        f"The column {column.key!r} can't be put into a batch: it has neither one shape in all "
        "examples nor one value for each of the batch's tokens. If the trainer truncates them "
        "or adds an end token, do that yourself, to the column too. Or pad it in your own collator."
    )


def _places(lengths: list[int], name: str, batch: Example) -> Tensor | None:
    """Where the examples' tokens stand in the batch, in their order; None if that isn't clear."""
    tokens = batch.get(name)
    if not isinstance(tokens, Tensor) or tokens.dim() != 2:
        return None
    rows, width = tokens.shape
    if lengths == [width] * rows:
        return torch.ones(rows, width, dtype=torch.bool)
    mask = batch.get("attention_mask") if name == "input_ids" else tokens != -100
    if isinstance(mask, Tensor) and mask.shape == tokens.shape:
        return mask != 0 if (mask != 0).sum(1).tolist() == lengths else None
    is_padding_free = rows == 1 and width >= sum(lengths)
    return torch.arange(width)[None] < sum(lengths) if is_padding_free else None
