"""Build the design matrix of a formula's right side, for the training rows and for new rows."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
from formulaic import ModelSpec
from scipy import sparse

from torchlogit.common.arrays import Array
from torchlogit.common.errors import InputError, reraise_as_input_error, warn
from torchlogit.common.warning_filters import lock_warning_filters
from torchlogit.data import to_host
from torchlogit.inference.design_matrices import repeat_rows
from torchlogit.inference.formula.expressions import Expression
from torchlogit.inference.formula.model_frame import ModelFrame
from torchlogit.inference.formula.model_matrix import build_model_matrix
from torchlogit.inference.formula.parser import (
    create_missing_column_error,
    get_function_name,
    reraise_as_formula_error,
    validate_coefficient_count,
)
from torchlogit.inference.formula.syntax import restore_names, to_alias
from torchlogit.inference.formula.values import (
    align_rows,
    cast_whole_numbers,
    convert_constant,
    convert_to_numbers,
    parse_level,
    to_category,
    validate_levels,
)
from torchlogit.inference.predictions import VariableChanges

# The matrix is sparse if its indicator columns exceed all three limits: in elements, in number, and
# in number per variable.
MAX_DENSE_ELEMENTS, MAX_DENSE_LEVELS, MAX_DENSE_LEVELS_PER_VARIABLE = 2**20, 100, 3
# Finite differences use two steps, in standard deviations. Where their results differ by more than
# the relative tolerance, the term has no derivative.
DIFFERENCE_STEPS, DERIVATIVE_TOLERANCE = (1e-5, 4e-5), 0.01


class FormulaDesign:
    """The `DesignInfo` of a formula. `X` and `offset` are those of the training rows."""

    @lock_warning_filters
    def __init__(self, model_frame: ModelFrame, row_copies: int, offset: Any) -> None:
        """Encode the frame, whose rows are fitted `row_copies` times. `offset` is from `logit`."""
        terms, frame = model_frame.formula.terms, model_frame.frame
        self._expressions = {
            code: Expression(code, model_frame.environment)
            for code in _get_factor_names(terms)
            if code not in frame
        }
        # True and false are the levels of a category, as in R, unless an expression uses them.
        operands = {name for x in self._expressions.values() for name in x.names}
        booleans = [x for x in frame if frame[x].dtype == bool and x not in operands]
        self._frame = frame.astype(dict.fromkeys(booleans, "category"))
        self._row_copies, self._reader = row_copies, model_frame.reader
        self._caller_variables = {*map(restore_names, frame)} - {*model_frame.formula.column_names}
        self._offset_column = offset if isinstance(offset, str) else None
        self._requires_offset = offset is not None

        self._spec, matrix = self._build_training_matrix(terms)
        term_indices = self._spec.term_indices
        self._offset_indices = [j for x in term_indices if _is_offset(x) for j in term_indices[x]]
        self._terms = [x for x in self._spec.terms if str(x) != "1" and not _is_offset(x)]
        for name in [restore_names(term) for term in self._terms if not term_indices[term]]:
            warn(f"{name} has no coefficient, since a category in it has one level.")
        self._feature_indices = [index for term in self._terms for index in term_indices[term]]
        self.has_intercept = any(str(term) == "1" for term in self._spec.terms)
        if not self._feature_indices:
            if not self.has_intercept:
                raise InputError("The formula has no term to estimate.")
            # X needs a column, so the intercept becomes one.
            self._feature_indices = [self._spec.column_indices["Intercept"]]
            self.has_intercept = False
        all_names = self._spec.column_names
        self.column_names = [restore_names(all_names[index]) for index in self._feature_indices]
        self.X, self.offset = self._split_matrix(matrix)

    def _build_training_matrix(self, terms: Any) -> tuple[Any, Any]:
        """Return formulaic's fitted `ModelSpec`, and its matrix with the intercept and offsets."""
        frame = self._frame
        with reraise_as_formula_error():
            values = self._evaluate_expressions(frame, terms)
            level_counts = self._count_levels(terms)
            numeric = (name for name in _get_factor_names(terms) if name not in level_counts)
            column_counts = {name: _count_columns(values.get(name, 0)) for name in numeric}
            validate_coefficient_count(terms, level_counts, column_counts)
            output = "sparse" if _is_sparse(sum(level_counts.values()), frame) else "numpy"
            spec = ModelSpec(terms, output=output, na_action="ignore")
            return build_model_matrix(spec, frame, values)

    def _split_matrix(self, matrix: Any) -> tuple[Any, Array | None]:
        """Return X, and the sum of any offset terms."""
        offset = matrix[:, self._offset_indices].sum(1) if self._offset_indices else None
        first, last = self._feature_indices[0], self._feature_indices[-1]
        is_contiguous = self._feature_indices == list(range(first, last + 1))  # It needs no copy.
        return matrix[:, slice(first, last + 1) if is_contiguous else self._feature_indices], offset

    def _evaluate_expressions(self, frame: pd.DataFrame, terms: Any) -> dict[str, Any]:
        """Return the values of the expressions in `terms`, by their code."""
        codes = (code for code in _get_factor_names(terms) if code in self._expressions)
        return {code: self._expressions[code].evaluate(frame) for code in codes}

    def _count_levels(self, terms: Any) -> dict[str, int]:
        """Return the number of levels of each categorical factor."""
        levels = {
            name: self._expressions[name].levels
            if name in self._expressions
            else getattr(self._frame[name].dtype, "categories", None)
            for name in _get_factor_names(terms)
        }
        return {name: len(x) for name, x in levels.items() if x is not None}

    @lock_warning_filters
    def _build_matrix(self, frame: pd.DataFrame, spec: Any) -> Array:
        with reraise_as_formula_error():
            values = self._evaluate_expressions(frame, spec.terms)
            return build_model_matrix(spec, frame, values)[1]

    @cached_property
    def term_columns(self) -> dict[str, list[int]]:
        columns = {index: column for column, index in enumerate(self._feature_indices)}
        term_indices = self._spec.term_indices
        return {restore_names(x): [columns[j] for j in term_indices[x]] for x in self._terms}

    @property
    def droppable_terms(self) -> list[str]:
        factors = {restore_names(term): set(term.factors) for term in self._terms}
        return [name for name in factors if not any(factors[name] < x for x in factors.values())]

    def _find_variables(self, terms: list[Any]) -> list[str]:
        """Return the aliases of the model frame's columns that `terms` use."""
        names: list[str] = []
        for code in _get_factor_names(terms):
            names += self._expressions[code].names if code in self._expressions else [code]
        return [name for name in dict.fromkeys(names) if name in self._frame]

    @cached_property
    def _batch_dependent_codes(self) -> list[str]:
        """The expressions whose value in a row depends on other rows, such as x.cumsum()."""
        return [code for code, x in self._expressions.items() if not x.is_row_wise(self._frame)]

    def _validate_row_wise(self) -> None:
        if codes := self._batch_dependent_codes:
            raise InputError(
                f"{restore_names(codes[0])} depends on the other rows, so it cannot be applied to "
                "new ones. Make it a column of the data first."
            )

    @lock_warning_filters
    def encode_rows(self, data: Any, offset: Any) -> tuple[Any, Any]:
        """Return X and the total offset of new rows. A row with a missing value is NaN in X."""
        self._validate_row_wise()
        offset = self._offset_column if offset is None else offset
        if offset is None and self._requires_offset:
            raise InputError("The model has an offset, so the new rows need one too: pass offset.")
        names = list(map(restore_names, self._find_variables(self._spec.terms)))
        frame = self._read_frame(data, names, offset)
        is_complete = frame[names].notna().all(axis=1).to_numpy(copy=True)
        if offset is not None:
            offset = _read_offset(offset, frame, isinstance(data, pd.DataFrame))
            is_complete &= ~np.isnan(offset).any(axis=tuple(range(1, offset.ndim)))
            offset[~is_complete] = 0
        X, term_offset = np.empty((0, len(self.column_names))), np.zeros(len(frame))
        if is_complete.any():
            rows = self._cast_to_training_types(frame.loc[is_complete, names])
            X, complete_offset = self._split_matrix(self._build_matrix(rows, self._spec))
            term_offset[is_complete] = 0 if complete_offset is None else complete_offset
        X = X if is_complete.all() else _insert_missing_rows(X, is_complete)
        if not self._offset_indices:
            return X, offset
        return X, term_offset if offset is None else term_offset + offset

    def _read_frame(self, data: Any, names: list[str], offset: Any) -> pd.DataFrame:
        """Return the columns `names` of new rows, and the column that `offset` may name."""
        required = [*names, offset] if isinstance(offset, str) else names
        # The caller's variables did not pass through the reader, so they keep their types.
        is_pandas = isinstance(data, pd.DataFrame)
        variables = [x for x in names if is_pandas and x in self._caller_variables and x in data]
        frame, all_names = self._reader.read_frame(
            data, [x for x in required if x not in variables]
        )
        for name in variables:
            frame[name] = data[name].array
        if missing_names := [name for name in required if name not in frame]:
            raise create_missing_column_error(missing_names[0], all_names)
        return frame

    def _cast_to_training_types(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Return the columns under their aliases, with the model frame's dtypes and levels."""
        for name, column in frame.items():
            dtype = self._frame[to_alias(name)].dtype
            if dtype in ("category", bool):
                levels = dtype.categories if dtype == "category" else [False, True]
                column = validate_levels(f"Column {name!r}", column, levels)
            elif dtype.kind == "f" and not pd.api.types.is_numeric_dtype(column):
                column = convert_to_numbers(column).map(parse_level)
            with reraise_as_input_error(f"Column {name!r}", TypeError):
                frame[name] = column.astype(dtype)
        return frame.rename(columns=to_alias)

    def _get_categorical_expressions(self, name: str) -> list[Expression]:
        return [x for x in self._expressions.values() if x.levels is not None and name in x.names]

    def _find_levels(self, name: str) -> list[Any] | None:
        """Return a variable's levels, reference first, or None if it is used as a number."""
        column = self._frame[name]
        for expression in self._get_categorical_expressions(name):
            if [x for x in expression.names if x in self._frame] == [name]:
                values = column.drop_duplicates()
                if (order := expression.sort_by_level(values.to_frame())) is not None:
                    return cast_whole_numbers(values).iloc[order].tolist()
        return None if column.dtype.kind == "f" else list(to_category(column).cat.categories)

    @property
    def row_labels(self) -> pd.Index:
        return self._frame.index

    @property
    def variable_names(self) -> list[str]:
        return list(map(restore_names, self._find_variables(self._terms)))

    def get_values(self, name: str) -> pd.Series:
        return self._frame[to_alias(name)]

    def find_levels(self, name: str) -> list[Any] | None:
        levels = self._find_levels(alias := to_alias(name))
        if levels is None and len(values := self._frame[alias].drop_duplicates()) == 2:
            return list(cast_whole_numbers(values.sort_values()))
        return levels

    def _find_terms(self, names: Iterable[str]) -> list[Any]:
        """Return the terms that use any of the variables `names`."""
        aliases = set(map(to_alias, names))
        return [term for term in self._terms if aliases.intersection(self._find_variables([term]))]

    def find_interacting_variables(self, name: str) -> list[str]:
        names = map(restore_names, self._find_variables(self._find_terms([name])))
        return [other for other in names if other != name]

    def encode_assignment(self, values: Mapping[str, Any]) -> tuple[list[int], Array]:
        self._validate_row_wise()
        offset_variables = self._find_variables(list(filter(_is_offset, self._spec.terms)))
        for name in values:
            if to_alias(name) in offset_variables or name == self._offset_column:
                raise InputError(f"{name!r} is part of the offset, so a contrast cannot set it.")
        terms = self._find_terms(values)
        with reraise_as_input_error(f"at={dict(values)}", TypeError):
            row = {x: convert_constant(y, self._frame[to_alias(x)]) for x, y in values.items()}
        assigned = self._cast_to_training_types(pd.DataFrame([row], ["0 of at"]))
        others = [name for name in self._find_variables(terms) if name not in assigned]
        if others:
            assigned = assigned.take(np.zeros(len(self._frame), int)).set_index(self._frame.index)
            assigned[others] = self._frame[others]
        columns = [j for term in terms for j in self.term_columns[restore_names(term)]]
        return columns, self._build_matrix(
            assigned, self._spec.subset(terms).update(output="numpy")
        )

    def iter_variable_changes(self) -> Iterator[VariableChanges]:
        self._validate_row_wise()
        terms_by_variable = defaultdict(list)
        for term in self._terms:
            for name in self._find_variables([term]):
                terms_by_variable[name].append(term)
        for name, terms in terms_by_variable.items():
            columns = [j for term in terms for j in self.term_columns[restore_names(term)]]
            spec = self._spec.subset(terms).update(output="numpy")
            frame, encode = (
                self._frame[self._find_variables(terms)],
                partial(self._build_matrix, spec=spec),
            )
            variable = _Variable(name, columns, frame, encode, self._row_copies)
            if (levels := self._find_levels(name)) is not None:
                yield variable.compare_levels(levels, self.X)
            else:
                yield variable.differentiate(bool(self._get_categorical_expressions(name)))


@dataclass(frozen=True)
class _Variable:
    """One variable of a formula, with the `columns` of X that depend on it."""

    name: str
    columns: list[int]
    frame: pd.DataFrame
    """The variable, and the others in its terms."""
    encode: Callable[[pd.DataFrame], Array]
    """Computes the `columns` from such a frame."""
    row_copies: int

    def compare_levels(self, levels: list[Any], X: Any) -> VariableChanges:
        """Return the changes from the first of the `levels` to each of the others."""
        if self.frame.shape[1] == 1:  # A level then gives the same columns in every row.
            frame = pd.DataFrame({self.name: levels}, dtype=self.frame[self.name].dtype)
            encoded: Iterator[Array] = iter(self.encode(frame)[:, None])
        else:
            encoded = map(self._encode_with, levels)
        reference = next(encoded)
        changes = (
            (f"{restore_names(self.name)}[T.{level}]", self._repeat(values - reference))
            for level, values in zip(levels[1:], encoded, strict=True)
        )
        X = repeat_rows(X, self.row_copies)
        return VariableChanges(self.columns, changes, self._repeat(reference), X)

    def differentiate(self, is_binned: bool) -> VariableChanges:
        """Return the columns' derivatives, or NaN if `is_binned` or if they do not exist."""
        derivatives = np.full((1, len(self.columns)), np.nan)
        if not is_binned:
            with suppress(InputError):  # A term such as x.map({...}) is undefined between values.
                fine, coarse = map(self._compute_difference_quotients, DIFFERENCE_STEPS)
                errors = np.abs(fine - coarse).sum(0)
                if (errors <= DERIVATIVE_TOLERANCE * np.abs(fine).sum(0)).all():
                    derivatives = self._repeat(fine)
        return VariableChanges(self.columns, [(restore_names(self.name), derivatives)])

    def _compute_difference_quotients(self, relative_step: float) -> Array:
        values = self.frame[self.name].to_numpy()
        # The step is small relative to each value too, so that a logarithm stays defined.
        scales = np.minimum(values.std() or 1, np.where(values, np.abs(values), np.inf))
        step = relative_step * scales
        # The difference is central, except at 0, where it is forward so that sqrt stays defined.
        low, high = np.where(values, values - step, values), values + step
        return (self._encode_with(high) - self._encode_with(low)) / (high - low)[:, None]

    def _encode_with(self, values: Any) -> Array:
        column = pd.Series(values, self.frame.index, self.frame[self.name].dtype)
        return self.encode(self.frame.assign(**{self.name: column}))

    def _repeat(self, rows: Array) -> Array:
        return rows if len(rows) == 1 else repeat_rows(rows, self.row_copies)


def _insert_missing_rows(X: Any, is_complete: Array) -> Any:
    """Expand the complete rows `X` to all rows, with NaN in the others."""
    missing = np.full((1, X.shape[1]), np.nan)
    rows = sparse.vstack([X, missing], "csr") if sparse.issparse(X) else np.r_[X, missing]
    return rows[np.where(is_complete, is_complete.cumsum() - 1, -1)]


def _read_offset(offset: Any, frame: pd.DataFrame, has_index: bool) -> Array:
    """Return a copy of the offsets, from a column's name, one number, or a value for each row."""
    if isinstance(offset, str):
        offset = frame[offset]
    elif not isinstance(offset, pd.Series):
        offset = to_host(offset) if np.ndim(offset) else np.full(len(frame), offset)
    values = align_rows("offset", offset, frame.index if has_index else None, len(frame))
    with reraise_as_input_error("offset", TypeError):
        return np.where(pd.isna(values), np.nan, values).astype(float)


def _get_factor_names(terms: Any) -> list[str]:
    """Return each distinct column or expression in `terms`, without the literals."""
    factors = (x for term in terms for x in term.factors if x.eval_method.value != "literal")
    return list(dict.fromkeys(factor.expr for factor in factors))


def _count_columns(values: Any) -> int:
    return len(values) if isinstance(values, dict) else math.prod(np.shape(values)[1:])


def _is_sparse(level_count: int, frame: pd.DataFrame) -> bool:
    """Return whether the indicators of levels make up most of a large matrix."""
    max_level_count = max(MAX_DENSE_LEVELS, MAX_DENSE_LEVELS_PER_VARIABLE * frame.shape[1])
    return level_count * len(frame) > MAX_DENSE_ELEMENTS and level_count > max_level_count


def _is_offset(term: Any) -> bool:
    return len(term.factors) == 1 and get_function_name(term.factors[0].expr) == "offset"
