"""The changes that an edit takes: a tensor, a function, or one of the forms for a config."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from accessmix.errors import AccessError, check_keys, check_number, listed, reworded
from accessmix.nodes import function_of, plain

Change = Tensor | Callable[[Tensor], Tensor | None]

_ZERO = "zero"
_FORMS = {"scale": (), "add": ("strength", "key", "dim"), "fn": ()}
"""The key that names each form, and the further keys that it takes."""
_HOW_TO_WRITE = (
    f"Give a tensor, a function such as torch.zeros_like, {_ZERO!r}, or a dict with one of the "
    "keys scale, add and fn."
)


def read_change(written: object) -> Change:
    written = plain(written, "the change")
    if isinstance(written, Tensor) or callable(written):
        change: Change = written
        return change
    if isinstance(written, str) and written == _ZERO:
        return torch.zeros_like
    if not isinstance(written, Mapping):
        raise AccessError(f"it is the {type(written).__name__} {written!r}. {_HOW_TO_WRITE}")
    if "_target_" in written:
        return function_of(written, "fn")
    check_keys(written, [key for form in _FORMS for key in (form, *_FORMS[form])], "the change")
    node = {key: value for key, value in written.items() if value is not None}
    forms = [form for form in _FORMS if form in node]
    if len(forms) != 1:
        hint = " To scale what you add, write strength." if "add" in forms else ""
        raise AccessError(f"it has {listed(forms) or 'no form'}. {_HOW_TO_WRITE}{hint}")
    check_keys(node, (*forms, *_FORMS[forms[0]]), f"a change with {forms[0]}")
    if "fn" in node:
        return function_of(node["fn"], "fn")
    if "scale" in node:
        return functools.partial(torch.mul, other=check_number(node["scale"], "scale"))
    dim = node.get("dim")
    if dim is not None and type(dim) is not int:
        raise AccessError(f"dim must be a whole number, not {dim!r}.")
    strength = check_number(node.get("strength", 1.0), "strength")
    return functools.partial(_add, strength * _tensor_in(node["add"], node.get("key")), dim)


def _add(vector: Tensor, dim: int | None, tensor: Tensor) -> Tensor:
    shape = list(vector.shape)
    if vector.dim() == 1 and dim is None and tensor.dim() > 3:
        raise AccessError(
            f"An edit adds a vector to a tensor of shape {list(tensor.shape)}, whose features may "
            "not come last. Write dim: 1 for a convolution's channels, or dim: -1."
        )
    if dim is not None:
        if vector.dim() != 1 or not -tensor.dim() <= dim < tensor.dim():
            raise AccessError(
                f"An edit can't add the shape {shape} to {list(tensor.shape)} at dim {dim}."
            )
        vector = vector.reshape(-1, *[1] * (tensor.dim() - 1 - dim % tensor.dim()))
    pairs = zip(vector.shape[::-1], tensor.shape[::-1], strict=False)
    if vector.dim() > tensor.dim() or any([own not in (1, size) for own, size in pairs]):
        raise AccessError(
            f"An edit adds a tensor of shape {shape}, which doesn't fit the site's "
            f"{list(tensor.shape)}. If a vector's features don't come last, write their dim."
        )
    return tensor + vector.to(tensor)


def _tensor_in(file: object, key: object) -> Tensor:
    if not isinstance(file, (str, os.PathLike)):
        raise AccessError(
            f"add must be the path of a .pt, .safetensors or .npy file, not {file!r}."
        )
    path = Path(file).expanduser()
    try:
        found = _read(path)
    except Exception as error:  # Each reader has errors of its own.
        raise reworded(error, f"add: can't read {str(path.absolute())!r}: {error}") from None
    if isinstance(found, Mapping):
        if (len(found) != 1) if key is None else (key not in found):
            raise AccessError(f"add: set key to one of those in {str(path)!r}: {listed(found)}.")
        found = next(iter(found.values())) if key is None else found[key]
    elif key is not None:
        raise AccessError(f"add: {str(path)!r} holds no dict, so leave out key.")
    if not isinstance(found, Tensor):
        raise AccessError(f"add: {str(path)!r} holds a {type(found).__name__}, and no tensor.")
    return found.detach()


def _read(path: Path) -> Any:
    if path.suffix == ".safetensors":
        from safetensors.torch import load_file

        return load_file(path)
    if path.suffix == ".npy":
        import numpy

        return torch.from_numpy(numpy.load(path))
    return torch.load(path, map_location="cpu", weights_only=True)
