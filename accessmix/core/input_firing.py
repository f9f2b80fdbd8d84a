"""Taps on a module's arguments. The caller's own tensors and containers must end up as always."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from accessmix import torch_private
from accessmix.core.firing import READ_ONLY, Firing, Refusal, is_among, restore_later
from accessmix.core.gradients import frozen, hooking
from accessmix.core.module_call import ModuleCall
from accessmix.core.sites import nested
from accessmix.core.sites.nested import Address, Leaf
from accessmix.core.taps import Route
from accessmix.engines import views
from accessmix.engines.operators import raise_when_run
from accessmix.engines.tensors import shape_of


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
        """After an edit: all that the module's copy of the argument holds when the call begins."""

    def was_changed(self) -> bool:
        return torch_private.version(self.replacement) != self.version


def counting_changes(tensor: Tensor) -> Tensor:
    """`tensor`, or a copy if it is from inference mode, where tensors have no version."""
    if is_dynamo_compiling() or not tensor.is_inference():
        return tensor
    with torch.inference_mode(False):
        return views.with_attributes_of(tensor, tensor.clone())


class InputFiring(Firing):
    """`value` is the arguments by name. After the module's call, `finish` has to be called."""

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
        """The taps have run. Make the call's arguments what they left."""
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
        """The module has returned: pass on what it did to the tensors that it was given."""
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
        """A module that works in place is expected to change its caller's tensor."""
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
