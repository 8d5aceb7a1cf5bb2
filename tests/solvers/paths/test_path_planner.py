"""The algorithms that the path planner selects, by shape and capabilities."""

import pytest

from torchlogit.losses import create_log_loss
from torchlogit.objective import ProblemShape
from torchlogit.solvers.cost_model import CostEstimates, CostModel
from torchlogit.solvers.paths.planner import (
    BlockAlgorithm,
    PathCapabilities,
    PathPlan,
    get_checkpoint_batch_size,
    get_max_block_size,
    is_working_set_small,
    plan_block,
    plan_path,
)

L2 = PathCapabilities()
L1 = PathCapabilities(is_nonsmooth=True, has_l1_term=True)
SHARED_HESSIANS = PathPlan(uses_checkpoints=True, uses_shared_hessian=True)


def make_shape(row_count, feature_count, row_length=None):
    layout = create_log_loss(2).create_layout(feature_count, True)
    return ProblemShape(row_count, row_length or feature_count, layout)


def estimate(*shape):
    return CostEstimates(CostModel(), make_shape(*shape))


@pytest.mark.parametrize(
    ("shape", "capabilities", "point_count", "expected"),
    [
        ((50_000, 100), L1, 100, SHARED_HESSIANS),
        ((50_000, 100), L2, 20, SHARED_HESSIANS),
        ((50_000, 100), L2, 1, PathPlan(uses_shared_hessian=True)),
        ((50_000, 100), PathCapabilities(supports_shared_hessian=False), 20, PathPlan()),
        ((50_000, 1000), L2, 20, SHARED_HESSIANS),
        ((50_000, 1000), L2, 2, PathPlan()),
        ((50_000, 1000), L1, 100, PathPlan(uses_screening=True)),
        ((20, 40), L1, 100, PathPlan(uses_screening=True)),
        ((20, 40), PathCapabilities(is_nonsmooth=True), 100, SHARED_HESSIANS),
        ((10_000, 100_000, 50), L2, 20, PathPlan()),
    ],
    ids=[
        "tall lasso",
        "tall ridge",
        "one point",
        "unsupported loss",
        "long path repays an expensive Hessian",
        "short path does not",
        "expensive proximal Hessian",
        "more columns than rows",
        "bounds alone leave no zeros",
        "sparse text",
    ],
)
def test_path_plan(shape, capabilities, point_count, expected):
    assert plan_path(estimate(*shape), capabilities, point_count) == expected


@pytest.mark.parametrize("solver", ["small_solver", "row_space"])
def test_a_faster_solver_replaces_the_checkpoints(solver):
    plan = plan_path(estimate(500, 30), PathCapabilities(**{f"suits_{solver}": True}), 100)
    assert plan == PathPlan(**{f"uses_{solver}": True}, uses_shared_hessian=True)


@pytest.mark.parametrize(
    ("shape", "capabilities", "is_dense", "expected"),
    [
        ((1000, 400), L1, True, BlockAlgorithm.SHARED_HESSIAN),
        ((10_000, 2500), L1, True, BlockAlgorithm.SHARED_HESSIAN),
        ((100, 40), L1, True, BlockAlgorithm.SEQUENTIAL),
        ((1000, 400), PathCapabilities(False, True, True), True, BlockAlgorithm.SEQUENTIAL),
        ((1000, 400), PathCapabilities(False, True, True), False, None),
        ((100, 40), PathCapabilities(suits_small_solver=True), False, BlockAlgorithm.SEQUENTIAL),
    ],
)
def test_block_plan(shape, capabilities, is_dense, expected):
    assert plan_block(estimate(*shape), capabilities, is_dense) is expected


def test_a_sparse_working_set_has_a_lower_limit():
    dense, sparse = make_shape(5000, 10_000), make_shape(5000, 10_000, 50)
    assert [is_working_set_small(dense, size, True) for size in (2000, 3100)] == [True, False]
    assert [is_working_set_small(sparse, size, True) for size in (600, 900)] == [True, False]
    assert [is_working_set_small(sparse, size, False) for size in (400, 900)] == [True, False]


def test_a_multinomial_working_set_must_omit_most_columns():
    shape = ProblemShape(500, 2000, create_log_loss(3).create_layout(2000, True))
    assert [is_working_set_small(shape, size, True) for size in (400, 900)] == [True, False]


def test_a_block_of_large_factors_has_fewer_points():
    assert [int(get_max_block_size(size)) for size in (100, 1100, 3000)] == [24, 24, 3]


def test_a_checkpoint_batch_grows_with_the_size_of_the_matrix():
    shapes = make_shape(1000, 5), make_shape(1_000_000, 60), make_shape(1_000_000, 500)
    assert [get_checkpoint_batch_size(shape) for shape in shapes] == [24, 59, 128]
