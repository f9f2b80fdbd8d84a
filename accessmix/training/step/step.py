"""`Step`: the optimiser step that some terms are in. It owns its counts, its end and its state."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer

from accessmix import torch_private
from accessmix.capture.collector import WatchedGradients
from accessmix.engines import graphs, optimizer_steps, sharding
from accessmix.engines.graphs import lasting_copy
from accessmix.errors import AccessError, check_count, check_flag, check_number, listed
from accessmix.model import routers
from accessmix.training.parallel import ranks
from accessmix.training.step import (
    batches,
    from_graphs,
    learning_rates,
    optimisers,
    state,
    weighing,
)
from accessmix.training.step.batches import MAIN
from accessmix.training.step.forecast import Tally
from accessmix.training.step.gradients import TermGradients
from accessmix.training.step.totals import ROWS, Forecasts, PassTallies, Totals
from accessmix.training.teachers.arguments import Arguments
from accessmix.training.terms.criteria import Number
from accessmix.training.terms.evaluator import Evaluator
from accessmix.training.terms.term import Batch, Count, read_count

_CPU = torch.device("cpu")
GIVE_FIRST = "no pass of the model followed. Call give before you call the model."


class Step:
    def __init__(
        self,
        evaluator: Evaluator,
        main_weight: float | Tensor = 1.0,
        main_count: Count | None = None,
        measure_gradients: bool = False,
    ) -> None:
        self.evaluator = evaluator
        self.number = graphs.number_of(self)
        self.set_main_weight(main_weight)
        self.main_count = read_count(main_count, "main_count")
        self.measures_all = check_flag(measure_gradients, "measure_gradients")
        terms = {name: evaluator.term(name).term for name in evaluator.all_names()}
        weighing.check_main_weight(terms, {}, self.main_weight)
        shares = {n: t.gradient_share for n, t in terms.items() if t.gradient_share is not None}
        can_measure = [n for n in terms if evaluator.selection.can_measure(n)]
        measured = [
            n for n in can_measure if n in shares or (self.measures_all and not terms[n].detach)
        ]
        self.gradients = TermGradients(measured, shares) if measured or self.measures_all else None
        self.replicas: ranks.Group = None
        """The ranks that share a step, unless `begin` names others."""
        self.group: ranks.Group = None
        with torch.inference_mode(False):
            count = torch.zeros((), dtype=torch.int64, device="cpu")
        self.count_place: dict[str, Any] = {"step": count}
        """The dict that holds the number of steps so far. A front may put its buffers here."""
        self.ended: list[str] = []
        """The terms that are skipped, as their schedules have ended."""
        self.totals: Totals | None = None
        self.given: dict[str, Any] = {}
        """What `give` has been handed for the pass that is under way, or else for the next."""
        self.last_taken: Batch | None = None
        """`given`, once a pass of a block that is still open has had it."""
        self.defers_gradients = False
        """Whether a backward pass may leave the weights' gradients for later, as in a pipeline."""
        self.is_open = False
        """Whether a training pass has run since the last step ended."""
        self.is_traced = False
        """Whether a graph has been traced for a training pass."""
        self.was_loaded = False
        """Whether state has been loaded since the last training pass."""
        self._assignments: dict[str, Tensor] = {}
        self._forecasts: Forecasts = {}
        self._is_manual = self._was_ended_by_optimizer = self._was_skipped = False
        self._has_backward = False
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._heads_left_out = optimisers.HeadCheck(evaluator.terms)
        self._taken_back: set[int] = set()
        self._unseen_steps: optimisers.UpdateCheck | None = optimisers.UpdateCheck()
        self.stop_following = optimizer_steps.follow(self)

    # Settings

    @property
    def count(self) -> Tensor:
        """The number of optimiser steps so far, which the schedules see."""
        count: Tensor = self.count_place["step"]
        return count

    def set_count(self, count: int) -> None:
        self.count.fill_(check_count(count, "step"))
        self._find_ended()

    def set_main_weight(self, weight: float | Tensor) -> None:
        is_tensor = isinstance(weight, Tensor)
        self.main_weight = weight if is_tensor else check_number(weight, "main_weight")

    def names(self, training: bool) -> list[str]:
        """The terms that count in this mode."""
        running = [name for name in self.evaluator.all_names() if name not in self.ended]
        running = [name for name in running if not self.evaluator.term(name).is_only_a_head()]
        return [n for n in running if training or not self.evaluator.term(n).term.training_only]

    def is_scheduled(self) -> bool:
        evaluator = self.evaluator
        return any([evaluator.term(n).term.schedule is not None for n in evaluator.all_names()])

    def _accumulates(self) -> bool:
        syncs = [self.evaluator.term(name).syncs_balance() for name in self.evaluator.all_names()]
        return self.gradients is not None or any(syncs)

    def depends_on_steps(self) -> bool:
        evaluator = self.evaluator
        follows = any([evaluator.term(name).follows_steps for name in evaluator.all_names()])
        has_averages = bool(evaluator.teachers.averages())
        return follows or has_averages or self.is_scheduled() or self._accumulates()

    def written_counts(self) -> dict[str, Count]:
        counts = {name: self.evaluator.term(name).term.count for name in self.names(True)}
        return {n: c for n, c in {**counts, MAIN: self.main_count}.items() if c is not None}

    def _find_ended(self) -> None:
        terms = {name: self.evaluator.term(name).term for name in self.evaluator.all_names()}
        ends = {n: t.schedule.end for n, t in terms.items() if t.skip_when_ended and t.schedule}
        count = int(self.count) if ends else 0
        self.ended = [name for name, end in ends.items() if end is not None and count >= end]

    def refuse_eval_mode(self) -> None:
        """Raise if a pass with gradients would lose terms to an eval mode that nobody chose."""
        if left_out := [name for name in self.names(True) if name not in self.names(False)]:
            raise AccessError(
                f"The model runs with gradients, but the terms are in eval mode, as a model from "
                f"from_pretrained is. So the training_only terms {listed(left_out)} would be left "
                "out. Call .train() on it, or .eval() if you mean that."
            )

    # One pass

    def begin(
        self, micro_batches: Sequence[Batch], group: ranks.Group, calls: Sequence[Arguments] = ()
    ) -> None:
        """Announce the coming step's micro-batches; or, with their `calls`, its single passes."""
        self.drop()
        self.group = group
        self._refresh()
        self.totals = Totals(
            self.evaluator, micro_batches, self.written_counts(), self._forecasts, group, calls
        )
        if self._unseen_steps is not None and self.depends_on_steps():
            self._unseen_steps.check([self.evaluator.net, self.evaluator.terms])

    @torch_private.no_graph_from_here
    def before_pass(self, training: bool) -> None:
        if not is_dynamo_compiling():
            self._before_pass(training)
            return
        _prepare_trace(self.number, training)
        is_followed = training and (self.depends_on_steps() or self.totals is not None)
        if is_followed or self.evaluator.teachers.averages():
            from_graphs.call(self.number, "_before_pass", (training,), 0, _CPU)

    def _before_pass(self, training: bool) -> None:
        self.prepare(training)
        if not training:
            return
        self._drop_if_discarded()
        if self._unseen_steps is not None and self.totals is None and self.depends_on_steps():
            self._unseen_steps.check([self.evaluator.net, self.evaluator.terms])
        self.is_open = True
        self._was_ended_by_optimizer = self._was_skipped = self.was_loaded = False

    def prepare(self, training: bool) -> None:
        if self.totals is None:
            self._refresh()
        if any(self.evaluator.term(name).has_changed for name in self.evaluator.all_names()):
            self._forecasts.clear()
        self.evaluator.before_pass(training)

    def _refresh(self) -> None:
        """Take over state that a distributed checkpoint has written in place, with no call."""
        self._find_ended()
        for name in self.evaluator.all_names():
            self.evaluator.term(name).saved_weight.follow()

    @torch_private.no_graph_from_here
    def with_given(self, batch: Batch) -> Batch:
        """`batch`, with what `give` has been handed in the place of its keys. That is used up."""
        if not self.given:
            return batch
        given, self.given = self.given, {}
        return {**batch, **given}

    def watched_gradients(self, names: list[str]) -> WatchedGradients | None:
        if self.gradients is None or not torch.is_grad_enabled():
            return None
        measured = [name for name in names if name in self.gradients.measured]
        meter, positions = self.gradients.meter, self.evaluator.selection.own_positions(measured)
        return WatchedGradients(meter, positions, meter.route.number) if measured else None

    def sizes(
        self,
        names: list[str],
        given: Batch,
        call: Arguments | None,
        is_new: bool,
        device: torch.device,
    ) -> dict[str, Number]:
        """A batch's number of examples, and the counts that the terms `names` have written."""
        keys = (ROWS, *[name for name in self.written_counts() if name in names])
        arguments = (keys, given, call, is_new, torch.is_grad_enabled())
        if is_dynamo_compiling():
            numbers = from_graphs.call(self.number, "_sizes", arguments, len(keys), device)
            return dict(zip(keys, numbers))  # noqa: B905
        return dict(zip(keys, self._sizes(*arguments), strict=True))

    def _sizes(
        self, keys: Sequence[str], given: Batch, call: Any, is_new: bool, trains: bool
    ) -> list[Number]:
        call = None if call is None else Arguments(*call)
        if trains and self.totals is not None:
            sizes = self.totals.sizes(given, call, is_new)
            return [sizes.get(key, 1.0) for key in keys]
        batch = (
            given
            if call is None
            else {**{str(i): a for i, a in enumerate(call.args)}, **call.kwargs, **given}
        )
        counts = self.written_counts()
        return [
            batches.examples(batch),
            *[batches.written_count(k, counts[k], batch) for k in keys[1:]],
        ]

    def factors(self, this: PassTallies, device: torch.device) -> list[Any]:
        """Each tally's factors, then the main loss's: `Totals.factors`, from traced code too."""
        if is_dynamo_compiling():
            parts = [(part.key, part.count, part.shape) for part in this.parts]
            arguments = (this.given, this.call, parts, this.wrong_mask)
            return from_graphs.call(self.number, "_factors", arguments, 2 * len(parts) + 1, device)
        assert self.totals is not None
        return self.totals.factors(this)

    def _factors(self, given: Batch, call: Any, parts: Any, wrong: Tensor | None) -> list[Number]:
        this = PassTallies(0, given, Arguments(*call), [Tally(*each) for each in parts], wrong)
        assert self.totals is not None
        return self.totals.factors(this)

    def assignments_so_far(self, loss: Any, key: str, own: Tensor) -> Tensor:
        """A router's assignments on all ranks and in the step's earlier passes; then this rank's
        factor, unless the step's totals give that."""
        assignments, share = loss.on_all_ranks(own)
        assignments = assignments + self._assignments.get(key, torch.zeros_like(assignments))
        # A CUDA graph's next run would overwrite one of its outputs.
        self._assignments[key] = lasting_copy(assignments)
        factor = torch.ones_like(own[:1]) * (share if self.totals is None else 1.0)
        return torch.cat([assignments, factor])

    def watch_backward(self, total: Tensor) -> None:
        if total.requires_grad and self._accumulates():
            this = weakref.ref(self)
            total.register_hook(lambda _: None if (step := this()) is None else step._on_backward())

    def _on_backward(self) -> None:
        if self.gradients is not None and self._has_backward and not self._has_gradients():
            self.gradients.meter.in_step = {}  # They were cleared after this pass's forward.
        self._has_backward = True

    def _has_gradients(self) -> bool:
        """Whether gradients may be there. Sharding hides them; a step by hand may clear them."""
        net, terms = self.evaluator.net, self.evaluator.terms
        if self.totals is not None or self._is_manual or self.defers_gradients:
            return True
        has_any = any(p.grad is not None for module in (terms, net) for p in module.parameters())
        return (
            has_any
            or self.evaluator.teachers.sharded_wrapper is not None
            or sharding.hides_gradients(net)
        )

    def _drop_if_discarded(self) -> None:
        """Drop the step if its gradients were cleared, as by a loop that catches an error."""
        if self._has_backward and not self._has_gradients():
            self.drop()

    # The end

    def drop(self) -> None:
        """Forget a step that was never finished."""
        self.totals, self._assignments, self._has_backward = None, {}, False
        if self.gradients is not None:
            self.gradients.meter.in_step = {}

    def check(self) -> None:
        """Raise unless the micro-batches that ran are those that were announced."""
        totals, self.totals = self.totals, None
        if self.given is not self.last_taken and (unused := self.with_given({})):
            raise AccessError(f"give was handed {listed(unused)}, but {GIVE_FIRST}")
        if totals is not None:
            totals.check()

    def end(self) -> None:
        evaluator, self._unseen_steps = self.evaluator, None
        self.check()
        self.is_open = False
        self._tell_terms()
        for average in evaluator.teachers.averages().values():
            average.update(evaluator.net)
        if self.gradients is not None:
            schedules = {name: evaluator.term(name).term.schedule for name in self.gradients.shares}
            factors = {n: 1.0 if s is None else float(s(self.count)) for n, s in schedules.items()}
            self.gradients.end_step(factors, self.group)
        self.drop()
        self.count.add_(1)
        self._find_ended()

    @torch.no_grad()
    def _tell_terms(self) -> None:
        """Move routers' biases, and call the heads and losses that follow steps."""
        evaluator = self.evaluator
        for name in [n for n in evaluator.all_names() if evaluator.term(n).criterion.moves_bias]:
            keys = [key.partition(".")[::2] for key in self._assignments]
            loads = {path: self._assignments[f"{n}.{path}"] for n, path in keys if n == name}
            changes = evaluator.term(name).loss_function().changes(list(loads.values()))
            for path, change in zip(loads, changes, strict=True):
                bias = routers.bias_of(evaluator.selection.survey.tree, path)
                own = sharding.laid_out_as(bias, change.reshape(sharding.whole_shape(bias)))
                sharding.local(bias).add_(own.to(sharding.local(bias)))
        terms = [evaluator.term(name) for name in evaluator.all_names() if name not in self.ended]
        followers = [each for term in terms if term.follows_steps for each in term.step_followers()]
        for follower in {id(each): each for each in followers}.values():
            follower.after_optimizer_step()

    def end_by_hand(self) -> None:
        """End the step, unless the optimiser has. From now on, only this ends steps."""
        is_over = self._was_ended_by_optimizer or self._was_skipped
        self._is_manual, self._was_ended_by_optimizer, self._was_skipped = True, False, False
        if not is_over:
            self.end()

    def end_if_open(self) -> None:
        """End an open step, for a trainer whose optimiser may hold copies of the parameters."""
        if self.is_open and not self._was_skipped:
            self.end()

    def _holds_model(self, optimizer: Optimizer) -> bool:
        if optimizer not in self._optimizers:
            held, modules = (
                optimizer_steps.parameter_ids([optimizer]),
                (self.evaluator.net, self.evaluator.terms),
            )
            if not any(id(p) in held for module in modules for p in module.parameters()):
                return False
            learning_rates.check(optimizer, self.evaluator)
            self._optimizers.add(optimizer)
            self._unseen_steps = None
        return True

    def before_optimizer(self, optimizer: Optimizer, has_closure: bool) -> None:
        self._taken_back = set()
        if not self._holds_model(optimizer) or has_closure or self._is_manual:
            return
        if self.is_open:
            self.check()
        elif self._was_ended_by_optimizer:  # Another optimiser has, and the averages have moved.
            self._taken_back = optimizer_steps.parameter_ids([optimizer])
            self._add_to_averages(-1)

    def after_optimizer(self, optimizer: Optimizer) -> None:
        if optimizer not in self._optimizers:
            return
        self._was_skipped = False
        self._heads_left_out.check(optimizer, self._optimizers)
        self._add_to_averages(1)
        # An optimiser for each parameter may step during backward, which has to finish first.
        if not torch_private.call_after_backward(self._end_by_optimizer):
            self._end_by_optimizer()

    def _end_by_optimizer(self) -> None:
        # A compiled graph reports no passes if nothing depends on them.
        is_open = self.is_open or (self.is_traced and not self.depends_on_steps())
        if is_open and not self._is_manual:
            self.end()
            self._was_ended_by_optimizer = True

    def _add_to_averages(self, sign: int) -> None:
        for average in self.evaluator.teachers.averages().values() if self._taken_back else ():
            average.add_share(self.evaluator.net, sign, self._taken_back)

    def after_skipped(self, optimizer: Optimizer) -> None:
        if self._holds_model(optimizer) and self.is_open:
            self._was_skipped = True
            self.drop()

    # State

    def has_state(self) -> bool:
        """Whether any term has a head, a schedule, a share or a moving average."""
        terms = self.evaluator.terms
        has_heads = any(True for _ in terms.parameters()) or any(True for _ in terms.buffers())
        has_shares = self.gradients is not None and bool(self.gradients.shares)
        return (
            has_heads
            or has_shares
            or self.is_scheduled()
            or bool(self.evaluator.teachers.averages())
        )

    def parts_with_state(self) -> dict[str, state.HasState]:
        """The parts that have state to save, apart from the heads and the count."""
        evaluator, shares = self.evaluator, self.gradients.shares if self.gradients else {}
        parts: dict[str, state.HasState] = {f"share:{n}": share for n, share in shares.items()}
        parts |= {
            state.AVERAGE + name: each for name, each in evaluator.teachers.averages().items()
        }
        weighted = [name for name in evaluator.all_names() if name not in shares]
        return parts | {state.WEIGHT + n: evaluator.term(n).saved_weight for n in weighted}

    def load_entries(self, entries: Mapping[str, Tensor]) -> None:
        self.evaluator.teachers.shard()  # The entries may be those of shards.
        state.load_entries(self.parts_with_state(), entries)

    def after_load(self) -> None:
        self.was_loaded = True
        self.drop()
        self._refresh()

    def arguments(self) -> dict[str, Any]:
        """What a pickle holds: the arguments of a front, and its state. `restore` takes that."""
        evaluator = self.evaluator
        return {
            "terms": {name: evaluator.term(name).saved() for name in evaluator.all_names()},
            "teacher": evaluator.teachers.declared(),
            "main_weight": self.main_weight,
            "main_count": self.main_count,
            "measure_gradients": self.measures_all,
            "entries": state.entries_of(self.parts_with_state()),
            "is_manual": self._is_manual,
        }

    @staticmethod
    def written(arguments: Mapping[str, Any]) -> tuple[Any, ...]:
        """The terms and the teacher in `arguments`, and then what this class takes."""
        terms = {name: saved["term"] for name, saved in arguments["terms"].items()}
        keys = ("teacher", "main_weight", "main_count", "measure_gradients")
        return terms, *(arguments[key] for key in keys)

    def restore(self, arguments: Mapping[str, Any]) -> None:
        for name, saved in arguments["terms"].items():
            bound = self.evaluator.term(name)
            bound.training, bound.heads = saved["training"], nn.ModuleDict(saved["heads"])
        state.load_entries(self.parts_with_state(), arguments["entries"])
        self._is_manual = arguments["is_manual"]
        self._refresh()


@torch_private.run_while_tracing
def _prepare_trace(number: str, training: bool) -> None:
    step = graphs.find(Step, number)
    step.is_traced |= training
    step.prepare(training)
