"""The stopping rule's tolerance, and the bounds that solvers without a Hessian compare with it.

Tolerances apply to the squared Newton decrement, g' inv(H) g for gradient g and Hessian H, which
does not depend on the units of the columns (Boyd and Vandenberghe, Convex Optimization, 9.5).
Near the minimum it is twice the excess objective, and its square root bounds the error of every
coefficient in standard errors. Elsewhere in this package, "decrement" means this squared value.
"""

import math
from dataclasses import dataclass

from torchlogit.backends.cpu.kernels.tolerances import INTERCEPT_SAFETY_FACTOR
from torchlogit.common.arrays import DeviceArray, get_namespace
from torchlogit.common.linalg import dot
from torchlogit.objective import Iterate, Objective
from torchlogit.solvers.config import get_solver_config

DEFAULT_TOL = 1e-6
DEFAULT_MAX_ITER = 300
MAX_GUARANTEED_PARAMETERS = 1100
"""Up to this many parameters, each coefficient is also within 0.01 standard errors."""
TINY = 1e-300
"""Added to a divisor that may be zero."""
MIN_TOTAL_CURVATURE = 1e-30
"""A floor on the curvature of an intercept, which avoids a division by zero."""

# Twice `tol` would be exact for a quadratic objective. The rest is a safety margin.
_DECREMENT_PER_TOL = 1.5
_MAX_STANDARD_ERRORS = 0.009  # The guarantee is 0.01.
MAX_POLISHED_ELEMENTS = 100_000  # Up to this size of X, polishing takes negligible time.
_MAX_POLISHED_TOL = 100 * DEFAULT_TOL  # A larger `tol` asks for speed.
_POLISHED_DECREMENT = 1e-19  # Relative to the objective. It gives coefficients to about 1e-8.
_GAP_ROUNDING = 1e-13  # The relative rounding error of a duality gap.
_MAX_L1_VIOLATION = 0.003  # The subgradient that is still optimal, relative to the L1 weight.


@dataclass(frozen=True)
class Tolerance:
    """Limits on the squared Newton decrement."""

    relative: float
    """The limit as a fraction of the objective."""
    absolute: float
    polish: bool
    """Whether to continue towards the rounding error of float64."""
    requires_certificate: bool = True
    """False for a starting point, where an estimate of the decrement suffices."""

    @property
    def relative_target(self) -> float:
        return _POLISHED_DECREMENT if self.polish else self.relative

    def get_required(self, value: float) -> float:
        """Return the decrement that a converged fit with this objective `value` must reach."""
        return max(min(self.relative * value, self.absolute), _POLISHED_DECREMENT * value)

    def get_target(self, value: float) -> float:
        """Return the decrement at which to stop, unless rounding error stops the fit earlier."""
        return min(self.relative_target * value, self.get_required(value))


def get_tolerance(objective: Objective, tol: float, polish: bool = False) -> Tolerance:
    """Return the tolerance that meets the accuracy guarantee, for the estimator's `tol`."""
    shape, absolute = objective.shape, math.inf
    if shape.free_parameter_count <= MAX_GUARANTEED_PARAMETERS:
        absolute = _MAX_STANDARD_ERRORS**2 * (tol / DEFAULT_TOL) / max(objective.weight_scale, 1)
    is_small = shape.row_count * shape.feature_count <= MAX_POLISHED_ELEMENTS
    if is_small and tol <= _MAX_POLISHED_TOL and get_solver_config().polish_small_problems:
        polish = True
    return Tolerance(_DECREMENT_PER_TOL * tol, absolute, polish)


def bound_decrement_by_duality(objective: Objective, current: Iterate) -> float:
    """Return twice a duality gap at `current`, which was evaluated last.

    It is infinite unless the nonsmooth term has no bounds, and it or the L2 term has a weight on
    every column but the intercept.
    """
    penalty, l2_weight, shape = objective.nonsmooth, objective.l2_weight, objective.shape
    assert penalty is not None
    if penalty.is_bounded:
        return math.inf
    parameters, value, gradient = current.parameters, current.value, current.gradient
    features, intercept_bound = slice(shape.column_count - shape.has_intercept), 0.0
    if shape.has_intercept:
        # Dual feasibility needs residuals that sum to zero, as after a step of the intercepts.
        sums, residual_sums = objective.rows.compute_curvature_sums("float64"), gradient[:, -1:]
        intercept_step = residual_sums / sums[:, -1:].clip(min=MIN_TOTAL_CURVATURE)
        gradient = gradient - intercept_step * sums
        intercept_bound = INTERCEPT_SAFETY_FACTOR * dot(intercept_step, residual_sums)

    l2_bound = math.inf
    if penalty.is_separable and l2_weight[features].all():  # It is strongly convex.
        subgradient = objective.separable.min_norm_subgradient(parameters, gradient)[:, features]
        l2_bound = dot(subgradient, subgradient / l2_weight[features])
    if not penalty.sparse_mask[features].all():
        return intercept_bound + l2_bound

    # Scaling the residuals by `dual_scale` makes them feasible for the L1 term, and costs at most
    # the fraction 1 - dual_scale of the loss.
    l2_gradient = l2_weight * parameters
    loss_gradient = gradient - l2_gradient
    dual_scale = 1 / max(penalty.compute_dual_norm(loss_gradient), 1)
    penalty_value = penalty.evaluate(parameters) + dot(parameters, l2_gradient) / 2
    l1_gap = (1 - dual_scale) * (value - penalty_value) + penalty_value
    l1_gap += dual_scale * dot(loss_gradient[:, features], parameters[:, features])
    return intercept_bound + min(l2_bound, 2 * l1_gap + _GAP_ROUNDING * value)


def estimate_remaining_gain(
    objective: Objective, tolerance: Tolerance, current: Iterate, direction: DeviceArray
) -> float:
    """Estimate the decrease that remains along directions with almost no curvature.

    A coefficient can move all of its size to a nearly duplicate column at a constant slope, so
    the estimate is the norm of the subgradient times the coefficients. It is infinite if some
    subgradient is large for its penalty, which shows that an outlier row dominates the curvature.
    """
    xp = get_namespace(direction)
    subgradient = objective.separable.min_norm_subgradient(current.parameters, current.gradient)
    max_subgradient = xp.sqrt(objective.l2_weight * tolerance.get_required(current.value))
    max_subgradient += _MAX_L1_VIOLATION * objective.separable.l1_weight
    if not ((abs(subgradient) <= max_subgradient) | (max_subgradient == 0)).all():
        return math.inf
    gains = subgradient * (abs(current.parameters) + abs(direction))
    # All dense columns can have near duplicates. Few sparse ones do, and the rest is noise.
    return float(abs(gains).sum()) if objective.shape.is_dense else math.sqrt(dot(gains, gains))
