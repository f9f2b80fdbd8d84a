"""What trace, monitor and dump share."""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from accessmix.core.sites.selectors import Sites
from accessmix.errors import AccessError, check_keys

MASK_DEPTH = 9_900
"""Models mask with -inf, or with a finite number from a rounded -10,000 downwards."""


def with_config_sites(
    function: Callable[..., object], sites: tuple[Sites, ...], more: dict[str, Any]
) -> tuple[Sites, ...]:
    """Let `function(model, **cfg.node)` work, with the selectors under the key `sites`."""
    valid = [
        name for name in inspect.signature(function).parameters if name not in ("model", "more")
    ]
    check_keys(more, valid, f"the options of {function.__name__}")
    return sites if more.get("sites") is None else (*sites, more["sites"])


def device_of(model: nn.Module) -> torch.device:
    """The device on which the model takes its inputs."""
    tensors: list[Tensor] = [*model.parameters(), *model.buffers()]
    if not tensors:
        return torch.get_default_device()
    if tensors[0].is_meta:
        # An offloaded model keeps its weights on the meta device between calls. The hooks with
        # which accelerate loads them know where it really runs.
        for module in model.modules():
            hook = getattr(module, "_hf_hook", None)
            for part in getattr(hook, "hooks", [hook]):
                device = getattr(part, "execution_device", None)
                if device is not None:
                    return torch.device(device)
    return tensors[0].device


def printable(site: str) -> str:
    """A site as a label: control characters would act on a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in site) or "(root)"


def require(package: str, extra: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        name = package.partition(".")[0]
        raise AccessError(
            f"{purpose} needs {name}. Run `pip install {name}`, or install accessmix with its "
            f"'{extra}' extra."
        ) from error
