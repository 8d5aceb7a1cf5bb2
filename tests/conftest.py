import math
from dataclasses import replace
from functools import partial

import pytest
from hypothesis import HealthCheck, settings
from markers import needs_cuda

from torchlogit import LogisticRegression
from torchlogit.backends import dispatch
from torchlogit.solvers import CostModel, solver_config

settings.register_profile(
    "quick",
    max_examples=20,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("quick")

# Under each cost model, the planner gives small problems the plan of some kind of large problem.
# tests/solvers/test_stages.py checks which stages then run.
GENERAL = CostModel(max_small_step_time=0)
LOW_PRECISION = replace(GENERAL, gradient_precision="float32", hessian_precision="float32")
FIRST_ORDER = replace(LOW_PRECISION, max_hessian_passes=0)
SMOOTH_COST_MODELS = {
    "newton": GENERAL,
    "l-bfgs": FIRST_ORDER,
    "conjugate-gradient": replace(FIRST_ORDER, always_factorized_size=0, max_factor_size=0),
}
WORKING_SETS = replace(
    LOW_PRECISION,
    max_hessian_owlqn_steps=0,
    dense_working_set_size=2,
    sparse_working_set_size=2,
    min_rows_for_full_working_set=0,
    max_sparse_coordinate_values=0,
    max_dense_coordinate_elements=0,
)
COORDINATES = replace(
    WORKING_SETS,
    max_sparse_coordinate_values=math.inf,
    max_dense_coordinate_elements=math.inf,
    max_coordinate_rows_per_column=math.inf,
)
NONSMOOTH_COST_MODELS = {
    "proximal-newton": replace(
        LOW_PRECISION, max_sparse_coordinate_values=0, max_dense_coordinate_elements=0
    ),
    "working-set": WORKING_SETS,
    "orthant-l-bfgs": replace(WORKING_SETS, max_proximal_factor_size=0),
    "coordinates": replace(COORDINATES, partial_hessian_overhead=1e30),
    "support": replace(COORDINATES, coordinate_budget_hessians=1e-30),
}


@pytest.fixture(params=["compiled", "portable", pytest.param("cuda", marks=needs_cuda)])
def Model(request, monkeypatch):
    """The estimator on each backend. "portable" is the PyTorch backend on the CPU."""
    if request.param == "portable":
        monkeypatch.setattr(dispatch, "COMPILED_DEVICES", set())
    return partial(LogisticRegression, device="cuda" if request.param == "cuda" else None)


@pytest.fixture
def without_small_solver():
    """Plan only the general solvers, however small the problem."""
    with solver_config(cost_model=GENERAL):
        yield


@pytest.fixture(params=SMOOTH_COST_MODELS)
def algorithm(request):
    """Solve small problems with a smooth penalty by each algorithm for large ones."""
    cost_model, is_newton = SMOOTH_COST_MODELS[request.param], request.param == "newton"
    with solver_config(cost_model=cost_model, polish_small_problems=is_newton):
        yield request.param


@pytest.fixture(params=NONSMOOTH_COST_MODELS)
def nonsmooth_algorithm(request):
    """The same for an L1 penalty or bounds."""
    cost_model = NONSMOOTH_COST_MODELS[request.param]
    with solver_config(cost_model=cost_model, polish_small_problems=False):
        yield request.param
