"""Whole searches on a binary Firth objective in one call, where Python's overhead would dominate.

They take the quasi-Newton steps of `solvers.dense_newton`, and those of Venzon and Moolgavkar in
`inference.profile_likelihood`. Each reports failure on a difficult problem, which then goes to
that general code. Calling the kernels of `firth` from here would double the compilation time.
"""

import math
from typing import NamedTuple

from torchlogit.backends.cpu.kernels.elementary import exp_negative, log1p
from torchlogit.backends.cpu.kernels.jit import inlined, kernel, shared_routine
from torchlogit.backends.cpu.kernels.memory import at
from torchlogit.backends.cpu.kernels.small_linalg import dot, invert_all
from torchlogit.backends.cpu.kernels.tolerances import VALUE_ROUNDING
from torchlogit.common.arrays import Array

MAX_EVALUATIONS = 40  # A search that needs more is not converging at a useful rate.
MAX_SQUARED_STEP = 1e3  # In standard errors. A search for a limit has diverged beyond this.
ROW_BUFFER_COUNT, MATRIX_COUNT, VECTOR_COUNT = 5, 3, 6


class SearchProblem(NamedTuple):
    """The rows of a binary problem, and the buffers of its searches."""

    columns: Array
    """Shape (columns, rows)."""
    indicators: Array
    offsets: Array
    weights: Array
    row_buffers: Array
    """Shape (`ROW_BUFFER_COUNT`, rows)."""
    matrices: Array
    """Shape (`MATRIX_COUNT`, columns, columns): the Hessian, an inverse, and scratch space."""
    vectors: Array
    """Shape (`VECTOR_COUNT`, columns): the parameters, the gradient, and scratch space."""
    values: Array
    """Shape (`MAX_EVALUATIONS`,): the objective at each accepted point of the last search."""


@shared_routine
def _compute_gram(columns: Array, row_buffers: Array, gram: Array) -> None:
    """Write X' diag(`row_buffers[0]`) X to `gram`, with `row_buffers[1]` as scratch space."""
    (size, row_count), weights, scaled = (
        columns.shape,
        at(row_buffers, (0, 0)),
        at(row_buffers, (1, 0)),
    )
    for j in range(size):
        x = at(columns, (j, 0))
        for i in range(row_count):
            scaled[i] = weights[i] * x[i]
        for k in range(j + 1):
            gram[j, k] = gram[k, j] = dot(scaled, at(columns, (k, 0)), row_count)


@inlined
def _evaluate(problem: SearchProblem) -> float:
    """Return the objective without its constant, and write its gradient and approximate Hessian."""
    columns, buffers, matrices, vectors = (
        problem.columns,
        problem.row_buffers,
        problem.matrices,
        problem.vectors,
    )
    (size, row_count), weights = columns.shape, at(problem.weights, 0)
    offsets, indicators = at(problem.offsets, 0), at(problem.indicators, 0)
    curvatures, scratch, residuals = at(buffers, (0, 0)), at(buffers, (1, 0)), at(buffers, (2, 0))
    logits = leverages = at(buffers, (3, 0))
    halves = at(buffers, (4, 0))  # Each probability minus 1/2.
    for i in range(row_count):
        logits[i] = offsets[i]
    for j in range(size):
        x, coefficient = at(columns, (j, 0)), vectors[0, j]
        for i in range(row_count):
            logits[i] += coefficient * x[i]
    for i in range(row_count):
        odds = exp_negative(-abs(logits[i]))
        scratch[i] = log1p(odds) + max(-logits[i] if indicators[i] else logits[i], 0.0)
        curvatures[i] = odds
    for i in range(row_count):
        larger = 1 / (1 + curvatures[i])
        smaller = curvatures[i] * larger
        p, complement = (larger, smaller) if logits[i] > 0 else (smaller, larger)
        residuals[i] = weights[i] * (-complement if indicators[i] else p)
        curvatures[i], halves[i], leverages[i] = weights[i] * p * complement, p - 0.5, 0.0
    loss = dot(scratch, weights, row_count)
    _compute_gram(columns, buffers, matrices[1])
    invert_all(matrices[1:2], matrices[2], vectors[VECTOR_COUNT - 1])
    for j in range(size):
        x = at(columns, (j, 0))
        for k in range(j + 1):
            other, entry = at(columns, (k, 0)), matrices[1, j, k] * (1 + (k < j))
            for i in range(row_count):
                leverages[i] += entry * x[i] * other[i]
    for i in range(row_count):
        residuals[i] += curvatures[i] * leverages[i] * halves[i]
        curvatures[i] *= 1 + leverages[i] * (0.25 - halves[i] * halves[i])
    for j in range(size):
        vectors[1, j] = dot(residuals, at(columns, (j, 0)), row_count)
    _compute_gram(columns, buffers, matrices[0])
    return float(loss - vectors[VECTOR_COUNT - 1, 0] / 2)


@shared_routine
def _multiply(matrix: Array, vector: Array, product: Array) -> float:
    """Write `matrix @ vector` to `product`, and return its inner product with `vector`."""
    size = len(matrix)
    for j in range(size):
        product[j] = dot(at(matrix, (j, 0)), vector, size)
    return dot(vector, product, size)


@inlined
def _invert_corrected_hessian(matrices: Array, vectors: Array, has_step: bool) -> None:
    """Invert the Hessian, after a BFGS update with the last step and change in the gradient."""
    step, change, product = at(vectors, (2, 0)), at(vectors, (3, 0)), at(vectors, (4, 0))
    size = vectors.shape[1]
    curvature, model_curvature = dot(step, change, size), _multiply(matrices[0], step, product)
    for j in range(size):
        for k in range(size):
            entry = matrices[0, j, k]
            if has_step and curvature > 0:
                entry += change[j] * change[k] / curvature
                entry -= product[j] * product[k] / model_curvature
            matrices[1, j, k] = entry
    invert_all(matrices[1:2], matrices[2], vectors[VECTOR_COUNT - 1])


@kernel
def run_searches(
    problem: SearchProblem,
    points: Array,
    contrasts: Array,
    target: float,
    tolerance: float,
) -> tuple[int, float, float]:
    """Move each row of `points` to the end of its search, or set it to NaN if that fails.

    With `contrasts`, a search maximizes its contrast where the objective equals `target`, to within
    `tolerance` standard errors. With none, it minimizes the objective until the squared decrement
    is within `tolerance`. The results are the last search's number of accepted points, and its
    first and last squared decrements.
    """
    matrices, vectors, size = problem.matrices, problem.vectors, len(problem.columns)
    parameters, gradient = at(vectors, (0, 0)), at(vectors, (1, 0))
    step, change, product = at(vectors, (2, 0)), at(vectors, (3, 0)), at(vectors, (4, 0))
    is_limit, count, first_decrement, decrement = len(contrasts) > 0, 0, math.nan, math.nan
    for index in range(len(points)):
        for j in range(size):
            parameters[j], points[index, j] = points[index, j], math.nan
        count, previous_length, max_value = 0, 1.0, math.inf
        for _ in range(MAX_EVALUATIONS):
            value = _evaluate(problem)
            if not value <= max_value:
                if is_limit or not count:
                    break
                for j in range(size):
                    step[j] /= 2
                    parameters[j] -= step[j]
                continue
            for j in range(size):
                change[j] += gradient[j]
            _invert_corrected_hessian(matrices, vectors, count > 0)
            squared_length = decrement = _multiply(matrices[1], gradient, step)
            first_decrement = first_decrement if count else decrement
            problem.values[count], count, distance = value, count + 1, 0.0
            error = decrement
            if is_limit:
                contrast = at(contrasts, (index, 0))
                deviance = 2 * (target - value) + decrement
                distance = math.sqrt(deviance / _multiply(matrices[1], contrast, product))
            else:
                max_value = value + VALUE_ROUNDING * abs(value)
            for j in range(size):
                step[j], change[j] = distance * product[j] - step[j], -gradient[j]
                parameters[j] += step[j]
            if is_limit:
                squared_length = _multiply(matrices[0], step, product)
                error = squared_length * math.sqrt(squared_length / previous_length)
                previous_length = squared_length
            if 0 <= error < tolerance:
                for j in range(size):
                    points[index, j] = parameters[j]
                break
            if not squared_length < (MAX_SQUARED_STEP if is_limit else math.inf):
                break
    return count, first_decrement, decrement
