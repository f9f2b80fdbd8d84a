"""`Plan`: what one run of a term reads, and which stages of its head it goes through.

Stages whose results another term reads have a plan of their own, and run once in a pass, before any
weight applies. The term's own plan starts from their result, as the other term's does.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from accessmix.core.sites.selectors import Selector
from accessmix.errors import AccessError, errors_start_with, listed, nearest
from accessmix.training.teachers.teachers import Teachers
from accessmix.training.terms.bound_term import BoundTerm
from accessmix.training.terms.sources import ABSENT, GivenInput, Input, Origin, SiteInput, TermInput


class Plan(NamedTuple):
    name: str
    origin: Origin
    sources: list[Input]
    """One for each of the term's sources. Those that aren't read are `ABSENT`."""
    start: int
    stop: int
    """The end of the range of stages that run."""
    average: str | None = None
    """The moving average whose copy of the head runs, if any."""

    def has_own_sites(self) -> bool:
        """Whether each tensor is that of one of the model's sites, in the model's own pass."""
        origin = self.origin
        return isinstance(origin, SiteInput) and not (origin.from_teacher or origin.reduction)

    def references(self) -> list[TermInput]:
        return [each for each in (self.origin, *self.sources) if isinstance(each, TermInput)]


def key_of(entry: TermInput) -> str:
    """The key of the plan that gives `entry`. A term's own is its name, which has no dot."""
    return f"{entry.term}." + ("shared" if entry.teacher is False else f"of.{entry.teacher}")


class Plans(dict[str, Plan]):
    def __init__(self, terms: Mapping[str, BoundTerm], teachers: Teachers) -> None:
        super().__init__()
        self._terms, self._teachers = terms, teachers
        for name, bound in terms.items():
            with errors_start_with(f"In the term {name!r}"):
                self[name] = self._plan(name, len(bound.term.stages), False, with_loss=True)
        self.read = {self[key].name for key in self if key not in terms}
        """The terms whose heads are read by others."""
        for name in terms:
            if (shared := self.get(key_of(TermInput(name)))) is not None:
                self[name] = self._from_stage(self[name], shared.stop)
        for key, plan in self.items():
            with errors_start_with(f"In the term {plan.name!r}"):
                self._refuse_cycle([key])

    def add_head(self, name: str) -> str:
        """Add a plan that runs a term's head without its loss, and return its key."""
        own, count = self[name], len(self._terms[name].term.loss_sources())
        self[f"{name}.head"] = own._replace(sources=[ABSENT] * count + own.sources[count:])
        return f"{name}.head"

    def _plan(self, name: str, stop: int, teacher: str | bool, with_loss: bool = False) -> Plan:
        term = self._terms[name].term
        sources = [each if with_loss else ABSENT for each in term.loss_sources()]
        for index, stage in enumerate(term.stages):
            sources += [each if index < stop else ABSENT for each in stage.inputs]
        origin, *sources = map(self._resolved, (term.origin(), *sources))
        if isinstance(teacher, str):  # All that the head reads of its own pass is then that one's.
            own = self._pass_of(origin)
            origin, *sources = [
                self._in_pass(each, teacher)
                if self._pass_of(each) == own
                else self._given_in(each, own, teacher)
                for each in (origin, *sources)
            ]
        is_average = isinstance(teacher, str) and not self._teachers.is_view(teacher)
        plan = Plan(name, origin, sources, 0, stop, teacher if is_average else None)  # type: ignore[arg-type]
        for entry in plan.references():
            known = self.get(key_of(entry))
            if known is None or known.stop <= entry.stage:
                # The placeholder ends a cycle, which is refused once all plans are there.
                self[key_of(entry)] = plan._replace(stop=entry.stage + 1)
                made = self._plan(entry.term, entry.stage + 1, entry.teacher)
                if self[key_of(entry)].stop <= made.stop:
                    self[key_of(entry)] = made
        return plan

    def _pass_of(self, entry: Input) -> str | bool | None:
        """The name of the view or the average that `entry` is read in, or False for the student."""
        if isinstance(entry, SiteInput):
            return entry.from_teacher and self._teachers.view_of(entry.selectors)[0]
        return entry.teacher if isinstance(entry, TermInput) else None

    def _in_pass(self, entry: Input, teacher: str) -> Input:
        if not isinstance(entry, SiteInput):
            return entry._replace(teacher=teacher) if isinstance(entry, TermInput) else entry
        inside = (
            self._teachers.view_of(entry.selectors)[1] if entry.from_teacher else entry.selectors
        )
        return entry._replace(
            selectors=[_in_teacher(s, teacher) for s in inside], from_teacher=True
        )

    def _given_in(self, entry: Input, own: str | bool | None, teacher: str) -> Input:
        """If `entry` is an argument of the head's own pass, the teacher's argument of that name."""
        if not isinstance(entry, GivenInput) or entry is ABSENT:
            return entry
        ours = self._teachers.inputs_of(own) if isinstance(own, str) else None
        theirs = self._teachers.inputs_of(teacher)
        by_key = {key: name for name, key in ours.items()} if isinstance(ours, dict) else {}
        name = by_key.get(entry.key, entry.key)
        if isinstance(theirs, dict) and name in theirs:
            return entry._replace(key=theirs[name])
        if theirs != ours and name.endswith("mask"):
            raise AccessError(
                f"its head gets {entry.key!r}, but runs on a teacher that has other inputs. Name "
                f"that one's mask in its inputs, under the keyword {name!r}."
            )
        return entry

    def _resolved(self, entry: Input) -> Input:
        """`entry` with its stage and its teacher spelled out."""
        if not isinstance(entry, TermInput):
            return entry
        if entry.term not in self._terms:
            raise AccessError(f"there is no term {entry.term!r}.{nearest(entry.term, self._terms)}")
        term = self._terms[entry.term].term
        if not -len(term.stages) <= entry.stage < len(term.stages):
            raise AccessError(
                f"it reads stage {entry.stage} of the head of {entry.term!r}, which has "
                f"{len(term.stages)}. Stages count from 0."
            )
        if term.optional:
            raise AccessError(f"it reads the head of {entry.term!r}, so that can't be optional.")
        own = entry.teacher is not False and self._teacher_named(entry.teacher)
        return entry._replace(stage=entry.stage % len(term.stages), teacher=own)

    def _teacher_named(self, written: str | bool) -> str:
        names = self._teachers.like_student()
        if written is True and len(names) == 1:
            return names[0]
        if written not in names:
            known = f"Name one of {listed(names)}" if names else "Pass one as teacher="
            raise AccessError(
                f"a term's head runs on the sites of a moving average or of an am.View. {known}."
            )
        return str(written)

    def _from_stage(self, plan: Plan, start: int) -> Plan:
        term = self._terms[plan.name].term
        first = len(term.loss_sources())
        count = sum(len(stage.inputs) for stage in term.stages[:start])
        sources = [*plan.sources[:first], *[ABSENT] * count, *plan.sources[first + count :]]
        return Plan(plan.name, TermInput(plan.name, start - 1), sources, start, plan.stop)

    def _refuse_cycle(self, way: list[str]) -> None:
        for key in map(key_of, self[way[-1]].references()):
            if key in way:
                names = [self[each].name for each in (*way[way.index(key) :], key)]
                raise AccessError(f"heads wait for each other's results: {' → '.join(names)}.")
            self._refuse_cycle([*way, key])

    def shifts(self, name: str) -> set[int]:
        """The shifts on the way to a term's loss, apart from those of the loss's own inputs."""
        plan, count = self[name], len(self._terms[name].term.loss_sources())
        found = self._shifts(plan.origin).union(*map(self._shifts, plan.sources[count:]))
        for entry in plan.sources[:count]:
            found |= self._shifts(entry) - {entry.shift or 0}
        return found - {0}

    def _shifts(self, entry: Input) -> set[int]:
        found = {0}
        if isinstance(entry, TermInput):
            plan, term = self[key_of(entry)], self._terms[entry.term].term
            count = sum(len(stage.inputs) for stage in term.stages[: entry.stage + 1])
            inputs = plan.sources[len(term.loss_sources()) :][:count]
            found = found.union(*map(self._shifts, (plan.origin, *inputs)))
        return {each + (entry.shift or 0) for each in found}

    def way_to(self, key: str) -> list[tuple[str, int]]:
        """Each term, and how many of its stages, that a plan's tensors have been through."""
        origin = self[key].origin
        if not isinstance(origin, TermInput):
            return []
        return [*self.way_to(key_of(origin)), (origin.term, origin.stage + 1)]


def _in_teacher(selector: Selector, teacher: str) -> Selector:
    if not teacher:
        return selector
    return selector._replace(path=(teacher, *selector.path), text=f"{teacher}.{selector.text}")
