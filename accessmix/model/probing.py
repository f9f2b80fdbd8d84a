"""Passes that the library makes for itself, and that leave no trace in the model."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from accessmix.core.scope import paused
from accessmix.engines import sharding
from accessmix.model.untouched import untouched


@contextlib.contextmanager
def leaving_no_trace(model: nn.Module) -> Iterator[None]:
    """Hide the passes in the block from all scopes, and run them without gradients."""
    with paused(), torch.inference_mode(False), torch.no_grad():
        with untouched(model), sharding.runnable(model), sharding.keeping_shards(model):
            try:
                yield
            finally:  # Autocast would hand the next pass the weights that it cast without a graph.
                torch.clear_autocast_cache()


@contextlib.contextmanager
def probing(model: nn.Module, root: nn.Module) -> Iterator[Callable[..., Any]]:
    """Give a function that runs `model`, which is `root` or a part of it, in eval mode."""
    with leaving_no_trace(root), sharding.calling_part(model, root) as run:
        for module in root.modules():
            module.training = False
        yield run
