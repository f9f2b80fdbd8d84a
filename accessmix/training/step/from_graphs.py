"""One operator through which a compiled graph calls a method of its step, in eager Python.

Counts and steps change all the time. Traced code that read them would be compiled again and again.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from accessmix import torch_private
from accessmix.engines import graphs
from accessmix.engines.tensors import is_on_mesh
from accessmix.training import devices


def call(
    number: str, method: str, arguments: tuple[Any, ...], size: int, device: torch.device
) -> list[Tensor]:
    """Call a step's `method`, which gets containers as tuples and dicts, for `size` numbers."""
    tensors: list[Tensor] = []
    layout = _as_text(_encoded(arguments, tensors))
    result = torch.ops.accessmix.step(graphs.effect, number, method, layout, tensors, size, device)
    return [result[index] for index in range(size)]


def _encoded(value: Any, tensors: list[Tensor]) -> Any:
    if value is None or isinstance(value, (bool, str)):
        return value
    if isinstance(value, (tuple, list)):
        return ("tuple", *[_encoded(each, tensors) for each in value])
    if isinstance(value, Mapping):
        return ("dict", *[(k, _encoded(value[k], tensors)) for k in value if isinstance(k, str)])
    if isinstance(value, (int, float)):  # It may be a symbol, with another value in each run.
        tensors.append(torch.full((), value, device="cpu"))
        return ("number",)
    if isinstance(value, Tensor) and not is_on_mesh(value):
        tensors.append(value.detach() if value.requires_grad else value)
        return ("tensor",)
    return ("unknown",)


@torch_private.run_while_tracing
def _as_text(layout: Any) -> str:
    return json.dumps(layout)


def _decoded(layout: Any, tensors: list[Tensor]) -> Any:
    if not isinstance(layout, list):
        return layout
    kind, *items = layout
    if kind == "tuple":
        return tuple(_decoded(each, tensors) for each in items)
    if kind == "dict":
        return {key: _decoded(each, tensors) for key, each in items}
    if kind == "unknown":
        return object()
    return tensors.pop(0).item() if kind == "number" else tensors.pop(0)


def _run(
    effect: Tensor,
    number: str,
    method: str,
    layout: str,
    tensors: list[Tensor],
    size: int,
    device: torch.device,
) -> Tensor:
    # The graph reuses the memory of its own small tensors, and the step may keep them.
    tensors = [each.clone() if each.dim() == 0 else each for each in tensors]
    numbers = getattr(graphs.find(object, number), method)(*_decoded(json.loads(layout), tensors))
    return devices.vector(numbers or [], device)


graphs.define(
    "step(Tensor(a!) effect, str number, str method, str layout, Tensor[] tensors, int size, "
    "Device device) -> Tensor",
    _run,
    lambda *args: torch.empty(args[-2], dtype=torch.float32, device=args[-1]),
)
