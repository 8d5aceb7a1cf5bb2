"""Newton's method on many unpenalized binary problems that have the same rows and outcomes.

The problems differ in their weights, as bootstrap resamples do, so each operation on the batch is
one matrix product. A *margin* is a logit times the outcome's sign, +1 or -1. Arrays have one row
for each problem.
"""

from typing import NamedTuple, Protocol, Self

import numpy as np

from torchlogit.common.arrays import Array

MAX_STEPS = 50  # Under separation, the Hessian is singular after about 25.
MARGIN_TOLERANCE = 1e-6  # The estimated error of any row's margin at convergence.
# A Hessian is reused until a margin has changed by this much, which bounds its relative error.
MAX_STALE_CHANGE = 0.1
# A Newton step that changes no margin by more than this always lowers the loss.
MAX_SAFE_CHANGE = 1.0
MAX_HALVINGS = 40
SATURATED_MARGIN = 30  # Beyond this margin, a change is measured relative to the margin.
# Hessians are scaled to about the identity. One with a larger inverse is singular, and the ridge
# keeps LAPACK from raising on it.
MAX_INVERSE, RIDGE = 1e9, 1e-12
MAX_PRODUCT_ELEMENTS = 2**23  # Limits the stored products of pairs of columns to 64 MB.


class BatchDesign(Protocol):
    """Each problem's design matrix, with its rows multiplied by the outcome's sign."""

    def multiply(self, parameters: Array) -> Array:
        """Return the margins, with shape (problems, rows)."""

    def multiply_transposed(self, residuals: Array) -> Array:
        """Return the sums of the rows, weighted by `residuals`."""

    def compute_hessians(self, curvatures: Array) -> Array:
        """Return the sums of the rows' outer products, weighted by `curvatures`."""

    def select_problems(self, indices: Array) -> Self:
        """Return the designs of some problems."""


class SharedDesign:
    """The `BatchDesign` of one matrix, with shape (columns, rows)."""

    def __init__(self, columns: Array) -> None:
        self._columns, self._products = columns, None
        first, second = np.tril_indices(len(columns))
        if len(first) * columns.shape[1] <= MAX_PRODUCT_ELEMENTS:
            self._products = np.empty((len(first), columns.shape[1]))
            for index, column in enumerate(columns):
                start = index * (index + 1) // 2
                np.multiply(
                    columns[: index + 1], column, out=self._products[start : start + index + 1]
                )
            self._pair_indices = np.empty((len(columns),) * 2, int)
            self._pair_indices[first, second] = self._pair_indices[second, first] = range(
                len(first)
            )

    def multiply(self, parameters: Array) -> Array:
        return parameters @ self._columns

    def multiply_transposed(self, residuals: Array) -> Array:
        return residuals @ self._columns.T

    def compute_hessians(self, curvatures: Array) -> Array:
        if self._products is not None:
            return (curvatures @ self._products.T)[:, self._pair_indices]
        scaled = (self._columns * root for root in np.sqrt(curvatures))
        return np.array([columns @ columns.T for columns in scaled])

    def select_problems(self, indices: Array) -> Self:
        return self


class CalibrationDesign(NamedTuple):
    """The `BatchDesign` of an intercept and one column of logits, which differs by problem."""

    signs: Array
    margins: Array

    def multiply(self, parameters: Array) -> Array:
        margins = self.margins * parameters[:, 1:]
        margins += parameters[:, :1] * self.signs
        return margins

    def multiply_transposed(self, residuals: Array) -> Array:
        return np.column_stack([residuals @ self.signs, np.vecdot(residuals, self.margins)])

    def compute_hessians(self, curvatures: Array) -> Array:
        cross, square = self.multiply_transposed(curvatures * self.margins).T
        return np.column_stack([curvatures.sum(1), cross, cross, square]).reshape(-1, 2, 2)

    def select_problems(self, indices: Array) -> Self:
        return self._replace(margins=self.margins[indices])


def minimize_resampled(
    design: BatchDesign, weights: Array, start_margins: Array
) -> tuple[Array, Array]:
    """Return each problem's change from the parameters of `start_margins`, and if it converged.

    A separated problem gives its last iterate, in which the separated rows are saturated. One whose
    first Hessian is singular gives NaN. Each problem's `weights` sum to 1. Either array may have a
    single row, which then applies to all problems.
    """
    scales = 1 / (np.abs(start_margins) / SATURATED_MARGIN).clip(min=1)
    weights, margins, scales = np.broadcast_arrays(weights, start_margins, scales)
    margins, active = margins.copy(), np.arange(len(weights))
    totals = np.zeros_like(design.multiply_transposed(weights))
    results, has_converged = np.full_like(totals, np.nan), np.zeros(len(weights), bool)
    drifts = np.full(len(weights), np.inf)
    for _ in range(MAX_STEPS):
        errors = np.exp(margins)
        errors += 1
        np.reciprocal(errors, out=errors)
        residuals = weights * errors
        if drifts.max() > MAX_STALE_CHANGE:
            curvatures = np.subtract(1, errors, out=errors)
            curvatures *= residuals
            inverses, drifts = _invert_hessians(design.compute_hessians(curvatures)), 0 * active
        steps = np.matvec(inverses, design.multiply_transposed(residuals))
        changes = design.multiply(steps)
        relative_changes = np.multiply(changes, scales, out=residuals)
        sizes = np.abs(relative_changes, out=relative_changes).max(1)
        for index in np.flatnonzero(sizes > MAX_SAFE_CHANGE):
            length = _search_step_length(margins[index], changes[index], weights[index])
            steps[index] *= length
            changes[index] *= length
        margins += changes
        totals, drifts = totals + steps, drifts + sizes
        is_finite, is_converged = np.isfinite(steps).all(1), sizes * drifts < MARGIN_TOLERANCE
        results[active[is_finite]], has_converged[active] = totals[is_finite], is_converged
        if not (is_active := is_finite & ~is_converged).all():
            if not len(kept := np.flatnonzero(is_active)):
                break
            design = design.select_problems(kept)
            active, weights, margins, scales, totals, inverses, drifts = (
                x[kept] for x in (active, weights, margins, scales, totals, inverses, drifts)
            )
    return results, has_converged


def _invert_hessians(hessians: Array) -> Array:
    """Return the inverses, with NaN for a singular matrix."""
    diagonals = np.einsum("bii->bi", hessians)
    diagonals += RIDGE * diagonals.clip(min=1)
    inverses = np.linalg.inv(hessians)
    inverses[~(np.abs(inverses).max((1, 2)) < MAX_INVERSE)] = np.nan
    return inverses


def _search_step_length(margins: Array, changes: Array, weights: Array) -> float:
    """Return the first of 1, 1/2, 1/4, ... that does not raise one problem's loss, or NaN."""

    def compute_loss(values: Array) -> float:
        return float(weights @ (np.log1p(np.exp(-np.abs(values))) - values.clip(max=0)))

    loss = compute_loss(margins)
    lengths = (0.5**count for count in range(MAX_HALVINGS))
    return next((x for x in lengths if compute_loss(margins + x * changes) <= loss), np.nan)
