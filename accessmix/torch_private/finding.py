"""How a private name is looked up, and what is said when it is missing."""

from __future__ import annotations

import importlib
from typing import Any

import torch

from accessmix.errors import AccessError


def lookup(module: str, *attributes: str) -> Any:
    """An attribute of a torch module, or None if it isn't there."""
    try:
        found: Any = importlib.import_module(module)
    except ImportError:
        return None
    for attribute in attributes:
        found = getattr(found, attribute, None)
    return found


def missing(name: str, feature: str) -> AccessError:
    return AccessError(
        f"{feature} needs {name}, which torch {torch.__version__} doesn't have. "
        "Install a torch version that accessmix is tested with, or upgrade accessmix."
    )
