"""`mask` and `keep`: a row for each real token, and the batch's own values beside the sites.

Where a site's tokens lie is read as it is for a term.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from accessmix.capture.recording import BATCH
from accessmix.core.matching import Match
from accessmix.core.open_calls import NoteCalls, OpenCalls
from accessmix.core.route_set import RouteSet
from accessmix.core.sites import nested
from accessmix.dump.files.shard import SiteTensor
from accessmix.dump.files.values import check_plain
from accessmix.dump.writing.taps import CopyRecord
from accessmix.errors import AccessError, listed, reworded
from accessmix.model import positions, towers
from accessmix.model.positions import (
    BATCH_FIRST,
    BY_HEAD,
    EITHER,
    EXAMPLES,
    FLAT,
    MASK,
    PADDING_MASK,
    TIME_FIRST,
    Tokens,
)
from accessmix.model.survey import Survey

Key = str | int
Mask = Key | Callable[[Any], Tensor]


def _is_key(key: object) -> bool:
    return isinstance(key, (str, int)) and not isinstance(key, bool)


class BatchKeys:
    """Reads the mask and the kept keys of each batch."""

    def __init__(
        self,
        mask: Mask | None,
        keep: Key | Iterable[Key] | None,
        has_decoder: bool,
        time_first: bool,
    ) -> None:
        """Check the options `mask` and `keep`.

        `has_decoder` says that the model has two sequences, as one for translation does.
        """
        if not (mask is None or _is_key(mask) or callable(mask)):
            raise AccessError(
                "mask must be a key of the batch, such as 'attention_mask', or a function of the "
                f"batch, not a {type(mask).__name__}."
            )
        keys: list[Any] = [] if keep is None else [keep]
        if isinstance(keep, Iterable) and not isinstance(keep, str):
            keys = list(keep)
        if not all(map(_is_key, keys)):
            raise AccessError(f"keep must list keys of the batch, as in ['label'], not {keep!r}.")
        self.mask = mask
        self.keep: list[Key] = list(dict.fromkeys(keys))
        self._has_decoder = has_decoder
        self._time_first = time_first
        self._layouts: dict[Key, str] = {}

    @property
    def keys(self) -> list[Key]:
        return self.keep if self.mask is None or callable(self.mask) else [*self.keep, self.mask]

    @property
    def is_models_mask(self) -> bool:
        """Whether the mask is a key under which models take the mask of one sequence."""
        return isinstance(self.mask, str) and self.mask.endswith((MASK, PADDING_MASK))

    def real_tokens(self, batch: Any) -> Tensor | None:
        """The batch's mask, as booleans on the CPU."""
        if self.mask is None:
            return None
        value = self.mask(batch) if callable(self.mask) else _value_at(batch, self.mask, "mask")
        mask, name = _as_tensor(value, "The mask"), self.mask if isinstance(self.mask, str) else ""
        as_it_is = name != MASK or mask.dim() != 4
        real, is_wrong = positions.real_tokens(Tokens(mask, name), as_it_is)
        # An additive mask has zeros at the real tokens, and labels may be shifted or not.
        if not mask.ndim or is_wrong or name == "labels":
            raise AccessError(
                "The mask must be 0 or false at padding, and 1 or true at each real token. Make "
                "it so with a function, as in mask=lambda batch: batch['labels'] != -100."
            )
        return real

    def kept(self, batch: Any, real: Tensor | None) -> list[SiteTensor]:
        records = []
        for key in self.keep:
            name = f"{BATCH}{key}"
            tensor = _as_tensor(_value_at(batch, key, "keep"), f"The batch's {key!r}")
            check_plain(name, tensor)
            if real is not None:
                tensor = self._for_each_token(key, tensor, real)
            records.append(SiteTensor(name, tensor))
        return records

    def _for_each_token(self, key: Key, tensor: Tensor, real: Tensor) -> Tensor:
        # The first batch decides. A later one may be as long as a vector of labels by chance.
        fits = {BATCH_FIRST: tensor.shape[: real.ndim] == real.shape}
        fits[TIME_FIRST] = self._time_first and real.ndim == 2 and tensor.shape[:2] == real.T.shape
        fits[EXAMPLES] = tensor.shape[:1] == real.shape[:1]
        if key not in self._layouts and fits[BATCH_FIRST] and fits[TIME_FIRST] and len(real) > 1:
            raise AccessError(
                f"The batch's {key!r} may have the time first or second, as the first batch has as "
                "many examples as tokens. Start with a batch of another size."
            )
        layout = self._layouts.setdefault(key, next(filter(fits.get, fits), BATCH_FIRST))
        is_per_token = layout != EXAMPLES
        if is_per_token and self._has_decoder and self.is_models_mask:
            is_decoders = key == "labels" or str(key).startswith("decoder_")
            is_known = is_decoders or key in ("input_ids", "inputs_embeds", MASK)
            if is_known and is_decoders != str(self.mask).startswith("decoder_"):
                raise other_tokens(f"{BATCH}{key}", self.mask)
        if is_per_token and fits[layout]:
            return (tensor.transpose(0, 1) if layout == TIME_FIRST else tensor)[real]
        if fits[layout]:
            return tensor[real.nonzero()[:, 0]]
        raise AccessError(
            f"The batch's {key!r} has the shape {list(tensor.shape)}, and the mask "
            f"{list(real.shape)}. With a mask, a kept key needs a row for each token in every "
            "batch, or one for each example in every batch. Leave it out of keep."
        )


def _value_at(batch: Any, key: Key, option: str) -> object:
    if isinstance(batch, Mapping):
        if key in batch:
            return batch[key]
        has = f"has only the keys {listed(map(str, batch), most=20)}"
    elif isinstance(batch, (tuple, list)):
        if isinstance(key, int) and -len(batch) <= key < len(batch):
            return batch[key]
        if key in getattr(batch, "_fields", ()):
            return getattr(batch, str(key))
        has = f"is a {type(batch).__name__} of {len(batch)} items, which are named by position"
    elif isinstance(key, str) and key in getattr(batch, "__dataclass_fields__", ()):
        return getattr(batch, key)
    else:
        has = f"is a {type(batch).__name__} with no such key. Have the loader give dicts"
    raise AccessError(f"{option} names {key!r}, but the batch {has}.")


def _as_tensor(value: Any, what: str) -> Tensor:
    """A copy on the CPU, since the model or the loader may go on to change the batch's own."""
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, (list, tuple)) and any(isinstance(x, Tensor) and x.ndim for x in value):
        raise AccessError(
            f"{what} is a list of tensors, as the default collate function makes of each example's "
            "list. Give each example a tensor, or stack them in a collate_fn of your own."
        )
    try:
        tensor = torch.tensor(value, device="cpu")
        if tensor.is_floating_point() and not hasattr(value, "dtype"):  # Python's have 64 bits.
            return torch.tensor(value, dtype=torch.float64, device="cpu")
        return tensor
    except (TypeError, ValueError, RuntimeError) as error:
        raise reworded(
            error,
            f"{what} is a {type(value).__name__} that makes no tensor ({error}). A dump holds "
            "only tensors: keep each example's number in place of its text.",
        ) from None


def other_tokens(name: str, mask: object) -> AccessError:
    return AccessError(
        f"{name!r} has other tokens than those that {mask!r} marks, by the mask that the model has "
        "there. Dump an encoder and its decoder each with its own mask, to its own folder. Or pass "
        "a function of the batch as mask, which is true at this site's real tokens."
    )


_TO_BATCH_FIRST = {BATCH_FIRST: (0, 0), TIME_FIRST: (0, 1), BY_HEAD: (1, 2)}


class TokenRows:
    def __init__(self, model: nn.Module, keys: BatchKeys) -> None:
        self._survey, self._keys = Survey(model), keys
        self._widths = positions.feature_sizes(self._survey.tree.root)
        self._open_calls = OpenCalls()
        self._layouts: dict[str, str] = {}
        """Each name's layout in an earlier batch, which decides where sizes are equal by chance."""
        self._places: dict[str, tuple[str, positions.Widths]] = {}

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
        masks = [mask for call in calls for mask in call.arguments.named.values()]
        if not any(mask is self._given.get(self._keys.mask) for mask in masks if mask is not None):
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
        axes, widths = self._place(record)
        shape, (rows, length) = tuple(tensor.shape), self._real.shape
        before, is_unreduced = record.shape or (), record.shape is None
        allowed = {BATCH_FIRST, TIME_FIRST if axes in (EITHER, TIME_FIRST) else BATCH_FIRST}
        if len(shape) == 4 or (axes == BY_HEAD and shape[1:2] == (before or shape)[1:2]):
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
            if not is_unreduced or positions.layout_of(shape[:1], (rows, length), axes) == FLAT:
                return FLAT
            raise self._misfit(name, tensor, "may have its rows in another order than")
        if not fits or (
            is_unreduced and positions.features_dim(shape, widths) == 1 < len(shape) - 1
        ):
            raise self._misfit(name, tensor, "has no row for each token of")
        if self._layouts.get(name) in fits or length == 1:
            return self._layouts[name] if self._layouts.get(name) in fits else min(fits)
        # A time-first attention still returns its weights with the batch first.
        is_square = len(shape) > 2 and shape[2] == length and axes != BY_HEAD
        if is_unreduced and axes in fits and len(shape) > 2 and not is_square:
            fits = [axes]
        # The texts may be as long as a pooled tensor is wide.
        features = before[2:] if len(before) > 2 else self._widths
        may_be_pooled = len(shape) == 2 and tensor.is_floating_point() and length in features
        if len(fits) > 1 or may_be_pooled:
            raise self._misfit(name, tensor, "can be read in two ways, by chance, beside")
        self._layouts[name] = fits[0]
        return fits[0]

    def _place(self, record: CopyRecord) -> tuple[str, positions.Widths]:
        if record.site not in self._places:
            survey, route = self._survey, record.route
            way, time_first = survey.modules_down_to(route.path), survey.has_time_first_layers
            self._places[record.site] = (
                positions.token_axes(way, route.path, route.kind, record.key, time_first),
                positions.widths_near(way, (), survey.ranks_of_maps),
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
