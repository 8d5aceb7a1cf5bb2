"""Numerically difficult inputs. An unexpected warning fails a test."""

import json
import warnings
from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from oracle import Oracle, assert_exact
from problems import draw_hard_problem, make_table
from reference_data import CASES, load
from scipy.special import expit

from torchlogit import CollinearityWarning, ConvergenceWarning, SeparationWarning

SOLVABLE = [
    f.stem for f in sorted(CASES.glob("*.json")) if "coef" in json.loads(f.read_text())["expect"]
]


def to_int64_csr(X):
    csr = scipy.sparse.csr_array(X)
    csr.indices, csr.indptr = csr.indices.astype(np.int64), csr.indptr.astype(np.int64)
    return csr


def compute_scaled_error(coef, expected, X):
    """Return the relative error of `coef`, for standardized columns."""
    std = np.asarray(X, float).std(axis=0)
    return np.max(abs(coef - np.array(expected)) * std) / np.max(np.abs(expected) * std)


@pytest.mark.parametrize("container", [pd.DataFrame, scipy.sparse.csr_array, to_int64_csr])
@pytest.mark.parametrize("name", SOLVABLE)
def test_the_optimum_is_reached(Model, name, container):
    X, y, weights, params, expect = load(name)
    model = Model(**params).fit(container(X), y, weights)
    assert (
        compute_scaled_error(model.coef_, expect["coef"], X if weights is None else X[weights > 0])
        < 1e-8
    )
    np.testing.assert_allclose(model.intercept_, expect["intercept"], rtol=1e-7)
    assert ((model.coef_ == 0) == (np.array(expect["coef"]) == 0)).all()
    factor = params["C"] if np.isfinite(params["C"]) else 1
    assert model.solution_.objective * factor == pytest.approx(expect["objective"], rel=1e-10)


def test_float32_predictions_are_as_accurate_as_the_fit(Model):
    X, y, _, params, expect = load("float32_year_squared")
    exact = expit(X.to_numpy(float) @ expect["coef"] + expect["intercept"])
    np.testing.assert_allclose(Model(**params).fit(X, y).predict_proba(X)[:, 1], exact, atol=1e-8)


@pytest.mark.parametrize(
    ("name", "columns"),
    [("complete_separation", "columns 'x1', 'x2'"), ("quasi_separation", "column 'x3',")],
)
def test_separation_is_named(Model, name, columns):
    X, y, _, params, _ = load(name)
    with pytest.warns(SeparationWarning, match=f"separation .* {columns}"):
        model = Model(**params).fit(X, y)
    assert model.solution_.status == "separated"


@pytest.mark.parametrize("unit", [1e-6, 1e6])
@pytest.mark.parametrize("container", [np.array, scipy.sparse.csr_array])
def test_separation_is_found_in_any_units(Model, container, unit):
    X, y, _, params, _ = load("quasi_separation")
    with pytest.warns(SeparationWarning, match="column 2,"):
        Model(**params).fit(container(X * [1, 1, unit]), y)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("alpha", [0, 1])
@pytest.mark.parametrize("size", [1e3, -1e3, 1e9, -1e9])
def test_an_outlier_row_does_not_prevent_an_exact_fit(Model, algorithm, size, alpha, classes):
    X, y = make_table(classes=classes)
    X[7, 1] = size
    assert_exact(Model(alpha=alpha).fit(X, y), X, y)


@pytest.mark.parametrize("alpha", [0, 1])
@pytest.mark.parametrize("size", [1e15, -1e15, 1e30])
def test_a_huge_sentinel_value_is_fitted_exactly(Model, size, alpha):
    X, y = make_table()
    X[7, 1] = size
    assert_exact(Model(alpha=alpha).fit(X, y), X, y)


@pytest.mark.parametrize("unit", [1e-150, 1e-30, 1e30, 1e90])
@pytest.mark.parametrize("container", [np.array, scipy.sparse.csr_array])
def test_extreme_units_only_rescale_the_coefficients(Model, unit, container):
    X, y = make_table()
    units = np.array([1, unit, 1, 1 / unit if unit > 1 else 1])
    scaled = Model(alpha=0).fit(container(X * units), y)
    np.testing.assert_allclose(scaled.coef_ * units, Model(alpha=0).fit(X, y).coef_, rtol=1e-8)


@pytest.mark.parametrize("weight", [1e-200, 1e-12, 1e12, 1e200])
def test_scaling_weights_and_alpha_together_has_no_effect(Model, weight):
    X, y = make_table(classes=3)
    weighted = Model(alpha=weight).fit(X, y, sample_weight=np.full(len(y), weight))
    np.testing.assert_allclose(weighted.coef_, Model().fit(X, y).coef_, atol=1e-8)


def test_a_cubic_in_the_raw_year_equals_the_centered_cubic(Model):
    rng = np.random.default_rng(0)
    year = rng.integers(1990, 2021, 800).astype(float)
    y = rng.random(800) < expit(((year - 2005) / 10) ** 3 - (year - 2005) / 8)
    raw, centered = (np.vander(x, 4)[:, :3] for x in (year, year - 2005))
    expected = Model(alpha=0).fit(centered, y).predict_proba(centered)
    np.testing.assert_allclose(Model(alpha=0).fit(raw, y).predict_proba(raw), expected, atol=1e-6)


@pytest.mark.parametrize("alpha", [0, 1])
def test_constant_columns_get_zero_coefficients(Model, alpha):
    X, y = make_table()
    X = np.c_[X[:, :3], 1e6 + 1e-4 * X[:, 3], np.full(len(y), 0.1), np.zeros(len(y))]
    with nullcontext() if alpha else pytest.warns(CollinearityWarning, match="columns 4, 5"):
        model = Model(alpha=alpha).fit(X, y)
    assert_exact(model, X, y)
    assert not model.coef_[0, 4:].any()


def test_a_column_that_varies_only_by_rounding_is_named(Model):
    X, y = make_table()
    X[:, 2] = np.where(X[:, 2] > 0, 0.1 + 0.2, 0.3)
    with pytest.warns(ConvergenceWarning, match="column 2 differ only in their last digits"):
        assert not Model(alpha=0).fit(X, y).solution_.converged


@pytest.mark.parametrize("seed", range(2, 22))
def test_an_ill_conditioned_problem_is_accurate_or_warns(Model, seed):
    X, y, params, fit = draw_hard_problem(seed, rows=(60, 200), columns=(1, 3, 6))
    params["alpha"] = params["alpha"] or 1e-3  # Some of these are separated.
    with warnings.catch_warnings(record=True, action="always") as caught:
        model = Model(**params).fit(X, y, **fit)
    error = Oracle(X, y, **params, **fit).measure_error(model)
    assert error.excess <= 1e-6
    # Weights of 1e9 make standard errors so small that rounding can exceed them.
    assert bool(caught) != model.solution_.converged
    assert error.standard_errors <= 0.01 or caught
