"""How many `no_grad` blocks a thread is inside. Torch keeps only a flag.

In training, a reference pass is told from the model's own by having no gradients. In evaluation no
pass has any, but the reference pass still lies inside one more such block.
"""

from __future__ import annotations

import threading
from collections.abc import Callable

import torch

from accessmix import torch_private
from accessmix.engines.patch import AttributePatch, Override, wrap


class _Depth(threading.local):
    def __init__(self) -> None:
        self.blocks = 0
        """The open blocks. Only differences count, as those from before the patch are unknown."""


depth = _Depth()


@torch_private.no_graph_from_here
def _enter(original: Callable[..., object], block: object) -> object:
    depth.blocks += _turns_gradients_off(block)
    return original(block)


@torch_private.no_graph_from_here
def _exit(original: Callable[..., object], block: object, *args: object) -> object:
    depth.blocks -= _turns_gradients_off(block)
    return original(block, *args)


def _turns_gradients_off(block: object) -> bool:
    if isinstance(block, torch.set_grad_enabled):
        return not block.mode
    return not isinstance(block, torch.inference_mode) or block.mode


def _overrides() -> list[Override]:
    steps = {"__enter__": _enter, "__exit__": _exit}
    classes = (torch.no_grad, torch.inference_mode, torch.set_grad_enabled)
    return [wrap(cls, name, step) for cls in classes for name, step in steps.items()]


patch = AttributePatch(_overrides)
