"""How `dump_batches` calls a model, and the masks that don't go with that call."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from accessmix.core.sites.tree import bare_model
from accessmix.errors import AccessError, listed
from accessmix.observe.dump.tokens import BatchKeys, Key

_MASK_NAMES = ("attention_mask", "attn_mask", "padding_mask")


def hugging_face_model(root: nn.Module) -> Any:
    """The outermost one, which may be inside a wrapper such as PEFT's, or None."""
    return next(filter(_is_hugging_face, root.modules()), None)


def _is_hugging_face(module: nn.Module) -> bool:
    return any(cls.__name__ == "PreTrainedModel" for cls in type(module).__mro__)


def _parameters(module: nn.Module) -> tuple[list[str], bool]:
    """The names that its `forward` has, and whether it takes any other too."""
    try:
        parameters = inspect.signature(module.forward).parameters
    except (TypeError, ValueError):  # A forward may have no signature.
        return [], True
    return list(parameters), any(each.kind is each.VAR_KEYWORD for each in parameters.values())


def default_forward(model: nn.Module, keys: BatchKeys) -> Callable[[nn.Module, Any], object]:
    """Of the mask and the kept keys, it leaves out only those that can't bear on the values."""
    root = bare_model(model)
    names, takes_any = _parameters(root)
    unknown = [] if takes_any else [key for key in keys.keys if key not in names]
    if takes_any and (inner := hugging_face_model(root)) is not None:
        names += _parameters(inner)[0]
    masks = [name for name in dict.fromkeys(names) if name.endswith(_MASK_NAMES)]
    masks += [name for name in names if name == "mask"]
    is_hugging_face = _is_hugging_face(root)

    def is_passed(key: Key, value: object) -> bool:
        # Hugging Face's collators call a probe's classes `labels`, which a language model would
        # take for tokens. Its models use such labels for their loss alone.
        if key == "labels" and key in keys.keys and is_hugging_face:
            return getattr(value, "ndim", 1) > 1
        return key not in unknown

    def forward(model: nn.Module, batch: Any) -> object:
        if masks and (lost := _lost_mask(batch, keys, masks)) is not None:
            raise AccessError(
                f"batch[{lost!r}] looks like a mask, but the model wouldn't get it as "
                f"{listed(masks)}, and so would attend to the padding. Have the loader give dicts "
                "with the model's own names, or call the model yourself with forward=lambda "
                "model, batch: model(...)."
            )
        if isinstance(batch, Mapping):
            return model(**{key: value for key, value in batch.items() if is_passed(key, value)})
        return model(batch[0] if type(batch) in (tuple, list) else batch)

    return forward


def _lost_mask(batch: Any, keys: BatchKeys, masks: list[str]) -> Key | None:
    """Where the batch holds a padding mask that none of the parameters `masks` would get."""
    suspects: list[Any] = []
    if isinstance(batch, Mapping):
        if keys.mask in keys.keys and not any(name in batch for name in masks):
            suspects = [keys.mask]
    elif type(batch) in (tuple, list):
        shape = getattr(batch[0], "shape", None)
        suspects = [
            n
            for n in range(1, len(batch))
            if keys.mask in (n, n - len(batch)) or getattr(batch[n], "shape", ()) == shape
        ]
    return next((key for key in suspects if _marks_padding(batch[key])), None)


def _marks_padding(value: object) -> bool:
    if not isinstance(value, Tensor) or value.ndim != 2:
        return False
    return bool((value == 0).any() and ((value == 0) | (value == 1)).all())
