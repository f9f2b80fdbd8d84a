"""The classes of torch and DeepSpeed that are special cases in a model's tree."""

from __future__ import annotations

from typing import NamedTuple

from torch import nn

from accessmix import torch_private


class SpecialClass(NamedTuple):
    name: str
    refusal: str | None = None
    """Why no site can be reached in it, and what to do instead."""
    wrong_gradients: str | None = None
    """Why no graph may be kept in it, and what to do instead."""
    has_fast_path: bool = False
    """Whether it may skip its children in eval mode; see `fast_path`."""

    @property
    def wrapped_child(self) -> str | None:
        """If it is a wrapper that paths see through, the attribute that holds the module."""
        return torch_private.WRAPPED_CHILD.get(self.name)


DDP = SpecialClass("DistributedDataParallel")
REPLICATED = SpecialClass("DDP")  # `replicate(module)` gives the module this base class.
FIRST_FSDP = SpecialClass(
    "FullyShardedDataParallel",
    wrong_gradients="under the first FullyShardedDataParallel. Use fully_shard, or capture with "
    "detach=True and without grad=True",
)
ENGINE = SpecialClass("DeepSpeedEngine")
"""The class of DeepSpeed's engine. Its model is at the path `module`, as in `named_modules()`. A
selector may leave that out."""

# They are known by name, because importing them all would take seconds.
_BY_NAME = {
    special.name: special
    for special in (
        DDP,
        REPLICATED,
        FIRST_FSDP,
        ENGINE,
        SpecialClass("OptimizedModule"),
        SpecialClass("ActivationWrapper"),
        SpecialClass(
            "DataParallel", "its replicas run on other threads. Use DistributedDataParallel"
        ),
        SpecialClass(
            "ScriptModule",
            "scripted code doesn't call Python. Use the module before it is scripted",
        ),
        SpecialClass("TransformerEncoder", has_fast_path=True),
        SpecialClass("TransformerEncoderLayer", has_fast_path=True),
    )
}

# Children that prepare a layer's weights or watch its range. Users don't think of them as layers.
_HELPERS = {
    "ParameterList",
    "ParameterDict",
    "ParametrizationList",
    "LinearPackedParams",
    "EmbeddingPackedParams",
    "PackedParameter",
    "ObserverBase",
    "FakeQuantizeBase",
}


def _library_bases(cls: type) -> list[str]:
    libraries = ("torch.", "deepspeed.")
    return [base.__name__ for base in cls.__mro__ if base.__module__.startswith(libraries)]


def special_class(cls: type) -> SpecialClass | None:
    return next((_BY_NAME[name] for name in _library_bases(cls) if name in _BY_NAME), None)


def inside_engine(module: nn.Module) -> nn.Module:
    """The model that `module` runs if it is a DeepSpeed engine, and otherwise `module` itself."""
    return module.get_submodule("module") if special_class(type(module)) is ENGINE else module


def engine_hooks(module: nn.Module) -> tuple[int, bool]:
    """How many of the module's forward hooks are an engine's, and if one is a parallel style's."""
    hooks = torch_private.forward_hooks(module)
    is_parallel = any(_file_of(hook).startswith("torch.distributed.tensor.") for hook in hooks)
    return sum(map(is_engines, hooks)), is_parallel


def is_helper(module: nn.Module) -> bool:
    """Whether `module` serves its parent's weights, as parametrizations and packed weights do."""
    if not _HELPERS.isdisjoint(_library_bases(type(module))):
        return True
    is_container = isinstance(module, (nn.ModuleList, nn.ModuleDict)) and len(module) > 0
    return is_container and all(map(is_helper, module.children()))


def inside_replicas(module: nn.Module) -> nn.Module:
    """The model inside DDP, which is the one wrapper that doesn't pass attributes on."""
    return module.module if isinstance(module, nn.parallel.DistributedDataParallel) else module


def has_users_hooks(module: nn.Module) -> bool:
    """Whether a call of `module` runs any hook that is no engine's."""
    hooks = [hook for table in torch_private.hook_tables(module) for hook in table.values()]
    return torch_private.has_global_hooks() or not all([is_engines(hook) for hook in hooks])


def is_engines(hook: object) -> bool:
    return _file_of(hook).startswith(("torch.distributed.", "deepspeed."))


def _file_of(hook: object) -> str:
    return str(getattr(getattr(hook, "func", hook), "__module__", ""))
