"""A term's head as a moving average has it."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from accessmix.errors import AccessError
from accessmix.losses.chunks import materialized
from accessmix.training import devices
from accessmix.training.teachers.live import in_mode
from accessmix.training.teachers.teachers import Teachers
from accessmix.training.terms import heads
from accessmix.training.terms.bound_term import BoundTerm
from accessmix.training.terms.pairing import Evaluation
from accessmix.training.terms.plans import Plan


def head_of(bound: BoundTerm, plan: Plan) -> nn.ModuleList:
    """The student's modules for the stages of `plan`."""
    stages, links = bound.term.stages[: plan.stop], bound.chain[: bound.stage_starts[plan.stop]]
    if bound.term.per_site or not all(isinstance(link, int) for link in links):
        raise AccessError(
            "a moving average of its head needs new modules that all sites share. Read an earlier "
            "stage, or write one term for each site."
        )
    modules: list[Any] = [bound.head] if len(bound.chain) == 1 else [*bound.head.children()]  # type: ignore[union-attr]
    for module, stage in zip(modules, stages, strict=False):
        takes_mask = any(heads.way_to_mask(each, stage) for each in heads.layers_of(module))
        if (takes_mask and bound.term.mask is not None) or any(e.shift for e in stage.inputs):
            raise AccessError(
                "a moving average of its head isn't told of the teacher's tokens, so it can have "
                "no shift. Write a stage that takes a mask as {'module': ..., 'inputs': "
                "['attention_mask']}."
            )
    return nn.ModuleList(modules[: plan.stop])


def results_of(
    bound: BoundTerm, plan: Plan, evaluation: Evaluation, teachers: Teachers, is_sizing: bool
) -> list[Any]:
    """The result of each stage. While heads get their sizes, the student's stands in."""
    assert plan.average is not None
    head: Any = (
        head_of(bound, plan) if is_sizing else teachers.averaged_head(plan.average, plan.name)
    )

    def run() -> list[Any]:
        results = [materialized(evaluation.tensor)]
        for index, module in enumerate(head):
            stage, first = bound.stage_at(index)
            value = heads.fitted_to(module, results[-1].clone())
            given = [materialized(e.value) for e in evaluation.inputs[first:][: len(stage.inputs)]]
            given = devices.moved(given, devices.device_of(value))
            named = dict(zip(stage.keywords, given, strict=False))
            results.append(module(value, *([] if named else given), **named))
        return results[1:]

    with torch.no_grad():
        return in_mode(head, teachers.trains(plan.average) and not is_sizing, run)
