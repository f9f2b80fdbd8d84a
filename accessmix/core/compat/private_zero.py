"""The private torch names that ZeRO-3 and other libraries' checkpoints make necessary."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from accessmix.core.compat.torch_private import lookup

_set_forward_gradients = lookup("torch._C", "_set_fwd_grad_enabled")


def own_parameters(module: nn.Module) -> dict[str, Tensor | None]:
    """Unlike an assignment to the module, this dict takes a tensor that is no `nn.Parameter`."""
    parameters: dict[str, Tensor | None] = vars(module)["_parameters"]
    return parameters


def set_outside_autograd_function(is_outside: bool) -> None:
    """Set what `outside_autograd_function` reads. Torch restores it when a function ends."""
    if _set_forward_gradients is not None and not torch.is_inference_mode_enabled():
        _set_forward_gradients(is_outside)
