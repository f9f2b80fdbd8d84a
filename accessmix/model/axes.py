"""What the layers around a site say of its dimensions: which are tokens, and which features."""

from __future__ import annotations

from collections.abc import Sequence

from torch import nn

from accessmix.core.sites.function_names import ATTENTION
from accessmix.core.sites.kinds import FUNCTION, SiteKind
from accessmix.model.positions import BATCH_FIRST, BY_HEAD, EITHER, ROWS, TIME_FIRST

Widths = tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...], bool]
"""The ranks of the model's convolutional maps; the channels, and the widths of last dimensions, in
the nearest module that has any; and whether that is the site's own. Dynamo takes only plain tuples
as constants."""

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
    """`way` leads from the root to the site's module."""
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


def ranks_of_maps(module: nn.Module) -> set[int]:
    return {len(m.kernel_size) + 2 for m in module.modules() if isinstance(m, _CONVOLUTIONS)}


def widths_near(way: Sequence[nn.Module], head: Sequence[nn.Module], ranks: set[int]) -> Widths:
    ranks = ranks.union(*map(ranks_of_maps, head))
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
    """1 for a convolution's maps, and else -1. None if the layers don't tell."""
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
