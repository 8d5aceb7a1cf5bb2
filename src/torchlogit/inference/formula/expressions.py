"""Evaluate the Python expressions of a formula, on the training rows and on new rows."""

import ast
import operator
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import pandas as pd
from formulaic.materializers.types import FactorValues
from formulaic.transforms.contrasts import PolyContrasts
from pandas.api.types import is_float_dtype

from torchlogit.common.arrays import Array
from torchlogit.common.errors import InputError
from torchlogit.common.warning_filters import lock_warning_filters
from torchlogit.inference.formula.factors import CodedCategory
from torchlogit.inference.formula.functions import mask_missing, to_logical
from torchlogit.inference.formula.parser import find_names, get_function_name
from torchlogit.inference.formula.syntax import restore_names
from torchlogit.inference.formula.values import (
    align_rows,
    convert_constant,
    convert_to_numbers,
    set_reference_level,
    to_category,
    validate_levels,
)

MAX_PROBE_ROWS = 1000  # The size of the batch that tests for dependence on other rows.
MAX_PROBE_COLUMNS = 8  # The extreme rows of this many columns are also evaluated alone.
# A row may differ between batches by these fractions of its value and of its column's maximum.
RELATIVE_TOLERANCE, COLUMN_TOLERANCE = 1e-9, 1e-12
_COMPARISONS = {
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
}


def _compare(name: str, left: Any, right: Any) -> Any:
    """Apply `operator.<name>`. As in R, the result is missing where an operand is missing."""
    left, right = convert_constant(left, right), convert_constant(right, left)
    is_missing = np.asarray(pd.isna(left)) | np.asarray(pd.isna(right))
    return mask_missing(getattr(operator, name)(left, right), is_missing)


def _is_in(values: Any, candidates: Any) -> Any:
    if isinstance(candidates, list | tuple | set):
        candidates = [convert_constant(x, values) for x in candidates]
    return values.isin(candidates) if hasattr(values, "isin") else np.isin(values, candidates)


def _count_booleans(values: Any) -> Any:
    """Return booleans as 0 and 1, since pandas treats unary minus on them as "not"."""
    return values * 1 if pd.api.types.is_bool_dtype(getattr(values, "dtype", None)) else values


def _add(left: Any, right: Any) -> Any:
    """Add, but raise for two booleans, which R adds as integers and NumPy combines by "or"."""
    if pd.api.types.is_bool_dtype(total := left + right):
        raise ValueError(
            "it adds true and false. Write 1 * a + b to count them, or a | b for either"
        )
    return total


_HOOKS = {
    "__add": _add,
    "__and": lambda left, right: to_logical(left) & to_logical(right),
    "__compare": _compare,
    "__isin": _is_in,
    "__not": lambda values: to_logical(values) ^ True,
    "__number": _count_booleans,
    "__or": lambda left, right: to_logical(left) | to_logical(right),
}


class _HookInserter(ast.NodeTransformer):
    """Rewrite each call as `Expression._call`, and operators as `_HOOKS`, for R's semantics."""

    def __init__(self) -> None:
        self._call_indices = count()

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Lambda | ast.ListComp | ast.DictComp | ast.GeneratorExp):
            return node  # Its body runs once for each element, so a call has no single state.
        match node := self.generic_visit(node):
            case ast.Call(ast.Attribute(values, "isin"), [candidates], []):
                return ast.Call(ast.Name("__isin"), [values, candidates])
            case ast.Call(function, arguments, keywords):
                index = ast.Constant(next(self._call_indices))
                return ast.Call(ast.Name("__call"), [index, function, *arguments], keywords)
            case ast.BinOp(left, ast.Add() | ast.BitAnd() | ast.BitOr() as symbol, right):
                name = {ast.Add: "__add", ast.BitAnd: "__and", ast.BitOr: "__or"}[type(symbol)]
                return ast.Call(ast.Name(name), [left, right])
            case ast.BinOp(left, ast.Sub(), right):
                return ast.BinOp(ast.Call(ast.Name("__number"), [left]), ast.Sub(), right)
            case ast.UnaryOp(ast.USub(), operand):
                return ast.UnaryOp(ast.USub(), ast.Call(ast.Name("__number"), [operand]))
            case ast.UnaryOp(ast.Not(), operand):
                return ast.Call(ast.Name("__not"), [operand])
            case ast.Compare(left, [comparison], [right]) if type(comparison) in _COMPARISONS:
                method = ast.Constant(_COMPARISONS[type(comparison)])
                return ast.Call(ast.Name("__compare"), [method, left, right])
        return node


def _is_aggregate(value: Any, row_count: int) -> bool:
    """Return whether `value` summarizes the rows, as a mean or a table of quantiles does."""
    value = getattr(value, "__wrapped__", value)
    is_array = isinstance(value, np.ndarray | pd.Series | pd.DataFrame)
    return row_count not in value.shape if is_array else pd.api.types.is_scalar(value)


class Expression:
    """One expression, such as log(x - x.mean()), with its state from the training rows.

    The first evaluation stores knots, levels and aggregates, and later ones reuse them.
    """

    def __init__(self, code: str, environment: Mapping[str, Any]) -> None:
        self.code, self.names, self._environment = code, find_names(code), environment
        self.levels: pd.Index | None = None
        self._base_level: Any = None
        self._is_fitted = False
        self._states: dict[int, dict[str, Any]] = {}
        self._aggregates: dict[int, Any] = {}

    def _call(self, row_count: int, index: int, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Make call number `index` of the expression, with its state from the training rows."""
        if index in self._aggregates:
            return self._aggregates[index]
        # Convert R's dotted keywords, which arrive as aliases: Boundary.knots to boundary_knots.
        kwargs = {
            name.replace(".", "_").lower() if "." in (name := restore_names(key)) else name: value
            for key, value in kwargs.items()
        }
        if getattr(function, "__is_stateful_transform__", False):
            kwargs["_state"] = self._states.setdefault(index, {})
        is_conversion = function is pd.to_datetime or function is pd.to_timedelta
        if is_conversion and args and is_float_dtype(args[0]) and "format" not in kwargs:
            # The column is already in days or seconds, and pandas would assume nanoseconds.
            kwargs.setdefault("unit", "D" if function is pd.to_datetime else "s")
        value = function(*args, **kwargs)
        if not self._is_fitted and _is_aggregate(value, row_count):
            self._aggregates[index] = value
        return value

    def _compute_values(self, frame: pd.DataFrame) -> Any:
        """Return the value for each row: a Series, a `CodedCategory`, or several columns."""
        variables = {
            x: self._environment[x] for x in self.names if x in self._environment and x not in frame
        }
        columns = {name: frame[name] for name in self.names if name in frame}
        namespace = variables | columns | _HOOKS | {"__call": partial(self._call, len(frame))}
        tree = ast.fix_missing_locations(_HookInserter().visit(ast.parse(self.code, mode="eval")))
        try:
            with np.errstate(all="ignore"):
                values = eval(compile(tree, "<formula>", "eval"), namespace)
        except Exception as error:  # The expression is the user's code.
            cause = restore_names(error).partition("\n")[0].rstrip(".")
            raise InputError(f"{restore_names(self.code)} cannot be used: {cause}.") from None
        self._is_fitted = True
        if isinstance(values, CodedCategory | dict):
            return values
        has_labels = any(isinstance(x, pd.Series | pd.DataFrame) for x in variables.values())
        if has_labels and isinstance(values, pd.Series):
            values = align_rows(restore_names(self.code), values, frame.index, len(frame))
        if np.shape(values)[:1] != (len(frame),):
            raise InputError(
                f"{restore_names(self.code)} needs a value for each of {len(frame):,} rows."
            )
        if np.ndim(values) > 1 or _is_encoded_by_formulaic(values):
            return values
        return pd.Series(getattr(values, "__wrapped__", values), copy=False).set_axis(frame.index)

    @lock_warning_filters
    def evaluate_outcome(self, frame: pd.DataFrame) -> Any:
        """Return the left side's values. A contrast's base level becomes the first class."""
        values = self._compute_values(frame)
        if not isinstance(values, CodedCategory):
            return values
        column = pd.Series(values.values, frame.index)
        if isinstance(values.contrasts, PolyContrasts):  # As from factor(y, ordered=TRUE).
            return column.cat.as_ordered()
        base = getattr(values.contrasts, "base", None)
        return set_reference_level(column, base) if base in list(column.cat.categories) else column

    def evaluate(self, frame: pd.DataFrame) -> Any:
        """Return a factor's values, for formulaic to encode. The first call fits the state."""
        values = self._compute_values(frame)
        if isinstance(values, CodedCategory):
            column = self._cast_to_levels(pd.Series(values.values, frame.index))
            self._base_level = getattr(values.contrasts, "base", None)
            return values.to_factor_values(column)
        if _is_encoded_by_formulaic(values):
            self._cast_to_levels(pd.Series(np.asarray(values), frame.index))
            return values
        if not isinstance(values, pd.Series):
            return values
        if values.dtype in (bool, "boolean") and get_function_name(self.code) in ("I", "ifelse"):
            self.levels = pd.Index([False, True])
        values = convert_to_numbers(values.infer_objects())
        if self.levels is None and pd.api.types.is_numeric_dtype(values):
            return values.astype(float)
        return self._cast_to_levels(values)

    def _cast_to_levels(self, column: pd.Series) -> pd.Series:
        """Raise for a missing or unseen level, which formulaic would encode as the reference."""
        if column.hasnans:
            row = column.index[column.isna().argmax()]
            raise InputError(f"{restore_names(self.code)} has a missing value in row {row}.")
        if self.levels is None:
            self.levels = (column := to_category(column)).cat.categories
        return validate_levels(restore_names(self.code), column, self.levels)

    def sort_by_level(self, frame: pd.DataFrame) -> Array | None:
        """Return the row indices by level, reference first, or None if two share a level."""
        if self.levels is None or len(frame) > len(self.levels):
            return None
        codes = self.levels.get_indexer(np.asarray(self.evaluate(frame)))
        if len(set(codes)) < len(codes):
            return None
        return np.lexsort((codes, self.levels[codes] != self._base_level))

    def is_row_wise(self, frame: pd.DataFrame) -> bool:
        """Return whether rows of the training `frame` keep their values in smaller batches."""
        expected = _to_matrix(self.evaluate(frame))
        for rows in _select_probes(expected):
            try:
                actual = _to_matrix(self.evaluate(frame.iloc[rows].reset_index(drop=True)))
            except InputError:
                return False
            tolerance = RELATIVE_TOLERANCE * np.abs(expected[rows])
            tolerance += COLUMN_TOLERANCE * np.abs(expected).max(0)
            if actual.shape != tolerance.shape:
                return False
            if not (np.abs(actual - expected[rows]) <= tolerance).all():
                return False
        return True


def _is_encoded_by_formulaic(values: Any) -> bool:
    """Return whether `values` are a category with an encoder, such as the result of `hashed`."""
    return isinstance(values, FactorValues) and values.__formulaic_metadata__.encoder is not None


def _to_matrix(values: Any) -> Array:
    """Return a factor's values as numeric columns. Equal levels get equal numbers."""
    if isinstance(values, dict):
        return np.column_stack(list(values.values()))
    array = np.asarray(values)
    if array.dtype.kind not in "biuf":
        array = pd.util.hash_array(array.astype(object).ravel()).reshape(array.shape)
    return array.astype(float).reshape(len(array), -1)


def _select_probes(values: Array) -> Iterator[Any]:
    """Yield sets of row indices: a reversed sample, and single rows with extreme values."""
    row_count, column_count = values.shape
    yield np.arange(row_count)[:: -(row_count // MAX_PROBE_ROWS + 2)]
    columns = values[:, :: column_count // MAX_PROBE_COLUMNS + 1]
    for row in {0, row_count - 1, *columns.argmin(0), *columns.argmax(0)}:
        yield [row]
