"""The terms' values, from the stages that compute them to every rank."""

from __future__ import annotations

import collections
from collections.abc import Iterable
from typing import Any

from accessmix.errors import AccessError
from accessmix.integrations.pipelining.stage import CarryAuxLosses
from accessmix.training.parallel import ranks
from accessmix.training.step.logs import means_of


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
        own.append((stage.stage_index, carrier.take_sums()))
    by_stage = collections.defaultdict(list)
    for index, sums in [each for of_rank in ranks.gather_objects(own) for each in of_rank]:
        by_stage[index].append(sums)
    logs: dict[str, float] = {}
    for key, mean in sorted(item for each in by_stage.values() for item in means_of(each).items()):
        logs[key] = logs.get(key, 0.0) + mean
    return logs
