"""A library can be patched only once it is imported, which may be after a scope has opened."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from accessmix.core.compat.patch import Patch
from accessmix.core.state import lock


class AfterImport(Patch):
    """A finder of modules that finds nothing itself. It holds the patch of each that comes by."""

    def __init__(self, patches: Mapping[str, Patch]) -> None:
        super().__init__()
        self._patches = patches
        self._held: list[Patch] = []

    def install(self) -> None:
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def uninstall(self) -> None:
        for patch in self._held:
            patch.release(self)
        self._held.clear()
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._patches:
            return None
        others = (each.find_spec(name, path, target) for each in sys.meta_path if each is not self)
        spec = next(filter(None, others), None)
        if spec is not None and spec.loader is not None:
            run = spec.loader.exec_module

            def run_and_patch(module: ModuleType) -> None:
                run(module)
                self._hold(self._patches[name])

            spec.loader.exec_module = run_and_patch  # type: ignore[method-assign]
        return spec

    def _hold(self, patch: Patch) -> None:
        with lock:
            if self in sys.meta_path:
                self._held.append(patch)
                patch.acquire(self)
                patch.install()  # If it was installed already, it has more to replace now.
