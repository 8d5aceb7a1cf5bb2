"""Preconditioned L-BFGS (Liu and Nocedal, 1989), for smooth problems with many parameters.

It ends a fit only on a duality gap. Where that bound is too weak, or progress is slow, it hands
over to Newton's method.
"""

import math
from collections.abc import Callable
from itertools import count

from torchlogit.common.arrays import DeviceArray, Precision, get_namespace, to_precision
from torchlogit.common.linalg import dot
from torchlogit.objective import Iterate
from torchlogit.solvers.certificate import certify_decrement
from torchlogit.solvers.newton import FLAT_DECREMENT
from torchlogit.solvers.preconditioner import Preconditioner
from torchlogit.solvers.solution import SolverResult, Status
from torchlogit.solvers.stages import Algorithm
from torchlogit.solvers.state import SolverState

REBUILD_INTERVAL_GROWTH = 6
"""Each preconditioner with a Gram matrix serves this many times as long as the previous one."""

_WOLFE_C2 = 0.9
_MIN_PAIR_CURVATURE = 1e-30  # float32 cannot invert a smaller step @ gradient_change.
# The history holds as many pairs as fit in this many elements, within these limits.
_HISTORY_ELEMENTS, _MIN_HISTORY_SIZE, _MAX_HISTORY_SIZE = 2_000_000, 4, 30
_MIN_STEPS_BEFORE_REBUILD = 4  # The first steps change the curvature most.
_REBUILD_LOGIT_CHANGE = 2  # The preconditioner serves until some row's logits change this much.
_MAX_BOUND_RATIO = 1e6  # A duality gap this far above the estimate will not meet the target.
_FLOAT64_TARGET_MULTIPLE = 3  # From this multiple of the target, the next step may be the last.
_MIN_FLOAT32_DECREMENT = 1e-11  # Relative to the objective.


def run_lbfgs(
    state: SolverState,
    max_steps: float,
    shared_preconditioner: Callable[[DeviceArray], DeviceArray] | None = None,
) -> SolverResult | None:
    """Return the converged result, or None to hand over after at most `max_steps` steps."""
    objective, costs, tolerance = state.objective, state.costs, state.tolerance
    precision = low_precision = costs.gradient_precision
    history = LbfgsHistory(state.current.parameters, low_precision)

    # An expensive Gram matrix waits until the steps have cost about as much, since easy problems
    # end before that. Later rebuilds become less and less frequent.
    needs_gram = costs.is_gram_cheap and not shared_preconditioner
    final_gram_precision = costs.hessian_precision if needs_gram else None
    is_gram_immediate = costs.gram_passes <= costs.model.max_initial_gram_passes
    gram_precision = final_gram_precision if is_gram_immediate else None
    preconditioner = Preconditioner(objective, low_precision, gram_precision)
    logit_change_at_build = state.cumulative_logit_change
    rebuild_step = max(_MIN_STEPS_BEFORE_REBUILD, costs.steps_before_gram * costs.is_gram_cheap)

    for step_count in count():
        if step_count >= max_steps:
            break
        is_stale = state.cumulative_logit_change - logit_change_at_build > _REBUILD_LOGIT_CHANGE
        if step_count >= rebuild_step and (is_stale or gram_precision != final_gram_precision):
            gram_precision = final_gram_precision
            logit_change_at_build = state.cumulative_logit_change
            rebuild_step = step_count + REBUILD_INTERVAL_GROWTH * rebuild_step
            preconditioner = Preconditioner(objective, low_precision, gram_precision)

        target = tolerance.get_target(state.current.value)
        if (bound := preconditioner.bound_decrement(state.current.gradient)) <= target:
            if (bound := certify_decrement(state, preconditioner)) <= target:
                return state.finish(Algorithm.LBFGS, Status.CONVERGED, bound)
            if bound == math.inf:
                break

        start = state.current
        direction = history.compute_direction(
            start.gradient, shared_preconditioner or preconditioner, rescale=True
        )
        if objective.shape.layout.is_redundant:
            direction -= direction.mean(0)  # No later step would remove this rounding error.
        decrement = -dot(direction, start.gradient)
        if decrement <= target and not tolerance.requires_certificate:
            return state.finish(Algorithm.LBFGS, Status.CONVERGED, decrement)
        if not state.log.iterations_left:
            state.reevaluate_in_float64()
            return state.finish(Algorithm.LBFGS, Status.MAX_ITER, bound, direction)
        # Without a penalty, a flat objective may mean separation, which Newton's method detects.
        if not decrement > (0 if objective.is_penalized else FLAT_DECREMENT):
            break
        if decrement <= target and bound > _MAX_BOUND_RATIO * target:
            break
        is_last_step = bound <= _FLOAT64_TARGET_MULTIPLE * target
        if is_last_step or decrement <= _MIN_FLOAT32_DECREMENT * start.value:
            precision = "float64"
        if state.take_step(direction, precision, _WOLFE_C2):
            history.update(start, state.current)
        elif precision == "float64":
            break
        else:
            precision = "float64"
            state.reevaluate_in_float64()
    return None


class LbfgsHistory:
    """The last `capacity` pairs of a step and its change in the gradient, in a ring buffer."""

    def __init__(
        self, template: DeviceArray, precision: Precision, capacity: int = _MAX_HISTORY_SIZE
    ) -> None:
        xp, size = get_namespace(template), math.prod(template.shape)
        capacity = min(max(_HISTORY_ELEMENTS // size, _MIN_HISTORY_SIZE), capacity)
        options = {"dtype": getattr(xp, precision), "device": template.device}
        self._steps, self._changes = xp.empty((2, capacity, size), **options)
        self._new_pair = xp.empty((2, size), **options)
        # The inverse of the matrix that has steps[i] @ changes[j] where pair i is not after pair j.
        self._inverse_products = xp.zeros((capacity, capacity), **options)
        self._curvatures = xp.zeros(capacity, **options)
        self._count, self._latest_curvature = 0, 0.0

    @property
    def is_empty(self) -> bool:
        return not self._count

    def clear(self) -> None:
        self._count = 0

    def update(self, before: Iterate, after: Iterate) -> None:
        """Add the pair of one step, unless its curvature is not positive."""
        xp, (step, change) = get_namespace(self._new_pair), self._new_pair
        xp.subtract(after.parameters.ravel(), before.parameters.ravel(), out=step)
        xp.subtract(after.gradient.ravel(), before.gradient.ravel(), out=change)
        if not (curvature := dot(step, change)) > _MIN_PAIR_CURVATURE:
            return
        slot, self._count = self._count % len(self._steps), self._count + 1
        self._steps[slot], self._changes[slot] = step, change
        self._curvatures[slot] = self._latest_curvature = curvature
        # The oldest pair leaves the triangular inverse with its row, and the newest adds a column.
        inverse = self._inverse_products[: self._count, : self._count]
        inverse[slot] = inverse[:, slot] = 0
        inverse[:, slot] = inverse @ (self._steps[: self._count] @ change) / -curvature
        inverse[slot, slot] = 1 / curvature

    def compute_direction(
        self,
        gradient: DeviceArray,
        preconditioner: Callable[[DeviceArray], DeviceArray],
        rescale: bool,
    ) -> DeviceArray:
        """Return the quasi-Newton direction, with `preconditioner` as the initial inverse Hessian.

        This is the two-loop recursion in the compact form of Byrd, Nocedal and Schnabel (1994), so
        the number of array operations does not grow with the history. With `rescale`, the
        preconditioner is scaled to match the curvature of the latest pair.
        """
        xp, count, dtype = get_namespace(gradient), self._count, self._steps.dtype

        def precondition(vector: DeviceArray) -> DeviceArray:
            return xp.asarray(preconditioner(vector.reshape(gradient.shape)), dtype=dtype).ravel()

        vector = xp.astype(gradient, dtype).ravel()  # Always a copy.
        vector *= -1
        steps, changes = self._steps[:count], self._changes[:count]
        inverse_products = self._inverse_products[:count, :count]
        coefficients = inverse_products @ (steps @ vector)
        vector -= coefficients @ changes
        vector = precondition(vector)
        if rescale and count:
            latest = changes[(count - 1) % len(self._steps)]
            if (expected_curvature := dot(latest, precondition(latest))) > 0:
                vector *= self._latest_curvature / expected_curvature
        corrections = self._curvatures[:count] * coefficients - changes @ vector
        vector += corrections @ inverse_products @ steps
        return to_precision(vector, "float64").reshape(gradient.shape)
