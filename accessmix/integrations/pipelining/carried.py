"""The tensor that travels from stage to stage, and the loss function that it ends in.

It has the shape [1, 3], and holds the total of the terms so far, the weight that they have taken
from the main loss, and the main loss's factor for the size of this micro-batch. The first dimension
is there because a schedule concatenates the last stage's outputs.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeGuard

import torch
from torch import Tensor

from accessmix.errors import AccessError
from accessmix.losses.check_operator import checked
from accessmix.losses.maths import widen
from accessmix.training.counting import Number
from accessmix.training.evaluator import AuxLosses, Evaluated

_SHAPE = (1, 3)


def is_carried(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.shape == _SHAPE and value.is_floating_point()


def start(device: torch.device) -> Tensor:
    return torch.tensor([[0.0, 0.0, 1.0]], dtype=torch.float32, device=device)


def add(carried: Tensor, evaluated: Evaluated | None, gradient: Tensor) -> Tensor:
    """`gradient` is a zero that needs one, since a schedule expects that of all steps or none."""
    total, taken, factor = carried.float()[0].unbind()
    taken, factor = taken.detach(), factor.detach()
    if evaluated is not None:
        total = total + _like(evaluated.losses.total, total)
        if evaluated.from_main is not None:
            taken = taken + _like(evaluated.from_main, total)
            message = "The stages' terms take all of the main loss's weight. Lower their weights."
            taken = checked(taken, taken >= 1, message)
        if evaluated.main_factor is not None:
            factor = _like(evaluated.main_factor, total)
    return torch.stack([total, taken, factor])[None] + gradient


def _like(number: Number, other: Tensor) -> Tensor:
    return number.to(other) if isinstance(number, Tensor) else torch.full_like(other, number)


def with_aux_loss(loss_fn: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A schedule's `loss_fn`, which adds the terms of all stages to the main loss.

    `loss_fn` gets the output of the last stage's own module. To scale the loss, scale the result of
    the function that is returned here, so that the terms are scaled too.
    """
    if not callable(loss_fn):
        raise AccessError(f"with_aux_loss takes the main loss's function, not {loss_fn!r}.")

    def with_terms(output: Any, *args: Any, **kwargs: Any) -> Tensor:
        if not (isinstance(output, (tuple, list)) and len(output) > 1 and is_carried(output[-1])):
            raise AccessError(
                "The last stage's output holds no auxiliary total. Wrap the module of every stage "
                "in CarryAuxLosses, with no terms if it has none."
            )
        own = output[0] if len(output) == 2 else tuple(output[:-1])
        total, taken, factor = widen(output[-1])[0].unbind()
        main = loss_fn(own, *args, **kwargs)
        return AuxLosses(total, {}, ((1 - taken) * factor).detach()).combine(main)

    return with_terms
