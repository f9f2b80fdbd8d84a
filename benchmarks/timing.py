"""Interleaved timing: a machine's speed drifts, so each ratio compares neighbouring runs."""

import gc
import statistics
import time

import torch


def interleave(contenders, rounds, repeats=1, clock=time.perf_counter, warmups=2):
    """Name -> seconds for one call, in each round. The order turns from round to round."""
    for run in contenders.values():
        for _ in range(warmups):
            run()
    names = list(contenders)
    seconds = {name: [] for name in names}
    for index in range(rounds):
        gc.collect()
        for name in names[index % len(names) :] + names[: index % len(names)]:
            run = contenders[name]
            start = clock()
            for _ in range(repeats):
                run()
            seconds[name].append((clock() - start) / repeats)
    return seconds


def peak_bytes(run):
    """The most that torch's CPU allocator holds at once, on top of what it held before."""
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return int(torch.tensor(changes).cumsum(0).max())


def ratios(numerators, denominators):
    return [a / b for a, b in zip(numerators, denominators, strict=True)]


def added(seconds, name):
    return [a - b for a, b in zip(seconds[name], seconds["plain"], strict=True)]


def spread(values):
    """The median, then the first and third quartile."""
    low, middle, high = (
        statistics.quantiles(values, n=4, method="inclusive") if len(values) > 1 else values * 3
    )
    return middle, low, high
