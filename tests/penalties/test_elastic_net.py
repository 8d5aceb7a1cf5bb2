"""The operations of the L1 term with bounds, against their definitions."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from torchlogit.penalties import BoundedL1

L1_WEIGHT = np.array([1.0, 0.5, 2.0, 0.0, 0.0])
LOWER = np.array([-np.inf, 0.0, -1.0, -1.0, -np.inf])
UPPER = np.array([np.inf, np.inf, 0.3, 1.0, np.inf])
GRID = np.linspace(-8, 8, 16_001)[:, None]


@pytest.fixture(params=[np.array, torch.tensor], ids=["numpy", "torch"])
def convert(request):
    return request.param


@pytest.fixture
def penalty(convert):
    return BoundedL1(convert(L1_WEIGHT), convert(LOWER), convert(UPPER))


def evaluate_columns(values):
    """Return each value's penalty, which is infinite outside the bounds."""
    is_feasible = (values >= LOWER - 1e-12) & (values <= UPPER + 1e-12)
    return np.where(is_feasible, L1_WEIGHT * abs(values), np.inf)


@pytest.mark.parametrize("seed", range(3))
def test_the_proximal_step_minimizes_its_objective(penalty, convert, seed):
    parameters = 2 * np.random.default_rng(seed).normal(size=(1, 5))
    best = (evaluate_columns(GRID) + (GRID - parameters) ** 2 / (2 * 0.7)).argmin(0)
    assert_allclose(penalty.apply_prox(convert(parameters), 0.7)[0], GRID[best, 0], atol=1e-3)


@pytest.mark.parametrize("seed", range(3))
def test_shifting_the_classes_minimizes_the_penalty(penalty, convert, seed):
    parameters = np.random.default_rng(seed).normal(size=(3, 5)).clip(LOWER, UPPER)
    l2_weight, candidates = np.full(5, 0.4), parameters[:, None] + GRID
    totals = (evaluate_columns(candidates) + l2_weight * candidates**2 / 2).sum(0)
    shifted = penalty.shift_classes(convert(parameters), convert(l2_weight))
    assert_allclose(shifted, parameters + GRID[totals.argmin(0), 0], atol=1e-3)


def test_a_kkt_ratio_ignores_a_gradient_that_a_bound_blocks(penalty, convert):
    gradient = convert(np.array([[0.5, 9.0, 1.0, 0.0, 1.0], [-2.0, -0.25, -3.0, 0.0, 0.0]]))
    assert penalty.compute_kkt_ratios(gradient).tolist() == [2, 0.5, 1.5, 0, np.inf]
    assert penalty.compute_dual_norm(gradient) == 2


def test_the_subgradient_is_zero_only_where_a_parameter_is_optimal(penalty, convert):
    parameters = convert(np.array([[0.0, 0.0, 0.3, 0.5, 0.0], [-1.0, 0.0, 0.3, -1.0, 0.0]]))
    gradient = convert(np.array([[0.9, 4.0, -3.0, 0.0, 0.0], [0.5, -2.0, 1.0, -1.0, 7.0]]))
    expected = [[0, 0, 0, 0, 0], [-0.5, -1.5, 3, -1, 7]]
    assert penalty.min_norm_subgradient(parameters, gradient).tolist() == expected


def test_a_small_change_of_a_large_penalty_does_not_cancel(penalty, convert):
    parameters = convert(np.array([[1e20, 1.0, 0.0, 0.0, 0.0]]))
    step = convert(np.array([[0.0, 0.5, 0.0, 0.0, 0.0]]))
    assert penalty.compute_change(parameters, step) == 0.25


def test_scaling_by_zero_keeps_only_the_bounds(penalty, convert):
    assert not penalty.scale(0).sparse_mask.any()
    assert penalty.select_columns(convert(np.array([0, 4]))).scale(0) is None
