"""Solve a linear system with the Hessian at a minimizer, as implicit differentiation needs."""

from collections.abc import Callable

from torchlogit.common.arrays import DeviceArray, Precision, to_precision
from torchlogit.objective import Objective
from torchlogit.solvers.config import estimate_costs
from torchlogit.solvers.newton_cg import MAX_CG_ITERATIONS, ConjugateGradients
from torchlogit.solvers.newton_cholesky import factorize_hessian
from torchlogit.solvers.preconditioner import Preconditioner

_MIN_FLOAT32_ERROR = 1e-3  # The smallest relative error that float32 products reach reliably.
# If the Hessian can be factorized, conjugate gradients fall back to that after the base number of
# iterations, plus the factor times the factorization's cost in passes over the rows.
_BASE_CG_ITERATIONS, _CG_BUDGET_FACTOR = 20, 2


def solve_hessian(
    objective: Objective, parameters: DeviceArray, vector: DeviceArray, relative_error: float
) -> DeviceArray:
    """Return inverse(H) @ `vector` to about `relative_error`, for the Hessian H at `parameters`.

    For a multinomial loss, `vector` must sum to zero over the classes. Raises FloatingPointError if
    conjugate gradients do not converge and the Hessian is too large to factorize.
    """
    costs = estimate_costs(objective)
    product_precision: Precision = "float64"
    hessian_precision: Precision = "float64"
    if relative_error >= _MIN_FLOAT32_ERROR:
        product_precision, hessian_precision = costs.gradient_precision, costs.hessian_precision
    gradient = objective.evaluate(parameters, product_precision).gradient
    can_factorize = costs.can_factorize(objective.shape.free_parameter_count)

    # Without a penalty the Hessian may be singular, which only the factorization detects.
    if not (costs.is_hessian_cheap or (can_factorize and not objective.is_penalized)):
        gram_precision = hessian_precision if costs.is_gram_cheap else None
        preconditioner = Preconditioner(objective, product_precision, gram_precision)

        def precondition(residual: DeviceArray) -> DeviceArray:
            return to_precision(
                preconditioner(to_precision(residual, product_precision)), "float64"
            )

        system = ConjugateGradients(objective, precondition, vector, product_precision)
        target, max_iterations = relative_error**2 * system.residual_norm, MAX_CG_ITERATIONS
        if can_factorize:
            budget = int(_BASE_CG_ITERATIONS + _CG_BUDGET_FACTOR * costs.hessian_passes)
            max_iterations = min(max_iterations, budget)
        for _ in range(max_iterations):
            if system.residual_norm <= target or not system.iterate():
                return system.solution
        if not can_factorize:
            raise FloatingPointError

    def factorize(precision: Precision) -> Callable[[DeviceArray], DeviceArray] | None:
        return factorize_hessian(
            objective, objective.compute_hessian(precision), gradient, precision
        )

    apply_inverse = factorize(hessian_precision) or factorize("float64")
    assert apply_inverse is not None  # Only a float32 factorization is ever rejected.
    return objective.from_free(apply_inverse(objective.to_free(vector)))
