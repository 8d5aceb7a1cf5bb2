"""`OrdinalLogistic`: the proportional odds model as a PyTorch module."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from torchlogit.common.errors import InputError
from torchlogit.nn.inputs import as_tensor
from torchlogit.nn.modules import Classifier, Logistic, LogitConvention


class OrdinalLogistic(Classifier):
    """The model logit P(y <= j) = thresholds[j] - X @ coef, for zero-based class indices j.

    It holds copies of `coef` (features,) and `thresholds` (classes - 1,) as parameters. Its output
    is each class's log-probability, shaped (rows, classes), which also serves as softmax logits.
    """

    def __init__(self, coef: Any, thresholds: Any) -> None:
        super().__init__()
        coef, thresholds = as_tensor(coef, "coef"), as_tensor(thresholds, "thresholds")
        if coef.ndim != 1 or thresholds.ndim != 1 or not len(thresholds):
            raise InputError(
                f"coef and thresholds must be non-empty vectors, but their shapes are "
                f"{tuple(coef.shape)} and {tuple(thresholds.shape)}."
            )
        self.linear = Logistic.from_weights(coef[None], bias=None)
        self.thresholds = nn.Parameter(thresholds.detach().to(coef, copy=True))
        self.in_features, self.convention = len(coef), LogitConvention(len(thresholds) + 1)

    def forward(self, X: Tensor) -> Tensor:
        scores = self.linear(X)[..., None]
        # Sorting keeps the probabilities valid if a gradient step makes two thresholds cross.
        thresholds = self.thresholds.sort().values
        upper = functional.pad(thresholds, (0, 1), value=math.inf)
        lower = functional.pad(thresholds, (1, 0), value=-math.inf)
        # P = sigmoid(upper - score) * sigmoid(score - lower) * (1 - exp(lower - upper)), as in
        # `losses.ordinal`. `where` avoids inf - inf between two infinite thresholds.
        gaps = torch.where(upper > lower, upper - lower, 0)
        margins = functional.logsigmoid(upper - scores) + functional.logsigmoid(scores - lower)
        return margins + (-torch.expm1(-gaps)).log()
