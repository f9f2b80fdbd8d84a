"""`DumpedTeacher`: a teacher that `dump_teacher` has stored, and that is read in each pass."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from accessmix import torch_private
from accessmix.capture.recording import Recording
from accessmix.core.sites.selectors import Selector
from accessmix.dump.reading.load import load
from accessmix.errors import AccessError, listed
from accessmix.losses.chunks import LazyLogits
from accessmix.model.positions import MASK
from accessmix.model.stored_way import replay_stored
from accessmix.model.towers import PACKED_MASK
from accessmix.training.teachers import dump_format
from accessmix.training.teachers.arguments import Arguments
from accessmix.training.teachers.documents import documents_in
from accessmix.training.teachers.teacher import Teacher
from accessmix.training.terms.term import Batch


class _StoredHead(nn.Module):
    """The way from the last hidden state to the logits. It follows the student's `.to()`."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        super().__init__()
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)


class _StoredSites(Recording):
    """Matches selectors against the sites of a dump."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = {name: [None] for name in names}

    def _sites(self) -> Mapping[str, Sequence[object]]:
        return self._names


class _Index:
    """Where each document's rows begin. It takes 32 bytes for each, and a binary search."""

    def __init__(self, keys: Tensor) -> None:
        starts = keys[:, 2].cumsum(0) - keys[:, 2]
        self._hashes, order = keys[:, 0].sort(stable=True)
        self._rest = torch.cat([keys[:, 1:], starts[:, None]], 1)[order]

    def starts(self, keys: Tensor) -> Tensor:
        """For each key, the number of the first row, or -1 if there is no such document."""
        places = torch.searchsorted(self._hashes, keys[:, 0].contiguous())
        places = places.clamp(max=len(self._hashes) - 1)
        rest = self._rest[places]
        is_found = (self._hashes[places] == keys[:, 0]) & (rest[:, :2] == keys[:, 1:]).all(1)
        return torch.where(is_found, rest[:, 2], -1)


class DumpedTeacher:
    """It has the methods of a `LiveTeacher`."""

    is_student = False
    average = None

    def __init__(self, options: Teacher) -> None:
        assert options.dump is not None
        self.options, self._folder = options, Path(options.dump)
        self._description, tensors = dump_format.read_description(self._folder)
        self.model = _StoredHead(tensors)
        dump = load(self._folder / dump_format.DOCUMENTS)
        self._index = _Index(torch.cat(dump.calls(_site_of(dump_format.KEYS))))
        sites = self._description.sites
        self._rows = {
            site: (dump_format.rows_name(n), flat) for n, (site, flat) in enumerate(sites)
        }
        names = [name for name, _ in self._rows.values()]
        names += [dump_format.LOGITS] if self._description.classes else []
        self._readers = {name: dump._reader_of(_site_of(name)) for name in names}
        self._selected: list[list[str]] = []

    def add_selector(self, selector: Selector, with_gaps: bool, optional: bool) -> int:
        known = self._description.selectors
        try:
            sites = known.get(selector.text) or _StoredSites(self._rows)._select(selector.text)
        except AccessError:
            raise AccessError(
                f"The teacher in {str(self._folder)!r} has no site {selector.text!r}. It was "
                f"dumped with {listed(known, most=12)}."
            ) from None
        self._selected.append(sites)
        return len(self._selected) - 1

    def modules_at(self, selector: Selector) -> list[nn.Module]:
        return []

    def paths_of_head(self, selector: Selector) -> NoReturn:
        raise AccessError("a teacher's dump has no modules to run. Use a live teacher.")

    def read_model(self, may_wait: bool) -> None:
        pass

    @torch_private.eager_only
    def run(
        self, arguments: Arguments, given: Batch, chosen: tuple[int, ...], stop: bool
    ) -> dict[int, dict[str, list[Any]]]:
        named = dict(zip(("input_ids", MASK), arguments.args, strict=False)) | arguments.kwargs
        named |= {f"argument {n}": each for n, each in enumerate(arguments.args) if n > 1}
        documents = documents_in(named, given.get(PACKED_MASK))
        keys = documents.keys()
        starts = self._index.starts(keys)
        for tokens in [documents.tokens[int(each)] for each in (starts < 0).nonzero()[:1]]:
            raise AccessError(
                f"The teacher in {str(self._folder)!r} lacks a document of {len(tokens)} tokens "
                f"that starts with {tokens[:8].tolist()}. Dump the data as it is trained on, with "
                "the same tokenizer, truncation and end tokens, and the evaluation's data too."
            )
        runs = list(zip(starts.tolist(), (starts + keys[:, 2]).tolist(), strict=True))
        sites = {site for position in chosen for site in self._selected[position]}
        values = {site: self._read(site, runs, documents.places) for site in sites}
        return {p: {site: [values[site]] for site in self._selected[p]} for p in chosen}

    def _read(self, site: str, runs: list[tuple[int, int]], places: Tensor) -> Any:
        name, is_flat = self._rows.get(site, (dump_format.LOGITS, False))
        reader, count = self._readers[name], sum(end - start for start, end in runs)
        data = torch.empty(count, reader.row_bytes, dtype=torch.uint8, device="cpu")
        reader.read(runs, data)
        rows = data.view(reader.dtype).view(count, *reader.row_shape).to(places.device)
        laid = rows.new_zeros(*places.shape, *reader.row_shape)
        laid[places] = rows
        if name == dump_format.LOGITS:
            return self._logits(laid)
        return laid.flatten(0, 1) if is_flat else laid

    def _logits(self, rows: Tensor) -> LazyLogits:
        *_, classes, top_k, temperature, steps = self._description
        if top_k is not None:
            return LazyLogits(
                rows,
                classes,
                finish=lambda each: dump_format.unpacked(each, classes, temperature),
                needs_chunks=True,
                refusal=f"The teacher's dump holds only its top {top_k} classes, which "
                f"SoftTargets({temperature:g}, top_k={top_k}) alone can read, with no fn.",
            )
        head = self.model.to(rows.device)
        weight, bias = head.get_buffer("weight"), getattr(head, "bias", None)
        finish = functools.partial(replay_stored, steps, head) if len(steps) > 1 else None
        return LazyLogits(rows.to(weight.dtype), classes, weight, bias, finish=finish)


def _site_of(name: str) -> str:
    return f":output.{name}"
