"""The one dispatch: every site, of whichever kind, reaches its taps through `fire`."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from accessmix import torch_private
from accessmix.core.firing import Firing, InputFiring, OutputFiring
from accessmix.core.log import END_OF_CHAIN
from accessmix.core.module_call import UNKNOWN_SIGNATURE, ModuleCall
from accessmix.core.sites import nested
from accessmix.core.sites.nested import Leaf
from accessmix.core.state import ThreadState, here
from accessmix.core.taps import EDIT, WHOLE, CallTap, Route
from accessmix.engines.execution_mode import (
    ExecutionMode,
    check_when_run,
    current_mode,
    may_act,
    traced_from_outside,
)
from accessmix.engines.function_mode import changing_state, run_with
from accessmix.engines.graphs import is_exporting, raise_when_run
from accessmix.errors import AccessError

Routes = tuple[Route, ...]


class RouteTable:
    """One thread's routes on one module, each list in the order in which its taps run."""

    def __init__(self) -> None:
        self.calls: Routes = ()
        self.inputs: Routes = ()
        self.outputs: Routes = ()
        self.names: Routes = ()
        self.functions: Routes = ()
        self.as_descendant: Routes = ()
        self.needs_call = False
        """Whether any tap has to see the arguments of the module's calls."""
        self.signature = UNKNOWN_SIGNATURE
        self.edits: Routes = ()
        """The routes in `outputs` that replace the value."""
        self.engine_hooks = 0
        """How many of the module's forward hooks belong to an engine, and read nothing."""
        self.is_parallel = False
        """Whether an engine's hook completes the output, as under tensor parallelism."""
        self.edits_of_call: Routes | None = None
        """The edits that the call under way leaves to `forward`, so that hooks see their result.
        It is None outside a call, where the model may still call `forward` directly."""

    def note_call(self, edits: Routes | None) -> None:
        self.edits_of_call = edits

    def add(self, route: Route, last: bool = False) -> bool:
        """Put `route` into its list, and return whether it needs more than a look at the output.

        Traced code passes `last` to skip the sorting, because reading `tap.order` adds a guard. It
        only adds observers, which run last anyway.
        """
        name = route.list_name
        present = getattr(self, name)
        if last or not present:
            setattr(self, name, (*present, route))
        elif route not in present:
            setattr(self, name, tuple(sorted((*present, route), key=lambda each: each.tap.order)))
        if name == "outputs" and not route.tap.needs_call:
            return False
        self._sum_up(last)
        return True

    def remove(self, route: Route, last: bool = False) -> None:
        name = route.list_name
        present = getattr(self, name)
        if last or present == (route,):
            setattr(self, name, present[:-1])
        else:
            setattr(self, name, tuple(each for each in present if each is not route))
        if self.needs_call:
            self._sum_up(last)

    def is_empty(self) -> bool:
        around_calls = self.outputs or self.inputs or self.calls or self.as_descendant
        return not (around_calls or self.names or self.functions)

    def _sum_up(self, is_traced: bool) -> None:
        if not is_traced:
            self.edits = tuple(route for route in self.outputs if route.tap.stage == EDIT)
        if self.calls or self.inputs:
            self.needs_call = True
        else:
            self.signature = UNKNOWN_SIGNATURE  # Dynamo would guard on one that is left over.
            self.needs_call = any([route.tap.needs_call for route in self.outputs])


class RouteTables(threading.local):
    """A module's `RouteTable` for each thread. `table` is that of the thread that reads it."""

    def __init__(self) -> None:
        self.table = RouteTable()

    def __deepcopy__(self, memo: dict[int, object]) -> RouteTables:
        return self  # The copy of the module is about to lose it.


class TracedRouteTables:
    """`RouteTables` for a trace, which runs on one thread and can't make a `threading.local`."""

    def __init__(self) -> None:
        self.table = RouteTable()


Args = tuple[object, ...]
Kwargs = dict[str, object]


@torch_private.no_graph_of_its_own
def call_module(
    table: RouteTable,
    run: Callable[..., object],
    args: Args,
    kwargs: Kwargs,
    is_traced: bool,
    edits: Routes = (),
) -> object:
    """Call a module, with all its taps. `edits` are those that its `forward` is to make."""
    outputs, before = table.outputs, table.edits_of_call
    if not (outputs or table.needs_call):
        return run(*args, **kwargs)
    note = _note_in_trace if is_traced else setattr
    try:
        note(table, "edits_of_call", edits)
        if table.needs_call:
            call = ModuleCall(table.signature, args, kwargs)
            return _call_with_taps(table, outputs[len(edits) :], run, call)  # Edits come first.
        # Python is much faster at a call that it doesn't have to unpack.
        output = run(args[0]) if len(args) == 1 and not kwargs else run(*args, **kwargs)
        return fire(outputs, output)
    finally:
        note(table, "edits_of_call", before)


@torch_private.no_graph_of_its_own
def call_forward(
    table: RouteTable, forward: Callable[..., object], args: Args, kwargs: Kwargs
) -> object:
    """Run a module's `forward`. If the model has called that directly, it is a call of its own."""
    edits = table.edits_of_call
    is_traced = is_dynamo_compiling()
    if edits is None:
        if here.state.watch is not None and (table.outputs or table.needs_call):
            return run_with(None, call_module, (table, forward, args, kwargs, is_traced), {})
        return call_module(table, forward, args, kwargs, is_traced)
    if not edits:
        return forward(*args, **kwargs)
    firing = _expect_output(edits, ModuleCall(table.signature, args, kwargs))
    changing_state(table.note_call, ())  # `forward` may call itself, and so may an edit's function.
    try:
        return fire(edits, forward(*args, **kwargs), "", firing)
    finally:
        changing_state(table.note_call, edits)


def _note_in_trace(table: RouteTable, _: str, edits: Routes | None) -> None:
    """Stand in for `setattr`, which Dynamo doesn't allow inside a checkpoint."""
    torch_private.with_side_effects(table.note_call, edits)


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
    else:
        state = here.state
        _fire(state, current_mode(), routes, value, name, firing)
        if state.log.pending is not END_OF_CHAIN or state.log.stops:
            _catch_up(state)
    return value if firing is None else firing.value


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
        leaves = None  # Most sites are one whole tensor, which needs no search.
        if not (route.patterns == WHOLE and isinstance(value, Tensor)):
            leaves = route.kind.find(value, name, route.patterns)
            if not leaves:
                _note_miss(route, value, name)
                continue
        if tap.skips_calls and not tap.is_due(route, name):
            continue
        if firing is not None and tap.needs_call:
            firing.run_tap(route, leaves or [Leaf("", (), cast(Tensor, value))])
        elif leaves is None:
            tap.observe(route, "", value)  # type: ignore[attr-defined]
        else:
            for leaf in leaves:
                tap.observe(route, leaf.key, leaf.tensor)  # type: ignore[attr-defined]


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
    """An error raised while tracing for an export, which never runs the graph that could raise."""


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
