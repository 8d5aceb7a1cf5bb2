"""Build a `Problem` directly, for tests that call the solvers."""

import numpy as np

from torchlogit.backends import as_matrix
from torchlogit.common.arrays import HOST
from torchlogit.objective import RawBatch, build_problem


def build_host_problem(X, y, penalty):
    """Return the unweighted log loss problem with an intercept, for class indices `y`."""
    batch = RawBatch(as_matrix(X, HOST), y.astype(np.int32), None, None)
    return build_problem(batch, np.bincount(y).tolist(), penalty, fit_intercept=True)
