"""A teacher whose weights are a moving average of the student's."""

from __future__ import annotations

import copy
from collections.abc import Container, Mapping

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
        self._pairs(student)

    @property
    def decay(self) -> float:
        """The `ema` that users set on their `Teacher`, or on the model that `.teacher` is."""
        return read_decay(vars(self.teacher).get("ema", self._options.ema))

    def start_again(self) -> None:
        self._has_started.fill_(False)

    def _pairs(self, student: nn.Module) -> list[list[tuple[str, Tensor, Tensor]]]:
        """The parameters, then the buffers, each as its name, the teacher's and the student's."""
        groups = []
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

    @torch.no_grad()
    def update(self, student: nn.Module) -> None:
        parameters, buffers = self._pairs(student)
        for name, own, students in parameters:
            if not own.is_floating_point():
                continue  # A quantised weight isn't trained.
            average = self._average(name, own)
            average.lerp_(sharding.laid_out_as(own, students).to(average), 1 - self.decay)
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
                average.add_(share, alpha=sign * (1 - self.decay))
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
        return state_of(self.teacher, averages, self._has_started)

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
