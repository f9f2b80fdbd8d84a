"""Which tensors a dump can store as they are, and which casts would spoil them."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from accessmix.engines.tensors import is_dense, is_on_mesh
from accessmix.errors import AccessError

_INTEGERS = (
    *(torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.uint8, torch.uint16, torch.uint32, torch.uint64),
)


def is_plain(tensor: Tensor) -> bool:
    """Whether the tensor's values are the bytes in its storage."""
    # A subclass with its own dispatch, such as MaskedTensor, keeps them elsewhere.
    has_own_dispatch = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return is_dense(tensor) and not (has_own_dispatch or tensor.is_quantized)


def check_plain(site: str, tensor: Tensor) -> None:
    if not is_plain(tensor):
        kind = (
            "sparse, nested, quantized or distributed tensor"
            if type(tensor) is Tensor or is_on_mesh(tensor)
            else f"{type(tensor).__name__}, which doesn't hold its values as a plain tensor does"
        )
        raise AccessError(
            f"Can't dump {site!r}: it is a {kind}. Make it a plain one with reduce, as in "
            "reduce=lambda t: t.to_dense()."
        )


def may_round(given: torch.dtype, reduced: torch.dtype) -> bool:
    """Whether a reduce has made floats of integers that such floats can't all hold."""
    if given not in _INTEGERS or not reduced.is_floating_point:
        return False
    # Floats hold every integer up to 2 / eps.
    return torch.iinfo(given).max > 2 / torch.finfo(reduced).eps


def _went_through_half(source: Tensor, result: Tensor) -> bool:
    """Whether `result` is `source`, rounded on the way, as by `t.half().float()`."""
    halves = [source.to(dtype).double() for dtype in (torch.float16, torch.bfloat16)]
    return not torch.equal(result, source.double()) and any(torch.equal(result, h) for h in halves)


def spare_integers(site: str, given: Tensor, reduced: Tensor) -> Tensor:
    """What to store where `may_round`, so that a cast meant for activations doesn't change ids.

    A mere cast to 16 bits or fewer is left out, even if these values would fit, so that the site
    has one dtype in all its calls. Any other result is stored, unless it consists of the given
    integers and some were rounded.
    """
    if not is_plain(given):
        return reduced
    # The comparisons are made in float64, because float8 dtypes have few operations.
    cast, result = given.to(reduced.dtype).double(), reduced.double()
    is_cast = cast.shape == result.shape and cast.allclose(result, rtol=0, atol=0, equal_nan=True)
    if is_cast and reduced.itemsize <= 2:
        return given
    rounded = cast[cast.to(given.dtype) != given]
    is_rounded = (
        len(rounded) and torch.isin(result, rounded).any() and torch.isin(result, cast).all()
    )
    if is_rounded or _went_through_half(given, result):
        raise AccessError(
            f"At {site!r}, reduce turned {given.dtype} into {reduced.dtype}, which can't hold "
            "these integers. Cast floats alone, as in "
            "reduce=lambda t: t.half() if t.is_floating_point() else t."
        )
    return reduced


def check_dtype(dtype: object) -> torch.dtype | None:
    """The `dtype` of a dump. A config file can only give its name."""
    named = vars(torch).get(dtype.removeprefix("torch.")) if isinstance(dtype, str) else dtype
    if dtype is None or (isinstance(named, torch.dtype) and named.is_floating_point):
        return named if isinstance(named, torch.dtype) else None
    raise AccessError(
        f"dtype must be a floating-point one, such as torch.bfloat16 or 'float16', not {dtype!r}."
    )


def cast_floats(site: str, tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    """Cast floats to `dtype`. Raises if a finite value would become infinite or be clamped."""
    if dtype is None or not tensor.is_floating_point():
        return tensor
    largest = torch.finfo(dtype).max
    if tensor.numel() and torch.finfo(tensor.dtype).max > largest:
        values = tensor if tensor.itemsize > 1 else tensor.float()  # float8 has few operations.
        low, high = map(float, values.aminmax())
        if not -largest <= low <= high <= largest:  # A NaN or an infinity leads here too.
            # The float8 dtypes that have no infinity clamp it, or make it NaN.
            has_infinity = math.isinf(torch.tensor(math.inf, device="cpu").to(dtype).item())
            infinity = 0.0 if has_infinity else math.inf
            peak = values.abs().nan_to_num_(nan=0.0, posinf=infinity).max().item()
            if peak > largest:
                raise AccessError(
                    f"{site!r} holds a value of size {peak:.4g}, but {dtype} ends at "
                    f"{largest:.4g}. Choose a dtype with a wider range, or scale or clamp that "
                    "site with reduce."
                )
    return tensor.to(dtype)
