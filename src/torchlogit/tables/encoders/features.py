"""Encode typed columns as the features of a matrix.

Each encoder turns one column, or a pair of them, into a block of adjacent features.
`ColumnEncoder` holds all the encoders of a model, and assembles their blocks.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, compress, pairwise, product
from typing import Any, Literal, Self, cast

import numpy as np
import polars as pl
from scipy import sparse
lazy from scipy.interpolate import BSpline

from torchlogit.common.arrays import Array
from torchlogit.common.errors import InputError
from torchlogit.tables.cells import find_indices
from torchlogit.tables.encoders.privacy import select_levels
from torchlogit.tables.encoders.statistics import (
    ColumnStatistics,
    LevelCounts,
    NumberStatistics,
    TermStatistics,
)
from torchlogit.tables.parsing.columns import CategoricalColumn, Columns, NumericColumn
from torchlogit.tables.parsing.text import TextColumn, Vocabulary
from torchlogit.tables.ranges import (
    MIN_ROW_COUNT,
    Range,
    compute_trimmed_range,
    round_coarsely,
    round_quantiles,
)
from torchlogit.tables.table import quote_value

type Encoder = NumberEncoder | CategoryEncoder | SplineEncoder | Interaction | TextEncoder
type Entry = tuple[Array | int, Array | float]
"""One matrix entry in each row: its index among the encoder's features, and its value."""
type TermWeighting = Literal["tfidf", "counts", "binary"]
type Matrix = Any
"""A dense array or a CSR array."""

MAX_LEVELS = 50_000
"""The most features of a category or an interaction. A column with more is probably an ID."""

# Standardized values are clipped to this, so that the product of two is still finite.
_MAX_STANDARDIZED_VALUE = 1e100
_SPLINE_DEGREE = 3
_KNOT_QUANTILES = np.linspace(0.01, 0.99, 7)
_SPLINE_SCALE = 3.0  # A basis function then varies about as much as a standardized column.


@dataclass(frozen=True)
class NumberEncoder:
    """Standardizes a column of numbers or dates. A missing value becomes the mean."""

    column: str
    mean: float
    scale: float
    has_indicator: bool
    """Whether a second feature is 1 for a missing value. It exists if training had any."""
    bounds: Range | None = None
    """The range to which values are clipped first, so that a date's trend is not extrapolated."""
    missing_fraction: float | None = None
    """The fraction of training rows with a missing value. Version 1 files lack it."""
    max_deviation: float = 0.0
    """Twice the largest absolute standardized training value, rounded up to a power of two."""

    @classmethod
    def from_statistics(cls, name: str, statistics: NumberStatistics, *, is_date: bool) -> Self:
        mean, scale, tails = statistics.mean, statistics.std, statistics.tails
        missing_count, value_count = statistics.missing_count, statistics.value_count
        if not value_count:
            return cls(name, 0.0, 1.0, has_indicator=True, missing_fraction=1.0)
        bounds = compute_trimmed_range(tails) if is_date else None
        if not scale or value_count < MIN_ROW_COUNT:
            # The moments would disclose constant or very few values, from which no coefficient can
            # be estimated anyway. Equal bounds encode every value as 0.
            mean = round_coarsely(mean)
            scale, bounds = abs(mean) or 1.0, (mean, mean)
        deviation = max(float(tails[-1]) - mean, mean - float(tails[0])) / scale
        deviation = min(deviation, _MAX_STANDARDIZED_VALUE)
        max_deviation = 2.0 ** math.ceil(math.log2(max(2 * deviation, 1)))
        missing_fraction = missing_count / (missing_count + value_count)
        return cls(name, mean, scale, missing_count > 0, bounds, missing_fraction, max_deviation)

    @property
    def source_columns(self) -> tuple[str, ...]:
        return (self.column,)

    @property
    def feature_count(self) -> int:
        return 1 + self.has_indicator

    def get_feature_names(self) -> list[str]:
        return [self.column, f"{self.column} is missing"][: self.feature_count]

    def compute_entries(self, columns: Columns) -> list[Entry]:
        """Return one entry: the standardized value in feature 0, or if missing 1 in feature 1."""
        column = cast(NumericColumn, columns[self.column])
        values = column.values if self.bounds is None else column.values.clip(*self.bounds)
        with np.errstate(over="ignore"):
            values = (values - self.mean) / self.scale
        values.clip(-_MAX_STANDARDIZED_VALUE, _MAX_STANDARDIZED_VALUE, out=values)
        values[is_missing := column.is_missing] = self.has_indicator
        return [(is_missing if self.has_indicator else 0, values)]


@dataclass(frozen=True)
class CategoryEncoder:
    """One-hot encodes a category. One last feature stands for all rare and unseen levels."""

    column: str
    levels: tuple[str, ...]
    """The sorted keys of the stored levels. "" is the missing value."""
    missing_fraction: float | None = None
    pooled_fraction: float = 0.0
    """The fraction of training rows whose level is not stored."""

    @classmethod
    def from_statistics(cls, name: str, statistics: LevelCounts) -> Self:
        counts = statistics.counts
        is_selected = select_levels(statistics.levels, counts)
        levels = tuple(compress(statistics.levels.keys.to_list(), is_selected))
        if len(levels) > MAX_LEVELS:
            raise InputError(
                f"Column {quote_value(name)} has {len(levels):,} levels, and the limit is "
                f"{MAX_LEVELS:,}. Group its levels, or exclude it with drop= (--drop)."
            )
        missing_count, row_count = int(counts[0]) * (levels[:1] == ("",)), int(counts.sum())
        pooled_count = int(counts[~is_selected].sum())
        return cls(name, levels, missing_count / row_count, pooled_count / row_count)

    @property
    def source_columns(self) -> tuple[str, ...]:
        return (self.column,)

    @property
    def feature_count(self) -> int:
        return len(self.levels) + 1

    def get_feature_names(self) -> list[str]:
        return [f"{self.column} = {level or 'missing'}" for level in (*self.levels, "any other")]

    def find_feature_indices(self, column: CategoricalColumn) -> Array:
        """Return the feature index of each of `column.keys`."""
        return find_indices(column.keys, pl.Series(self.levels, dtype=pl.String), len(self.levels))

    def compute_entries(self, columns: Columns) -> list[Entry]:
        """Return one entry: a 1 in the feature of the row's level."""
        column = cast(CategoricalColumn, columns[self.column])
        return [(self.find_feature_indices(column)[column.codes], 1.0)]


@dataclass(frozen=True)
class SplineEncoder:
    """Adds a cubic B-spline basis beside a linear feature. It is constant beyond its knots."""

    column: str
    knots: tuple[float, ...]

    @classmethod
    def from_column(cls, column: NumericColumn) -> Self | None:
        """Put the knots at rounded quantiles. Return None if the column has too few values."""
        if len(values := column.non_missing_values) == 0:
            return None
        quantiles = np.quantile(values, _KNOT_QUANTILES, method="nearest")
        knots = np.unique(round_quantiles(values, quantiles))
        has_interior_values = ((values > knots[0]) & (values < knots[-1])).any()
        return cls(column.name, tuple(knots.tolist())) if has_interior_values else None

    @property
    def source_columns(self) -> tuple[str, ...]:
        return (self.column,)

    @property
    def feature_count(self) -> int:
        return len(self.knots) + _SPLINE_DEGREE - 1

    def get_feature_names(self) -> list[str]:
        return [f"spline {index + 1} of {self.column}" for index in range(self.feature_count)]

    def compute_entries(self, columns: Columns) -> list[Entry]:
        """Return the four nonzero basis functions of each row, all 0 for a missing value."""
        column, low, high = cast(NumericColumn, columns[self.column]), self.knots[0], self.knots[-1]
        if not len(column.values):  # SciPy rejects an empty array.
            return [(0, column.values)]
        clipped = np.where(column.is_missing, low, column.values.clip(low, high))
        knots = np.pad(self.knots, _SPLINE_DEGREE, "edge")
        basis = BSpline.design_matrix(clipped, knots, _SPLINE_DEGREE)
        indices, values = (x.reshape(-1, _SPLINE_DEGREE + 1).T for x in (basis.indices, basis.data))
        return list(zip(indices, values * (_SPLINE_SCALE * ~column.is_missing), strict=True))


@dataclass(frozen=True)
class Interaction:
    """Multiplies each feature of one encoder by each feature of another."""

    first: NumberEncoder | CategoryEncoder
    second: NumberEncoder | CategoryEncoder

    def __post_init__(self) -> None:
        if self.feature_count > MAX_LEVELS:
            first, second = map(quote_value, self.source_columns)
            raise InputError(
                f"The interaction of {first} and {second} has {self.feature_count:,} levels, and "
                f"the limit is {MAX_LEVELS:,}."
            )

    @property
    def source_columns(self) -> tuple[str, ...]:
        return self.first.column, self.second.column

    @property
    def feature_count(self) -> int:
        return self.first.feature_count * self.second.feature_count

    def get_feature_names(self) -> list[str]:
        pairs = product(self.first.get_feature_names(), self.second.get_feature_names())
        return [" and ".join(pair) for pair in pairs]

    def compute_entries(self, columns: Columns) -> list[Entry]:
        """Return one entry, since each of the two encoders has one."""
        [(first_index, first_value)] = self.first.compute_entries(columns)
        [(second_index, second_value)] = self.second.compute_entries(columns)
        index = first_index * self.second.feature_count + second_index
        return [(index, first_value * second_value)]


@dataclass(frozen=True)
class TextEncoder:
    """Encodes text as a bag of words.

    With TF-IDF weighting, a feature is (1 + log(count)) * idf, and each row is scaled to unit norm,
    as in scikit-learn's `TfidfVectorizer(sublinear_tf=True)`.
    """

    column: str
    bag: TermWeighting
    vocabulary: Vocabulary
    idf: Array
    """1 + log((1 + rows) / (1 + rows with the term)), for each term."""
    missing_fraction: float | None = None

    @classmethod
    def from_statistics(cls, name: str, statistics: TermStatistics, bag: TermWeighting) -> Self:
        is_selected, row_count = statistics.select_terms(), statistics.row_count
        idf = np.log((1 + row_count) / (1 + statistics.frequencies[0, is_selected])) + 1
        vocabulary = statistics.vocabulary.select(is_selected)
        return cls(name, bag, vocabulary, idf, statistics.missing_count / row_count)

    @property
    def source_columns(self) -> tuple[str, ...]:
        return (self.column,)

    @property
    def feature_count(self) -> int:
        return len(self.idf)

    def get_feature_names(self) -> list[str]:
        return [f"{self.column} has {term}" for term in self.vocabulary.format_terms(slice(None))]

    def encode(self, columns: Columns) -> sparse.csr_array:
        """Return the (rows, terms) matrix of weights. Terms outside `vocabulary` are ignored."""
        column = cast(TextColumn, columns[self.column])
        counts = column.counts
        indices = column.vocabulary.find_indices_in(self.vocabulary).take(counts.indices)
        is_known = indices >= 0
        indptr = counts.indptr - (~is_known).nonzero()[0].searchsorted(counts.indptr)
        indices, values = indices[is_known], counts.data[is_known].astype(np.float64)
        if self.bag == "binary":
            values[:] = 1
        elif self.bag == "tfidf":
            repeated = (values > 1).nonzero()[0]
            values[repeated] = 1 + np.log(values[repeated])
            values *= self.idf.take(indices)
            has_terms = (row_lengths := np.diff(indptr)) > 0
            norms = np.sqrt(np.add.reduceat(np.square(values), indptr[:-1][has_terms]))
            values /= np.repeat(norms, row_lengths[has_terms])
        arrays = values, indices, indptr.astype(counts.indptr.dtype)
        return sparse.csr_array(arrays, shape=(len(indptr) - 1, self.feature_count))


@dataclass(frozen=True)
class EncoderConfig:
    """The user's options for the encoders."""

    bag: TermWeighting = "tfidf"
    splines: tuple[str, ...] = ()
    interactions: tuple[tuple[str, str], ...] = ()
    dates: tuple[str, ...] = ()
    """The numeric columns that hold dates."""


@dataclass(frozen=True)
class ColumnEncoder:
    """All the encoders of a model. Their features follow each other in the order of the fields."""

    numbers: tuple[NumberEncoder, ...]
    categories: tuple[CategoryEncoder, ...]
    splines: tuple[SplineEncoder, ...]
    interactions: tuple[tuple[str, str], ...]
    texts: tuple[TextEncoder, ...]

    @classmethod
    def fit(cls, columns: Columns, config: EncoderConfig, weights: Array | None = None) -> Self:
        """Return the encoders for training rows that are one batch in memory."""
        row_count = len(next(iter(columns.values())).is_missing)
        statistics = ColumnStatistics.from_columns(
            columns, weights, row_count, mergeable=False, date_names=config.dates
        )
        spline_columns = (cast(NumericColumn, columns[name]) for name in config.splines)
        return cls.from_statistics(statistics, list(columns), config, spline_columns)

    @classmethod
    def from_statistics(
        cls,
        statistics: ColumnStatistics,
        names: Sequence[str],
        config: EncoderConfig,
        spline_columns: Iterable[NumericColumn],
    ) -> Self:
        """Return the encoders of the columns `names`.

        Quantiles cannot be merged, so `spline_columns` has all training values of `config.splines`.
        """
        numbers, categories, texts = [], [], []
        for name in names:
            if number := statistics.numbers.get(name):
                is_date = name in config.dates
                numbers.append(NumberEncoder.from_statistics(name, number, is_date=is_date))
            elif category := statistics.categories.get(name):
                categories.append(CategoryEncoder.from_statistics(name, category))
            else:
                texts.append(TextEncoder.from_statistics(name, statistics.texts[name], config.bag))
        splines = tuple(filter(None, map(SplineEncoder.from_column, spline_columns)))
        return cls(tuple(numbers), tuple(categories), splines, config.interactions, tuple(texts))

    @cached_property
    def encoders(self) -> list[Encoder]:
        """The encoders in the order of their features."""
        main_effects: list[NumberEncoder | CategoryEncoder] = [*self.numbers, *self.categories]
        by_name = {encoder.column: encoder for encoder in main_effects}
        products = [Interaction(by_name[x], by_name[y]) for x, y in self.interactions]
        return [*main_effects, *self.splines, *products, *self.texts]

    @cached_property
    def feature_slices(self) -> list[slice]:
        """The matrix columns of each of `encoders`."""
        offsets = [0, *accumulate(encoder.feature_count for encoder in self.encoders)]
        return [slice(*pair) for pair in pairwise(offsets)]

    @property
    def feature_count(self) -> int:
        return int(self.feature_slices[-1].stop)

    def get_text_slices(self) -> list[tuple[TextEncoder, slice]]:
        """Return each text encoder with its matrix columns."""
        slices = self.feature_slices[len(self.encoders) - len(self.texts) :]
        return list(zip(self.texts, slices, strict=True))

    def get_feature_names(self) -> list[str]:
        return [name for encoder in self.encoders for name in encoder.get_feature_names()]

    def encode(self, columns: Columns) -> Matrix:
        """Return the (rows, features) matrix: CSR with categories, splines or text, else dense."""
        if self.categories or self.splines or self.texts:
            return encode_sparse(self.encoders, columns)
        rows = np.arange(len(columns[self.numbers[0].column].is_missing))
        transposed = np.zeros((self.feature_count, len(rows)))
        for encoder, features in zip(self.encoders, self.feature_slices, strict=True):
            entries = cast(NumberEncoder | Interaction, encoder).compute_entries(columns)
            for index, values in entries:
                transposed[features.start + index, rows if np.ndim(index) else slice(None)] = values
        return transposed.T


def encode_sparse(encoders: Sequence[Encoder], columns: Columns) -> sparse.csr_array:
    """Return the features of `encoders` as a CSR array. Any text encoders must come last."""
    row_count = len(columns[encoders[0].source_columns[0]].is_missing)
    entries, feature_count = [], 0
    for encoder in encoders:
        if not isinstance(encoder, TextEncoder):
            entries += [(feature_count, *entry) for entry in encoder.compute_entries(columns)]
            feature_count += encoder.feature_count
    blocks = [encoder.encode(columns) for encoder in encoders if isinstance(encoder, TextEncoder)]
    if entries:
        # Every row has the same number of these entries, so the CSR arrays need no sorting.
        shape = len(entries), row_count
        index_dtype = np.int32 if math.prod(shape) < 2**31 else np.int64
        indices, values = np.empty(shape, index_dtype), np.empty(shape)
        for position, (offset, index, value) in enumerate(entries):
            indices[position], values[position] = offset + index, value
        indptr = np.arange(row_count + 1, dtype=index_dtype) * len(entries)
        arrays = values.T.ravel(), indices.T.ravel(), indptr
        blocks.insert(0, sparse.csr_array(arrays, shape=(row_count, feature_count)))
    return blocks[0] if len(blocks) == 1 else sparse.hstack(blocks, format="csr")
