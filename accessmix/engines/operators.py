"""Operators that a compiled graph can't see into: to call Python when it runs, and to copy."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from accessmix import torch_private
from accessmix.core.state import here
from accessmix.errors import AccessError

_library = torch.library.Library("accessmix", "FRAGMENT")

# An operator that claims to change this tensor is never dropped as dead code.
with torch.inference_mode(False):
    effect = torch.zeros((), device="cpu")


def define(schema: str, run: Callable[..., object], fake: Callable[..., object]) -> None:
    """Define `torch.ops.accessmix.<name>`. `fake` gives the shapes of what `run` returns."""
    # A CUDA graph would replay the operator's kernels without its Python, and reuse its results.
    name = _library.define(schema, tags=(torch.Tag.cudagraph_unsafe,))
    run = torch_private.no_graph_from_here(run)
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"accessmix::{name}", fake, lib=_library)


def _refuse(effect: Tensor, message: str, only_in_backward: bool) -> None:
    if not only_in_backward or torch_private.backward_id() != -1:
        raise AccessError(message)


def _drain(effect: Tensor) -> None:
    here.state.log.drain()


define(
    "refuse(Tensor(a!) effect, str message, bool only_in_backward) -> ()",
    _refuse,
    lambda *_: None,
)
define("drain(Tensor(a!) effect) -> ()", _drain, lambda effect: None)


define(
    "copy(Tensor tensor) -> Tensor",
    lambda tensor: tensor.clone(),
    lambda tensor: torch.empty_like(tensor),
)
torch.library.register_autograd("accessmix::copy", lambda context, gradient: gradient, lib=_library)


@torch_private.run_while_tracing
def is_exporting() -> bool:
    """For traced code, where torch 2.9 takes its own function to be true under compile too."""
    return torch.compiler.is_exporting()


def lasting_copy(tensor: Tensor) -> Tensor:
    """A copy that the compiler can't optimise away.

    Inductor drops a `clone` and returns one tensor for several outputs. Those would change
    together, and the gradients of all would take the path of one. The copy is also made outside any
    CUDA graph, whose next run would overwrite it.
    """
    if hasattr(tensor, "__tensor_flatten__") or is_exporting():
        return tensor.clone()  # Neither a DTensor nor another runtime can run our operator.
    copy: Tensor = torch.ops.accessmix.copy(tensor)
    return copy


@torch_private.no_graph_from_here
def raise_when_run(message: str, only_in_backward: bool = False) -> None:
    """Raise. Traced code raises when its graph runs, as Dynamo would wrap our error in its own."""
    run = torch.ops.accessmix.refuse if torch.compiler.is_dynamo_compiling() else _refuse
    run(effect, message, only_in_backward)


def drain_when_run() -> None:
    """Deliver the records of earlier passes, in a loop that may never leave compiled code."""
    torch.ops.accessmix.drain(effect)
