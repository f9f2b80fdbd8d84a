"""Have NVIDIA NeMo use this library's `AccessMixin`."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

from accessmix.errors import AccessError
from accessmix.mixin.config import set_access_cfg
from accessmix.mixin.layer import AccessMixin

_MODULE = "nemo.core.classes.mixins.access_mixins"


class _Replacement(MetaPathFinder, Loader):
    """Replaces NeMo's module through the import system, which also sets it on its package."""

    def find_spec(
        self, fullname: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        return ModuleSpec(fullname, self) if fullname == _MODULE else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(AccessMixin=AccessMixin, set_access_cfg=set_access_cfg)


_replacement = _Replacement()


def install() -> None:
    """Give NeMo this library's `AccessMixin`, before NeMo is imported. Repeats do nothing."""
    loaded = sys.modules.get(_MODULE)
    if loaded is not None and getattr(loaded, "AccessMixin", None) is not AccessMixin:
        raise AccessError(
            "NeMo is imported already, and its classes have their own AccessMixin. Call "
            "accessmix.integrations.nemo.install() before the first import of nemo."
        )
    if _replacement not in sys.meta_path:
        sys.meta_path.insert(0, _replacement)
