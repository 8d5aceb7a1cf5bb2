"""Recognize personal data, which must reach neither the model file nor the report.

`describe_personal_data` tests a whole column, and `mark_personal_tokens` the words of free text.
"""

import re
from enum import IntFlag, auto
from functools import cache
from importlib.resources import files
from itertools import filterfalse
from typing import NamedTuple

import numpy as np
import polars as pl

from torchlogit.common.arrays import Array
from torchlogit.tables.cells import mask_missing_cells, sample_evenly, to_string

PERSONAL_DATA_PREFIX = "personal data: "
"""The prefix of each reason that `describe_personal_data` returns."""

# A column is excluded if this fraction of its distinct values are identifiers.
_MIN_IDENTIFIER_FRACTION = 0.5
# In a column of names, this fraction of the distinct values is in the name lists, and this
# fraction of those is not also an ordinary word.
_MIN_LISTED_FRACTION, _MIN_UNAMBIGUOUS_FRACTION = 0.6, 0.25
_MIN_LISTED_FRACTION_WITH_ROLE = 0.3  # For a column named after one of `_ROLES`.
_MIN_NAME_COUNT = 3
# Under a header such as "doctor", this many capitalized values that no dictionary has are names.
_MIN_UNLISTED_NAME_COUNT = 8
# A column of states or countries, which is often headed "name", has at least one of these.
_SAMPLE_REGIONS = frozenset({"brazil", "california", "germany", "japan", "nigeria", "texas"})
_MAX_NAME_WORD_COUNT = 5
_SAMPLE_SIZE = 300  # Bounds the distinct values tested, since each runs Python code.
# A local phone number has 7 digits, a social security number 9, and a payment card 13 or more.
_MIN_NAMED_DIGITS, _MIN_DIGITS, _MIN_CARD_DIGITS = 7, 9, 13
_MIN_UNREPEATED_DIGITS = 12  # Amounts this large seldom have a fixed length.
_MIN_MATCHING_FRACTION = 0.85  # Below 0.9, as 10% of random identifiers lose a leading zero.
# Unix time from 1990 to 2039 in s, ms, µs and ns, and dates as YYYYMMDDhhmm or YYYYMMDDhhmmss.
_TIMESTAMP_RANGES = [(6.3e8 * unit, 2.2e9 * unit) for unit in (1, 1e3, 1e6, 1e9)]
_TIMESTAMP_RANGES += [(1.9e11, 2.1e11), (1.9e13, 2.1e13)]
_MIN_CARD_COUNT = 4  # A random number passes the Luhn check with probability 0.1.

_EMAIL = re.compile(r"[^@\s]@[\w-]+\.\w")
_DIGIT_GROUPS = re.compile(r"(?<![\d.])(?:\d{9,}|\d{2,8}(?:[ ().-]{1,2}\d{2,8}){2,})(?!\d)")
_AMOUNT_OR_DATE = re.compile(r"(000|999)$|^\d{4}-\d\d-\d\d\b")
_NAME_WORD = re.compile(r"[^\W\d_]{2,}")
_NOT_IN_NAME = re.compile(r"[\d/]")
_TITLED_NAME = re.compile(r"\b(Mr|Mrs|Ms|Dr|Mme|Herr|Frau)\.? [A-Z][a-z]")
# These match a column name as lowercase words.
_ROLES = (
    "advis[eo]r|agent|applicant|assignee|author|borrower|buyer|caller|child|client|clinician|"
    "contact|customer|doctor|driver|employee|father|guest|holder|instructor|interviewer|manager|"
    "member|mother|nurse|officer|owner|passenger|patient|person|physician|player|rep|respondent|"
    "reviewer|salesman|salesperson|seller|spouse|staff|student|supervisor|surgeon|teacher|"
    "technician|tenant|user"
)
_NAME_COLUMN = re.compile(
    rf"(\b(first|last|middle|maiden|given|full|{_ROLES}) ?name|\b(sur|fore|f|l)name"
    r"|\b(vorname|nachname|apellido|prenom|prénom|cognome|sobrenome))s?( ?\d)?$"
)
_ROLE_COLUMN = re.compile(rf"^(name|last|nom|nombre)$|\b({_ROLES}|by|assigned to|family name)$")
_PRODUCTS_AND_REGIONS = (
    "airline|barcode|brand|breed|carrier|colou?r|country|ean|gtin|isbn|item|make|manufacturer|"
    "model|product|sku|species|state|upc|variety"
)
# These are not in `IMPERSONAL_COLUMN`, because a rare level can still locate a person.
_PLACES_AND_ORGANIZATIONS = (
    "airport|area|bank|borough|branch|campus|city|club|college|company|county|course|dest|"
    "destination|district|fips|firm|geoid|hospital|hurricane|island|lake|location|municipality|"
    "neighbou?rhood|occupation|origin|parish|park|place|plant|port|province|region|river|school|"
    "site|station|store|storm|street|suburb|team|town|tract|university|village|ward"
)
IMPERSONAL_COLUMN = re.compile(rf"\b({_PRODUCTS_AND_REGIONS})s?( ?(name|code))?$")
_NON_PERSON_COLUMN = re.compile(
    rf"\b({_PRODUCTS_AND_REGIONS}|{_PLACES_AND_ORGANIZATIONS})s?( ?(name|code|no|number))?$"
)
_IDENTIFIER_COLUMN = re.compile(
    r"(phone|\b(tel|mobile|cell|fax|msisdn|contact|card|cc|pan|iban|account|acct|routing|ssn|"
    r"passport|licen[cs]e|imei|nhs|security|member|code|number|no|nr)( ?(no|nr|num|number))?)"
    r"( ?\d)?$"
)
_QUANTITY_COLUMN = re.compile(
    r"amount|amt|asset|balance|budget|bytes|cap|cost|count\b|date|debt|eur|gdp|income|pop|price|"
    r"profit|revenue|sales|size|time|total|turnover|usd|value|volume|worth"
)

# A token with this many digits is personal, and so is a run of numbers as long as a phone number.
_MIN_TOKEN_DIGITS, _MIN_RUN_DIGITS = 5, 7
# A text with a smaller fraction of lowercase words is a title, whose capitals are uninformative.
_MIN_LOWERCASE_FRACTION = 0.25
# A row with this fraction of ordinary words is English. In it, an ambiguous name that is not an
# English word counts as a name.
_MIN_ENGLISH_FRACTION = 0.6
# Shorter words outside the dictionary are mostly abbreviations.
_MIN_UNKNOWN_LENGTH = 4
_HONORIFICS = ["mr", "mrs", "mme", "herr"]
# These also have other meanings, so the next word must be capitalized.
_AMBIGUOUS_HONORIFICS = ["ms", "miss", "dr", "prof", "frau", "sr", "sra"]
# These mark a German text, where capitals do not indicate names because all nouns have them.
_GERMAN_WORDS = ["der", "das", "und", "ist", "nicht", "ein", "eine", "mit", "für", "sehr", "ich"]


class _NameLists(NamedTuple):
    """Common given names and surnames, in lowercase."""

    unambiguous: frozenset[str]
    ambiguous: frozenset[str]
    """Those that are also ordinary words, such as "brown"."""


def _read_word_list(file_name: str) -> list[str]:
    lines = (
        (files("torchlogit.tables.parsing") / "word_lists" / file_name)
        .read_text("utf-8")
        .splitlines()
    )
    return [line for line in lines if not line.startswith("#")]


@cache
def load_ordinary_words() -> frozenset[str]:
    """Return the ordinary English words, in lowercase."""
    return frozenset(_read_word_list("ordinary_words.txt"))


def mark_listed_words(words: list[str], listed: frozenset[str]) -> Array:
    """Return a mask of the `words` that are in `listed`."""
    return np.fromiter(map(listed.__contains__, words), bool, len(words))


@cache
def _load_name_lists() -> _NameLists:
    names = _read_word_list("personal_names.txt")
    return _NameLists(
        frozenset(name.lower() for name in names if not name.islower()),
        frozenset(filter(str.islower, names)),
    )


def describe_personal_data(
    name_words: str, cells: pl.Series, *, is_text: bool = False
) -> str | None:
    """Return the reason to exclude a column that holds personal data, or None.

    `name_words` is the column name as lowercase words. `cells` is Float64 for a column of
    integers, and otherwise holds the raw cells of a candidate category. With `is_text` they are
    short text, whose encoder removes identifiers, so only names of people exclude the column.
    """
    if _NON_PERSON_COLUMN.search(name_words):
        return None
    if cells.dtype == pl.Float64:
        contents = _describe_numbers(name_words, cells)
    else:
        contents = _describe_strings(name_words, cells, is_text)
    return contents and f"{PERSONAL_DATA_PREFIX}it holds {contents}"


def _describe_numbers(name_words: str, cells: pl.Series) -> str | None:
    """Return what kind of identifier a column of integers holds, or None.

    Length alone proves nothing, since timestamps and amounts are as long.
    """
    values = cells.drop_nulls().to_numpy()
    if values.max(initial=0) < 10 ** (_MIN_NAMED_DIGITS - 1):
        return None
    sample = values[values > 0][: 10 * _SAMPLE_SIZE]
    values = np.unique(sample)
    lengths = np.floor(np.log10(values)) + 1
    length = np.quantile(lengths, 0.5, method="higher")

    def is_typical(mask: Array) -> bool:
        return bool(mask.mean() >= _MIN_MATCHING_FRACTION)

    if is_typical(values % 1000 == 0):  # Round numbers are amounts.
        return None
    min_length = _MIN_DIGITS if name_words.endswith("code") else _MIN_NAMED_DIGITS
    has_identifier_name = bool(_IDENTIFIER_COLUMN.search(name_words))
    if has_identifier_name and length >= min_length and is_typical(abs(lengths - length) <= 1):
        return "long identification numbers, judging by its name"
    cards = values[lengths >= _MIN_CARD_DIGITS][:_SAMPLE_SIZE]
    if len(cards) >= _MIN_CARD_COUNT and all(map(_passes_luhn_check, cards)):
        return "payment card numbers"
    is_timestamp = any(is_typical((a < values) & (values < b)) for a, b in _TIMESTAMP_RANGES)
    if is_timestamp or _QUANTITY_COLUMN.search(name_words) or not is_typical(lengths == length):
        return None
    min_length = _MIN_DIGITS if 2 * len(values) <= len(sample) else _MIN_UNREPEATED_DIGITS
    return "long identification numbers of a fixed length" if length >= min_length else None


def _passes_luhn_check(number: float) -> bool:
    """Return whether `number` has the check digit of a payment card number."""
    digits = list(map(int, reversed(str(int(number)))))
    return (sum(digits[::2]) + sum(sum(divmod(2 * x, 10)) for x in digits[1::2])) % 10 == 0


def _describe_strings(name_words: str, cells: pl.Series, is_text: bool) -> str | None:
    """Return what kind of personal data a column of strings holds, or None."""
    distinct = mask_missing_cells(sample_evenly(to_string(cells.unique()).sort(), _SAMPLE_SIZE))
    if not (values := distinct.drop_nulls().to_list()):
        return None
    if not is_text and np.mean(list(map(contains_identifier, values))) >= _MIN_IDENTIFIER_FRACTION:
        return "email addresses or long identification numbers"
    if len(values) >= _MIN_NAME_COUNT and _NAME_COLUMN.search(name_words):
        return "names of people, judging by its name"
    has_role = bool(_ROLE_COLUMN.search(name_words))
    are_names = _are_names(values, has_role) or (has_role and _are_unlisted_names(values))
    return "names of people" if are_names else None


def _are_unlisted_names(values: list[str]) -> bool:
    """Return whether `values` are mostly capitalized words outside the dictionary."""
    if not _SAMPLE_REGIONS.isdisjoint(map(str.lower, values)):
        return False
    words = load_ordinary_words()
    count = sum(
        len(parts := _NAME_WORD.findall(value)) <= _MAX_NAME_WORD_COUNT
        and bool(parts)
        and all(part[0].isupper() and part.lower() not in words for part in parts)
        for value in filterfalse(_NOT_IN_NAME.search, values)
    )
    return count >= max(_MIN_UNLISTED_NAME_COUNT, _MIN_LISTED_FRACTION * len(values))


def _are_names(values: list[str], has_role: bool) -> bool:
    """Return whether enough `values` are listed names. With `has_role`, fewer suffice."""
    names, listed_count, unambiguous_count = _load_name_lists(), 0, 0
    for value in filterfalse(_NOT_IN_NAME.search, values):
        words = _NAME_WORD.findall(value.lower())
        unambiguous = sum(word in names.unambiguous for word in words)
        listed = unambiguous + sum(word in names.ambiguous for word in words)
        has_title = bool(_TITLED_NAME.match(value))
        if 0 < len(words) <= _MAX_NAME_WORD_COUNT and (has_title or 2 * listed >= len(words)):
            listed_count += 1
            unambiguous_count += has_title or unambiguous > 0
    min_fraction = _MIN_LISTED_FRACTION_WITH_ROLE if has_role else _MIN_LISTED_FRACTION
    return listed_count >= min_fraction * len(values) and unambiguous_count >= max(
        _MIN_NAME_COUNT, _MIN_UNAMBIGUOUS_FRACTION * listed_count
    )


def contains_identifier(text: str) -> bool:
    """Return whether `text` has an email address, or 9+ digits that are not an amount or date."""
    if len(text) < _MIN_NAMED_DIGITS:
        return False
    return bool(_EMAIL.search(text)) or any(
        sum(map(str.isdigit, group)) >= _MIN_DIGITS and not _AMOUNT_OR_DATE.search(group)
        for group in _DIGIT_GROUPS.findall(text)
    )


def mentions_person(text: str) -> bool:
    """Return whether `text` has a name after a title, or a capitalized name from the list."""
    capitalized = (word.lower() for word in _NAME_WORD.findall(text) if word.istitle())
    return bool(_TITLED_NAME.search(text)) or any(
        word in _load_name_lists().unambiguous for word in capitalized
    )


class _Trait(IntFlag):
    """The properties of a token that do not depend on its context."""

    CAPITALIZED = auto()
    LOWERCASE = auto()
    SENTENCE_START = auto()
    NAME = auto()
    AMBIGUOUS_NAME = auto()
    HONORIFIC = auto()
    AMBIGUOUS_HONORIFIC = auto()
    GERMAN = auto()
    NUMBER = auto()
    LONG_NUMBER = auto()
    UPPERCASE = auto()
    ORDINARY = auto()
    UNKNOWN = auto()
    ROLE = auto()


def mark_personal_tokens(
    spellings: pl.Series, starts_sentence: Array, codes: Array, rows: Array
) -> tuple[Array, Array]:
    """Return masks of the tokens that are personal, and of those that are proper nouns.

    Token i is `spellings[codes[i]]`, in row `rows[i]`. `starts_sentence` has an element for each
    spelling.
    """
    traits = _compute_traits(spellings, starts_sentence).take(codes)
    is_first = np.diff(rows, prepend=-1) > 0
    row_starts = np.flatnonzero(is_first)
    row_lengths = np.diff(row_starts, append=len(rows))

    def has_trait(trait: _Trait) -> Array:
        return traits & trait.value > 0

    def follows_token(mask: Array) -> Array:
        return np.roll(mask, 1) & ~is_first

    def precedes_token(mask: Array) -> Array:
        return np.roll(mask & ~is_first, -1)

    def is_frequent_in_row(trait: _Trait, min_fraction: float) -> Array:
        return (
            np.add.reduceat(has_trait(trait), row_starts, dtype=np.int32)
            >= min_fraction * row_lengths
        )

    is_prose = is_frequent_in_row(_Trait.LOWERCASE, _MIN_LOWERCASE_FRACTION)
    is_prose &= ~np.logical_or.reduceat(has_trait(_Trait.GERMAN), row_starts)
    is_english = is_frequent_in_row(_Trait.ORDINARY, _MIN_ENGLISH_FRACTION)
    capitalized, name, unknown = (
        has_trait(_Trait.CAPITALIZED),
        has_trait(_Trait.NAME),
        has_trait(_Trait.UNKNOWN),
    )
    inner_capitalized = capitalized & ~has_trait(_Trait.SENTENCE_START) & ~is_first
    # The masks have one element per token. UNKNOWN is a long word that is not in the dictionary.
    proper = inner_capitalized | (unknown & has_trait(_Trait.CAPITALIZED | _Trait.UPPERCASE))
    proper &= np.repeat(is_prose, row_lengths)
    proper |= capitalized & precedes_token(proper)
    name |= has_trait(_Trait.AMBIGUOUS_NAME) & (proper | (capitalized & precedes_token(name)))
    name |= has_trait(_Trait.AMBIGUOUS_NAME) & unknown & np.repeat(is_english, row_lengths)
    name |= capitalized & unknown & follows_token(has_trait(_Trait.ROLE))
    name |= follows_token(has_trait(_Trait.HONORIFIC))
    name |= capitalized & follows_token(has_trait(_Trait.AMBIGUOUS_HONORIFIC))
    personal = name | (inner_capitalized & follows_token(name)) | has_trait(_Trait.LONG_NUMBER)

    # Adjacent numbers count together, as the groups of a phone or card number.
    numbers = np.flatnonzero(has_trait(_Trait.NUMBER))
    runs = np.cumsum((np.diff(numbers, prepend=-2) > 1) | is_first[numbers])
    digit_counts = np.bincount(runs, spellings.str.len_chars().to_numpy()[codes[numbers]])
    personal[numbers[digit_counts[runs] >= _MIN_RUN_DIGITS]] = True
    return personal, proper


def _compute_traits(spellings: pl.Series, starts_sentence: Array) -> Array:
    """Return the `_Trait` bits of each of `spellings`."""
    names, spelling = _load_name_lists(), pl.col("spelling")
    word = spelling.str.to_lowercase()
    conditions = {
        _Trait.CAPITALIZED: spelling.str.contains(r"^\p{Lu}\p{Ll}"),
        _Trait.LOWERCASE: spelling.str.contains(r"^\p{Ll}"),
        _Trait.UPPERCASE: spelling.str.contains(r"^\p{Lu}+$"),
        _Trait.ROLE: word.str.contains(f"^({_ROLES}|dear)$"),
        _Trait.HONORIFIC: word.is_in(_HONORIFICS),
        _Trait.AMBIGUOUS_HONORIFIC: word.is_in(_AMBIGUOUS_HONORIFICS),
        _Trait.GERMAN: word.is_in(_GERMAN_WORDS),
        _Trait.NUMBER: spelling.str.contains(r"^\d+$"),
        _Trait.LONG_NUMBER: spelling.str.count_matches(r"\d") >= _MIN_TOKEN_DIGITS,
    }
    total = pl.sum_horizontal(x.cast(pl.UInt16) * trait.value for trait, x in conditions.items())
    traits = spellings.to_frame("spelling").select(total).to_series().to_numpy().astype(np.uint16)
    words = spellings.str.to_lowercase().to_list()
    is_ordinary = mark_listed_words(words, load_ordinary_words())
    masks = {
        _Trait.NAME: mark_listed_words(words, names.unambiguous),
        _Trait.AMBIGUOUS_NAME: mark_listed_words(words, names.ambiguous),
        _Trait.ORDINARY: is_ordinary,
        _Trait.UNKNOWN: ~is_ordinary
        & (spellings.str.len_chars() >= _MIN_UNKNOWN_LENGTH).to_numpy(),
        _Trait.SENTENCE_START: starts_sentence,
    }
    for trait, mask in masks.items():
        traits[mask] |= trait.value
    return traits
