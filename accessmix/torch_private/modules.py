"""The insides of `nn.Module`, and of the wrappers around one."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

# These are attributes of a module. `nn.Module.__call__` hands over to CALL_OVERRIDE when that is
# set, and otherwise to CALL_WITH_HOOKS. `nn.DataParallel` copies a module with REPLICATE.
CALL_OVERRIDE = "_compiled_call_impl"
CALL_WITH_HOOKS = "_call_impl"
REPLICATE = "_replicate_for_data_parallel"
CAN_INTERCEPT_CALLS = hasattr(nn.Module, CALL_OVERRIDE) and hasattr(nn.Module, CALL_WITH_HOOKS)

# Wrappers that site paths see through: class name -> the child that holds the wrapped module.
WRAPPED_CHILD = {
    "OptimizedModule": "_orig_mod",
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "ActivationWrapper": "_checkpoint_wrapped_module",
}

# The function with which `F.multi_head_attention_forward` checks the shape of its padding mask.
CHECK_PADDING = "_check_key_padding_mask"


def children(module: nn.Module) -> dict[str, nn.Module | None]:
    """Unlike `named_children`, keeps every name of a child that has several."""
    return module._modules


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    return module._buffers


def forward_hooks(module: nn.Module) -> list[Callable[..., object]]:
    return list(module._forward_hooks.values())


def count_forward_hooks(module: nn.Module) -> int:
    return len(module._forward_hooks)


def has_global_forward_hooks() -> bool:
    return len(nn.modules.module._global_forward_hooks) > 0


def module_registration_hooks() -> dict[int, Callable[..., object]]:
    return nn.modules.module._global_module_registration_hooks


def is_replica(module: object) -> bool:
    return "_is_replica" in module.__dict__


def convert(module: nn.Module, function: Callable[[Tensor], Tensor], recurse: bool = True) -> None:
    """Convert parameters and buffers, as `.to()` does."""
    module._apply(function) if recurse else module._apply(function, recurse=False)


class FollowsConversions(nn.Module):
    """A module that is told of `.to()`, `.cuda()` and the like, also when called on a parent."""

    def converting(
        self, function: Callable[[Tensor], Tensor], recurse: bool
    ) -> contextlib.AbstractContextManager[None]:
        """A context around the conversion of the module's own parameters and buffers."""
        raise NotImplementedError

    def conversion_of_own(self, function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        return function

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> object:
        with self.converting(fn, recurse):
            return super()._apply(self.conversion_of_own(fn), recurse)  # type: ignore[no-untyped-call]


class KeepsOwnEntries(nn.Module):
    """A module whose entries in a `state_dict()` are neither parameters nor buffers."""

    optional_entries: str
    """The start of the keys that even a strict load may lack."""

    def state_entries(self) -> dict[str, Tensor]:
        """They share their memory with the state, which a distributed checkpoint loads into."""
        raise NotImplementedError

    def saved_entries(self) -> dict[str, Tensor]:
        return self.state_entries()

    def load_entries(self, entries: dict[str, Tensor]) -> None:
        """They have the right shapes. Some may be missing."""
        raise NotImplementedError

    def before_load(self, keys: list[str], prefix: str) -> bool:
        """Whether entries are expected, if these are the keys of the module and its children."""
        return True

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + key: tensor for key, tensor in self.saved_entries().items()})

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *lists: Any) -> None:
        *_, missing_keys, unexpected_keys, errors = lists
        if not self.before_load([key for key in state_dict if key.startswith(prefix)], prefix):
            return
        own, children = self.state_entries(), vars(self)["_modules"]
        given = {k.removeprefix(prefix): t for k, t in state_dict.items() if k.startswith(prefix)}
        given = {key: tensor for key, tensor in given.items() if key.split(".")[0] not in children}
        missing = [key for key in self.saved_entries() if key not in given]
        missing_keys += [
            prefix + key for key in missing if not key.startswith(self.optional_entries)
        ]
        unexpected_keys += [prefix + key for key in given if key not in own]
        wrong = [key for key in own if key in given and given[key].shape != own[key].shape]
        wrong = [key for key in wrong if not key.startswith(self.optional_entries)]
        errors += [f"size mismatch for {prefix}{key}." for key in wrong]
        if not wrong:
            self.load_entries(given)

    def __getattr__(self, name: str) -> Any:
        """Distributed checkpoints look each key up as an attribute."""
        if "/" in name and name in (entries := self.state_entries()):
            return entries[name]
        return super().__getattr__(name)

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, *args: Any, **kwargs: Any
    ) -> Any:
        """Distributed checkpoints ask each module so for the keys that need a wrapper's prefix."""
        if recurse:
            return super().named_buffers(prefix, recurse, *args, **kwargs)
        return iter(
            [(f"{prefix}.{k}".removeprefix("."), t) for k, t in self.saved_entries().items()]
        )

    def buffers(self, recurse: bool = True) -> Any:
        return super().buffers() if recurse else iter(())


def own_parameters(module: nn.Module) -> dict[str, Tensor | None]:
    """Unlike an assignment to the module, this dict takes a tensor that is no `nn.Parameter`."""
    parameters: dict[str, Tensor | None] = vars(module)["_parameters"]
    return parameters
