"""Lightning is published under two names, and a trainer takes only callbacks of its own package."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

from accessmix.errors import AccessError
from accessmix.observe.common import require

_NAMES = ("lightning.pytorch", "pytorch_lightning")


def _import_packages() -> list[ModuleType]:
    installed = [name for name in _NAMES if importlib.util.find_spec(name.partition(".")[0])]
    in_use = next((name for name in _NAMES if name in sys.modules), (installed or _NAMES)[0])
    first = require(in_use, "lightning", "This integration")
    # Each package sends the messages of both to its own logger as it is imported.
    shared: Any = importlib.import_module("lightning_utilities.core.rank_zero")
    logger = shared.log
    others = [importlib.import_module(name) for name in installed if name != in_use]
    shared.log = logger
    return [first, *others]


if TYPE_CHECKING:
    from lightning.pytorch import Callback as Callback
else:

    class Callback(*[package.Callback for package in _import_packages()]):
        """A callback of each package that is installed."""


def package_of(trainer: object) -> ModuleType:
    for base in type(trainer).__mro__:
        for name in _NAMES:
            if base.__name__ == "Trainer" and base.__module__.startswith(name):
                return importlib.import_module(name)
    raise AccessError(f"add_aux_losses takes Lightning's Trainer, not a {type(trainer).__name__}.")


def overrides(trainer: object, pl_module: object, name: str) -> bool:
    """Whether a `LightningModule` has a hook of its own under `name`."""
    base = package_of(trainer).LightningModule
    return name in vars(pl_module) or getattr(type(pl_module), name) is not getattr(base, name)
