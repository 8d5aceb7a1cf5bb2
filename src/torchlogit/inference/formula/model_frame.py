"""Build the model frame: the variables that a formula uses, in the rows without a missing value."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import polars as pl

from torchlogit.common.arrays import Array
from torchlogit.common.errors import InputError, warn
from torchlogit.common.forking import make_fork_safe
from torchlogit.common.warning_filters import lock_warning_filters
from torchlogit.fitting.unpenalized import MAX_PARAMETERS
from torchlogit.inference.formula.group_syntax import GroupSyntax
from torchlogit.inference.formula.parser import (
    ParsedFormula,
    create_missing_column_error,
    find_names,
    parse_formula,
    reraise_as_formula_error,
)
from torchlogit.inference.formula.reader import FrameReader, read_training_frame
from torchlogit.inference.formula.sources import SUBTRACTED_TERM, load_source
from torchlogit.inference.formula.syntax import (
    Environment,
    find_category_names,
    restore_names,
    to_alias,
)
from torchlogit.inference.formula.values import (
    align_rows,
    convert_to_numbers,
    set_reference_level,
    to_category,
)
from torchlogit.tables import Dialect, parse_candidates

MAX_EXACT_INTEGER = 2**53  # Larger integers, such as IDs, would merge as floats.
MAX_NUMERIC_LEVELS = 20  # A category with more numeric levels was probably meant as a number.


class ModelFrame(NamedTuple):
    """A parsed formula with its data."""

    formula: ParsedFormula
    frame: pd.DataFrame
    """The columns and the caller's per-row arrays that the formula uses, under their aliases."""
    options: dict[str, Array]
    """The values of the weights, offset, cluster and survey_strata arguments that were passed."""
    environment: Environment
    """The caller's other variables that the formula uses."""
    is_complete: Array
    """Marks the rows of the data that are in `frame`."""
    reader: FrameReader
    group_columns: dict[str, pd.Series]
    """The columns that define strata, fixed effects or random effects."""
    slopes: list[ParsedFormula]
    """The text before the bar of each random term."""


@lock_warning_filters
def build_model_frame(
    syntax: GroupSyntax,
    data: Any,
    options: Mapping[str, Any],
    reference: Mapping[str, Any],
    environment: Environment,
    dialect: Dialect,
    is_ordinal: bool = False,
) -> ModelFrame:
    """Read `data`. Each of the `options` names a column, has a value for each row, or is None."""
    option_columns = [value for value in options.values() if isinstance(value, str)]
    option_columns += syntax.column_names
    formula = " + ".join([syntax.formula, *(term.slopes for term in syntax.random)])
    label_names = [x for name, x in options.items() if name not in ("weights", "offset")]
    categorical_names = {*find_category_names(formula), *reference}
    code_names = categorical_names | _find_code_columns(
        formula, [*label_names, *syntax.column_names]
    )
    source, names, reader = read_training_frame(
        data, formula, dialect, code_names, option_columns, is_ordinal
    )
    if missing_names := [name for name in option_columns if name not in source]:
        raise create_missing_column_error(missing_names[0], names)
    dot_columns = [name for name in source if name not in option_columns]
    parsed, slopes = _parse_all_terms(syntax, names, dot_columns, environment)
    if is_ordinal and set(find_names(parsed.outcome)).intersection(map(to_alias, reference)):
        raise InputError(
            "An ordinal outcome has no reference level. List its levels in ordinal (--ordinal)."
        )

    index = source.index if isinstance(data, pd.DataFrame) else None
    option_values = {
        name: align_rows(name, source[x] if isinstance(x, str) else x, index, len(source))
        for name, x in options.items()
        if x is not None
    }
    all_terms = [term for part in (parsed, *slopes) for term in part.terms]
    terms = {parsed.outcome, *(factor.expr for term in all_terms for factor in term.factors)}
    variables = {
        name: pd.Series(
            align_rows(name, values, index, len(source)), source.index, _get_dtype(values)
        )
        for alias, values in environment.variables.items()
        if alias in parsed.names
        and (name := restore_names(alias)) not in names
        and _is_row_variable(values, source.index, is_term=alias in terms)
    }
    used = source[[name for name in parsed.column_names if name in source]]
    # A caller's array that is a whole term acts as a column, so its missing values drop rows.
    for name in [name for name in variables if to_alias(name) in terms]:
        used[name] = variables.pop(name)
    groups = source[syntax.column_names]
    is_complete = _find_complete_rows([used, groups], option_values.values())
    used, groups = (x if is_complete.all() else x[is_complete] for x in (used, groups))

    if index is not None:
        categorical_names |= {x for x in used if x in source and data[x].dtype == "category"}
    columns = _convert_columns(used, {*categorical_names, restore_names(parsed.outcome)}, reference)
    # An expression may fill the missing values of the other variables, so they drop no row.
    columns |= {to_alias(name): values[is_complete] for name, values in variables.items()}
    frame = pd.DataFrame(columns, used.index, copy=False)
    other_names = parsed.names.difference(frame)
    environment = Environment({x: y for x, y in environment.variables.items() if x in other_names})
    option_values = {name: values[is_complete] for name, values in option_values.items()}
    return ModelFrame(
        parsed, frame, option_values, environment, is_complete, reader, dict(groups.items()), slopes
    )


def _parse_all_terms(
    syntax: GroupSyntax, names: list[str], dot_columns: list[str], environment: Environment
) -> tuple[ParsedFormula, list[ParsedFormula]]:
    """Parse the formula and its random slopes. The first result lists the names that any uses."""
    left = syntax.formula.partition("~")[0]
    texts = [syntax.formula, *(f"{left}~ {term.slopes}" for term in syntax.random)]
    parts = [parse_formula(text, names, dot_columns, environment) for text in texts]
    used_names = {name for part in parts for name in part.column_names}
    parsed = parts[0]._replace(
        column_names=[name for name in names if name in used_names],
        names={name for part in parts for name in part.names},
    )
    return parsed, parts[1:]


@make_fork_safe
def load_column_codes(
    data: Any, formula: str, dialect: Dialect, is_complete: Array, excluded_name: object
) -> list[Array]:
    """Return a code for each value in the complete rows, for every column but `excluded_name`."""
    source = load_source(data, f"{formula} + .", dialect)
    columns = {x.name: x.hash().to_numpy() for x in source.table.cells} | source.typed
    return [
        pd.factorize(values, use_na_sentinel=False)[0][is_complete]
        for name, values in columns.items()
        if name != excluded_name
    ]


def _find_code_columns(formula: str, label_options: Iterable[Any]) -> set[str]:
    """Return the columns of labels, to read as categories, that the formula does not also use."""
    names = (option for option in label_options if isinstance(option, str))
    text = SUBTRACTED_TERM.sub(" ", formula)
    return {x for x in names if not re.search(rf"(?<![\w.]){re.escape(x)}(?![\w.])", text)}


def _get_dtype(variable: Any) -> Any:
    """Return float for integers, as for a column, and otherwise the dtype of a Series."""
    if pd.api.types.is_integer_dtype(variable):
        return float
    return variable.dtype if isinstance(variable, pd.Series) else None


def _is_row_variable(values: Any, index: pd.Index, is_term: bool) -> bool:
    """Return whether a variable of the caller has one value for each row of the data.

    Inside an expression, a Series with other labels may be a lookup table instead.
    """
    if isinstance(values, np.ndarray) or (is_term and isinstance(values, list | tuple)):
        return np.shape(values) == (len(index),)
    if not isinstance(values, pd.Series) or len(values) != len(index):
        return False
    return (
        is_term
        or values.index.equals(index)
        or (values.index.is_unique and bool(index.isin(values.index).all()))
    )


def _find_complete_rows(frames: list[pd.DataFrame], option_values: Iterable[Array]) -> Array:
    is_complete = np.ones(len(frames[0]), bool)
    for column in (column for frame in frames for _, column in frame.items()):
        is_complete &= pd.notna(column.to_numpy() if column.dtype == float else column.array)
    for values in option_values:
        is_complete &= ~pd.isna(values).reshape(len(values), -1).any(1)
    if not is_complete.any():
        empty_names = {name: None for x in frames for name in x if x[name].isna().all()}
        causes = [f" {name!r} is missing in every row." for name in empty_names]
        raise InputError(
            f"No row is left once those with a missing value are dropped.{''.join(causes)}"
        )
    return is_complete


def _convert_columns(
    frame: pd.DataFrame, intended_categories: Collection[str], reference: Mapping[str, Any]
) -> dict[str, pd.Series]:
    """Return the columns by alias, with their final dtypes and `reference` levels."""
    columns = {
        to_alias(name): _convert_column(column, name in intended_categories)
        for name, column in frame.items()
    }
    for name, level in reference.items():
        if (alias := to_alias(name)) not in columns:
            raise create_missing_column_error(name, list(frame))
        with reraise_as_formula_error():
            columns[alias] = set_reference_level(columns[alias], level)
    return columns


def _convert_column(column: pd.Series, is_intended_category: bool) -> pd.Series:
    """Return numbers as floats, whose powers cannot overflow, and text or IDs as a category."""
    column, name = convert_to_numbers(column.infer_objects()), column.name
    if pd.api.types.is_bool_dtype(column) and column.dtype != "category":
        return column.astype(bool)
    has_long_ids = pd.api.types.is_integer_dtype(column) and column.max() > MAX_EXACT_INTEGER
    if pd.api.types.is_numeric_dtype(column) and not has_long_ids:
        return column.astype(float)
    column = to_category(column)
    if not is_intended_category:
        _warn_of_numeric_levels(column)
    if (level_count := len(column.cat.categories)) > MAX_PARAMETERS:
        raise InputError(
            f"Column {name!r} has {level_count:,} levels, and a model may have {MAX_PARAMETERS:,} "
            "coefficients."
        )
    return column


@make_fork_safe
def _warn_of_numeric_levels(column: pd.Series) -> None:
    """Warn if a category is mostly numbers, since its text may be a typo or a note such as "<5"."""
    levels = column.cat.categories
    if levels.inferred_type not in ("string", "mixed", "mixed-integer"):
        return
    spellings = list(map(str, levels.tolist()))
    if not any(re.match(r"\W{0,2}\d", spelling) for spelling in spellings):
        return
    if len(spellings) <= MAX_NUMERIC_LEVELS and all(re.fullmatch(r"\d+\+?", x) for x in spellings):
        return  # A few counts with an open top level, as in 0, 1, 2 and 3+, are a usual category.
    candidates = parse_candidates(pl.Series(spellings), "number", None).values()
    is_number = max((x.is_not_nan().fill_null(False).to_numpy() for x in candidates), key=np.sum)
    is_numeric_row = is_number[column.cat.codes]
    is_mostly_numeric = is_numeric_row.mean() > 0.5 or is_number.sum() > MAX_NUMERIC_LEVELS
    if is_mostly_numeric and not is_number.all():
        row, name = is_numeric_row.argmin(), column.name
        warn(
            f"Column {name!r} mixes numbers with text, such as {column.iloc[row]!r} in row "
            f"{column.index[row]}, so it is a category of {len(levels):,} levels. Correct or empty "
            f"those cells, or write C({name}) if a category is meant."
        )
