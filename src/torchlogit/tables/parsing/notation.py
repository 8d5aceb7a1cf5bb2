"""Resolve cells that can be parsed in two ways, such as 1.234, 01/02/2024 or 0.9 beside 90%.

A single cell is often ambiguous, so each decision is made once for a whole column.
"""

from collections.abc import Collection, Mapping

import numpy as np
import polars as pl

from torchlogit.common.errors import InputError, warn
from torchlogit.tables.cells import to_string
from torchlogit.tables.dialect import DATE_ORDERS, DECIMAL_MARKS, Dialect
from torchlogit.tables.parsing.dates import (
    choose_first_year,
    get_conventional_order,
    has_two_digit_year,
    may_start_with_year,
    parse_dates,
    shift_into_century,
)
from torchlogit.tables.parsing.numbers import (
    ParseCandidates,
    count_finite,
    count_unparsed,
    find_unit,
    parse_numbers,
)
from torchlogit.tables.ranges import Range, exceeds_range
from torchlogit.tables.table import ColumnType, NumericType, Table, quote_value

MAX_TYPO_FRACTION = 0.1
"""Up to this fraction of a numeric column's cells may fail to parse, as typing errors."""

# About 60% of real dates have a day above 12, which proves the date order. If fewer than this
# fraction do, they may be typing errors.
_MIN_PROOF_FRACTION = 0.3
# Fewer cells can all be ambiguous by chance, so they use the training notation without a warning.
_MIN_SUSPICIOUS_COUNT = 10
_AMBIGUITY_MESSAGES = {
    "number": "may have a decimal mark or a thousands mark. Pass decimal='.' or decimal=',' "
    "(--decimal)",
    "date": "may have the day or the month first. Pass date_order='dmy' or date_order='mdy' "
    "(--date-order)",
}
# A training range within ± this holds fractions. It exceeds 1 because ranges are rounded outward.
_MAX_FRACTION_MAGNITUDE = 1.5
# With fewer values, all within the training range, fractions and percentages are indistinguishable.
_MIN_UNAMBIGUOUS_ROWS = 5


def parse_candidates(
    cells: pl.Series, numeric_type: NumericType, notation: str | None
) -> ParseCandidates:
    """Parse `cells` in `notation`, or if that is None, in each notation that may fit."""
    if numeric_type == "number":
        return parse_numbers(cells, [notation] if notation else DECIMAL_MARKS)
    return parse_dates(cells, [notation] if notation else DATE_ORDERS)


class NumericParser:
    """Parses the numbers and dates in the batches of one source.

    A column's notation is its decimal mark or its date order. Once a batch has determined it, it
    applies to all later batches. For new rows, `training_notations` and `training_ranges` come from
    the model's schema, and resolve the columns that remain ambiguous.
    """

    def __init__(
        self,
        dialect: Dialect,
        training_notations: Mapping[str, str] = frozendict(),
        training_ranges: Mapping[str, Range] = frozendict(),
    ) -> None:
        self.dialect = dialect
        self.notations: dict[str, str] = {}
        self.first_years: dict[str, int] = {}
        """For each date column, the first of the 100 years that a two-digit year can mean."""
        self._requested_notations = {"number": dialect.decimal, "date": dialect.date_order}
        self._training_notations, self._training_ranges = training_notations, training_ranges

    def parse(self, table: Table, types: Mapping[str, NumericType]) -> dict[str, pl.Series]:
        """Return the columns in `types` as Float64, with NaN for a cell that cannot be parsed.

        Dates are days since 1970. Raise InputError if nothing resolves an ambiguous notation.
        """
        values, ambiguous = {}, {}
        for name, numeric_type in types.items():
            values[name], ambiguity = self._parse_column(table, name, numeric_type)
            if ambiguity is not None:
                ambiguous[name] = ambiguity
        valid_names = {name for name in types if not count_unparsed(values[name])}
        proven_notations = {self.notations[name] for name in valid_names & self.notations.keys()}
        for name, (candidates, is_ambiguous) in ambiguous.items():
            if count_unparsed(values[name]) <= MAX_TYPO_FRACTION * values[name].count():
                self.notations[name] = self._choose_notation(
                    table, name, types[name], candidates, is_ambiguous, proven_notations
                )
                values[name] = candidates[self.notations[name]]
        for name in (name for name in types if types[name] == "date"):
            if name in valid_names:
                self._validate_year_position(table, name, values[name])
            values[name] = self._resolve_centuries(table.cells[name], values[name])
        return {name: column.alias(name) for name, column in values.items()}

    def _parse_column(
        self, table: Table, name: str, numeric_type: NumericType
    ) -> tuple[pl.Series, tuple[ParseCandidates, pl.Series] | None]:
        """Return the values in the notation that parses the most cells.

        If notations tie, also return the candidates and a mask of the cells where they differ.
        """
        known_notation = self._requested_notations[numeric_type] or self.notations.get(name)
        candidates = parse_candidates(table.cells[name], numeric_type, known_notation)
        failure_counts = {key: count_unparsed(values) for key, values in candidates.items()}
        best, *tied = (x for x in candidates if failure_counts[x] == min(failure_counts.values()))
        if tied:
            is_ambiguous = (candidates[best] != candidates[tied[-1]]).fill_null(False)
            return candidates[best], (candidates, is_ambiguous) if is_ambiguous.any() else None
        if best:
            self.notations[name] = best
            if numeric_type == "date" and not known_notation:
                self._warn_of_changed_order(table, name, candidates)
        return candidates[best], None

    def _choose_notation(
        self,
        table: Table,
        name: str,
        numeric_type: NumericType,
        candidates: ParseCandidates,
        is_ambiguous: pl.Series,
        proven_notations: set[str],
    ) -> str:
        """Return the notation of an ambiguous column, or raise InputError.

        It comes from the other columns (`proven_notations`), else convention, else training data.
        """
        if len(applicable := proven_notations & set(candidates)) == 1:
            return applicable.pop()
        if numeric_type == "number":
            conventional = "." if table.prefers_decimal_point else None
        else:
            conventional = get_conventional_order(table.cells[name].filter(is_ambiguous)[0])
        if conventional and conventional == self._training_notations.get(name, conventional):
            return conventional
        message = f"{table.describe_cell(name, is_ambiguous)} {_AMBIGUITY_MESSAGES[numeric_type]}"
        if name not in self._training_notations:
            raise InputError(f"{message}.")
        notation = self._training_notations[name]
        if conventional == "." and name in self._training_ranges:
            # One candidate is 1,000 times the other, so the training range can decide.
            smaller, larger = sorted(
                candidates, key=lambda mark: candidates[mark].filter(is_ambiguous).abs()[0]
            )
            is_too_large = exceeds_range(candidates[larger].to_numpy(), self._training_ranges[name])
            notation = smaller if is_too_large else larger
        if conventional or is_ambiguous.sum() >= _MIN_SUSPICIOUS_COUNT:
            warn(f"{message} if it is not {notation!r}, which suits the training data.")
        return notation

    def _warn_of_changed_order(self, table: Table, name: str, candidates: ParseCandidates) -> None:
        """Warn if a few cells, which may be typing errors, reverse the training data's order."""
        order, training_order = self.notations[name], self._training_notations.get(name)
        if training_order in candidates and training_order != order:
            is_proof = candidates[training_order].is_nan() & candidates[order].is_not_nan()
            if 0 < is_proof.sum() < _MIN_PROOF_FRACTION * is_proof.count():
                warn(
                    f"{table.describe_cell(name, is_proof)} makes the whole column {order!r}, "
                    f"though the training data had {training_order!r}."
                )

    def _validate_year_position(self, table: Table, name: str, days: pl.Series) -> None:
        """Raise InputError if dates such as 24-03-15 seem to start with the year."""
        is_order_known = self.dialect.date_order or name in self._training_notations
        if not is_order_known and may_start_with_year(table.cells[name]):
            problem = "may start with the year. Pass date_order (--date-order): ymd, dmy or mdy."
            raise table.create_cell_error(name, days.is_not_null(), problem)

    def _resolve_centuries(self, cells: pl.Series, days: pl.Series) -> pl.Series:
        """Return `days` with each two-digit year in the 100 years from `first_years[name]`."""
        name, has_two_digits = cells.name, has_two_digit_year(cells).to_numpy()
        if name not in self.first_years and days.is_finite().any():
            self.first_years[name] = choose_first_year(days.to_numpy(), has_two_digits, name)
        if not (has_two_digits.any() and name in self.first_years):
            return days
        shifted = shift_into_century(days.to_numpy(), has_two_digits, self.first_years[name])
        return pl.Series(shifted).set(days.is_null(), None)


class UnitConverter:
    """Compares the units in the batches of one source with those of the training data.

    A spreadsheet stores 0.9 where it shows 90%, and people omit the percent sign. If only one of
    the two has the sign, the magnitude of the other's numbers decides whether they are fractions.
    Each column is checked once, in the first batch in which it has a nonzero value.
    """

    def __init__(
        self, training_units: Mapping[str, str | None], training_ranges: Mapping[str, Range]
    ) -> None:
        self._unchecked_units, self._training_ranges = dict(training_units), training_ranges
        self._factors: dict[str, float] = {}

    def convert(self, table: Table, numbers: Mapping[str, pl.Series]) -> dict[str, pl.Series]:
        """Return those columns of `numbers` that need conversion, in the training units."""
        for name, training_unit in list(self._unchecked_units.items()):
            if (unit := find_unit(table.cells[name])) != training_unit:
                if not np.nan_to_num(numbers[name].to_numpy()).any():
                    continue
                self._handle_mismatch(table, numbers[name].alias(name), unit, training_unit)
            del self._unchecked_units[name]
        return {name: numbers[name] * factor for name, factor in self._factors.items()}

    def _handle_mismatch(
        self, table: Table, numbers: pl.Series, unit: str | None, training_unit: str | None
    ) -> None:
        name = numbers.name
        location = f"{table.source}, column {quote_value(name)}"
        conversion = "numbers look like fractions, so 0.9 is taken to be 90%."
        low, high = self._training_ranges[name]
        if unit and training_unit:
            warn(
                f"{location}: its numbers are in {quote_value(unit)}, and the training rows' were "
                f"in {quote_value(training_unit)}. They are not converted."
            )
        elif unit == "%" and max(-low, high) <= _MAX_FRACTION_MAGNITUDE:
            self._factors[name] = 0.01
            warn(f"{location}: the training rows' {conversion}")
        elif training_unit == "%" and self._are_fractions(table, numbers):
            self._factors[name] = 100
            warn(f"{location}: its {conversion}")

    def _are_fractions(self, table: Table, numbers: pl.Series) -> bool:
        """Return whether `numbers` are fractions: 100 times them fits the training percentages."""
        values, (low, high) = numbers.drop_nulls().to_numpy(), self._training_ranges[numbers.name]
        if exceeds_range(100 * values, (low, high)) or not (values % 1).any():
            return False
        if len(values) < _MIN_UNAMBIGUOUS_ROWS and ((low <= values) & (values <= high)).all():
            raise table.create_cell_error(
                numbers.name,
                numbers % 1 != 0,
                "may be a fraction or a percentage. Write it with %, as the training rows were.",
            )
        return True


def select_numeric_types(column_types: Mapping[str, ColumnType | None]) -> dict[str, NumericType]:
    """Return the entries of `column_types` that are numbers or dates."""
    return {name: x for name, x in column_types.items() if x == "number" or x == "date"}


def build_typed_cells(
    table: Table,
    column_types: Mapping[str, ColumnType],
    parsed: Mapping[str, pl.Series],
    declared_names: Collection[str],
) -> dict[str, pl.Series]:
    """Return the `parsed` numbers and dates, and the other columns of `table` as strings.

    An unparsed or infinite value raises InputError, or becomes null in a `declared_names` column.
    """
    cells = {}
    for name, column_type in column_types.items():
        if column_type in ("category", "text"):
            cells[name] = to_string(table.cells[name])
            continue
        cells[name] = values = parsed[name]
        if count_finite(values) == values.count():
            continue
        is_invalid = values.is_finite().not_().fill_null(False)
        if name not in declared_names:
            problem = f"is not a {column_type} like the rest of the column"
            problem = "is infinite" if values.filter(is_invalid).is_infinite()[0] else problem
            raise table.create_cell_error(
                name,
                is_invalid,
                f"{problem}. Correct it, or pass it in na_values (--na-values) if it means "
                f"missing. When fitting, types={{{quote_value(name)}: {column_type!r}}} "
                f"(--{column_type} {quote_value(name)}) reads all such cells as missing; the type "
                "'category' (--category) and drop= (--drop) are the alternatives.",
            )
        cells[name] = values.set(is_invalid, None)
    return cells
