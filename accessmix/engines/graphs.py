"""What traced code uses to reach eager Python: operators, and objects that are found by number.

A compiled graph can't see into an operator, which can therefore call Python when the graph runs.

Traced code can pass only constants to a function that runs while it is traced, or to an operator.
So it passes an object's number, by which that function finds the object here. The number is text,
because Dynamo may turn an integer into a symbol once it has seen two values of it.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from accessmix import torch_private
from accessmix.core.state import here
from accessmix.errors import AccessError

T = TypeVar("T")
_objects: weakref.WeakValueDictionary[str, object] = weakref.WeakValueDictionary()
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
    """Whether traced code is being exported. torch 2.9's own function is true under compile too."""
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


def lasting(value: T) -> T:
    """`value` in a form that may leave a graph. Eager code needs no copy for that."""
    needs_copy = torch.compiler.is_dynamo_compiling() and isinstance(value, Tensor)
    return lasting_copy(value) if needs_copy else value  # type: ignore[arg-type,return-value]


@torch_private.no_graph_of_its_own
def unless_traced(function: Callable[..., T], *args: object) -> T | None:
    """Call `function` in eager code. Traced code leaves it out, and gets None."""
    return None if torch.compiler.is_dynamo_compiling() else function(*args)


@torch_private.no_graph_from_here
def raise_when_run(message: str, only_in_backward: bool = False) -> None:
    """Raise. Traced code raises when its graph runs, as Dynamo would wrap our error in its own."""
    run = torch.ops.accessmix.refuse if torch.compiler.is_dynamo_compiling() else _refuse
    run(effect, message, only_in_backward)


def drain_when_run() -> None:
    """Deliver the records of earlier passes, in a loop that may never leave compiled code."""
    if torch.compiler.is_dynamo_compiling():
        torch.ops.accessmix.drain(effect)


def number_of(value: object) -> str:
    """Number `value` for `find`, in eager code. A copy, or an unpickled one, needs its own."""
    number = str(id(value))
    _objects[number] = value
    return number


def find(kind: type[T], number: str) -> T:
    value = _objects[number]
    assert isinstance(value, kind)
    return value


def allows_chunks() -> bool:
    """Whether a loss may run a backward pass of its own. No transform or export can follow one."""
    if torch.compiler.is_dynamo_compiling():
        return not is_exporting()
    is_traced = torch.compiler.is_compiling() or torch_private.is_jit_tracing()
    return not is_traced and torch_private.transform_level() is None


def _as_it_is(tensor: Tensor) -> Tensor:
    return tensor


@contextlib.contextmanager
def graph_of_its_own() -> Iterator[None]:
    """Record a graph that is used at once, and that a checkpoint around it has no part in."""
    with torch.enable_grad(), saved_tensors_hooks(Tensor.detach, _as_it_is):
        yield
