"""Opens pickles of formats 1 to 3, which name internal classes by paths that they have since left.

`install` makes those paths importable. A public class there is today's. Any other is a plain holder
of attributes, from which the arguments and the state of format 4 are read.
"""

from __future__ import annotations

import copy
import sys
from types import ModuleType
from typing import Any

import torch
from torch import nn

from accessmix import torch_private
from accessmix.capture.with_captures import WithCaptures
from accessmix.core.sites.kinds import KINDS
from accessmix.core.sites.selectors import Segment, Selector, spelled
from accessmix.core.sites.wildcards import Pattern
from accessmix.pickling import upgrades
from accessmix.training.attached.child import AttachedTerms
from accessmix.training.parallel import ranks
from accessmix.training.step import state as entries
from accessmix.training.step.losses import AuxLosses
from accessmix.training.teachers import moving_average
from accessmix.training.teachers.teacher import UNNAMED, Teacher
from accessmix.training.terms import heads
from accessmix.training.terms.sources import GivenInput, SiteInput
from accessmix.training.terms.term import Schedule, Term
from accessmix.training.with_aux_losses import WithAuxLosses


class _Selector:
    """A `Selector` of format 1, whose kind was text."""

    def __new__(cls, text: str, path: tuple[Segment, ...], kind: str, pattern: Pattern) -> Any:
        return Selector(text, path, KINDS[kind], pattern)


class _Input:
    """A term's input in format 1, where one class stood for all of its sources."""

    def __new__(cls, source: str, key: str, selectors: list[Selector], detach: bool) -> Any:
        if source == "aux_inputs":
            return GivenInput(key)
        return SiteInput(selectors, source == "teacher", detach)


class _Holder:
    def __new__(cls, *fields: object) -> Any:
        holder = super().__new__(cls)
        vars(holder)["fields"] = fields  # Those of a named tuple.
        return holder


class _Fields:
    def __new__(cls, *fields: object) -> Any:
        return fields


class _Part:
    """A stand-in for anything with state."""

    def __init__(self, state: dict[str, Any]) -> None:
        self.state = lambda: state


class _BoundTerm(nn.Module):
    def saved(self) -> dict[str, Any]:
        old: Any = self
        term, head = copy.copy(old.term), old.templates[0] if old.templates else old.head
        single = [old.head_path] if old.head_path is not None else [] if head is None else [0]
        term.head = heads.as_written(getattr(old, "chain", ()) or single, head)
        term.loss = term.loss if old.loss is None else old.loss
        return {"term": term, "heads": dict(old.heads), "training": self.training}


class _Evaluator(_Holder):
    """An old `Evaluator`, or the `_Pass` that a `WithAuxLosses` had for each mode in format 1."""

    def upgrade(self, state: dict[str, Any]) -> dict[str, Any]:
        """The state of a `WithAuxLosses` in format 4."""
        modules = state["_modules"]
        terms, _ = modules.pop("terms"), modules.pop("state", None)
        if "_teachers" in state:
            # A teacher that was assigned later became a child by mistake, and was never used.
            teacher = modules.pop("teacher", next(iter(state["_teachers"]), None))
            vars(self).update(main_weight=state["main_weight"], _teacher_place={"teacher": teacher})
        arguments = {
            **self._arguments(terms),
            "mode_was_chosen": state.get("_mode_was_chosen", False),
        }
        return {key: each for key, each in state.items() if key not in _GONE} | {
            "arguments": arguments
        }

    def of_attachment(self, state: dict[str, Any]) -> dict[str, Any]:
        parts = {"model": state["_way"][0], "child": state["terms"], "count": state["_step"]}
        return {**self._arguments(state["terms"]), **parts, "is_attached": state["_is_attached"]}

    def _arguments(self, terms: Any) -> dict[str, Any]:
        old, parts = vars(self), dict[str, Any]()
        gradients = old.get("gradients")
        for name, share in gradients.shares.items() if gradients else ():
            keys = ("factor", "trend", "measurements")
            parts[f"share:{name}"] = _Part({key: getattr(share, key) for key in keys})
        teachers = old["selection"].teachers._by_name if "selection" in old else {}
        for name, teacher in teachers.items():
            if (average := teacher.average) is not None:
                has_started = torch.tensor(average._has_started, device="cpu")
                state = moving_average.state_of(average.teacher, average._wide, has_started)
                parts[f"teacher:{name}"] = _Part(state)
        for name, term in torch_private.children(terms).items():
            if (weight := getattr(term, "weight_as_tensor", None)) is not None:
                parts[entries.WEIGHT + name] = _Part({"value": torch.tensor([-1.0, weight])})
        declared = {name: teacher.options for name, teacher in teachers.items()}
        only = old["_teacher_place"]["teacher"] if "_teacher_place" in old else None
        measured = gradients is not None and set(gradients.measured) != set(gradients.shares)
        return {
            "terms": {name: term.saved() for name, term in torch_private.children(terms).items()},  # type: ignore[union-attr, operator]
            "teacher": declared.get(UNNAMED, declared or only),
            "main_weight": old["main_weight"],
            "main_count": old.get("main_count"),
            "measure_gradients": measured,
            "is_manual": False,
            "entries": entries.entries_of(parts),
        }


class _ArgumentsOfAttachment(dict[str, Any]):
    """An old attachment's arguments, read on first use: a model that holds it isn't whole yet."""

    def __init__(self, state: dict[str, Any]) -> None:
        super().__init__(model=state["_way"][0])
        self._state = state

    def __missing__(self, key: str) -> Any:
        self.update(self._state["_evaluator"].of_attachment(self._state))
        return self.get(key)


def _term(state: dict[str, Any]) -> dict[str, Any]:
    if "_inputs" in state:  # These are the sites and the inputs as they were parsed.
        state["sites"] = spelled(state.pop("_selectors"))
        state["inputs"] = [entry.written() for entry in state.pop("_inputs")]
    return state


def _with_captures(state: dict[str, Any]) -> dict[str, Any]:
    if (old := state.pop("_collector", None)) is not None:
        state["arguments"] = (spelled(old.selectors), old.detach, old.reduce)
    return state


def _with_aux_losses(state: dict[str, Any]) -> dict[str, Any]:
    old = state.get("_evaluator") or state.get("_in_training")
    return state if old is None else old.upgrade(state)


def _attachment(state: dict[str, Any]) -> dict[str, Any]:
    return state if "arguments" in state else {"arguments": _ArgumentsOfAttachment(state)}


def _attached_terms(state: dict[str, Any]) -> dict[str, Any]:
    """Upgrade an `AttachedTerms`' state. Format 3 has the old terms themselves, and no entries."""
    return state if "modules" in state else {**state, "modules": state["_modules"], "entries": {}}


def _nothing(*_: object) -> None:
    pass


_GONE = (
    *("_in_training", "_in_eval", "_is_scheduled", "_teachers", "main_weight"),
    *("_evaluator", "_mode_was_chosen", "_sums"),
)
_MOVED: dict[str, dict[str, Any]] = {
    "collect": {"Collector": _Holder, "WithCaptures": WithCaptures},
    "collector": {"Collector": _Holder},
    "with_captures": {"WithCaptures": WithCaptures},
    "core.selectors": {"Selector": _Selector},
    "losses.bound_term": {"BoundTerm": _BoundTerm},
    "losses.schedule": {"Schedule": Schedule},
    "losses.term": {"Term": Term, "Input": _Input},
    "losses.with_aux_losses": {
        "AuxLosses": AuxLosses,
        "WithAuxLosses": WithAuxLosses,
        "_Pass": _Evaluator,
    },
    "training.announced": {"Announced": _Holder},
    "training.attached_terms": {"AttachedTerms": AttachedTerms, "_miss_no_heads": _nothing},
    "training.balance": {"Assignments": _Holder},
    "training.bound_term": {"BoundTerm": _BoundTerm, "BoundTerms": nn.Module},
    "training.counting": {"Counting": _Holder, "Step": _Holder},
    "training.evaluator": {
        "Evaluator": _Evaluator,
        "_TermSelectors": _Fields,
        "AuxLosses": AuxLosses,
    },
    "training.gradient_meter": {"GradientMeter": _Holder},
    "training.moving_average": {"MovingAverage": _Holder},
    "training.optimised": {
        "OptimiserCheck": type("OptimiserCheck", (_Holder,), {"stop": _nothing})
    },
    "training.passes": {"CallRules": _Fields},
    "training.ranks": {"Alone": ranks.Alone},
    "training.reminder": {"Reminder": _Holder},
    "training.saved_state": {"SavedState": nn.Module},
    "training.schedule": {"Schedule": Schedule},
    "training.selection": {"Selection": _Holder, "TermSelectors": _Fields},
    "training.shares": {"Gradients": _Holder, "Share": _Holder, "GradientStats": _Fields},
    "training.teacher": {
        "Teacher": Teacher,
        "Teachers": _Holder,
        "_BoundTeacher": _Holder,
        "_Place": _Fields,
    },
    "training.teacher_config": {"Teacher": Teacher},
    "training.term": {"Term": Term, "GivenInput": GivenInput, "SiteInput": SiteInput},
    "integrations.pipelining.sums": {"Sums": _Holder},
}


def install() -> None:
    """Make the old paths importable. Importing one imports `accessmix` first, which calls this."""
    upgrades.update(
        Term=_term,
        WithCaptures=_with_captures,
        WithAuxLosses=_with_aux_losses,
        Attachment=_attachment,
        AttachedTerms=_attached_terms,
    )
    for path, classes in _MOVED.items():
        module = sys.modules[f"accessmix.{path}"] = ModuleType(f"accessmix.{path}", __doc__)
        vars(module).update(classes)
