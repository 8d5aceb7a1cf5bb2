"""The log loss of two classes: log(1 + exp(-margin)), where margin = (2 * label - 1) * logit."""

from collections.abc import Sequence

import numpy as np

from torchlogit.common.arrays import Array, DeviceArray, get_namespace, to_precision
from torchlogit.losses.protocol import (
    MAX_LOGIT_GAP,
    MAX_TRUE_CLASS_GAP,
    HessianProduct,
    Loss,
    LossCapability,
    ParameterLayout,
    compute_odds,
)


def differentiate_margins(margins: DeviceArray) -> tuple[DeviceArray, DeviceArray, DeviceArray]:
    """Return log(1 + exp(-margins)), the negative of its derivative, and the clipped margins."""
    xp = get_namespace(margins)
    odds = compute_odds(-abs(margins))
    losses = xp.log1p(odds) - margins.clip(max=0)
    error_probabilities = xp.where(margins > 0, odds, 1.0) / (1 + odds)
    return losses, error_probabilities, margins.clip(-MAX_TRUE_CLASS_GAP, MAX_LOGIT_GAP)


def compute_variances(margins: DeviceArray) -> DeviceArray:
    """Return p * (1 - p) in float64, where p is the sigmoid of `margins`."""
    odds = compute_odds(-to_precision(abs(margins), "float64"))
    odds /= (1 + odds) ** 2
    return odds


class BinaryLoss(Loss):
    """The log loss with one logit, the log-odds of class 1. It caches the clipped margin."""

    name = "binary"
    class_count = 2
    capabilities = (
        LossCapability.SMALL_DENSE
        | LossCapability.DUAL
        | LossCapability.COORDINATE_DESCENT
        | LossCapability.ROW_SPACE
        | LossCapability.SHARED_HESSIAN
        | LossCapability.BATCHED
    )

    def create_null_parameters(
        self,
        layout: ParameterLayout,
        class_totals: Sequence[float],
        typical_offsets: Sequence[float],
    ) -> Array:
        parameters = np.zeros((1, layout.column_count))
        if layout.has_intercept:
            log_totals = np.log(class_totals)
            parameters[0, -1] = log_totals[1] - log_totals[0] - typical_offsets[0]
        return parameters

    def differentiate(
        self, logits: DeviceArray, labels: DeviceArray, extra_parameters: DeviceArray | None = None
    ) -> tuple[DeviceArray, DeviceArray, DeviceArray]:
        signs = get_namespace(logits).astype(2 * labels[..., None, :] - 1, logits.dtype)
        losses, residuals, cached_logits = differentiate_margins(signs * logits)
        residuals *= -signs
        # Several models may be stacked along the axis of the outputs. Each keeps its own losses.
        return losses[..., 0, :] if losses.shape[-2] == 1 else losses, residuals, cached_logits

    def create_hessian_product(
        self, cached_logits: DeviceArray, labels: DeviceArray
    ) -> HessianProduct:
        variances = compute_variances(cached_logits)
        return lambda logit_change, extra_change=None: variances * logit_change

    def compute_hessian_diagonal(self, cached_logits: DeviceArray) -> DeviceArray:
        return compute_variances(cached_logits)

    def predict_log_probabilities(
        self, logits: DeviceArray, extra_parameters: DeviceArray | None = None
    ) -> DeviceArray:
        xp = get_namespace(logits)
        return xp.concat([-logits, logits], axis=-2).clip(max=0) - xp.log1p(xp.exp(-abs(logits)))

    @np.errstate(over="ignore", divide="ignore")
    def predict_probabilities(
        self, logits: DeviceArray, extra_parameters: DeviceArray | None = None
    ) -> DeviceArray:
        xp = get_namespace(logits)
        odds = xp.exp(logits)  # Overflow and underflow give the correct limits.
        return 1 / (1 + xp.concat([odds, 1 / odds], axis=-2))
