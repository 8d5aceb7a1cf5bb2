"""Detect whether each column holds numbers, dates, categories or text, or should be excluded.

The target is not used. `detect_column_types` takes these steps:

1. Mask the missing values that the user named.
2. Guess from a sample which columns hold numbers or dates, and parse those.
3. Classify each column by its parsed values, its text and its name. IDs, personal data and
   columns that mix numbers with text are excluded.
4. Convert the cells to their types, and detect case-sensitive levels and sentinel values.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import polars as pl

from torchlogit.common.arrays import Array
from torchlogit.common.errors import InputError, warn
from torchlogit.tables.cells import mask_missing_cells, sample_evenly, split_name
from torchlogit.tables.dialect import Dialect
from torchlogit.tables.parsing.columns import CategoricalColumn
from torchlogit.tables.parsing.dates import (
    are_compact_dates,
    are_days_without_year,
    find_unknown_date,
    resemble_dates,
    validate_one_date_order,
)
from torchlogit.tables.parsing.missing_values import (
    MISSING_LEVEL,
    UNBOUNDED,
    SentinelBounds,
    find_sentinel_bounds,
    mask_na_values,
    mask_sentinels,
    resolve_na_values,
    warn_of_repeated_outlier,
)
from torchlogit.tables.parsing.notation import (
    MAX_TYPO_FRACTION,
    NumericParser,
    build_typed_cells,
    parse_candidates,
    select_numeric_types,
)
from torchlogit.tables.parsing.numbers import count_unparsed, parse_plain_numbers
from torchlogit.tables.parsing.personal_data import describe_personal_data
from torchlogit.tables.table import (
    ColumnType,
    FullTable,
    NumericType,
    Table,
    ValueCounts,
    quote_value,
)

MAX_DISCRETE_VALUES = 20
"""Up to this many distinct values can be the levels of a category, such as 0, 1, 2 and "3+"."""

_SAMPLE_SIZE = 1000
# For each type, in the order tried: the fraction of the sample that must parse, and a pattern that
# some cell must match before the slower parser is tried.
_NUMERIC_TESTS: dict[NumericType, tuple[float, str]] = {
    "number": (0.4, r"(?i)\pN|true|false|inf"),
    "date": (0.8, r"(?s)\pN.*\pN.*\pN|^\pL{3}-\d\d$"),
}
# A column with a larger fraction of unparsed cells is text that happens to include numbers.
_MAX_MIXED_FRACTION = 0.5
# If at most this fraction of unparsed cells makes a column a category, warn of typing errors.
_MAX_SUSPICIOUS_FRACTION = 0.02

# Row numbers are nearly all distinct, and span little more than their count.
_MIN_ROW_ID_DISTINCT_FRACTION, _MAX_ROW_ID_SPAN_RATIO = 0.95, 1.5
# Replaces `MAX_DISCRETE_VALUES` for a name such as "subject_id": a study may have ten subjects.
_MAX_PERSON_LEVELS = 9

# The minimum mean tokens per cell of sentences, phrases and short texts. In a short text, the
# fraction of distinct tokens must also be below `_MAX_DISTINCT_TOKEN_FRACTION`.
_MIN_SENTENCE_TOKENS, _MIN_PHRASE_TOKENS, _MIN_SHORT_TEXT_TOKENS = 8, 3, 1.5
_MAX_DISTINCT_TOKEN_FRACTION = 0.7
# A column named "email" with this many tokens per cell holds messages, not addresses.
_MIN_MESSAGE_TOKENS = 15
# The fractions of distinct values above which phrases are text, and no column is a category.
_MAX_PHRASE_LEVEL_FRACTION, _MAX_LEVEL_FRACTION = 0.1, 0.5
# In a tiny table, this many values can be levels even if none repeats.
_MAX_UNREPEATED_LEVELS = 5
_TOKEN = r"\p{Han}|\p{Hiragana}|\p{Katakana}|[^\s\p{Han}]+"
_EMAIL_ADDRESS = r"^[^@\s]+@[^@\s]+$"

_PEOPLE = (
    "child|client|cust|customer|employee|member|participant|patient|person|respondent|student|"
    "subj|subject|user"
)
_ENTITIES = "account|acct|case|household|invoice|loan|order|policy|record|sample|specimen"
_ID_SUFFIXES = "id|no|nr|nbr|num|number|key"
# These match a column name as lowercase words.
_PERSON_ID_NAME = re.compile(rf"^id$|\b({_PEOPLE}) ?({_ID_SUFFIXES})$")
_ID_NAME = re.compile(
    rf"id$|^id\b|^({_PEOPLE}|account)$|({_PEOPLE}|{_ENTITIES}|\bcode) ?({_ID_SUFFIXES})$"
    rf"|({_PEOPLE}) ?(code|name)$|\b(mrn|ssn)$"
)
_WORD_ENDING_IN_ID = re.compile(
    r"(aid|acid|bid|covid|humid|lipid|mid|oid|rapid|rid|[qf]l?uid|olid|valid|\bkid)$"
)
_SERIAL_NAME = re.compile(
    r"\b(no|nr|number|key|index|row|rownames|ssn|phone)$|^(unnamed 0|column 1)$"
)
_RANK_NAME = re.compile(r"rank|position|place|percentile")
_CODE_NAME = re.compile(r"(?<!\b(?:of|at|in) )(?<!\bper )\b(zip|zipcode|postcode|code)$")
_CONTACT_NAME = re.compile(r"\b(name|surname|address|email|phone)$")


@dataclass
class DetectedTypes:
    """The result of `detect_column_types`. Each dict is keyed by column name."""

    column_types: dict[str, ColumnType] = field(default_factory=dict)
    cells: dict[str, pl.Series] = field(default_factory=dict)
    """Float64 for numbers and dates, and strings for categories and text."""
    excluded: dict[str, str] = field(default_factory=dict)
    """The reason for each excluded column."""
    id_names: list[str] = field(default_factory=list)
    """The excluded columns that are IDs, whose repeated values can still group the rows."""
    warnings: list[str] = field(default_factory=list)
    """Messages about doubtful decisions, for the caller to issue."""
    na_values: dict[str, tuple[str, ...]] = field(default_factory=dict)
    sentinel_bounds: dict[str, SentinelBounds] = field(default_factory=dict)
    sentinel_counts: defaultdict[str, Counter[float]] = field(
        default_factory=lambda: defaultdict(Counter)
    )
    case_sensitive: list[str] = field(default_factory=list)
    """The categorical columns in which letter case distinguishes levels."""

    def warn_of_outliers(self) -> None:
        """Warn of each repeated outlier, which may be a sentinel value that was not recognized."""
        for name, numeric_type in select_numeric_types(self.column_types).items():
            if name in self.sentinel_bounds:
                warn_of_repeated_outlier(name, self.cells[name].to_numpy(), numeric_type)


class _Exclusion(NamedTuple):
    """Why a column should not be a feature."""

    reason: str
    is_id: bool = False
    needs_warning: bool = False


_NAMED_ID = _Exclusion("an ID, judging by its name", is_id=True)


def detect_column_types(
    table: Table,
    names: Sequence[str],
    parser: NumericParser,
    declared: Mapping[str, ColumnType] = frozendict(),
    required: Collection[str] = (),
    for_formula: bool = False,
    full_table: FullTable | None = None,
    without_sentinels: Collection[str] = (),
) -> DetectedTypes:
    """Detect the types of the columns `names`, and convert their cells.

    Args:
        declared: The types that the user chose. These columns are never excluded.
        required: Other columns that are never excluded.
        for_formula: Exclude no column, and keep numbers as numbers, since a formula marks its
            categories with `C()`. Any other text is a category.
        full_table: The table of which `table` is a sample, if it is one.
        without_sentinels: The columns in which no sentinel value is detected.
    """
    na_values = resolve_na_values(table, parser.dialect)
    table = mask_na_values(table, {name: na_values.get(name, ()) for name in names})
    guesses = {x: declared.get(x) or _guess_type(table.cells[x], for_formula) for x in names}
    parsed = parser.parse(table, select_numeric_types(guesses))

    result = DetectedTypes()
    for name in names:
        guess, values = guesses[name], parsed.get(name)
        decision = declared.get(name) or _classify_column(
            table, name, guess, values, full_table, for_formula
        )
        if isinstance(decision, _Exclusion):
            if name not in required and not for_formula:
                _record_exclusion(result, name, decision)
                continue
            is_number = guess == "number" and not count_unparsed(parsed[name])
            decision = "number" if is_number else "category"
        if values is not None and name in declared:
            _validate_declared_type(table, name, decision, values)
        elif values is not None and decision == "category":
            result.warnings += _describe_unparsed_cells(table, name, guess, values)
        result.column_types[name] = decision

    types = result.column_types
    missing_levels = {name: (MISSING_LEVEL,) for name in types if types[name] == "category"}
    for name in types:
        if values_of_column := na_values.get(name, ()) + missing_levels.get(name, ()):
            result.na_values[name] = values_of_column
    result.cells = build_typed_cells(mask_na_values(table, missing_levels), types, parsed, declared)
    result.case_sensitive = [
        name for name in missing_levels if _is_case_sensitive(result.cells[name], parser.dialect)
    ]
    if not parser.dialect.keep_sentinels:
        _detect_sentinels(result, without_sentinels)
    return result


def detect_ids(table: Table, names: Sequence[str], full_table: FullTable | None) -> list[str]:
    """Return the ID columns among `names`. They are not features, so parse errors are ignored."""
    id_names = []
    for name in names:
        with suppress(InputError):
            parser = NumericParser(Dialect(decimal=".", date_order="dmy", keep_sentinels=True))
            id_names += detect_column_types(table, [name], parser, full_table=full_table).id_names
    return id_names


def _guess_type(cells: pl.Series, for_formula: bool) -> NumericType | None:
    """Return "number" or "date" if a column is worth parsing as one."""
    guess = _guess_from_sample(cells)
    return "date" if guess == "number" and not for_formula and are_compact_dates(cells) else guess


def _guess_from_sample(cells: pl.Series) -> NumericType | None:
    if cells.dtype in (pl.Categorical, pl.Enum):
        return None
    if cells.dtype in (pl.Date, pl.Datetime):
        return "date"
    if cells.dtype.is_numeric() or cells.dtype in (pl.Boolean, pl.Duration):
        return "number"
    non_null = cells.drop_nulls()
    sample = sample_evenly(non_null, _SAMPLE_SIZE)
    if sample.dtype == pl.String and len(sample) and parse_plain_numbers(sample) is not None:
        return "number"
    if not (text := mask_missing_cells(sample)).count():  # The sample missed the few values.
        sample = sample_evenly(non_null.unique().sort(), _SAMPLE_SIZE)
        text = mask_missing_cells(sample)
    for numeric_type, (min_fraction, pattern) in _NUMERIC_TESTS.items():
        if not text.str.contains(pattern).any():
            continue
        if numeric_type == "date" and are_days_without_year(text):
            continue
        for values in parse_candidates(sample, numeric_type, None).values():
            if values.is_not_nan().sum() > min_fraction * values.count():
                return numeric_type
    return None


def _classify_column(
    table: Table,
    name: str,
    guess: ColumnType | None,
    values: pl.Series | None,
    full_table: FullTable | None,
    for_formula: bool,
) -> ColumnType | _Exclusion:
    """Return the type of a column. `values` are its cells parsed as `guess`, if there is one."""
    name_words = " ".join(split_name(name))
    if guess and values is not None:
        unparsed_fraction = count_unparsed(values) / max(values.count(), 1)
        if not unparsed_fraction:
            is_final = guess == "date" or for_formula
            return guess if is_final else _classify_numbers(name_words, values, full_table)
        if guess == "date":
            validate_one_date_order(table, name)
        if (
            unparsed_fraction <= _MAX_MIXED_FRACTION
            and values.n_unique() > MAX_DISCRETE_VALUES
            and not _has_code_name(name_words)
        ):
            if unparsed_fraction <= MAX_TYPO_FRACTION:
                return guess  # `build_typed_cells` reports the first typing error.
            _, row_number = table.get_location(values.is_nan().arg_true()[0])
            return _Exclusion(f"{guess}s mixed with text, as in row {row_number}")
    if exclusion := _detect_unknown_dates(table, name):
        return exclusion
    if for_formula:
        return "category"
    return _classify_strings(name_words, table.cells[name], full_table)


def _detect_unknown_dates(table: Table, name: str) -> _Exclusion | None:
    """Exclude dates that cannot be parsed, which would otherwise be classified as an ID."""
    sample = sample_evenly(table.cells[name].drop_nulls(), _SAMPLE_SIZE)
    if sample.n_unique() <= MAX_DISCRETE_VALUES or not resemble_dates(sample):
        return None
    validate_one_date_order(table, name)
    if (row_number := find_unknown_date(table, name)) is None:
        return None
    reason = f"dates in an unknown format, as in row {row_number}; use YYYY-MM-DD"
    return _Exclusion(reason, needs_warning=True)


def _classify_numbers(
    name_words: str, numbers: pl.Series, full_table: FullTable | None
) -> ColumnType | _Exclusion:
    """Return "number", unless the values are integer IDs, personal data or category codes."""
    if not numbers.count() or any(
        (x % 1 != 0).any() for x in (numbers.head(_SAMPLE_SIZE), numbers)
    ):
        return "number"
    distinct = numbers.drop_nulls().unique().to_numpy()
    # Distinct integers beyond 2**53 merge as floats, so their count is unknown.
    distinct_count = math.inf if distinct.max() > 2**53 else len(distinct)
    if _is_named_id(name_words, distinct_count, len(numbers)):
        return _NAMED_ID
    if _is_row_id(name_words, numbers, distinct, full_table):
        return _Exclusion("a row ID: it numbers the rows", is_id=True)
    if reason := describe_personal_data(name_words, numbers):
        return _Exclusion(reason)
    return "category" if _has_code_name(name_words) and len(distinct) > 2 else "number"


def _is_row_id(
    name_words: str, numbers: pl.Series, distinct: Array, full_table: FullTable | None
) -> bool:
    """Return whether integers are nearly all distinct, and either nearly consecutive or named
    like a serial number. Ranks are consecutive too, so `_RANK_NAME` exempts them from that test.
    """
    span = math.inf if _RANK_NAME.search(name_words) else distinct.max() - distinct.min()
    row_count = full_table.row_count if full_table else len(numbers)

    def is_consistent(distinct_count: float) -> bool:
        return distinct_count >= _MIN_ROW_ID_DISTINCT_FRACTION * row_count and bool(
            span < _MAX_ROW_ID_SPAN_RATIO * distinct_count or _SERIAL_NAME.search(name_words)
        )

    # The estimate from the sample usually saves a pass over the full table.
    return is_consistent(len(distinct) * row_count / len(numbers)) and (
        not full_table or is_consistent(full_table.count_values(numbers.name).distinct_count)
    )


def _classify_strings(
    name_words: str, cells: pl.Series, full_table: FullTable | None
) -> ColumnType | _Exclusion:
    """Classify strings as text, a category or an ID, by their token and distinct counts."""
    sample = mask_missing_cells(sample_evenly(cells.drop_nulls(), _SAMPLE_SIZE)).drop_nulls()
    tokens = sample.str.extract_all(_TOKEN)
    token_count = int(tokens.list.len().sum())
    mean_tokens = token_count / max(len(sample), 1)
    may_be_text = mean_tokens >= _MIN_MESSAGE_TOKENS or not _CONTACT_NAME.search(name_words)
    has_sentences = may_be_text and mean_tokens >= _MIN_SENTENCE_TOKENS
    if has_sentences and sample.n_unique() > 2 * MAX_DISCRETE_VALUES:
        return "text"

    value_count, distinct_count = _count_values(cells, full_table)
    max_levels = max(MAX_DISCRETE_VALUES, _MAX_LEVEL_FRACTION * value_count)
    max_phrase_levels = max(MAX_DISCRETE_VALUES, _MAX_PHRASE_LEVEL_FRACTION * value_count)
    never_repeats = distinct_count > max(value_count - 1, _MAX_UNREPEATED_LEVELS)
    is_mostly_distinct = distinct_count > max_levels or never_repeats
    has_phrases = may_be_text and mean_tokens >= _MIN_PHRASE_TOKENS
    if has_phrases and (is_mostly_distinct or distinct_count > max_phrase_levels):
        return _classify_short_text(name_words, cells)
    if distinct_count > MAX_DISCRETE_VALUES and sample.str.contains(_EMAIL_ADDRESS).all():
        return _Exclusion("an ID: it holds email addresses", is_id=True)
    if _is_named_id(name_words, distinct_count, len(cells)):
        return _NAMED_ID
    if not is_mostly_distinct:
        reason = describe_personal_data(name_words, cells)
        return _Exclusion(reason) if reason else "category"
    if (
        may_be_text
        and mean_tokens >= _MIN_SHORT_TEXT_TOKENS
        and tokens.explode().n_unique() < _MAX_DISTINCT_TOKEN_FRACTION * token_count
    ):
        return _classify_short_text(name_words, cells)
    return _Exclusion("an ID or a name: most of its values are distinct", is_id=True)


def _classify_short_text(name_words: str, cells: pl.Series) -> ColumnType | _Exclusion:
    """Return "text", or an exclusion for people's full names, whose words repeat too."""
    reason = describe_personal_data(name_words, cells, is_text=True)
    return _Exclusion(reason, is_id=True) if reason else "text"


def _count_values(cells: pl.Series, full_table: FullTable | None) -> ValueCounts:
    """Count a column's values, in `full_table` if they seldom repeat in the sample `cells`."""
    column = CategoricalColumn.from_cells(cells, case_sensitive=False)
    value_count, distinct_count = int((~column.is_missing).sum()), int((column.keys != "").sum())
    if full_table and distinct_count > _MAX_PHRASE_LEVEL_FRACTION * value_count:
        return full_table.count_values(cells.name)
    return ValueCounts(value_count, distinct_count)


def _has_id_name(name_words: str) -> bool:
    return bool(_ID_NAME.search(name_words)) and not _WORD_ENDING_IN_ID.search(name_words)


def _has_code_name(name_words: str) -> bool:
    return _has_id_name(name_words) or bool(_CODE_NAME.search(name_words))


def _is_named_id(name_words: str, distinct_count: float, row_count: int) -> bool:
    """Return whether a column has the name of an ID, and too many values for a category."""
    max_levels = _MAX_PERSON_LEVELS if _PERSON_ID_NAME.search(name_words) else MAX_DISCRETE_VALUES
    return _has_id_name(name_words) and distinct_count > min(max_levels, row_count - 1)


def _record_exclusion(result: DetectedTypes, name: str, exclusion: _Exclusion) -> None:
    result.excluded[name] = exclusion.reason
    if exclusion.is_id:
        result.id_names.append(name)
    if exclusion.needs_warning:
        message = f"Column {quote_value(name)} is excluded: it has {exclusion.reason}."
        result.warnings.append(message)


def _validate_declared_type(
    table: Table, name: str, column_type: ColumnType, values: pl.Series
) -> None:
    if 0 < count_unparsed(values) == values.count():
        problem = f"is not a {column_type}, and nor is any other cell of the column."
        raise table.create_cell_error(name, values.is_nan(), problem)


def _describe_unparsed_cells(
    table: Table, name: str, guess: ColumnType | None, values: pl.Series
) -> list[str]:
    """Return one warning if only a few cells made a column a category, and otherwise []."""
    is_unparsed = values.is_nan()
    if not 0 < is_unparsed.sum() <= _MAX_SUSPICIOUS_FRACTION * is_unparsed.count():
        return []
    return [
        f"{table.describe_cell(name, is_unparsed)} is not a {guess}, so the column is read as a "
        f"category. Correct it, or declare the column's type with types= (--{guess} or --category)."
    ]


def _is_case_sensitive(cells: pl.Series, dialect: Dialect) -> bool:
    """Return whether letter case distinguishes levels, and warn if those are single letters."""
    if dialect.case_sensitive is not None:
        return dialect.case_sensitive
    distinct = cells.unique()
    if distinct.str.to_lowercase().n_unique() == len(distinct):
        return False
    if not (column := CategoricalColumn.from_cells(cells)).case_sensitive:
        return False
    variants = column.keys.filter(column.keys.str.to_lowercase().is_duplicated())
    if (variants.str.len_chars() == 1).all():
        warn(
            f"Column {quote_value(cells.name)} has levels that differ only in letter case, "
            f"{quote_value(variants.to_list())}, and they are kept distinct. To merge them, "
            "pass case_sensitive=False (--no-case-sensitive)."
        )
    return True


def _detect_sentinels(result: DetectedTypes, skipped_names: Collection[str]) -> None:
    """Replace sentinel values in `result.cells` with nulls, and record their bounds and counts."""
    for name, numeric_type in select_numeric_types(result.column_types).items():
        if name in skipped_names:
            continue
        values = result.cells[name]
        if (bounds := find_sentinel_bounds(values.to_numpy(), numeric_type, name)) != UNBOUNDED:
            result.sentinel_bounds[name] = bounds
            counts = result.sentinel_counts[name]
            result.cells[name] = mask_sentinels(values, bounds, numeric_type, counts)
