"""The positions that one evaluation of a term averages over, from its masks, labels and shifts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from accessmix.core.sites.kinds import INPUT
from accessmix.engines.tensors import whole
from accessmix.errors import AccessError
from accessmix.losses.token_loss import TokenLoss, both, with_partners
from accessmix.model import positions
from accessmix.model.positions import BATCH_FIRST, IGNORED, MASK, TIME_FIRST, Tokens
from accessmix.training import devices
from accessmix.training.terms.criteria import CountedPositions, Criterion, Number
from accessmix.training.terms.sources import GivenInput, Input, TermInput
from accessmix.training.terms.term import AUTO, LABELS, Term

WRONG_MASK = (
    "A term's mask holds a negative number or a fraction. A mask is 0 at the padding, and a "
    "positive whole number elsewhere. For labels, write mask='labels'."
)


class Place(NamedTuple):
    """What the model says of one call of one site."""

    tokens: Tokens
    axes: str
    widths: positions.Widths
    may_be_scalars: bool
    """Whether the last layer has one output, so that a last dimension may have been squeezed."""
    label_shift: int | None
    labels_at: int | None = None
    """Which input is the very tensor that the model was given as its labels, under another key."""
    shifts: tuple[int, ...] = ()
    """The shifts of the heads' inputs. A position that lacks such a partner doesn't count."""


class MaskReading(NamedTuple):
    at: CountedPositions
    wrong: list[Tensor]
    """For each mask that was read, whether it holds values that no mask may."""
    deciding: list[int]
    """The term's sources whose values were read."""
    reads_mask: bool
    """Whether the mask of the call was read."""


class Basis(NamedTuple):
    """What a count was computed from, so that another batch's can be computed with no pass."""

    shape: tuple[int, ...]
    dims: list[int]
    """The dimensions of the positions."""
    tensors: list[tuple[str | None, Any, Any]]
    """Each tensor that was read: its name in a batch if it may have one, itself, and its `fn`."""
    axes: str
    count: Callable[[Sequence[Any]], Number] | None  # type: ignore[assignment]
    """A function that counts from another batch's tensors; None if only a pass can tell."""


def key_of(entry: Input) -> str | None:
    """An input's key in a batch. An argument of the model's call usually keeps its name there."""
    if isinstance(entry, GivenInput):
        return entry.key
    if isinstance(entry, TermInput):
        return None
    selector = entry.selectors[0]
    is_argument = selector.kind is INPUT and len(selector.pattern) == 1 and not entry.from_teacher
    return selector.pattern[0] if is_argument else None


def name_of(entry: Input) -> str:
    """The name that says how to read an input, which an `fn` takes away."""
    key = key_of(entry)
    return key if key is not None and entry.fn is None else f"input {key or ''}".strip()


def read_masks(
    term: Term,
    criterion: Criterion,
    loss: Any,
    shape: Sequence[int],
    values: Sequence[Any],
    place: Place,
    like: Any,
) -> MaskReading:
    """The positions that count, from the sources' `values`. `like` is on the loss's device."""
    sources, tokens = term.loss_sources(), place.tokens
    deciding = [i for i in range(len(term.inputs)) if criterion.target_decides]
    if not criterion.follows_masks:
        return MaskReading(CountedPositions(), [], deciding, False)
    dim = _features(criterion, loss, shape, place)
    sizes = [shape[index] for index in criterion.positions(shape, dim)]
    axes_ = BATCH_FIRST if criterion.pairs_tokens else place.axes
    wrong: list[Tensor] = []

    def laid(own: Tokens, is_written: bool) -> Tensor | None:
        is_tensor = isinstance(own.mask, Tensor)
        as_it_is = (
            is_written and is_tensor and (own.mask.dim() != 4 or own.mask.shape == tuple(sizes))
        )
        table, is_wrong = positions.real_tokens(own, as_it_is)
        wrong.extend([] if is_wrong is None else [is_wrong.to(like.device)])
        return positions.laid_mask(table.to(like.device), own.name, sizes, axes_, is_written)

    # The loss's own mask says which tokens are real. The term's only chooses among the positions.
    real, chosen, labelled, is_auto = None, None, None, term.mask is not None
    mask_shift = sources[-1].shift if len(sources) > len(term.inputs) else None
    for index in (criterion.mask_index, len(term.inputs)):
        if index is None or index >= len(sources) or values[index] is None or index in deciding:
            continue
        deciding.append(index)
        name = name_of(sources[index])
        own = Tokens(values[index], name, length=tokens.length if name == MASK else None)
        if name == LABELS:
            labelled = laid(own, True)
        elif index < len(term.inputs):
            real, is_auto = laid(own, True), False
            tokens = own if name == MASK and own.mask.dim() == 4 else tokens
        else:
            chosen, is_auto = laid(own, True), False
    reads_mask = is_auto and (tokens.mask is not None or bool(tokens.doubt))
    if reads_mask and criterion.target_decides and not _fits(tokens, sizes, axes_):
        reads_mask = False  # Class indices say which of them count, as after a shift by hand.
    if reads_mask and tokens.doubt:
        raise AccessError(f"{tokens.doubt}, so set the term's mask to the one that is this site's.")
    real = laid(tokens, False) if reads_mask else real

    shifts = [
        _shift(loss, name_of(entry) == LABELS or i == place.labels_at, values[i], place)
        if entry.shift is None
        else entry.shift * (values[i] is not None)
        for i, entry in enumerate(term.inputs)
    ]
    if mask_shift is None and labelled is not None:
        mask_shift = _label_shift(labelled, place, "write the mask yourself")
    if labelled is None and chosen is None:
        mask_shift = 0  # It is optional, and absent.
    every_shift = {*shifts, *place.shifts, mask_shift or 0} - {0}
    if place.shifts and len(sizes) != 2:
        raise AccessError(
            "an input of its head has a shift, so the loss needs the positions [batch, tokens], "
            f"and not {sizes}."
        )
    axis = 0 if place.axes == TIME_FIRST and len(sizes) == 2 else -1
    documents = None
    if criterion.pairs_tokens or criterion.reads_documents or every_shift:
        documents = positions.laid_documents(tokens, sizes, axes_)
        documents = None if documents is None else documents.to(like.device)
    counts = real
    for shift in every_shift:
        counts = both(counts, with_partners(real, documents, sizes, shift, axis, like))
    for mask in (chosen, labelled):
        counts = both(
            counts, mask.roll(-mask_shift, axis) if mask_shift and mask is not None else mask
        )
    for index in _label_inputs(term, criterion, loss):
        target = values[index]
        if isinstance(target, Tensor) and target.shape == tuple(sizes):
            deciding.append(index)
            # As uint8, an ignore_index of -100 would equal the class 156.
            ignored = IGNORED if loss.ignore_index is None else loss.ignore_index
            has_label = whole(target).to(like.device).long() != ignored
            counts = both(
                counts, has_label.roll(-shifts[index], axis) if shifts[index] else has_label
            )
    at = CountedPositions(dim, counts, documents, tuple(shifts), axis)
    return MaskReading(
        at, wrong, deciding, reads_mask or (documents is not None and tokens.mask is not None)
    )


def basis_of(
    term: Term,
    criterion: Criterion,
    loss: Any,
    shape: Sequence[int],
    values: Sequence[Any],
    place: Place,
    found: MaskReading,
) -> Basis:
    sources, tokens, deciding = term.loss_sources(), place.tokens, found.deciding
    deciding = [
        i
        for i in deciding
        if isinstance(values[i], Tensor) and not _is_soft(i, values[i], criterion)
    ]
    fields = {"mask": tokens.name} if found.reads_mask else {}
    if found.at.documents is not None:
        fields |= {"position_ids": "position_ids", "cu_seq_lens": "cu_seq_lens_q"}
    fields = {field: name for field, name in fields.items() if getattr(tokens, field) is not None}
    tensors = [(name, getattr(tokens, field), None) for field, name in fields.items()]
    tensors += [(key_of(sources[i]), values[i], sources[i].fn) for i in deciding]  # type: ignore[misc]
    bare = place._replace(tokens=Tokens(name=tokens.name))
    dims = criterion.positions(shape, found.at.dim)
    axes_ = BATCH_FIRST if criterion.pairs_tokens else place.axes
    sizes = [shape[dim] for dim in dims]
    ways = [_way_to_sizes(sizes, str(name), tensor, axes_) for name, tensor, _ in tensors]
    index, way = max(((i, w) for i, w in enumerate(ways) if w), default=(0, None))

    def count(tensors: Sequence[Any]) -> Number:
        assert way is not None
        other = list(shape)
        for dim, size in zip(dims, way(tensors[index].shape), strict=True):
            other[dim] = size
        own = bare._replace(tokens=bare.tokens._replace(**dict(zip(fields, tensors, strict=False))))
        by_index = dict(zip(deciding, tensors[len(fields) :], strict=True))
        values = [by_index.get(each) for each in range(len(sources))]
        at = read_masks(term, criterion, loss, other, values, own, tensors[0]).at
        return criterion.count(loss, other, values[: len(term.inputs)], at)

    needs_pass = place.axes == positions.ROWS or tokens.length is not None
    # Without a tensor to count from, the count has to grow with the site's size.
    by_size = not tensors and found.at.real is None and not criterion.reads_documents
    is_told = not (needs_pass or criterion.counts_scores) and (way is not None or by_size)
    return Basis(tuple(shape), dims, tensors, axes_, count if is_told else None)  # type: ignore[arg-type]


def _way_to_sizes(
    sizes: list[int], name: str, tensor: Tensor, axes_: str
) -> Callable[[Sequence[int]], Sequence[int]] | None:
    """A function from the shape of a mask or of labels to the sizes of the site's positions."""
    is_torchs = name == MASK or name.endswith(positions.PADDING_MASK)
    if list(tensor.shape) == sizes and not (is_torchs and axes_ == TIME_FIRST):
        return lambda shape: shape
    if tensor.dim() not in (2, 4):
        return None
    rows, length = tensor.shape[0], tensor.shape[-1]
    ways: dict[str | None, Callable[[Sequence[int]], Sequence[int]]] = {
        BATCH_FIRST: lambda shape: (shape[0], shape[-1]),
        TIME_FIRST: lambda shape: (shape[-1], shape[0]),
        positions.FLAT: lambda shape: (shape[0] * shape[-1],),
        positions.BY_HEAD: lambda shape: (shape[0], sizes[1], shape[-1]),
        positions.EXAMPLES: lambda shape: (shape[0], *sizes[1:])[: len(sizes)],
    }
    way = ways.get(positions.layout_of(sizes, (rows, length), axes_))
    return way if way is not None and list(way(tensor.shape)) == sizes else None


def _is_soft(index: int, value: Tensor, criterion: Criterion) -> bool:
    return criterion.target_decides and index == 0 and value.is_floating_point()


def _fits(tokens: Tokens, sizes: Sequence[int], axes_: str) -> bool:
    is_readable = isinstance(tokens.mask, Tensor) and tokens.mask.dim() in (2, 4)
    return is_readable and positions.layout_of(sizes, tokens.shape(), axes_) is not None


def _features(criterion: Criterion, loss: Any, shape: Sequence[int], place: Place) -> int:
    written = criterion.written_dim(loss)
    if written is not None:
        return written
    if criterion.reads_router or place.axes == positions.BY_HEAD:
        return -1
    is_squeezed = place.may_be_scalars and len(shape) == 2 and shape[1] != 1
    if is_squeezed and not criterion.needs_dim and _fits(place.tokens, shape, place.axes):
        return len(shape)
    dim = positions.features_dim(shape, place.widths)
    if dim is None and criterion.needs_dim and not _fits(place.tokens, shape[:-1], place.axes):
        raise AccessError(
            f"a tensor of shape {list(shape)} may be a convolution's maps, so its features may not "
            f"come last. Write {type(loss).__name__}(dim=1) for channels, or dim=-1."
        )
    return -1 if dim is None else dim


def _label_inputs(term: Term, criterion: Criterion, loss: Any) -> list[int]:
    if not isinstance(loss, TokenLoss):
        return []
    own = term.inputs[: criterion.mask_index]
    has_target = loss.ignore_index is not None
    return [i for i, entry in enumerate(own) if name_of(entry) == LABELS or (has_target and i == 0)]


def _shift(loss: Any, is_labels: bool, value: Any, place: Place) -> int:
    if not isinstance(loss, TokenLoss):
        return 0
    if loss.shift is not None:
        return loss.shift
    is_labels = is_labels and isinstance(value, Tensor)
    return _label_shift(value, place, "set the loss's shift") if is_labels else 0


def _label_shift(labels: Tensor, place: Place, fix: str) -> int:
    if labels.dim() != 2:
        return 0  # These are the labels of examples, or of pixels.
    if place.label_shift is None:
        raise AccessError(
            "the model takes labels, but how far ahead its own loss looks in them can't be read. "
            f"So {fix}: a causal language model's position t predicts the label at t + 1."
        )
    return place.label_shift


def shifted(value: Any, shift: int, site: Any, place: Place) -> Any:
    """A head's input, with each position's value from `shift` later in its document, or else 0."""
    sizes = tuple(getattr(site, "shape", ()))[:-1]
    if len(sizes) != 2 or not isinstance(value, Tensor) or tuple(value.shape[:2]) != sizes:
        raise AccessError(
            "an input of its head has a shift, so it and the tensor have to start with the same "
            f"[batch, tokens]. They are {list(getattr(value, 'shape', ()))} and "
            f"{list(getattr(site, 'shape', ()))}."
        )
    real, documents = devices.moved(
        positions.laid_tokens(place.tokens, sizes, place.axes), value.device
    )
    axis = 0 if place.axes == TIME_FIRST else 1
    has_value = with_partners(real, documents, sizes, shift, axis, value)
    lacks = ~has_value.reshape(*sizes, *[1] * (value.dim() - 2))
    return value.roll(-shift, axis).masked_fill(lacks, 0)


def labels_at(term: Term, loss: Any, target: object, tokens: Tokens) -> int | None:
    """The index of the input that is the model's labels under another key, if one is.

    Tokens often serve as their own labels, but are never the labels by name.
    """
    has_target = isinstance(loss, TokenLoss) and loss.ignore_index is not None
    is_labels = has_target and isinstance(target, Tensor) and target is tokens.labels
    return 0 if is_labels and name_of(term.inputs[0]) != "input_ids" else None


def needs_label_shift(term: Term, loss: Any) -> bool:
    names = [name_of(entry) for entry in term.loss_sources() if entry.shift is None]
    if term.inputs and all(entry.shift is not None for entry in term.loss_sources()):
        return False
    if getattr(loss, "ignore_index", None) is not None and getattr(loss, "shift", 0) is None:
        return True
    return LABELS in names and (term.mask != AUTO or type(loss).__module__.split(".")[0] != "torch")
