"""Input beyond a documented limit raises an error before the memory is allocated."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from torchlogit import InputError, LogisticRegression, LogisticRegressionCV, logit, path
from torchlogit.data import dataset


@pytest.fixture(autouse=True)
def limit_memory_to_one_gigabyte(monkeypatch):
    monkeypatch.setattr(dataset, "get_available_memory", lambda: 10**9)


def test_too_many_rows_times_classes():
    rows = np.arange(100_000)
    with pytest.raises(InputError, match=r"100,000 rows of 25,000 classes need 10\.0 GB"):
        LogisticRegression().fit(rows[:, None], rows // 4)


def test_too_many_fits_times_columns():
    X, y = scipy.sparse.eye_array(20, 10**6, format="csr"), np.arange(20) % 2
    with pytest.raises(InputError, match="1,000 fits of 1,000,000 coefficients"):
        path(X, y, alphas=1000)
    with pytest.raises(InputError, match="500 fits of 1,000,000 coefficients"):
        LogisticRegressionCV(alphas=100).fit(X, y)


@pytest.mark.parametrize("terms", ["town * job", "town:C(code)"])
def test_an_interaction_of_too_many_levels(terms):
    rows = np.arange(1000)
    table = pd.DataFrame({"y": rows % 2, "town": rows % 101, "job": rows // 10, "code": rows // 10})
    table = table.astype({"town": "category", "job": "category"})
    with pytest.raises(InputError, match=r"town:\S+ has 9,900 coefficients"):
        logit(f"y ~ {terms}", table)
