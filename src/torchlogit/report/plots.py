"""The plots of the estimators, of inference and of `nn`, and the helpers that all plots share.

Labels can come from the user's data, so they are shortened and never parsed as mathtext.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator
lazy import matplotlib.pyplot as plt

from torchlogit.common.arrays import Array
from torchlogit.report.formatting import escape_control_characters

if TYPE_CHECKING:
    from torchlogit.report.coefficients import CoefficientTable

# These limits keep a plot of the default size legible.
_MAX_LABEL_LENGTH = 45
_MAX_LEGEND_CLASSES = 12
_MAX_NAMED_PATHS, _MAX_DRAWN_PATHS = 10, 500
_MAX_MARKED_ALPHAS = 14
_MAX_FOREST_ROWS_TO_SCALE = 100
# An odds ratio axis spans at least this log ratio on each side of 1, times the margin.
_MIN_LOG_RATIO, _RATIO_AXIS_MARGIN = 0.3, 1.2
# These keep infinite values finite, where Matplotlib would omit them or warn.
_MAX_LOG_RATIO, _MIN_LOG_PROBABILITY = 50, -1e3


def prepare_axes(ax: Axes | None, figure_size: tuple[float, float] = (6, 4)) -> Axes:
    """Return `ax` in this library's style, or the axes of a new figure if it is None.

    A new figure belongs to pyplot, so that notebooks and `plt.show()` find it.
    """
    ax = ax or plt.subplots(figsize=figure_size, layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def shorten_label(text: str, max_length: int = 30) -> str:
    text = escape_control_characters(text)
    return text if len(text) <= max_length else text[: max_length - 1] + "\N{HORIZONTAL ELLIPSIS}"


def add_legend(ax: Axes, handles: Sequence[Artist], labels: Sequence[str]) -> None:
    # The labels are set afterwards, since `legend` omits one that starts with an underscore.
    texts = ax.legend(handles, ["label"] * len(labels), fontsize="small").get_texts()
    for text, label in zip(texts, labels, strict=True):
        text.set(text=shorten_label(label, _MAX_LABEL_LENGTH), parse_math=False)


def set_odds_ratio_axis(ax: Axes, odds_ratios: Array) -> None:
    """Make the x axis logarithmic, symmetric about 1, and wide enough for `odds_ratios`."""
    ax.set_xscale("log")
    log_limit = np.nanmax(np.abs(np.log(odds_ratios)), initial=_MIN_LOG_RATIO) * _RATIO_AXIS_MARGIN
    ax.set_xlim(np.exp(-log_limit), np.exp(log_limit))
    # The narrower the range, the more ticks each decade gets.
    ticks = [1.0] if log_limit > 4 else [1, 2, 5] if log_limit > 1 else [1, 1.25, 1.5, 2, 5, 8]
    ax.xaxis.set_major_locator(LogLocator(subs=ticks))
    ax.xaxis.set_minor_locator(NullLocator())
    ax.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    ax.axvline(1, color="0.3", linewidth=0.8)


def set_row_labels(ax: Axes, labels: Sequence[str]) -> None:
    """Label the positions 0, 1, ... of the y axis, from the top down."""
    ax.set_yticks(range(len(labels)), labels, parse_math=False, size="small")
    ax.set_ylim(len(labels) - 0.4, -0.6)
    ax.tick_params(axis="y", length=0)
    ax.spines["left"].set_visible(False)


def draw_losses(
    loss: Sequence[float],
    validation_loss: Sequence[float],
    best_epoch: int,
    ax: Axes | None,
    label: str | None,
) -> Axes:
    """Plot the training loss by epoch, and any validation loss with a marker at `best_epoch`."""
    ax = prepare_axes(ax)
    [line] = ax.plot(loss, label=label or "training", marker="." if len(loss) == 1 else "")
    if validation_loss:
        ax.plot(
            validation_loss,
            "--o",
            markevery=[best_epoch],
            color=line.get_color() if label else None,
            label=f"{label}, validation" if label else "validation",
        )
    ax.set(xlabel="epoch", ylabel="loss")
    add_legend(ax, *ax.get_legend_handles_labels())
    return ax


def draw_path(
    alphas: Array, coefs: Array, names: Sequence[str] | None, y_label: str, ax: Axes | None
) -> Axes:
    """Plot `coefs`, of shape (alphas, features), against alpha.

    The legend names the first features to become nonzero. Ties go to the larger coefficient.
    """
    ax, order = _prepare_alpha_axes(ax, alphas), np.argsort(-alphas)
    alphas, coefs = alphas[order], coefs[order]
    active = np.flatnonzero(coefs.any(0))
    magnitudes, entry_steps = np.abs(coefs[:, active]).max(0), (coefs[:, active] != 0).argmax(0)
    drawn = active[np.lexsort([-magnitudes, entry_steps])][:_MAX_DRAWN_PATHS]
    named, unnamed = np.split(drawn, [_MAX_NAMED_PATHS])
    ax.plot(alphas, coefs[:, unnamed], color="0.8", linewidth=0.7)
    ax.axhline(0, color="0.3", linewidth=0.7)
    if len(named):
        labels = [f"column {j}" if names is None else shorten_label(names[j]) for j in named]
        marker = "." if len(alphas) <= _MAX_MARKED_ALPHAS else ""
        add_legend(ax, ax.plot(alphas, coefs[:, named], marker=marker), labels)
    ax.set_ylabel(y_label, parse_math=False)
    return ax


def draw_validation_curve(
    alphas: Array,
    l1_ratios: Array,
    means: Array,
    standard_errors: Array,
    selected_alpha: float,
    score_name: str,
    ax: Axes | None,
) -> Axes:
    """Plot the mean held-out scores, of shape (l1_ratios, alphas), against alpha."""
    ax, order = _prepare_alpha_axes(ax, alphas), np.argsort(-alphas)
    alphas, means, standard_errors = alphas[order], means[:, order], standard_errors[:, order]
    for l1_ratio, mean, error in zip(l1_ratios, means, standard_errors, strict=True):
        [line] = ax.plot(alphas, mean, marker=".", label=f"l1_ratio={l1_ratio:g}")
        color = line.get_color()
        ax.fill_between(alphas, mean - error, mean + error, color=color, alpha=0.2, linewidth=0)
    label = f"alpha={selected_alpha:.3g}"
    ax.axvline(selected_alpha, color="0.3", linestyle="--", linewidth=1, label=label)
    ax.set_ylabel(f"{score_name}, \N{PLUS-MINUS SIGN} one standard error")
    add_legend(ax, *ax.get_legend_handles_labels())
    return ax


def _prepare_alpha_axes(ax: Axes | None, alphas: Array) -> Axes:
    """Return axes on which alpha decreases logarithmically from left to right, down to any 0."""
    ax = prepare_axes(ax)
    if alphas.all():
        ax.set_xscale("log")
    elif alphas.any():
        ax.set_xscale("symlog", linthresh=alphas[alphas > 0].min())
    ax.xaxis.set_inverted(True)
    ax.set_xlabel("alpha")
    return ax


def draw_regions(
    grid: tuple[Array, Array],
    log_probabilities: Array,
    points: Array,
    codes: Array | None,
    classes: Sequence[str],
    axis_labels: Sequence[str],
    ax: Axes | None,
) -> Axes:
    """Plot the decision regions of two features, and `points` colored by their class `codes`.

    `grid` holds the x and the y coordinates, and `log_probabilities` has the shape (y, x, classes).
    """
    ax, class_count = prepare_axes(ax), len(classes)
    palette = colormaps["tab10"]
    if class_count > palette.N:
        palette = colormaps["turbo"].resampled(class_count)
    colors = palette(np.arange(class_count))
    log_probabilities = log_probabilities.clip(min=_MIN_LOG_PROBABILITY)
    predicted = log_probabilities.argmax(2)
    second_largest, largest = np.sort(log_probabilities).transpose(2, 0, 1)[-2:]
    for code in np.unique(predicted):
        # The zero contour of the margin over the best other class is a smooth boundary.
        margin = log_probabilities[..., code] - np.where(predicted == code, second_largest, largest)
        levels = [-1e-12, np.inf]  # The lower level is just below 0, to include ties.
        ax.contourf(*grid, margin, levels, colors=[colors[code]], alpha=0.2)
        if (predicted != code).any():
            ax.contour(*grid, margin, [0], colors="0.3", linewidths=0.8)
    ax.set(xlim=grid[0][[0, -1]], ylim=grid[1][[0, -1]])
    fill = "0.3" if codes is None else colors[codes]
    ax.scatter(points[:, 0], points[:, 1], s=16, color=fill, edgecolors="white", linewidths=0.4)
    ax.set_xlabel(shorten_label(axis_labels[0], max_length=60), parse_math=False)
    ax.set_ylabel(shorten_label(axis_labels[1], _MAX_LABEL_LENGTH), parse_math=False)
    if class_count <= _MAX_LEGEND_CLASSES:
        add_legend(ax, [Patch(color=color) for color in colors], classes)
    return ax


def draw_forest(table: CoefficientTable, ax: Axes | None) -> Axes:
    """Plot the odds ratio and the confidence interval of each term but the intercept."""
    columns, classes = table.columns, table.result.classes
    rows = [i for i, term in enumerate(columns["term"]) if term != "Intercept"]
    labels = [shorten_label(columns["term"][i], _MAX_LABEL_LENGTH) for i in rows]
    if "class" in columns:
        class_labels = [shorten_label(str(columns["class"][i])) for i in rows]
        labels = [f"{label}: {term}" for label, term in zip(class_labels, labels, strict=True)]
    log_ratios = np.array([columns[name][rows] for name in ("coef", "low", "high")])
    ax = draw_intervals(labels, log_ratios, True, ax)
    odds = f"of class {classes[1]}" if len(classes) == 2 else f"against class {classes[0]}"
    odds = table.description.odds or odds
    x_label = (
        f"odds ratio {shorten_label(odds)}, with its {100 * table.level:g}% confidence interval"
    )
    ax.set_xlabel(x_label, parse_math=False)
    return ax


def draw_intervals(labels: Sequence[str], values: Array, is_log: bool, ax: Axes | None) -> Axes:
    """Plot the estimates, lower limits and upper limits in `values`, as ratios if `is_log`."""
    ax = prepare_axes(ax, (7, 1 + 0.28 * min(len(labels), _MAX_FOREST_ROWS_TO_SCALE)))
    is_finite = np.isfinite(values[0])
    values = values[:, is_finite]
    values = np.exp(values.clip(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)) if is_log else values
    ax.hlines(np.flatnonzero(is_finite), values[1], values[2])
    ax.plot(values[0], np.flatnonzero(is_finite), "o")
    for row in np.flatnonzero(~is_finite).tolist():
        ax.text(int(is_log), row, " no finite estimate", va="center", color="0.4", size="small")
    if is_log:
        set_odds_ratio_axis(ax, values.ravel())
    else:
        ax.axvline(0, color="0.3", linewidth=0.8)
    set_row_labels(ax, labels)
    return ax
