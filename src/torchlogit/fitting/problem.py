"""Convert a `Dataset` to a standardized `Problem`, solve it, and unstandardize the solution."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from torchlogit.common.arrays import Array, DeviceArray, get_namespace, take_columns, to_numpy
from torchlogit.common.errors import InputError
from torchlogit.data import MAX_VALUE, Dataset
from torchlogit.fitting.diagnostics import Diagnostic, diagnose_convergence
from torchlogit.losses import Loss
from torchlogit.matrices import Scaling, from_user_units
from torchlogit.objective import ChunkStream, Problem, RawBatch, build_problem
from torchlogit.penalties import Penalty
from torchlogit.solvers import (
    DEFAULT_MAX_ITER,
    DEFAULT_TOL,
    Solution,
    SolverResult,
    scatter_columns,
    scatter_result,
    solve,
)


@dataclass(frozen=True)
class Coefficients:
    """A linear model in the units of the input, or a stack of them along a first axis."""

    coef: Array
    """The shape is (outputs, features). The log loss of two classes has one output."""
    intercept: Array
    extra_parameters: Array | None = None
    """The parameters that belong to the loss, such as the thresholds of an ordinal model."""

    def select(self, index: int) -> Self:
        """Return one model of a stack."""
        extra = None if self.extra_parameters is None else self.extra_parameters[index]
        return type(self)(self.coef[index], self.intercept[index], extra)


@dataclass(frozen=True)
class FitOptions:
    """The settings of a fit, other than its penalty."""

    fit_intercept: bool = True
    tol: float = DEFAULT_TOL
    max_iter: int = DEFAULT_MAX_ITER
    polish: bool = False
    """Whether to iterate past `tol`, to near float64 precision, as small problems do by default."""
    loss: Callable[[int], Loss] | None = None
    """Creates the loss, given the number of classes that have weight. None means the log loss."""
    verbose: bool = False
    """Whether to report progress on standard error."""


DEFAULT_OPTIONS = FitOptions()


class FitResult(NamedTuple):
    """A fitted model, the solver's report, and the problems of which to warn."""

    coefficients: Coefficients
    solution: Solution
    diagnostics: tuple[Diagnostic, ...]


type Observer = Callable[[Coefficients], bool]
"""Receives the model at the start and after each iteration, and returns True to stop the fit."""


def fit_penalized(
    dataset: Dataset,
    penalty: Penalty,
    options: FitOptions,
    start: Coefficients | None = None,
    observer: Observer | None = None,
) -> FitResult:
    """Minimize the loss plus `penalty`, without checking that a finite, unique minimizer exists."""
    problem = prepare_problem(dataset, penalty, options)
    result = solve_problem(dataset, problem, options, start, observer=observer)
    [solution], diagnostics = diagnose_convergence([result], problem, dataset.feature_names)
    return FitResult(
        to_coefficients(dataset, problem, result.parameters, options), solution, diagnostics
    )


def prepare_problem(
    dataset: Dataset, penalty: Penalty, options: FitOptions, scaling: Scaling | None = None
) -> Problem:
    """Return the standardized problem, without the classes whose total weight is 0."""
    dataset.validate_for_solver()

    def read_batches() -> Iterator[RawBatch]:
        batches = (_to_batch(chunk).drop_zero_weight_rows()[0] for chunk in dataset.iter_chunks())
        return (batch for batch in batches if len(batch.labels))

    class_totals = [total for total in dataset.class_totals.tolist() if total > 0]
    return build_problem(
        _to_batch(dataset),
        class_totals,
        penalty,
        options.fit_intercept,
        loss=options.loss(len(class_totals)) if options.loss else None,
        scaling=scaling,
        stream=dataset.stream and ChunkStream(read_batches, dataset.stream.positive_weight_count),
        communicator=dataset.communicator,
    )


def _to_batch(dataset: Dataset) -> RawBatch:
    """Move the row arrays to the matrix's device, and drop the classes that have no weight."""
    labels, offsets = dataset.labels, dataset.offsets
    if not dataset.class_totals.all():
        has_weight = dataset.class_totals > 0
        labels = (has_weight.cumsum(dtype=np.int32) - 1)[dataset.class_indices]
        if offsets is not None and len(offsets) > 1:
            offsets = offsets[has_weight]
            # Two remaining classes have one logit, whose offset is the difference of theirs.
            offsets = np.diff(offsets, axis=0) if len(offsets) == 2 else offsets
    return RawBatch(
        dataset.matrix,
        dataset.to_device(labels),
        None if dataset.weights is None else dataset.to_device(dataset.weights),
        None if offsets is None else dataset.to_device(offsets),
    )


def solve_problem(
    dataset: Dataset,
    problem: Problem,
    options: FitOptions,
    start: Coefficients | None = None,
    *,
    columns: DeviceArray | None = None,
    observer: Observer | None = None,
) -> SolverResult:
    """Run the solver. With `columns`, the coefficients of all other columns stay at 0."""
    parameters, reduced = to_parameters(dataset, problem, start), problem
    column_count = problem.objective.shape.column_count
    if columns is not None:
        reduced = problem.select_columns(columns)
        parameters = None if parameters is None else take_columns(parameters, columns)

    def notify_observer(iteration: int, objective: float, iterate: DeviceArray) -> bool:
        if columns is not None:
            iterate = scatter_columns(iterate, columns, column_count)
        return observer is not None and observer(
            to_coefficients(dataset, problem, iterate, options)
        )

    is_verbose = options.verbose and dataset.communicator.rank == 0
    with explain_arithmetic_errors(dataset):
        result = solve(
            reduced,
            parameters,
            tol=options.tol,
            max_iter=options.max_iter,
            polish=options.polish,
            progress=_print_progress if is_verbose else None,
            callback=notify_observer if observer else None,
        )
    return result if columns is None else scatter_result(result, columns, column_count)


def _print_progress(iteration: int, objective: float) -> None:
    print(f"iteration {iteration:3}  objective {objective:.12g}", file=sys.stderr)


@contextmanager
def explain_arithmetic_errors(dataset: Dataset) -> Iterator[None]:
    """Replace a solver's `FloatingPointError` by an `InputError` that locates the invalid value."""
    try:
        yield
    except FloatingPointError:
        dataset.validate_values(MAX_VALUE)
        raise InputError(
            "X, the weights or the offset span more orders of magnitude than float64 holds."
        ) from None


def convert_results(
    dataset: Dataset, problem: Problem, results: Sequence[SolverResult], options: FitOptions
) -> tuple[Coefficients, list[Solution], tuple[Diagnostic, ...]]:
    """Return the stacked models, their solutions, and the diagnostic of the first that failed."""
    solutions, diagnostics = diagnose_convergence(results, problem, dataset.feature_names)
    xp = get_namespace(results[0].parameters)
    parameters = xp.stack([result.parameters for result in results])
    return to_coefficients(dataset, problem, parameters, options), solutions, diagnostics


def to_parameters(
    dataset: Dataset, problem: Problem, model: Coefficients | None
) -> DeviceArray | None:
    """Return `model` in the solver's variables, or None if it is None or a class has no weight."""
    if model is None or not dataset.class_totals.all():
        return None
    coef, intercept = dataset.to_device(model.coef), dataset.to_device(model.intercept)
    extra = None if model.extra_parameters is None else dataset.to_device(model.extra_parameters)
    layout = problem.objective.shape.layout
    return layout.join(from_user_units(coef, intercept, problem.scaling), extra)


def to_coefficients(
    dataset: Dataset,
    problem: Problem,
    parameters: DeviceArray,
    options: FitOptions = DEFAULT_OPTIONS,
) -> Coefficients:
    """Convert the solver's parameters, or a stack of them, to the units of the input.

    The model includes the classes whose total weight is 0, unless `options.loss` is set.
    """
    coef, intercept = map(to_numpy, problem.to_user_units(parameters))
    extra = problem.objective.shape.layout.split(parameters)[1]
    # The copies keep the model from sharing memory with the solver's arrays.
    model = Coefficients(
        coef.copy(), intercept.copy(), None if extra is None else to_numpy(extra).copy()
    )
    if dataset.class_totals.all() or options.loss is not None:
        return model
    is_bounded = problem.objective.nonsmooth is not None and problem.objective.nonsmooth.is_bounded
    return _insert_absent_classes(model, dataset.class_totals > 0, is_bounded)


def _insert_absent_classes(
    model: Coefficients, has_weight: Array, is_bounded: bool
) -> Coefficients:
    """Return a multinomial model in which the classes without weight have probability 0."""
    coef, intercept = model.coef, model.intercept
    if coef.shape[-2] == 1:
        # Split the binary coefficients w into (-w/2, w/2), or into (0, w) if bounds apply to w.
        coef = coef * np.array([[0.0], [1.0]] if is_bounded else [[-0.5], [0.5]])
        intercept = intercept * [-0.5, 0.5]
    shape = *coef.shape[:-2], len(has_weight)
    full = Coefficients(np.zeros((*shape, coef.shape[-1])), np.full(shape, -np.inf))
    full.coef[..., has_weight, :], full.intercept[..., has_weight] = coef, intercept
    return full
