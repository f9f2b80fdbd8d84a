"""Captures as TensorDicts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from accessmix.capture.with_captures import WithCaptures
from accessmix.core.sites import nested
from accessmix.core.sites.selectors import Sites
from accessmix.errors import AccessError
from accessmix.observe.common import require

if TYPE_CHECKING:
    from tensordict import TensorDict
    from tensordict.nn import TensorDictModuleBase
else:
    TensorDict = require("tensordict", "tensordict", "The tensordict bridge").TensorDict
    TensorDictModuleBase = require("tensordict.nn", "tensordict", "The bridge").TensorDictModuleBase

Key = str | tuple[str, ...]


def to_tensordict(run: Mapping[str, Tensor], batch_size: Sequence[int] = ()) -> TensorDict:
    """A capture, or its `.grad`, with one entry for each site."""
    for site, tensor in run.items():
        if tuple(tensor.shape[: len(batch_size)]) != tuple(batch_size):
            raise AccessError(
                f"{site!r} has the shape {list(tensor.shape)}, which doesn't start with the batch "
                f"size {list(batch_size)}. Select sites that have the batch first."
            )
    return TensorDict(dict(run), batch_size=list(batch_size))


class CaptureModule(TensorDictModuleBase):  # type: ignore[misc]
    """Calls `model` on `in_keys`, and writes its outputs to `out_keys` and its sites under `key`.

    Several batch dimensions are flattened into one for the call, and restored after it. `in_keys`
    may be a dict from argument name to key. `options` are those of `WithCaptures`.
    """

    def __init__(
        self,
        model: nn.Module,
        *sites: Sites,
        in_keys: Sequence[Key] | Mapping[str, Key],
        out_keys: Sequence[Key],
        key: Key = "captures",
        **options: Any,
    ) -> None:
        super().__init__()
        if isinstance(in_keys, str) or isinstance(out_keys, str):
            raise AccessError("in_keys and out_keys must be lists of keys, as in ['observation'].")
        self.module = WithCaptures(model, *sites, **options)
        self._names = list(in_keys) if isinstance(in_keys, Mapping) else None
        self.in_keys = list(in_keys.values() if isinstance(in_keys, Mapping) else in_keys)
        self.out_keys = [*out_keys, key]

    def forward(self, data: TensorDict) -> TensorDict:
        batch = data.batch_size
        inputs = [
            data[key].flatten(0, len(batch) - 1) if batch else data[key] for key in self.in_keys
        ]
        if self._names is None:
            output, captured = self.module(*inputs)
        else:
            output, captured = self.module(**dict(zip(self._names, inputs, strict=True)))

        def restored(name: object, tensor: Tensor) -> Tensor:
            if batch and tensor.shape[:1] != (batch.numel(),):
                raise AccessError(
                    f"{name!r} has the shape {list(tensor.shape)}, which doesn't start with the "
                    f"{batch.numel()} rows of the batch. Select sites that have the batch first."
                )
            return tensor.unflatten(0, batch) if batch else tensor

        *out_keys, key = self.out_keys
        outputs = nested.tensors(output)
        if len(outputs) < len(out_keys):
            raise AccessError(f"The model returned {len(outputs)} tensors, too few for {out_keys}.")
        for out_key, tensor in zip(out_keys, outputs, strict=False):
            data.set(out_key, restored(out_key, tensor))
        return data.set(key, to_tensordict({s: restored(s, t) for s, t in captured.items()}, batch))
