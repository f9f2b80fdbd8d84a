"""A teacher whose weights are a moving average of the student's."""

from __future__ import annotations

import copy
from collections.abc import Container, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from accessmix import torch_private
from accessmix.core.sites.tree import ATTACHED_CHILD, Tree
from accessmix.engines import sharding
from accessmix.engines.module_classes import inside_engine
from accessmix.engines.tensors import is_on_mesh
from accessmix.errors import AccessError, listed
from accessmix.training.parallel import ranks
from accessmix.training.parallel.teachers import refuse_copy
from accessmix.training.teachers.teacher import Teacher, read_decay


def copy_of(student: nn.Module) -> nn.Module:
    refuse_copy(student)
    partitioned = [p for p in student.parameters() if sharding.is_empty(p)]
    ready: dict[int, object] = {id(p): nn.Parameter(sharding.filled(p), False) for p in partitioned}
    for module in student.modules():  # Attached terms are no part of a teacher.
        if ATTACHED_CHILD in torch_private.children(module):
            ready[id(getattr(module, ATTACHED_CHILD))] = None
        if "save_pretrained" in vars(module):
            ready[id(module.save_pretrained)] = None
    twin = copy.deepcopy(student, ready)
    for module in list(twin.modules()):
        torch_private.children(module).pop(ATTACHED_CHILD, None)
        vars(module).pop("save_pretrained", None)
        # Trainers put a `forward` on the instance, whose copy would still call the student's.
        if not hasattr(module, "_hf_hook"):
            vars(module).pop("forward", None)
    return twin.requires_grad_(False)


def _tensors(model: nn.Module) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Parameters and buffers, by names that no wrapper changes."""
    modules = Tree(inside_engine(model)).modules().values()
    parameters = [pair for path, m in modules for pair in m.named_parameters(path, recurse=False)]
    buffers = [pair for path, m in modules for pair in m.named_buffers(path, recurse=False)]
    return dict(parameters), dict(buffers)


def _once_each(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """`tensors`, each under its first name alone, as a tied weight must move only once."""
    first_names = {id(tensor): name for name, tensor in reversed(tensors.items())}
    return {name: tensor for name, tensor in tensors.items() if first_names[id(tensor)] == name}


class MovingAverage:
    group: ranks.Group = None
    """The ranks that hold the same teacher."""

    def __init__(
        self, teacher: nn.Module, student: nn.Module, options: Teacher, is_copy: bool
    ) -> None:
        self.teacher = teacher
        self._options = options
        self._is_copy = is_copy
        with torch.inference_mode(False):
            self._has_started = torch.tensor(False, device="cpu")
        self._wide: dict[str, Tensor] = {}
        """The averages of half-precision weights, in which a step of 0.001 would be rounded off."""
        self._head: nn.Module | None = None
        """If this is the average of a term's head, the student's own."""
        self._model = teacher
        with torch.inference_mode(False):
            self._steps = torch.zeros((), dtype=torch.int64, device="cpu")
        self._share = 0.0
        """What the last step took from the student."""
        self._pairs(student)

    def of_head(self, copy: nn.Module, head: nn.Module) -> MovingAverage:
        """An average of `head`, in `copy`, that moves as this one does."""
        average = MovingAverage(copy, head, self._options, is_copy=True)
        average._head, average._model, average.group = head, self.teacher, self.group
        average._steps.copy_(self._steps)
        return average

    def written_decay(self) -> Any:
        """The `ema` that users set on their `Teacher`, or on the model that `.teacher` is."""
        own = vars(self._model).get("ema")
        return self._options.ema if own is None else read_decay(own)

    def _share_of_next_step(self) -> float:
        decay, options = self.written_decay(), self._options
        updates, rest = divmod(int(self._steps.add_(1)), options.every)
        if isinstance(decay, tuple):
            decay = decay[0] + (decay[1] - decay[0]) * min((updates - 1) / (options.ramp or 1), 1)
        return 0.0 if rest else 1 - decay

    def start_again(self) -> None:
        self._has_started.fill_(False)

    def _pairs(self, student: nn.Module) -> list[list[tuple[str, Tensor, Tensor]]]:
        """The parameters, then the buffers, each as its name, the teacher's and the student's."""
        groups, student = [], student if self._head is None else self._head
        for own, students in zip(_tensors(self.teacher), _tensors(student), strict=True):
            own = _once_each(own)
            wrong = [n for n in own if n not in students or _differ(own[n], students[n])]
            if wrong:
                raise AccessError(
                    f"A teacher with ema needs the student's architecture, but {listed(wrong)} "
                    "differ. Leave out its model, to have the student copied."
                )
            groups.append([(name, tensor, students[name]) for name, tensor in own.items()])
        return groups

    @torch.no_grad()
    def start(self, student: nn.Module, training: bool) -> None:
        """Start the average before a pass. Until training, the student may be loaded or synced."""
        self._follow_head()
        if self._has_started:
            return
        self._has_started.fill_(training)
        if self._is_copy:
            self._wide.clear()  # They may be of weights that the student has replaced since.
        for _, own, students in [pair for group in self._pairs(student) for pair in group]:
            if self._is_copy:
                sharding.local(own).copy_(sharding.laid_out_as(own, students))
            if training and sharding.local(own).shape == own.shape and not is_on_mesh(own):
                ranks.take_from_first(own.detach(), self.group)

    def _follow_head(self) -> None:
        """An engine moves the student's head by itself, and would leave this copy behind."""
        first = None if self._head is None else next(self._head.parameters(), None)
        if first is not None and not first.is_meta:
            self.teacher.to(first.device)

    @torch.no_grad()
    def update(self, student: nn.Module) -> None:
        self._share = self._share_of_next_step()
        if int(self._steps) % self._options.every:
            return
        parameters, buffers = self._pairs(student)
        for name, own, students in parameters:
            if not own.is_floating_point():
                continue  # A quantised weight isn't trained.
            average = self._average(name, own)
            average.lerp_(sharding.laid_out_as(own, students).to(average), self._share)
            self._round_into(own, name)
        for _, own, students in buffers:
            own.copy_(sharding.laid_out_as(own, students))
            # Each rank has running statistics of its own. DDP keeps those of the first, too.
            ranks.take_from_first(own, self.group)

    @torch.no_grad()
    def add_share(self, student: nn.Module, sign: int, parameters: Container[int]) -> None:
        """Take back, or put in again, what the last update took from some of the parameters."""
        for name, own, students in self._pairs(student)[0]:
            if id(students) in parameters and own.is_floating_point():
                average = self._average(name, own)
                share = sharding.laid_out_as(own, students).to(average)
                average.add_(share, alpha=sign * self._share)
                self._round_into(own, name)

    def _round_into(self, own: Tensor, name: str) -> None:
        if name in self._wide:
            sharding.local(own).copy_(self._wide[name])

    def _average(self, name: str, own: Tensor) -> Tensor:
        """This rank's part of the average of one parameter."""
        part = sharding.local(own)
        if not own.is_floating_point() or own.element_size() >= 4:
            self._wide.pop(name, None)
            return part
        wide = self._wide.get(name, part)
        if wide.shape != part.shape:  # The teacher has been sharded since.
            wide = sharding.laid_out_as(own, wide).clone()
        self._wide[name] = wide.to(part.device, torch.float32)
        return self._wide[name]

    def state(self, is_whole: bool = False) -> dict[str, Tensor]:
        """With `is_whole`, any number of ranks can load it, and all have to ask for it."""
        entry = sharding.as_whole_entry if is_whole else sharding.as_entry
        parameters = _once_each(_tensors(self.teacher)[0]).items()
        averages = {name: entry(own, self._average(name, own)) for name, own in parameters}
        counts = self._options.ramp is not None or self._options.every > 1
        steps = {"@steps": self._steps} if counts else {}
        return {**state_of(self.teacher, averages, self._has_started), **steps}

    @torch.no_grad()
    def load(self, state: Mapping[str, Tensor]) -> None:
        for name, own in [pair for g in _tensors(self.teacher) for pair in _once_each(g).items()]:
            if state[name].shape not in (sharding.whole_shape(own), sharding.local(own).shape):
                raise AccessError(
                    f"There is a size mismatch for {name!r} of a moving average. A sharded "
                    "checkpoint may hold only one rank's part of it, while aux.save writes it "
                    "whole. To go without it, drop the keys that contain 'teacher:', and load with "
                    "strict=False."
                )
        self._has_started.copy_(state["@has_started"])
        self._steps.copy_(state.get("@steps", self._steps))
        for group in _tensors(self.teacher):
            for name, own in _once_each(group).items():
                part = sharding.laid_out_as(own, state[name])
                self._average(name, own).copy_(part)
                sharding.local(own).copy_(part)


def state_of(
    teacher: nn.Module, wide: Mapping[str, Tensor], has_started: Tensor
) -> dict[str, Tensor]:
    parameters, buffers = map(_once_each, _tensors(teacher))
    averages = {name: wide.get(name, own).detach() for name, own in parameters.items()}
    return {**averages, **buffers, "@has_started": has_started}


def _differ(own: Tensor, students: Tensor) -> bool:
    return not nn.parameter.is_lazy(own) and sharding.whole_shape(own) != sharding.whole_shape(
        students
    )
