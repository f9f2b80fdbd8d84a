"""Gives lazy heads their sizes, from one call of the model as the trainer would make it."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from accessmix.errors import AccessError, warn
from accessmix.integrations.trainers import first_batch
from accessmix.integrations.transformers.columns import model_arguments
from accessmix.integrations.transformers.journal import Snapshot
from accessmix.integrations.transformers.rehearsals import with_own_tensors
from accessmix.model import logits
from accessmix.model.positions import MASK
from accessmix.model.probing import leaving_no_trace
from accessmix.training.attached import rehearsal
from accessmix.training.attached.connection import Connection
from accessmix.training.parallel.trainers import TrainerEngine
from accessmix.training.terms.term import LABELS


def size_heads(trainer: Any, connection: Connection) -> None:
    evaluator, model = connection.evaluator, connection.evaluator.net
    has_copies = any(evaluator.term(name).term.per_site for name in evaluator.all_names())
    if not (has_copies or connection.has_unsized_heads()):
        return
    if trainer.train_dataset is not None:
        loader = trainer.get_train_dataloader()
    elif trainer.eval_dataset is not None and not isinstance(trainer.eval_dataset, dict):
        loader = trainer.get_eval_dataloader()
    else:
        return  # The user has to call `aux.materialize`; an error says so if it is needed.
    try:
        batch = first_batch(loader, model)
    except AccessError as error:
        warn(str(error))
        return
    is_generated = not isinstance(batch, Mapping)
    batch = dict(trainer._prepare_input(_few_tokens(model) if is_generated else batch))
    if is_generated and not set(connection.evaluator.given_keys(required=True)) <= set(batch):
        return
    TrainerEngine(trainer).prepare_early_pass(model, batch)
    named, args = model_arguments(model), tuple[Any, ...]()
    takes_any = all(p.kind is inspect.Parameter.VAR_KEYWORD for p in named.values())
    kwargs = {key: value for key, value in batch.items() if key in named or takes_any}
    is_its_call = any(isinstance(each, Tensor) for each in kwargs.values())
    if not is_its_call or (LABELS in connection.evaluator.given_keys() and LABELS not in batch):
        for call in _first_call(trainer, connection, batch):
            args, kwargs = call.arguments
            batch = rehearsal.merged(batch, call.inputs, (), connection.labels_of)
    with trainer.accelerator.autocast():
        connection.materialize(args, kwargs, batch)


def _few_tokens(model: nn.Module) -> dict[str, Tensor]:
    """A batch for a trainer that would have to generate one."""
    ids = logits.few_tokens(model, 2, 8)
    return {"input_ids": ids, MASK: torch.ones_like(ids), LABELS: ids}


def _first_call(
    trainer: Any, connection: Connection, batch: dict[str, Any]
) -> list[rehearsal.ModelCall]:
    def compute_loss() -> None:
        trainer.compute_loss(trainer.model, with_own_tensors(batch))

    start = Snapshot(trainer)
    try:
        with leaving_no_trace(connection.model):
            found = rehearsal.rehearse(
                connection.model, connection.stand_in, compute_loss, lambda _: True
            )
    finally:
        start.restore()
    return found.calls
