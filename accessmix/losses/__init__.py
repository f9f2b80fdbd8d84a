"""Published auxiliary losses, as maths on tensors.

Each computes in float32 or wider and never broadcasts. A loss over tokens takes any leading
dimensions and an optional mask of that shape, in which 0 marks padding; all padding gives 0.
A mask that holds a negative number or a fraction is an error.
"""

from accessmix.losses.attention import (
    AttentionRelations,
    AttentionScores,
    GramAnchoring,
    GuidedAttention,
)
from accessmix.losses.contrastive import Dispersive, InfoNCE
from accessmix.losses.distillation import (
    AttentionTransfer,
    Cosine,
    Hint,
    LinearCKA,
    SimilarityPreserving,
    SoftTargets,
)
from accessmix.losses.penalties import L1, L2
from accessmix.losses.routing import LoadBalance, RouterBias, RouterZ, SequenceBalance
from accessmix.losses.supervision import DeepSupervision, InterCTC
from accessmix.losses.token_loss import TokenLoss

__all__ = [
    "L1",
    "L2",
    "AttentionRelations",
    "AttentionScores",
    "AttentionTransfer",
    "Cosine",
    "DeepSupervision",
    "Dispersive",
    "GramAnchoring",
    "GuidedAttention",
    "Hint",
    "InfoNCE",
    "InterCTC",
    "LinearCKA",
    "LoadBalance",
    "RouterBias",
    "RouterZ",
    "SequenceBalance",
    "SimilarityPreserving",
    "SoftTargets",
    "TokenLoss",
]
