"""The loss functions: one protocol, and one module for each loss."""

from torchlogit.losses.binary import BinaryLoss
from torchlogit.losses.multinomial import MultinomialLoss, create_log_loss
from torchlogit.losses.ordinal import OrdinalLoss, compute_ordinal_log_probabilities
from torchlogit.losses.protocol import (
    MAX_LOGIT_GAP,
    MAX_TRUE_CLASS_GAP,
    HessianProduct,
    Loss,
    LossCapability,
    ParameterLayout,
)

__all__ = [
    "MAX_LOGIT_GAP",
    "MAX_TRUE_CLASS_GAP",
    "BinaryLoss",
    "HessianProduct",
    "Loss",
    "LossCapability",
    "MultinomialLoss",
    "OrdinalLoss",
    "ParameterLayout",
    "compute_ordinal_log_probabilities",
    "create_log_loss",
]
