"""An edit at a function such as `getitem` or `view` puts a new tensor where the model has a view.

The model may write through that view, as in `self.cache[:n].copy_(x)`. So whenever the new tensor
has changed, it is copied back to the memory that it stands in for.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils.weak import TensorWeakRef

from accessmix.core.sites import nested
from accessmix.core.state import here
from accessmix.core.taps import Route
from accessmix.engines.tensors import is_dense
from accessmix.errors import AccessError
from accessmix.torch_private import base_of, memory_id, version

_ADVICE = "Edit the site that the memory comes from, or the function that uses the view."


def shares_memory(tensor: Tensor, others: list[Tensor]) -> bool:
    return memory_id(tensor) in [memory_id(other) for other in others]


class EditedView:
    def __init__(self, route: Route, key: str, original: Tensor, edited: Tensor) -> None:
        self._route = route
        self._key = key
        self._original = original
        self._edited = edited
        self._edited_version = version(edited)
        self._is_from_trace = is_dynamo_compiling()
        self._seen: Tensor | None = None
        """What the original held when the two were last in step. Only eager code keeps it."""
        self._seen_version: int | None = None
        self._note_original()

    def _note_original(self) -> None:
        if not is_dynamo_compiling() and is_dense(self._original) and not self._original.is_meta:
            self._seen, self._seen_version = (
                self._original.detach().clone(),
                version(self._original),
            )

    def write_back(self) -> None:
        before, now = self._edited_version, version(self._edited)
        # A graph's tensors count their changes anew when it runs, and in the next trace.
        has_left_graph = self._is_from_trace and not is_dynamo_compiling()
        self._edited_version, self._is_from_trace = now, is_dynamo_compiling()
        if before is not None and now is not None and now > before and not has_left_graph:
            self._original.copy_(self._edited)
            self._note_original()

    def refuse_if_stale(self, used: list[Tensor]) -> None:
        """A view would show what was written to its memory since, and the new tensor doesn't."""
        now = version(self._original)
        if self._seen is None or (now is not None and now == self._seen_version):
            return
        if not shares_memory(self._edited, used):
            return
        # The write may have gone to another part of the memory.
        if not torch.allclose(self._original, self._seen, rtol=0, atol=0, equal_nan=True):
            raise AccessError(
                f"{self._route.site(self._key)!r} is at a view, whose memory the model changes "
                "before it uses the view. An edit makes a new tensor, which misses that change. "
                f"{_ADVICE}"
            )
        self._seen_version = now

    def watch_if_returned(self, returned: list[Tensor]) -> None:
        """Nothing copies the tensor back once it has left the module, so a write is an error."""
        if here.state.log.is_recomputation or not shares_memory(self._edited, returned):
            return
        site, memory = self._route.site(self._key), TensorWeakRef(base_of(self._original))
        edited, before = self._edited.detach(), version(self._edited)

        def check() -> None:
            if version(edited) != before and memory() is not None:
                raise AccessError(
                    f"{site!r} is at a view that the module returns, and that is then written to. "
                    f"An edit makes a new tensor, so the write missed the memory. {_ADVICE}"
                )

        self._route.cleanups += (check,)


def catch_up(views: list[EditedView], used: object) -> None:
    """Pass on all writes so far. `used` holds the tensors that the model is about to use."""
    for view in reversed(views):  # A later one may be a view of an earlier one.
        view.write_back()
    if not is_dynamo_compiling():
        tensors = nested.tensors(used)
        for view in views:
            view.refuse_if_stale(tensors)


def finish(views: list[EditedView], output: object) -> None:
    """The module's `forward` has returned `output`."""
    catch_up(views, output)
    if not is_dynamo_compiling():
        returned = nested.tensors(output)
        for view in views:
            view.watch_if_returned(returned)
