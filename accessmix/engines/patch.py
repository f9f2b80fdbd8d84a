"""How a change to torch is made and taken back. `patches` lists the changes."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Mapping
from importlib.machinery import ModuleSpec
from types import MethodType, ModuleType
from typing import Any

from accessmix import torch_private
from accessmix.core.state import lock

_ABSENT = object()


class Patch:
    """A change to torch that lasts while anything holds it.

    `install` and `uninstall` may be interrupted at any line, and are then called again.
    """

    def __init__(self) -> None:
        self._holders: set[Hashable] = set()
        self._is_installed = False

    def install(self) -> None:
        raise NotImplementedError

    def uninstall(self) -> None:
        raise NotImplementedError

    def acquire(self, holder: Hashable) -> None:
        with lock:
            self._holders.add(holder)
            if not self._is_installed:
                self.install()
                self._is_installed = True

    def release(self, holder: Hashable) -> None:
        if holder in self._holders:
            with lock:
                if self._holders == {holder}:
                    self._is_installed = False
                    self.uninstall()
                self._holders.discard(holder)


class Override:
    """One attribute of a class or a module of torch, replaced by `value`."""

    def __init__(self, owner: object, name: str, value: object) -> None:
        self.owner = owner
        self.name = name
        self.value = value
        self.attributes = vars(owner)  # This follows the owner's changes.
        self.before = self.attributes.get(name, _ABSENT)
        self.is_active = False

    def undo(self) -> None:
        # If another library has replaced the attribute since, its version stays.
        if self.attributes.get(self.name) is self.value:
            if self.before is _ABSENT:
                delattr(self.owner, self.name)
            else:
                setattr(self.owner, self.name, self.before)
        self.is_active = False


def wrap(
    owner: object,
    name: str,
    wrapper: Callable[..., object],
    decorate: Callable[[Any], object] = lambda function: function,
) -> Override:
    """Have calls of a function go to `wrapper(original, ...)`.

    `decorate` is `staticmethod` or `classmethod` if the function is one.
    """
    original = getattr(owner, name)
    if decorate is classmethod:
        original = _taking_the_class(original)
    override = Override(owner, name, None)

    @torch_private.no_graph_of_its_own
    def wrapped(*args: object, **kwargs: object) -> object:
        # Another library may have wrapped this function in turn, and go on calling it for ever.
        if override.is_active:
            return wrapper(original, *args, **kwargs)
        return original(*args, **kwargs)

    override.value = decorate(wrapped)
    return override


def _taking_the_class(method: Callable[..., object]) -> Callable[..., object]:
    """`method` as a function that takes the class. A library may have made it a plain function."""
    return method.__func__ if isinstance(method, MethodType) else lambda _, *args: method(*args)


class AttributePatch(Patch):
    """A patch that replaces the attributes which `overrides` returns.

    That is asked again whenever the result of `made_for` has changed.
    """

    def __init__(
        self, overrides: Callable[[], list[Override]], made_for: Callable[[], object] = tuple
    ) -> None:
        super().__init__()
        self._overrides = overrides
        self._made_for, self._was_made_for = made_for, _ABSENT
        self._applied: list[Override] = []

    def install(self) -> None:
        # They are used again if torch is as they left it, since making them takes longer.
        is_current = self._applied and self._was_made_for == self._made_for()
        for override in self._applied:
            if override.is_active:  # An interrupt has left it.
                override.undo()
            if override.attributes.get(override.name, _ABSENT) is not override.before:
                is_current = False
        if not is_current:
            self._applied = self._overrides()
            self._was_made_for = self._made_for()
        for override in self._applied:
            override.is_active = True
            setattr(override.owner, override.name, override.value)

    def uninstall(self) -> None:
        for override in self._applied:
            if override.is_active:
                override.undo()


class AfterImport(Patch):
    """A finder of modules that patches the libraries which are imported while it is held."""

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
