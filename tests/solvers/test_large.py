"""The accuracy guarantee on problems large enough for subsamples, float32 and L-BFGS."""

import numpy as np
import pytest
import scipy.sparse
from nonsmooth_oracle import NonsmoothOracle
from problems import make_documents, make_table
from scipy.special import expit
from sklearn.base import clone
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression as Reference
from sklearn.metrics import log_loss

from torchlogit import CollinearityWarning, LogisticRegression, SeparationWarning
from torchlogit.solvers import CostModel, dual_sweeps, solver_config

ROW_COUNT = 300_000


def make_tall_problem(kind):
    rng = np.random.default_rng(1)
    X = (
        rng.standard_t(1.5, (ROW_COUNT, 12))
        if kind == "heavy tails"
        else rng.normal(size=(ROW_COUNT, 12))
    )
    logits = X @ rng.normal(size=12) / 3 - 9.5 * (kind == "rare events")
    y = rng.random(ROW_COUNT) < expit(logits)
    flagged_rows = rng.choice(ROW_COUNT, 12, replace=False)
    if kind in ("rare flag", "hidden flag"):
        X[:, 0] = X[:, 1] if kind == "hidden flag" else 0
        X[flagged_rows, 0] += 1
        y[flagged_rows] = np.arange(12) < 10
    order = np.argsort(y) if kind == "sorted" else slice(None)
    return X[order], y[order]


@pytest.mark.parametrize("alpha", [0, 1])
@pytest.mark.parametrize(
    "kind", ["sorted", "rare events", "heavy tails", "rare flag", "hidden flag"]
)
def test_every_coefficient_is_within_0_01_standard_errors(Model, kind, alpha):
    X, y = make_tall_problem(kind)
    model = Model(alpha=alpha).fit(X, y)
    design, parameters = np.c_[X, np.ones(ROW_COUNT)], np.r_[model.coef_[0], model.intercept_]
    l2_weight, optimum = np.r_[np.full(12, alpha), 0], parameters.copy()
    for _ in range(4):
        p = expit(design @ optimum)
        covariance = np.linalg.inv((design.T * p * (1 - p)) @ design + np.diag(l2_weight))
        optimum -= covariance @ (design.T @ (p - y) + l2_weight * optimum)
    assert np.max(abs(parameters - optimum) / np.sqrt(covariance.diagonal())) < 0.01


@pytest.mark.parametrize("classes", [2, 4])
def test_a_rare_flag_that_separates_is_named(Model, classes):
    X, y = make_table(60_000, 30, classes)
    X[:, 3] = 0
    X[np.flatnonzero(y == 1)[:12], 3] = 1
    with pytest.warns(SeparationWarning, match="column 3,"):
        Model(alpha=0).fit(X, y)


def compute_objective(model, X, y, weights):
    loss = log_loss(y, model.predict_proba(X), sample_weight=weights, normalize=False)
    return loss + model.alpha / 2 * np.sum(model.coef_**2)


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    "problem",
    [
        lambda: make_documents(2000, 6000),
        lambda: make_documents(1500, 2000, classes=5),
        lambda: make_documents(100, 2000, classes=3),
        lambda: make_table(200, 3500),
        lambda: make_table(60, 400, classes=3),
        lambda: make_table(1000, 2000),
        lambda: make_table(2000, 150, classes=12),
        lambda: make_table(40_000, 10, classes=5),
        lambda: (load_digits().data / 16, load_digits().target),
    ],
    ids=[
        "text",
        "text-5",
        "text-few",
        "wide",
        "wide-3",
        "square",
        "probe",
        "make_tall_problem-5",
        "digits",
    ],
)
def test_the_objective_is_within_1e_6_of_its_minimum(Model, problem, weighted, fit_intercept):
    X, y = problem()
    weights = np.random.default_rng(0).poisson(2, len(y)) if weighted else None
    params = {"alpha": 0.3, "fit_intercept": fit_intercept}
    reference = compute_objective(
        Reference(solver="newton-cg", tol=1e-9, **params).fit(X, y, weights), X, y, weights
    )
    model = Model(**params).fit(X, y, weights)
    assert compute_objective(model, X, y, weights) == pytest.approx(
        model.solution_.objective, rel=1e-10
    )
    assert model.solution_.objective / reference - 1 <= model.solution_.optimality + 1e-10 <= 1e-6


@pytest.mark.parametrize(("classes", "l1_ratio"), [(2, 0), (3, 0), (2, 1), (3, 0.5)])
def test_empty_columns_of_hashed_terms_do_not_affect_the_fit(classes, l1_ratio):
    X, y = make_documents(300, 400, classes)
    indices = np.sort(np.random.default_rng(0).choice(2**17, X.shape[1], replace=False))
    hashed = scipy.sparse.csr_array((X.data, indices[X.indices], X.indptr), shape=(len(y), 2**17))
    model = LogisticRegression(alpha=0.1, l1_ratio=l1_ratio, warm_start=True)
    reference = clone(model).set_params(tol=1e-10).fit(X, y).solution_.objective
    for _ in "cold", "warm":
        model.fit(hashed, y)
        oracle = NonsmoothOracle(X, y, 0.1, l1_ratio=l1_ratio)
        assert oracle.measure_error(
            model.coef_[:, indices], model.intercept_
        ).objective <= reference * (1 + 1e-6)
        assert not np.delete(model.coef_, indices, 1).any()


def test_the_dual_solver_supports_offsets_and_duplicate_entries():
    X, y = make_documents(2000, 6000)
    offset = np.random.default_rng(0).normal(size=len(y))
    dual = LogisticRegression().fit(X, y, offset=offset)
    dense = LogisticRegression(tol=1e-10).fit(X.toarray(), y, offset=offset)
    triplicated = scipy.sparse.csr_array(
        (X.data.repeat(3) / 3, X.indices.repeat(3), 3 * X.indptr), X.shape
    )
    repeated = LogisticRegression().fit(triplicated, y, offset=offset)
    assert dual.solver_ == "dual-cd"
    for model in dual, repeated:
        assert model.solution_.objective == pytest.approx(dense.solution_.objective, rel=1e-6)


@pytest.mark.parametrize("previous_alpha", [100, 0.3, 0.1, 0.01])
def test_the_dual_solver_warm_starts_from_any_alpha(previous_alpha):
    (X, y), weights = make_documents(1000, 5000), 1 + np.arange(1000) % 3
    model = LogisticRegression(alpha=previous_alpha, warm_start=True).fit(X, y, weights)
    model.set_params(alpha=0.1).fit(X, y, weights)
    reference = Reference(alpha=0.1, solver="newton-cg", tol=1e-9).fit(X, y, weights)
    assert model.solver_ == "dual-cd"
    assert compute_objective(model, X, y, weights) <= compute_objective(
        reference, X, y, weights
    ) * (1 + 1e-6)


def test_the_dual_solver_converges_on_duplicate_rows_with_opposite_labels():
    X, y = make_documents(2000, 20_000)
    X, y = scipy.sparse.vstack([X, X[:10]], "csr"), np.r_[y, 1 - y[:10]]
    model = LogisticRegression(alpha=0.01).fit(X, y)
    reference = Reference(alpha=0.01, solver="newton-cg", tol=1e-10).fit(X, y)
    assert model.solver_ == "dual-cd"
    assert compute_objective(model, X, y, None) <= compute_objective(reference, X, y, None) * (
        1 + 1e-6
    )


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("alpha", [1, 0.02])
@pytest.mark.parametrize("threads", [1, 2])
def test_the_dual_solver_supports_dense_columns(monkeypatch, threads, alpha, fit_intercept):
    monkeypatch.setattr(dual_sweeps, "get_thread_count", lambda: threads)
    cost_model = CostModel(min_parallel_dual_values=0, min_parallel_dual_values_per_column=0)
    (words, y), rng = make_documents(1500, 20_000), np.random.default_rng(0)
    others = np.c_[
        rng.normal(y[:, None] + 1, size=(1500, 2)), np.eye(2)[rng.integers(2, size=1500)]
    ]
    X, weights = scipy.sparse.hstack([others, words], "csr"), rng.poisson(2, 1500)
    params = {"alpha": alpha, "fit_intercept": fit_intercept}
    reference = Reference(solver="newton-cg", tol=1e-10, **params).fit(X, y, weights)
    with solver_config(cost_model=cost_model):
        model = LogisticRegression(**params).fit(X, y, weights)
    excess = (
        compute_objective(model, X, y, weights) / compute_objective(reference, X, y, weights) - 1
    )
    assert model.solver_ == "dual-cd"
    assert excess <= model.solution_.optimality + 1e-10 <= 1e-6


def test_a_unix_time_among_sparse_columns_can_be_shifted(Model):
    X, y = make_documents(1000, 4000)
    seconds = np.random.default_rng(0).integers(60, size=(len(y), 1)) + 10.0 * y[:, None]
    early, late = (scipy.sparse.hstack([X, seconds + start], "csr") for start in (0, 1.7e9))
    expected = Model(tol=1e-10).fit(early, y).solution_.objective
    assert Model().fit(late, y).solution_.objective == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("weight", [1, 1e6])
def test_redundant_one_hot_columns_are_reported_without_a_penalty(
    Model, algorithm, classes, weight
):
    rng = np.random.default_rng(0)
    blocks = [np.eye(12)[rng.integers(12, size=5000)] for _ in range(3)]
    X, y = scipy.sparse.csr_array(np.hstack(blocks)), rng.integers(classes, size=5000)
    reduced = np.hstack([block[:, 1:] for block in blocks])
    expected = Reference(alpha=0, solver="newton-cholesky", tol=1e-12).fit(reduced, y)
    with pytest.warns(CollinearityWarning, match="columns 11, 23, 35 cannot"):
        model = Model(alpha=0).fit(X, y, np.full(5000, weight))
    assert abs(model.coef_).max() < 5
    np.testing.assert_allclose(model.predict_proba(X), expected.predict_proba(reduced), atol=1e-3)


@pytest.mark.parametrize("unit", [1e-25, 1e-100])
def test_a_rare_column_in_tiny_units_is_only_rescaled(Model, unit):
    X, y = make_table(20_000, 60)
    X[:, 0] = np.arange(len(y)) % 500 == 3
    expected = Model(alpha=0).fit(X, y).coef_[0, 0]
    X[:, 0] *= unit
    assert Model(alpha=0).fit(X, y).coef_[0, 0] * unit == pytest.approx(expected, abs=0.01)
