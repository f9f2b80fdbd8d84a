"""The questions that features ask about sharded models, in words that name no engine.

FSDP2 keeps a module's parameters as DTensors, and gathers them for that module's calls. ZeRO-3
leaves a parameter empty, except while its layer runs.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from accessmix import torch_private
from accessmix.engines import deepspeed
from accessmix.engines.module_classes import is_engines
from accessmix.engines.tensors import elements, is_on_mesh, whole
from accessmix.torch_private import own_parameters

T = TypeVar("T")
NO_FURTHER_PASS = "ZeRO-3 would free the parameters that this pass still needs"
_RUN_INSIDE, _FETCH = "_accessmix_run_inside", "_accessmix_fetch"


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
    """Let a model with empty parameters run without gradients, even if it has no engine."""
    if has_empty_parameters(model) and not any(map(deepspeed.gathers_for_itself, model.modules())):
        return _filled_on_read(model)
    return contextlib.nullcontext()


class _FilledParameters(dict[str, Any]):
    """Stands in for a module's table of parameters, and gathers each that is read."""

    def __init__(self, parameters: Mapping[str, Any]) -> None:
        super().__init__(parameters)
        self.in_call: dict[str, Tensor] = {}

    def __getitem__(self, name: str) -> Any:
        parameter = self.in_call.get(name, super().__getitem__(name))
        return filled(parameter) if is_empty(parameter) else parameter


@contextlib.contextmanager
def _filled_on_read(model: nn.Module) -> Iterator[None]:
    """A block is gathered whole for its call, as the ranks may use other experts inside it."""
    tables = {id(each): _FilledParameters(own_parameters(each)) for each in model.modules()}

    def gather(block: nn.Module, *_: object) -> None:
        for table in [tables[id(module)] for module in block.modules()]:
            table.in_call = {name: table[name] for name in table}

    def free(block: nn.Module, *_: object) -> None:
        for module in block.modules():
            tables[id(module)].in_call = {}

    with contextlib.ExitStack() as stack:
        for module in model.modules():
            stack.enter_context(attribute_set(module, torch_private.PARAMETERS, tables[id(module)]))
        for block in blocks_of(model):
            stack.enter_context(block.register_forward_pre_hook(gather))
            stack.enter_context(block.register_forward_hook(free))
        yield


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """The outermost items of the model's lists that are modules with layers of their own."""
    blocks: list[nn.Module] = []
    for child in model.children():
        is_block = isinstance(model, (nn.ModuleList, nn.Sequential)) and bool(
            list(child.children())
        )
        is_block = is_block and not isinstance(child, (nn.ModuleList, nn.ModuleDict))
        blocks += [child] if is_block else blocks_of(child)
    return blocks


def laid_out_as(own: Tensor, source: Tensor) -> Tensor:
    """The part of `source` that corresponds to `local(own)`. All ranks have to call it."""
    if is_on_mesh(own):
        from torch.distributed.tensor import distribute_tensor

        layout = [
            (getattr(t, "device_mesh", None), getattr(t, "placements", ())) for t in (own, source)
        ]
        if layout[0] == layout[1]:
            return local(source)
        return distribute_tensor(
            elements(filled(source)), *layout[0], src_data_rank=None
        ).to_local()
    if not is_empty(own):
        return elements(filled(source))
    if local(source).shape == local(own).shape and not is_on_mesh(source):
        return local(source)
    return deepspeed.part_for(own, elements(filled(source)))


def as_entry(own: Tensor, part: Tensor) -> Tensor:
    """What a `state_dict()` holds for values that are laid out as `local(own)`. It shares them."""
    if not is_on_mesh(own):
        return part
    from torch.distributed.tensor import DTensor

    mesh, placements = own.device_mesh, own.placements  # type: ignore[attr-defined]
    return DTensor.from_local(part, mesh, placements, shape=own.shape, stride=own.stride())


def as_whole_entry(own: Tensor, part: Tensor) -> Tensor:
    """`as_entry`, in a form that any number of ranks can load. All ranks have to call it."""
    return deepspeed.joined(own, part) if is_empty(own) else as_entry(own, part)


def needs_gathering(way: Sequence[nn.Module]) -> bool:
    """Whether the last module of `way`, in which each holds the next, may be sharded."""
    holders = [*way[:-1], *way[-1].modules()]
    return any([is_sharded(each) for each in holders]) or has_empty_parameters(way[-1])


@torch_private.eager_only
def whole_parameters(way: Sequence[nn.Module]) -> dict[str, Tensor]:
    """The parameters of the last module of `way` by name, whole, and leading back to the shards.

    A layer that runs once for each chunk of a rank's tokens can't gather in each call, because the
    ranks have other numbers of chunks. So they all gather here, once, in a call of the engine's.
    """
    layer, found = way[-1], {}
    by_holder: dict[nn.Module, list[str]] = {}
    for name, parameter in layer.named_parameters(remove_duplicate=False):
        path = name.split(".")[:-1]
        inside = [layer.get_submodule(".".join(path[: end + 1])) for end in range(len(path))]
        owner, holders = [layer, *inside][-1], [m for m in (*way, *inside) if is_sharded(m)]
        trains = parameter.requires_grad and torch.is_grad_enabled()
        if is_empty(parameter) and not (trains and deepspeed.gathers_for_itself(owner)):
            found[name] = filled(parameter)
        elif is_empty(parameter):
            by_holder.setdefault(owner, []).append(name)
        elif holders and is_on_mesh(parameter) and not torch.is_grad_enabled():
            mesh = parameter.device_mesh  # type: ignore[attr-defined]
            found[name] = whole(parameter.detach().to(mesh.device_type))  # It may be offloaded.
        elif holders and (is_on_mesh(parameter) or holders[-1] in (layer, *inside)):
            by_holder.setdefault(holders[-1], []).append(name)
        else:  # The module around the layer is in its call, or has kept what it gathered.
            found[name] = parameter
    for holder, names in by_holder.items():
        found.update(zip(names, _copies_from_call(holder, layer, names), strict=True))
    return found


def _copies_from_call(holder: nn.Module, layer: nn.Module, names: list[str]) -> Sequence[Tensor]:
    """The engine takes the copies for the outputs of `holder`, and reduces their gradients."""

    def forward() -> tuple[Tensor, ...]:
        return tuple(layer.get_parameter(name).clone() for name in names)

    if is_sharded(holder):
        from torch.distributed.fsdp import register_fsdp_forward_method

        with attribute_set(holder, _FETCH, forward):
            register_fsdp_forward_method(holder, _FETCH)
            return getattr(holder, _FETCH)()  # type: ignore[no-any-return]
    with attribute_set(holder, "forward", forward), _only_hooks(holder, is_engines):
        return getattr(holder, torch_private.CALL_WITH_HOOKS)()  # type: ignore[no-any-return]


@contextlib.contextmanager
def attribute_set(module: nn.Module, name: str, value: object) -> Iterator[None]:
    attributes = vars(module)
    before = {name: attributes[name]} if name in attributes else {}
    try:
        attributes[name] = value
        yield
    finally:
        del attributes[name]
        attributes.update(before)


@contextlib.contextmanager
def _only_hooks(module: nn.Module, is_wanted: Callable[[object], bool]) -> Iterator[None]:
    tables = [(table, dict(table)) for table in torch_private.hook_tables(module)]
    try:
        for table, hooks in tables:
            for key in [key for key in hooks if not is_wanted(hooks[key])]:
                del table[key]
        yield
    finally:
        for table, hooks in tables:
            table.clear()
            table.update(hooks)


@torch_private.eager_only
def call_with(layer: nn.Module, parameters: Mapping[str, Tensor], tensor: Tensor) -> Any:
    """Call `layer` on its `whole_parameters`, with no engine taking part."""
    with contextlib.ExitStack() as stack:
        for path, module in layer.named_modules():
            stack.enter_context(_only_hooks(module, lambda hook: not is_engines(hook)))
            names = {name: f"{path}.{name}".lstrip(".") for name in own_parameters(module)}
            own = {name: parameters.get(whole_name) for name, whole_name in names.items()}
            stack.enter_context(attribute_set(module, torch_private.PARAMETERS, own))
        return layer(tensor)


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
