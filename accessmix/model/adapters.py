"""Models with PEFT's adapters. They are known by their methods, so PEFT is never imported."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

from accessmix.core.sites.selectors import Selector, split_path
from accessmix.core.sites.tree import Tree
from accessmix.errors import AccessError

_KEEP_THE_BASE = ("gaussian", "eva", "orthogonal")


def is_peft_model(module: nn.Module) -> bool:
    return hasattr(type(module), "get_base_model") and hasattr(type(module), "disable_adapter")


def configs_of(model: nn.Module) -> dict[str, Any]:
    """The adapters in `model` by name, whether PEFT has wrapped it or `add_adapter` added them."""
    tables = [vars(module).get("peft_config") for module in model.modules()]
    return {name: config for each in tables if each for name, config in each.items()} or dict(
        getattr(model, "peft_config", {})
    )


@contextlib.contextmanager
def switched(model: Any, adapter: str | None) -> Iterator[None]:
    """Run `model` with one adapter, or with none, and then put all back as it was."""
    # A model of transformers has an `enable_adapters` too, which takes no argument.
    layers = [m for m in model.modules() if isinstance(getattr(m, "disable_adapters", None), bool)]
    # PEFT's switches also set what is trained.
    trained = [(each, each.requires_grad) for layer in layers for each in layer.parameters()]
    with contextlib.ExitStack() as stack:
        stack.callback(lambda: [each.requires_grad_(was) for each, was in trained])
        if adapter is None and is_peft_model(model):
            stack.enter_context(model.disable_adapter())
        elif is_peft_model(model):
            stack.callback(model.set_adapter, model.active_adapter)
            model.set_adapter(adapter)
        for layer in [] if is_peft_model(model) else layers:
            stack.callback(layer.enable_adapters, not layer.disable_adapters)
            layer.enable_adapters(adapter is not None)
            if adapter is not None:
                stack.callback(layer.set_adapter, list(layer.active_adapters))
                layer.set_adapter(adapter)
        yield


def refuse_changed_base(model: nn.Module) -> None:
    """Refuse adapters that take their first values out of the base weights, or train those too."""
    for config in configs_of(model).values():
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
