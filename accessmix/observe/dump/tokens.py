"""`mask` and `keep`: a row for each real token, and the batch's own values beside the sites."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from accessmix.dump_files.shard import SiteTensor
from accessmix.dump_files.values import check_plain
from accessmix.errors import AccessError, listed
from accessmix.model import positions
from accessmix.model.positions import BATCH_FIRST, EXAMPLES, MASK, PADDING_MASK, TIME_FIRST, Tokens
from accessmix.recording import BATCH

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
        """`has_decoder` says that the model has two sequences, as one for translation does.
        `time_first` says that some of its layers put the time first.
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
        found = self.mask(batch) if callable(self.mask) else _value_at(batch, self.mask, "mask")
        mask, name = _as_tensor(found, "The mask"), self.mask if isinstance(self.mask, str) else ""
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
        raise AccessError(
            f"{what} is a {type(value).__name__} that makes no tensor ({error}). A dump holds "
            "only tensors: keep each example's number in place of its text."
        ) from error


def other_tokens(name: str, mask: object) -> AccessError:
    return AccessError(
        f"{name!r} has other tokens than those that {mask!r} marks, by the mask that the model has "
        "there. Dump an encoder and its decoder each with its own mask, to its own folder. Or pass "
        "a function of the batch as mask, which is true at this site's real tokens."
    )
