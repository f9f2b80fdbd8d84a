"""The result of `trace`: a row for each call, and how the rows are shown."""

from __future__ import annotations

import html
import importlib.util
import io
import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple, overload

import torch
from torch import nn

from accessmix.core.sites import nested
from accessmix.engines.module_classes import is_helper
from accessmix.engines.tensors import shape_of
from accessmix.errors import check_count, check_flag
from accessmix.observe.common import printable

if TYPE_CHECKING:
    from rich.console import Group


@dataclass(eq=False)
class Row:
    """One call of a module, or of a function.

    `inputs` and `outputs` are the shapes of all tensors, nested or not.
    """

    path: str
    """The selector of the call's output, such as `blocks.3` or `blocks.3@softmax`."""
    module: nn.Module = field(repr=False)
    """The module that was called, or that called the function."""
    depth: int
    parameters: int
    """How many the module and its children have. A tied weight counts only at its first name."""
    inputs: list[torch.Size]
    input_dtypes: list[torch.dtype]
    input_keys: list[str]
    """The key of each input, which follows `:input.` in a selector."""
    outputs: list[torch.Size] = field(default_factory=list)
    output_dtypes: list[torch.dtype] = field(default_factory=list)
    output_keys: list[str] = field(default_factory=list)
    registered: list[str] = field(default_factory=list)
    function: str | None = None
    """The function's name; None for a module."""


def columns(value: object) -> tuple[list[torch.Size], list[torch.dtype], list[str]]:
    """The shape, the dtype and the key of each tensor in `value`."""
    leaves = nested.leaves(value)
    tensors = [leaf.tensor for leaf in leaves]
    return list(map(shape_of, tensors)), [t.dtype for t in tensors], [leaf.key for leaf in leaves]


_LAST_NUMBER = re.compile(r"(.*?)(0|[1-9][0-9]{0,8})([^0-9]*)", re.DOTALL)
_LEAST_ALIKE = 4
"""The fewest like calls that are folded, as that hides their order. Blocks in a row always are."""


class Line(NamedTuple):
    """A line of the table, which stands for one row or for several."""

    site: str
    first: Row
    last: Row
    """The last row, whose shapes differ from the first's where they grow from call to call."""
    times: int = 1
    """How many rows it stands for, within one of those that the line above it stands for."""


Call = list[Row]
"""A row, and those of all the calls inside it."""


def folded(rows: Sequence[Row]) -> list[Line]:
    """The table's lines for `rows`, which are one call after another, with all inside each."""
    return _lines([list(rows)] * 2, "", "")


def _lines(versions: list[list[Row]], path: str, selector: str) -> list[Line]:
    """The lines for the first and last `versions` of a repeat. `selector` is shown for `path`."""
    firsts, lasts = (_calls(rows) for rows in versions)
    lines = []
    for group in _groups(firsts):
        first, last = firsts[group[0]], lasts[group[-1]]
        site = _selector([firsts[index][0].path for index in group])
        if path and _is_under(first[0].path, path):
            site = selector + site[len(path) :]
        lines.append(Line(site, first[0], last[0], len(group)))
        lines += _lines([first[1:], last[1:]], first[0].path, site)
    return lines


def _is_under(path: str, parent: str) -> bool:
    return path.startswith((parent + ".", parent + "@"))


def _calls(rows: list[Row]) -> list[Call]:
    calls: list[Call] = []
    for row in rows:
        if calls and row.depth > calls[-1][0].depth:
            calls[-1].append(row)
        else:
            calls.append([row])
    return calls


def _groups(calls: list[Call]) -> list[list[int]]:
    """The positions of the calls that share a line, in the order of their first."""
    repeats = _repeats(calls)
    groups = [group for group in repeats if len(group) > 1]
    alike: dict[Hashable, list[int]] = {}
    for index in (group[0] for group in repeats if len(group) == 1):
        call = calls[index]
        alike.setdefault((_template(call[0].path), _structure(call), _sizes(call)), []).append(
            index
        )
    for indices in alike.values():
        for run in _runs([calls[index][0].path for index in indices]):
            group = [indices[position] for position in run]
            are_blocks = len(calls[group[0]]) > 1 and group[-1] - group[0] < len(group)
            is_folded = are_blocks or len(group) >= _LEAST_ALIKE
            groups += [group] if is_folded else [[index] for index in group]
    return sorted(groups)


def _repeats(calls: list[Call]) -> list[list[int]]:
    """Group the calls of one module that follow each other, as long as no size shrinks."""
    groups: list[list[int]] = []
    for index, call in enumerate(calls):
        before = calls[index - 1]
        if (
            index
            and call[0].path == before[0].path
            and _structure(call) == _structure(before)
            and all(now >= then for now, then in zip(_sizes(call), _sizes(before), strict=True))
        ):
            groups[-1].append(index)
        else:
            groups.append([index])
    return groups


def _structure(call: Call) -> Hashable:
    """All that the table shows of a call, but for its own path and the sizes."""
    top = call[0].path
    return tuple(
        (
            row.path[len(top) :] if row is call[0] or _is_under(row.path, top) else (row.path,),
            (row.depth, row.function or type(row.module).__name__, row.parameters),
            tuple(map(len, (*row.inputs, *row.outputs))),
            *map(tuple, (row.input_keys, row.output_keys, row.registered)),
            *map(tuple, (row.input_dtypes, row.output_dtypes)),
        )
        for row in call
    )


def _sizes(call: Call) -> tuple[int, ...]:
    sizes = (size for row in call for shape in (*row.inputs, *row.outputs) for size in shape)
    return tuple(size if isinstance(size, int) else -1 for size in sizes)  # Nested ones are ragged.


def _template(path: str) -> Hashable:
    match = _LAST_NUMBER.fullmatch(path)
    return (match[1], match[3]) if match else path


def _number(path: str) -> int | None:
    match = _LAST_NUMBER.fullmatch(path)
    return int(match[2]) if match else None


def _runs(paths: list[str]) -> Iterator[range]:
    """Split paths of one template into runs whose numbers rise in equal steps."""
    numbers = [_number(path) or 0 for path in paths]
    start = 0
    while start < len(numbers):
        end = start + 1
        step = numbers[end] - numbers[start] if end < len(numbers) else 0
        while step > 0 and end < len(numbers) and numbers[end] - numbers[end - 1] == step:
            end += 1
        if step > 1 and end - start == 2:  # Any two numbers would pass for such a run.
            end = start + 1
        yield range(start, end)
        start = end


def _selector(paths: list[str]) -> str:
    """The selector of one run."""
    if paths[0] == paths[-1]:
        return paths[0]
    first, second, last = (_LAST_NUMBER.fullmatch(paths[index]) for index in (0, 1, -1))
    assert first and second and last  # noqa: PT018 - this only narrows the types.
    step = int(second[2]) - int(first[2])
    return f"{first[1]}{{{first[2]}..{last[2]}{f'..{step}' if step > 1 else ''}}}{first[3]}"


def fold_paths(paths: Iterable[str]) -> list[str]:
    """Few selectors for the same paths."""
    alike: dict[Hashable, list[str]] = {}
    for path in paths:
        alike.setdefault(_template(path), []).append(path)
    return [
        _selector([group[position] for position in run])
        for group in alike.values()
        for run in _runs(group)
    ]


Classes = type[nn.Module] | Sequence[type[nn.Module]]

_COLUMNS = ("site", "class", "inputs", "outputs", "parameters", "registered")


def describe_all(
    shapes: list[torch.Size],
    dtypes: list[torch.dtype],
    keys: list[str],
    last_shapes: list[torch.Size] | None = None,
) -> str:
    """Tensors' keys, dtypes and shapes as text. A size that differs in `last_shapes` is a range."""
    described = []
    for shape, last, dtype, key in zip(shapes, last_shapes or shapes, dtypes, keys, strict=True):
        sizes = [f"{a}" if a == b else f"{a}..{b}" for a, b in zip(shape, last, strict=True)]
        name = f"{printable(key)}: " if key and len(keys) > 1 else ""
        described.append(f"{name}{str(dtype).removeprefix('torch.')}[{', '.join(sizes)}]")
    return ", ".join(described)


class Trace(Sequence[Row]):
    """The result of `trace`: a row for each call, in order of entry. Print it for a table."""

    def __init__(self, rows: list[Row], not_called: list[str]) -> None:
        self._rows = rows
        self.not_called = not_called
        """The paths of the modules that never ran."""

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> list[Row]: ...
    def __getitem__(self, index: int | slice) -> Row | list[Row]:
        return self._rows[index]

    def __len__(self) -> int:
        return len(self._rows)

    def layers(self, exclude: Classes = (), stop_at: Classes = ()) -> list[Row]:
        """The module calls that made no call of their own, in order.

        Classes in `exclude` are left out with all that they call; those in `stop_at` count as one.
        Parametrizations and the like, which only serve a layer's weights, are not layers.
        """
        exclude, stop_at = ((c,) if isinstance(c, type) else tuple(c) for c in (exclude, stop_at))
        layers, closed_at = [], None
        rows = [row for row in self._rows if row.function is None]
        helpers = {id(part) for r in rows if is_helper(r.module) for part in r.module.modules()}
        rows = [row for row in rows if id(row.module) not in helpers]
        for row, following in zip(rows, [*rows[1:], None], strict=False):
            if closed_at is not None and row.depth > closed_at:
                continue
            closed_at = row.depth if isinstance(row.module, (*exclude, *stop_at)) else None
            is_last = closed_at is not None or following is None or following.depth <= row.depth
            if is_last and not isinstance(row.module, exclude):
                layers.append(row)
        return layers

    def format(self, depth: int | None = None, fold: bool = True) -> str:
        """The table as text, down to `depth`, where the model's own call has depth 0.

        With `fold`, calls that are alike share a line, under a selector of them all.
        """
        depth = None if depth is None else check_count(depth, "depth")
        cells = list(self._cells(depth, check_flag(fold, "fold")))
        if importlib.util.find_spec("rich") is None:
            return "\n".join([*map("\t".join, (_COLUMNS, *cells)), self._footer(fold)]).rstrip()
        from rich.console import Console

        text = io.StringIO()
        console = Console(file=text, width=200, color_system=None, force_jupyter=False)
        console.print(_rich_table(cells, self._footer(fold)))
        return "\n".join(line.rstrip() for line in text.getvalue().rstrip().splitlines())

    def _cells(self, depth: int | None = None, fold: bool = True) -> Iterator[tuple[str, ...]]:
        rows = [row for row in self._rows if depth is None or row.depth <= depth]
        lines = folded(rows) if fold else [Line(row.path, row, row) for row in rows]
        shown_paths = set()
        for (site, row, last, times), branch in zip(lines, _branches(lines), strict=True):
            name = f"{row.function}()" if row.function else printable(type(row.module).__name__)
            parameters = "(again)" if row.path in shown_paths else f"{row.parameters:,}"
            yield (
                branch + printable(site),
                name if times == 1 else f"{name} \N{MULTIPLICATION SIGN}{times}",
                describe_all(row.inputs, row.input_dtypes, row.input_keys, last.inputs),
                describe_all(row.outputs, row.output_dtypes, row.output_keys, last.outputs),
                parameters if row.parameters else "",
                ", ".join(map(printable, row.registered)),
            )
            shown_paths.add(row.path)

    def _footer(self, fold: bool = True) -> str:
        paths = fold_paths(self.not_called) if fold else self.not_called
        return "Not called: " + ", ".join(map(printable, paths)) if paths else ""

    def __rich__(self) -> Group:
        return _rich_table(self._cells(), self._footer())

    def __repr__(self) -> str:
        return self.format()

    def _repr_html_(self) -> str:
        style = 'style="text-align:left;white-space:pre;font-family:monospace"'
        rows = [("th", _COLUMNS), *(("td", cells) for cells in self._cells())]
        body = "".join(
            "<tr>" + "".join(f"<{tag} {style}>{html.escape(c)}</{tag}>" for c in cells) + "</tr>"
            for tag, cells in rows
        )
        return f"<table>{body}</table><p>{html.escape(self._footer())}</p>"


def _branches(lines: list[Line]) -> list[str]:
    # From the end, as a branch's lines depend on whether more calls follow at each depth.
    continuing: set[int] = set()
    branches = []
    for depth in (line.first.depth for line in reversed(lines)):
        continuing = {each for each in continuing if each <= depth}
        stems = "".join("│ " if each in continuing else "  " for each in range(1, depth))
        fork = "├ " if depth in continuing else "└ "
        branches.append(stems + fork if depth else "")
        continuing.add(depth)
    return branches[::-1]


def _rich_table(rows: Iterable[tuple[str, ...]], footer: str) -> Group:
    from rich import box
    from rich.console import Group
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name in _COLUMNS:
        justify: Literal["left", "right"] = "right" if name == "parameters" else "left"
        table.add_column(name, justify=justify, overflow="fold", no_wrap=name == "site")
    for cells in rows:
        table.add_row(*map(Text, cells))  # Text, so that brackets are not read as markup.
    return Group(table, Text(footer))
