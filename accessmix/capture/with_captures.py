"""`WithCaptures`: a module that returns its sites, and can be exported with them."""

from __future__ import annotations

import contextlib
import inspect
import io
import os
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from accessmix import torch_private
from accessmix.capture.collector import Collector, opens_a_scope
from accessmix.core.keep import Reduce, check_reduce
from accessmix.core.sites.selectors import Sites, parse_required, spelled
from accessmix.core.sites.tree import Tree
from accessmix.engines.graphs import lasting
from accessmix.errors import AccessError, check_flag
from accessmix.pickling import Pickled, upgrades

if TYPE_CHECKING:
    from torch.onnx import ONNXProgram


class WithCaptures(Pickled, nn.Module):
    """A module that returns `(output, {site: tensor})`, for export, ONNX and tensordict.

    >>> model = am.WithCaptures(nn.Sequential(nn.Linear(4, 8), nn.ReLU()), "0")
    >>> output, captured = model(torch.ones(4))
    >>> captured["0"].shape
    torch.Size([8])

    Each site has to fire once in a call. `detach` and `reduce` are as for `capture`. The methods
    `export` and `export_onnx` take the same `dynamic_shapes` as the plain model does.
    """

    def __init__(
        self, model: nn.Module, *sites: Sites, detach: bool = False, reduce: Reduce | None = None
    ) -> None:
        super().__init__()
        Tree(model)  # This refuses what is not a module.
        self.model = model
        self.training = model.training
        self._collector = Collector(
            torch_private.children(self),
            "model",
            parse_required(sites),
            check_flag(detach, "detach"),
            check_reduce(reduce),
        )
        self._collector.check_selectors()

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        collector = state.pop("_collector")
        return {
            **state,
            "arguments": (spelled(collector.selectors), collector.detach, collector.reduce),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(upgrades["WithCaptures"](state))  # type: ignore[no-untyped-call]
        sites, detach, reduce = vars(self).pop("arguments")
        place = torch_private.children(self)
        self._collector = Collector(place, "model", parse_required(sites), detach, reduce)

    @opens_a_scope
    def forward(self, *args: Any, **kwargs: Any) -> tuple[Any, dict[str, Tensor]]:
        collected = self._collector(args, kwargs)
        captured = {}
        for record in collected.records:
            site, tensor = record.site, record.tensor
            if site in captured:
                raise AccessError(
                    f"{site!r} fired more than once, and WithCaptures returns one tensor for each "
                    "site. For a module, select the input of the next layer. For a function, "
                    "number the call, as in '@add.0'. Outside an export, you can also use "
                    "am.capture and its calls()."
                )
            captured[site] = lasting(tensor)
        return collected.output, captured

    def export(
        self, args: tuple[Any, ...], kwargs: dict[str, Any] | None = None, **options: Any
    ) -> torch.export.ExportedProgram:
        """Call `torch.export.export`, with `dynamic_shapes` written as for the plain model.

        >>> model = am.WithCaptures(nn.Sequential(nn.Linear(4, 8), nn.ReLU()), "0")
        >>> shapes = {"input": {0: torch.export.Dim("batch")}}
        >>> program = model.export((torch.ones(3, 4),), dynamic_shapes=shapes)
        >>> program.module()(torch.ones(5, 4))[1]["0"].shape
        torch.Size([5, 8])
        """
        return torch.export.export(with_signature_of(self.model, self), args, kwargs, **options)

    def export_onnx(
        self,
        args: tuple[Any, ...] = (),
        f: str | os.PathLike[str] | io.BytesIO | None = None,
        *,
        output_names: list[str] | None = None,
        **options: Any,
    ) -> ONNXProgram:
        """Call `torch.onnx.export`, and give each site an output that has the site's name.

        The arguments are written as for the plain model. So `output_names` names the model's own
        outputs, which are by default `output`, or `output.0`, `output.1` and so on.
        """
        if not options.pop("dynamo", True):
            raise AccessError("export_onnx builds on torch.export, so leave out dynamo=False.")
        twin = with_signature_of(self.model, self)
        options["dynamic_axes"], other_axes = split_dynamic_axes(self.model, options)
        with refusals_unwrapped():
            program = torch.onnx.export(twin, args, dynamo=True, **options)
        assert program is not None
        name_onnx_outputs(program, output_names)
        check_output_axes(program, other_axes)
        if isinstance(f, io.BytesIO):
            f.write(program.model_proto.SerializeToString())
        elif f is not None:
            program.save(
                f,
                include_initializers=options.get("export_params", True),
                keep_initializers_as_inputs=options.get("keep_initializers_as_inputs", False),
                external_data=options.get("external_data", True),
            )
        return program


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


def _model_output_names(count: int, names: list[str] | None) -> list[str]:
    if names is None:
        return ["output"] if count == 1 else [f"output.{index}" for index in range(count)]
    if isinstance(names, str) or len(names) != count or not all(names):
        raise AccessError(
            f"output_names must be a list with a name for each of the model's own outputs, of "
            f"which there are {count}, but it is {names!r}. The sites are named for you."
        )
    return list(names)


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
