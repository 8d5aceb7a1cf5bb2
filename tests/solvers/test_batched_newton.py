"""The batched Newton solver on NumPy arrays. `tests/nn` covers it on tensors."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from torchlogit import LogisticRegression
from torchlogit.losses import create_log_loss
from torchlogit.objective.batch import BatchedRidgeObjective
from torchlogit.solvers import batched_newton


@pytest.mark.parametrize("is_compiled", [True, False])
@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize("shape", [(30, 4), (9, 12)], ids=["tall", "wide"])
def test_minimizers_and_hessian_solutions(monkeypatch, shape, class_count, is_compiled):
    monkeypatch.setattr(batched_newton, "is_compiled", lambda device: is_compiled)
    rng, alphas = np.random.default_rng(0), np.array([0.5, 2.0])
    X, y = rng.normal(size=(2, *shape)), np.tile(np.arange(shape[0]) % class_count, (2, 1))
    problem = BatchedRidgeObjective(create_log_loss(class_count), X, y, np.ones(y.shape), alphas)
    objective = problem.objective

    parameters, is_solved = batched_newton.minimize_batch(objective, 1e-10)
    coefs, is_exact = problem.to_user_units(parameters)
    assert (is_solved & is_exact).all()
    for coef, rows, labels, alpha in zip(coefs, X, y, alphas, strict=True):
        expected = LogisticRegression(alpha=alpha).fit(rows, labels)
        assert_allclose(coef, np.c_[expected.coef_, expected.intercept_], atol=1e-7)

    multiply = objective.create_hessian_product(objective.evaluate(parameters).cached_logits)
    solutions, is_solved = batched_newton.solve_batch_hessians(
        objective, parameters, multiply(parameters), 1e-9
    )
    assert is_solved.all()
    assert_allclose(solutions, parameters, atol=1e-6)
