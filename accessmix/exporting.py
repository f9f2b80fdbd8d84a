"""What `WithCaptures` needs for an export: the model's signature, and names for ONNX's outputs."""

from __future__ import annotations

import contextlib
import inspect
from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch import nn

from accessmix.errors import AccessError


def with_signature_of(model: nn.Module, wrapper: nn.Module) -> nn.Module:
    """A twin of `wrapper` that shares its state, and whose `forward` has the signature of `model`.

    torch matches `dynamic_shapes` with the signature of `forward`. The wrapper itself has to keep
    `*args, **kwargs`, because programs pass shapes that are nested to fit those.
    """
    cls = type(wrapper)
    wrapper_forward = cls.forward

    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return wrapper_forward(self, *args, **kwargs)

    parameters = inspect.signature(model.forward).parameters
    first = inspect.Parameter("_wrapper", inspect.Parameter.POSITIONAL_ONLY)
    vars(forward)["__signature__"] = inspect.Signature([first, *parameters.values()])
    twin_class = type(cls.__name__, (cls,), {"forward": forward, "__module__": cls.__module__})
    twin: nn.Module = object.__new__(twin_class)
    vars(twin).update(vars(wrapper))
    return twin


@contextlib.contextmanager
def refusals_unwrapped() -> Iterator[None]:
    """Raise an `AccessError` itself, which the ONNX exporter would present as a bug in torch."""
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, AccessError) and isinstance(error.__cause__, AccessError):
            raise error.__cause__ from None
        raise


def split_dynamic_axes(
    model: nn.Module, options: dict[str, Any]
) -> tuple[dict[str, Any] | None, list[str]]:
    """The entries of the option `dynamic_axes` that are for inputs, and the names of the others.

    torch infers the shapes of outputs, and skips their entries. But it can't recognise them here,
    because the outputs get their names only after the export.
    """
    axes = options.get("dynamic_axes") or {}
    inputs = options.get("input_names") or inspect.signature(model.forward).parameters
    of_inputs = {name: axes[name] for name in axes if name in inputs}
    return of_inputs or None, [name for name in axes if name not in inputs]


def check_output_axes(program: Any, names: list[str]) -> None:
    """Refuse an entry of `dynamic_axes` that was skipped although it is for no output."""
    outputs = [value.name for value in program.model.graph.outputs]
    for name in names:
        if name not in outputs:
            raise AccessError(
                f"dynamic_axes has the key {name!r}, which is neither a named input nor one of the "
                f"outputs, {outputs}. Name all inputs in input_names, or pass dynamic_shapes."
            )


def name_onnx_outputs(program: Any, model_names: list[str] | None) -> None:
    """Name the outputs of the `ONNXProgram` of a `WithCaptures`: the model's, and then the sites.

    This is done after the export, as only the traced pass shows which sites a wildcard yields.
    """
    graph = program.model.graph
    spec = program.exported_program.call_spec.out_spec
    # torch 2.9 has only `children_specs`, which later releases deprecate.
    _, captured = spec.children() if hasattr(spec, "children") else spec.children_specs
    sites = captured.context
    names = _model_output_names(len(graph.outputs) - len(sites), model_names)
    names += [site or ":output" for site in sites]  # To ONNX, an empty name means "no value".
    _check_unique([*names, *(value.name for value in graph.inputs)])
    _free_names(graph, names)
    for value, name in zip(graph.outputs, names, strict=True):
        value.name = name


def _model_output_names(count: int, given: list[str] | None) -> list[str]:
    if given is None:
        return ["output"] if count == 1 else [f"output.{index}" for index in range(count)]
    if isinstance(given, str) or len(given) != count or not all(given):
        raise AccessError(
            f"output_names must be a list with a name for each of the model's own outputs, of "
            f"which there are {count}, but it is {given!r}. The sites are named for you."
        )
    return list(given)


def _check_unique(names: list[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise AccessError(
                f"{name!r} would be the name of more than one input or output of the ONNX model. "
                "The sites keep their names, so pass other output_names or input_names."
            )


def _free_names(graph: Any, wanted: list[str]) -> None:
    """Rename the inner values that have a wanted name.

    torch names a value after its operator, so a site such as "relu" or "linear" often collides.
    """
    values = [value for node in graph.all_nodes() for value in node.outputs]
    values += graph.initializers.values()
    taken = {*wanted, *(value.name for value in (*values, *graph.inputs))}
    for value in values:
        if value.name in wanted:
            name = value.name
            while name in taken:
                name += "_"
            taken.add(name)
            value.name = name
