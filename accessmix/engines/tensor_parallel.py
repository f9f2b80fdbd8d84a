"""What can be learnt of tensor parallelism from a model, and from autograd's graph.

A parallel style leaves no mark on a module other than the functions that it hooks on, and a local
shard is a plain tensor with no mark at all. So the styles are read from those functions.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import Node

from accessmix import torch_private

_MESH_DIMENSION = "tp"
"""The name that torchtitan, transformers and Accelerate all give the mesh's dimension."""


class Style(NamedTuple):
    """How one module is parallelised. Placements are empty where the style doesn't say."""

    mesh: Any
    inputs: tuple[Any, ...]
    outputs: tuple[Any, ...]
    is_local: bool
    """Whether the outputs are plain tensors."""
    gives_local_shards_to_forward: bool = False


def split(placements: Iterable[Any], has_own_batches: bool = False) -> list[Any]:
    """The placements under which a rank holds only a part. Its own rows count as whole."""
    parts = [each for each in placements if each is not None and not each.is_replicate()]
    return [each for each in parts if not (has_own_batches and getattr(each, "dim", None) == 0)]


def may_be_in_use() -> bool:
    """Whether tensor parallelism is possible, which spares most programs a look at each module."""
    is_loaded = torch_private.DTENSOR_PACKAGE in sys.modules
    return is_loaded and dist.is_available() and dist.is_initialized()


def _closure(function: Any) -> dict[str, Any]:
    variables = {}
    if cells := getattr(function, "__closure__", None):
        for name, cell in zip(function.__code__.co_freevars, cells, strict=True):
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                variables[name] = cell.cell_contents
    return variables


def style_of(module: nn.Module) -> Style | None:
    style = None
    for hook in torch_private.call_hooks(module):
        style = _with_hook(style, module, hook)
    return style or _style_of_transformers(module)


def _with_hook(style: Style | None, module: nn.Module, hook: Any) -> Style | None:
    """`style`, with what one more of the module's hooks does."""
    file = getattr(hook, "__module__", None)
    if file not in (torch_private.STYLES_FILE, torch_private.DISTRIBUTE_MODULE_FILE):
        return style
    variables = _closure(hook)
    known = style or Style(variables["device_mesh"], (), (), is_local=False)
    if file == torch_private.STYLES_FILE:  # It is PrepareModuleInput or PrepareModuleOutput.
        own = variables["self"]
        if hasattr(own, "desired_output_layouts"):
            if type(module) is nn.Identity:
                known = known._replace(inputs=known.inputs or own.output_layouts)
            return known._replace(outputs=own.desired_output_layouts, is_local=own.use_local_output)
        desired = (*(own.desired_input_layouts or ()), *own.desired_input_kwarg_layouts.values())
        return known._replace(
            inputs=(*(own.input_layouts or ()), *own.input_kwarg_layouts.values()),
            gives_local_shards_to_forward=own.use_local_output and bool(split(desired)),
        )
    function = variables.get("input_fn") or variables["output_fn"]
    if getattr(getattr(function, "func", None), "__module__", "") != torch_private.STYLES_FILE:
        # Expert and context parallelism use `distribute_module` too, on ranks whose data differ.
        return known if isinstance(module, (nn.Linear, nn.Embedding)) else style
    if "input_fn" in variables:
        return known._replace(inputs=known.inputs or function.args[0])
    *layouts, is_local = function.args
    return known._replace(outputs=layouts[0] if layouts else known.inputs, is_local=is_local)


def _style_of_transformers(module: nn.Module) -> Style | None:
    forward = vars(module).get("forward")
    while hasattr(forward, "__wrapped__"):
        forward = forward.__wrapped__  # type: ignore[union-attr]
    if getattr(forward, "__name__", "") != "tp_forward":
        return None
    variables = _closure(forward)
    plan, mesh = variables.get("self"), variables.get("mesh")
    if mesh is None or not type(plan).__module__.endswith(".tensor_parallel"):
        return None
    from torch.distributed.tensor import Replicate, Shard

    inputs, outputs = getattr(plan, "input_layouts", ()), getattr(plan, "output_layouts", ())
    if hasattr(plan, "sequence_dim"):
        inputs = outputs = Shard(getattr(plan, "sequence_dim"))  # noqa: B009
    elif hasattr(plan, "split_factor") and hasattr(plan, "use_local_output"):
        outputs = Shard(-1)
    elif type(plan).__name__ in ("MoeExpertsParallel", "AllReduceParallel"):
        # Their `forward` works on this rank's part of the weights, and the results are added up.
        return Style(mesh, (), (Replicate(),), True, gives_local_shards_to_forward=True)
    inputs, outputs = (each if isinstance(each, tuple) else (each,) for each in (inputs, outputs))
    return Style(mesh, inputs, outputs, getattr(plan, "use_local_output", True))


def dim_taken_for_sharded(module: nn.Module) -> int | None:
    """The dimension along which the module takes a plain first argument for this rank's shard."""
    style = style_of(module)
    if style is None:
        # torch's own layers make a whole tensor of a whole one, so the search goes past them.
        layers = module.children() if isinstance(module, nn.Sequential) else ()
        first = next((layer for layer in layers if not _is_plain_layer(layer)), None)
        return None if first is None else dim_taken_for_sharded(first)
    is_spread = style.mesh.size() > 1 and len(style.inputs) > 0
    return getattr(style.inputs[0], "dim", None) if is_spread else None


def _is_plain_layer(module: nn.Module) -> bool:
    parts = list(module.modules())
    return all(
        type(each).__module__.startswith("torch.nn.") and not style_of(each) for each in parts
    )


def group_of(mesh: Any) -> dist.ProcessGroup | None:
    is_named = _MESH_DIMENSION in (mesh.mesh_dim_names or ())
    has_group = mesh.get_coordinate() is not None and (is_named or mesh.ndim == 1)
    return mesh.get_group(_MESH_DIMENSION if is_named else 0) if has_group else None


def _nodes_behind(tensor: Tensor) -> dict[Node, str]:
    """What backward meets from a plain tensor, each with the name of its autograd function.

    The search goes past this library's own functions, and ends at the others and at collectives,
    as those are where a parallel region begins and ends.
    """
    waiting, names = [tensor.grad_fn], {}
    while waiting:
        node = waiting.pop()
        if node is None or node in names or "c10d" in node.name():
            continue
        function = torch_private.function_of(node)
        names[node] = "" if function is None else function.__name__
        if function is None or function.__module__.startswith("accessmix."):
            waiting += [each for each, _ in node.next_functions]
    return names


def has_summed_gradient(tensor: Tensor) -> bool:
    """Whether backward adds up the ranks' gradients of a tensor that each rank has whole.

    A parallel layer does that for an input of which each rank uses a part.
    """
    for node, name in _nodes_behind(tensor).items():
        if name == torch_private.SUM_GRADIENT:
            return True
        if name == torch_private.TO_LOCAL:
            pairs = torch_private.placements_at_to_local(node)
            if any(own.is_replicate() and gradient.is_partial() for own, gradient in pairs):
                return True
    return False


def is_made_from_shard(tensor: Tensor, shards: list[Node], has_own_batches: bool) -> bool:
    """Whether nothing gathers between `tensor` and a local shard, such as the nodes `shards`."""
    behind = _nodes_behind(tensor)
    nodes = [node for node, name in behind.items() if name == torch_private.TO_LOCAL]
    placements = [own for node in nodes for own, _ in torch_private.placements_at_to_local(node)]
    return any(node in behind for node in shards) or bool(split(placements, has_own_batches))
