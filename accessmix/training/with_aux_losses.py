"""`WithAuxLosses`: a model and its terms, as one module that returns the losses."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from typing_extensions import Self

from accessmix.collector import Args, Kwargs, opens_a_scope
from accessmix.core.compat import data_parallel, torch_private
from accessmix.core.compat.module_classes import is_class_of_fully_shard, is_fully_sharded
from accessmix.core.compat.operators import lasting_copy, raise_when_run
from accessmix.core.sites import nested
from accessmix.core.sites.tree import Tree
from accessmix.errors import AccessError, check_count, check_number, warn
from accessmix.training import conversion, mixed_precision, sizing, synchronised
from accessmix.training.bound_term import BoundTerms
from accessmix.training.controls import Controls
from accessmix.training.evaluator import AuxLosses, Evaluated, Evaluator, bind
from accessmix.training.saved_state import SavedState
from accessmix.training.term import Count, Given
from accessmix.training.term_config import read_terms


class WithAuxLosses(torch_private.FollowsConversions, Controls):
    """Calls `net`, and returns its output together with the auxiliary losses.

    >>> net = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    >>> model = am.WithAuxLosses(net, {
    ...     "deep": am.Term("1", F.cross_entropy, head=nn.Linear(8, 2), inputs=["target"]),
    ... })
    >>> x, y = torch.ones(3, 4), torch.tensor([0, 1, 0])
    >>> out, aux = model(x, aux_inputs={"target": y})
    >>> aux.combine(F.cross_entropy(out, y)).backward()

    It owns the heads, so give it, and not `net`, to the optimiser, DDP and FSDP.

    Args:
        terms: Name -> a `Term`, a config node with a term's keys, or None for none.
        teacher: A model that terms take inputs from, an `am.Teacher`, or a dict of several. It
            runs in eval mode with no gradient, and is not among `parameters()`.
        main_weight: The weight of the main loss in `aux.combine(main_loss)`.
        main_count: What the main loss is a mean over, written as a term's `count`.
        measure_gradients: Have `gradient_stats()` report every term.
    """

    step: Tensor
    _mode_was_chosen = False  # Until `train()` or `eval()` is called, the mode is the model's.
    _counts_calls = True  # If not, `after_optimizer_step` counts the steps.

    def __init__(
        self,
        net: nn.Module,
        terms: Mapping[str, Any] | None,
        *,
        teacher: Any = None,
        main_weight: float = 1.0,
        main_count: Count | None = None,
        measure_gradients: bool = False,
    ) -> None:
        super().__init__()
        bound = BoundTerms()
        bind(read_terms(terms), net, bound)
        self.net = net
        self.terms = bound
        self.training = net.training
        place, main_weight = torch_private.children(self), check_number(main_weight, "main_weight")
        self._evaluator = Evaluator(
            place, "net", bound, teacher, main_weight, main_count, measure_gradients
        )
        if self._evaluator.is_scheduled():
            # DDP broadcasts it with the model's buffers. On the meta device it would have no value.
            device = self._evaluator.device()
            device = torch.device("cpu") if device.type == "meta" else device
            self.register_buffer("step", torch.zeros((), dtype=torch.int64, device=device))
        self._after_change()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """`fully_shard` gives a module a class of its own, and so makes itself known here."""
        super().__init_subclass__(**kwargs)
        if is_class_of_fully_shard(cls):
            cls.__call__ = mixed_precision.before_fsdp(cls.__call__)  # type: ignore[method-assign]

    @torch_private.no_graph_from_here
    def _with_uncast(self, args: Args, kwargs: Kwargs) -> Kwargs:
        """`kwargs`, and once more what FSDP must not cast, where it doesn't look."""
        return mixed_precision.with_uncast_inputs(kwargs)

    def _after_change(self) -> None:
        self._evaluator.share_registry()
        torch_private.children(self).pop("state", None)
        if parts := self._evaluator.parts_with_state():
            self.state = SavedState(parts)
        synchronised.check_wrappers_inside(Tree(self.net), self.terms)

    @property
    def teacher(self) -> nn.Module | dict[str, nn.Module] | None:
        return self._evaluator.teachers.models()

    @property
    def main_weight(self) -> float | Tensor:
        return self._evaluator.main_weight

    def __setattr__(self, name: str, value: Any) -> None:
        """`nn.Module` would register a teacher as a child, and never ask a property."""
        if name == "teacher":
            self._evaluator.set_teacher(value)
            self._after_change()
        elif name == "main_weight":
            is_tensor = isinstance(value, Tensor)
            self._evaluator.main_weight = value if is_tensor else check_number(value, name)
        elif name == "net" and "_evaluator" in vars(self):
            synchronised.check_wrappers_inside(Tree(value), self.terms)
            super().__setattr__(name, value)
            self._after_change()
        elif name == "terms" and "_evaluator" in vars(self):
            raise AccessError("terms can't be replaced. Make a new WithAuxLosses around model.net.")
        else:
            super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if "_evaluator" not in state:  # It was pickled in format 1; see `accessmix.legacy`.
            state["_in_training"].upgrade(self)
        elif "selection" not in vars(self._evaluator):  # It was pickled in format 2.
            old, place = vars(self._evaluator), torch_private.children(self)
            teacher = old["_teacher_place"]["teacher"]
            self._evaluator = Evaluator(place, "net", self.terms, teacher, old["main_weight"])
        self._evaluator.share_registry()

    def train(self, mode: bool = True) -> Self:
        self._mode_was_chosen = True
        return super().train(mode)

    @contextlib.contextmanager
    def converting(self, function: conversion.Conversion, recurse: bool) -> Iterator[None]:
        step = torch_private.own_buffers(self).get("step")
        if recurse:
            self._evaluator.follow(function)
        yield
        if step is not None:
            self.step = conversion.keeping_values(function)(step)

    def set_step(self, step: int) -> None:
        """Set the step that schedules see next. Each call in training mode adds one to it."""
        step = check_count(step, "step")
        if self._evaluator.is_scheduled():
            self.step = torch.full_like(self._current_step(), step)
            self._evaluator.note_step(self.step)

    def after_optimizer_step(self) -> None:
        """Move the teachers' averages, adjust the shares, and start the next global batch."""
        step = self._current_step() if self._evaluator.is_scheduled() else None
        if step is not None and not self._counts_calls:
            step = self.step = step + 1
        self._evaluator.after_optimizer_step(None if step is None else (step - 1).clamp(min=0))
        self._evaluator.note_step(step)

    def _current_step(self) -> Tensor:
        if "step" not in torch_private.own_buffers(self):
            raise AccessError(
                "A schedule was set on a term later, and this model has counted no steps. Give "
                "one term a schedule when you make it; am.Schedule() changes no weight."
            )
        return self.step

    def materialize(self, *args: Any, aux_inputs: Given | None = None, **kwargs: Any) -> Self:
        """Make and size every head from one batch, and leave the model's buffers as they were.

        Call it before you build the optimiser, wrap the model or load a checkpoint.
        """
        sizing.materialize(self._evaluator, args, kwargs, aux_inputs or {})
        return self

    @opens_a_scope
    def forward(
        self, *args: Any, aux_inputs: Given | None = None, **kwargs: Any
    ) -> tuple[Any, AuxLosses]:
        if not is_dynamo_compiling():
            return self._forward(args, kwargs, aux_inputs)
        try:
            return self._forward(args, kwargs, aux_inputs)
        except AccessError as error:
            raise_when_run(error.args[0])
            return None, self._stand_in()

    def _stand_in(self) -> Any:
        """What a graph that is going to raise has in the place of the losses."""
        return AuxLosses(torch.zeros(()), {}, 1.0)

    @torch_private.no_graph_of_its_own
    def _forward(self, args: Args, kwargs: Kwargs, given: Given | None) -> tuple[Any, ...]:
        output, evaluated = self._evaluate(args, kwargs, given)
        return output, evaluated.on_their_meshes()

    @torch_private.no_graph_of_its_own
    def _evaluate(
        self, args: Args, kwargs: Kwargs, given: Given | None, needs_sizes: bool = False
    ) -> tuple[object, Evaluated]:
        evaluator = self._evaluator
        self._check_mode()
        given = {} if given is None else given
        if not isinstance(given, (dict, Mapping)):
            raise AccessError("aux_inputs must be a dict, such as {'target': y}.")
        given = mixed_precision.restored(given)
        if is_fully_sharded(self):
            evaluator.teachers.in_sharded_wrapper = True
        step = self._current_step() if evaluator.is_scheduled() else None
        if not is_dynamo_compiling():
            evaluator.note_step(step)
        names = evaluator.names(self.training)
        given = evaluator.selection.with_arguments(names, given, kwargs)
        output, tensors = evaluator.run_pass(names, args, kwargs, given)
        if torch.is_grad_enabled():
            evaluator.remind(schedules_wait=self.training and not self._counts_calls)
        if (step is not None and self.training) or evaluator.counts_passes():
            raise_when_run(
                "A WithAuxLosses with a schedule, or another count of its passes, is being "
                "recomputed, at a later step than its forward pass. Checkpoint the blocks of the "
                "model, not the wrapper.",
                only_in_backward=True,
            )
        first = [] if tensors.records else nested.find(output, ())
        device = first[0].tensor.device if first else None
        evaluated = evaluator.evaluate(tensors, given, step, device, needs_sizes=needs_sizes)
        total, parts, main_weight = evaluated.losses
        if step is not None and self.training and self._counts_calls:
            # Backward may still need the old step, and a CUDA graph's next run reuses its outputs.
            self.step = lasting_copy(step + 1) if is_dynamo_compiling() else step + 1
        if torch_private.inside_ddp() or synchronised.is_replicated(self):
            output, total = data_parallel.join((output, total))
        elif not is_dynamo_compiling():
            synchronised.check_after_pass(self.net, self.terms)
            if synchronised.is_under_zero(self.net):  # It may scale the gradient at both of them.
                output, total = data_parallel.join((output, total))
        return output, Evaluated(AuxLosses(total, parts, main_weight), *evaluated[1:])

    @torch_private.no_graph_from_here
    def _check_mode(self) -> None:
        if self.training or not torch.is_grad_enabled():
            return
        if self.net.training or not self._mode_was_chosen:
            evaluator = self._evaluator
            if evaluator.is_scheduled() or evaluator.names(True) != evaluator.names(False):
                _warn_of_eval_mode()


@torch_private.run_while_tracing
def _warn_of_eval_mode() -> None:
    warn(
        "WithAuxLosses runs with gradients but is in eval mode, which it takes from the model that "
        "it is built on. So training_only terms are left out, and schedules stand still. "
        "Call .train() on it, or .eval() if you mean that."
    )
