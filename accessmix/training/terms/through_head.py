"""A site's way through a term's head, which may end in logits that aren't computed yet."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from accessmix.core.taps import TensorRecord
from accessmix.engines import graphs
from accessmix.engines.module_classes import has_users_hooks
from accessmix.heads import ModelHead
from accessmix.losses.chunks import LazyLogits
from accessmix.model.logit_sites import constant_logits, lazy_logits
from accessmix.model.logits import Call, Part, replay
from accessmix.model.output_layer import OutputLayer
from accessmix.model.survey import LanguageModel, Survey, module_at, way_to
from accessmix.training import devices
from accessmix.training.parallel import meshes
from accessmix.training.parallel.shards import Shards
from accessmix.training.teachers.live import call_frozen
from accessmix.training.teachers.teachers import Teachers
from accessmix.training.terms import gates, heads
from accessmix.training.terms.bound_term import BoundTerm
from accessmix.training.terms.gates import Gates
from accessmix.training.terms.masking import Place
from accessmix.training.terms.pairing import Evaluation


class EvaluationContext(NamedTuple):
    """What one evaluation needs to know of the pass and the step."""

    net: nn.Module
    survey: Survey
    teachers: Teachers
    record: TensorRecord
    records: Sequence[TensorRecord]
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
    has_other_calls: bool = False
    """Whether the term evaluates further sites or calls in this pass."""
    links: tuple[int, int] = (0, 0)
    """The range of the head's links that run."""
    is_own_site: bool = True
    """Whether the tensor is a site's as the model made it, and not joined or a head's result."""
    is_shared: bool = False
    """Whether the results are for other terms too."""
    reads_router: bool = False


class Ending(NamedTuple):
    """The layer that a head ends in, if the loss is to run it in chunks."""

    layer: OutputLayer
    before: Callable[[Any, Call], Tensor]
    """What the head's last part does before that layer."""
    is_frozen: bool = False


def ending_of(
    bound: BoundTerm, links: list[Any], tensor: Tensor, context: EvaluationContext
) -> Ending | None:
    """The ending of a head, if `tensor` has enough tokens for chunks."""
    is_parallel, (start, stop) = context.follow_shards is not None, context.links
    may_be_lazy = (
        bound.criterion.takes_lazy_logits or context.is_shared
    ) and graphs.allows_chunks()
    if not start < stop == len(links) or is_parallel or not may_be_lazy:
        return None
    stage = bound.stage_at(stop - 1)[0]
    if stage.inputs:
        return None
    link, path = links[-1], bound.chain[-1]
    root, model, part = _language_model(bound, len(links) - 1, link, context)
    if model is not None:
        steps = model.way.before_layer(part)
        if steps is None:
            return None
        inside = module_at(root, model.path)
        layer: OutputLayer | None = OutputLayer.of_language_model(root, model)
        before = lambda value, call: replay(steps, inside, value, call)  # noqa: E731
    elif isinstance(link, str):
        layer, before = OutputLayer.of_linear(context.teachers.ways_to_head(link)[-1]), _as_it_is
    elif isinstance(path, tuple):
        layer, before = OutputLayer.of_linear(way_to(root, path)), _as_it_is
    else:
        *first, last = [link] if has_users_hooks(link) else heads.layers_of(link)
        layer = OutputLayer.of_linear([last])
        before = lambda value, call: _through_layers(first, len(links) - 1, value, context)  # noqa: E731
    if layer is None or not layer.takes_chunks(tensor.shape[:-1].numel(), tensor.device):
        return None
    return Ending(layer, before, isinstance(link, str) or stage.frozen)


def _as_it_is(value: Any, call: Call) -> Any:
    return value


def _language_model(
    bound: BoundTerm, index: int, link: Any, context: EvaluationContext
) -> tuple[nn.Module, LanguageModel | None, Part]:
    """If a part of the head leads to a model's logits: the root, that model, and the steps."""
    root, survey, path = context.net, context.survey, bound.chain[index]
    if isinstance(link, ModelHead):
        own = survey.language_models[context.record.route.path]
        return root, own, own.way.from_block
    model = None
    if index == len(bound.chain) - 1 and isinstance(link, str):
        root, model = context.teachers.language_model_of_head(link)
    elif index == len(bound.chain) - 1 and isinstance(path, tuple):
        model = survey.output_layers.get(".".join(path))
    return root, model, "" if model is None else model.way.through_layer


def site_as_logits(
    bound: BoundTerm, evaluation: Evaluation, value: Tensor, context: EvaluationContext
) -> Any:
    """The model's final logits if the site is those, or its output layer. Otherwise `value`."""
    if evaluation.calls.logits is not None:
        model, call = evaluation.calls.logits[0].model, functools.partial(_call, context, None)
        if bound.term.detach:
            return constant_logits(context.net, model, value, call)
        through = functools.partial(gates.gated, gate=context.gates.outside)
        lazy = lazy_logits(context.net, model, model.way.from_backbone, value, call, through)
        return _kept_for_backward(lazy, bound, context)
    layers_model = (
        context.survey.output_layers.get(evaluation.calls.site) if context.is_own_site else None
    )
    return value if layers_model is None else heads.final_logits(layers_model, context.net, value)


def _kept_for_backward(
    lazy: LazyLogits, bound: BoundTerm, context: EvaluationContext
) -> LazyLogits:
    """Each of several calls would keep a gradient of the whole weight until backward."""
    is_trained = lazy.weight is not None and lazy.weight.requires_grad
    return lazy._replace(
        recomputes=bound.term.recompute or (is_trained and context.has_other_calls)
    )


def through_link(
    bound: BoundTerm,
    index: int,
    link: Any,
    value: Any,
    context: EvaluationContext,
    on_replica: meshes.OnReplica | None,
    ending: Ending | None,
    inputs: Sequence[Any],
) -> Any:
    """Run one part of the head. With an `ending`, the result is lazy logits."""
    call: Call = functools.partial(_call, context, on_replica)
    root, model, part = _language_model(bound, index, link, context)
    stage, path = bound.stage_at(index)[0], bound.chain[index]
    is_frozen = isinstance(link, str) or stage.frozen
    if is_frozen:
        ways = [way_to(root, path)] if stage.frozen else context.teachers.ways_to_head(link)  # type: ignore[arg-type]
        for way in ways if model is None and ending is None else ways[:-1]:
            value = call_frozen(way, value)
        call = lambda module, tensor: call_frozen([*ways[-1][:-1], module], tensor)  # noqa: E731
    if ending is not None:
        through = functools.partial(gates.gated, gate=context.gates.outside)
        hidden = ending.before(value, call)
        lazy = ending.layer.logits(hidden, call, None if ending.is_frozen else through)
        return _kept_for_backward(lazy, bound, context)
    if model is not None:
        return replay(part, module_at(root, model.path), value, call)
    if is_frozen:
        return value
    if inputs:
        takes, place = (*context.ways_to_mask[index], "")[0], context.place
        named = heads.masks_for(link, takes, value, place.tokens, place.axes)
        named.update(dict(zip(stage.keywords, inputs, strict=False)))
        return _call(context, on_replica, link, value, () if stage.keywords else inputs, named)
    if not any(context.ways_to_mask[index]):
        return call(link, value)
    return _through_layers(heads.layers_of(link), index, value, context, on_replica)


def _through_layers(
    layers: list[nn.Module],
    index: int,
    value: Any,
    context: EvaluationContext,
    on_replica: meshes.OnReplica | None = None,
) -> Any:
    ways, place = context.ways_to_mask[index], context.place
    for position, layer in enumerate(layers):
        way = ways[position] if ways else ""
        masks = heads.masks_for(layer, way, value, place.tokens, place.axes)
        value = _call(context, on_replica, layer, value, (), masks)
    return value


def _call(
    context: EvaluationContext,
    on_replica: meshes.OnReplica | None,
    module: nn.Module,
    tensor: object,
    inputs: Sequence[Any] = (),
    named: Mapping[str, Any] | None = None,
) -> Any:
    tensor = heads.fitted_to(module, tensor)
    device = devices.device_of(tensor)
    gate = devices.moved(context.gates.outside, device)
    inputs, named = devices.moved((tuple(inputs), named), device) if inputs or named else ((), None)
    return meshes.call(
        module, (tensor, *inputs), lambda *plain: gates.call(module, plain, gate, named), on_replica
    )
