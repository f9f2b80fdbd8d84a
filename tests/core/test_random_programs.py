"""Watching changes nothing, and a site's gradient is autograd's, in programs that nobody chose."""

import contextlib
import functools
import os
import re

import pytest
import torch
from support.helpers import gradients, leaves_no_trace
from support.random_programs import STEP_OF_FUNCTION, Layer, Program, example, unpack
from torch.testing import assert_close

import accessmix as am

COUNT = int(os.environ.get("RANDOM_PROGRAMS", "150"))
CLOSE = {"rtol": 1e-4, "atol": 1e-5}
ALL = ("**", "**:input.*", "**:output.*", "**/*")
FUNCTIONS = ("**@*:input.*", "**@*:output.*")


def step(model, call=None):
    loss = (model if call is None else call)(example())
    if loss.requires_grad:
        loss.backward()
    return loss.detach(), gradients(model)


@functools.cache
def plain(seed):
    """None for a program that autograd itself refuses."""
    with contextlib.suppress(RuntimeError):
        return step(Program(seed))


def seeds(count, start=0):
    return [seed for seed in range(start, start + count) if plain(seed) is not None]


def agree(first, second):
    try:
        assert_close(first, second, **CLOSE)
    except AssertionError:
        return False
    return True


def sites_of(model):
    for path, module in model.named_modules():
        if isinstance(module, Layer):
            yield from (path, f"{path}:input", f"{path}/name")
            kinds = [kind for kind, *_ in module.steps]
            yield from (f"{path}@{f}" for f, kind in STEP_OF_FUNCTION.items() if kind in kinds)


def by_hand(seed, site):
    """The gradient of each call of `site`, and whether its memory is changed afterwards.

    Autograd has no gradient for a view that is changed later. Then the program is run again with a
    copy in its place. If that changes the program, there is no reference, and the result is None.
    """
    for copies in (False, True):
        with contextlib.suppress(RuntimeError):
            result, calls = run_rewritten(seed, site, copies)
            changed = any(tensor._version != version for _, tensor, version in calls)
            is_exact = not changed or not any(tensor._is_view() for _, tensor, _ in calls)
            is_exact = len(calls) == 1 and not changed if copies else is_exact
            if calls and is_exact and agree(result, plain(seed)):
                return [found.get("gradient") for found, *_ in calls], changed or copies


def run_rewritten(seed, site, copies):
    model, calls = Program(seed), []
    layer = model.get_submodule(re.split("[:/@]", site)[0])
    forward = layer.forward

    def retain(tensor, counts_all_uses):
        if not counts_all_uses:
            tensor = tensor.clone() if copies else tensor.view_as(tensor)
        found = {"node": tensor.grad_fn}  # torch crashes on a changed view unless this is read.
        # It gives what `retain_grad` gives, but stays with this value if the tensor is changed.
        tensor.register_hook(lambda gradient: found.update(gradient=gradient.clone()))
        calls.append((found, tensor, tensor._version))
        return tensor.clone() if copies else tensor

    def rewritten(x, more):
        if site.endswith(":input"):
            branch = retain(x, counts_all_uses=False)
            result = forward(branch, more)
            if copies and branch._version:
                x.copy_(branch)
            return result
        given, result = [x, *unpack(more)], forward(x, more)
        first = unpack(result)[0]
        branch = retain(first, not any(first is tensor for tensor in given))
        parts = [branch if tensor is first else tensor for tensor in unpack(result)]
        if isinstance(result, dict):
            return dict(zip(result, parts, strict=True))
        return branch if isinstance(result, torch.Tensor) else type(result)(parts)

    if "@" in site:
        kind = STEP_OF_FUNCTION[site.partition("@")[2]]
        layer.after[kind] = lambda tensor: retain(tensor, counts_all_uses=True)
    elif "/" in site:
        layer.by_hand = lambda tensor: retain(tensor, counts_all_uses=True)
    else:
        layer.forward = rewritten
    return step(model), calls


def check_gradients(seed, sites, read, tally):
    for site in sites:
        expected, changed = by_hand(seed, site) or ([None], False)
        if any(gradient is None for gradient in expected):
            continue
        tally["changed" if changed else "unchanged"] += 1
        try:
            found = read(site)
        except am.AccessError as error:
            # One site's alias may stand in the way of another site, but alone it is always read.
            if not (changed or (len(sites) > 1 and "backward has not run" not in str(error))):
                raise
            tally["refused"] += 1
        else:
            assert agree(found, expected), (seed, site)


def new_tally():
    return {"unchanged": 0, "changed": 0, "refused": 0}


WATCHERS = {
    "capture": lambda model, folder: am.capture(model, ALL, strict=False),
    "gradient capture": lambda model, folder: am.capture(model, ALL, grad=True, strict=False),
    "monitor": lambda model, folder: am.monitor(model, ALL, strict=False),
    "gradients of functions": lambda model, folder: am.capture(model, FUNCTIONS, grad=True),
    "default monitor": lambda model, folder: am.monitor(model),
    "dump": lambda model, folder: am.dump(model, folder, ALL, strict=False),
}


@pytest.mark.parametrize("watcher", WATCHERS)
@pytest.mark.parametrize("frozen", [False, True], ids=["trained", "frozen start"])
def test_watching_changes_nothing(watcher, frozen, tmp_path):
    for seed in seeds(COUNT // 10 if watcher == "dump" else COUNT):
        model, reference = Program(seed), Program(seed)
        for each in (model, reference):
            each.start.requires_grad_(not frozen)
        scope = WATCHERS[watcher](model, tmp_path / str(seed))
        with leaves_no_trace(model), scope:
            found = step(model)
        assert agree(found, step(reference)), seed


def test_a_trace_and_materialize_change_nothing():
    for seed in seeds(COUNT // 5):
        model = Program(seed)
        am.trace(model, example())
        am.WithAuxLosses(model, {"mean": am.Term("body", torch.mean)}).materialize(example())
        assert agree(step(model), plain(seed)), seed


@pytest.mark.parametrize("together", [False, True], ids=["one site", "all sites"])
def test_a_sites_gradient_is_that_of_retain_grad(together):
    tally = new_tally()
    for seed in seeds(COUNT):
        sites = list(sites_of(Program(seed)))
        for chosen in [sites] if together else [[site] for site in sites]:
            model = Program(seed)
            with am.capture(model, chosen, grad=True, strict=False) as run:
                assert agree(step(model), plain(seed)), (seed, chosen)
            check_gradients(seed, chosen, run.grad.calls, tally)
    assert tally["unchanged"] > COUNT
    assert tally["refused"] < (tally["changed"] + together * tally["unchanged"]) / 10


def test_the_monitor_and_an_edit_see_the_captures_gradient():
    compared = 0
    for seed in seeds(COUNT // 3):
        for site in sites_of(Program(seed)):
            expected, changed = by_hand(seed, site) or ([], False)
            if len(expected) != 1 or expected[0] is None:
                continue
            model, seen = Program(seed), []
            with contextlib.suppress(am.AccessError) if changed else contextlib.nullcontext():
                with (
                    am.monitor(model, site) as monitor,
                    am.edit(model, {site: seen.append}, grad=True),
                ):
                    assert agree(step(model), plain(seed)), (seed, site)
                norm = monitor.series(site, "norm", grad=True)
                assert agree((seen, norm), (expected, expected[0].norm()[None])), (seed, site)
                compared += 1
    assert compared > COUNT / 3


def test_an_edit_of_a_function_equals_the_program_rewritten():
    compared = 0
    for seed in seeds(COUNT):
        for site in (site for site in sites_of(Program(seed)) if "@" in site):
            (path, function), reference = site.split("@"), Program(seed)
            if function in ("sin", "linear"):  # These make a new tensor, which has no other name.
                reference.get_submodule(path).after[function] = lambda tensor: 3 * tensor
                model = Program(seed)
                with am.edit(model, {site: lambda tensor: 3 * tensor}, strict=False):
                    assert agree(step(model), step(reference)), (seed, site)
                compared += 1
    assert compared > COUNT / 5


@pytest.mark.parametrize("seed", seeds(COUNT // 15, start=1000))
def test_compiled_code_agrees(seed):
    torch.compiler.reset()
    model = Program(seed)
    sites = list(sites_of(model))
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    with am.capture(model, sites, grad=True, strict=False) as run:
        assert agree(step(model, compiled), plain(seed))
    check_gradients(seed, sites, run.grad.calls, new_tally())
