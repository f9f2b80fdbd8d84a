"""`dump_teacher`: store a teacher's sites for each document, so that it needn't run in training."""

from __future__ import annotations

import collections
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from accessmix.core.module_call import signature_of
from accessmix.core.sites.selectors import Selector, Sites, parse_required
from accessmix.core.sites.tree import bare_model
from accessmix.dump.files.folder import as_path
from accessmix.dump.files.writer import rank_and_ranks
from accessmix.dump.writing.batches import dump_batches
from accessmix.engines import sharding
from accessmix.engines.data_parallel import is_distributed
from accessmix.engines.tensors import elements
from accessmix.errors import AccessError, check_count
from accessmix.losses import chunks
from accessmix.losses.chunks import LazyLogits
from accessmix.losses.distillation import TopClasses, check_temperature
from accessmix.model import adapters, logits
from accessmix.model.logit_sites import ServedLogits
from accessmix.model.positions import MASK
from accessmix.model.probing import device_of
from accessmix.model.stored_way import stored_steps
from accessmix.model.survey import module_at
from accessmix.training.teachers import dump_format
from accessmix.training.teachers.arguments import Arguments
from accessmix.training.teachers.documents import Documents, documents_in
from accessmix.training.teachers.dump_format import Description
from accessmix.training.teachers.live import LiveTeacher
from accessmix.training.teachers.teacher import Teacher


def dump_teacher(
    model: nn.Module,
    loader: Iterable[Mapping[str, Any]],
    folder: str | os.PathLike[str],
    *sites: Sites,
    top_k: int | None = None,
    temperature: float = 1.0,
    classes: int | None = None,
    progress: bool = True,
) -> Teacher:
    """Store the sites of `model` for each document of `loader`, and return `Teacher(dump=folder)`.

    The batches are dicts with `input_ids`, padded or packed. Without `sites`, it stores the logits.
    A second call goes on where the first has ended. Under torch.distributed, all ranks call it,
    each with its share of the data.

    Args:
        top_k: Store only the likeliest classes of each token, in 6 bytes each. Without it, the
            logits are stored exactly, as the last hidden state and the way from it.
        temperature: The one at which `SoftTargets` is going to read the top classes.
        classes: Choose the top classes among the first n, as `SoftTargets(classes=n)` does.
        progress: Show a progress bar, if rich is installed.
    """
    top_k = None if top_k is None else check_count(top_k, "top_k", least=1)
    classes = None if classes is None else check_count(classes, "classes", least=2)
    temperature, path = check_temperature(temperature), as_path(folder)
    if top_k is None and (temperature != 1 or classes is not None):
        raise AccessError(
            "temperature and classes are for top_k. Without it, the dump serves any of them."
        )
    rows = _Rows(model, parse_required(sites or ""), top_k, temperature, classes)
    with torch.no_grad():
        description, tensors = rows.described()
    if (path / dump_format.DESCRIPTION).exists():
        _refuse_another(path, description, tensors)
    elif rank_and_ranks()[0] == 0:
        dump_format.write_description(path, description, tensors)
    dump_batches(
        rows,
        loader,
        path / dump_format.DOCUMENTS,
        ":output.*",
        forward=lambda module, batch: module(batch),
        resume=True,
        progress=progress,
    )
    if is_distributed():  # Each rank is going to read what the others have written.
        torch.distributed.barrier()
    return Teacher(dump=path)


def _refuse_another(folder: Path, description: Description, tensors: dict[str, Tensor]) -> None:
    stored, stored_tensors = dump_format.read_description(folder)
    fields = json.loads(json.dumps(description._asdict()))
    changed = [name for name, value in stored._asdict().items() if fields[name] != value]
    if tensors.keys() != stored_tensors.keys() or not all(
        each.dtype == stored_tensors[key].dtype and torch.equal(each, stored_tensors[key])
        for key, each in tensors.items()
    ):
        changed.append("output layer")
    if changed:
        raise AccessError(
            f"{str(folder)!r} holds a teacher that differs in its {' and '.join(changed)}. Resume "
            "it with the same model and arguments, or choose another folder."
        )


class _Rows(nn.Module):
    """Makes the rows to store of a batch: each site's for each token, and each document's key."""

    def __init__(
        self,
        model: nn.Module,
        selectors: list[Selector],
        top_k: int | None,
        temperature: float,
        classes: int | None,
    ) -> None:
        super().__init__()
        self.model = model
        if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
            raise AccessError(
                "An encoder-decoder has two texts, so it can't be dumped by document."
            )
        self._teacher = LiveTeacher(Teacher(model), student=nn.Identity())
        self._selectors = selectors
        self._positions = tuple(self._teacher.add_selector(s, False, False) for s in selectors)
        self._teacher.read_model(may_wait=False)
        self._top_k, self._temperature, self._classes = top_k, temperature, classes
        base = model.get_base_model() if adapters.is_peft_model(model) else model  # type: ignore[operator]
        self._takes = signature_of(bare_model(base)).named
        self._sites: list[tuple[str, bool]] = []

    def _run(self, documents: list[Tensor]) -> tuple[dict[int, dict[str, list[Any]]], Tensor]:
        """Padding comes last, so that each document has the positions that it has alone."""
        device = device_of(self.model)
        ids = pad_sequence(documents, batch_first=True).to(device)
        real = pad_sequence([torch.ones_like(each) for each in documents], batch_first=True).to(
            device
        )
        extras: dict[str, object] = {
            name: value
            for name, value in ((MASK, real), ("use_cache", False))
            if name in self._takes
        }
        arguments = Arguments((ids,), extras)
        return self._teacher.run(arguments, {}, self._positions, stop=False), real != 0

    def described(self) -> tuple[Description, dict[str, Tensor]]:
        """What the rows are, as a pass on a few tokens shows."""
        tokens = logits.few_tokens(self.model, 3, 7).cpu()
        found, real = self._run([tokens[0], tokens[1, :5], tokens[2, :6]])
        selectors, sites, classes = dict[str, list[str]](), dict[str, bool](), 0
        steps, tensors = list[Any](), dict[str, Tensor]()
        for selector, position in zip(self._selectors, self._positions, strict=True):
            if (served := self._teacher.logit_sites.served.get(position)) is not None:
                names = (
                    "",
                    ":output.logits",
                    ".".join(served.model.way.layer or ()),
                    selector.text,
                )
                selectors |= {name: [dump_format.LOGITS] for name in names}
                classes = self._check_classes(served.model.way.classes)
                if self._top_k is None:
                    steps, tensors = self._way_of(served, found[position][served.site][0])
                continue
            selectors[selector.text] = list(found[position])
            sites |= {site: _is_flat(site, calls, real) for site, calls in found[position].items()}
        if self._top_k is not None and not classes:
            raise AccessError(
                "top_k is for the logits of a language model of transformers, and no site is those."
            )
        self._sites = list(sites.items())
        return Description(
            self._sites, selectors, classes, self._top_k, self._temperature, steps
        ), tensors

    def _check_classes(self, classes: int) -> int:
        count = self._classes or classes
        if count > classes or (self._top_k or 0) >= count:
            raise AccessError(
                f"The model has {classes} classes. Lower classes to that, and top_k below it."
            )
        return count

    def _way_of(
        self, served: ServedLogits, lazy: LazyLogits
    ) -> tuple[list[Any], dict[str, Tensor]]:
        try:
            steps, tensors = stored_steps(
                served.model.way.after_layer, module_at(self.model, served.model.path)
            )
            weight, bias = _as_linear(lazy)
        except AccessError as error:
            raise AccessError(
                f"This model can't be dumped exactly, as {error}. Pass top_k."
            ) from None
        tensors |= {"weight": weight} | ({} if bias is None else {"bias": bias})
        return steps, {
            name: elements(sharding.filled(each)).to(
                "cpu", memory_format=torch.contiguous_format, copy=True
            )
            for name, each in tensors.items()
        }

    def forward(self, batch: Any) -> dict[str, Tensor]:
        if not isinstance(batch, Mapping):
            raise AccessError(
                f"dump_teacher needs dicts with input_ids, not a {type(batch).__name__}."
            )
        # Any other key of the batch is one that the model wouldn't be given.
        named = {
            k: v
            for k, v in batch.items()
            if k in ("input_ids", MASK, "position_ids", "cu_seq_lens_q", *self._takes)
        }
        documents = documents_in(named)
        ordered = sorted(documents.tokens, key=len)
        rows: dict[str, list[Tensor]] = collections.defaultdict(list)
        for group in _groups(ordered, most_tokens=documents.places.numel()):
            found, real = self._run(group)
            values = {site: calls[0] for sites in found.values() for site, calls in sites.items()}
            for number, (site, is_flat) in enumerate(self._sites):
                value = values[site].unflatten(0, real.shape) if is_flat else values[site]
                rows[dump_format.rows_name(number)].append(value[real.to(value.device)])
            for lazy in [each for each in values.values() if isinstance(each, LazyLogits)][:1]:
                rows[dump_format.LOGITS].append(self._rows_of(lazy, real.to(lazy.device)))
        keys = Documents(ordered, documents.places).keys()
        return {dump_format.KEYS: keys, **{name: torch.cat(each) for name, each in rows.items()}}

    def _rows_of(self, lazy: LazyLogits, real: Tensor) -> Tensor:
        hidden, parts = lazy.hidden[real], []
        if self._top_k is None:
            return hidden
        classes = self._classes or lazy.classes
        for chunk in hidden.split(chunks.chunk_rows(lazy.classes, hidden.shape[-1], hidden.device)):
            of_chunk = lazy.finished_rows(lazy.projected_rows(chunk))[:, :classes]
            top = TopClasses.of(of_chunk, self._top_k, self._temperature)
            parts.append(dump_format.packed(top, classes))
        return torch.cat(parts)


def _groups(ordered: list[Tensor], most_tokens: int) -> Iterator[list[Tensor]]:
    """Documents of rising lengths, in groups that are no larger when padded than their batch."""
    start = 0
    for end in range(1, len(ordered) + 1):
        if end == len(ordered) or (end + 1 - start) * len(ordered[end]) > most_tokens:
            yield ordered[start:end]
            start = end


def _is_flat(site: str, calls: list[Tensor], real: Tensor) -> bool:
    """Whether a site has `[batch * time, ...]`. It has to have that, or `[batch, time, ...]`."""
    shape = calls[0].shape
    is_flat = shape[:1] == (real.numel(),)
    is_by_token = (is_flat or shape[:2] == real.shape) and len(calls) == 1
    if not is_by_token:
        raise AccessError(
            f"dump_teacher stores one row for each token, but {site!r} has {len(calls)} calls of "
            f"the shape {list(shape)} for the tokens {list(real.shape)}. Select a block's output."
        )
    return is_flat


def _as_linear(lazy: LazyLogits) -> tuple[Tensor, Tensor | None]:
    """The output layer's weight and bias. One with an adapter, or a hook, is asked for them."""
    if lazy.weight is not None:
        return lazy.weight, lazy.bias
    hidden = lazy.hidden.flatten(0, -2)
    bias = lazy.projected_rows(torch.zeros_like(hidden[:1]))[0]
    weight = (lazy.projected_rows(torch.eye(hidden.shape[1]).to(hidden)) - bias).T
    expected = lazy.projected_rows(hidden).float()
    error = (F.linear(hidden, weight, bias).float() - expected).abs().max()
    if not error <= 100 * torch.finfo(weight.dtype).eps * expected.abs().max():
        raise AccessError("its output layer is not linear")
    return weight, bias
