"""One row for each real token of a site. Where its tokens lie is read as it is for a term."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from accessmix.core.matching import Match
from accessmix.core.open_calls import NoteCalls, OpenCalls
from accessmix.core.route_set import RouteSet
from accessmix.core.sites import nested
from accessmix.errors import AccessError
from accessmix.model import axes, positions, towers
from accessmix.model.positions import BATCH_FIRST, BY_HEAD, EITHER, FLAT, TIME_FIRST
from accessmix.model.survey import Survey
from accessmix.observe.dump.taps import CopyRecord
from accessmix.observe.dump.tokens import BatchKeys, other_tokens

_TO_BATCH_FIRST = {BATCH_FIRST: (0, 0), TIME_FIRST: (0, 1), BY_HEAD: (1, 2)}


class TokenRows:
    def __init__(self, model: nn.Module, keys: BatchKeys) -> None:
        self._survey, self._keys = Survey(model), keys
        self._widths = axes.feature_sizes(self._survey.tree.root)
        self._open_calls = OpenCalls()
        self._layouts: dict[str, str] = {}
        """By name, what an earlier batch has shown. It decides where sizes are equal by chance."""
        self._places: dict[str, tuple[str, axes.Widths]] = {}

    def watch(self, routes: RouteSet, matches: list[Match]) -> None:
        if isinstance(self._keys.mask, str):
            modules = [route.module for match in matches for route in match.routes]
            noting = NoteCalls(towers.describe).deliver_to(self._open_calls.on_record)
            routes.add(noting, self._survey.towers.around(modules))

    def begin_batch(self, batch: Any, real: Tensor) -> None:
        self._real, self._open_calls.calls = real, ()
        self._given = batch if isinstance(batch, Mapping) else {}
        self._widths |= {t.shape[-1] for t in nested.tensors(batch) if t.dim() > real.dim()}

    def check_tokens(self, record: CopyRecord) -> None:
        """Refuse a mask that the model has taken for other tokens than those at the site."""
        record.copies[0].calls = calls = self._open_calls.calls
        given = [mask for call in calls for mask in call.arguments.named.values()]
        if not any(mask is self._given.get(self._keys.mask) for mask in given if mask is not None):
            return
        own = self._survey.towers.tokens_at(record.copies[0], self._given)
        is_readable = isinstance(own.mask, Tensor) and own.mask.dim() in (2, 4)
        if own.doubt or (own.mask is self._given[self._keys.mask] and not is_readable):
            return
        if not (is_readable and torch.equal(positions.real_tokens(own)[0].cpu(), self._real)):
            raise other_tokens(record.site, self._keys.mask)

    def rows(self, name: str, tensor: Tensor, record: CopyRecord) -> Tensor:
        real = self._real
        layout = self._layout(name, tensor, record) if real.dim() == 2 else BATCH_FIRST
        if layout in _TO_BATCH_FIRST and tensor.dim() >= real.dim():
            tensor = tensor.transpose(*_TO_BATCH_FIRST[layout])
            if real.dim() > 1 and tensor.shape[: real.dim()] == (1, *real.shape[1:]):
                tensor = tensor.expand(len(real), *tensor.shape[1:])  # As position embeddings are.
            if tensor.shape[: real.dim()] == real.shape:
                tensor = tensor.flatten(0, real.dim() - 1)
        if tensor.shape[:1] != (real.numel(),):
            raise self._misfit(name, tensor, "has no row for each token of")
        return tensor if real.all() else tensor.index_select(0, real.flatten().nonzero()[:, 0])

    def _layout(self, name: str, tensor: Tensor, record: CopyRecord) -> str:
        said, widths = self._place(record)
        shape, (rows, length) = tuple(tensor.shape), self._real.shape
        before, is_unreduced = record.shape or (), record.shape is None
        allowed = {BATCH_FIRST, TIME_FIRST if said in (EITHER, TIME_FIRST) else BATCH_FIRST}
        if len(shape) == 4 or (said == BY_HEAD and shape[1:2] == (before or shape)[1:2]):
            allowed.add(BY_HEAD)
        fits = [
            layout
            for layout in allowed
            for table in {(rows, length), (1, length)}
            if positions.layout_of(shape[: 2 + (layout == BY_HEAD)], table, layout) == layout
            and shape[layout == TIME_FIRST] == table[0]
        ]
        if not fits and shape[:1] == (rows * length,):
            # A reduce is taken to have put the rows in the order of the examples.
            if not is_unreduced or positions.layout_of(shape[:1], (rows, length), said) == FLAT:
                return FLAT
            raise self._misfit(name, tensor, "may have its rows in another order than")
        if not fits or (is_unreduced and axes.features_dim(shape, widths) == 1 < len(shape) - 1):
            raise self._misfit(name, tensor, "has no row for each token of")
        if self._layouts.get(name) in fits or length == 1:
            return self._layouts[name] if self._layouts.get(name) in fits else min(fits)
        # A time-first attention still returns its weights with the batch first.
        is_square = len(shape) > 2 and shape[2] == length and said != BY_HEAD
        if is_unreduced and said in fits and len(shape) > 2 and not is_square:
            fits = [said]
        # The texts may be as long as a pooled tensor is wide.
        features = before[2:] if len(before) > 2 else self._widths
        may_be_pooled = len(shape) == 2 and tensor.is_floating_point() and length in features
        if len(fits) > 1 or may_be_pooled:
            raise self._misfit(name, tensor, "can be read in two ways, by chance, beside")
        self._layouts[name] = fits[0]
        return fits[0]

    def _place(self, record: CopyRecord) -> tuple[str, axes.Widths]:
        if record.site not in self._places:
            survey, route = self._survey, record.route
            way, time_first = survey.modules_down_to(route.path), survey.has_time_first_layers
            self._places[record.site] = (
                axes.token_axes(way, route.path, route.kind, record.key, time_first),
                axes.widths_near(way, (), survey.ranks_of_maps),
            )
        return self._places[record.site]

    def _misfit(self, name: str, tensor: Tensor, which: str) -> AccessError:
        return AccessError(
            f"{name!r}, of shape {list(tensor.shape)}, {which} a mask of shape "
            f"{list(self._real.shape)}. Say where its tokens are with a reduce that returns "
            "[batch * tokens, features], one example after another, as in reduce={site: lambda t: "
            "t.transpose(0, 1).flatten(0, 1)} if the time comes first. If it has no row for each "
            "token, dump it to another folder without mask."
        )
