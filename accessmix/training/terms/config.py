"""Reads terms from config nodes. Every error names the term and the key."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from torch import nn

from accessmix.core.sites.selectors import parse_required
from accessmix.errors import AccessError, errors_start_with
from accessmix.nodes import (
    HYDRA_KEYS,
    LEFT_OVER,
    check_argument_names,
    instantiate_node,
    locate,
    plain,
)
from accessmix.training.terms.sources import MODULE, SITE, TEACHER, TERM, is_one_input
from accessmix.training.terms.term import Term, TermSet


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
    options = {key: plain(value, str(key)) for key, value in node.items() if key not in HYDRA_KEYS}
    check_argument_names(term_class, options, "the term")
    if issubclass(term_class, TermSet):
        return term_class(**options)
    if options.get("sites") is None:
        raise AccessError(
            f"the key 'sites' is missing. Give a selector, such as blocks.3. {LEFT_OVER}"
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
