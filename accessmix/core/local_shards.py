"""Warn of the sites at which a tensor-parallel model has a plain tensor that is not whole.

A scope may be open on one rank alone, so the ranks can't compare their tensors, as they do for a
term. The sites are told from the modules' parallel styles instead.
"""

from __future__ import annotations

from collections.abc import Iterable

from torch import nn

from accessmix.core.compat import tensor_parallel
from accessmix.core.compat.tensor_parallel import Style
from accessmix.core.sites.kinds import DECLARED, INPUT, OUTPUT
from accessmix.core.sites.tree import Tree
from accessmix.core.taps import Route
from accessmix.errors import listed, warn


def warn_of_local_shards(model: nn.Module, routes: Iterable[Route]) -> None:
    if not tensor_parallel.may_be_in_use():
        return
    layout = _Layout(model)
    routes = routes if layout.styles else ()
    sites = [route.site(key) for route in routes if layout.may_shard(route) for key in route.fired]
    if sites:
        warn(
            f"Under tensor parallelism, {listed(sites)} may be only this rank's shard of the "
            "tensor, and so may all that is computed from it. To have the whole, pass "
            "use_local_output=False to the parallel styles, or select a site that is whole, such "
            "as the output of a RowwiseParallel layer."
        )


class _Layout:
    def __init__(self, model: nn.Module) -> None:
        modules = [module for _, module in Tree(model).modules().values()]
        found = {id(module): tensor_parallel.style_of(module) for module in modules}
        self.styles = {key: style for key, style in found.items() if style and _is_spread(style)}
        self._root = modules[0]
        self._given_shards: set[int] = set()
        """The modules that may be called on a local shard."""
        self._with_shards_inside: set[int] = set()
        shards = [each for style in self.styles.values() for each in style.local_shards()]
        # Features are gathered within a layer, but a sharded sequence runs through the model.
        self._has_sharded_sequence = any(getattr(each, "dim", -1) in (0, 1) for each in shards)
        for module in modules if self.styles else []:
            self._follow_children(module)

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
                is_sharded = bool(style.local_shards())
                has_shards = has_shards or is_sharded
        if has_shards:
            self._with_shards_inside.add(id(parent))

    def may_shard(self, route: Route) -> bool:
        key = id(route.module)
        style = self.styles.get(key)
        is_output = route.kind in (OUTPUT, DECLARED)
        if is_output and style is not None and style.outputs:
            return bool(style.local_shards())
        if route.kind is INPUT and route.module is self._root:
            return style is not None and bool(tensor_parallel.split(style.inputs))
        if route.kind is INPUT and style is not None and style.inputs:
            may_be_plain = self._has_sharded_sequence or key in self._given_shards
            return may_be_plain and bool(tensor_parallel.split(style.inputs))
        if is_output and self._returns_shards(route.module):
            return True
        if route.kind is not INPUT and not is_output and key in self._with_shards_inside:
            return True
        is_in_sequence = self._has_sharded_sequence and route.module is not self._root
        return is_in_sequence or key in self._given_shards

    def _returns_shards(self, module: nn.Module) -> bool | None:
        """None if the module has no parallel layer in it."""
        if (style := self.styles.get(id(module))) and style.outputs:
            return bool(style.local_shards())
        known = [each for each in map(self._returns_shards, module.children()) if each is not None]
        return all(known[-1:] if isinstance(module, nn.Sequential) else known) if known else None


def _is_spread(style: Style) -> bool:
    return bool(style.mesh.size() > 1)
