"""Which tensors go into each evaluation of a term's loss."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from accessmix.capture.collector import SiteTensors
from accessmix.core.taps import TensorRecord
from accessmix.engines.tensors import is_on_mesh
from accessmix.errors import AccessError, misspelt, nearest
from accessmix.losses.chunks import LazyLogits, materialized
from accessmix.model.logit_sites import ServedLogits
from accessmix.training import devices
from accessmix.training.parallel import meshes
from accessmix.training.parallel.meshes import OnReplica
from accessmix.training.parallel.shards import Shards
from accessmix.training.terms.sources import GivenInput, Input, SiteInput, TermInput
from accessmix.training.terms.term import Batch


class SiteCalls(NamedTuple):
    site: str
    tensors: list[Any]
    """A tensor for each call; none if the site is optional and didn't fire."""
    is_shared: bool
    """Whether another term, or another input, is given the same tensors."""
    are_shards: bool = False
    """Whether an input's tensors are one rank's shards, under tensor parallelism."""
    logits: tuple[ServedLogits, str] | None = None
    """If the tensors are the last hidden states behind the site's logits: how, and their site."""
    records: Sequence[TensorRecord] = ()
    """For a term's own site, the record of each call, which knows the calls around it."""
    records_of_pass: Sequence[TensorRecord] = ()

    @property
    def source(self) -> str:
        """The site that the tensors were taken at."""
        return self.site if self.logits is None else self.logits[1]


class Argument(NamedTuple):
    value: object
    source: str
    """Where the value comes from, for an error message."""
    is_shared: bool
    is_given: bool = False
    is_shard: bool = False


class Evaluation(NamedTuple):
    """One call of a term's head and loss."""

    calls: SiteCalls
    position: int
    """The site's position among the term's, those that didn't fire included."""
    call: int
    tensor: Tensor
    inputs: list[Argument]
    """An argument for each of the term's sources."""


class Pairing(NamedTuple):
    evaluations: list[Evaluation]
    sites: list[SiteCalls]


def count_uses(groups: Mapping[int, SiteTensors]) -> dict[str, int]:
    uses: dict[str, int] = {}
    for group in groups.values():
        for site in group:
            uses[site] = uses.get(site, 0) + 1
    return uses


def in_order(groups: list[SiteTensors], uses: dict[str, int]) -> list[SiteCalls]:
    """The sites of several selectors. One that two of them yield is there twice."""
    return [SiteCalls(site, calls, uses[site] > 1) for g in groups for site, calls in g.items()]


def _once_each(sites: list[SiteCalls]) -> list[SiteCalls]:
    return list({calls.site: calls for calls in sites}.values())


def pair(
    name: str,
    sites: list[SiteCalls],
    inputs: list[tuple[Input, list[SiteCalls]]],
    given: Batch,
    optional: bool,
) -> Pairing:
    """The evaluations of the term `name`. Its `inputs` are `transformed` already."""
    # A site that is selected twice counts once, unless its repeats have partners of their own.
    lists = [partners for _, partners in inputs if len(_once_each(partners)) > 1]
    if not (lists and all([len(partners) == len(sites) for partners in lists])):
        sites = _once_each(sites)
    if optional:
        sites = [_unless_idle(sites, position, inputs) for position in range(len(sites))]
    from_caller = {
        index: _given(name, sites[0].site, entry, given)
        for index, (entry, _) in enumerate(inputs)
        if isinstance(entry, GivenInput)
    }
    evaluations = []
    for position, calls in enumerate(sites):
        for call, tensor in enumerate(calls.tensors):
            arguments = [
                _partner(name, sites, position, call, entry, partners)
                if not isinstance(entry, GivenInput)
                else from_caller[index]
                for index, (entry, partners) in enumerate(inputs)
            ]
            evaluations.append(Evaluation(calls, position, call, tensor, arguments))
    return Pairing(evaluations, sites)


def _partners_of(sites: list[SiteCalls], partners: list[SiteCalls]) -> list[SiteCalls]:
    return partners if len(partners) == len(sites) else _once_each(partners)


def _unless_idle(
    sites: list[SiteCalls],
    position: int,
    inputs: list[tuple[Input, list[SiteCalls]]],
) -> SiteCalls:
    """A site's calls, or a gap if it is an expert with no tokens or its partner didn't fire."""
    calls = sites[position]
    is_idle = all([tensor.shape.numel() == 0 for tensor in calls.tensors])
    for entry, listed in inputs:
        partners = _partners_of(sites, listed)
        if not entry.optional and len(partners) in (1, len(sites)):
            is_idle = is_idle or not partners[position % len(partners)].tensors
    return SiteCalls(calls.site, [], calls.is_shared) if is_idle else calls


def apply(
    fn: Callable[[Any], object] | None, value: object, on_replica: OnReplica | None = None
) -> object:
    """Apply an input's `fn` to a copy of `value`, as it may work in place."""
    if fn is None or value is None:
        return value
    return meshes.call(fn, (value.clone() if isinstance(value, Tensor) else value,), fn, on_replica)


def _given(name: str, site: str, entry: GivenInput, given: Batch) -> Argument:
    key = entry.key
    if not key:
        return Argument(None, "", is_shared=False)
    if key not in given and not entry.optional:
        hint = nearest(key, [str(each) for each in given])
        raise AccessError(
            f"The term {name!r} at {site!r} needs aux_inputs[{key!r}], which is missing.{hint} "
            "Give it in aux_inputs, to collect(), or in the trainer's batches. If only evaluation "
            "lacks it, set training_only."
        )
    if key not in given and (meant := misspelt(key, [str(each) for each in given])):
        raise AccessError(
            f"The term {name!r} would go without its optional input {key!r}. Is that {meant!r}? "
            f"If it isn't, give {key!r} as None."
        )
    value = apply(entry.fn, given.get(key))
    # Other sites and terms, and the main loss, may read it too.
    is_shared = type(value) is Tensor or is_on_mesh(value)
    return Argument(value, f"aux_inputs[{key!r}]", is_shared, is_given=True)


def _through_fn(
    entry: SiteInput | TermInput, calls: SiteCalls, follow: Callable[[], Shards | None]
) -> SiteCalls:
    tensors, are_shards = [], False
    is_computed = entry.fn is not None or (isinstance(entry, SiteInput) and entry.reduction)
    for given in calls.tensors:
        given = materialized(given) if is_computed else given
        is_detached = entry.detach and isinstance(given, (Tensor, LazyLogits))
        tensor, shards = given.detach() if is_detached else given, follow()
        if shards is None:
            tensors.append(apply(entry.fn, tensor))
            continue
        shards.start(tensor)
        run = functools.partial(apply, entry.fn, tensor, shards.on_replica)
        tensors.append(shards.through_last(f"the fn of {calls.site!r}", tensor, (), run))
        are_shards = are_shards or shards.is_shard
    return SiteCalls(calls.site, tensors, calls.is_shared, are_shards, None, *calls[5:])


def one_call(name: str, entry: SiteInput, calls: SiteCalls) -> SiteCalls:
    """`calls` with the one alone that `entry` names, if it names one."""
    number, count = entry.call, len(calls.tensors)
    if number is None or count == 0:
        return calls
    if not -count <= number < count:
        if entry.optional:
            return calls._replace(tensors=[])
        raise AccessError(
            f"The term {name!r} reads call {number} of {calls.site!r}, which has had {count} in "
            "this pass. Calls count from 0."
        )
    kept = slice(number % count, number % count + 1)
    return calls._replace(tensors=calls.tensors[kept], records=calls.records[kept])


def transformed(
    name: str,
    entry: Input,
    partners: list[SiteCalls],
    follow: Callable[[], Shards | None],
    ranks_of_maps: Sequence[int],
) -> list[SiteCalls]:
    """An input's sites after its `detach`, its `fn` and its `reduction`, in that order."""
    if isinstance(entry, GivenInput):
        return []
    partners = [_through_fn(entry, calls, follow) for calls in partners]
    fired = [each for each in _once_each(partners) if each.tensors]
    if isinstance(entry, TermInput) or entry.reduction is None or not fired:
        return partners
    sites, first = [each.site for each in fired], fired[0]
    dim, rank = -1 if entry.dim is None else entry.dim, first.tensors[0].dim()
    is_cat = entry.reduction == "cat"
    if is_cat and entry.dim is None and rank in ranks_of_maps:
        raise AccessError(
            f"The term {name!r} joins {sites} along their features, but they may be a "
            "convolution's maps. Write dim: 1 for channels, or dim: -1."
        )
    kept = [index for index in range(rank) if not is_cat or index not in (dim, dim + rank)]
    shapes = [
        [(t.dim(), [t.shape[i] for i in kept if i < t.dim()]) for t in each.tensors]
        for each in fired
    ]
    if any([each != shapes[0] for each in shapes]):
        raise AccessError(
            f"The term {name!r} can't take the {entry.reduction} of {sites}, whose shapes or "
            "numbers of calls differ."
        )
    divisor = len(fired) if entry.reduction == "mean" else 1
    columns = [[each.tensors[call] for each in fired] for call in range(len(first.tensors))]
    columns = [devices.moved(each, each[0].device) for each in columns]
    joined = [torch.cat(each, dim) if is_cat else sum(each) / divisor for each in columns]
    are_shards = any([each.are_shards for each in fired])
    return [SiteCalls(" + ".join(sites), joined, False, are_shards, None, *first[5:])]


def _partner(
    name: str,
    sites: list[SiteCalls],
    position: int,
    call: int,
    entry: SiteInput | TermInput,
    partners: list[SiteCalls],
) -> Argument:
    partners = _partners_of(sites, partners)
    if len(partners) not in (1, len(sites)):
        raise AccessError(
            f"The term {name!r} can't pair its sites {[each.site for each in sites]} with the "
            f"input sites {[each.site for each in partners]}. Select one input site, or one "
            "for each. If some may not fire, set optional."
        )
    own, partner = sites[position], partners[position if len(partners) > 1 else 0]
    if isinstance(entry, TermInput):
        source = f"the head of {entry.term!r}"
    else:
        source = f"the teacher's {partner.site!r}" if entry.from_teacher else repr(partner.site)
    if entry.optional and not partner.tensors:
        return Argument(None, source, is_shared=False)
    if len(partner.tensors) not in (1, len(own.tensors)):
        raise AccessError(
            f"The term {name!r} can't pair the {len(own.tensors)} calls of {own.site!r} with the "
            f"{len(partner.tensors)} calls of {partner.site!r}. Select an input that fires once, "
            "or as often."
        )
    tensor = partner.tensors[call if len(partner.tensors) > 1 else 0]
    is_reused = len(partners) < len(sites) or len(partner.tensors) < len(own.tensors)
    return Argument(tensor, source, partner.is_shared or is_reused, is_shard=partner.are_shards)
