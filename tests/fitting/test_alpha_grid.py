"""The alphas that `LogisticRegressionCV` tries when it is given their count."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from problems import make_documents, make_table
from sklearn.metrics import log_loss
from sklearn.preprocessing import normalize

from torchlogit import LogisticRegression, LogisticRegressionCV

SCIKIT_LEARN_GRID = np.geomspace(1e4, 1e-4, 10)


def compute_best_score(model):
    return model.scores_.mean(axis=0).max()


@pytest.mark.parametrize("scale", [1e-9, 1e-3, 1e6])
@pytest.mark.parametrize(("l1_ratio", "power"), [(0, 2), (1, 1)])
@pytest.mark.parametrize("container", [np.asarray, scipy.sparse.csr_array])
def test_units_do_not_change_the_predictions(Model, scale, l1_ratio, power, container):
    X, y = make_table()
    options = {"l1_ratios": [l1_ratio], "device": Model().device}
    expected = LogisticRegressionCV(**options).fit(X, y)
    actual = LogisticRegressionCV(**options).fit(container(X * scale), y)
    assert_allclose(actual.alphas_, SCIKIT_LEARN_GRID * scale**power)
    assert_allclose(actual.predict_proba(X * scale), expected.predict_proba(X), atol=1e-6)


@pytest.mark.parametrize(
    "options",
    [
        {"Cs": 20},
        {"l1_ratios": [0, 0.5, 1]},
        {"l1_ratios": [1, 0]},
        {"penalty_factor": 1e12},
        {"penalty_factor": 1e-12},
        {"class_weight": {0: 1e9, 1: 1e9}},
    ],
    ids=str,
)
@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_the_best_score_is_reached_with_any_penalty(options, scale):
    X, y = make_table(100, 30)
    l1_ratios = options.get("l1_ratios", [0])
    expected = LogisticRegressionCV(l1_ratios=l1_ratios).fit(X, y)
    actual = LogisticRegressionCV(**options).fit(X * scale, y)
    assert compute_best_score(actual) > compute_best_score(expected) - 0.02
    assert actual.scores_.shape == (5, len(l1_ratios), options.get("Cs", 10))


@pytest.mark.parametrize("weight", [1e-9, 1e9])
def test_the_grid_follows_the_weights(weight):
    X, y = make_table(100, 30)
    expected = LogisticRegressionCV().fit(X, y)
    actual = LogisticRegressionCV().fit(X, y, sample_weight=weight)
    assert compute_best_score(actual) > compute_best_score(expected) - 0.02


@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_an_informative_column_in_tiny_units_enters(l1_ratio):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(500, 4))
    y = rng.logistic(size=500) < 3 * X[:, 0] + X[:, 1]
    expected = log_loss(y, LogisticRegression(alpha=0).fit(X, y).predict_proba(X))
    X[:, 0] *= 1e-8
    model = LogisticRegressionCV(l1_ratios=[l1_ratio]).fit(X, y)
    assert log_loss(y, model.predict_proba(X)) < expected + 0.01


def test_ordinary_data_keeps_the_grid_of_scikit_learn():
    X, y = make_table(300, 5)
    with_outlier = np.vstack([X[:1] * 1e3, X[1:]])
    with_rounding_noise = np.c_[X, X[::-1, 0] * 1e-16, np.ones(300)]
    words, topics = make_documents(600, 5000)
    for data in (with_outlier, y), (with_rounding_noise, y), (normalize(words), topics):
        assert_allclose(LogisticRegressionCV().fit(*data).alphas_, SCIKIT_LEARN_GRID)


def make_narrow_margin():
    """Only the small difference between two standardized columns predicts."""
    rng = np.random.default_rng(0)
    common, signal = rng.normal(size=(2, 400))
    return np.c_[common, common + 1e-4 * signal], rng.logistic(size=400) < 3 * signal


@pytest.mark.parametrize("options", [{}, {"alphas": 25}, {"Cs": 4}], ids=str)
def test_the_grid_moves_down_until_the_best_value_is_inside(options):
    X, y = make_narrow_margin()
    model = LogisticRegressionCV(**options).fit(X, y)
    count = next(iter(options.values()), 10)
    assert model.score(X, y) > 0.8
    assert model.alphas_[-1] < model.alpha_ < 1e-6 or model.alpha_ < 1e-10
    assert model.coefs_paths_.shape == (5, 1, count, 1, 3)
    explicit = LogisticRegressionCV(alphas=model.alphas_).fit(X, y)
    assert_allclose(model.scores_, explicit.scores_, atol=1e-7)
    assert_allclose(model.predict_proba(X), explicit.predict_proba(X), atol=1e-4)


def test_the_grid_moves_up_until_the_score_is_flat():
    """The held-out rows contradict the training rows, so the null model is best."""
    X, y = make_table()
    halves = np.arange(400).reshape(2, 200)
    model = LogisticRegressionCV(cv=[halves, halves[::-1]], fit_intercept=False)
    model.fit(np.r_[X, X], np.r_[y, 1 - y])
    assert 1e4 < model.alpha_ < 1e12
    assert compute_best_score(model) == pytest.approx(-np.log(2), abs=1e-5)


def test_the_extension_is_bounded():
    model = LogisticRegressionCV(scoring=lambda fit, X, y: -np.log(abs(fit.coef_).sum() + 1e-99))
    assert 1e4 < model.fit(*make_table()).alpha_ <= 1e28


def test_an_explicit_list_is_not_extended():
    model = LogisticRegressionCV(alphas=SCIKIT_LEARN_GRID).fit(*make_narrow_margin())
    assert_array_equal(model.alphas_, SCIKIT_LEARN_GRID)
