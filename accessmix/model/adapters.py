"""Models that PEFT has wrapped. They are known by their methods, so PEFT is never imported."""

from __future__ import annotations

from torch import nn

from accessmix.core.sites.selectors import Selector, split_path
from accessmix.core.sites.tree import Tree
from accessmix.errors import AccessError

_KEEP_THE_BASE = ("gaussian", "eva", "orthogonal")


def is_peft_model(module: nn.Module) -> bool:
    return hasattr(type(module), "get_base_model") and hasattr(type(module), "disable_adapter")


def refuse_changed_base(model: nn.Module) -> None:
    """Refuse adapters that take their first values out of the base weights, or train those too."""
    for config in getattr(model, "peft_config", {}).values():
        start, bias = getattr(config, "init_lora_weights", True), getattr(config, "bias", "none")
        if (isinstance(start, str) and start not in _KEEP_THE_BASE) or bias not in ("none", None):
            raise AccessError(
                f"With init_lora_weights={start!r} and bias={bias!r}, PEFT changes the base "
                "weights, so the model without its adapters is not the original one. Load that a "
                "second time, and pass it as the teacher."
            )


def base_path(tree: Tree) -> str:
    """Where the model that PEFT has wrapped stands; empty if there is none."""
    if not is_peft_model(tree.root):
        return ""
    base = Tree(tree.root.get_base_model()).root  # type: ignore[operator]
    return tree.modules()[id(base)][0]


def in_base_model(tree: Tree, selectors: list[Selector]) -> list[Selector]:
    """Lead the paths that match nothing from PEFT's wrapper into the model inside it.

    The root stays the wrapper, which has the same arguments and output. It calls the `forward` of
    the model inside directly, so no tap would fire there.
    """
    prefix = split_path(base_path(tree))
    return [
        each._replace(path=(*prefix, *each.path)) if prefix and not tree.match(each.path) else each
        for each in selectors
    ]
