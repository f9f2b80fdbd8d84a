"""How recorded tensors are read, be they a capture's values, its gradients or a dump."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from accessmix.core.fields import MARK, Field, put_together
from accessmix.core.sites.selectors import (
    Selector,
    SiteName,
    Sites,
    check_ordered,
    is_class_segment,
    output_of,
    parse_all,
    readings,
    split_site,
)
from accessmix.core.sites.tree import Tree, tree_of_paths
from accessmix.core.sites.wildcards import glob
from accessmix.core.taps import SiteRecord
from accessmix.dump.files.shard import SiteTensor
from accessmix.dump.files.writer import save_records
from accessmix.errors import AccessError, MissingSiteError, listed, nearest
from accessmix.torch_private import eager_only


def cat_calls(site: str, calls: Sequence[Tensor], dim: int, pad: float | None, side: str) -> Tensor:
    first = calls[0]
    if side not in ("left", "right"):
        raise AccessError(f"side must be 'left' or 'right', not {side!r}.")
    if isinstance(dim, bool) or not isinstance(dim, int) or not -first.ndim <= dim < first.ndim:
        raise AccessError(
            f"{site!r} has the shape {list(first.shape)}, so dim can't be {dim!r}. To join its "
            "calls along a new dimension, use stack()."
        )
    dim %= first.ndim
    for number, call in enumerate(calls):
        if (call.ndim, call.dtype) != (first.ndim, first.dtype):
            advice = "Read them apart with calls(), or reduce them to one kind of tensor."
            raise _differ(site, first, number, call, advice)
        others = [d for d in range(first.ndim) if d != dim and call.shape[d] != first.shape[d]]
        if others and pad is None:
            fits = len(others) == 1 and call.shape[dim] == first.shape[dim]
            along = f"Join them along dim={others[0]}, or fill" if fits else "Fill"
            raise _differ(site, first, number, call, f"{along} up the shorter ones with pad=0.")
    calls = on_one_device(calls)
    if pad is None:
        return torch.cat(calls, dim)
    _check_pad(site, pad, first.dtype)
    largest = [max(sizes) for sizes in zip(*(call.shape for call in calls), strict=True)]
    return torch.cat([_padded(call, largest, dim, pad, side) for call in calls], dim)


def on_one_device(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The tensors on the device of the first, as a model may lie on several."""
    return [tensor.to(tensors[0].device) for tensor in tensors]


def _differ(site: str, first: Tensor, number: int, call: Tensor, advice: str) -> AccessError:
    return AccessError(
        f"Can't join the calls of {site!r}: call 0 is {first.dtype}{list(first.shape)}, and call "
        f"{number} is {call.dtype}{list(call.shape)}. {advice}"
    )


def _check_pad(site: str, pad: float, dtype: torch.dtype) -> None:
    """Refuse a pad that `dtype` can't hold. torch would round 0.5, or make the byte 255 of -1."""
    if not isinstance(pad, (int, float)):
        raise AccessError(f"pad must be a number, not {pad!r}.")
    if dtype.is_floating_point or dtype.is_complex:
        return
    low, high = (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    if not (low <= pad <= high and pad == int(pad)):
        raise AccessError(f"{site!r} is {dtype}, which can't hold pad={pad}. Choose another value.")


def _padded(call: Tensor, largest: list[int], dim: int, pad: float, side: str) -> Tensor:
    for other, size in enumerate(largest):
        if other != dim and call.shape[other] < size:
            shape = list(call.shape)
            shape[other] = size - shape[other]
            filling = call.new_full(shape, pad)
            call = torch.cat([filling, call] if side == "left" else [call, filling], other)
    return call


T = TypeVar("T")

BATCH = ":batch."
"""What a dump's name for a kept key of the batch starts with. No selector can yield it."""


def describe(shape: Sequence[int], dtype: torch.dtype) -> str:
    return f"{str(dtype).removeprefix('torch.')}{list(shape)}"


def cut_back(calls_by_site: dict[str, list[T]], lengths: Mapping[str, int]) -> list[T]:
    """Drop, and return, the calls that have come since the lists had these lengths."""
    dropped = []
    for site, calls in list(calls_by_site.items()):
        length = lengths.get(site, 0)
        dropped += calls[length:]
        del calls[length:]
        if not calls:
            del calls_by_site[site]
    return dropped


class Recording(Mapping[str, Tensor]):
    """A mapping from site to tensor, in the order in which the sites first fired.

    Where `reduce` returned several tensors, the mapping has an item for each, such as `head#0`.
    The site's own name then reads as the tuple or the dict of them.
    """

    _ROWS_IN_REPR = 30

    def _sites(self) -> Mapping[str, Sequence[object]]:
        """A mapping from each site to one entry for each call."""
        raise NotImplementedError

    def _read(self, site: str, call: int) -> Tensor:
        raise NotImplementedError

    def _summary(self, site: str) -> str:
        raise NotImplementedError

    def _fields(self) -> Mapping[str, Field]:
        """The field of each name in `_sites` that stands for one of a site's several tensors."""
        return {}

    def _names_by_site(self) -> dict[str, list[str]]:
        sites, fields = self._sites(), self._fields()
        names: dict[str, list[str]] = {}
        for name in sites:
            names.setdefault(fields[name].site_of(name) if name in fields else name, []).append(
                name
            )
        return names

    def _names_at(self, site: str) -> list[str]:
        """The names in `_sites` that a resolved site stands for."""
        return [site] if site in self._sites() else self._names_by_site()[site]

    def _paths(self, selector: Selector) -> set[str]:
        """The recorded paths that `selector` leads to."""
        if any(map(is_class_segment, selector.path)):
            raise AccessError(f"{selector.text!r} selects by class, but only paths are known here.")
        tree = tree_of_paths(split_site(site).path for site in self._selectable())
        return {path for path, _ in tree.match(selector.path).values()}

    def _selectable(self) -> list[str]:
        return [site for site in self._names_by_site() if not site.startswith(BATCH)]

    def _split(self, site: str) -> SiteName:
        return split_site(site)

    def _resolve(self, site: object) -> str:
        sites = self._sites()
        if not isinstance(site, str):
            raise MissingSiteError(f"A site is named by text, such as 'blocks.3', not {site!r}.")
        if site in sites:
            return site
        sites = {**self._names_by_site(), **sites}
        if site in sites:
            return site
        with contextlib.suppress(AccessError):  # It may not be a site's name at all.
            path, kind, key = split_site(site)
            spelling = kind.site(self._usual_path(path), key or "")
            if spelling in sites:
                return spelling
        advice = nearest(site, sites) or " No site has fired."
        if "*" in site or "{" in site:
            advice += " To read several sites at once, use stack()."
        raise MissingSiteError(f"Nothing was recorded at {site!r}.{advice}")

    def _usual_path(self, path: str) -> str:
        return path

    @eager_only
    def __getitem__(self, site: str) -> Tensor:
        calls = self._sites().get(site) if type(site) is str else None
        if calls is not None and len(calls) == 1:
            return self._read(site, 0)
        only: Tensor = self._by_field([self._resolve(site)], lambda names: self._only(names[0]))
        return only

    def _only(self, name: str) -> Tensor:
        if (count := len(self._sites()[name])) > 1:
            raise AccessError(
                f"{name!r} fired {count} times. Use .calls({name!r}) for the list, or .cat to "
                "join them."
            )
        return self._read(name, 0)

    def _all(self, name: str) -> list[Tensor]:
        return [self._read(name, call) for call in range(len(self._sites()[name]))]

    def _by_field(self, sites: list[str], combine: Callable[[list[str]], Tensor]) -> Any:
        """`combine(sites)`. If the sites have fields, that is done for each field."""
        layouts = [self._layout(site) for site in sites]
        for site, layout in zip(sites, layouts, strict=True):
            if set(layout) != set(layouts[0]):
                raise AccessError(
                    f"reduce gave {sites[0]!r} and {site!r} different fields. Read them apart, or "
                    f"name one field of each, out of {listed(self._names_at(site))}."
                )
        if not layouts[0]:
            return combine(sites)
        tensors = [combine([field.name_at(site) for site in sites]) for field in layouts[0]]
        return put_together(layouts[0], tensors)

    def _layout(self, site: str) -> list[Field]:
        """The fields of a resolved site. A name that stands for one tensor has none."""
        sites = self._sites()
        if site in sites:
            return []
        names = self._names_at(site)
        if len({len(sites[name]) for name in names}) > 1:
            raise AccessError(
                f"{site!r} has other fields in some calls than in others. Read them by their "
                f"own names: {listed(names)}."
            )
        return [self._fields()[name] for name in names]

    @eager_only
    def calls(self, site: str) -> list[Tensor]:
        """One tensor for each time that `site` fired, in order."""
        site = self._resolve(site)
        if not (layout := self._layout(site)):
            return self._all(site)
        columns = [self._all(field.name_at(site)) for field in layout]
        return [put_together(layout, tensors) for tensors in zip(*columns, strict=True)]

    @eager_only
    def cat(self, site: str, dim: int, *, pad: float | None = None, side: str = "right") -> Tensor:
        """Join the calls of `site` along `dim`, in which their lengths may differ.

        >>> model = nn.Sequential(nn.Identity())
        >>> with am.capture(model, "0") as run:
        ...     _ = model(torch.tensor([[1, 2]])), model(torch.tensor([[3]]))
        >>> run.cat("0", dim=1).tolist(), run.cat("0", dim=0, pad=0).tolist()
        ([[1, 2, 3]], [[1, 2], [3, 0]])

        Args:
            dim: Usually 1 for the steps of `generate`, and 0 for batches.
            pad: If the calls differ in other dimensions too, fill them up with this value.
            side: Where the filling goes: "right" or "left".
        """
        joined: Tensor = self._by_field(
            [self._resolve(site)],
            lambda names: cat_calls(names[0], self._all(names[0]), dim, pad, side),
        )
        return joined

    @eager_only
    def stack(self, *sites: Sites) -> Tensor:
        """Stack along a new first dimension: several sites that fired once, or one site's calls.

        Sites come in the order of the selectors, and within a wildcard in the order of firing.
        With no selector, all are taken.
        """
        check_ordered(sites, "stack() keeps the order of its selectors")
        chosen = self._select(sites) if sites else list(self._names_by_site())
        if not chosen:
            raise AccessError("There is nothing to stack: no site has fired.")
        stacked: Tensor = self._by_field(chosen, self._stack)
        return stacked

    def _stack(self, names: list[str]) -> Tensor:
        tensors = self._all(names[0]) if len(names) == 1 else [self._only(name) for name in names]
        for index, tensor in enumerate(tensors):
            if tensor.shape != tensors[0].shape:
                other = repr(names[index]) if len(names) > 1 else f"its call {index}"
                advice = "Read them apart" if len(names) > 1 else "Join them with cat()"
                raise AccessError(
                    f"Can't stack {names[0]!r}, of shape {list(tensors[0].shape)}, with {other}, "
                    f"of shape {list(tensor.shape)}. {advice}, or reduce them to one shape."
                )
        return torch.stack(on_one_device(tensors))

    def _select(self, sites: Sites) -> list[str]:
        """The resolved sites that selectors lead to, each once."""
        if isinstance(sites, (tuple, list)):
            return list(dict.fromkeys(site for each in sites for site in self._select(each)))
        if isinstance(sites, str) and sites.startswith(BATCH):
            kept = [name for name in self._sites() if name.startswith(BATCH) and glob(sites, name)]
            return kept or [self._resolve(sites)]
        if isinstance(sites, str):
            for key in {field.key for field in self._fields().values()}:
                if sites.endswith(MARK + key):
                    chosen = self._select(sites.removesuffix(MARK + key))
                    return [self._resolve(site + MARK + key) for site in chosen]
        recorded = {site: self._split(site) for site in self._selectable()}
        selection: dict[str, None] = {}
        for written in parse_all(sites):
            matched = [
                site
                for selector, paths in [(each, self._paths(each)) for each in readings(written)]
                for site, (path, kind, key) in recorded.items()
                if path in paths and kind is selector.kind and selector.covers(key or "")
            ]
            selection.update(dict.fromkeys(matched or [self._resolve(written.text)]))
        return list(selection)

    @eager_only
    def save(
        self,
        folder: str | os.PathLike[str],
        *,
        metadata: Mapping[str, Any] | None = None,
        append: bool = False,
    ) -> None:
        """Write every call of every site as a dump, which `am.load` opens.

        `metadata` and `append` are those of `dump`. If any tensor can't be read, none is saved.
        """
        firings = [(name, n) for name, calls in self._sites().items() for n in range(len(calls))]
        if not firings:
            raise AccessError("There is nothing to save: no site has fired.")
        firings.sort(key=lambda firing: self._turn(*firing))
        # A dump numbers a site's calls as they come, and backward meets the last call first.
        numbers = {name: itertools.count() for name in self._sites()}
        firings = [(name, next(numbers[name])) for name, _ in firings]
        fields = self._fields()
        records = (SiteTensor(name, self._read(name, n), fields.get(name)) for name, n in firings)
        save_records(folder, records, metadata, append)

    def _turn(self, name: str, call: int) -> tuple[int, ...]:
        """A key that sorts firings into the order in which they happened, as far as it is known."""
        return (call,)

    @eager_only
    def __contains__(self, site: object) -> bool:
        try:
            self._resolve(site)
        except MissingSiteError:
            return False
        return True

    @eager_only
    def __iter__(self) -> Iterator[str]:
        return iter(list(self._sites()))

    @eager_only
    def __len__(self) -> int:
        return len(self._sites())

    # Mapping's own equality would compare tensors, which gives no single answer.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        sites = self._sites()
        shown = list(sites)[: self._ROWS_IN_REPR]
        width = max((len(repr(site)) for site in shown), default=0)
        lines = [f"{type(self).__name__} of {len(sites)} site{'s' * (len(sites) != 1)}"]
        for site in shown:
            calls = f", {len(sites[site])} calls" if len(sites[site]) > 1 else ""
            lines.append(f"  {site!r:<{width}}  {self._summary(site)}{calls}")
        if len(sites) > len(shown):
            lines.append(f"  and {len(sites) - len(shown)} more")
        return "\n".join(lines)


class RecordingCopy(Recording):
    """Another recording's tensors, on the CPU and with no model, so that they can be pickled."""

    def __init__(self, original: Recording) -> None:
        names = original._sites()
        self._calls = {n: [t.detach().cpu() for t in original._all(n)] for n in names}
        self._field_by_name = dict(original._fields())

    def _sites(self) -> Mapping[str, Sequence[Tensor]]:
        return self._calls

    def _read(self, site: str, call: int) -> Tensor:
        return self._calls[site][call]

    def _summary(self, site: str) -> str:
        return describe(self._calls[site][0].shape, self._calls[site][0].dtype)

    def _fields(self) -> Mapping[str, Field]:
        return self._field_by_name


class ModelRecording(Recording):
    """Records of a model that is still at hand, so that classes and second paths are known."""

    _model: nn.Module

    def _sites(self) -> Mapping[str, Sequence[SiteRecord]]:
        raise NotImplementedError

    def _paths(self, selector: Selector) -> set[str]:
        matched = Tree(self._model).match(selector.path)
        routes = [records[0].route for records in self._sites().values()]
        return {route.path for route in routes if id(route.module) in matched}

    def _split(self, site: str) -> SiteName:
        """Take `site` apart by its record, as `loss@mean` may be a module or a function of one."""
        record = self._sites()[self._names_at(site)[0]][0]
        return SiteName(record.route.path, record.route.kind.selected_as, record.key)

    def _usual_path(self, path: str) -> str:
        """The path under which the module at `path` is recorded. It may sit at two."""
        selector = output_of(path)
        if "*" in path or "" in selector.path:
            return path
        return min(self._paths(selector), default=path)
