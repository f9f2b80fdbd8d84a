"""The terms' values, from the stages that compute them to every rank."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from accessmix.core.compat import data_parallel
from accessmix.errors import AccessError
from accessmix.integrations.pipelining.stage import CarryAuxLosses
from accessmix.training import ranks


def pop_logs(stages: Any) -> dict[str, float]:
    """Each term's unweighted mean since the last call, as `aux/<name>` or `eval_aux/<name>`.

    All ranks have to call it, each with its own `PipelineStage` or list of them, and all get the
    same result. Replicas of a stage are averaged, and the stages that share a term are added up.
    """
    own = []
    for stage in stages if isinstance(stages, Iterable) else [stages]:
        modules = stage.submod.modules() if hasattr(stage, "submod") else []
        carrier = next((each for each in modules if isinstance(each, CarryAuxLosses)), None)
        if carrier is None:
            raise AccessError(
                "pop_logs takes a PipelineStage whose module is a CarryAuxLosses, or a list of "
                f"them, and not this {type(stage).__name__}."
            )
        own += [(key, stage.stage_index, *sums) for key, sums in carrier._sums.take().items()]
    of_ranks = ranks.gather_objects(own) if data_parallel.is_distributed() else [own]
    by_stage: dict[tuple[str, int], tuple[float, float]] = {}
    for key, index, total, size in [row for rows in of_ranks for row in rows]:
        before = by_stage.get((key, index), (0.0, 0.0))
        by_stage[key, index] = (before[0] + total, before[1] + size)
    logs: dict[str, float] = {}
    for (key, _), (total, size) in sorted(by_stage.items()):
        if size:
            logs[key] = logs.get(key, 0.0) + total / size
    return logs
