"""Reads terms from config nodes. Every error names the term and the key."""

from __future__ import annotations

import contextlib
import functools
import inspect
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import nn

from accessmix.core.sites.selectors import parse_required
from accessmix.errors import AccessError, check_keys, errors_start_with, reworded
from accessmix.mixin.config import plain
from accessmix.training.terms.sources import MODULE, SITE, TEACHER, TERM, is_one_input, locate
from accessmix.training.terms.term import Term, TermSet

_HYDRA_KEYS = ("_target_", "_partial_", "_args_", "_convert_", "_recursive_")
_TYPE_NAMES = {int: "a whole number", float: "a number", bool: "true or false"}

# Hydra merges the main config over a group's option, and keeps that part when the option goes.
_LEFT_OVER = (
    "If your main config only adjusts a term of the aux_loss group, this is what remains when that "
    "option is removed or replaced: move the adjustments into an option of the group."
)


def read_terms(terms: Any, model: nn.Module) -> dict[str, Term]:
    """Terms from a mapping of `Term`s, sets of them, config nodes, or None for one that is off."""
    terms = plain(terms, "the terms")
    if terms is None or (isinstance(terms, (list, tuple)) and not terms):
        return {}
    if not isinstance(terms, Mapping):
        raise AccessError(
            f"The terms must be a mapping from name to Term, or null for none, not {terms!r}. "
            "Hydra gives a group's option as plain text when it can't find the group: add "
            "pkg://accessmix.conf to hydra.searchpath."
        )
    read: dict[str, Term] = {}
    for name, term in terms.items():
        if not isinstance(name, str) or not name or "." in name:
            raise AccessError(f"A term's name must be text with no '.', not {name!r}.")
        if term is not None:
            with errors_start_with(f"In the term {name!r}"):
                made = term if isinstance(term, (Term, TermSet)) else _read_term(plain(term, "it"))
                own = made.terms(name, model) if isinstance(made, TermSet) else {name: made}
                if taken := [each for each in own if each != name and each in {*terms, *read}]:
                    raise AccessError(f"it makes a term {taken[0]!r}, but that name is taken.")
                read |= own
    return read


def _read_term(node: object) -> Term | TermSet:
    if not isinstance(node, Mapping):
        raise AccessError(
            f"expected a Term, or its keys (sites, loss, weight, ...) under the name, not {node!r}."
            " To turn a term off, write null."
        )
    term_class = _term_class(node)
    options = {key: plain(value, str(key)) for key, value in node.items() if key not in _HYDRA_KEYS}
    _check_argument_names(term_class, options, "the term")
    if issubclass(term_class, TermSet):
        return term_class(**options)
    if options.get("sites") is None:
        raise AccessError(
            f"the key 'sites' is missing. Give a selector, such as blocks.3. {_LEFT_OVER}"
        )
    for key in ("loss", "head", "schedule", "inputs", "count", "mask"):
        value = options.get(key)
        if isinstance(value, str) and value.strip().lower() in ("none", "null", ""):
            raise AccessError(f"{key} is the text {value!r}. For no {key}, write null, unquoted.")
    _check_selectors(options)
    if isinstance(options.get("loss"), str):
        options["loss"] = locate(options["loss"], "loss")
    for key in ("loss", "schedule", "count"):
        value = options.get(key)
        if isinstance(value, Mapping) and (key != "schedule" or "_target_" in value):
            options[key] = instantiate_node(value, key)
    if "head" in options:
        options["head"] = _read_head(options["head"], "head")
    for key in {"inputs", "mask"} & set(options):
        options[key] = _read_inputs(options[key], key)
    if isinstance(metrics := options.get("metrics"), Mapping):
        options["metrics"] = {
            name: instantiate_node(each, f"metrics.{name}") if isinstance(each, Mapping) else each
            for name, each in metrics.items()
        }
    _refuse_class_as_loss(options.get("loss"))
    return term_class(**options)


def _read_head(node: object, key: str) -> object:
    if isinstance(node, list):
        return [_read_head(part, f"{key}[{i}]") for i, part in enumerate(node)]
    if isinstance(node, Mapping) and MODULE in node and "_target_" not in node:
        inputs = _read_inputs(node.get("inputs"), f"{key}.inputs")
        return {**node, MODULE: _read_head(node[MODULE], f"{key}.{MODULE}"), "inputs": inputs}
    is_new_module = isinstance(node, Mapping) and TEACHER not in node
    return instantiate_node(node, key) if is_new_module else node  # type: ignore[arg-type]


def _read_inputs(node: object, key: str) -> object:
    if isinstance(node, list):
        return [_read_inputs(entry, f"{key}[{i}]") for i, entry in enumerate(node)]
    if isinstance(node, Mapping) and not is_one_input(node):
        return {name: _read_inputs(entry, f"{key}.{name}") for name, entry in node.items()}
    if isinstance(node, Mapping) and "fn" in node:
        return {**node, "fn": _read_fn(node["fn"], f"{key}.fn")}
    return node


def _read_fn(node: object, key: str) -> object:
    if isinstance(node, list):
        return [_read_fn(each, f"{key}[{i}]") for i, each in enumerate(node)]
    return instantiate_node(node, key) if isinstance(node, Mapping) else node


def _term_class(node: Mapping[str, Any]) -> type[Term | TermSet]:
    """The class that a term's own `_target_` names. Only Hydra's `instantiate` needs that key."""
    if node.get("_args_"):
        raise AccessError("_args_ is not read on a term. Name each key: sites, loss, weight, ...")
    path = node.get("_target_")
    if path is None:
        return Term
    target = locate(path, "_target_") if isinstance(path, str) else path
    if not (isinstance(target, type) and issubclass(target, (Term, TermSet))):
        raise AccessError(
            f"_target_ must be accessmix.Term or be left out, not {path!r}. The _target_ of a loss "
            "goes under the key 'loss'."
        )
    return target


def _check_selectors(options: Mapping[str, Any]) -> None:
    """Parse the selectors before `Term` does, as its errors don't say which key held them."""
    with errors_start_with("sites"):
        if not isinstance(options["sites"], Mapping):
            parse_required(options["sites"])
    inputs = options.get("inputs")
    for index, entry in enumerate(inputs if isinstance(inputs, (list, tuple)) else [inputs]):
        for source in (SITE, TEACHER) if is_one_input(entry) else ():
            if isinstance(entry, Mapping) and source in entry and TERM not in entry:
                with errors_start_with(f"inputs[{index}].{source}"):
                    parse_required(entry[source])


def _refuse_class_as_loss(loss: object) -> None:
    called = loss.func if isinstance(loss, functools.partial) else loss
    if isinstance(called, type):
        raise AccessError(
            f"loss must be a function or a loss object, not the class {called.__name__}. Give its "
            "path as loss._target_, with no _partial_."
        )


def instantiate_node(node: Mapping[str, Any], key: str) -> Any:
    from hydra.errors import InstantiationException
    from hydra.utils import instantiate
    from omegaconf.errors import OmegaConfBaseException

    if "_target_" not in node:
        raise AccessError(
            f"{key} needs a _target_, the dotted path of a class or function. {_LEFT_OVER}"
        )
    checked = _checked_node(node, key)
    try:
        return instantiate(checked, _convert_="all")
    except (InstantiationException, OmegaConfBaseException, TypeError) as error:
        hint = ""
        role = key.rpartition(".")[2]
        if role in ("loss", "fn", "count") and inspect.isroutine(locate(node["_target_"], key)):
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
    _check_argument_names(target, [name for name in copy if name not in _HYDRA_KEYS], key)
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


def _check_argument_names(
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
