"""Heads that predict further tokens, for training and for speculative decoding."""

from accessmix.drafts.export import export
from accessmix.drafts.terms import MTP, Eagle3, Medusa

__all__ = ["MTP", "Eagle3", "Medusa", "export"]
