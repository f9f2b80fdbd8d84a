"""`add_aux_losses`: attaches the terms, and connects them to a trainer that is already built."""

from __future__ import annotations

import copy
import functools
import inspect
import itertools
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn
from torch.utils.data import IterableDataset

from accessmix.errors import AccessError, warn
from accessmix.integrations.trainers import WrappedMethods, connect
from accessmix.integrations.transformers.checkpoints import Checkpoints
from accessmix.integrations.transformers.columns import Columns, model_arguments
from accessmix.integrations.transformers.optimisers import join_optimisers
from accessmix.integrations.transformers.steps import Evaluation, TrainingSteps
from accessmix.model.probing import restoring_state
from accessmix.observe.common import require
from accessmix.training.attach import Attachment
from accessmix.training.attached.connection import Connection
from accessmix.training.parallel.trainers import TrainerEngine

_WRAPPED = (
    *("get_batch_samples", "training_step", "compute_loss", "log", "prediction_step"),
    *("evaluation_loop", "save_model", "_load_from_checkpoint", "_load_best_model"),
    *("_set_signature_columns_if_needed", "_prepare_input", "_save"),
    *("_load_optimizer_and_scheduler", "_save_optimizer_and_scheduler"),
)
_PAIR_PARAMETERS = {"SyncRefModelCallback": "on_step_end", "BEMACallback": "on_train_begin"}
"""TRL's callbacks that pair the model's parameters with those of a model that has no heads."""
_NOT_FOR_TEACHERS = ("fused_lm_head", "num_items_in_batch")
"""The student's own keywords. With TRL's `fused_lm_head`, it would give no logits as teacher."""


def add_aux_losses(
    trainer: Any, terms: Mapping[str, Any] | None, teacher: Any = None, **options: Any
) -> Attachment:
    """Have `trainer` train, log and save `terms`, whose inputs are the keys of its batches.

    The other arguments are those of `am.attach`, and so is the result.
    """
    _check_trainer(trainer)
    if options.get("main_count") is not None:
        raise AccessError("The trainer weighs its main loss itself. Leave out main_count.")
    connection, methods = connect(trainer.model, terms, teacher, **options), WrappedMethods()
    connection.on_removal.append(methods.restore)
    try:
        _connect(trainer, connection, methods)
    except BaseException:
        connection.remove()
        raise
    return Attachment(connection)


def _check_trainer(trainer: Any) -> None:
    transformers = require("transformers", "transformers", "add_aux_losses")
    if not isinstance(trainer, transformers.Trainer):
        raise AccessError(
            f"add_aux_losses takes a transformers.Trainer, not a {type(trainer).__name__}. For a "
            "loop of your own, use am.attach(model, terms)."
        )
    if missing := [name for name in _WRAPPED if not hasattr(trainer, name)]:
        raise AccessError(
            f"add_aux_losses needs Trainer.{missing[0]}, which transformers "
            f"{transformers.__version__} doesn't have. Install a version that it is tested with."
        )
    if cause := _why_unserved(trainer):
        raise AccessError(f"add_aux_losses can't serve a trainer {cause}.")


def _why_unserved(trainer: Any) -> str | None:
    if trainer.model_init is not None:
        return "with model_init, which makes a new model for each run. Pass the model itself"
    return TrainerEngine(trainer).why_unserved()


def _refuse_highest_loss(arguments: Any, connection: Connection) -> None:
    evaluator, key = connection.evaluator, str(arguments.metric_for_best_model).partition("aux/")[2]
    metrics = [f"{n}/{m}" for n in evaluator.all_names() for m in evaluator.term(n).term.metrics]
    if key and key not in metrics and arguments.greater_is_better:
        raise AccessError(
            "add_aux_losses can't serve a trainer that takes the highest value of a term for the "
            "best. Set greater_is_better=False."
        )


def _connect(trainer: Any, connection: Connection, methods: WrappedMethods) -> None:
    _refuse_highest_loss(trainer.args, connection)
    connection.evaluator.not_for_teachers = _NOT_FOR_TEACHERS
    connection.precision = trainer.accelerator.autocast
    columns = Columns(trainer, connection)
    steps = TrainingSteps(trainer, connection, methods, columns)
    trainer.add_callback(steps.callback)
    connection.on_removal.append(lambda: trainer.remove_callback(steps.callback))
    Evaluation(trainer, connection, methods, columns)
    Checkpoints(trainer, connection, methods)
    _place(trainer, connection)
    if _needs_a_pass(connection):
        _materialize(trainer, connection)
    teachers = connection.evaluator.teachers
    TrainerEngine(trainer).cast(
        [connection.terms, *teachers.separate_models(), *teachers.averaged_heads()]
    )
    join_optimisers(trainer, connection, methods)
    handler, hide = trainer.callback_handler, functools.partial(_without_heads, connection)

    def on_train_begin(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        for callback in handler.callbacks:
            for base in type(callback).__mro__:
                event = _PAIR_PARAMETERS.get(base.__name__)
                if event is not None and event not in vars(callback):
                    methods.wrap(callback, event, hide)
        return method(*args, **kwargs)

    methods.wrap(handler, "on_train_begin", on_train_begin)


def _without_heads(
    connection: Connection, method: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    with connection.without_heads():
        return method(*args, **kwargs)


def _place(trainer: Any, connection: Connection) -> None:
    """Move heads and teachers to the trainer's device. A `device_map` has placed its model."""
    if not TrainerEngine(trainer).shards_modules:
        for module in connection.terms.children():
            module.to(trainer.args.device)
    for teacher in connection.evaluator.teachers.separate_models():
        if not (
            getattr(teacher, "hf_device_map", None) or TrainerEngine(trainer).shards_teachers()
        ):
            teacher.to(trainer.args.device)


def _needs_a_pass(connection: Connection) -> bool:
    evaluator = connection.evaluator
    has_copies = any(evaluator.term(name).term.per_site for name in evaluator.all_names())
    tensors = itertools.chain(connection.terms.parameters(), connection.terms.buffers())
    return has_copies or any(map(nn.parameter.is_lazy, tensors))


def _materialize(trainer: Any, connection: Connection) -> None:
    """Size the heads on two examples. Iterating over the loader would move its random state."""
    model = connection.evaluator.net
    if trainer.train_dataset is not None:
        loader = trainer.get_train_dataloader()
    elif trainer.eval_dataset is not None and not isinstance(trainer.eval_dataset, dict):
        loader = trainer.get_eval_dataloader()
    else:
        return  # The user has to call `aux.materialize`; an error says so if it is needed.
    # A stream, and a collator with a generator of its own, must go on as if nothing were taken.
    data, is_stream = loader.dataset, isinstance(loader.dataset, IterableDataset)
    try:
        data = copy.deepcopy(data) if is_stream else data
        collate = copy.deepcopy(loader.collate_fn, {id(each): each for each in model.modules()})
    except (TypeError, RuntimeError) as error:
        warn(f"The heads can't be sized on a copy of the data ({error}). Call aux.materialize.")
        return
    with restoring_state(nn.Identity()):
        if is_stream:
            batch = collate(list(itertools.islice(iter(data), 2)))
        else:
            batch = collate([data[index] for index in range(min(2, len(data)))])
    if not isinstance(batch, Mapping):
        return  # Such a trainer is refused at its first step.
    batch = dict(trainer._prepare_input(batch))
    TrainerEngine(trainer).prepare_early_pass(model, batch)
    named = model_arguments(model)
    takes_any = all(p.kind is inspect.Parameter.VAR_KEYWORD for p in named.values())
    arguments = {key: value for key, value in batch.items() if key in named or takes_any}
    with trainer.accelerator.autocast():
        connection.materialize((), arguments, batch)
