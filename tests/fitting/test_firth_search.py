"""The compiled searches of a small Firth fit, against the general ones."""

import numpy as np
import pytest

from torchlogit import LogisticRegression, infer
from torchlogit.fitting.unpenalized import objectives
from torchlogit.inference import profile_likelihood


@pytest.mark.parametrize("seed", range(4))
def test_compiled_searches_find_the_same_estimate_and_limits(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    X, offset = rng.normal(size=(90, 3)) * [1e-4, 1, 1e5], rng.normal(size=90)
    y, weights = X[:, 1] + offset > rng.logistic(size=90), rng.integers(4, size=90)

    def compute_estimate_and_limits():
        model = LogisticRegression(alpha=0, firth=True).fit(X, y, weights, offset)
        result = infer(model, X, y, sample_weight=weights, weight_kind="frequency", offset=offset)
        return np.c_[result.coef, result.conf_int(method="profile")] / result.se[:, None]

    with monkeypatch.context() as patch:
        patch.delattr(objectives, "minimize_dense")
        patch.delattr(profile_likelihood, "_search_upper_limits")
        compiled = compute_estimate_and_limits()
    monkeypatch.setattr(objectives, "MAX_COMPILED_SEARCH_WORK", 0)
    assert compiled == pytest.approx(compute_estimate_and_limits(), abs=1e-6)
