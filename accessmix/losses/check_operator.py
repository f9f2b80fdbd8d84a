"""A check on a tensor's values that also works in a full graph, under vmap and on meta tensors.

`if tensor.any(): raise ...` works in none of these, so the check is an operator.
"""

from __future__ import annotations

import torch
from torch import Tensor

from accessmix import torch_private
from accessmix.engines import operators
from accessmix.errors import AccessError


def checked(tensor: Tensor, wrong: Tensor, message: str) -> Tensor:
    """Return `tensor`, or raise `AccessError(message)` if any element of `wrong` is true.

    Go on with the result, as a compiler drops a check whose result is unused. The result has no
    gradient. If `wrong` is on a GPU, the check waits for it.
    """
    if operators.is_exporting():
        return tensor  # An exported graph has to run without this library.
    if not torch.compiler.is_compiling() and torch_private.is_jit_tracing():
        return tensor
    if hasattr(wrong, "__tensor_flatten__"):
        # A tensor subclass can't run our operator, so it is checked in eager code only.
        return tensor if torch.compiler.is_compiling() else _check(tensor, wrong, message)
    result: Tensor = torch.ops.accessmix.checked(tensor, wrong, message)
    return result


def _check(tensor: Tensor, wrong: Tensor, message: str) -> Tensor:
    # Reading a value is forbidden while a user records a CUDA graph by hand.
    recording = wrong.is_cuda and torch.cuda.is_current_stream_capturing()
    if not recording and wrong.any():
        raise AccessError(message)
    return tensor.clone()


def _check_batch(
    info: object, batch_dims: tuple[int | None, ...], tensor: Tensor, wrong: Tensor, message: str
) -> tuple[Tensor, int | None]:
    return torch.ops.accessmix.checked(tensor, wrong, message), batch_dims[0]


operators.define(
    "checked(Tensor tensor, Tensor wrong, str message) -> Tensor",
    _check,
    lambda tensor, wrong, message: torch.empty_like(tensor),
)
torch.library.register_vmap("accessmix::checked", _check_batch)
