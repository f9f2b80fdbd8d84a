"""A sum over tokens that never holds the logits of all of them.

`LazyLogits` stand for logits that haven't been computed. `sum_over_tokens` takes the real tokens a
*chunk* at a time, in one of two ways:

- If it knows all that can have a gradient, it computes that gradient with the loss, which takes
  three matrix products, as plain torch does. Within a chunk the loss runs over *blocks* that fit
  the processor's cache, and each block's gradient overwrites its logits.
- Otherwise each chunk is a checkpoint, which is right for any code and takes four.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from accessmix.engines import graphs
from accessmix.errors import AccessError

SumOfRows = Callable[[list[Any], Tensor | None], Tensor]
"""A loss's sum over some tokens. It gets its arguments' rows, and maybe a mask of those."""
Recomputation = Callable[[], contextlib.AbstractContextManager[None]]
"""It is called before a chunk runs, and gives the context in which that runs again."""

_SMALLEST_VOCABULARY = 1024
_CHUNKS_IN_A_GRAPH = 16
"""A graph would be compiled anew for each number of chunks, so there their size varies instead."""


def _block_elements(device: torch.device) -> int:
    """An accelerator needs far more work than a CPU's cache holds, to hide its launches."""
    return 2**18 if device.type == "cpu" else 2**24


def is_large(tokens: int, classes: int, device: torch.device) -> bool:
    """Whether such logits take enough memory for chunks to be worth their steps."""
    return device.type != "meta" and tokens * classes > 2 * _block_elements(device)


def chunk_rows(classes: int, width: int, device: torch.device) -> int:
    """A chunk reads the whole weight, so a wider one needs more rows to keep the product busy."""
    least = 64 if device.type == "cpu" else 1024
    return max(least, min(width, 256), min(width // 4, 2048), _block_elements(device) // classes)


class LazyLogits(NamedTuple):
    """The logits `finish(layer(hidden))`, for a layer that treats each token by itself.

    It answers as a tensor of that shape would, as far as masks and shape checks ask.
    """

    hidden: Tensor
    classes: int
    weight: Tensor | None = None
    """With `bias`, it is the whole layer. If there is no `layer` either, `hidden` passes."""
    bias: Tensor | None = None
    layer: Callable[[Tensor], Tensor] | None = None
    finish: Callable[[Tensor], Any] | None = None
    """What follows the layer, such as a soft cap."""
    hides_parameters: bool = False
    """Whether `layer` or `finish` may use a tensor that needs a gradient."""
    recomputes: bool = False
    """Whether to keep no gradient of `weight` from the forward pass to backward."""
    needs_chunks: bool = False
    """Whether a loss has to go through `sum_over_tokens`, however few the logits are."""
    refusal: str = ""
    """Why only `SoftTargets` can read these logits, if that is so."""

    @property
    def shape(self) -> torch.Size:
        return torch.Size([*self.hidden.shape[:-1], self.classes])

    @property
    def device(self) -> torch.device:
        return self.hidden.device

    def dim(self) -> int:
        return self.hidden.dim()

    def roll(self, shift: int, axis: int) -> LazyLogits:
        return self._replace(hidden=self.hidden.roll(shift, axis))

    def detach(self) -> LazyLogits:
        hidden, weight, bias = [None if t is None else t.detach() for t in _tensors_of(self)]
        lazy, layer = self._replace(hidden=hidden, weight=weight, bias=bias), self.layer  # type: ignore[arg-type]
        if layer is not None:
            lazy = lazy._replace(layer=lambda rows: _without_gradient(layer, rows))
        if self.hides_parameters:
            lazy = lazy.then(lambda each: each.detach())._replace(hides_parameters=False)
        return lazy

    def then(self, function: Callable[[Tensor], Tensor]) -> LazyLogits:
        """The same logits, after a function of each token's that has no parameters."""
        return self._replace(finish=lambda raw: function(self.finished(raw)))

    def projected(self, hidden: Tensor) -> Tensor:
        if self.weight is not None:
            return F.linear(hidden, self.weight, self.bias)
        return hidden if self.layer is None else self.layer(hidden)

    def finished(self, raw: Tensor) -> Any:
        return raw if self.finish is None else self.finish(raw)

    def finished_rows(self, raw: Tensor) -> Any:
        """`finished`, for `[tokens, classes]`. A model's own code expects a batch around those."""
        return raw if self.finish is None else _first_of_batch(self.finish(raw[None]))

    def projected_rows(self, hidden: Tensor) -> Tensor:
        return self.projected(hidden) if self.layer is None else self.layer(hidden[None])[0]


def _without_gradient(layer: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
    with torch.no_grad():
        return layer(rows)


def _first_of_batch(value: Any) -> Any:
    # Unlike indexing, `squeeze` needs no new tensor in backward.
    if isinstance(value, Tensor):
        return value.squeeze(0)
    return type(value)(*[each.squeeze(0) if isinstance(each, Tensor) else each for each in value])


def materialized(value: Any) -> Any:
    """The whole logits if `value` is lazy, and else `value` itself."""
    if not isinstance(value, LazyLogits):
        return value
    if value.refusal:
        raise AccessError(value.refusal)
    return value.finished(value.projected(value.hidden))


def are_needed(arguments: Sequence[Any], even_if_whole: bool = False) -> bool:
    """Whether a loss is to run in chunks. Otherwise its arguments have to be `materialized`.

    With `even_if_whole`, a vocabulary's logits that exist already are spared their temporaries.
    """
    first, lazy = arguments[0], [each for each in arguments if isinstance(each, LazyLogits)]
    if any([each.needs_chunks for each in lazy]):
        return True
    sizes = [each.classes for each in lazy]
    is_whole = even_if_whole and not torch.compiler.is_compiling() and type(first) is Tensor
    if is_whole and first.shape[-1] >= _SMALLEST_VOCABULARY:
        sizes.append(first.shape[-1])
    tokens = first.shape[:-1].numel()
    return len(sizes) > 0 and is_large(tokens, max(sizes), first.device) and graphs.allows_chunks()


def sum_over_tokens(
    loss: SumOfRows,
    arguments: Sequence[Any],
    real: Tensor | None,
    is_known: bool,
    recomputation: Recomputation = contextlib.nullcontext,
) -> Tensor:
    """The sum of `loss` over the `real` positions of `arguments`, which have their features last.

    A loss `is_known` if it has no state, and uses no tensor but its arguments. Any other may run
    again in backward, inside `recomputation`.
    """
    rank, tokens = arguments[0].dim() - 1, arguments[0].shape[:-1].numel()
    columns = [_as_column(each, tokens, rank) for each in arguments]
    wide = [each for each in columns if isinstance(each, LazyLogits) and each.classes]
    device = wide[0].device
    real = None if real is None else real.reshape(-1)
    if torch.compiler.is_compiling():
        return _sum_in_graph(loss, columns, real, tokens, device)
    chunks, classes = _chunks_of(wide, real), max(each.classes for each in wide)
    needs_graph = torch.is_grad_enabled()
    if needs_graph and not (is_known and all(map(_is_transparent, wide))):
        return _sum_in_checkpoints(loss, columns, chunks, recomputation)
    work = _Work(loss, columns, chunks, max(_block_elements(device) // classes, 1))
    tensors = [each for column in columns for each in _tensors_of(column)]
    if needs_graph and any(each is not None and each.requires_grad for each in tensors):
        # The gradients of one are then told from those of another that it was computed from.
        aliases = [None if each is None else each.view_as(each) for each in tensors]
        return _Sum.apply(work, *aliases)  # type: ignore[no-any-return,no-untyped-call]
    return work.run(tensors, [False] * len(tensors), None)[0]


def rows_in_chunks(arguments: Sequence[Any], real: Tensor | None) -> Iterator[list[Any]]:
    """The rows of `arguments` at the `real` positions, all at once unless logits are large."""
    rank, tokens = arguments[0].dim() - 1, arguments[0].shape[:-1].numel()
    columns = [_as_column(each, tokens, rank) for each in arguments]
    wide = [each for each in columns if isinstance(each, LazyLogits) and each.classes]
    chunks = _chunks_of(wide, None if real is None else real.reshape(-1))
    for index in chunks if are_needed(arguments) else [torch.cat(list(chunks))]:
        yield [
            each.finished_rows(each.projected_rows(each.hidden[index.to(each.device)]))
            if isinstance(each, LazyLogits)
            else each
            for each in columns
        ]


def _chunks_of(wide: Sequence[LazyLogits], real: Tensor | None) -> Sequence[Tensor]:
    """The numbers of the real tokens, in chunks."""
    tokens, device = len(wide[0].hidden), wide[0].device
    index = torch.arange(tokens, device=device) if real is None else real.nonzero()[:, 0]
    widths = [each.hidden.shape[-1] for each in wide if each.weight is not None or each.layer]
    classes = max(each.classes for each in wide)
    return index.split(chunk_rows(classes, max(widths, default=0), device))  # type: ignore[no-any-return]


def _as_column(value: Any, tokens: int, rank: int) -> Any:
    """`value` with one row for each token. A tensor becomes logits that have no layer."""
    if isinstance(value, LazyLogits):
        return value._replace(hidden=value.hidden.reshape(tokens, value.hidden.shape[-1]))
    if not isinstance(value, Tensor):
        return value
    rows = value.reshape(tokens, *value.shape[rank:])
    return LazyLogits(rows, rows.shape[-1] if rows.dim() > 1 else 0)


def _is_transparent(column: LazyLogits) -> bool:
    """Whether all of its gradients can be computed here, with no graph through its layer."""
    return not (column.hides_parameters or (column.layer and column.hidden.requires_grad))


def _tensors_of(column: Any) -> tuple[Tensor | None, ...]:
    is_lazy = isinstance(column, LazyLogits)
    return (column.hidden, column.weight, column.bias) if is_lazy else (None, None, None)


def _with_tensors(columns: Sequence[Any], tensors: Sequence[Any]) -> list[Any]:
    return [
        each._replace(hidden=tensors[3 * i], weight=tensors[3 * i + 1], bias=tensors[3 * i + 2])
        if isinstance(each, LazyLogits)
        else each
        for i, each in enumerate(columns)
    ]


# One checkpoint for each chunk


def _sum_of_chunk(
    loss: SumOfRows, columns: Sequence[Any], kept: Tensor | None, *hidden: Tensor
) -> Tensor:
    lazy = [index for index, each in enumerate(columns) if isinstance(each, LazyLogits)]
    rows = list(columns)
    for place, index in enumerate(lazy):
        raw = columns[index].projected_rows(hidden[place])
        # The loss may work in place, and the chunk's input is read again in backward.
        rows[index] = columns[index].finished_rows(raw.clone() if raw is hidden[place] else raw)
    return loss(rows, kept)


def _sum_in_checkpoints(
    loss: SumOfRows,
    columns: Sequence[Any],
    chunks: Sequence[Tensor],
    recomputation: Recomputation = contextlib.nullcontext,
) -> Tensor:
    index, sizes = torch.cat(list(chunks)), [len(each) for each in chunks]
    lazy = [each for each in columns if isinstance(each, LazyLogits)]
    pieces = [each.hidden[index.to(each.device)].split(sizes) for each in lazy]
    run = functools.partial(_sum_of_chunk, loss, columns, None)

    def contexts() -> tuple[Any, Any]:
        return contextlib.nullcontext(), recomputation()

    # A weight that autocast keeps in its cache would have its gradient summed in half precision.
    with _Autocast(lazy[0].device).context(cache_enabled=False):
        sums = [
            checkpoint(run, *hidden, use_reentrant=False, context_fn=contexts)
            for hidden in zip(*pieces, strict=True)
        ]
    return torch.stack(sums).sum()


def _sum_in_graph(
    loss: SumOfRows, columns: list[Any], real: Tensor | None, tokens: int, device: torch.device
) -> Tensor:
    """A graph needs fixed shapes, so a real token stands in for each that isn't."""
    size = -(-tokens // _CHUNKS_IN_A_GRAPH)
    own = torch.arange(size * _CHUNKS_IN_A_GRAPH, device=device)
    index = own.clamp(max=tokens - 1)
    kept = own < tokens if real is None else (own < tokens) & real[index]
    index = torch.where(kept, index, kept.int().argmax()).view(_CHUNKS_IN_A_GRAPH, size)
    pieces = [each.hidden[index].unbind() for each in columns if isinstance(each, LazyLogits)]
    masks = kept.view(_CHUNKS_IN_A_GRAPH, size).unbind()

    def run(mask: Tensor, *hidden: Tensor) -> Tensor:
        return _sum_of_chunk(loss, columns, mask, *hidden)

    sums = [
        checkpoint(run, masks[number], *[each[number] for each in pieces], use_reentrant=False)
        for number in range(_CHUNKS_IN_A_GRAPH)
    ]
    return torch.stack(sums).sum()


# The gradient together with the loss


class _Autocast:
    """The state of autocast when this was made."""

    def __init__(self, device: torch.device) -> None:
        self._type, self._is_on = device.type, torch.is_autocast_enabled(device.type)
        self._dtype = torch.get_autocast_dtype(device.type)

    def context(self, **options: Any) -> torch.autocast:
        return torch.autocast(self._type, self._dtype, self._is_on, **options)

    def dtype_of_product(self, weight: Tensor) -> torch.dtype:
        return self._dtype if self._is_on and weight.dtype != torch.float64 else weight.dtype


class _Column:
    """One argument of the loss on its way through the chunks, and the sums of its gradients."""

    def __init__(self, logits: LazyLogits, needs: Sequence[bool], autocast: _Autocast) -> None:
        self.logits, self.needs_gradient = logits, any(needs)
        hidden, weight, bias = _tensors_of(logits)
        self.gradients = [
            torch.zeros_like(each, dtype=_wide(each.dtype) if place else None) if need else None  # type: ignore[arg-type,union-attr]
            for place, (each, need) in enumerate(zip((hidden, weight, bias), needs, strict=True))
        ]
        if weight is not None:
            dtype = autocast.dtype_of_product(weight)
            self._weight, self._bias = weight.to(dtype), None if bias is None else bias.to(dtype)
        self._buffer: Tensor | None = None

    def begin_chunk(self, index: Tensor) -> None:
        self._index = index.to(self.logits.device)
        self._hidden = self.logits.hidden[self._index]
        if self.logits.weight is None:
            self.raw = self.logits.projected_rows(self._hidden)
            return
        self._hidden = self._hidden.to(self._weight.dtype)
        if self._buffer is None:  # The first chunk is the largest.
            self._buffer = self._weight.new_empty(len(index), len(self._weight))
        self.raw = self._buffer[: len(index)]
        if self._bias is None:
            torch.mm(self._hidden, self._weight.T, out=self.raw)
        else:
            torch.addmm(self._bias, self._hidden, self._weight.T, out=self.raw)

    def end_chunk(self) -> None:
        """Take on the gradient, which `raw` holds by now."""
        of_hidden, of_weight, of_bias = self.gradients
        if of_hidden is not None:
            has_layer = self.logits.weight is not None
            rows = self.raw @ self._weight if has_layer else self.raw
            of_hidden[self._index] = rows.to(of_hidden.dtype)
        if of_weight is not None and of_weight.dtype == self.raw.dtype:
            of_weight.addmm_(self.raw.T, self._hidden)
        elif of_weight is not None:  # Half precision would lose the small sums of later chunks.
            step = max(len(of_weight) // 8, 1)
            for total, part in zip(of_weight.split(step), self.raw.split(step, 1), strict=True):
                total += part.T @ self._hidden
        if of_bias is not None:
            of_bias += self.raw.sum(0, dtype=of_bias.dtype)


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


class _Work:
    """One sum, which can be computed with its gradients now, in backward, or with a graph."""

    def __init__(
        self, loss: SumOfRows, columns: list[Any], chunks: Sequence[Tensor], block: int
    ) -> None:
        lazy = [each for each in columns if isinstance(each, LazyLogits)]
        self._loss, self._chunks, self._block = loss, chunks, block
        self._autocast = _Autocast(lazy[0].device)
        self._columns = _with_tensors(columns, [None] * 3 * len(columns))
        dtypes = [
            each.hidden.dtype
            if each.weight is None
            else self._autocast.dtype_of_product(each.weight)
            for each in lazy
        ]
        # In float16, a gradient underflows unless it has the scaler's factor from the start.
        self.waits_for_backward = torch.float16 in dtypes or any(each.recomputes for each in lazy)

    def run(
        self, tensors: Sequence[Any], needs: Sequence[bool], factor: Tensor | None
    ) -> tuple[Tensor, list[Tensor | None]]:
        """The sum, and `factor` times its gradient for each of the `tensors` that `needs` one."""
        arguments = [
            _Column(each, needs[3 * i : 3 * i + 3], self._autocast)
            if isinstance(each, LazyLogits)
            else each
            for i, each in enumerate(_with_tensors(self._columns, tensors))
        ]
        columns = [each for each in arguments if isinstance(each, _Column)]
        sums = []
        for index in self._chunks:
            with self._autocast.context():
                for column in columns:
                    column.begin_chunk(index)
                for start in range(0, max(len(index), 1), self._block):
                    sums.append(
                        self._run_block(arguments, slice(start, start + self._block), factor)
                    )
            with torch.autocast(index.device.type, enabled=False):
                for column in columns:
                    column.end_chunk()
        gradients = [getattr(each, "gradients", [None] * 3) for each in arguments]
        return torch.stack(sums).sum(), [each for three in gradients for each in three]

    def _run_block(self, arguments: list[Any], rows: slice, factor: Tensor | None) -> Tensor:
        values, wanted = list(arguments), []
        trains = any(getattr(each, "needs_gradient", False) for each in arguments)
        with graphs.graph_of_its_own() if trains else torch.no_grad():
            for place, column in enumerate(arguments):
                if isinstance(column, _Column):
                    raw = column.raw[rows].detach().requires_grad_(column.needs_gradient)
                    wanted += [raw] * column.needs_gradient
                    values[place] = column.logits.finished_rows(raw)
            total = self._loss(values, None)
        if wanted:
            gradients = torch.autograd.grad(total, wanted, factor, materialize_grads=True)
            for raw, gradient in zip(wanted, gradients, strict=True):
                raw.detach().copy_(gradient)
        return total.detach()

    def with_graph(self, tensors: Sequence[Any]) -> Tensor:
        with self._autocast.context():
            columns = _with_tensors(self._columns, tensors)
            return _sum_in_checkpoints(self._loss, columns, self._chunks)


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, work: _Work, *tensors: Tensor | None) -> Tensor:
        ctx.work, ctx.dtypes = work, [None if each is None else each.dtype for each in tensors]
        ctx.save_for_backward(*tensors)
        needs = [need and not work.waits_for_backward for need in ctx.needs_input_grad[1:]]
        total, gradients = work.run(tensors, needs, None)
        ctx.gradients = None if work.waits_for_backward else gradients
        return total

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        work, needs, gradients = ctx.work, ctx.needs_input_grad[1:], ctx.gradients
        ctx.gradients = None  # A second backward pass computes them anew.
        if torch.is_grad_enabled():  # The gradient itself is going to be differentiated.
            tensors = ctx.saved_tensors
            wanted = [each for each, need in zip(tensors, needs, strict=True) if need]
            found = iter(
                torch.autograd.grad(work.with_graph(tensors), wanted, factor, create_graph=True)
            )
            return None, *[next(found) if need else None for need in needs]
        if gradients is None:
            _, gradients = work.run(ctx.saved_tensors, needs, factor)
        else:
            gradients = [
                None if each is None else each.mul_(factor.to(each.device)) for each in gradients
            ]
        pairs = zip(gradients, ctx.dtypes, strict=True)
        return None, *[None if each is None else each.to(dtype) for each, dtype in pairs]
