"""What the callbacks that capture, dump and monitor do, whichever trainer calls them."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

from accessmix.capture.scope import capture
from accessmix.core.scope import Scope
from accessmix.core.sites.selectors import Sites
from accessmix.dump.files.folder import as_path
from accessmix.dump.writing.scope import dump
from accessmix.errors import AccessError, nearest
from accessmix.observe.monitor.scope import Monitor
from accessmix.training.parallel import ranks


def submodule(root: nn.Module, path: str, key: str) -> nn.Module:
    """The module at `path`, which the user has written under `key`."""
    try:
        return root.get_submodule(path)
    except AttributeError:
        known = [name for name, _ in root.named_modules() if name and name.count(".") < 2]
        raise AccessError(
            f"{key} is {path!r}, but the {type(root).__name__} has no such module."
            f"{nearest(path, known)} Write {key}='' for the whole of it."
        ) from None


class ScopeArguments:
    """The arguments of a scope that is made later. They are checked at once."""

    def __init__(
        self, make: Callable[..., Any], sites: tuple[Any, ...], module: str, options: dict[str, Any]
    ) -> None:
        if not isinstance(module, str):
            raise AccessError(f"module must be a path such as 'net', not {module!r}.")
        make(nn.Module(), *sites, **options)
        self._make, self._sites, self.module, self._options = make, sites, module, options
        self.is_enabled: bool = options.get("enabled", True)

    def scope(self, root: nn.Module, **changed: Any) -> Any:
        model = submodule(root, self.module, "module")
        return self._make(model, *self._sites, **{**self._options, **changed})

    def check_sites(self, root: nn.Module) -> None:
        """Refuse a selector that matches no module now, and not after an epoch of training."""
        sites = [*self._sites, *filter(None, [self._options.get("sites")])]
        if self.is_enabled and sites:
            model = submodule(root, self.module, "module")
            capture(model, sites, detach=True, strict=False).open().close()


def metrics_of(measured: Monitor) -> dict[str, float]:
    return {f"monitor/{name}": value for name, value in measured.latest().items()}


def capture_arguments(
    sites: tuple[Sites, ...], module: str, options: dict[str, Any]
) -> ScopeArguments:
    if options.get("stop"):
        raise AccessError("stop=True would end the trainer's evaluation. Leave it out.")
    return ScopeArguments(capture, sites, module, options)


def _dump_into(model: nn.Module, *sites: Sites, folder: Any, **options: Any) -> Scope:
    return dump(model, folder, *sites, **options)


class DumpArguments(ScopeArguments):
    """Each evaluation gets a folder of its own, as one dump would mix several models' tensors."""

    def __init__(
        self, folder: Any, sites: tuple[Sites, ...], module: str, options: dict[str, Any]
    ) -> None:
        super().__init__(_dump_into, sites, module, {**options, "folder": folder})
        self._parent = as_path(folder) if self.is_enabled else Path()

    def new_folder(self, stage: str, step: int) -> Path:
        """The folder for an evaluation. All ranks have to ask, before any of them writes."""
        if self._options.get("append"):
            return self._parent
        first = re.sub(r"[^\w.-]", "_", f"{stage}-step{step}")
        names = itertools.chain([first], (f"{first}-{number}" for number in itertools.count(2)))
        name = next(each for each in names if not (self._parent / each).exists())
        return self._parent / ranks.gather_objects(name)[0]
