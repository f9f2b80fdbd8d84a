"""`Term` declares one auxiliary loss, and `Schedule` how its weight changes over training."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from accessmix.core.sites.selectors import Selector, Sites, check_ordered, parse_required, spelled
from accessmix.errors import (
    AccessError,
    check_count,
    check_flag,
    check_keys,
    check_number,
    nearest,
    reworded,
)
from accessmix.heads import ModelHead
from accessmix.pickling import Pickled, upgrades


@dataclass(frozen=True)
class Schedule(Pickled):
    """A factor on a term's weight.

    It is 0 before step `start`, rises linearly to 1 over `warmup` steps, stays there for `hold`
    steps, then moves linearly to `final` over `decay` steps. With no `decay` it stays at 1.

    >>> schedule = am.Schedule(start=1, warmup=2, decay=2)
    >>> [schedule(torch.tensor(step)).item() for step in range(7)]
    [0.0, 0.0, 0.5, 1.0, 0.5, 0.0, 0.0]
    """

    start: int = 0
    warmup: int = 0
    hold: int = 0
    decay: int = 0
    final: float = 0.0

    def __post_init__(self) -> None:
        for name in ("start", "warmup", "hold", "decay"):
            object.__setattr__(self, name, check_count(getattr(self, name), f"A schedule's {name}"))
        object.__setattr__(self, "final", check_number(self.final, "A schedule's final"))
        if not self.decay and (self.hold or self.final not in (0, 1)):
            raise AccessError(
                f"{self} would stay at 1 for ever, as hold and final have no effect without decay. "
                "Set decay, to 1 for a sudden change."
            )

    @property
    def end(self) -> int | None:
        """The step from which on the factor is 0, if there is one."""
        ends = self.decay and self.final == 0
        return self.start + self.warmup + self.hold + self.decay if ends else None

    def __call__(self, step: Tensor) -> Tensor:
        # The step is a tensor, as a Python number would make a compiled model recompile each step.
        elapsed = step - self.start
        factor = (elapsed / self.warmup).clamp(0, 1) if self.warmup else (elapsed >= 0).float()
        if self.decay:
            decayed = ((elapsed - self.warmup - self.hold) / self.decay).clamp(0, 1)
            factor = factor * (1 + (self.final - 1) * decayed)
        return factor.to(torch.float32)


GIVEN, SITE, TEACHER = SOURCES = ("given", "site", "teacher")
"""The keys of which an input that is written as a dict has one."""

Batch = Mapping[str, Any]
"""What the caller gives for the terms, usually the batch."""
Count = str | Callable[[Batch], "Tensor | float"]
HeadPart = nn.Module | ModelHead | str | Mapping[str, str]
AUTO, LABELS = "auto", "labels"


class GivenInput(NamedTuple):
    """A further argument of a loss, which the caller gives under `key`."""

    key: str
    fn: Callable[[Any], object] | None = None
    optional: bool = False

    def written(self) -> dict[str, Any]:
        return {GIVEN: self.key, "fn": self.fn, "optional": self.optional}


class SiteInput(NamedTuple):
    """A further argument of a loss, from other sites of the model or from a teacher's."""

    selectors: list[Selector]
    from_teacher: bool
    detach: bool
    fn: Callable[[Any], object] | None = None
    optional: bool = False
    reduction: str | None = None

    def written(self) -> dict[str, Any]:
        source = {TEACHER if self.from_teacher else SITE: spelled(self.selectors)}
        return source | dict(zip(self._fields[2:], self[2:], strict=True))


Input = GivenInput | SiteInput


class Term(Pickled):
    """One auxiliary loss: `loss(head(tensor), *inputs)`, averaged over its sites and calls.

    >>> term = am.Term("blocks.3", F.cross_entropy, head=nn.Linear(64, 10), inputs=["target"])

    Args:
        sites: One selector or several.
        loss: Returns one number. Without it, the tensor is itself the loss.
        weight: The term's factor in the total, or a list with one for each site.
        head: A module for all sites; or the path of one in the model, which stays the model's; or
            `am.heads.ModelHead()`; or `{"teacher": path}`; or a list of these, for a chain.
        per_site: Give each site its own copy of `head`.
        inputs: The loss's further arguments. Each is a key of the batch, or a dict with one of
            "given" (that key), "site" and "teacher" (a selector). A selector has to yield one
            site, or one for each of the term's. The dict may also have "fn", which transforms the
            input; "optional", for None if it is absent; "detach", which stops the gradient into
            another site; and "reduction", which makes one input of several sites.
        reduction: "mean" or "sum" over the sites. A site's calls are always averaged.
        schedule: A factor on the weight, by training step.
        training_only: Leave the term out in eval mode.
        detach: Train the head alone, as a probe.
        takes_from_main: Lower the main loss's weight by this term's, as InterCTC does.
        optional: Leave out the sites that didn't fire, with their partners.
        count: What the loss is a mean over, by which micro-batches are weighted: "examples", the
            batch's key of a mask, or a function of the batch. Ready losses, a `TokenLoss` and
            torch's own losses need none.
        recompute: Run the head and the loss again in backward, to save their memory.
        gradient_share: Adjust the weight until the term's gradient is this multiple of the rest.
        skip_when_ended: Stop running the term, and its teacher, once its schedule has ended at 0.
        mask: The positions that the loss averages over: "auto" for the real tokens of the call
            that the site is in, "labels" for those that predict a label, None for all, or a mask,
            written as one of `inputs`.
        summed: The loss is a function of your own that returns a sum, and not a mean.
    """

    def __init__(
        self,
        sites: Sites,
        loss: Callable[..., Tensor] | None = None,
        weight: float | Sequence[float] = 1.0,
        *,
        head: HeadPart | Sequence[HeadPart] | None = None,
        per_site: bool = False,
        inputs: Iterable[str | Mapping[str, Any]] | str | None = (),
        reduction: str = "mean",
        schedule: Schedule | Mapping[str, Any] | None = None,
        training_only: bool = False,
        detach: bool = False,
        takes_from_main: bool = False,
        optional: bool = False,
        count: Count | None = None,
        recompute: bool = False,
        gradient_share: float | None = None,
        skip_when_ended: bool = False,
        mask: str | Mapping[str, Any] | None = AUTO,
        summed: bool = False,
    ) -> None:
        self.selectors = parse_required(sites)
        self.sites = sites
        self.loss = loss
        self.weight = read_weight(weight)
        self.head = head
        self.per_site = check_flag(per_site, "per_site")
        listed = [inputs] if isinstance(inputs, (str, Mapping)) else inputs or ()
        if not isinstance(listed, Iterable):
            raise AccessError(f"inputs must be a list, not {inputs!r}.")
        self.inputs = [_input(entry, f"inputs[{index}]") for index, entry in enumerate(listed)]
        if isinstance(self.weight, tuple) or any(map(_is_paired, self.inputs)):
            check_ordered(
                sites, "the term pairs its sites with their weights or inputs by position"
            )
        self.reduction = check_reduction(reduction)
        self.schedule = read_schedule(schedule)
        self.training_only = check_flag(training_only, "training_only")
        self.detach = check_flag(detach, "detach")
        self.takes_from_main = check_flag(takes_from_main, "takes_from_main")
        self.optional = check_flag(optional, "optional")
        self.count = read_count(count, "count")
        self.recompute = check_flag(recompute, "recompute")
        self.gradient_share = _share(gradient_share)
        self.skip_when_ended = check_flag(skip_when_ended, "skip_when_ended")
        is_word = mask is None or mask == AUTO
        self.mask: str | Input | None = cast(str, mask) if is_word else _input(mask, "mask")
        self.summed = check_flag(summed, "summed")
        if self.summed and self.count is not None:
            raise AccessError("A sum needs no count. Leave out count, or summed.")
        if isinstance(loss, type) or not (loss is None or callable(loss)):
            raise AccessError(f"loss must be a function or a loss object, as L2(), not {loss!r}.")
        if loss is None and self.inputs:
            raise AccessError("inputs are arguments of a loss, but the term has none. Set loss.")
        parts = head_parts(head)
        if per_site and not any(isinstance(part, nn.Module) for part in parts):
            raise AccessError("per_site copies the head for each site, so head must be a module.")
        self.check_settings()

    def check_settings(self) -> None:
        """Refuse the settings that contradict each other."""
        if self.gradient_share is not None and (self.detach or self.takes_from_main):
            key = "detach" if self.detach else "takes_from_main"
            raise AccessError(
                f"gradient_share sets the weight by the gradient at the site, which doesn't go "
                f"with {key}. Give the term a fixed weight."
            )
        if self.gradient_share is not None and self.weight == 0:
            raise AccessError("gradient_share can't scale a weight of 0. Leave the weight out.")
        if self.skip_when_ended and (self.schedule is None or self.schedule.end is None):
            raise AccessError(
                "skip_when_ended needs a schedule that ends at 0, such as {hold: 1000, decay: 1}."
            )

    def sources(self) -> list[Input]:
        """All that the term reads beside its sites: the loss's inputs, then a mask of its own."""
        return (
            self.inputs
            if self.mask is None or isinstance(self.mask, str)
            else [*self.inputs, self.mask]
        )

    def __copy__(self) -> Term:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        state = {**vars(self), "inputs": [entry.written() for entry in self.inputs]}
        state["sites"] = spelled(state.pop("selectors"))
        if not (self.mask is None or isinstance(self.mask, str)):
            state["mask"] = self.mask.written()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = upgrades["Term"](state)
        known = inspect.signature(Term.__init__).parameters
        vars(self).update(state)  # A subclass may have attributes of its own.
        Term.__init__(self, **{name: value for name, value in state.items() if name in known})

    def __repr__(self) -> str:
        return f"Term({self.sites!r}, {self.loss!r}, weight={self.weight})"


def _is_paired(entry: Input) -> bool:
    if not isinstance(entry, SiteInput) or entry.reduction is not None:
        return False
    return len(entry.selectors) > 1 or any(c in entry.selectors[0].text for c in "*<")


def check_reduction(reduction: object, key: str = "reduction") -> str:
    if reduction not in ("mean", "sum"):
        raise AccessError(f"{key} must be 'mean' or 'sum', not {reduction!r}.")
    return str(reduction)


def read_weight(weight: object) -> float | tuple[float, ...]:
    if isinstance(weight, Sequence) and not isinstance(weight, str) and weight:
        return tuple(check_number(each, f"weight[{index}]") for index, each in enumerate(weight))
    return check_number(weight, "weight")


def _share(share: object) -> float | None:
    number = None if share is None else check_number(share, "gradient_share")
    if number is not None and number <= 0:
        raise AccessError(f"gradient_share must be above 0, not {share!r}. For none, write null.")
    return number


def read_count(count: object, key: str) -> Count | None:
    """A checked count: "examples", a key of the batch, or a function or its dotted path."""
    if count is None or (isinstance(count, str) and "." not in count):
        return count
    if isinstance(count, str) or callable(count):
        return _function(count, key)
    raise AccessError(
        f"{key} must be 'examples', the batch's key of a mask, or a function of the batch, not "
        f"{count!r}."
    )


def head_parts(head: object) -> list[HeadPart]:
    if head is None:
        return []
    parts: list[Any] = list(head) if isinstance(head, (list, tuple)) else [head]
    for part in parts or [head]:
        is_teachers = isinstance(part, Mapping) and list(part) == [TEACHER]
        if not (isinstance(part, (nn.Module, ModelHead, str)) or is_teachers):
            raise AccessError(
                "head must be an nn.Module, a path in the model, am.heads.ModelHead(), "
                f"{{'teacher': path}}, or a list of them, not {part!r}."
            )
    return parts


def locate(path: str, key: str) -> Any:
    """The object at a dotted path."""
    from hydra.utils import get_object

    try:
        return get_object(path)
    except (ImportError, ValueError) as error:
        from accessmix import losses

        ours = nearest(path, [f"accessmix.losses.{name}" for name in losses.__all__], most=1)
        hint = ours if path.startswith("accessmix") else " Give its full dotted path."
        cause = error.__cause__ or error
        raise reworded(cause, f"{key}: can't import {path!r}.{hint} ({cause})") from None


def _function(function: object, key: str) -> Callable[..., Any]:
    found = locate(function, key) if isinstance(function, str) else function
    if isinstance(found, type) or not callable(found):
        raise AccessError(f"{key} must be a function, or the dotted path of one, not {found!r}.")
    return cast(Callable[..., Any], found)


def _input(entry: object, key: str) -> Input:
    if isinstance(entry, str):
        return GivenInput(entry)
    sources = []
    if isinstance(entry, Mapping):
        check_keys(entry, (*SOURCES, "detach", "fn", "optional", "reduction"), key)
        sources = [source for source in SOURCES if source in entry]
    if not isinstance(entry, Mapping) or len(sources) != 1:
        raise AccessError(
            f"{'A mask' if key == 'mask' else 'Each of inputs'} is a key of the batch, "
            "{'given': key}, {'site': selector} or "
            f"{{'teacher': selector}}, not {entry!r}."
        )
    fn = None if entry.get("fn") is None else _function(entry["fn"], f"{key}.fn")
    optional = check_flag(entry.get("optional", False), f"{key}.optional")
    if sources == [GIVEN]:
        check_keys(entry, (GIVEN, "fn", "optional"), key)
        if not isinstance(entry[GIVEN], str):
            raise AccessError(f"{key}.given must be a key of the batch, not {entry[GIVEN]!r}.")
        return GivenInput(entry[GIVEN], fn, optional)
    detach = check_flag(entry.get("detach", False), "detach in inputs")
    reduction = entry.get("reduction")
    reduction = None if reduction is None else check_reduction(reduction, f"{key}.reduction")
    selectors = parse_required(entry[sources[0]])
    if entry.get("reduction") is None:
        check_ordered(entry[sources[0]], f"{key} is paired with the term's sites by position")
    return SiteInput(selectors, sources == [TEACHER], detach, fn, optional, reduction)


def read_schedule(schedule: object) -> Schedule | None:
    if isinstance(schedule, Mapping):
        check_keys(schedule, [field.name for field in dataclasses.fields(Schedule)], "schedule")
        return Schedule(**schedule)
    if schedule is None or isinstance(schedule, Schedule):
        return schedule
    raise AccessError(f"schedule must be a Schedule or a dict of its fields, not {schedule!r}.")
