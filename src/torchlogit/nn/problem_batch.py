"""Fit a batch of L2-penalized problems, and solve linear systems with their Hessians.

Small dense problems go to the batched Newton solver together. Larger ones, and any that it cannot
solve, go to `fit_model` one at a time. Coefficients are float64, and have the shape
(problems, outputs, features + 1), with the intercept last.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchlogit.backends import fit_context
from torchlogit.backends.cpu import RowRanges, get_thread_count, split_rows
from torchlogit.common.arrays import to_device, to_device_of
from torchlogit.common.errors import InputError
from torchlogit.data import Dataset, read_features
from torchlogit.fitting import (
    Diagnostic,
    FitOptions,
    fit_model,
    issue_warnings,
    prepare_problem,
)
from torchlogit.losses import create_log_loss
from torchlogit.matrices import from_user_units, standardize_gradient, to_user_units
from torchlogit.objective.batch import BatchedRidgeObjective
from torchlogit.penalties import ElasticNet
from torchlogit.solvers.batched_newton import minimize_batch, solve_batch_hessians
from torchlogit.solvers.sensitivity import solve_hessian

# The batched solver's relative errors in the coefficients, and in the solution of a Hessian system.
_FLOAT64_FIT_ERROR, _LOW_PRECISION_FIT_ERROR = 1e-10, 1e-7
_FLOAT64_HESSIAN_ERROR, _LOW_PRECISION_HESSIAN_ERROR = 1e-7, 1e-5
# A large problem in low precision may use float32 products, which reach about this error.
_FLOAT32_PRODUCT_ERROR = 1e-3
# The smallest relative excess of the objective that float64 resolves.
_POLISHED_EXCESS = 1e-15


@dataclass(frozen=True)
class BatchingLimits:
    """The sizes that decide which problems are solved together, and in which chunks."""

    max_elements: int
    """A problem with more elements in X is faster in the general solver. A wide X counts as the
    square matrix that replaces it, or as `min_wide_fraction` of itself if that is more."""
    chunk_elements: int
    """About this many elements of X are solved at a time."""
    max_rank: float = math.inf
    """If min(rows, features) exceeds this, the batched solver's Hessian is too expensive."""
    multinomial_factor: int = 1
    """Multiplies `max_elements` for several multinomial problems, which gain most from a batch."""
    min_wide_fraction: float = 1.0
    """Limits the memory of the float64 copy of a wide X."""
    nanoseconds_per_element: float = 0.0
    """The estimated solve time for each element, which determines the number of threads."""


BATCHING_LIMITS = {
    # A chunk stays in the CPU's cache.
    "cpu": BatchingLimits(
        200_000, 2**18, multinomial_factor=2, min_wide_fraction=0.1, nanoseconds_per_element=10
    ),
    # An accelerator needs large operations for full utilization, and one thread launches them.
    "accelerator": BatchingLimits(10_000_000, 2**26, max_rank=300),
}


@dataclass(frozen=True)
class ProblemBatch:
    """Problems with the same numbers of rows, features and classes, none of which lacks a class."""

    X: Tensor
    """(problems, rows, features), or (rows, features) if the problems share it."""
    labels: Tensor
    """(problems, rows)"""
    weights: Tensor
    """(problems, rows)"""
    alpha: Tensor
    """(problems,)"""
    class_count: int
    problem_ids: Tensor | None
    """Each problem's index in the caller's batch, for messages. None if there is no batch."""

    @property
    def is_batchable(self) -> bool:
        """Whether the problems are small and dense enough for the batched solver."""
        (row_count, feature_count), limits = self.X.shape[-2:], self._limits
        rank, max_elements = min(row_count, feature_count), limits.max_elements
        if len(self.labels) > 1 and self.class_count > 2:
            max_elements *= limits.multinomial_factor
        return (
            self.X.layout == torch.strided
            and row_count * max(rank, limits.min_wide_fraction * feature_count) <= max_elements
            and rank <= limits.max_rank
        )

    @property
    def is_float64(self) -> bool:
        return self.X.dtype == torch.float64

    @contextmanager
    def fit_context(self) -> Iterator[None]:
        """Enter the backend's context for a fit, and suspend autocast."""
        device_type = self.X.device.type
        has_autocast = torch.is_autocast_enabled(device_type)  # Cheaper than the context itself.
        precision = torch.autocast(device_type, enabled=False) if has_autocast else nullcontext()
        with fit_context(), precision:
            yield

    def create_dataset(self, index: int) -> Dataset:
        weights = self.weights[index].detach()
        return Dataset.from_class_indices(
            self._get_matrix(index),
            self.labels[index],
            self.class_count,
            None if (weights == 1).all() else weights,
        )

    def compute_logits(self, index: int, coef: Tensor) -> Tensor:
        """Return problem `index`'s logits (1, outputs, rows) for `coef` (1, outputs, columns)."""
        matrix = read_features(self._get_matrix(index)).matrix
        products = to_device_of(matrix.matmul(to_device(coef[0, :, :-1], matrix.device)), coef).T
        return torch.add(products, coef[..., -1:], out=products.new_empty((1, *products.shape)))

    def split_into_chunks(self) -> list[slice]:
        """Return slices of the problems that fit in cache, equally many for each thread."""
        element_count, chunk_elements = self._count_elements(), self._limits.chunk_elements
        chunk_count = math.ceil(element_count / chunk_elements)
        if self.X.is_cpu and element_count > chunk_elements / 4:  # Less is faster on one thread.
            chunk_count += -chunk_count % get_thread_count()
        return _split_range(len(self.labels), chunk_count)

    def split_by_thread(self, length: int) -> list[slice]:
        """Return one slice of range(length) for each thread."""
        return _split_range(length, get_thread_count() if self.X.is_cpu else 1)

    def run_parallel(self, task: Callable[[slice], None], slices: list[slice]) -> None:
        """Call `task` on each of `slices`, on several threads if the batch is large enough."""
        if len(slices) == 1:
            task(slices[0])
            return
        is_inference = torch.is_inference_mode_enabled()

        def run_range(ranges: RowRanges) -> None:
            with torch.inference_mode(is_inference), torch.no_grad():  # Modes are thread-local.
                for index, _ in ranges:
                    task(slices[index])

        work = self._count_elements() * self._limits.nanoseconds_per_element
        split_rows(run_range, len(slices), work, 1)

    def format_prefix(self, index: int) -> str:
        """Return the start of a message about one problem."""
        return "" if self.problem_ids is None else f"Problem {self.problem_ids[index]}: "

    @property
    def _limits(self) -> BatchingLimits:
        return BATCHING_LIMITS["cpu" if self.X.is_cpu else "accelerator"]

    def _count_elements(self) -> int:
        """Return the number of values in every problem's matrix and logits."""
        return self.labels.numel() * (self.X.shape[-1] + self.class_count)

    def _get_matrix(self, index: int) -> Tensor:
        return self.X if self.X.ndim == 2 else self.X[index]


def _split_range(length: int, slice_count: int) -> list[slice]:
    size = math.ceil(length / slice_count)
    return [slice(start, start + size) for start in range(0, length, size)]


class SolvedChunk(NamedTuple):
    """A chunk of the batch with its minimizers, in the batched solver's own variables."""

    problem: BatchedRidgeObjective
    parameters: Tensor


class BatchFit(NamedTuple):
    coef: Tensor
    is_batched: Tensor
    """Whether the batched solver found each problem's coefficients."""
    chunks: dict[slice, SolvedChunk]
    """The input of `solve_chunk_hessians` for each slice of problems, if `keep_chunks` was set."""


def fit_batch(batch: ProblemBatch, keep_chunks: bool) -> BatchFit:
    """Return the minimizer of every problem. A backward pass needs `keep_chunks`."""
    loss = create_log_loss(batch.class_count)
    coef = batch.alpha.new_empty((len(batch.labels), loss.output_count, batch.X.shape[-1] + 1))
    fit = BatchFit(coef, torch.zeros_like(batch.alpha, dtype=torch.bool), {})
    relative_error = _FLOAT64_FIT_ERROR if batch.is_float64 else _LOW_PRECISION_FIT_ERROR

    def fit_chunk(chunk: slice) -> None:
        X = batch.X[None] if batch.X.ndim == 2 else batch.X[chunk]
        weights = batch.weights[chunk].detach()
        problem = BatchedRidgeObjective(loss, X, batch.labels[chunk], weights, batch.alpha[chunk])
        parameters, is_solved = minimize_batch(problem.objective, relative_error)
        coef[chunk], is_exact = problem.to_user_units(parameters)
        fit.is_batched[chunk] = is_solved & is_exact
        if keep_chunks:
            fit.chunks[chunk] = SolvedChunk(problem, parameters)

    if batch.is_batchable:
        batch.run_parallel(fit_chunk, batch.split_into_chunks())
    for index in find_unsolved(fit.is_batched):
        coef[index] = _fit_one_problem(batch, index)
    return fit


def find_unsolved(is_solved: Tensor) -> list[int]:
    return (~is_solved).nonzero()[:, 0].tolist()


def _fit_one_problem(batch: ProblemBatch, index: int) -> Tensor:
    penalty, options = ElasticNet(batch.alpha[index].item()), FitOptions(polish=batch.is_float64)
    with _name_problem_in_errors(batch, index):
        dataset = batch.create_dataset(index)
        model, solution, diagnostics = fit_model(
            dataset, penalty, options, check_estimability=False
        )
    issue_warnings(diagnostics)
    is_polished = solution.optimality <= _POLISHED_EXCESS
    if batch.is_float64 and batch.is_batchable and solution.converged and not is_polished:
        message = (
            f"{batch.format_prefix(index)}Rounding error stopped the fit {solution.optimality:.0e} "
            "(relative) above its minimum, so the weights may have fewer than 8 correct digits. "
            "Check X for outliers, or for columns that are near duplicates."
        )
        issue_warnings([Diagnostic("convergence", message)])
    return torch.from_numpy(np.column_stack([model.coef, model.intercept]))


def solve_chunk_hessians(
    batch: ProblemBatch, chunk: SolvedChunk, vectors: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Solve H @ solution = vector for each problem of `chunk`, in the units of X.

    `vectors` has the shape of the coefficients. Returns the solutions, the logits (problems,
    2 * outputs, rows) of the solutions and then of the minimizers, and whether each converged.
    """
    problem, parameters = chunk
    standardized = problem.standardize_gradient(vectors)
    solutions, is_solved = solve_batch_hessians(
        problem.objective, parameters, standardized, _get_hessian_error(batch)
    )
    logits = problem.objective.compute_logits(torch.cat([solutions, parameters], 1))
    return problem.convert_hessian_solution(solutions, standardized, vectors), logits, is_solved


def solve_one_hessian(batch: ProblemBatch, index: int, coef: Tensor, vector: Tensor) -> Tensor:
    """Solve H @ solution = `vector` for one problem's Hessian at `coef`, in the units of X."""
    dataset = batch.create_dataset(index)
    problem = prepare_problem(dataset, ElasticNet(batch.alpha[index].item()), FitOptions())
    objective, scaling = problem.objective, problem.scaling
    point, gradient = dataset.to_device(coef), dataset.to_device(vector)
    parameters = from_user_units(point[:, :-1], point[:, -1], scaling)
    gradient = standardize_gradient(gradient[:, :-1], gradient[:, -1], scaling)
    with _name_problem_in_errors(batch, index):
        solution = solve_hessian(objective, parameters, gradient, _get_hessian_error(batch))
    weight_and_bias = to_user_units(solution / objective.weight_scale, scaling)
    return torch.column_stack([to_device_of(array, coef) for array in weight_and_bias])


def _get_hessian_error(batch: ProblemBatch) -> float:
    if batch.is_float64:
        return _FLOAT64_HESSIAN_ERROR
    return _LOW_PRECISION_HESSIAN_ERROR if batch.is_batchable else _FLOAT32_PRODUCT_ERROR


@contextmanager
def _name_problem_in_errors(batch: ProblemBatch, index: int) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{batch.format_prefix(index)}{error}") from None
    except FloatingPointError:
        raise InputError(
            f"{batch.format_prefix(index)}The fit is too ill-conditioned to differentiate. Raise "
            "alpha."
        ) from None
