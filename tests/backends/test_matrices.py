"""The compiled CPU matrices give the same sums as the torch backend's reference formulas."""

import math

import numba
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from torchlogit.backends import as_matrix, dispatch, resolve_device
from torchlogit.backends.cpu import base, dense, thread_pool
from torchlogit.backends.cpu.kernels.elementary import exp_negative, log1p
from torchlogit.common.arrays import to_device, to_numpy
from torchlogit.losses import OrdinalLoss, create_log_loss
from torchlogit.objective.rows import RawBatch, compute_partial_hessian

CONTAINERS = {
    "row-major": np.array,
    "column-major": np.asfortranarray,
    "reversed": lambda X: X[::-1, ::-1].copy()[::-1, ::-1],
    "float32": lambda X: np.asfortranarray(X, np.float32),
    "list": lambda X: [column.copy() for column in X.T],
    "csr": scipy.sparse.csr_array,
}
LOSSES = [create_log_loss(class_count) for class_count in (2, 3, 4, 9)] + [OrdinalLoss(5)]


def create_values(row_count, feature_count):
    return np.random.default_rng(1).normal(size=(row_count, feature_count)).clip(-0.3) + 0.3


def create_row_sums(X, loss, has_intercept, is_weighted, use_numpy=False):
    """Return the raw matrix, its row sums, and random parameters and a direction for them."""
    rng, device = np.random.default_rng(0), resolve_device(None)
    matrix = as_matrix(X, device, use_numpy=use_numpy)
    row_count, weights, offsets = matrix.row_count, None, None
    labels = to_device(rng.integers(loss.class_count, size=row_count, dtype=np.int32), device)
    if is_weighted:
        weights = to_device(rng.random(row_count) * (np.arange(row_count) % 23 != 9), device)
        offsets = to_device(rng.normal(size=(loss.output_count, row_count)), device)
    batch, _ = RawBatch(matrix, labels, weights, offsets).drop_zero_weight_rows()
    scaling = batch.matrix.estimate_scaling(batch.select_typical_rows(), has_intercept, 0.3)
    sums = batch.standardize(loss, 0.1, scaling)
    parameters, direction = rng.normal(size=(2, loss.output_count, sums.shape.column_count)) / 4
    parameters[:, 2 : matrix.feature_count : 3] = 0
    extra_columns = slice(matrix.feature_count, matrix.feature_count + loss.extra_count)
    parameters[:, extra_columns] = abs(parameters[:, extra_columns])
    return matrix, sums, to_device(parameters, device), to_device(direction, device)


def compute_all_sums(X, loss, precision, is_weighted, use_numpy=False):
    matrix, sums, parameters, direction = create_row_sums(
        X, loss, not is_weighted, is_weighted, use_numpy
    )
    gradient, *scalars = sums.evaluate(parameters, precision)
    return {
        "gradient": gradient,
        "scalars": np.array(scalars),
        "product": sums.hessian_vector_product(direction, precision),
        "hessian": sums.compute_hessian(precision),
        "curvature sums": sums.compute_curvature_sums(precision),
        "curvature totals": sums.compute_curvature_totals(),
        "pooled gram": sums.compute_pooled_gram(precision),
        "pooled diagonal": sums.compute_pooled_diagonal(),
        "matmul": matrix.matmul(parameters[:, : matrix.feature_count]),
    }


def assert_sums_equal(actual, expected, precision):
    for name, reference in expected.items():
        # Curvature comes from logits that are cached in float32.
        is_exact = name in ("gradient", "matmul") and precision == "float64"
        tolerance = (1e-12 if is_exact else 2e-5) * float(abs(reference).max())
        assert_allclose(to_numpy(actual[name]), to_numpy(reference), 0, tolerance, err_msg=name)


@pytest.mark.parametrize("precision", ["float64", "float32"])
@pytest.mark.parametrize("container", CONTAINERS)
@given(st.integers(20, 400), st.integers(1, 90), st.sampled_from(LOSSES), *[st.booleans()] * 2)
def test_kernels_equal_the_torch_backend(
    container, precision, row_count, feature_count, loss, is_weighted, uses_panels
):
    X = CONTAINERS[container](create_values(row_count, feature_count))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(thread_pool, "_MIN_THREAD_NANOSECONDS", 1)
        patch.setattr(thread_pool, "_MAX_RANGE_NANOSECONDS", 2000)
        patch.setattr(dense, "prefers_panels", lambda *_: uses_panels)
        compiled = compute_all_sums(X, loss, precision, is_weighted)
        patch.setattr(dispatch, "COMPILED_DEVICES", set())
        assert_sums_equal(compiled, compute_all_sums(X, loss, precision, is_weighted), precision)


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("loss", LOSSES)
def test_numpy_matrix_equals_the_torch_backend(monkeypatch, loss, container, is_weighted):
    X = CONTAINERS[container](create_values(300, 11))
    actual = compute_all_sums(X, loss, "float64", is_weighted, use_numpy=True)
    monkeypatch.setattr(dispatch, "COMPILED_DEVICES", set())
    dense_values = X.toarray() if container == "csr" else X  # A sparse matrix has another scaling.
    assert_sums_equal(
        actual, compute_all_sums(dense_values, loss, "float64", is_weighted), "float64"
    )


def test_numpy_matrix_locates_the_first_invalid_value():
    X = create_values(9, 4)
    assert as_matrix(X, resolve_device(None), use_numpy=True).find_invalid_value(10) is None
    X[3, 2], X[5, 0] = -11, np.nan
    matrix = as_matrix(X, resolve_device(None), use_numpy=True)
    assert matrix.find_invalid_value(10) == (3, 2, -11)
    assert matrix.find_invalid_value(20)[:2] == (5, 0)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("container", ["row-major", "csr"])
def test_loss_without_a_kernel_uses_its_reference_formula(monkeypatch, container, loss):
    X = CONTAINERS[container](create_values(300, 11))
    expected = compute_all_sums(X, loss, "float64", is_weighted=True)
    monkeypatch.delitem(base._LOSS_KERNELS, loss.name)
    assert_sums_equal(compute_all_sums(X, loss, "float64", is_weighted=True), expected, "float64")
    _, sums, *_ = create_row_sums(X, loss, has_intercept=True, is_weighted=False)
    with pytest.raises(ValueError, match=f"The {loss.name} loss has no CPU kernel"):
        sums.create_kernel(0)


@pytest.mark.parametrize("container", ["row-major", "csr"])
def test_partial_hessian_equals_part_of_the_hessian(container):
    X = CONTAINERS[container](create_values(300, 7))
    _, sums, parameters, _ = create_row_sums(X, create_log_loss(4), True, is_weighted=True)
    sums.evaluate(parameters, "float64")
    mask = np.random.default_rng(2).random((4, 8)) < 0.5
    mask[:, -1], mask[0], mask[:, 3] = True, False, False  # The Hessian omits the first class.
    free = mask[1:].ravel()
    expected = to_numpy(sums.compute_hessian("float64"))[free][:, free]
    assert_allclose(compute_partial_hessian(sums, mask), expected, atol=1e-10)


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.uint16, np.int64])
@pytest.mark.parametrize("container", [np.array, np.asfortranarray, scipy.sparse.csr_array])
def test_integers_are_read_in_place(monkeypatch, dtype, container):
    monkeypatch.setattr(dispatch, "_MIN_INTEGER_KERNEL_ELEMENTS", 0)
    X = np.random.default_rng(0).integers(-3, 4, (50, 19)).astype(dtype)
    coef = np.random.default_rng(1).normal(size=(3, 19))
    product = as_matrix(container(X), resolve_device(None)).matmul(coef)
    assert_allclose(product, X @ coef.T, rtol=1e-12)


def test_exp_and_log1p_are_accurate_to_rounding():
    compute_both = numba.njit(lambda x: (exp_negative(-x), log1p(x)))
    for x in np.geomspace(1e-20, 199, 2000):
        assert compute_both(x) == pytest.approx((math.exp(-x), math.log1p(x)), rel=1e-15, abs=0)


@pytest.mark.parametrize("precision", ["float32", "float64"])
@pytest.mark.parametrize("min_weight", [0, -1])
def test_wide_gram_equals_the_matrix_product(precision, min_weight):
    rng = np.random.default_rng(0)
    X, rows = rng.normal(size=(900, 1250)), np.flatnonzero(rng.random(900) < 0.8)
    weights = rng.uniform(min_weight, 1, (1, len(rows)))
    matrix = dense.NumbaDense(X).select_rows(rows)
    [gram] = matrix.compute_grams(lambda span: weights[:, span], 1, precision)
    tolerance = 1e-3 if precision == "float32" else 1e-11
    assert_allclose(gram, X[rows].T * weights @ X[rows], atol=tolerance)
