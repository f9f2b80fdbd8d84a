"""The columns of a dataset that only terms read: into the batch, and not into the model."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.utils.data import IterableDataset

from accessmix.integrations.transformers import packing
from accessmix.integrations.transformers.collating import (
    Collator,
    Column,
    Example,
    is_stock,
    sequences_followed,
)
from accessmix.model import adapters
from accessmix.model.towers import PACKED_MASK
from accessmix.training.attached.connection import Connection
from accessmix.training.step.batches import EXAMPLES
from accessmix.untouched import untouched

_SAMPLE = 32


def model_arguments(model: nn.Module) -> Mapping[str, inspect.Parameter]:
    base = model.get_base_model() if adapters.is_peft_model(model) else model  # type: ignore[operator]
    return dict(list(inspect.signature(type(base).forward).parameters.items())[1:])


class Columns:
    def __init__(self, trainer: Any, connection: Connection) -> None:
        evaluator = connection.evaluator
        read = [key for n in evaluator.all_names() for key in evaluator.selection.given_keys(n)]
        counts = [evaluator.term(name).term.count for name in evaluator.all_names()]
        read += [count for count in counts if isinstance(count, str) and count != EXAMPLES]
        trainer._set_signature_columns_if_needed()
        kept = trainer._signature_columns
        known = {*kept, *model_arguments(evaluator.net), *trainer.label_names}
        keys = [key for key in dict.fromkeys(read) if key not in known]
        data = trainer.eval_dataset if trainer.train_dataset is None else trainer.train_dataset
        with untouched(nn.Identity()):  # A dataset may draw random numbers.
            examples = _first_examples(data) if keys else []
        # A key that is no column, such as DPO's completion_mask, is one that the collator makes.
        names = examples[0] if examples else getattr(data, "column_names", None)
        self._keys = [key for key in keys if names is None or key in names]
        # Where the user has kept all columns, a compute_loss of their own may expect them.
        self._hides = trainer.args.remove_unused_columns or is_stock(type(trainer).compute_loss)
        collator = trainer.data_collator
        self._pad_token_id = getattr(collator, "pad_token_id", None)
        # A teacher that got such a mask would let the sequences of a row see each other.
        taught = evaluator.selection.teacher_positions(evaluator.all_names())
        self._names_mask = packing.MASK in {*read} - {*evaluator.teachers.given_keys(taught)}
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
        mask = None if self._pad_token_id is None else packing.mask_of(batch, self._pad_token_id)
        names = [PACKED_MASK, *[packing.MASK] * self._names_mask] if mask is not None else []
        return {**batch, **dict.fromkeys(names, mask)}

    def for_model(self, batch: Any) -> Any:
        if not (self._hides and any(key in batch for key in self._keys)):
            return batch
        return {key: value for key, value in batch.items() if key not in self._keys}


def _first_examples(data: Any) -> list[Example]:
    """None are taken from a stream, which might not give them again."""
    if isinstance(data, (IterableDataset, dict)) or not hasattr(data, "__len__"):
        return []
    examples = [data[index] for index in range(min(len(data), _SAMPLE))]
    return [example for example in examples if isinstance(example, Mapping)]
