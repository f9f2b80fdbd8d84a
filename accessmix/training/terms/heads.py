"""A term's heads: their paths, their names in a checkpoint, their sizes and their masks."""

from __future__ import annotations

import contextlib
import importlib.util
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import quote

import torch
from torch import Tensor, nn

from accessmix import torch_private
from accessmix.core.matching import make_routes
from accessmix.core.module_call import signature_of
from accessmix.core.sites import nested
from accessmix.core.sites.kinds import FUNCTION, OUTPUT
from accessmix.core.sites.selectors import Selector, parse_required, split_path
from accessmix.core.sites.tree import Tree
from accessmix.core.sites.wildcards import has_wildcard
from accessmix.core.taps import Tap
from accessmix.errors import AccessError
from accessmix.heads import FunctionStage
from accessmix.model import adapters, positions
from accessmix.model.positions import MASK, PADDING_MASK, Tokens
from accessmix.model.survey import LanguageModel, module_at
from accessmix.nodes import read_function
from accessmix.training import devices
from accessmix.training.terms.signatures import argument_names, check_arguments, positional_names
from accessmix.training.terms.sources import Stage

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@torch_private.run_while_tracing
def head_name(site: str) -> str:
    """A site as a module's name, which can't hold a dot. Checkpoints store it: never change it."""
    return "@" + quote(site, safe="/:").replace(".", ",")


def paths_of_head(tree: Tree, selectors: list[Selector]) -> list[tuple[str, ...]]:
    """The paths of a head's chain: one for each alternative, as those of `features.{0..8}`."""
    found = []
    for selector in adapters.in_base_model(tree, selectors):
        paths = [path for path, _ in tree.select(selector).values()]
        if len(paths) != 1 or selector.kind is not OUTPUT or selector.pattern:
            raise AccessError(f"it must be one module's path, not {selector.text!r}.")
        found.append(split_path(paths[0]))
    return found


def function_or_path(tree: Tree, part: Any) -> Any:
    """A stage's text is a module's path if the model has that, and else a function's."""
    if not isinstance(part, str) or not all(map(str.isidentifier, part.split("."))):
        return part
    selectors = adapters.in_base_model(tree, parse_required(part))
    package, dot, _ = part.partition(".")
    if any(tree.match(each.path) for each in selectors) or not dot:
        return part
    first = adapters.in_base_model(tree, parse_required(package))[0]
    # A misspelt path is then reported with the model's nearest names.
    is_package = package in sys.modules or importlib.util.find_spec(package) is not None
    is_path = not is_package or bool(tree.match(first.path))
    return part if is_path else FunctionStage(read_function(part, "it"))


def as_written(chain: Sequence[object], own: Any) -> Any:
    """A head in the form that `Term` takes, from its links and the modules that the term owns."""
    parts = [
        (own if len(chain) == 1 else own.get_submodule(str(link)))
        if isinstance(link, int)
        else ".".join(link)
        if isinstance(link, tuple)
        else {"teacher": link}
        if isinstance(link, str)
        else link
        for link in chain
    ]
    return parts or None


def final_logits(language_model: LanguageModel, root: nn.Module, raw: Tensor) -> Tensor:
    """What the model makes of its output layer's result."""
    return language_model.way.after_output_layer(module_at(root, language_model.path), raw)


def with_final_logits(
    sites: dict[str, list[Tensor]], output_layers: Mapping[str, LanguageModel], root: nn.Module
) -> dict[str, list[Tensor]]:
    return {
        site: [final_logits(output_layers[site], root, raw) for raw in calls]
        if site in output_layers
        else calls
        for site, calls in sites.items()
    }


def fitted_to(head: nn.Module, value: object) -> object:
    """`value` on the head's device, and in its dtype."""
    device = devices.input_device(head, devices.device_of(value))
    return _in_dtype_of(head, devices.moved(value, device))


def call_fitted(module: nn.Module, value: object) -> Any:
    return module(fitted_to(module, value))


def _in_dtype_of(head: nn.Module, value: object) -> object:
    """A new head is in float32, while a model that is loaded in half precision is not."""
    if not isinstance(value, Tensor) or not value.is_floating_point() or value.is_meta:
        return value
    parameters = list(head.parameters())
    if not parameters or isinstance(parameters[0], nn.UninitializedParameter):
        return value
    first = parameters[0]
    # Only a matrix insists on its own dtype. A norm may take another, and autocast any.
    insists = first.dim() > 1 and not torch.is_autocast_enabled(value.device.type)
    return value.to(first.dtype) if insists and first.dtype in _FLOATS else value


def foreseeable_sites(tree: Tree, selectors: list[Selector]) -> list[str]:
    """The sites that are sure to fire. Those that a wildcard leaves open need a pass."""
    sites = []
    for selector, routes in make_routes(tree, Tap(), selectors)[1]:
        kind, key = selector.kind, ".".join(selector.pattern)
        if kind is FUNCTION and "*" in selector.text:
            continue  # Only a pass shows which of the modules call that function.
        if kind.fires_in_call and not has_wildcard(selector.pattern):
            called = [r for r in routes if not tree.why_never_called(r.path, r.module)]
            sites += [kind.site(route.path, key) for route in called]
        elif "*" not in selector.text:
            sites += [kind.site(route.path, key) for route in routes]
    return sites


@contextlib.contextmanager
def following_their_inputs(heads: list[nn.Module]) -> Iterator[None]:
    """Give each layer of a lazy head the dtype and the device of what it is first called on."""
    with contextlib.ExitStack() as stack:
        for head in heads:
            if any(map(nn.parameter.is_lazy, (*head.parameters(), *head.buffers()))):
                for layer in head.modules():
                    # It has to come before the hook with which a lazy layer initialises itself.
                    stack.enter_context(layer.register_forward_pre_hook(_follow, prepend=True))
        yield


def _follow(layer: nn.Module, args: tuple[object, ...]) -> None:
    given = next((tensor for tensor in nested.tensors(args) if tensor.is_floating_point()), None)
    if given is None:
        return
    # Under autocast, weights are meant to stay wider than the activations.
    dtype = None if torch.is_autocast_enabled(given.device.type) else given.dtype

    def convert(tensor: Tensor) -> Tensor:
        return tensor.to(given.device, dtype if tensor.is_floating_point() else None)

    torch_private.convert(layer, convert, recurse=False)


_TORCHS, _CAUSAL_BLOCK, _BLOCK, _UNMASKED = "torch's", "causal block", "block", "unmasked"


_DOCUMENTS, _BOTH = "documents", "documents and mask"
_MASKS = (MASK, _DOCUMENTS, "mask", "src_mask")


def check_stage(head: nn.Module, stage: Stage, number: int, has_masks: bool) -> None:
    """Refuse a part of a head whose arguments can't be filled."""
    count = 1 if stage.keywords else 1 + len(stage.inputs)
    for layer in [head] if stage.inputs else layers_of(head):
        filled = list(_no_masks(way_to_mask(layer, stage))) if has_masks else []
        check_arguments(layer, f"stage {number} of its head", count, stage.keywords, filled)


def way_to_mask(head: nn.Module, stage: Stage) -> str:
    """How `head` takes a mask: a kind of layer, or its argument's name. Empty if it needs none."""
    written = stage.keywords or positional_names(head)[1 : 1 + len(stage.inputs)]
    if any(name in _MASKS or name.endswith(PADDING_MASK) for name in written):
        return ""
    is_function = isinstance(head, FunctionStage)
    names = argument_names(head) if is_function else signature_of(head).named
    if _DOCUMENTS in names:
        return _BOTH if MASK in names else _DOCUMENTS
    if isinstance(head, (nn.TransformerEncoder, nn.TransformerEncoderLayer)):
        return _TORCHS
    if MASK in names and type(head).__module__.startswith("transformers."):
        is_causal = any(getattr(each, "is_causal", False) for each in head.modules())
        return _CAUSAL_BLOCK if is_causal else _BLOCK
    for name in names:
        if name == MASK or name.endswith(PADDING_MASK):
            return name
    return _UNMASKED if any(isinstance(m, nn.MultiheadAttention) for m in head.modules()) else ""


def layers_of(head: nn.Module) -> list[nn.Module]:
    """The layers of `head`, to run one by one if any takes a mask: a `Sequential` passes none."""
    if type(head) is not nn.Sequential:
        return [head]
    return [layer for child in head for layer in layers_of(child)]


def _no_masks(way: str) -> dict[str, Any]:
    """The arguments for a tensor with no padding, as `forward` may have no default for them."""
    names = (MASK, _DOCUMENTS) if way == _BOTH else (way,)
    return {n: None for n in names if n in (MASK, _DOCUMENTS) or n.endswith(PADDING_MASK)}


def masks_for(head: Any, way: str, value: object, tokens: Tokens, axes: str) -> dict[str, Any]:
    if not way or not isinstance(value, Tensor) or value.dim() != 3:
        return _no_masks(way)
    real, documents = positions.laid_tokens(tokens, value.shape[:2], axes)
    if real is None and documents is None:
        return _no_masks(way)
    is_time_first = axes == positions.TIME_FIRST
    real = (torch.ones_like(documents, dtype=torch.bool) if real is None else real).to(value.device)  # type: ignore[arg-type]
    real = real.T if is_time_first else real
    if documents is not None:
        documents = (documents.T if is_time_first else documents).to(value.device)
    if way in (_DOCUMENTS, _BOTH):
        return {_DOCUMENTS: documents} | ({MASK: real.long()} if way == _BOTH else {})
    if way == _UNMASKED or (way.endswith(PADDING_MASK) and documents is not None):
        raise AccessError(
            f"its head has attention, which would read padding or other documents. Give the head's "
            f"forward an argument {MASK}, or set the term's mask to None."
        )
    if way.endswith(PADDING_MASK):
        return {way: ~real & real.any(-1, keepdim=True)}  # An empty row would give NaN.
    if way == MASK and documents is None:
        return {MASK: real.long()}
    attends = real[:, None, :].expand(-1, real.shape[1], -1)
    if documents is not None:
        attends = attends & (documents[:, :, None] == documents[:, None, :])
    if way == MASK:
        return {MASK: attends[:, None]}
    attends = attends | torch.eye(real.shape[1], dtype=torch.bool, device=value.device)
    if way == _TORCHS:
        is_stack = isinstance(head, nn.TransformerEncoder)
        heads = (head.layers[0] if is_stack else head).self_attn.num_heads
        return {"mask" if is_stack else "src_mask": ~attends.repeat_interleave(heads, 0)}
    attends = attends.tril() if way == _CAUSAL_BLOCK else attends
    return {MASK: (~attends[:, None]).to(value.dtype) * torch.finfo(value.dtype).min}
