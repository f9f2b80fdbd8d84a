"""In eval mode, torch's Transformer encoder skips its children and passes on nested tensors."""

from __future__ import annotations

from collections.abc import Callable

from torch.backends import mha

from accessmix.core.state import Hold


def unfuse() -> Callable[[], None]:
    before = mha.get_fastpath_enabled()
    mha.set_fastpath_enabled(False)
    return lambda: mha.set_fastpath_enabled(before)


hold = Hold(unfuse)
