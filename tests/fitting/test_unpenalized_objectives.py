"""The dense objectives of unpenalized fits, their constrained minima, and their inverses."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from problems import make_table
from scipy.optimize import approx_fprime

from torchlogit.backends import fit_context
from torchlogit.data import build_dataset
from torchlogit.fitting.unpenalized import (
    UnpenalizedProblem,
    compute_pseudoinverse,
    invert_positive_definite,
    minimize_objective,
)


@pytest.fixture(autouse=True)
def enter_fit_context():
    with fit_context():
        yield


@pytest.mark.parametrize("size", [5, 120])  # The kernel, and LAPACK.
def test_inverse_and_log_determinant_match_numpy(size):
    X = np.random.default_rng(0).normal(size=(3 * size, size))
    matrices = np.array([gram := X.T @ X, -gram])
    log_determinants = invert_positive_definite(matrices)
    assert_allclose(matrices[0], np.linalg.inv(gram), atol=1e-12)
    assert_allclose(log_determinants, [np.linalg.slogdet(gram)[1], np.nan])


def test_pseudoinverse_is_zero_without_curvature():
    assert_allclose(compute_pseudoinverse(np.diag([4.0, 0.0])), np.diag([0.25, 0.0]))


@pytest.mark.parametrize("firth", [False, True])
@pytest.mark.parametrize("class_count", [2, 3])
def test_gradient_matches_finite_differences(firth, class_count):
    dataset = build_dataset(*make_table(50, 2, class_count))
    objective = UnpenalizedProblem(dataset, True, firth=firth).objective
    parameters = np.random.default_rng(0).normal(size=3 * (class_count - 1))
    expected = approx_fprime(parameters, lambda x: objective.evaluate(x[None]).values[0])
    assert_allclose(objective.evaluate(parameters[None]).gradients[0], expected, atol=1e-4)


@pytest.mark.parametrize("firth", [False, True])
@pytest.mark.parametrize("dimension", [0, 2])
def test_constrained_minimum_is_stationary_within_its_subspace(firth, dimension):
    objective = UnpenalizedProblem(build_dataset(*make_table(50, 3)), True, firth=firth).objective
    rng = np.random.default_rng(0)
    start, directions = rng.normal(size=4), np.linalg.qr(rng.normal(size=(4, 4))).Q
    result = minimize_objective(objective, start, basis := directions[:, :dimension])
    [value], [gradient], _ = objective.evaluate(result.parameters[None])
    assert result.converged
    assert result.value == pytest.approx(value)
    assert_allclose(gradient @ basis, 0, atol=1e-5)
    assert_allclose((result.parameters - start) @ directions[:, dimension:], 0, atol=1e-12)
