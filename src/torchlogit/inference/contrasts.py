"""Comparisons between the levels of one variable, as odds ratios or standardized risks.

A standardized risk is the mean probability of the fitted rows, with the variable set to one level
in all of them. Its standard error treats the other variables as fixed.
"""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
lazy import pandas as pd
lazy from scipy.stats import studentized_range

from torchlogit.common.arrays import Array
from torchlogit.common.errors import InputError
from torchlogit.common.progress import ProgressCallback, show_delayed_progress
from torchlogit.inference.covariance import compute_delta_errors
from torchlogit.inference.design_matrices import is_nested, repeat_rows, replace_columns
from torchlogit.inference.distributions import compute_critical_value, compute_p_values
from torchlogit.inference.protocols import Counterfactual, TableSection
from torchlogit.inference.result_table import ResultTable
lazy from torchlogit.report import draw_contrast, to_indexed_frame

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from torchlogit.inference.result import Inference

SCALE_TITLES = {
    "odds_ratio": "Odds ratios",
    "risk_difference": "Risk differences",
    "risk_ratio": "Risk ratios",
}
MAX_COMPARISONS = 5000  # All pairs of 100 levels. Each comparison holds a gradient.
# The names of the result's columns, which a variable in `at` must not replace.
_COLUMN_NAMES = "class", "level", "versus", "estimate", "se", "log_se", "low", "high", "p"


class Contrast(ResultTable):
    """Each `level` of a variable `versus` each earlier one, on one `scale`.

    The columns are `estimate`, `se`, `low`, `high`, `p`, and `p_holm` or `p_tukey`. The interval
    and the p-value of a ratio come from its logarithm, whose standard error is `log_se`.
    """

    _scalar_names = "factor", "scale", "confidence_level"
    factor: str
    scale: str
    confidence_level: float

    @property
    def risks(self) -> pd.DataFrame:
        """The standardized risk of each level, as `estimate` and `se`."""
        if not self._sections:
            raise InputError("risks needs scale='risk_difference' or scale='risk_ratio'.")
        return to_indexed_frame(self._sections[0].columns)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw each comparison with its confidence interval."""
        return draw_contrast(self, ax)


class _Comparisons(NamedTuple):
    """The results at one setting of the other variables. Arrays have a row for each class."""

    estimates: Array
    """Shape (classes, pairs): the differences, in log odds, risk or log risk."""
    errors: Array
    risks: Array | None = None
    """Shape (2, classes, levels): the standardized risks and their standard errors."""


def compute_contrast(
    result: Inference, factor: str, at: Any, scale: str, level: float, adjust: str
) -> Contrast:
    """Return the comparisons that `Inference.contrast` documents."""
    if not isinstance(scale, str) or scale not in SCALE_TITLES:
        raise InputError(f"scale must be one of {list(SCALE_TITLES)}, but it is {scale!r}.")
    if adjust not in ("holm", "tukey"):
        raise InputError(f"adjust must be 'holm' or 'tukey', but it is {adjust!r}.")
    critical_value = compute_critical_value(level, result.residual_df)
    levels, values_by_name = _read_settings(result, factor, at)
    _validate_not_absorbed(result, factor)
    settings = [
        dict(zip(values_by_name, x, strict=True)) for x in product(*values_by_name.values())
    ]
    with show_delayed_progress() as report_progress:
        parts = [
            _compare_levels(result, factor, levels, x, scale, report_progress) for x in settings
        ]

    is_by_class = len(parts[0].estimates) > 1
    classes = list(result.classes[-len(parts[0].estimates) :])
    labels = {f"at {x}" if x in _COLUMN_NAMES else x: y for x, y in values_by_name.items()}
    labels = {x: y for x, y in labels.items() if len(y) > 1}
    labels |= {"class": classes} if is_by_class else {}
    later, earlier = np.tril_indices(len(levels), -1)
    columns = _expand_labels(labels | {"level": [levels[i] for i in later]})
    columns["versus"] = [str(levels[i]) for i in earlier] * (len(columns["level"]) // len(later))
    estimates = np.concatenate([x.estimates for x in parts])
    errors = np.concatenate([x.errors for x in parts])
    limits = estimates - critical_value * errors, estimates + critical_value * errors
    values = {"estimate": estimates, "se": errors, "low": limits[0], "high": limits[1]}
    if scale != "risk_difference":
        ratios = np.exp(estimates)
        values = {"estimate": ratios, "se": ratios * errors, "log_se": errors}
        values |= {"low": np.exp(limits[0]), "high": np.exp(limits[1])}
    values["p"] = compute_p_values(estimates / errors, result.residual_df)
    if adjust == "holm":
        values["p_holm"] = _adjust_by_holm(values["p"])
    else:
        ranges, df = np.abs(estimates / errors) * np.sqrt(2), result.residual_df
        values["p_tukey"] = studentized_range.sf(ranges, len(levels), np.inf if df is None else df)
    columns |= {name: x.ravel() for name, x in values.items()}

    sections = []
    if scale != "odds_ratio":
        risks, risk_errors = np.stack([x.risks for x in parts if x.risks is not None], 1)
        risk_columns = _expand_labels(labels | {"level": levels})
        risk_columns |= {"estimate": risks.ravel(), "se": risk_errors.ravel()}
        sections.append(TableSection("risks", "Standardized risks", risk_columns))
    header = _describe_contrast(result, factor, values_by_name, scale, level)
    notes = []
    if not np.isfinite(errors).all():
        notes.append("Separation, collinearity or too few clusters leave some values undefined.")
    contrast = Contrast(columns, header, notes, sections)
    contrast.factor, contrast.scale, contrast.confidence_level = factor, scale, level
    return contrast


def _read_settings(
    result: Inference, factor: str, at: Any
) -> tuple[list[Any], dict[str, list[Any]]]:
    """Return the levels of `factor` to compare, and the values of each other variable in `at`."""
    if not isinstance(at := {} if at is None else at, Mapping):
        raise InputError(f"at must map variables to values, such as {{'age': 40}}, not {at!r}.")
    variables = result._design.variable_names
    for name in factor, *at:
        if not isinstance(name, str) or name not in variables:
            raise InputError(
                f"{name!r} is not a variable of the model, which has {variables[:20]}."
            )
    values_by_name = {name: list(x) if np.ndim(x) == 1 else [x] for name, x in at.items()}
    for name, values in values_by_name.items():
        if not values or any(np.ndim(x) or x is None or x != x for x in values):
            raise InputError(
                f"at needs a value or a list of values for {name!r}, not {at[name]!r}."
            )
    levels = values_by_name.pop(factor, None) or result._design.find_levels(factor)
    if levels is None or len(levels) < 2:
        raise InputError(
            f"A contrast of {factor!r} needs two or more values to compare. For a number, pass "
            f"them as at={{{factor!r}: [low, high]}}."
        )
    count = np.prod([len(levels) * (len(levels) - 1) / 2, *map(len, values_by_name.values())])
    if count > MAX_COMPARISONS:
        raise InputError(
            f"The contrast of {factor!r} has {count:,.0f} comparisons, and the limit is "
            f"{MAX_COMPARISONS:,}. Select levels with at={{{factor!r}: [...]}}."
        )
    return levels, values_by_name


def _validate_not_absorbed(result: Inference, factor: str) -> None:
    """Raise if the levels' own intercepts include the main effect of the variable `factor`."""
    for codes in result._structure.eliminated_factors:
        is_fitted = result._rows.weights > 0
        values = repeat_rows(pd.factorize(result._design.get_values(factor))[0], result._row_copies)
        if is_nested(codes[is_fitted], values[is_fitted]):
            raise InputError(
                f"{factor!r} is constant within the strata or the levels of a fixed effect, so its "
                "own effect cannot be estimated. To see an interaction, take the contrast of the "
                f"other variable with at={{{factor!r}: [...]}}."
            )


def _expand_labels(labels: Mapping[str, Sequence[Any]]) -> dict[str, Any]:
    """Return a text column for each key of `labels`, with a row for each combination."""
    rows = list(product(*labels.values()))
    return {name: [str(row[index]) for row in rows] for index, name in enumerate(labels)}


def _compare_levels(
    result: Inference,
    factor: str,
    levels: list[Any],
    setting: dict[str, Any],
    scale: str,
    report_progress: ProgressCallback,
) -> _Comparisons:
    design, covariance = result._design, result._covariance
    weights = result._rows.weights.reshape(result._row_copies, -1).sum(0)
    means, risks, gradients = np.zeros((len(levels), len(design.column_names))), [], []
    X = None if scale == "odds_ratio" else design.X
    for index, level in enumerate(levels):
        report_progress(f"Level {index + 1} of {len(levels)}")
        counterfactual = Counterfactual(setting | {factor: level})
        columns, values = design.encode_assignment(counterfactual.values)
        means[index, columns] = values[0] if len(values) == 1 else weights @ values / weights.sum()
        if X is not None:
            rows = repeat_rows(replace_columns(X, columns, values), result._row_copies)
            risk, gradient = result._compute_risks(rows, counterfactual)
            risks.append(risk[result._reported_classes])
            gradients.append(gradient[result._reported_classes])

    later, earlier = np.tril_indices(len(levels), -1)
    changes, indices = means[later] - means[earlier], result._column_indices
    matrix = np.zeros((len(indices), len(changes), result.coef.size))
    for block, coefficients in zip(matrix, indices, strict=True):
        block[:, coefficients] = changes
    log_ratios, ratio_gradients = result._evaluate_combinations(
        matrix.reshape(-1, result.coef.size)
    )
    ratio_errors = compute_delta_errors(ratio_gradients, covariance).reshape(len(indices), -1)
    is_estimable = result._is_estimable(changes)
    if X is None:
        arrays = log_ratios.reshape(ratio_errors.shape), ratio_errors
        return _Comparisons(*np.where(is_estimable, arrays, np.nan))

    # A comparison of risks has a Wald interval only if the odds ratio is finite.
    is_finite = np.isfinite(ratio_gradients).reshape(len(indices), len(changes), -1).all((0, 2))
    has_error = is_estimable & is_finite
    values, derivatives = np.stack(risks, 1), np.stack(gradients, 1)
    table = np.array([values, compute_delta_errors(derivatives, covariance)])
    for row, is_valid in zip(table, [is_estimable, has_error], strict=True):
        row[:, ~np.isin(range(len(levels)), [later[is_valid], earlier[is_valid]])] = np.nan
    if scale == "risk_ratio":
        values, derivatives = np.log(values), derivatives / values[..., None]
    errors = compute_delta_errors(derivatives[:, later] - derivatives[:, earlier], covariance)
    differences = np.where(is_estimable, values[:, later] - values[:, earlier], np.nan)
    return _Comparisons(differences, np.where(has_error, errors, np.nan), table)


def _adjust_by_holm(p_values: Array) -> Array:
    """Return Holm's (1979) adjusted p-values within each row. A NaN is not counted as a test."""
    order = np.argsort(p_values, 1)
    multipliers = np.isfinite(p_values).sum(1, keepdims=True) - np.arange(p_values.shape[1])
    ascending = np.maximum.accumulate(np.take_along_axis(p_values, order, 1) * multipliers, 1)
    return np.take_along_axis(ascending.clip(max=1), order.argsort(1), 1)


def _describe_contrast(
    result: Inference, factor: str, values_by_name: dict[str, list[Any]], scale: str, level: float
) -> list[str]:
    title = f"{SCALE_TITLES[scale]} between levels of {factor}"
    if constants := [f"{x} = {y[0]}" for x, y in values_by_name.items() if len(y) == 1]:
        title += f", at {', '.join(constants)}"
    lines = [title]
    if scale != "odds_ratio":
        outcome = f"class {result.classes[1]}" if len(result.classes) == 2 else "each class"
        lines.append(f"Risk: the probability of {outcome}, averaged over the fitted rows")
    else:
        lines.append(f"Modeled: the odds {result._describe_odds()}")
        modifiers = result._design.find_interacting_variables(factor)
        if names := ", ".join(name for name in modifiers if name not in values_by_name):
            lines.append(f"The log odds ratios are averaged over the fitted rows' {names}.")
    return [*lines, f"Standard errors: {result.cov}. Confidence intervals: {100 * level:g}%, Wald."]
