"""The scores and the weights of `scaled_dot_product_attention`, which its kernels never store.

They are computed from the call's arguments. To be looked at, they are computed beside the kernel,
which still gives the model its result. An edit or a gradient needs them on the way to that result,
so then they take the kernel's place.
"""

from __future__ import annotations

import inspect
import math
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from accessmix import torch_private
from accessmix.core.functions.call import CallSites, Function, arguments_of
from accessmix.core.sites.functions import SCORES, WEIGHTS
from accessmix.core.state import Cursor
from accessmix.engines.function_mode import changing_state
from accessmix.engines.graphs import raise_when_run

_NESTED = (
    "The scores and weights of attention can't be computed from nested tensors. Pad the batch, or "
    "select '@attention:input.query' and '@attention:input.key'."
)


def attend(sites: CallSites, kernel: Function, /, *args: Any, **kwargs: Any) -> Any:
    """`kernel(*args, **kwargs)`, with the taps on its scores and weights."""
    if SCORES in sites.by_part or WEIGHTS in sites.by_part:
        result = _step_by_step(sites, *args, **kwargs)
        if result is not None:
            return result
    return kernel(*args, **kwargs)


def _step_by_step(
    sites: CallSites,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """Fire the scores and weights, and return attention's result; None if the kernel's will do."""
    if query.is_nested or key.is_nested:
        raise_when_run(_NESTED)
        return None
    is_beside_kernel = sites.only_observe(SCORES) and sites.only_observe(WEIGHTS)
    if enable_gqa:
        key = _for_each_query_head(key, query)
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    dtype = _kernel_dtype(query)
    scores = _masked(_products(query.to(dtype), key.to(dtype), scale), attn_mask, is_causal)
    scores = sites.fire_inside(SCORES, scores)
    if is_beside_kernel and WEIGHTS not in sites.by_part:
        return None
    weights = sites.fire_inside(WEIGHTS, _softmax(scores).to(dtype))
    if is_beside_kernel:
        return None
    if dropout_p > 0:
        weights = F.dropout(weights, dropout_p)
    return weights @ (_for_each_query_head(value, query) if enable_gqa else value)


def _is_autocast(tensor: Tensor) -> bool:
    return not tensor.is_meta and torch.is_autocast_enabled(tensor.device.type)


def _kernel_dtype(query: Tensor) -> torch.dtype:
    if _is_autocast(query) and query.dtype != torch.float64:
        return torch.get_autocast_dtype(query.device.type)
    return query.dtype


def _products(query: Tensor, key: Tensor, scale: float) -> Tensor:
    """The scaled products of queries and keys, in float32 or wider, as in the kernels.

    A score can overflow float16, and bfloat16 rounds a large one enough to change its weight.
    """
    precision = torch.promote_types(query.dtype, torch.float32)
    query, key = query.to(precision) * scale, key.to(precision).transpose(-2, -1)
    if not _is_autocast(query):
        return query @ key
    with torch.autocast(query.device.type, enabled=False):
        return query @ key


def _for_each_query_head(tensor: Tensor, query: Tensor) -> Tensor:
    return tensor.repeat_interleave(query.shape[-3] // tensor.shape[-3], dim=-3)


def _masked(scores: Tensor, mask: Tensor | None, is_causal: bool) -> Tensor:
    queries, keys = scores.shape[-2:]
    last_key_of_first_query = 0
    # Its class is known by name, because importing it would import Dynamo.
    if type(mask).__name__ == "CausalBias":
        if mask.variant.name == "LOWER_RIGHT":  # type: ignore[union-attr]
            last_key_of_first_query = keys - queries
        mask, is_causal = None, True
    if is_causal:
        everything = torch.ones(queries, keys, dtype=torch.bool, device=scores.device)
        scores = torch.where(everything.tril(last_key_of_first_query), scores, -math.inf)
    if mask is None:
        return scores
    if mask.dtype == torch.bool:
        return torch.where(mask, scores, -math.inf)
    return scores + mask.to(scores.dtype)


def _softmax(scores: Tensor) -> Tensor:
    """The softmax of the kernels: a query that may see no key gets weights of 0, and not NaN."""
    sees_nothing = scores.isneginf().all(-1, keepdim=True)
    weights = torch.where(sees_nothing, 0.0, scores).softmax(-1)
    return torch.where(sees_nothing, 0.0, weights)


def unpack_heads(tensor: Tensor) -> Tensor:
    """Reshape `[batch, key heads, group, width]` to `[batch, heads, 1, width]`.

    For a single token with a mask, transformers passes the heads that share a key as if they were
    several queries of one head. Sites show the heads as heads, as they do at every other step.
    """
    return tensor.flatten(1, 2).unsqueeze(2)


def on_packed_heads(
    kernel: Function, query: Tensor, key: Tensor, value: Tensor, **kwargs: Any
) -> Any:
    """Call `kernel` as the model would have, with arguments that `unpack_heads` was applied to."""

    def pack(tensor: Tensor) -> Tensor:
        return torch.unflatten(tensor.squeeze(2), 1, (key.shape[1], -1))

    mask = kwargs.pop("attn_mask", None)
    if mask is not None and mask.shape[1] > 1:
        mask = pack(mask)
    del kwargs["enable_gqa"]
    return unpack_heads(kernel(pack(query), key, value, mask, **kwargs))


# What stands in for the kernel, on each thread, while `_forward` runs.
_kernel: Cursor[Callable[..., Tensor] | None] = Cursor(None)


def _call_kernel(*args: object, **kwargs: object) -> Tensor:
    kernel = _kernel.get()
    assert kernel is not None
    return kernel(*args, **kwargs)


def _check_padding(mask: Tensor, keys: int, batch: int) -> None:
    """Check the padding mask's shape, as torch does in code that Dynamo can't trace."""
    if mask.shape[0] != batch or mask.shape[1] != keys:
        raise AssertionError(f"Expected a key_padding_mask of {[batch, keys]}, not {mask.shape}.")


def _with_our_kernel(function: Any) -> Callable[..., tuple[Tensor, None]]:
    """A copy of torch's code, which prepares projections and masks, with three names rebound."""
    names = {name: value for name, value in function.__globals__.items() if name != "__name__"}
    names["has_torch_function"] = lambda tensors: False
    names["scaled_dot_product_attention"] = _call_kernel
    names[torch_private.CHECK_PADDING] = _check_padding
    return types.FunctionType(function.__code__, names, argdefs=function.__defaults__)


_forward = _with_our_kernel(inspect.unwrap(F.multi_head_attention_forward))


def multi_head(sites: CallSites, /, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
    """`F.multi_head_attention_forward`, with `sites` at its attention."""
    options: dict[str, Any] = arguments_of(F.multi_head_attention_forward, args, kwargs).inputs()
    needs_weights = options.get("need_weights", True)
    returned: list[Tensor] = []

    def run(*args: Any, **kwargs: Any) -> Any:
        if needs_weights:
            return _keeping_weights(sites, returned, *args, **kwargs)
        return attend(sites, F.scaled_dot_product_attention, *args, **kwargs)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        return sites.call(run, arguments_of(F.scaled_dot_product_attention, args, kwargs))

    # With weights to return, torch goes by the mask, and `is_causal` is only a hint about it.
    if needs_weights and options.get("attn_mask") is not None:
        options["is_causal"] = False
    options["need_weights"] = False
    outer = _kernel.get()
    try:
        changing_state(_kernel.set, kernel)
        output, _ = _forward(**options)
    finally:
        changing_state(_kernel.set, outer)
    if not needs_weights:
        return output, None
    weights = returned[0].mean(dim=1) if options.get("average_attn_weights", True) else returned[0]
    return output, weights if options["query"].dim() == 3 else weights.squeeze(0)


def _keeping_weights(
    sites: CallSites,
    returned: list[Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
) -> Tensor:
    """Compute attention as torch does for `need_weights`: with no kernel, and to the bit."""
    heads = query.shape[:2]
    query = query.flatten(0, 1) * math.sqrt(1.0 / float(query.shape[-1]))
    key = key.flatten(0, 1).transpose(-2, -1)
    if attn_mask is None:
        scores = torch.bmm(query, key)
    else:
        scores = torch.baddbmm(attn_mask.flatten(0, 1), query, key)
    scores = sites.fire_inside(SCORES, scores.unflatten(0, heads))
    weights = sites.fire_inside(WEIGHTS, scores.softmax(-1))
    if dropout_p > 0:
        weights = F.dropout(weights, dropout_p)
    returned.append(weights)
    result: Tensor = torch.bmm(weights.flatten(0, 1), value.flatten(0, 1)).unflatten(0, heads)
    return result
