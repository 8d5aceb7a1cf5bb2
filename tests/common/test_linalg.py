"""The dense linear algebra gives the same results on NumPy arrays and on tensors."""

import numpy as np
import pytest
import torch

from torchlogit.common.linalg import (
    add_scaled,
    cholesky,
    cholesky_solve,
    dot,
    eigh,
    solve_triangular,
)


@pytest.fixture(params=[np.array, torch.tensor], ids=["numpy", "torch"])
def convert(request):
    return request.param


def make_positive_definite(*batch_shape):
    roots = np.random.default_rng(0).normal(size=(*batch_shape, 9, 5))
    return roots.mT @ roots


@pytest.mark.parametrize("batch_shape", [(), (3,)])
def test_cholesky_solve_inverts_the_matrix(convert, batch_shape):
    matrix, columns = make_positive_definite(*batch_shape), np.arange(10.0).reshape(5, 2)
    factor, failed = cholesky(convert(matrix))
    assert not failed.any()
    np.testing.assert_allclose(factor, np.linalg.cholesky(matrix), atol=1e-12)
    solution = cholesky_solve(factor, convert(columns))
    np.testing.assert_allclose(solution, np.linalg.solve(matrix, columns))


@pytest.mark.parametrize("value", [-1, np.nan])
def test_cholesky_marks_only_the_invalid_matrix(convert, value):
    matrices = make_positive_definite(3)
    matrices[1, 2, 2] = value
    assert cholesky(convert(matrices))[1].tolist() == [False, True, False]


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("lower", [True, False])
@pytest.mark.parametrize("transpose", [True, False])
def test_solve_triangular_reads_either_memory_order(convert, order, lower, transpose):
    factor = np.asarray((np.tril if lower else np.triu)(make_positive_definite()), order=order)
    solution = solve_triangular(
        convert(factor), convert(np.eye(5)), lower=lower, transpose=transpose
    )
    expected = np.linalg.inv(factor.T if transpose else factor)
    np.testing.assert_allclose(solution, expected, atol=1e-12)


def test_a_singular_factor_gives_no_finite_solution(convert):
    solution = solve_triangular(convert(np.diag([1.0, 0.0])), convert(np.ones((2, 1))))
    assert not np.isfinite(np.asarray(solution)).all()


@pytest.mark.parametrize("length", [3, 10_000])
@pytest.mark.parametrize("stride", [1, 2])
def test_add_scaled_updates_its_target_in_place(convert, length, stride):
    target = convert(np.ones((2, length * stride)))[:, ::stride]
    values = convert(np.full((2, length), 3.0))
    add_scaled(target, values, -2)
    assert dot(target, values) == -15 * 2 * length


def test_eigh_reconstructs_the_matrix(convert):
    eigenvalues, eigenvectors = eigh(convert(matrix := make_positive_definite()))
    np.testing.assert_allclose((eigenvectors * eigenvalues) @ eigenvectors.T, matrix)
