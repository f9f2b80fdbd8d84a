"""`Term` declares one auxiliary loss, and `Schedule` how its weight changes over training."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn

from accessmix.core.sites.selectors import Selector, Sites, check_ordered, spelled
from accessmix.errors import (
    AccessError,
    check_count,
    check_flag,
    check_keys,
    check_number,
)
from accessmix.losses import TokenLoss
from accessmix.nodes import read_function
from accessmix.pickling import Pickled, upgrades
from accessmix.training.terms.signatures import check_arguments, positional_names
from accessmix.training.terms.sources import (
    HeadPart,
    Input,
    Origin,
    SiteInput,
    read_input,
    read_inputs,
    read_origin,
    read_stages,
    written_inputs,
)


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


Batch = Mapping[str, Any]
"""What the caller gives for the terms, usually the batch."""
Count = str | Callable[[Batch], "Tensor | float"]
AUTO, LABELS = "auto", "labels"


class Term(Pickled):
    """One auxiliary loss: `loss(head(tensor), *inputs)`, averaged over its sites and calls.

    >>> term = am.Term("blocks.3", F.cross_entropy, head=nn.Linear(64, 10), inputs=["target"])

    Args:
        sites: One selector or several. A dict is written as one of `inputs`: it may take another
            term's result, one call of a site, several sites joined, or a view's sites.
        loss: Returns one number, or a dict of them, which are added up. Without it, the tensor is
            itself the loss, unless another term reads this one's head.
        weight: The term's factor in the total, or a list with one for each site.
        head: A module or a function for all sites; or the path of a module in the model, which
            stays the model's; or `am.heads.ModelHead()`; or `{"teacher": path}`; or
            `{"module": one of those, "inputs": [...]}`; or a list of these, for a chain.
        per_site: Give each site its own copy of `head`.
        inputs: The loss's further arguments, as a list, or as a dict by keyword. Each is a key of
            the batch, or a dict with one of "given" (that key), "site" and "teacher" (a selector)
            and "term" (a name). A selector has to yield one site, or one for each of the term's.
            The dict may also have "fn", which transforms the input; "optional", for None if it is
            absent; "detach", which stops the gradient; "reduction", which makes one input of
            several sites; "call", for one call alone; and "shift", for a later position's value.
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
        lr: The learning rate of the term's own modules.
        metrics: Name -> a function that gets what the loss gets and returns a mean, for the logs.
    """

    def __init__(
        self,
        sites: Sites | Mapping[str, Any],
        loss: Callable[..., Tensor] | None = None,
        weight: float | Sequence[float] = 1.0,
        *,
        head: HeadPart | Sequence[HeadPart] | None = None,
        per_site: bool = False,
        inputs: Iterable[str | Mapping[str, Any]] | Mapping[str, Any] | str | None = (),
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
        lr: float | None = None,
        metrics: Mapping[str, Callable[..., Any] | str] | None = None,
    ) -> None:
        origin = self._origin = read_origin(sites)
        is_own = isinstance(origin, SiteInput) and not origin.from_teacher
        self.selectors: list[Selector] = origin.selectors if is_own else []  # type: ignore[union-attr]
        self.sites = sites
        self.loss = loss
        self.weight = read_weight(weight)
        self.head = head
        self.per_site = check_flag(per_site, "per_site")
        self.inputs, self.keywords = _in_order_of(loss, *read_inputs(inputs, "inputs"))
        if isinstance(self.weight, tuple) or any(
            map(_is_paired, self.inputs + self.head_sources())
        ):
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
        self.mask: str | Input | None = cast(str, mask) if is_word else read_input(mask, "mask")
        self.summed = check_flag(summed, "summed")
        self.lr = None if lr is None else check_number(lr, "lr")
        self.metrics = _read_metrics(metrics)
        if self.lr is not None and self.lr <= 0:
            raise AccessError(
                f"lr must be above 0, not {lr!r}. To keep a head as it is, freeze it."
            )
        if self.summed and self.count is not None:
            raise AccessError("A sum needs no count. Leave out count, or summed.")
        if isinstance(loss, type) or not (loss is None or callable(loss)):
            raise AccessError(f"loss must be a function or a loss object, as L2(), not {loss!r}.")
        if loss is None and self.inputs:
            raise AccessError("inputs are arguments of a loss, but the term has none. Set loss.")
        if per_site and not any(isinstance(stage.part, nn.Module) for stage in self.stages):
            raise AccessError("per_site copies the head for each site, so head must be a module.")
        self.check_settings()

    @property
    def head(self) -> Any:
        return self._head

    @head.setter
    def head(self, head: Any) -> None:
        self._head, self.stages = head, read_stages(head)

    def origin(self) -> Origin:
        """Where the tensors come from that go through the head."""
        origin = self._origin
        return origin._replace(selectors=self.selectors) if self.selectors else origin  # type: ignore[call-arg]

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

    def loss_sources(self) -> list[Input]:
        """The loss's inputs, then a mask of the term's own."""
        is_word = self.mask is None or isinstance(self.mask, str)
        return self.inputs if is_word else [*self.inputs, self.mask]  # type: ignore[list-item]

    def head_sources(self) -> list[Input]:
        return [entry for stage in self.stages for entry in stage.inputs]

    def sources(self) -> list[Input]:
        """All that the term reads beside its sites."""
        return self.loss_sources() + self.head_sources()

    def set_sources(self, sources: Iterable[Input]) -> None:
        """Put other entries in the places of the `sources`."""
        rest = iter(sources)
        self.inputs = [next(rest) for _ in self.inputs]
        if not (self.mask is None or isinstance(self.mask, str)):
            self.mask = next(rest)
        self.stages = [s._replace(inputs=tuple(next(rest) for _ in s.inputs)) for s in self.stages]

    def __copy__(self) -> Term:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        derived = ("_origin", "selectors", "_head", "stages", "keywords")
        state = {key: value for key, value in vars(self).items() if key not in derived}
        state |= {"head": self.head, "inputs": written_inputs(self.inputs, self.keywords)}
        is_dict = isinstance(self.sites, Mapping)
        state["sites"] = self.origin().written() if is_dict else spelled(self.selectors)
        if not (self.mask is None or isinstance(self.mask, str)):
            state["mask"] = self.mask.written()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = upgrades["Term"](state)
        known = inspect.signature(Term.__init__).parameters
        # A subclass may have attributes of its own.
        vars(self).update({name: value for name, value in state.items() if name not in known})
        Term.__init__(self, **{name: value for name, value in state.items() if name in known})

    def __repr__(self) -> str:
        return f"Term({self.sites!r}, {self.loss!r}, weight={self.weight})"


def _in_order_of(
    loss: Any, inputs: list[Input], keywords: tuple[str, ...]
) -> tuple[list[Input], tuple[str, ...]]:
    """Inputs by keyword as a list, if the loss takes them so. A mask is found by its position."""
    if not keywords or not callable(loss):
        return inputs, keywords
    if isinstance(loss, TokenLoss):
        names = [*loss.argument_names, "mask"]
    else:
        check_arguments(loss, "its loss", 1, keywords)
        names = positional_names(loss)
    wanted = names[1 : len(keywords) + 1]
    if set(wanted) != set(keywords):
        return inputs, keywords
    return [inputs[keywords.index(name)] for name in wanted], ()


def _read_metrics(metrics: object) -> dict[str, Callable[..., Any]]:
    if not isinstance(metrics, Mapping) and metrics is not None:
        raise AccessError(f"metrics must be a dict from name to function, not {metrics!r}.")
    given = (metrics or {}).items()
    return {str(name): read_function(f, f"metrics.{name}") for name, f in given if f is not None}


class TermSet:
    """Several terms that are written for the model when they are put on it."""

    def terms(self, name: str, model: nn.Module) -> dict[str, Term]:
        """The terms, by names that start with `name`."""
        raise NotImplementedError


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
        return read_function(count, key)
    raise AccessError(
        f"{key} must be 'examples', the batch's key of a mask, or a function of the batch, not "
        f"{count!r}."
    )


def read_schedule(schedule: object) -> Schedule | None:
    if isinstance(schedule, Mapping):
        check_keys(schedule, [field.name for field in dataclasses.fields(Schedule)], "schedule")
        return Schedule(**schedule)
    if schedule is None or isinstance(schedule, Schedule):
        return schedule
    raise AccessError(f"schedule must be a Schedule or a dict of its fields, not {schedule!r}.")
