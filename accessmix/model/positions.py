"""Which positions of a tensor are real, and which document each belongs to.

A tensor's *positions* are its shape without the features. Masks, and the marks of packed documents,
are read as tables of `[batch, tokens]`, which are then laid over the positions.
The layers around a site say which of its dimensions are tokens, and which are features.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from accessmix.core.sites.functions import ATTENTION
from accessmix.core.sites.kinds import FUNCTION, SiteKind
from accessmix.engines.tensors import whole
from accessmix.errors import AccessError

MASK = "attention_mask"
PADDING_MASK = "key_padding_mask"
"""The end of the names of torch's masks, which are true at the padding."""
IGNORED = -100
_MASKED_BELOW = -5000.0

BATCH_FIRST, TIME_FIRST, EITHER = "batch first", "time first", "either"
FLAT, BY_HEAD, EXAMPLES, ROWS = "flat", "by head", "examples", "rows"
"""How positions are laid out: `[B · T]`, attention's `[B, heads, T]`, `[B]`, and an expert's rows.
`EITHER` is a site outside the layers that say `batch_first=False`, in a model that has some."""


class Tokens(NamedTuple):
    """What one call was told of its tokens."""

    mask: Any = None
    name: str = MASK
    """The mask's name, which says how to read it."""
    position_ids: Any = None
    cu_seq_lens: Any = None
    length: int | None = None
    """The number of new tokens, if a cache holds earlier ones."""
    labels: Any = None
    doubt: str = ""
    """Why no mask can be chosen, if none can."""
    size: tuple[int, ...] = ()
    """The call's `[batch, tokens]`, which tell the rows of a flattened site apart."""

    def shape(self) -> tuple[int, int]:
        return self.mask.shape[0], self.mask.shape[-1] if self.length is None else self.length


def real_tokens(tokens: Tokens, as_it_is: bool = False) -> tuple[Tensor, Tensor | None]:
    """A table that is true at real tokens; and whether the mask is invalid, if it can be.

    `as_it_is` takes a mask of any shape, and not only the forms of attention's.
    """
    mask, name = tokens.mask, tokens.name
    if not isinstance(mask, Tensor) or not (as_it_is or mask.dim() in (2, 4)):
        what = f"of shape {list(mask.shape)}" if isinstance(mask, Tensor) else type(mask).__name__
        raise AccessError(
            f"the mask {name!r} ({what}) can't be read, as it is no tensor with two or four "
            "dimensions. Set the term's mask to the key of one that is, or to None."
        )
    mask, wrong = whole(mask), None
    if name == "labels":
        real = mask != IGNORED
    elif name.endswith(PADDING_MASK):
        real = mask == 0
    elif mask.dim() == 4 and not as_it_is:
        real = _attends(mask).any(1)
    else:
        real = mask != 0
        if mask.dtype.is_signed:  # Any positive whole number will do, as in a packed batch.
            is_float = mask.is_floating_point()
            wrong = (~(mask >= 0) | (mask % 1 != 0) if is_float else mask < 0).any()
    return real if tokens.length is None else real[:, -tokens.length :], wrong


def _attends(mask: Tensor) -> Tensor:
    """A boolean `[batch, queries, keys]` of what attends, from a boolean or an additive mask."""
    return (mask > _MASKED_BELOW if mask.is_floating_point() else mask != 0).any(1)


def documents_of(tokens: Tokens) -> Tensor | None:
    """A number for each token that is the same within a document, if a row may hold several."""
    ids, mask = tokens.position_ids, tokens.mask
    if isinstance(ids, Tensor) and ids.dim() == 3 and len(ids) == 4:
        ids = ids[0]  # Models with positions in images put those in the text first.
    if isinstance(ids, Tensor) and ids.dim() == 2:
        return (ids.diff(dim=-1, prepend=ids[:, :1]) != 1).cumsum(-1)
    if isinstance(mask, Tensor) and mask.dim() == 4 and mask.shape[2] > 1:
        # A document starts where no real token from there on attends to an earlier one.
        attends = _attends(mask)[..., -mask.shape[2] :]
        length = attends.shape[-1]
        is_real = attends.diagonal(dim1=1, dim2=2)
        first = torch.where(is_real, attends.int().argmax(-1), length)
        earliest = first.flip(-1).cummin(-1).values.flip(-1)
        return (earliest >= torch.arange(length, device=mask.device)).cumsum(-1)
    return None


def laid_documents(tokens: Tokens, positions: Sequence[int], axes: str) -> Tensor | None:
    """Each token's document, laid over `positions`. If those are flat, each row is one too."""
    table = documents_of(tokens)
    if table is None and isinstance(tokens.cu_seq_lens, Tensor) and len(positions) in (1, 2):
        steps = torch.arange(torch.Size(positions).numel(), device=tokens.cu_seq_lens.device)
        return (steps[:, None] >= tokens.cu_seq_lens).sum(-1).reshape(*positions)
    if table is None and len(positions) == 1 and isinstance(tokens.mask, Tensor):
        table = tokens.mask.new_zeros(tokens.shape(), dtype=torch.int64)
    elif table is None and len(tokens.size) == 2 and [*positions] == [math.prod(tokens.size)]:
        table = torch.zeros(tokens.size, dtype=torch.int64)
    layout = None if table is None else layout_of(positions, table.shape, axes)
    if table is None or layout in (None, EXAMPLES, ROWS):
        return None
    if layout == FLAT:
        table = table.expand(positions[0] // table.shape[1], -1)
        table = table * len(table) + torch.arange(len(table), device=table.device)[:, None]
    return laid_over(table, positions, str(layout))


def laid_tokens(
    tokens: Tokens, positions: Sequence[int], axes: str
) -> tuple[Tensor | None, Tensor | None]:
    """Which of `positions` are real, and their documents. Each is None if the call has none."""
    documents = laid_documents(tokens, positions, axes)
    if tokens.mask is None:
        return None, documents
    return laid_mask(real_tokens(tokens)[0], tokens.name, positions, axes, False), documents


def layout_of(positions: Sequence[int], table: Sequence[int], axes: str) -> str | None:
    """How `positions` hold a table's tokens; None if they don't. `axes` is what the site says."""
    (rows, length), positions = table, tuple(positions)
    if axes == ROWS and len(positions) == 1:
        return ROWS
    if len(positions) == 3 and axes == BY_HEAD:
        return BY_HEAD if positions[2] == length and rows in (1, positions[0]) else None
    if len(positions) == 2:
        batch, steps = positions[::-1] if axes == TIME_FIRST else positions
        if steps == length and rows in (1, batch):  # One row may serve the whole batch.
            is_unclear = axes == EITHER and batch == steps > 1
            return None if is_unclear else TIME_FIRST if axes == TIME_FIRST else BATCH_FIRST
    if positions == (rows * length,):  # Time-first tokens are flattened in another order.
        return None if axes in (TIME_FIRST, EITHER) and min(rows, length) > 1 else FLAT
    return (
        EXAMPLES
        if all([size == 1 for size in positions[1:]]) and positions[:1] in ((), (rows,))
        else None
    )


def laid_over(table: Tensor, positions: Sequence[int], layout: str) -> Tensor:
    if layout == FLAT:
        return table.reshape(-1)
    laid = table.T if layout == TIME_FIRST else table[:, None] if layout == BY_HEAD else table
    return laid.expand(*positions)


def laid_mask(
    real: Tensor, name: str, positions: Sequence[int], axes: str, is_written: bool
) -> Tensor | None:
    """A mask at `positions`; None if they are not tokens, and all count."""
    layout = layout_of(positions, real.shape, axes) if real.dim() == 2 else None
    if layout not in (None, EXAMPLES, ROWS):
        is_torchs = name == MASK or name.endswith(PADDING_MASK)
        if layout != TIME_FIRST or is_torchs or real.shape != tuple(positions):
            return laid_over(real, positions, str(layout))
    if is_written and real.shape == tuple(positions):
        return real
    if layout is None or (is_written and name != MASK):
        raise AccessError(
            f"the mask {name!r} has the shape {list(real.shape)}, which doesn't fit the positions "
            f"{list(positions)} in one clear way, and it is never broadcast. Set the term's mask "
            "to one that has their shape, or to None if all count. If the features aren't in the "
            "last dimension, set the loss's dim."
        )
    return None


Widths = tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...], bool]
"""What the layers near a site say of its features. That is the ranks of the model's convolutional
maps; the channels, and the widths of last dimensions, in the nearest module that has any; and
whether that is the site's own. Dynamo takes only plain tuples as constants."""

NO_MAPS: Widths = ((), (), (), False)

_CONVOLUTIONS = nn.modules.conv._ConvNd
_CHANNEL_NORMS = (nn.modules.batchnorm._NormBase, nn.GroupNorm)
_TRANSFORMERS = (
    *(nn.TransformerEncoder, nn.TransformerEncoderLayer),
    *(nn.TransformerDecoder, nn.TransformerDecoderLayer),
)


def says_time_first(module: nn.Module) -> bool:
    return any(
        # XLNet's layers are time first, and have no attribute that says so.
        getattr(each, "batch_first", type(each).__name__ != "XLNetLayer") is False
        for each in module.modules()
    )


def token_axes(
    way: Sequence[nn.Module], path: str, kind: SiteKind, key: str, any_time_first: bool
) -> str:
    """How a site's tokens are laid out. `way` leads from the root to the site's module."""
    is_fused = kind is FUNCTION and key.partition("/")[0].partition(":")[0].startswith(ATTENTION)
    if is_fused or (kind.site("", key).startswith("/") and key.endswith("attentions")):
        return BY_HEAD
    if any(name in ("experts", "local_experts") for name in path.split(".")[:-1]):
        return ROWS
    for module in reversed(way):
        if (
            isinstance(module, _TRANSFORMERS)
            or hasattr(module, "batch_first")
            or type(module).__name__ == "XLNetLayer"
        ):
            return TIME_FIRST if says_time_first(module) else BATCH_FIRST
    return EITHER if any_time_first else BATCH_FIRST


def ranks_of_maps(modules: Iterable[nn.Module]) -> set[int]:
    return {len(m.kernel_size) + 2 for m in modules if isinstance(m, _CONVOLUTIONS)}


def widths_near(way: Sequence[nn.Module], head: Sequence[nn.Module], ranks: set[int]) -> Widths:
    ranks = ranks | ranks_of_maps(m for part in head for m in part.modules())
    nearest_first = [*reversed(head), *reversed(way)] if ranks else []
    for index, module in enumerate(nearest_first):
        channels, widths = set[int](), set[int]()
        for layer in module.modules():
            sizes = [getattr(layer, name, None) for name in _SIZES]
            is_of_maps = isinstance(layer, (_CONVOLUTIONS, *_CHANNEL_NORMS))
            weight = getattr(layer, "weight", None)
            if not is_of_maps and type(weight) is nn.Parameter:
                sizes += weight.shape
            (channels if is_of_maps else widths).update(n for n in sizes if isinstance(n, int))
        if channels or widths:
            return tuple(ranks), tuple(channels), tuple(widths), index <= len(head)
    return tuple(ranks), (), (), False


_SIZES = (
    *("in_channels", "out_channels", "num_channels", "num_features"),
    *("in_features", "out_features", "embedding_dim", "hidden_size", "head_dim"),
)


def feature_sizes(model: nn.Module) -> set[int]:
    sizes = [getattr(layer, name, None) for layer in model.modules() for name in _SIZES]
    return {size for size in sizes if isinstance(size, int)}


def features_dim(shape: Sequence[int], near: Widths) -> int | None:
    """The features' dimension: 1 for a convolution's maps, else -1; None if no layer tells."""
    ranks, channels, widths, is_own = near
    if len(shape) not in ranks:
        return -1
    has_channels, has_width = shape[1] in channels, shape[-1] in widths
    if not has_channels:
        return -1 if has_width or shape[-1] in channels else None
    if not has_width:
        return 1
    # A block of a speech model has convolutions inside, and may get as many frames as channels.
    return -1 if is_own and len(shape) == 3 and shape[-1] in channels else None
