"""One value of a term: one call of one site goes through the head and the loss."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils.checkpoint import checkpoint

from accessmix.engines.checkpoint import AsInForward, require_graph
from accessmix.engines.tensors import is_on_mesh, replicated, whole
from accessmix.errors import AccessError, add_note, reworded
from accessmix.heads import ModelHead
from accessmix.losses import TokenLoss
from accessmix.losses.chunks import LazyLogits, materialized
from accessmix.model import routers
from accessmix.model.routers import RouterCall
from accessmix.training import devices
from accessmix.training.parallel import meshes
from accessmix.training.parallel.shards import MAY_BE_A_SHARD, Shards
from accessmix.training.terms import gates, heads, masking, metrics
from accessmix.training.terms.bound_term import BoundTerm
from accessmix.training.terms.criteria import COUNTED, CountedPositions, Number
from accessmix.training.terms.masking import Basis
from accessmix.training.terms.pairing import Argument, Evaluation
from accessmix.training.terms.through_head import (
    Ending,
    EvaluationContext,
    ending_of,
    site_as_logits,
    through_link,
)

T = TypeVar("T")


class Value(NamedTuple):
    tensor: Any
    count: Number  # type: ignore[assignment]
    """What the value is a mean over, if its loss says."""
    wrong: list[Tensor]
    basis: Callable[[], Basis] | None
    """A function that says what the count was computed from. Compiled code has none."""
    on_mesh: Tensor | None = None
    """A zero on the mesh of the loss's result, if that lay on one."""
    parts: Mapping[str, Tensor] | None = None
    """The numbers that the loss has given for the logs."""
    measure: Callable[[Mapping[str, Any]], dict[str, Tensor]] | None = None
    """A function that applies metrics to what the loss has got."""


def _trains(bound: BoundTerm) -> bool:
    is_probe = bound.term.detach or bound.criterion.moves_bias
    return bound.training and torch.is_grad_enabled() and not is_probe


def _start(bound: BoundTerm, evaluation: Evaluation, around: EvaluationContext) -> Any:
    """The tensor that goes into the head's first link that runs here."""
    tensor, site = evaluation.tensor, evaluation.calls.site
    if around.links[0] > 0:
        return tensor
    # The logits have a graph if the output layer trains, which the result is going to show.
    if _trains(bound) and evaluation.calls.logits is None and isinstance(tensor, Tensor):
        require_graph(
            tensor,
            f"The term {bound.name!r} at {site!r} would train nothing in the model: the tensor has "
            "no graph. It was detached or made under no_grad, or all before it is frozen. Select a "
            "later site, or set detach=True on the term to train only its head.",
        )
    return tensor.detach() if bound.term.detach else tensor


def results_of(bound: BoundTerm, evaluation: Evaluation, around: EvaluationContext) -> list[Any]:
    """The result of each link of the head that runs, for one call of one site."""
    links = bound.links(evaluation.calls.site, around.net)
    results: list[Any] = []
    first = _start(bound, evaluation, around)
    try:
        ending = ending_of(bound, links, first, around)
        _through_head(bound, evaluation, around, links, ending, first, None, False, results)
    except AccessError as error:
        raise AccessError(
            f"The term {bound.name!r} at {evaluation.calls.site!r}: {error.args[0]}"
        ) from None
    except Exception as error:
        add_note(error, f"The head of the term {bound.name!r} raised this.")
        raise
    return results


def value_of(bound: BoundTerm, evaluation: Evaluation, around: EvaluationContext) -> Value:
    """The unweighted loss of one call of one site."""
    term, tensor, site = bound.term, evaluation.tensor, evaluation.calls.site
    where, links = f"The term {bound.name!r} at {site!r}", bound.links(site, around.net)
    recomputes = term.recompute and around.in_step is None and torch.is_grad_enabled()
    # A traced checkpoint returns only tensors, and a metric needs the loss's arguments.
    recomputes = (
        recomputes and isinstance(tensor, Tensor) and not (term.metrics and is_dynamo_compiling())
    )

    first = gates.gated(_start(bound, evaluation, around), around.gates.outside)
    first = first if around.measure is None else around.measure(first)
    hint = "" if around.follow_shards is None else MAY_BE_A_SHARD
    try:
        value = _value(bound, evaluation, around, links, first, recomputes)
    except AccessError as error:
        sources = [e.source for e in evaluation.inputs if e.source]
        partners = ", with " + " and ".join(sources) if sources else ""
        raise AccessError(
            f"{where}{partners}: {error.args[0]}{'' if hint[-40:] in error.args[0] else hint}"
        ) from None
    except Exception as error:
        if hint and type(error) in (RuntimeError, ValueError):  # These are torch's, about shapes.
            shown = f"{where} failed on a tensor of shape {list(tensor.shape)}"
            raise reworded(error, f"{shown}: {str(error).rstrip('.')}.{hint}") from None
        add_note(error, f"{where} raised this, on a tensor of shape {list(tensor.shape)}.")
        raise
    if around.only_counts:
        return value
    result = value.tensor
    on_mesh = (
        torch.zeros_like(result) if isinstance(result, Tensor) and is_on_mesh(result) else None
    )
    number = _as_one_number(result, where, _trains(bound))
    count = value.count
    if bound.criterion.averaging == COUNTED and (isinstance(count, Tensor) or count == 0):
        # Torch's mean over nothing is NaN.
        number = torch.where(torch.as_tensor(devices.moved(count, number.device) != 0), number, 0.0)
    number = meshes.with_plain_gradient(number)
    parts = {
        key: _as_one_number(part, f"{where}, in its part {key!r},", False).detach()
        for key, part in (value.parts or {}).items()
    }
    return Value(number, count, value.wrong, value.basis, on_mesh, parts, value.measure)


def _value(
    bound: BoundTerm,
    evaluation: Evaluation,
    around: EvaluationContext,
    links: list[Any],
    site: Tensor,
    recomputes: bool,
) -> Value:
    shards = around.follow_shards
    ending = ending_of(bound, links, site, around)

    def through_head(
        tensor: Tensor, follower: Shards | None = None
    ) -> tuple[Any, RouterCall | None]:
        return _through_head(bound, evaluation, around, links, ending, tensor, follower, recomputes)

    def compute(tensor: Tensor) -> Value:
        follower = None if shards is None else shards()
        value, routed = through_head(tensor, follower)
        return _through_loss(bound, evaluation, around, value, routed, follower, recomputes)

    if recomputes and ending is None:
        return _recomputed(compute, site, [*links, bound, bound.loss_function()])
    if not recomputes or is_dynamo_compiling():
        return compute(site)
    # The chunks recompute the last layer and the loss by themselves.
    lazy, _ = _checkpoint(through_head, site, [*links, bound])
    return _through_loss(bound, evaluation, around, lazy, None, None, recomputes)


def _through_head(
    bound: BoundTerm,
    evaluation: Evaluation,
    around: EvaluationContext,
    links: list[Any],
    ending: Ending | None,
    value: Any,
    shards: Shards | None,
    recomputes: bool,
    results: list[Any] | None = None,
) -> tuple[Any, RouterCall | None]:
    criterion, routed, (start, stop) = bound.criterion, None, around.links
    on_replica = None if shards is None else shards.on_replica
    if shards is not None:
        shards.start(evaluation.tensor)
    # The user's head or loss may work in place, so it gets a copy of what is read again.
    may_change = stop > start or not criterion.keeps_arguments
    value = _copy_if(value, may_change and (evaluation.calls.is_shared or recomputes))
    value = site_as_logits(bound, evaluation, value, around)
    value = materialized(value) if stop > start else value
    if around.reads_router and evaluation.calls.logits is None:
        only_logits = isinstance(bound.loss_function(), TokenLoss)
        routed = routers.read(around.record, value, around.records, only_logits)
        value = routed.logits
    for index in range(start, stop):
        last = ending if index == len(links) - 1 else None
        inputs = _inputs_of_link(bound, evaluation, around, links[index], index, value)
        value = _copy_if(value, results is not None and index > start)
        through = functools.partial(
            through_link, bound, index, links[index], value, around, on_replica, last, inputs
        )
        value = through() if shards is None else shards.through_link(index, value, through)
        if results is not None:
            results.append(value)
    has_layers = len(links) > 0 or evaluation.calls.logits is not None
    return gates.gated(value, around.gates.inside) if has_layers else value, routed


def _inputs_of_link(
    bound: BoundTerm,
    evaluation: Evaluation,
    around: EvaluationContext,
    link: Any,
    index: int,
    site: Any,
) -> list[Any]:
    stage, first = bound.stage_at(index)
    inputs = []
    for offset, entry in enumerate(stage.inputs):
        argument = evaluation.inputs[first + offset]
        value = gates.gated(materialized(argument.value), around.gates.outside)
        if entry.shift and value is not None:
            value = masking.shifted(value, entry.shift, site, around.place)
        else:
            value = _copy_if(value, argument.is_shared or bound.term.recompute)
        inputs.append(value if argument.is_given else heads.fitted_to(link, value))
    return inputs


def _through_loss(
    bound: BoundTerm,
    evaluation: Evaluation,
    around: EvaluationContext,
    value: Any,
    routed: RouterCall | None,
    shards: Shards | None,
    recomputes: bool,
) -> Value:
    term, criterion, loss = bound.term, bound.criterion, bound.loss_function()
    outside = around.gates.outside
    on_replica = None if shards is None else shards.on_replica
    arguments, sources = [value], evaluation.inputs[: len(term.loss_sources())]
    for each in sources:
        is_read_again = (each.is_shared or recomputes) and not criterion.keeps_arguments
        argument = _copy_if(gates.gated(each.value, outside), is_read_again)
        arguments.append(_beside(value, argument, each, loss))
    if not criterion.takes_lazy_logits:
        arguments = [materialized(each) for each in arguments]
    value = arguments[0]
    further = [arguments[i + 1] for i, each in enumerate(sources) if each.is_shard]
    if shards is not None and (loss is None or criterion.follows_masks):
        shards.refuse_any(further)

    at, wrong, basis = CountedPositions(), [], None
    count: Number = 0
    if criterion.follows_masks or criterion.averaging == COUNTED:
        if not isinstance(value, (Tensor, LazyLogits)):
            raise AccessError(f"its head must return a tensor, not a {type(value).__name__}.")
        if criterion.target_decides and value.dim() > 2 and _are_logits(bound, evaluation, around):
            raise AccessError(
                "torch's loss takes the classes from dimension 1, but a language model's logits "
                "have them last. Use am.losses.DeepSupervision() for labels, or SoftTargets()."
            )
        shape, place, inputs = value.shape, around.place, arguments[1 : len(term.inputs) + 1]
        found = masking.read_masks(term, criterion, loss, shape, arguments[1:], place, value)
        at, wrong = CountedPositions(*found.at[:-2], routed, around.in_step), found.wrong
        count = criterion.count(loss, shape, inputs, at)
        if not is_dynamo_compiling():
            given = [each.value for each in sources]
            basis = lambda: masking.basis_of(term, criterion, loss, shape, given, place, found)  # noqa: E731
    own, measure = tuple(arguments[: len(term.inputs) + 1]), None
    parts: Any = None
    if term.metrics:
        measured = [_copy_if(each, not criterion.keeps_arguments) for each in own]
        measure = functools.partial(metrics.measure, criterion, measured, at)
    if loss is not None and (criterion.counts_scores or not around.only_counts):
        gate = devices.moved(outside, devices.device_of(value))

        def call_loss(*args: object) -> object:
            if not term.keywords:
                return gates.call(loss, args, gate)
            return gates.call(loss, args[:1], gate, dict(zip(term.keywords, args[1:], strict=True)))

        def run(*plain: object) -> object:
            return criterion.value(loss, call_loss, criterion.aligned(plain, at), at)

        has_classes_last = criterion.takes_lazy_logits and at.dim in (-1, value.dim() - 1)
        if not has_classes_last:
            own = tuple([materialized(each) for each in own])
        stays_sharded = has_classes_last and criterion.takes_sharded_classes
        call = functools.partial(meshes.call, loss, own, run, on_replica, stays_sharded)
        value = call() if shards is None else shards.through_last("its loss", value, further, call)
        value, count = (value[0], whole(value[1])) if criterion.counts_scores else (value, count)
        if isinstance(value, Mapping) and value:
            parts = {str(key): part for key, part in value.items()}
            for key in [each for each in parts if each in term.metrics]:
                raise AccessError(
                    f"{key!r} names both a part of its loss and a metric. Rename one."
                )
            numbers = [_as_one_number(p, f"its part {k!r}", False) for k, p in parts.items()]
            value = sum(numbers[1:], numbers[0])
    if isinstance(value, Tensor) and is_on_mesh(value) and value.numel() == 1:
        value = replicated(whole(value), like=value)
    return Value(value, count, wrong, basis, None, parts, measure)


def _are_logits(bound: BoundTerm, evaluation: Evaluation, around: EvaluationContext) -> bool:
    """Whether the loss gets a language model's logits."""
    if not bound.chain:
        calls = evaluation.calls
        return calls.logits is not None or calls.site in around.survey.output_layers
    last = bound.chain[-1]
    return isinstance(last, ModelHead) or (
        isinstance(last, tuple) and ".".join(last) in around.survey.output_layers
    )


def _beside(first: object, value: object, argument: Argument, loss: object) -> object:
    """`value` on the device of the loss's first argument.

    The user's own loss may want what it is given on the CPU, as lengths often have to be.
    """
    device = devices.device_of(first)
    if isinstance(value, (Tensor, LazyLogits)) and value.device == device:
        return value
    if isinstance(value, LazyLogits):
        return value.then(lambda logits: devices.moved(logits, device))
    may_stay = argument.is_given and not meshes.needs_plain_tensors(loss)
    return devices.moved(value, device, only_from_accelerators=may_stay)


def _checkpoint(function: Callable[[Tensor], T], site: Tensor, parts: list[Any]) -> T:
    contexts = (contextlib.nullcontext(), AsInForward(parts))
    return checkpoint(function, site, use_reentrant=False, context_fn=lambda: contexts)  # type: ignore[no-any-return]


def _recomputed(compute: Callable[[Tensor], Value], first: Tensor, parts: list[Any]) -> Value:
    if not is_dynamo_compiling():
        return _checkpoint(compute, first, parts)

    def as_tensors(site: Tensor) -> tuple[object, ...]:  # A traced checkpoint returns nothing else.
        value = compute(site)
        wrong = torch.stack([*value.wrong, torch.zeros((), dtype=torch.bool, device=site.device)])
        logged = {key: part.detach().clone() for key, part in (value.parts or {}).items()}
        return value.tensor, devices.vector([value.count], site.device)[0], wrong, logged

    results: Any = checkpoint(as_tensors, first, use_reentrant=False)
    tensor, count, wrong, parts = results
    return Value(tensor, count, [wrong.any()] if len(wrong) > 1 else [], None, None, parts)


def _copy_if(value: Any, is_read_again: bool) -> Any:
    return value.clone() if is_read_again and isinstance(value, Tensor) else value


def _as_one_number(value: object, where: str, must_train: bool) -> Tensor:
    if not isinstance(value, Tensor) or value.numel() != 1:
        got = f"shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
        raise AccessError(
            f"{where} must give a tensor of one number, but gave {got}. "
            "Give it a loss that reduces, such as torch.mean."
        )
    if must_train and not value.requires_grad:
        raise AccessError(
            f"{where} would train nothing: its head or loss returns a value with no graph. "
            "Remove the detach, item or argmax from it."
        )
    return whole(value).reshape(()).to(torch.promote_types(value.dtype, torch.float32))
