"""The simulated loans."""

import math

import numpy as np
import pytest

import torchlogit
from torchlogit import InputError
from torchlogit.datasets import make_loans


def test_seed_determines_the_rows():
    assert make_loans(50, seed=1).equals(make_loans(50, seed=1))
    assert not make_loans(50, seed=1).equals(make_loans(50, seed=2))
    assert make_loans(50).shape == (50, 8)


def test_default_table_fits_without_a_warning():
    model = torchlogit.fit(make_loans(), "default")  # The suite turns warnings into errors.
    assert (list(model.excluded), model.flagged) == (["loan_id"], {})
    assert model.test.auc > 0.75


def test_target_follows_the_documented_model():
    loans = make_loans(20_000)
    result = torchlogit.logit("default ~ age + log(income) + debt + term + region", loans)
    rows = [result.terms.index(term) for term in ("age", "log(income)", "debt", "term")]
    errors = result.coef[rows] - [-0.03, -2.0, 0.11, 0.025]
    np.testing.assert_array_less(np.abs(errors), 4 * result.se[rows])
    assert math.isclose(loans["default"].mean(), 0.3, abs_tol=0.03)


@pytest.mark.parametrize("options", [{"row_count": 0}, {"row_count": 1.5}, {"seed": -1}])
def test_invalid_argument_is_named(options):
    with pytest.raises(InputError, match=next(iter(options))):
        make_loans(**options)
