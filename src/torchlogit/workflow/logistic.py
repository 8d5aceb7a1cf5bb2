"""Train a logistic regression on a table: select alpha by cross-validation, and fit with it.

Each fold fits its own encoders, so no statistic of its held-out rows reaches its model.
"""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import numpy as np

from torchlogit.backends.cpu import get_thread_count
from torchlogit.common.arrays import Array, or_ones
from torchlogit.common.errors import InputError
from torchlogit.common.progress import ProgressCallback
from torchlogit.common.warning_filters import share_warning_filters_lock
from torchlogit.fitting import (
    Coefficients,
    FitOptions,
    build_penalty,
    compute_standard_errors,
    fit_model,
    fit_path,
    issue_warnings,
    select_penalty,
)
from torchlogit.fitting.problem import DEFAULT_OPTIONS
from torchlogit.metrics import assign_blocks
from torchlogit.model import Layer, LossCurve, Predictor, Tuning
from torchlogit.tables import TextColumn
from torchlogit.workflow.effects import ContrastErrors
from torchlogit.workflow.settings import FitSettings
from torchlogit.workflow.splitting import FoldRows
from torchlogit.workflow.stores import EncodedRows, HeldOutLosses, Sample, TrainingRows
lazy from torchlogit.inference import build_contrast_errors
lazy from torchlogit.inference.ordinal import build_ordinal_contrast_errors

type FoldEncoder = Callable[[int], tuple[EncodedRows, EncodedRows]]
"""Maps a fold index to its encoded training rows and held-out rows."""

# Grid index k stands for alpha = 10 ** (-k / 2), in units of the mean sample weight. The search
# starts with alphas from 1,000 to 0.1, and does not go below 0.0001.
_INITIAL_GRID, _MAX_GRID_INDEX = range(-6, 3), 8
# If the text columns have this many nonzero term counts, each fit is expensive. A pilot search on
# one fold then narrows the grid before all folds are evaluated.
_MIN_PILOT_NONZEROS = 500_000
# The pilot's first grid index for each term weighting, near the usual optimum. TF-IDF rows have
# unit norm, and so need a weaker penalty than counts.
_PILOT_START_INDEX = {"tfidf": 2, "counts": -2, "binary": -2}
# The grid is extended to smaller alphas only if its last step decreased the loss by this fraction.
_MIN_RELATIVE_GAIN = 1e-4
# A single validation set is divided into blocks, which give its loss a standard error.
_VALIDATION_BLOCK_COUNT = 5
# Feature names appear only in warnings, and formatting a large vocabulary is slow.
_MAX_NAMED_FEATURES = 5_000


class AlphaSearch:
    """Evaluates a logarithmic grid of alphas, and extends it while the best is at one end."""

    def __init__(
        self,
        sample: Sample,
        folds: Sequence[FoldRows],
        settings: FitSettings,
        options: FitOptions,
        advance: ProgressCallback,
    ) -> None:
        self._sample, self._folds, self._settings, self._advance = sample, folds, settings, advance
        self._options = options
        weights = sample.get_weights(folds[-1].train)
        self._mean_weight = 1.0 if weights is None else float(weights.mean())
        # An alpha above the row count shrinks the coefficients to nearly 0, so the grid ends there.
        self._min_grid_index = -math.ceil(2 * math.log10(len(folds[-1].train)))
        # For each fold and grid index, the log loss of each held-out row.
        self._row_losses: list[dict[int, Array]] = [{} for _ in folds]

    def select_alpha(self) -> tuple[Tuning, HeldOutLosses]:
        """Return the selected penalty and its held-out losses. A fixed alpha is only evaluated."""
        all_folds = range(len(self._folds))
        if self._settings.alpha is None:
            grid = self._extend_grid(self._choose_initial_grid(), all_folds, self._encode_fold)
        else:
            self._evaluate_grid(grid := range(1), all_folds, self._encode_fold)
        mean_losses = self._compute_mean_losses(grid, all_folds)
        best_index = self._select_grid_index(grid, mean_losses)
        tuning = Tuning(
            alpha=self._get_alpha(best_index),
            l1_ratio=self._settings.l1_ratio,
            alphas=tuple(map(self._get_alpha, grid)),
            losses=tuple(mean_losses.mean(0).tolist()),
            standard_errors=tuple(compute_standard_errors(mean_losses).tolist()),
        )
        rows = np.concatenate([fold.held_out for fold in self._folds])
        losses = np.concatenate([fold_losses[best_index] for fold_losses in self._row_losses])
        return tuning, HeldOutLosses(rows, losses)

    def _get_alpha(self, grid_index: int) -> float:
        fixed_alpha = self._settings.alpha
        return self._mean_weight * 10 ** (-grid_index / 2) if fixed_alpha is None else fixed_alpha

    def _encode_fold(self, fold_index: int) -> tuple[EncodedRows, EncodedRows]:
        return self._sample.encode_fold(self._folds[fold_index])

    def _choose_initial_grid(self) -> range:
        """Return the first grid indices to evaluate on all folds, after any pilot search."""
        texts = (x for x in self._sample.columns.values() if isinstance(x, TextColumn))
        if sum(text.counts.nnz for text in texts) < _MIN_PILOT_NONZEROS:
            return range(max(_INITIAL_GRID.start, self._min_grid_index), _INITIAL_GRID.stop)
        pilot, start = [len(self._folds) - 1], _PILOT_START_INDEX[self._settings.bag]
        grid = self._extend_grid(range(start, start + 2), pilot, cache(self._encode_fold), step=1)
        best_index = self._select_grid_index(grid, self._compute_mean_losses(grid, pilot))
        return range(best_index - 1, best_index + 2)

    def _extend_grid(
        self, grid: range, fold_indices: Sequence[int], encode_fold: FoldEncoder, step: int = 2
    ) -> range:
        """Evaluate `grid`, and extend it by `step` points while the best alpha is at one end."""
        while True:
            self._evaluate_grid(grid, fold_indices, encode_fold)
            mean_losses = self._compute_mean_losses(grid, fold_indices)
            best_index, losses = self._select_grid_index(grid, mean_losses), mean_losses.mean(0)
            is_improving = (
                losses.argmin() == len(grid) - 1
                and losses[-1] < (1 - _MIN_RELATIVE_GAIN) * losses[-2]
            )
            if best_index == grid.start and grid.start > self._min_grid_index:
                grid = range(grid.start - step, grid.stop)
            elif is_improving and grid[-1] < _MAX_GRID_INDEX:
                grid = range(grid.start, grid.stop + step)
            else:
                return grid

    def _evaluate_grid(
        self, grid: range, fold_indices: Sequence[int], encode_fold: FoldEncoder
    ) -> None:
        # Encoding and the solver for text are single-threaded, so the folds run concurrently.
        pool = ThreadPoolExecutor(min(get_thread_count(), len(fold_indices)))
        try:
            evaluate = share_warning_filters_lock(partial(self._evaluate_fold, grid, encode_fold))
            list(pool.map(evaluate, fold_indices))
        finally:
            pool.shutdown(cancel_futures=True)

    def _evaluate_fold(self, grid: range, encode_fold: FoldEncoder, fold_index: int) -> None:
        """Store the held-out losses of the grid points that this fold has not evaluated yet."""
        row_losses = self._row_losses[fold_index]
        if not (pending := [index for index in grid if index not in row_losses]):
            return
        self._advance(f"Choosing alpha: fold {fold_index + 1} of {len(self._folds)}")
        training, held_out = encode_fold(fold_index)
        alphas = np.array(list(map(self._get_alpha, pending)))
        path = fit_alpha_path(training, alphas, self._settings.l1_ratio, self._options)
        for position, index in enumerate(pending):
            model = path.select(position)
            logits = held_out.matrix @ model.coef.T + model.intercept
            row_losses[index] = held_out.compute_log_losses(logits, _compute_thresholds(model))

    def _compute_mean_losses(self, grid: range, fold_indices: Sequence[int]) -> Array:
        """Return the (folds, grid points) mean losses. A single fold is divided into blocks."""
        block_count = _VALIDATION_BLOCK_COUNT if len(fold_indices) == 1 else 1
        means = []
        for fold_index in fold_indices:
            rows, row_losses = self._folds[fold_index].held_out, self._row_losses[fold_index]
            blocks = assign_blocks(len(rows), self._sample.get_groups(rows), block_count)
            weights = or_ones(self._sample.get_weights(rows), len(rows))
            sums = [np.bincount(blocks, weights * row_losses[index]) for index in grid]
            means.append(np.transpose(sums / np.bincount(blocks, weights)))
        return np.concatenate(means)

    def _select_grid_index(self, grid: range, mean_losses: Array) -> int:
        alphas = np.array(list(map(self._get_alpha, grid)))
        losses = mean_losses[:, None]  # The middle axis is that of l1_ratio, which is fixed.
        return grid[select_penalty(-losses, losses, alphas, self._settings.rule)[1]]


def _compute_thresholds(model: Coefficients) -> Array | None:
    """Return an ordinal model's thresholds for logits that include the intercept, or else None."""
    gaps = model.extra_parameters
    return None if gaps is None else np.cumulative_sum(gaps, include_initial=True)


def fit_alpha_path(
    rows: EncodedRows, alphas: Array, l1_ratio: float, options: FitOptions = DEFAULT_OPTIONS
) -> Coefficients:
    """Return the coefficients at each of `alphas`, stacked along the first axis.

    No convergence warning is issued, because these fits only rank alphas or columns.
    """
    dataset = rows.build_dataset()
    penalty = build_penalty(dataset, alphas.max(), l1_ratio)
    return fit_path(dataset, penalty, alphas, options).coefficients


def fit_logistic(
    rows: TrainingRows, tuning: Tuning, options: FitOptions
) -> tuple[Predictor, LossCurve]:
    """Fit `rows` with the penalty of `tuning`, and warn if the solver does not converge."""
    encoder = rows.encoder
    is_named = encoder.feature_count <= _MAX_NAMED_FEATURES
    dataset = rows.build_dataset(encoder.get_feature_names() if is_named else None)
    tuning = dataset.communicator.broadcast(tuning)  # Rounding could make the ranks disagree.
    penalty = build_penalty(dataset, tuning.alpha, tuning.l1_ratio)
    result = fit_model(dataset, penalty, options, check_estimability=False)
    issue_warnings(result.diagnostics)
    layer = Layer(np.ascontiguousarray(result.coefficients.coef.T), result.coefficients.intercept)
    mean_losses = np.array(result.solution.history) / dataset.class_totals.sum()
    thresholds = _compute_thresholds(result.coefficients)
    predictor = Predictor(encoder, (layer,), rows.compute_feature_means(), thresholds)
    return predictor, LossCurve(tuple(mean_losses.tolist()))


def estimate_contrast_errors(sample: Sample, predictor: Predictor) -> ContrastErrors | None:
    """Return a function for the standard errors of the log odds ratios of `predictor`.

    `predictor` must be an unpenalized fit to `sample`. Weights count as sampling weights, and
    groups as clusters. Return None if the model is too large, or if the fit did not converge, which
    has already caused a warning.
    """
    [layer] = predictor.layers
    try:
        dataset = sample.encode(predictor.encoder).build_dataset()
        coefficients = Coefficients(layer.weight.T, layer.bias)
        if predictor.thresholds is not None:
            gaps = np.diff(predictor.thresholds)
            return build_ordinal_contrast_errors(dataset, coefficients, gaps, sample.groups)
        return build_contrast_errors(dataset, coefficients, cluster=sample.groups)
    except InputError:
        return None
