"""A model as a tree of paths, with torch's wrappers left out, and selectors matched against it."""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Iterable
from types import NoneType
from typing import NamedTuple

from torch import jit, nn

from accessmix import torch_private
from accessmix.core.sites.kinds import FUNCTION, REGISTERED
from accessmix.core.sites.selectors import (
    Segment,
    Selector,
    is_class_segment,
    readings,
    split_path,
)
from accessmix.core.sites.wildcards import counts_from_end, glob
from accessmix.engines.module_classes import ENGINE, SpecialClass, inside_engine, special_class
from accessmix.errors import AccessError, nearest

_DECLARATIONS = "_can_record_outputs"


class Recorder(NamedTuple):
    """A transformers model's rule for a named output: its modules, and its position in a tuple."""

    position: int
    target_class: type | None
    path_suffix: str | None
    path_part: str | None = None

    def matches(self, path: str, module: nn.Module) -> bool:
        has_class = self.target_class is not None and isinstance(module, self.target_class)
        has_suffix = self.path_suffix is not None and f".{path}".endswith(self.path_suffix)
        is_in_part = self.path_part is None or f".{self.path_part.strip('.')}." in f".{path}."
        return (has_class or has_suffix) and is_in_part


def can_declare(cls: type) -> bool:
    """Whether `cls` can name outputs. A PEFT wrapper borrows attributes, but its class doesn't."""
    return hasattr(cls, _DECLARATIONS)


def recorders(model: nn.Module, name: str) -> list[Recorder]:
    """The rules for the output `name`, which hold in `model` but not in a further model inside."""
    declared = (getattr(model, _DECLARATIONS) or {}).get(name, [])
    usual_position = 0 if "hidden_states" in name else 1
    rules = []
    for each in declared if isinstance(declared, list) else [declared]:
        if isinstance(each, str):
            rules.append(Recorder(usual_position, None, each))
        elif isinstance(each, type):
            rules.append(Recorder(usual_position, each, None))
        elif each is not None:
            rules.append(Recorder(each.index, each.target_class, each.class_name, each.layer_name))
    return rules


ROUTES_ATTRIBUTE = "_accessmix_routes"
"""The attribute with a layer's tables while a scope asks it for names. None on `AccessMixin`."""

ATTACHED_CHILD = "_aux_losses"
"""The name under which `attach` keeps its heads in a model. No selector matches it."""

Modules = dict[int, tuple[str, nn.Module]]
"""The path and the module, by the module's id, since a module may define its own equality."""

_special_classes: weakref.WeakKeyDictionary[type, SpecialClass | None] = weakref.WeakKeyDictionary()

_Children = tuple[list[str], list[nn.Module | None], list[type]]
"""The children's names, the children and their classes: all that a match depends on."""


def can_register(module: nn.Module) -> bool:
    return hasattr(type(module), ROUTES_ATTRIBUTE)


class Tree:
    """The model as it is now. A tree remembers its matches, so make a new one after a change."""

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise AccessError(
                f"Expected an nn.Module as the model, not {type(model).__name__}. For a compiled "
                "function, pass the module that it calls."
            )
        self.special_classes: set[SpecialClass] = set()
        """The special classes met so far, on the way to the modules that were asked for."""
        self.visited: dict[int, nn.Module] = {}
        """The modules whose children were looked at, so that a new child may change a match."""
        self._children_seen: dict[int, _Children] = {}
        self._classes: dict[type, SpecialClass | None] = {}
        self._steps: dict[tuple[int, Segment], Modules] = {}
        self._prefixes: dict[tuple[Segment, ...], Modules] = {}
        self._results: dict[tuple[int, ...], Modules] = {}
        self._recorders: dict[tuple[str, str], tuple[str, list[Recorder]]] = {}
        self._model, self._model_class = model, type(model)
        self.root = self._unwrap(model)
        self._start: Modules = {id(self.root): ("", self.root)}

    def _unwrap(self, module: nn.Module) -> nn.Module:
        while True:
            special = self._special(type(module))
            if special is None:
                return module
            self.special_classes.add(special)
            if special.wrapped_child is None:
                return module
            self._look_into(module)
            module = getattr(module, special.wrapped_child)

    def _special(self, cls: type) -> SpecialClass | None:
        if cls not in self._classes:
            try:
                self._classes[cls] = _special_classes[cls]
            except KeyError:
                self._classes[cls] = _special_classes[cls] = special_class(cls)
        return self._classes[cls]

    def _look_into(self, module: nn.Module) -> dict[str, nn.Module | None]:
        """The module's children, which are noted so that a change can be found later."""
        key, children = id(module), torch_private.children(module)
        if key not in self.visited:
            self.visited[key] = module
            if children:
                names, modules = [*children.keys()], [*children.values()]  # No dict, if scripted.
                self._children_seen[key] = (names, modules, [*map(type, modules)])
        return children

    def modules(self) -> Modules:
        """All modules, as `named_modules()` would list them if nothing were wrapped."""
        return self.match(("**",))

    def match(self, segments: tuple[Segment, ...]) -> Modules:
        """The modules that a selector's path leads to. Don't change the result."""
        if not segments:
            return self._start
        # A monitor has a selector for each leaf, and those share all but their last steps.
        above = segments[:-1]
        if (parents := self._prefixes.get(above)) is None:
            parents = self._prefixes[above] = self.match(above)
        return self._step(parents, segments[-1]) if parents else parents

    def inside(self, parents: Modules) -> list[tuple[str, nn.Module]]:
        """The modules below any of `parents` that can be called."""
        known = set(self.special_classes)
        below = self._descendants(self._below(parents, "*")).values()
        self.special_classes = known  # No site lies in these, so nothing is refused or patched.
        # A scripted module calls no Python.
        scripted = jit.ScriptModule
        return [(p, m) for p, m in below if not (isinstance(m, scripted) or only_holds_modules(m))]

    def _step(self, parents: Modules, segment: Segment) -> Modules:
        """Follow one segment. A selector's alternatives share most steps, so those are kept."""
        if len(parents) == 1 and segment != "**":
            return self._below(parents, segment)  # Keeping this would cost more than it saves.
        step = (id(parents), segment)
        if step not in self._steps:
            found = self._descendants(parents) if segment == "**" else self._below(parents, segment)
            # Equal results become one object, so that the steps after them are shared too. Keeping
            # `parents` stops another dict from being given its id.
            self._results[(id(parents),)] = parents
            same = self._results.setdefault((0, *found), found)
            self._steps[step] = same if same is found or _paths(same) == _paths(found) else found
        return self._steps[step]

    def _descendants(self, parents: Modules) -> Modules:
        modules: Modules = {}
        waiting = list(reversed(parents.values()))
        while waiting:
            path, module = entry = waiting.pop()
            if id(module) not in modules:
                modules[id(module)] = entry
                if self._look_into(module):
                    waiting += reversed(self._children(path, module, "*"))
        return modules

    def _below(self, parents: Modules, segment: Segment) -> Modules:
        entries = []
        for path, module in parents.values():
            entries += self._children(path, module, segment)
        if not entries and isinstance(segment, str) and counts_from_end(segment):
            entries = [e for path, m in parents.values() for e in self._from_end(path, m, segment)]
        if not entries and ENGINE in self.special_classes:
            return self._below_engines(parents, segment)
        modules = {id(entry[1]): entry for entry in entries}
        if len(modules) < len(entries):  # A module sits at several paths.
            modules = {}
            for path, child in entries:
                if id(child) not in modules or path == self._usual_paths[id(child)]:
                    modules[id(child)] = (path, child)
        return modules

    def _below_engines(self, parents: Modules, segment: Segment) -> Modules:
        """Follow `segment` from each engine's model, whose children the engine lends itself."""
        engines = [(p, m) for p, m in parents.values() if self._special(type(m)) is ENGINE]
        models = [(path, self._unwrap(inside_engine(engine))) for path, engine in engines]
        return self._below({id(m): (path, m) for path, m in models}, segment) if models else {}

    def _from_end(self, path: str, module: nn.Module, index: str) -> list[tuple[str, nn.Module]]:
        """The child that `module[index]` is, if the module is a list that is long enough."""
        names = list(torch_private.children(module))
        if isinstance(module, nn.ModuleDict) and all(name.isdecimal() for name in names):
            names.sort(key=int)  # A model that is to be split up keeps its layers in such a dict.
        elif not isinstance(module, (nn.ModuleList, nn.Sequential)):
            return []
        return self._children(path, module, names[int(index)]) if -int(index) <= len(names) else []

    @functools.cached_property
    def _usual_paths(self) -> dict[int, str]:
        """The path that `named_modules()` gives each module, which may sit at several."""
        return {key: path for key, (path, _) in self._descendants(self._start).items()}

    def _children(
        self, path: str, module: nn.Module, segment: Segment
    ) -> list[tuple[str, nn.Module]]:
        children = self._look_into(module)
        prefix = path + "." if path else ""
        if isinstance(segment, str) and segment != "*" and segment in children:
            children, segment = {segment: children[segment]}, "*"
        elif segment == "*" and self._are_plain(children):
            return [(prefix + name, child) for name, child in children.items()]  # type: ignore[misc]
        entries = []
        for name, child in children.items():
            if child is not None and name != ATTACHED_CHILD:
                if self._classes.get(type(child), True):  # It is special, or not yet known.
                    child = self._unwrap(child)
                if segment == "*" or _accepts(segment, name, child):
                    entries.append((prefix + name, child))
        return entries

    def _are_plain(self, children: dict[str, nn.Module | None]) -> bool:
        """Whether `*` takes all of `children` as they are."""
        classes = set(map(type, children.values()))
        has_gaps = NoneType in classes or ATTACHED_CHILD in children
        return not (has_gaps or any(map(self._special, classes)))

    def has_changed(self) -> bool:
        """Whether a module that was looked into has other children now."""
        for key, (_, before, _) in self._children_seen.items():
            now = torch_private.children(self.visited[key]).values()
            if len(now) != len(before) or not all(map(operator.is_, now, before)):
                return True
        return False

    def is_current(self) -> bool:
        """Whether a new tree would give the same matches, for selectors without an `@`."""
        if type(self._model) is not self._model_class or self.has_changed():
            return False
        for key, module in self.visited.items():
            names, modules, classes = self._children_seen.get(key, ([], [], []))
            names_now = [*torch_private.children(module).keys()]
            if names_now != names or [*map(type, modules)] != classes:
                return False
        return True

    def resolve(self, selector: Selector) -> Selector:
        """What `selector` means here: the first of its readings that leads to a module."""
        if "@" not in selector.text and self._reached_by(selector):
            return selector
        options = readings(selector)
        as_function = next((each for each in options if each.kind is FUNCTION), selector)
        return next((each for each in options if self._twin._reached_by(each)), as_function)

    @functools.cached_property
    def _twin(self) -> Tree:
        """A second tree, for a look that leaves no mark on this one, such as a special class."""
        return Tree(self.root)

    def select(self, selector: Selector, required: bool = True) -> Modules:
        """The modules at which `selector` can fire. If `required`, having none is an error."""
        modules = {} if "@" in selector.text else self._reached_by(selector)
        if not modules:
            selector = self.resolve(selector)
            modules = self._reached_by(selector)
        for special in self.special_classes:
            if special.refusal:
                raise AccessError(
                    f"Can't reach {selector.text!r} in a {special.name}: {special.refusal}."
                )
        if required and not modules:
            raise self._no_match(selector, lacks_mixin=bool(self.match(selector.path)))
        return modules

    def _reached_by(self, selector: Selector) -> Modules:
        matched = self.match(selector.path)
        if selector.kind is not REGISTERED:
            return matched
        named = self.declared_positions(matched, selector.pattern[0])
        return {key: e for key, e in matched.items() if key in named or can_register(e[1])}

    def declared_positions(self, modules: Modules, name: str) -> dict[int, int]:
        """The position of the output's part `name`, for each of `modules` that has such a part.

        A layer with the mixin has only the names that it registers, so no name means two tensors.
        """
        if not any(map(can_declare, self._classes)) and ENGINE not in self.special_classes:
            return {}
        positions: dict[int, int] = {}
        for key, (path, module) in modules.items():
            is_model = can_declare(type(module))
            start, recorders = self._recorders_at(path if is_model else _parent_of(path), name)
            for recorder in recorders:
                if recorder.matches(path[len(start) :], module) and not can_register(module):
                    positions.setdefault(key, recorder.position)
        return positions

    def _recorders_at(self, path: str, name: str) -> tuple[str, list[Recorder]]:
        """The path of the innermost transformers model around `path`, and what that declares."""
        if (path, name) not in self._recorders:
            modules = [inside_engine(module) for _, module in self.match(split_path(path)).values()]
            if modules and can_declare(type(model := self._unwrap(modules[0]))):
                found = (path, recorders(model, name))
            else:
                found = self._recorders_at(_parent_of(path), name) if path else ("", [])
            self._recorders[path, name] = found
        return self._recorders[path, name]

    def _no_match(self, selector: Selector, lacks_mixin: bool) -> AccessError:
        modules = self.modules().values()
        written = ".".join(s if isinstance(s, str) else f"<{s.__name__}>" for s in selector.path)
        if lacks_mixin:
            mixins = [path for path, module in modules if can_register(module)]
            return AccessError(
                f"{selector.text!r} asks for a registered name, but no module at {written!r} "
                "inherits from AccessMixin, or has an output that a transformers model declares "
                "under that name, as many do only from transformers 5 on. Add the mixin, or select "
                "a module's input or output." + nearest(written, mixins)
            )
        if "@" in written and not any("@" in path for path, _ in modules):
            return AccessError(
                f"Can't read the selector {selector.text!r}: '@' must be followed by a function, "
                "as in '@softmax', '@add.1', '@add.*:input' or '@attention/weights'. Its calls are "
                "counted from 0, and not from the end."
            )
        if ":" in written and not any(":" in path for path, _ in modules):
            word = written.partition(":")[2].partition(".")[0]
            return AccessError(
                f"Can't read the selector {selector.text!r}: ':' must be followed by 'input' or "
                f"'output', not {word!r}.{nearest(word, ('input', 'output'), most=1)}"
            )
        known = [path for path, _ in modules]
        if any(map(is_class_segment, selector.path)):
            known = sorted({f"**.<{type(module).__name__}>" for _, module in modules})
        return AccessError(
            f"The selector {selector.text!r} matches no module of {type(self.root).__name__}."
            f"{nearest(written, known)} am.trace(model, x) lists every site."
        )

    def why_never_called(self, path: str, module: nn.Module) -> str | None:
        """Why a module that exists can't fire, and what to select instead."""
        parent_path, _, name = path.rpartition(".")
        if only_holds_modules(module):
            return (
                f"a {type(module).__name__} only holds modules and is never called. "
                f"Select its children, {(path + '.*').lstrip('.')!r}, "
                f"or the output of its parent, {parent_path!r}"
            )
        if name == "out_proj":
            parents = self.match(split_path(parent_path)).values()
            if any(isinstance(parent, nn.MultiheadAttention) for _, parent in parents):
                return (
                    "MultiheadAttention uses the weights of out_proj without calling it. "
                    f"Select {parent_path!r}, whose output is the same tensor"
                )
        return None


def bare_model(model: nn.Module) -> nn.Module:
    """The model inside all wrappers, and inside an engine, at which a tree would start."""
    return Tree(inside_engine(Tree(model).root)).root


def only_holds_modules(module: nn.Module) -> bool:
    """Whether `module` has no `forward`, as a ModuleList has none."""
    forward = getattr(module.forward, "__func__", module.forward)
    return getattr(forward, "__wrapped__", forward) is nn.Module.forward


def _parent_of(path: str) -> str:
    return path.rpartition(".")[0]


def _paths(modules: Modules) -> list[str]:
    return [path for path, _ in modules.values()]


def _accepts(segment: Segment, name: str, module: nn.Module) -> bool:
    if not isinstance(segment, str):
        return isinstance(module, segment)
    if is_class_segment(segment):
        return any(glob(segment[1:-1], base.__name__) for base in type(module).__mro__)
    return glob(segment, name)


class _TreeOfPaths(Tree):
    def _from_end(self, path: str, module: nn.Module, index: str) -> list[tuple[str, nn.Module]]:
        raise AccessError(
            f"{index!r} counts from the end of {path!r}, but only the recorded paths are known "
            "here, and not how long that list was. Count from its start."
        )


def tree_of_paths(paths: Iterable[str]) -> Tree:
    """A tree of empty modules, to match selectors where only the paths are known, as in a dump."""
    root = nn.Module()
    for path in paths:
        module = root
        for name in split_path(path):
            children = torch_private.children(module)
            children[name] = module = children.get(name) or nn.Module()
    return _TreeOfPaths(root)
