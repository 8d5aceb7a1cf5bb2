"""Every default fit meets the accuracy guarantee, or warns.

`PYTHONPATH=tests/support python tests/solvers/test_audit.py START STOP` audits more seeds. It
takes the options --wide and --first-order.
"""

import sys
import warnings
from collections import Counter

import numpy as np
import pytest
from nonsmooth_oracle import NonsmoothOracle
from oracle import Oracle
from problems import draw_hard_problem, draw_penalty_options

from torchlogit import CollinearityWarning, ConvergenceWarning, LogisticRegression
from torchlogit.solvers import CostModel, solver_config

# With more total weight, float64 cannot hold a coefficient to 0.01 standard errors.
MAX_TOTAL_WEIGHT = 1e10
TALL = {"rows": (60, 300, 1000), "columns": (1, 3, 8, 16)}
WIDE = {"rows": (30, 50), "columns": (60, 70)}
# Plans L-BFGS and OWL-QN first, as for a problem with many parameters.
FIRST_ORDER = CostModel(
    max_small_step_time=0,
    max_hessian_passes=0,
    max_hessian_owlqn_steps=0,
    newton_hessian_count=100,
    gradient_precision="float32",
)

# The status of every seed that is not "exact". Where two are listed, rounding decides between
# them: reordering the rows gives either.
TALL_STATUSES = dict.fromkeys([6, 1164, 1596, 2971, 3600], "stalled")
WIDE_STATUSES = {
    **dict.fromkeys([0, 5, 13], "collinear"),
    **dict.fromkeys([6, 9, 660, 747], "separated"),
    3: "stalled or max_iter",
    12: "stalled or separated",
}


def draw_nearly_smooth_options(seed, column_count):
    """Return a weak L1 term, an unpenalized column or loose bounds, in any combination."""
    rng = np.random.default_rng([seed, 2])
    options = {"l1_ratio": rng.choice([0, 0, 0.01, 0.1])}
    if rng.random() < 0.6:
        options["penalty_factor"] = 1.0 * (np.arange(column_count) != rng.integers(column_count))
    if rng.random() < 0.3:
        options["bounds"] = -(bound := 10 ** rng.uniform(-1, 3)), bound
    return options


def audit_first_order_fit(seed, shape):
    with solver_config(cost_model=FIRST_ORDER, polish_small_problems=False):
        return audit_fit(seed, shape, draw_nearly_smooth_options)


def audit_fit(seed, shape, draw_options=None):
    """Return "exact", the cause that the fit reported, or how it broke the guarantee."""
    X, y, options, fit = draw_hard_problem(seed, **shape)
    is_nonsmooth = draw_options is not None or seed % 3 == 0
    options |= (draw_options or draw_penalty_options)(seed, X.shape[1]) if is_nonsmooth else {}
    with warnings.catch_warnings(record=True, action="always") as caught:
        model = LogisticRegression(**options).fit(X, y, **fit)
    categories = [warning.category for warning in caught]
    if CollinearityWarning in categories:
        return "collinear"  # To R's tolerance, which a mean of 1e8 standard deviations can meet.
    if not model.solution_.converged:
        has_warned = len(categories) == 1 and issubclass(categories[0], ConvergenceWarning)
        return str(model.solution_.status) if has_warned else "BROKEN: no warning"
    if categories:
        return "BROKEN: an unexpected warning"
    with np.errstate(all="ignore"):
        if is_nonsmooth:
            oracle = NonsmoothOracle(X, y, **options, **fit)
            error = oracle.measure_error(model.coef_, model.intercept_)
        else:
            error = Oracle(X, y, **options, **fit).measure_error(model)
    if not error.excess <= 1e-6:
        return f"BROKEN: an excess of {error.excess:.0e}"
    if error.standard_errors > 0.01 and np.sum(fit.get("sample_weight", 0)) < MAX_TOTAL_WEIGHT:
        return f"BROKEN: {error.standard_errors:.0e} standard errors away"
    return "exact"


@pytest.mark.parametrize("seed", [*range(60), 1164, 1596, 2971, 3600])
def test_an_ill_conditioned_problem_has_its_expected_status(seed):
    assert audit_fit(seed, TALL) in TALL_STATUSES.get(seed, "exact").split(" or ")


@pytest.mark.parametrize("seed", [*range(16), 660, 747])
def test_a_wide_ill_conditioned_problem_has_its_expected_status(seed):
    assert audit_fit(seed, WIDE) in WIDE_STATUSES.get(seed, "exact").split(" or ")


@pytest.mark.parametrize("seed", range(60))
def test_a_first_order_method_certifies_only_exact_fits(seed):
    assert audit_first_order_fit(seed, TALL) == TALL_STATUSES.get(seed, "exact")


if __name__ == "__main__":
    shape, counts = WIDE if "--wide" in sys.argv else TALL, Counter()
    audit = audit_first_order_fit if "--first-order" in sys.argv else audit_fit
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        counts[(status := audit(seed, shape)).partition(":")[0]] += 1
        if status not in ("exact", "collinear", "separated", "stalled"):
            print(seed, status, flush=True)
    print(dict(counts))
