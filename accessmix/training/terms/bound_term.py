"""`BoundTerm`: a term bound to a model. It owns the term's heads, and holds its settings."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import Self

from accessmix import torch_private
from accessmix.core.sites.selectors import parse_required, split_path
from accessmix.core.sites.tree import Tree
from accessmix.engines import graphs
from accessmix.errors import AccessError, check_flag, errors_start_with, listed
from accessmix.heads import ForModel, ModelHead
from accessmix.model import adapters
from accessmix.model.survey import module_at
from accessmix.training.terms import heads
from accessmix.training.terms.criteria import criterion_of
from accessmix.training.terms.sources import TEACHER, SiteInput, Stage
from accessmix.training.terms.term import AUTO, Term, check_reduction, read_schedule, read_weight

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
    *("sites", "inputs", "per_site", "optional", "count", "mask", "summed"),
    *("recompute", "gradient_share", "skip_when_ended", "lr", "metrics"),
)

NO_SHIFT = (
    "with a shift, some positions have to be left out, which this loss can't do. Use a ready loss, "
    "one of torch's, or subclass am.losses.TokenLoss."
)

Link = int | tuple[str, ...] | str | ModelHead
"""One part of a head: the position of a module of the term's own, a path in the model, the text of
a path in a teacher, who may be replaced, or the model's way to its logits."""


def _setting(name: str) -> property:
    return property(lambda self: getattr(self.term, name))


class BoundTerm(nn.Module):
    weight, schedule, reduction, training_only, detach, takes_from_main = map(_setting, _SETTINGS)

    def __init__(
        self, name: str, term: Term, tree: Tree, paths: dict[int, str], base_path: str
    ) -> None:
        """Bind `term` to a model whose modules have `paths`. Heads' names omit `base_path`."""
        super().__init__()
        self.is_portion = False
        """Whether this is one stage's part of a term, with a weight and reduction to suit that."""
        self.name, self.base_path = name, base_path
        self.number = graphs.number_of(self)
        self.training = tree.root.training
        self.term = copy.copy(term)
        self.written_weight = term.weight
        self.weight_as_tensor: Tensor | None = None
        """A weight that was set, in a tensor, as compiled code guards on a number's value."""
        self.has_changed = True
        """Whether the model has yet to be read for this loss and this head."""
        self.is_read = False
        """Whether another term reads the result of its head."""
        # A head or a loss that is part of the model is not registered here a second time.
        self.head: nn.Module | None = None
        self.heads = nn.ModuleDict()
        self.loss = None if id(term.loss) in paths else term.loss
        self._choose_criterion(term.loss)
        with errors_start_with("head"):
            head = self._bind_head(tree, paths)
        self.head = None if term.per_site else head
        selectors = adapters.in_base_model(tree, term.selectors)
        most_sites = sum(len(tree.select(each)) for each in selectors)
        self.saved_weight = SavedWeight(self, max(most_sites, len(as_tuple(term.weight))))
        # A list doesn't register what it holds.
        self.templates: list[nn.Module] = [head] if term.per_site and head is not None else []
        for site in heads.foreseeable_sites(tree, selectors) if term.per_site else []:
            self.add_head(site)
        for index, entry in enumerate(term.sources()):
            if isinstance(entry.fn, nn.Module) and id(entry.fn) not in paths:
                self.add_module(f"fn{index}", entry.fn)
        if term.lr is not None and head is None and not [*self.parameters()]:
            raise AccessError("lr is for the term's own modules, but it has none. Leave it out.")
        self.follows_steps = bool(self.step_followers())

    def _choose_criterion(self, loss: Any) -> None:
        criterion, term = criterion_of(loss, self.term.summed), self.term
        if not criterion.follows_masks and term.mask not in (AUTO, None):
            raise AccessError(
                "mask can't be applied to this loss, which gets the whole tensors. Subclass "
                "am.losses.TokenLoss, or give your function the mask among its inputs."
            )
        if term.keywords and not criterion.takes_keywords:
            raise AccessError(
                f"{listed(term.keywords)} are not the arguments that follow the first in this "
                "loss. Give its inputs as a list, and bind its options with functools.partial."
            )
        shifted = [i for i, entry in enumerate(term.loss_sources()) if entry.shift]
        if shifted and not criterion.takes_shifts:
            raise AccessError(NO_SHIFT)
        if criterion.mask_index in shifted and criterion.mask_index < len(term.inputs):
            raise AccessError(
                "the loss's own mask can't have a shift. Write it as the term's mask."
            )
        if criterion.mask_index is not None:
            wanted = criterion.mask_index
            if not wanted <= len(term.inputs) <= wanted + 1:
                raise AccessError(
                    f"{type(loss).__name__} takes {wanted} inputs after the site, and then an "
                    f"optional mask, but the term has {len(term.inputs)}."
                )
        if term.optional and getattr(loss, "sync", False) is True and criterion.reads_router:
            raise AccessError(
                "with sync=True all ranks have to run the same routers, so none is optional."
            )
        self.criterion = criterion

    def _bind_head(self, tree: Tree, paths: dict[int, str]) -> nn.Module | None:
        """Note where the head's parts are, and return what the term has to own."""
        own: list[nn.Module] = []
        links: list[Link] = []
        stages, self.stage_starts = self.term.stages, [0]
        """For each stage of the head, and for its end, the index in `chain`."""
        # A module of the model is copied for each site only if it is the whole head.
        copies_any = self.term.per_site and len(stages) == 1
        for stage in stages:
            part = heads.function_or_path(tree, stage.part)
            if isinstance(part, str):
                links += heads.paths_of_head(tree, parse_required(part))
            elif isinstance(part, ModelHead):
                links.append(part)
            elif not isinstance(part, nn.Module):
                links.append(str(part[TEACHER]))
            elif id(part) in paths and not copies_any:
                links.append(split_path(paths[id(part)]))
            else:
                links.append(len(own))
                own.append(part)
                for module in [each for each in part.modules() if isinstance(each, ForModel)]:
                    module.build_once(tree.root)
            is_one_module = len(links) == self.stage_starts[-1] + 1
            if (stage.inputs and not is_one_module) or (
                stage.frozen and isinstance(links[-1], int)
            ):
                raise AccessError(f"inputs and frozen are for one module, not for {stage.part!r}.")
            self.stage_starts.append(len(links))
        if self.term.per_site and not own:
            raise AccessError("per_site copies new modules, but all of these are the model's.")
        if () in links:
            raise AccessError("it must be one module's path, and not the whole model.")
        self.chain = tuple(links)
        return None if not own else own[0] if len(links) == 1 else nn.ModuleList(own)

    def saved(self) -> dict[str, Any]:
        """What a pickle holds of the term. `Step.restore` takes that."""
        term = copy.copy(self.term)
        own = self.templates[0] if self.templates else self.head
        links, starts = heads.as_written(self.chain, own), self.stage_starts
        # A path that stands for several modules stays as it is, so that stages keep their numbers.
        term.head = [
            (stage._replace(part=links[start]) if end == start + 1 else stage).written()
            for stage, start, end in zip(term.stages, starts, starts[1:], strict=False)
        ] or None
        term.loss, term.weight = self.loss_function(), self.written_weight
        return {"term": term, "heads": dict(self.heads), "training": self.training}

    def change(self, name: str, value: object) -> None:
        """Set one of the `_SETTINGS`."""
        with errors_start_with(f"In the term {self.name!r}"):
            changed = copy.copy(self.term)
            setattr(changed, name, _SETTINGS[name](value))
            changed.check_settings()
        vars(self.term).update(vars(changed))
        if name == "weight":
            self.saved_weight.note(changed.weight)

    def use_weight(self, weight: float | tuple[float, ...] | None) -> None:
        """Put `weight` in force. None is the weight that the term was written with."""
        self.term.weight = self.written_weight if weight is None else weight
        is_number = isinstance(weight, float)
        self.weight_as_tensor = torch.tensor(weight, device="cpu") if is_number else None

    def __setattr__(self, name: str, value: Any) -> None:
        if _is_its_child(self, name, value):
            return
        is_built = "templates" in vars(self)
        # Another stage may have counted no steps for a first schedule.
        is_fixed_in_portion = name in ("weight", "reduction", "head", "loss") or (
            name == "schedule" and self.term.schedule is None
        )
        if is_built and self.is_portion and is_fixed_in_portion:
            raise AccessError(
                f"The {name} of the term {self.name!r} can't be set here, as its sites lie in "
                "several stages. Make the stages anew, or for a weight, call set_weight on all."
            )
        if name in _SETTINGS:
            self.change(name, value)
            return
        has_fixed_head = is_built and (
            self.term.per_site or self.is_read or self.term.head_sources()
        )
        if name in _FIXED or (name == "head" and has_fixed_head):
            raise AccessError(
                f"The {name} of the term {self.name!r} can't be changed once it is bound to a "
                "model. Make a new WithAuxLosses, or attach again, and load the old state_dict."
            )
        if name == "loss" and is_built:
            with errors_start_with(f"In the term {self.name!r}"):
                self._choose_criterion(value)
        if name == "head" and is_built:
            self.term.head = value
            self.chain = () if value is None else (0,)
            self.stage_starts = [0, 1][: len(self.chain) + 1]
            value = None if value is None else self.term.stages[0].part
        super().__setattr__(name, value)
        if name in ("head", "loss") and is_built:
            self.has_changed, self.follows_steps = True, bool(self.step_followers())

    def step_followers(self) -> list[Any]:
        """The term's own heads and its loss, as far as they want to know when a step ends."""
        templates = [] if self.heads else [m for each in self.templates for m in each.modules()]
        parts = [*self.modules(), *templates, self.loss_function()]
        return [each for each in parts if hasattr(each, "after_optimizer_step")]

    def is_only_a_head(self) -> bool:
        return self.is_read and self.loss_function() is None

    def stage_at(self, link: int) -> tuple[Stage, int]:
        """The stage that a link of `chain` belongs to, and its first input's index as a source."""
        number = len([start for start in self.stage_starts[1:] if start <= link])
        earlier = sum([len(stage.inputs) for stage in self.term.stages[:number]])
        return self.term.stages[number], len(self.term.loss_sources()) + earlier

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
        sites = [each for each in self.term.sources() if isinstance(each, SiteInput)]
        return any(each.from_teacher for each in sites) or bool(self.paths_in_teachers())

    def count_needs_teachers(self) -> bool:
        """Whether a teacher gives the term's mask or target, or decides which sites count."""
        sources, criterion = self.term.loss_sources(), self.criterion
        has_target = criterion.target_decides or getattr(self.loss_function(), "ignore_index", None)
        deciding = [criterion.mask_index, len(self.term.inputs), *([0] if has_target else [])]
        is_taught = any(
            getattr(e, "from_teacher", False) for i, e in enumerate(sources) if i in deciding
        )
        return is_taught or self.term.optional or criterion.counts_scores

    def loss_function(self) -> Any:
        return self.term.loss if self.loss is None else self.loss

    def syncs_balance(self) -> bool:
        return self.criterion.reads_router and getattr(self.loss_function(), "sync", False)

    def _own_head(self, site: str) -> Any:
        if not self.term.per_site:
            return self.head
        if self._head_name(site) not in self.heads:
            raise AccessError(
                f"The term {self.name!r} has no head for {site!r} yet. Call "
                "model.materialize(x, ...) once, before you build the optimiser."
            )
        return self.heads[self._head_name(site)]

    def links(self, site: str | None, net: nn.Module) -> list[nn.Module | str | ModelHead]:
        """The parts of the head at `site`, or at any. A teacher's is the text of its path."""
        is_template = site is None and self.templates
        own = self.templates[0] if is_template else self._own_head(site or "")
        found: list[nn.Module | str | ModelHead] = []
        for link in self.chain:
            if isinstance(link, int):
                found.append(own if len(self.chain) == 1 else own.get_submodule(str(link)))
            else:
                found.append(module_at(net, link) if isinstance(link, tuple) else link)
        return found


class BoundTerms(nn.Module):
    """`model.terms`: one child for each term, by its name."""

    mode_was_chosen = False
    """Whether `train()` or `eval()` was called. Until then, the mode is the model's first one."""

    def train(self, mode: bool = True) -> Self:
        self.mode_was_chosen = True
        return super().train(mode)

    def __setattr__(self, name: str, value: object) -> None:
        if isinstance(value, (Term, nn.Module)) and not _is_its_child(self, name, value):
            raise AccessError(
                f"The term {name!r} can't be added or replaced once the terms are bound to a "
                "model. Set its weight or another setting, or make a new WithAuxLosses."
            )
        super().__setattr__(name, value)  # type: ignore[arg-type]


def _is_its_child(module: nn.Module, name: str, value: object) -> bool:
    """Code that unwraps a model, as Accelerate's does, assigns each child to its own place."""
    return isinstance(value, nn.Module) and torch_private.children(module).get(name) is value


Weight = float | tuple[float, ...]


def as_tuple(weight: Weight) -> tuple[float, ...]:
    return weight if isinstance(weight, tuple) else (weight,)


class SavedWeight:
    """A weight that was set on a term, as a tensor for checkpoints.

    Its first number is 0 for no weight, -1 for a single one, or else the length of a list. Its size
    is fixed, because a distributed checkpoint is loaded into the tensors of a new model.
    """

    def __init__(self, bound: Any, most_sites: int) -> None:
        self._bound = weakref.ref(bound)
        with torch.inference_mode(False):
            self._value = torch.zeros(1 + most_sites, dtype=torch.float32, device="cpu")
        self._seen_version = torch_private.version(self._value)

    def note(self, weight: Weight | None) -> None:
        numbers = (
            [0]
            if weight is None
            else [len(weight), *weight]
            if isinstance(weight, tuple)
            else [-1, weight]
        )
        numbers += [0] * (len(self._value) - len(numbers))
        self._value.resize_(len(numbers)).copy_(torch.tensor(numbers, dtype=torch.float32))
        self._seen_version = torch_private.version(self._value)
        self._bound().use_weight(weight)  # type: ignore[union-attr]

    def follow(self) -> None:
        """Take over what has been written into the entry."""
        if torch_private.version(self._value) != self._seen_version:
            self.load({"value": self._value})

    def state(self) -> dict[str, Tensor]:
        return {"value": self._value}

    def load(self, state: dict[str, Tensor]) -> None:
        length, *numbers = map(_shortest, state["value"].tolist())
        self.note(
            None if not length else numbers[0] if length < 0 else tuple(numbers[: int(length)])
        )


def _shortest(number: float) -> float:
    """The short decimal that a float32 stands for: 0.1, and not the float32 nearest to it."""
    short = float(f"{number:.7g}")
    return (
        short if torch.tensor(short, dtype=torch.float32, device="cpu").item() == number else number
    )
