"""How recorded tensors are read, be they a capture's values, its gradients or a dump."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from accessmix.core import selectors
from accessmix.core.selectors import Selector, Sites, site_name, split_site
from accessmix.core.torch_private import eager_only
from accessmix.errors import AccessError, MissingSiteError, nearest


def describe(shape: Sequence[int], dtype: torch.dtype) -> str:
    return f"{str(dtype).removeprefix('torch.')}{list(shape)}"


class Recording(Mapping[str, Tensor]):
    """Site -> tensor, in the order in which the sites first fired."""

    _ROWS_IN_REPR = 30

    def _sites(self) -> Mapping[str, Sequence[object]]:
        """Site -> one entry for each call."""
        raise NotImplementedError

    def _read(self, site: str, call: int) -> Tensor:
        raise NotImplementedError

    def _summary(self, site: str) -> str:
        raise NotImplementedError

    def _paths(self, selector: Selector) -> set[str]:
        """The recorded paths that `selector` leads to."""
        if any(map(selectors.is_class_segment, selector.path)):
            raise AccessError(f"{selector.text!r} selects by class, but only paths are known here.")
        segments = [str(segment) for segment in selector.path]
        paths = {split_site(site)[0] for site in self._sites()}
        return {path for path in paths if selectors.path_matches(segments, path)}

    def _resolve(self, site: object) -> str:
        sites = self._sites()
        if not isinstance(site, str):
            raise MissingSiteError(f"A site is named by text, such as 'blocks.3', not {site!r}.")
        if site in sites:
            return site
        path, kind, key = split_site(site)
        if kind in (selectors.INPUT, selectors.OUTPUT, selectors.REGISTERED):
            spelling = site_name(self._usual_path(path), kind, key or "")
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
        if calls is None:
            site = self._resolve(site)
            calls = self._sites()[site]
        if len(calls) > 1:
            raise AccessError(
                f"{site!r} fired {len(calls)} times. Use .calls({site!r}) for the list."
            )
        return self._read(site, 0)

    @eager_only
    def calls(self, site: str) -> list[Tensor]:
        """One tensor for each time that `site` fired, in order."""
        site = self._resolve(site)
        return [self._read(site, call) for call in range(len(self._sites()[site]))]

    @eager_only
    def stack(self, *sites: Sites) -> Tensor:
        """Stack along a new first dimension: several sites that fired once, or one site's calls.

        Sites come in the order of the selectors, and within a wildcard in the order of firing.
        With no selector, all are taken.
        """
        names = self._select(sites) if sites else list(self._sites())
        if not names:
            raise AccessError("There is nothing to stack: no site has fired.")
        tensors = self.calls(names[0]) if len(names) == 1 else [self[name] for name in names]
        for index, tensor in enumerate(tensors):
            if tensor.shape != tensors[0].shape:
                other = repr(names[index]) if len(names) > 1 else f"its call {index}"
                raise AccessError(
                    f"Can't stack {names[0]!r}, of shape {list(tensors[0].shape)}, with {other}, "
                    f"of shape {list(tensor.shape)}. Read them apart, or reduce them to one shape."
                )
        return torch.stack(tensors)

    def _select(self, sites: Sites) -> list[str]:
        recorded = {site: split_site(site) for site in self._sites()}
        chosen: dict[str, None] = {}
        for selector in selectors.parse_all(sites):
            paths = self._paths(selector)
            matched = [
                site
                for site, (path, kind, key) in recorded.items()
                if path in paths
                and kind == selector.kind
                and selectors.covers(kind, selector.pattern, key or "")
            ]
            chosen.update(dict.fromkeys(matched or [self._resolve(selector.text)]))
        return list(chosen)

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

    # Mapping would compare tensors.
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
