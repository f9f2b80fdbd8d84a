"""Penalties on the size of activations `[..., features]`."""

from __future__ import annotations

from torch import Tensor

from accessmix.losses.token_loss import ReadyTokenLoss


class L1(ReadyTokenLoss):
    """`|x|`, averaged over the features and then over the tokens.

    Glorot et al. 2011, "Deep Sparse Rectifier Neural Networks".
    """

    needs_dim = False

    def per_token(self, activations: Tensor) -> Tensor:
        return activations.abs().mean(-1)


class L2(ReadyTokenLoss):
    """`x^2`, averaged over the features and then over the tokens.

    Merity et al. 2017, "Revisiting Activation Regularization for Language RNNs", arXiv:1708.01009.
    """

    needs_dim = False

    def per_token(self, activations: Tensor) -> Tensor:
        return activations.square().mean(-1)
