"""The log loss of three or more classes: log(sum(exp(logits))) - logits[label]."""

from collections.abc import Sequence

import numpy as np

from torchlogit.common.arrays import Array, DeviceArray, get_namespace, is_tensor, to_precision
from torchlogit.losses.binary import BinaryLoss
from torchlogit.losses.protocol import (
    MAX_LOGIT_GAP,
    MAX_TRUE_CLASS_GAP,
    HessianProduct,
    Loss,
    LossCapability,
    ParameterLayout,
    compute_odds,
)

# At most one class exceeds this probability. For it, 1 - p is summed from the other classes.
_DOMINANT_PROBABILITY = 0.75


def create_log_loss(class_count: int) -> Loss:
    """Return the loss of binary or multinomial logistic regression."""
    return BinaryLoss() if class_count == 2 else MultinomialLoss(class_count)


class MultinomialLoss(Loss):
    """The softmax cross-entropy, with one logit per class. It caches the clipped logit gaps."""

    name = "multinomial"
    capabilities = (
        LossCapability.SMALL_DENSE
        | LossCapability.COORDINATE_DESCENT
        | LossCapability.ROW_SPACE
        | LossCapability.BATCHED
    )

    def __init__(self, class_count: int) -> None:
        self.class_count = self.output_count = self.cached_logit_count = class_count

    def create_null_parameters(
        self,
        layout: ParameterLayout,
        class_totals: Sequence[float],
        typical_offsets: Sequence[float],
    ) -> Array:
        parameters = np.zeros((self.class_count, layout.column_count))
        if layout.has_intercept:
            intercepts = np.log(class_totals) - typical_offsets
            parameters[:, -1] = intercepts - intercepts.mean()
        return parameters

    def differentiate(
        self, logits: DeviceArray, labels: DeviceArray, extra_parameters: DeviceArray | None = None
    ) -> tuple[DeviceArray, DeviceArray, DeviceArray]:
        xp, true_class = get_namespace(logits), _to_class_indices(labels)
        gaps = logits - xp.amax(logits, axis=-2, keepdims=True)
        true_gap = _gather_classes(gaps, true_class)
        # The other classes are summed separately, which avoids cancellation in 1 - p.
        residuals = _scatter_classes(compute_odds(gaps), true_class, 0.0)
        true_odds, other_odds = compute_odds(true_gap), residuals.sum(-2, keepdims=True)
        losses = xp.log1p(other_odds + (true_odds - 1)) - true_gap
        _scatter_classes(residuals, true_class, -other_odds)
        residuals /= other_odds + true_odds
        cached_logits = _scatter_classes(
            gaps.clip(min=-MAX_LOGIT_GAP), true_class, true_gap.clip(min=-MAX_TRUE_CLASS_GAP)
        )
        return losses[..., 0, :], residuals, cached_logits

    def recover_probabilities(self, cached_logits: DeviceArray) -> DeviceArray:
        """Return the class probabilities that `cached_logits` represent, in float64."""
        odds = compute_odds(to_precision(cached_logits, "float64"))
        odds /= odds.sum(-2, keepdims=True)
        return odds

    def create_hessian_product(
        self, cached_logits: DeviceArray, labels: DeviceArray
    ) -> HessianProduct:
        probabilities = self.recover_probabilities(cached_logits)
        true_class = _to_class_indices(labels)

        def multiply(logit_change: DeviceArray, _: DeviceArray | None = None) -> DeviceArray:
            # This is (diag(p) - outer(p, p)) @ logit_change. Subtracting the true class's change
            # does not alter it, and avoids cancellation where that class's probability is near 1.
            product = logit_change - _gather_classes(logit_change, true_class)
            product *= probabilities
            product -= probabilities * product.sum(-2, keepdims=True)
            return product

        return multiply

    def compute_hessian_diagonal(self, cached_logits: DeviceArray) -> DeviceArray:
        return _compute_variances(self.recover_probabilities(cached_logits))

    def compute_hessian_trace(self, cached_logits: DeviceArray) -> DeviceArray:
        # A preconditioner tolerates a float32 exp. Clipping prevents subnormal results.
        odds = get_namespace(cached_logits).exp(cached_logits.clip(min=-MAX_TRUE_CLASS_GAP))
        odds = to_precision(odds, "float64")
        total = odds.sum(-2)
        odds *= odds
        return 1 - odds.sum(-2) / total**2

    def compute_hessian_blocks(self, cached_logits: DeviceArray) -> DeviceArray:
        probabilities = self.recover_probabilities(cached_logits)
        variances, parts = _compute_variances(probabilities), []
        for k in range(1, self.class_count):
            parts.append(-probabilities[..., k : k + 1, :] * probabilities[..., 1:k, :])
            parts.append(variances[..., k : k + 1, :])
        return get_namespace(probabilities).concat(parts, axis=-2)

    def predict_log_probabilities(
        self, logits: DeviceArray, extra_parameters: DeviceArray | None = None
    ) -> DeviceArray:
        xp = get_namespace(logits)
        gaps = logits - xp.amax(logits, axis=-2, keepdims=True)
        return gaps - xp.log(xp.exp(gaps).sum(-2, keepdims=True))

    def predict_probabilities(
        self, logits: DeviceArray, extra_parameters: DeviceArray | None = None
    ) -> DeviceArray:
        xp = get_namespace(logits)
        odds = xp.exp(logits - xp.amax(logits, axis=-2, keepdims=True))
        odds *= 1 / odds.sum(-2, keepdims=True)
        return odds


def _compute_variances(probabilities: DeviceArray) -> DeviceArray:
    """Return p * (1 - p) for each class, without cancellation."""
    xp, is_dominant = get_namespace(probabilities), probabilities > _DOMINANT_PROBABILITY
    others = xp.where(is_dominant, 0.0, probabilities).sum(-2, keepdims=True)
    return probabilities * xp.where(is_dominant, others, 1 - probabilities)


def _to_class_indices(labels: DeviceArray) -> DeviceArray:
    """Return `labels` as int64 indices along the axis of the classes."""
    xp = get_namespace(labels)
    return xp.astype(labels, xp.int64, copy=False)[..., None, :]


def _gather_classes(values: DeviceArray, indices: DeviceArray) -> DeviceArray:
    """Return each row's value for the class at `indices`."""
    if is_tensor(values):
        return values.gather(-2, indices)
    return np.take_along_axis(values, indices, -2)


def _scatter_classes(values: DeviceArray, indices: DeviceArray, update: DeviceArray) -> DeviceArray:
    """Overwrite each row's value for the class at `indices` by `update`, and return `values`."""
    if is_tensor(values):
        return values.scatter_(-2, indices, update)
    np.put_along_axis(values, indices, update, -2)
    return values
