"""`add_aux_losses`: attaches the terms, and connects them to a trainer that is already built."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

from accessmix.errors import AccessError, check_flag
from accessmix.integrations.trainers import WrappedMethods, connect
from accessmix.integrations.transformers import completions
from accessmix.integrations.transformers.checkpoints import Checkpoints
from accessmix.integrations.transformers.columns import Columns
from accessmix.integrations.transformers.evaluation import Evaluation
from accessmix.integrations.transformers.optimisers import join_optimisers
from accessmix.integrations.transformers.sizing import size_heads
from accessmix.integrations.transformers.steps import TrainingSteps
from accessmix.integrations.transformers.teachers import with_trainers_own
from accessmix.observe.common import require, require_version
from accessmix.training.attach import Attachment
from accessmix.training.attached.connection import Connection
from accessmix.training.parallel.trainers import TrainerEngine
from accessmix.training.terms.term import LABELS

_WRAPPED = (
    *("get_batch_samples", "training_step", "compute_loss", "log", "prediction_step"),
    *("evaluation_loop", "save_model", "_load_from_checkpoint", "_load_best_model"),
    *("_set_signature_columns_if_needed", "_prepare_input", "_prepare_inputs", "_save"),
    *("_load_optimizer_and_scheduler", "_save_optimizer_and_scheduler"),
)
_PAIR_PARAMETERS = {"SyncRefModelCallback": "on_step_end", "BEMACallback": "on_train_begin"}
"""TRL's callbacks that pair the model's parameters with those of a model that has no heads."""
_NOT_FOR_TEACHERS = (
    *("fused_lm_head", "num_items_in_batch", "support_ids", "score_ids", "router_aux_loss_coef"),
)
"""The student's own keywords. With TRL's `fused_lm_head`, it would give no logits as teacher."""


def add_aux_losses(
    trainer: Any,
    terms: Mapping[str, Any] | None,
    teacher: Any = None,
    *,
    rehearse: bool | None = None,
    **options: Any,
) -> Attachment:
    """Have `trainer` train, log and save `terms`, whose inputs are the keys of its batches.

    `teacher="trainer"` is the teacher or the reference model that a trainer of TRL holds.
    `rehearse` says whether each step is first run without gradients, to count its tokens. By
    default it is if the first step needs that. The other arguments are those of `am.attach`, and so
    is the result.
    """
    _check_trainer(trainer)
    rehearse = None if rehearse is None else check_flag(rehearse, "rehearse")
    if options.get("main_count") is not None:
        raise AccessError("The trainer weighs its main loss itself. Leave out main_count.")
    teacher = with_trainers_own(teacher, trainer)
    connection, methods = connect(trainer.model, terms, teacher, **options), WrappedMethods()
    connection.on_removal.append(methods.restore)
    try:
        _connect(trainer, connection, methods, rehearse)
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
    require_version("transformers", "4.57", "add_aux_losses")
    if _classes_of_trl(trainer):  # Before that, a packed batch's mask hides its documents.
        require_version("trl", "0.23.1", "add_aux_losses")
    if missing := [name for name in _WRAPPED if not hasattr(trainer, name)]:
        raise AccessError(
            f"add_aux_losses needs Trainer.{missing[0]}, which transformers "
            f"{transformers.__version__} doesn't have. Install a version that it is tested with."
        )
    if cause := _why_unserved(trainer):
        raise AccessError(f"add_aux_losses can't serve a trainer {cause}.")


def _classes_of_trl(trainer: Any) -> list[str]:
    return [each.__name__ for each in type(trainer).__mro__ if each.__module__.startswith("trl.")]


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


def _connect(
    trainer: Any, connection: Connection, methods: WrappedMethods, rehearse: bool | None
) -> None:
    _refuse_highest_loss(trainer.args, connection)
    if "DPOTrainer" in _classes_of_trl(trainer) and LABELS in connection.evaluator.given_keys():
        require_version("trl", "0.29", "A term that reads the labels under DPOTrainer")
    connection.evaluator.not_for_teachers = _NOT_FOR_TEACHERS
    connection.labels_of = completions.labels_of
    connection.precision = trainer.accelerator.autocast
    columns = Columns(trainer, connection)
    steps = TrainingSteps(trainer, connection, methods, columns, rehearse)
    trainer.add_callback(steps.callback)
    connection.on_removal.append(lambda: trainer.remove_callback(steps.callback))
    Evaluation(trainer, connection, methods, columns)
    Checkpoints(trainer, connection, methods)
    _place(trainer, connection)
    size_heads(trainer, connection)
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
