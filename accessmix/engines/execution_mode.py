"""Whether a pass is one that a tap may act on: no trace of the model, no foreign recomputation."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch.compiler import is_exporting

from accessmix.core.state import ThreadState, here
from accessmix.engines import graphs
from accessmix.errors import AccessError
from accessmix.torch_private import (
    backward_id,
    is_jit_tracing,
    outside_autograd_function,
    transform_level,
)


class ExecutionMode(NamedTuple):
    """What torch is doing on this thread. The defaults are those of ordinary code."""

    backward_id: int = -1
    transform_level: int | None = None
    is_jit_tracing: bool = False
    is_exporting: bool = False
    outside_autograd_function: bool = True


ORDINARY = ExecutionMode()


def current_mode() -> ExecutionMode:
    # This runs at every site, and building a named tuple would double its cost.
    is_traced = transform_level() is not None or is_jit_tracing() or is_exporting()
    if not is_traced and backward_id() == -1 and outside_autograd_function():
        return ORDINARY
    return ExecutionMode(
        backward_id(),
        transform_level(),
        is_jit_tracing(),
        is_exporting(),
        outside_autograd_function(),
    )


def traced_from_outside(site: str, transform: str) -> AccessError:
    return AccessError(
        f"{site!r} was reached under {transform}, where tensors are stand-ins. Close the scope and "
        "turn the flag off first. To get sites out of a transformed model, wrap it in WithCaptures."
    )


def may_act(
    site: str, expected: ExecutionMode, state: ThreadState, keeps_graph: bool, must_recompute: bool
) -> bool:
    """Whether a tap acts on a pass whose mode isn't the `expected` one, that of its opening."""
    if state.log.is_recomputation:
        return True
    if state.route_sets_after_backward is not None:
        return False  # These routes only wait for the next recomputation.
    mode = current_mode()
    if mode.transform_level != expected.transform_level:
        raise traced_from_outside(site, "vmap or another torch.func transform")
    if mode.is_jit_tracing != expected.is_jit_tracing:
        raise traced_from_outside(site, "torch.jit.trace")
    if mode.is_exporting != expected.is_exporting:
        raise traced_from_outside(site, "torch.export")
    in_backward = mode.backward_id != expected.backward_id
    in_function = expected.outside_autograd_function and is_in_foreign_function()
    if (in_function and keeps_graph) or ((in_function or in_backward) and must_recompute):
        raise in_foreign_function_error(repr(site))
    return not in_backward


def is_in_foreign_function() -> bool:
    """Whether this runs in an autograd function, other than one that `checkpoint.py` serves."""
    return not (outside_autograd_function() or torch.is_inference_mode_enabled())


def in_foreign_function_error(what: str) -> AccessError:
    return AccessError(
        f"{what} runs inside a custom autograd function, such as another library's "
        "activation checkpoint, so its gradients would be wrong. Use torch.utils.checkpoint. "
        "If you need no gradients, capture with detach=True, or open the edit under no_grad."
    )


def _refuse_foreign_function(effect: torch.Tensor) -> None:
    if is_in_foreign_function() and not here.state.log.is_recomputation:
        raise in_foreign_function_error("A site in compiled code")


graphs.define(
    "refuse_foreign_function(Tensor(a!) effect) -> ()", _refuse_foreign_function, lambda _: None
)


def check_when_run(expected: ExecutionMode | None) -> None:
    """Have the graph check what `may_act` does, for traced code that keeps a graph or edits.

    A trace can't know whether another library's checkpoint will run it, so the graph has to ask.
    An autograd function's `forward` has no gradients, so a graph for training needs no check.
    `expected` is None if the scope is opened in the trace, and so inside any such function.
    """
    if not torch.is_grad_enabled() and expected is not None and expected.outside_autograd_function:
        torch.ops.accessmix.refuse_foreign_function(graphs.effect)
