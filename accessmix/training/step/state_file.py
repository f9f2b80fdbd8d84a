"""The state of attached terms as one safetensors file."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from accessmix.engines.tensors import elements
from accessmix.errors import AccessError

FORMAT = "2"
"""Format 1 lacks the weights that were set."""
FILE_NAME = "aux_losses.safetensors"
_FORMAT_KEY = "accessmix_aux_losses"


def save(state: Mapping[str, Tensor], path: str | os.PathLike[str], write: bool) -> None:
    from safetensors.torch import save_file

    whole = {}
    for key, tensor in state.items():
        if nn.parameter.is_lazy(tensor):
            raise AccessError(f"{key!r} has no size yet. Call materialize before you save.")
        tensor = elements(tensor)
        if write:  # safetensors refuses tensors that share memory, so each is copied.
            whole[key] = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
    if write:
        path = Path(path, FILE_NAME) if Path(path).is_dir() else Path(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_name(f"{path.name}.{os.getpid()}.unfinished")
        save_file(whole, unfinished, metadata={"format": "pt", _FORMAT_KEY: FORMAT})
        unfinished.replace(path)


def load(path: str | os.PathLike[str]) -> dict[str, Tensor]:
    from safetensors import SafetensorError, safe_open

    path = Path(path, FILE_NAME) if Path(path).is_dir() else path
    try:
        with safe_open(path, "pt") as file:
            version = (file.metadata() or {}).get(_FORMAT_KEY)
            state = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise AccessError(f"Can't read the terms' state in {os.fspath(path)!r}: {error}") from None
    if version not in ("1", FORMAT):
        cause = "wasn't written by aux.save" if version is None else "needs a newer accessmix"
        raise AccessError(f"{os.fspath(path)!r} {cause}.")
    return state
