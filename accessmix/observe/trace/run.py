"""`trace` and `tracer`: each call in one pass through a model, with its shapes.

The taps write no records, because a trace is never compiled or recomputed.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from accessmix import torch_private
from accessmix.core.matching import Match
from accessmix.core.module_call import ModuleCall
from accessmix.core.route_set import RouteSet
from accessmix.core.scope import Scope, paused
from accessmix.core.sites import functions
from accessmix.core.sites.functions import ARGUMENTS, ATTENTION, RESULT, SCORES, WEIGHTS
from accessmix.core.sites.kinds import FUNCTION, OUTPUT
from accessmix.core.sites.selectors import Selector, Sites, parse_all
from accessmix.core.sites.tree import Tree, can_register
from accessmix.core.taps import CallTap, Observer, Route, SiteRecord
from accessmix.engines.tensors import shape_of
from accessmix.errors import AccessError, nearest, reworded
from accessmix.model.probing import device_of, restoring_state
from accessmix.observe.trace.rows import Row, Trace, columns, describe_all


class FollowCalls(CallTap[SiteRecord]):
    pausable = False

    def __init__(self) -> None:
        self.rows: list[Row] = []
        self.stack: list[Row] = []
        self.failed: tuple[BaseException, Row] | None = None

    def enter(self, route: Route, call: ModuleCall) -> None:
        self.rows.append(Row(route.path, route.module, len(self.stack), 0, *columns(call.inputs())))
        self.stack.append(self.rows[-1])

    def leave(self, route: Route, output: object) -> None:
        row = self.stack.pop()
        row.outputs, row.output_dtypes, row.output_keys = columns(output)

    def fail(self, route: Route, error: BaseException) -> None:
        if self.stack and self.stack[-1].module is route.module:
            row = self.stack.pop()
            if (
                self.failed is None or self.failed[0] is not error
            ):  # The innermost call comes first.
                self.failed = (error, row)


class FollowNames(Observer[SiteRecord]):
    pausable = False

    def __init__(self, calls: FollowCalls) -> None:
        self.calls = calls

    def observe(self, route: Route, key: str, tensor: Tensor) -> None:
        if not self.calls.stack:  # The traced method itself has registered it.
            return
        rows = [row for row in self.calls.stack if row.module is route.module]
        # Outside its own call, as from a method that its parent called, the name needs its path.
        row, name = (rows[-1], key) if rows else (self.calls.stack[-1], route.site(key))
        if name not in row.registered:
            row.registered.append(name)


class FollowFunctions(Observer[SiteRecord]):
    """Gets the tensors of each function call one by one, and gathers them into the call's row."""

    pausable = False

    def __init__(self, calls: FollowCalls) -> None:
        self.calls = calls
        self._latest: dict[str, Row] = {}

    def observe(self, route: Route, key: str, tensor: Tensor) -> None:
        site = functions.parsed(key)
        path, key, is_input = route.site(site.calls), ".".join(site.keys), site.part == ARGUMENTS
        row = self._latest.get(path)
        # The same number comes again in the module's next call.
        if row is None or (
            (row.outputs or key in row.input_keys) if is_input else key in row.output_keys
        ):
            row = Row(path, route.module, len(self.calls.stack), 0, [], [], [])
            row.function = site.function
            row.registered = [SCORES[1:], WEIGHTS[1:]] if site.function == ATTENTION else []
            self._latest[path] = row
            self.calls.rows.append(row)
        (row.inputs if is_input else row.outputs).append(shape_of(tensor))
        (row.input_dtypes if is_input else row.output_dtypes).append(tensor.dtype)
        (row.input_keys if is_input else row.output_keys).append(key)

    def drop_needless_numbers(self) -> None:
        """Shorten `@softmax.0` to `@softmax` if the module never makes a second such call."""
        repeated = {path.rpartition(".")[0] for path in self._latest if not path.endswith(".0")}
        for row in self.calls.rows:
            if row.function is not None and row.path.rpartition(".")[0] not in repeated:
                row.path = row.path.rpartition(".")[0]


class Shape:
    """Stands for an input of `trace`, which makes it on the model's device.

    Floats are normal noise, in the model's dtype unless one is given. Integers are ones, which
    serve as token ids and as attention masks.
    """

    def __init__(self, *size: int | Sequence[int], dtype: torch.dtype | None = None) -> None:
        self.size = torch.Size(size[0] if size and isinstance(size[0], Sequence) else size)  # type: ignore[arg-type]
        self.dtype = dtype


class _Tracing(Scope):
    def __init__(self, model: nn.Module, calls: FollowCalls, functions: list[Selector]) -> None:
        super().__init__(model, strict=False)
        self._calls = calls
        self._selectors = functions
        self.functions = FollowFunctions(calls)

    def _add_taps(self, routes: RouteSet) -> list[Match]:
        routes.add(self._calls, parse_all("**"))
        if any(can_register(module) for _, module in routes.tree.modules().values()):
            routes.add(FollowNames(self._calls), parse_all("**/*"))
        if self._selectors:
            routes.add(self.functions, self._selectors)
        return []


def _parameter_counts(modules: list[tuple[str, nn.Module]]) -> Counter[str]:
    counts: Counter[str] = Counter()
    ids = set()
    for path, module in modules:
        names = path.split(".") if path else []
        for parameter in module.parameters(recurse=False):
            if id(parameter) not in ids and not nn.parameter.is_lazy(parameter):
                ids.add(id(parameter))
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

    Parameters, buffers, modes, attributes and the random state are left as they were, and other
    scopes don't see the pass.
    """
    return _trace(model, None, [], args, kwargs)


def tracer(
    model: nn.Module, *, method: str | None = None, functions: bool | Sites = False
) -> Callable[..., Trace]:
    """`trace` with options. Call the result as you would call the model.

    >>> rows = am.tracer(nn.Sequential(nn.Linear(4, 8)), functions=True)(am.Shape(2, 4))
    >>> [row.path for row in rows]
    ['', '0', '0@linear']

    Args:
        method: The name of a method to call in the model's place, such as "generate".
        functions: Also list the torch functions that each module calls, or that these modules do.
    """
    tree = Tree(model)
    if method is not None:
        _method_of(model, method)
    selectors = _function_selectors(tree, functions)

    @torch_private.eager_only
    def run(*args: Any, **kwargs: Any) -> Trace:
        return _trace(model, method, selectors, args, kwargs)

    return run


def _method_of(model: nn.Module, name: str) -> Callable[..., object]:
    root = Tree(model).root
    for owner in (model, root) if isinstance(name, str) else ():
        method: object = getattr(owner, name, None)
        if callable(method):
            return method
    methods = [each for each in dir(type(root)) if not hasattr(nn.Module, each)]
    raise AccessError(
        f"method must name a method of {type(root).__name__}, such as 'generate', not {name!r}."
        + nearest(str(name), methods)
    )


def _function_selectors(tree: Tree, modules: bool | Sites) -> list[Selector]:
    """Selectors of all tensors of all function calls of `modules`."""
    if modules is False:
        return []
    selectors = []
    for selector in map(tree.resolve, parse_all("**" if modules is True else modules)):
        if selector.kind is not OUTPUT or selector.pattern:
            raise AccessError(
                f"functions takes True, or modules such as 'blocks.0.**', not {selector.text!r}."
            )
        tree.select(selector)
        for part in (ARGUMENTS, RESULT):
            selectors.append(selector._replace(kind=FUNCTION, pattern=(f"*.*{part}.*",)))
    return selectors


def _trace(
    model: nn.Module, method: str | None, functions: list[Selector], args: Any, kwargs: Any
) -> Trace:
    calls = FollowCalls()
    with restoring_state(model), torch.no_grad(), paused():
        args, kwargs = _make((args, kwargs), model)
        with _Tracing(model, calls, functions) as tracing:
            is_call = method in (None, "forward")  # A direct `forward` would miss the model's row.
            _call(
                Tree(model).root if is_call else _method_of(model, str(method)), args, kwargs, calls
            )
        # They are counted after the pass, which gives lazy modules their sizes.
        modules = list(Tree(model).modules().values())
        counts = _parameter_counts(modules)
    tracing.functions.drop_needless_numbers()
    for row in calls.rows:
        row.parameters = 0 if row.function else counts[row.path]
    called = {row.path for row in calls.rows}
    return Trace(calls.rows, [path for path, _ in modules if path not in called])


def _call(run: Callable[..., object], args: Any, kwargs: Any, calls: FollowCalls) -> None:
    try:
        run(*args, **kwargs)
    except Exception as error:
        if calls.failed is None:
            raise
        _, row = calls.failed
        inputs = describe_all(row.inputs, row.input_dtypes, row.input_keys) or "no tensor"
        raise reworded(
            error,
            f"The forward pass failed in {row.path!r}, a {type(row.module).__name__}, which "
            f"was called with {inputs}. {type(error).__name__}: {error}",
        ) from None
