"""What the binary, multinomial, ordinal and conditional results derive from their `Estimate`."""

from dataclasses import dataclass

import numpy as np

from torchlogit.common.arrays import Array
from torchlogit.inference.estimate import Estimate
from torchlogit.inference.result import Inference


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class EstimateInference(Inference):
    """An `Inference` whose parameters are those of an `Estimate`."""

    _estimate: Estimate

    @property
    def n_params(self) -> int:
        return len(self._estimate.parameters)

    @property
    def _model_covariance(self) -> Array:
        return self._estimate.inverse_information

    def _evaluate_combinations(self, matrix: Array) -> tuple[Array, Array]:
        # A difference of two infinite coefficients can be finite.
        gradients = matrix @ self._coefficient_map
        is_determined = self._estimate.is_determined(gradients)
        limits = super()._evaluate_combinations(matrix)[0]
        limits[np.isfinite(limits)] = np.nan
        estimates = np.where(is_determined, gradients @ self._estimate.parameters, limits)
        return estimates, np.where(is_determined[:, None], gradients, np.nan)

    def _is_estimable(self, changes: Array) -> Array:
        return self._estimate.reparameterization.is_estimable(changes)
