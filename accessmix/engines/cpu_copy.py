"""Copying a tensor from its device to the CPU, for `convert_to_cpu`.

The host doesn't wait for a copy until it is read. Meanwhile DDP, FSDP and checkpoints may clone and
hook what was kept with a graph. So they get a placeholder, which has the graph but no values, and
is on the device: on the CPU, autograd would run their hooks on another thread than the model's.
"""

from __future__ import annotations

import threading
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from accessmix import torch_private
from accessmix.engines.tensors import is_dense, is_differentiable

_MOST_PINNED_BYTES = 2**28
"""The most pinned memory that copies under way hold. Beyond it, the host waits for the oldest."""

_lock = threading.RLock()  # A gradient is copied on one of autograd's threads.


def copy_to_cpu(tensor: Tensor, keeps_graph: bool) -> tuple[Tensor, Arrival | None]:
    """Start a copy to the CPU. Returns what a record holds, and what its reader goes through."""
    if type(tensor) is not Tensor or not is_dense(tensor) or tensor.is_quantized:
        return tensor.to("cpu"), None
    transfer = None if is_dynamo_compiling() else _start(tensor.detach())
    values = tensor.detach().to("cpu", copy=True) if transfer is None else transfer.values
    if keeps_graph and is_differentiable(tensor):
        return _Placeholder.apply(tensor), Arrival(transfer, values)  # type: ignore[no-untyped-call]
    return values, None if transfer is None else Arrival(transfer, None)


class Arrival:
    """The way to a finished copy on the CPU. `values` is None if the record holds them itself."""

    def __init__(self, transfer: _Transfer | None, values: Tensor | None) -> None:
        self._transfer, self._values = transfer, values
        self._last: tuple[Tensor, Tensor] | None = None

    def wait(self, held: Tensor) -> Tensor:
        """The finished copy. `held` is the record's tensor, which a wrapper may have replaced."""
        if self._transfer is not None:
            self._transfer.finish()
        if self._values is None:
            return held
        if not held.requires_grad:
            return self._values
        if self._last is None or self._last[0] is not held:
            with torch.inference_mode(False), torch.enable_grad():
                self._last = held, _WithValues.apply(held, self._values)  # type: ignore[no-untyped-call]
        return self._last[1]


class _Placeholder(torch.autograd.Function):
    """A stand-in with a tensor's shape, device and gradient, and one element of memory."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        if not is_dynamo_compiling():
            ctx.set_materialize_grads(False)
        return tensor.new_empty_strided(tensor.shape, [0] * tensor.dim())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


class _WithValues(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, placeholder: Tensor, values: Tensor) -> Tensor:
        ctx.device = placeholder.device
        return values.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.to(ctx.device), None


class _Transfer:
    """A copy under way. It can only go into pinned memory, which is scarce, and then moves on."""

    pinned_bytes = 0
    """The pinned memory of all transfers together."""

    def __init__(self, pinned: Tensor, done: torch.cuda.Event) -> None:
        self.pinned: Tensor | None = pinned
        self.done = done
        self.values = torch.empty_like(pinned, pin_memory=False)
        _under_way[self] = None
        _Transfer.pinned_bytes += pinned.nbytes

    def finish(self) -> None:
        with _lock:
            if self.pinned is not None:
                self.done.synchronize()
                with torch.inference_mode(self.values.is_inference()):
                    self.values.copy_(self.pinned)
                _Transfer.pinned_bytes -= self.pinned.nbytes
                self.pinned = None
                del _under_way[self]


_under_way: dict[_Transfer, None] = {}
"""The transfers that have not finished, oldest first."""


def _start(tensor: Tensor) -> _Transfer | None:
    """Start a transfer to the CPU, or return None if the host has to wait for the copy at once."""
    started = start_pinned_copy(tensor)
    if started is None:
        return None
    with _lock:
        while (oldest := next(iter(_under_way), None)) is not None:
            has_room = _Transfer.pinned_bytes + tensor.nbytes <= _MOST_PINNED_BYTES
            if has_room and not oldest.done.query():
                break
            oldest.finish()
        return _Transfer(*started)


def start_pinned_copy(tensor: Tensor) -> tuple[Tensor, torch.cuda.Event] | None:
    """Start a copy into pinned memory. Returns that tensor, and the event that marks the end."""
    # Selective checkpointing counts the operations that it sees, and those of `finish` come late.
    if not tensor.is_cuda or torch_private.in_dispatch_mode():
        return None
    pinned = tensor.to("cpu", non_blocking=True)
    return pinned, torch.cuda.current_stream(tensor.device).record_event()
