"""Finds all passes of a step before the first is made, for a trainer whose batches don't show them.

A term's weight in one pass depends on the real tokens of all of them. But a trainer may generate
its batches during the step, join two of their tensors, or call the model several times. So its own
`training_step` is first run on each micro-batch, with no gradients and no backward pass:

- `_prepare_inputs`, in which a trainer generates, runs for real. The real step gets its result, and
  its changes to the trainer, so nothing is generated twice.
- `compute_loss` runs until it calls the model, or to its end if it calls that more than once.
- All else that has changed in the trainer, the model and the random state is put back.

Code that runs twice may do harm, so a trainer of the user's own is rehearsed only once its first
micro-batch has shown that it has to be. And the user's own `training_step` is left out, unless the
tokens may depend on it.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from accessmix.core.sites import nested
from accessmix.core.sites.tree import bare_model
from accessmix.core.state import here
from accessmix.engines import sharding
from accessmix.errors import AccessError, reworded
from accessmix.integrations.trainers import WrappedMethods
from accessmix.integrations.transformers.columns import Columns, model_arguments
from accessmix.integrations.transformers.journal import Changes, Snapshot
from accessmix.model.probing import RandomState, leaving_no_trace, restoring_state
from accessmix.model.towers import PACKED_MASK
from accessmix.training.attached import rehearsal
from accessmix.training.attached.connection import Connection
from accessmix.training.attached.rehearsal import DECODER_IDS, ModelCall
from accessmix.training.parallel import ranks
from accessmix.training.parallel.trainers import TrainerEngine
from accessmix.training.step import batches
from accessmix.training.teachers.arguments import Arguments
from accessmix.training.terms.term import LABELS, Batch

Method = Callable[..., Any]
_PASS_THEIR_BATCH = ("transformers.trainer", "trl.trainer.sft_trainer")
"""The modules whose trainers call the model once, with the batch as it was fetched."""
_LIBRARIES = ("transformers", "trl", "sentence_transformers")


class NeedsRehearsal(BaseException):
    """It ends a trainer's first micro-batch, past the handlers in the trainer's code."""


class ComingPass(NamedTuple):
    call: Arguments
    batch: Batch
    """The call's tensors, and what the terms will be given."""


class _Prepared(NamedTuple):
    """One call of `_prepare_inputs` in a rehearsal."""

    fetched: Any
    """A copy of its argument, if the real step might give it another."""
    result: Any
    changes: Changes


class _Habit(NamedTuple):
    """What `compute_loss` has done with a batch of some keys."""

    may_stop: bool
    """Whether all that matters is known when it calls the model."""
    runs_model: bool
    """Whether the model runs in a rehearsal, and so has to be put back."""


def with_own_tensors(batch: Any) -> Any:
    """A copy of a batch, which a trainer may change in place."""
    if type(batch) is list:
        return [copy.copy(each) if isinstance(each, Mapping) else each for each in batch]
    if not isinstance(batch, Mapping):
        return batch
    own: Any = copy.copy(batch)
    own.update({key: each.clone() for key, each in batch.items() if isinstance(each, Tensor)})
    return own


class Rehearsals:
    def __init__(
        self,
        trainer: Any,
        connection: Connection,
        methods: WrappedMethods,
        columns: Columns,
        rehearse: bool | None,
    ) -> None:
        self._trainer, self._connection, self._columns = trainer, connection, columns
        names = ("training_step", "_prepare_inputs", "compute_loss")
        own = [vars(trainer).get(name, getattr(type(trainer), name)) for name in names]
        modules = [str(getattr(each, "__module__", "")) for each in own]
        others = [each for each in modules if each not in _PASS_THEIR_BATCH]
        # Some of TRL's generate only in some steps, so one step wouldn't show it.
        is_trls = any(each.startswith("trl.") for each in others)
        by_class = is_trls or (None if others else False)
        self.are_needed: bool | None = by_class if rehearse is None else rehearse
        """Whether the trainer's steps have to be rehearsed; None until its first has shown it."""
        self._may_stop = rehearse is None
        is_users = [module.partition(".")[0] not in _LIBRARIES for module in modules]
        self._has_users_step, self._has_users_loss = is_users[0], is_users[2]
        self._runs_users_step = bool(rehearse) or is_users[1]
        self._fetched: Batch | None = None
        """While the first micro-batch is being watched, its tensors."""
        self.found: list[list[ComingPass]] | None = None
        """While a step is being rehearsed, the passes of each loss that it has computed."""
        self.is_pretending = False
        self._habits: dict[frozenset[str], _Habit] = {}
        self._prepared: collections.deque[_Prepared] = collections.deque()
        self._is_prepared = True
        methods.wrap(trainer, "_prepare_inputs", self._prepare_inputs)

    def look_at(self, fetched: Sequence[Any]) -> None:
        """Rehearse from now on, if the model can't be given these batches as they are."""
        if not all(isinstance(batch, Mapping) for batch in fetched):
            self.are_needed = True
        elif self.are_needed is None and fetched:
            named = model_arguments(self._connection.model)
            takes_dicts = bool(self._connection.stand_in.inner_models)
            self.are_needed = (takes_dicts and not named.keys() & fetched[0].keys()) or None

    @contextlib.contextmanager
    def watching(self, model: nn.Module, fetched: Batch) -> Iterator[None]:
        """Raise `NeedsRehearsal` before any pass of `model` whose tokens `fetched` doesn't show."""
        tensors = batches.tensors_of(self._columns.for_terms(fetched))
        skipped = () if LABELS in self._connection.evaluator.given_keys() else (LABELS,)
        origins: list[list[list[str]]] = []

        def before_call(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
            if is_dynamo_compiling() or not torch.is_grad_enabled() or here.state.paused:
                return
            given = nested.tensors((args, {k: v for k, v in kwargs.items() if k not in skipped}))
            origins.append(_origins(given, tensors))
            is_direct = all(origins[-1]) and origins[-1] == origins[0]
            if not all(ranks.gather_objects(is_direct)):
                self.are_needed = True
                raise NeedsRehearsal

        buffers = [(each, each.clone()) for each in self._connection.model.buffers()]
        self._fetched = tensors
        try:
            with model.register_forward_pre_hook(before_call, prepend=True, with_kwargs=True):
                yield
        except NeedsRehearsal:
            for buffer, before in buffers:
                buffer.data.copy_(before)
            self._runs_users_step = any(ranks.gather_objects(self._runs_users_step))
            raise
        finally:
            self._fetched = None

    def of_step(
        self, training_step: Method, arguments: Arguments, fetched: Sequence[Any]
    ) -> list[list[list[ComingPass]]]:
        """For each micro-batch, the passes of each of its losses.

        `arguments` are those of `training_step`, without the batch that comes second.
        """
        trainer, methods, found = self._trainer, WrappedMethods(), []
        (model, *args), kwargs = arguments
        runs_users_step = self._has_users_step and self._runs_users_step
        if self._leaves_users_step_out():
            steps = [vars(each).get("training_step") for each in type(trainer).__mro__]
            own = next(f for f in steps if f and f.__module__.partition(".")[0] in _LIBRARIES)
            training_step = functools.partial(own, trainer)
        self._prepared.clear()
        with contextlib.ExitStack() as stack:
            start = Snapshot(trainer)
            stack.callback(start.restore)
            stack.callback(methods.restore)
            stack.callback(
                setattr, trainer.accelerator, "sync_gradients", trainer.accelerator.sync_gradients
            )
            for module in self._held_modules() if runs_users_step else []:
                stack.enter_context(restoring_state(module, random_state=False))
                stack.enter_context(sharding.keeping_shards(module))
            # A loss may take from an iterator after it has called the model.
            self._may_stop &= not start.has_iterators
            methods.wrap(trainer.accelerator, "backward", lambda *_, **__: None)
            for index, batch in enumerate(fetched):
                trainer.accelerator.sync_gradients = index == len(fetched) - 1
                own_batch = with_own_tensors(batch)
                found.append(
                    self._of_micro_batch(
                        functools.partial(training_step, model, own_batch, *args, **kwargs)
                    )
                )
                if not found[-1]:  # The trainer will be refused.
                    break
        return found

    def _leaves_users_step_out(self) -> bool:
        return self._has_users_step and not self._runs_users_step

    def _of_micro_batch(self, training_step: Callable[[], object]) -> list[list[ComingPass]]:
        found = self.found = []
        self._is_prepared, self.is_pretending = False, True
        try:
            training_step()
        except Exception as error:
            if isinstance(error, AccessError) or not self.is_pretending:
                raise
            raise reworded(
                error,
                f"add_aux_losses ran this step without gradients, to count its tokens, and that "
                f"raised {error!r}. Have the code that needs gradients check that they are there. "
                "Or give the model its batches as they are fetched, and pass rehearse=False.",
            ) from None
        finally:
            self.found, self._is_prepared, self.is_pretending = None, True, False
        return found

    def begin_micro_batch(self) -> None:
        self._is_prepared = not self._prepared

    def _prepare_inputs(self, method: Method, inputs: Any) -> Any:
        if self._fetched is not None and not all(_origins(nested.tensors(inputs), self._fetched)):
            self._runs_users_step = True
        if self._is_prepared:
            return method(inputs)
        self._is_prepared = True
        if self.found is None:
            return self._from_rehearsal(method, inputs)
        before, self.is_pretending = Snapshot(self._trainer), False
        fetched = with_own_tensors(inputs) if self._leaves_users_step_out() else None
        prepared = method(inputs)
        self._prepared.append(_Prepared(fetched, prepared, before.changes()))
        self.is_pretending = True
        return with_own_tensors(prepared)

    def _from_rehearsal(self, method: Method, inputs: Any) -> Any:
        fetched, prepared, changes = self._prepared.popleft()
        if self._leaves_users_step_out() and not _is_equal(fetched, inputs):
            if changes.entries or changes.random_state:
                raise AccessError(
                    "This trainer's training_step changes its batch before it is prepared. Pass "
                    "rehearse=True to add_aux_losses."
                )
            return method(inputs)  # If that changes a count, the step's end refuses it.
        changes.make_again()
        return prepared

    def compute_loss(self, compute_loss: Callable[[Any], Any], inputs: Any) -> Any:
        """What stands in for `compute_loss` while a step is rehearsed."""
        assert self.found is not None
        self._is_prepared = True
        passes, result = self._passes_of(compute_loss, inputs)
        self.found.append(passes)
        result = torch.zeros((), device=self._trainer.args.device) if result is None else result
        return result.detach().requires_grad_() if isinstance(result, Tensor) else result

    def _passes_of(
        self, compute_loss: Callable[[Any], Any], inputs: Any
    ) -> tuple[list[ComingPass], Any]:
        connection, devices = self._connection, [self._trainer.args.device]
        keys = frozenset(inputs) if isinstance(inputs, Mapping) else frozenset()
        habit = self._habits.get(keys)
        own = with_own_tensors(self._columns.for_model(inputs))
        at_start, has_drawn = None if habit else RandomState(devices), list[bool]()

        def stops(_: ModelCall) -> bool:
            has_drawn.extend([] if at_start is None else [at_start.has_moved()])
            return habit is not None and habit.may_stop

        with contextlib.ExitStack() as stack:
            may_change = habit is None or habit.runs_model or self._has_users_loss
            modules = self._held_modules() if may_change else []
            for module in modules:
                stack.enter_context(leaving_no_trace(module))
            calls, ran_before, result = rehearsal.rehearse(
                connection.model, connection.stand_in, lambda: compute_loss(own), stops
            )
            at_end = RandomState(devices) if modules else None
        if at_end is not None:  # The next loss draws the numbers that it will draw in the step.
            at_end.restore()
        if habit is None:
            may_stop = len(calls) == 1 and isinstance(result, Tensor) and not any(has_drawn)
            may_stop = may_stop and self._may_stop
            may_stop = may_stop and TrainerEngine(self._trainer).may_stop(calls[0].is_stand_in)
            self._habits[keys] = _Habit(may_stop, ran_before or not may_stop)
        given = connection.step.with_given({})
        batch = {**self._columns.for_terms(inputs), **own} if keys else {}
        return [self._coming(call, batch, given) for call in calls], result

    def _held_modules(self) -> list[nn.Module]:
        """The model, and the trainer's other modules that a pass may change, such as its loss."""
        held = [each for each in vars(self._trainer).values() if isinstance(each, nn.Module)]
        # An engine keeps its own record of a reference model's passes, which can't be put back.
        held = [each for each in held if not sharding.has_empty_parameters(each)]
        is_users = self._has_users_step or self._has_users_loss
        modules = [self._connection.model, *[bare_model(m) for m in held if m.training or is_users]]
        return list({id(module): module for module in modules}.values())

    def _coming(self, call: ModelCall, batch: Batch, given: Batch) -> ComingPass:
        connection, tensors = self._connection, rehearsal.tensors_by_name(call)
        keys = [
            *connection.evaluator.given_keys(),
            PACKED_MASK,
            *[LABELS] * (DECODER_IDS in call.inputs),
        ]
        labels_of = connection.labels_of if LABELS in keys else None
        first = rehearsal.later_tensors(call.inputs)
        all_keys = {**rehearsal.merged(batch, call.inputs, first, labels_of), **given}
        # A written count may read any key. Otherwise, other keys only hide where a mask comes from.
        others = batch if connection.step.written_counts() else {}
        read = {key: all_keys[key] for key in keys if key in all_keys}
        return ComingPass(call.arguments, {**others, **tensors, **read})


def _origins(tensors: list[Tensor], fetched: Mapping[str, Tensor]) -> list[list[str]]:
    """Each tensor's key in a batch, if it has one. Floats may be mixed, which changes no count."""
    own = [each for each in tensors if each.dim() > 0 and not each.is_floating_point()]
    return [batches.keys_of(each, fetched, compare=True)[:1] for each in own]


def _is_equal(first: Any, second: Any) -> bool:
    """Whether two batches hold the same."""
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first.device == second.device and torch.equal(first, second)
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return first.keys() == second.keys() and all(_is_equal(first[k], second[k]) for k in first)
    if isinstance(first, (list, tuple)) and isinstance(second, (list, tuple)):
        return len(first) == len(second) and all(map(_is_equal, first, second))
    return first is second or (isinstance(first, (str, int, float)) and first == second)
