"""The tensor that travels from stage to stage, and the loss function that it ends in.

It has the shape [1, 6]. It holds the total of the terms so far, the weight that they have taken
from the main loss, the main loss's factor for the size of this micro-batch, and three numbers for a
`Claim`. The first dimension is there because a schedule concatenates the last stage's outputs.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor

from accessmix.core.state import here
from accessmix.errors import AccessError
from accessmix.losses.maths import checked, widen
from accessmix.training.step.losses import AuxLosses, PassLosses
from accessmix.training.terms.criteria import Number

_SHAPE = (1, 6)
_MODULI = (251, 241)  # Numbers below 256 are exact even if something casts them to bfloat16.

_NOT_EACH_ONCE = (
    "The stages don't hold each site of the terms exactly once, so the loss is not the whole "
    "model's. Give every stage the same terms and whole=, and keep each module that a term selects "
    "in one stage alone, at the path that it has in the whole model. A slice of a ModuleList is "
    "numbered from 0 again, so put None or nn.Identity() in the places of the other stages' layers."
)


class Claim(NamedTuple):
    """Checksums of the sites that the whole model's terms have, and of those that a stage holds.

    The first stage with these terms adds all sites to what is missing, and each takes its own away.
    No stage knows what the others hold, but at the end nothing may be missing.
    """

    mark: int
    """A number that tells a stage whether the stage before it had the same terms."""
    everything: tuple[int, ...]
    own: tuple[int, ...]

    @staticmethod
    def of(held: Mapping[tuple[str, str], bool]) -> Claim:
        everything, own = _checksum(held), _checksum(key for key in held if held[key])
        residues = [tuple(number % each for each in _MODULI) for number in (everything, own)]
        return Claim(1 + everything % 255, *residues)

    def settle(self, mark: Tensor, missing: list[Tensor]) -> list[Tensor]:
        is_new = mark != self.mark
        numbers = zip(missing, self.everything, self.own, _MODULI, strict=True)
        left = [(so_far + is_new * of_all - own) % by for so_far, of_all, own, by in numbers]
        return [torch.full_like(mark, self.mark), *left]


def _checksum(keys: Iterable[object]) -> int:
    return sum(zlib.crc32(repr(key).encode()) for key in keys)


def is_carried(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.shape == _SHAPE and value.is_floating_point()


def start(device: torch.device) -> Tensor:
    return torch.tensor([[0.0, 0.0, 1.0, 0.0, 0.0, 0.0]], dtype=torch.float32, device=device)


def add(
    carried: Tensor, evaluated: PassLosses | None, claim: Claim | None, gradient: Tensor
) -> Tensor:
    """`carried`, with one stage's losses and its claim added.

    `gradient` is a zero that needs one, since a schedule expects that of all steps or none.
    """
    total = carried.float()[0, 0]
    taken, factor, *claims = carried.detach().float()[0, 1:].unbind()
    if claim is not None:
        claims = claim.settle(claims[0], claims[1:])
    if evaluated is not None:
        total = total + _like(evaluated.losses.total, total)
        if evaluated.from_main is not None:
            taken = taken + _like(evaluated.from_main, total)
            message = "The stages' terms take all of the main loss's weight. Lower their weights."
            taken = checked(taken, taken >= 1, message)
        if evaluated.main_factor is not None:
            factor = _like(evaluated.main_factor, total)
    return torch.stack([total, taken, factor, *claims])[None] + gradient


def _like(number: Number, other: Tensor) -> Tensor:
    return number.to(other) if isinstance(number, Tensor) else torch.full_like(other, number)


def with_aux_loss(loss_fn: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A schedule's `loss_fn`, which adds the terms of all stages to the main loss.

    `loss_fn` gets the output of the last stage's own module. To scale the loss, scale the result of
    the function that is returned here, so that the terms are scaled too.
    """
    if not callable(loss_fn):
        raise AccessError(f"with_aux_loss takes the main loss's function, not {loss_fn!r}.")

    are_sites_checked = False

    def with_terms(output: Any, *args: Any, **kwargs: Any) -> Tensor:
        nonlocal are_sites_checked
        if not (isinstance(output, (tuple, list)) and len(output) > 1 and is_carried(output[-1])):
            raise AccessError(
                "The last stage's output holds no auxiliary total. Wrap the module of every stage "
                "in CarryAuxLosses, with no terms if it has none."
            )
        own = output[0] if len(output) == 2 else tuple(output[:-1])
        numbers = widen(output[-1])[0]
        total, taken, factor = numbers[:3].unbind()
        # The answer never changes, and on a GPU the check waits, so it is made once.
        if not are_sites_checked and not here.state.infers_shapes:
            factor = checked(factor.detach(), numbers[4:] != 0, _NOT_EACH_ONCE)
            are_sites_checked = True
        main = loss_fn(own, *args, **kwargs)
        return AuxLosses(total, {}, ((1 - taken) * factor).detach()).combine(main)

    return with_terms
