"""`dump_batches`: run a whole DataLoader through a model, and dump it."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from accessmix.capture.reducing import Reduce, Reducer
from accessmix.core.log import Stop
from accessmix.core.matching import Match
from accessmix.core.route_set import RouteSet
from accessmix.core.sites import nested
from accessmix.core.sites.selectors import Selector, Sites, with_config_sites
from accessmix.core.sites.tree import bare_model
from accessmix.core.stopping import Stopper
from accessmix.dump.files.folder import Opening, as_path, check_metadata
from accessmix.dump.files.manifest import Progress
from accessmix.dump.files.shard import SiteTensor
from accessmix.dump.files.values import check_dtype
from accessmix.dump.files.writer import Writer, rank_and_ranks
from accessmix.dump.reading.load import Dump, load_ranks
from accessmix.dump.writing import resuming
from accessmix.dump.writing.scope import Dumping
from accessmix.dump.writing.taps import CopyRecord
from accessmix.dump.writing.tokens import BatchKeys, Key, Mask, TokenRows
from accessmix.errors import AccessError, check_flag, listed
from accessmix.model.positions import says_time_first
from accessmix.model.probing import device_of, keeping_modes


class BatchDumping(Dumping):
    def __init__(
        self,
        model: nn.Module,
        folder: Path,
        selectors: list[Selector],
        reducer: Reducer,
        dtype: torch.dtype | None,
        opening: Opening,
        strict: bool,
        stop: bool,
        rows: TokenRows | None,
    ) -> None:
        super().__init__(model, folder, selectors, reducer, dtype, opening, strict)
        self._stops = stop
        self._stopper: Stopper | None = None
        self._has_run = False
        self._rows = rows
        self.progress = Progress() if opening.resumed is None else opening.resumed.progress

    def _add_taps(self, routes: RouteSet) -> list[Match]:
        matches = super()._add_taps(routes)
        if self._rows is not None:
            self._rows.watch(routes, matches)
        self._stopper = Stopper(routes, matches) if self._stops else None
        return matches

    def run_batch(
        self, forward: Callable[[], object], kept: list[SiteTensor], progress: Progress
    ) -> None:
        """Keep all the passes that `forward` makes, or none. An exception has to end the scope."""
        assert self._writer is not None
        self._has_run = True
        self._passes.begin_batch()
        try:
            forward()
        except Stop as signal:
            if self._stopper is None or signal is not self._stopper.stop:
                raise
            signal.__traceback__ = None  # Its frames hold the activations.
        self._drain()
        if self._stopper is not None:
            self._stopper.start_again()
        self.progress = progress
        add = self._writer.add_tensor
        self._passes.end_batch([functools.partial(add, record=record) for record in kept])

    def _commit(self, records: int) -> None:
        assert self._writer is not None
        self._writer.commit(records, self.progress)

    def _on_value(self, record: CopyRecord) -> None:
        if self._rows is not None:
            self._rows.check_tokens(record)
        if self._stopper is None:
            super()._on_value(record)
        elif not self._stopper.is_done:  # A pass that can't be cut short runs on, and adds nothing.
            super()._on_value(record)
            self._stopper.on_record(record)

    def _changes_tensors(self) -> bool:
        return self._rows is not None or super()._changes_tensors()

    def _to_store(self, name: str, tensor: Tensor, record: CopyRecord) -> Tensor:
        # Padding goes first, as it may hold anything, even what the dtype can't.
        if self._rows is not None:
            tensor = self._rows.rows(name, tensor, record)
        return super()._to_store(name, tensor, record)

    def _check(self, routes: RouteSet, required: list[Match]) -> None:
        if not self._was_done():
            super()._check(routes, required)

    def _lacks_sites(self) -> bool:
        return not self._was_done() and super()._lacks_sites()

    def _was_done(self) -> bool:
        """Whether this is a resume that has found nothing left to do."""
        return bool(self.progress.batches) and not self._has_run

    def _finish(self) -> None:
        if self._stopper is not None:
            self._stopper.cancel()
        super()._finish()


class Rehearsal(BatchDumping):
    """A dump of batches that keeps in memory what it would write."""

    def _new_writer(self) -> Writer:
        self.records: list[SiteTensor] = []
        return cast(Writer, _InMemory(self.records))


class _InMemory:
    def __init__(self, records: list[SiteTensor]) -> None:
        self._records = records

    def add(self, position: int, nbytes: int, read: Callable[[], SiteTensor]) -> None:
        self.add_tensor(position, read())

    def add_tensor(self, position: int, record: SiteTensor) -> None:
        self._records[position:] = [record]

    def commit(self, records: int, progress: Progress) -> None:
        del self._records[records:]

    def flush(self, state: str) -> None:
        pass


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


_MASK_NAMES = ("attention_mask", "attn_mask", "padding_mask")


def hugging_face_model(root: nn.Module) -> Any:
    """The outermost Hugging Face model, which may be in a wrapper such as PEFT's, or None."""
    return next(filter(_is_hugging_face, root.modules()), None)


def _is_hugging_face(module: nn.Module) -> bool:
    return any(cls.__name__ == "PreTrainedModel" for cls in type(module).__mro__)


def _parameters(module: nn.Module) -> tuple[list[str], bool]:
    """The names that a module's `forward` has, and whether it takes any other too."""
    try:
        parameters = inspect.signature(module.forward).parameters
    except (TypeError, ValueError):  # A forward may have no signature.
        return [], True
    return list(parameters), any(each.kind is each.VAR_KEYWORD for each in parameters.values())


def default_forward(model: nn.Module, keys: BatchKeys) -> Callable[[nn.Module, Any], object]:
    """The call of the model on a batch. It omits only masks and kept keys that change no value."""
    root = bare_model(model)
    names, takes_any = _parameters(root)
    unknown = [] if takes_any else [key for key in keys.keys if key not in names]
    if takes_any and (inner := hugging_face_model(root)) is not None:
        names += _parameters(inner)[0]
    masks = [name for name in dict.fromkeys(names) if name.endswith(_MASK_NAMES)]
    masks += [name for name in names if name == "mask"]
    is_hugging_face = _is_hugging_face(root)

    def is_passed(key: Key, value: object) -> bool:
        # Hugging Face's collators call a probe's classes `labels`, which a language model would
        # take for tokens. Its models use such labels for their loss alone.
        if key == "labels" and key in keys.keys and is_hugging_face:
            return getattr(value, "ndim", 1) > 1
        return key not in unknown

    def forward(model: nn.Module, batch: Any) -> object:
        if masks and (lost := _lost_mask(batch, keys, masks)) is not None:
            raise AccessError(
                f"batch[{lost!r}] looks like a mask, but the model wouldn't get it as "
                f"{listed(masks)}, and so would attend to the padding. Have the loader give dicts "
                "with the model's own names, or call the model yourself with forward=lambda "
                "model, batch: model(...)."
            )
        if isinstance(batch, Mapping):
            return model(**{key: value for key, value in batch.items() if is_passed(key, value)})
        return model(batch[0] if type(batch) in (tuple, list) else batch)

    return forward


def _lost_mask(batch: Any, keys: BatchKeys, masks: list[str]) -> Key | None:
    """Where the batch holds a padding mask that none of the parameters `masks` would get."""
    suspects: list[Any] = []
    if isinstance(batch, Mapping):
        if keys.mask in keys.keys and not any(name in batch for name in masks):
            suspects = [keys.mask]
    elif type(batch) in (tuple, list):
        shape = getattr(batch[0], "shape", None)
        suspects = [
            n
            for n in range(1, len(batch))
            if keys.mask in (n, n - len(batch)) or getattr(batch[n], "shape", ()) == shape
        ]
    return next((key for key in suspects if _marks_padding(batch[key])), None)


def _marks_padding(value: object) -> bool:
    if not isinstance(value, Tensor) or value.ndim != 2:
        return False
    return bool((value == 0).any() and ((value == 0) | (value == 1)).all())
