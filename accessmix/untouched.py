"""Run a model for a look, and put back whatever the run changed."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

_CONTAINERS = (dict, list, set)


@contextlib.contextmanager
def untouched(model: nn.Module, random_state: bool) -> Iterator[None]:
    """Restore attributes, modes and buffers. Lazy modules keep what the run gave them."""
    modules = [m for m in model.modules() if not _is_lazy(m)]
    attributes = [(vars(m), dict(vars(m))) for m in modules]
    containers = [
        (value, value.copy())
        for _, saved in attributes
        for value in saved.values()
        if isinstance(value, _CONTAINERS) and type(value).__module__ in ("builtins", "collections")
    ]
    # The run works on copies of the buffers: putting values back in place would invalidate a graph
    # that has saved them.
    copies: dict[int, Tensor] = {}
    for module in modules:
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(module, name, copies.setdefault(id(buffer), buffer.clone()))
    try:
        with _fork_rng(model) if random_state else contextlib.nullcontext():
            yield
    finally:
        for container, saved in (*attributes, *containers):
            container.clear()
            container.extend(saved) if isinstance(container, list) else container.update(saved)


@contextlib.contextmanager
def keeping_modes(model: nn.Module) -> Iterator[None]:
    """Give each module its own mode back; `model.train(mode)` would give all the same one."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


def _is_lazy(module: nn.Module) -> bool:
    own = (*module.parameters(recurse=False), *module.buffers(recurse=False))
    return any(nn.parameter.is_lazy(tensor) for tensor in own)


@contextlib.contextmanager
def _fork_rng(model: nn.Module) -> Iterator[None]:
    import random
    import sys

    devices = {
        t.device for t in (*model.parameters(), *model.buffers()) if not (t.is_cpu or t.is_meta)
    }
    numpy: Any = sys.modules.get("numpy")
    python_state, numpy_state = random.getstate(), numpy and numpy.random.get_state()
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[]))
        for device in devices:
            stack.enter_context(torch.random.fork_rng([device], device_type=device.type))
        stack.callback(random.setstate, python_state)
        if numpy:
            stack.callback(numpy.random.set_state, numpy_state)
        yield
