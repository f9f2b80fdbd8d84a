"""A term's metrics: functions that get what its loss gets, and whose means are logged."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from accessmix.engines.tensors import whole
from accessmix.errors import AccessError
from accessmix.losses import chunks
from accessmix.torch_private import eager_only
from accessmix.training.terms.criteria import CountedPositions, Criterion, with_features_last

MetricTotals = dict[str, Any]
"""A logger's own copies of the metrics that keep their state, as those of torchmetrics do."""


def keeps_state(metric: object) -> bool:
    return all(hasattr(metric, name) for name in ("update", "compute", "reset"))


@eager_only
def in_use(name: str, metrics: Mapping[str, Any], totals: MetricTotals | None) -> dict[str, Any]:
    """A term's metrics. Without `totals`, one that keeps state is the user's own, to read."""
    found = dict(metrics)
    for key, metric in metrics.items():
        if totals is not None and keeps_state(metric):
            if f"{name}/{key}" not in totals:
                totals[f"{name}/{key}"] = copy.deepcopy(metric)
                totals[f"{name}/{key}"].reset()
            found[key] = totals[f"{name}/{key}"]
    return found


@eager_only
@torch.no_grad()
def measure(
    criterion: Criterion, arguments: Sequence[Any], at: CountedPositions, metrics: Mapping[str, Any]
) -> dict[str, Tensor]:
    """The mean of each function. A metric that keeps state is only updated."""
    arguments = criterion.aligned([whole(t) if isinstance(t, Tensor) else t for t in arguments], at)
    if criterion.follows_masks and not criterion.pairs_tokens:
        # A mask, or torch's weights of the classes, are no arguments with a row for each position.
        last = 1 if criterion.target_decides else criterion.mask_index
        own = with_features_last(arguments if last is None else arguments[: last + 1], at.dim)
        pieces: Any = chunks.rows_in_chunks(own, at.real)
    else:
        pieces = [[chunks.materialized(each) for each in arguments]]
    sums = {
        k: torch.zeros((), device=arguments[0].device)
        for k in metrics
        if not keeps_state(metrics[k])
    }
    size = 0
    for rows in pieces:
        length = len(rows[0]) if rows[0].dim() else 1
        size += length
        for key, metric in metrics.items() if length else ():
            if keeps_state(metric):
                metric.to(rows[0].device).update(*rows)
                continue
            mean = torch.as_tensor(metric(*rows))
            if mean.numel() != 1:
                raise AccessError(f"The metric {key!r} must return a mean, not {list(mean.shape)}.")
            sums[key] += length * mean.reshape(()).to(sums[key])
    return {key: total / max(size, 1) for key, total in sums.items()}
