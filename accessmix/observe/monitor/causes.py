"""From symptoms to causes.

One fault shows at many sites. Values flow forward and gradients backward, gradients depend on
values, and later steps on earlier ones. So the origin is the first symptom in that order.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from accessmix.observe.layer_kinds import layer_kinds
from accessmix.observe.monitor.history import History
from accessmix.observe.monitor.nonfinite import Fault
from accessmix.observe.monitor.symptoms import (
    ACTIVATION,
    KINDS,
    Finding,
    Summary,
    Symptom,
    find_symptoms,
)

MOST_CAUSES, _MOST_MILD_CAUSES = 5, 2
_DRIFTS = ("vanishing", "exploding")
_EPISODE = 5  # A symptom this few measured steps after another is taken to follow from it.
_CLEAR_VALUE, _CLEAR_GRADIENT = 50.0, 300.0  # Healthy models have milder symptoms at times.

# The ranks of causes. What was far too large from the start leads to spikes and NaN. Any other
# state that the run has lived with is less likely to be the trouble than something that happened.
_LARGE_FROM_THE_START, _EVENT, _STATE, _MILD = range(4)


class _Cause(NamedTuple):
    rank: int
    step: int
    finding: Finding


def summarise(history: History) -> Summary:
    symptoms, fault = find_symptoms(history), history.first_fault()
    causes = _Grouping(history).causes(symptoms)
    findings = [symptom.finding for symptom in symptoms]
    if fault is not None:
        nonfinite = _nonfinite(history, fault)
        findings += nonfinite
        # The optimiser spreads a NaN, or skips the step. Either way it explains what comes later.
        causes = [cause for cause in causes if cause.step <= fault.where.step]
        causes.insert(0, _Cause(_EVENT, fault.where.step, nonfinite[0]))
    places = {site: place for place, site in enumerate(history.sites())}
    findings.sort(key=lambda f: (KINDS.index(f.kind), f.grad, places.get(f.site, len(places))))
    findings.sort(key=lambda finding: fault is None or finding is not causes[0].finding)
    return Summary([cause.finding for cause in causes[:MOST_CAUSES]], findings)


def _nonfinite(history: History, fault: Fault) -> list[Finding]:
    """Findings of NaN or infinity: the first, and then every other site that has had one."""
    site, step, direction = fault.where
    detail = f"NaN or infinity in step {step}. {fault.advice()}"
    found = [Finding("nonfinite", site, direction == "backward", detail)]
    skipped = set(history.skipped_steps())
    for (site, grad), points in history.fetch().items():
        steps = [
            step
            for step, point in points.items()
            if not math.isfinite(point.absmax)
            and (step not in skipped or step >= fault.where.step if grad else not point.is_masked)
        ]
        if steps and (site, grad) != found[0][1:3]:
            found.append(Finding("nonfinite", site, grad, f"NaN or infinity in step {min(steps)}"))
    return found


def _strength(symptom: Symptom) -> float:
    return max(symptom.ratio, 1 / symptom.ratio) if symptom.ratio else math.inf


def _is_clear(symptom: Symptom) -> bool:
    return _strength(symptom) >= (_CLEAR_GRADIENT if symptom.finding.grad else _CLEAR_VALUE)


class _Grouping:
    def __init__(self, history: History) -> None:
        self._places = {site: place for place, site in enumerate(history.sites())}
        # A dropout or an activation that is called twice also passes on what went wrong between
        # its calls, so its values stand at its last call.
        self._places_of_values = {
            site: self._places[before] + 0.5
            for site, before in history.called_again_after.items()
            if "Drop" in history.classes[site] or ACTIVATION.search(history.classes[site])
            if self._places[before] > self._places[site]
        }
        kinds = layer_kinds(history.classes)
        self._kind_of = {site: kind for kind, sites in kinds.items() for site in sites}
        self._block = max(3, sum(len(sites) > 1 for sites in kinds.values()))
        """About as many sites as one block has."""
        steps = sorted({step for points in history.fetch().values() for step in points})
        self._ticks = {step: tick for tick, step in enumerate(steps)}

    def causes(self, symptoms: list[Symptom]) -> list[_Cause]:
        symptoms = sorted(symptoms, key=lambda s: (s.step, s.finding.grad, self._position(s)))
        if not all(symptom.was_always_there for symptom in symptoms):
            symptoms = [symptom for symptom in symptoms if not symptom.is_bystander]
        candidates = self._of_the_start([s for s in symptoms if s.was_always_there])
        for episode in self._episodes([s for s in symptoms if not s.was_always_there]):
            opening = [s for s in episode if s.step == episode[0].step]
            opening = [s for s in opening if s.finding.grad == episode[0].finding.grad]
            rank = _EVENT if any(map(_is_clear, episode)) else _MILD
            candidates.append(_Cause(rank, episode[0].step, self._origin(opening)))
        distinct = self._without_repeats(sorted(candidates, key=lambda cause: cause[:2]))
        return distinct[: sum(cause.rank != _MILD for cause in distinct) + _MOST_MILD_CAUSES]

    def _without_repeats(self, causes: list[_Cause]) -> list[_Cause]:
        """`causes` with each site once, and the same trouble in one layer of many blocks once."""
        by_site: dict[tuple[str, bool], _Cause] = {}
        for cause in causes:
            by_site.setdefault(cause.finding[1:3], cause)
        groups: dict[tuple[str, str, bool], list[_Cause]] = {}
        for cause in by_site.values():
            kind, site, grad, _ = cause.finding
            groups.setdefault((kind, self._kind_of[site], grad), []).append(cause)
        distinct = []
        for cause in by_site.values():
            kind, site, grad, detail = cause.finding
            group = groups[kind, self._kind_of[site], grad]
            if len(group) <= 2:
                distinct.append(cause)
            elif cause is group[0]:
                detail += f". The same goes for {len(group) - 1} more of {self._kind_of[site]}"
                distinct.append(cause._replace(finding=cause.finding._replace(detail=detail)))
        return distinct

    def _position(self, symptom: Symptom) -> float:
        """A symptom's place along the flow of the signal."""
        site = symptom.finding.site
        place = self._places[site]
        return -place if symptom.finding.grad else self._places_of_values.get(site, place)

    def _of_the_start(self, symptoms: list[Symptom]) -> list[_Cause]:
        values = sorted((s for s in symptoms if not s.finding.grad), key=self._position)
        gradients = sorted((s for s in symptoms if s.finding.grad), key=self._position)
        groups: list[list[Symptom]] = []
        for symptom in values:
            if not groups or self._position(symptom) - self._position(groups[-1][-1]) > self._block:
                groups.append([])
            groups[-1].append(symptom)
        # The last site feeds only the loss, so it explains no more than the gradients next to it.
        last = len(self._places) - 1
        has_origin = any(_is_clear(s) and self._position(s) < last for s in values)
        if has_origin:
            # Gradients that fade or grow along with the values are a trouble in their own right.
            drifts = [s.finding.kind for s in values if s.finding.kind in _DRIFTS]
            gradients = [s for s in gradients if s.finding.kind in drifts]
        elif any(map(_is_clear, values)):
            gradients = [s for s in gradients if -self._position(s) < last - 2]
        causes = []
        for group in filter(None, [*groups, gradients]):
            clear = [s for s in group if _is_clear(s) and (s.ratio < 1 or self._position(s) < last)]
            rank = _STATE if clear else _MILD
            if clear and clear[0].ratio > 1 and not (group is gradients and has_origin):
                rank = _LARGE_FROM_THE_START
            causes.append(_Cause(rank, group[0].step, self._origin(group)))
        return causes

    def _episodes(self, symptoms: list[Symptom]) -> list[list[Symptom]]:
        episodes: list[list[Symptom]] = []
        for symptom in symptoms:
            last = episodes[-1] if episodes else []
            follows = last and self._ticks[symptom.step] - self._ticks[last[-1].step] <= _EPISODE
            # A mild symptom may be chance, so it doesn't explain a later, far stronger one.
            outweighs = last and symptom.step > last[-1].step and not any(map(_is_clear, last))
            if not follows or (outweighs and _strength(symptom) > _CLEAR_GRADIENT):
                episodes.append([])
            episodes[-1].append(symptom)
        return episodes

    def _origin(self, group: list[Symptom]) -> Finding:
        """The first finding along the flow, passing over any that is slight beside the others."""
        enough = min(_CLEAR_VALUE, math.sqrt(max(map(_strength, group))))
        first = next(symptom for symptom in group if _strength(symptom) >= enough)
        step = -1 if first.finding.grad else 1
        for symptom in group:
            is_next = self._places[symptom.finding.site] == self._places[first.finding.site] + step
            if is_next and symptom.finding.kind == "dead" != first.finding.kind and first.ratio > 1:
                _, site, _, detail = first.finding
                more = f"{symptom.finding.detail}. Just before it, {site!r} has {detail}"
                return symptom.finding._replace(detail=more)
        return first.finding
