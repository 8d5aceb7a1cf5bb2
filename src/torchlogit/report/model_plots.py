"""The plots of a table model, which `Model.plot` draws by name and the report embeds."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from torchlogit.common.errors import InputError
from torchlogit.common.warning_filters import lock_warning_filters
from torchlogit.report.formatting import format_count, format_odds_ratio
from torchlogit.report.plots import (
    add_legend,
    draw_losses,
    draw_regions,
    draw_validation_curve,
    prepare_axes,
    set_odds_ratio_axis,
    set_row_labels,
    shorten_label,
)
from torchlogit.report.summary import describe_odds

if TYPE_CHECKING:
    from torchlogit.model import Effect, Model

# The range of a rate, with a margin that keeps a line at 0 or 1 visible.
_UNIT_RANGE = -0.01, 1.01
# A calibration plot of a rare class ends at this multiple of its largest value.
_CALIBRATION_MARGIN = 1.15
# These limits keep a plot legible.
_MAX_BARS = 24
_MAX_CLASSES_WITH_COUNTS, _MAX_CLASSES_WITH_LABELS = 12, 30
_MAX_HORIZONTAL_LABEL_CHARACTERS = 40
_BAR_HEIGHT = 0.65


def _draw_roc(model: Model, ax: Axes) -> None:
    for curve in model.report_data.ranking_curves:
        ax.plot(curve.false_positive_rate, curve.recall, label=f"class {model.classes[curve.code]}")
    _draw_reference_line(ax, [0, 1], [0, 1], "chance")
    if model.positive is not None:
        recall, index = model.test.recall, model.positive_index
        _mark_threshold(ax, model, 1 - recall[1 - index], recall[index])
    _label_unit_axes(ax, "false positive rate", "true positive rate (recall)")


def _draw_precision_recall(model: Model, ax: Axes) -> None:
    for curve in model.report_data.ranking_curves:
        ax.step(curve.recall, curve.precision, label=f"class {model.classes[curve.code]}")
    if model.positive is not None:
        test, index = model.test, model.positive_index
        prevalence = test.support[index] / sum(test.support)
        _draw_reference_line(ax, [0, 1], [prevalence, prevalence], "chance")
        _mark_threshold(ax, model, test.recall[index], test.precision[index])
    _label_unit_axes(ax, "recall", "precision")


def _draw_calibration(model: Model, ax: Axes) -> None:
    curve = model.report_data.calibration
    predicted, observed = curve.predicted_probability, curve.observed_frequency
    label = "predicted class" if model.positive is None else f"class {model.positive}"
    ax.plot(predicted, observed, "o-", label=label)
    _draw_reference_line(ax, [0, 1], [0, 1], "perfect calibration")
    _label_unit_axes(ax, "predicted probability", "observed frequency")
    if 0 < (limit := _CALIBRATION_MARGIN * max(*predicted, *observed)) < 1:
        axis_range = _UNIT_RANGE[0] * limit, limit
        ax.set(xlim=axis_range, ylim=axis_range)


def _draw_confusion(model: Model, ax: Axes) -> None:
    """Plot the confusion matrix, with each cell shaded by its fraction of the actual class."""
    counts, class_count = np.array(model.test.confusion), len(model.classes)
    fractions = counts / np.where(totals := counts.sum(1, keepdims=True), totals, 1)
    ax.imshow(fractions, cmap="Blues", vmin=0, vmax=1, aspect="auto", interpolation="none")
    if has_counts := class_count <= _MAX_CLASSES_WITH_COUNTS:
        font_size = "large" if class_count < 5 else "small"
        for (i, j), fraction in np.ndenumerate(fractions):
            text, color = format_count(counts[i, j].item()), "white" if fraction > 0.55 else "0.15"
            ax.text(j, i, text, ha="center", va="center", color=color, size=font_size)
    if class_count <= _MAX_CLASSES_WITH_LABELS:
        labels = [shorten_label(label, max_length=16) for label in model.classes]
        rotation = 90 if sum(map(len, labels)) > _MAX_HORIZONTAL_LABEL_CHARACTERS else 0
        style: dict[str, Any] = {"parse_math": False, "size": "medium" if has_counts else "x-small"}
        ax.set_xticks(range(class_count), labels, rotation=rotation, **style)
        ax.set_yticks(range(class_count), labels, **style)
    ax.spines[:].set_visible(False)
    ax.set(xlabel="predicted class", ylabel="actual class")


def _draw_threshold(model: Model, ax: Axes) -> None:
    curve, threshold = model.report_data.threshold_curve, model.threshold
    assert curve
    assert threshold
    ax.plot(curve.thresholds, curve.recall, label="recall")
    ax.plot(curve.thresholds, curve.precision, label="precision")
    ax.plot(curve.thresholds, curve.macro_f1, label="macro F1")
    _draw_reference_line(ax, [threshold, threshold], [0, 1], f"threshold {threshold:.3g}")
    _label_unit_axes(ax, "decision threshold", "score")


def _draw_cross_validation(model: Model, ax: Axes) -> None:
    tuning = model.tuning
    alphas, l1_ratios = np.array(tuning.alphas), np.array([tuning.l1_ratio])
    losses, errors = np.array([tuning.losses]), np.array([tuning.standard_errors])
    draw_validation_curve(alphas, l1_ratios, losses, errors, tuning.alpha, "log loss", ax)


def _draw_loss(model: Model, ax: Axes) -> None:
    curve = model.report_data.loss_curve
    draw_losses(curve.training, curve.validation, curve.best_epoch, ax, None)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    if not curve.validation:  # It is a logistic regression, which has iterations and no epochs.
        ax.lines[-1].set_marker("o")
        ax.set(xlabel="solver iteration", ylabel="mean penalized loss")


def _draw_reference_line(ax: Axes, x: list[float], y: list[float], label: str) -> None:
    ax.plot(x, y, color="0.5", linestyle="--", linewidth=1, label=label)


def _mark_threshold(ax: Axes, model: Model, x: float, y: float) -> None:
    ax.plot(x, y, "o", color="C1", label=f"threshold {model.threshold:.3g}", clip_on=False)


def _label_unit_axes(ax: Axes, x_label: str, y_label: str) -> None:
    """Set both ranges to [0, 1], and add the axis labels and the legend."""
    ax.set(xlim=_UNIT_RANGE, ylim=_UNIT_RANGE, xlabel=x_label, ylabel=y_label)
    add_legend(ax, *ax.get_legend_handles_labels())


def _select_effects(model: Model) -> Sequence[Effect]:
    """Return the largest effects in their original order, which groups them by column."""
    magnitudes = np.abs(np.log([effect.odds_ratio for effect in model.effects]))
    return [model.effects[i] for i in np.sort(np.argsort(-magnitudes, kind="stable")[:_MAX_BARS])]


def _draw_effects(model: Model, ax: Axes) -> None:
    effects, labels = _select_effects(model), []
    for effect in effects:
        column = shorten_label(effect.column, max_length=26)
        label = f"{column}: {shorten_label(effect.change, max_length=44)}"
        if model.positive is None and not model.ordinal:
            label += f" \N{RIGHTWARDS ARROW} {shorten_label(effect.label, max_length=16)}"
        labels.append(label)
    ratios, rows = np.array([effect.odds_ratio for effect in effects]), np.arange(len(effects))
    bars = ax.barh(rows, ratios - 1, _BAR_HEIGHT, left=1, color=np.where(ratios > 1, "C1", "C0"))
    ax.bar_label(bars, list(map(format_odds_ratio, ratios)), padding=3, size="small")
    intervals = np.array([(effect.low or np.nan, effect.high or np.nan) for effect in effects])
    ax.hlines(rows + 0.25, *intervals.T, color="0.15", linewidth=1)  # Below the bars' labels.
    set_odds_ratio_axis(ax, np.c_[ratios, intervals])
    ax.set_xlabel(
        f"odds ratio {shorten_label(describe_odds(model), max_length=44)}", parse_math=False
    )
    set_row_labels(ax, labels)


def _select_words(model: Model) -> list[tuple[int, str, float]]:
    """Return (index in `top_words`, term, weight), with equally many terms from each list."""
    word_lists = model.report_data.top_words[:_MAX_BARS]
    term_count = _MAX_BARS // max(len(word_lists), 1)
    return [
        (index, term, weight)
        for index, words in enumerate(word_lists)
        for term, weight in zip(words.terms[:term_count], words.weights[:term_count], strict=True)
    ]


def _draw_words(model: Model, ax: Axes) -> None:
    indices, terms, weights = zip(*_select_words(model), strict=True)
    ax.barh(range(len(terms)), weights, _BAR_HEIGHT, color=[f"C{index}" for index in indices])
    set_row_labels(ax, list(map(shorten_label, terms)))
    ax.set_xlabel("weight for the class")
    word_lists = model.report_data.top_words[: max(indices) + 1]
    has_several_columns = len({words.column for words in word_lists}) > 1
    labels = [f"{x.column}: {x.label}" if has_several_columns else x.label for x in word_lists]
    add_legend(ax, [Patch(color=f"C{index}") for index in range(len(labels))], labels)


def _draw_decision_regions(model: Model, ax: Axes) -> None:
    surface = model.report_data.decision_surface
    assert surface
    points = np.reshape(model.row_contents.points if model.row_contents else [], (-1, 3))
    grid, log_probabilities = model.compute_decision_grid()
    codes = points[:, 2].astype(int)
    draw_regions(grid, log_probabilities, points, codes, model.classes, list(surface.ranges), ax)


class ModelPlot(NamedTuple):
    """One kind of plot. It can be drawn if `is_available`, which `requirement` puts in words."""

    draw: Callable[[Model, Axes], None]
    is_available: Callable[[Model], object] = lambda _: True
    requirement: str = ""
    select_bars: Callable[[Model], Sequence[object]] | None = None

    def get_figure_size(self, model: Model) -> tuple[float, float]:
        """Return the width and the height in inches. A bar chart grows with its bars."""
        if self.select_bars is None:
            return 4.9, 3.6
        return 10, 0.8 + 0.23 * len(self.select_bars(model))


def _has_ranking_curves(model: Model) -> bool:
    return bool(model.report_data.ranking_curves)


_RANKING_REQUIREMENT = "test rows of two classes or more"
MODEL_PLOTS = {
    "roc": ModelPlot(_draw_roc, _has_ranking_curves, _RANKING_REQUIREMENT),
    "precision_recall": ModelPlot(
        _draw_precision_recall, _has_ranking_curves, _RANKING_REQUIREMENT
    ),
    "calibration": ModelPlot(_draw_calibration),
    "confusion": ModelPlot(_draw_confusion),
    "threshold": ModelPlot(
        _draw_threshold, lambda model: model.report_data.threshold_curve, "two classes"
    ),
    "cross_validation": ModelPlot(
        _draw_cross_validation,
        lambda model: len(model.tuning.alphas) > 1,
        "a logistic regression whose alpha was tuned",
    ),
    "loss": ModelPlot(_draw_loss),
    "effects": ModelPlot(
        _draw_effects, lambda model: model.effects, "a column other than text", _select_effects
    ),
    "words": ModelPlot(
        _draw_words, lambda model: model.report_data.top_words, "a column of text", _select_words
    ),
    "regions": ModelPlot(
        _draw_decision_regions,
        lambda model: model.report_data.decision_surface,
        "two numeric columns",
    ),
}


@lock_warning_filters
def draw_plot(model: Model, name: str, ax: Axes | None) -> Axes:
    """Draw the plot `name` on `ax`, or on a new figure if `ax` is None."""
    if name not in MODEL_PLOTS:
        raise InputError(f"There is no plot {name!r}. The plots are {', '.join(MODEL_PLOTS)}.")
    if not (plot := MODEL_PLOTS[name]).is_available(model):
        raise InputError(f"The plot {name!r} needs {plot.requirement}.")
    ax = prepare_axes(ax, plot.get_figure_size(model))
    plot.draw(model, ax)
    return ax
