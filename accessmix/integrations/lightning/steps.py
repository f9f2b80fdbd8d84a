"""The terms in Lightning's steps: under automatic and manual optimisation, and in evaluation."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.optim import Optimizer

from accessmix.engines import sharding
from accessmix.engines.optimizer_steps import parameter_ids
from accessmix.errors import AccessError
from accessmix.integrations.lightning.batches import named, next_batches
from accessmix.integrations.lightning.packages import package_of
from accessmix.integrations.trainers import WrappedMethods
from accessmix.observe.common import require_version
from accessmix.training.attached.connection import Connection
from accessmix.training.step.logs import RunningMeans

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

Method = Callable[..., Any]


class TrainingSteps:
    """What both kinds of optimisation share."""

    def __init__(
        self, trainer: Trainer, connection: Connection, keys: Sequence[str] | None
    ) -> None:
        self._trainer, self._connection, self._keys = trainer, connection, keys
        self._step = connection.step
        self._means = RunningMeans(self._step)

    def _announce(self, batch: Any, count: int) -> int:
        """Begin a step with `batch` and those after it. Returns how many the epoch still has."""
        trainer = self._trainer
        count = int(min(count, trainer.num_training_batches - self._index()))
        batches = [batch, *next_batches(trainer, count - 1)]
        self._step.begin([dict(named(each, self._keys)) for each in batches], self._step.replicas)
        return len(batches)

    def _index(self) -> int:
        return self._trainer.fit_loop.epoch_loop.batch_idx

    def _log(self) -> None:
        self._means.add_step()
        self._trainer.lightning_module.log_dict(self._means.take(), on_step=True, on_epoch=False)

    def run(self, step: Method, batch: Any, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def before_optimizer(self, optimizer: Optimizer) -> None:
        pass

    def after_batch(self) -> None:
        raise NotImplementedError


class AutomaticSteps(TrainingSteps):
    """The terms join the loss that `training_step` returns."""

    _has_begun = _has_skipped = _has_stepped = False
    _scale = 1.0

    def run(self, step: Method, batch: Any, *args: Any, **kwargs: Any) -> Any:
        if self._trainer.fit_loop._skip_backward:  # This epoch only updates batch norms.
            return step(batch, *args, **kwargs)
        size = self._trainer.accumulate_grad_batches
        if not self._has_begun or self._index() % size == 0:
            count = self._announce(batch, size - self._index() % size)
            self._has_begun, self._has_skipped = True, False
            # Lightning divides by the full number of micro-batches, also in a short last step.
            self._scale = 1.0 if self._step.main_count is None else size / count
        given, names = named(batch, self._keys), self._step.names(True)
        with self._connection.collect(given, names, self._means) as losses:
            output = step(batch, *args, **kwargs)
        if output is None:
            self._has_skipped = True
            return None
        main = output if isinstance(output, Tensor) else output["loss"]
        loss = losses.combine(main) * self._scale
        self._means.add_rows(losses.rows())
        return loss if isinstance(output, Tensor) else {**output, "loss": loss}

    def before_optimizer(self, optimizer: Optimizer) -> None:
        if self._has_skipped:  # As for the main loss, the others keep the weights that they had.
            self._step.totals = None
        self._has_begun, self._has_stepped = False, True
        self._step.check()

    def after_batch(self) -> None:
        if self._has_stepped:
            self._has_stepped = False
            self._step.end_if_open()
            self._log()


class ManualSteps(TrainingSteps):
    """Each `manual_backward` gets the terms of the passes that its loss was computed from.

    So a generator's terms join the generator's loss, and not that of the discriminator, which has
    seen the same images detached. How many such calls make a step has to be declared, as the terms'
    weight in the first depends on it.
    """

    def __init__(
        self,
        trainer: Trainer,
        connection: Connection,
        keys: Sequence[str] | None,
        accumulate: int,
        backward_calls: int,
    ) -> None:
        super().__init__(trainer, connection, keys)
        self._accumulate, self._backward_calls = accumulate, backward_calls
        self._batches = self._first_batch = self._announced = 0
        self._calls = 0
        """The calls of `manual_backward` with the terms, in this batch and this step."""
        self._steps_logged: int | None = None
        self._has_joined = self._another_has_stepped = False

    def run(self, step: Method, batch: Any, *args: Any, **kwargs: Any) -> Any:
        self._batches, self._calls = self._batches + 1, 0
        if self._steps_logged is None:
            self._steps_logged = int(self._step.count)
        given, names = named(batch, self._keys), self._step.names(True)

        def backward(method: Method, loss: Tensor, *args: Any, **kwargs: Any) -> Any:
            # `toggle_optimizer` freezes a model while another one learns through it.
            trains = any(each.requires_grad for each in self._connection.model.parameters())
            if not trains:
                losses.discard(loss)
            elif losses.take(loss, lambda: self._before_terms(batch)):
                self._has_joined, self._calls = True, self._calls + 1
                self._means.add_rows(losses.rows())
                # The user divides by the full number of batches, also in a short last step.
                batches = self._announced if self._step.main_count is None else self._accumulate
                calls = self._backward_calls
                loss = losses.combine(loss * (batches * calls)) / (self._announced * calls)
            return method(loss, *args, **kwargs)

        methods = WrappedMethods()
        methods.wrap(self._trainer.lightning_module, "manual_backward", backward)
        try:
            with self._connection.collect(given, names, self._means, is_piecewise=True) as losses:
                return step(batch, *args, **kwargs)
        finally:
            methods.restore()

    def _before_terms(self, batch: Any) -> None:
        step = self._step
        is_late = self._batches - self._first_batch >= self._announced
        is_full = is_late or self._calls >= self._backward_calls
        if step.totals is not None and (is_full or self._calls or self._another_has_stepped):
            if not self._has_gradients():
                self._drop()
            elif is_late:
                raise self._miscounted("accumulate", self._announced, "batches in a step")
            elif is_full:
                raise self._miscounted_calls()
        if step.totals is None:
            self._check_calls()
            self._calls, self._another_has_stepped = 0, False
        if step.totals is None or self._announced == 1:
            self._announced = self._announce(batch, self._accumulate)
            self._first_batch = self._batches
        step.before_pass(True)  # The optimiser may have stepped since the block began.

    def _has_gradients(self) -> bool:
        model = self._connection.model
        gradients = [each.grad for each in model.parameters() if each.grad is not None]
        return sharding.hides_gradients(model) or any(each.any() for each in gradients)

    def _drop(self) -> None:
        """Forget a step whose gradients have been cleared, as sharpness-aware training does."""
        if self._another_has_stepped:
            raise AccessError(
                "The model's terms have joined a loss that only another optimiser stepped on, and "
                "so may have trained another network. Use self.toggle_optimizer, or make that "
                "loss's pass of this model under am.paused()."
            )
        self._check_calls()
        self._step.drop()
        self._calls = 0

    def _miscounted(self, key: str, number: int, what: str) -> AccessError:
        return AccessError(
            f"The terms were weighted for {number} as the number of {what}, but that is not how "
            f"the model's gradients are accumulated. Set {key}= to that number."
        )

    def _miscounted_calls(self) -> AccessError:
        what = "manual_backward calls in a batch whose new passes' gradients add up"
        return self._miscounted("backward_calls", self._backward_calls, what)

    def _check_calls(self) -> None:
        if 0 < self._calls < self._backward_calls:
            raise self._miscounted_calls()

    def before_optimizer(self, optimizer: Optimizer) -> None:
        if self._step.totals is not None:
            own = map(id, self._connection.model.parameters())
            self._another_has_stepped |= parameter_ids([optimizer]).isdisjoint(own)

    def after_batch(self) -> None:
        self._check_calls()
        if self._steps_logged in (None, int(self._step.count)):
            return
        if not self._has_joined:
            raise AccessError(
                "The model's optimiser has stepped without the terms. Give the loss that you "
                "compute from the model's output to self.manual_backward."
            )
        self._steps_logged, self._has_joined = int(self._step.count), False
        self._log()


class EvaluationSteps:
    def __init__(self, connection: Connection, keys: Sequence[str] | None) -> None:
        self._connection, self._keys = connection, keys
        self._means: dict[int, RunningMeans] = {}
        self.loader = 0

    def run(self, step: Method, batch: Any, *args: Any, **kwargs: Any) -> Any:
        given = named(batch, self._keys)
        names = self._connection.names_for_evaluation(given)
        means = self._means.setdefault(self.loader, RunningMeans(self._connection.step))
        if not names:
            try:
                return step(batch, *args, **kwargs)
            finally:
                self._connection.step.with_given({})
        with self._connection.collect(given, names, means) as losses:
            output = step(batch, *args, **kwargs)
        if losses.has_passes():
            means.add_rows(losses.rows())
        return output

    def log(self, pl_module: Any, prefix: str) -> None:
        by_loader, self._means = self._means, {}
        if len(by_loader) > 1:
            package = package_of(pl_module.trainer).__name__
            require_version(package, "2.5.3", "Logging the terms of several evaluation loaders")
        for loader, means in by_loader.items():
            suffix = f"/dataloader_idx_{loader}" if len(by_loader) > 1 else ""
            logs = {f"{prefix}_{key}{suffix}": value for key, value in means.take().items()}
            # The ranks agree already. Without sync_dist, Lightning would warn that they may not.
            pl_module.log_dict(logs, sync_dist=True, add_dataloader_idx=False)
