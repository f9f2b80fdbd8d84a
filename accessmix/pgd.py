"""Projected gradient steps on an input, against a function of captured sites."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from accessmix.capture.scope import Capture, capture
from accessmix.core.sites.selectors import Sites
from accessmix.errors import AccessError, check_count, check_flag, check_number


def pgd(
    model: nn.Module,
    x: Tensor,
    sites: Sites,
    objective: Callable[[Capture], Tensor],
    *,
    step_size: float,
    steps: int,
    maximize: bool = False,
    sign: bool = True,
    bounds: tuple[float | Tensor | None, float | Tensor | None] | None = None,
    radius: float | None = None,
    model_kwargs: Mapping[str, Any] | None = None,
) -> Tensor:
    """Move `x` to lower or raise `objective(run)`, and return the new input, detached.

    >>> model = nn.Sequential(nn.ReLU())
    >>> am.pgd(model, torch.ones(1), "0", lambda run: run["0"].sum(),
    ...        step_size=0.1, steps=10, maximize=True, radius=0.5)
    tensor([1.5000])

    The model runs in the mode that it is in. `x` and every `.grad` are left alone.

    Args:
        sites: What to capture for `objective`; "" is the model's output.
        objective: Takes the capture and returns one number.
        sign: Step by the gradient's sign, not by the gradient.
        bounds: Lowest and highest value of the input: numbers, tensors that broadcast, or None.
        radius: How far each element may move from `x`. Where the two disagree, `bounds` wins.
        model_kwargs: Further arguments, as in `model(x, **model_kwargs)`.
    """
    if not (isinstance(x, Tensor) and x.is_floating_point()):
        raise AccessError("pgd needs a floating-point input. For text, pass the embeddings.")
    if check_number(step_size, "step_size") <= 0:
        raise AccessError("step_size must be above 0. To go uphill, pass maximize=True.")
    if radius is not None and check_number(radius, "radius") < 0:
        raise AccessError(f"radius must be 0 or more, not {radius!r}.")
    low, high = (None if b is None else torch.as_tensor(b).to(x) for b in bounds or (None, None))
    if low is not None and high is not None and bool((low > high).any()):
        raise AccessError(f"bounds must be (lowest, highest), not {bounds!r}.")
    step = float(step_size) * (1 if check_flag(maximize, "maximize") else -1)

    with torch.inference_mode(False), torch.enable_grad():
        start = x.detach().clone()
        x = start
        for _ in range(check_count(steps, "steps")):
            x = x.detach().requires_grad_()
            with capture(model, sites) as run:
                model(x.clone(), **(model_kwargs or {}))  # The first layer may work in place.
            gradient = _gradient(objective(run), x)
            x = x.detach() + step * (gradient.sign() if sign else gradient)
            if radius is not None:
                x = x.clamp(start - float(radius), start + float(radius))
            if low is not None or high is not None:
                x = x.clamp(low, high)
    return x


def _gradient(value: Tensor, x: Tensor) -> Tensor:
    if not isinstance(value, Tensor) or value.numel() != 1:
        raise AccessError("pgd's objective must return a tensor of one number. Add .mean().")
    gradient = torch.autograd.grad(value, x, allow_unused=True)[0] if value.requires_grad else None
    if gradient is None:
        raise AccessError(
            "pgd's objective doesn't depend on the input through the graph. Compute it from the "
            "capture that it is given, with no detach or argmax on the way."
        )
    if not bool(gradient.isfinite().all()):
        raise AccessError("pgd met a NaN or infinite gradient. Lower step_size, or set bounds.")
    return gradient
