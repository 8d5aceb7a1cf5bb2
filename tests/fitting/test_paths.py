"""Regularization paths, through `torchlogit.path`."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from matplotlib.figure import Figure
from nonsmooth_oracle import NonsmoothOracle
from numpy.testing import assert_allclose, assert_array_equal
from problems import draw_penalty_options, make_documents, make_table
from scipy.special import expit, softmax
from sklearn import linear_model
from sklearn.metrics import log_loss

from torchlogit import InputError, LogisticRegression, SeparationWarning, path
from torchlogit.backends.cpu import split_tasks, thread_pool
from torchlogit.objective import InMemoryRowSums
from torchlogit.solvers.paths import path_solver
from torchlogit.solvers.paths.shared_preconditioner import SharedPreconditioners


def compute_max_kkt_violation(fits, X, y, **options):
    points = zip(fits.alphas, fits.coefs, fits.intercepts, strict=True)
    return max(
        NonsmoothOracle(X, y, alpha, **options).compute_kkt_violation(*fit)
        for alpha, *fit in points
    )


def assert_equals_single_fits(fits, X, y, stride, **options):
    for alpha, solution in list(zip(fits.alphas, fits.solutions, strict=True))[::stride]:
        single = LogisticRegression(alpha=alpha, tol=1e-9, **options).fit(X, y).solution_
        assert solution.converged
        assert solution.objective == pytest.approx(single.objective, rel=1e-6)


@pytest.mark.parametrize("as_large", [False, True])
@pytest.mark.parametrize("seed", range(12))
def test_every_point_is_optimal_for_any_mix_of_options(Model, request, seed, as_large):
    if as_large:
        request.getfixturevalue("without_small_solver")
    rng, classes = np.random.default_rng(seed), 2 + (seed % 3 == 0)
    X, y = make_table(150, 6, classes, seed)
    options = draw_penalty_options(seed, 6) | {"fit_intercept": seed % 5 != 1}
    if seed % 2:
        options["sample_weight"] = rng.integers(4, size=150)
    if seed % 4 > 1:
        options["offset"] = rng.normal(size=150 if classes == 2 else (150, 3))
    X = scipy.sparse.csr_array(X.clip(0)) if seed % 4 == 1 else X
    fits = path(X, y, alphas=20, device=Model().device, **options)
    assert compute_max_kkt_violation(fits, X, y, **options) < 1e-8


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"l1_ratio": 0.3},
        {"penalty_factor": [0, 2, 1, 0.5]},
        {"bounds": (None, 0)},
        {"fit_intercept": False},
    ],
)
def test_the_grid_starts_where_the_first_column_enters(classes, options):
    X, y = make_table(classes=classes, seed=3)
    fits, options = path(X + 2, y, **options), {"l1_ratio": 1} | options
    is_penalized = np.broadcast_to(options.get("penalty_factor", 1), 4) > 0
    below = LogisticRegression(alpha=fits.alphas[0] * (1 - 1e-6), **options).fit(X + 2, y)
    assert not fits.coefs[0][:, is_penalized].any()
    assert below.coef_[:, is_penalized].any()
    assert_allclose(fits.alphas, fits.alphas[0] * np.logspace(0, -3, 100))


def test_results_follow_the_order_of_alphas():
    X, y = make_table()
    alphas = [1, 30, 0, 30, 5]
    fits = path(X, y, alphas=alphas)
    assert_array_equal(fits.alphas, alphas)
    for alpha, coef, intercept in zip(alphas, fits.coefs, fits.intercepts, strict=True):
        single = LogisticRegression(alpha=alpha, l1_ratio=1).fit(X, y)
        assert_allclose(np.c_[coef, intercept], np.c_[single.coef_, single.intercept_], atol=1e-8)


def test_rows_of_zero_weight_do_not_change_the_default_alphas():
    X, y = make_table(60, 30)
    actual = path(X, y, alphas=5, l1_ratio=1, sample_weight=np.arange(60) < 20)
    assert_allclose(actual.alphas, path(X[:20], y[:20], alphas=5, l1_ratio=1).alphas)


@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_a_tall_path_is_within_the_standard_error_guarantee(Model, l1_ratio):
    X, y = make_table(30_000, 30)
    X[:, 0], X[:, 1] = np.arange(len(y)) < 12, np.exp(X[:, 1])
    fits = path(X, y, alphas=40, l1_ratio=l1_ratio, min_ratio=1e-5, device=Model().device)
    assert sum(solution.method == "shared-newton" for solution in fits.solutions) > 30
    assert fits.coefs[0].any() == (l1_ratio == 0)
    design = np.c_[X, np.ones(len(y))]
    for i in range(0, 40, 3):
        exact = LogisticRegression(alpha=fits.alphas[i], l1_ratio=l1_ratio, tol=1e-12).fit(X, y)
        error = np.c_[fits.coefs[i] - exact.coef_, fits.intercepts[i] - exact.intercept_][0]
        assert exact.predict_proba(X).prod(axis=1) @ (design @ error) ** 2 < 0.01**2


@pytest.mark.parametrize("has_duplicates", [False, True])
def test_screening_misses_no_column(Model, has_duplicates):
    """Two columns matter only together, so neither shows in the first gradient."""
    X, y = make_table(100, 900, seed=1)
    X[:, 1] = X[:, 0] + 0.3 * y
    X = np.c_[X[:, :450], X[:, :450]] if has_duplicates else X
    fits = path(X, y, alphas=40, device=Model().device)
    assert fits.coefs[-1].any()
    assert compute_max_kkt_violation(fits, X, y, l1_ratio=1) < 1e-8


@pytest.mark.parametrize("alpha_count", [4, 25])
def test_screening_misses_no_column_of_any_class(alpha_count):
    X, y = make_table(60, 1500, classes=3)
    fits = path(X, y, alphas=alpha_count)
    assert compute_max_kkt_violation(fits, X, y, l1_ratio=1) < 1e-8


@pytest.mark.parametrize(("classes", "l1_ratio"), [(2, 1), (2, 0.5), (2, 0), (3, 1)])
def test_a_path_on_sparse_text_equals_single_fits(classes, l1_ratio):
    X, y = make_documents(2000, 5000, classes)
    fits = path(X, y, alphas=np.geomspace(10, 0.05, 10), l1_ratio=l1_ratio)
    assert_equals_single_fits(fits, X, y, stride=3, l1_ratio=l1_ratio)


def test_separation_at_no_penalty_warns_once():
    X, _ = make_table()
    with pytest.warns(SeparationWarning) as records:
        fits = path(X, X[:, 0] > 0, alphas=[1, 0.1, 0])
    assert len(records) == 1
    assert records[0].filename == __file__
    assert [solution.converged for solution in fits.solutions] == [True, True, False]


def test_the_plot_names_columns_in_the_order_that_they_enter():
    X, y = make_table()
    names = np.array(["age", "$cost$", "_hidden", "term"])
    fits = path(pd.DataFrame(X, columns=names), y)
    ax = fits.plot(Figure().subplots())
    order = np.lexsort([-abs(fits.coefs[-1, 0]), (fits.coefs[:, 0] != 0).argmax(axis=0)])
    assert [text.get_text() for text in ax.get_legend().get_texts()] == names[order].tolist()
    assert_array_equal(ax.lines[-1].get_xydata(), np.c_[fits.alphas, fits.coefs[:, 0, order[-1]]])


def test_the_plot_takes_a_class():
    X, y = make_table(classes=3)
    fits = path(X, np.array(["a", "b", "c"])[y], alphas=[5, 1, 0])
    assert fits.plot(Figure().subplots(), label="b").get_ylabel() == "coefficient for class b"
    with pytest.raises(InputError, match="label must be one of"):
        fits.plot(label="z")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"alphas": 0}, "alphas must give from 1 to 10,000"),
        ({"alphas": 10**9}, "alphas must give from 1 to 10,000"),
        ({"alphas": [1, -1]}, "alphas must be finite and not negative, but it holds -1"),
        ({"alphas": [np.inf]}, "alphas must be finite"),
        ({"min_ratio": 0}, "min_ratio must be above 0"),
        ({"penalty_factor": 0}, "penalty_factor is 0 for every column"),
        ({"bounds": (0, 0)}, "No penalized column enters"),
    ],
)
def test_invalid_path_arguments_raise(options, message):
    with pytest.raises(InputError, match=message):
        path(*make_table(), **options)


def test_a_missing_value_is_located():
    X, y = make_table()
    X[7, 2] = np.nan
    with pytest.raises(InputError, match="NaN in column 2, row 7"):
        path(X, y)


@pytest.mark.parametrize("classes", [2, 3])
def test_a_wide_ridge_path_meets_the_optimality_conditions(classes):
    X, y = make_table(60, 5000, classes)
    weights, alphas = np.arange(60) % 3, [1e4, 10, 1e-2]
    fits = path(X, y, alphas=alphas, l1_ratio=0, sample_weight=weights)
    for alpha, coef, intercept in zip(alphas, fits.coefs, fits.intercepts, strict=True):
        logits = X @ coef.T + intercept
        probabilities = expit(logits) if classes == 2 else softmax(logits, 1)
        residuals = (probabilities - np.eye(classes)[y][:, -len(coef) :]) * weights[:, None]
        assert_allclose(residuals.T @ X, -alpha * coef, atol=3e-3 * alpha * abs(coef).max())


@pytest.mark.parametrize(
    "options",
    [{}, {"fit_intercept": False}, {"sample_weight": np.arange(3000) % 3 + 1}],
    ids=["default", "no intercept", "weights"],
)
def test_a_multinomial_ridge_path_shares_preconditioners(Model, monkeypatch, options):
    """Pairs of classes overlap, which the shared class matrix models and a single fit's cannot."""
    rng = np.random.default_rng(0)
    y = rng.integers(12, size=3000)
    centers = rng.normal(size=(6, 100)).repeat(2, 0) / 3 + rng.normal(size=(12, 100)) / 10
    X = (centers[y] + rng.normal(size=(3000, 100))) * np.geomspace(1, 0.05, 100)
    options = options | {"alphas": np.geomspace(300, 1, 15), "l1_ratio": 0}
    gram_calls, compute_gram = [], InMemoryRowSums.compute_pooled_gram

    def count_gram(*arguments):
        gram_calls.append(arguments)
        return compute_gram(*arguments)

    monkeypatch.setattr(InMemoryRowSums, "compute_pooled_gram", count_gram)
    fits = path(X, y, device=Model().device, **options)
    shared_gram_count = len(gram_calls)
    fit_intercept, weights = options.get("fit_intercept", True), options.get("sample_weight")
    for alpha, solution in list(zip(fits.alphas, fits.solutions, strict=True))[::7]:
        reference = linear_model.LogisticRegression(
            alpha=alpha, solver="newton-cg", tol=1e-9, fit_intercept=fit_intercept
        ).fit(X, y, weights)
        loss = log_loss(y, reference.predict_proba(X), normalize=False, sample_weight=weights)
        assert solution.converged
        assert solution.objective == pytest.approx(
            loss + alpha / 2 * (reference.coef_**2).sum(), rel=1e-6
        )

    monkeypatch.setattr(SharedPreconditioners, "update", lambda *arguments: None)
    unshared = path(X, y, device=Model().device, **options)
    steps, unshared_steps = (sum(x.iterations for x in f.solutions) for f in (fits, unshared))
    assert 1.5 * shared_gram_count < len(gram_calls) - shared_gram_count
    # Without an intercept, only a single fit's preconditioner models each class's column means.
    assert steps < unshared_steps * (1 if fit_intercept else 1.25)


@pytest.mark.parametrize("class_count", [2, 3])
def test_a_sparse_lasso_path_in_concurrent_segments_is_optimal(monkeypatch, class_count):
    rng = np.random.default_rng(0)
    X = scipy.sparse.random_array((1200, 4000), density=0.005, format="csr", rng=rng)
    y = (X @ rng.normal(size=(4000, class_count)) + rng.gumbel(size=(1200, class_count))).argmax(1)
    segment_counts = []

    def record_segments(*arguments):
        segment_counts.append(len(parts := split_tasks(*arguments)))
        return parts

    monkeypatch.setattr(path_solver, "split_tasks", record_segments)
    monkeypatch.setattr(thread_pool, "_get_torch_thread_count", lambda: 2)
    fits = path(X, y, alphas=50, min_ratio=0.01)
    assert segment_counts == [2]
    for index in range(30, 50, 3):
        exact = LogisticRegression(alpha=fits.alphas[index], l1_ratio=1, tol=1e-10).fit(X, y)
        assert fits.solutions[index].objective == pytest.approx(exact.solution_.objective, rel=1e-6)
