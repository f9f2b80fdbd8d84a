"""`WithAuxLosses`: a model and its terms, as one module that returns the losses."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from accessmix.collect import Collector, Found, opens_a_scope
from accessmix.core import nested, sharding, torch_private
from accessmix.core.compile import refuse
from accessmix.core.scope import paused
from accessmix.core.selectors import Selector
from accessmix.core.tree import Tree
from accessmix.errors import AccessError, check_count, check_number
from accessmix.losses.bound_term import BoundTerm
from accessmix.losses.teacher import consult, own_arguments, put_in_eval
from accessmix.losses.term import SITE, TEACHER, Term, read_terms
from accessmix.untouched import untouched


class AuxLosses(NamedTuple):
    """The auxiliary losses of one call."""

    total: Tensor
    """The weighted sum of the terms, with its graph."""
    parts: dict[str, Tensor]
    """Each term's value, unweighted and detached."""
    main_weight: float | Tensor
    """The weight that the main loss is meant to have."""

    def combine(self, main_loss: Tensor) -> Tensor:
        """The loss to train on: `main_weight * main_loss + total`."""
        return self.main_weight * main_loss + self.total


class _Pass:
    """The terms of one mode, training or eval, and what collects their tensors."""

    def __init__(self, terms: dict[str, Term], owner: nn.Module, teacher: nn.Module | None) -> None:
        self.names = list(terms)
        self.paired: list[int] = []  # The selectors whose sites are paired with the teacher's.
        own: list[Selector] = []
        taught: list[Selector] = []
        for name, term in terms.items():
            if any(entry.source == TEACHER for entry in term._inputs):
                self.paired += range(len(own), len(own) + len(term._selectors))
            own += term._selectors
            for entry in term._inputs:
                if entry.source == TEACHER and teacher is None:
                    raise AccessError(
                        f"The term {name!r} takes {entry.selectors[0].text!r} from a teacher. "
                        "Pass teacher= to WithAuxLosses."
                    )
                (own if entry.source == SITE else taught).extend(entry.selectors)
        self.net = Collector(torch_private.children(owner), "net", own)
        self.teacher = None
        if teacher is not None and taught:
            self.teacher = Collector({TEACHER: teacher}, TEACHER, taught, detach=True)

    @torch_private.no_graph_from_here
    def pairs_once(self, own: list[Found]) -> bool:
        return all([len(calls) == 1 for index in self.paired for calls in own[index].values()])


class WithAuxLosses(torch_private.FollowsConversions):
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
        teacher: A model that terms take inputs from. It gets the same arguments as `net`, runs in
            eval mode with no gradient, and is in neither `parameters()` nor `state_dict()`.
        main_weight: The weight of the main loss in `aux.combine(main_loss)`.
    """

    step: Tensor

    def __init__(
        self,
        net: nn.Module,
        terms: Mapping[str, Any] | None,
        *,
        teacher: nn.Module | None = None,
        main_weight: float = 1.0,
    ) -> None:
        super().__init__()
        read = read_terms(terms)
        self.main_weight = check_number(main_weight, "main_weight")
        tree = Tree(net)
        if teacher is not None and Tree(teacher).root is tree.root:
            raise AccessError(
                "The teacher is the model itself. To learn from one of the model's own sites, "
                "use the input {'site': selector, 'detach': True}."
            )
        self.net = net
        self._in_training = _Pass(read, self, teacher)
        self._in_eval = _Pass({n: t for n, t in read.items() if not t.training_only}, self, teacher)
        self.training = net.training
        self.terms = nn.Module()
        for name, term in read.items():
            # Not `add_module`, which refuses names such as "type" and "train".
            torch_private.children(self.terms)[name] = BoundTerm(name, term, net)
        self.terms.training = net.training
        self._teachers = [] if teacher is None else [teacher]  # A list doesn't register it.
        if teacher is not None:
            put_in_eval(teacher, net)
        self._is_scheduled = any(term.schedule is not None for term in read.values())
        if self._is_scheduled:
            self.register_buffer("step", torch.zeros((), dtype=torch.int64))
        self._check_main_weight(dict.fromkeys(read, 1))
        tree.modules()
        if "DistributedDataParallel" in tree.met:
            self._refuse_unsynchronised_heads("DistributedDataParallel")

    @property
    def teacher(self) -> nn.Module | None:
        return self._teachers[0] if self._teachers else None

    def on_convert(self, function: Callable[[Tensor], Tensor]) -> None:
        templates = [t for name in self._in_training.names for t in self._term(name).templates]
        for module in (*self._teachers, *templates):
            torch_private.convert(module, function)

    def set_step(self, step: int) -> None:
        """Set the step that schedules see next. Each call in training mode adds one to it."""
        step = check_count(step, "step")
        if self._is_scheduled:
            self.step = torch.full_like(self.step, step)

    def materialize(
        self, *args: Any, aux_inputs: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> WithAuxLosses:
        """Make and size every head from one batch, and leave the model's buffers as they were.

        Call it before you build the optimiser, wrap the model or load a checkpoint.
        """
        with torch.no_grad(), paused():
            with untouched(self.net, random_state=True):
                _, own, taught = self._collect(self._in_training, args, kwargs)
            with untouched(self.net, random_state=False):  # A head may be part of it.
                for name in self._in_training.names:
                    self._term(name).size_heads(self.net, own, taught, aux_inputs or {})
        return self

    @opens_a_scope
    def forward(
        self, *args: Any, aux_inputs: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> tuple[Any, AuxLosses]:
        if not is_dynamo_compiling():
            return self._forward(args, kwargs, aux_inputs)
        try:
            return self._forward(args, kwargs, aux_inputs)
        except AccessError as error:
            refuse(error.args[0])
            return None, AuxLosses(torch.zeros(()), {}, 1.0)

    @torch_private.no_graph_of_its_own
    def _forward(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], given: Mapping[str, Any] | None
    ) -> tuple[Any, AuxLosses]:
        current = self._in_training if self.training else self._in_eval
        output, own, taught = self._collect(current, args, kwargs)
        total, parts, main_weight = self._weigh(
            current, own, taught, {} if given is None else given
        )
        if total is None:
            tensors = nested.find(output, ())
            total = torch.zeros((), device=tensors[0][2].device if tensors else None)
        if torch_private.inside_ddp():
            output, total = sharding.join((output, total))
        elif not is_dynamo_compiling() and torch_private.is_fsdp_root(self.net):
            self._refuse_unsynchronised_heads("fully_shard")
        return output, AuxLosses(total, parts, main_weight)

    @torch_private.no_graph_of_its_own
    def _collect(
        self, current: _Pass, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, list[Found], list[Found]]:
        call = None if current.teacher is None else own_arguments((args, kwargs))
        output, _, own = current.net(args, kwargs)
        if current.teacher is None or call is None:
            return output, own, []
        # Where a site is called again and again, the teacher's last call of it can't be foreseen.
        return output, own, consult(current.teacher, call, stop=current.pairs_once(own))

    def _term(self, name: str) -> BoundTerm:
        term = torch_private.children(self.terms)[name]
        assert isinstance(term, BoundTerm)
        return term

    def _weigh(
        self, current: _Pass, own: list[Found], taught: list[Found], given: Mapping[str, Any]
    ) -> tuple[Tensor | None, dict[str, Tensor], float | Tensor]:
        if not isinstance(given, (dict, Mapping)):
            raise AccessError("aux_inputs must be a dict, such as {'target': y}.")
        if self._is_scheduled and self.training:
            refuse(
                "A WithAuxLosses with a schedule is being recomputed, at a later step than its "
                "forward pass. Checkpoint the blocks of the model, not the wrapper.",
                only_in_backward=True,
            )
        total: Tensor | None = None
        main_weight: float | Tensor = self.main_weight
        parts, counts = {}, {}
        for name in current.names:
            bound = self._term(name)
            term = bound.term
            value, counts[name] = bound.value(self.net, own, taught, given)
            parts[name] = value.detach()
            weight = (
                term.weight if term.schedule is None else term.weight * term.schedule(self.step)
            )
            total = weight * value if total is None else total + weight * value
            if term.takes_from_main:
                main_weight = main_weight - weight * counts[name]
        self._check_main_weight(counts)
        if self._is_scheduled and self.training:
            self.step = self.step + 1  # Not in place: backward may still need the old one.
        return total, parts, main_weight

    def _check_main_weight(self, counts: dict[str, int]) -> None:
        terms = {name: self._term(name).term for name in counts}
        taken = {n: t.weight * counts[n] for n, t in terms.items() if t.takes_from_main}
        if taken and sum(taken.values()) >= self.main_weight:
            raise AccessError(
                f"The terms {list(taken)} take their weights from the main loss and leave it none. "
                "Lower them until their sum is below main_weight, which is 1 unless you set it."
            )

    def _refuse_unsynchronised_heads(self, wrapper: str) -> None:
        for name, parameter in self.terms.named_parameters():
            if parameter.requires_grad and not hasattr(parameter, "placements"):
                raise AccessError(
                    f"The model is under {wrapper} but {'terms.' + name!r} is not, so the ranks' "
                    f"heads would drift apart. Apply {wrapper} to the WithAuxLosses module."
                )
