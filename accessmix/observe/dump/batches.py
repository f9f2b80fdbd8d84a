"""`dump_batches`: dump a whole DataLoader."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from accessmix.core.sites import nested
from accessmix.core.sites.selectors import Sites
from accessmix.core.sites.tree import bare_model
from accessmix.dump_files.folder import Opening, as_path
from accessmix.dump_files.metadata import check_metadata
from accessmix.dump_files.part_writer import rank_and_ranks
from accessmix.dump_files.shard import SiteTensor
from accessmix.dump_files.values import check_dtype
from accessmix.errors import AccessError, check_flag
from accessmix.model.axes import says_time_first
from accessmix.observe.common import device_of, with_config_sites
from accessmix.observe.dump import resuming
from accessmix.observe.dump.batch_scope import BatchDumping, Rehearsal
from accessmix.observe.dump.forward import default_forward, hugging_face_model
from accessmix.observe.dump.load import Dump, load_ranks
from accessmix.observe.dump.token_rows import TokenRows
from accessmix.observe.dump.tokens import BatchKeys, Key, Mask
from accessmix.reducing import Reduce, Reducer
from accessmix.untouched import keeping_modes


def dump_batches(
    model: nn.Module,
    batches: Iterable[Any],
    folder: str | os.PathLike[str],
    *sites: Sites,
    forward: Callable[[nn.Module, Any], object] | None = None,
    mask: Mask | None = None,
    keep: Key | Iterable[Key] | None = None,
    reduce: Reduce | None = None,
    dtype: torch.dtype | str | None = None,
    metadata: Mapping[str, Any] | None = None,
    stop: bool = False,
    resume: bool = False,
    append: bool = False,
    strict: bool = True,
    progress: bool = True,
    **more: Any,
) -> Dump:
    """Run a DataLoader through the model, in eval mode with no gradients, and load the dump.

    Each batch is moved to the model's device. A dict is passed as keyword arguments, of a tuple or
    list the first item, and anything else as it is. Under `torch.distributed`, the result holds
    this rank's calls, because the other ranks may not have finished.

    Args:
        forward: Called as `forward(model, batch)`, in place of the model.
        mask: A key of the batch, or a function of it, that is not 0 at the real tokens. Every site
            and every kept key is then stored with one row for each of those.
        keep: Keys of the batch to store too. The key `label` reads as `:batch.label`.
        stop: End each batch's forward pass once every site has fired.
        resume: Skip the batches that the folder holds. They and the settings must be the same,
            and the last of them, which is run again, must give the values that it gave.
        progress: Show a progress bar, if rich is installed.
        reduce, dtype, metadata, append, strict: As for `dump`.
    """
    for name, flag in {"stop": stop, "resume": resume, "append": append, "strict": strict}.items():
        check_flag(flag, name)
    if resume and append:
        raise AccessError(
            "resume=True skips the batches that the folder holds, and append=True adds all of "
            "them. Pass one; resume=True also goes on with an append that was cut short."
        )
    path, dtype, device = as_path(folder), check_dtype(dtype), device_of(model)
    config = getattr(hugging_face_model(bare_model(model)), "config", None)
    keys = BatchKeys(
        mask, keep, getattr(config, "is_encoder_decoder", False), says_time_first(model)
    )
    reducer = Reducer(model, reduce)
    selectors = reducer.selectors(with_config_sites(dump_batches, sites, more))
    settings = {
        "sites": sorted({selector.text for selector in selectors}),
        "mask": None if callable(keys.mask) else keys.mask,
        "keep": sorted(map(str, keys.keep)),
        "dtype": dtype and str(dtype).removeprefix("torch."),
        "stop": stop,
    }
    notes = check_metadata(metadata)
    rows = None if mask is None else TokenRows(model, keys)
    arguments = (model, path, selectors, reducer, dtype)
    run = forward or default_forward(model, keys)

    def run_batch(scope: BatchDumping, batch: Any) -> None:
        done, real_tokens = resuming.after(scope.progress, batch), keys.real_tokens(batch)
        kept = keys.kept(batch, real_tokens)
        # Weights on the meta device are loaded when they are called; a batch would be lost.
        moved = batch if device.type == "meta" else _to_device(batch, device)
        if rows is not None and real_tokens is not None:
            rows.begin_batch(moved, real_tokens)
        scope.run_batch(functools.partial(run, model, moved), kept, done)

    def records_of(batch: Any) -> list[SiteTensor]:
        with Rehearsal(*arguments, Opening(False, {}), False, stop, rows) as rehearsal:
            run_batch(rehearsal, batch)
        return rehearsal.records

    with keeping_modes(model), torch.no_grad(), _counted(batches, progress) as remaining:
        model.eval()
        resumed = resuming.resume(path, settings, remaining, keys, records_of) if resume else None
        opening = Opening(append, notes, settings, resumed)
        with BatchDumping(*arguments, opening, strict, stop, rows) as scope:
            for batch in remaining:
                run_batch(scope, batch)
    rank, ranks = rank_and_ranks()
    return load_ranks(path, rank if ranks > 1 else None, partial=False, peers_are_done=False)


@contextlib.contextmanager
def _counted(batches: Iterable[Any], shows_bar: bool) -> Iterator[Iterator[Any]]:
    if not shows_bar or importlib.util.find_spec("rich") is None:
        yield iter(batches)
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True)) as bar:
        yield iter(bar.track(batches, description="Dumping"))


def _to_device(batch: Any, device: torch.device) -> Any:
    for leaf in nested.leaves(batch):
        if leaf.tensor.device != device:
            batch = nested.replace(batch, leaf.address, leaf.tensor.to(device))
    return batch
