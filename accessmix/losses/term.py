"""`Term`: the declaration of one auxiliary loss, from Python or from a config."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from accessmix.config import plain
from accessmix.core.selectors import Selector, Sites, parse_required
from accessmix.errors import AccessError, check_flag, check_keys, check_number, nearest
from accessmix.losses.schedule import Schedule

GIVEN, SITE, TEACHER = "aux_inputs", "site", "teacher"


class Input(NamedTuple):
    """Where a further argument of a loss comes from."""

    source: str
    key: str  # In `aux_inputs`; empty for the other sources.
    selectors: list[Selector]
    detach: bool


class Term:
    """One auxiliary loss: `loss(head(tensor), *inputs)`, averaged over its sites and calls.

    >>> term = am.Term("blocks.3", F.cross_entropy, head=nn.Linear(64, 10), inputs=["target"])

    Args:
        sites: One selector or several.
        loss: Returns one number. Without it, the tensor is itself the loss.
        weight: The term's factor in the total.
        head: A module for all sites, or the path of one in the model, which stays the model's.
        per_site: Give each site its own copy of `head`.
        inputs: The loss's further arguments. Each is a key of `aux_inputs`, `{"site": selector}`
            or `{"teacher": selector}`. A selector has to yield one site, or one for each of the
            term's. Add `"detach": True` to stop the gradient into another site.
        reduction: "mean" or "sum" over the sites. A site's calls are always averaged.
        schedule: A factor on the weight, by training step.
        training_only: Leave the term out in eval mode.
        detach: Train the head alone, as a probe.
        takes_from_main: Lower the main loss's weight by this term's, as InterCTC does.
    """

    def __init__(
        self,
        sites: Sites,
        loss: Callable[..., Tensor] | None = None,
        weight: float = 1.0,
        *,
        head: nn.Module | str | None = None,
        per_site: bool = False,
        inputs: Iterable[str | Mapping[str, Any]] | str | None = (),
        reduction: str = "mean",
        schedule: Schedule | Mapping[str, Any] | None = None,
        training_only: bool = False,
        detach: bool = False,
        takes_from_main: bool = False,
    ) -> None:
        self._selectors = parse_required(sites)
        self.sites = sites
        self.loss = loss
        self.weight = check_number(weight, "weight")
        self.head = head
        self.per_site = check_flag(per_site, "per_site")
        listed = [inputs] if isinstance(inputs, (str, Mapping)) else inputs or ()
        if not isinstance(listed, Iterable):
            raise AccessError(f"inputs must be a list, not {inputs!r}.")
        self._inputs = [_input(entry) for entry in listed]
        self.reduction = reduction
        self.schedule = _schedule(schedule)
        self.training_only = check_flag(training_only, "training_only")
        self.detach = check_flag(detach, "detach")
        self.takes_from_main = check_flag(takes_from_main, "takes_from_main")
        if isinstance(loss, type) or not (loss is None or callable(loss)):
            raise AccessError(f"loss must be a function or a loss object, as L2(), not {loss!r}.")
        if loss is None and self._inputs:
            raise AccessError("inputs are arguments of a loss, but the term has none. Set loss.")
        if not (head is None or isinstance(head, (nn.Module, str))):
            raise AccessError(f"head must be an nn.Module or a path in the model, not {head!r}.")
        if per_site and not isinstance(head, nn.Module):
            raise AccessError("per_site copies the head for each site, so head must be a module.")
        if reduction not in ("mean", "sum"):
            raise AccessError(f"reduction must be 'mean' or 'sum', not {reduction!r}.")

    def __repr__(self) -> str:
        return f"Term({self.sites!r}, {self.loss!r}, weight={self.weight})"


def _input(entry: object) -> Input:
    if isinstance(entry, str):
        return Input(GIVEN, entry, [], False)
    if isinstance(entry, Mapping):
        check_keys(entry, (SITE, TEACHER, "detach"), "inputs")
        if (SITE in entry) != (TEACHER in entry):
            source = SITE if SITE in entry else TEACHER
            detach = check_flag(entry.get("detach", False), "detach in inputs")
            return Input(source, "", parse_required(entry[source]), detach)
    raise AccessError(
        "Each of inputs is a key of aux_inputs, {'site': selector} or {'teacher': selector}, "
        f"not {entry!r}."
    )


def _schedule(schedule: object) -> Schedule | None:
    if isinstance(schedule, Mapping):
        check_keys(schedule, [field.name for field in dataclasses.fields(Schedule)], "schedule")
        return Schedule(**schedule)
    if schedule is None or isinstance(schedule, Schedule):
        return schedule
    raise AccessError(f"schedule must be a Schedule or a dict of its fields, not {schedule!r}.")


def read_terms(terms: Any) -> dict[str, Term]:
    """Terms from a mapping of `Term`s, of config nodes, or of None for a term that is off."""
    terms = plain({} if terms is None else terms, "the terms")
    if not isinstance(terms, Mapping):
        raise AccessError(
            f"The terms must be a mapping from name to Term, not {terms!r}. Hydra gives a group's "
            "option as plain text when it can't find the group: add pkg://accessmix.conf to "
            "hydra.searchpath."
        )
    read = {}
    for name, term in terms.items():
        if not isinstance(name, str) or not name or "." in name:
            raise AccessError(f"A term's name must be text with no '.', not {name!r}.")
        if term is not None:
            try:
                read[name] = term if isinstance(term, Term) else _from_node(plain(term, "it"))
            except AccessError as error:
                raise AccessError(f"In the term {name!r}: {error}") from error
    return read


def _from_node(node: object) -> Term:
    if not isinstance(node, Mapping):
        raise AccessError(
            f"expected a Term, or its keys (sites, loss, weight, ...) under the name, not {node!r}."
        )
    options = {key: value for key, value in node.items() if not _is_hydra_key(key)}
    check_keys(options, inspect.signature(Term).parameters, "the term")
    if options.get("sites") is None:
        raise AccessError("the key 'sites' is missing. Give a selector, such as blocks.3.")
    if isinstance(options.get("loss"), str):
        options["loss"] = _locate(options["loss"], "loss")
    for key in ("loss", "head", "schedule"):
        value = options.get(key)
        if isinstance(value, Mapping) and (key != "schedule" or "_target_" in value):
            options[key] = _instantiate(value, key)
    return Term(**options)


def _is_hydra_key(key: object) -> bool:
    return key in ("_target_", "_partial_", "_args_", "_convert_", "_recursive_")


def _locate(path: str, key: str) -> Any:
    from hydra.utils import get_object

    try:
        return get_object(path)
    except (ImportError, ValueError) as error:
        from accessmix import losses

        ours = nearest(path, [f"accessmix.losses.{name}" for name in losses.__all__], most=1)
        hint = ours if path.startswith("accessmix") else " Give its full dotted path."
        raise AccessError(f"{key}: can't import {path!r}.{hint}") from error


def _instantiate(node: Mapping[str, Any], key: str) -> Any:
    from hydra.errors import InstantiationException
    from hydra.utils import instantiate

    if not isinstance(node.get("_target_"), str):
        raise AccessError(f"{key} needs a _target_, the dotted path of a class or function.")
    try:
        parameters = inspect.signature(_locate(node["_target_"], key)).parameters
    except (TypeError, ValueError):
        pass  # A built-in with no signature checks its own arguments.
    else:
        if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters.values()):
            check_keys([name for name in node if not _is_hydra_key(name)], parameters, key)
    try:
        return instantiate(dict(node), _convert_="all")
    except InstantiationException as error:
        raise AccessError(f"{key}: {error.__cause__ or error}") from error
