"""A model as a tree of paths: wrappers left out, selectors matched."""

from __future__ import annotations

import functools
from collections.abc import Callable

from torch import nn

from accessmix.core import torch_private
from accessmix.core.selectors import REGISTERED, Segment, Selector, glob, is_class_segment
from accessmix.errors import AccessError, nearest

# None on the class `AccessMixin`. A scope that asks a layer for names sets it to the routes.
NAMES = "_accessmix_routes"

Found = dict[int, tuple[str, nn.Module]]  # By id: a module may define its own equality.

_REFUSED = {
    "DataParallel": "its replicas run on other threads. Use DistributedDataParallel",
    "ScriptModule": "scripted code doesn't call Python. Use the module before it is scripted",
}
_FUSED = {"TransformerEncoder", "TransformerEncoderLayer"}
_NOTABLE = {*torch_private.WRAPPED_CHILD, *_REFUSED, *_FUSED}


def _find_notable_base(cls: type) -> str | None:
    """The name of the torch class, if any, that makes `cls` a special case."""
    for base in cls.__mro__:
        if base.__name__ in _NOTABLE and base.__module__.startswith("torch."):
            return base.__name__
    return None


_notable_base: Callable[[type], str | None] = functools.lru_cache(1024)(_find_notable_base)


def can_register(module: nn.Module) -> bool:
    return hasattr(type(module), NAMES)


class Tree:
    """The bare model, and the special cases met on the way to the modules that were asked for."""

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise AccessError(
                f"Expected an nn.Module as the model, not {type(model).__name__}. For a compiled "
                "function, pass the module that it calls."
            )
        self.met: set[str] = set()
        self.root = self._unwrap(model)

    @property
    def has_fused_layers(self) -> bool:
        return not _FUSED.isdisjoint(self.met)

    def _unwrap(self, module: nn.Module) -> nn.Module:
        while (base := _notable_base(type(module))) is not None:
            self.met.add(base)
            if base not in torch_private.WRAPPED_CHILD:
                break
            module = getattr(module, torch_private.WRAPPED_CHILD[base])
        return module

    def modules(self, path: str = "", start: nn.Module | None = None) -> Found:
        """As `named_modules()` would list them if nothing were wrapped."""
        found: Found = {}
        self._descend(path, self.root if start is None else start, found)
        return found

    def _descend(self, path: str, module: nn.Module, found: Found) -> None:
        if id(module) not in found:
            found[id(module)] = (path, module)
            if torch_private.children(module):
                for child_path, child in self.children(path, module):
                    self._descend(child_path, child, found)

    def children(
        self, path: str, module: nn.Module, segment: Segment = "*"
    ) -> list[tuple[str, nn.Module]]:
        children = torch_private.children(module)
        prefix = path + "." if path else ""
        if isinstance(segment, str) and segment != "*" and segment in children:
            children, segment = {segment: children[segment]}, "*"
        found = []
        for name, child in children.items():
            if child is not None:
                child = self._unwrap(child) if _notable_base(type(child)) else child
                if segment == "*" or _accepts(segment, name, child):
                    found.append((prefix + name, child))
        return found

    def match(self, segments: tuple[Segment, ...]) -> Found:
        found: Found = {id(self.root): ("", self.root)}
        for segment in segments:
            parents, found = found, {}
            for path, module in parents.values():
                if segment == "**":
                    self._descend(path, module, found)
                    continue
                for entry in self.children(path, module, segment):
                    known = found.setdefault(id(entry[1]), entry)
                    if known is not entry and entry[0] == self._usual_paths[id(entry[1])][0]:
                        found[id(entry[1])] = entry
        return found

    @functools.cached_property
    def _usual_paths(self) -> Found:
        return self.modules()

    def select(self, selector: Selector) -> Found:
        """The modules at which `selector` can fire. Raises if there is none."""
        matched = self.match(selector.path)
        found = matched
        if selector.kind == REGISTERED:
            found = {key: entry for key, entry in matched.items() if can_register(entry[1])}
        for base in self.met.intersection(_REFUSED):
            raise AccessError(f"Can't reach {selector.text!r} in a {base}: {_REFUSED[base]}.")
        if found:
            return found
        modules = self.modules().values()
        written = ".".join(s if isinstance(s, str) else f"<{s.__name__}>" for s in selector.path)
        if matched:
            mixins = [path for path, module in modules if can_register(module)]
            raise AccessError(
                f"{selector.text!r} asks for a registered name, but no module at {written!r} "
                "inherits from AccessMixin. Add the mixin, or select a module's input or output."
                + nearest(written, mixins)
            )
        known = [path for path, _ in modules]
        if any(map(is_class_segment, selector.path)):
            known = sorted({f"**.<{type(module).__name__}>" for _, module in modules})
        raise AccessError(
            f"The selector {selector.text!r} matches no module of {type(self.root).__name__}."
            f"{nearest(written, known)} am.trace(model, x) lists every site."
        )


def _accepts(segment: Segment, name: str, module: nn.Module) -> bool:
    if not isinstance(segment, str):
        return isinstance(module, segment)
    if is_class_segment(segment):
        return any(glob(segment[1:-1], base.__name__) for base in type(module).__mro__)
    return glob(segment, name)


def never_called(tree: Tree, path: str, module: nn.Module) -> str | None:
    """Why a module that exists can't fire, and what to select instead."""
    parent_path, _, name = path.rpartition(".")
    if type(module).forward is nn.Module.forward and "forward" not in vars(module):
        return (
            f"a {type(module).__name__} only holds modules and is never called. "
            f"Select its children, {(path + '.*').lstrip('.')!r}, "
            f"or the output of its parent, {parent_path!r}"
        )
    if name == "out_proj":
        parents = tree.match(tuple(path.split(".")[:-1])).values()
        if any(isinstance(parent, nn.MultiheadAttention) for _, parent in parents):
            return (
                "MultiheadAttention uses the weights of out_proj without calling it. "
                f"Select {parent_path!r}, whose output is the same tensor"
            )
    return None
