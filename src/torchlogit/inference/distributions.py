"""Critical values and p-values of Wald statistics."""

import numpy as np
from scipy.special import ndtr, ndtri, stdtr, stdtrit

from torchlogit.common.arrays import Array
from torchlogit.common.errors import InputError


def compute_critical_value(level: float, df: int | None = None) -> float:
    """Return the two-sided quantile of the t distribution, or of the normal if `df` is None."""
    if not 0 < level < 1:
        raise InputError(f"level must lie between 0 and 1, such as 0.95, but it is {level!r}.")
    return float(ndtri((1 + level) / 2) if df is None else stdtrit(df, (1 + level) / 2))


def compute_p_values(statistics: Array, df: int | None) -> Array:
    """Return two-sided p-values from the t distribution, or from the normal if `df` is None."""
    return 2 * (ndtr(-np.abs(statistics)) if df is None else stdtr(df, -np.abs(statistics)))
