"""`Criterion`: what one kind of loss averages over, and how it is called with a mask."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accessmix import losses
from accessmix.engines.tensors import whole
from accessmix.engines.vocabulary import has_sharded_classes
from accessmix.errors import AccessError
from accessmix.losses import chunks
from accessmix.losses.chunks import LazyLogits, materialized
from accessmix.losses.maths import features_last, mismatch, tokens, widen
from accessmix.losses.routing import Routing, sequence_lengths, sequence_numbers
from accessmix.losses.token_loss import AlignedArguments, both
from accessmix.model import routers

COUNTED, SUM, EXAMPLES, MICRO_BATCH = "counted", "sum", "examples", "micro-batch"
"""The ways in which a loss averages. It is a mean that gives its own count, a sum, or a mean over
examples by contract. Or it compares one micro-batch's examples, so has no value for a larger
batch."""

Number = Tensor | float
Call = Callable[..., Any]
"""A function that calls the loss, with the gradients of its parameters behind the term's gate."""


class CountedPositions(NamedTuple):
    """The positions that one call of a loss averages over."""

    dim: int = -1
    """The dimension of the features; one past the last if each element is a position."""
    real: Tensor | None = None
    documents: Tensor | None = None
    shifts: tuple[int, ...] = ()
    """For each input, how far along `axis` it is moved."""
    axis: int = -1
    routed: routers.RouterCall | None = None
    in_step: Callable[[Tensor], Tensor] | None = None
    """A function that adds an expert's assignments up over the ranks and the step so far."""


class Criterion:
    """How a kind of loss counts and is called. An unknown function gets whole tensors, as here."""

    averaging = EXAMPLES
    follows_masks = False
    mask_index: int | None = None
    """Which of the term's inputs is a mask, if there are that many."""
    target_decides = False
    """Whether the count depends on the values of the first input."""
    needs_dim = False
    keeps_arguments = True
    """Whether the loss is sure not to change its arguments in place."""
    reads_router = False
    pairs_tokens = False
    counts_scores = False
    """Whether `value` gives the count too, as that depends on what the site holds."""

    takes_lazy_logits = False
    takes_sharded_classes = False
    takes_keywords = False
    reads_documents = False
    moves_bias = False
    """Whether it changes a router's bias, and has no gradient."""

    @property
    def takes_shifts(self) -> bool:
        """Whether each position stands by itself, so that any can be left out."""
        return self.follows_masks and not self.pairs_tokens

    def aligned(self, tensors: Sequence[Any], at: CountedPositions) -> list[Any]:
        """The loss's arguments, each moved by its shift."""
        first, *inputs = tensors
        if not any(at.shifts):
            return list(tensors)
        dims = self.positions(first.shape, at.dim)
        for index, each in enumerate(inputs):
            rank = len(getattr(each, "shape", ()))
            axis = dims[at.axis] if rank == first.dim() else at.axis % len(dims)
            is_moved = at.shifts[index] and rank > axis  # Another shape is refused by the loss.
            inputs[index] = each.roll(-at.shifts[index], axis) if is_moved else each
        return [first, *inputs]

    def written_dim(self, loss: Any) -> int | None:
        return getattr(loss, "dim", None)

    def positions(self, shape: Sequence[int], dim: int) -> list[int]:
        """The dimensions that the positions are in."""
        return [
            index for index in range(len(shape)) if index != (dim if dim >= 0 else dim + len(shape))
        ]

    def count(
        self, loss: Any, shape: Sequence[int], inputs: Sequence[Any], at: CountedPositions
    ) -> Number:
        if at.real is not None:
            return at.real.sum()
        return math.prod([shape[index] for index in self.positions(shape, at.dim)])

    def value(self, loss: Any, call: Call, tensors: Sequence[Any], at: CountedPositions) -> Any:
        return call(*tensors)


class _Function(Criterion):
    keeps_arguments, takes_keywords = False, True

    def __init__(self, summed: bool) -> None:
        self.averaging = SUM if summed else EXAMPLES


class _TokenLoss(Criterion):
    averaging, follows_masks = COUNTED, True

    def __init__(self, loss: losses.TokenLoss) -> None:
        self.mask_index, self.needs_dim = len(loss.argument_names) - 1, loss.needs_dim
        self.keeps_arguments = loss.is_library_code()
        self.reads_router = isinstance(loss, losses.RouterZ)
        self.takes_lazy_logits = True
        self.takes_sharded_classes = loss.is_over_classes and loss.is_library_code()

    def value(self, loss: Any, call: Call, tensors: Sequence[Any], at: CountedPositions) -> Any:
        first, *inputs = with_features_last(tensors[: len(loss.argument_names)], at.dim)
        loss.check_shapes([first, *inputs])
        return call(AlignedArguments([first, *inputs], at.real))


def with_features_last(tensors: Sequence[Any], dim: int) -> list[Any]:
    shape = tensors[0].shape
    if dim != len(shape):
        return features_last(tensors, dim)
    return [t[..., None] if isinstance(t, Tensor) and t.shape == shape else t for t in tensors]


class _BatchLoss(Criterion):
    averaging, follows_masks, mask_index = MICRO_BATCH, True, 1

    def __init__(self, needs_dim: bool) -> None:
        self.needs_dim = needs_dim

    def value(self, loss: Any, call: Call, tensors: Sequence[Any], at: CountedPositions) -> Any:
        if self.needs_dim:
            return loss.along_last(*with_features_last(tensors[:2], at.dim), at.real)
        return call(
            *(tensors[:2] if at.real is None else with_features_last(tensors[:2], at.dim)), at.real
        )


class _Dispersion(Criterion):
    averaging, follows_masks, mask_index = MICRO_BATCH, True, 0

    def value(self, loss: Any, call: Call, tensors: Sequence[Any], at: CountedPositions) -> Any:
        first = tensors[0] if at.real is None else with_features_last(tensors[:1], at.dim)[0]
        return call(first, at.real)


class _Balance(Criterion):
    follows_masks, mask_index, reads_router, takes_shifts = True, 0, True, False

    def __init__(self, sync: bool) -> None:
        self.averaging = COUNTED if sync else MICRO_BATCH

    def written_dim(self, loss: Any) -> int:
        return -1

    def value(self, loss: Any, call: Call, tensors: Sequence[Any], at: CountedPositions) -> Any:
        routing = Routing.of(*_chosen_and_scores(loss, tensors[0], at), at.real)
        if at.in_step is None:
            return routing.balance(routing.assignments)
        numbers = at.in_step(routing.assignments)
        return routing.balance(numbers[:-1]) * numbers[-1]


def _chosen_and_scores(loss: Any, site: Tensor, at: CountedPositions) -> tuple[Tensor, Tensor]:
    logits, routed = tokens(site, at.real), at.routed
    if routed is not None and routed.top_k and loss.top_k not in (None, routed.top_k):
        raise AccessError(
            f"top_k is {loss.top_k}, but the model sends each token to {routed.top_k} of its "
            "experts. Leave top_k out."
        )
    chosen = loss.largest(logits) if routed is None or routed.chosen is None else routed.chosen
    scores = routers.probabilities(logits, "softmax" if routed is None else routed.scoring)
    return whole(chosen), scores


class _BiasBalance(_Balance):
    moves_bias = True

    def __init__(self) -> None:
        self.averaging = MICRO_BATCH

    def value(self, loss: Any, call: Call, tensors: Sequence[Any], at: CountedPositions) -> Any:
        if at.routed is None or at.routed.chosen is None:
            raise AccessError(
                "RouterBias can't see which experts were chosen. Select the router's own logits, "
                "with no head."
            )
        load = Routing.of(*_chosen_and_scores(loss, tensors[0].detach(), at), at.real).assignments
        if at.in_step is not None:
            at.in_step(load)
        return load.new_zeros(())


class _SequenceBalance(_Balance):
    reads_documents = True

    def __init__(self) -> None:
        self.averaging = COUNTED

    def count(
        self, loss: Any, shape: Sequence[int], inputs: Sequence[Any], at: CountedPositions
    ) -> Number:
        numbers = sequence_numbers(shape[:-1], at.documents, at.real)
        return (sequence_lengths(numbers, at.real) > 0).sum()

    def value(self, loss: Any, call: Call, tensors: Sequence[Any], at: CountedPositions) -> Any:
        return loss.of_routing(*_chosen_and_scores(loss, tensors[0], at), at.real, at.documents)


class _PairsOfTokens(Criterion):
    averaging, follows_masks, mask_index, pairs_tokens = COUNTED, True, 1, True

    def __init__(self, counts_scores: bool) -> None:
        self.counts_scores = counts_scores

    def written_dim(self, loss: Any) -> int:
        return -1

    def positions(self, shape: Sequence[int], dim: int) -> list[int]:
        return [0, len(shape) - 2] if len(shape) > 2 else []

    def value(self, loss: Any, call: Call, tensors: Sequence[Any], at: CountedPositions) -> Any:
        method = loss.mean_and_count if self.counts_scores else loss.in_documents
        return method(*tensors[:2], at.real, at.documents)


class _Rows(Criterion):
    """A mean over some whole dimensions of its first argument."""

    averaging = COUNTED

    def __init__(self, dims: Callable[[int], list[int]], reduction: str = "mean") -> None:
        self.dims, self.averaging = dims, reduction if reduction in (SUM, MICRO_BATCH) else COUNTED

    def positions(self, shape: Sequence[int], dim: int) -> list[int]:
        return self.dims(len(shape))


class _TorchLoss(Criterion):
    """One of torch's losses that gives a value for each element, or for each row."""

    follows_masks = True

    def __init__(self, function: Callable[..., Tensor], loss: object) -> None:
        self.function = function
        known = [name for name in inspect.signature(function).parameters if name != "reduction"]
        self.names = [name for name in known[2:] if name in _options(loss, known)]
        self.reduction = _options(loss, ["reduction"]).get("reduction", "mean")
        self.averaging = SUM if self.reduction == "sum" else COUNTED
        self.is_by_row = function in _BY_ROW.values()

    def count(
        self, loss: Any, shape: Sequence[int], inputs: Sequence[Any], at: CountedPositions
    ) -> Number:
        rows = super().count(loss, shape, inputs, at)
        if self.reduction == "batchmean":
            return rows if len(shape) <= 2 and at.dim != len(shape) else shape[0]
        return rows if self.is_by_row or not shape or at.dim == len(shape) else rows * shape[at.dim]

    def value(self, loss: Any, call: Call, tensors: Sequence[Any], at: CountedPositions) -> Any:
        shape, real = tensors[0].shape, at.real
        if real is None:
            return call(*tensors)
        # The padding may hold NaN, which its gradient of 0 would hand back.
        wide = real if at.dim == len(shape) else real.unsqueeze(at.dim)
        tensors = [
            torch.where(wide, t, 0) if getattr(t, "shape", None) == shape else t for t in tensors
        ]
        values = self.function(*tensors, **_options(loss, self.names), reduction="none")
        if not self.is_by_row and values.shape != shape:
            raise AccessError(
                f"its arguments broadcast from {list(shape)} to {list(values.shape)}, so the mask "
                "doesn't fit. Give both one shape."
            )
        total = torch.where(real if self.is_by_row else wide, values, 0.0).sum()
        count = self.count(loss, shape, (), at)
        return total if self.averaging == SUM else total / (count + (count == 0))


class _TorchClassLoss(_TorchLoss):
    target_decides = True

    def __init__(self, function: Callable[..., Tensor], loss: object) -> None:
        super().__init__(function, loss)
        self.is_by_row = True
        self.takes_lazy_logits = function is F.cross_entropy
        self.takes_sharded_classes = (
            self.takes_lazy_logits and _options(loss, ["weight"]).get("weight") is None
        )

    def written_dim(self, loss: Any) -> int:
        return 1

    def positions(self, shape: Sequence[int], dim: int) -> list[int]:
        return super().positions(shape, min(1, len(shape) - 1))

    def count(
        self, loss: Any, shape: Sequence[int], inputs: Sequence[Any], at: CountedPositions
    ) -> Number:
        if not inputs or not isinstance(inputs[0], Tensor) or inputs[0].is_floating_point():
            return super().count(loss, shape, inputs, at)
        options, target = _options(loss, self.names), whole(inputs[0]).long()
        target = target.roll(-at.shifts[0], at.axis) if any(at.shifts[:1]) else target
        counts: Any = both(target != options.get("ignore_index", -100), at.real)
        weight = inputs[1] if len(inputs) > 1 else options.get("weight")
        if weight is None:
            return counts.sum()  # type: ignore[no-any-return]
        weight = whole(weight).detach().float()
        of_targets: Tensor = weight[target.clamp(0, len(weight) - 1).to(weight.device)]
        return of_targets.where(counts.to(weight.device), 0.0).sum()

    def value(self, loss: Any, call: Call, tensors: Sequence[Any], at: CountedPositions) -> Any:
        shape, target = tensors[0].shape, tuple(getattr(tensors[1], "shape", ()))
        if len(shape) > 2 and target == shape[:-1] != (shape[0], *shape[2:]):
            raise AccessError(
                f"torch's loss takes the classes from dimension 1, but {list(shape)} has them "
                "last. Use am.losses.DeepSupervision()."
            )
        if isinstance(tensors[0], LazyLogits):
            if len(tensors) == 2 and chunks.are_needed(tensors):
                return self._value_in_chunks(loss, tensors[0], tensors[1], at)
            tensors = [materialized(each) for each in tensors]
        if at.real is None or tensors[1].is_floating_point():
            return super().value(loss, call, tensors, at)
        ignored = _options(loss, self.names).get("ignore_index", -100)
        return call(tensors[0], torch.where(at.real, tensors[1].long(), ignored), *tensors[2:])

    def _value_in_chunks(
        self, loss: Any, logits: LazyLogits, target: Any, at: CountedPositions
    ) -> Tensor:
        options, target = _options(loss, self.names), materialized(target)
        ignored, is_soft = options.get("ignore_index", -100), target.is_floating_point()
        if target.shape != (logits.shape if is_soft else logits.shape[:-1]):
            raise mismatch(loss, "logits [tokens, classes] and a target", logits, target, "")

        def sum_of_rows(rows: list[Any], kept: Tensor | None) -> Tensor:
            if has_sharded_classes(rows[0]) and not is_soft:
                ready = losses.DeepSupervision(options.get("label_smoothing", 0.0))
                return ready.per_token(*rows).sum()
            values = F.cross_entropy(whole(rows[0]), rows[1], **options, reduction="none")
            return widen(values if kept is None else torch.where(kept, values, 0.0)).sum()

        real = at.real if is_soft else both(target != ignored, at.real)
        total = chunks.sum_over_tokens(sum_of_rows, [logits, target], real, is_known=True)
        count = self.count(loss, logits.shape, [target], at._replace(shifts=()))
        return total if self.averaging == SUM else total / (count + (count == 0))


def _options(loss: Any, names: Sequence[str]) -> dict[str, Any]:
    """A loss's options, read at each call, as a module's may have been changed or moved."""
    if isinstance(loss, functools.partial):
        return {name: loss.keywords[name] for name in names if name in loss.keywords}
    return {n: getattr(loss, n) for n in names if isinstance(loss, nn.Module) and hasattr(loss, n)}


_Table = dict[type, Callable[..., Tensor]]
_BY_ELEMENT: _Table = {
    nn.MSELoss: F.mse_loss,
    nn.L1Loss: F.l1_loss,
    nn.SmoothL1Loss: F.smooth_l1_loss,
    nn.HuberLoss: F.huber_loss,
    nn.BCELoss: F.binary_cross_entropy,
    nn.BCEWithLogitsLoss: F.binary_cross_entropy_with_logits,
    nn.KLDivLoss: F.kl_div,
    nn.PoissonNLLLoss: F.poisson_nll_loss,
    nn.GaussianNLLLoss: F.gaussian_nll_loss,
    nn.SoftMarginLoss: F.soft_margin_loss,
    nn.HingeEmbeddingLoss: F.hinge_embedding_loss,
    nn.MarginRankingLoss: F.margin_ranking_loss,
}
_BY_ROW: _Table = {
    nn.CosineEmbeddingLoss: F.cosine_embedding_loss,
    nn.TripletMarginLoss: F.triplet_margin_loss,
    nn.TripletMarginWithDistanceLoss: F.triplet_margin_with_distance_loss,
    nn.MultiMarginLoss: F.multi_margin_loss,
    nn.MultiLabelMarginLoss: F.multilabel_margin_loss,
    nn.MultiLabelSoftMarginLoss: F.multilabel_soft_margin_loss,
}
_OVER_CLASSES: _Table = {nn.CrossEntropyLoss: F.cross_entropy, nn.NLLLoss: F.nll_loss}
_TORCHS: _Table = {**_BY_ELEMENT, **_BY_ROW, **_OVER_CLASSES, nn.CTCLoss: F.ctc_loss}


def criterion_of(loss: Any, summed: bool) -> Criterion:
    known = _of_torchs(loss) or _of_ours(loss)
    if known is not None and summed and known.averaging != SUM:
        raise AccessError("summed is for a function of your own, and this loss is a mean.")
    return known or _Function(summed)


def _of_torchs(loss: Any) -> Criterion | None:
    is_partial = isinstance(loss, functools.partial) and not loss.args
    function = _TORCHS.get(type(loss), loss.func if is_partial else loss)
    if not any(function is each for each in _TORCHS.values()):
        return None
    options = _options(loss, ["reduction", "size_average", "reduce", "weight"])
    reduction = options.pop("reduction", "mean")
    if function not in (F.mse_loss, F.l1_loss):  # Only these two divide by their weights' sum.
        options.pop("weight", None)
    if reduction == "none" or any(value is not None for value in options.values()):
        return None
    if function is F.ctc_loss:
        return _Rows(lambda rank: [1] * (rank == 3), reduction)
    return (_TorchClassLoss if function in _OVER_CLASSES.values() else _TorchLoss)(function, loss)


def _of_ours(loss: Any) -> Criterion | None:
    call = (
        loss.forward if isinstance(loss, nn.Module) else loss.__call__ if callable(loss) else None
    )
    if not str(getattr(call, "__module__", "")).startswith("accessmix.losses."):
        if isinstance(loss, losses.TokenLoss) and not loss.is_library_code():
            raise AccessError(
                f"{type(loss).__name__} is a TokenLoss with a call of its own, which a term can't "
                "mask or count. Leave out __call__ and forward, and write only per_token."
            )
        return None  # A subclass with a call of its own may average over anything.
    if isinstance(loss, losses.TokenLoss):
        return _TokenLoss(loss)
    if isinstance(loss, losses.RouterBias):
        return _BiasBalance()
    if isinstance(loss, losses.SequenceBalance):
        return _SequenceBalance()
    if isinstance(loss, losses.Dispersive):
        return _Dispersion()
    if isinstance(loss, losses.InfoNCE):
        return _Rows(lambda rank: [0], "mean" if loss.size else MICRO_BATCH)
    if isinstance(loss, (losses.GramAnchoring, losses.GuidedAttention)):
        return _PairsOfTokens(False)
    if isinstance(loss, losses.LoadBalance):
        return _Balance(loss.sync)
    if isinstance(loss, (losses.AttentionScores, losses.AttentionRelations)):
        return _PairsOfTokens(isinstance(loss, losses.AttentionScores))
    if isinstance(loss, (losses.LinearCKA, losses.SimilarityPreserving)):
        return _BatchLoss(isinstance(loss, losses.LinearCKA))
    if isinstance(loss, losses.AttentionTransfer):
        return _Rows(lambda rank: [0, *range(2, rank)])
    return _Rows(lambda rank: [0]) if isinstance(loss, losses.InterCTC) else None
