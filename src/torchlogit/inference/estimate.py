"""The maximum likelihood or Firth estimate, refined to full precision, and its fitted values.

Vectors and matrices are in the parameters of the problem's `Reparameterization`, except for `coef`
and the masks over it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Self

import numpy as np
from scipy.special import softmax
lazy from scipy.linalg import null_space

from torchlogit.common.arrays import Array
from torchlogit.common.errors import InputError
from torchlogit.fitting import Coefficients
from torchlogit.fitting.unpenalized import (
    Reparameterization,
    Separation,
    UnpenalizedProblem,
    compute_pseudoinverse,
    minimize_objective,
)
from torchlogit.fitting.unpenalized.objectives import TiledLogLoss

ELEMENT_CHUNK_SIZE = 2**20  # Limits the temporary arrays that hold a matrix for each row.
# A fitted model is accepted up to this squared Newton decrement for each parameter, which is an
# error of 0.01 standard errors. A model counts as having at least `MIN_COUNTED_PARAMETERS`.
MAX_DECREMENT_PER_PARAMETER = 1e-4
MIN_COUNTED_PARAMETERS = 100
MAX_REFINEMENT_STEPS = 4  # From a fitted model, Newton's method needs one or two.
ESTIMABILITY_TOLERANCE = (
    1e-7  # The largest component of a unit gradient in undetermined directions.
)
MAX_EXACT_INFORMATION_ELEMENTS = 2**20  # Rows times parameters that take about 10 ms.
MIN_DETERMINANT = 1e-10  # Where det(1 - leverage) is smaller, the leverage counts as 1.


@dataclass(frozen=True)
class Estimate:
    """The minimizer of `problem.objective`, with the objective's value and Hessian there.

    Under separation it is the limit of the fit to the rows that are not separated.
    """

    problem: UnpenalizedProblem
    parameters: Array
    value: float
    hessian: Array
    separation: Separation | None = None
    basis: Array | None = None
    """Under separation, an orthonormal basis of the directions that the data determine."""

    has_bounded_domain: ClassVar[bool] = False
    """Whether the objective can be infinite near the estimate, as where thresholds would cross."""

    @classmethod
    def refine(
        cls, problem: UnpenalizedProblem, start: Array, separation: Separation | None
    ) -> Self:
        """Return the estimate that Newton's method reaches from the parameters `start`."""
        if separation is None:
            result = minimize_objective(problem.objective, start)
            return cls(problem, result.parameters, result.value, result.hessian)
        basis = null_space(separation.undetermined_directions.T)
        result = minimize_objective(problem.objective, start, basis)
        [hessian] = problem.objective.evaluate(result.parameters[None]).hessians
        return cls(problem, result.parameters, result.value, hessian, separation, basis)

    @classmethod
    def from_coefficients(cls, problem: UnpenalizedProblem, coefficients: Coefficients) -> Self:
        """Refine a model that was fitted elsewhere. Raise `InputError` if it is not optimal."""
        start = problem.reparameterization.to_parameters(coefficients)
        result = minimize_objective(problem.objective, start, max_iter=MAX_REFINEMENT_STEPS)
        max_decrement = MAX_DECREMENT_PER_PARAMETER * max(len(start), MIN_COUNTED_PARAMETERS)
        if not result.first_decrement <= max_decrement * problem.objective.weight_scale:
            raise InputError(
                "The model is not at the optimum for these data, weights and offset, so p-values "
                "would be wrong. Pass the ones that it was fitted to, or fit it to these with the "
                "default tol and max_iter."
            )
        if not problem.firth and problem.has_flat_direction(result.hessian):
            # More steps drive any separated rows to the large margins that identify them.
            parameters = minimize_objective(problem.objective, result.parameters).parameters
            return cls.refine(problem, parameters, problem.find_separation(parameters))
        if len(result.history) > MAX_REFINEMENT_STEPS:
            return cls.refine(problem, result.parameters, None)
        return cls(problem, result.parameters, result.value, result.hessian)

    @property
    def reparameterization(self) -> Reparameterization:
        return self.problem.reparameterization

    @cached_property
    def _loss_and_information(self) -> tuple[float, Array]:
        if not self.problem.firth:
            return self.value, self._compute_information()
        [loss], _, [information] = self.problem.log_loss.evaluate(self.parameters[None])
        return float(loss), information

    def _compute_information(self) -> Array:
        """Return X'WX in float64 at `parameters` if that is cheap, and otherwise `hessian`.

        `hessian` precedes the last Newton step and can have float32 curvatures, which together
        change the seventh digit of a standard error.
        """
        problem, outputs = self.problem, range(1, self.problem.class_count)
        if isinstance(problem.log_loss, TiledLogLoss):  # Its kernel is float64 throughout.
            return problem.log_loss.evaluate(self.parameters[None]).hessians[0]
        row_count = sum(problem.communicator.all_gather(len(problem.weights)))
        if row_count * len(self.parameters) > MAX_EXACT_INFORMATION_ELEMENTS:
            return self.hessian
        probabilities, design = self.probabilities.T, problem.design

        def compute_block(first: int, second: int) -> Array:
            # The sum of the other probabilities has no cancellation, unlike 1 - p.
            others = (
                np.delete(probabilities, first, 0).sum(0)
                if first == second
                else -probabilities[second]
            )
            return design.T * (problem.weights * probabilities[first] * others) @ design

        blocks = [np.hstack([compute_block(a, b) for b in outputs]) for a in outputs]
        return problem.communicator.all_reduce_sum(np.vstack(blocks))

    @property
    def log_likelihood(self) -> float:
        """The log likelihood, without Firth's penalty."""
        return -(self._loss_and_information[0] if self.problem.firth else self.value)

    @cached_property
    def inverse_information(self) -> Array:
        """The inverse of the Fisher information X'WX, which is the model-based covariance."""
        return compute_pseudoinverse(self._loss_and_information[1], self.basis)

    @cached_property
    def inverse_hessian(self) -> Array:
        """The pseudoinverse of `hessian` over all directions, including those of a separation."""
        return compute_pseudoinverse(self.hessian)

    @cached_property
    def is_separated(self) -> Array:
        """Marks the coefficients that separation leaves without a finite estimate."""
        if self.separation is None:
            return np.zeros(len(self.reparameterization.coefficient_map), bool)
        return self.separation.is_undetermined

    @cached_property
    def is_estimated(self) -> Array:
        """Marks the coefficients that are neither aliased nor separated."""
        return self.reparameterization.coefficient_map.any(1) & ~self.is_separated

    @cached_property
    def coef(self) -> Array:
        """The coefficients, class by class, with NaN or infinity where there is no estimate."""
        coef = self.reparameterization.coefficient_map @ self.parameters
        coef[~self.is_estimated] = np.nan
        if self.separation:
            is_infinite = self.separation.direction != 0
            coef[is_infinite] = self.separation.direction[is_infinite] * np.inf
        return coef

    def is_determined(self, gradients: Array) -> Array:
        """Return whether each function with these `gradients` is unaffected by separation."""
        return is_determined(gradients, self.separation)

    def are_logits_determined(self, design: Array) -> Array:
        """Return whether all logits of each row of `design` are unaffected by separation."""
        indicators = np.eye(self.problem.class_count - 1)
        return np.all([self.is_determined(np.kron(row, design)) for row in indicators], 0)

    @cached_property
    def logits(self) -> Array:
        """The fitted logits, with shape (rows, classes)."""
        problem = self.problem
        return self.reparameterization.compute_logits(
            self.parameters, problem.design, problem.offsets
        )

    @cached_property
    def probabilities(self) -> Array:
        """The fitted probabilities, with shape (rows, classes)."""
        return softmax(self.logits, 1)

    @cached_property
    def residuals(self) -> Array:
        """The class indicators minus their probabilities, with shape (rows, classes - 1)."""
        later_classes = np.arange(1, self.problem.class_count)
        indicators = self.problem.dataset.class_indices[:, None] == later_classes
        return indicators - self.probabilities[:, 1:]

    def compute_outcome_covariances(self, rows: slice) -> Array:
        """Return diag(p) - pp' for each row, with shape (rows, classes - 1, classes - 1)."""
        probabilities = self.probabilities[rows, 1:]
        return probabilities[:, :, None] * (np.eye(probabilities.shape[1]) - probabilities[:, None])

    def compute_logit_covariances(self, rows: slice) -> Array:
        """Return the model-based covariance of each row's classes - 1 non-reference logits."""
        return compute_logit_covariances(self.problem.design[rows], self.inverse_information)

    def iter_row_blocks(self, row_count: int) -> Iterator[slice]:
        """Yield at least one slice of rows, sized for temporaries of `ELEMENT_CHUNK_SIZE`."""
        row_size = max(self.problem.class_count**2, self.problem.term_count)
        size = ELEMENT_CHUNK_SIZE // row_size + 1
        for start in range(0, max(row_count, 1), size):
            yield slice(start, min(start + size, row_count))


def compute_logit_covariances(design: Array, covariance: Array) -> Array:
    """Return x' covariance[a, b] x for each row x of `design` and each pair of classes a, b."""
    column_count = design.shape[1]
    output_count = len(covariance) // column_count
    covariances = np.empty((len(design), output_count, output_count))
    for index, block in enumerate(covariance.reshape(output_count, column_count, -1)):
        products = (design @ block).reshape(-1, output_count, column_count)
        covariances[:, index] = np.vecdot(products, design[:, None])
    return covariances


def compute_deletion_residuals(
    residuals: Array, outcome_covariances: Array, logit_covariances: Array
) -> Array:
    """Return each row's residuals in a fit without it, to first order: r / (1 - leverage).

    The leverage is `outcome_covariances @ logit_covariances`, a (classes - 1, classes - 1) matrix
    for each row. The result is NaN where the leverage is 1.
    """
    complements = np.eye(residuals.shape[1]) - outcome_covariances @ logit_covariances
    complements[np.abs(np.linalg.det(complements)) < MIN_DETERMINANT] = np.nan
    return np.linalg.solve(complements, residuals[..., None])[..., 0]


def is_determined(gradients: Array, separation: Separation | None) -> Array:
    """Return whether each of `gradients` is orthogonal to the directions of any `separation`."""
    if separation is None:
        return np.ones(gradients.shape[:-1], bool)
    directions = np.linalg.qr(separation.undetermined_directions).Q
    undetermined = np.linalg.norm(gradients @ directions, axis=-1)
    return undetermined <= ESTIMABILITY_TOLERANCE * np.linalg.norm(gradients, axis=-1)
