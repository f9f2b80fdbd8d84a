"""A trace can't know whether another library's checkpoint will run it, so the graph has to ask."""

from __future__ import annotations

import torch

from accessmix.core.compat import operators
from accessmix.core.compat.execution_mode import (
    ExecutionMode,
    in_foreign_function_error,
    is_in_foreign_function,
)
from accessmix.core.state import here


def _refuse_foreign_function(effect: torch.Tensor) -> None:
    if is_in_foreign_function() and not here.state.log.is_recomputation:
        raise in_foreign_function_error("A site in compiled code")


operators.define(
    "refuse_foreign_function(Tensor(a!) effect) -> ()", _refuse_foreign_function, lambda _: None
)


def check_when_run(expected: ExecutionMode | None) -> None:
    """For traced code that keeps a graph or edits: what `may_act` checks, when the graph runs.

    An autograd function's `forward` has no gradients, so a graph for training needs no check.
    `expected` is None if the scope is opened in the trace, and so inside any such function.
    """
    if not torch.is_grad_enabled() and expected is not None and expected.outside_autograd_function:
        torch.ops.accessmix.refuse_foreign_function(operators.effect)
