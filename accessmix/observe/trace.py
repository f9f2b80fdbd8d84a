"""`trace`: each module call of one forward pass, with its shapes."""

from __future__ import annotations

import contextlib
import html
import importlib.util
import io
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, overload

import torch
from torch import Tensor, nn

from accessmix.core import nested, torch_private
from accessmix.core.scope import Scope, paused
from accessmix.core.selectors import CALL, REGISTERED, Selector
from accessmix.core.taps import Route, Tap
from accessmix.core.tree import Tree, can_register
from accessmix.core.wiring import Request, Wiring
from accessmix.errors import AccessError
from accessmix.observe.common import device_of, printable
from accessmix.recording import describe
from accessmix.untouched import untouched

Classes = type[nn.Module] | Sequence[type[nn.Module]]

_COLUMNS = ("site", "class", "inputs", "outputs", "parameters", "registered")


class Shape:
    """Stands for an input of `trace`, which makes it on the model's device.

    Floats are normal noise, in the model's dtype unless one is given. Integers are ones, which
    serve as token ids and as attention masks.
    """

    def __init__(self, *size: int | Sequence[int], dtype: torch.dtype | None = None) -> None:
        self.size = torch.Size(size[0] if size and isinstance(size[0], Sequence) else size)  # type: ignore[arg-type]
        self.dtype = dtype


@dataclass(eq=False)
class Row:
    """One call of a module. `inputs` and `outputs` are the shapes of all tensors, nested or not."""

    path: str
    module: nn.Module = field(repr=False)
    depth: int
    parameters: int
    """With its children's. A tied weight counts where `named_parameters()` first lists it."""
    inputs: list[torch.Size]
    input_dtypes: list[torch.dtype]
    input_keys: list[str]
    """What follows `:input.` in a selector."""
    outputs: list[torch.Size] = field(default_factory=list)
    output_dtypes: list[torch.dtype] = field(default_factory=list)
    output_keys: list[str] = field(default_factory=list)
    registered: list[str] = field(default_factory=list)


def _columns(value: Any) -> tuple[list[torch.Size], list[torch.dtype], list[str]]:
    found = nested.leaves(value)
    return [t.shape for _, _, t in found], [t.dtype for _, _, t in found], [k for k, _, _ in found]


def _tensors(shapes: list[torch.Size], dtypes: list[torch.dtype], keys: list[str]) -> list[str]:
    return [
        (f"{printable(key)}: " if key and len(keys) > 1 else "") + describe(shape, dtype)
        for shape, dtype, key in zip(shapes, dtypes, keys, strict=True)
    ]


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
        """The calls that made no call of their own, in order.

        Classes in `exclude` are left out with all that they call; those in `stop_at` count as one.
        """
        exclude, stop_at = ((c,) if isinstance(c, type) else tuple(c) for c in (exclude, stop_at))
        layers, closed_at = [], None
        for row, following in zip(self._rows, [*self._rows[1:], None], strict=True):
            if closed_at is not None and row.depth > closed_at:
                continue
            closed_at = row.depth if isinstance(row.module, (*exclude, *stop_at)) else None
            is_last = closed_at is not None or following is None or following.depth <= row.depth
            if is_last and not isinstance(row.module, exclude):
                layers.append(row)
        return layers

    def _cells(self) -> Iterator[tuple[str, ...]]:
        # From the end, as a branch's lines depend on whether more calls follow at each depth.
        continuing: set[int] = set()
        branches = []
        for row in reversed(self._rows):
            continuing = {depth for depth in continuing if depth <= row.depth}
            stems = "".join("│ " if d in continuing else "  " for d in range(1, row.depth))
            fork = "├ " if row.depth in continuing else "└ "
            branches.append(stems + fork if row.depth else "")
            continuing.add(row.depth)
        seen = set()
        for row, branch in zip(self._rows, reversed(branches), strict=True):
            yield (
                branch + printable(row.path),
                printable(type(row.module).__name__),
                ", ".join(_tensors(row.inputs, row.input_dtypes, row.input_keys)),
                ", ".join(_tensors(row.outputs, row.output_dtypes, row.output_keys)),
                ""
                if not row.parameters
                else "(again)"
                if row.path in seen
                else f"{row.parameters:,}",
                ", ".join(map(printable, row.registered)),
            )
            seen.add(row.path)

    def _footer(self) -> str:
        return (
            "Not called: " + ", ".join(map(printable, self.not_called)) if self.not_called else ""
        )

    def __rich__(self) -> Any:
        from rich import box
        from rich.console import Group
        from rich.table import Table
        from rich.text import Text

        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for name in _COLUMNS:
            justify: Any = "right" if name == "parameters" else "left"
            table.add_column(name, justify=justify, overflow="fold", no_wrap=name == "site")
        for cells in self._cells():
            table.add_row(*map(Text, cells))  # Text, so that brackets are not read as markup.
        return Group(table, Text(self._footer()))

    def __repr__(self) -> str:
        if importlib.util.find_spec("rich") is None:
            lines = [*map("\t".join, (_COLUMNS, *self._cells())), self._footer()]
            return "\n".join(lines).rstrip()
        from rich.console import Console

        text = io.StringIO()
        Console(file=text, width=200, color_system=None, force_jupyter=False).print(self)
        return "\n".join(line.rstrip() for line in text.getvalue().rstrip().splitlines())

    def _repr_html_(self) -> str:
        style = 'style="text-align:left;white-space:pre;font-family:monospace"'
        rows = [("th", _COLUMNS), *(("td", cells) for cells in self._cells())]
        body = "".join(
            "<tr>" + "".join(f"<{tag} {style}>{html.escape(c)}</{tag}>" for c in cells) + "</tr>"
            for tag, cells in rows
        )
        return f"<table>{body}</table><p>{html.escape(self._footer())}</p>"


class _Follow(Tap):
    """Keeps state of its own, which other taps can't: a trace is never compiled or recomputed."""

    pausable = False

    def __init__(self, parameters: Counter[str]) -> None:
        self.parameters = parameters
        self.rows: list[Row] = []
        self.stack: list[Row] = []
        self.failed: tuple[BaseException, Row] | None = None

    def enter(self, route: Route, inputs: dict[str, Any]) -> None:
        count = self.parameters[route.path]
        self.rows.append(Row(route.path, route.module, len(self.stack), count, *_columns(inputs)))
        self.stack.append(self.rows[-1])

    def leave(self, route: Route, output: Any) -> None:
        row = self.stack.pop()
        row.outputs, row.output_dtypes, row.output_keys = _columns(output)

    def fail(self, route: Route, error: Exception) -> None:
        row = self.stack.pop()
        if self.failed is None or self.failed[0] is not error:
            self.failed = (error, row)

    def apply(self, route: Route, key: str, tensor: Tensor) -> None:
        own = [row for row in self.stack if row.module is route.module]
        # Outside its own call, as from a method that its parent called, the name needs its path.
        row, name = (own[-1], key) if own else (self.stack[-1], route.site(key))
        if name not in row.registered:
            row.registered.append(name)


class _Tracing(Scope):
    def __init__(self, model: nn.Module, tap: _Follow) -> None:
        super().__init__(model, strict=False)
        self._tap = tap

    def _wire(self, wiring: Wiring) -> list[Request]:
        selectors = [Selector("**", ("**",), CALL, ())]
        if any(can_register(module) for _, module in wiring.tree.modules().values()):
            selectors.append(Selector("**/*", ("**",), REGISTERED, ("*",)))
        return wiring.add(self._tap, selectors)


def _parameter_counts(modules: list[tuple[str, nn.Module]]) -> Counter[str]:
    counts: Counter[str] = Counter()
    seen = set()
    for path, module in modules:
        names = path.split(".") if path else []
        for parameter in module.parameters(recurse=False):
            if id(parameter) not in seen and not nn.parameter.is_lazy(parameter):
                seen.add(id(parameter))
                for end in range(len(names) + 1):
                    counts[".".join(names[:end])] += parameter.numel()
    return counts


def _make(value: Any, model: nn.Module) -> Any:
    if type(value) in (tuple, list):
        return type(value)(_make(item, model) for item in value)
    if type(value) is dict:
        return {key: _make(item, model) for key, item in value.items()}
    if not isinstance(value, Shape):
        return value
    floats = (p.dtype for p in model.parameters() if p.is_floating_point())
    dtype = value.dtype or next(floats, torch.get_default_dtype())
    fill = torch.randn if dtype.is_floating_point or dtype.is_complex else torch.ones
    return fill(value.size, dtype=dtype, device=device_of(model))


@torch_private.eager_only
def trace(model: nn.Module, /, *args: Any, **kwargs: Any) -> Trace:
    """Call `model(*args, **kwargs)` once, without gradients, and list each module call.

    >>> rows = am.trace(nn.Sequential(nn.Linear(4, 8), nn.ReLU()), am.Shape(2, 4))
    >>> [(row.path, row.outputs) for row in rows[1:]]
    [('0', [torch.Size([2, 8])]), ('1', [torch.Size([2, 8])])]

    Modes, buffers, attributes and the random state are left as they were, and other scopes don't
    see the pass.
    """
    tree = Tree(model)
    modules = list(tree.modules().values())
    tap = _Follow(_parameter_counts(modules))
    with contextlib.ExitStack() as stack:
        if torch_private.dynamo_is_loaded():
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        for context in (untouched(model, random_state=True), torch.no_grad(), paused()):
            stack.enter_context(context)
        args, kwargs = _make((args, kwargs), model)
        stack.enter_context(_Tracing(model, tap))
        try:
            tree.root(*args, **kwargs)
        except Exception as error:
            if tap.failed is None:
                raise
            row = tap.failed[1]
            inputs = (
                ", ".join(_tensors(row.inputs, row.input_dtypes, row.input_keys)) or "no tensor"
            )
            raise AccessError(
                f"The forward pass failed in {row.path!r}, a {type(row.module).__name__}, which "
                f"was called with {inputs}. {type(error).__name__}: {error}"
            ) from error
    called = {row.path for row in tap.rows}
    return Trace(tap.rows, [path for path, _ in modules if path not in called])
