"""Auxiliary losses on the stages of `torch.distributed.pipelining`."""

from accessmix.integrations.pipelining.carried import with_aux_loss
from accessmix.integrations.pipelining.stage import CarryAuxLosses, pop_logs

__all__ = ["CarryAuxLosses", "pop_logs", "with_aux_loss"]
