"""The grouping factors of a formula as integer codes, and the slopes of its random terms."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from torchlogit.common.arrays import Array
from torchlogit.common.errors import InputError
from torchlogit.common.warning_filters import lock_warning_filters
from torchlogit.inference.design_matrices import repeat_rows, replace_columns, to_dense
from torchlogit.inference.formula.design import FormulaDesign
from torchlogit.inference.formula.group_syntax import Grouping, GroupSyntax
from torchlogit.inference.formula.model_frame import ModelFrame
from torchlogit.inference.formula.parser import ParsedFormula, create_missing_column_error
from torchlogit.inference.formula.values import (
    cast_whole_numbers,
    factorize_integers,
    match_levels,
    to_category,
)
from torchlogit.inference.protocols import Counterfactual

UNSEEN_LEVEL = -1
"""The code of a new row whose level is not among the training levels."""
MISSING_LEVEL_CODE = -2
"""The code of a new row with a missing value in a grouping column."""


@dataclass(frozen=True, eq=False)
class GroupingFactor:
    """A partition of the fitted rows."""

    name: str
    codes: Array
    """The index in `levels` of each fitted row."""
    levels: pd.Index
    """The labels, sorted and all in use. An interaction joins those of its columns with ":"."""


@dataclass(frozen=True, eq=False)
class RandomTerm:
    """Random effects with one unstructured covariance matrix, for each level of `group`."""

    group: GroupingFactor
    column_names: list[str]
    Z: Array
    """The values that the effects multiply, with shape (fitted rows, len(column_names))."""


def _encode_column(column: pd.Series) -> tuple[Array, pd.Index]:
    """Return the code of each value, and the sorted levels."""
    category = to_category(cast_whole_numbers(column)).cat
    return category.codes.to_numpy(np.intp), category.categories


def _match_column(column: pd.Series, levels: pd.Index) -> Array:
    """Return the index in `levels` of each new value, which may have another type."""
    codes, distinct = pd.factorize(column)
    distinct = cast_whole_numbers(pd.Series(np.asarray(distinct)).infer_objects())
    indices = levels.get_indexer(distinct)
    is_same_type = pd.api.types.infer_dtype(distinct) == levels.inferred_type
    if not is_same_type and (is_unmatched := indices < 0).any():  # This parses every level.
        indices[is_unmatched] = match_levels(distinct[is_unmatched], levels).cat.codes
    return np.append(indices, MISSING_LEVEL_CODE)[codes]


class _GroupingEncoder:
    """Numbers the combinations of some columns' levels that occur in the training rows."""

    def __init__(
        self, grouping: Grouping, columns: dict[str, tuple[Array, pd.Index]], row_copies: int
    ) -> None:
        self._grouping = grouping
        self._level_counts = [len(columns[name][1]) for name in grouping[1:]]
        self._combinations: list[pd.Index] = []
        codes, labels = columns[grouping[0]]
        for name, level_count in zip(grouping[1:], self._level_counts, strict=True):
            codes, pairs = factorize_integers(codes * level_count + columns[name][0])
            self._combinations.append(pd.Index(pairs))
            first, second = np.divmod(pairs, level_count)
            labels = labels.astype(str)[first] + ":" + columns[name][1].astype(str)[second]
        self.factor = GroupingFactor(":".join(grouping), repeat_rows(codes, row_copies), labels)

    def combine_codes(self, column_codes: dict[str, Array]) -> Array:
        """Return the factor's codes for new rows, from the codes of its columns."""
        codes = column_codes[self._grouping[0]]
        steps = zip(self._grouping[1:], self._level_counts, self._combinations, strict=True)
        for name, level_count, pairs in steps:
            smallest = np.minimum(codes, column_codes[name])
            combined = pairs.get_indexer(codes * level_count + column_codes[name])
            codes = np.where(smallest < 0, smallest, combined)
        return codes


class _SlopeEncoder:
    """Builds the matrix Z of the text before a random term's bar."""

    def __init__(self, model_frame: ModelFrame, slopes: ParsedFormula, text: str) -> None:
        terms = list(map(str, slopes.terms))
        if not terms:
            raise InputError(f"The random term ({text} | ...) has no intercept and no slope.")
        self.column_names = ["Intercept"] if "1" in terms else []
        self._has_intercept, self._design = "1" in terms, None
        X = np.empty((len(model_frame.frame), 0))
        if terms != ["1"]:
            self._design = FormulaDesign(model_frame._replace(formula=slopes), 1, None)
            if self._design.offset is not None:
                raise InputError(f"The random term ({text} | ...) cannot hold an offset.")
            self.column_names += self._design.column_names
            X = self._design.X
        self.Z = self._add_intercept(X)

    def _add_intercept(self, X: Any) -> Array:
        X = to_dense(X)
        return np.column_stack([np.ones(len(X)), X]) if self._has_intercept else X

    def encode_rows(self, data: Any, row_count: int) -> Array:
        if self._design is None:
            return np.ones((row_count, 1))
        return self._add_intercept(self._design.encode_rows(data, None)[0])

    def encode_counterfactual(self, counterfactual: Counterfactual) -> Array:
        """Return Z of the training rows. An increment of a categorical variable gives NaN."""
        if (design := self._design) is None:
            return self.Z
        X, names = to_dense(design.X), design.variable_names
        if values := {x: y for x, y in counterfactual.values.items() if x in names}:
            X = replace_columns(X, *design.encode_assignment(values))
        if counterfactual.increments.keys() & names:
            for name, variable in zip(names, design.iter_variable_changes(), strict=True):
                if increment := counterfactual.increments.get(name):
                    is_numeric, columns = variable.reference is None, variable.columns
                    derivatives = next(iter(variable.changes))[1] if is_numeric else np.nan
                    X = replace_columns(X, columns, X[:, columns] + increment * derivatives)
        return self._add_intercept(X)


class GroupDesign:
    """The strata, fixed effects and random terms of a formula, aligned with the fitted rows."""

    def __init__(self, syntax: GroupSyntax, model_frame: ModelFrame, row_copies: int) -> None:
        columns = {name: _encode_column(x) for name, x in model_frame.group_columns.items()}
        self._reader, self._row_copies = model_frame.reader, row_copies
        self._column_levels = {name: levels for name, (_, levels) in columns.items()}
        self._encoders = {x: _GroupingEncoder(x, columns, row_copies) for x in syntax.groupings}
        self.strata = self._encoders[syntax.strata].factor if syntax.strata else None
        self.fixed = [self._encoders[grouping].factor for grouping in syntax.fixed]
        self.random: list[RandomTerm] = []
        self._slope_columns: list[tuple[_SlopeEncoder, slice]] = []
        for term, slopes in zip(syntax.random, model_frame.slopes, strict=True):
            encoder = _SlopeEncoder(model_frame, slopes, term.slopes)
            names, group = encoder.column_names, self._encoders[term.grouping].factor
            width = len(names) if term.is_correlated else 1
            for block in (slice(start, start + width) for start in range(0, len(names), width)):
                Z = np.ascontiguousarray(repeat_rows(encoder.Z[:, block], row_copies))
                self.random.append(RandomTerm(group, names[block], Z))
                self._slope_columns.append((encoder, block))
        self._validate_distinct_effects()

    def _validate_distinct_effects(self) -> None:
        effects = [(x.group.name, name) for x in self.random for name in x.column_names]
        for group, name in (x for index, x in enumerate(effects) if x in effects[:index]):
            raise InputError(
                f"The formula has the random effect {name} for {group} twice. Write a slope "
                f"without an intercept as (0 + x | {group})."
            )

    def _read_frame(self, data: Any) -> pd.DataFrame:
        frame, all_names = self._reader.read_frame(data, list(self._column_levels))
        if missing_names := [name for name in self._column_levels if name not in frame]:
            raise create_missing_column_error(missing_names[0], all_names)
        return frame

    def encode_levels(self, data: Any) -> dict[str, Array]:
        """Return the codes of new rows by factor name, or `UNSEEN_LEVEL`, `MISSING_LEVEL_CODE`."""
        frame = self._read_frame(data)
        codes = {name: _match_column(frame[name], x) for name, x in self._column_levels.items()}
        return {x.factor.name: x.combine_codes(codes) for x in self._encoders.values()}

    @lock_warning_filters
    def partition_rows(self, data: Any) -> Array:
        """Return a code for each new row's stratum, which need not occur in the training rows."""
        frame = self._read_frame(data)
        groups = frame.groupby(list(self._column_levels), sort=False, observed=True).ngroup()
        return groups.fillna(MISSING_LEVEL_CODE).to_numpy(np.intp)

    def encode_slopes(self, data: Any) -> list[Array]:
        """Return Z of new rows for each of `random`. A row with a missing value has NaN slopes."""
        row_count = len(self._read_frame(data))
        return self._encode_terms(lambda encoder: encoder.encode_rows(data, row_count))

    def encode_counterfactual_slopes(self, counterfactual: Counterfactual) -> list[Array]:
        """Return Z of the fitted rows under `counterfactual`, for each of `random`."""
        slopes = self._encode_terms(lambda encoder: encoder.encode_counterfactual(counterfactual))
        return [repeat_rows(Z, self._row_copies) for Z in slopes]

    def _encode_terms(self, encode: Callable[[_SlopeEncoder], Array]) -> list[Array]:
        matrices = {encoder: encode(encoder) for encoder in dict(self._slope_columns)}
        return [matrices[encoder][:, block] for encoder, block in self._slope_columns]
