"""Estimate column centers and scales from a few rows, and convert parameters between units.

Newton's method is invariant to both, so they only have to protect the floating-point arithmetic.
Medians and quartiles do that better than means, which a single outlier can dominate.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from torchlogit.common.arrays import Array, Device, DeviceArray, get_namespace, to_device

# Standardizing a sparse matrix copies it, so it is done only to prevent a loss of precision:
# if abs(center) / scale exceeds the first limit, or abs(log10(scale)) exceeds the second.
_MAX_CENTER_TO_SCALE = 1e3
_MAX_SCALE_EXPONENT = 7


@dataclass(frozen=True)
class Scaling:
    """A change of variables, in which column j is read as (x - center[j]) / scale[j].

    `center` and `scale` are both None if the columns are not standardized.
    """

    center: DeviceArray | None
    scale: DeviceArray | None
    has_intercept: bool
    """Whether a column of ones follows the features."""

    def select_columns(self, features: DeviceArray) -> Scaling:
        """Return the scaling of the `features`."""
        if self.center is None or self.scale is None:
            return self
        return Scaling(self.center[features], self.scale[features], self.has_intercept)

    def to_device(self, device: Device) -> Scaling:
        """Return the same scaling with its arrays on `device`."""
        if self.center is None or self.scale is None or self.scale.device == device:
            return self
        center, scale = to_device(self.center, device), to_device(self.scale, device)
        return Scaling(center, scale, self.has_intercept)


UNSCALED = Scaling(None, None, has_intercept=False)


def create_identity_scaling(column_count: int, device: Device) -> Scaling:
    """Return the scaling of columns that are already standardized and include any intercept."""
    identity = Scaling(np.zeros(column_count), np.ones(column_count), has_intercept=False)
    return identity.to_device(device)


def estimate_dense_scaling(sample: Array, has_intercept: bool, min_scale: float) -> Scaling:
    """Return the medians and interquartile ranges of the columns of `sample`.

    Without an intercept, they are 0 and the upper quartiles of the absolute values. No scale is
    less than `min_scale`, below which the penalty has more curvature than the data.
    """
    return Scaling(*_estimate_center_and_scale(sample, has_intercept, min_scale), has_intercept)


def _estimate_center_and_scale(
    sample: Array, has_intercept: bool, min_scale: float
) -> tuple[Array, Array]:
    ordered = sample.copy() if has_intercept else abs(sample)
    ordered.sort(0)
    quartiles = (ordered[(len(sample) - 1) * k // 4] for k in range(5))
    minimum, lower, center, upper, maximum = quartiles
    if not has_intercept:  # No parameter would absorb a shift.
        minimum = lower = center = np.zeros_like(center)
    with np.errstate(all="ignore"):  # Non-finite values are reported after the first gradient.
        scale = np.where(upper > lower, upper - lower, maximum - minimum)
    scale[scale == 0] = 1
    return center.copy(), np.maximum(scale, min_scale)


def is_well_scaled(max_magnitude: float, min_scale: float) -> bool:
    """Return whether sparse columns with absolute values up to `max_magnitude` need no scaling."""
    return (
        max_magnitude <= _MAX_CENTER_TO_SCALE * min_scale
        and 10**-_MAX_SCALE_EXPONENT <= min_scale <= _MAX_CENTER_TO_SCALE
    )


def estimate_sparse_scaling(sample: Any, has_intercept: bool, min_scale: float) -> Scaling:
    """Return the scaling of the CSR matrix `sample`, with None arrays if it needs none.

    Only a column that is nonzero in most rows can have a center much larger than its scale.
    """
    (row_count, feature_count), indices = sample.shape, np.sort(sample.indices)
    # In the sorted `indices`, such a column's index occurs again row_count // 2 positions later.
    later = indices[row_count // 2 :]
    frequent = np.unique(later[later == indices[: len(later)]])
    block = sample[:, frequent].astype(float).toarray()
    centers, scales = _estimate_center_and_scale(block, has_intercept, min_scale)
    is_shifted = abs(centers) > _MAX_CENTER_TO_SCALE * scales
    if not (is_shifted | (abs(np.log10(scales)) > _MAX_SCALE_EXPONENT)).any():
        return Scaling(None, None, has_intercept)
    center, scale = np.zeros(feature_count), np.ones(feature_count)
    center[frequent], scale[frequent] = np.where(is_shifted, centers, 0), scales
    return Scaling(center, scale, has_intercept)


def to_user_units(parameters: DeviceArray, scaling: Scaling) -> tuple[DeviceArray, DeviceArray]:
    """Return the coefficients and intercepts of standardized `parameters`, which may be stacked."""
    if scaling.has_intercept:
        coef, intercept = parameters[..., :-1], parameters[..., -1]
    else:
        coef, intercept = parameters, get_namespace(parameters).zeros_like(parameters[..., 0])
    if scaling.scale is not None:
        coef = coef / scaling.scale
        intercept = intercept - coef @ scaling.center
    return coef, intercept


def from_user_units(coef: DeviceArray, intercept: DeviceArray, scaling: Scaling) -> DeviceArray:
    """Return the standardized parameters that give the same logits as `coef` and `intercept`."""
    if scaling.scale is not None:
        intercept = intercept + coef @ scaling.center
        coef = coef * scaling.scale
    return _append_intercept(coef, intercept, scaling)


def standardize_gradient(
    coef_gradient: DeviceArray, intercept_gradient: DeviceArray, scaling: Scaling
) -> DeviceArray:
    """Convert a gradient from the user's units to the standardized parameters."""
    if scaling.scale is not None:
        centered = coef_gradient - intercept_gradient[:, None] * scaling.center
        coef_gradient = centered / scaling.scale
    return _append_intercept(coef_gradient, intercept_gradient, scaling)


def _append_intercept(coef: DeviceArray, intercept: DeviceArray, scaling: Scaling) -> DeviceArray:
    if not scaling.has_intercept:
        return coef
    return get_namespace(coef).concat([coef, intercept[:, None]], axis=1)
