"""`Cut`: which modules of the whole model a stage holds, and what a selector means there."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator

from torch import fx, nn

from accessmix.core.sites.kinds import OUTPUT
from accessmix.core.sites.selectors import Selector, split_path
from accessmix.core.sites.tree import Tree
from accessmix.errors import AccessError

KEEP_PATHS = (
    "With whole=, a stage's modules have to keep the paths that they have in the whole model."
)


class Cut:
    def __init__(self, part: nn.Module, whole: nn.Module) -> None:
        self.part, self.whole = Tree(part), Tree(whole)
        self._whole_paths = {key: path for key, (path, _) in self.whole.modules().items()}
        every_use = self.whole.root.named_modules(remove_duplicate=False)
        self._uses = collections.Counter(id(module) for _, module in every_use)
        self._own: dict[int, tuple[str, nn.Module]] = {}
        """The stage's path and module, by the id of the whole model's module."""
        for path, module in self.part.modules().values():
            originals = [original for _, original in self.whole.match(split_path(path)).values()]
            if not originals:
                raise AccessError(
                    f"The stage has a module at {path!r}, where the whole model has none. "
                    + KEEP_PATHS
                )
            if path and not _stands_in_for(module, originals[0]):
                self._own[id(originals[0])] = (path, module)

    def has(self, module: nn.Module) -> bool:
        """Whether the stage holds this module of the whole model."""
        return id(module) in self._own

    def path_of(self, module: nn.Module) -> str:
        return self._own[id(module)][0]

    def require(self, module: nn.Module, advice: str) -> None:
        """Raise unless the stage holds all of `module`, as one that is cut in two is changed."""
        path = self._whole_paths[id(module)]
        if not self.has(module):
            raise AccessError(f"{path!r} lies in another stage. {advice}")
        for key, (_, inner) in Tree(module).modules().items():
            if not self.has(inner):
                raise AccessError(
                    f"the stage has only a part of the module {path!r}, without "
                    f"{self._whole_paths[key]!r}. Select a module that lies in one stage."
                )

    def counterpart(self, value: object, advice: str) -> object:
        """The stage's copy of `value`, if that is a module of the whole model; else `value`."""
        if not isinstance(value, nn.Module) or id(value) not in self._whole_paths:
            return value
        if not self.has(value) and not [*value.parameters(), *value.buffers()]:
            return value
        self.require(value, advice)
        return self._own[id(value)][1]

    def sites(self, selector: Selector) -> list[tuple[str, nn.Module]]:
        """The modules of the whole model at which `selector` can fire."""
        return _callable(self.whole, selector, required=True)

    def at(self, selector: Selector, module: nn.Module) -> Selector:
        """`selector`, for one module alone."""
        path = self.path_of(module)
        text = selector.kind.site(path, ".".join(selector.pattern))
        return selector._replace(text=text, path=split_path(path))

    def in_stage(self, selector: Selector, advice: str) -> list[Selector]:
        """Selectors for what `selector` means in the whole model, all of which the stage must have.

        In the stage, a negative index may count a shorter list, and a wildcard may meet stand-ins.
        """
        selector = self.whole.resolve(selector)
        modules = [module for _, module in self.sites(selector)]
        for module in modules:
            self.require(module, advice)
        here = [path for path, _ in _callable(self.part, selector, required=False)]
        if here == [self.path_of(module) for module in modules]:
            return [selector]
        return [self.at(selector, module) for module in modules]

    def items_of_lists(self, paths: Iterable[str]) -> Iterator[tuple[str, bool]]:
        """One module from each item of the lists on `paths`, and whether the stage holds it.

        A slice of a `ModuleList` is numbered from 0 again. No stage can tell that by itself, but
        the stages together then hold some items twice and others never.
        """
        lists = {
            segments[:depth]
            for segments in map(split_path, paths)
            for depth, segment in enumerate(segments)
            if segment.isdecimal()
        }
        for segments in lists:
            for path, item in self.whole.match((*segments, "*")).values():
                for _, module in Tree(item).modules().values():
                    if self._uses[id(module)] == 1 and [*module.parameters(recurse=False)]:
                        yield path, self.has(module)
                        break


def _callable(tree: Tree, selector: Selector, required: bool) -> list[tuple[str, nn.Module]]:
    return [
        (path, module)
        for path, module in tree.select(selector, required).values()
        if not (selector.kind.fires_in_call and tree.why_never_called(path, module))
    ]


def _stands_in_for(module: nn.Module, original: nn.Module) -> bool:
    """Whether `module` is the empty stand-in for an `original` that another stage holds."""
    if isinstance(module, nn.Identity):
        return not isinstance(original, nn.Identity)
    is_empty = not [*module.children(), *module.parameters(), *module.buffers()]
    return is_empty and any(True for _ in original.parameters())


def refuse_what_tracing_changed(part: nn.Module, selectors: Iterable[Selector]) -> None:
    """Refuse the sites that torch's `pipeline()` changes as it rebuilds each module from a graph.

    Such a module takes and returns whichever tensors the graph needs, in an order of its own.
    """
    tree = Tree(part)
    if not isinstance(tree.root, fx.GraphModule):
        return
    for selector in selectors:
        for _, module in tree.select(selector, required=False).values():
            graph = getattr(module, "graph", None)
            if isinstance(graph, fx.Graph):
                results = graph.find_nodes(op="output")[0].all_input_nodes
                if selector.kind is not OUTPUT or selector.pattern or len(results) != 1:
                    raise AccessError(
                        f"{selector.text!r} is in a traced stage, whose modules don't keep their "
                        "arguments, their functions or the order of their results. Select the "
                        "output of a module that returns one tensor, or cut the model by hand."
                    )
