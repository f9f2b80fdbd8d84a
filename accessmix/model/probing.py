"""Passes that the library makes for itself, and that leave no trace in the model."""

from __future__ import annotations

import contextlib
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from accessmix import torch_private
from accessmix.core.call_hook import is_hook_attribute
from accessmix.core.scope import paused
from accessmix.engines import sharding
from accessmix.engines.tensors import is_dense, is_on_mesh

_CONTAINERS = (dict, list, set, deque)


class _SavedModule:
    """A module's attributes, and what the plain containers among them hold."""

    def __init__(self, module: nn.Module, buffer_copies: dict[int, Tensor]) -> None:
        self.module = module
        self.attributes = _own_attributes(module)
        self.containers: dict[int, tuple[Any, Any]] = {}  # Each container, and a shallow copy.
        self.tensors: list[Tensor] = []
        for value in self.attributes.values():
            self._save(value)
        self.parts = _parts(module)
        self.buffers = dict(torch_private.own_buffers(module))
        # The run works on copies of the buffers, because batch norm changes them without a sign.
        for name, buffer in self.buffers.items():
            if buffer is not None:
                if id(buffer) not in buffer_copies:
                    buffer_copies[id(buffer)] = buffer.clone()
                torch_private.own_buffers(module)[name] = buffer_copies[id(buffer)]

    def _save(self, value: object) -> None:
        if isinstance(value, Tensor):
            self.tensors.append(value)
        elif (
            type(value).__module__ in ("builtins", "collections")
            and id(value) not in self.containers
        ):
            if isinstance(value, _CONTAINERS):
                self.containers[id(value)] = (value, value.copy())
            if isinstance(value, (*_CONTAINERS, tuple)):
                for item in value.values() if isinstance(value, dict) else value:
                    self._save(item)

    def has_grown(self) -> bool:
        return not _parts(self.module) <= self.parts

    def restore_buffers(self) -> None:
        buffers = torch_private.own_buffers(self.module)
        buffers.update({n: b for n, b in self.buffers.items() if b is not None and n in buffers})

    def restore(self) -> None:
        # Only what differs is touched, as another thread may be reading the rest.
        attributes = vars(self.module)
        for name in _own_attributes(self.module).keys() - self.attributes.keys():
            del attributes[name]
        attributes.update(self.attributes)
        for container, saved in self.containers.values():
            if isinstance(container, dict) and list(container) == list(saved):
                container.update(saved)
            elif len(container) != len(saved) or any(
                now is not then for now, then in zip(container, saved, strict=True)
            ):
                container.clear()
                is_sequence = isinstance(container, (list, deque))
                container.extend(saved) if is_sequence else container.update(saved)


def _own_attributes(module: nn.Module) -> dict[str, object]:
    """A module's attributes, without those that scopes of any thread put on it and take off."""
    items = list(vars(module).items())
    return {name: value for name, value in items if not is_hook_attribute(name, value)}


def _parts(module: nn.Module) -> set[int]:
    return {id(part) for part in (*module.children(), *module.parameters(recurse=False))}


class _SavedValues:
    """Copies a parameter or another tensor just before the run first writes to it.

    Copying all of them beforehand would double the model's memory.
    """

    def __init__(self) -> None:
        self._data: list[tuple[Tensor, Tensor, bool]] = []  # With `.data` and `.requires_grad`.
        self._by_memory: dict[int, list[Tensor]] = {}
        self._copies: list[tuple[Tensor, Tensor, int | None]] = []  # With the values and version.

    def watch(self, tensor: Tensor) -> None:
        if nn.parameter.is_lazy(tensor) or tensor.is_meta or (memory := _memory(tensor)) is None:
            return
        if tensor.is_leaf and not is_on_mesh(tensor):
            self._data.append((tensor, tensor.detach(), tensor.requires_grad))
        self._by_memory.setdefault(memory, []).append(tensor.detach())

    def before_write(self, tensor: Tensor) -> None:
        for watched in self._by_memory.pop(_memory(tensor) or 0, []):
            self._copies.append((watched, watched.clone(), torch_private.version(watched)))

    def restore(self) -> None:
        with torch.no_grad():
            for tensor, values, version in self._copies:
                with torch.inference_mode(tensor.is_inference()):
                    tensor.copy_(values)
                torch_private.set_version(tensor, version)  # A graph may have saved the tensor.
            for tensor, data, requires_grad in self._data:
                if _memory(tensor) != _memory(data) or tensor.shape != data.shape:
                    tensor.data = data
                if tensor.requires_grad != requires_grad:
                    tensor.requires_grad_(requires_grad)


def _memory(tensor: Tensor) -> int | None:
    """A number that all tensors on the same memory share."""
    tensor = sharding.local(tensor) if is_on_mesh(tensor) else tensor
    return torch_private.storage_id(tensor) if is_dense(tensor) else None


@contextlib.contextmanager
def restoring_state(
    model: nn.Module, random_state: bool = True, keep_new_layers: bool = False
) -> Iterator[None]:
    """Restore attributes, modes, buffers, parameters and the random state. Nothing is compiled.

    Lazy modules stay initialised. With `keep_new_layers`, so do the modules that build layers in
    their first pass.
    """
    saved: list[_SavedModule] = []
    values, buffer_copies = _SavedValues(), dict[int, Tensor]()

    def save(module: nn.Module) -> None:
        saved.append(_SavedModule(module, buffer_copies))
        for tensor in saved[-1].tensors:
            values.watch(tensor)

    def save_once_initialised(module: nn.Module) -> None:
        def hook(*_: object) -> None:
            handle.remove()
            save(module)

        # The lazy module's own hook, which comes before this one, initialises it.
        handle = stack.enter_context(module.register_forward_pre_hook(hook))

    with contextlib.ExitStack() as stack:
        stack.callback(values.restore)
        stack.callback(_restore, saved, keep_new_layers)
        for module in model.modules():
            (save_once_initialised if _is_lazy(module) else save)(module)
        if torch_private.dynamo_is_loaded():
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        if random_state:
            tensors = (*model.parameters(), *model.buffers())
            stack.callback(RandomState(each.device for each in tensors).restore)
        stack.enter_context(torch_private.BeforeWrites(values.before_write))
        yield


def _restore(saved: list[_SavedModule], keep_new_layers: bool) -> None:
    grown = {id(each.module) for each in saved if keep_new_layers and each.has_grown()}
    # A flag such as `self.is_built` may stand on any module above the new layer.
    keeps = [bool(grown) and any(id(m) in grown for m in each.module.modules()) for each in saved]
    for each, keeps_attributes in zip(saved, keeps, strict=True):
        each.restore_buffers() if keeps_attributes else each.restore()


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


class RandomState:
    """The state of the generators of Python, NumPy, and torch on the CPU and on `devices`."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._devices = list({each for each in devices if each.type not in ("cpu", "meta")})
        self._numpy = sys.modules.get("numpy")
        on_devices = [torch.get_device_module(each).get_rng_state(each) for each in self._devices]
        self._torch = [torch.get_rng_state(), *on_devices]
        self._others = random.getstate(), self._numpy and self._numpy.random.get_state()

    def now(self) -> RandomState:
        """The present state of the same generators."""
        return RandomState(self._devices)

    def restore(self) -> None:
        torch.set_rng_state(self._torch[0])
        for device, state in zip(self._devices, self._torch[1:], strict=True):
            torch.get_device_module(device).set_rng_state(state, device)
        random.setstate(self._others[0])
        if self._numpy is not None:
            self._numpy.random.set_state(self._others[1])

    def has_moved(self) -> bool:
        now = self.now()
        return not all(map(torch.equal, self._torch, now._torch)) or self._plain() != now._plain()

    def _plain(self) -> object:
        python, numpy = self._others
        return python, numpy and (numpy[1].tobytes(), *numpy[2:])


def device_of(model: nn.Module) -> torch.device:
    """The device on which the model takes its inputs."""
    tensors: list[Tensor] = [*model.parameters(), *model.buffers()]
    if not tensors:
        return torch.get_default_device()
    if tensors[0].is_meta:
        # An offloaded model keeps its weights on the meta device between calls. The hooks with
        # which accelerate loads them know where it really runs.
        for module in model.modules():
            hook = getattr(module, "_hf_hook", None)
            for part in getattr(hook, "hooks", [hook]):
                device = getattr(part, "execution_device", None)
                if device is not None:
                    return torch.device(device)
    return tensors[0].device


@contextlib.contextmanager
def leaving_no_trace(model: nn.Module) -> Iterator[None]:
    """Hide the passes in the block from all scopes, and run them without gradients."""
    with paused(), torch.inference_mode(False), torch.no_grad():
        with restoring_state(model), sharding.runnable(model), sharding.keeping_shards(model):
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
