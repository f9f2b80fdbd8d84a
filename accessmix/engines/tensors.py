"""The kinds of tensor on which torch's ordinary methods fail."""

from __future__ import annotations

import torch
from torch import Tensor

NO_GRADIENT_IN_GRAPHS = (
    "The gradient of the DTensor at {!r} can't be reached inside compiled code. Select the output "
    "of the compiled block, or run it uncompiled."
)


def is_on_mesh(tensor: object) -> bool:
    """Whether `tensor` lies on a mesh of devices, which means that it is a DTensor.

    Importing that class would take a second, so it is known by its attribute.
    """
    return hasattr(tensor, "placements")


def whole(tensor: Tensor) -> Tensor:
    """A DTensor's values from all ranks, in a plain tensor that keeps the graph."""
    return tensor.full_tensor() if is_on_mesh(tensor) else tensor  # type: ignore[attr-defined]


def replicated(tensor: Tensor, like: Tensor) -> Tensor:
    """A plain tensor that all ranks have whole, as a DTensor on the mesh of the DTensor `like`."""
    if is_on_mesh(tensor):
        return tensor
    from torch.distributed.tensor import DTensor, Replicate

    mesh = like.device_mesh  # type: ignore[attr-defined]
    return DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim, run_check=False)


def is_strided_nested(tensor: Tensor) -> bool:
    return tensor.is_nested and tensor.layout == torch.strided


def is_dense(tensor: Tensor) -> bool:
    """Whether `tensor` has a shape and strides, so that it can be viewed."""
    return tensor.layout == torch.strided and not tensor.is_nested


def shape_of(tensor: Tensor) -> torch.Size:
    """The shape of any tensor. A strided nested one has none, and gets -1 for ragged dimensions."""
    if not is_strided_nested(tensor):
        return tensor.shape
    sizes = zip(*(part.shape for part in tensor.unbind()), strict=True)
    return torch.Size([tensor.size(0), *(s[0] if len(set(s)) == 1 else -1 for s in sizes)])


def same_shape(first: Tensor, second: Tensor) -> bool:
    if is_strided_nested(first) and is_strided_nested(second):
        return [part.shape for part in first.unbind()] == [part.shape for part in second.unbind()]
    return shape_of(first) == shape_of(second)


def elements(tensor: Tensor) -> Tensor:
    """All of a tensor's values in a plain tensor, however it stores them."""
    tensor = whole(tensor)
    if tensor.is_nested:
        tensor = tensor.contiguous().values()
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    return tensor if tensor.layout == torch.strided else tensor.to_dense()


def is_differentiable(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()
