"""Convert a target column to class indices, and choose the positive class."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import polars as pl

from torchlogit.common.arrays import Array
from torchlogit.common.errors import InputError, warn
from torchlogit.tables.cells import find_indices, mask_placeholders, split_name
from torchlogit.tables.dialect import DECIMAL_MARKS
from torchlogit.tables.parsing.columns import CategoricalColumn
from torchlogit.tables.parsing.missing_values import find_sentinel_bounds, find_sentinels
from torchlogit.tables.parsing.numbers import parse_numbers
from torchlogit.tables.table import Table, quote_value

MAX_CLASSES = 100
"""A target with more distinct values is taken to be an ID or free text."""
MAX_NUMBERED_CLASSES = 30
"""A target with more distinct numbers is taken to be a measurement."""
MIN_CLASS_ROWS = 5
"""The fewest rows for which the default split gives the test set a row of every class."""

# Beyond this, the target is rejected anyway, so its spellings are not compared.
_MAX_MERGED_SPELLINGS = 10 * MAX_CLASSES

type LabelType = Literal["text", "integer", "float", "boolean"]

# Each pair is (false, true).
_BOOLEAN_PAIRS = [
    *[("no", "yes"), ("false", "true"), ("n", "y"), ("f", "t"), ("0", "1")],
    *[("nein", "ja"), ("nee", "ja"), ("non", "oui"), ("no", "sí"), ("no", "si"), ("não", "sim")],
    *[("falsch", "wahr"), ("faux", "vrai"), ("falso", "verdadero")],
]
_BOOLEAN_VALUES = {word: bool(index) for pair in _BOOLEAN_PAIRS for index, word in enumerate(pair)}
_AFFIRMATIVE = {"+", "pos", "positive", "present"}
_NEGATING_WORDS = {"no", "non", "none", "not", "never", "without", "absent", "neg", "negative"}
_NEGATING_PREFIXES = "no", "non", "not", "un", "in", "im", "dis"
_MAX_ABBREVIATION_LENGTH = 3  # As in "pos" and "neg".


@dataclass(frozen=True)
class Labels:
    """The classes, sorted or in an ordinal target's order, and each row's index among them."""

    classes: tuple[str, ...]
    codes: Array
    type: LabelType
    """The type in which predictions return the classes."""
    last_level: str | None = None
    """The class with the largest code, if the target is an Enum or has value labels."""


def find_missing_labels(cells: pl.Series, keep_sentinels: bool) -> Array:
    """Return a mask of the rows whose target is a missing value, in any of its spellings."""
    levels = CategoricalColumn.from_cells(cells, case_sensitive=False)
    keys, missing_keys = levels.keys, ["", "."]
    is_name = mask_placeholders(keys).is_not_null()
    names = keys.filter(is_name)
    if len(names) > 1 and "+" not in names:  # Otherwise "-" can name a class.
        missing_keys += keys.filter(keys.str.contains(r"^\p{Pd}+$")).to_list()
    if len(names) > 1 and (numbers := parse_numeric_labels(names)) is not None:
        missing_keys += ["missing", "unknown"]
        if not keep_sentinels:
            values = numbers.to_numpy()
            rows = values.repeat(levels.counts[is_name.to_numpy()])
            bounds = find_sentinel_bounds(rows, "number", cells.name)
            missing_keys += names.gather(find_sentinels(values, bounds, "number")).to_list()
    return keys.is_in(missing_keys).to_numpy()[levels.codes]


def read_label_levels(cells: pl.Series, case_sensitive: bool | None = None) -> CategoricalColumn:
    """Return the levels of a target, with the spellings of one class merged, such as yes and Y."""
    levels = CategoricalColumn.from_cells(cells, case_sensitive)
    spellings = levels.spellings.to_list()
    if len(spellings) > _MAX_MERGED_SPELLINGS or levels.case_sensitive:
        return levels
    names = _merge_class_spellings(spellings, levels.counts.tolist())
    if names == spellings:
        return levels
    merged = CategoricalColumn.from_cells(pl.Series(cells.name, names), case_sensitive=False)
    return merged.take(levels.codes)


def read_labels(
    table: Table, target: str, case_sensitive: bool | None = None, is_ordinal: bool = False
) -> Labels:
    """Return the classes of column `target`, which must have no missing value.

    Raise InputError if it has one class, too many, or a class with too few rows. Only a target
    that `is_ordinal` can have fractions, as a rating in half stars does.
    """
    levels = read_label_levels(table.cells[target], case_sensitive)
    numbers = parse_numeric_labels(levels.spellings)
    keys = levels.keys if numbers is None else numbers
    _validate_class_count(table, target, keys, levels.codes, is_ordinal)
    classes, class_indices = np.unique(keys.to_numpy(), return_inverse=True)  # One key per level.
    codes = class_indices.astype(np.int64)[levels.codes]
    is_rare = np.bincount(codes)[codes] < MIN_CLASS_ROWS
    if is_rare.any():
        raise table.create_cell_error(
            target,
            pl.Series(is_rare),
            f"is a class with too few rows: each needs at least {MIN_CLASS_ROWS}. "
            "Correct it if it is mistyped, or add rows.",
        )
    if numbers is not None:
        names = tuple(str(number if number % 1 else int(number)) for number in classes)
        return Labels(names, codes, "float" if (classes % 1).any() else "integer")
    cells = table.cells[target]
    last_level = str(cells.max()) if cells.dtype == pl.Enum else None
    label_type: LabelType = "boolean" if cells.dtype == pl.Boolean else "text"
    return Labels(tuple(levels.spellings), codes, label_type, last_level)


def match_labels(table: Table, target: str, classes: Sequence[str]) -> Array:
    """Return each row's index in `classes`, whichever spelling of its class the row has."""
    case_sensitive = len(set(map(str.lower, classes))) < len(classes)
    levels = CategoricalColumn.from_cells(table.cells[target], case_sensitive)
    known = CategoricalColumn.from_cells(pl.Series(classes), case_sensitive)
    keys = parse_numeric_labels(levels.spellings)
    known_keys = parse_numeric_labels(pl.Series(classes))
    if keys is None or known_keys is None:
        keys, known_keys = levels.keys, known.keys.gather(known.codes)
    indices = find_indices(keys, known_keys, -1).astype(np.int64)
    for index in np.flatnonzero(indices < 0)[:MAX_CLASSES].tolist():
        indices[index] = _find_class_index(levels.spellings[index], classes)
    if ((codes := indices[levels.codes]) < 0).any():
        problem = f"is none of the model's classes, {quote_value(list(classes))}."
        raise table.create_cell_error(target, pl.Series(codes < 0), problem)
    return codes


def parse_level_order(ordinal: object) -> tuple[str, ...] | None:
    """Return the levels that the argument `ordinal` lists, () for True, or None if it is unset."""
    if ordinal is None or isinstance(ordinal, bool | np.bool):
        return () if ordinal else None
    items = ordinal
    if isinstance(ordinal, str):
        rows = csv.reader(ordinal.splitlines(), skipinitialspace=True)
        items = [field.strip() for row in rows for field in row]
    is_ordered = isinstance(items, Iterable) and not isinstance(items, Set)
    levels = tuple(map(str, items)) if is_ordered else ()  # type: ignore[call-overload]
    if len(levels) < 2 or len(set(levels)) < len(levels):
        raise InputError(
            "ordinal (--ordinal) must list two or more distinct levels from lowest to highest, but "
            f"it is {quote_value(ordinal)}."
        )
    return levels


def order_classes(name: str, classes: Sequence[str], levels: Sequence[str]) -> list[int]:
    """Return the indices of the `classes` of column `name`, in the order of the listed `levels`."""
    if not levels:
        raise InputError(
            f"Column {quote_value(name)} is text with no order: {quote_value(list(classes))}. List "
            "its levels from lowest to highest, as in ordinal=['low', 'high'] (--ordinal low,high)."
        )
    ranks = [_find_class_index(label, levels) for label in classes]
    for label, rank in zip(classes, ranks, strict=True):
        if rank < 0 or ranks.count(rank) > 1:
            hint = " In --ordinal, put a level that has a comma in double quotes." * ("," in label)
            raise InputError(
                f"Column {quote_value(name)} has the level {quote_value(label)}, which ordinal "
                f"(--ordinal) does not list exactly: {quote_value(list(levels))}.{hint}"
            )
    if absent := [level for rank, level in enumerate(levels) if rank not in ranks]:
        warn(
            f"Column {quote_value(name)} has no row with the levels {quote_value(absent)}, so the "
            "model omits them. Values such as N/A count as missing, and so do sentinel values such "
            "as 99, unless keep_sentinels=True (--keep-sentinels)."
        )
    return sorted(range(len(classes)), key=ranks.__getitem__)


def order_labels(
    labels: Labels, cells: pl.Series, listed: Sequence[str], categories: Sequence[object] | None
) -> Labels:
    """Return `labels` from the lowest class, in the `listed` order or else that of their type.

    `categories` are those of an ordered categorical from which the `cells` were read.
    """
    if isinstance(cells.dtype, pl.Enum):
        categories = cells.dtype.categories.to_list()
    if not listed and categories:
        listed = [x for x in map(str, categories) if _find_class_index(x, labels.classes) >= 0]
    if not listed and labels.type != "text":
        return labels
    order = order_classes(cells.name, labels.classes, listed)
    classes = tuple(labels.classes[index] for index in order)
    return replace(labels, classes=classes, codes=np.argsort(order)[labels.codes])


def parse_numeric_labels(spellings: pl.Series) -> pl.Series | None:
    """Return the labels as Float64, or None unless all of them are numbers."""
    if spellings.str.contains(r"^0\d").any():  # Codes such as 007 must keep their zeros.
        return None
    if not spellings.str.contains(r"^[-+\d][-+\d.,e ]*$|^\.\d+$|^-?inf$").all():
        return None
    for numbers in parse_numbers(spellings, DECIMAL_MARKS).values():
        if not (numbers.has_nulls() or numbers.is_nan().any()):
            return numbers
    return None


def _validate_class_count(
    table: Table, target: str, keys: pl.Series, codes: Array, is_ordinal: bool
) -> None:
    """Raise InputError if the target is constant, a measurement or an ID."""
    subject = f"{table.source}: the target {quote_value(target)}"
    count = keys.n_unique()
    if count == 1:
        only_class = quote_value(table.cells[0, target])
        raise InputError(f"{subject} has only one class, {only_class}. A model needs at least two.")
    hint = "The target must name classes, such as yes and no."
    if keys.dtype.is_float():
        is_invalid = keys.is_infinite() if is_ordinal else keys % 1 != 0
        if is_invalid.any():
            problem = f"is not an integer, so this is a measurement. {hint}"
            raise table.create_cell_error(target, is_invalid.gather(codes), problem)
        if count > MAX_NUMBERED_CLASSES or keys.to_numpy().max() >= 2**53:
            raise InputError(
                f"{subject} has {count:,} different numbers, so it is a measurement or an ID "
                f"(the limit is {MAX_NUMBERED_CLASSES}). {hint}"
            )
    if count > MAX_CLASSES:
        raise InputError(
            f"{subject} has {count:,} different values, and the limit is {MAX_CLASSES} classes. "
            "Is it an ID, a measurement or free text?"
        )
    if count > max(len(codes) / 2, MIN_CLASS_ROWS):
        raise InputError(
            f"{subject} has {count} different values in {len(codes)} rows, so it is an ID or a "
            f"measurement. {hint}"
        )


def choose_positive_class(labels: Labels, requested: object) -> str | None:
    """Return the `requested` class, else the one that the names or codes imply, else the rarer.

    Return None for more than two classes.
    """
    classes = labels.classes
    if len(classes) > 2:
        if requested is not None:
            raise InputError(
                f"positive= (--positive) needs two classes, and the target has {len(classes)}."
            )
        return None
    if requested is not None:
        if (index := _find_class_index(str(requested), classes)) >= 0:
            return classes[index]
        raise InputError(
            f"The positive class {quote_value(requested)} is neither {quote_value(classes[0])} "
            f"nor {quote_value(classes[1])}."
        )
    if (implied := infer_positive_index(classes)) is not None:
        return classes[implied]
    if labels.last_level in classes:
        return labels.last_level
    first, second = np.bincount(labels.codes)
    return classes[0] if first < second else classes[1]


def _merge_class_spellings(spellings: Sequence[str], counts: Sequence[int]) -> list[str]:
    """Return the name of each spelling's class. `counts` are the spellings' row counts.

    The empty string is a missing value, and is returned as it is.
    """
    keys = [_normalize_name(spelling) for spelling in spellings]
    key_counts = Counter[str]()
    for key, count in zip(keys, counts, strict=True):
        key_counts[key] += count
    del key_counts[""]
    synonyms = _find_boolean_synonyms(key_counts) or _find_abbreviations(key_counts)
    by_count = sorted(range(len(keys)), key=counts.__getitem__)
    names = {keys[index]: spellings[index] for index in by_count}
    return [names[synonyms.get(key, key)] for key in keys]


def _find_class_index(label: str, classes: Sequence[str]) -> int:
    """Return the index of the class that `label` spells, or -1."""
    if label in classes:
        return classes.index(label)
    key, keys = _normalize_name(label), list(map(_normalize_name, classes))
    matches = [index for index, other in enumerate(keys) if _are_equal(key, other)]
    if not matches and len(keys) == 2:
        values = list(map(_BOOLEAN_VALUES.get, keys))
        if set(values) == {False, True} and key in _BOOLEAN_VALUES:
            return values.index(_BOOLEAN_VALUES[key])
        matches = [index for index, other in enumerate(keys) if _abbreviates(key, other)]
    return matches[0] if len(matches) == 1 else -1


def infer_positive_index(classes: Sequence[str]) -> int | None:
    """Return the index of the positive one of two classes, or None if no name implies it.

    It is the larger of two numbers, an affirmative such as "yes", or the one that is not negated.
    """
    with suppress(ValueError):
        return int(float(classes[1]) > float(classes[0]))
    first, second = classes
    scores = _score_affirmation(first, second), _score_affirmation(second, first)
    return None if scores[0] == scores[1] else int(scores[1] > scores[0])


def _score_affirmation(name: str, other: str) -> int:
    """Return a negative number for a negation, a positive one for an affirmation, or 0."""
    words, other_words = _split_words(name), _split_words(other)
    if any("".join(words) == prefix + "".join(other_words) for prefix in _NEGATING_PREFIXES):
        return -2
    key = _normalize_name(name)
    # F may be female and N neutral, so a single letter is no negation by itself.
    if _NEGATING_WORDS.intersection(words) or (len(key) > 1 and _BOOLEAN_VALUES.get(key) is False):
        return -1
    return int(_BOOLEAN_VALUES.get(key, key in _AFFIRMATIVE))


def _split_words(name: str) -> list[str]:
    return split_name(re.sub(r"(?i)n['\u2019]t\b", " not", name))


def _normalize_name(name: str) -> str:
    """Return a label in lowercase, without the final period that UCI's Adult test file adds."""
    return " ".join(name.lower().split()).removesuffix(".")


def _are_equal(key: str, other: str) -> bool:
    with suppress(ValueError):
        return float(key) == float(other)
    return key == other


def _abbreviates(short: str, long: str) -> bool:
    is_short = 0 < len(short) <= _MAX_ABBREVIATION_LENGTH < len(long)
    return is_short and long.isalpha() and long.startswith(short)


def _find_boolean_synonyms(counts: Counter[str]) -> dict[str, str]:
    """Map each key to the most frequent pair's word for its truth value, if all are Boolean."""
    if len(counts) < 3 or not counts.keys() <= _BOOLEAN_VALUES.keys():
        return {}
    pairs = [pair for pair in _BOOLEAN_PAIRS if counts.keys() >= set(pair)]
    if not pairs:
        return {}
    names = max(pairs, key=lambda pair: counts[pair[0]] + counts[pair[1]])
    return {key: names[_BOOLEAN_VALUES[key]] for key in counts}


def _find_abbreviations(counts: Counter[str]) -> dict[str, str]:
    """Map each abbreviation to its word, as "m" to "male", if that leaves two classes."""
    if len(counts) not in (3, 4):
        return {}
    pairs = [(short, long) for short in counts for long in counts if _abbreviates(short, long)]
    is_disjoint = len({key for pair in pairs for key in pair}) == 2 * len(pairs)
    # A single prefix of several letters may be a class of its own, as "low" is beside "lower".
    if not is_disjoint or len(counts) - len(pairs) != 2 or (len(pairs) == 1 < len(pairs[0][0])):
        return {}
    return dict(pairs)
