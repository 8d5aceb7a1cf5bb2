"""`OrdinalLogisticRegression`: R's estimates, the accuracy guarantee, and the interface."""

from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
import torch
from markers import needs_cuda
from numpy.testing import assert_allclose, assert_array_equal
from ordinal_oracle import (
    HOUSING_CLASSES,
    HOUSING_COEF,
    HOUSING_FIRST_PROBABILITIES,
    HOUSING_LOG_LIKELIHOOD,
    HOUSING_THRESHOLDS,
    assert_ordinal_exact,
    draw_ordinal_labels,
    load_housing,
)
from problems import draw_hard_problem, draw_penalty_options, make_documents, make_table
from sklearn.metrics import get_scorer
from sklearn.utils.estimator_checks import parametrize_with_checks

from torchlogit import (
    InputError,
    LogisticRegression,
    OrdinalLogisticRegression,
    SeparationWarning,
    nn,
)
from torchlogit.backends import dispatch

NAMES = np.array(["mild", "moderate", "severe", "critical"])


@pytest.fixture(params=["cpu", "torch", pytest.param("cuda", marks=needs_cuda)])
def create_model(request, monkeypatch):
    """The estimator on each backend."""
    if request.param == "torch":
        monkeypatch.setattr(dispatch, "COMPILED_DEVICES", set())
    return partial(OrdinalLogisticRegression, device="cuda" if request.param == "cuda" else None)


def make_rows(row_count=300, feature_count=4, class_count=4, seed=0):
    X, _ = make_table(row_count, feature_count, seed=seed)
    return X, draw_ordinal_labels(X[:, :3] @ [2, -1, 0.5], class_count)


@pytest.mark.filterwarnings("default")
@parametrize_with_checks(
    [OrdinalLogisticRegression(), OrdinalLogisticRegression(l1_ratio=1, alpha=0.1)],
    expected_failed_checks=lambda _: {"check_classifiers_classes": "Text needs class_order."},
    xfail_strict=True,
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("source", ["dense", "sparse", "tensor", "streamed", "repeated rows"])
def test_housing_estimates_equal_those_of_polr(create_model, source):
    X, y, weights = load_housing()
    counts = weights.astype(int)
    arguments = {
        "dense": (X, y, weights),
        "sparse": (scipy.sparse.csr_array(X), y, weights),
        "tensor": (torch.tensor(X), y, weights),
        "streamed": ([(X[i::3], y[i::3], weights[i::3]) for i in range(3)],),  # One class each.
        "repeated rows": (X.repeat(counts, 0), y.repeat(counts)),
    }
    model = create_model(alpha=0, class_order=HOUSING_CLASSES).fit(*arguments[source])
    assert_allclose(model.coef_, HOUSING_COEF, atol=1e-7)
    assert_allclose(model.thresholds_, HOUSING_THRESHOLDS, atol=1e-7)
    assert model.solution_.objective == pytest.approx(-HOUSING_LOG_LIKELIHOOD, rel=1e-12)
    probabilities = dict(zip(model.classes_, model.predict_proba(X)[0], strict=True))
    assert_allclose([probabilities[x] for x in HOUSING_CLASSES], HOUSING_FIRST_PROBABILITIES, 1e-7)


@pytest.mark.parametrize("seed", range(24))
def test_combined_numerical_difficulties(create_model, seed):
    X, y, parameters, fit = draw_hard_problem(seed)
    rng = np.random.default_rng(seed)
    y = y + (y > 0) * rng.integers(2, size=len(y))
    if "offset" in fit:
        fit["offset"] = fit["offset"].reshape(len(y), -1)[:, 0]
    options = draw_penalty_options(seed, X.shape[1]) if seed % 2 else {}
    if "bounds" in options:  # In these units, bounds that exclude 0 would force logits of 1e10.
        options["bounds"] = options["bounds"][0].clip(max=0), options["bounds"][1].clip(min=0)
    model = create_model(alpha=parameters["alpha"] or 1e-3, **options).fit(X, y, **fit)
    assert_ordinal_exact(model, X, y, **fit)


@pytest.mark.parametrize("seed", range(2, 6))
def test_smooth_penalty_with_each_general_solver(algorithm, seed):
    X, y = make_rows(seed=seed)
    X = X * 10.0 ** np.array([-6, 0, 3, 8]) + [0, 1e6, 0, 0]
    assert_ordinal_exact(OrdinalLogisticRegression().fit(X, y), X, y)


@pytest.mark.parametrize("bounds", [None, (0.1, 1)])
def test_nonsmooth_penalty_with_each_general_solver(nonsmooth_algorithm, bounds):
    X, y = make_rows(feature_count=12)
    model = OrdinalLogisticRegression(alpha=8, l1_ratio=0.9, bounds=bounds).fit(X, y)
    assert_ordinal_exact(model, X, y)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((50_000, 12, 4), {}),
        ((50_000, 12, 4), {"alpha": 300, "l1_ratio": 1}),
        ((60, 150, 3), {}),
        ((100, 300, 3), {"alpha": 5, "l1_ratio": 0.9}),
        ((100, 300, 3), {"alpha": 1e4, "l1_ratio": 1}),
        ((1000, 3, 40), {"alpha": 0}),
    ],
    ids=str,
)
def test_tall_wide_and_many_class_problems(create_model, shape, options):
    X, y = make_rows(*shape)
    assert_ordinal_exact(create_model(**options).fit(X, y), X, y)


@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_many_sparse_columns_satisfy_the_optimality_conditions(create_model, l1_ratio):
    X, _ = make_documents(3000, 20_000)
    y = draw_ordinal_labels(X @ np.random.default_rng(0).normal(size=X.shape[1]) * 3, 4)
    model = create_model(alpha=0.5, l1_ratio=l1_ratio, tol=1e-10).fit(X, y)
    bounds = np.r_[-np.inf, model.thresholds_, np.inf]
    below, above = (1 / (1 + np.exp(X @ model.coef_ - bounds[y + i])) for i in (0, 1))
    gradient = (1 - above - below) @ X + 0.5 * (1 - l1_ratio) * model.coef_
    violation = np.where(
        model.coef_ == 0,
        abs(gradient) - 0.5 * l1_ratio,
        abs(gradient + 0.5 * l1_ratio * np.sign(model.coef_)),
    )
    assert model.solution_.converged
    assert violation.max() < 1e-3


def test_two_classes_give_binary_logistic_regression():
    X, y = make_table()
    model, binary = OrdinalLogisticRegression().fit(X, y), LogisticRegression().fit(X, y)
    assert_allclose(model.coef_, binary.coef_[0])
    assert_allclose(model.thresholds_, -binary.intercept_)
    assert_allclose(model.decision_function(X), binary.decision_function(X))


@pytest.mark.parametrize(
    "convert",
    [
        lambda y: pd.Categorical(y, [*NAMES, "unused"], ordered=True),
        lambda y: pd.Series(pd.Categorical(y, NAMES, ordered=True)),
        lambda y: pl.Series(y, dtype=pl.Enum(NAMES.tolist())),
    ],
)
def test_order_comes_from_an_ordered_categorical(convert):
    X, y = make_rows()
    model = OrdinalLogisticRegression().fit(X, convert(NAMES[y]))
    expected = OrdinalLogisticRegression().fit(X, y)
    assert_array_equal(model.class_order_, NAMES)
    assert_allclose(model.thresholds_, expected.thresholds_)
    assert_array_equal(model.predict(X), NAMES[expected.predict(X)])
    score = get_scorer("neg_log_loss")
    assert score(model, X, NAMES[y]) == pytest.approx(score(expected, X, y))


@pytest.mark.parametrize(
    ("convert", "class_order", "message"),
    [
        (np.array, None, "no order.*class_order"),
        (pd.Categorical, None, "no order.*class_order"),
        (np.array, NAMES[:3].tolist(), "'critical', which is not in class_order"),
        (np.array, [*NAMES, "mild"], "each class once"),
    ],
)
def test_missing_or_invalid_order_is_an_error(convert, class_order, message):
    X, y = make_rows()
    with pytest.raises(InputError, match=message):
        OrdinalLogisticRegression(class_order=class_order).fit(X, convert(NAMES[y]))


@pytest.mark.parametrize("absent", [[0], [2], [3], [0, 2]])
def test_class_without_weight_has_probability_zero(absent):
    X, y = make_rows()
    rows, present = ~np.isin(y, absent), np.setdiff1d(y, absent)
    model = OrdinalLogisticRegression(warm_start=True).fit(X, y, rows * 1.0)
    expected = np.zeros((len(X), 4))
    expected[:, present] = OrdinalLogisticRegression().fit(X[rows], y[rows]).predict_proba(X)
    assert_allclose(model.predict_proba(X), expected, atol=1e-8)
    assert_allclose(model.to_module().predict_proba(X).detach(), expected, atol=1e-8)
    assert_ordinal_exact(model.fit(X, y), X, y)  # The previous fit is no valid start.


def test_offset_is_added_to_the_linear_predictor():
    X, y = make_rows()
    plain = OrdinalLogisticRegression(alpha=0).fit(X, y)
    model = OrdinalLogisticRegression(alpha=0).fit(X, y, offset=(offset := 3 * X[:, 0] + 5))
    assert_allclose(model.coef_, plain.coef_ - [3, 0, 0, 0], atol=1e-7)
    assert_allclose(model.predict_proba(X, offset), plain.predict_proba(X), atol=1e-7)


def test_warm_start_resumes_from_the_previous_fit():
    X, y = make_rows()
    model = OrdinalLogisticRegression(class_order=NAMES, warm_start=True).fit(X, NAMES[y])
    assert model.n_iter_[0] > 2
    assert model.fit(X, NAMES[y]).n_iter_[0] <= 1


def test_separated_classes_issue_a_warning():
    X, _ = make_rows()
    with pytest.warns(SeparationWarning, match="column"):
        OrdinalLogisticRegression(alpha=0).fit(X, np.digitize(X[:, 1], [-1, 0, 1]))


def test_module_predicts_the_same_and_can_be_trained():
    X, y = make_rows()
    model = OrdinalLogisticRegression(alpha=300).fit(X, y)
    module = model.to_module()
    assert_allclose(module.predict_log_proba(X).detach(), model.predict_log_proba(X))
    history = nn.train(module, (torch.tensor(X), torch.tensor(y)), epochs=300, lr=0.05)
    minimum = OrdinalLogisticRegression(alpha=0).fit(X, y).solution_.objective / len(y)
    assert history.loss[-1] == pytest.approx(minimum, rel=1e-3)
