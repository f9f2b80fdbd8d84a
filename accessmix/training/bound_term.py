"""`BoundTerm`: a term bound to a model. It owns the term's heads, and computes its values."""

from __future__ import annotations

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn

from accessmix.core.compat import by_number
from accessmix.core.sites.selectors import parse_required, split_path
from accessmix.core.sites.tree import Tree
from accessmix.errors import AccessError, check_flag, errors_start_with
from accessmix.training import adapters, heads
from accessmix.training.pairing import Evaluation
from accessmix.training.term import (
    TEACHER,
    SiteInput,
    Term,
    check_reduction,
    head_parts,
    read_schedule,
    read_weight,
)
from accessmix.training.term_value import Surroundings, Value, value_of

__all__ = ["BoundTerm", "BoundTerms", "Surroundings"]

_SETTINGS: dict[str, Callable[[object], object]] = {
    "weight": read_weight,
    "schedule": read_schedule,
    "reduction": check_reduction,
    "training_only": lambda value: check_flag(value, "training_only"),
    "detach": lambda value: check_flag(value, "detach"),
    "takes_from_main": lambda value: check_flag(value, "takes_from_main"),
}
"""What a user may read and set as `model.terms.<name>.weight`, each with its check."""
_FIXED = (
    *("sites", "inputs", "per_site", "optional", "count"),
    *("recompute", "gradient_share", "skip_when_ended"),
)

Link = int | tuple[str, ...] | str
"""One part of a chained head: the position of a module of the term's own, a path in the model, or
the text of a path in a teacher, who may be replaced."""


def _setting(name: str) -> property:
    return property(lambda self: getattr(self.term, name))


class BoundTerm(nn.Module):
    weight, schedule, reduction, training_only, detach, takes_from_main = map(_setting, _SETTINGS)

    # A term from an earlier release's pickle has none of these attributes.
    chain: tuple[Link, ...] = ()
    base_path = ""
    weight_as_tensor: Tensor | None = None
    """It is set for a weight that changes often, as compiled code guards on a number's value."""
    is_portion = False
    """Whether it is one stage's part of a term, with a weight and a reduction to suit that."""

    def __init__(self, name: str, term: Term, net: nn.Module, base_path: str = "") -> None:
        """`base_path` is left out of the names of heads."""
        super().__init__()
        self.name = name
        self.number = by_number.number_of(self)
        self.training = net.training
        self.term = copy.copy(term)
        self.base_path = base_path
        tree = Tree(net)
        paths = {id(module): path for path, module in tree.modules().values()}
        # A head or a loss that is part of the model is not registered here a second time.
        self.head: nn.Module | None = None
        self.head_path: tuple[str, ...] | None = None
        self.heads = nn.ModuleDict()
        self.loss = None if id(term.loss) in paths else term.loss
        with errors_start_with("head"):
            head = self._bind_head(tree, paths)
        self.head = None if term.per_site else head
        # A list doesn't register what it holds.
        self.templates: list[nn.Module] = [head] if term.per_site and head is not None else []
        if term.per_site:
            for site in heads.foreseeable_sites(
                tree, adapters.in_base_model(tree, term._selectors)
            ):
                self.add_head(site)
        for index, entry in enumerate(term._inputs):
            if isinstance(entry.fn, nn.Module) and id(entry.fn) not in paths:
                self.add_module(f"fn{index}", entry.fn)

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self.number = by_number.number_of(self)

    def _bind_head(self, tree: Tree, paths: dict[int, str]) -> nn.Module | None:
        """Note where the head's parts are, and return what the term has to own."""
        own: list[nn.Module] = []
        links: list[Link] = []
        parts = head_parts(self.term.head)
        # A module of the model is copied for each site only if it is the whole head.
        copies_any = self.term.per_site and len(parts) == 1
        for part in parts:
            if isinstance(part, str):
                links += heads.paths_of_head(tree, parse_required(part))
            elif not isinstance(part, nn.Module):
                links.append(str(part[TEACHER]))
            elif id(part) in paths and not copies_any:
                links.append(split_path(paths[id(part)]))
            else:
                links.append(len(own))
                own.append(part)
        if self.term.per_site and not own:
            raise AccessError("per_site copies new modules, but all of these are the model's.")
        if () in links:
            raise AccessError("it must be one module's path, and not the whole model.")
        if len(links) > 1 or any(isinstance(link, str) for link in links):
            self.chain = tuple(links)
            return nn.ModuleList(own) if own else None
        if links and isinstance(links[0], tuple):
            self.head_path = links[0]
        return own[0] if own else None

    def change(self, name: str, value: object) -> None:
        """Set one of the `_SETTINGS`."""
        with errors_start_with(f"In the term {self.name!r}"):
            changed = copy.copy(self.term)
            setattr(changed, name, _SETTINGS[name](value))
            changed.check_settings()
        vars(self.term).update(vars(changed))
        if name == "weight":
            self.weight_as_tensor = None

    def __setattr__(self, name: str, value: object) -> None:
        # Another stage may have counted no steps for a first schedule.
        is_new_schedule = self.is_portion and name == "schedule" and self.term.schedule is None
        if is_new_schedule or (self.is_portion and name in ("weight", "reduction", "head", "loss")):
            raise AccessError(
                f"The {name} of the term {self.name!r} can't be set here, as its sites lie in "
                "several stages. Make the stages anew, or for a weight, call set_weight on all."
            )
        if name in _SETTINGS:
            self.change(name, value)
            return
        is_built = "templates" in vars(self)
        if name in _FIXED or (name == "head" and is_built and self.term.per_site):
            raise AccessError(
                f"The {name} of the term {self.name!r} can't be changed once it is bound to a "
                "model. Make a new WithAuxLosses, or attach again, and load the old state_dict."
            )
        if name == "head" and is_built:
            self.head_path, self.chain = None, ()
        super().__setattr__(name, value)  # type: ignore[arg-type]

    def _head_name(self, site: str) -> str:
        return heads.head_name(site.removeprefix(self.base_path + ".") if self.base_path else site)

    def add_head(self, site: str) -> nn.Module:
        name = self._head_name(site)
        if name not in self.heads:
            self.heads[name] = copy.deepcopy(self.templates[0])
        return self.heads[name]

    def own_heads(self) -> list[nn.Module]:
        return [*([] if self.head is None else [self.head]), *self.heads.values()]

    def paths_in_teachers(self) -> list[str]:
        return [link for link in self.chain if isinstance(link, str)]

    def reads_teachers(self) -> bool:
        sites = [each for each in self.term._inputs if isinstance(each, SiteInput)]
        return any(each.from_teacher for each in sites) or bool(self.paths_in_teachers())

    def loss_function(self) -> Callable[..., Tensor] | None:
        return self.term.loss if self.loss is None else self.loss

    def _own_head(self, site: str) -> nn.Module | None:
        if not self.term.per_site:
            return self.head
        if self._head_name(site) not in self.heads:
            raise AccessError(
                f"The term {self.name!r} has no head for {site!r} yet. Call "
                "model.materialize(x, ...) once, before you build the optimiser."
            )
        return self.heads[self._head_name(site)]

    def links(self, site: str, net: nn.Module) -> list[nn.Module | str]:
        """The parts of the head at `site`. One that is a teacher's is the text of its path."""
        own = self._own_head(site)
        if not self.chain:
            head = own if self.head_path is None else heads.module_at(net, self.head_path)
            return [] if head is None else [head]
        found: list[nn.Module | str] = []
        for link in self.chain:
            if isinstance(link, int):
                assert own is not None
                found.append(own.get_submodule(str(link)))
            else:
                found.append(link if isinstance(link, str) else heads.module_at(net, link))
        return found

    def value(self, evaluation: Evaluation, around: Surroundings) -> Value:
        """The unweighted loss of one call of one site."""
        where = f"The term {self.name!r} at {evaluation.calls.site!r}"
        links = self.links(evaluation.calls.site, around.net)
        must_train = self.training and torch.is_grad_enabled() and not self.term.detach
        return value_of(
            evaluation, around, self.term, links, self.loss_function(), must_train, where
        )


class BoundTerms(nn.Module):
    """`model.terms`: one child for each term, by its name."""

    def __setattr__(self, name: str, value: object) -> None:
        if isinstance(value, (Term, nn.Module)):
            raise AccessError(
                f"The term {name!r} can't be added or replaced once the terms are bound to a "
                "model. Set its weight or another setting, or make a new WithAuxLosses."
            )
        super().__setattr__(name, value)  # type: ignore[arg-type]
