"""`WithAuxLosses`: a model and its terms, as one module that returns the losses."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from typing_extensions import Self

from accessmix import torch_private
from accessmix.capture.collector import Args, Kwargs, opens_a_scope
from accessmix.core.sites import nested
from accessmix.core.sites.tree import Tree
from accessmix.engines import sharding
from accessmix.engines.graphs import raise_when_run
from accessmix.errors import AccessError, check_number
from accessmix.pickling import Pickled, upgrades
from accessmix.training import devices
from accessmix.training.front import Front
from accessmix.training.parallel import mixed_precision, wrappers
from accessmix.training.step import losses
from accessmix.training.step.losses import AuxLosses, PassLosses
from accessmix.training.step.state import SavedState
from accessmix.training.step.step import Step
from accessmix.training.teachers.arguments import Arguments
from accessmix.training.terms.bound_term import BoundTerms
from accessmix.training.terms.config import read_terms
from accessmix.training.terms.evaluator import Evaluator, bind, materialize, predict
from accessmix.training.terms.metrics import MetricTotals
from accessmix.training.terms.term import Batch, Count, Term


class WithAuxLosses(Pickled, torch_private.FollowsConversions, Front):
    """Calls `net`, and returns its output together with the auxiliary losses.

    >>> net = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    >>> model = am.WithAuxLosses(net, {
    ...     "deep": am.Term("1", F.cross_entropy, head=nn.Linear(8, 2), inputs=["target"]),
    ... })
    >>> x, y = torch.ones(3, 4), torch.tensor([0, 1, 0])
    >>> out, losses = model(x, aux_inputs={"target": y})
    >>> losses.combine(F.cross_entropy(out, y)).backward()

    It owns the heads, so give it, and not `net`, to the optimiser and to what wraps or shards.

    Args:
        terms: Name -> a `Term`, a config node with a term's keys, or None for none.
        teacher: A model that terms take inputs from, an `am.Teacher`, or a dict of several. It
            runs in eval mode with no gradient, and is not among `parameters()`.
        main_weight: The weight of the main loss in `losses.combine(main_loss)`.
        main_count: What the main loss is a mean over, written as a term's `count`.
        measure_gradients: Have `gradient_stats()` report every term.
    """

    step: Tensor
    terms: BoundTerms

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
        self.net = net
        self.training = net.training
        main_weight = check_number(main_weight, "main_weight")
        self._bind(read_terms(terms, net), teacher, main_weight, main_count, measure_gradients)

    def _bind(self, terms: Mapping[str, Term], teacher: Any, *options: Any) -> None:
        bound, children = BoundTerms(), torch_private.children(self)
        bind(terms, self.net, bound)
        children["terms"] = bound
        step = self._step = Step(Evaluator(children, "net", bound, teacher), *options)
        buffers = torch_private.own_buffers(self)
        if step.is_scheduled() and "step" not in buffers:
            # DDP broadcasts it with the model's buffers. On the meta device it would have no value.
            device = step.evaluator.device()
            self.register_buffer(
                "step", step.count if device.type == "meta" else step.count.to(device)
            )
        step.count_place = buffers if "step" in buffers else step.count_place
        self.state = SavedState(step)
        self._after_change()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Learn that a module is being sharded, which gives it a class of its own."""
        super().__init_subclass__(**kwargs)
        if sharding.is_sharded_class(cls):
            cls.__call__ = mixed_precision.before_casts(cls.__call__)  # type: ignore[method-assign]

    @torch_private.no_graph_from_here
    def _with_uncast(self, args: Args, kwargs: Kwargs) -> Kwargs:
        """`kwargs`, and once more what must not be cast, where no policy looks."""
        return mixed_precision.with_uncast_inputs(kwargs)

    def _after_change(self) -> None:
        wrappers.check_wrappers_inside(Tree(self.net), self.terms)

    def __setattr__(self, name: str, value: Any) -> None:
        # `nn.Module` would register a teacher as a child, and never ask a property.
        if name == "teacher":
            self._step.evaluator.set_teacher(value)
            self._after_change()
        elif name == "main_weight":
            self._step.set_main_weight(value)
        elif name == "net" and "_step" in vars(self):
            wrappers.check_wrappers_inside(Tree(value), self.terms)
            super().__setattr__(name, value)
            self._step.evaluator.follow_new_model()
            self._after_change()
        elif name == "terms" and "_step" in vars(self) and value is not self.terms:
            raise AccessError("terms can't be replaced. Make a new WithAuxLosses around model.net.")
        else:
            super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        modules = {n: m for n, m in state["_modules"].items() if n not in ("terms", "state")}
        arguments = {
            **state.pop("_step").arguments(),
            "mode_was_chosen": self.terms.mode_was_chosen,
        }
        return {**state, "_modules": modules, "arguments": arguments}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = upgrades["WithAuxLosses"](state)
        arguments = state.pop("arguments")
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._bind(*Step.written(arguments))
        self._step.restore(arguments)
        self.terms.training = self.training
        self.terms.mode_was_chosen = arguments["mode_was_chosen"]

    @contextlib.contextmanager
    def converting(self, function: devices.Conversion, recurse: bool) -> Iterator[None]:
        step = torch_private.own_buffers(self).get("step")
        if recurse:
            self._note_if_sharded()
            self._step.evaluator.follow(function)
        yield
        if step is not None:
            self.step = devices.keeping_values(function)(step)

    def materialize(self, *args: Any, aux_inputs: Batch | None = None, **kwargs: Any) -> Self:
        """Make and size every head from one batch, and leave the model's buffers as they were.

        Call it before you build the optimiser, wrap the model or load a checkpoint.
        """
        materialize(self._step.evaluator, args, kwargs, aux_inputs or {})
        return self

    def predict(self, *args: Any, aux_inputs: Batch | None = None, **kwargs: Any) -> dict[str, Any]:
        """Call the model, and return what each term's head gives, by the term's name."""
        self._note_if_sharded()
        evaluator, given = self._step.evaluator, aux_inputs or {}
        return sharding.with_parameters_of(
            [self], lambda: predict(evaluator, args, kwargs, given)()
        )

    @opens_a_scope
    def forward(
        self, *args: Any, aux_inputs: Batch | None = None, **kwargs: Any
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
    def _forward(self, args: Args, kwargs: Kwargs, given: Batch | None) -> tuple[Any, ...]:
        output, evaluated = self._evaluate(args, kwargs, given)
        return output, evaluated.on_their_meshes()

    @torch_private.no_graph_of_its_own
    def _evaluate(
        self, args: Args, kwargs: Kwargs, given: Batch | None, logs: MetricTotals | None = None
    ) -> tuple[object, PassLosses]:
        step, evaluator, trains = self._step, self._step.evaluator, torch.is_grad_enabled()
        given = {} if given is None else given
        if not isinstance(given, (dict, Mapping)):
            raise AccessError("aux_inputs must be a dict, such as {'target': y}.")
        # In training, a pass without gradients leaves what was given to the pass that trains.
        takes_given = trains or not self.training
        given = mixed_precision.restored(given)
        given = step.with_given(given) if takes_given else {**given, **step.given}
        self._check_settings()
        if trains and (step.depends_on_steps() or step.totals is not None):
            raise_when_run(
                "A WithAuxLosses with a schedule, or another count of its passes, is being "
                "recomputed, at a later step than its forward pass. Checkpoint the blocks of the "
                "model, not the wrapper.",
                only_in_backward=True,
            )
        step.before_pass(trains)
        names = step.names(self.training)
        given = evaluator.selection.with_arguments(names, given, kwargs)
        output, tensors = evaluator.run_pass(
            names, args, kwargs, given, step.watched_gradients(names)
        )
        if takes_given:  # The model's own `forward` may have called `give`.
            given = step.with_given(given)
        first = [] if tensors.records else nested.find(output, ())
        device = first[0].tensor.device if first else torch.device("cpu")
        evaluated = losses.evaluate(
            step, tensors, given, Arguments(args, kwargs), device, totals=logs
        )
        total, parts, main_weight = evaluated.losses
        output, total = wrappers.after_pass(self, self.net, self.terms, (output, total))
        return output, PassLosses(AuxLosses(total, parts, main_weight), *evaluated[1:])

    @torch_private.no_graph_from_here
    def _note_if_sharded(self) -> None:
        if sharding.is_sharded(self):
            self._step.evaluator.teachers.sharded_wrapper = weakref.ref(self)

    @torch_private.no_graph_from_here
    def _check_settings(self) -> None:
        self._note_if_sharded()
        if self._step.is_scheduled() and "step" not in torch_private.own_buffers(self):
            raise AccessError(
                "A schedule was set on a term later, and this model saves no steps. Give one term "
                "a schedule when you make it; am.Schedule() changes no weight."
            )
        is_unmeant = self.net.training or not self.terms.mode_was_chosen
        if torch.is_grad_enabled() and not self.training and is_unmeant:
            self._step.refuse_eval_mode()
