"""What the losses share: precision, masks and shape checks."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from accessmix import torch_private
from accessmix.engines import graphs
from accessmix.errors import AccessError
from accessmix.pickling import Pickled


def checked(tensor: Tensor, wrong: Tensor, message: str) -> Tensor:
    """Return `tensor`, or raise `AccessError(message)` if any element of `wrong` is true.

    Go on with the result, as a compiler drops a check whose result is unused. The result has no
    gradient. If `wrong` is on a GPU, the check waits for it. It is an operator, because
    `if wrong.any()` works in no full graph, under no vmap and on no meta tensor.
    """
    if graphs.is_exporting():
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


graphs.define(
    "checked(Tensor tensor, Tensor wrong, str message) -> Tensor",
    _check,
    lambda tensor, wrong, message: torch.empty_like(tensor),
)
torch.library.register_vmap("accessmix::checked", _check_batch)


class Loss(Pickled):
    """The base of the ready losses.

    They aren't dataclasses, as Hydra's `instantiate` would turn those back into config nodes.
    """

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({options})"


def check_dim(dim: object) -> int:
    if isinstance(dim, bool) or not isinstance(dim, int):
        raise AccessError(f"dim must be a whole number or null, not {dim!r}.")
    return dim


def features_last(tensors: Sequence[Any], dim: int) -> list[Any]:
    """Move `dim` to the end, in the first tensor and in each other that has its dimensions."""
    rank = tensors[0].dim()
    if not -rank <= dim < rank:
        raise AccessError(
            f"The loss takes its features from dimension {dim}, which a tensor of shape "
            f"{list(tensors[0].shape)} doesn't have."
        )
    if dim % rank == rank - 1:
        return list(tensors)
    return [t.movedim(dim, -1) if isinstance(t, Tensor) and t.dim() == rank else t for t in tensors]


def widen(tensor: Tensor) -> Tensor:
    """`tensor` in float32, or in float64 if it is already."""
    if tensor.is_complex():
        raise AccessError(
            "The ready losses need real numbers, but got a complex tensor. Convert it in the "
            "term's head, with torch.view_as_real or abs."
        )
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def no_autocast(tensor: Tensor) -> contextlib.AbstractContextManager[object]:
    """Turn autocast off, as it would run a matrix product of widened tensors in half precision."""
    if tensor.is_meta:
        return contextlib.nullcontext()
    return torch.autocast(tensor.device.type, enabled=False)


def warn_of_constant(loss: object, cause: str) -> None:
    """Say that the loss can't train anything. Compiled code is silent: a warning breaks a graph."""
    if not torch.compiler.is_compiling():
        warnings.warn(
            f"{type(loss).__name__} is a constant and trains nothing, as {cause}", stacklevel=3
        )


def mismatch(loss: object, need: str, first: Any, second: Any, fix: str) -> AccessError:
    return AccessError(
        f"{type(loss).__name__} needs {need}, but got the shapes {list(first.shape)} and "
        f"{list(second.shape)}. {fix}"
    )


def read_mask(loss: object, tensor: Tensor, mask: Tensor | None) -> Tensor | None:
    """The user's mask as booleans that are true at real tokens, as the functions below take it.

    Any positive whole number marks a real token, so the segment numbers of a packed batch will do.
    """
    if mask is None:
        return None
    name = type(loss).__name__
    if not isinstance(mask, Tensor):
        raise AccessError(f"{name} needs a tensor as its mask, not a {type(mask).__name__}.")
    if mask.shape != tensor.shape[:-1]:
        need = "a mask with the tensor's shape less its last dimension"
        raise mismatch(loss, need, tensor, mask, "Reshape the mask; it is never broadcast.")
    real = mask != 0
    # Booleans and unsigned integers can't hold a wrong value, so a GPU needn't wait for a check.
    if mask.dtype.is_signed:
        real = checked(
            real,
            (mask < 0) | is_not_whole(mask),
            f"{name} needs a mask with 0 for padding and 1 for real tokens, but this one holds a "
            "negative number, a fraction or NaN. For labels padded with -100, pass labels != -100. "
            "For an additive attention mask, pass mask == 0. Weights are not supported.",
        )
    return real.to(tensor.device)


def is_not_whole(tensor: Tensor) -> Tensor:
    """A mask that is true at fractions, infinities and NaN."""
    if tensor.is_floating_point():
        return (tensor != tensor.round()) | tensor.isinf()
    return torch.zeros_like(tensor, dtype=torch.bool)


def tokens(tensor: Tensor, mask: Tensor | None) -> Tensor:
    """`tensor` in float32 or wider, with zeros in place of the padding, which may hold NaN."""
    tensor = widen(tensor)
    return tensor if mask is None else torch.where(mask.unsqueeze(-1), tensor, 0.0)


def token_count(tensor: Tensor, mask: Tensor | None) -> Tensor | int:
    """How many tokens are not padding; at least 1, so that none at all gives a loss of 0."""
    return max(tensor.numel(), 1) if mask is None else mask.sum().clamp(min=1)


def token_mean(values: Tensor, mask: Tensor | None) -> Tensor:
    """The mean over the real tokens of `values`, which has one number for each token."""
    kept = values if mask is None else torch.where(mask, values, 0.0)
    return kept.sum() / token_count(values, mask)


def rows(tensor: Tensor) -> Tensor:
    """`tensor` as a matrix with one row for each token."""
    return tensor.reshape(-1, tensor.shape[-1])


def rescaled(tensor: Tensor, dims: tuple[int, ...]) -> Tensor:
    """`tensor` divided by its largest magnitude along `dims`, for a loss that ignores scale.

    Its squares then neither overflow nor vanish. The divisor needs no gradient, as the loss doesn't
    depend on it.
    """
    if tensor.numel() == 0:
        return tensor
    largest = tensor.detach().abs().amax(dims, keepdim=True)
    return tensor / torch.where(largest < torch.finfo(tensor.dtype).tiny, 1.0, largest)


def unit_length(tensor: Tensor) -> Tensor:
    """`tensor` scaled to length 1 along its last dimension. A zero vector stays zero.

    `F.normalize` would leave a very short vector short, and multiply a zero one's gradient by 1e12.
    """
    tensor = rescaled(tensor, (-1,))
    length = torch.linalg.vector_norm(tensor, dim=-1, keepdim=True)
    return tensor / torch.where(length == 0, 1.0, length)
