"""In eval mode, torch's Transformer encoder skips its children and passes on nested tensors."""

from __future__ import annotations

from collections.abc import Callable

from torch import nn
from torch.backends import mha

from accessmix.core.state import Hold

# Traced code can't reach the global switch, so there each module's own is set to false.
SWITCHES = {
    nn.TransformerEncoder: "use_nested_tensor",
    nn.TransformerEncoderLayer: "activation_relu_or_gelu",
}


def _unfuse() -> Callable[[], None]:
    before = mha.get_fastpath_enabled()
    mha.set_fastpath_enabled(False)
    return lambda: mha.set_fastpath_enabled(before)


hold = Hold(_unfuse)
