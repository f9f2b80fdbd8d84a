"""What the flag stores. It stands beside the modules, so no copy or checkpoint of them has it."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Iterable

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.utils.weak import WeakIdKeyDictionary

from accessmix import torch_private
from accessmix.core.dispatch import not_a_tensor
from accessmix.core.keep import KeepOptions, keep
from accessmix.core.log import KeptTensor
from accessmix.core.sites.tree import Tree
from accessmix.core.state import all_logs, here
from accessmix.engines import pipelines
from accessmix.engines.execution_mode import (
    ORDINARY,
    check_when_run,
    current_mode,
    may_act,
    traced_from_outside,
)
from accessmix.engines.graphs import is_exporting, raise_when_run
from accessmix.errors import AccessError, warn
from accessmix.mixin import config

WARN_AT_LENGTH = 1000


class _Registration(KeptTensor):
    has_warned = False
    layer_id = 0

    def __init__(self, layer: object, name: str) -> None:
        self.layer = layer
        self.name = name

    @property
    def site(self) -> str:
        return self.name

    @property
    def owner(self) -> Hashable:
        return (self.layer_id or id(self.layer), self.name)

    def deliver(self, log: object, is_repeat: bool) -> None:
        # The registry must not keep a layer alive, or its entries would never be freed.
        layer, self.layer, self.layer_id = self.layer, None, id(self.layer)
        if is_repeat:
            return
        entries = _entries.get(id(layer))
        if entries is None:
            entries = _entries[id(layer)] = {}
            weakref.finalize(layer, _entries.pop, id(layer), None)
        records = entries.setdefault(self.name, [])
        records.append(self)
        if len(records) >= WARN_AT_LENGTH and not _Registration.has_warned:
            _Registration.has_warned = True
            warn(
                f"The registry of a {type(layer).__name__} keeps growing: it holds {len(records)} "
                f"tensors under {self.name!r}. Call AccessMixin.reset_registry(model) each step."
            )


Entries = dict[str, list[_Registration]]

_entries: dict[int, Entries] = {}  # By the id of the layer that registered them.
_teachers = WeakIdKeyDictionary()  # For each student, its teachers, held weakly and by their ids.


def reset_together(student: nn.Module, teacher: nn.Module | None) -> None:
    """Have a reset of `student` reach `teacher`, which registers in its passes from outside it."""
    if teacher is not None:
        _teachers.setdefault(Tree(student).root, WeakIdKeyDictionary())[teacher] = None


def store(layer: object, name: str, tensor: Tensor) -> None:
    """Store `tensor` if the layer's flag or the default flag is on."""
    state = here.state
    guid, enabled = config.guid_of(layer), state.flags.enabled
    if state.paused or not (enabled.get(config.DEFAULT_GUID) or enabled.get(guid)):
        return
    traced = is_dynamo_compiling()
    if not isinstance(tensor, Tensor):
        raise_when_run(not_a_tensor(f"{type(layer).__name__}/{name}", tensor).args[0])
        return
    options = config.get_options(state.flags.configs.get(guid))
    if traced:
        if is_exporting():
            raise traced_from_outside(name, "torch.export")
    elif torch_private.is_replica(layer):
        raise AccessError(
            f"{name!r} was registered in a replica of nn.DataParallel, which is thrown away after "
            "the pass. Use DistributedDataParallel."
        )
    elif current_mode() is not ORDINARY and not may_act(
        name, ORDINARY, state, keeps_graph=not options.detach, must_recompute=False
    ):
        return
    if traced:
        if not options.detach:
            check_when_run(ORDINARY)
        torch_private.with_side_effects(_write, layer, name, tensor, options)
    else:
        _write(layer, name, tensor, options)


def _write(layer: object, name: str, tensor: Tensor, options: KeepOptions) -> None:
    record = _Registration(layer, name)
    keep(record, tensor, options)
    here.state.log.write(record)


def _forget(positions: range) -> None:
    """Drop a pipeline's made-up tensors. They were stored, as a loss function may read them."""
    for entries in list(_entries.values()):
        for name, records in list(entries.items()):
            records[:] = [record for record in records if record.position not in positions]
            if not records:
                del entries[name]


pipelines.after_inference.append(_forget)


def _layers(root: object) -> Iterable[tuple[str, object]]:
    return Tree(root).modules().values() if isinstance(root, nn.Module) else [("", root)]


def _entries_under(root: object) -> list[tuple[str, Entries]]:
    for log in all_logs():
        log.drain()
    found = [(path, _entries.get(id(layer))) for path, layer in _layers(root)]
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
    log = here.state.log
    return {
        path: {
            name: [record.read(f"{path}/{name}") for record in log.visible(records)]
            for name, records in entries.items()
        }
        for path, entries in _entries_under(root)
    }


@torch_private.eager_only
def reset(root: object, key: str | None) -> None:
    students = [layer for _, layer in _layers(root) if layer in _teachers] if _teachers else []
    roots = [root, *(teacher for student in students for teacher in _teachers[student])]
    everything = [entries for each in roots for _, entries in _entries_under(each)]
    if key is not None and not any(key in entries for entries in everything):
        known = sorted({name for entries in everything for name in entries})
        raise KeyError(f"No module has registered {key!r}. The registered names are {known}.")
    for entries in everything:
        if key is None:
            entries.clear()
        else:
            entries.pop(key, None)
    _Registration.has_warned = False
    bare = Tree(root).root if isinstance(root, nn.Module) else root
    config.set_enabled(False, config.guid_of(bare))
