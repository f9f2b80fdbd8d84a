"""Everything that looks wrong in a monitor's history, and since when.

The rules on depth take sizes in the order in which the signal flows, which for gradients is that
of the backward pass. Their result maps a site to the size that was to be expected there.
"""

from __future__ import annotations

import itertools
import math
import re
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from accessmix.observe.common import printable
from accessmix.observe.layer_kinds import Kinds, layer_kinds
from accessmix.observe.monitor.history import History
from accessmix.observe.monitor.point import FEWEST_DEAD_UNITS, Point

Sizes = Mapping[str, float]
"""A size for each site. All are positive and finite."""

OUTLYING_VALUE, OUTLYING_GRADIENT = 10.0, 100.0
DRIFT = 1e4
_PEERS = 3
_NEIGHBOURS = 6
_FIRST_IS_SPECIAL = 2.0  # The first block of a healthy model often differs from the rest.
_LARGE_VALUE = 10.0
_LARGE_INPUT = 100.0
_RISE_OF_A_BLOCK = 10.0
_SUDDEN_RISE = 50.0
_SUDDEN_RISE_OF_GRADIENT = 300.0


def _beyond(size: float, others: list[float], factor: float) -> float | None:
    """The nearest of `others`, if `size` is more than `factor` away from all of them."""
    if size > factor * max(others):
        return max(others)
    return min(others) if size * factor < min(others) else None


def _chains(sizes: Sizes, kinds: Kinds, grad: bool) -> list[list[str]]:
    chains = [[site for site in sites if site in sizes] for sites in kinds.values()]
    return [chain[::-1] if grad else chain for chain in chains if chain]


def unlike_their_kind(sizes: Sizes, kinds: Kinds, grad: bool) -> dict[str, float]:
    """The sites that are far from the same layer in the blocks just before.

    What stays large after a jump is like the block before it, so only the jump is found.
    """
    factor = OUTLYING_GRADIENT if grad else OUTLYING_VALUE
    chains = [chain for chain in _chains(sizes, kinds, grad) if len(chain) > 1]
    outliers: dict[str, float] = {}
    unlike_the_rest = []
    for chain in chains:
        series = [sizes[site] for site in chain]
        starts_apart = _beyond(series[0], series[1 : 1 + _PEERS], factor) is not None
        if starts_apart:
            unlike_the_rest.append(chain)
        for index in range(1 + starts_apart, len(chain)):
            if usual := _beyond(series[index], series[max(index - _PEERS, 0) : index], factor):
                outliers[chain[index]] = usual
    # Either the first of a chain is off, or there is a jump after it. A jump shows in most chains.
    is_jump = 2 * len(unlike_the_rest) > len(chains)
    not_yet_risen = {chain[0] for chain in unlike_the_rest if sizes[chain[0]] < sizes[chain[1]]}
    for first, *rest in unlike_the_rest:
        size, usual = sizes[first], statistics.median(sizes[site] for site in rest[:_PEERS])
        if _beyond(size, [usual], factor * _FIRST_IS_SPECIAL) is None:
            continue
        blames_second = is_jump and (grad or size < max(usual, _LARGE_VALUE))
        above = _above_the_block_before(sizes, first, rest[0]) if grad and usual > size else []
        if risen := [site for site in above if site not in not_yet_risen]:
            # A jump near the loss shows in few chains, but lifts the whole of the next block.
            blames_second = True
            outliers.setdefault(risen[0], sizes[risen[0]] * size / usual)
        elif len(rest) == 1 and not is_jump and not grad:
            # Two sites have no majority, so it is the larger if that is large, or else the smaller.
            blames_second = (usual > size) == (max(usual, size) > 1)
        outliers.update({rest[0]: size} if blames_second else {first: usual})
    return outliers


def _above_the_block_before(sizes: Sizes, first: str, second: str) -> list[str]:
    """The sites from `first` to `second`, a block's worth, that are far above the block before."""
    sites = list(sizes)
    start, end = sites.index(first) + 1, sites.index(second) + 1
    largest = max(sizes[site] for site in sites[max(min(2 * start - end, start - 1), 0) : start])
    return [site for site in sites[start:end] if sizes[site] > _RISE_OF_A_BLOCK * largest]


def unlike_the_sites_before(sizes: Sizes, kinds: Kinds, grad: bool) -> dict[str, float]:
    """The sites that are far from those just before: a test that needs no repeated blocks.

    It is coarser, and serves an embedding, a head or a small model.
    """
    sites, series = list(sizes), list(sizes.values())
    outliers = {}
    if series and not grad and series[0] > _LARGE_INPUT:
        outliers[sites[0]] = 1.0
    for index, size in enumerate(series):
        before = series[max(index - _NEIGHBOURS, 0) : index]
        others = before or ([] if grad else series[1 : 1 + _NEIGHBOURS])
        if not others:
            continue
        # What follows the first site may have been made large by it.
        usual = max(before) if before else statistics.median_low(others)
        rise = _SUDDEN_RISE_OF_GRADIENT if grad else _SUDDEN_RISE
        if size > rise * usual and (grad or size > _LARGE_VALUE):
            outliers[sites[index]] = usual
        elif before and size * DRIFT < min(before):
            outliers[sites[index]] = min(before)
    for chain in _chains(sizes, kinds, grad):
        # What repeats from block to block is the architecture. A rise leaves the later blocks
        # large, so there it is the rise that has to repeat.
        rises = [site for site in chain if sizes[site] > outliers.get(site, math.inf)]
        for site, peer in zip(chain, [*chain[1:2], *chain], strict=False):
            is_alike = site != peer and not _beyond(sizes[site], [sizes[peer]], OUTLYING_GRADIENT)
            if len(rises) > 1 if site in rises else is_alike:
                outliers.pop(site, None)
    return outliers


def far_from_the_start(
    sizes: Sizes, kinds: Kinds, grad: bool, outlying: Mapping[str, float]
) -> dict[str, float]:
    """The sites at which the signal has grown or faded, since the first layer of their kind."""
    drifts = {}
    backwards = list(sizes)[::-1]
    largest = itertools.accumulate(map(sizes.__getitem__, backwards), max)
    largest_from = dict(zip(backwards, largest, strict=True))
    for chain in _chains(sizes, kinds, grad):
        has_peers = len(chain) > 2
        first = chain[0] if has_peers else next(iter(sizes))
        start = outlying.get(first, sizes[first])
        for site in chain:
            # A side branch, such as attention's keys, may have a tiny gradient by nature. With no
            # peers to tell, it has faded only if it is small at all the later sites too.
            recovers = sizes[site] < start < OUTLYING_GRADIENT * largest_from[site]
            if _beyond(sizes[site], [start], DRIFT) and not (grad and recovers and not has_peers):
                drifts[site] = start
    return drifts


KINDS = ("nonfinite", "dead", "vanishing", "exploding", "spike", "outlying")


class Finding(NamedTuple):
    kind: str
    site: str
    grad: bool
    detail: str


class Summary(list[Finding]):
    """The likely causes, the likeliest first. Print it to read them."""

    def __init__(self, causes: Iterable[Finding] = (), every: Iterable[Finding] = ()) -> None:
        super().__init__(causes)
        self.all = list(every)
        """Every finding, the effects of the causes too, with the worst kind first."""

    def __repr__(self) -> str:
        lines = [
            f"{f.kind:<9}  {'gradient' if f.grad else 'value':<8}  {printable(f.site)}: {f.detail}"
            for f in self
        ]
        if (more := len(self.all) - len(self)) > 0:
            lines.append(
                f"{more} more in .all, which may follow from {'these' if self[1:] else 'it'}."
            )
        return "\n".join(lines) or "No layer stands out."


DEAD_ZEROS = 0.99
SMALLEST_RMS, LARGEST_RMS = 1e-12, 1e6
SPIKE_OF_VALUE, SPIKE_OF_GRADIENT = 8.0, 20.0

_RECENT = 3  # What is wrong at present is judged from this many steps.
_BASELINE = 20  # A spike is judged against this many steps before it.
_GROWTH = 1e3
_FAR_FOR_A_GRADIENT = 1e3
ACTIVATION = re.compile(r"(?i)[eip]lu|activation|swish|mish")


class Symptom(NamedTuple):
    finding: Finding
    step: int
    """The step in which the symptom began."""
    ratio: float
    """The size against what was to be expected. It is 0 for what is dead."""
    was_always_there: bool
    is_bystander: bool = False
    """Whether the site stands out only because others have changed."""


class _Track:
    """One site's values or gradients, in the steps that can be judged."""

    def __init__(self, site: str, grad: bool, points: dict[int, Point]) -> None:
        self.site, self.grad = site, grad
        self.steps = sorted(points)
        self.points = [points[step] for step in self.steps]
        # From layer to layer, values keep about the same size, and gradients the same norm.
        self.sizes = [p.norm / p.loss_scale if grad else p.size for p in self.points]
        self.measure = "norm" if grad else "mean size"

    def recent_size(self) -> float:
        recent = self.sizes[-_RECENT:]
        return statistics.median(recent) if len(recent) == _RECENT else recent[-1]

    def run_at_end(self, holds: Callable[[int], bool], end: int | None = None) -> int:
        """The index from which `holds` is true of every step up to `end`."""
        index = len(self.steps) if end is None else end
        while index and holds(index - 1):
            index -= 1
        return index

    def symptom(self, kind: str, index: int, ratio: float, detail: str) -> Symptom:
        finding = Finding(kind, self.site, self.grad, detail)
        return Symptom(finding, self.steps[index], ratio, index == 0)


def find_symptoms(history: History) -> list[Symptom]:
    """All symptoms in `history`, apart from NaN and infinity."""
    kinds, symptoms = layer_kinds(history.classes), []
    for grad in (False, True):
        tracks = _tracks(history, grad)
        dead = {s.finding.site: s for s in _dead(tracks, kinds, history.classes)}
        alive = {site: track for site, track in tracks.items() if site not in dead}
        by_depth = _misfits(alive, kinds, grad, at_start=False)
        at_start = _misfits(alive, kinds, grad, at_start=True)
        for site, symptom in by_depth.items():
            if symptom.was_always_there and site not in at_start:
                detail = symptom.finding.detail.rpartition(", from step")[0]
                finding = symptom.finding._replace(detail=detail)
                by_depth[site] = symptom._replace(finding=finding, is_bystander=True)
        # Training may have blurred a fault of the initial weights, or have been wrecked by it.
        for site, symptom in at_start.items():
            matters = symptom.ratio > 1 or (not grad and symptom.ratio < 0.01)
            if matters and not (site in by_depth and by_depth[site].was_always_there):
                symptoms.append(symptom)
        symptoms += [*dead.values(), *by_depth.values()]
        largest: dict[int, float] = {}
        for track in tracks.values():
            for step, size in zip(track.steps, track.sizes, strict=True):
                largest[step] = max(largest.get(step, 0.0), size)
        for site, track in tracks.items():
            known = by_depth.get(site) or dead.get(site)
            change = _jump(track, largest) or _growth(track, largest[track.steps[0]])
            if change and not (known and known.step == change.step):
                symptoms.append(change)
    return symptoms


def _tracks(history: History, grad: bool) -> dict[str, _Track]:
    """Each site's track, in the order of the signal's flow, without what follows the first NaN."""
    points, fault = history.fetch(), history.first_fault()
    ignored = set(history.skipped_steps()) if grad else set()
    sites = history.sites()
    broken = {
        step
        for (_, is_grad), series in points.items()
        for step, point in series.items()
        if is_grad <= grad and not math.isfinite(point.absmax) and not point.is_masked
    }
    tracks, is_before_fault = {}, fault is not None and (not grad or fault.where[2] != "forward")
    for site in reversed(sites) if grad else sites:
        if fault is not None and site == fault.where.site and grad == (fault.where[2] != "forward"):
            is_before_fault = False
        if site in history.integer_sites or _is_mask(site, points[site, False]):
            continue
        spared = fault.where.step if fault and is_before_fault else None
        usable = {
            step: point
            for step, point in points.get((site, grad), {}).items()
            if point.count and math.isfinite(point.norm) and step not in ignored
            if step == spared or step not in broken
        }
        if usable:
            tracks[site] = _Track(site, grad, usable)
    return tracks


def _is_mask(site: str, points: dict[int, Point]) -> bool:
    """Whether a site holds a mask. With no padding that is all zeros, so only its name tells."""
    return site.lower().endswith("mask") or any(point.is_masked for point in points.values())


def _dead(tracks: dict[str, _Track], kinds: Kinds, classes: dict[str, str]) -> Iterator[Symptom]:
    peers = {site: sites for sites in kinds.values() for site in sites}
    previous = None
    for site, track in tracks.items():
        symptom = _all_zero(track, classes[site])
        if symptom is None and not track.grad and ACTIVATION.search(classes[site]):
            at = peers[site].index(site)
            near = [s for s in peers[site][max(at - 2, 0) : at + 3] if s != site and s in tracks]
            symptom = _silent_units(track, [tracks[other] for other in near])
        # An expert that gets no tokens may be run on padding, or have its output weighted by 0.
        has_input = previous is not None and previous.rpartition(".")[0] == site.rpartition(".")[0]
        if symptom and ("expert" not in site.lower() or (has_input and not track.grad)):
            yield symptom
        previous = None if symptom else site


def _all_zero(track: _Track, cls: str) -> Symptom | None:
    # Gradients are sparse by nature after pooling or indexing.
    least = 1.0 if track.grad else DEAD_ZEROS
    start = track.run_at_end(lambda index: track.points[index].zeros >= least)
    length = len(track.steps) - start
    # Stochastic depth, and a loss that is often 0, give zeros by chance.
    by_chance = track.grad or "Drop" in cls or any(p.zeros >= least for p in track.points[:start])
    if not length or (start and by_chance and length < _RECENT):
        return None
    detail = f"{track.points[-1].zeros:.1%} zeros, from step {track.steps[start]} on"
    return track.symptom("dead", start, 0.0, detail)


def _silent_units(track: _Track, neighbours: list[_Track]) -> Symptom | None:
    """A symptom for units that are always 0, unless it was ever so and neighbours are alike."""
    shares = [point.silent for point in track.points]
    others = [share for other in neighbours if (share := other.points[-1].silent) >= 0]
    usual = min(next((share for share in shares if share >= 0), 1.0), max(others, default=1.0))
    least = min(usual + FEWEST_DEAD_UNITS, 0.95)
    start = track.run_at_end(lambda index: shares[index] >= least)
    if start > max(len(shares) - _RECENT, 0):
        return None
    detail = (
        f"{shares[-1]:.0%} of its units are 0 for every input, from step {track.steps[start]} on"
    )
    return track.symptom("dead", start, max(1 - shares[-1], 0.0) / 10, detail)


def _misfits(
    tracks: dict[str, _Track], kinds: Kinds, grad: bool, at_start: bool
) -> dict[str, Symptom]:
    sizes = {site: t.sizes[0] if at_start else t.recent_size() for site, t in tracks.items()}
    sizes = {site: size for site, size in sizes.items() if size}
    outlying = {
        **unlike_the_sites_before(sizes, kinds, grad),
        **unlike_their_kind(sizes, kinds, grad),
    }
    drifted = far_from_the_start(sizes, kinds, grad, outlying)
    symptoms = {}
    largest_before = dict(zip(sizes, itertools.accumulate(sizes.values(), max), strict=True))
    for site, size in sizes.items():
        track = tracks[site]
        point = track.points[0 if at_start else -1]
        rms = point.rms / point.loss_scale
        if site in drifted or site in outlying:
            usual = drifted.get(site) or outlying[site]
            ratio = size / usual
            detail = f"{track.measure} {size:.2g}, where the other layers suggest {usual:.2g}"
        elif rms and not SMALLEST_RMS <= rms <= LARGEST_RMS:
            usual, ratio, detail = size / rms, rms, f"rms {rms:.2g}"
        else:
            continue
        kind = _kind_of_misfit(ratio, grad)
        # The gradients of attention's queries and keys are tiny, and differ much between blocks.
        if grad and kind == "outlying" and ratio > 1 and size < largest_before[site]:
            continue
        # Softmax ignores what all logits share, and a trained model's may share a large offset.
        is_offset = not grad and abs(point.mean) > 0.9 * point.rms
        if kind == "outlying" and is_offset and site == next(reversed(sizes)):
            continue
        start = 0 if at_start else _onset(track, size, usual)
        when = f"in step {track.steps[0]}" if at_start else f"from step {track.steps[start]} on"
        symptoms[site] = track.symptom(kind, start, ratio, f"{detail}, {when}")
    return symptoms


def _kind_of_misfit(ratio: float, grad: bool) -> str:
    far = _FAR_FOR_A_GRADIENT if grad else DRIFT
    return "exploding" if ratio > far else "vanishing" if ratio < 1 / far else "outlying"


def _onset(track: _Track, size: float, usual: float) -> int:
    """The index since which the site has been nearer to its present size than to the usual one."""
    middle = math.sqrt(size) * math.sqrt(usual)

    def is_off(index: int) -> bool:
        return (track.sizes[index] > middle) == (size > usual)

    end = track.run_at_end(lambda index: not is_off(index))
    return min(track.run_at_end(is_off, end), len(track.steps) - 1)


def _jump(track: _Track, largest: dict[int, float]) -> Symptom | None:
    """The first step that is far from all of those just before it.

    `largest` has each step's largest size, over all sites.
    """
    sizes = track.sizes if track.grad else [point.rms for point in track.points]
    factor = SPIKE_OF_GRADIENT if track.grad else SPIKE_OF_VALUE
    for index in range(1, len(sizes)):
        size, last = sizes[index], sizes[index - 1]
        if not (size and last) or last / factor < size < last * factor:
            continue
        before = [each for each in sizes[max(index - _BASELINE, 0) : index] if each]
        # A layer that starts from zero grows fast at first, and a small batch is noisy.
        counts = sorted(point.count for point in track.points[index - 1 : index + 1])
        needed = factor * (1 if len(before) >= _RECENT else 4) * math.sqrt(counts[1] / counts[0])
        # What is negligible beside the rest of the model varies more, and matters less.
        if size > last and size < largest[track.steps[index - 1]] * (1 if track.grad else 1e-3):
            needed *= 10 if track.grad else math.inf
        # A transformer's few huge values come and go from batch to batch.
        if size > last and track.sizes[index] < factor / 2 * track.sizes[index - 1]:
            needed *= 5
        rest = sizes[index:]
        if size > needed * (usual := max(before)):
            lasts = len(rest) > 1 and min(rest) > math.sqrt(size) * math.sqrt(usual)
        elif size * needed * 4 < (usual := min(before)) and not track.grad:
            # Gradients fall whenever the loss does.
            if not (lasts := max(rest) < math.sqrt(size) * math.sqrt(usual)):
                continue
        else:
            continue
        when = f"from step {track.steps[index]} on" if lasts else f"in step {track.steps[index]}"
        what = "norm" if track.grad else "rms"
        detail = f"{what} {size:.2g} {when}, against {usual:.2g} in the steps before"
        kind = _kind_of_misfit(size / usual, track.grad) if lasts else "spike"
        return track.symptom(kind, index, size / usual, detail)
    return None


def _growth(track: _Track, largest_at_start: float) -> Symptom | None:
    """A symptom for a slow divergence of all blocks alike, which shows in no other way."""
    start, end = max(track.sizes[:_RECENT]), track.recent_size()
    if not start or end < max(_GROWTH * start, 10 * largest_at_start):
        return None
    index = track.run_at_end(lambda index: track.sizes[index] > 10 * start)
    index = min(index, len(track.steps) - 1)
    detail = (
        f"{track.measure} grew from {start:.2g} to {end:.2g}, from step {track.steps[index]} on"
    )
    return track.symptom("exploding", index, end / start, detail)
