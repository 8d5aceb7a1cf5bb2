"""Compute inference results, and compare them with expected values."""

import numpy as np

from torchlogit import LogisticRegression, infer


def close(found, expected, tolerance=1e-7):
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=1e-12)


def fitted(X, y, sample_weight=None, offset=None, firth=False, **options):
    model = LogisticRegression(alpha=0, firth=firth).fit(X, y, sample_weight, offset)
    return infer(model, X, y, sample_weight=sample_weight, offset=offset, **options)
