"""The lasso, the elastic net, penalty factors and bounds."""

import importlib.util

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from nonsmooth_oracle import NonsmoothOracle
from numpy.testing import assert_allclose, assert_array_equal
from problems import draw_labels, draw_penalty_options, make_documents, make_table
from reference_data import SHARED
from scipy.special import logit
from sklearn.metrics import log_loss

from torchlogit import ConvergenceWarning, InputError, LogisticRegression, SeparationWarning
from torchlogit.backends import as_matrix
from torchlogit.common.arrays import HOST
from torchlogit.objective import RawBatch, build_problem, compute_partial_hessian
from torchlogit.penalties import ElasticNet
from torchlogit.solvers import CostModel, solver_config

REFERENCE = SHARED / "reference"
PENALTY_PARAMETERS = "alpha", "l1_ratio", "penalty_factor", "bounds", "fit_intercept"


def create_oracle(model, X, y, **fit):
    return NonsmoothOracle(
        X, y, **{name: getattr(model, name) for name in PENALTY_PARAMETERS}, **fit
    )


def assert_optimal(model, X, y, standard_errors=0.01, **fit):
    error = create_oracle(model, X, y, **fit).measure_error(model.coef_, model.intercept_)
    assert model.solution_.converged
    assert model.solution_.objective == pytest.approx(error.objective, rel=1e-6)
    assert error.excess <= 1e-6
    assert error.standard_errors <= standard_errors
    return error


def draw_mixed_problem(seed, classes):
    rng = np.random.default_rng(seed)
    X, y = make_table(150, rng.integers(1, 9), classes, seed)
    fit = {}
    if rng.random() < 0.5:
        fit["sample_weight"] = rng.integers(4, size=150) + (np.arange(150) < classes)
    if rng.random() < 0.5:
        fit["offset"] = rng.normal(size=150 if classes == 2 else (150, classes))
    options = {"alpha": rng.choice([0, 0.1, 3, 30]), "fit_intercept": rng.random() < 0.8}
    X = scipy.sparse.csr_array(X.clip(0)) if rng.random() < 0.4 else X + rng.choice([0, 5])
    return X, y, options | draw_penalty_options(seed, X.shape[1]), fit


@given(st.integers(0, 2**32), st.integers(2, 4))
def test_the_optimality_conditions_hold_for_any_combination_of_options(Model, seed, classes):
    X, y, options, fit = draw_mixed_problem(seed, classes)
    model = Model(**options).fit(X, y, **fit)
    assert (
        create_oracle(model, X, y, **fit).compute_kkt_violation(model.coef_, model.intercept_)
        < 1e-9
    )
    if classes > 2:
        assert model.intercept_.sum() == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize("seed", range(10))
def test_each_algorithm_reaches_the_optimum(Model, nonsmooth_algorithm, seed):
    X, y, options, fit = draw_mixed_problem(seed, 2 + seed % 3)
    assert_optimal(Model(**options).fit(X, y, **fit), X, y, standard_errors=0.03, **fit)


@pytest.mark.parametrize("alpha", [1, 4, 9.99, 10, 50])
def test_one_flag_has_a_closed_form(Model, alpha):
    """Each group's fitted count of positives moves by alpha towards the other's, until equal."""
    X, y = np.repeat([[0.0], [1.0]], 50, axis=0), np.repeat([0, 1, 0, 1], [40, 10, 20, 30])
    model, shrinkage = Model(alpha=alpha, l1_ratio=1).fit(X, y), min(alpha, 10)
    low, high = logit((10 + shrinkage) / 50), logit((30 - shrinkage) / 50)
    assert_allclose([model.intercept_[0], model.coef_[0, 0]], [low, high - low], atol=1e-9)
    assert (model.coef_[0, 0] == 0) == (alpha >= 10)


@pytest.mark.parametrize("name", ["lasso_swisslabor", "elasticnet_brca"])
def test_coefficients_match_glmnet(Model, name):
    if not REFERENCE.exists():
        pytest.skip("no reference values")
    spec = importlib.util.spec_from_file_location("load", REFERENCE / "load.py")
    spec.loader.exec_module(loader := importlib.util.module_from_spec(spec))
    _, X, y, _, case = loader.load(REFERENCE / f"{name}.json")
    for fit in case["expect"]["fits"]:
        low = fit["lower_limit"]
        model = Model(
            C=fit["C"],
            l1_ratio=fit["l1_ratio"],
            penalty_factor=fit["penalty_multiplier"],
            bounds=None if low is None else (low, np.inf),
        ).fit(X, y)
        assert_allclose(np.r_[model.intercept_, model.coef_[0]], fit["coef"], rtol=1e-6, atol=0)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("noise", [0, 1e-6, 1e-3, 0.1])
def test_nearly_duplicate_columns_meet_the_kkt_conditions(Model, classes, noise):
    X, y = make_table(50, 40, classes)
    X = np.tile(X, 4) + noise * np.random.default_rng(0).normal(size=(50, 160))
    model = Model(alpha=0.3, l1_ratio=1).fit(X, y)
    assert create_oracle(model, X, y).compute_kkt_violation(model.coef_, model.intercept_) < 1e-9


@pytest.mark.parametrize("l1_ratio", [0.5, 1])
def test_a_rare_flag_in_tall_unscaled_data_is_accurate(Model, l1_ratio):
    X, y = make_table(100_000, 12)
    X = (X + 3) * np.logspace(-2, 6, 12)
    X[:, 0], y[:12] = np.arange(len(y)) < 12, np.arange(12) > 1
    model = Model(alpha=0.5, l1_ratio=l1_ratio).fit(X, y)
    subgradient = create_oracle(model, X, y).compute_subgradient(
        create_oracle(model, X, y).to_parameters(model.coef_, model.intercept_)
    )
    variance = model.predict_proba(X).prod(axis=1)
    design = np.c_[X - np.median(X, axis=0), np.ones(len(y))]
    subgradient = subgradient[0].astype(float)
    assert subgradient @ np.linalg.solve((design.T * variance) @ design, subgradient) < 0.01**2


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("solver", ["orthant-l-bfgs", "coordinate-descent"])
def test_sparse_text_is_within_a_duality_gap(solver, classes):
    cost_model = CostModel(
        max_sparse_coordinate_values=np.inf if solver == "coordinate-descent" else 0,
        coordinate_budget_owlqn_steps=np.inf,
    )
    X, y = make_documents(3000, 8000, classes)
    with solver_config(cost_model=cost_model):
        model = LogisticRegression(alpha=0.03, l1_ratio=0.9).fit(X, y)
    # The gap holds only where the intercepts are optimal, so their own excess is added to it.
    initial_loss = log_loss(y, model.predict_proba(X), normalize=False)
    for _ in range(300):
        steps = np.log(np.bincount(y) / model.predict_proba(X).sum(0))
        model.intercept_ += steps if classes > 2 else steps[1] - steps[0]
    intercept_excess = initial_loss - log_loss(y, model.predict_proba(X), normalize=False)
    residuals = (model.predict_proba(X) - np.eye(classes)[y])[:, -len(model.coef_) :]
    assert abs(residuals.sum(0)).max() < 1e-4
    gradient = residuals.T @ X + 0.003 * model.coef_
    subgradient = np.where(
        model.coef_, gradient + 0.027 * np.sign(model.coef_), (abs(gradient) - 0.027).clip(0)
    )
    assert model.solver_ == solver
    assert 1100 < np.count_nonzero(model.coef_) < model.coef_.size / 2
    gap = intercept_excess + (subgradient**2).sum() / (2 * 0.003)
    assert gap < 1e-6 * model.solution_.objective


def test_a_wide_multinomial_in_raw_units_converges():
    X, y = make_table(300, 250, 6)
    X = (X + 3) * np.logspace(-2, 4, 250)
    model = LogisticRegression(l1_ratio=0.5).fit(X, y)
    assert model.solution_.converged
    assert create_oracle(model, X, y).compute_kkt_violation(model.coef_, model.intercept_) < 1e-9


@pytest.mark.parametrize("unit", [1e-20, 1e-45, 1e20])
def test_a_sparse_lasso_with_large_offsets_is_invariant_to_units(unit):
    rng = np.random.default_rng(0)
    X = scipy.sparse.random_array((20, 3000), density=0.05, rng=rng).tocsr()
    y, offset = np.arange(20) % 5, 40 * rng.normal(size=(20, 5))
    unscaled, scaled = (
        LogisticRegression(alpha=0.1 * size, l1_ratio=1).fit(X * size, y, offset=offset)
        for size in (1, unit)
    )
    assert scaled.solution_.objective == pytest.approx(unscaled.solution_.objective, rel=1e-6)


def test_a_wide_lasso_accepts_tol_0():
    X, y = make_table(300, 1000)
    model = LogisticRegression(l1_ratio=1, tol=0).fit(X, y)
    assert create_oracle(model, X, y).compute_kkt_violation(model.coef_, model.intercept_) < 1e-9


@pytest.mark.parametrize("classes", [2, 3])
def test_a_lasso_that_zeroes_every_column_predicts_class_frequencies(nonsmooth_algorithm, classes):
    X, y = make_table(60, 8, classes)
    model = LogisticRegression(alpha=1e3, l1_ratio=1).fit(X, y)
    assert not model.coef_.any()
    assert_allclose(model.predict_proba(X)[0], np.bincount(y) / 60, atol=1e-4)


@pytest.mark.parametrize("sparse", [False, True])
def test_the_partial_hessian_is_a_submatrix_of_the_hessian(sparse):
    X, y = make_table(200, 6, 4)
    weights, rng = np.arange(200.0) % 3, np.random.default_rng(0)
    matrix = as_matrix(scipy.sparse.csr_array(X.clip(0)) if sparse else X, HOST)
    batch = RawBatch(matrix, y.astype(np.int32), weights, None)
    objective = build_problem(batch, [50] * 4, ElasticNet(1, 1), fit_intercept=True).objective
    objective.evaluate(rng.normal(size=(4, 7)), "float64")
    mask = rng.random((4, 7)) < [0, 0.5, 0.5, 0.5, 0.5, 1, 1]
    unit_vectors = np.eye(28)[mask.ravel()].reshape(-1, 4, 7)
    expected = [objective.hessian_vector_product(vector)[mask] for vector in unit_vectors]
    assert_allclose(compute_partial_hessian(objective.rows, mask), expected, atol=1e-9)


def test_a_coefficient_on_a_bound_equals_it(Model):
    X, y = make_table(300, 6)
    X *= [0.013, 7.7, 1e3 / 3, 1, 1, 1]
    free = Model(alpha=0).fit(X, y).coef_[0]
    model = Model(alpha=0, bounds=(-abs(free) / 30, abs(free) / 30)).fit(X, y)
    assert_array_equal(abs(model.coef_[0]), abs(free) / 30)


def test_equal_bounds_are_an_offset(Model):
    X, y = make_table()
    pinned = Model(alpha=0, bounds=([0.7, None, None, None], [0.7, None, None, None])).fit(X, y)
    expected = Model(alpha=0).fit(X[:, 1:], y, offset=0.7 * X[:, 0])
    assert_allclose(pinned.coef_[0], [0.7, *expected.coef_[0]], atol=1e-8)


@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_a_penalty_factor_is_a_change_of_units(Model, algorithm, l1_ratio):
    X, y = make_table(300, 4, 3)
    factors = np.array([0.01, 1, 4, 100])
    units = factors ** (1 if l1_ratio else 0.5)
    weighted = Model(l1_ratio=l1_ratio, penalty_factor=factors).fit(X, y)
    assert_allclose(
        weighted.coef_ * units, Model(l1_ratio=l1_ratio).fit(X / units, y).coef_, atol=0.02
    )


def test_a_series_is_aligned_by_name():
    X, y = make_table()
    frame, factors = pd.DataFrame(X, columns=list("abcd")), pd.Series([1, 1, 1, 0], list("dcba"))
    model = LogisticRegression(alpha=1e4, l1_ratio=1, penalty_factor=factors).fit(frame, y)
    assert (model.coef_[0] != 0).tolist() == [True, False, False, False]


@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_an_unpenalized_column_can_separate(Model, l1_ratio):
    X, y = make_table()
    X[:, 2] = y * (np.arange(len(y)) < 30)
    with pytest.warns(SeparationWarning, match="column 2"):
        Model(l1_ratio=l1_ratio, penalty_factor=[1, 1, 0, 1]).fit(X, y)


def test_the_lasso_of_an_even_number_of_classes_is_the_elastic_nets_limit(Model):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, 3))
    y = draw_labels(rng, X @ rng.normal(size=(3, 4)) * 2)
    lasso, almost = (Model(l1_ratio=ratio).fit(X, y).coef_ for ratio in (1, 1 - 1e-7))
    assert_allclose(lasso, almost, atol=1e-5)


@pytest.mark.parametrize("classes", [2, 3])
def test_a_warm_start_obeys_new_bounds(Model, classes):
    X, y = make_table(classes=classes)
    model = Model(l1_ratio=1, warm_start=True).fit(X, y)
    assert model.fit(X, y).n_iter_[0] <= 1
    assert_optimal(model.set_params(alpha=5, bounds=(0, 0.2)).fit(X, y), X, y)


def test_reaching_max_iter_warns(Model, nonsmooth_algorithm):
    X, y = make_table(300, 30)
    with pytest.warns(ConvergenceWarning, match="max_iter=1"):
        Model(alpha=0.01, l1_ratio=1, max_iter=1).fit(X + 10 * X[:, :1], y)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"l1_ratio": 1.5}, "l1_ratio must be a number from 0 to 1"),
        ({"penalty_factor": [1, 1, -1, 1]}, "penalty_factor .* column 'c' has -1"),
        ({"penalty_factor": [1, np.nan, 1, 1]}, "penalty_factor .* column 'b' has nan"),
        ({"penalty_factor": [1, 1]}, r"penalty_factor has shape \(2,\), but X has 4 columns"),
        ({"penalty_factor": "high"}, "penalty_factor cannot be used"),
        ({"bounds": (1, [2, 2, 2, 0])}, "bounds .* column 'd' has 1 and 0"),
        ({"bounds": (np.inf, None)}, "bounds .* column 'a' has inf and inf"),
        ({"bounds": (np.nan, 1)}, "bounds .* has nan and 1"),
        ({"bounds": ([0, 0, 0], 1)}, r"bounds\[0\] has shape \(3,\)"),
        ({"bounds": 0}, r"bounds must be a pair \(low, high\)"),
        ({"bounds": [(0, 1)] * 4}, r"bounds must be a pair \(low, high\)"),
    ],
)
def test_an_invalid_penalty_names_its_argument(options, message):
    X, y = make_table()
    with pytest.raises(InputError, match=message):
        LogisticRegression(**options).fit(pd.DataFrame(X, columns=list("abcd")), y)


def test_a_missing_value_is_named(Model, nonsmooth_algorithm):
    X, y = make_table()
    X[7, 2] = np.nan
    with pytest.raises(InputError, match="NaN in column 2, row 7"):
        Model(l1_ratio=1).fit(X, y)


def test_an_outlier_does_not_end_a_small_lasso_early():
    dense = np.r_[np.diag([-0.56, 0.36, -0.13, 0.01, -0.57]), [[0, 0, 0, 1e8, 0]]]
    y, options = [0, 1, 0, 1, 1, 0], {"alpha": 0.01, "l1_ratio": 1, "fit_intercept": False}
    X = scipy.sparse.csr_array(dense)
    X.resize(6, 30_000)  # Too many elements to be polished.
    model = LogisticRegression(**options).fit(X, y)
    oracle = NonsmoothOracle(dense, y, **options)
    assert oracle.measure_error(model.coef_[:, :5], model.intercept_).excess <= 1e-6


@pytest.mark.parametrize("alpha", [1e-8, 1e-11])
@pytest.mark.parametrize("std", [0, 1])
def test_a_weak_penalty_with_an_unpenalized_column_is_not_separation(alpha, std):
    X, y = np.random.default_rng(0).normal(size=(20, 41)), np.arange(20) % 2
    X[:, -1] *= std
    options = {"alpha": alpha, "penalty_factor": np.r_[np.ones(40), 0]}
    model = LogisticRegression(**options).fit(X, y)
    assert (
        NonsmoothOracle(X, y, **options).measure_error(model.coef_, model.intercept_).excess <= 1e-6
    )


@pytest.mark.parametrize(("seed", "alpha"), [(2, 0.3), (31, 0.1), (225, 0.03), (842, 0.3)])
def test_outliers_do_not_end_a_sparse_lasso_early(seed, alpha):
    (X, y), rng = make_documents(300, 2500, seed=seed), np.random.default_rng(seed)
    X.data[rng.integers(X.nnz, size=3)] *= 10 ** rng.uniform(5, 9)
    default_fit, tight_fit = (
        LogisticRegression(alpha=alpha, l1_ratio=1, tol=tol).fit(X, y) for tol in (1e-6, 1e-10)
    )
    assert default_fit.solution_.objective <= tight_fit.solution_.objective * (1 + 1e-6)
