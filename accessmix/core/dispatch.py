"""The one dispatch: every site, of whichever kind, reaches its taps through `fire`."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from accessmix import torch_private
from accessmix.core.firing import Firing
from accessmix.core.gradients.tap import GradientTap
from accessmix.core.input_firing import InputFiring
from accessmix.core.log import END_OF_CHAIN
from accessmix.core.module_call import ModuleCall
from accessmix.core.output_firing import OutputFiring
from accessmix.core.route_table import Routes, RouteTable
from accessmix.core.sites import nested
from accessmix.core.sites.nested import Leaf
from accessmix.core.state import ThreadState, here
from accessmix.core.taps import WHOLE, CallTap, Editor, Observer, Route
from accessmix.engines.execution_mode import (
    ExecutionMode,
    check_when_run,
    current_mode,
    may_act,
    traced_from_outside,
)
from accessmix.engines.function_mode import run_with
from accessmix.engines.operators import is_exporting, raise_when_run
from accessmix.errors import AccessError

Args = tuple[object, ...]
Kwargs = dict[str, object]


@torch_private.no_graph_of_its_own
def call_module(
    table: RouteTable, run: Callable[..., object], args: Args, kwargs: Kwargs, edits: Routes = ()
) -> object:
    """One call of a module, with all its taps. `edits` are those that `forward` is to make."""
    if not (table.outputs or table.needs_call):
        return run(*args, **kwargs)
    outputs = table.outputs[len(edits) :]  # Edits come first.
    before = (table.in_call, table.edits_in_forward)
    _note_call(table, True, edits)
    try:
        if table.needs_call:
            return _call_with_taps(table, outputs, run, ModuleCall(table.signature, args, kwargs))
        return fire(outputs, run(*args, **kwargs))
    finally:
        _note_call(table, *before)


@torch_private.no_graph_of_its_own
def call_forward(
    table: RouteTable, forward: Callable[..., object], args: Args, kwargs: Kwargs
) -> object:
    """Run a module's `forward`. If the model has called that directly, it is a call of its own."""
    if not table.in_call:
        if here.state.watch is not None and (table.outputs or table.needs_call):
            return run_with(None, call_module, (table, forward, args, kwargs), {})
        return call_module(table, forward, args, kwargs)
    edits = table.edits_in_forward
    if not edits:
        return forward(*args, **kwargs)
    firing = _expect_output(edits, ModuleCall(table.signature, args, kwargs))
    _note_call(table, True, ())  # `forward` may call itself, and so may an edit's function.
    try:
        return fire(edits, forward(*args, **kwargs), "", firing)
    finally:
        _note_call(table, True, edits)


@torch_private.no_graph_from_here
def _note_call(table: RouteTable, in_call: bool, edits: Routes) -> None:
    if is_dynamo_compiling():
        torch_private.with_side_effects(table.note_call, in_call, edits)
    else:
        table.note_call(in_call, edits)


@torch_private.no_graph_of_its_own
def _call_with_taps(
    table: RouteTable, outputs: Routes, run: Callable[..., object], call: ModuleCall
) -> object:
    """Call a module, with the taps on its inputs before, and those on its output after."""
    call_routes, inputs = table.calls, table.inputs
    input_firing = None
    try:
        if call_routes:
            _run(_tell, call_routes, lambda tap, route: tap.enter(route, call))
        if inputs:
            input_firing = before_call(inputs, call)
        output_firing = _expect_output(outputs, call)
        output = run(*call.args, **call.kwargs)
        if input_firing is not None:
            after_call(input_firing, output)
        if outputs:
            output = fire(outputs, output, "", output_firing)
    except BaseException as error:
        fail(call_routes, input_firing, error)
        raise
    if call_routes:
        _run(_tell, call_routes, lambda tap, route: tap.leave(route, output))
    return output


@torch_private.no_graph_from_here
def fire(routes: Routes, value: object, name: str = "", firing: Firing | None = None) -> object:
    """Run the taps of `routes` on `value`, and return what the model goes on with.

    `name` is as for `SiteKind.find`. Unless all the taps are observers, a `firing` is needed.
    """
    if firing is not None:
        firing.value = value
    if is_dynamo_compiling():
        _run(_fire, routes, value, name, firing)
        return value if firing is None else firing.value
    state = here.state
    if firing is None and len(routes) == 1 and not name:
        return observe(state, current_mode(), routes[0], value)
    _fire(state, current_mode(), routes, value, name, firing)
    log = state.log
    if log.pending is not END_OF_CHAIN or log.stops:
        _catch_up(state)
    return value if firing is None else firing.value


@torch_private.no_graph_from_here
def observe(state: ThreadState, mode: ExecutionMode, route: Route, value: object) -> object:
    """`fire` for one observer in eager code, with a short cut for a plain tensor."""
    tap = route.tap
    is_due = mode is tap.mode and not (state.paused or tap.skips_calls)
    if is_due and type(value) is Tensor and route.patterns is WHOLE and isinstance(tap, Observer):
        tap.observe(route, "", value)
    else:
        _fire(state, mode, (route,), value, "", None)
    log = state.log
    if log.pending is not END_OF_CHAIN or log.stops:
        _catch_up(state)
    return value


def _fire(
    state: ThreadState,
    mode: ExecutionMode | None,
    routes: Routes,
    value: object,
    name: str,
    firing: Firing | None,
) -> None:
    for route in routes:
        tap = route.tap
        if (state.paused or mode is None or mode is not tap.mode) and not _is_on(
            state, mode, route, name
        ):
            continue
        if firing is not None:
            if mode is not None and route.cleanups:
                route.clean_up()
            value = firing.value
        if route.patterns == WHOLE and isinstance(value, Tensor):
            leaves = [Leaf("", (), value)]
        else:
            leaves = route.kind.find(value, name, route.patterns)
            if not leaves:
                _note_miss(route, value, name)
                continue
        if tap.skips_calls and not tap.is_due(route, name):
            continue
        if isinstance(tap, Observer):
            for leaf in leaves:
                tap.observe(route, leaf.key, leaf.tensor)
        elif firing is not None and isinstance(tap, GradientTap):
            for leaf in leaves:
                firing.watch_gradient(route, tap, leaf)
        elif firing is not None and isinstance(tap, Editor):
            firing.edit_all(route, tap, leaves)


def _is_on(state: ThreadState, mode: ExecutionMode | None, route: Route, name: str) -> bool:
    """Whether the tap takes part in this pass. In traced code, `mode` is None."""
    tap = route.tap
    if tap.pausable and state.paused:
        return False
    if mode is None:
        # A tap that can't be paused belongs to a module, which may be what is being exported.
        if tap.pausable and is_exporting():
            raise _Exported(traced_from_outside(route.site(name), "torch.export").args[0])
        if tap.keeps_graph or tap.must_recompute:
            check_when_run(getattr(tap, "mode", None))
        return True
    return mode == tap.mode or may_act(
        route.site(name), tap.mode, state, tap.keeps_graph, tap.must_recompute
    )


class _Exported(RuntimeError):
    """This error can't wait for the graph to run, because an export never runs it."""


@torch_private.no_graph_from_here
def _run(step: Callable[..., None], *args: object) -> None:
    """Call `step(state, mode, *args)`, which runs taps, in eager or in traced code."""
    if is_dynamo_compiling():
        torch_private.with_side_effects(_run_in_graph, step, args)
    else:
        state = here.state
        step(state, current_mode(), *args)
        _catch_up(state)


def _run_in_graph(step: Callable[..., None], args: tuple[object, ...]) -> None:
    try:
        step(here.state, None, *args)
    except AccessError as error:
        raise_when_run(error.args[0])


def _catch_up(state: ThreadState) -> None:
    state.log.drain()
    state.log.stop_if_due()


def _tell(
    state: ThreadState,
    mode: ExecutionMode | None,
    routes: Routes,
    event: Callable[[CallTap, Route], None],  # type: ignore[type-arg]
) -> None:
    for route in routes:
        if isinstance(route.tap, CallTap) and _is_on(state, mode, route, ""):
            event(route.tap, route)


@torch_private.no_graph_from_here
def before_call(routes: Routes, call: ModuleCall, name: str = "") -> InputFiring:
    firing = InputFiring(call)
    fire(routes, firing.value, name, firing)
    firing.pass_to_module()
    return firing


@torch_private.no_graph_from_here
def _expect_output(routes: Routes, call: ModuleCall) -> OutputFiring | None:
    return OutputFiring(call) if any([route.tap.needs_call for route in routes]) else None


@torch_private.no_graph_from_here
def after_call(firing: InputFiring, output: object) -> None:
    _run(lambda state, mode: firing.finish(output))


@torch_private.no_graph_from_here
def fail(routes: Routes, firing: InputFiring | None, error: BaseException) -> None:
    if is_dynamo_compiling():
        _run(_tell, routes, lambda tap, route: tap.fail(route, error))
        return
    if firing is not None:
        firing.restore_containers(None)
    # A tap that has refused this pass, in `enter`, would only raise again.
    state, mode = here.state, current_mode()
    entered = tuple(route for route in routes if route.tap.mode == mode)
    _tell(state, mode, entered, lambda tap, route: tap.fail(route, error))


def _note_miss(route: Route, value: object, name: str) -> None:
    """Remember what came by, for the error about a selector that yields nothing."""
    if is_dynamo_compiling():
        return
    if any(isinstance(node, torch.fx.Proxy) for node in nested.nodes(value)):
        raise traced_from_outside(route.site(name), "torch.fx")
    keys = route.kind.keys(value, name)
    if any(len(pattern) > 1 for pattern in route.patterns):  # It may be meant for an attribute.
        keys |= nested.attribute_keys(value)
    if not keys <= route.offered:
        route.offered |= keys


def not_a_tensor(site: str, value: object) -> AccessError:
    if isinstance(value, torch.fx.Proxy):
        return traced_from_outside(site, "torch.fx")
    return AccessError(
        f"{site!r} was registered with a {type(value).__name__}, not a tensor. Register each "
        "tensor under a name of its own, and wrap a number in torch.as_tensor."
    )


@torch_private.no_graph_from_here
def fire_name(routes: Routes, name: str, tensor: Tensor) -> Tensor:
    """Run the taps on a tensor that a layer registers."""
    if here.state.watch is not None:  # What the taps compute is not the layer's own work.
        return run_with(None, fire_name, (routes, name, tensor), {})
    if not isinstance(tensor, Tensor):
        for route in routes:
            is_wanted = any([route.kind.covers(pattern, name) for pattern in route.patterns])
            if is_wanted and not (route.tap.pausable and here.state.paused):
                raise_when_run(not_a_tensor(route.site(name), tensor).args[0])
        return tensor
    needs_firing = any([route.tap.needs_call for route in routes])
    result = fire(routes, tensor, name, Firing(tensor) if needs_firing else None)
    assert isinstance(result, Tensor)
    return result
