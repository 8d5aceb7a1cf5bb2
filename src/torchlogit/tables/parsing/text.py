"""Tokenize a column of free text, and count its terms: single words and pairs of adjacent words."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self
from weakref import WeakKeyDictionary, ref

import numpy as np
import polars as pl
from scipy import sparse

from torchlogit.common.arrays import Array
from torchlogit.tables.cells import find_indices, mask_missing_cells, to_string
from torchlogit.tables.parsing.personal_data import mark_personal_tokens

# A word has two characters or more. Chinese and Japanese have no spaces, so each character is one.
_UNSPACED_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}"
_WORD = rf"[\w--[{_UNSPACED_SCRIPTS}]]{{2,}}|[{_UNSPACED_SCRIPTS}]"
# A token includes any preceding sentence-ending punctuation, to tell sentence case from a name.
_TOKEN = rf"(?:[.!?:\n] {{0,2}})?(?:{_WORD})"
_SENTENCE_END_CHARACTERS = ".!?:\n "
_EMAIL_OR_HANDLE = r"[\w.+-]*@[\w.-]+"
_MAX_MISSING_TEXT_BYTES = 40  # A longer cell cannot spell a missing value.
_PARALLEL_QUERY_COUNT = 16  # Rows are split, since Polars runs each regex query on one thread.

# For each vocabulary made by `select`, its source and the mask, so that a cross-validation fold
# need not look its terms up again. They are not `Vocabulary` fields, because the subset is saved in
# the model file, and its source contains personal data.
_SUBSET_SOURCES: WeakKeyDictionary[Vocabulary, tuple[ref[Vocabulary], Array]] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """A set of terms, each stored as one integer ID.

    With n words, ID j is word j alone, and ID (i + 1) * n + j is word i followed by word j.
    """

    words: pl.Series
    """The sorted words."""
    terms: Array
    """The sorted IDs, so single words come first."""

    @classmethod
    def merge(cls, vocabularies: Sequence[Vocabulary]) -> tuple[Self, list[Array]]:
        """Return the union, and for each vocabulary the index of each of its terms in the union."""
        words = pl.concat([vocabulary.words for vocabulary in vocabularies]).unique().sort()
        ids = [vocabulary._convert_ids(words) for vocabulary in vocabularies]
        terms = np.unique(np.concatenate(ids))
        return cls(words, terms), [terms.searchsorted(x) for x in ids]

    def split_terms(self, selection: Array | slice = slice(None)) -> tuple[Array, Array]:
        """Return the 1-based indices in `words` of each selected term's first and second word.

        For a single word, the first index is 0.
        """
        first, second = np.divmod(self.terms[selection], max(len(self.words), 1))
        return first, second + 1

    def format_terms(self, selection: Array | slice) -> list[str]:
        """Return the selected terms as text, such as "late" or "not late"."""
        first, second = self.split_terms(selection)
        prefixes = (self.words.gather(np.maximum(first - 1, 0)) + " ").set(
            pl.Series(first == 0), ""
        )
        return (prefixes + self.words.gather(second - 1)).to_list()

    def select(self, mask: Array) -> Vocabulary:
        """Return the vocabulary of the terms in `mask`, without the words that they do not use."""
        first, second = self.split_terms(mask)
        is_used = np.zeros(len(self.words) + 1, bool)
        is_used[first], is_used[second] = True, True
        new_numbers = np.r_[0, is_used[1:].cumsum()]
        terms = new_numbers[first] * new_numbers[-1] + new_numbers[second] - 1
        subset = Vocabulary(self.words.filter(is_used[1:]), terms)
        _SUBSET_SOURCES[subset] = ref(self), mask
        return subset

    def find_indices_in(self, other: Vocabulary) -> Array:
        """Return the index of each term in `other`, or -1 if it is absent."""
        if not (len(self.terms) and len(other.terms)):
            return np.full(len(self.terms), -1, np.int32)
        source, mask = _SUBSET_SOURCES.get(other, (None, None))
        if source is not None and mask is not None and source() is self:
            return np.where(mask, mask.cumsum(dtype=np.int32) - 1, -1)
        ids = self._convert_ids(other.words)
        indices = other.terms.searchsorted(ids).clip(max=len(other.terms) - 1)
        return np.where(other.terms[indices] == ids, indices, -1).astype(np.int32)

    def _convert_ids(self, words: pl.Series) -> Array:
        """Return each term's ID in a vocabulary of `words`, or -1 if a word is absent."""
        new_numbers = np.r_[-1, find_indices(self.words, words, -2)].astype(np.int64) + 1
        first, second = (new_numbers[numbers] for numbers in self.split_terms())
        return np.where((first < 0) | (second < 0), -1, first * len(words) + second - 1)


@dataclass(frozen=True)
class TextColumn:
    """A column of free text, stored as the counts of its terms."""

    name: str
    counts: sparse.csr_array
    """The term counts, of shape (rows, terms of `vocabulary`)."""
    vocabulary: Vocabulary
    is_missing: Array
    fingerprints: Array
    """A hash of each row's words, which ignores letter case and punctuation."""
    personal: sparse.csr_array
    """Like `counts`, for the single words that occur as a name, an identifier or an address."""
    proper_nouns: sparse.csr_array
    """Like `counts`, for the single words that are capitalized within a sentence."""

    @classmethod
    def from_cells(cls, cells: pl.Series, min_term_rows: int) -> Self:
        """Count the terms of `cells` that occur in at least `min_term_rows` rows."""
        text = to_string(cells).fill_null("")
        short_rows = (text.str.len_bytes() <= _MAX_MISSING_TEXT_BYTES).arg_true()
        is_missing = np.zeros(len(text), bool)
        is_missing[short_rows.filter(mask_missing_cells(text.gather(short_rows)).is_null())] = True
        tokens = _tokenize(text.set(pl.Series(is_missing), ""))
        rows, word_indices, words = tokens.rows, tokens.word_indices, tokens.words
        is_pair = rows[1:] == rows[:-1]
        pair_ids = ((word_indices[:-1] + 1) * len(words) + word_indices[1:])[is_pair]
        counts, terms = _count_terms(
            np.r_[rows, rows[1:][is_pair]], np.r_[word_indices, pair_ids], len(text), min_term_rows
        )

        single_words = terms[: terms.searchsorted(len(words))]
        term_indices = np.full(len(words), -1, np.int32)
        term_indices[single_words] = np.arange(len(single_words))

        def count_tokens(mask: Array) -> sparse.csr_array:
            indices = term_indices[word_indices[mask]]
            entries = rows[mask][indices >= 0], indices[indices >= 0]
            return sparse.csr_array((np.ones(len(entries[0]), np.float32), entries), counts.shape)

        fingerprints = np.zeros(len(text), np.uint64)
        hashes = words.hash().to_numpy().take(word_indices)
        hashes[1:] += (hashes[:-1] >> 1) * hashes[1:] * is_pair  # So that the order matters.
        np.add.at(fingerprints, rows, hashes)
        return cls(
            cells.name,
            counts,
            Vocabulary(words, terms),
            is_missing,
            fingerprints,
            count_tokens(tokens.is_personal),
            count_tokens(tokens.is_proper_noun),
        )

    @classmethod
    def concatenate(cls, batches: Sequence[TextColumn]) -> Self:
        """Return one column with the rows of all `batches`, and only the terms that they use."""
        masks = [batch.count_rows_by_term() > 0 for batch in batches]
        vocabulary, merged_indices = Vocabulary.merge(
            [batch.vocabulary.select(mask) for batch, mask in zip(batches, masks, strict=True)]
        )
        # For each batch, the merged index of each term that it uses.
        mappings = [np.zeros(len(mask), np.int32) for mask in masks]
        for mapping, mask, indices in zip(mappings, masks, merged_indices, strict=True):
            mapping[mask] = indices

        def stack_matrices(matrices: list[sparse.csr_array]) -> sparse.csr_array:
            blocks = [
                sparse.csr_array(
                    (x.data, mapping[x.indices], x.indptr), (x.shape[0], len(vocabulary.terms))
                )
                for x, mapping in zip(matrices, mappings, strict=True)
            ]
            return sparse.vstack(blocks, "csr")

        return cls(
            batches[0].name,
            stack_matrices([batch.counts for batch in batches]),
            vocabulary,
            np.concatenate([batch.is_missing for batch in batches]),
            np.concatenate([batch.fingerprints for batch in batches]),
            stack_matrices([batch.personal for batch in batches]),
            stack_matrices([batch.proper_nouns for batch in batches]),
        )

    def take(self, rows: Array) -> Self:
        """Return the column at the indices `rows`. It keeps the whole vocabulary."""
        return replace(
            self,
            counts=self.counts[rows],
            is_missing=self.is_missing[rows],
            fingerprints=self.fingerprints[rows],
            personal=self.personal[rows],
            proper_nouns=self.proper_nouns[rows],
        )

    def count_rows_by_term(self) -> Array:
        """Return the number of rows that have each term, its document frequency."""
        return count_column_entries(self.counts)


def count_column_entries(matrix: sparse.csr_array) -> Array:
    """Return the number of stored entries in each column of `matrix`."""
    return np.bincount(matrix.indices, minlength=matrix.shape[1])


class _Tokens(NamedTuple):
    """The distinct lowercase `words`, sorted. The other fields have one element per token."""

    words: pl.Series
    rows: Array
    word_indices: Array
    is_personal: Array
    is_proper_noun: Array


def _tokenize(text: pl.Series) -> _Tokens:
    non_ascii_rows = (text.str.len_bytes() != text.str.len_chars()).arg_true()
    text = text.clone().scatter(non_ascii_rows, text.gather(non_ascii_rows).str.normalize("NFKC"))
    rows, codes, matches = _extract_tokens(text)
    spellings = matches.str.strip_chars_start(_SENTENCE_END_CHARACTERS)
    lowercase = spellings.str.to_lowercase()
    words = lowercase.unique().sort()
    word_indices = find_indices(lowercase, words, -1).astype(np.int64).take(codes)
    starts_sentence = (spellings != matches).to_numpy()
    is_personal, is_proper_noun = mark_personal_tokens(spellings, starts_sentence, codes, rows)
    if (has_address := text.str.contains("@", literal=True).to_numpy()).any():
        # A word is personal in each row in which it is part of an email address or a handle.
        addresses = text.filter(has_address).str.extract_all(_EMAIL_OR_HANDLE).list.join(" ")
        address_rows, address_codes, parts = _extract_tokens(addresses.str.replace_all(r"\.", " "))
        part_indices = find_indices(parts.str.to_lowercase(), words, -1)[address_codes]
        address_keys = np.flatnonzero(has_address)[address_rows] * len(words) + part_indices
        tokens = np.flatnonzero(has_address[rows])
        token_keys = rows[tokens].astype(np.int64) * len(words) + word_indices[tokens]
        is_personal[tokens] |= np.isin(token_keys, address_keys)
    return _Tokens(words, rows, word_indices, is_personal, is_proper_noun)


def _extract_tokens(text: pl.Series) -> tuple[Array, Array, pl.Series]:
    """Return each token's row, its index among the distinct tokens, and the distinct tokens."""
    dtype = pl.List(pl.Categorical(pl.Categories.random()))
    expression = pl.col("text").str.extract_all(_TOKEN).cast(dtype)
    frame, size = text.to_frame("text"), len(text) // _PARALLEL_QUERY_COUNT + 1
    starts = range(0, len(text) + 1, size)
    queries = [frame.slice(start, size).lazy().select(expression) for start in starts]
    token_lists = pl.concat(pl.collect_all(queries))["text"]
    rows = np.repeat(np.arange(len(text), dtype=np.int32), token_lists.list.len().to_numpy())
    tokens = token_lists.explode(empty_as_null=False)
    distinct = tokens.unique()
    codes = distinct.to_physical().to_numpy()
    indices = np.empty(codes.max(initial=0) + 1, np.int32)
    indices[codes] = np.arange(len(distinct))
    return rows, indices.take(tokens.to_physical().to_numpy()), distinct.cast(pl.String)


def _count_terms(
    rows: Array, term_ids: Array, row_count: int, min_term_rows: int
) -> tuple[sparse.csr_array, Array]:
    """Return the matrix of term counts, and the sorted IDs of its columns.

    Occurrence i is term `term_ids[i]` in row `rows[i]`. Each is packed into an int64, with the row
    in the low bits, so that one sort gives the entries in column-major order.
    """
    row_bits, original_ids = row_count.bit_length(), None
    if int(term_ids.max(initial=0)).bit_length() + row_bits > 63:
        original_ids, term_ids = np.unique(term_ids, return_inverse=True)
    entries = term_ids << row_bits
    entries |= rows
    entries.sort()
    entry_starts, counts = _find_runs(entries)
    entries = entries[entry_starts]
    term_starts, row_counts = _find_runs(entries >> row_bits)
    is_frequent = row_counts >= min_term_rows
    term_ids = entries[term_starts[is_frequent]] >> row_bits
    is_kept = np.repeat(is_frequent, row_counts)
    index_dtype = np.int32 if len(entries) < 2**31 else np.int64
    arrays = (
        counts[is_kept].astype(np.float32),
        (entries[is_kept] & (2**row_bits - 1)).astype(index_dtype),
        np.r_[0, row_counts[is_frequent].cumsum()].astype(index_dtype),
    )
    matrix = sparse.csc_array(arrays, shape=(row_count, len(term_ids))).tocsr()
    return matrix, term_ids if original_ids is None else original_ids[term_ids]


def _find_runs(values: Array) -> tuple[Array, Array]:
    """Return the start and the length of each run of equal values."""
    starts = np.r_[len(values) > 0, values[1:] != values[:-1]].nonzero()[0]
    return starts, np.diff(starts, append=len(values))
