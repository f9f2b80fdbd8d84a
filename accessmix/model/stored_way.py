"""Steps to the logits as plain data, for a teacher on disk. They can run only listed methods."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from accessmix.errors import AccessError
from accessmix.model.logits import (
    ModelPath,
    Part,
    StepResult,
    WayStep,
    plain_call,
    replay,
    unchanged,
)

_STORED_METHODS = {
    *("add", "sub", "mul", "div", "tanh", "float", "type", "__getitem__", "__setitem__"),
    *(f"__{side}{name}__" for side in ("", "r", "i") for name in ("add", "sub", "mul", "truediv")),
    *("add_", "sub_", "mul_", "div_", "tanh_", "sigmoid", "clamp"),
}


def stored_steps(part: Part, model: nn.Module) -> tuple[list[Any], dict[str, Tensor]]:
    """Steps as JSON's types, and the tensors of the model that they read."""
    tensors: dict[str, Tensor] = {}

    def stored(value: Any) -> Any:
        if isinstance(value, ModelPath) and isinstance(tensor := value.find(model), Tensor):
            tensors[f"constant{len(tensors)}"] = tensor
            return {"tensor": f"constant{len(tensors) - 1}"}
        if isinstance(value, (tuple, list)):
            return {type(value).__name__: [stored(each) for each in value]}
        if isinstance(value, slice):
            return {"slice": [value.start, value.stop, value.step]}
        if isinstance(value, (StepResult, torch.dtype)) or value is ...:
            return (
                {"result": value.number} if isinstance(value, StepResult) else {"name": str(value)}
            )
        return value

    steps = []
    for step in part if not isinstance(part, str) else ():
        name = step.action if isinstance(step.action, str) else getattr(step.action, "__name__", "")
        if step is not part[0] and step.action is not unchanged and name not in _STORED_METHODS:
            raise AccessError(f"its logits go through {name or 'a module'} after the output layer")
        steps.append([step.number, name, stored(step.args), stored(step.kwargs), step.is_in_place])
    return steps, tensors


def replay_stored(steps: list[Any], holder: nn.Module, raw: Tensor) -> Tensor:
    """Run `stored_steps`, whose tensors are the attributes of `holder`."""

    def restored(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        ((kind, content),) = value.items()
        if kind in ("tuple", "list"):
            return (tuple if kind == "tuple" else list)(map(restored, content))
        if kind == "name":
            return ... if content == "Ellipsis" else getattr(torch, content.removeprefix("torch."))
        if kind == "slice":
            return slice(*content)
        return ModelPath((content,)) if kind == "tensor" else StepResult(content)

    part = tuple(
        WayStep(
            number,
            name if name in _STORED_METHODS else unchanged,
            restored(args),
            restored(kwargs),
            in_place,
        )
        for number, name, args, kwargs, in_place in steps
    )
    return replay(part, holder, raw, plain_call)
