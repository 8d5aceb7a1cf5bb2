"""The interface of a loss, and the layout of the parameters that it defines.

A loss is a function of each row's logits, which are linear in the row's features. Its methods are
the reference formulas, and take NumPy arrays or tensors: logits are shaped (..., outputs, rows)
and labels (..., rows). A backend may have a fused kernel for a loss, which it finds by `name`.

A `gap` is a logit minus the row's largest logit, and `odds` is exp(gap). The `residuals` are the
derivatives of the loss with respect to the logits, and `curvature` is a second derivative.

Each formula keeps its relative accuracy where a probability is within rounding error of 1, because
an outlier row multiplies any error there by its large feature values.
"""

import math
from abc import abstractmethod
from collections.abc import Sequence
from enum import Flag, auto
from typing import NamedTuple, Protocol

import numpy as np

from torchlogit.common.arrays import Array, DeviceArray, get_namespace

MAX_LOGIT_GAP = 200.0
"""A class this far below the largest logit has probability 0, which avoids slow subnormals."""

MAX_TRUE_CLASS_GAP = 60.0
"""The cached logit of the true class is clipped at this gap, so that every row has curvature."""

# The values of `task`, which selects what a pass over the rows computes. Each corresponds to a
# method of `Loss`. They are plain integers, so that numba kernels can read them.
GRADIENT, HESSIAN_PRODUCT, HESSIAN_DIAGONAL, HESSIAN_TRACE, HESSIAN_BLOCKS = range(5)

_MIN_ODDS = 1.001 * math.exp(-MAX_LOGIT_GAP)  # The margin covers the rounding error of exp.
_NO_TABLE = np.empty((0, 0))


class LossCapability(Flag):
    """The specialized solvers that support a loss. The general solvers support every loss."""

    NONE = 0
    SMALL_DENSE = auto()
    """The compiled solvers for small dense problems and their paths."""
    DUAL = auto()
    COORDINATE_DESCENT = auto()
    ROW_SPACE = auto()
    SHARED_HESSIAN = auto()
    """Paths that evaluate several models in one pass over the rows."""
    BATCHED = auto()


class ParameterLayout(NamedTuple):
    """The meaning of a parameter array, which is shaped (output_count, column_count).

    Its columns are the coefficients, then the loss's extra parameters, then any intercept.
    Only the coefficients are penalized.
    """

    feature_count: int
    has_intercept: bool
    class_count: int = 2
    output_count: int = 1
    """The number of logits of a row."""
    extra_count: int = 0
    """The number of parameters that the loss reads directly. If any, `output_count` is 1."""

    @property
    def trailing_count(self) -> int:
        """The number of columns after the coefficients."""
        return self.extra_count + self.has_intercept

    @property
    def column_count(self) -> int:
        return self.feature_count + self.extra_count + self.has_intercept

    @property
    def is_redundant(self) -> bool:
        """Whether adding one vector to every output's parameters leaves the loss unchanged."""
        return self.output_count > 1

    @property
    def free_output_count(self) -> int:
        """The number of outputs that remain when a redundant first one is fixed at zero."""
        return self.output_count - self.is_redundant

    @property
    def free_parameter_count(self) -> int:
        """The number of rows and columns of the Hessian."""
        return self.free_output_count * self.column_count

    def split(self, parameters: DeviceArray) -> tuple[DeviceArray, DeviceArray | None]:
        """Return the coefficients with any intercept, and the extra parameters or None.

        The extra parameters are shaped (..., extra_count), without the axis of the outputs.
        """
        if not self.extra_count:
            return parameters, None
        start, stop = self.feature_count, self.feature_count + self.extra_count
        parts = [parameters[..., :start], parameters[..., stop:]]
        return get_namespace(parameters).concat(parts, axis=-1), parameters[..., 0, start:stop]

    def join(self, linear: DeviceArray, extra: DeviceArray | None) -> DeviceArray:
        """Return the parameter array that `split` divides into `linear` and `extra`."""
        if extra is None or not self.extra_count:
            return linear
        start = self.feature_count
        parts = [linear[..., :start], extra[..., None, :], linear[..., start:]]
        return get_namespace(linear).concat(parts, axis=-1)


class HessianProduct(Protocol):
    """Multiplies a direction by each row's Hessian. The result is shaped like the residuals."""

    def __call__(
        self, logit_change: DeviceArray, extra_change: DeviceArray | None = None, /
    ) -> DeviceArray: ...


class Loss(Protocol):
    """A negative log-likelihood. Subclasses inherit default methods that assume one output."""

    name: str
    """The key under which backends register the fused kernels of this loss."""
    class_count: int
    output_count: int = 1
    """The number of logits of a row."""
    extra_count: int = 0
    """The number of parameters besides the coefficients and intercepts."""
    cached_logit_count: int = 1
    """The number of values that `differentiate` caches for a row."""
    capabilities: LossCapability = LossCapability.NONE

    def create_layout(self, feature_count: int, has_intercept: bool) -> ParameterLayout:
        """Return the layout of the parameters of a model with this loss."""
        return ParameterLayout(
            feature_count, has_intercept, self.class_count, self.output_count, self.extra_count
        )

    @abstractmethod
    def create_null_parameters(
        self,
        layout: ParameterLayout,
        class_totals: Sequence[float],
        typical_offsets: Sequence[float],
    ) -> Array:
        """Return the intercept-only fit, given each class's total weight and constant offsets."""

    @abstractmethod
    def differentiate(
        self, logits: DeviceArray, labels: DeviceArray, extra_parameters: DeviceArray | None = None
    ) -> tuple[DeviceArray, DeviceArray, DeviceArray]:
        """Return each row's loss, its residuals, and its cached logits.

        A loss with extra parameters appends residuals that its `sum_extra_gradient` needs.

        The cached logits are clipped logits that determine the row's Hessian. Solvers rely on
        this bound: if they change by at most d, the curvature of one output falls by at most a
        factor exp(d).
        """

    def sum_extra_gradient(self, residuals: DeviceArray, labels: DeviceArray) -> DeviceArray:
        """Return the gradient of the extra parameters, given the rows' weighted `residuals`."""
        return residuals[0, :0]

    @abstractmethod
    def create_hessian_product(
        self, cached_logits: DeviceArray, labels: DeviceArray
    ) -> HessianProduct:
        """Return the function that multiplies a direction by each row's Hessian."""

    @abstractmethod
    def compute_hessian_diagonal(self, cached_logits: DeviceArray) -> DeviceArray:
        """Return the second derivative of each row's loss in each logit, in float64."""

    def compute_hessian_trace(self, cached_logits: DeviceArray) -> DeviceArray:
        """Return the sum over the outputs of `compute_hessian_diagonal`, for preconditioning."""
        return self.compute_hessian_diagonal(cached_logits)[..., 0, :]

    def compute_hessian_blocks(self, cached_logits: DeviceArray) -> DeviceArray:
        """Return each row's Hessian entries (0, 0), (1, 0), (1, 1), ... over the free outputs."""
        return self.compute_hessian_diagonal(cached_logits)

    def create_kernel_table(self, task: int, extra_values: Array | None) -> Array:
        """Return the float64 matrix of constants that the CPU kernel of `task` reads.

        `extra_values` are the extra parameters for a gradient, and their change for a product.
        """
        return _NO_TABLE

    @abstractmethod
    def predict_log_probabilities(
        self, logits: DeviceArray, extra_parameters: DeviceArray | None = None
    ) -> DeviceArray:
        """Return the log-probability of each class, shaped (..., class_count, rows)."""

    def predict_probabilities(
        self, logits: DeviceArray, extra_parameters: DeviceArray | None = None
    ) -> DeviceArray:
        """Return the probability of each class, shaped (..., class_count, rows)."""
        return get_namespace(logits).exp(self.predict_log_probabilities(logits, extra_parameters))


def compute_odds(logit_gaps: DeviceArray) -> DeviceArray:
    """Return exp(logit_gaps) for gaps <= 0. It is exactly 0 for gaps <= -MAX_LOGIT_GAP."""
    odds = get_namespace(logit_gaps).exp(logit_gaps)
    odds *= odds > _MIN_ODDS  # Unlike an assignment by mask, this does not synchronize a GPU.
    return odds
