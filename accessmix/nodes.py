"""Reads the nodes of a Hydra config: plain values, dotted paths, and objects with a `_target_`."""

from __future__ import annotations

import contextlib
import inspect
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Any, cast

from accessmix.errors import AccessError, check_keys, nearest, reworded

HYDRA_KEYS = ("_target_", "_partial_", "_args_", "_convert_", "_recursive_")
_TYPE_NAMES = {int: "a whole number", float: "a number", bool: "true or false"}

# Hydra merges the main config over a group's option, and keeps that part when the option goes.
LEFT_OVER = (
    "If your main config only adjusts a term of the aux_loss group, this is what remains when that "
    "option is removed or replaced: move the adjustments into an option of the group."
)


def plain(node: Any, where: str, required: bool = True) -> Any:
    """A config node as dicts and lists, with its interpolations resolved where it stands."""
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    if not OmegaConf.is_config(node):
        return node
    try:
        return OmegaConf.to_container(node, resolve=True, throw_on_missing=required)
    except OmegaConfBaseException as error:
        raise AccessError(f"Can't read {where}; set or correct this value. {error}") from None


def locate(path: str, key: str) -> Any:
    """The object at a dotted path."""
    from hydra.utils import get_object

    try:
        return get_object(path)
    except (ImportError, ValueError) as error:
        from accessmix import losses

        ours = nearest(path, [f"accessmix.losses.{name}" for name in losses.__all__], most=1)
        hint = ours if path.startswith("accessmix") else " Give its full dotted path."
        cause = error.__cause__ or error
        raise reworded(cause, f"{key}: can't import {path!r}.{hint} ({cause})") from None


def read_function(function: object, key: str) -> Callable[..., Any]:
    found = locate(function, key) if isinstance(function, str) else function
    if isinstance(found, type) or not callable(found):
        hint = " In YAML, a class goes under _target_." if isinstance(found, type) else ""
        raise AccessError(
            f"{key} must be a function, or the dotted path of one, not {found!r}.{hint}"
        )
    return cast(Callable[..., Any], found)


def function_of(node: Any, key: str) -> Callable[..., Any]:
    """A function from itself, its dotted path, or a node with a `_target_`."""
    node = plain(node, key)
    return read_function(instantiate_node(node, key) if isinstance(node, Mapping) else node, key)


def instantiate_node(node: Mapping[str, Any], key: str) -> Any:
    from hydra.errors import InstantiationException
    from hydra.utils import instantiate
    from omegaconf.errors import OmegaConfBaseException

    if "_target_" not in node:
        raise AccessError(
            f"{key} needs a _target_, the dotted path of a class or function. {LEFT_OVER}"
        )
    checked = _checked_node(node, key)
    try:
        return instantiate(checked, _convert_="all")
    except (InstantiationException, OmegaConfBaseException, TypeError) as error:
        hint = ""
        role = key.rpartition(".")[2]
        if role in ("loss", "fn", "count", "reduce") and inspect.isroutine(
            locate(node["_target_"], key)
        ):
            hint = f" If this function is itself the {role}, add _partial_: true."
        cause = error.__cause__ or error
        message = f"{key}: {str(cause).rstrip('.')}. The node is {dict(node)}.{hint}"
        raise reworded(cause, message) from None


def _checked_node(node: Any, key: str) -> Any:
    """A copy of `node`, after checking the arguments of every `_target_` in it, nested ones too."""
    if isinstance(node, list):
        return [_checked_node(item, f"{key}[{i}]") for i, item in enumerate(node)]
    if not isinstance(node, Mapping):
        return node
    copy = dict(node)
    if node.get("_recursive_", True):
        copy = {name: _checked_node(item, f"{key}.{name}") for name, item in copy.items()}
    if "_target_" not in node:
        return copy
    if not isinstance(node["_target_"], str):
        raise AccessError(f"{key}._target_ must be the dotted path of a class or function.")
    target = locate(node["_target_"], f"{key}._target_")
    check_argument_names(target, [name for name in copy if name not in HYDRA_KEYS], key)
    for position, parameter in enumerate(_parameters(target)):
        if parameter.name in copy:
            where = f"{key}.{parameter.name}"
            copy[parameter.name] = _typed(copy[parameter.name], target, parameter, where)
        elif parameter.kind == parameter.POSITIONAL_OR_KEYWORD:
            arguments = copy.get("_args_")
            if isinstance(arguments, list) and position < len(arguments):
                where = f"{key}._args_[{position}] ({parameter.name})"
                arguments[position] = _typed(arguments[position], target, parameter, where)
    return copy


def _parameters(target: Callable[..., object]) -> list[inspect.Parameter]:
    """The parameters of `target`. A built-in with no signature counts as taking any keyword."""
    try:
        signature = inspect.signature(target)
    except (TypeError, ValueError):
        return [inspect.Parameter("kwargs", inspect.Parameter.VAR_KEYWORD)]
    # Annotations that are text may name what only a type checker imports. They then stay text.
    with contextlib.suppress(Exception):
        signature = inspect.signature(target, eval_str=True)
    return list(signature.parameters.values())


def check_argument_names(
    target: Callable[..., object], names: Iterable[object], where: str
) -> None:
    parameters = _parameters(target)
    if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters):
        check_keys(names, [parameter.name for parameter in parameters], where)


def _typed(value: Any, target: object, parameter: inspect.Parameter, key: str) -> Any:
    """`value`, checked against a parameter that is annotated as a number or a boolean.

    Torch's layers check no types: `LazyLinear("10")` fails only in the first pass, far from the
    config, and `bias="false"` counts as true.
    """
    package = str(getattr(target, "__module__", "")).partition(".")[0]
    allowed = _scalar_types(parameter.annotation)
    wanted = [text for kind, text in _TYPE_NAMES.items() if kind in allowed]
    if package == "accessmix" or not wanted:
        return value  # Our own classes check their arguments, and read numbers from text.
    if isinstance(value, float) and float not in allowed and int in allowed:
        if value.is_integer():
            return int(value)  # YAML reads 1e3 as a float.
    elif value is None:
        if type(None) in allowed or bool in allowed or parameter.default is None:
            return value
    elif not isinstance(value, str):
        return value
    message = f"{key} must be {' or '.join(wanted)}, not {value!r}."
    if isinstance(value, str):
        message += " Remove any quotes; read a variable as ${oc.decode:${oc.env:NAME}}."
    raise AccessError(message)


def _scalar_types(annotation: object) -> list[object]:
    """The types that `annotation` allows; empty if one of them might take text."""
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    members = typing.get_args(annotation) if is_union else (annotation,)
    allowed = [typing.get_origin(member) or member for member in members]
    known = (int, float, bool, type(None), tuple, list)
    return allowed if all(member in known for member in allowed) else []
