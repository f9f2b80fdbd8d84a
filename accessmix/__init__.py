"""Any tensor inside a PyTorch model, by name, safe to train on."""

from accessmix import drafts, heads, integrations, losses, metrics
from accessmix.capture.scope import Capture, capture
from accessmix.capture.with_captures import WithCaptures
from accessmix.core.scope import paused
from accessmix.dump.reading.load import load
from accessmix.dump.writing.batches import dump_batches
from accessmix.dump.writing.scope import dump
from accessmix.edit.scope import edit
from accessmix.errors import AccessError, NonFiniteError
from accessmix.gather import gather
from accessmix.mixin.config import configure, set_access_cfg
from accessmix.mixin.layer import AccessMixin
from accessmix.observe.compare import compare
from accessmix.observe.monitor.scope import monitor
from accessmix.observe.trace.run import Shape, trace, tracer
from accessmix.pgd import pgd
from accessmix.stored import pickles
from accessmix.training.attach import attach
from accessmix.training.step.losses import AuxLosses
from accessmix.training.teachers.dump_teacher import dump_teacher
from accessmix.training.teachers.teacher import Teacher, View
from accessmix.training.terms.term import Schedule, Term
from accessmix.training.with_aux_losses import WithAuxLosses

pickles.install()

__all__ = [
    "AccessError",
    "AccessMixin",
    "AuxLosses",
    "Capture",
    "NonFiniteError",
    "Schedule",
    "Shape",
    "Teacher",
    "Term",
    "View",
    "WithAuxLosses",
    "WithCaptures",
    "attach",
    "capture",
    "compare",
    "configure",
    "drafts",
    "dump",
    "dump_batches",
    "dump_teacher",
    "edit",
    "gather",
    "heads",
    "integrations",
    "load",
    "losses",
    "metrics",
    "monitor",
    "paused",
    "pgd",
    "set_access_cfg",
    "trace",
    "tracer",
]
