"""Teachers beside a sharded student."""

from __future__ import annotations

from torch import nn

from accessmix.engines import deepspeed, sharding
from accessmix.engines.tensors import is_on_mesh
from accessmix.errors import AccessError
from accessmix.training import devices


def follow_to_accelerator(teacher: nn.Module, student: nn.Module) -> None:
    """Move a teacher to the student's device, as `fully_shard` moves only the student."""
    device = devices.device_of(devices.first_parameter(student))
    if device is None or device.type == "meta" or devices.input_device(teacher, device) is None:
        return
    if all(each.is_cpu and not is_on_mesh(each) for each in devices.parameters_of(teacher)):
        teacher.to(device)


def refuse_copy(student: nn.Module) -> None:
    if any(sharding.is_sharded(m) or deepspeed.gathers_for_itself(m) for m in student.modules()):
        raise AccessError("A sharded model can't be copied. Give it its teacher before you shard.")


def refuse_sharded_average(teacher: nn.Module) -> None:
    if any(map(is_on_mesh, devices.parameters_of(teacher))):
        raise AccessError(
            "A teacher with ema can't be sharded. Give the model its teacher before you "
            "call parallelize_module, or pass a whole one: am.Teacher(whole, ema=...)."
        )
    if sharding.has_empty_parameters(teacher):
        raise AccessError(
            "A teacher with ema can't be partitioned by ZeRO-3. Build it outside zero.Init, "
            "or leave out its model, to have the student copied."
        )
