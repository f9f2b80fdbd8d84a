"""`TokenLoss`: the base of every loss that is a mean of one value for each position."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from accessmix.engines.checkpoint import AsInForward
from accessmix.errors import AccessError, check_count
from accessmix.losses import chunks
from accessmix.losses.chunks import materialized
from accessmix.losses.maths import (
    Loss,
    check_dim,
    features_last,
    mismatch,
    read_mask,
    token_mean,
    tokens,
    widen,
)


class AlignedArguments(NamedTuple):
    """A loss's arguments with their features last, each already shifted."""

    tensors: Sequence[Any]
    real: Tensor | None
    """A mask that is true at the positions that count."""


class TokenLoss(Loss):
    """A mean over the real positions. Implement `per_token`; a term masks, counts and shifts.

    >>> class Peak(am.losses.TokenLoss):
    ...     def per_token(self, x):
    ...         return x.abs().amax(-1)
    >>> Peak()(torch.tensor([[1.0, -3.0], [9.0, 9.0]]), mask=torch.tensor([1, 0]))
    tensor(3.)

    A call takes the arguments of `per_token`, and then an optional mask.

    Args:
        dim: The dimension of the features. By default it is the last, or in a term on a
            convolution's maps, that of the channels.
        shift: Position t gets the further arguments of position t + shift. By default only a
            model's own `labels` are shifted, as the model's own loss shifts them.
    """

    dim: int | None = None
    shift: int | None = None
    ignore_index: int | None = None
    """The label whose positions don't count. If it is set, the second argument holds labels."""
    argument_names: ClassVar[tuple[str, ...]] = ()
    is_over_classes: ClassVar[bool] = False
    """Whether it takes logits, whose classes may be spread over ranks."""
    needs_dim: ClassVar[bool] = True
    """Whether the mean depends on which dimension holds the features."""

    def __init__(self, dim: int | None = None, shift: int | None = None) -> None:
        if dim is not None:
            self.dim = check_dim(dim)
        if shift is not None:
            self.shift = check_count(shift, "shift")

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.argument_names = tuple(inspect.signature(cls.per_token).parameters)[1:]
        if issubclass(cls, nn.Module) and not {"forward", "__call__"} & set(vars(cls)):
            # Whichever base comes first, a call has to run the module's hooks, which may gather it.
            cls.forward, cls.__call__ = TokenLoss.__call__, nn.Module.__call__  # type: ignore[method-assign]

    def per_token(self, *tensors: Any) -> Tensor:
        """One value for each of n positions, from that position's rows alone.

        Each argument is `[n, ...]`, with no padding. A batch may come in several calls.
        """
        raise AccessError(f"{type(self).__name__} is a TokenLoss, so it needs a per_token method.")

    def __call__(self, *given: Any, mask: Tensor | None = None, **named: Any) -> Tensor:
        if given and isinstance(given[0], AlignedArguments):
            return self._mean_in_chunks(*given[0])
        names = self.argument_names
        tensors = [*given, *[named[name] for name in names[len(given) :] if name in named]]
        if len(tensors) > len(names) + (mask is None) or len(tensors) != len(given) + len(named):
            raise TypeError(f"{type(self).__name__} takes {', '.join(names)} and a mask.")
        if len(tensors) > len(names):
            mask = tensors.pop()
        tensors = features_last(tensors, -1 if self.dim is None else self.dim)
        real = self.read_mask(tensors[0], mask)
        self.check_shapes(tensors)
        if self.shift:
            real = with_partners(real, None, tensors[0].shape[:-1], self.shift, -1, tensors[0])
            axis = tensors[0].dim() - 2
            tensors = [tensors[0], *[each.roll(-self.shift, axis) for each in tensors[1:]]]
        if self.ignore_index is not None:
            real = both(real, tensors[1].long() != self.ignore_index)
        return self._mean_in_chunks(tensors, real)

    def _mean_in_chunks(self, tensors: Sequence[Any], real: Tensor | None) -> Tensor:
        """`mean`, which sees a few tokens at a time if an argument is large and lazy."""
        is_library_code = self.is_library_code()
        if not (is_library_code and self.is_over_classes):
            tensors = [materialized(t) if getattr(t, "refusal", "") else t for t in tensors]
        if not chunks.are_needed(tensors, even_if_whole=is_library_code and self.is_over_classes):
            return self.mean([materialized(each) for each in tensors], real)

        def sum_of_rows(rows: list[Any], kept: Tensor | None) -> Tensor:
            return self.mean(rows, kept) * (len(rows[0]) if kept is None else kept.sum())

        total = chunks.sum_over_tokens(
            sum_of_rows, tensors, real, is_library_code, lambda: AsInForward([self])
        )
        return total / (
            max(tensors[0].shape[:-1].numel(), 1) if real is None else real.sum().clamp(min=1)
        )

    def is_library_code(self) -> bool:
        """Whether its values come from this library's code alone."""
        return type(self).per_token.__module__.startswith("accessmix.")

    def read_mask(self, tensor: Tensor, mask: Tensor | None) -> Tensor | None:
        return read_mask(self, tensor, mask)

    def check_shapes(self, tensors: Sequence[Any]) -> None:
        first = tensors[0]
        for other in tensors[1:]:
            if hasattr(other, "shape") and other.shape[: first.dim() - 1] != first.shape[:-1]:
                need = "arguments with the same positions"
                raise mismatch(self, need, first, other, "Keep other tensors on the loss itself.")

    def mean(self, tensors: Sequence[Any], real: Tensor | None) -> Tensor:
        first, kept = tensors[0], None
        rows = [
            each.reshape(first.shape[:-1].numel(), *each.shape[first.dim() - 1 :])
            if isinstance(each, Tensor)
            else each
            for each in tensors
        ]
        if real is not None:
            real = real.reshape(-1)
            if torch.compiler.is_compiling() or first.is_meta:
                # A graph needs fixed shapes, so a real position stands in for each that isn't.
                own = torch.arange(len(real), device=real.device)
                index, kept = torch.where(real, own, real.int().argmax()), real
            else:
                index = real.nonzero()[:, 0]
            rows = [each[index] if isinstance(each, Tensor) else each for each in rows]
        values = self.per_token(*rows)
        if not isinstance(values, Tensor) or values.shape != rows[0].shape[:1]:
            got = list(values.shape) if isinstance(values, Tensor) else type(values).__name__
            raise AccessError(
                f"{type(self).__name__}.per_token must return one value for each of its "
                f"{len(rows[0])} positions, but returned {got}. Reduce only over the features."
            )
        return token_mean(widen(values), kept)


class ReadyTokenLoss(TokenLoss):
    """A ready `TokenLoss`. It zeroes padding, as taking real positions out makes a GPU wait.

    A user's own `per_token` may give NaN for zeros, so it gets the real positions alone.
    """

    def check_shapes(self, tensors: Sequence[Any]) -> None:
        if len(tensors) > 1 and tensors[0].shape != tensors[1].shape:
            fix = "Give the term a head that maps the first onto the second."
            raise mismatch(self, "two tensors of one shape", tensors[0], tensors[1], fix)

    def mean(self, tensors: Sequence[Any], real: Tensor | None) -> Tensor:
        if not self.is_library_code():
            return super().mean([widen(each) for each in tensors], real)
        return token_mean(
            self.per_token(*[tokens(t, real) if isinstance(t, Tensor) else t for t in tensors]),
            real,
        )


def both(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    """Where two masks are true. None is a mask that is true everywhere."""
    if first is None or second is None:
        return second if first is None else first
    return first & second.to(first.device)


def with_partners(
    real: Tensor | None,
    documents: Tensor | None,
    positions: Sequence[int],
    shift: int,
    axis: int,
    like: Tensor,
) -> Tensor:
    """The real positions that have a real one `shift` later along `axis`, in their document."""
    if not positions:
        raise AccessError("shift needs positions to move along, but the tensor has only features.")
    shape = [1] * len(positions)
    shape[axis] = positions[axis]
    steps = torch.arange(positions[axis], device=like.device).view(shape)
    counts = ((steps < positions[axis] - shift) & (steps >= -shift)).expand(*positions)
    if real is not None:
        counts = counts & real & real.roll(-shift, axis)
    return counts if documents is None else counts & (documents == documents.roll(-shift, axis))
