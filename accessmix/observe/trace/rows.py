"""The result of `trace`: a row for each call, and how the rows are shown."""

from __future__ import annotations

import html
import importlib.util
import io
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Literal, overload

import torch
from torch import nn

from accessmix.engines.module_classes import is_helper
from accessmix.errors import check_count, check_flag
from accessmix.observe.common import printable
from accessmix.observe.trace import folding
from accessmix.observe.trace.folding import Line
from accessmix.observe.trace.row import Row

if TYPE_CHECKING:
    from rich.console import Group

Classes = type[nn.Module] | Sequence[type[nn.Module]]

_COLUMNS = ("site", "class", "inputs", "outputs", "parameters", "registered")


def describe_all(
    shapes: list[torch.Size],
    dtypes: list[torch.dtype],
    keys: list[str],
    last_shapes: list[torch.Size] | None = None,
) -> str:
    """A size that is another in `last_shapes` is shown as a range."""
    described = []
    for shape, last, dtype, key in zip(shapes, last_shapes or shapes, dtypes, keys, strict=True):
        sizes = [f"{a}" if a == b else f"{a}..{b}" for a, b in zip(shape, last, strict=True)]
        name = f"{printable(key)}: " if key and len(keys) > 1 else ""
        described.append(f"{name}{str(dtype).removeprefix('torch.')}[{', '.join(sizes)}]")
    return ", ".join(described)


class Trace(Sequence[Row]):
    """The rows, in order of entry. Print it for a table."""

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
        lines = folding.fold(rows) if fold else [Line(row.path, row, row) for row in rows]
        seen = set()
        for (site, row, last, times), branch in zip(lines, _branches(lines), strict=True):
            name = f"{row.function}()" if row.function else printable(type(row.module).__name__)
            parameters = "(again)" if row.path in seen else f"{row.parameters:,}"
            yield (
                branch + printable(site),
                name if times == 1 else f"{name} \N{MULTIPLICATION SIGN}{times}",
                describe_all(row.inputs, row.input_dtypes, row.input_keys, last.inputs),
                describe_all(row.outputs, row.output_dtypes, row.output_keys, last.outputs),
                parameters if row.parameters else "",
                ", ".join(map(printable, row.registered)),
            )
            seen.add(row.path)

    def _footer(self, fold: bool = True) -> str:
        paths = folding.fold_paths(self.not_called) if fold else self.not_called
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
