"""Lightning: auxiliary losses for a trainer, and callbacks that capture, dump and monitor."""

from accessmix.integrations.lightning.aux_losses import AuxLossesCallback, add_aux_losses
from accessmix.integrations.lightning.observers import (
    CaptureCallback,
    DumpCallback,
    MonitorCallback,
)

__all__ = [
    "AuxLossesCallback",
    "CaptureCallback",
    "DumpCallback",
    "MonitorCallback",
    "add_aux_losses",
]
