"""The plots of contrasts, bootstrap validations and decision curves."""

from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from scipy.special import expit, logit

from torchlogit.common.arrays import Array
from torchlogit.report.formatting import format_score
from torchlogit.report.plots import add_legend, draw_intervals, prepare_axes, shorten_label

if TYPE_CHECKING:
    from torchlogit.inference import Contrast, DecisionCurve, Validation

# Observed risks are shown by decile, or in fewer bins where a decile would have too few rows.
_MAX_BINS, _MIN_ROWS_PER_BIN = 10, 10
_CURVE_POINT_COUNT = 200
_AXIS_MARGIN = 1.05
# As fractions of the prevalence, which bounds the net benefit: the lowest value that is shown, and
# the value below which a curve has reached zero.
_MIN_SHOWN_BENEFIT, _NEGLIGIBLE_BENEFIT = -0.15, 1e-3


def draw_contrast(contrast: Contrast, ax: Axes | None) -> Axes:
    """Plot each comparison and its confidence interval."""
    columns, names = contrast.columns, list(contrast.columns)
    labels = [
        ", ".join(
            [
                *(
                    f"{shorten_label(x)} {shorten_label(columns[x][i])}"
                    for x in names[: names.index("level")]
                ),
                f"{shorten_label(level)} vs {shorten_label(columns['versus'][i])}",
            ]
        )
        for i, level in enumerate(columns["level"])
    ]
    values = np.array([columns[name] for name in ("estimate", "low", "high")])
    is_ratio = contrast.scale != "risk_difference"
    with np.errstate(divide="ignore"):
        ax = draw_intervals(labels, np.log(values) if is_ratio else values, is_ratio, ax)
    title = f"{contrast.scale.replace('_', ' ')} by {shorten_label(contrast.factor)}"
    interval = f"{100 * contrast.confidence_level:g}% confidence interval"
    ax.set_xlabel(f"{title}, with its {interval}", parse_math=False)
    return ax


def draw_validation(
    validation: Validation, risks: Array, is_event: Array, weights: Array, ax: Axes | None
) -> Axes:
    """Plot the observed frequency against the ascending `risks`, and the corrected calibration."""
    ax, total = prepare_axes(ax, (5.5, 5)), weights.sum()
    bin_count = int(np.clip(total // _MIN_ROWS_PER_BIN, 2, _MAX_BINS))
    quantiles = np.arange(1, bin_count) / bin_count
    edges = np.quantile(risks, quantiles, weights=weights, method="inverted_cdf")
    # Equal rows must share a bin, although their risks can differ by rounding error.
    bins = (edges * (1 + 1e-9)).searchsorted(risks)
    sums = np.array([np.bincount(bins, weights * values) for values in (1, risks, is_event)])
    predicted, observed = sums[1:, sums[0] > 0] / sums[0, sums[0] > 0]
    limit = min(max(risks.max(), observed.max()) * _AXIS_MARGIN, 1)
    grid = np.linspace(risks.min(), risks.max(), _CURVE_POINT_COUNT)
    intercept, slope = validation.intercept.corrected, validation.slope.corrected
    ax.plot([0, limit], [0, limit], "--", color="0.5", linewidth=0.8, label="ideal")
    ax.plot(predicted, observed, "o", clip_on=False, label="fitted rows, in bins of equal size")
    ax.plot(grid, expit(intercept + slope * logit(grid)), label="corrected for optimism")
    ax.set(xlim=(0, limit), ylim=(0, limit), ylabel="observed frequency")
    ax.set_xlabel(f"predicted risk of {shorten_label(validation.event)}", parse_math=False)
    scores = {"AUC": validation.auc, "slope": validation.slope, "Brier score": validation.brier}
    title = ", ".join(f"{name} {format_score(x.corrected)}" for name, x in scores.items())
    ax.set_title(f"Corrected: {title}", size="medium")
    add_legend(ax, *ax.get_legend_handles_labels())
    return ax


def draw_decision_curve(curve: DecisionCurve, ax: Axes | None) -> Axes:
    """Plot the net benefits against the threshold, up to where the model's has reached zero."""
    ax, order = prepare_axes(ax), np.argsort(curve.threshold)
    columns = {name: values[order] for name, values in curve.columns.items()}
    thresholds, marker = columns["threshold"], "." if len(order) <= _MAX_BINS else ""
    ax.plot(thresholds, columns["net_benefit"], marker=marker, label="model")
    if "corrected" in columns:
        ax.plot(
            thresholds, columns["corrected"], marker=marker, label="model, corrected for optimism"
        )
    ax.plot(thresholds, columns["treat_all"], "--", color="0.5", marker=marker, label="treat all")
    ax.axhline(0, color="0.2", linewidth=0.8, label="treat none")
    is_nonzero = np.abs(columns["net_benefit"]) > _NEGLIGIBLE_BENEFIT * curve.prevalence
    last = min(np.flatnonzero(is_nonzero).max(initial=0) + 1, len(order) - 1)
    ax.set_xlim(0, min(thresholds[last] * _AXIS_MARGIN, 1))
    ax.set_ylim(_MIN_SHOWN_BENEFIT * curve.prevalence, _AXIS_MARGIN * curve.prevalence)
    ax.set_xlabel(f"threshold on the risk of {shorten_label(curve.event)}", parse_math=False)
    ax.set_ylabel("net benefit")
    add_legend(ax, *ax.get_legend_handles_labels())
    return ax
