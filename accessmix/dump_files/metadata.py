"""The user's own notes on a dump, which each part's manifest holds as JSON."""

from __future__ import annotations

import json
import numbers
import os
from collections.abc import Iterable, Mapping, MutableSequence
from typing import Any

import torch

from accessmix.errors import AccessError


def check_metadata(metadata: object) -> dict[str, Any]:
    """A copy of `metadata`, as it will be when it is read again."""
    if metadata is None:
        return {}
    if not isinstance(metadata, Mapping) and not hasattr(metadata, "to_json_string"):
        raise AccessError(f"metadata must be a dict, such as {{'seed': 0}}, not {metadata!r}.")
    try:
        copy: dict[str, Any] = json.loads(json.dumps(metadata, allow_nan=False, default=_plain))
    except (TypeError, ValueError, RecursionError) as error:
        raise AccessError(
            f"metadata can't be stored as JSON: {error}. Give text, finite numbers, true, false, "
            "None, and lists and dicts of those."
        ) from error
    return copy


def _plain(value: object) -> object:
    """What JSON has no type for. A config's containers resolve interpolations as they are read."""
    if isinstance(value, MutableSequence):
        return list(value)
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "to_json_string"):  # Hugging Face's configs and training arguments.
        return json.loads(value.to_json_string())
    if isinstance(value, numbers.Real):  # NumPy's numbers.
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise TypeError(f"it holds a {type(value).__name__}")


def merge_metadata(each: Iterable[Mapping[str, Any]], advice: str) -> dict[str, Any]:
    """All keys of all parts. A key with two values would be untrue of some of the records."""
    merged: dict[str, Any] = {}
    for metadata in each:
        for key, value in metadata.items():
            if merged.setdefault(key, value) != value:
                raise AccessError(
                    f"The dump's metadata can't have both {merged[key]!r} and {value!r} for "
                    f"{key!r}. {advice}"
                )
    return merged
