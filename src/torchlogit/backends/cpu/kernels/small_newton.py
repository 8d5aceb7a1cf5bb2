"""Newton-CG on small dense problems, where a call from Python costs more than a pass over the rows.

The preconditioner is inverse(M), for the approximate Hessian M that `solvers.preconditioner`
describes. For one output with a Gram matrix, M is the exact Hessian when it is built (`is_exact`).
`norm` = gradient @ inverse(M) @ gradient only estimates the squared Newton decrement. If Hessian >=
`fraction` * M, then norm / fraction is an upper bound, which convergence requires. The L2 term
gives one such `fraction`, and a bound on the magnitude of the logits gives another.
"""

import math
from typing import NamedTuple

from torchlogit.backends.cpu.kernels.jit import inlined, kernel, shared_routine
from torchlogit.backends.cpu.kernels.loss_kernel import LossKernel, apply_loss_kernel
from torchlogit.backends.cpu.kernels.memory import at
from torchlogit.backends.cpu.kernels.small_linalg import (
    add_product,
    clear,
    dot,
    invert_by_elimination,
)
from torchlogit.backends.cpu.kernels.small_passes import (
    DIRECTION,
    MEANS,
    PARAMETERS,
    PRODUCT,
    RESIDUAL,
    SCALES,
    SCRATCH,
    START,
    STEP,
    LossKernels,
    Workspace,
    compute_gram,
    copy_parameters,
    evaluate,
    load_problem,
    run_pass,
)
from torchlogit.backends.cpu.kernels.tolerances import (
    INTERCEPT_SAFETY_FACTOR,
    MAX_FINAL_LOGIT_CHANGE,
    MIN_CURVATURE,
    MIN_PIVOT,
    VALUE_ROUNDING,
)
from torchlogit.common.arrays import Array

MAX_CG_ITERATIONS = 300
MAX_DRIFT, MAX_BINARY_DRIFT = 2.0, 0.1
"""The preconditioner is rebuilt once `drift` exceeds this. The second applies if `is_exact`."""
SATURATED_LOGIT = 18.0
"""With a larger logit, a row has too little curvature to give a useful bound."""
FORCING_EXPONENT, MAX_FORCING_TERM = 0.6, 0.1
"""CG multiplies the squared residual by about min((norm / objective)**exponent, maximum)."""

_INVERSE_ERROR = 1e-6  # The assumed relative squared residual of a direct step, without CG.
_MIN_CURVATURE_FRACTION = 1e-9  # A smaller `fraction` requires a `norm` below rounding error.


class DecrementLimits(NamedTuple):
    """The limits on the squared Newton decrement at which a run converges."""

    relative_estimate: float
    """The limit on its estimate, as a fraction of the objective."""
    relative_bound: float
    """The limit on its upper bound, as a fraction of the objective."""
    absolute_bound: float


@shared_routine
def _center_classes(l2_weight: Array, work: Workspace) -> float:
    """Store each class's curvature-weighted column MEANS, and its centered diagonal in SCALES.

    Returns the largest ratio of that Hessian diagonal to the L2 weight, which is at least
    INTERCEPT_SAFETY_FACTOR, or NaN if a diagonal element is within rounding error of zero.
    """
    vectors, last, max_ratio = work.vectors, len(l2_weight) - 1, INTERCEPT_SAFETY_FACTOR
    clear(at(vectors, (MEANS, 0, 0)), 2 * vectors[MEANS].size)
    for i in range(len(work.design)):
        x = at(work.design, (i, 0))
        for k in range(vectors.shape[1]):
            sums, squares = at(vectors, (MEANS, k, 0)), at(vectors, (SCALES, k, 0))
            variance, constant = at(work.row_values, (k, i))[0], x[last]
            for j in range(work.design.shape[1]):
                weighted = variance * x[j]
                sums[j] += weighted * constant
                squares[j] += weighted * x[j]
    for k in range(vectors.shape[1]):
        sums, squares = at(vectors, (MEANS, k, 0)), at(vectors, (SCALES, k, 0))
        squares[last], sums[last] = squares[last] + l2_weight[last], 0.0
        for j in range(last + 1):
            mean, uncentered = sums[j] / squares[last], squares[j]
            if j < last:
                squares[j] += l2_weight[j] - sums[j] * mean
                max_ratio = max(max_ratio, squares[j] / l2_weight[j])
            if not MIN_PIVOT * uncentered + MIN_CURVATURE < squares[j] < math.inf:
                return math.nan
            sums[j] = mean
    return max_ratio


@shared_routine
def _center_gram(work: Workspace) -> None:
    """Center the Gram matrix on MEANS, and set SCALES to sqrt(its diagonal / each class's)."""
    gram, vectors = work.gram, work.vectors
    output_count, last = vectors.shape[1], len(gram) - 1
    for j in range(last):
        row = at(gram, (j, 0))
        for k in range(output_count):
            means = at(vectors, (MEANS, k, 0))
            factor = means[j] * vectors[SCALES, k, last] / output_count
            for i in range(last):
                row[i] -= factor * means[i]
        gram[j, last] = gram[last, j] = 0.0
    for k in range(output_count):
        for j in range(last + 1):
            vectors[SCALES, k, j] = math.sqrt(gram[j, j] / vectors[SCALES, k, j])


@shared_routine
def _build_preconditioner(
    diagonal_kernel: LossKernel, first_row: int, l2_weight: Array, work: Workspace
) -> float:
    """Build inverse(M). Return the `fraction` that the L2 term guarantees, or NaN on failure."""
    variances, gram = work.row_values, work.gram
    output_count, column_count = work.vectors.shape[1], len(l2_weight)
    apply_loss_kernel(diagonal_kernel, variances, first_row, len(work.design), work.accumulators)
    max_ratio = _center_classes(l2_weight, work) if output_count > 1 or not len(gram) else 0.0
    if not len(gram):
        for k in range(output_count):
            for j in range(column_count):
                work.vectors[SCALES, k, j] = 1 / math.sqrt(work.vectors[SCALES, k, j])
        return 1 / max_ratio if 1 / max_ratio >= _MIN_CURVATURE_FRACTION else math.nan

    pooled = at(variances, (0, 0))
    for k in range(output_count):
        of_class = at(variances, (k, 0))
        for i in range(len(work.design)):
            pooled[i] = of_class[i] / output_count + (pooled[i] if k else 0.0)
    compute_gram(variances[0], work)
    trace = 0.0  # The trace of gram / l2_weight bounds its largest eigenvalue.
    for j in range(column_count):
        work.diagonal[j] = gram[j, j] = gram[j, j] + l2_weight[j]
        is_intercept = j == column_count - 1 and not l2_weight[j]
        trace += 1.0 if is_intercept else gram[j, j] / l2_weight[j]
    if output_count > 1:
        _center_gram(work)
        trace = max_ratio * column_count
    return 1 / trace if max_ratio >= 0 and invert_by_elimination(gram, work.diagonal) else math.nan


@shared_routine
def _reset_scales(work: Workspace) -> None:
    """Give all classes the same Gram matrix, as `_bound_row_curvature` requires."""
    for k in range(work.vectors.shape[1]):
        for j in range(len(work.gram) - 1):
            work.vectors[SCALES, k, j] = 1.0


@shared_routine
def _subtract_class_mean(vector: Array, mean: Array, column_count: int) -> None:
    clear(mean, column_count)
    for k in range(len(vector)):
        row = at(vector, (k, 0))
        for j in range(column_count):
            mean[j] += row[j]
    for k in range(len(vector)):
        row = at(vector, (k, 0))
        for j in range(column_count):
            row[j] -= mean[j] * (1 / len(vector))


@shared_routine
def _precondition(work: Workspace) -> float:
    """Set PRODUCT = inverse(M) @ RESIDUAL, and return `norm` = RESIDUAL @ PRODUCT."""
    vectors, gram, column_count = work.vectors, work.gram, len(work.diagonal)
    residual, out, scratch = vectors[RESIDUAL], vectors[PRODUCT], at(vectors, (SCRATCH, 0, 0))
    output_count, is_exact = len(out), len(out) == 1 and len(gram)
    if output_count > 1:  # Project out the Hessian's null space, where CG cannot reduce errors.
        _subtract_class_mean(residual, scratch, column_count)
    if not is_exact:
        for k in range(output_count):
            means, scales = at(vectors, (MEANS, k, 0)), at(vectors, (SCALES, k, 0))
            row = at(residual, (k, 0))
            centered = at(vectors, (SCRATCH if len(gram) else PRODUCT, k, 0))
            of_intercept = row[column_count - 1]
            for j in range(column_count):
                centered[j] = (row[j] - of_intercept * means[j]) * scales[j]
    if len(gram):
        clear(at(out, (0, 0)), out.size)
        shape = output_count, column_count, column_count
        add_product(out, residual if is_exact else vectors[SCRATCH], gram, 0, shape, False)
    if not is_exact:
        for k in range(output_count):
            row, scales = at(out, (k, 0)), at(vectors, (SCALES, k, 0))
            for j in range(column_count):
                row[j] *= scales[j]
            row[column_count - 1] -= dot(row, at(vectors, (MEANS, k, 0)), column_count)
    if output_count > 1:
        _subtract_class_mean(out, scratch, column_count)
    return dot(at(residual, (0, 0)), at(out, (0, 0)), out.size)


@shared_routine
def _run_conjugate_gradients(
    product_kernel: LossKernel,
    first_row: int,
    l2_weight: Array,
    norm: float,
    target: float,
    work: Workspace,
) -> bool:
    """Solve Hessian @ STEP = RESIDUAL, and return whether the squared residual reached `target`.

    `norm` is the result of `_precondition`, which must have been called last.
    """
    vectors, size, beta = work.vectors, work.vectors[0].size, 0.0
    step, residual = at(vectors, (STEP, 0, 0)), at(vectors, (RESIDUAL, 0, 0))
    direction, product = at(vectors, (DIRECTION, 0, 0)), at(vectors, (PRODUCT, 0, 0))
    clear(step, size)
    clear(direction, size)
    for _ in range(MAX_CG_ITERATIONS):
        if not norm > target:
            break
        for j in range(size):
            direction[j] = product[j] + beta * direction[j]
        run_pass(product_kernel, first_row, l2_weight, DIRECTION, PRODUCT, work)
        length = norm / dot(direction, product, size)
        for j in range(size):
            step[j] += length * direction[j]
            residual[j] -= length * product[j]
        previous_norm, norm = norm, _precondition(work)
        beta = norm / previous_norm
    return 0 <= norm <= target


@shared_routine
def _bound_row_curvature(cached_logits: Array, first_row: int, row_count: int) -> float:
    """Return the `fraction` that the largest cached logit guarantees, or 0 if it is saturated."""
    max_logit = 0.0
    for k in range(len(cached_logits)):
        for i in range(first_row, first_row + row_count):
            max_logit = max(max_logit, abs(at(cached_logits, (k, i))[0]))
    return math.exp(-max_logit) / (4 * len(cached_logits)) if max_logit < SATURATED_LOGIT else 0.0


@inlined
def _minimize_problem(
    kernels: LossKernels,
    first_row: int,
    l2_weight: Array,
    limits: DecrementLimits,
    history: Array,
    work: Workspace,
) -> float:
    """Minimize from PARAMETERS, and return a bound on the squared decrement, or inf on failure."""
    vectors, size = work.vectors, work.vectors[0].size
    is_exact = vectors.shape[1] == 1 and len(work.gram) > 0
    parameters, start = at(vectors, (PARAMETERS, 0, 0)), at(vectors, (START, 0, 0))
    step, length, value_count = at(vectors, (STEP, 0, 0)), 1.0, 0
    drift, l2_fraction = math.inf, 0.0  # `drift` sums `max_logit_change` since M was built.
    for _ in range(2 * len(history)):  # On average, each step may be halved once.
        value, max_logit_change = evaluate(kernels.gradient, first_row, l2_weight, work)
        drift += max_logit_change
        if value_count == 0 or value <= history[value_count - 1] * (1 + VALUE_ROUNDING):
            history[value_count] = value
            value_count += 1
            if drift > (MAX_BINARY_DRIFT if is_exact else MAX_DRIFT):
                drift = 0.0
                l2_fraction = _build_preconditioner(
                    kernels.hessian_diagonal, first_row, l2_weight, work
                )
            norm = _precondition(work)
            target = min(limits.relative_estimate * value, limits.absolute_bound)
            if not (norm >= 0 and l2_fraction >= 0 and value > 0):
                break
            if norm <= target:
                fraction = l2_fraction * math.exp(-2 * drift)
                was_full_step = value_count > 1 and length == 1
                if is_exact and was_full_step and max_logit_change <= MAX_FINAL_LOGIT_CHANGE:
                    fraction = math.exp(-drift)
                elif len(work.gram):
                    cached_logits = kernels.gradient.cached_logits
                    row_fraction = _bound_row_curvature(cached_logits, first_row, len(work.design))
                    if row_fraction > fraction:
                        _reset_scales(work)
                        fraction, l2_fraction, norm = row_fraction, 0.0, _precondition(work)
                target = fraction * min(limits.relative_bound * value, limits.absolute_bound)
                if norm < target:
                    return norm / fraction
                if not (fraction or is_exact):  # No later step would give a bound either.
                    break
            if value_count == len(history):
                break
            # CG at least halves the residual, and otherwise stops just below the final target.
            forcing_term = min((norm / value) ** FORCING_EXPONENT, MAX_FORCING_TERM)
            target = min(max(norm * forcing_term, target / 4), norm / 4)
            if is_exact and drift == 0 and target > _INVERSE_ERROR * norm:
                copy_parameters(vectors, PRODUCT, vectors, STEP, vectors.shape[2])
            else:
                is_solved = _run_conjugate_gradients(
                    kernels.hessian_product, first_row, l2_weight, norm, target, work
                )
                if not (is_solved or len(work.gram)):
                    break
            length = 1.0
            for j in range(size):
                start[j] = parameters[j]
        else:
            length /= 2
        for j in range(size):
            parameters[j] = start[j] - length * step[j]
    return math.inf


@kernel
def minimize(
    designs: Array,
    l2_weights: Array,
    kernels: LossKernels,
    limits: DecrementLimits,
    parameters: Array,
    histories: Array,
    work: Workspace,
    decrements: Array,
) -> None:
    """Minimize each problem of a batch, updating its `parameters` (outputs, columns) in place.

    `histories` receives the objective at each iterate, and its width limits their number.
    `decrements` receives the result of `_minimize_problem`.
    """
    for b in range(len(parameters)):
        load_problem(designs, parameters, b, work)
        first_row = b * len(work.design)
        decrements[b] = _minimize_problem(
            kernels, first_row, l2_weights[b], limits, histories[b], work
        )
        copy_parameters(work.vectors, PARAMETERS, parameters, b, parameters.shape[2])


@kernel
def solve_hessians(
    designs: Array,
    l2_weights: Array,
    kernels: LossKernels,
    error: float,
    parameters: Array,
    right_sides: Array,
    work: Workspace,
    is_solved: Array,
) -> None:
    """Multiply each of `right_sides` in place by its problem's inverse Hessian at `parameters`.

    `is_solved` records whether the relative residual reached `error`.
    """
    for b in range(len(parameters)):
        load_problem(designs, parameters, b, work)
        first_row, l2_weight = b * len(work.design), l2_weights[b]
        evaluate(kernels.gradient, first_row, l2_weight, work)
        copy_parameters(right_sides, b, work.vectors, RESIDUAL, right_sides.shape[2])
        fraction = _build_preconditioner(kernels.hessian_diagonal, first_row, l2_weight, work)
        norm = _precondition(work)
        is_solved[b] = (fraction >= 0) & _run_conjugate_gradients(
            kernels.hessian_product, first_row, l2_weight, norm, error**2 * norm, work
        )
        copy_parameters(work.vectors, STEP, right_sides, b, right_sides.shape[2])
