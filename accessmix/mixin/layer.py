"""`AccessMixin`: how a layer names its tensors."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.jit import is_scripting  # type: ignore[attr-defined]

from accessmix.core import dispatch
from accessmix.core.state import here
from accessmix.errors import AccessError
from accessmix.mixin import config, registry
from accessmix.torch_private import no_graph_from_here

if TYPE_CHECKING:
    from omegaconf import DictConfig


class AccessMixin:
    """Lets a layer name its tensors. Inherit from it in any position; it has no `__init__`.

    >>> class Block(nn.Module, am.AccessMixin):
    ...     def forward(self, x):
    ...         return self.register_accessible_tensor("doubled", 2 * x) + 1
    >>> model = nn.Sequential(Block())
    >>> am.AccessMixin.set_access_enabled(True)
    >>> _ = model(torch.ones(1))
    >>> am.AccessMixin.get_module_registry(model)
    {'0': {'doubled': [tensor([2.])]}}
    >>> am.AccessMixin.reset_registry(model)
    """

    # For a scope that asks for this layer's names, `CallHook.follow` sets this on the instance. It
    # has no annotation, because TorchScript would try to compile one.
    _accessmix_routes = None
    __jit_unused_properties__ = ["access_cfg"]  # noqa: RUF012 - the name and type are torch's.

    @no_graph_from_here
    def register_accessible_tensor(self, name: str, tensor: Tensor) -> Tensor:
        """Offer `tensor` under `name`. Go on with the result, which an open edit may replace."""
        # TorchScript doesn't compile this branch, but has to parse it.
        if not is_scripting():  # noqa: SIM102
            if self._accessmix_routes is not None or here.state.flags.any_enabled:
                return _register(self, name, tensor)
        return tensor

    @classmethod
    def get_module_registry(cls, module: object) -> dict[str, dict[str, list[Tensor]]]:
        """The registered tensors, by module path and name, one for each call.

        The root's path is "". Modules that hold none are left out.
        """
        return registry.collect(module)

    def reset_registry(self: Any, registry_key: str | None = None) -> None:
        """Clear the registries of this module and all under it, and turn its flag off.

        With a key, only that name goes; `KeyError` if no module has it. On a model without the
        mixin, call `AccessMixin.reset_registry(model)`.
        """
        registry.reset(self, registry_key)

    @property
    @torch.jit.unused
    def access_cfg(self) -> DictConfig:
        """The live config of this module's guid. Writes to it take effect."""
        propagate = getattr(self, "propagate_model_guid", None)
        if propagate is not None:
            propagate()
        guid = config.guid_of(self)
        if is_dynamo_compiling():
            # Imported here because it imports omegaconf, which is slow to load.
            from accessmix.mixin.traced_config import traced_config

            return traced_config(guid)
        return config.get_config(guid)

    @classmethod
    def update_access_cfg(cls, cfg: Mapping[str, Any], guid: str | None = None) -> None:
        """Set top-level keys of the config, new ones included."""
        config.update_config(cfg, guid)

    @classmethod
    def is_access_enabled(cls, guid: str | None = None) -> bool:
        """Whether the flag of `guid` is on, or a scope of this thread asks for registered names."""
        if not is_scripting():
            return here.state.asks_for_names or config.is_enabled(guid)
        return False

    @classmethod
    def set_access_enabled(cls, access_enabled: bool, guid: str | None = None) -> None:
        """Turn the flag of `guid` on or off, for the whole process."""
        if isinstance(access_enabled, str):
            raise AccessError(f"access_enabled must be True or False, not {access_enabled!r}.")
        config.set_enabled(bool(access_enabled), guid)


def _register(owner: AccessMixin, name: str, tensor: Tensor) -> Tensor:
    if not isinstance(name, str):
        raise AccessError(
            f"{type(owner).__name__} called register_accessible_tensor with a "
            f"{type(name).__name__} as the name. Pass the name first, as text, then the tensor."
        )
    tables = owner._accessmix_routes
    if tables is not None and tables.table.names:
        tensor = dispatch.fire_name(tables.table.names, name, tensor)
    if here.state.flags.any_enabled:
        registry.store(owner, name, tensor)
    return tensor
