"""Refuse a term on local shards: the ranks of a tensor-parallel group have to compute one loss.

Nothing on a plain tensor says that it is a shard, and any operation may have made it from one. So
the ranks compare samples of what a term's heads and loss are given. That costs a collective and
makes a GPU wait, so it is done in the first passes, and then only now and again.
"""

from __future__ import annotations

import json
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from accessmix.core.compat import by_number, operators, tensor_parallel, torch_private
from accessmix.core.compat.module_classes import is_fully_sharded
from accessmix.core.compat.tensor_parallel import ParallelGroup
from accessmix.core.compat.tensors import is_dense, is_dtensor
from accessmix.core.sites import nested
from accessmix.errors import AccessError, warn
from accessmix.gather import gathered_ranks
from accessmix.training import devices
from accessmix.training.parallel import ranks
from accessmix.training.teachers.teachers import Teachers

_FIRST_PASSES, _THEN_EVERY = 10, 100
_SAMPLE_SIZE = 1024
_STRIDE = 2_654_435_761
"""It is prime, so the sample keeps to no row or column of a tensor."""
_ORDINARY_BELOW = 5000.0
"""Larger numbers are mostly those that mask a score, and would hide all differences."""

_FIXES = (
    "Pass use_local_output=False to the parallel style, select a site that is whole, such as the "
    "output of a RowwiseParallel layer, or gather the shards first: parallelize_module("
    "nn.Identity(), mesh, PrepareModuleOutput(output_layouts=Shard(dim), desired_output_layouts="
    "Replicate(), use_local_output=False)) can be the first head, or an input's fn."
)
MAY_BE_A_SHARD = (
    " The model is tensor parallel. If torch can't do this on a DTensor, call full_tensor() on "
    f"that in your own function. A plain tensor may be a local shard. {_FIXES}"
)
_SHARD = (
    "{} differs between the ranks of a tensor-parallel group, so the term would not be that of the "
    f"whole model. It is a local shard, or is made from one. {_FIXES} If nothing is sharded there, "
    "give all ranks of the group one batch and one seed."
)
_GATHERED = (
    "{} is a local shard, and am.gather adds up the ranks' gradients, which is right only for "
    "ranks with different data. Under tensor parallelism the term would count once for each rank. "
    f"{_FIXES}"
)
_SUMMED = (
    "{} is whole on each rank of a tensor-parallel group, but the model sums its gradient over "
    "them, so the term would count once for each rank. Select a site before that parallel layer "
    "or after it, or have the layer return a DTensor."
)
_WHOLE = (
    "{} is the same on all ranks of a tensor-parallel group, but that head takes a plain tensor "
    "for a local shard, so the gradient would be wrong. A whole tensor needs no gathering head. "
    "Before a parallel head, make it a DTensor with parallelize_module(nn.Identity(), mesh, "
    "PrepareModuleOutput(output_layouts=Replicate(), desired_output_layouts=Replicate(), "
    "use_local_output=False))."
)
_OWN_BATCHES = (
    "Under tensor parallelism, the model's first parallel layer takes Shard(0), so each rank is "
    "taken to have a batch of its own. A term on a plain tensor then covers its rank's rows, and "
    f"one on a DTensor those of all ranks. If the ranks share one batch: {_FIXES}"
)
_FEATURES = f"{{}} is made from a local shard, which holds only a part of each row. {_FIXES}"

_passes: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()
"""How many passes each term has had."""


class Subject(NamedTuple):
    """What one pair of samples is of."""

    description: str
    must_differ: bool = False
    """If set, the first sample is from `sample_of_shard`."""
    has_summed_gradient: bool = False
    gathered_ranks: Sequence[list[int]] = ()
    """Those of each `am.gather` between it and the term's value."""
    has_local_features: bool = False
    """Whether it is made from a local shard that holds a part of each row."""


def subjects_of(
    site: Tensor | None, links: int, inputs: list[tuple[str, object]], result: Tensor, where: str
) -> list[Subject]:
    """In the order in which `value_of` takes their samples. `site` is None if it isn't trained."""

    def trained(name: str, value: object, gathers: Sequence[list[int]] = ()) -> Subject:
        is_summed = isinstance(value, Tensor) and not is_dynamo_compiling()
        is_summed = is_summed and tensor_parallel.has_summed_gradient(value)  # type: ignore[arg-type]
        return Subject(f"{where}: {name}", has_summed_gradient=is_summed, gathered_ranks=gathers)

    gathers = [] if is_dynamo_compiling() else gathered_ranks(result)
    has_local_features = not is_dynamo_compiling() and tensor_parallel.has_local_features(result)
    into_head = f"{where}: the input of its head"
    return [
        trained("the tensor", site, gathers),
        *[Subject(into_head, must_differ=True), Subject(into_head)] * links,
        Subject(f"{where}: the output of its head" if links else f"{where}: the tensor"),
        *[trained(source, value) for source, value in inputs],
        Subject(f"{where}: its value", has_local_features=has_local_features),
    ]


def sample(value: object) -> Tensor:
    """Some elements of the first tensor in `value`. They are zeros if ranks can't differ in it."""
    tensors = nested.tensors(value)
    if not tensors:
        return torch.zeros(_SAMPLE_SIZE, device="cpu")
    tensor = tensors[0].detach()
    if is_dtensor(tensor) and not tensor_parallel.split(tensor.placements):  # type: ignore[attr-defined]
        tensor = tensor.to_local()  # type: ignore[attr-defined]
    if is_dtensor(tensor) or tensor.is_meta or not is_dense(tensor) or tensor.numel() == 0:
        return sample(None)
    # A compiler may turn integers into index arithmetic of 32 bits, which the stride overflows.
    steps = torch.arange(_SAMPLE_SIZE, dtype=torch.float64, device="cpu")
    chosen = tensor.flatten()[(steps * float(_STRIDE) % tensor.numel()).long().to(tensor.device)]
    return (chosen.abs() if chosen.is_complex() else chosen).float()


def sample_of_shard(value: object, dim: int | None) -> Tensor:
    """How a plain tensor that is taken for a shard along `dim` varies there; zeros for all else.

    True shards may be equal, as those of one repeated token are, but then they don't vary either.
    """
    if dim is None or not isinstance(value, Tensor) or is_dtensor(value):
        return sample(None)
    if not (value.is_floating_point() and is_dense(value) and -value.dim() <= dim < value.dim()):
        return sample(None)
    return sample(value.detach().diff(dim=dim))


@torch_private.run_while_tracing
def dims_taken_for_sharded(term: str, teachers: str, site: str) -> tuple[int | None, ...]:
    """One for each part of the term's head at `site`."""
    bound: Any = by_number.find(nn.Module, term)
    found = by_number.find(Teachers, teachers)
    links = bound.links(site, found.with_student()[0])
    modules = [found.modules_of_head(each)[0] if isinstance(each, str) else each for each in links]
    return tuple(
        tensor_parallel.dim_taken_for_sharded(m) if isinstance(m, nn.Module) else None
        for m in modules
    )


def _groups(term: str, teachers: str) -> list[ParallelGroup]:
    """A term that reads no teacher may run on one rank alone, however the teachers are spread."""
    bound: Any = by_number.find(nn.Module, term)
    found = by_number.find(Teachers, teachers)
    student, *others = found.with_student()
    models = [student, bound, *(others if bound.reads_teachers() else [])]
    modules = [each for model in models for each in devices.modules_of(model)]
    has_fsdp = found.in_sharded_wrapper or any(map(is_fully_sharded, modules))
    return tensor_parallel.groups_in(modules, has_fsdp)


def _is_due(term: str) -> bool:
    """Each call counts as a pass."""
    bound = by_number.find(nn.Module, term)
    passes = _passes[bound] = _passes.get(bound, 0) + 1
    return passes <= _FIRST_PASSES or passes % _THEN_EVERY == 0


@torch_private.run_while_tracing
def _is_parallel(term: str, teachers: str) -> bool:
    return tensor_parallel.may_be_in_use() and bool(_groups(term, teachers))


@torch_private.no_graph_from_here
def needs_samples(term: str, teachers: str) -> bool:
    """Call it once in each pass, with the numbers of a `BoundTerm` and of its `Teachers`."""
    if is_dynamo_compiling():  # A graph takes samples in every pass, and its operator counts.
        return _is_parallel(term, teachers)
    return tensor_parallel.may_be_in_use() and _is_due(term) and _is_parallel(term, teachers)


@torch_private.no_graph_from_here
def check(term: str, teachers: str, subjects: list[Subject], samples: list[Tensor]) -> None:
    """Each subject has two samples: its own, and one of what is made from it.

    If the ranks agree on the second, the user's code has brought the shards together by itself.
    """
    if is_dynamo_compiling():
        text = _as_text(tuple([(each.description, each.must_differ) for each in subjects]))
        torch.ops.accessmix.compare_ranks(operators.effect, samples, text, term, teachers)
    else:
        _compare(_groups(term, teachers), subjects, samples)


@torch_private.run_while_tracing
def _as_text(subjects: tuple[tuple[str, bool], ...]) -> str:
    return json.dumps(subjects)


def _compare_when_run(
    effect: Tensor, samples: list[Tensor], subjects: str, term: str, teachers: str
) -> None:
    if _is_due(term):
        _compare(
            _groups(term, teachers), [Subject(*each) for each in json.loads(subjects)], samples
        )


operators.define(
    "compare_ranks(Tensor(a!) effect, Tensor[] samples, str subjects, str term, str teachers) "
    "-> ()",
    _compare_when_run,
    lambda *_: None,
)


def _compare(groups: list[ParallelGroup], subjects: list[Subject], samples: list[Tensor]) -> None:
    """All ranks of a group judge the same data, so that all of them raise, or none."""
    # An accelerator's kernels may add in another order on each rank.
    tolerance = 1e-5 if all(each.is_cpu for each in samples) else 2e-2
    own = (subjects, [each.tolist() for each in samples], tolerance)
    for group, has_own_batches in groups:
        if has_own_batches:  # All tensors differ between such ranks, so samples tell nothing.
            for subject in [each for each in subjects if each.has_local_features]:
                raise AccessError(_FEATURES.format(subject.description))
            warn(_OWN_BATCHES)
            continue
        found = ranks.gather_objects(own, group)
        tolerance = max(each for _, _, each in found)
        listed = [[subject.description for subject in each] for each, _, _ in found]
        if any(each != listed[0] for each in listed):
            raise AccessError(
                f"{max(listed, key=len)[0]}, or another of the term's sites, fires more often on "
                "some ranks of a tensor-parallel group than on others, so the term would not be "
                "that of the whole model. Select a site that all of them run."
            )
        by_rank = torch.tensor([each for _, each, _ in found], dtype=torch.float64, device="cpu")
        for index, description in enumerate(listed[0]):
            differs = _differ(by_rank[:, 2 * index], tolerance)
            if differs and _differ(by_rank[:, 2 * index + 1], tolerance=0.0):
                raise AccessError(_SHARD.format(description))
            # With several groups, a shard of one is the same on all ranks of another.
            must_differ = subjects[index].must_differ and len(groups) == 1
            if must_differ and not differs and _has_spread(by_rank[0, 2 * index]):
                raise AccessError(_WHOLE.format(description))
            if differs and any(_is_gathered(each[index], group) for each, _, _ in found):
                raise AccessError(_GATHERED.format(description))
            if not differs and any(each[index].has_summed_gradient for each, _, _ in found):
                raise AccessError(_SUMMED.format(description))


def _is_gathered(subject: Subject, group: dist.ProcessGroup) -> bool:
    return any(set(dist.get_process_group_ranks(group)) <= set(r) for r in subject.gathered_ranks)


def _has_spread(elements: Tensor) -> bool:
    return len(elements[elements.isfinite()].unique()) > 1


def _differ(by_rank: Tensor, tolerance: float) -> bool:
    """Whether the rows differ by more than `tolerance` times the spread of their elements."""
    by_rank = by_rank[:, by_rank.isfinite().all(0)]
    is_masked = (by_rank.abs() > _ORDINARY_BELOW) & (by_rank == by_rank[0])
    by_rank = by_rank[:, ~is_masked.all(0)]
    first = by_rank[0]
    spread = (first - first.mean()).abs().sum()
    scale = spread if _has_spread(first) else first.abs().sum()
    return bool(((by_rank - first).abs().sum(1) > tolerance * scale).any())
