"""One value of a term: one call of one site goes through the head and the loss."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.utils.checkpoint import checkpoint

from accessmix import torch_private
from accessmix.core.taps import TensorRecord
from accessmix.engines.checkpoint import require_graph
from accessmix.engines.tensors import is_on_mesh, replicated, whole
from accessmix.errors import AccessError, add_note, reworded
from accessmix.heads import ModelHead
from accessmix.losses import TokenLoss
from accessmix.model import routers
from accessmix.model.survey import Survey
from accessmix.training import devices
from accessmix.training.parallel import meshes
from accessmix.training.parallel.shards import MAY_BE_A_SHARD, Shards
from accessmix.training.teachers.teachers import Teachers
from accessmix.training.terms import gates, heads, masking
from accessmix.training.terms.bound_term import BoundTerm
from accessmix.training.terms.criteria import COUNTED, CountedPositions, Number
from accessmix.training.terms.gates import Gate, Gates
from accessmix.training.terms.masking import Basis, Place
from accessmix.training.terms.pairing import Argument, Evaluation


class EvaluationContext(NamedTuple):
    """What one evaluation needs to know of the pass and the step."""

    net: nn.Module
    survey: Survey
    teachers: Teachers
    record: TensorRecord
    records: list[TensorRecord]
    place: Place
    ways_to_mask: tuple[tuple[str, ...], ...]
    """How each layer of each part of the head takes a mask; see `heads.way_to_mask`."""
    gates: Gates = Gates()
    measure: Callable[[Tensor], Tensor] | None = None
    """A function that returns a copy of the site whose gradient is measured."""
    in_step: Callable[[Tensor], Tensor] | None = None
    """A function that adds assignments up over the step. A loss that has it must not run twice."""
    follow_shards: Callable[[], Shards | None] | None = None
    """A function that makes a follower of the site's shards, under tensor parallelism."""
    only_counts: bool = False


class Value(NamedTuple):
    tensor: Any
    count: Number  # type: ignore[assignment]
    """What the value is a mean over, if its loss says."""
    wrong: list[Tensor]
    basis: Callable[[], Basis] | None
    """A function that says what the count was computed from. Compiled code has none."""
    on_mesh: Tensor | None = None
    """A zero on the mesh of the loss's result, if that lay on one."""


def value_of(bound: BoundTerm, evaluation: Evaluation, around: EvaluationContext) -> Value:
    """The unweighted loss of one call of one site."""
    term, tensor, site = bound.term, evaluation.tensor, evaluation.calls.site
    where, links = f"The term {bound.name!r} at {site!r}", bound.links(site, around.net)
    must_train = bound.training and torch.is_grad_enabled() and not term.detach
    if must_train:
        require_graph(
            tensor,
            f"{where} would train nothing in the model: the tensor has no graph. It was "
            "detached or made under no_grad, or all before it is frozen. Select a later site, "
            "or set detach=True on the term to train only its head.",
        )
    recomputes = term.recompute and around.in_step is None and torch.is_grad_enabled()

    def compute(first: object) -> Value:
        return _computed(bound, evaluation, around, links, first, recomputes)

    first: Any = _gated(tensor.detach() if term.detach else tensor, around.gates.outside)
    first = first if around.measure is None else around.measure(first)
    hint = "" if around.follow_shards is None else MAY_BE_A_SHARD
    try:
        value = _recomputed(compute, first, [*links, bound]) if recomputes else compute(first)
    except AccessError as error:
        sources = [each.source for each in evaluation.inputs]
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
    number = _as_one_number(result, where, must_train)
    count = value.count
    if bound.criterion.averaging == COUNTED and (isinstance(count, Tensor) or count == 0):
        # Torch's mean over nothing is NaN.
        number = torch.where(torch.as_tensor(devices.moved(count, number.device) != 0), number, 0.0)
    number = meshes.with_plain_gradient(number)
    return Value(number, count, value.wrong, value.basis, on_mesh)


def _computed(
    bound: BoundTerm,
    evaluation: Evaluation,
    around: EvaluationContext,
    links: list[Any],
    value: Any,
    recomputes: bool,
) -> Value:
    term, criterion, loss = bound.term, bound.criterion, bound.loss_function()
    inside, outside = around.gates
    shards = None if around.follow_shards is None else around.follow_shards()
    on_replica = None if shards is None else shards.on_replica
    if shards is not None:
        shards.start(evaluation.tensor)

    # The user's head or loss may work in place, so it gets a copy of what is read again.
    may_change = len(links) > 0 or not criterion.keeps_arguments
    value = _copy_if(value, may_change and (evaluation.calls.is_shared or recomputes))
    if (language_model := around.survey.output_layers.get(evaluation.calls.site)) is not None:
        value = heads.final_logits(language_model, around.net, value)
    routed = None
    if criterion.reads_router and not links:
        routed = routers.read(around.record, value, around.records, isinstance(loss, TokenLoss))
        value = routed.logits
    for index, link in enumerate(links):
        through = functools.partial(_through_link, bound, index, link, value, around, on_replica)
        value = through() if shards is None else shards.through_link(index, value, through)
    value = _gated(value, inside) if links else value
    arguments = [value]
    for each in evaluation.inputs:
        is_read_again = (each.is_shared or recomputes) and not criterion.keeps_arguments
        argument = _copy_if(_gated(each.value, outside), is_read_again)
        arguments.append(_beside(value, argument, each, loss))
    further = [arguments[i + 1] for i, each in enumerate(evaluation.inputs) if each.is_shard]
    if shards is not None and (loss is None or criterion.follows_masks):
        shards.refuse_any(further)

    at, wrong, basis = CountedPositions(), [], None
    count: Number = 0
    if criterion.follows_masks or criterion.averaging == COUNTED:
        if not isinstance(value, Tensor):
            raise AccessError(f"its head must return a tensor, not a {type(value).__name__}.")
        shape, place, inputs = value.shape, around.place, arguments[1 : len(term.inputs) + 1]
        found = masking.read_masks(term, criterion, loss, shape, arguments[1:], place, value)
        at, wrong = CountedPositions(*found.at[:-2], routed, around.in_step), found.wrong
        count = criterion.count(loss, shape, inputs, at)
        if not is_dynamo_compiling():
            given = [each.value for each in evaluation.inputs]
            basis = lambda: masking.basis_of(term, criterion, loss, shape, given, place, found)  # noqa: E731
    if loss is not None and (criterion.counts_scores or not around.only_counts):
        gate = devices.moved(outside, devices.device_of(value))

        def run(*plain: object) -> object:
            return criterion.value(loss, lambda *args: gates.call(loss, args, gate), plain, at)

        own = tuple(arguments[: len(term.inputs) + 1])
        call = functools.partial(meshes.call, loss, own, run, on_replica)
        value = call() if shards is None else shards.through_last("its loss", value, further, call)
        value, count = (value[0], whole(value[1])) if criterion.counts_scores else (value, count)
    if isinstance(value, Tensor) and is_on_mesh(value) and value.numel() == 1:
        value = replicated(whole(value), like=value)
    return Value(value, count, wrong, basis)


def _through_link(
    bound: BoundTerm,
    index: int,
    link: Any,
    value: Any,
    around: EvaluationContext,
    on_replica: meshes.OnReplica | None,
) -> Any:
    """Run one part of the head."""

    def call(module: nn.Module, tensor: object, **masks: Tensor) -> Any:
        tensor = heads.fitted_to(module, tensor)
        gate = devices.moved(around.gates.outside, devices.device_of(tensor))
        return meshes.call(
            module, (tensor,), lambda *plain: gates.call(module, plain, gate, masks), on_replica
        )

    survey, place = around.survey, around.place
    path, is_last = bound.chain[index], index == len(bound.chain) - 1
    if isinstance(link, str):
        return around.teachers.run_as_head(link, value, is_last)
    if isinstance(link, ModelHead):
        path, way = survey.language_models[around.record.route.path]
        return way.from_last_block(heads.module_at(around.net, path), value, call)
    if is_last and isinstance(path, tuple) and ".".join(path) in survey.output_layers:
        path, way = survey.output_layers[".".join(path)]
        return way.through_output_layer(heads.module_at(around.net, path), value, call)
    if not any(around.ways_to_mask[index]):
        return call(link, value)
    for position, stage in enumerate(heads.layers_of(link)):
        way_to_mask = around.ways_to_mask[index][position]
        masks = heads.masks_for(stage, way_to_mask, value, place.tokens, place.axes)
        value = call(stage, value, **masks)
    return value


def _gated(value: object, gate: Gate) -> object:
    if gate is None:
        return value
    return gates.gated(value, devices.moved(gate, devices.device_of(value)))


def _beside(first: object, value: object, argument: Argument, loss: object) -> object:
    """`value` on the device of the loss's first argument.

    The user's own loss may want what it is given on the CPU, as lengths often have to be.
    """
    device = devices.device_of(first)
    if isinstance(value, Tensor) and value.device == device:
        return value
    may_stay = argument.is_given and not meshes.needs_plain_tensors(loss)
    return devices.moved(value, device, only_from_accelerators=may_stay)


def _recomputed(compute: Callable[[object], Value], first: Tensor, parts: list[Any]) -> Value:
    if not is_dynamo_compiling():
        contexts = (contextlib.nullcontext(), _OnCopiesOfBuffers(parts))
        return checkpoint(compute, first, use_reentrant=False, context_fn=lambda: contexts)  # type: ignore[no-any-return]

    def as_tensors(site: Tensor) -> tuple[object, ...]:  # A traced checkpoint returns nothing else.
        value = compute(site)
        wrong = torch.stack([*value.wrong, torch.zeros((), dtype=torch.bool, device=site.device)])
        return value.tensor, devices.vector([value.count], site.device)[0], wrong

    tensor, count, wrong = checkpoint(as_tensors, first, use_reentrant=False)
    return Value(tensor, count, [wrong.any()] if len(wrong) > 1 else [], None)


class _OnCopiesOfBuffers:
    """Gives layers copies of their buffers, so a recomputed batch norm doesn't update twice."""

    def __init__(self, parts: list[Any]) -> None:
        self._parts = [part for part in parts if isinstance(part, nn.Module)]
        self._originals: list[tuple[dict[str, Tensor | None], dict[str, Tensor | None]]] = []

    def __enter__(self) -> None:
        for layer in {layer for part in self._parts for layer in part.modules()}:
            buffers = torch_private.own_buffers(layer)
            self._originals.append((buffers, dict(buffers)))
            buffers.update({name: b.clone() for name, b in buffers.items() if b is not None})

    def __exit__(self, *_: object) -> None:
        while self._originals:
            buffers, originals = self._originals.pop()
            buffers.update(originals)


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
