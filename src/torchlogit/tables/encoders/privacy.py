"""Select the levels and terms that a model may store: those that are frequent and not personal.

`parsing/personal_data.py` recognizes personal data, and `ranges.py` protects extreme numbers.
"""

import numpy as np

from torchlogit.common.arrays import Array
from torchlogit.tables.parsing.columns import CategoricalColumn
from torchlogit.tables.parsing.personal_data import (
    IMPERSONAL_COLUMN,
    contains_identifier,
    load_ordinary_words,
    mark_listed_words,
    mentions_person,
)
from torchlogit.tables.parsing.text import Vocabulary
from torchlogit.tables.ranges import MIN_ROW_COUNT

MIN_COMMON_ROW_COUNT = 30
"""A text or a proper noun in this many training rows is taken to describe no single person."""

# Replaces `MIN_ROW_COUNT` for values that cannot name a person, such as English words and brands.
_MIN_IMPERSONAL_COUNT = 2
# A level of this many words is a note, which is stored only if it is common.
_MIN_NOTE_WORD_COUNT = 6
# A note in this fraction of the rows is common, even in fewer than `MIN_COMMON_ROW_COUNT` rows.
_MIN_COMMON_FRACTION = 0.05
# If a larger fraction of the levels are identifiers, they are stored: such a column reaches an
# encoder only if the user asked for it, or if it holds the codes of products or places.
_MAX_INCIDENTAL_IDENTIFIER_FRACTION = 0.8
# A word is rejected if it is personal in this fraction of its rows. The threshold is low because
# only some occurrences of a name are recognized.
_MIN_PERSONAL_FRACTION = 0.25
# That threshold for an ordinary English word, and the one for a word's use as a proper noun.
_MIN_MAJORITY_FRACTION = 0.5


def select_levels(column: CategoricalColumn, counts: Array) -> Array:
    """Return a mask of the levels that may be stored, given the row count of each."""
    is_impersonal = IMPERSONAL_COLUMN.search(column.name.lower().replace("_", " "))
    is_selected = counts >= (_MIN_IMPERSONAL_COUNT if is_impersonal else MIN_ROW_COUNT)
    spellings = column.spellings.to_numpy()
    is_missing = spellings == ""
    is_selected |= is_missing & (counts > 0)  # A missing value discloses nothing.
    indices = np.flatnonzero(is_selected & ~is_missing)
    if not (levels := spellings[indices].tolist()):
        return is_selected
    is_identifier = np.array(list(map(contains_identifier, levels)))
    if is_identifier.any():
        present = spellings[(counts > 0) & ~is_missing]
        identifier_fraction = np.mean(list(map(contains_identifier, present)))
        is_identifier &= identifier_fraction <= _MAX_INCIDENTAL_IDENTIFIER_FRACTION
    is_note = np.array(list(map(_is_note, levels)))
    is_rare = counts[indices] < min(MIN_COMMON_ROW_COUNT, _MIN_COMMON_FRACTION * counts.sum())
    is_selected[indices[is_identifier | (is_note & is_rare)]] = False
    return is_selected


def _is_note(level: str) -> bool:
    """Return whether `level` is a sentence, or a phrase that mentions a person."""
    if len(words := level.split()) >= _MIN_NOTE_WORD_COUNT:
        return True
    return any(map(str.islower, words)) and mentions_person(level)


def select_terms(vocabulary: Vocabulary, frequencies: Array, text_counts: Array) -> Array:
    """Return a mask of the terms that may be stored. The arguments are `TermStatistics` fields."""
    is_common = frequencies[0] >= MIN_COMMON_ROW_COUNT
    is_selected = is_common | (text_counts >= _MIN_IMPERSONAL_COUNT)
    indices, words = np.flatnonzero(is_selected), vocabulary.words
    row_counts, personal_counts, proper_noun_counts = frequencies[:, indices]
    is_common = is_common[indices]
    first, second = vocabulary.split_terms(indices)
    is_ordinary_word = np.r_[True, mark_listed_words(words.to_list(), load_ordinary_words())]
    is_ordinary = is_ordinary_word[first] & is_ordinary_word[second]
    is_frequent = is_ordinary | is_common | (text_counts[indices] >= MIN_ROW_COUNT)
    min_fractions = np.where(is_ordinary, _MIN_MAJORITY_FRACTION, _MIN_PERSONAL_FRACTION)
    is_rejected = personal_counts >= min_fractions * row_counts
    is_rejected |= (proper_noun_counts >= _MIN_MAJORITY_FRACTION * row_counts) & ~is_common
    # Only single words are marked as personal. A pair is rejected if either of its words is.
    is_rejected_word = np.zeros(len(words) + 1, bool)
    is_rejected_word[second[is_rejected]] = True
    is_selected[indices] = is_frequent & ~is_rejected_word[first] & ~is_rejected_word[second]
    return is_selected
