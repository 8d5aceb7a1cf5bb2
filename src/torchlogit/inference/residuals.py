"""Response, Pearson and deviance residuals, with the weights that R's `residuals.glm` uses."""

import numpy as np
from scipy.special import xlogy

from torchlogit.common.arrays import Array
from torchlogit.common.errors import InputError
from torchlogit.inference.protocols import FittedRows

RESIDUAL_KINDS = "deviance", "pearson", "response"


def compute_residuals(kind: str, rows: FittedRows, probabilities: Array, row_copies: int) -> Array:
    """Return one residual for each input row, or with over two classes a row of them.

    The deviance residual of over two classes is one value, which has no sign.
    """
    if kind not in RESIDUAL_KINDS:
        raise InputError(f"kind must be one of {list(RESIDUAL_KINDS)}, but it is {kind!r}.")
    class_count = probabilities.shape[1]
    observed = (rows.class_indices[:, None] == np.arange(class_count)).astype(float)
    weights = rows.weights[:, None]
    if row_copies > 1:
        counts = (observed * weights).reshape(row_copies, -1, class_count).sum(0)
        weights, probabilities = counts.sum(1, keepdims=True), probabilities[: len(counts)]
        observed = counts / np.where(weights > 0, weights, 1)
    # The sum of the other classes' probabilities has no cancellation, unlike 1 - p.
    complements = probabilities @ (1 - np.eye(class_count))
    response = observed * complements - (1 - observed) * probabilities
    if kind == "deviance":
        ratios = np.where(observed > 0, observed / probabilities, 1)
        deviances = 2 * xlogy(weights * observed, ratios).sum(1)
        signs = np.sign(response[:, 1]) if class_count == 2 else 1
        return signs * np.sqrt(deviances.clip(min=0))
    if kind == "pearson":
        scaled = response * np.sqrt(weights)
        response = np.where(scaled == 0, 0, scaled / np.sqrt(probabilities * complements))
    return response[:, 1] if class_count == 2 else response
