"""Efron's optimism bootstrap: refit on each resample, and score it there and on the original rows.

The mean difference between those two scores estimates how much overfitting flatters the fit.
"""

from itertools import chain, count
from threading import get_ident
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from scipy.special import expit

from torchlogit.backends.cpu.thread_pool import RowRanges, split_rows
from torchlogit.common.arrays import Array
from torchlogit.common.errors import InputError, validate_integer, warn
from torchlogit.common.progress import show_delayed_progress
from torchlogit.inference.decision_curve import DecisionCurve, read_thresholds
from torchlogit.inference.protocols import EventRows
from torchlogit.inference.resampling import Refit, Resampler
from torchlogit.inference.result_table import ResultTable
from torchlogit.metrics.resampled_scores import PredictionBatch
from torchlogit.solvers.resampled_newton import CalibrationDesign, minimize_resampled
lazy from torchlogit.report import draw_validation

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from torchlogit.inference.result import Inference

MEASURES = "auc", "slope", "intercept", "brier"
_CALIBRATION_COLUMNS = slice(1, 3)
MAX_RESAMPLES = 100_000  # Each resample's scores are kept, and more would not change a digit.
# One batch's arrays of resamples by rows, or by pairs of parameters, then stay in the cache.
BATCH_ELEMENTS = 2**17
MAX_FAILED_FRACTION = 0.1  # Omitting more of the resamples biases the optimism noticeably.
ROW_NANOSECONDS = 200  # About the time of one row of one resample, with few columns.
LOGIT_DECIMALS = 8  # Rounding keeps the order of the rows independent of the columns' units.


class CorrectedScore(NamedTuple):
    """A score on the fitted rows, and its correction for overfitting."""

    apparent: Any
    training: Any
    """The mean score of each refit on its own resample."""
    test: Any
    """The mean score of the refits on the original rows."""
    optimism: Any
    corrected: Any
    monte_carlo_se: Any
    """The standard error of `optimism` that is due to the finite number of resamples."""


class _ResampleCounts(NamedTuple):
    total: int
    failed: int
    separated: int

    def describe_omissions(self) -> list[str]:
        """Return a sentence for each kind of resample that has no finite and unique estimate."""
        causes = {
            "lack a rare level or have collinear columns, and are omitted": self.failed,
            "are separated, and are omitted from the slope and the intercept": self.separated,
        }
        return [f"{x:,} of {self.total:,} resamples {cause}." for cause, x in causes.items() if x]


class Validation(ResultTable):
    """The optimism-corrected `auc`, calibration `slope` and `intercept`, and `brier` score.

    Each of them, and `net_benefit` by threshold, has the fields `apparent`, `training`, `test`,
    `optimism`, `corrected` and `monte_carlo_se`. `failed` counts the resamples that are omitted
    for a missing level, and `separated` those that are omitted from the calibration line alone.
    """

    _scalar_names = "event", "resamples", "failed", "separated"
    _decimals = 4

    def __init__(
        self,
        rows: EventRows,
        thresholds: Array,
        scores: Array,
        counts: _ResampleCounts,
        units: str,
    ) -> None:
        """`scores` has a row for each field, and columns for `MEASURES` and then `thresholds`."""
        self.event, (self.resamples, self.failed, self.separated) = rows.event, counts
        self.thresholds, self._rows = thresholds, rows
        by_measure, by_threshold = np.split(scores, [len(MEASURES)], 1)
        self.auc, self.slope, self.intercept, self.brier = (
            CorrectedScore(*values) for values in by_measure.T.tolist()
        )
        self.net_benefit = CorrectedScore(*by_threshold)
        header = [
            f"Bootstrap validation of the risk of {rows.event}",
            f"{self.resamples:,} resamples of the {units}",
        ]
        notes = counts.describe_omissions()
        if np.isnan(self.slope.corrected):
            notes.append("The calibration line has no finite estimate on these rows.")
        columns = dict(zip(CorrectedScore._fields, by_measure, strict=True))
        super().__init__({"measure": list(MEASURES)} | columns, header, notes)

    def decision_curve(self) -> DecisionCurve:
        """Return the decision curve, with the optimism-corrected net benefit."""
        apparent, corrected = self.net_benefit.apparent, self.net_benefit.corrected
        return DecisionCurve(
            self.event, self._rows.prevalence, self.thresholds, apparent, corrected
        )

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw the observed against the predicted risk, with the corrected calibration line."""
        rows = self._rows
        return draw_validation(self, expit(rows.logits), rows.signs > 0, rows.weights, ax)


def compute_decision_curve(rows: EventRows, thresholds: Any) -> DecisionCurve:
    """Return the apparent decision curve of the fitted `rows`."""
    thresholds = read_thresholds(thresholds)
    batch = PredictionBatch(rows.logits[None], rows.signs, thresholds)
    [net_benefit] = batch.compute_scores(rows.weights).net_benefit
    return DecisionCurve(rows.event, rows.prevalence, thresholds, net_benefit)


def sort_event_rows(rows: EventRows) -> EventRows:
    """Order the rows by their fit, so that a seed's resamples do not depend on the input order."""
    order = np.lexsort([rows.weights, rows.signs, rows.logits.round(LOGIT_DECIMALS)])
    return EventRows(rows.event, rows.is_event, *(x[order] for x in rows[2:]))


def validate_fit(
    result: Inference, rows: EventRows, resamples: int, seed: int, thresholds: Any
) -> Validation:
    """Return the validation that `Inference.validate` documents."""
    validate_integer("resamples", resamples, 1)
    validate_integer("seed", seed, 0)
    if resamples > MAX_RESAMPLES:
        raise InputError(f"resamples is {resamples:,}, and the limit is {MAX_RESAMPLES:,}.")
    thresholds, rows = read_thresholds(thresholds), sort_event_rows(rows)
    if result.separated:
        raise InputError(
            f"Separation leaves no finite estimate for {', '.join(result.separated)}, so the fit "
            f"cannot be validated. {result._describe_model(0.95).separation_remedy}"
        )
    refit = result._build_refit(rows)
    resampler = Resampler(rows.weights, result._covariance_options, rows.indices)
    scorer = _Scorer(rows, thresholds, result._is_calibrated)
    batch_size = max(BATCH_ELEMENTS // max(len(rows.weights), result.n_params**2), 1)
    scores, separated = _run_bootstrap(refit, resampler, scorer, resamples, seed, batch_size)
    counts = _ResampleCounts(int(resamples), int(resamples) - scores.shape[1], separated)
    if counts.failed == resamples:
        raise InputError(
            f"All {resamples:,} resamples lack a rare level or have collinear columns. Merge rare "
            "levels, or use fewer terms."
        )
    if counts.failed + separated > MAX_FAILED_FRACTION * resamples:
        warn(
            f"{' '.join(counts.describe_omissions())} Those scores' optimism is probably "
            "underestimated. Merge rare levels, or use fewer terms."
        )
    [[apparent], _] = scorer.score(rows.logits[None], rows.weights[None])
    summary = _summarize_scores(apparent, *scores)
    return Validation(rows, thresholds, summary, counts, resampler.description)


def _summarize_scores(apparent: Array, training: Array, test: Array) -> Array:
    """Return the fields of `CorrectedScore`, each over the resamples in which it is finite."""
    differences = training - test
    is_valid = np.isfinite(differences)
    counts = is_valid.sum(0)
    means = [x.sum(0, where=is_valid) / counts for x in (training, test, differences)]
    variances = ((differences - means[2]) ** 2).sum(0, where=is_valid) / (counts - 1)
    return np.array([apparent, *means, apparent - means[2], np.sqrt(variances / counts)])


class _Scorer(NamedTuple):
    """Computes `MEASURES` and the net benefits."""

    rows: EventRows
    thresholds: Array
    is_calibrated: bool
    """Whether a fit's calibration line on its own rows is always the identity."""

    def score(self, logits: Array, weights: Array) -> Array:
        """Return shape (2, fits, scores): under each fit's `weights`, then the original weights."""
        signs, original = self.rows.signs, self.rows.weights
        batch = PredictionBatch(logits, signs, self.thresholds)
        design, results = CalibrationDesign(signs, logits * signs), []
        for values in weights, original:
            auc, brier, net_benefit = batch.compute_scores(values)
            changes = np.zeros((len(logits), 2))
            if values is original or not self.is_calibrated:
                normalized = values / values.sum(-1, keepdims=True)
                changes, has_converged = minimize_resampled(design, normalized, design.margins)
                changes[~has_converged] = np.nan
            results.append(
                np.column_stack([auc, 1 + changes[:, 1], changes[:, 0], brier, net_benefit])
            )
        return np.array(results)


def _run_bootstrap(
    refit: Refit, resampler: Resampler, scorer: _Scorer, resamples: int, seed: int, batch_size: int
) -> tuple[Array, int]:
    """Return `scorer.score` of the resamples that can be fitted, and how many are separated."""
    batches = np.array_split(np.arange(resamples), -(-resamples // batch_size))

    def run_batch(indices: Array) -> tuple[Array, int]:
        # A generator for each batch makes the result independent of the number of threads.
        generator = np.random.default_rng([seed, indices[0]])
        weights = np.array([resampler.draw_weights(generator) for _ in indices], float)
        logits, is_separated = refit(weights)
        if not (is_fitted := ~np.isnan(logits).any(1)).any():
            return np.empty((2, 0, len(MEASURES) + len(scorer.thresholds))), 0
        if not is_fitted.all():
            logits, weights, is_separated = (x[is_fitted] for x in (logits, weights, is_separated))
        scores = scorer.score(logits, weights)
        # A separated fit's probabilities have limits, but its logits have no finite scale.
        scores[:, is_separated, _CALIBRATION_COLUMNS] = np.nan
        return scores, int(is_separated.sum())

    finished_counts, calling_thread = count(1), get_ident()
    with show_delayed_progress() as report_progress:

        def run_batches(ranges: RowRanges) -> list[tuple[Array, int]]:
            results = []
            for start, _ in ranges:
                results.append(run_batch(batches[start]))
                fraction = next(finished_counts) / len(batches)
                if get_ident() == calling_thread:
                    report_progress(f"Bootstrap: {fraction:.0%} of {resamples:,} resamples")
            return results

        nanoseconds = resamples * len(scorer.rows.weights) * ROW_NANOSECONDS
        by_thread = split_rows(run_batches, len(batches), nanoseconds, max_range_rows=1)
    scores, separated_counts = zip(*chain.from_iterable(by_thread), strict=True)
    return np.concatenate(scores, 1), sum(separated_counts)
