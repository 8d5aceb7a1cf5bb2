"""The solvers accept a penalty that is not separable, through the protocols alone."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
from host_problems import build_host_problem
from numpy.testing import assert_allclose
from problems import draw_labels
from scipy.special import expit

from torchlogit.backends import fit_context
from torchlogit.solvers import CostModel, solve, solver_config

GROUP_SIZE, GROUP_COUNT, ALPHA = 3, 20, 25.0


@dataclass(frozen=True)
class GroupLasso:
    """weight * sum(norm(parameters of a group)), in standardized parameters, for one output.

    It implements both protocols, as far as one fit uses them. The intercept has group -1.
    """

    weight: float
    groups: np.ndarray

    is_separable = is_bounded = is_isotropic = False
    min_l2_weight = 0.0

    @property
    def sparse_mask(self):
        return self.groups >= 0

    penalized_mask = sparse_mask

    @property
    def smooth_mask(self):
        return self.groups < 0

    def standardize(self, template, *_):
        return np.zeros_like(template), self

    def compute_norms(self, values):
        """Return the norm of each column's group."""
        return np.sqrt((self.groups[:, None] == self.groups) @ values[0] ** 2)

    def evaluate(self, parameters):
        return self.weight * self.compute_norms(parameters)[self.sparse_mask].sum() / GROUP_SIZE

    def apply_prox(self, parameters, step_size):
        shrinkage = step_size * self.weight / self.compute_norms(parameters)
        return parameters * np.where(self.sparse_mask, (1 - shrinkage).clip(0), 1)

    def project(self, parameters):
        return parameters

    def compute_kkt_ratios(self, gradient):
        return self.compute_norms(gradient) / self.weight

    def compute_dual_norm(self, gradient):
        return self.compute_kkt_ratios(gradient)[self.sparse_mask].max()

    def expand_to_blocks(self, mask):
        return np.isin(self.groups, self.groups[mask])

    def select_columns(self, indices):
        return replace(self, groups=self.groups[indices])


@pytest.mark.parametrize(
    ("cost_model", "expected_stage"),
    [
        (CostModel(), "proximal-gradient"),
        (
            CostModel(
                max_hessian_owlqn_steps=0, min_rows_for_full_working_set=0, dense_working_set_size=2
            ),
            "working-set",
        ),
    ],
)
def test_a_group_lasso_meets_its_kkt_conditions(cost_model, expected_stage):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, GROUP_SIZE * GROUP_COUNT))
    y = draw_labels(rng, X[:, :6] @ rng.normal(size=(6, 2)))
    penalty = GroupLasso(ALPHA, np.r_[np.arange(GROUP_COUNT).repeat(GROUP_SIZE), -1])
    with fit_context(), solver_config(cost_model=cost_model):
        problem = build_host_problem(X, y, penalty)
        result = solve(problem)
    assert result.solution.converged
    assert [stage.name for stage in result.solution.stages] == [expected_stage]

    design = np.c_[(X - problem.scaling.center) / problem.scaling.scale, np.ones(len(X))]
    parameters = result.parameters[0]
    gradient = (expit(design @ parameters) - y) @ design
    coef, coef_gradient = (x[:-1].reshape(GROUP_COUNT, GROUP_SIZE) for x in (parameters, gradient))
    norms = np.linalg.norm(coef, axis=1)
    is_active = norms > 0
    assert 0 < is_active.sum() < GROUP_COUNT / 2
    expected = -ALPHA * coef[is_active] / norms[is_active, None]
    assert_allclose(coef_gradient[is_active], expected, atol=1e-2)
    assert np.linalg.norm(coef_gradient[~is_active], axis=1).max() <= ALPHA
    assert gradient[-1] == pytest.approx(0, abs=1e-2)
