"""Any tensor inside a PyTorch model, by name, safe to train on."""

from accessmix import losses
from accessmix.capture import Capture, capture
from accessmix.collect import WithCaptures
from accessmix.config import configure, set_access_cfg
from accessmix.core.scope import paused
from accessmix.edit import edit
from accessmix.errors import AccessError, NonFiniteError
from accessmix.gather import gather
from accessmix.losses.schedule import Schedule
from accessmix.losses.term import Term
from accessmix.losses.with_aux_losses import AuxLosses, WithAuxLosses
from accessmix.mixin import AccessMixin
from accessmix.pgd import pgd

__all__ = [
    "AccessError",
    "AccessMixin",
    "AuxLosses",
    "Capture",
    "NonFiniteError",
    "Schedule",
    "Term",
    "WithAuxLosses",
    "WithCaptures",
    "capture",
    "configure",
    "edit",
    "gather",
    "losses",
    "paused",
    "pgd",
    "set_access_cfg",
]
