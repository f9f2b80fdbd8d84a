"""Hugging Face's `Trainer` and its subclasses, those of TRL included: losses, and callbacks."""

from accessmix.integrations.transformers.add import add_aux_losses
from accessmix.integrations.transformers.callbacks import (
    CaptureCallback,
    DumpCallback,
    MonitorCallback,
)

__all__ = ["CaptureCallback", "DumpCallback", "MonitorCallback", "add_aux_losses"]
