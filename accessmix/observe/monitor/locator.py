"""`locate_nonfinite`: the function, and the line, that made a NaN or an infinity.

Many are made and do no harm, as in `torch.where(x > 0, x.log(), 0)`. So the locator passes no
verdict. It notes the source of each such tensor, hands that on to what is computed from it, and is
asked when one reaches a site.
"""

from __future__ import annotations

import functools
import math
import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from accessmix import torch_private
from accessmix.core.sites import nested
from accessmix.engines import sharding
from accessmix.engines.tensors import is_dense
from accessmix.observe.monitor.nonfinite import Source

_MONITOR = os.path.dirname(__file__) + os.sep
_ACCESSMIX = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_TORCH_OPTIM = f"{_TORCH}optim{os.sep}"
_SEEN = "accessmix_locator"
_IN_PLACE = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__ipow__"}

# A mask's -inf is harmless, so the call that turns it into NaN is a source of its own.
_FINITE, _MINUS_INFINITY, _BROKEN = range(3)


class Locator(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.is_on = False
        self.in_backward: Source | None = None
        """The last node of this step that made a broken gradient from finite ones."""
        self._sources = WeakIdKeyDictionary()
        """Sources by tensor, and by storage, through which a view or `.data` may be changed."""

    def source_of(self, tensor: Tensor) -> Source | None:
        source: Source | None = self._sources.get(tensor) or self._sources.get(_memory_of(tensor))
        return source

    @torch_private.no_graph_from_here
    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if is_dynamo_compiling() or not self.is_on:
            return function(*args, **kwargs)
        name, caller = getattr(function, "__name__", str(function)), sys._getframe(1)
        if name == "__get__" or caller.f_code.co_filename.startswith(_MONITOR) or _is_traced():
            return function(*args, **kwargs)
        inputs = nested.tensors([args, {k: v for k, v in kwargs.items() if k != "out"}])
        in_place = name in _IN_PLACE or kwargs.get("inplace") or name[-2:].count("_") == 1
        written = nested.tensors(args[:1]) if in_place else []
        before = {id(tensor): _state(tensor) for tensor in written}
        first_node = torch_private.next_node_number()
        result = function(*args, **kwargs)
        for output in written or nested.tensors(result):
            if not written and any(output is tensor for tensor in inputs):
                continue
            here = Source(name.strip("_") if name[:2] == "__" else name, *_users_line(caller))
            if state := _state(output):
                self._note(output, self._source(here, state, inputs, before), inputs, bool(written))
            else:
                self._sources.pop(output, None)
            broken_by = self._sources[output] if state == _BROKEN else None
            self._watch_nodes(output.grad_fn, first_node, here, broken_by)
        return result

    def _note(self, output: Tensor, source: Source, inputs: list[Tensor], is_write: bool) -> None:
        self._sources[output] = source
        memory, base = _memory_of(output), torch_private.base_of(output)
        if not is_write and any(_memory_of(each) is memory for each in inputs):
            return  # It is only a view.
        earlier = self._sources.get(memory)
        if earlier not in (None, source) and _has_more_like(output, base):
            source = source._replace(note=f"or else {earlier}, which wrote to another part of it")
        if _state(base) == _state(output):
            self._sources[memory] = self._sources[base] = source

    def _source(
        self, here: Source, state: int, inputs: list[Tensor], before: dict[int, int]
    ) -> Source:
        for tensor in inputs:
            source = self.source_of(tensor)
            input_state = before[id(tensor)] if id(tensor) in before else _state(tensor)
            if input_state >= state:
                what = "a parameter" if isinstance(tensor, nn.Parameter) else "an argument"
                return source or here._replace(note=f"{what} of it was not finite already")
            if input_state and source:
                here = here._replace(note=f"given -inf by {source}")
        return here

    def _watch_nodes(
        self, last: Node | None, first_node: int, here: Source, broken_by: Source | None
    ) -> None:
        """Hook the nodes that one call added. Older ones not yet seen are custom or compiled."""
        waiting = [last]
        while waiting:
            node: Any = waiting.pop()
            if node is None or not node.next_functions or node.metadata.get(_SEEN) == id(self):
                continue
            node.metadata[_SEEN] = id(self)
            source = broken_by or here._replace(note="in its backward pass")
            if torch_private.node_number(node) < first_node:
                source = here._replace(function=node.name(), note="that line uses its result")
            node.register_hook(functools.partial(self._after_node, source))
            waiting += [earlier for earlier, _ in node.next_functions]

    @torch_private.no_graph_from_here
    def _after_node(
        self, source: Source, results: tuple[Tensor | None, ...], inputs: tuple[Tensor | None, ...]
    ) -> None:
        if any(map(_state, results)) and not any(map(_state, inputs)):
            self.in_backward = source


def _memory_of(tensor: Tensor) -> object:
    has_storage = type(tensor) in (Tensor, nn.Parameter) and is_dense(tensor) and not _is_traced()
    return tensor.untyped_storage() if has_storage else tensor


def _is_traced() -> bool:
    """Whether the tensors are a compiler's or a transform's, and have no values to look at."""
    is_compiling = torch.compiler.is_compiling() or torch_private.in_shape_propagation()
    return is_compiling or torch_private.transform_level() is not None


def _state(tensor: Tensor | None) -> int:
    if tensor is None or not tensor.is_floating_point() or not is_dense(tensor) or tensor.is_meta:
        return _FINITE
    if nn.parameter.is_lazy(tensor):
        return _FINITE
    values: Any = tensor.detach()
    values = sharding.local(values)
    if not values.numel():
        return _FINITE
    low, high = map(float, torch.aminmax(values.float() if values.itemsize == 1 else values))
    if math.isnan(high) or high == math.inf:
        return _BROKEN
    return _MINUS_INFINITY if low == -math.inf else _FINITE


def _has_more_like(part: Tensor, whole: Tensor) -> bool:
    """Whether `whole` has a NaN or a positive infinity that is not in `part`."""
    inside, everywhere = ((~(each.detach() < math.inf)).sum() for each in (part, whole))
    return bool(everywhere > inside)


def _users_line(caller: FrameType) -> tuple[str, int]:
    """The innermost line outside torch and this library, or else in an optimiser."""
    frame: FrameType | None = caller
    while frame is not None:
        file = frame.f_code.co_filename
        if not file.startswith((_TORCH, _ACCESSMIX)) or file.startswith(_TORCH_OPTIM):
            return file, frame.f_lineno
        frame = frame.f_back
    return caller.f_code.co_filename, caller.f_lineno
