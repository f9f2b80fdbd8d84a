"""The questions that features ask about sharded models, in words that name no engine.

FSDP2 keeps a module's parameters as DTensors, and gathers them for that module's calls. ZeRO-3
leaves a parameter empty, except while its layer runs.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from accessmix.engines import deepspeed
from accessmix.engines.tensors import is_on_mesh
from accessmix.torch_private import own_parameters

T = TypeVar("T")
NO_FURTHER_PASS = "ZeRO-3 would free the parameters that this pass still needs"
_RUN_INSIDE = "_accessmix_run_inside"


def is_sharded(module: nn.Module) -> bool:
    """Whether `fully_shard` was applied to `module` itself."""
    return is_sharded_class(type(module))


def is_sharded_class(cls: type) -> bool:
    return hasattr(cls, "unshard")


def has_empty_parameters(model: nn.Module) -> bool:
    """Whether any parameter has no values between the calls of its layer."""
    may_have = not is_dynamo_compiling() and deepspeed.is_in_use()
    return may_have and any([is_empty(each) for each in model.parameters()])


def is_empty(parameter: Tensor) -> bool:
    return deepspeed.is_partitioned(parameter)


def gathers_parameters(model: nn.Module) -> bool:
    """Whether a call of `model` runs on other tensors than those in its `parameters()`."""
    return any([is_sharded(each) for each in model.modules()]) or has_empty_parameters(model)


def hides_gradients(model: nn.Module) -> bool:
    """Whether the parameters may have gradients while their `.grad` is None."""
    return deepspeed.is_in_use() or any(map(is_sharded, model.modules()))


def whole_shape(tensor: Tensor) -> torch.Size:
    shape: torch.Size = getattr(tensor, "ds_shape", tensor.shape)
    return shape


def local(tensor: Tensor) -> Tensor:
    """The values that this rank holds, detached."""
    tensor = getattr(tensor, "ds_tensor", tensor).detach()
    return tensor.to_local() if is_on_mesh(tensor) else tensor  # type: ignore[union-attr]


def filled(parameter: Tensor) -> Tensor:
    """A parameter's values, detached. If it `is_empty`, all ranks have to call this."""
    return deepspeed.whole(parameter)


def loadable(own: Any, saved: Any) -> Any:
    """What `load_state_dict` has to be given, for `own` to get the whole tensor `saved`."""
    if not isinstance(own, Tensor) or nn.parameter.is_lazy(own) or is_on_mesh(saved):
        return saved
    if whole_shape(own) != saved.shape:
        return saved  # The load reports that.
    if is_empty(own) or deepspeed.is_trained_by_zero(own):
        deepspeed.overwrite(own, saved)
        return own.detach()
    if not is_on_mesh(own):
        return saved
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(saved, own.device_mesh, own.placements, src_data_rank=None)  # type: ignore[attr-defined]


@contextlib.contextmanager
def replacing_parameters(model: nn.Module, replace: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Have each layer run with `replace(parameter)`, which is asked for when the layer is called.

    `torch.func.functional_call` would ask before ZeRO-3 or FSDP has gathered the parameter.
    """
    originals: dict[int, list[tuple[dict[str, Tensor | None], str, Tensor]]] = {}

    def before(layer: nn.Module, _: object) -> None:
        # MultiheadAttention uses the weights of its child without calling that.
        owners = list(layer.modules()) if isinstance(layer, nn.MultiheadAttention) else [layer]
        for parameters in map(own_parameters, owners):
            for name, parameter in list(parameters.items()):
                if isinstance(parameter, nn.Parameter):
                    originals.setdefault(id(layer), []).append((parameters, name, parameter))
                    parameters[name] = replace(parameter)

    def restore(key: int) -> None:
        for parameters, name, parameter in originals.pop(key, []):
            parameters[name] = parameter

    def after(layer: nn.Module, *_: object) -> None:
        restore(id(layer))

    def restore_all() -> None:
        for key in list(originals):  # An error, or `stop`, has cut these calls short.
            restore(key)

    with contextlib.ExitStack() as stack:
        stack.callback(restore_all)
        for layer in model.modules():
            if own_parameters(layer):
                # These run after the hook that gathers, and before the one that frees.
                stack.enter_context(layer.register_forward_pre_hook(before))
                stack.enter_context(layer.register_forward_hook(after, prepend=True))
        yield


def runnable(model: nn.Module) -> contextlib.AbstractContextManager[None]:
    """Let a model that `zero.Init` has built run without gradients, even if it has no engine."""
    if has_empty_parameters(model) and not any(map(deepspeed.gathers_for_itself, model.modules())):
        return replacing_parameters(model, filled)
    return contextlib.nullcontext()


def with_parameters_of(modules: list[nn.Module], function: Callable[[], T]) -> T:
    """Run `function` with the parameters of `modules` gathered. Each of them holds the next."""
    with deepspeed.gathering_on_read(modules[0]):
        return _inside_calls_of([module for module in modules if is_sharded(module)], function)


def _inside_calls_of(sharded: list[nn.Module], function: Callable[[], T]) -> T:
    if not sharded:
        return function()
    from torch.distributed.fsdp import register_fsdp_forward_method

    # FSDP may cast what a call returns, so the result leaves by another way.
    results: list[T] = []
    vars(sharded[0])[_RUN_INSIDE] = lambda: results.append(_inside_calls_of(sharded[1:], function))
    try:
        register_fsdp_forward_method(sharded[0], _RUN_INSIDE)
        getattr(sharded[0], _RUN_INSIDE)()
    finally:
        del vars(sharded[0])[_RUN_INSIDE]
    return results[0]


@contextlib.contextmanager
def keeping_shards(model: nn.Module) -> Iterator[None]:
    """Leave each module of `model` as sharded, or as gathered, as it was before the block."""
    with contextlib.ExitStack() as stack:
        for module in filter(is_sharded, model.modules()):
            stack.callback(_shard_as_before, module, list(module.parameters()))
        yield


def _shard_as_before(module: Any, parameters: list[nn.Parameter]) -> None:
    for change in (module.reshard, module.unshard):
        if list(map(id, module.parameters())) != list(map(id, parameters)):
            change()


@contextlib.contextmanager
def calling_part(part: nn.Module, root: nn.Module) -> Iterator[Callable[..., Any]]:
    """Give a function that calls `part` alone, with the parameters that it has in `root`'s call."""
    errors: list[Exception] = []

    def surviving(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return forward(*args, **kwargs)
        except Exception as error:  # FSDP is left broken if its forward hooks don't run.
            errors.append(error)

    def run(*args: Any, **kwargs: Any) -> Any:
        output = surviving(call, *args, **kwargs)
        if errors:
            raise errors[0]
        return output

    with contextlib.ExitStack() as stack:
        call, holders = part, _sharded_around(part, root)
        for module in filter(is_sharded, reversed(list(root.modules()))):
            if "forward" in vars(module):
                stack.callback(setattr, module, "forward", module.forward)
            else:
                stack.callback(delattr, module, "forward")
            forward = module.forward
            if module is not part and any(module is each for each in holders):
                forward, call = call, module  # Only its own call gathers its parameters.
            module.forward = functools.partial(surviving, forward)
        yield run


def gather_around(part: nn.Module, root: nn.Module) -> None:
    """Gather the parameters that the layers of `part` get from a module around them."""
    for module in _sharded_around(part, root):
        module.unshard()


def _sharded_around(part: nn.Module, root: nn.Module) -> list[Any]:
    sharded = filter(is_sharded, root.modules())
    return [module for module in sharded if any(each is part for each in module.modules())]
