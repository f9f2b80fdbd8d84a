"""`WithCaptures`: a module that returns its sites."""

from __future__ import annotations

import io
import os
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from accessmix.collector import Collector, opens_a_scope
from accessmix.core.compat import torch_private
from accessmix.core.compat.operators import lasting_copy
from accessmix.core.keep import Reduce, check_reduce
from accessmix.core.sites.selectors import Sites, parse_required, spelled
from accessmix.core.sites.tree import Tree
from accessmix.errors import AccessError, check_flag
from accessmix.exporting import (
    check_output_axes,
    name_onnx_outputs,
    refusals_unwrapped,
    split_dynamic_axes,
    with_signature_of,
)
from accessmix.pickling import Pickled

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
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if "arguments" in state:  # Formats 1 to 3 hold the collector itself.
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
            captured[site] = lasting_copy(tensor) if is_dynamo_compiling() else tensor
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
