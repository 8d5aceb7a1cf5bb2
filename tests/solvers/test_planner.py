"""The planner is a pure function of the shape, the capabilities, the costs and the tolerance."""

import math
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torchlogit.losses import LossCapability, create_log_loss
from torchlogit.objective import ProblemShape
from torchlogit.solvers import Capabilities, CostModel, StageRole, Tolerance, plan_solver_stages
from torchlogit.solvers.planner import plan_subsample_stages, plan_working_set_stages
from torchlogit.solvers.tolerance import MAX_GUARANTEED_PARAMETERS

COST_MODEL = CostModel()
TOLERANCE = Tolerance(relative=1.5e-6, absolute=math.inf, polish=False)
SPECIALIZED_ALGORITHMS = {"small-newton", "dual-cd", "row-space", "coordinate-descent"}
L1 = {"is_nonsmooth": True, "is_isotropic": False}


def describe_problem(rows, features, classes=2, row_length=None, is_streamed=False, **changes):
    """Return the shape and capabilities of a log loss problem. `row_length` makes it sparse."""
    loss, is_sparse = create_log_loss(classes), row_length is not None
    layout = loss.create_layout(features, has_intercept=True)
    shape = ProblemShape(rows, row_length or features, layout, is_streamed)
    specialized = LossCapability.NONE if is_streamed else loss.capabilities
    capabilities = Capabilities(specialized, is_csr=is_sparse, is_scaled=not is_sparse)
    return shape, replace(capabilities, **changes)


def plan_names(problem, cost_model=COST_MODEL, tolerance=TOLERANCE, **options):
    plan = plan_solver_stages(*problem, cost_model, tolerance, **options)
    return " ".join(stage.algorithm for stage in plan)


@pytest.mark.parametrize(
    ("problem", "expected"),
    [
        (describe_problem(200, 4), "small-newton newton-cholesky"),
        (describe_problem(1_000_000, 50), "subsample newton-cholesky"),
        (describe_problem(5_000, 20, is_streamed=True), "subsample newton-cholesky"),
        (describe_problem(5_000, 600, 3), "l-bfgs newton-cholesky"),
        (describe_problem(50_000, 2_000, 10), "l-bfgs newton-cg"),
        (describe_problem(200, 20_000), "row-space l-bfgs newton-cg"),
        (describe_problem(20_000, 50_000, row_length=100), "dual-cd l-bfgs newton-cg"),
        (describe_problem(20_000, 50_000, 20, row_length=100), "l-bfgs newton-cg"),
        (describe_problem(200, 4, **L1), "small-newton proximal-newton"),
        (describe_problem(1_000_000, 50, **L1), "subsample proximal-newton"),
        (describe_problem(1_000, 2_000, **L1), "coordinate-descent working-set"),
        (describe_problem(1_000, 2_000, **L1, is_bounded=True), "working-set"),
        (
            describe_problem(1_000, 2_000, **L1, is_relaxable=True, is_bounded=True),
            "relaxation working-set",
        ),
        (
            describe_problem(3_000, 200, 10, **L1, is_mostly_smooth=True),
            "orthant-l-bfgs proximal-newton",
        ),
        (
            describe_problem(200, 20_000, is_isotropic=False, is_penalized=False),
            "row-space l-bfgs newton-cg",
        ),
        (describe_problem(100, 20_000, **L1), "working-set"),
        (
            describe_problem(1_000_000, 1_000, **L1),
            "subsample working-set orthant-l-bfgs proximal-newton",
        ),
        (describe_problem(200, 4, **L1, is_separable=False), "proximal-gradient"),
    ],
)
def test_a_typical_shape_has_its_documented_plan(problem, expected):
    assert plan_names(problem) == expected


@pytest.mark.parametrize("shape", [(1_000_000, 50), (200, 20_000)])
def test_a_warm_start_replaces_the_warm_up_stages(shape):
    problem = describe_problem(*shape)
    assert plan_names(problem, has_start=True) == plan_names(problem).partition(" ")[2]


@pytest.mark.parametrize(
    "changes", [{"is_isotropic": False}, {"is_scaled": True}, {"thread_count": 64}]
)
def test_the_dual_solver_needs_a_plain_penalty_raw_columns_and_few_threads(changes):
    problem = describe_problem(20_000, 50_000, row_length=100, **changes)
    assert plan_names(problem) == "l-bfgs newton-cg"


def test_the_dual_solver_cannot_polish():
    problem = describe_problem(20_000, 50_000, row_length=100)
    assert plan_names(problem, tolerance=replace(TOLERANCE, polish=True)) == "l-bfgs newton-cg"


def test_the_cost_model_decides_between_newton_and_lbfgs():
    problem = describe_problem(5_000, 600, 3)
    assert (
        plan_names(problem, CostModel(dense_pair_time=0, factor_time=(0, 0))) == "newton-cholesky"
    )


@pytest.mark.parametrize(
    ("tolerance", "expected"),
    [
        (TOLERANCE, False),
        (replace(TOLERANCE, absolute=1e-4), True),
        (replace(TOLERANCE, polish=True), True),
    ],
)
def test_an_estimate_cannot_end_a_fit_that_needs_newtons_accuracy(tolerance, expected):
    problem = describe_problem(50_000, 2_000, row_length=20, **L1)
    owlqn, newton = plan_working_set_stages(*problem, COST_MODEL, tolerance)
    assert (owlqn.algorithm, owlqn.needs_certificate) == ("orthant-l-bfgs", expected)
    assert newton.algorithm == "proximal-newton"


def test_a_problem_with_guaranteed_standard_errors_can_always_be_factorized():
    problem = describe_problem(11_000, MAX_GUARANTEED_PARAMETERS - 1)
    assert plan_names(problem).endswith("newton-cholesky")


sizes = st.floats(0.5, 7).map(lambda exponent: int(10**exponent))
problems = st.builds(
    describe_problem,
    sizes,
    sizes,
    st.sampled_from([2, 3, 20]),
    st.sampled_from([None, 1.0]),
    st.booleans(),
    is_nonsmooth=st.booleans(),
    is_bounded=st.booleans(),
    is_penalized=st.booleans(),
)
planners = st.sampled_from([plan_solver_stages, plan_subsample_stages, plan_working_set_stages])


@settings(max_examples=300)
@given(problems, planners)
def test_every_plan_ends_in_a_general_stage_that_always_finishes(problem, planner):
    plan = planner(*problem, COST_MODEL, TOLERANCE)
    assert plan[-1].role is StageRole.FINAL
    assert plan[-1].algorithm not in SPECIALIZED_ALGORITHMS
    assert not plan[-1].skip_with_hessian or plan[0].algorithm != "subsample"


@settings(max_examples=300)
@given(problems, planners)
def test_a_loss_without_capabilities_gets_only_general_stages(problem, planner):
    shape, capabilities = problem
    capabilities = replace(capabilities, specialized=LossCapability.NONE)
    plan = planner(shape, capabilities, COST_MODEL, TOLERANCE)
    assert SPECIALIZED_ALGORITHMS.isdisjoint(stage.algorithm for stage in plan)
