"""Ready heads for terms."""

from __future__ import annotations

from accessmix.pickling import Pickled

__all__ = ["ModelHead"]


class ModelHead(Pickled):
    """A language model's own way from its last block to its logits, as a term's head.

    That is its final norm, its output layer, and any projection, scale or soft cap. They stay the
    model's. The way is compared once, on a few tokens, with the model's own logits.

    >>> early_exit = am.Term(
    ...     "**.2/hidden_states", am.losses.DeepSupervision(), head=am.heads.ModelHead(),
    ...     inputs=["labels"],
    ... )
    """

    def __repr__(self) -> str:
        return "ModelHead()"
