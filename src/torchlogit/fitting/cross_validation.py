"""Select alpha and the L1 ratio by cross-validation, with one regularization path for each fold."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple, Self

import numpy as np

from torchlogit.backends import fit_context
from torchlogit.common.arrays import Array, get_namespace, or_ones, to_numpy
from torchlogit.common.errors import InputError
from torchlogit.common.progress import show_progress
from torchlogit.data import MAX_VALUE, Dataset
from torchlogit.fitting.alpha_grid import AlphaGrid, build_alpha_grid
from torchlogit.fitting.diagnostics import Diagnostic
from torchlogit.fitting.path import normalize_alphas, validate_fit_memory, validate_in_memory
from torchlogit.fitting.problem import (
    DEFAULT_OPTIONS,
    Coefficients,
    FitOptions,
    convert_results,
    explain_arithmetic_errors,
    prepare_problem,
)
from torchlogit.losses import Loss, ParameterLayout, create_log_loss
from torchlogit.objective import Problem
from torchlogit.penalties import ElasticNet
from torchlogit.solvers import Solution
from torchlogit.solvers.paths import FoldPathSolver

_MIN_SCORE_GAIN = 1e-6  # A smaller gain in a mean score is within the fits' default tolerance.
_TIE_TOLERANCE = 1e-12  # Relative. Mean scores this close differ only by rounding.
_WORST_LOG_LOSS = 1e300  # Replaces NaN and infinity, so that such a fit can still be ranked.
_LOGIT_CHUNK_SIZE = 2**21  # Held-out logits of all alphas are computed 16 MB at a time.


class Fold(NamedTuple):
    """One split of the rows."""

    train_counts: Array
    """How many times each row of the dataset occurs among the training rows."""
    test_rows: Array

    @classmethod
    def from_rows(cls, train_rows: Array, test_rows: Array, row_count: int) -> Self:
        counts = np.bincount(train_rows, minlength=row_count)
        if counts.max() <= np.iinfo(np.uint8).max:  # There may be as many folds as rows.
            counts = counts.astype(np.uint8)
        return cls(counts, np.sort(test_rows))


def build_stratified_folds(class_indices: Array, fold_count: int) -> list[Fold]:
    """Return the folds of scikit-learn's `StratifiedKFold`, without the cost of its validation.

    Assigning the rows round-robin, class by class in order of first appearance, gives each fold's
    row count per class. Each fold then holds out that many consecutive rows of the class.
    """
    class_rows = [np.flatnonzero(class_indices == k) for k in range(class_indices.max() + 1)]
    fold_of_row, start = np.empty(len(class_indices), np.int32), 0
    for rows in sorted(class_rows, key=lambda rows: rows[0]):
        fold_of_row[rows] = np.sort(np.arange(start, start + len(rows)) % fold_count)
        start += len(rows)
    return [
        Fold((fold_of_row != fold).view(np.uint8), np.flatnonzero(fold_of_row == fold))
        for fold in range(fold_count)
    ]


class Scorer(NamedTuple):
    """A score to maximize, in place of the negative log loss."""

    compute_scores: Callable[[Coefficients, Array], Array]
    """Returns the score of each model of a stack on the given held-out rows."""
    weights: Array | None
    """The row weights of `compute_scores`. The log loss, which breaks ties, uses them too."""


class GridResults(NamedTuple):
    """The fits of all folds. Each array but `alphas` has shape (folds, L1 ratios, alphas, ...)."""

    alphas: Array
    scores: Array
    log_losses: Array
    iterations: Array
    coefs_paths: Array
    """The last two axes are (outputs, columns): coefficients, extra parameters and intercept."""

    def select_penalty(self, rule: str) -> tuple[int, int]:
        """Return the indices of the L1 ratio and the alpha that `rule` selects."""
        return select_penalty(self.scores, self.log_losses, self.alphas, rule)

    def find_improving_end(self, ratio_index: int, best_index: int) -> int | None:
        """Return 0 if an alpha above the grid may be better, -1 if one below may, or else None."""
        if len(self.alphas) < 2:
            return None
        means = np.array([self.scores, -self.log_losses])[:, :, ratio_index].mean(1)
        if best_index == 0 and (means[:, 0] - means[:, 1]).max() > _MIN_SCORE_GAIN:
            return 0
        # A falling log loss counts even if the last alpha is not the best, because a direction of
        # low variance affects the fit only at small alphas.
        score_gain, loss_gain = means[:, -1] - means[:, -2]
        is_last_best = best_index == len(self.alphas) - 1
        if loss_gain > _MIN_SCORE_GAIN or (is_last_best and score_gain > _MIN_SCORE_GAIN):
            return -1
        return None

    def slice_alphas(self, start: int, stop: int) -> Self:
        arrays = (np.ascontiguousarray(array[:, :, start:stop]) for array in self[1:])
        return type(self)(self.alphas[start:stop], *arrays)

    def concatenate_alphas(self, later: Self) -> Self:
        alphas, *pairs = zip(self, later, strict=True)
        return type(self)(np.concatenate(alphas), *(np.concatenate(pair, 2) for pair in pairs))


class CrossValidationResult(NamedTuple):
    """The scores of the grid, the selected penalty, and the model with that penalty."""

    grid: GridResults
    ratio_index: int
    alpha_index: int
    coefficients: Coefficients
    solution: Solution | None
    """None without a refit."""
    diagnostics: tuple[Diagnostic, ...]


def cross_validate(
    dataset: Dataset,
    penalty: ElasticNet,
    folds: Sequence[Fold],
    alphas: int | Array,
    l1_ratios: Sequence[float],
    options: FitOptions = DEFAULT_OPTIONS,
    *,
    scorer: Scorer | None = None,
    rule: str = "best",
    refit: bool = True,
    fold_context: Callable[[], AbstractContextManager[object]] = nullcontext,
) -> CrossValidationResult:
    """Score `penalty` with each of `alphas` and `l1_ratios` on every fold, and select by `rule`.

    `alphas` holds values, or is the size of a grid that adapts to the data. With `refit`, the model
    is fitted to all rows, and otherwise it is the mean of the folds' models. Each fold's path runs
    inside `fold_context()`. `rule` is "best" or "1se": see `select_penalty`. The rows must be in
    memory.
    """
    validate_in_memory(dataset)
    _validate_folds(dataset, folds)
    search = _GridSearch(dataset, penalty, folds, l1_ratios, options, scorer, fold_context)
    with fit_context(), explain_arithmetic_errors(dataset):
        if isinstance(alphas, int):
            grid = search.search_grid(build_alpha_grid(alphas, dataset, l1_ratios, penalty.factors))
        else:
            grid = search.evaluate_alphas(alphas)
        ratio_index, alpha_index = grid.select_penalty(rule)
        solution: Solution | None = None
        if refit:
            model, solution = search.refit_model(ratio_index, float(grid.alphas[alpha_index]))
        else:
            mean = grid.coefs_paths[:, ratio_index, alpha_index].mean(0)
            linear, extra = search.layout.split(mean)
            model = Coefficients(linear[:, :-1].copy(), linear[:, -1].copy(), extra)
    diagnostics = tuple(search.diagnostics)
    return CrossValidationResult(grid, ratio_index, alpha_index, model, solution, diagnostics)


def _validate_folds(dataset: Dataset, folds: Sequence[Fold]) -> None:
    for index, (counts, _) in enumerate(folds):
        weights = counts if dataset.weights is None else counts * dataset.weights
        totals = np.bincount(dataset.class_indices, weights, len(dataset.classes))
        if (is_absent := (totals == 0) & (dataset.class_totals > 0)).any():
            raise InputError(
                f"Class {dataset.classes.tolist()[is_absent.argmax()]!r} is absent from the "
                f"training rows of fold {index}, so that fold cannot predict it. Use stratified "
                "folds, or merge or drop the class."
            )


def select_penalty(scores: Array, log_losses: Array, alphas: Array, rule: str) -> tuple[int, int]:
    """Return the indices of the L1 ratio and the alpha, from arrays (folds, L1 ratios, alphas).

    The rule "best" takes the highest mean score. The log loss breaks ties, since with rare events
    the null model is as accurate as any. The rule "1se" then takes the largest alpha whose score is
    within one standard error of that (Breiman et al., 1984).
    """
    means = scores.mean(0)
    is_tied = means >= means.max() - _TIE_TOLERANCE * abs(means.max())
    losses = np.nan_to_num(log_losses.mean(0), nan=_WORST_LOG_LOSS, posinf=_WORST_LOG_LOSS)
    ratio, best = np.unravel_index(np.where(is_tied, losses, np.inf).argmin(), means.shape)
    if rule == "1se":
        is_near = means[ratio] >= means[ratio, best] - compute_standard_errors(scores)[ratio, best]
        if is_near[alphas.argmax()]:  # Even the largest alpha is near, so test the log loss too.
            loss_error = compute_standard_errors(log_losses)[ratio, best]
            is_near &= losses[ratio] <= losses[ratio, best] + loss_error
        is_near[best] = True
        best = np.where(is_near, alphas, -1).argmax()
    return int(ratio), int(best)


def compute_standard_errors(scores: Array) -> Array:
    """Return the standard error of the mean over the folds, which are the first axis."""
    return scores.std(0) / np.sqrt(max(len(scores) - 1, 1))


@dataclass
class _GridSearch:
    """Fits and scores the folds, and keeps their solvers so that the refit has a warm start."""

    dataset: Dataset
    penalty: ElasticNet
    folds: Sequence[Fold]
    l1_ratios: Sequence[float]
    options: FitOptions
    scorer: Scorer | None
    fold_context: Callable[[], AbstractContextManager[object]]
    diagnostics: list[Diagnostic] = field(default_factory=list)
    _paths: dict[tuple[int, float], tuple[Problem, FoldPathSolver, int]] = field(
        default_factory=dict
    )
    """Maps an L1 ratio's index and an alpha to (problem, solver, index in the path)."""

    @cached_property
    def loss(self) -> Loss:
        """The loss over the classes that the fitted models include."""
        if self.options.loss is None:
            return create_log_loss(len(self.dataset.classes))
        return self.options.loss(int(np.count_nonzero(self.dataset.class_totals)))

    @cached_property
    def layout(self) -> ParameterLayout:
        """The layout of a model in `GridResults.coefs_paths`."""
        return self.loss.create_layout(self.dataset.matrix.feature_count, True)

    def search_grid(self, grid: AlphaGrid) -> GridResults:
        """Extend the grid while an end's score improves. Keep `count` alphas around the best."""
        indices, target = range(grid.count), grid.get_initial_indices()
        results = self.evaluate_alphas(grid.get_alphas(indices))
        while True:
            # At most `count` alphas at a time, since one path has one scaling of the columns.
            while indices.start > target.start:
                added = range(max(target.start, indices.start - grid.count), indices.start)
                results = self.evaluate_alphas(grid.get_alphas(added)).concatenate_alphas(results)
                indices = range(added.start, indices.stop)
            while indices.stop < target.stop:
                added = range(indices.stop, min(target.stop, indices.stop + grid.count))
                results = results.concatenate_alphas(self.evaluate_alphas(grid.get_alphas(added)))
                indices = range(indices.start, added.stop)
            ratio_index, best_index = results.select_penalty("best")
            if (end := results.find_improving_end(ratio_index, best_index)) is not None:
                target = grid.extend_indices(indices, upward=end == 0)
            if target == indices:
                window = grid.select_window(indices, indices[best_index])
                return results.slice_alphas(
                    window.start - indices.start, window.stop - indices.start
                )

    def evaluate_alphas(self, alphas: Array) -> GridResults:
        """Fit and score one path over `alphas` for each fold and L1 ratio."""
        dataset, options = self.dataset, self.options
        shape = len(self.folds), len(self.l1_ratios), len(alphas)
        fit_count = len(self.folds) * (len(self._paths) + len(self.l1_ratios) * len(alphas))
        validate_fit_memory(fit_count, len(dataset.classes), dataset.matrix.feature_count)
        scores, losses, iterations = np.empty(shape), np.empty(shape), np.empty(shape, np.int32)
        coefs = np.empty((*shape, self.layout.output_count, self.layout.column_count))
        max_alpha, alpha_ratios, path_indices = normalize_alphas(alphas)
        step_count = len(self.folds) * len(self.l1_ratios) * len(alpha_ratios)
        with show_progress(step_count, options.verbose) as advance:
            for ratio_index, l1_ratio in enumerate(self.l1_ratios):
                penalty = replace(self.penalty, alpha=max_alpha, l1_ratio=l1_ratio)
                problem = prepare_problem(dataset, penalty, options)
                solver = FoldPathSolver(
                    problem, alpha_ratios, options.tol, options.max_iter, len(self.folds)
                )
                for alpha, path_index in zip(alphas.tolist(), path_indices, strict=True):
                    self._paths[ratio_index, alpha] = problem, solver, path_index
                for fold_index, fold in enumerate(self.folds):
                    with self.fold_context():
                        on_solved = partial(advance, f"fold {fold_index}")
                        results = solver.solve_fold(fold.train_counts, on_solved)
                        models, solutions, diagnostics = convert_results(
                            dataset, problem, [results[index] for index in path_indices], options
                        )
                        self.diagnostics += diagnostics
                        at = fold_index, ratio_index
                        scores[at], losses[at] = self._score_fold(models, fold_index)
                        linear = np.concatenate([models.coef, models.intercept[..., None]], -1)
                        coefs[at] = self.layout.join(linear, models.extra_parameters)
                        iterations[at] = [solution.iterations for solution in solutions]
        return GridResults(alphas, scores, losses, iterations, coefs)

    def refit_model(self, ratio_index: int, alpha: float) -> tuple[Coefficients, Solution]:
        """Fit all rows, at an alpha that has been evaluated."""
        problem, solver, path_index = self._paths[ratio_index, alpha]
        models, [solution], diagnostics = convert_results(
            self.dataset, problem, [solver.refit(path_index)], self.options
        )
        self.diagnostics += diagnostics
        return models.select(0), solution

    def _score_fold(self, models: Coefficients, fold_index: int) -> tuple[Array, Array]:
        """Return the score and the log loss of each model on the fold's held-out rows."""
        rows = self.folds[fold_index].test_rows
        row_weights = self.scorer.weights if self.scorer else self.dataset.weights
        weights = or_ones(None if row_weights is None else row_weights[rows], len(rows))
        if not (has_weight := weights > 0).any():
            raise InputError(f"Fold {fold_index} holds out no row with any weight.")
        losses = _compute_log_losses(
            self.dataset, self.loss, models, rows[has_weight], weights[has_weight]
        )
        scores = self.scorer.compute_scores(models, rows) if self.scorer else -losses
        if not np.isfinite(scores).all():
            self.dataset.validate_values(MAX_VALUE)
            raise InputError(
                f"The score of fold {fold_index} is not finite, so no alpha can be selected. Its "
                "held-out rows may lack a class that the scorer needs, or hold one without weight."
            )
        return scores, losses


def _compute_log_losses(
    dataset: Dataset, loss: Loss, models: Coefficients, rows: Array, weights: Array
) -> Array:
    """Return each stacked model's weighted mean log loss on `rows`, which may repeat."""
    model_count, output_count, _ = models.coef.shape
    coef = dataset.to_device(models.coef.reshape(model_count * output_count, -1))
    intercept = dataset.to_device(models.intercept[..., None])
    extra = None if models.extra_parameters is None else dataset.to_device(models.extra_parameters)
    class_indices = np.arange(len(dataset.classes))
    if loss.class_count < len(class_indices):  # The models omit the classes without weight.
        class_indices = np.cumsum(dataset.class_totals > 0) - 1
    rows, inverse = np.unique(rows, return_inverse=True)  # `select_rows` takes each row once.
    fractions = np.bincount(inverse, weights / weights.sum())
    losses, step = np.zeros(model_count), _LOGIT_CHUNK_SIZE // len(coef) + 1
    for start in range(0, len(rows), step):
        chunk = rows[start : start + step]
        products = dataset.matrix.select_rows(dataset.to_device(chunk)).matmul(coef)
        logits = products.T.reshape(model_count, output_count, -1) + intercept
        if dataset.offsets is not None:
            logits += dataset.to_device(dataset.offsets[:, chunk])
        labels = dataset.to_device(class_indices[dataset.class_indices[chunk]])
        positions = dataset.to_device(np.arange(len(chunk)))
        if extra is None:
            log_probabilities = loss.predict_log_probabilities(logits)
        else:  # A loss takes the extra parameters of one model at a time.
            predictions = map(loss.predict_log_probabilities, logits, extra, strict=True)
            log_probabilities = get_namespace(logits).stack(list(predictions))
        log_likelihoods = log_probabilities[:, labels, positions]
        losses -= to_numpy(log_likelihoods @ dataset.to_device(fractions[start : start + step]))
    return losses
