"""Gives lazy heads their sizes, from the call of the model that a step makes on a first batch."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.utils.data import DataLoader

from accessmix.errors import AccessError, add_note
from accessmix.integrations.lightning.batches import named
from accessmix.integrations.lightning.packages import package_of
from accessmix.integrations.trainers import WrappedMethods, first_batch
from accessmix.model.probing import device_of, leaving_no_trace, restoring_state
from accessmix.training.attached import rehearsal
from accessmix.training.attached.connection import Connection
from accessmix.training.parallel.trainers import LightningEngine

_STEPS = {"fit": "training_step", "validate": "validation_step", "test": "test_step"}
_BY_HAND = "Give the heads their sizes, or call aux.materialize in the module's setup."


def size_heads(trainer: Any, connection: Connection, keys: Sequence[str] | None) -> None:
    stage, pl_module = trainer.state.fn.value, trainer.lightning_module
    if stage not in _STEPS or not connection.has_unsized_heads():
        return
    if any(each.is_meta for each in connection.model.parameters()):
        raise AccessError(f"A model on the meta device can't size lazy heads. {_BY_HAND}")
    if not LightningEngine(trainer).shards_modules:
        trainer.precision_plugin.convert_module(pl_module).to(trainer.strategy.root_device)
    with restoring_state(nn.Identity()):  # The run's own random numbers stay as they would be.
        batch = _a_batch(trainer, stage, connection.model)
        if stage == "fit" and not pl_module.automatic_optimization:
            trainer.strategy.setup_optimizers(trainer)  # Such a step starts by asking for them.
    given, required = named(batch, keys), set(connection.evaluator.given_keys(required=True))
    step, methods = getattr(pl_module, _STEPS[stage]), WrappedMethods()
    parameters = inspect.signature(step).parameters.values()
    numbers = [
        0 for each in parameters if each.default is each.empty and each.kind < each.KEYWORD_ONLY
    ][1:]

    def stops(call: rehearsal.ModelCall) -> bool:
        return required <= {*given, *call.inputs, *connection.step.given}

    for name in ("log", "manual_backward"):
        methods.wrap(pl_module, name, lambda *_, **__: None)
    try:
        with leaving_no_trace(pl_module), trainer.precision_plugin.train_step_context():
            calls, _, _ = rehearsal.rehearse(
                connection.model, connection.stand_in, lambda: step(batch, *numbers), stops
            )
    except Exception as error:
        add_note(error, f"This step ran without gradients, to size lazy heads. {_BY_HAND}")
        raise
    finally:
        methods.restore()
        given = connection.step.with_given(given)
    if not calls:
        raise AccessError(f"{_STEPS[stage]} doesn't call the model that has the terms. {_BY_HAND}")
    with trainer.precision_plugin.train_step_context():
        connection.materialize(
            *calls[0].arguments, rehearsal.merged(given, calls[0].inputs, (), None)
        )


def _a_batch(trainer: Any, stage: str, model: nn.Module) -> Any:
    """A batch as the step would get it. The trainer's own loaders haven't been made yet."""
    pl_module, utilities = trainer.lightning_module, package_of(trainer).utilities
    loaders = getattr(trainer, f"{stage}_loop")._data_source.dataloader()
    is_combined = isinstance(loaders, utilities.CombinedLoader)
    combined = utilities.CombinedLoader(loaders.iterables if is_combined else loaders)
    firsts = [
        first_batch(each, model, each.batch_size or (None if each.batch_sampler is None else 2))
        if isinstance(each, DataLoader)
        else next(iter(copy.deepcopy(each)))
        for each in combined.flattened[: None if stage == "fit" else 1]
    ]
    if stage == "fit":
        combined.flattened = [[each] for each in firsts]
    batch = next(iter(combined))[0] if stage == "fit" else firsts[0]
    batch = pl_module._on_before_batch_transfer(trainer.precision_plugin.convert_input(batch))
    return trainer.strategy.batch_to_device(batch, device_of(model))
