"""The outputs that a transformers model declares as recordable, read without importing it.

The rules are those of `transformers.utils.output_capturing`.
"""

from __future__ import annotations

from typing import NamedTuple

from torch import nn

_DECLARATIONS = "_can_record_outputs"


class Recorder(NamedTuple):
    """Which modules have an output, and its position if they return a tuple."""

    position: int
    target_class: type | None
    path_suffix: str | None
    path_part: str | None = None

    def matches(self, path: str, module: nn.Module) -> bool:
        has_class = self.target_class is not None and isinstance(module, self.target_class)
        has_suffix = self.path_suffix is not None and f".{path}".endswith(self.path_suffix)
        is_in_part = self.path_part is None or f".{self.path_part.strip('.')}." in f".{path}."
        return (has_class or has_suffix) and is_in_part


def can_declare(cls: type) -> bool:
    """The class is asked, because a PEFT wrapper lends itself its model's attributes."""
    return hasattr(cls, _DECLARATIONS)


def recorders(model: nn.Module, name: str) -> list[Recorder]:
    """They hold for `model` and the modules in it, but not for a further model inside it."""
    declared = (getattr(model, _DECLARATIONS) or {}).get(name, [])
    usual_position = 0 if "hidden_states" in name else 1
    found = []
    for each in declared if isinstance(declared, list) else [declared]:
        if isinstance(each, str):
            found.append(Recorder(usual_position, None, each))
        elif isinstance(each, type):
            found.append(Recorder(usual_position, each, None))
        elif each is not None:
            found.append(Recorder(each.index, each.target_class, each.class_name, each.layer_name))
    return found
