"""Checksums of batches, weights and functions, which are the same in every process.

They let a resume tell whether it goes on with the same work. Like a shard's, they find accidents.
"""

from __future__ import annotations

import dis
import functools
import itertools
import operator
import sysconfig
import zlib
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from accessmix.core.route_set import RouteSet
from accessmix.core.sites import nested
from accessmix.core.state import here
from accessmix.core.taps import Editor
from accessmix.dump_files.shard import bytes_of
from accessmix.dump_files.values import is_plain

_CONSTANTS = (bool, int, float, complex, str, bytes, type(None), slice, range, torch.dtype)
_SAMPLED_WEIGHTS = 1024
_SAMPLED_ELEMENTS = 2**24  # Of a tensor that a function refers to.
_MOST_DEPTH = 6
_MOST_ITEMS = 10_000  # A function may refer to the whole data set.


def _of_text(text: str, start: int = 0) -> int:
    return zlib.crc32(text.encode(errors="backslashreplace"), start)


def _of_tensor(tensor: Tensor, most: int | None = None) -> int:
    """With `most`, it covers only about so many values, evenly spaced."""
    if nn.parameter.is_lazy(tensor) or not is_plain(tensor):
        return 0
    checksum = _of_text(f"{tensor.dtype} {tuple(tensor.shape)}")
    if tensor.is_meta:
        return checksum
    values = tensor.detach().reshape(-1)
    if most is not None:
        values = values[:: len(values) // most | 1]  # An even step might stay in one column.
    values = values.resolve_conj().resolve_neg().cpu().contiguous()
    return zlib.crc32(bytes_of(values), checksum)


def _of_array(value: Any) -> int | None:
    """For NumPy's arrays and PIL's images. An array of objects holds only addresses."""
    has_bytes = hasattr(type(value), "tobytes") and getattr(value, "dtype", None) != "O"
    return zlib.crc32(value.tobytes()) if has_bytes else None


def of_batch(batch: object, before: int) -> int:
    """The checksum of all batches so far, given that of those `before` this one."""
    # They are sorted, since a dict's order may come from a set's, which differs between processes.
    parts = [f"{leaf.key} {_of_tensor(leaf.tensor)}" for leaf in nested.leaves(batch)]
    others = []
    for node in nested.nodes(batch):
        if isinstance(node, (list, tuple)):
            others.append(repr([item for item in node if isinstance(item, _CONSTANTS)]))
        elif isinstance(node, _CONSTANTS):
            others.append(repr(node))
        elif (checksum := _of_array(node)) is not None:
            others.append(str(checksum))
        elif not isinstance(node, (Tensor, Mapping)) and hasattr(node, "__dict__"):
            parts += [f"{x.key} {_of_tensor(x.tensor)}" for x in nested.leaves(vars(node))]
    return _of_text(repr((sorted(parts), sorted(others))), before)


def of_weights(model: nn.Module) -> str:
    """It takes a sample of each parameter, so that it costs little on a large model."""
    checksums = [_of_tensor(parameter, _SAMPLED_WEIGHTS) for parameter in model.parameters()]
    return f"{_of_text(repr(checksums)):08x}"


def of_adapters(model: nn.Module) -> str | None:
    """Which of PEFT's adapters are on. Switching them changes no weight."""
    layers = [module for module in model.modules() if hasattr(module, "adapter_layer_names")]
    active = [
        None if getattr(layer, "disable_adapters", False) else getattr(layer, "active_adapters", ())
        for layer in layers
    ]
    return f"{_of_text(repr(active)):08x}" if layers else None


def of_edits(model: nn.Module) -> str | None:
    """The sites and the functions of this thread's open edits of the model's values."""
    places = {id(module): place for place, module in enumerate(model.modules())}
    edits = [
        (places[id(route.module)], route.site(""), of_function(getattr(route.tap, "change", None)))
        for routes in here.state.route_sets
        if isinstance(routes, RouteSet)
        for route in routes.routes()
        if isinstance(route.tap, Editor) and id(route.module) in places
    ]
    return f"{_of_text(repr(edits)):08x}" if edits else None


def of_function(function: object) -> str | None:
    """It covers the code, and the plain values, tensors and functions that the code refers to."""
    return None if function is None else f"{_of_text(repr([*_describe(function, 0)])):08x}"


def _describe(value: object, depth: int) -> Iterator[str]:
    if isinstance(value, _CONSTANTS):
        yield repr(value)
    elif isinstance(value, Tensor):
        yield str(_of_tensor(value, _SAMPLED_ELEMENTS))
    elif isinstance(value, nn.Module):
        yield f"{type(value).__qualname__} {of_weights(value)}"
    elif isinstance(value, CodeType):
        yield f"{value.co_code.hex()} {value.co_names}"
        yield from _describe(value.co_consts, depth)
    elif isinstance(value, tuple):
        for item in value:
            yield from _describe(item, depth)
    elif depth >= _MOST_DEPTH:  # A list may hold itself, and a function may call itself.
        return
    elif isinstance(value, (set, frozenset)):
        yield from sorted(text for item in value for text in _describe(item, depth + 1))
    elif isinstance(value, (list, dict)):
        items = value.items() if isinstance(value, dict) else value
        yield from _describe((len(value), *itertools.islice(items, _MOST_ITEMS)), depth + 1)
    elif (checksum := _of_array(value)) is not None:
        yield str(checksum)
    elif callable(value):
        yield from _describe(_contents(value, depth), depth + 1)
    # Other objects are left out. A config, for one, holds much that may differ between runs.


def _contents(function: object, depth: int) -> tuple[object, ...]:
    if isinstance(function, functools.partial):
        return (function.func, function.args, tuple(sorted(function.keywords.items())))
    if isinstance(function, MethodType):
        return (function.__func__, function.__self__)
    if isinstance(function, (operator.attrgetter, operator.itemgetter, operator.methodcaller)):
        return tuple(function.__reduce__())
    if not isinstance(function, FunctionType):
        if hasattr(function, "cache_info") and hasattr(function, "__wrapped__"):
            return (function.__wrapped__,)
        if hasattr(function, "__qualname__"):  # A class, or a function or method that is built in.
            owner = getattr(function, "__self__", None)
            return (function.__qualname__, *([] if owner is None else [owner]))
        if depth:  # Such as a tokenizer, whose attributes change as it is used.
            return (type(function).__qualname__,)
        return (type(function).__call__, tuple(sorted(getattr(function, "__dict__", {}).items())))
    code, found = function.__code__, []
    for cell in function.__closure__ or ():
        try:
            found.append(cell.cell_contents)
        except ValueError:  # Its variable has no value yet.
            found.append(None)
    if depth < 2 or not code.co_filename.startswith(_folders_of_libraries()):
        found += [function.__globals__.get(name) for name in _globals_of(code)]
    keyword_defaults = tuple(sorted((function.__kwdefaults__ or {}).items()))
    return (code, function.__defaults__, keyword_defaults, *found)


@functools.cache
def _folders_of_libraries() -> tuple[str, ...]:
    """The globals of their code are followed only a short way, as they lead to everything."""
    return tuple(sysconfig.get_path(each) for each in ("stdlib", "purelib", "platlib"))


def _globals_of(code: CodeType) -> list[str]:
    inner = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    own = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
    return [*own, *(name for each in inner for name in _globals_of(each))]
