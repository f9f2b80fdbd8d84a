"""An argument that a tap has replaced, in a module that changes its arguments."""

from __future__ import annotations

from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from accessmix.core import nested, torch_private
from accessmix.core.compile import refuse
from accessmix.core.selectors import INPUT, site_name
from accessmix.core.taps import Route


class StandIn:
    """The caller expects its own argument to change, not the copy that the module was given."""

    def __init__(self, route: Route, name: str, original: Any, value: Any) -> None:
        self.route = route
        self.name = name
        self.tensors = []
        for old, (_, address, new) in zip(
            nested.leaves(original), nested.leaves(value), strict=True
        ):
            if new is not old[2]:
                if not is_dynamo_compiling() and new.is_inference():
                    with torch.inference_mode(False):  # An ordinary tensor counts its changes.
                        new = new.clone()
                    value = nested.replace(value, address, new)
                self.tensors.append((old[2], new, torch_private.version(new)))
        self.value = value
        self.contents = nested.nodes(value)

    @torch_private.no_graph_from_here
    def settle(self) -> None:
        """After the call: hand changes of a tensor back, and refuse those of a container."""
        for original, passed, version in self.tensors:
            if torch_private.version(passed) != version:
                original.copy_(passed)
        contents = nested.nodes(self.value)
        if len(contents) != len(self.contents) or any(
            [not nested.is_same(now, self.contents[i]) for i, now in enumerate(contents)]
        ):
            site = site_name(self.route.path, INPUT, self.name)
            refuse(
                f"The module changes the container {site!r}, "
                "but an edit or a gradient there gives it a copy, so its caller would miss the "
                "change. Select the output that the tensor comes from."
            )
