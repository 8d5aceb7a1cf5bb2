"""Invariances: changes to the input that must not change the model."""

import numpy as np
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from oracle import assert_exact
from problems import make_table

tables = st.builds(
    make_table, st.integers(120, 300), st.integers(1, 9), st.integers(2, 4), st.integers(0, 2**32)
)
alphas = st.sampled_from([0, 0.01, 1, 100])


def assert_same_model(first, second):
    assert_allclose(first.coef_, second.coef_, atol=1e-8)
    assert_allclose(first.intercept_, second.intercept_, atol=1e-8)


@given(tables, alphas, st.booleans())
def test_small_problems_are_polished(Model, data, alpha, fit_intercept):
    model = Model(alpha=alpha, fit_intercept=fit_intercept).fit(*data)
    error = assert_exact(model, *data)
    assert_allclose(model.coef_, error.coef, atol=1e-8)
    assert_allclose(model.intercept_, error.intercept, atol=1e-8)


@given(tables, st.floats(-20, 20))
def test_rescaling_a_column_rescales_its_coefficient(Model, data, power):
    X, y = data
    units = np.r_[10**power, np.ones(X.shape[1] - 1)]
    scaled = Model(alpha=0).fit(X * units, y)
    assert_allclose(scaled.coef_ * units, Model(alpha=0).fit(X, y).coef_, atol=1e-8)


@given(
    tables,
    alphas,
    st.integers(-(2**33), 2**33),
    st.sampled_from([np.array, scipy.sparse.csr_array]),
)
def test_shifting_a_column_changes_only_the_intercept(Model, data, alpha, shift, container):
    X, y = np.round(data[0] * 1024) / 1024, data[1]  # So that the sum is exact.
    shifted = X + np.r_[shift, np.zeros(X.shape[1] - 1)]
    expected = Model(alpha=alpha).fit(X, y).coef_
    assert_allclose(Model(alpha=alpha).fit(container(shifted), y).coef_, expected, atol=1e-8)


@given(tables, alphas)
def test_the_row_order_does_not_affect_the_fit(Model, data, alpha):
    X, y = data
    order = np.random.default_rng(0).permutation(len(y))
    assert_same_model(Model(alpha=alpha).fit(X[order], y[order]), Model(alpha=alpha).fit(X, y))


@given(tables, alphas)
def test_sparse_equals_dense(Model, data, alpha):
    X, y = data[0].clip(0), data[1]
    assert_same_model(
        Model(alpha=alpha).fit(scipy.sparse.csr_array(X), y), Model(alpha=alpha).fit(X, y)
    )


@given(tables, alphas, st.sampled_from([None, "balanced", {0: 3.0}]))
def test_weights_equal_repeated_rows(Model, data, alpha, class_weight):
    X, y = data
    counts = np.random.default_rng(0).integers(5, size=len(y))
    params = {"alpha": alpha, "class_weight": class_weight}
    repeated = Model(**params).fit(X.repeat(counts, axis=0), y.repeat(counts))
    assert_same_model(Model(**params).fit(X, y, counts), repeated)


@given(tables, st.floats(-30, 30))
def test_an_offset_along_a_column_is_subtracted_from_its_coefficient(Model, data, slope):
    X, y = data
    without_offset = Model(alpha=0).fit(X, y)
    slopes = slope * (
        np.arange(len(without_offset.coef_)) - (len(without_offset.coef_) - 1) / 2 + (y.max() == 1)
    )
    offset = np.outer(X[:, 0], slopes).squeeze()
    model = Model(alpha=0).fit(X, y, offset=offset)
    assert_allclose(model.coef_[:, 0] + slopes, without_offset.coef_[:, 0], atol=1e-8)
    assert_allclose(
        model.predict_proba(X, offset=offset), without_offset.predict_proba(X), atol=1e-8
    )
