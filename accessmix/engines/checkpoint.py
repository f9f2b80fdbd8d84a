"""Activation checkpointing: a recomputation sees exactly what its forward pass saw.

While anything listens, each checkpoint remembers the thread's scopes and flags. Backward puts them
back for as long as it recomputes, on whichever thread and however much later, and throws away the
records. So edits are made again, Dynamo picks the same graph, and nothing is recorded twice.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import CheckpointFunction

from accessmix import torch_private
from accessmix.core.log import KeptTensor, Log, Recomputation
from accessmix.core.state import Flags, RouteSetLike, SavedCursors, ThreadState, here, lock
from accessmix.engines import function_mode, views
from accessmix.engines.patch import AttributePatch, Override, wrap
from accessmix.errors import AccessError
from accessmix.torch_private import RECOMPUTE, RECOMPUTE_REENTRANT, set_outside_autograd_function

T = TypeVar("T")
Function = Callable[..., object]

DEEPSPEEDS = "deepspeed.runtime.activation_checkpointing.checkpointing"

_frame_class = torch_private.checkpoint_frame_class()
CAN_RECOMPUTE = _frame_class is not None


class RecomputeContext:
    """A thread's scopes and flags when a checkpoint began. With no `state`, nothing listened."""

    def __init__(self, state: ThreadState | None) -> None:
        flags, log = (state or here.state).flags, (state or here.state).log
        if not torch_private.in_shape_propagation():  # Records hold real tensors.
            log.drain()
        self._flags = Flags(dict(flags.enabled) if state else {}, flags.configs)
        self._route_sets = state.route_sets if state else ()
        self._paused = state.paused if state else False
        self._cursors = [saved for each in self._route_sets for saved in each.save_cursors()]
        # This checkpoint may be inside the `forward` of a module that has function sites.
        watch = state.watch if state else None
        self._watch = watch.copy() if watch and watch.is_in_own_code() else None
        self._start = log.position
        # This checkpoint may be inside one that is being recomputed.
        self._unreachable_from = log.recomputation.unreachable_from if log.recomputation else None

    @torch_private.no_graph_of_its_own
    def run(self, function: Callable[..., T], args: tuple[object, ...], is_reentrant: bool) -> T:
        """Call `function` in this context, and then give the thread its own back."""
        state = here.state
        own_context = _OwnContext(state, self._cursors)
        try:
            try:
                self._enter(state, own_context, is_reentrant)
                if self._watch is None and state.watch is None:
                    return function(*args)
                return function_mode.run_with(
                    self._watch and self._watch.copy(), function, args, {}
                )
            finally:
                own_context.restore()
        except BaseException as error:
            own_context.restore()  # An interrupt may have cut the first attempt short.
            if not torch_private.ends_recomputation_early(error):
                switch_back_unless_recomputing(state)
            raise

    @torch_private.no_graph_from_here
    def _enter(self, state: ThreadState, own_context: _OwnContext, is_reentrant: bool) -> None:
        unreachable_from = self._unreachable_from
        if is_reentrant and unreachable_from is None:
            unreachable_from = self._start
        # Connecting a scope takes a step for each of its sites. So that 400 checkpoints don't take
        # 400 times that, the scopes stay connected until the backward pass ends.
        if not state.log.is_recomputation and _switch_back_after_backward(state):
            own_context.route_sets = None
        patch.acquire(own_context)  # This is for the checkpoints inside this one.
        state.log = Log(Recomputation(self._start, unreachable_from))
        state.flags, state.paused = self._flags, self._paused
        _switch(state, self._route_sets)
        for cursor, position in self._cursors:
            cursor.set(position)


class _OwnContext:
    """What a thread had before a recomputation, which is going to move the `used` cursors."""

    def __init__(self, state: ThreadState, used: SavedCursors) -> None:
        self.state = state
        self.log, self.flags, self.paused = state.log, state.flags, state.paused
        self.route_sets: tuple[RouteSetLike, ...] | None = state.route_sets
        self.cursors = [(cursor, cursor.get()) for cursor, _ in used]

    @torch_private.no_graph_from_here
    def restore(self) -> None:
        state = self.state
        state.log, state.flags, state.paused = self.log, self.flags, self.paused
        for cursor, position in self.cursors:
            cursor.set(position)
        if self.route_sets is not None:
            _switch(state, self.route_sets)
        patch.release(self)
        views.settle_all()


@torch_private.no_graph_from_here
def _switch(state: ThreadState, wanted: tuple[RouteSetLike, ...]) -> None:
    for route_set in state.route_sets:
        if route_set not in wanted:
            route_set.disconnect(state)
    for route_set in wanted:
        if route_set not in state.route_sets:
            route_set.connect(state)


def _switch_back_after_backward(state: ThreadState) -> bool:
    """Restore the thread's scopes when backward ends. Returns False if no such pass is running."""
    if state.route_sets_after_backward is not None:
        return True

    def at_the_end() -> None:
        switch_back_unless_recomputing(state)
        once.detach()

    # A backward pass that fails drops its callbacks without calling them, which also runs this.
    once = weakref.finalize(at_the_end, switch_back_unless_recomputing, state)
    if not torch_private.call_after_backward(at_the_end):
        once.detach()
        return False
    state.route_sets_after_backward = state.route_sets
    return True


def switch_back_unless_recomputing(state: ThreadState) -> None:
    """Give a thread its own scopes again, if it still has those of a recomputation."""
    with lock:
        if state.route_sets_after_backward is not None and not state.log.is_recomputation:
            _switch(state, state.route_sets_after_backward)
            state.route_sets_after_backward = None


class _Recompute:
    """A checkpointed function, which runs in the context of its forward pass."""

    def __init__(self, function: Function, context: RecomputeContext, is_reentrant: bool) -> None:
        self.function = function
        self.context = context
        self.is_reentrant = is_reentrant

    @torch_private.no_graph_of_its_own
    def __call__(self, *args: object) -> object:
        return self.context.run(self.function, args, self.is_reentrant)


def _with_context(function: Function, is_reentrant: bool) -> _Recompute:
    """`function` with a context: one with no scopes, if it is from before anything listened."""
    if isinstance(function, _Recompute):
        return function
    return _Recompute(function, RecomputeContext(None), is_reentrant)


def _get_frames_function(frame: object) -> _Recompute:
    return _with_context(vars(frame)[RECOMPUTE], is_reentrant=False)


def _set_frames_function(frame: object, function: Function) -> None:
    vars(frame)[RECOMPUTE] = _Recompute(function, RecomputeContext(here.state), is_reentrant=False)


class _Reentrant(_Recompute):
    """A reentrant checkpoint's function. It builds no graph, so what is kept becomes an output."""

    def __init__(self, function: Function) -> None:
        super().__init__(function, RecomputeContext(here.state), is_reentrant=True)
        self.records: list[KeptTensor] = []
        self.record_count: int | None = None  # It is None until the forward pass has run.
        self.returned_tuple = False
        self.is_outside_functions = torch_private.outside_autograd_function()
        self.errors_if_no_graph: dict[int, str] = {}  # By the output's position.

    @torch_private.no_graph_of_its_own
    def __call__(self, *args: object) -> object:
        if self.record_count is None:
            # This checkpoint is served. It must not hide another library's, inside or around it.
            set_outside_autograd_function(self.is_outside_functions)
            output, self.records = self._run(args)
            self.record_count, records = len(self.records), self.records
        else:
            output, records = self.context.run(self._run, (args,), is_reentrant=True)
        if len(records) != self.record_count:
            raise AccessError(
                f"A reentrant checkpoint recorded {self.record_count} tensors in its forward pass "
                f"and {len(records)} when recomputed, as its code depends on the grad mode or on "
                "changing state. Pass use_reentrant=False, or capture with detach=True."
            )
        if not records:
            return output
        self.returned_tuple = isinstance(output, tuple)
        own_outputs = output if isinstance(output, tuple) else (output,)
        outputs = (*own_outputs, *(record.tensor for record in records))
        for position, message in self.errors_if_no_graph.items():
            require_graph(outputs[position], message)
        return outputs

    @torch_private.no_graph_of_its_own
    def _run(self, args: tuple[object, ...]) -> tuple[object, list[KeptTensor]]:
        state = here.state
        log, outer = state.log, state.in_reentrant_checkpoint
        try:
            state.in_reentrant_checkpoint = True
            log.begin_wrapper_call(self)
            output = self.function(*args)
            state.in_reentrant_checkpoint = outer
            return output, log.end_wrapper_call(self)
        except BaseException:  # Unlike `finally`, this also covers an interrupt in the last lines.
            state.in_reentrant_checkpoint = outer
            log.wrapper_calls.pop(self, None)
            raise


def require_graph(tensor: Tensor, message: str) -> None:
    """Raise `message` if `tensor` has no graph.

    Every output of a reentrant checkpoint seems to have one, so for those the error comes in
    backward, when the truth is known.
    """
    if not tensor.requires_grad:
        raise AccessError(message)
    if not torch.compiler.is_dynamo_compiling():
        function = getattr(tensor.grad_fn, RECOMPUTE_REENTRANT, None)
        if isinstance(function, _Reentrant):
            function.errors_if_no_graph[tensor.output_nr] = message


@torch_private.no_graph_of_its_own
def _apply_reentrant(apply: Function, cls: type, function: Function, *args: object) -> object:
    run = _Reentrant(function)
    outputs = apply(cls, run, *args)
    # The graph holds `run`, and the records will hold the graph, so `run` has to let go of them.
    records, run.records = run.records, []
    if not records:
        return outputs
    if torch.is_grad_enabled() and not any(isinstance(a, Tensor) and a.requires_grad for a in args):
        raise AccessError(
            f"{records[0].site!r} is inside a reentrant checkpoint none of "
            "whose inputs requires a gradient, so a loss on it would train nothing. "
            "Pass use_reentrant=False, or capture with detach=True."
        )
    assert isinstance(outputs, tuple)
    count = len(outputs) - len(records)
    for record, tensor in zip(records, outputs[count:], strict=True):
        record.reroute(tensor)
    here.state.log.stop_if_due()
    return outputs[:count] if run.returned_tuple else outputs[0]


@torch_private.no_graph_of_its_own
def _apply_deepspeeds(
    apply: Function, cls: type, function: Function, all_outputs: list[object], *args: object
) -> object:
    """Apply DeepSpeed's checkpoint as torch's reentrant one. Only tensors pass through autograd
    there, and it hands all outputs over in a list. `function` may return a list too.
    """
    others: dict[int, object] = {}  # The outputs that aren't tensors, by their position.

    def tensors_only(*args: object) -> object:
        output = function(*args)
        if not isinstance(output, (tuple, list)):
            return output
        others.update({i: each for i, each in enumerate(output) if not isinstance(each, Tensor)})
        return tuple(each for each in output if isinstance(each, Tensor))

    result = _apply_reentrant(lambda cls, f, *a: apply(cls, f, [], *a), cls, tensors_only, *args)
    outputs = list(result) if isinstance(result, tuple) else [result]
    for position, other in others.items():
        outputs.insert(position, other)
    all_outputs += outputs
    return result


def _backward_reentrant(backward: Function, context: object, *gradients: Tensor) -> object:
    function = _with_context(getattr(context, RECOMPUTE_REENTRANT), is_reentrant=True)
    setattr(context, RECOMPUTE_REENTRANT, function)
    return backward(context, *gradients)


@torch_private.no_graph_from_here
def _enter_hooks(enter: Function, hooks: saved_tensors_hooks) -> object:
    """Enter another library's hooks on saved tensors, and have them unpack in the present context.

    Its non-reentrant checkpoint recomputes when a saved tensor is unpacked. That can't be told from
    hooks that only move tensors, so all unpack in their forward's context.
    """
    unpack = hooks.unpack_hook
    is_known = str(getattr(unpack, "__module__", "")).startswith(("torch.", "accessmix."))
    if is_known or torch.compiler.is_dynamo_compiling():
        return enter(hooks)
    context = RecomputeContext(here.state)
    hooks.unpack_hook = _Recompute(unpack, context, is_reentrant=False)  # type: ignore[assignment]
    try:
        return enter(hooks)
    finally:
        hooks.unpack_hook = unpack


def _overrides() -> list[Override]:
    overrides = [
        wrap(saved_tensors_hooks, "__enter__", _enter_hooks),
        wrap(CheckpointFunction, "apply", _apply_reentrant, classmethod),
        wrap(CheckpointFunction, "backward", _backward_reentrant, staticmethod),
    ]
    if CAN_RECOMPUTE:
        function = property(_get_frames_function, _set_frames_function)
        overrides.append(Override(_frame_class, RECOMPUTE, function))
    if (deepspeeds := getattr(sys.modules.get(DEEPSPEEDS), "CheckpointFunction", None)) is not None:
        overrides.append(wrap(deepspeeds, "apply", _apply_deepspeeds, classmethod))
        overrides.append(wrap(deepspeeds, "backward", _backward_reentrant, staticmethod))
    return overrides


patch = AttributePatch(_overrides, made_for=lambda: DEEPSPEEDS in sys.modules)


class AsInForward:
    """A context in which a recomputation finds heads and losses as they were when this was made.

    What it changes in their buffers and numbers is dropped, so a batch norm doesn't update twice.
    """

    def __init__(self, parts: list[Any]) -> None:
        layers = [m for p in parts if isinstance(p, nn.Module) for m in p.modules()]
        places = [getattr(each, "__dict__", None) for each in (*parts, *layers)]
        places += [torch_private.own_buffers(each) for each in layers]
        unique = {id(each): each for each in places if isinstance(each, dict)}.values()
        self._saved = [(each, _copied_state(each)) for each in unique]
        self._later: list[dict[str, Any]] = []

    def __enter__(self) -> None:
        self._later = [{k: place[k] for k in saved if k in place} for place, saved in self._saved]
        for place, saved in self._saved:
            place.update(_copied_state(saved))

    def __exit__(self, *_: object) -> None:
        for (place, _saved), later in zip(self._saved, self._later, strict=True):
            place.update(later)


def _copied_state(place: dict[str, Any]) -> dict[str, Any]:
    """The numbers and tensors in `place`. One that is trained has to stay itself."""
    state = {k: v for k, v in place.items() if v is None or isinstance(v, (int, float, str))}
    tensors = {k: v for k, v in place.items() if isinstance(v, Tensor)}
    return state | {k: v if v.requires_grad else v.clone() for k, v in tensors.items()}
