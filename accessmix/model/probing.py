"""Passes that the library makes for itself, and that leave no trace in the model."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from accessmix.core.scope import paused
from accessmix.engines import zero
from accessmix.engines.module_classes import is_fully_sharded
from accessmix.model.untouched import untouched


@contextlib.contextmanager
def leaving_no_trace(model: nn.Module) -> Iterator[None]:
    """No scope sees the passes in the block, which have no gradients."""
    with paused(), torch.inference_mode(False), torch.no_grad():
        with untouched(model), zero.runnable(model), contextlib.ExitStack() as stack:
            # Autocast would hand the next pass the weights that it cast without a graph.
            stack.callback(torch.clear_autocast_cache)
            for module in filter(is_fully_sharded, model.modules()):
                stack.callback(_shard_as_before, module, list(module.parameters()))
            yield


def _shard_as_before(module: Any, parameters: list[nn.Parameter]) -> None:
    for change in (module.reshard, module.unshard):
        if list(map(id, module.parameters())) != list(map(id, parameters)):
            change()


@contextlib.contextmanager
def probing(model: nn.Module, root: nn.Module | None) -> Iterator[Callable[..., Any]]:
    """Give a function that runs `model` in eval mode. FSDP may have sharded `root` too."""
    outermost = model if root is None else root
    errors: list[Exception] = []

    def surviving(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return forward(*args, **kwargs)
        except Exception as error:  # FSDP is left broken if its forward hooks don't run.
            errors.append(error)

    def run(*args: Any, **kwargs: Any) -> Any:
        output = surviving(call, *args, **kwargs)
        if errors:
            raise errors[0]
        return output

    with leaving_no_trace(outermost), contextlib.ExitStack() as stack:
        call, holders = model, sharded_around(model, root)
        for module in reversed(list(outermost.modules())):
            module.training = False
            if is_fully_sharded(module):
                if "forward" in vars(module):  # `untouched` doesn't put a scope's back.
                    stack.callback(setattr, module, "forward", module.forward)
                forward = module.forward
                if module is not model and any(module is each for each in holders):
                    forward, call = call, module  # Only its own call gathers its parameters.
                module.forward = functools.partial(surviving, forward)
        yield run


def sharded_around(model: nn.Module, root: nn.Module | None) -> list[Any]:
    sharded = filter(is_fully_sharded, (model if root is None else root).modules())
    return [module for module in sharded if any(each is model for each in module.modules())]
