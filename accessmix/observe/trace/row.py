"""`Row`: one call in a trace."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch import nn

from accessmix.core.sites import nested
from accessmix.engines.tensors import shape_of


@dataclass(eq=False)
class Row:
    """One call of a module, or of a function.

    `inputs` and `outputs` are the shapes of all tensors, nested or not.
    """

    path: str
    """The selector of the call's output, such as `blocks.3` or `blocks.3@softmax`."""
    module: nn.Module = field(repr=False)
    """For a function, the module that called it."""
    depth: int
    parameters: int
    """With its children's. A tied weight counts where `named_parameters()` first lists it."""
    inputs: list[torch.Size]
    input_dtypes: list[torch.dtype]
    input_keys: list[str]
    """What follows `:input.` in a selector."""
    outputs: list[torch.Size] = field(default_factory=list)
    output_dtypes: list[torch.dtype] = field(default_factory=list)
    output_keys: list[str] = field(default_factory=list)
    registered: list[str] = field(default_factory=list)
    function: str | None = None
    """The function's name; None for a module."""


def columns(value: object) -> tuple[list[torch.Size], list[torch.dtype], list[str]]:
    """The shape, the dtype and the key of each tensor in `value`."""
    leaves = nested.leaves(value)
    tensors = [leaf.tensor for leaf in leaves]
    return list(map(shape_of, tensors)), [t.dtype for t in tensors], [leaf.key for leaf in leaves]
