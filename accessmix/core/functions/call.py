"""One call of a function, with the taps on its arguments before and those on its result after.

An edit at a function such as `getitem` or `view` puts a new tensor where the model has a view.
The model may write through that view, as in `self.cache[:n].copy_(x)`. So whenever the new tensor
has changed, it is copied back to the memory that it stands in for.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils.weak import TensorWeakRef

from accessmix.core import dispatch
from accessmix.core.dispatch import Routes
from accessmix.core.firing import Firing, InputFiring, OutputFiring, Refusal, counting_changes
from accessmix.core.gradients import hooking
from accessmix.core.module_call import ModuleCall, Signature
from accessmix.core.sites import functions, nested
from accessmix.core.sites.functions import ARGUMENTS, RESULT
from accessmix.core.sites.nested import Leaf
from accessmix.core.state import here
from accessmix.core.taps import EDIT, Route
from accessmix.engines.tensors import is_dense
from accessmix.errors import AccessError
from accessmix.torch_private import base_of, memory_id, version

_ADVICE = "Edit the site that the memory comes from, or the function that uses the view."


def shares_memory(tensor: Tensor, others: list[Tensor]) -> bool:
    return memory_id(tensor) in [memory_id(other) for other in others]


class EditedView:
    def __init__(self, route: Route, key: str, original: Tensor, edited: Tensor) -> None:
        self._route = route
        self._key = key
        self._original = original
        self._edited = edited
        self._edited_version = version(edited)
        self._is_from_trace = is_dynamo_compiling()
        self._seen: Tensor | None = None
        """What the original held when the two were last in step. Only eager code keeps it."""
        self._seen_version: int | None = None
        self._note_original()

    def _note_original(self) -> None:
        if not is_dynamo_compiling() and is_dense(self._original) and not self._original.is_meta:
            self._seen, self._seen_version = (
                self._original.detach().clone(),
                version(self._original),
            )

    def write_back(self) -> None:
        before, now = self._edited_version, version(self._edited)
        # A graph's tensors count their changes anew when it runs, and in the next trace.
        has_left_graph = self._is_from_trace and not is_dynamo_compiling()
        self._edited_version, self._is_from_trace = now, is_dynamo_compiling()
        if before is not None and now is not None and now > before and not has_left_graph:
            self._original.copy_(self._edited)
            self._note_original()

    def refuse_if_stale(self, used: list[Tensor]) -> None:
        """Raise if the model uses the new tensor after a write that only a view would show."""
        now = version(self._original)
        if self._seen is None or (now is not None and now == self._seen_version):
            return
        if not shares_memory(self._edited, used):
            return
        # The write may have gone to another part of the memory.
        if not torch.allclose(self._original, self._seen, rtol=0, atol=0, equal_nan=True):
            raise AccessError(
                f"{self._route.site(self._key)!r} is at a view, whose memory the model changes "
                "before it uses the view. An edit makes a new tensor, which misses that change. "
                f"{_ADVICE}"
            )
        self._seen_version = now

    def watch_if_returned(self, returned: list[Tensor]) -> None:
        """Make a later write to the returned tensor an error, as nothing would copy it back."""
        if here.state.log.is_recomputation or not shares_memory(self._edited, returned):
            return
        site, memory = self._route.site(self._key), TensorWeakRef(base_of(self._original))
        edited, before = self._edited.detach(), version(self._edited)

        def check() -> None:
            if version(edited) != before and memory() is not None:
                raise AccessError(
                    f"{site!r} is at a view that the module returns, and that is then written to. "
                    f"An edit makes a new tensor, so the write missed the memory. {_ADVICE}"
                )

        self._route.cleanups += (check,)


def catch_up_views(views: list[EditedView], used: object) -> None:
    """Pass on all writes so far. `used` holds the tensors that the model is about to use."""
    for view in reversed(views):  # A later one may be a view of an earlier one.
        view.write_back()
    if not is_dynamo_compiling():
        tensors = nested.tensors(used)
        for view in views:
            view.refuse_if_stale(tensors)


def finish_views(views: list[EditedView], output: object) -> None:
    """Pass on the last writes, now that the module's `forward` has returned `output`."""
    catch_up_views(views, output)
    if not is_dynamo_compiling():
        returned = nested.tensors(output)
        for view in views:
            view.watch_if_returned(returned)


Function = Callable[..., Any]


class CallSites:
    """The sites of one call of a function, and the routes that want each part of it."""

    def __init__(self, routes: Routes, function: str, number: int) -> None:
        self._function = function
        self._number = number
        self.edited_views: list[EditedView] = []
        self.by_part: dict[str, Routes] = {}
        for route in routes:
            if not (route.tap.pausable and here.state.paused):
                for part in functions.wanted_parts(route.patterns, function, number):
                    self.by_part[part] = (*self.by_part.get(part, ()), route)

    def only_observe(self, part: str) -> bool:
        return not any([route.tap.needs_call for route in self.by_part.get(part, ())])

    def _name(self, part: str) -> str:
        return functions.firing_name(self._function, self._number, part)

    def fire_inside(self, part: str, tensor: Tensor) -> Tensor:
        if part not in self.by_part:
            return tensor
        firing = None if self.only_observe(part) else InnerFiring(tensor)
        result = dispatch.fire(self.by_part[part], tensor, self._name(part), firing)
        assert isinstance(result, Tensor)
        return result

    def call(self, run: Function, call: ModuleCall, in_place: bool = False) -> Any:
        """Call `run` with its taps. `in_place` says that it always writes to its first argument."""
        written = _written_to(call, in_place)
        results = self.by_part.get(RESULT, ())
        before = None
        if ARGUMENTS in self.by_part:
            before = dispatch.before_call(self.by_part[ARGUMENTS], call, self._name(ARGUMENTS))
        firing = None
        if not self.only_observe(RESULT):
            firing = ResultFiring(call) if written is None else InPlaceFiring(None)
        is_edited = any([route.tap.stage == EDIT for route in results])
        try:
            if is_edited and written is not None and torch.is_grad_enabled():
                result = _run_on_a_copy(run, call, in_place)
            else:
                result = run(*call.args, **call.kwargs)
        except BaseException as error:
            dispatch.fail((), before, error)
            raise
        if before is not None:
            dispatch.after_call(before, result)
        if written is None:
            if before is not None and before.edits():
                self._note_views_of_arguments(before, result)
            if results:
                result = dispatch.fire(results, result, self._name(RESULT), firing)
            if is_edited and isinstance(firing, ResultFiring):
                self._note_views_in_result(firing)
            return result
        # Taps on the arguments may have stood another tensor in for the one that is written to.
        if results:
            written = dispatch.fire(results, written, self._name(RESULT), firing)
        return None if result is None else written

    def _note_views_of_arguments(self, firing: InputFiring, result: object) -> None:
        for edit in firing.edits():
            if shares_memory(edit.replacement, nested.tensors(result)):
                view = EditedView(edit.route, edit.key, edit.original, edit.replacement)
                self.edited_views.append(view)

    def _note_views_in_result(self, firing: ResultFiring) -> None:
        arguments, _ = firing.neighbours()
        for route, leaf in firing.edits:
            if shares_memory(leaf.tensor, arguments):
                edited = nested.get(firing.value, leaf.address)
                view = EditedView(route, leaf.key, leaf.tensor, edited)
                self.edited_views.append(view)


def arguments_of(function: Function, args: tuple[object, ...], kwargs: Any) -> ModuleCall:
    names = functions.parameter_names(function)
    return ModuleCall(Signature(names, names), args, kwargs)


def _written_to(call: ModuleCall, in_place: bool) -> object:
    """The argument that the call writes its result to, or None."""
    inputs = call.inputs()
    if call.kwargs.get("out") is not None:
        return call.kwargs["out"]
    return next(iter(inputs.values())) if in_place or inputs.get("inplace") else None


def _run_on_a_copy(run: Function, call: ModuleCall, in_place: bool) -> object:
    """Run work in place on a copy, as an edit would overwrite what `relu_` saves for backward."""
    written = _written_to(call, in_place)
    if not isinstance(written, Tensor) or "out" in call.kwargs:
        return run(*call.args, **call.kwargs)
    copy = written.clone()
    args = [copy if isinstance(a, Tensor) and a is written else a for a in call.args]
    kwargs = {
        n: copy if isinstance(a, Tensor) and a is written else a for n, a in call.kwargs.items()
    }
    result = run(*args, **kwargs)
    written.copy_(copy)
    return None if result is None else written


class ResultFiring(OutputFiring):
    """A firing of a function's result: like a module's output, but no forward hook has kept it."""

    def __init__(self, call: ModuleCall) -> None:
        super().__init__(call)
        self.edits: list[tuple[Route, Leaf]] = []

    def put_edited(self, route: Route, leaf: Leaf, edited: Tensor) -> None:
        # If the result is a view, an `EditedView` passes on what the model writes to it.
        self.value = nested.replace(self.value, leaf.address, counting_changes(edited))
        self.edits.append((route, leaf))

    def may_unfreeze_in_place(self, route: Route, tensor: Tensor) -> bool:
        return False


class InnerFiring(Firing):
    """A firing of a tensor that the library has just computed, and goes on with."""

    def check_edit(self, route: Route, key: str, tensor: Tensor) -> None:
        pass

    def hook_target(self, leaf: Leaf, tensor: Tensor) -> hooking.Target:
        return "own"

    def put_alias(self, route: Route, leaf: Leaf, tensor: Tensor, alias: Tensor) -> Refusal | None:
        self.value = nested.replace(self.value, leaf.address, alias)
        return None


class InPlaceFiring(InnerFiring):
    """A firing of a tensor that a function wrote to. The model may go on with any name for it."""

    def put_edited(self, route: Route, leaf: Leaf, edited: Tensor) -> None:
        leaf.tensor.copy_(edited)

    def put_unfrozen(
        self, route: Route, leaf: Leaf, tensor: Tensor, unfrozen: Tensor
    ) -> Refusal | None:
        return (
            "the function works in place on a tensor that needs no gradient. Select an earlier "
            "site too, or the input of what comes next"
        )
