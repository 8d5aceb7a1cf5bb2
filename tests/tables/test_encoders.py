"""The screening of single columns, and their encoding as features."""

import numpy as np
import polars as pl
import pytest
from scipy.interpolate import BSpline
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from tabular import make_mixed_loans

from torchlogit import InputError
from torchlogit.tables import (
    ColumnEncoder,
    ColumnStatistics,
    EncoderConfig,
    build_column,
    describe_certain_leak,
    describe_uninformative_column,
    take_rows,
)

ROWS = range(100)
WORDS = ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
CLASS_INDICES = np.array([0] * 60 + [1] * 40)


def build_columns(column_type=None, **cells):
    return {
        name: build_column(
            series, column_type or ("category" if series.dtype == pl.String else "number")
        )
        for name, series in pl.DataFrame(cells, strict=False)
        .cast({pl.Null: pl.Float64})
        .to_dict()
        .items()
    }


def describe_exclusion(cells):
    column = build_columns(x=cells)["x"]
    return describe_uninformative_column(column) or describe_certain_leak(column, CLASS_INDICES)


@pytest.mark.parametrize(
    ("cells", "reason"),
    [
        ([None] * 100, "missing in every"),
        ([3.0] * 100, "constant"),
        (["a", "A "] * 50, "constant"),
        ([None] * 61 + [float(i) for i in range(39)], "its missing values reveal the class"),
        (["open"] * 30 + ["paused"] * 30 + ["closed"] * 40, "its values reveal the class"),
        ([5.0] * 60 + [2.0] * 40, "its values reveal the class"),
    ],
)
def test_uninformative_or_leaking_column_is_excluded(cells, reason):
    assert reason in describe_exclusion(cells)


@pytest.mark.parametrize(
    "cells",
    [["a"] * 55 + ["b"] * 45, [None, 1.0] * 50, [float(i) for i in ROWS], list(map(str, ROWS))],
    ids=["strong category", "checkbox", "separating number", "levels seen once"],
)
def test_legitimate_column_is_kept(cells):
    assert describe_exclusion(cells) is None


@pytest.mark.parametrize("unit", [1.0, 1e-200, 1e200])
def test_numbers_are_standardized_with_a_missing_indicator(unit):
    encoder = ColumnEncoder.fit(build_columns(x=[unit, 5 * unit, None] * 3), EncoderConfig())
    np.testing.assert_allclose(encoder.encode(build_columns(x=[7 * unit, None])), [[2, 0], [0, 1]])


def test_rare_and_unseen_levels_are_one_feature():
    encoder = ColumnEncoder.fit(
        build_columns(x=["b", "B", None, "007", "7.0"] * 3 + ["rare"] * 4), EncoderConfig()
    )
    matrix = encoder.encode(build_columns(x=[None, "7", " B", "rare", "new"]))
    assert matrix.toarray().tolist() == np.eye(4)[[0, 1, 2, 3, 3]].tolist()


def test_many_levels_stay_sparse_up_to_the_limit():
    def build_levels(count):
        return build_columns(zip=(pl.int_range(5 * count, eager=True) // 5).cast(pl.String))

    matrix = ColumnEncoder.fit(build_levels(50_000), EncoderConfig()).encode(build_levels(50_000))
    assert (matrix.shape, matrix.nnz) == ((250_000, 50_001), 250_000)
    with pytest.raises(InputError, match="'zip' has 50,001 levels"):
        ColumnEncoder.fit(build_levels(50_001), EncoderConfig())


@pytest.mark.parametrize(
    ("bag", "reference"),
    [
        ("tfidf", TfidfVectorizer(sublinear_tf=True)),
        ("counts", CountVectorizer()),
        ("binary", CountVectorizer(binary=True)),
    ],
)
def test_bags_of_words_match_scikit_learn(bag, reference):
    notes = [
        f"{note}, a {WORDS[i // 10]} CAFÉ y{i}!"
        for i, note in enumerate(make_mixed_loans(rows=90).note)
    ]
    notes += ["", "utterly unheard of"]
    columns = build_columns("text", x=notes)
    encoder = ColumnEncoder.fit(take_rows(columns, np.arange(50)), EncoderConfig(bag))
    reference.set_params(ngram_range=(1, 2), min_df=2).fit(notes[:50])
    terms = encoder.texts[0].vocabulary.format_terms(slice(None))
    assert sorted(terms) == list(reference.get_feature_names_out())
    expected = reference.transform(notes[50:]).toarray()[
        :, list(map(reference.vocabulary_.get, terms))
    ]
    for new in take_rows(columns, np.arange(50, 92)), build_columns("text", x=notes[50:]):
        np.testing.assert_allclose(encoder.encode(new).toarray(), expected)


def test_spline_is_constant_beyond_its_knots_and_zero_for_a_missing_value():
    encoder = ColumnEncoder.fit(
        build_columns(x=[float(i) for i in range(101)]), EncoderConfig(splines=("x",))
    )
    knots = encoder.splines[0].knots
    basis = encoder.encode(build_columns(x=[40.5, 99.0, 1e6, None])).toarray()[:, 1:] / 3
    assert (knots[0], knots[3], knots[-1]) == (4, 50, 96)
    expected = BSpline(np.pad(knots, 3, "edge"), np.eye(9), 3)([40.5, 96, 96])
    np.testing.assert_allclose(basis, [*expected, np.zeros(9)], atol=1e-15)


def test_interaction_multiplies_each_pair_of_columns():
    columns = build_columns(x=[1.0, 2.0, None, 4.0] * 3, c=["a", "b"] * 6)
    matrix = (
        ColumnEncoder.fit(columns, EncoderConfig(interactions=(("x", "c"),)))
        .encode(columns)
        .toarray()
    )
    products = matrix[:, :2, None] * matrix[:, None, 2:5]
    np.testing.assert_allclose(matrix[:, 5:], products.reshape(12, 6))


def test_date_is_clipped_in_its_own_column_in_splines_and_in_interactions():
    training = build_columns(day=[float(i) for i in ROWS], c=["a", "b"] * 50)
    config = EncoderConfig(splines=("day",), interactions=(("day", "c"),), dates=("day",))
    days = [-500.0, 4.0, 94.0, 95.0, 500.0]
    matrix = (
        ColumnEncoder.fit(training, config).encode(build_columns(day=days, c=["a"] * 5)).toarray()
    )
    assert np.diff(matrix, axis=0).any(axis=1).tolist() == [False, True, True, False]


def test_spline_encodes_no_rows():
    training = build_columns(x=[float(i) for i in ROWS])
    encoder = ColumnEncoder.fit(training, EncoderConfig(splines=("x",)))
    assert encoder.encode(take_rows(training, np.arange(0))).shape == (0, encoder.feature_count)


@pytest.mark.parametrize("boundaries", [[], [150], [1, 7, 40, 299]])
def test_merged_statistics_give_the_encoders_of_one_batch(boundaries):
    frame, weights = make_mixed_loans(), np.random.default_rng(0).uniform(0.5, 2, 300)
    config = EncoderConfig(splines=("income",), interactions=(("age", "region"),), dates=("age",))

    def build_batch(rows):
        cells = {name: frame[name][rows].to_list() for name in ("income", "age", "region")}
        return build_columns(**cells) | build_columns("text", note=frame.note[rows].to_list())

    columns = build_batch(np.arange(300))
    [statistics] = ColumnStatistics.merge_incrementally(
        ColumnStatistics.from_columns(build_batch(rows), weights[rows], len(rows))
        for rows in np.split(np.arange(300), boundaries)
    )

    actual = ColumnEncoder.from_statistics(statistics, list(columns), config, [columns["income"]])

    expected = ColumnEncoder.fit(columns, config, weights)
    assert actual.get_feature_names() == expected.get_feature_names()
    np.testing.assert_allclose(
        actual.encode(columns).toarray(), expected.encode(columns).toarray(), atol=1e-12
    )
