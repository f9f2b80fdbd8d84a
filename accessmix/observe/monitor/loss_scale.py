"""The factor by which a `torch.amp.GradScaler` multiplies gradients.

A scaler is no part of the model, and a trainer may hide it. So `GradScaler.scale` is patched while
a monitor of gradients is open.
"""

from __future__ import annotations

import threading
from collections.abc import Callable

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.compiler import is_dynamo_compiling

from accessmix import torch_private
from accessmix.core.sites import nested
from accessmix.core.state import here
from accessmix.engines.patch import AttributePatch, Override, wrap


class LossScale:
    """Follows the scalers of the thread that opens it."""

    def __init__(self) -> None:
        self.factor: Tensor | None = None
        """That of the step under way. It stays on its device, so that nothing waits for it."""
        self.thread = threading.get_ident()

    def open(self) -> None:
        _followers.add(self)
        _patch.acquire(self)

    def close(self) -> None:
        _patch.release(self)
        _followers.discard(self)


_followers: set[LossScale] = set()


@torch_private.no_graph_from_here
def _scale(original: Callable[..., object], scaler: GradScaler, outputs: object) -> object:
    scaled = original(scaler, outputs)
    if not is_dynamo_compiling() and scaler.is_enabled() and (losses := nested.tensors(outputs)):
        here.state.log.drain()  # The start of a compiled step would otherwise clear the factor.
        factor = original(scaler, torch.ones(1, dtype=torch.float32, device=losses[0].device))
        assert isinstance(factor, Tensor)
        for follower in list(_followers):
            if follower.thread == threading.get_ident():
                follower.factor = factor
    return scaled


def _overrides() -> list[Override]:
    classes = [GradScaler, *GradScaler.__subclasses__()]
    return [wrap(cls, "scale", _scale) for cls in classes if "scale" in vars(cls)]


_patch = AttributePatch(_overrides)
