"""Refuse heads that no data-parallel wrapper keeps alike on all ranks, while the model is."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from accessmix import torch_private
from accessmix.core.sites.tree import Tree
from accessmix.engines import data_parallel, deepspeed, graphs, sharding
from accessmix.engines.graphs import raise_when_run
from accessmix.engines.module_classes import (
    DDP,
    ENGINE,
    REPLICATED,
    special_class,
)
from accessmix.engines.tensors import is_on_mesh
from accessmix.errors import AccessError
from accessmix.training import devices
from accessmix.training.parallel import ranks
from accessmix.training.terms.pairing import Pairing

T = TypeVar("T")
_WRAPPERS = {
    DDP: "DistributedDataParallel",
    REPLICATED: "replicate",
    ENGINE: "deepspeed.initialize",
}
WRAP_THE_MODULE = "Apply {} to the WithAuxLosses module."
ATTACH_FIRST = "Attach the terms, and materialize them, before you apply {}."

_known_to_ddp: weakref.WeakKeyDictionary[nn.Module, tuple[set[int], set[int]]]
_known_to_ddp = weakref.WeakKeyDictionary()
"""The ids of each wrapper's modules and parameters, so that no pass has to walk the model."""
_checked_engines: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def has_replicas(module: nn.Module) -> bool:
    """Whether `module` runs inside DDP, or under `replicate`, which is DDP with no wrapper."""
    syncs = hasattr(type(module), "set_requires_gradient_sync")
    return torch_private.inside_ddp() or (syncs and not sharding.is_sharded(module))


def _is_under_zero(net: nn.Module) -> bool:
    trained = (parameter for parameter in net.parameters() if parameter.requires_grad)
    return deepspeed.is_in_use() and any(
        map(deepspeed.is_trained_by_zero, itertools.islice(trained, 1))
    )


def _trains_on_several_ranks(module: Any) -> bool:
    """Whether `module` is a DeepSpeed engine that trains on several ranks.

    One without an optimiser holds a frozen model.
    """
    is_engine = special_class(type(module)) is ENGINE
    return is_engine and module.basic_optimizer is not None and module.world_size > 1


def check_wrappers_inside(net: Tree, terms: nn.Module, fix: str = WRAP_THE_MODULE) -> None:
    modules = [module for _, module in net.modules().values()]
    for special, wrapper in _WRAPPERS.items():
        if special not in net.special_classes:
            continue
        if special is not ENGINE or any(map(_trains_on_several_ranks, modules)):
            refuse_loose_heads(terms, wrapper, fix)
    for name, term in terms.named_children():
        if any(map(sharding.has_empty_parameters, getattr(term, "templates", ()))):
            raise AccessError(
                f"In the term {name!r}: per_site can't copy a head that ZeRO-3 has partitioned. "
                "Make a new head, outside zero.Init."
            )


def after_pass(wrapper: nn.Module, net: nn.Module, terms: nn.Module, results: T) -> T:
    """Check a `WithAuxLosses`, and join its `results` if its engine needs one way into backward."""
    if has_replicas(wrapper):
        return data_parallel.join(results)
    if is_dynamo_compiling():
        return results
    # The model may have been wrapped in place, or in part, since the terms were bound.
    if torch_private.is_fsdp_root(net):
        refuse_loose_heads(terms, "fully_shard", WRAP_THE_MODULE)
    elif data_parallel.is_distributed():
        check_wrappers_inside(Tree(net), terms)
        _check_under_zero(net, terms, WRAP_THE_MODULE)
    # ZeRO may scale the gradient at each result.
    return data_parallel.join(results) if _is_under_zero(net) else results


def check_attached(net: nn.Module, terms: nn.Module, was_sharded: bool) -> None:
    """Check attached heads before a training pass. `was_sharded` is of when they were attached."""
    if was_sharded:
        refuse_loose_heads(terms, "fully_shard", ATTACH_FIRST)
    _check_under_zero(net, terms, ATTACH_FIRST)


def check_running_wrappers(net: nn.Module, terms: nn.Module) -> None:
    """Check attached heads against the wrappers whose calls are under way."""
    for ddp in data_parallel.running_ddps():
        _check_heads_are_in_ddp(ddp, net, terms)
    if torch.is_grad_enabled() and (engine := deepspeed.running_engine()) is not None:
        _check_heads_are_in_engine(engine, net, terms)


def _check_under_zero(net: nn.Module, terms: nn.Module, fix: str) -> None:
    """Raise if ZeRO trains the model but not the heads."""
    if not _is_under_zero(net):
        return
    for name, parameter in terms.named_parameters("terms"):
        if parameter.requires_grad and not deepspeed.is_trained_by_zero(parameter):
            raise AccessError(
                f"ZeRO trains the model but not {name!r}, which would never learn. "
                f"{fix.format(_WRAPPERS[ENGINE])} Give its optimiser all of the parameters."
            )


def _with_optional_heads(terms: nn.Module, names: Iterable[str]) -> list[str]:
    bound: dict[str, Any] = {name: torch_private.children(terms)[name] for name in names}
    optional = {name: each for name, each in bound.items() if each.term.optional}
    return [n for n, each in optional.items() if each.term.head is not None or [*each.parameters()]]


@torch_private.run_while_tracing
def _why_not_compiled(step: str, names: tuple[str, ...]) -> str:
    """Why a graph can't run these terms of the step with this number, if it can't."""
    evaluator = graphs.find(object, step).evaluator  # type: ignore[attr-defined]
    net, terms = evaluator.net, evaluator.terms
    is_spread = data_parallel.is_distributed() and torch.distributed.get_world_size() > 1
    for name in _with_optional_heads(terms, names) if is_spread and _is_under_zero(net) else []:
        return (
            f"The term {name!r} is optional, and under ZeRO all ranks have to run its head alike, "
            "which compiled code can't check. Compile the model, and not the WithAuxLosses."
        )
    return ""


def check_optional_heads(
    net: nn.Module, terms: nn.Module, paired: Mapping[str, Pairing], step: str
) -> None:
    """Raise unless all ranks run the same optional heads under ZeRO, before any head runs.

    ZeRO reduces gradients, and gathers parameters, in the order in which it meets them. So all
    ranks have to run the same heads. They compare their sites before any head runs.
    """
    if is_dynamo_compiling():
        if refusal := _why_not_compiled(step, tuple(paired)):
            raise_when_run(refusal)
        return
    if not (deepspeed.is_in_use() and data_parallel.is_distributed()):
        return
    own = {
        name: [evaluation.calls.site for evaluation in paired[name].evaluations]
        for name in _with_optional_heads(terms, paired)
    }
    # Before stage 3, one rank may evaluate alone.
    if not (own and (torch.is_grad_enabled() or sharding.has_empty_parameters(net))):
        return
    by_rank = ranks.gather_objects(own) if _is_under_zero(net) else []
    for name in [name for name in own if any(each.get(name) != own[name] for each in by_rank)]:
        raise AccessError(
            f"The term {name!r} is optional, and its sites have fired on some ranks and not on "
            "others, but under ZeRO all ranks have to run its head alike. Select sites that fire "
            "on all ranks or on none, or use DDP."
        )


def _check_heads_are_in_ddp(ddp: nn.Module, net: nn.Module, terms: nn.Module) -> None:
    """Refuse heads that DDP doesn't know, as they came after the model was wrapped."""
    if ddp not in _known_to_ddp:
        parameters = torch_private.parameters_of_ddp(ddp)
        _known_to_ddp[ddp] = set(map(id, ddp.modules())), set(map(id, parameters))
    modules, known = _known_to_ddp[ddp]
    if id(net) in modules and any(
        p.requires_grad and id(p) not in known for p in terms.parameters()
    ):
        refuse_loose_heads(terms, _WRAPPERS[DDP], ATTACH_FIRST)


def _check_heads_are_in_engine(engine: Any, net: nn.Module, terms: nn.Module) -> None:
    """Refuse heads that a DeepSpeed engine doesn't know, as it wasn't built with them."""
    if engine in _checked_engines or not any(module is net for module in engine.modules()):
        return
    heads = [parameter for parameter in terms.parameters() if parameter.requires_grad]
    if not set(map(id, heads)) <= set(map(id, engine.param_names)):
        refuse_loose_heads(terms, _WRAPPERS[ENGINE], ATTACH_FIRST)
    _checked_engines.add(engine)


def refuse_loose_heads(module: nn.Module, wrapper: str, fix: str, path: str = "terms") -> None:
    if special_class(type(module)) in _WRAPPERS:
        return  # These heads have a wrapper of their own.
    for name, parameter in module.named_parameters(path, recurse=False):
        if parameter.requires_grad and not is_on_mesh(parameter):
            raise AccessError(
                f"The model is under {wrapper} but {name!r} is not, so the ranks' "
                f"heads would drift apart. {fix.format(wrapper)}"
            )
    for name, child in module.named_children():
        refuse_loose_heads(child, wrapper, fix, f"{path}.{name}")


def touching_heads(bound: nn.Module) -> Tensor | float:
    """A zero that depends on the term's parameters.

    A head that is idle on one rank still has to get a gradient there, or the other ranks would wait
    for it.
    """
    if not (torch.is_grad_enabled() and data_parallel.is_distributed()):
        return 0.0
    trained = [p for p in bound.parameters() if p.requires_grad and type(p) is torch.nn.Parameter]
    # ZeRO-3 takes a gradient only while it has gathered the parameter, and its ranks idle together.
    zeros = [p.flatten()[:0].sum() for p in trained if not sharding.is_empty(p)]
    return sum(devices.moved(zeros, devices.device_of(zeros)), 0.0)
