"""Tell the open scopes when a module gets a new child, as when LoRA replaces a layer."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable

from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.utils.hooks import RemovableHandle

from accessmix import torch_private
from accessmix.engines.patch import Patch

Listener = Callable[[nn.Module, str, nn.Module | None], None]

_HOOK_ID = RemovableHandle(OrderedDict()).id
"""torch gives this number to no other hook."""


class _NewChildren(Patch):
    """Its holders are functions of the parent, the name and the child, which isn't yet in place."""

    # torch's own function for this makes a handle, which costs each scope more than the rest does.
    def install(self) -> None:
        torch_private.module_registration_hooks()[_HOOK_ID] = _on_new_child

    def uninstall(self) -> None:
        torch_private.module_registration_hooks().pop(_HOOK_ID, None)

    def listeners(self) -> list[Listener]:
        return [holder for holder in list(self._holders) if callable(holder)]


patch = _NewChildren()


@torch_private.no_graph_from_here
def _on_new_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if not is_dynamo_compiling():
        for listener in patch.listeners():
            listener(parent, name, child)
