"""`teacher="trainer"`: the teacher, or the reference model, that a trainer of TRL holds."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from accessmix.core.sites.tree import bare_model
from accessmix.errors import AccessError, listed
from accessmix.model import adapters
from accessmix.nodes import plain
from accessmix.training.teachers.teacher import is_trainers

_REFERENCE_ADAPTER = "ref"
"""TRL's name for its copy of an adapter that had been trained before."""


def with_trainers_own(teacher: Any, trainer: Any) -> Any:
    """`teacher`, with the trainer's model wherever it asks for that, alone or under a name."""
    teacher = plain(teacher, "the teacher")
    if is_trainers(teacher):
        return {**(teacher if isinstance(teacher, Mapping) else {}), **_held_by(trainer)}
    if not isinstance(teacher, Mapping) or "_target_" in teacher:
        return teacher
    return {n: with_trainers_own(t, trainer) if is_trainers(t) else t for n, t in teacher.items()}


def _held_by(trainer: Any) -> dict[str, Any]:
    """The arguments of a `Teacher`."""
    several = getattr(trainer, "teacher_models", None) or {}
    if len(several) > 1:
        raise AccessError(
            f"This trainer holds the teachers {listed(several)}. Pass the one that you mean, as "
            "trainer.teacher_models[name]."
        )
    held = [*several.values(), *(getattr(trainer, n, None) for n in ("teacher_model", "ref_model"))]
    model = next((each for each in held if each is not None), None)
    if model is not None and bare_model(model) is not bare_model(trainer.model):
        return {"model": model}
    names = adapters.configs_of(trainer.model)
    if model is None and hasattr(trainer, "ref_model") and names:
        return {"model": None, "adapters": _REFERENCE_ADAPTER in names and _REFERENCE_ADAPTER}
    raise AccessError(
        "teacher='trainer' needs a teacher or a reference model, and this "
        f"{type(trainer).__name__} holds none besides the student. GRPO and RLOO hold one only if "
        "beta isn't 0. Pass the teacher itself."
    )
