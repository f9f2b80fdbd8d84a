"""One firing of a module's sites of one kind: the value, as it goes from tap to tap.

An observer only reads the value. An edit replaces a tensor in it, and a gradient tap may. What a
replacement has to take care of depends on the kind of site, so each kind has a class: this one for
registered names, and those in `input_firing` and `output_firing`.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from accessmix import torch_private
from accessmix.core.gradients import frozen, hooking
from accessmix.core.gradients.tap import GradientRecord, GradientTap
from accessmix.core.sites import nested
from accessmix.core.sites.nested import Address, Leaf
from accessmix.core.state import here
from accessmix.core.taps import EDIT_GRADIENT, Editor, Route, SiteRecord
from accessmix.engines import bytecode, views
from accessmix.engines.tensors import is_differentiable
from accessmix.errors import AccessError

Refusal = str
"""Why a gradient can't be seen without changing the run. It ends an error's sentence."""

READ_ONLY = "it lies in a read-only container. Select the site that the tensor comes from"


def is_among(tensor: Tensor, tensors: list[Tensor]) -> bool:
    return any([tensor is other for other in tensors])


class Firing:
    def __init__(self, value: object) -> None:
        self.value = value
        self.aliases: list[Tensor] = []
        """Those made at this firing. A second gradient tap hooks the same ones."""
        self.watched: list[Address] = []
        """Where gradient taps have found tensors, which may be inside plain objects."""

    def edit_all(self, route: Route, tap: Editor, leaves: list[Leaf]) -> None:
        done: list[Address] = []  # Two selectors may spell one tensor in two ways.
        for leaf in leaves:
            here.state.log.write(SiteRecord(route, leaf.key))
            if leaf.address not in done:
                done.append(leaf.address)
                self.check_edit(route, leaf.key, leaf.tensor)
                edited = tap.edit(route, leaf.key, leaf.tensor)
                if not is_dynamo_compiling():
                    views.with_attributes_of(leaf.tensor, edited)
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
        """Returns why the gradient can't be seen, if it can't."""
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
        """If this is a module's output: the tensors that it was given, and all that it returns."""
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
    """A tap that only watches lets the run go on, but an edit that can't be made is an error."""
    if refusal and record.route.tap.stage == EDIT_GRADIENT:
        raise AccessError(f"Can't edit the gradient at {record.site!r}: {refusal}.")
    record.refusal = refusal or ""


def _discarded(site: str, lost: str) -> str:
    return (
        f"The layer that registers {site!r} throws the returned tensor away, so {lost}. In its "
        "forward, write `x = self.register_accessible_tensor(name, x)` and go on with that x."
    )


def restore_later(route: Route, firing: Firing, replacement: Tensor, original: Tensor) -> None:
    """A container that outlives the pass must not keep our alias of a tensor that does too."""
    if is_dynamo_compiling() or here.state.log.is_recomputation:
        return
    if not (isinstance(route.tap, GradientTap) and route.tap.outlives_passes(original)):
        return

    value, watched = firing.value, firing.watched

    def restore() -> None:
        for address in nested.addresses_of(replacement, value, watched):
            nested.replace(value, address, original, in_place=True)

    route.cleanups = (restore, *route.cleanups)
