"""Taps on what a module returns, which may be one of its inputs or something that it keeps."""

from __future__ import annotations

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.utils.weak import TensorWeakRef

from accessmix import torch_private
from accessmix.core.firing import READ_ONLY, Firing, Refusal, is_among, restore_later
from accessmix.core.gradients import hooking
from accessmix.core.module_call import ModuleCall
from accessmix.core.sites import nested
from accessmix.core.sites.nested import Address, Leaf
from accessmix.core.state import here
from accessmix.core.taps import EDIT_GRADIENT, Route
from accessmix.engines import bytecode
from accessmix.errors import AccessError
from accessmix.torch_private import base_of


class OutputFiring(Firing):
    """Make it before the module's call, and set `value` after."""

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
        for index, given in enumerate(self._inputs):
            if given is tensor and torch_private.version(tensor) != self._versions[index]:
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
        """A forward hook may have kept the tensor, as for `hidden_states`, and needs its graph too.

        A tensor that outlives the pass must stay frozen, though.
        """
        if not torch_private.count_forward_hooks(route.module):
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
    """An edit has made two tensors of one that the caller has two names for.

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
