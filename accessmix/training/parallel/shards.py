"""Refuse a term on local shards, by following them from the parallel plan through head and loss.

The plan says which sites hold a shard, and what each parallel layer takes and returns. Only the
user's own code has no plan. It may be given a shard if autograd's graph shows that it gathers.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from accessmix import torch_private
from accessmix.core.sites import nested
from accessmix.core.sites.kinds import INPUT, KINDS, OUTPUT
from accessmix.engines import graphs, tensor_parallel
from accessmix.engines.local_shards import Layout, layout_of
from accessmix.engines.tensors import is_on_mesh
from accessmix.errors import AccessError
from accessmix.heads import ModelHead
from accessmix.model import logits
from accessmix.training import devices
from accessmix.training.parallel import meshes

_FIXES = (
    "Pass use_local_output=False to the parallel style, select a site that is whole, such as the "
    "output of a RowwiseParallel layer, or gather the shards first: parallelize_module("
    "nn.Identity(), mesh, PrepareModuleOutput(output_layouts=Shard(dim), desired_output_layouts="
    "Replicate(), use_local_output=False)) can be the first head, or an input's fn."
)
MAY_BE_A_SHARD = (
    " The model is tensor parallel. If torch can't do this on a DTensor, call full_tensor() on "
    f"that in your own function. A plain tensor may be a local shard. {_FIXES}"
)
_SHARD = (
    "under tensor parallelism, {} may get one rank's shard of a tensor, so the term would not be "
    f"that of the whole model. {_FIXES}"
)
_SUMMED = (
    "a tensor is whole on each rank of a tensor-parallel group, but the model sums its gradient "
    "over them, so the term would count once for each rank. Select a site before that parallel "
    "layer or after it, or have the layer return a DTensor."
)
_WHOLE = (
    "the tensor is whole, but {} takes a plain tensor for a local shard, so the gradient would be "
    "wrong. A whole tensor needs no gathering. Before a parallel head, make it a DTensor with "
    "parallelize_module(nn.Identity(), mesh, PrepareModuleOutput(output_layouts=Replicate(), "
    "desired_output_layouts=Replicate(), use_local_output=False))."
)

# What a part of a term does with a plain tensor.
TAKES_SHARD, TAKES_WHOLE, TAKES_EITHER, KEEPS_SHARD, OWN_CODE = range(5)
Part = tuple[int, bool]
"""What a part does with a plain tensor, and whether a plain result is a shard. Dynamo takes only
plain constants."""
Plan = tuple[bool, bool, tuple[Part, ...], Part]
"""The way of one site's tensor through a term. It says whether the ranks have batches of their own,
and whether the plain tensor is a shard; then its parts: the head's, and the loss or an `fn`."""

_seen_to_gather: weakref.WeakKeyDictionary[nn.Module, set[str]] = weakref.WeakKeyDictionary()
"""For each term, the parts of its own that autograd's graph has cleared."""


class Shards:
    """Follows one tensor through one term, and refuses it where it must not be a local shard."""

    def __init__(self, term: str, plan: Plan, where: str) -> None:
        self._term, self._where = term, where
        self._has_own_batches, self.is_shard, self._links, self._last = plan
        self._replicas: list[Tensor] = []

    def on_replica(self, tensor: Tensor) -> None:
        if not is_dynamo_compiling():
            self._replicas.append(tensor)

    def start(self, value: object) -> None:
        """Begin at `value`, whose graph, if any, knows of shards that the plan doesn't show."""
        self.is_shard = self.is_shard and bool(_plain(value))
        for tensor in [] if is_dynamo_compiling() else _plain(value):
            if tensor_parallel.has_summed_gradient(tensor):
                raise AccessError(_SUMMED)
            self.is_shard = self.is_shard or self._is_from_shard(tensor, [])

    def refuse_any(self, further: Sequence[object]) -> None:
        """Refuse shards, for a loss that gathers none. `further` are those among its inputs."""
        if self.is_shard or further:
            raise AccessError(_SHARD.format("its loss"))

    def through_link(self, index: int, value: object, run: Callable[[], Any]) -> Any:
        return self._through(f"part {index} of its head", self._links[index], value, (), run)

    def through_last(
        self, what: str, value: object, further: Sequence[object], run: Callable[[], Any]
    ) -> Any:
        """Run the loss or an input's `fn`. `further` are the shards among its other arguments."""
        return self._through(what, self._last, value, further, run)

    def _through(
        self,
        what: str,
        part: Part,
        value: object,
        further: Sequence[object],
        run: Callable[[], Any],
    ) -> Any:
        takes, gives_shard = part
        shards = _plain([value if self.is_shard else None, *further])
        if takes == TAKES_SHARD and _plain(value) and not self.is_shard:
            raise AccessError(_WHOLE.format(what))
        if shards and takes == TAKES_WHOLE:
            raise AccessError(_SHARD.format(what))
        # Taken now, as the code may change its arguments in place.
        nodes = [] if is_dynamo_compiling() else [each.grad_fn for each in shards]
        result = run()
        if takes == OWN_CODE and not gives_shard:
            made = [] if is_dynamo_compiling() else [*_plain(result), *self._replicas]
            is_shown = len(nodes) == len(shards) and None not in nodes and _has_graph(result)
            if any([self._is_from_shard(each, nodes) for each in made]) or (
                shards and not _gathers(self._term, f"{self._where} {what}", is_shown)
            ):
                raise AccessError(_SHARD.format(what))
        self._replicas = []
        self.is_shard = bool(_plain(result)) and (
            self.is_shard if takes == KEEPS_SHARD else gives_shard
        )
        return result

    def _is_from_shard(self, tensor: Tensor, nodes: list[Any]) -> bool:
        return tensor_parallel.is_made_from_shard(tensor, nodes, self._has_own_batches)


def _plain(value: object) -> list[Tensor]:
    return [tensor for tensor in nested.tensors(value) if not is_on_mesh(tensor)]


def _has_graph(value: object) -> bool:
    return any([tensor.requires_grad for tensor in nested.tensors(value)])


@torch_private.run_while_tracing
def _gathers(term: str, part: str, is_shown: bool) -> bool:
    """Whether a graph has shown `part` to gather, in this pass or in an earlier one.

    A pass with no graph, or a compiled one, relies on an earlier pass.
    """
    seen = _seen_to_gather.setdefault(graphs.find(nn.Module, term), set())
    seen.update([part] if is_shown else [])
    return part in seen


class Plans:
    """The plans of one `Selection`. They are kept until a module is parallelised or replaced."""

    def __init__(self) -> None:
        self._plans: dict[tuple[Any, ...], Plan | None] = {}
        self._layouts: dict[int, Layout | None] = {}
        self._made_for: list[object] = []

    def before_pass(self, models: list[nn.Module], losses: list[object]) -> None:
        if tensor_parallel.may_be_in_use():
            modules = [module for model in models for module in devices.modules_of(model)]
            now: list[object] = [(id(m), tensor_parallel.style_of(m) is None) for m in modules]
            if (now := [*now, *map(id, losses)]) != self._made_for:
                self._plans, self._layouts, self._made_for = {}, {}, now

    def get(self, selection: Any, name: str, *key: Any) -> Plan | None:
        """The cached `_plan` for `key`; None if nothing that the term uses is parallel."""
        if not tensor_parallel.may_be_in_use():
            return None
        if (name, *key) not in self._plans:
            bound = selection.bound(name)
            teachers = selection.teachers.separate_models() if bound.reads_teachers() else []
            models = [selection.collector.model, *teachers, bound]
            self._layouts |= {id(m): layout_of(m) for m in models if id(m) not in self._layouts}
            layouts = [each for model in models if (each := self._layouts[id(model)])]
            self._plans[(name, *key)] = _plan(selection, layouts, name, *key) if layouts else None
        return self._plans[(name, *key)]


def _plan(
    selection: Any,
    layouts: list[Layout],
    name: str,
    source: int | None,
    site: str,
    path: str,
    kind: str,
) -> Plan:
    """The plan for the term's input number `source`, or else for its own site."""
    bound, net, teachers = selection.bound(name), selection.collector.model, selection.teachers
    own_batches = any(each.has_own_batches for each in layouts)

    def holds_shard(module: nn.Module, kind: Any) -> bool:
        return any(each.may_shard(module, kind) for each in layouts if module in each)

    def is_a_models(module: nn.Module) -> bool:
        return any(module in each for each in layouts if each.root is not bound)

    def part(first: Any, last: Any) -> Part:
        if not isinstance(first, nn.Module):
            is_known = first is None or meshes.needs_plain_tensors(first)
            return TAKES_WHOLE if is_known else OWN_CODE, False
        gives_shard = (
            holds_shard(last, OUTPUT) if is_a_models(last) else Layout(last).returns_shards(last)
        )
        dim = tensor_parallel.dim_taken_for_sharded(first)
        if dim is not None and not (own_batches and dim == 0):
            return TAKES_SHARD, bool(gives_shard)
        if meshes.is_elementwise(first) and not tensor_parallel.style_of(first):
            return KEEPS_SHARD, False
        if is_a_models(first) and holds_shard(first, INPUT):
            return TAKES_EITHER, bool(gives_shard)
        is_known = meshes.needs_plain_tensors(first) or bool(Layout(first).styles)
        return TAKES_WHOLE if is_known else OWN_CODE, bool(gives_shard)

    def link_part(link: Any) -> Part:
        if isinstance(link, ModelHead):
            layer = logits.output_layer(logits.language_model(net, path) or net)
            return TAKES_EITHER, layer is not None and holds_shard(layer, OUTPUT)
        modules = teachers.modules_of_head(link) if isinstance(link, str) else [link]
        return part(modules[0], modules[-1])

    if source is None:
        loss, module = bound.loss_function(), selection.survey.modules_down_to(path)[-1]
        links = tuple(map(link_part, bound.links(site, net)))
        return own_batches, holds_shard(module, KINDS[kind]), links, (part(loss, loss)[0], False)
    fn, sites = bound.term.sources()[source].fn, selection.modules_of_source(name, source)
    last = (KEEPS_SHARD, False) if fn is None else part(fn, fn)
    return own_batches, any(holds_shard(*each) for each in sites), (), last


class HeadBroadcast:
    """Gives the ranks of a tensor-parallel group the first rank's new heads, as DDP would."""

    def __init__(self) -> None:
        self._done: set[int] = set()

    def before_training_pass(self, net: nn.Module, terms: nn.Module) -> None:
        if not tensor_parallel.may_be_in_use():
            return
        ready = [p for p in terms.parameters() if not (nn.parameter.is_lazy(p) or p.is_meta)]
        new = [parameter for parameter in ready if id(parameter) not in self._done]
        self._done.update(map(id, new))
        layout = layout_of(net) if new else None
        for group in [] if layout is None else layout.groups():
            ranks = set(dist.get_process_group_ranks(group))
            parameter: Any
            for parameter in new:
                if not is_on_mesh(parameter):
                    dist.broadcast(parameter.data, group=group, group_src=0)
                elif len(ranks & {*parameter.device_mesh.mesh.flatten().tolist()}) == 1:
                    dist.broadcast(parameter.data.to_local(), group=group, group_src=0)
