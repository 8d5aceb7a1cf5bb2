"""Number formats, and the tables of text that the terminal and the HTML report both show."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torchlogit.metrics import Assessment, Scores
    from torchlogit.model import Effect, Model

UNDEFINED = "-"
"""What is shown in place of a value that is NaN."""

_SCORE_TITLES = {
    "accuracy": "Accuracy",
    "auc": "AUC",
    "average_precision": "Average precision",
    "log_loss": "Log loss",
    "brier": "Brier score",
    "calibration_slope": "Calibration slope",
    "macro_f1": "Macro F1",
}
# A confusion matrix of more classes is too wide for a terminal.
_MAX_MATRIX_CLASSES = 12
# A smaller p-value would need a third digit in its exponent.
_MIN_PRINTED_P_VALUE = 1e-99


class TextTable(NamedTuple):
    """A table of strings, whose first `text_column_count` columns are text and the rest numbers."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_column_count: int = 1


def escape_control_characters(text: str) -> str:
    """Replace each unprintable character, which a terminal might obey, by its escape sequence."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def format_number(value: float, digit_count: int = 4) -> str:
    """Return `value` with `digit_count` significant digits."""
    return UNDEFINED if math.isnan(value) else f"{value:#.{digit_count}g}".rstrip(".")


def format_p_value(value: float) -> str:
    return f"<{_MIN_PRINTED_P_VALUE}" if value < _MIN_PRINTED_P_VALUE else format_number(value, 3)


def format_score(value: float) -> str:
    return f"{value:.3f}" if math.isfinite(value) else UNDEFINED


def format_interval(interval: tuple[float, float]) -> str:
    low, high = interval
    return f"{low:.3f} to {high:.3f}" if math.isfinite(low + high) else UNDEFINED


def format_percent(fraction: float) -> str:
    """Return a whole percentage, with one decimal near 0% and 100%, where rounding misleads."""
    is_whole = 0.05 <= fraction <= 0.95 or fraction in (0, 1)
    return f"{fraction:.0%}" if is_whole else f"{fraction:.1%}"


def format_count(count: float) -> str:
    """Return a number of rows. A weighted count can be fractional."""
    return f"{count:,.0f}" if count % 1 == 0 or count >= 100 else f"{count:.3g}"


def format_odds_ratio(value: float) -> str:
    """Return an odds ratio with at least two significant digits."""
    if 100 <= value < 1e6:
        return f"{value:,.0f}"
    return f"{value:.2f}" if 0.1 <= value < 100 else f"{value:.2g}"


def tabulate_model_scores(model: Model) -> TextTable:
    """Return the test scores beside those of the baseline and of the other splits."""
    splits = {"baseline": model.baseline, "validation": model.validation, "training": model.train}
    return tabulate_scores(model.test, {name: split for name, split in splits.items() if split})


def tabulate_scores(test: Assessment, other_splits: Mapping[str, Assessment]) -> TextTable:
    """Return the main scores of `test` with their intervals, and a column for each other split."""
    test_scores, *other_scores = (split.measures() for split in (test, *other_splits.values()))
    rows = [
        [
            title,
            format_score(test_scores[name]),
            format_interval(test.intervals[name]),
            *(format_score(scores[name]) for scores in other_scores),
        ]
        for name, title in _SCORE_TITLES.items()
    ]
    return TextTable(["", "test", "95% CI", *other_splits], rows)


def tabulate_classes(
    scores: Scores, classes: Sequence[str], intervals_from: Assessment | None = None
) -> TextTable:
    """Return the precision, recall and F1 score of each class, and their two means."""
    means = "macro", "weighted"
    columns = []
    for name in "precision", "recall", "f1":
        cells = list(map(format_score, [*getattr(scores, name), *scores.compute_averages(name)]))
        if intervals_from:
            intervals = [
                *intervals_from.class_intervals[name],
                *(intervals_from.intervals[f"{mean}_{name}"] for mean in means),
            ]
            cells = [f"{x} ({format_interval(y)})" for x, y in zip(cells, intervals, strict=True)]
        columns.append(cells)
    total = sum(scores.support)
    counts = map(format_count, [*scores.support, total, total])
    rows = list(zip([*classes, *means], *columns, counts, strict=True))
    count_title = "rows" if total == scores.rows else "weight"
    return TextTable(["class", "precision", "recall", "F1", count_title], rows)


def tabulate_confusion(scores: Scores, classes: Sequence[str]) -> TextTable:
    """Return the confusion matrix, or for many classes the correct and incorrect rows of each."""
    labeled_rows = list(zip(classes, scores.confusion, strict=True))
    if len(classes) <= _MAX_MATRIX_CLASSES:
        rows = [[label, *map(format_count, counts)] for label, counts in labeled_rows]
        return TextTable(["actual \\ predicted", *classes], rows)
    rows = [
        [label, format_count(counts[i]), format_count(sum(counts) - counts[i])]
        for i, (label, counts) in enumerate(labeled_rows)
    ]
    return TextTable(["actual", "correct", "incorrect"], rows)


def tabulate_subgroups(model: Model, scores: Assessment) -> list[TextTable]:
    """Return a table for each column of `scores.subgroups`, with a row for each level."""
    titles = ["rows", "accuracy", "95% CI", "baseline", "AUC", "log loss"]
    if model.positive is not None:
        titles += ["precision", "recall"]
    return [
        TextTable([column, *titles], [[x, *_format_subgroup(model, levels[x])] for x in levels])
        for column, levels in scores.subgroups.items()
    ]


def _format_subgroup(model: Model, scores: Assessment) -> list[str]:
    cells = [
        format_count(scores.rows),
        format_score(scores.accuracy),
        format_interval(scores.intervals["accuracy"]),
        *map(format_score, (scores.baseline_accuracy, scores.auc, scores.log_loss)),
    ]
    if model.positive is not None:
        index = model.positive_index
        is_predicted = any(counts[index] for counts in scores.confusion)
        cells.append(format_score(scores.precision[index]) if is_predicted else UNDEFINED)
        cells.append(format_score(scores.recall[index]) if scores.support[index] else UNDEFINED)
    return cells


def tabulate_effects(effects: Sequence[Effect], is_binary: bool) -> TextTable:
    """Return the odds ratio of each effect, and its class unless the model `is_binary`."""

    def format_effect(effect: Effect) -> str:
        text = format_odds_ratio(effect.odds_ratio)
        if effect.low and effect.high:
            text += f" ({format_odds_ratio(effect.low)} to {format_odds_ratio(effect.high)})"
        return text

    titles = ["column", "change"] if is_binary else ["column", "change", "class"]
    rows = [[*(x.column, x.change, x.label)[: len(titles)], format_effect(x)] for x in effects]
    ratio_title = "odds ratio (95% CI)" if any(x.low for x in effects) else "odds ratio"
    return TextTable([*titles, ratio_title], rows, len(titles))


def tabulate_used_columns(model: Model) -> TextTable:
    """Return the names of the model's input columns, with one row for each column type."""
    names_by_type = defaultdict(list)
    for name, column_type in model.schema.column_types.items():
        names_by_type[column_type].append(name)
    rows = [[f"{key} ({len(names)})", ", ".join(names)] for key, names in names_by_type.items()]
    return TextTable([], rows, 2)


def tabulate_excluded_columns(model: Model) -> TextTable:
    """Return the name of each excluded column, and the reason."""
    return TextTable([], list(model.excluded.items()), 2)
