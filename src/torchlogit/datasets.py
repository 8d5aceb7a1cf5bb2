"""Simulated data for the examples in the manual."""

import numpy as np
lazy import polars as pl

from torchlogit.common.errors import validate_integer
from torchlogit.common.forking import make_fork_safe

_REGION_EFFECTS = {"north": 0.0, "south": 0.5, "east": 0.0, "west": -0.4}
_TERMS_IN_MONTHS = 12, 24, 36, 48, 60
_FIRST_DATE, _DAY_COUNT = np.datetime64("2022-01-01"), 3 * 365


@make_fork_safe
def make_loans(row_count: int = 1000, seed: int = 0) -> pl.DataFrame:
    """Return a table of simulated loans. It describes no real person.

    The target, `default`, is drawn from a logistic model of `age`, log(`income`), `debt`, `term`
    and `region`, and is 1 in about 30% of the rows. `loan_id` and `issued` have no effect on it.

    Parameters
    ----------
    row_count : int
        The number of loans.
    seed : int
        The seed of the random number generator.

    Returns
    -------
    polars.DataFrame
        The columns are `loan_id`, `issued` (a date), `age` (in years), `income` and `debt` (in
        thousands), `term` (in months), `region` (one of four names) and `default` (0 or 1).
    """
    validate_integer("row_count", row_count, 1)
    validate_integer("seed", seed, 0)
    rng = np.random.default_rng(seed)
    age = rng.triangular(20, 35, 76, row_count).astype(np.int64)
    income = (50 * rng.lognormal(0.005 * (age - 40), 0.4)).round(1)
    debt = rng.gamma(3.0, 5.0, row_count).round(1)
    term = rng.choice(_TERMS_IN_MONTHS, row_count)
    region_codes = rng.integers(len(_REGION_EFFECTS), size=row_count)
    logits = (
        -1.2
        - 0.03 * (age - 40)
        - 2.0 * np.log(income / 50)
        + 0.11 * (debt - 15)
        + 0.025 * (term - 36)
        + np.array(list(_REGION_EFFECTS.values()))[region_codes]
    )
    return pl.DataFrame(
        {
            "loan_id": [f"L{number:06}" for number in range(1, row_count + 1)],
            "issued": _FIRST_DATE + np.sort(rng.integers(_DAY_COUNT, size=row_count)),
            "age": age,
            "income": income,
            "debt": debt,
            "term": term,
            "region": np.array(list(_REGION_EFFECTS))[region_codes],
            "default": (rng.logistic(size=row_count) < logits).astype(np.int64),
        }
    )
