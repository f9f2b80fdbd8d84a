"""The sites at which a tensor-parallel model has a plain tensor that is one rank's shard.

Nothing marks such a tensor, so it is read from the modules' parallel styles. Where those leave it
open, a tensor counts as a shard.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from accessmix.core.sites.kinds import DECLARED, INPUT, OUTPUT, SiteKind
from accessmix.core.sites.tree import Tree
from accessmix.core.taps import Observer, Route, SiteRecord
from accessmix.engines import tensor_parallel
from accessmix.engines.tensor_parallel import Style
from accessmix.engines.tensors import is_on_mesh
from accessmix.errors import AccessError


class RefuseShards(Observer[SiteRecord]):
    """A tap that refuses local shards. A site may hold a DTensor, which shows only as it fires."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout

    def prepare(self, routes: list[Route]) -> None:
        for route in routes:
            route.may_shard = self._layout.may_shard(route.module, route.kind)

    def observe(self, route: Route, key: str, tensor: Tensor) -> None:
        if route.may_shard and not is_on_mesh(tensor):
            raise _refusal(route.site(key))


def refuse_local_shards(model: nn.Module, routes: Iterable[Route]) -> None:
    """Refuse shards that have fired, in a model that was parallelised while the scope was open."""
    layout = layout_of(model)
    if layout is None:
        return
    for route in routes:
        if route.fired and layout.may_shard(route.module, route.kind):
            raise _refusal(route.site(next(iter(route.fired))))


def _refusal(site: str) -> AccessError:
    return AccessError(
        f"By the plan of tensor parallelism, {site!r} may be only this rank's shard of the tensor. "
        "To have the whole, pass use_local_output=False to the parallel styles, or select a site "
        "that is whole, such as the output of a RowwiseParallel layer or of its parent. To work on "
        "it as it is, pass strict=False."
    )


def layout_of(model: nn.Module) -> Layout | None:
    """The layout of a tensor-parallel model, or None for any other."""
    layout = Layout(model) if tensor_parallel.may_be_in_use() else None
    return layout if layout is not None and layout.styles else None


class Layout:
    def __init__(self, model: nn.Module) -> None:
        self._by_id = {key: module for key, (_, module) in Tree(model).modules().items()}
        styles = {key: tensor_parallel.style_of(module) for key, module in self._by_id.items()}
        self.styles = {
            key: style for key, style in styles.items() if style and style.mesh.size() > 1
        }
        self.root = next(iter(self._by_id.values()))
        first = next(iter(self.styles), None)
        self.has_own_batches = first is not None and _takes_split_rows(
            self._by_id[first], self.styles[first]
        )
        """Whether the rows are split over the ranks before they reach the first parallel layer, as
        for a large classifier after a data-parallel backbone. A rank's rows are then no shard."""
        self._given_shards: set[int] = set()
        """The modules that may be called on a local shard."""
        self._with_shards_inside: set[int] = set()
        self._with_whole_sequence = {id(self.root)}
        for key, style in self.styles.items():
            if self._split(style.inputs) and not style.gives_local_shards_to_forward:
                inside = list(self._by_id[key].modules())[1:]  # It gathers for its own code.
                self._with_whole_sequence.update(map(id, inside))
        shards = [each for style in self.styles.values() for each in self._local_shards(style)]
        # Features are gathered within a layer, but a sharded sequence runs through the model.
        self._has_sharded_sequence = any(getattr(each, "dim", -1) in (0, 1) for each in shards)
        for module in self._by_id.values() if self.styles else []:
            self._follow_children(module)

    def __contains__(self, module: object) -> bool:
        return isinstance(module, nn.Module) and id(Tree(module).root) in self._by_id

    def groups(self) -> list[dist.ProcessGroup]:
        """The groups of ranks that share parallel layers."""
        groups = [tensor_parallel.group_of(style.mesh) for style in self.styles.values()]
        return list({tuple(dist.get_process_group_ranks(g)): g for g in groups if g}.values())

    def _split(self, placements: Iterable[Any]) -> list[Any]:
        return tensor_parallel.split(placements, self.has_own_batches)

    def _local_shards(self, style: Style) -> list[Any]:
        return self._split(style.outputs) if style.is_local else []

    def _follow_children(self, parent: nn.Module) -> None:
        own = self.styles.get(id(parent))
        is_sharded = own.gives_local_shards_to_forward if own else id(parent) in self._given_shards
        has_shards = is_sharded
        for child in [Tree(each).root for each in parent.children()]:
            # Children needn't be declared in the order of their calls. An activation or a norm
            # often comes last, and runs between two parallel layers.
            has_matrix = any(parameter.dim() > 1 for parameter in child.parameters())
            may_run_earlier = not (isinstance(parent, nn.Sequential) or has_matrix)
            if is_sharded or (has_shards and may_run_earlier):
                self._given_shards.add(id(child))
            if (style := self.styles.get(id(child))) and style.outputs:
                is_sharded = bool(self._local_shards(style))
                has_shards = has_shards or is_sharded
        if has_shards:
            self._with_shards_inside.add(id(parent))

    def may_shard(self, module: nn.Module, kind: SiteKind) -> bool:
        """Whether a plain tensor of this kind, at this module, is a shard."""
        module = Tree(module).root
        key, is_output = id(module), kind in (OUTPUT, DECLARED)
        style = self.styles.get(key)
        if is_output and style is not None and style.outputs:
            return bool(self._local_shards(style))
        if kind is INPUT and module is self.root:
            return style is not None and bool(self._split(style.inputs))
        if kind is INPUT and style is not None and style.inputs:
            may_be_plain = self._has_sharded_sequence or key in self._given_shards
            return may_be_plain and bool(self._split(style.inputs))
        if is_output and self.returns_shards(module):
            return True
        if kind is not INPUT and not is_output and key in self._with_shards_inside:
            return True
        is_in_sequence = self._has_sharded_sequence and key not in self._with_whole_sequence
        return is_in_sequence or key in self._given_shards

    def returns_shards(self, module: nn.Module) -> bool | None:
        """Whether `module` returns local shards; None if it has no parallel layer in it."""
        if (style := self.styles.get(id(module))) and style.outputs:
            return bool(self._local_shards(style))
        known = [each for each in map(self.returns_shards, module.children()) if each is not None]
        return all(known[-1:] if isinstance(module, nn.Sequential) else known) if known else None


def _takes_split_rows(module: nn.Module, style: Style) -> bool:
    """Whether a layer takes `Shard(0)` as rows. To a norm or a block, that is the sequence."""
    is_layer = isinstance(module, (nn.Linear, nn.Embedding))
    return is_layer and any(getattr(each, "dim", None) == 0 for each in style.inputs)
