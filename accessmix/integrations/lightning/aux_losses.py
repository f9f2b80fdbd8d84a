"""`add_aux_losses` for Lightning: a callback that adds the terms to each `training_step`."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from accessmix.errors import AccessError, warn
from accessmix.integrations.trainers import (
    WrappedMethods,
    check_heads_are_trained,
    terms_for_evaluation,
)
from accessmix.observe.common import require
from accessmix.training.attach import Attachment, attach
from accessmix.training.running_means import RunningMeans
from accessmix.training.term import Given

if TYPE_CHECKING:
    from lightning.pytorch import Callback, LightningModule, Trainer
else:
    Callback = require("lightning.pytorch", "lightning", "The Lightning integration").Callback

_EVALUATION_STEPS = ("validation_step", "test_step")


def add_aux_losses(
    trainer: Trainer,
    model: nn.Module,
    terms: Mapping[str, Any] | None,
    teacher: Any = None,
    *,
    keys: Sequence[str] | None = None,
    **options: Any,
) -> Attachment:
    """Have `trainer` train, log and save `terms` on `model`, the network that the steps call.

    The terms' inputs are the keys of the batch. If a batch is a tuple, `keys` names its items. The
    other arguments are those of `am.attach`, and so is the result.
    """
    _check_strategy(trainer)
    aux = attach(model, terms, teacher, **options)
    callback = AuxLossesCallback(aux, keys)
    # It comes first, so that a checkpoint sees the state and the logs of the step that has ended.
    callbacks: list[Callback] = vars(trainer)["callbacks"]
    callbacks.insert(0, callback)
    aux._on_removal.append(functools.partial(callbacks.remove, callback))
    return aux


def _check_strategy(trainer: Trainer) -> None:
    from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy

    strategy = trainer.strategy
    is_known = isinstance(strategy, (SingleDeviceStrategy, DDPStrategy))
    copies_the_model = getattr(strategy, "_start_method", "popen") != "popen"
    if not is_known or isinstance(strategy, DeepSpeedStrategy) or copies_the_model:
        raise AccessError(
            "add_aux_losses serves one device and strategy='ddp', but not "
            f"{'spawned or forked workers' if copies_the_model else type(strategy).__name__}. "
            "Use one of those, or am.attach in your own training_step."
        )


class _Lookahead(Iterator[Any]):
    """Lightning fetches one micro-batch at a time, and their counts are needed before the first."""

    def __init__(self, source: Iterator[Any]) -> None:
        self._source: Iterator[Any] = source
        self._ahead: collections.deque[Any] = collections.deque()

    def peek(self, count: int) -> list[Any]:
        try:
            while len(self._ahead) < count:
                self._ahead.append(next(self._source))
        except StopIteration:
            self._source = iter(())
        return list(self._ahead)[:count]

    def __next__(self) -> Any:
        return self._ahead.popleft() if self._ahead else next(self._source)


def _next_batches(trainer: Trainer, count: int) -> list[Any]:
    # Lightning has no public name for what fetches its batches.
    fetcher: Any = trainer.fit_loop._data_fetcher
    if not hasattr(fetcher, "batches"):
        raise AccessError(
            "add_aux_losses needs the batch, but this training_step takes a dataloader_iter. Use "
            "am.attach in it."
        )
    if count and not isinstance(fetcher.iterator, _Lookahead):
        fetcher.iterator = _Lookahead(fetcher.iterator)
    fetched = fetcher.batches[:count]
    if len(fetched) < count:
        fetched += fetcher.iterator.peek(count - len(fetched))
    return [batch for batch, *_ in fetched if batch is not None]


class AuxLossesCallback(Callback):
    """Checkpoints hold its state under the name of this class: never change that."""

    def __init__(self, aux: Attachment, keys: Sequence[str] | None) -> None:
        self._aux = aux
        self._keys = keys
        self._methods = WrappedMethods()
        self._training_means = RunningMeans(aux._evaluator)
        self._evaluation_means: dict[str, RunningMeans] = {}
        self._loader = 0
        self._has_begun = self._has_skipped = False
        self._scale = 1.0

    def _given(self, batch: Any) -> Given:
        if isinstance(batch, Mapping):
            return dict(batch)
        items = batch if isinstance(batch, (tuple, list)) else [batch]
        keys = list(map(str, range(len(items)))) if self._keys is None else self._keys
        return dict(zip(keys, items, strict=False))

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        from lightning.pytorch.utilities.model_helpers import is_overridden

        if not any(module is self._aux.terms for module in pl_module.modules()):
            raise AccessError("The model with the terms is no part of this LightningModule.")
        if any(map(nn.parameter.is_lazy, self._aux.terms.parameters())):
            raise AccessError("A lazy head has no size yet. Call aux.materialize(x, ...) first.")
        if stage == "fit" and not pl_module.automatic_optimization:
            raise AccessError(
                "Under manual optimisation the terms can't be added to your loss. Use am.attach."
            )
        self._methods.restore()
        self._methods.wrap(pl_module, "training_step", self._training_step)
        for name in _EVALUATION_STEPS:
            if is_overridden(name, pl_module):
                self._methods.wrap(pl_module, name, self._evaluation_step)

    def teardown(self, *_: object, **__: object) -> None:
        self._methods.restore()

    def on_exception(self, *_: object, **__: object) -> None:
        self._methods.restore()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        check_heads_are_trained(self._aux, trainer.optimizers)
        self._aux._evaluator.forget_step()
        self._aux.set_step(trainer.global_step)
        self._has_begun = False

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._has_begun:
            return
        self._has_begun, size = True, trainer.accumulate_grad_batches
        count = int(min(size - batch_idx % size, trainer.num_training_batches - batch_idx))
        batches = [batch, *_next_batches(trainer, count - 1)]
        self._aux.begin_step(map(self._given, batches))
        # Lightning divides by the full number of micro-batches, also in an epoch's short last step.
        self._scale = 1.0 if self._aux._evaluator.main_count is None else size / len(batches)

    def _training_step(
        self, step: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any
    ) -> Any:
        with self._aux.collect(**self._given(batch)) as losses:
            output = step(batch, *args, **kwargs)
        if output is None:
            self._has_skipped = True
            return None
        main = output if isinstance(output, Tensor) else output["loss"]
        loss = losses.combine(main) * self._scale
        self._training_means.add_parts(losses.parts, losses._sizes())
        return loss if isinstance(output, Tensor) else {**output, "loss": loss}

    def on_before_optimizer_step(self, *_: object, **__: object) -> None:
        if self._has_skipped:  # As for the main loss, the others keep the weights that they had.
            self._has_skipped = False
            self._aux._evaluator.forget_step()
        self._aux._evaluator.end_counting()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, *_: object, **__: object
    ) -> None:
        if trainer.global_step > self._aux.step:
            self._has_begun = False
            self._aux.after_optimizer_step()
            self._training_means.add_gradients()
            pl_module.log_dict(self._training_means.take(), on_step=True, on_epoch=False)

    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._loader = dataloader_idx

    on_test_batch_start = on_validation_batch_start

    def _evaluation_step(
        self, step: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any
    ) -> Any:
        given = self._given(batch)
        names = terms_for_evaluation(self._aux, given)
        means = self._evaluation_means.setdefault(
            str(self._loader), RunningMeans(self._aux._evaluator)
        )
        if not names:
            return step(batch, *args, **kwargs)
        with self._aux._collect(names, given) as losses:
            output = step(batch, *args, **kwargs)
        if losses._has_passes():
            means.add_parts(losses.parts, losses._sizes())
        return output

    def _log_evaluation(self, pl_module: LightningModule, prefix: str) -> None:
        by_loader, self._evaluation_means = self._evaluation_means, {}
        for loader, means in by_loader.items():
            suffix = f"/dataloader_idx_{loader}" if len(by_loader) > 1 else ""
            logs = {f"{prefix}_{key}{suffix}": value for key, value in means.take().items()}
            # The ranks agree already. Without sync_dist, Lightning would warn that they may not.
            pl_module.log_dict(logs, sync_dist=True, add_dataloader_idx=False)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._log_evaluation(pl_module, "val")

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._log_evaluation(pl_module, "test")

    def state_dict(self) -> dict[str, Any]:
        return self._aux.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._aux.load_state_dict(state_dict)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self.state_key not in checkpoint.get("callbacks", {}):
            warn(
                "This checkpoint holds no state of the auxiliary losses, so their heads stay as "
                "they are. It was saved without them, or with save_weights_only."
            )
