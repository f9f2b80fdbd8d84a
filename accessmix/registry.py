"""What the flag stores. It stands beside the modules, so no copy or checkpoint of them has it."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from accessmix import config
from accessmix.core import torch_private
from accessmix.core.circumstances import ORDINARY, admit, circumstances, traced_from_outside
from accessmix.core.compile import is_exporting, refuse
from accessmix.core.dispatch import not_a_tensor
from accessmix.core.state import Log, Record, all_logs, here
from accessmix.core.taps import keep
from accessmix.core.tree import Tree
from accessmix.errors import AccessError

WARN_AT_LENGTH = 1000

Entries = dict[str, list[Record]]


class _Registry:
    def __init__(self) -> None:
        self.entries: dict[int, Entries] = {}  # By the id of the object that registered them.
        self.warned = False

    def describe(self, record: Record) -> str:
        return record.key

    def receive(self, record: Record, log: Log) -> None:
        owner, record.extra = record.extra, None
        if log.replaying:
            return
        entries = self.entries.get(id(owner))
        if entries is None:
            entries = self.entries[id(owner)] = {}
            weakref.finalize(owner, self.entries.pop, id(owner), None)
        records = entries.setdefault(record.key, [])
        records.append(record)
        if len(records) >= WARN_AT_LENGTH and not self.warned:
            self.warned = True
            warnings.warn(
                f"The registry of a {type(owner).__name__} keeps growing: it holds {len(records)} "
                f"tensors under {record.key!r}. Call AccessMixin.reset_registry(model) each step.",
                stacklevel=2,
            )


_registry = _Registry()


def store(owner: object, name: str, tensor: Tensor) -> None:
    """Store `tensor` if the owner's flag or the default flag is on."""
    state = here.state
    guid, enabled = config.guid_of(owner), state.switches.enabled
    if state.paused or not (enabled.get(config.DEFAULT_GUID) or enabled.get(guid)):
        return
    traced = is_dynamo_compiling()
    if not isinstance(tensor, Tensor):
        refuse(not_a_tensor(f"{type(owner).__name__}/{name}", tensor).args[0])
        return
    detach, to_cpu, copy = config.get_options(state.switches.configs.get(guid))
    if traced:
        if is_exporting():
            raise traced_from_outside(name, "torch.export")
    elif torch_private.is_replica(owner):
        raise AccessError(
            f"{name!r} was registered in a replica of nn.DataParallel, which is thrown away after "
            "the pass. Use DistributedDataParallel."
        )
    elif circumstances() != ORDINARY and not admit(name, ORDINARY, state, not detach, False):
        return
    record = keep(_registry, name, tensor, detach, to_cpu, copy)
    record.extra = owner
    if traced:
        torch_private.with_side_effects(state.log.write, record)
    else:
        state.log.write(record)


def _entries_under(root: object) -> list[tuple[str, Entries]]:
    for log in all_logs():
        log.drain()
    owners: Iterable[tuple[str, object]] = [("", root)]
    if isinstance(root, nn.Module):
        owners = Tree(root).modules().values()
    found = [(path, _registry.entries.get(id(owner))) for path, owner in owners]
    return [(path, entries) for path, entries in found if entries]


@torch_private.eager_only
def collect(root: object) -> dict[str, dict[str, list[Tensor]]]:
    if config.is_enabled(None) and isinstance(root, nn.Module):
        for path, module in root.named_modules():
            if isinstance(module, torch.jit.ScriptModule) and hasattr(
                module, "register_accessible_tensor"
            ):
                raise AccessError(
                    f"{path!r} is scripted, and scripted code registers nothing. "
                    "Use the module before it is scripted."
                )
    return {
        path: {
            name: [r.read(f"{path}/{name}") for r in records] for name, records in entries.items()
        }
        for path, entries in _entries_under(root)
    }


@torch_private.eager_only
def reset(root: object, key: str | None) -> None:
    everything = [entries for _, entries in _entries_under(root)]
    if key is not None and not any(key in entries for entries in everything):
        known = sorted({name for entries in everything for name in entries})
        raise KeyError(f"No module has registered {key!r}. The registered names are {known}.")
    for entries in everything:
        if key is None:
            entries.clear()
        else:
            entries.pop(key, None)
    _registry.warned = False
    bare = Tree(root).root if isinstance(root, nn.Module) else root
    config.set_enabled(False, config.guid_of(bare))
