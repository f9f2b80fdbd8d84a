"""What taps find in a forward pass."""

from __future__ import annotations

from collections.abc import Hashable

from torch import Tensor

from accessmix.core.compat import torch_private
from accessmix.core.compat.cpu_copy import Arrival
from accessmix.errors import AccessError


class Record:
    """Something that happened in a forward pass, such as one firing of a site."""

    @property
    def site(self) -> str:
        raise NotImplementedError

    def deliver(self, log: object, is_repeat: bool) -> None:
        """Go to whoever asked for this record. `log` calls this once, in eager code.

        It `is_repeat` if a checkpoint's recomputation made it.
        """
        raise NotImplementedError


class KeptTensor(Record):
    """A record that holds a tensor, which later changes by the model can't silently reach."""

    tensor: Tensor
    keeps_graph = False
    version: int | None = None
    """The tensor's version at the site, if it is the model's own tensor and not a copy."""
    arrival: Arrival | None = None
    """Set for a copy to the CPU. `tensor` then has its shape and dtype, and `read` its values."""
    position = 0
    """Its log's position when it was delivered."""

    @property
    def owner(self) -> Hashable:
        """What tells this record's site, and its receiver, from all others."""
        raise NotImplementedError

    def read(self, site: str) -> Tensor:
        if self.arrival is not None:
            return self.arrival.wait(self.tensor)
        if self.version is not None and self.version != torch_private.version(self.tensor):
            raise AccessError(
                f"The tensor at {site!r} was changed in place after it was recorded with "
                "copy=False. Leave copy on to keep the value that it had at the site."
            )
        return self.tensor

    def reroute(self, tensor: Tensor) -> None:
        """Take the same value with another way into the graph: as an output of a wrapper."""
        if self.version is not None:
            unchanged = self.version == torch_private.version(self.tensor)
            self.version = torch_private.version(tensor) if unchanged else -1
        self.tensor = tensor
