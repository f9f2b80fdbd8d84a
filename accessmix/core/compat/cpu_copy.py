"""Copying a tensor from its device to the CPU, for `convert_to_cpu`."""

from __future__ import annotations

import torch
from torch import Tensor


def copy_to_cpu(tensor: Tensor) -> tuple[Tensor, torch.cuda.Event | None]:
    """The copy, and the event that a reader has to wait for if the copy is still under way."""
    if torch.compiler.is_dynamo_compiling() or not tensor.is_cuda:
        return tensor.to("cpu"), None
    copy = tensor.to("cpu", non_blocking=True)
    return copy, torch.cuda.current_stream(tensor.device).record_event()
