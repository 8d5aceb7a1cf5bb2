"""Standard errors for the odds ratios of a table model that is ordinal and has no penalty."""

from collections.abc import Callable
from typing import Any

import numpy as np

from torchlogit.backends import fit_context
from torchlogit.common.arrays import Array
from torchlogit.data import Dataset
from torchlogit.fitting import Coefficients
from torchlogit.inference.convex_model import maximize_likelihood
from torchlogit.inference.covariance import (
    compute_delta_errors,
    normalize_weights,
    read_covariance_options,
)
from torchlogit.inference.ordinal.problem import OrdinalProblem


@fit_context()
def build_ordinal_contrast_errors(
    dataset: Dataset, coefficients: Coefficients, gaps: Array, cluster: Any
) -> Callable[[Array, int, int], Array]:
    """Return what `build_contrast_errors` does, for the log odds of a higher level."""
    weight_kind = None if dataset.weights is None else "sampling"
    options = read_covariance_options(dataset, None, cluster, weight_kind, firth=False)
    problem = OrdinalProblem(normalize_weights(dataset))
    reparameterization = problem.reparameterization
    start = np.append(reparameterization.to_parameters(coefficients), gaps)
    estimate, _ = maximize_likelihood(problem, start, lambda _: None)
    covariance = estimate.inverse_information
    if options.is_sandwich:
        covariance = problem.compute_sandwich(estimate, options)
    slope_map = reparameterization.coefficient_map[len(gaps) + 1 :]

    def compute_errors(changes: Array, first_class: int, second_class: int) -> Array:
        gradients = changes @ slope_map
        is_known = reparameterization.is_estimable(changes) & estimate.is_determined(gradients)
        return np.where(is_known, compute_delta_errors(gradients, covariance), np.nan)

    return compute_errors
