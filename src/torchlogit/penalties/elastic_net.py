"""The elastic net (Zou and Hastie, 2005), with optional bounds on the coefficients."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from torchlogit.common.arrays import DeviceArray, flatnonzero, get_namespace, to_device_of
from torchlogit.matrices import Scaling

# The relative error of multiplying a bound by a column's scale and dividing it again.
_SCALING_ROUNDING = 1e-15


@dataclass(frozen=True)
class ElasticNet:
    """alpha * sum(factors * (l1_ratio * abs(coef) + (1 - l1_ratio) / 2 * coef**2)).

    It implements `Penalty`. `factors` and both `bounds` have one value per feature.
    """

    alpha: float
    l1_ratio: float = 0.0
    factors: DeviceArray | None = None
    bounds: tuple[DeviceArray, DeviceArray] | None = None

    @property
    def is_bounded(self) -> bool:
        return self.bounds is not None

    @property
    def is_isotropic(self) -> bool:
        return self.factors is None

    @property
    def min_l2_weight(self) -> float:
        min_factor = 1.0 if self.factors is None else float(self.factors.min())
        return self.alpha * min_factor * (1 - self.l1_ratio)

    def scale(self, factor: float) -> Self:
        return replace(self, alpha=self.alpha * factor)

    def standardize(
        self, template: DeviceArray, feature_count: int, weight_scale: float, scaling: Scaling
    ) -> tuple[DeviceArray, BoundedL1 | None]:
        xp = get_namespace(template)
        weight = xp.zeros_like(template)
        if not self.alpha and self.bounds is None:
            return weight, None
        # A standardized coefficient is the original one times its column's scale.
        scale = 1.0 if scaling.scale is None else scaling.scale
        factors = 1.0 if self.factors is None else to_device_of(self.factors, template)
        weight[:feature_count] = self.alpha / weight_scale * factors / scale
        l2_weight = weight * (1 - self.l1_ratio)
        l2_weight[:feature_count] /= scale
        if not (self.l1_ratio and weight.any()) and self.bounds is None:
            return l2_weight, None
        lower, upper = xp.full_like(template, -math.inf), xp.full_like(template, math.inf)
        if self.bounds is not None:
            lower[:feature_count], upper[:feature_count] = (
                to_device_of(bound, template) * scale for bound in self.bounds
            )
        return l2_weight, BoundedL1(weight * self.l1_ratio, lower, upper)

    def snap_to_bounds(self, coef: DeviceArray) -> DeviceArray:
        if self.bounds is None:
            return coef
        xp = get_namespace(coef)
        bounds = [to_device_of(bound, coef) for bound in self.bounds]
        for bound in bounds:
            coef = xp.where(abs(coef - bound) > _SCALING_ROUNDING * abs(coef), coef, bound)
        return coef.clip(*bounds)


@dataclass(frozen=True)
class BoundedL1:
    """sum(l1_weight * abs(parameters)), subject to lower <= parameters <= upper.

    It implements `NonsmoothPenalty`. Each field has one value per column, for all outputs.
    """

    l1_weight: DeviceArray
    lower: DeviceArray
    upper: DeviceArray

    is_separable = True

    @cached_property
    def is_bounded(self) -> bool:
        return bool(((self.lower > -math.inf) | (self.upper < math.inf)).any())

    @cached_property
    def smooth_mask(self) -> DeviceArray:
        return (self.l1_weight == 0) & (self.lower == -math.inf) & (self.upper == math.inf)

    @cached_property
    def sparse_mask(self) -> DeviceArray:
        return self.l1_weight > 0

    @property
    def penalized_mask(self) -> DeviceArray:
        return self.sparse_mask | ((self.lower > -math.inf) & (self.upper < math.inf))

    def evaluate(self, parameters: DeviceArray) -> float:
        return float((abs(parameters) @ self.l1_weight).sum())

    def compute_change(self, parameters: DeviceArray, step: DeviceArray) -> float:
        return float(((abs(parameters + step) - abs(parameters)) @ self.l1_weight).sum())

    def apply_prox(self, parameters: DeviceArray, step_size: float) -> DeviceArray:
        """Soft-threshold `parameters`, and clip them to the bounds."""
        threshold = step_size * self.l1_weight
        return self.project(parameters - parameters.clip(-threshold, threshold))

    def project(self, parameters: DeviceArray) -> DeviceArray:
        return parameters.clip(self.lower, self.upper) if self.is_bounded else parameters

    def shift_classes(self, parameters: DeviceArray, l2_weight: DeviceArray) -> DeviceArray:
        xp = get_namespace(parameters)
        # A column of zeros is optimal already, and most columns of a wide lasso are zeros.
        nonzero = flatnonzero((parameters != 0).reshape(-1, parameters.shape[-1]).any(0))
        shifted = xp.zeros_like(parameters)
        shifted[..., nonzero] = self.select_columns(nonzero)._shift_every_column(
            parameters[..., nonzero], l2_weight[nonzero]
        )
        return shifted

    @np.errstate(all="ignore")
    def _shift_every_column(self, parameters: DeviceArray, l2_weight: DeviceArray) -> DeviceArray:
        """The penalty is piecewise quadratic in the shift, with a breakpoint at each parameter.

        Its minimum is the median of the breakpoints and of each piece's own minimum. Where a pure
        L1 term has a range of minima, this is the one with the smallest L2 norm.
        """
        xp, class_count = get_namespace(parameters), parameters.shape[-2]
        shift = parameters.mean(-2, keepdims=True)
        if self.sparse_mask.any():
            sign_sums = xp.arange(class_count, -class_count - 1, -2, device=parameters.device)
            offsets = sign_sums[:, None] * self.l1_weight / (class_count * l2_weight)
            minima = shift + xp.where(xp.isnan(offsets), 0.0, offsets)
            candidates = xp.sort(xp.concat([parameters, minima], axis=-2), axis=-2, stable=False)
            shift = candidates[..., class_count, None, :]
        shift = shift.clip(
            xp.max(parameters, axis=-2, keepdims=True) - self.upper,
            xp.min(parameters, axis=-2, keepdims=True) - self.lower,
        )
        return self.project(parameters - shift)

    @np.errstate(all="ignore")
    def compute_kkt_ratios(self, gradient: DeviceArray) -> DeviceArray:
        """Return max(abs(gradient)) / l1_weight, ignoring any gradient that a bound at 0 blocks."""
        xp, magnitudes = get_namespace(gradient), abs(gradient)
        if self.is_bounded:
            magnitudes[xp.where(gradient > 0, self.lower >= 0, self.upper <= 0)] = 0
        ratios = magnitudes[0] if len(magnitudes) == 1 else xp.max(magnitudes, axis=0)
        ratios /= self.l1_weight
        ratios[xp.isnan(ratios)] = 0
        return ratios

    def compute_dual_norm(self, gradient: DeviceArray) -> float:
        ratios = self.compute_kkt_ratios(gradient)
        ratios[~self.sparse_mask] = 0
        return float(ratios.max())

    def expand_to_blocks(self, mask: DeviceArray) -> DeviceArray:
        return mask

    def select_columns(self, indices: DeviceArray) -> Self:
        return type(self)(self.l1_weight[indices], self.lower[indices], self.upper[indices])

    def scale(self, factor: float) -> Self | None:
        if not (factor or self.is_bounded):
            return None
        return replace(self, l1_weight=self.l1_weight * factor)

    def remove_bounds(self) -> Self | None:
        """Return the L1 term alone, or None if its weights are all 0."""
        infinity = get_namespace(self.upper).full_like(self.upper, math.inf)
        return replace(self, lower=-infinity, upper=infinity) if self.sparse_mask.any() else None

    def has_active_bound(self, parameters: DeviceArray) -> bool:
        """Return whether any of `parameters` is on or beyond one of its bounds."""
        return not ((self.lower < parameters) & (parameters < self.upper)).all()

    def find_interior(self, parameters: DeviceArray) -> DeviceArray:
        """Return the mask of the `parameters` at which this term is differentiable."""
        is_interior = (parameters != 0) | ~self.sparse_mask
        if self.is_bounded:
            is_interior &= (self.lower < parameters) & (parameters < self.upper)
        return is_interior

    def min_norm_subgradient(self, parameters: DeviceArray, gradient: DeviceArray) -> DeviceArray:
        """Return the subgradient of least norm, given the `gradient` of the smooth terms.

        It is 0 where a parameter is optimal.
        """
        xp = get_namespace(parameters)
        subgradient = xp.sign(parameters)
        subgradient *= self.l1_weight
        subgradient += gradient
        threshold = self.l1_weight * (parameters == 0)
        subgradient -= subgradient.clip(-threshold, threshold)
        if self.is_bounded:
            at_lower, at_upper = parameters <= self.lower, parameters >= self.upper
            subgradient[xp.where(subgradient > 0, at_lower, at_upper)] = 0
        return subgradient

    @np.errstate(all="ignore")
    def max_feasible_step(self, parameters: DeviceArray, direction: DeviceArray) -> float:
        """Return the step length along `direction` at which a parameter reaches 0 or a bound."""
        xp = get_namespace(parameters)
        to_bound = (xp.where(direction > 0, self.upper, self.lower) - parameters) / direction
        crosses_zero = (parameters * direction < 0) & self.sparse_mask
        to_zero = xp.where(crosses_zero, -parameters / direction, math.inf)
        return float(xp.where(direction != 0, xp.minimum(to_bound, to_zero), math.inf).min())
