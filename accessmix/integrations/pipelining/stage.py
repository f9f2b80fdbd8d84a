"""`CarryAuxLosses`: a pipeline stage's module, which passes the total of the terms on."""

from __future__ import annotations

import collections
import importlib
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from accessmix import torch_private
from accessmix.capture.collector import Args, Kwargs
from accessmix.core.log import Record
from accessmix.core.sites import nested
from accessmix.core.sites.tree import Tree
from accessmix.core.state import here
from accessmix.engines import data_parallel, patches, pipelines, sharding
from accessmix.engines.graphs import drain_when_run, lasting, unless_traced
from accessmix.errors import AccessError, check_flag, errors_start_with
from accessmix.integrations.pipelining import carried, portions
from accessmix.integrations.pipelining.cut import Cut, refuse_what_tracing_changed
from accessmix.training.parallel import ranks, wrappers
from accessmix.training.parallel.mixed_precision import Envelope
from accessmix.training.step.gradients import GradientStats
from accessmix.training.step.logs import RunningMeans, Sums, means_of
from accessmix.training.step.losses import PassLosses, Row
from accessmix.training.terms.config import read_terms
from accessmix.training.terms.term import Batch, Count
from accessmix.training.with_aux_losses import WithAuxLosses

_UNCAST = "_accessmix_carried"


class CarryAuxLosses(WithAuxLosses):
    """Calls `part`, and returns its outputs and one more, to which it has added its terms.

    >>> from accessmix.integrations.pipelining import with_aux_loss
    >>> terms = {"small": am.Term("0", am.losses.L2(), weight=0.1)}
    >>> first = CarryAuxLosses(nn.Sequential(nn.Linear(4, 8)), terms, first=True)
    >>> last = CarryAuxLosses(nn.Sequential(nn.Linear(8, 2)), None, first=False)
    >>> output = last(*first(torch.ones(3, 4)))
    >>> with_aux_loss(F.cross_entropy)(output, torch.tensor([0, 1, 0])).backward()

    Wrap the module of every stage. It has the methods of `WithAuxLosses`.

    Args:
        terms: Name -> a `Term` or its config node, or None for none.
        first: Whether this is the first stage, which receives no total.
        whole: The model that `part` was cut from; it may be on the meta device. The terms are then
            the whole model's, and this stage takes the sites that it has.
        group: The ranks that hold replicas of this stage, if any do.
    """

    package = "accessmix.integrations.pipelining"

    _was_given = False
    """Whether `give` was called before the last micro-batch."""

    def __init__(
        self,
        part: nn.Module,
        terms: Mapping[str, Any] | None,
        *,
        first: bool,
        whole: nn.Module | None = None,
        group: dist.ProcessGroup | None = None,
        teacher: Any = None,
        main_count: Count | None = None,
        measure_gradients: bool = False,
    ) -> None:
        self._first, self._has_whole = check_flag(first, "first"), whole is not None
        split = portions.Split(read_terms(terms, part if whole is None else whole), {}, None)
        cut = None if whole is None else Cut(part, whole)
        if cut is None:
            portions.refuse_means_by_stage(split.terms)
        else:
            split = portions.split(split.terms, cut, first)
        own, self._portions, self._claim = split
        for name, term in own.items():
            with errors_start_with(f"In the term {name!r}"):
                refuse_what_tracing_changed(part, portions.selectors_in_model(term))
        self._group: ranks.Group = ranks.ALONE if group is None else group
        super().__init__(
            part, own, teacher=teacher, main_count=main_count, measure_gradients=measure_gradients
        )
        if cut is not None:
            portions.check_teachers_of_stage(own, cut, self._teachers_of_stage())
        self._refuse_balance_over_stages()
        self._follow_schedules()

    def _bind(self, *arguments: Any) -> None:
        super()._bind(*arguments)
        self._step.group = self._step.replicas = self._group
        self._step.defers_gradients = True
        self._means = RunningMeans(self._step)
        for name in self._portions.keys() & self._step.evaluator.all_names():
            self._step.evaluator.term(name).is_portion = True

    @torch_private.no_graph_from_here
    def _with_uncast(self, args: Args, kwargs: Kwargs) -> Kwargs:
        """Keep mixed precision from rounding the total, the main weight and their gradient."""
        if not self._first and args and carried.is_carried(args[-1]):
            kwargs = {**kwargs, _UNCAST: Envelope(args[-1])}
        return super()._with_uncast(args, kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "main_weight":
            raise AccessError(
                "A stage has no main_weight to set. Scale the main loss inside the function that "
                "you give to with_aux_loss."
            )
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        del state["_means"]
        state["_portions"] = {name: tuple(each) for name, each in self._portions.items()}
        group = None if self._group is ranks.ALONE else self._group
        return {**state, "_claim": self._claim and tuple(self._claim), "_group": group}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state["_portions"] = {n: portions.Portion(*each) for n, each in state["_portions"].items()}
        state["_claim"] = state["_claim"] and carried.Claim(*state["_claim"])
        super().__setstate__({**state, "_group": state["_group"] or ranks.ALONE})
        self._follow_schedules()

    def _follow_schedules(self) -> None:
        """Patch the schedules now, as no scope is open yet when one starts."""
        if dist.is_available():
            importlib.import_module(pipelines.MODULE)
            holder = object()
            patches.PIPELINES.acquire(holder)
            weakref.finalize(self, patches.PIPELINES.release, holder)

    def _after_change(self) -> None:
        super()._after_change()
        teachers = self._step.evaluator.teachers
        for average in teachers.averages().values():
            average.group = self._group
        if self._has_whole and not self._first and self._teachers_of_stage():
            raise AccessError(
                "This teacher is made from one stage, so it can't compute what it would in the "
                "whole model. Give it to the first stage alone. Or leave out whole=, to have it "
                "called with the student's activations."
            )
        if self._has_whole and not self._first and teachers.any_takes_arguments():
            raise AccessError(
                "This stage's teacher would be called with the student's activations, and not with "
                "the whole model's input. Write am.Teacher(model, inputs=['input_ids']), and pass "
                "that key to the schedule's step in aux_inputs."
            )

    def _teachers_of_stage(self) -> list[str]:
        """The names of the moving averages, and of a teacher that is the student itself."""
        teacher, averages = self.teacher, self._step.evaluator.teachers.averages()
        models = {"": teacher} if isinstance(teacher, nn.Module) else teacher or {}
        student = Tree(self.net).root
        return [name for name in models if name in averages or Tree(models[name]).root is student]

    def _refuse_balance_over_stages(self) -> None:
        for name in self._step.evaluator.all_names():
            bound = self._step.evaluator.term(name)
            if bound.syncs_balance() and bound.loss_function().group is None:
                raise AccessError(
                    f"In the term {name!r}: LoadBalance(sync=True) would wait for the ranks of "
                    "other stages. Give it the group of the ranks that hold replicas of this stage."
                )

    def take_sums(self) -> Sums:
        """Hand over this stage's sums since the last call, for `pop_logs`."""
        here.state.log.drain()
        return self._means.take_sums()

    def gradient_stats(self) -> dict[str, GradientStats]:
        """Each measured term's gradient beside the rest, over the whole step.

        The schedule decides which micro-batch's backward comes last.
        """
        return self._gradients().stats_of_step()

    def set_weight(self, name: str, weight: float | Sequence[float]) -> None:
        """Set a term's weight. With `whole`, give every stage that of the whole model's term."""
        portion = self._portions.get(name)
        if portion is None:
            super().set_weight(name, weight)
        elif portion.positions:
            listed = weight.tolist() if isinstance(weight, Tensor) else weight
            super().set_weight(name, portion.weight(listed))

    def _stand_in(self) -> Tensor:
        return carried.start(torch.device("cpu"))

    @torch_private.no_graph_of_its_own
    def _forward(self, args: Args, kwargs: Kwargs, given: Batch | None) -> tuple[Any, ...]:
        args, so_far = self._take_carried(args)
        if isinstance(uncast := kwargs.get(_UNCAST), Envelope):
            so_far = uncast.value
            kwargs = {key: value for key, value in kwargs.items() if key != _UNCAST}
        evaluated = None
        if here.state.infers_shapes:  # The inputs are made up, so no term may see them.
            output = self.net(*args, **kwargs)
        else:
            self._refuse_unknown_replicas()
            self._refuse_give_for_whole_batch()
            output, evaluated = self._evaluate(args, kwargs, given, logs=self._means.metrics)
            self._note(evaluated)
        outputs = tuple(output) if isinstance(output, (tuple, list)) else (output,)
        tensors = nested.tensors(outputs)
        device = tensors[0].device if tensors else self._step.evaluator.device()
        so_far = carried.start(device) if so_far is None else so_far.to(device)
        if evaluated is not None and unless_traced(_follows_frozen, args, so_far):
            losses = evaluated.losses
            outputs, own, so_far = data_parallel.join((outputs, losses.total, so_far))
            evaluated = evaluated._replace(losses=losses._replace(total=own))
            tensors = nested.tensors(outputs)
        total = carried.add(so_far, evaluated, self._claim, _zero_with_gradient(device))
        if evaluated is not None:
            unless_traced(_refuse_backward_without, total, tensors)
        return (*outputs, total)

    def _take_carried(self, args: Args) -> tuple[Args, Tensor | None]:
        last = args[-1] if args else None
        if self._first and carried.is_carried(last) and last.requires_grad and len(args) > 1:
            raise AccessError(
                "This stage was given the auxiliary total of an earlier one. Pass first=True to "
                "the pipeline's first stage alone, and not to each rank's."
            )
        if self._first:
            return args, None
        if not carried.is_carried(last):
            raise AccessError(
                "This stage was given no auxiliary total. Pass first=True if it is the first. "
                "Otherwise wrap every earlier stage's module in CarryAuxLosses too."
            )
        return args[:-1], last

    def _refuse_give_for_whole_batch(self) -> None:
        was_given, is_given = self._was_given, bool(self._step.given)
        if was_given != is_given:
            self._was_given = is_given
        if was_given and not is_given and self._step.is_open:
            raise AccessError(
                "give serves one micro-batch, and a schedule runs several. Call it in the stage's "
                "forward, or pass the whole batch's inputs to the schedule's step in aux_inputs."
            )

    def _refuse_unknown_replicas(self) -> None:
        step = self._step
        has_shares = step.gradients is not None and bool(step.gradients.shares)
        must_agree = step.group is ranks.ALONE and (has_shares or step.totals is not None)
        if must_agree and (wrappers.has_replicas(self) or sharding.is_sharded(self)):
            raise AccessError(
                "This stage has replicas, with which begin_step and gradient_share have to "
                "agree. Pass their process group to CarryAuxLosses as group=."
            )

    def _note(self, evaluated: PassLosses) -> None:
        """Log a pass. In training, a micro-batch counts there as much as it does in the loss."""
        rows, prefix = [], "aux/" if self.training else "eval_aux/"
        for key, value, size in evaluated.rows:
            name = key[0].partition(".")[0]
            is_split = name in self._portions and key[1] != ""  # A site's own row is whole.
            value = value / (self._portions[name].divisor if is_split else 1)
            rows.append((key, lasting(value), size))
        drain_when_run()
        here.state.log.write(_Logged(self._means, rows, prefix))


class _Logged(Record):
    """A record that adds a pass to the logs, as compiled code would be guarded on their sums."""

    def __init__(self, means: RunningMeans, rows: list[Row], prefix: str) -> None:
        self.means, self.rows, self.prefix = means, rows, prefix

    def deliver(self, log: object, is_repeat: bool) -> None:
        if not is_repeat:
            self.means.add_rows(self.rows, prefix=self.prefix)


def _follows_frozen(args: Args, so_far: Tensor) -> bool:
    """Whether the carried tensor is the only input that needs a gradient.

    A zero-bubble schedule finds the weights' gradients from the places where they meet such inputs.
    Unless the outputs are joined to it, the weights would get the terms' gradient and no other.
    """
    return so_far.requires_grad and not any(each.requires_grad for each in nested.tensors(args))


_ZERO = torch.zeros((), requires_grad=True, device="cpu")


def _zero_with_gradient(device: torch.device) -> Tensor:
    leaf = unless_traced(lambda: _ZERO.detach().to(device).requires_grad_())
    return _ZERO.to(device) if leaf is None else leaf


def _refuse_backward_without(total: Tensor, outputs: list[Tensor]) -> None:
    """Have backward raise if it misses `total`, as with a loss function that takes `output[0]`."""
    # Autograd runs newer nodes first, so it reaches the total before the outputs, or never.
    reached: list[bool] = []

    def check(_: object) -> None:
        if not reached:
            raise AccessError(
                "The loss leaves out the auxiliary total. Give the schedule "
                "loss_fn=with_aux_loss(your_loss_fn)."
            )

    if total.grad_fn is not None:
        total.grad_fn.register_prehook(lambda _: reached.append(True))
        for output in outputs:
            if output.grad_fn is not None and output.device == total.device:
                output.grad_fn.register_prehook(check)


def pop_logs(stages: Any) -> dict[str, float]:
    """Each term's unweighted mean since the last call, as `aux/<name>` or `eval_aux/<name>`.

    All ranks have to call it, each with its own `PipelineStage` or list of them, and all get the
    same result. Replicas of a stage are averaged, and the stages that share a term are added up.
    """
    own = []
    for stage in stages if isinstance(stages, Iterable) else [stages]:
        modules = stage.submod.modules() if hasattr(stage, "submod") else []
        carrier = next((each for each in modules if isinstance(each, CarryAuxLosses)), None)
        if carrier is None:
            raise AccessError(
                "pop_logs takes a PipelineStage whose module is a CarryAuxLosses, or a list of "
                f"them, and not this {type(stage).__name__}."
            )
        own.append((stage.stage_index, carrier.take_sums()))
    by_stage = collections.defaultdict(list)
    for index, sums in [each for of_rank in ranks.gather_objects(own) for each in of_rank]:
        by_stage[index].append(sums)
    logs: dict[str, float] = {}
    for key, mean in sorted(item for each in by_stage.values() for item in means_of(each).items()):
        logs[key] = logs.get(key, 0.0) + mean
    return logs
