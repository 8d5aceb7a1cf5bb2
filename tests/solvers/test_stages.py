"""The runner executes a plan, records its stages, and reports its iterations."""

import pytest
from host_problems import build_host_problem
from numpy.testing import assert_allclose
from oracle import assert_exact
from problems import make_documents, make_table

from torchlogit import LogisticRegression
from torchlogit.backends import fit_context
from torchlogit.penalties import ElasticNet
from torchlogit.solvers import Algorithm, Stage, StageRole, solve, solver_config

RIDGE, LASSO = ElasticNet(1.0), ElasticNet(1.0, l1_ratio=1.0)
# The data and the penalty, under a key that starts with the name of the first stage.
CASES = {
    "small-newton": (lambda: make_table(200, 4, 3), RIDGE),
    "small-newton lasso": (lambda: make_table(200, 4), LASSO),
    "subsample": (lambda: make_table(100_000, 12), RIDGE),
    "l-bfgs": (lambda: make_table(2_000, 150, 12), RIDGE),
    "row-space": (lambda: make_table(100, 3_500), RIDGE),
    "dual-cd": (lambda: make_documents(2_000, 6_000), RIDGE),
    "coordinate-descent": (lambda: make_documents(2_000, 6_000), LASSO),
    "working-set": (lambda: make_table(100, 3_500), LASSO),
}


@pytest.fixture(autouse=True)
def inside_fit_context():
    with fit_context():
        yield


@pytest.fixture(params=CASES)
def case(request):
    """A problem, and the name of its first stage."""
    make_data, penalty = CASES[request.param]
    return build_host_problem(*make_data(), penalty), request.param.split()[0]


def list_stages(solution):
    return [(stage.name, stage.outcome) for stage in solution.stages]


def test_the_stages_account_for_every_iteration(case):
    problem, first_stage = case
    solution = solve(problem).solution
    assert solution.converged
    assert solution.stages[0].name == first_stage
    assert solution.stages[-1].outcome == "finished"
    assert sum(stage.iterations for stage in solution.stages) == solution.iterations


@pytest.mark.parametrize("max_iter", [1, 2])
def test_max_iter_only_truncates_the_iterations(case, max_iter):
    problem, first_stage = case
    full, limited = solve(problem).solution, solve(problem, max_iter=max_iter).solution
    assert limited.stages[0].name == first_stage
    assert limited.iterations == min(max_iter, full.iterations)
    assert limited.converged or limited.status == "max_iter"
    assert_allclose(limited.history, full.history[: len(limited.history)], rtol=1e-6)


def test_a_max_iter_that_is_not_reached_has_no_effect(case):
    problem, _ = case
    expected = solve(problem).solution
    assert solve(problem, max_iter=expected.iterations + 2).solution == expected


def test_progress_receives_every_iteration_without_changing_the_fit(case):
    problem, _ = case
    indices = []
    solution = solve(problem, progress=lambda index, _: indices.append(index)).solution
    assert solution == solve(problem).solution
    assert indices == list(range(solution.iterations + 1))


def test_a_callback_receives_the_parameters_of_all_columns(case):
    problem, _ = case
    iterates = []
    result = solve(problem, callback=lambda *iterate: bool(iterates.append(iterate)))
    assert result.solution.objective == pytest.approx(solve(problem).solution.objective, rel=1e-6)
    assert [index for index, _, _ in iterates] == list(range(result.solution.iterations + 1))
    for _, value, parameters in iterates:
        assert problem.objective.evaluate(parameters, "float64").value == pytest.approx(value, 1e-5)


def test_a_callback_stops_the_fit(case):
    problem, _ = case
    result = solve(problem, callback=lambda index, *_: index == 1)
    assert result.solution.iterations == 1
    assert result.next_step is not None


def test_a_stage_that_fails_is_recorded_as_discarded():
    X, y = make_table()
    X[7, 1] = 1e30
    stages = list_stages(LogisticRegression().fit(X, y).solution_)
    assert stages == [("small-newton", "discarded"), ("newton-cholesky", "finished")]


@pytest.mark.parametrize("newton", [Algorithm.NEWTON_CG, Algorithm.NEWTON_CHOLESKY])
def test_an_estimator_follows_a_configured_plan(Model, newton):
    X, y = make_table(classes=3)
    with solver_config(plan=[Stage(Algorithm.LBFGS, StageRole.ATTEMPT, 2), Stage(newton)]):
        model = Model().fit(X, y)
    assert list_stages(model.solution_) == [("l-bfgs", "handed_over"), (newton, "finished")]
    assert model.solution_.stages[0].iterations == 2
    assert_exact(model, X, y)
    assert Model().fit(X, y).solution_.stages != model.solution_.stages


def test_a_plan_without_a_final_stage_is_an_error():
    problem = build_host_problem(*make_table(), RIDGE)
    with pytest.raises(ValueError, match=r"No stage of plan=\['l-bfgs'\] ended the fit"):
        solve(problem, plan=[Stage(Algorithm.LBFGS, StageRole.ATTEMPT, max_steps=1)])


def test_the_algorithm_fixture_selects_its_stages(algorithm):
    X, y = make_table(classes=3)
    names = [stage.name for stage in LogisticRegression(alpha=0).fit(X, y).solution_.stages]
    assert (
        names
        == {
            "newton": ["newton-cholesky"],
            "l-bfgs": ["l-bfgs", "newton-cholesky"],
            "conjugate-gradient": ["l-bfgs", "newton-cg"],
        }[algorithm]
    )


def test_the_nonsmooth_algorithm_fixture_selects_its_stages(nonsmooth_algorithm):
    X, y = make_table(150, 8)
    # With an L2 term, OWL-QN would end a working set on a duality gap.
    l1_ratio = 1 if nonsmooth_algorithm == "working-set" else 0.5
    solution = LogisticRegression(l1_ratio=l1_ratio).fit(X, y).solution_
    assert (solution.stages[-1].name, solution.method) == {
        "proximal-newton": ("proximal-newton", "proximal-newton"),
        "working-set": ("working-set", "proximal-newton"),
        "orthant-l-bfgs": ("working-set", "orthant-l-bfgs"),
        "coordinates": ("coordinate-descent", "coordinate-descent"),
        "support": ("coordinate-descent", "proximal-newton"),
    }[nonsmooth_algorithm]
