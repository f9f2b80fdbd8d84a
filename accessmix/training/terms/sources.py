"""What a term reads: its sites, the inputs of its loss, and the stages of its head with theirs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, cast

from torch import nn

from accessmix.core.sites.selectors import Selector, check_ordered, parse_required, spelled
from accessmix.errors import (
    AccessError,
    check_count,
    check_flag,
    check_keys,
    listed,
)
from accessmix.heads import FunctionStage, ModelHead
from accessmix.nodes import read_function

GIVEN, SITE, TEACHER, TERM = SOURCES = ("given", "site", "teacher", "term")
"""The keys of which an input that is written as a dict has one. A term may name a teacher too."""
MODULE = "module"
_REDUCTIONS = ("mean", "sum", "cat")

HeadPart = nn.Module | ModelHead | str | Mapping[str, Any] | Callable[..., Any]


class GivenInput(NamedTuple):
    """An argument that the caller gives under `key`."""

    key: str
    fn: Callable[[Any], object] | None = None
    optional: bool = False
    shift: int | None = None

    def written(self) -> dict[str, Any]:
        return {GIVEN: self.key, **_options(self, 1)}


class SiteInput(NamedTuple):
    """An argument from sites of the model, of a teacher or of a view."""

    selectors: list[Selector]
    from_teacher: bool
    detach: bool = False
    fn: Callable[[Any], object] | None = None
    optional: bool = False
    reduction: str | None = None
    shift: int | None = None
    call: int | None = None
    dim: int | None = None

    def written(self) -> dict[str, Any]:
        source = TEACHER if self.from_teacher else SITE
        return {source: spelled(self.selectors), **_options(self, 2)}


class TermInput(NamedTuple):
    """An argument that is the result of a stage of a term's head."""

    term: str
    stage: int = -1
    teacher: str | bool = False
    """The moving average or the view whose sites go through that head. True is the only one."""
    detach: bool = False
    fn: Callable[[Any], object] | None = None
    shift: int | None = None
    optional: bool = False

    def written(self) -> dict[str, Any]:
        return {TERM: self.term, **_options(self, 1)}


Input = GivenInput | SiteInput | TermInput
Origin = SiteInput | TermInput
"""Where the tensors come from that go through a term's head."""
ABSENT = GivenInput("", optional=True)
"""It stands in for an input that isn't read in this pass."""


def _options(entry: Input, start: int) -> dict[str, Any]:
    defaults, fields = entry._field_defaults, list(entry._asdict().items())[start:]
    return {name: value for name, value in fields if value is not defaults[name]}


class Stage(NamedTuple):
    """One part of a head, as it was written."""

    part: Any
    inputs: tuple[Input, ...] = ()
    keywords: tuple[str, ...] = ()
    """The names of the inputs, if they are passed by name."""
    frozen: bool = False

    def written(self) -> Any:
        if not (self.inputs or self.frozen):
            return self.part
        inputs = written_inputs(self.inputs, self.keywords)
        return {MODULE: self.part, "inputs": inputs, "frozen": self.frozen}


def written_inputs(inputs: Iterable[Input], keywords: tuple[str, ...]) -> Any:
    entries = [entry.written() for entry in inputs]
    return dict(zip(keywords, entries, strict=True)) if keywords else entries


def is_one_input(node: object) -> bool:
    """Whether `node` is one input, and not a list of them, or a dict of them by keyword."""
    if not isinstance(node, Mapping):
        return isinstance(node, str)
    return any(key in node and not isinstance(node[key], Mapping) for key in SOURCES)


def read_inputs(inputs: object, key: str) -> tuple[list[Input], tuple[str, ...]]:
    """The inputs, and their keywords if they have any."""
    entries = [inputs] if is_one_input(inputs) else inputs or ()
    if isinstance(entries, Mapping):
        read = [read_input(entry, f"{key}.{name}") for name, entry in entries.items()]
        return read, tuple(map(str, entries))
    if not isinstance(entries, Iterable):
        raise AccessError(f"{key} must be a list, not {inputs!r}.")
    return [read_input(entry, f"{key}[{index}]") for index, entry in enumerate(entries)], ()


def read_input(entry: object, key: str) -> Input:
    if isinstance(entry, str):
        return GivenInput(entry)
    sources = []
    if isinstance(entry, Mapping):
        check_keys(entry, {*SOURCES, *SiteInput._fields[2:], *TermInput._fields}, key)
        sources = [s for s in SOURCES if s in entry and not (s == TEACHER and TERM in entry)]
    if not isinstance(entry, Mapping) or len(sources) != 1:
        raise AccessError(
            f"{'A mask' if key == 'mask' else 'Each of inputs'} is a key of the batch, "
            "{'given': key}, {'site': selector}, {'teacher': selector} or {'term': name}, "
            f"not {entry!r}."
        )
    source, named = sources[0], entry[sources[0]]
    kind: Any = {GIVEN: GivenInput, TERM: TermInput}.get(source, SiteInput)
    check_keys(entry, (source, *kind._field_defaults), key)
    options = {
        name: _OPTIONS[name](value, f"{key}.{name}")
        for name, value in entry.items()
        if name != source and (value is not None or name in ("detach", "optional"))
    }
    if kind is not SiteInput:
        if not isinstance(named, str):
            what = "a key of the batch" if source == GIVEN else "a term's name"
            raise AccessError(f"{key}.{source} must be {what}, not {named!r}.")
        return cast(Input, kind(named, **options))
    if options.get("reduction") in (None, "cat"):
        check_ordered(named, f"{key} is paired with the term's sites, or joined, by position")
    if "dim" in options and options.get("reduction") != "cat":
        raise AccessError(f"{key}.dim says where to join the sites, so it needs reduction: cat.")
    return SiteInput(parse_required(named), source == TEACHER, **options)


def read_origin(sites: object) -> Origin:
    if not isinstance(sites, Mapping):
        return SiteInput(parse_required(sites), False)  # type: ignore[arg-type]
    check_keys(sites, (SITE, TEACHER, TERM, "stage", "call", "reduction", "dim"), "sites")
    return cast(Origin, read_input(sites, "sites"))


def _integer(value: object, key: str) -> int:
    is_negative = isinstance(value, int) and value < 0
    return cast(int, value) if is_negative else check_count(value, key)


def _reduction(value: object, key: str) -> object:
    if value not in _REDUCTIONS:
        raise AccessError(f"{key} must be one of {listed(_REDUCTIONS)}, not {value!r}.")
    return value


def _read_fn(fn: object, key: str) -> Callable[..., Any]:
    if not isinstance(fn, (list, tuple)):
        return read_function(fn, key)
    functions = [read_function(each, f"{key}[{index}]") for index, each in enumerate(fn)]
    return nn.Sequential(*[f if isinstance(f, nn.Module) else FunctionStage(f) for f in functions])


_OPTIONS: dict[str, Callable[[object, str], Any]] = {
    "fn": _read_fn,
    "optional": check_flag,
    "detach": check_flag,
    "reduction": _reduction,
    "teacher": lambda value, key: value if isinstance(value, str) else check_flag(value, key),
    **dict.fromkeys(("shift", "call", "dim", "stage"), _integer),
}


def read_stages(head: object) -> list[Stage]:
    if head is None:
        return []
    parts = list(head) if isinstance(head, (list, tuple)) else [head]
    return [_read_stage(part, f"head[{index}]") for index, part in enumerate(parts or [head])]


def _read_stage(part: object, key: str) -> Stage:
    if not (isinstance(part, Mapping) and MODULE in part):
        return Stage(_read_part(part))
    check_keys(part, (MODULE, "inputs", "frozen"), key)
    module = _read_part(part[MODULE])
    inputs, keywords = read_inputs(part.get("inputs"), f"{key}.inputs")
    frozen = check_flag(part.get("frozen", False), f"{key}.frozen")
    if frozen and (inputs or not isinstance(module, str)):
        raise AccessError(
            f"{key}.frozen is for the path of one of the model's modules, with no inputs. Freeze a "
            "new module with requires_grad_(False)."
        )
    if inputs and isinstance(module, (ModelHead, Mapping)):
        raise AccessError(f"{key} has inputs, which {module!r} doesn't take.")
    return Stage(module, tuple(inputs), keywords, frozen)


def _read_part(part: object) -> Any:
    is_teachers = isinstance(part, Mapping) and list(part) == [TEACHER]
    if isinstance(part, (nn.Module, ModelHead, str)) or is_teachers:
        return part
    if callable(part) and not isinstance(part, type):
        return FunctionStage(part)
    raise AccessError(
        "head must be an nn.Module, a function, a path in the model, am.heads.ModelHead(), "
        f"{{'teacher': path}}, {{'module': ..., 'inputs': ...}}, or a list of them, not {part!r}."
    )
