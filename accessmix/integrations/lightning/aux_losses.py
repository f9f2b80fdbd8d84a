"""`add_aux_losses` for Lightning: a callback that adds the terms to each `training_step`."""

from __future__ import annotations

import collections
import functools
import importlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from accessmix.core.sites.tree import bare_model
from accessmix.errors import AccessError
from accessmix.integrations.trainers import WrappedMethods, begin_run, connect
from accessmix.training.attach import Attachment
from accessmix.training.attached.connection import Connection
from accessmix.training.parallel.trainers import check_lightning_strategy
from accessmix.training.step import learning_rates
from accessmix.training.step.logs import RunningMeans
from accessmix.training.step.optimisers import refuse_heads_left_out
from accessmix.training.terms.term import Batch

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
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
    package = _package_of(trainer)
    check_lightning_strategy(trainer, package.strategies)
    is_running = trainer.state.status == "running"
    for earlier in vars(trainer)["callbacks"] if is_running else []:
        if isinstance(earlier, _Hooks) and earlier.connection.model is bare_model(model):
            return Attachment(earlier.connection)  # `setup` is called again for each stage.
    connection = connect(model, terms, teacher, **options)
    callback = _callback_class(package.Callback)(connection, keys)
    # It comes first, so that a checkpoint sees the state and the logs of the step that has ended.
    vars(trainer)["callbacks"].insert(0, callback)
    connection.on_removal += [
        lambda: vars(trainer)["callbacks"].remove(callback),
        callback.teardown,
    ]
    if is_running:  # A module's own `setup` comes after the callbacks'.
        callback.setup(trainer, trainer.lightning_module, trainer.state.fn)
    return Attachment(connection)


def _package_of(trainer: object) -> ModuleType:
    """The trainer's package, as Lightning is published under two names whose classes don't mix."""
    for base in type(trainer).__mro__:
        for name in _PACKAGES:
            if base.__name__ == "Trainer" and base.__module__.startswith(name):
                return importlib.import_module(name)
    raise AccessError(f"add_aux_losses takes Lightning's Trainer, not a {type(trainer).__name__}.")


@functools.cache
def _callback_class(base: type) -> type[_Hooks]:
    """The callback's class. Checkpoints hold its state under the class's name: never change it."""
    return type("AuxLossesCallback", (_Hooks, base), {})


class _Lookahead(Iterator[Any]):
    """Peeks at the micro-batches that Lightning fetches singly, to count them before the first."""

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


class _TupleBatch(Mapping[str, Any]):
    """A batch that is no dict, by the names of its items. It shows what the step writes into it."""

    def __init__(self, batch: Any, keys: Sequence[str] | None) -> None:
        self._items = batch if isinstance(batch, (tuple, list)) else [batch]
        self._places = {
            keys[i] if keys else str(i): i
            for i in range(min(len(keys or self._items), len(self._items)))
        }

    def __getitem__(self, key: str) -> Any:
        return self._items[self._places[key]]

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)


class _Hooks:
    """The callback's hooks, which `_callback_class` joins to either package's `Callback`."""

    def __init__(self, connection: Connection, keys: Sequence[str] | None) -> None:
        self.connection, self._step = connection, connection.step
        self._keys = keys
        self._methods = WrappedMethods()
        self._training_means = RunningMeans(self._step)
        self._evaluation_means: dict[str, RunningMeans] = {}
        self._loader = 0
        self._has_begun = self._has_skipped = self._has_stepped = False
        self._scale = 1.0

    def _given(self, batch: Any) -> Batch:
        """The batch for the terms, which sees what a step writes, and keeps what it takes out."""
        named: Any = batch if isinstance(batch, Mapping) else _TupleBatch(batch, self._keys)
        return collections.ChainMap(named, dict(named))

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: object) -> None:
        if not any(module is self.connection.terms for module in pl_module.modules()):
            raise AccessError("The model with the terms is no part of this LightningModule.")
        if stage == "fit" and not pl_module.automatic_optimization:
            raise AccessError(
                "Under manual optimisation the terms can't be added to your loss. Use am.attach."
            )
        self._methods.restore()
        self._methods.wrap(
            pl_module, "training_step", functools.partial(self._training_step, trainer)
        )
        base = _package_of(trainer).LightningModule
        for name in _EVALUATION_STEPS:
            if name in vars(pl_module) or getattr(type(pl_module), name) is not getattr(base, name):
                self._methods.wrap(pl_module, name, self._evaluation_step)

    def teardown(self, *_: object, **__: object) -> None:
        self._methods.restore()

    on_exception = teardown

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if any(map(nn.parameter.is_lazy, self.connection.terms.parameters())):
            raise AccessError("A lazy head has no size yet. Call aux.materialize(x, ...) first.")
        schedulers = [each.scheduler for each in trainer.lr_scheduler_configs]
        for optimizer in trainer.optimizers:
            own = [each for each in schedulers if each.optimizer is optimizer]
            learning_rates.split_groups(optimizer, own, self._step.evaluator)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        refuse_heads_left_out(self.connection.terms, trainer.optimizers)
        begin_run(self._step, trainer.global_step)
        self._has_begun = self._has_skipped = self._has_stepped = False

    def _begin(self, trainer: Trainer, batch: Any, index: int) -> None:
        size = trainer.accumulate_grad_batches
        count = int(min(size - index % size, trainer.num_training_batches - index))
        batches = [batch, *_next_batches(trainer, count - 1)]
        self._step.begin([dict(self._given(each)) for each in batches], None)
        self._has_begun, self._has_skipped = True, False
        # Lightning divides by the full number of micro-batches, also in an epoch's short last step.
        self._scale = 1.0 if self._step.main_count is None else size / len(batches)

    def _training_step(
        self, trainer: Trainer, step: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if trainer.fit_loop._skip_backward:  # This epoch only gathers batch norms' statistics.
            return step(batch, *args, **kwargs)
        index = trainer.fit_loop.epoch_loop.batch_idx
        if not self._has_begun or index % trainer.accumulate_grad_batches == 0:
            self._begin(trainer, batch, index)
        with self.connection.collect(
            self._given(batch), self._step.names(True), self._training_means
        ) as losses:
            output = step(batch, *args, **kwargs)
        if output is None:
            self._has_skipped = True
            return None
        main = output if isinstance(output, Tensor) else output["loss"]
        loss = losses.combine(main) * self._scale
        self._training_means.add_rows(losses.rows())
        return loss if isinstance(output, Tensor) else {**output, "loss": loss}

    def on_before_optimizer_step(self, *_: object, **__: object) -> None:
        if self._has_skipped:  # As for the main loss, the others keep the weights that they had.
            self._step.totals = None
        self._has_begun, self._has_stepped = False, True
        self._step.check()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, *_: object, **__: object
    ) -> None:
        if self._has_stepped:
            self._has_stepped = False
            self._step.end_if_open()
            self._training_means.add_step()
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
        names = self.connection.names_for_evaluation(given)
        means = self._evaluation_means.setdefault(str(self._loader), RunningMeans(self._step))
        if not names:
            return step(batch, *args, **kwargs)
        with self.connection.collect(given, names, means) as losses:
            output = step(batch, *args, **kwargs)
        if losses.has_passes():
            means.add_rows(losses.rows())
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
        """The terms' state, unless heads or other state put it in the module's `state_dict()`."""
        return {} if self._step.has_state() else self.connection.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.connection.load_state_dict(state_dict)
