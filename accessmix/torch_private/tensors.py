"""A tensor's version, its memory and its base."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from accessmix.torch_private.dynamo import run_while_tracing, traced_frame
from accessmix.torch_private.finding import missing


def version(tensor: Tensor) -> int | None:
    """A number that each in-place change raises, or None where torch doesn't count them."""
    if torch.compiler.is_dynamo_compiling():
        return _traced_version()
    return None if tensor.is_inference() else tensor._version


def memory_id(tensor: Tensor) -> int | None:
    """A number that tensors on the same memory share. It holds only while they live."""
    if torch.compiler.is_dynamo_compiling():
        return _traced_memory_id()
    return _memory_id(tensor)


def _memory_id(tensor: Tensor) -> int:
    try:
        return int(tensor.untyped_storage()._cdata)
    except RuntimeError:  # A sparse tensor has no storage, nor has one inside vmap.
        return id(base_of(tensor))


def is_batched(tensor: Tensor) -> bool:
    """Whether it stands for many tensors, under `vmap` or in a vectorised backward pass."""
    functorch = torch._C._functorch
    return bool(functorch.is_batchedtensor(tensor) or functorch.is_legacy_batchedtensor(tensor))


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that `tensor` is a view of, or else `tensor` itself."""
    base = tensor._base
    return tensor if base is None else base


@contextlib.contextmanager
def keeping_version(tensor: Tensor) -> Iterator[None]:
    """For a change in place that leaves the values as they were, so that graphs stay valid."""
    with torch.autograd.grad_mode._unsafe_preserve_version_counter(tensor):
        yield


def set_version(tensor: Tensor, version: int | None) -> None:
    if version is not None:
        torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))


def assert_on_device(condition: Tensor, message: str) -> None:
    """Fail unless `condition` holds, without waiting for the device to compute it."""
    torch._assert_async(condition, message)


def storage_id(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _callers_fake_tensor() -> Tensor:
    """What Dynamo has for the variable `tensor` of the function that it is tracing."""
    variable = traced_frame().symbolic_locals["tensor"]
    fake: Tensor = variable.as_proxy().node.meta["example_value"]
    return fake


@run_while_tracing
def _traced_version() -> int | None:
    try:
        return version(_callers_fake_tensor())
    except (KeyError, AttributeError):
        raise missing("Dynamo's InstructionTranslator", "Detecting an in-place change") from None


@run_while_tracing
def _traced_memory_id() -> int | None:
    """As `_traced_version`, which raises if Dynamo has changed."""
    try:
        return _memory_id(_callers_fake_tensor())
    except (KeyError, AttributeError):
        return None
