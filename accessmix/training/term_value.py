"""One value of a term: one call of one site goes through the head and the loss."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.utils.checkpoint import checkpoint

from accessmix.core.compat import tensor_parallel
from accessmix.core.compat.checkpoint import require_graph
from accessmix.core.compat.tensors import is_dtensor, replicated, whole
from accessmix.errors import AccessError, add_note
from accessmix.gather import gathered_ranks
from accessmix.training import devices, dtensors, gates, heads
from accessmix.training.agreement import MAY_BE_A_SHARD, Subject, sample, sample_of_shard
from accessmix.training.dtensors import OnReplica
from accessmix.training.gates import Gate, Gates
from accessmix.training.pairing import Argument, Evaluation
from accessmix.training.teacher import Teachers
from accessmix.training.term import Term

Computed = tuple[object, torch.Size | None, list[Tensor]]
"""What the loss returned, the shape of its first argument, and the samples."""


class Surroundings(NamedTuple):
    """What one evaluation needs from the evaluator."""

    net: nn.Module
    teachers: Teachers
    gates: Gates = Gates()
    measure: Callable[[Tensor], Tensor] | None = None
    """Returns a copy of the site whose gradient is measured."""
    loss: Callable[..., Tensor] | None = None
    """A loss with state, in the place of the term's own. It must not be run twice."""
    takes_samples: bool = False
    """Whether the ranks of a tensor-parallel group will compare what they have computed."""
    sharded_dims: tuple[int | None, ...] = ()
    """If they will, the dimension in which each part of the head expects a local shard."""


class Value(NamedTuple):
    tensor: Tensor
    shape: torch.Size | None
    """That of the loss's first argument."""
    subjects: list[Subject]
    samples: list[Tensor]
    """Two for each subject, as `agreement.check` takes them."""
    dtensor: Tensor | None
    """If the loss returned a DTensor, a zero on the same mesh."""


def value_of(
    evaluation: Evaluation,
    around: Surroundings,
    term: Term,
    links: list[nn.Module | str],
    loss: Callable[..., Tensor] | None,
    must_train: bool,
    where: str,
) -> Value:
    tensor = evaluation.tensor
    if must_train:
        require_graph(
            tensor,
            f"{where} would train nothing in the model: the tensor has no graph. It was "
            "detached or made under no_grad, or all before it is frozen. Select a later site, "
            "or set detach=True on the term to train only its head.",
        )
    is_ready = type(loss) in dtensors.READY_LOSSES  # None of them works in place.
    recomputes = term.recompute and around.loss is None and torch.is_grad_enabled()
    # The user's head or loss may work in place, so it gets a copy of what is read again.
    may_change = (evaluation.calls.is_shared or recomputes) and (len(links) > 0 or not is_ready)
    inside, outside = around.gates

    def compute(value: object) -> Computed:
        replicas: list[Tensor] = []

        def compare(replica: Tensor) -> None:
            replicas.append(sample(replica))

        on_replica = compare if around.takes_samples else None
        value, samples = _through_head(_copy_if(value, may_change), links, around, on_replica)
        value = _gated(value, inside) if links else value
        shape = value.shape if isinstance(value, Tensor) else None
        arguments = [value]
        for each in evaluation.inputs:
            is_read_again = (each.is_shared or recomputes) and not is_ready
            argument = _copy_if(_gated(each.value, outside), is_read_again)
            arguments.append(_beside(value, argument, each, loss))
        before = [sample(each) for each in arguments] if around.takes_samples else []
        if loss is not None:
            value = _call(loss, tuple(arguments), outside, on_replica, instead=around.loss)
        if isinstance(value, Tensor) and is_dtensor(value) and value.numel() == 1:
            value = replicated(whole(value), like=value)
        if around.takes_samples:
            result = sample(value)
            # A ready loss gathers no shards, so it is wrong even where the ranks' values are equal.
            samples += [each for own in before for each in (own, own if is_ready else result)]
            samples += [each for own in (result, *replicas) for each in (own, own)]
        return value, shape, samples

    first = _gated(tensor.detach() if term.detach else tensor, outside)
    first = first if around.measure is None else around.measure(first)  # type: ignore[arg-type]
    hint = MAY_BE_A_SHARD if around.takes_samples else ""
    try:
        value, shape, samples = _recomputed(compute, first) if recomputes else compute(first)
    except AccessError as error:
        sources = [each.source for each in evaluation.inputs]
        partners = ", with " + " and ".join(sources) if sources else ""
        raise AccessError(f"{where}{partners}: {error.args[0]}{hint}") from error
    except Exception as error:
        if hint and type(error) in (RuntimeError, ValueError):  # These are torch's, about shapes.
            shown = f"{where} failed on a tensor of shape {list(tensor.shape)}"
            raise AccessError(f"{shown}: {str(error).rstrip('.')}.{hint}") from error
        if not is_dynamo_compiling():
            add_note(error, f"{where} raised this, on a tensor of shape {list(tensor.shape)}.")
        raise
    dtensor = torch.zeros_like(value) if isinstance(value, Tensor) and is_dtensor(value) else None
    number, subjects = _as_one_number(value, where, must_train), []
    if around.takes_samples:
        subjects = _subjects(evaluation, number, len(links), term.detach, where)
        # The site itself may be a shard, if a head gathers it.
        samples = [sample(tensor), sample(None), *samples]
        replica = Subject(f"{where}: a plain tensor that is combined with a DTensor")
        subjects += [replica] * (len(samples) // 2 - len(subjects))
    return Value(_with_plain_gradient(number), shape, subjects, samples, dtensor)


def _through_head(
    value: object, links: list[nn.Module | str], around: Surroundings, on_replica: OnReplica | None
) -> tuple[object, list[Tensor]]:
    samples = []
    for index, link in enumerate(links):
        if around.takes_samples:
            samples += [sample_of_shard(value, around.sharded_dims[index]), sample(None)]
            # On shards, each rank would give a plain parameter a gradient of its own.
            samples.append(sample(value if _trains_plain_parameters(link) else None))
        if isinstance(link, str):
            value = around.teachers.run_as_head(link, value)
        else:
            value = _call(link, (heads.fitted_to(link, value),), around.gates.outside, on_replica)
        if around.takes_samples:
            samples.append(sample(value))
    return value, samples


def _trains_plain_parameters(link: nn.Module | str) -> bool:
    parameters = [] if isinstance(link, str) else list(link.parameters())
    return any([each.requires_grad and not is_dtensor(each) for each in parameters])


def _subjects(
    evaluation: Evaluation, result: Tensor, links: int, detach: bool, where: str
) -> list[Subject]:
    """In the order in which `value_of` takes their samples."""

    def trained(name: str, value: object, gathers: Sequence[list[int]] = ()) -> Subject:
        is_summed = isinstance(value, Tensor) and not is_dynamo_compiling()
        is_summed = is_summed and tensor_parallel.has_summed_gradient(value)  # type: ignore[arg-type]
        return Subject(f"{where}: {name}", has_summed_gradient=is_summed, gathered_ranks=gathers)

    gathers = [] if is_dynamo_compiling() else gathered_ranks(result)
    has_local_features = not is_dynamo_compiling() and tensor_parallel.has_local_features(result)
    into_head = f"{where}: the input of its head"
    return [
        trained("the tensor", None if detach else evaluation.tensor, gathers),
        *[Subject(into_head, must_differ=True), Subject(into_head)] * links,
        Subject(f"{where}: the output of its head" if links else f"{where}: the tensor"),
        *[trained(each.source, each.value) for each in evaluation.inputs],
        Subject(f"{where}: its value", has_local_features=has_local_features),
    ]


def _gated(value: object, gate: Gate) -> object:
    if gate is None:
        return value
    return gates.gated(value, devices.moved(gate, devices.device_of(value)))


def _call(
    function: Callable[..., object],
    args: tuple[object, ...],
    gate: Gate,
    on_replica: OnReplica | None,
    instead: Callable[..., Tensor] | None = None,
) -> object:
    gate = None if gate is None else devices.moved(gate, devices.device_of(args))
    called = function if instead is None else instead
    return dtensors.call(function, args, lambda *plain: gates.call(called, plain, gate), on_replica)


def _beside(first: object, value: object, argument: Argument, loss: object) -> object:
    """`value` on the device of the loss's first argument.

    The user's own loss may want what it is given on the CPU, as lengths often have to be.
    """
    device = devices.device_of(first)
    if isinstance(value, Tensor) and value.device == device:
        return value
    may_stay = argument.is_given and not dtensors.needs_plain_tensors(loss)
    return devices.moved(value, device, only_from_accelerators=may_stay)


def _recomputed(compute: Callable[[object], Computed], first: object) -> Computed:
    if not is_dynamo_compiling():
        return checkpoint(compute, first, use_reentrant=False)  # type: ignore[no-any-return]
    # A traced checkpoint can return only tensors, so an empty one carries the shape out.

    def with_shape(value: object) -> tuple[object, ...]:
        result, shape, samples = compute(value)
        return result, torch.empty((*(shape or ()), 0)), *samples

    value, empty, *samples = checkpoint(with_shape, first, use_reentrant=False)
    return value, empty.shape[:-1], samples


def _with_plain_gradient(number: Tensor) -> Tensor:
    """If the user adds the total to a main loss that is a DTensor, its gradient is one too."""
    if not is_dynamo_compiling() and number.requires_grad and tensor_parallel.may_be_in_use():
        number.register_hook(whole)
    return number


def _copy_if(value: object, is_read_again: bool) -> object:
    return value.clone() if is_read_again and isinstance(value, Tensor) else value


def _as_one_number(value: object, where: str, must_train: bool) -> Tensor:
    if not isinstance(value, Tensor) or value.numel() != 1:
        got = f"shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
        raise AccessError(
            f"{where} must give a tensor of one number, but gave {got}. "
            "Give it a loss that reduces, such as torch.mean."
        )
    if must_train and not value.requires_grad:
        raise AccessError(
            f"{where} would train nothing: its head or loss returns a value with no graph. "
            "Remove the detach, item or argmax from it."
        )
    return whole(value).reshape(()).to(torch.promote_types(value.dtype, torch.float32))
