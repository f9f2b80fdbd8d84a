"""One firing of a module's sites of one kind: the value, as it goes from tap to tap.

An observer only reads the value. An edit replaces a tensor in it, and a gradient tap may. The
caller's own tensors and containers must end up as always, and what that takes depends on the kind
of site. So there is a class for registered names, one for inputs and one for outputs.
"""

from __future__ import annotations

from inspect import isfunction

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.utils.weak import TensorWeakRef

from accessmix import torch_private
from accessmix.core.gradients import frozen, hooking
from accessmix.core.gradients.tap import GradientRecord, GradientTap
from accessmix.core.module_call import ModuleCall
from accessmix.core.sites import nested
from accessmix.core.sites.nested import Address, Leaf
from accessmix.core.state import here
from accessmix.core.taps import EDIT_GRADIENT, Editor, Route, SiteRecord
from accessmix.engines import bytecode, views
from accessmix.engines.graphs import raise_when_run, unless_traced
from accessmix.engines.tensors import is_differentiable, shape_of
from accessmix.errors import AccessError
from accessmix.torch_private import base_of

Refusal = str
"""Why a gradient can't be seen without changing the run. It ends an error's sentence."""

READ_ONLY = "it lies in a read-only container. Select the site that the tensor comes from"


def is_among(tensor: Tensor, tensors: list[Tensor]) -> bool:
    return any([tensor is other for other in tensors])


class Firing:
    def __init__(self, value: object) -> None:
        self.value = value
        self.aliases: list[Tensor] = []
        """The aliases made at this firing. A second gradient tap hooks the same ones."""
        self.watched: list[Address] = []
        """Where gradient taps have found tensors, which may be inside plain objects."""

    def run_tap(self, route: Route, leaves: list[Leaf]) -> None:
        """Run an editor, or a tap on gradients, on the tensors that it has selected."""
        tap = route.tap
        if isinstance(tap, Editor):
            self.edit_all(route, tap, leaves)
        elif isinstance(tap, GradientTap):
            for leaf in leaves:
                self.watch_gradient(route, tap, leaf)

    def edit_all(self, route: Route, tap: Editor, leaves: list[Leaf]) -> None:
        addresses: list[Address] = []  # Two selectors may spell one tensor in two ways.
        for leaf in leaves:
            here.state.log.write(SiteRecord(route, leaf.key))
            if leaf.address not in addresses:
                addresses.append(leaf.address)
                self.check_edit(route, leaf.key, leaf.tensor)
                edited = tap.edit(route, leaf.key, leaf.tensor)
                unless_traced(views.with_attributes_of, leaf.tensor, edited)
                self.put_edited(route, leaf, edited)

    def check_edit(self, route: Route, key: str, tensor: Tensor) -> None:
        if bytecode.result_is_discarded():
            raise AccessError(_discarded(route.site(key), "an edit would change nothing"))

    def put_edited(self, route: Route, leaf: Leaf, edited: Tensor) -> None:
        self.value = nested.replace(self.value, leaf.address, edited)

    def watch_gradient(self, route: Route, tap: GradientTap, leaf: Leaf) -> None:
        state = here.state
        tensor = nested.get(self.value, leaf.address)
        if tap.stage == EDIT_GRADIENT and not is_differentiable(tensor):
            # The site doesn't fire. So a wildcard passes over it, and its own selector is an error.
            route.met_integers = True
            return
        self.watched.append(leaf.address)
        call_id = tap.call_ids.get()
        tap.call_ids.set(call_id + 1)
        record = GradientRecord(route, leaf.key, call_id)
        if not is_differentiable(tensor):
            record.refusal = "its dtype is not a floating-point one"
        elif not torch.is_grad_enabled():
            # A reentrant checkpoint runs this again with gradients, and then the hook is added.
            if not state.in_reentrant_checkpoint:
                record.refusal = "the forward pass ran under no_grad or inference_mode"
        elif not is_dynamo_compiling() and torch_private.transform_level() is not None:
            _refuse(record, "a torch.func transform has gradients of its own. Use WithCaptures")
        elif tensor.requires_grad or tap.unfreezes:
            record.was_frozen = not tensor.requires_grad
            _refuse(record, self._hook(route, leaf, tensor, call_id))
        state.log.write(record)

    def _hook(self, route: Route, leaf: Leaf, tensor: Tensor, call_id: Tensor) -> Refusal | None:
        """Hook the gradient of `tensor`, or return why it can't be seen."""
        is_alias = is_among(tensor, self.aliases)
        if not is_alias and (refusal := self.refusal_of_alias(leaf, tensor)):
            return refusal
        if not tensor.requires_grad:
            if is_dynamo_compiling():
                hooking.prepare_graph()
            unfrozen = frozen.unfreeze(
                tensor, frozen.anchor, self.may_unfreeze_in_place(route, tensor)
            )
            if unfrozen is not tensor:
                if refusal := self.put_unfrozen(route, leaf, tensor, unfrozen):
                    return refusal
                tensor = unfrozen
        target = "as it is" if is_alias else self.hook_target(leaf, tensor)
        result = hooking.hook_site(route, leaf.key, call_id, tensor, target, *self.neighbours())
        if result is tensor:
            return None
        self.aliases.append(result)
        return self.put_alias(route, leaf, tensor, result)

    def refusal_of_alias(self, leaf: Leaf, tensor: Tensor) -> Refusal | None:
        """Why the model would notice if it got an alias here, if it would."""
        return None

    def neighbours(self) -> tuple[list[Tensor], list[Tensor]]:
        """All tensors that a module was given, and all that it returns, if this is its output."""
        return [], []

    def hook_target(self, leaf: Leaf, tensor: Tensor) -> hooking.Target:
        return "own" if bytecode.result_is_discarded() else "own unless passed on"

    def may_unfreeze_in_place(self, route: Route, tensor: Tensor) -> bool:
        return False

    def put_unfrozen(
        self, route: Route, leaf: Leaf, tensor: Tensor, unfrozen: Tensor
    ) -> Refusal | None:
        """Have the model go on with `unfrozen`. Returns why that can't be done, if it can't."""
        return self.put_alias(route, leaf, tensor, unfrozen)

    def put_alias(self, route: Route, leaf: Leaf, tensor: Tensor, alias: Tensor) -> Refusal | None:
        """Have the model go on with `alias`. Returns why that can't be done, if it can't."""
        if bytecode.result_is_discarded():
            return _discarded(route.site(leaf.key), "its gradient can't be reached")[:-1]
        self.value = alias
        return None

    def addresses_of(self, tensor: Tensor) -> list[Address]:
        return nested.addresses_of(tensor, self.value, self.watched)


def _refuse(record: GradientRecord, refusal: Refusal | None) -> None:
    """Note a refusal in `record`. A tap that only watches lets the run go on; an edit raises."""
    if refusal and record.route.tap.stage == EDIT_GRADIENT:
        raise AccessError(f"Can't edit the gradient at {record.site!r}: {refusal}.")
    record.refusal = refusal or ""


def _discarded(site: str, lost: str) -> str:
    return (
        f"The layer that registers {site!r} throws the returned tensor away, so {lost}. In its "
        "forward, write `x = self.register_accessible_tensor(name, x)` and go on with that x."
    )


def restore_later(route: Route, firing: Firing, replacement: Tensor, original: Tensor) -> None:
    """Put `original` back later: if it and its container outlive the pass, our alias must not."""
    if is_dynamo_compiling() or here.state.log.is_recomputation:
        return
    if not (isinstance(route.tap, GradientTap) and route.tap.outlives_passes(original)):
        return

    value, watched = firing.value, firing.watched

    def restore() -> None:
        for address in nested.addresses_of(replacement, value, watched):
            nested.replace(value, address, original, in_place=True)

    route.cleanups = (restore, *route.cleanups)


class ReplacedInput:
    """A tensor among the arguments, and the one that the module gets in its place."""

    def __init__(self, route: Route, leaf: Leaf, original: Tensor, replacement: Tensor) -> None:
        self.route = route
        self.key = leaf.key
        self.address = leaf.address
        self.original = original
        self.replacement = replacement
        self.version = torch_private.version(replacement)
        self.original_version = torch_private.version(original)
        self.contents: list[object] = []
        """All that the module's copy of an edited argument holds when the call begins."""

    def was_changed(self) -> bool:
        return torch_private.version(self.replacement) != self.version


def counting_changes(tensor: Tensor) -> Tensor:
    """`tensor`, or a copy if it is from inference mode, where tensors have no version."""
    if is_dynamo_compiling() or not tensor.is_inference():
        return tensor
    with torch.inference_mode(False):
        return views.with_attributes_of(tensor, tensor.clone())


class InputFiring(Firing):
    """A firing of a module's inputs, as a dict by name. Call `finish` after the module's call."""

    def __init__(self, call: ModuleCall) -> None:
        super().__init__(call.inputs())
        self._call = call
        self._edited: list[ReplacedInput] = []
        self._unfrozen: list[ReplacedInput] = []
        self._aliased: list[ReplacedInput] = []

    def edits(self) -> list[ReplacedInput]:
        return self._edited

    def check_edit(self, route: Route, key: str, tensor: Tensor) -> None:
        pass

    def put_edited(self, route: Route, leaf: Leaf, edited: Tensor) -> None:
        edited = counting_changes(edited)
        original = nested.get(self.value, leaf.address)
        for index, earlier in enumerate(self._edited):
            if earlier.replacement is original:
                original = self._edited.pop(index).original
                break
        self._edited.append(ReplacedInput(route, leaf, original, edited))
        super().put_edited(route, leaf, edited)

    def hook_target(self, leaf: Leaf, tensor: Tensor) -> hooking.Target:
        return "new alias"

    def refusal_of_alias(self, leaf: Leaf, tensor: Tensor) -> Refusal | None:
        if not nested.can_replace(self.value, leaf.address):
            return READ_ONLY
        if self._call.signature.compares_identity and len(self.addresses_of(tensor)) > 1:
            return (
                "the module gets this tensor as several arguments, and asks whether they are the "
                "same one, so it would notice an alias. Select the site that the tensor comes from"
            )
        return None

    def put_unfrozen(
        self, route: Route, leaf: Leaf, tensor: Tensor, unfrozen: Tensor
    ) -> Refusal | None:
        self._unfrozen.append(ReplacedInput(route, leaf, tensor, unfrozen))
        for address in self.addresses_of(tensor):
            self._put(address, unfrozen)
        return None

    def put_alias(self, route: Route, leaf: Leaf, tensor: Tensor, alias: Tensor) -> Refusal | None:
        self._aliased.append(ReplacedInput(route, leaf, tensor, alias))
        self._put(leaf.address, alias)
        return None

    def _put(self, address: Address, tensor: Tensor) -> None:
        # The module gets the caller's own containers, as it may change them for the caller.
        self.value = nested.replace(self.value, address, tensor, in_place=True)

    def pass_to_module(self) -> None:
        """Make the call's arguments what the taps have left."""
        if self._edited or self._unfrozen or self._aliased:
            assert isinstance(self.value, dict)
            self._call.set_inputs(self.value)
            for edit in self._edited:
                edit.contents = self._contents(edit)

    def _contents(self, edit: ReplacedInput) -> list[object]:
        argument = nested.get(self.value, edit.address[:1])
        contents = nested.nodes(argument)
        container = self.value
        for index in edit.address[:-1]:
            container = nested.child_at(container, index)
            if nested.is_plain_object(container):
                contents += nested.nodes(nested.attributes(container))[1:]
        if not is_dynamo_compiling():
            containers = [node for node in contents if hasattr(type(node), "__dataclass_fields__")]
            contents += [v for c in containers for v in getattr(c, "__dict__", {}).values()]
        return contents

    @torch_private.no_graph_from_here
    def finish(self, output: object) -> None:
        """Pass on what the module, which has returned, did to the tensors that it was given."""
        for edit in self._edited:
            self._check_container(edit)
        if self._aliased:
            inputs, outputs = nested.tensors(self.value), nested.tensors(output)
            for aliased in self._aliased:
                if shape_of(aliased.replacement) != shape_of(aliased.original):
                    raise_when_run(
                        f"The module changes the shape of {aliased.route.site(aliased.key)!r} in "
                        "place, which its caller would miss. Select the site that it comes from."
                    )
                views.after_call(aliased.replacement, inputs, outputs)
        for unfrozen in self._unfrozen:
            if unfrozen.was_changed():
                frozen.share_history(unfrozen.original, unfrozen.replacement)
        for edit in self._edited:
            self._hand_back(edit)
        self.restore_containers(output)

    def _check_container(self, edit: ReplacedInput) -> None:
        before, after = edit.contents, self._contents(edit)
        if len(after) != len(before) or not all(
            [nested.is_same(node, before[index]) for index, node in enumerate(after)]
        ):
            raise_when_run(
                f"The module changes the container {edit.route.site(str(edit.address[0]))!r}, "
                "but an edit there gives it a copy, so its caller would miss the change. "
                "Select the output that the tensor comes from."
            )

    def _hand_back(self, edit: ReplacedInput) -> None:
        """Copy a change of the edited input to the caller's tensor, as work in place expects."""
        names = [r.original for r in (*self._edited, *self._aliased) if r is not edit]
        has_second_name = is_among(edit.original, names + nested.tensors(self.value))
        is_changed = edit.was_changed()
        if has_second_name and (
            is_changed or torch_private.version(edit.original) != edit.original_version
        ):
            raise_when_run(
                f"The module gets the tensor at {edit.route.site(edit.key)!r} twice and changes it "
                "in place, but an edit makes two tensors of it. Edit the site that it comes from."
            )
        elif is_changed:
            edit.original.copy_(edit.replacement)

    def restore_containers(self, output: object) -> None:
        """Take our aliases out of the caller's containers, unless the module has returned those."""
        for replaced in reversed([*self._unfrozen, *self._aliased]):
            for address in self.addresses_of(replaced.replacement):
                returned = is_among(replaced.replacement, nested.tensors(output))
                self._put(address, replaced.original)
                if returned and not is_among(replaced.replacement, nested.tensors(output)):
                    self._put(address, replaced.replacement)
                    lasting = self._callers_tensor(replaced.original)
                    restore_later(replaced.route, self, replaced.replacement, lasting)

    def _callers_tensor(self, tensor: Tensor) -> Tensor:
        for unfrozen in self._unfrozen:
            if unfrozen.replacement is tensor:
                return unfrozen.original
        return tensor


class OutputFiring(Firing):
    """A firing of a module's output. Make it before the module's call, and set `value` after."""

    def __init__(self, call: ModuleCall) -> None:
        super().__init__(None)
        self._arguments = (call.args, call.kwargs)
        is_one = len(call.args) == 1 and not call.kwargs
        self._inputs = nested.tensors(call.args[0] if is_one else self._arguments)
        self._versions = [torch_private.version(tensor) for tensor in self._inputs]

    def neighbours(self) -> tuple[list[Tensor], list[Tensor]]:
        return self._inputs, nested.tensors(self.value)

    def _is_result_of_work_in_place(self, tensor: Tensor) -> bool:
        """Whether the caller wrote `self.relu_(x)`, and goes on with its own `x`."""
        for index, argument in enumerate(self._inputs):
            if argument is tensor and torch_private.version(tensor) != self._versions[index]:
                return bytecode.result_is_discarded()
        return False

    def check_edit(self, route: Route, key: str, tensor: Tensor) -> None:
        if self._is_result_of_work_in_place(tensor):
            raise AccessError(
                f"{route.site(key)!r} works in place, and its caller throws the returned tensor "
                "away, so an edit would change nothing. Edit the next module's input instead."
            )

    def put_edited(self, route: Route, leaf: Leaf, edited: Tensor) -> None:
        if not (is_dynamo_compiling() or here.state.log.is_recomputation):
            original = nested.get(self.value, leaf.address)
            memory = base_of(original)
            is_passed_on = any(base_of(tensor) is memory for tensor in self._inputs)
            if is_passed_on and bytecode.caller_reads_later(memory):
                route.cleanups += (_SplitCheck(route.site(leaf.key), memory, edited),)
        super().put_edited(route, leaf, edited)

    def hook_target(self, leaf: Leaf, tensor: Tensor) -> hooking.Target:
        is_own = self._is_result_of_work_in_place(tensor)
        return "own" if is_own else "own unless passed on"

    def may_unfreeze_in_place(self, route: Route, tensor: Tensor) -> bool:
        """Whether `tensor` itself may be made to need a gradient.

        A forward hook may have kept the tensor, as for `hidden_states`, and needs its graph too. A
        tensor that outlives the pass must stay frozen, though.
        """
        # Before transformers 5, a function that is put around `forward` does that hook's work.
        is_wrapped = not is_dynamo_compiling() and isfunction(vars(route.module).get("forward"))
        if not (is_wrapped or torch_private.count_forward_hooks(route.module)):
            return False
        if is_dynamo_compiling():
            return not is_among(tensor, [*self._inputs, *route.module.parameters()])
        lasting = [*self._inputs, *(t for m in route.module.modules() for t in _held_by(m))]
        return not any(base_of(t) is base_of(tensor) for t in lasting if isinstance(t, Tensor))

    def put_alias(self, route: Route, leaf: Leaf, tensor: Tensor, alias: Tensor) -> Refusal | None:
        addresses = self.addresses_of(tensor)
        if not all([nested.can_replace(self.value, address) for address in addresses]):
            return READ_ONLY
        for address in addresses:
            in_place = self._must_stay_itself(route, address, tensor)
            self.value = nested.replace(self.value, address, alias, in_place)
            if in_place:
                restore_later(route, self, alias, tensor)
        return None

    def _must_stay_itself(self, route: Route, address: Address, tensor: Tensor) -> bool:
        """Whether another holder of a container on the way would miss the changes to a copy."""
        if is_dynamo_compiling():  # Containers can't be compared there.
            return is_among(tensor, self._inputs)
        if not address:
            return False
        held = nested.nodes(self._arguments)
        if route.tap.stage != EDIT_GRADIENT:  # An edit must not stay in what the module keeps.
            held += _held_by(route.module)
        containers = nested.containers(self.value, address)
        return any(c is other for c in containers if not isinstance(c, tuple) for other in held)


def _held_by(module: nn.Module) -> list[object]:
    return nested.nodes([v for v in vars(module).values() if not isinstance(v, nn.Module)])


class _SplitCheck:
    """A later check on an edit that has split a tensor for which the caller has two names.

    That is as intended, unless the model changes one in place and expects the other to follow.
    """

    def __init__(self, site: str, original: Tensor, edited: Tensor) -> None:
        self._site = site
        self._original = TensorWeakRef(original)
        self._tensors = [edited.detach(), original.detach()]
        self._versions = [torch_private.version(tensor) for tensor in self._tensors]

    def __call__(self) -> None:
        edited, original = (
            torch_private.version(tensor) != version
            for tensor, version in zip(self._tensors, self._versions, strict=True)
        )
        # A leaf that is still alive is the user's, who may refill it between passes.
        is_users = (alive := self._original()) is not None and alive.grad_fn is None
        if edited or (original and not is_users):
            raise AccessError(
                f"{self._site!r} returns the memory that it was given. The model changed that in "
                "place and also read it under its old name, but the edit made two tensors of it. "
                "Edit the site that the tensor comes from."
            )
