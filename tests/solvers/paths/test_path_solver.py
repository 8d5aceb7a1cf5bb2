"""Warm starts along a path, and the record of each point."""

import numpy as np
import pytest
from problems import make_table

from torchlogit import path
from torchlogit.solvers.paths.path_solver import compute_extrapolation_factor

ALPHA_RATIOS = [1.0, 0.5, 0.25]


@pytest.mark.parametrize("trajectory", [lambda alpha: 3 - alpha, np.log], ids=["linear", "log"])
def test_extrapolation_is_exact_for_geometric_moves(trajectory):
    minimizers = [np.array([[trajectory(alpha), 1.0]]) for alpha in ALPHA_RATIOS]
    factor = compute_extrapolation_factor(minimizers, ALPHA_RATIOS, 0.03)
    prediction = minimizers[-1] + factor * (minimizers[-1] - minimizers[-2])
    assert prediction[0] == pytest.approx([trajectory(0.03), 1.0])


def test_there_is_no_extrapolation_from_one_point_or_to_alpha_zero():
    minimizers = [np.array([[alpha]]) for alpha in ALPHA_RATIOS]
    assert compute_extrapolation_factor(minimizers[:1], ALPHA_RATIOS[:1], 0.5) == 0
    assert compute_extrapolation_factor(minimizers, ALPHA_RATIOS, 0.0) == 0


@pytest.mark.parametrize("shape", [(200, 4), (20_000, 30), (100, 900)], ids=str)
def test_every_point_records_its_stages(shape):
    for solution in path(*make_table(*shape), alphas=20).solutions:
        assert solution.stages[-1].outcome == "finished"
        assert sum(stage.iterations for stage in solution.stages) == solution.iterations


def test_a_low_max_iter_does_not_change_the_algorithm():
    X, y = make_table(20_000, 30)
    expected, actual = path(X, y, alphas=30), path(X, y, alphas=30, max_iter=9)
    assert "shared-newton" in {solution.method for solution in actual.solutions}
    assert actual.solutions == expected.solutions
