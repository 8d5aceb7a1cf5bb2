"""Summarize a model by odds ratios, which come from changing one column of a typical row.

Without interactions or hidden layers, an odds ratio is the same for every row. Text columns are
summarized by their most influential terms instead.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from statistics import NormalDist
from typing import Any, NamedTuple, cast

import numpy as np

from torchlogit.common.arrays import Array
from torchlogit.model import (
    CellValue,
    Effect,
    Predictor,
    TopWords,
    build_column_from_values,
    format_value,
)
from torchlogit.tables import (
    MIN_ROW_COUNT,
    CategoricalColumn,
    Column,
    Columns,
    ColumnType,
    NumberEncoder,
    NumericColumn,
    encode_sparse,
    round_quantiles,
    select_levels,
    take_rows,
)

type ContrastErrors = Callable[[Array, int, int], Array]
"""Takes a (changes, features) matrix of differences between encoded rows, a class index and a
reference class index. Returns the standard error of the log odds ratio of each change."""
type EncoderSlices = list[tuple[Any, slice]]
"""The encoders that read one column, each with its slice of the encoded features."""

# These bound the size of the report and of the model file.
_MAX_EFFECTS, _MAX_CHANGES_PER_COLUMN, _MAX_EVALUATED_LEVELS = 2000, 12, 2000
_MAX_TOP_WORDS, _MAX_TOP_WORD_CLASSES = 15, 6
_MAX_LOG_ODDS_RATIO = 50.0  # The limit keeps odds ratios and their intervals finite.
_Z_95 = NormalDist().inv_cdf(0.975)
_PERMUTED_ROWS = 300  # Permutation importance only ranks the columns, so few rows suffice.
_FINITE_DIFFERENCE_STEP = 1e-3  # Small enough to seldom cross the breakpoint of a ReLU.
# A nonlinear effect is reported as changes from the typical value to these quantiles. Their
# `_Change.std` is close to that of a binary column, which is at most 0.5.
_SHOWN_QUANTILES, _QUANTILE_CHANGE_STD = [0.05, 0.25, 0.75, 0.95], 0.4
_PERIOD_DAYS = {"year": 365.25, "30 days": 30.0, "week": 7.0, "day": 1.0, "hour": 1 / 24}
_MAX_EXACT_VALUE = 1e6  # A larger value of a two-valued column can be an identification number.
_PREVIEW_ROWS = 1000  # The leading values that decide whether a column holds integers.


class _Change(NamedTuple):
    """A change of one column from the value `before` to the value `after`."""

    description: str
    before: CellValue
    after: CellValue
    std: float
    """The column's standard deviation in units of this change, or sqrt(p * (1 - p)) for a level
    with frequency p. Changes are ranked by its product with the magnitude of the log odds ratio."""


def compute_typical_values(columns: Columns) -> dict[str, CellValue]:
    """Return each number's rounded median, each category's mode, and None for a text."""
    values: dict[str, CellValue] = dict.fromkeys(columns)
    for name, column in columns.items():
        if isinstance(column, CategoricalColumn):
            if (counts := _count_stored_levels(column)).any():
                values[name] = column.spellings[int(counts.argmax())]
        elif isinstance(column, NumericColumn) and len(numbers := column.non_missing_values):
            [values[name]] = round_quantiles(numbers, np.median(numbers, keepdims=True))
    return values


def _count_stored_levels(column: CategoricalColumn) -> Array:
    """Return each level's row count, or 0 if privacy forbids storing the level in the model."""
    counts = column.counts
    return counts * select_levels(column, counts)


def compute_effects(
    predictor: Predictor,
    columns: Columns,
    column_types: Mapping[str, ColumnType],
    typical_values: Mapping[str, CellValue],
    classes: Sequence[str],
    reference_class: int,
    compute_errors: ContrastErrors | None,
) -> tuple[Effect, ...]:
    """Return the odds ratios against `reference_class`, with the most influential column first.

    `columns` holds training rows, and `typical_values` defines the row whose columns are changed.
    With `compute_errors`, the effects have 95% confidence intervals.
    """

    def build_values(name: str, values: Sequence[CellValue]) -> Column:
        if isinstance(column := columns[name], CategoricalColumn):
            return column.encode_spellings(values)  # Parsing would take milliseconds per column.
        return build_column_from_values(name, values, column_types)

    # A step from the typical date can pass the clipping bounds, which would understate the trend.
    number_encoders = {x.column: x for x in predictor.encoder.numbers}
    unbounded = tuple(replace(x, bounds=None) for x in number_encoders.values())
    encoder, weight = replace(predictor.encoder, numbers=unbounded), predictor.layers[0].weight
    typical_row = {name: build_values(name, [value]) for name, value in typical_values.items()}
    typical_preactivations = predictor.apply_first_layer(encoder.encode(typical_row))
    encoders_by_column = defaultdict[str, EncoderSlices](list)
    for item, feature_slice in zip(encoder.encoders, encoder.feature_slices, strict=True):
        for name in set(item.source_columns):
            encoders_by_column[name].append((item, feature_slice))
    is_linear = len(predictor.layers) == 1
    nonlinear_names = {x.column for x in encoder.splines} if is_linear else set(columns)
    is_additive = is_linear and all(len(x.source_columns) == 1 for x in encoder.encoders)
    permutation = None if is_additive else _PermutationImportance(predictor, columns)
    other_classes = [code for code in range(len(classes)) if code != reference_class]

    def compute_column_effects(name: str, changes: list[_Change]) -> tuple[float, list[Effect]]:
        """Return the importance of column `name`, and the effects of its largest changes."""
        # Row 0 is the typical row. Rows 2i + 1 and 2i + 2 are before and after change i.
        values = [typical_values[name], *(value for x in changes for value in (x.before, x.after))]
        encoders = encoders_by_column[name]
        inputs = {source for item, _ in encoders for source in item.source_columns}
        rows = {source: typical_row[source].take(np.zeros(len(values), int)) for source in inputs}
        rows[name] = build_values(name, values)
        blocks = [(encode_sparse([item], rows), features) for item, features in encoders]
        # The part of each row's preactivations that depends on column `name`.
        terms: Array = np.sum([block @ weight[features] for block, features in blocks], 0)
        logits = predictor.compute_logits(typical_preactivations + terms[1:] - terms[0])
        logit_changes = logits[1::2] - logits[::2]
        log_ratios = logit_changes - logit_changes[:, [reference_class]]
        log_ratios = log_ratios.clip(-_MAX_LOG_ODDS_RATIO, _MAX_LOG_ODDS_RATIO)
        magnitudes = np.linalg.norm(log_ratios, axis=1) * [change.std for change in changes]
        shown = np.sort(np.argsort(-magnitudes, kind="stable")[:_MAX_CHANGES_PER_COLUMN])
        reference = classes[reference_class]
        effects = [
            Effect(name, changes[i].description, classes[k], reference, math.exp(log_ratios[i, k]))
            for i in shown.tolist()
            for k in other_classes
        ]
        if compute_errors:
            differences = np.zeros((len(shown), encoder.feature_count))
            for block, features in blocks:
                differences[:, features] = (block[2 * shown + 2] - block[2 * shown + 1]).toarray()
            errors = [compute_errors(differences, k, reference_class) for k in other_classes]
            effects = list(map(_add_interval, effects, np.transpose(errors).ravel(), strict=True))
        if permutation:
            return permutation.measure(name, encoders), effects
        return float(np.linalg.norm(magnitudes)), effects

    results = []
    for name, column in columns.items():
        if isinstance(column, CategoricalColumn):
            changes = _list_level_changes(column, typical_values[name])
        elif name in number_encoders and isinstance(typical := typical_values[name], float):
            is_nonlinear = name in nonlinear_names
            changes = _list_number_changes(
                cast(NumericColumn, column),
                column_types[name],
                typical,
                number_encoders[name],
                is_nonlinear,
            )
        else:
            continue
        if changes:
            results.append(compute_column_effects(name, changes))
    results.sort(key=lambda result: -result[0])
    return tuple(effect for _, effects in results for effect in effects)[:_MAX_EFFECTS]


class _PermutationImportance:
    """Measures column importance on training rows, since one typical row hides interactions."""

    def __init__(self, predictor: Predictor, columns: Columns) -> None:
        row_count, rng = len(next(iter(columns.values())).is_missing), np.random.default_rng(0)
        self._predictor = predictor
        self._rows = take_rows(columns, np.sort(rng.permutation(row_count)[:_PERMUTED_ROWS]))
        self._preactivations = predictor.apply_first_layer(predictor.encoder.encode(self._rows))
        self._logits = predictor.compute_logits(self._preactivations)
        self._order = rng.permutation(len(self._logits))

    def measure(self, name: str, encoders: EncoderSlices) -> float:
        """Return the mean variance across classes of the logit change from permuting a column."""
        rows, weight = self._rows, self._predictor.layers[0].weight
        permuted = {**rows, name: rows[name].take(self._order)}
        change = sum(
            (encode_sparse([encoder], permuted) - encode_sparse([encoder], rows)) @ weight[features]
            for encoder, features in encoders
        )
        logits = self._predictor.compute_logits(self._preactivations + change)
        return float((logits - self._logits).var(1).mean())


def _add_interval(effect: Effect, standard_error: float) -> Effect:
    """Return `effect` with its Wald interval, unless the standard error is undefined."""
    if math.isnan(standard_error):
        return effect
    factor = math.exp(min(_Z_95 * standard_error, _MAX_LOG_ODDS_RATIO))
    return replace(effect, low=effect.odds_ratio / factor, high=effect.odds_ratio * factor)


def _list_level_changes(column: CategoricalColumn, typical: CellValue) -> list[_Change]:
    """Return a change from the most frequent level to each other stored level."""
    counts, changes = _count_stored_levels(column), []
    for code in np.argsort(-counts, kind="stable")[1:_MAX_EVALUATED_LEVELS].tolist():
        if counts[code]:
            level, std = (
                column.spellings[code],
                _compute_indicator_std(counts[code] / len(column.codes)),
            )
            description = f"{level or 'missing'}, not {typical or 'missing'}"
            changes.append(_Change(description, typical, level, std))
    return changes


def _list_number_changes(
    column: NumericColumn,
    column_type: ColumnType,
    typical: float,
    encoder: NumberEncoder,
    is_nonlinear: bool,
) -> list[_Change]:
    """Return the changes of a numeric or date column, including any change to a missing value."""
    values, changes = column.non_missing_values, list[_Change]()
    is_encoded_as_constant = encoder.bounds == (encoder.mean, encoder.mean)
    if values.min() < values.max() and not is_encoded_as_constant:
        changes += _list_value_changes(values, column_type, typical, encoder.scale, is_nonlinear)
    if encoder.has_indicator:
        description = f"missing, not {format_value(typical, column_type)}"
        std = _compute_indicator_std(column.is_missing.mean())
        changes.append(_Change(description, typical, None, std))
    return changes


def _list_value_changes(
    values: Array, column_type: ColumnType, typical: float, std: float, is_nonlinear: bool
) -> list[_Change]:
    """Return the changes to report for a column whose non-missing values are `values`.

    A two-valued column changes from the lower to the higher value, if both may be disclosed. A
    nonlinear column changes from `typical` to quantiles. Any other increases by a rounded step.
    """

    def describe_change(before: float, after: float, change_std: float) -> _Change:
        labels = (format_value(value, column_type) for value in (after, before))
        return _Change(", not ".join(labels), before, after, change_std)

    low, high = float(values.min()), float(values.max())
    low_count, high_count = np.count_nonzero(values == low), np.count_nonzero(values == high)
    is_binary = low_count + high_count == len(values)
    may_disclose = min(low_count, high_count) >= MIN_ROW_COUNT or (low, high) == (0, 1)
    if is_binary and may_disclose and max(-low, high) < _MAX_EXACT_VALUE:
        return [describe_change(low, high, _compute_indicator_std(high_count / len(values)))]
    if is_nonlinear and not is_binary:
        quantiles = round_quantiles(values, np.quantile(values, _SHOWN_QUANTILES, method="nearest"))
        shown = sorted(set(quantiles) - {typical})
        return [describe_change(typical, value, _QUANTILE_CHANGE_STD) for value in shown]
    is_integer = not (values[:_PREVIEW_ROWS] % 1).any()
    description, step = _choose_round_step(std, column_type, is_integer)
    return [_Change(description, typical, typical + step, std / step)]


def _compute_indicator_std(fraction: float | np.floating) -> float:
    return math.sqrt(fraction * (1 - fraction))


def _choose_round_step(std: float, column_type: ColumnType, is_integer: bool) -> tuple[str, float]:
    """Return a description and a step near `std`: a period, or 1, 2 or 5 times a power of ten."""
    if column_type == "date":
        period = min(_PERIOD_DAYS, key=lambda name: abs(math.log(_PERIOD_DAYS[name] / std)))
        return f"per {period} later", _PERIOD_DAYS[period]
    power = 10.0 ** math.floor(math.log10(std))
    step = power * min((1, 2, 5, 10), key=lambda digit: abs(math.log(digit * power / std)))
    step = max(step, 1.0) if is_integer else step
    return f"per {format_value(step, column_type)} more", step


def find_top_words(
    predictor: Predictor, classes: Sequence[str], class_totals: Array
) -> tuple[TopWords, ...]:
    """Return the terms with the largest logit gradients, per text column and frequent class."""
    top_words, class_count = [], len(classes)
    shown_classes = sorted(
        np.argsort(-class_totals, kind="stable")[:_MAX_TOP_WORD_CLASSES].tolist()
    )
    for text, feature_slice in predictor.encoder.get_text_slices():
        gradients = _compute_logit_gradients(predictor, feature_slice)
        # Each class is compared with the mean of the other classes.
        gradients = (gradients - gradients.mean(1, keepdims=True)) * class_count / (class_count - 1)
        for code in shown_classes:
            indices = np.argsort(-gradients[:, code])[:_MAX_TOP_WORDS]
            if len(indices := indices[gradients[indices, code] > 0]):
                terms, weights = text.vocabulary.format_terms(indices), gradients[indices, code]
                top_words.append(
                    TopWords(text.column, classes[code], tuple(terms), tuple(weights.tolist()))
                )
    return tuple(top_words)


def _compute_logit_gradients(predictor: Predictor, feature_slice: slice) -> Array:
    """Return the (features, classes) derivatives of the logits at the mean training row."""
    preactivations = predictor.apply_first_layer(predictor.feature_means[None])
    steps = _FINITE_DIFFERENCE_STEP * predictor.layers[0].weight[feature_slice]
    shifted_logits = predictor.compute_logits(preactivations + steps)
    return (shifted_logits - predictor.compute_logits(preactivations)) / _FINITE_DIFFERENCE_STEP
