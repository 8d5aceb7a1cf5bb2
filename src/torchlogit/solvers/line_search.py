"""A line search for the strong Wolfe conditions (Nocedal and Wright, Numerical Optimization, 3.5).

Sufficient decrease is tested on the slope, as in Hager and Zhang's approximate Wolfe conditions,
so a step is accepted even where its decrease is smaller than the rounding error of the value.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

_WOLFE_C1 = 0.1
_MIN_OVERSHOOT_RATIO = 0.5  # A slope may always reverse to this fraction of the initial slope.
_MIN_BRACKET_WIDTH = 1e-15  # Relative to the step length. A narrower one is rounding error.
# A step that is too short grows to this multiple of the secant estimate, within limits.
_EXTRAPOLATION_FACTOR, _MIN_GROWTH, _MAX_GROWTH = 1.3, 1.5, 4.0
_BRACKET_MARGIN = 0.1  # A trial stays this fraction away from both ends of the bracket.
_MIN_FIRST_FRACTION = 1e-4  # Except from length 0, since an outlier row can need a tiny step.
_MAX_PARABOLA_DEVIATION = 0.2  # On a parabola, the tangents cross at the fraction 0.5.


class Trial(NamedTuple):
    """The value and the directional derivative at one step length."""

    length: float
    value: float
    slope: float


def search_line(
    evaluate: Callable[[float], Trial],
    start: Trial,
    wolfe_c2: float,
    rounding_error: float,
    can_extend: bool,
    max_trials: int,
) -> bool:
    """Search from length 1, and return whether the length that was evaluated last is accepted.

    A length is accepted once the slope has fallen to `wolfe_c2` times that of `start`, and the
    value has not risen by more than `rounding_error`. Lengths above 1 need `can_extend`.
    """
    too_short, too_long, length = start, None, 1.0
    max_overshoot = max(wolfe_c2, _MIN_OVERSHOOT_RATIO)
    for _ in range(max_trials):
        trial = evaluate(length)
        slope_ratio = trial.slope / start.slope
        if not (slope_ratio >= -max_overshoot and trial.value <= start.value + rounding_error):
            has_decreased = trial.value <= start.value + _WOLFE_C1 * length * start.slope
            if has_decreased and length == 1 and slope_ratio >= -1:
                return True
            too_long = trial
        elif slope_ratio <= wolfe_c2 or (length == 1 and not can_extend):
            return True
        else:
            too_short = trial
        if too_long is None:
            growth = _EXTRAPOLATION_FACTOR / max(1 - slope_ratio, 1 / _MAX_GROWTH)
            length *= min(max(growth, _MIN_GROWTH), _MAX_GROWTH)
        elif (width := too_long.length - too_short.length) > _MIN_BRACKET_WIDTH * too_long.length:
            length = too_short.length + _interpolate(too_short, too_long) * width
        else:
            break
    return too_short is not start and evaluate(too_short.length).value < start.value


def _interpolate(too_short: Trial, too_long: Trial) -> float:
    """Return the position of the next trial, as a fraction of the bracket."""
    min_fraction = _BRACKET_MARGIN if too_short.length else _MIN_FIRST_FRACTION
    width = too_long.length - too_short.length
    curvature = (too_long.slope - too_short.slope) * width
    if not (0 < curvature < math.inf and math.isfinite(too_long.value)):
        return min_fraction
    # Where an outlier row changes class, the function has a corner, at which the tangents cross.
    fraction = 1 - (too_long.value - too_short.value - too_short.slope * width) / curvature
    if abs(fraction - 0.5) < _MAX_PARABOLA_DEVIATION:
        fraction = too_short.slope / (too_short.slope - too_long.slope)
    return min(max(fraction, min_fraction), 1 - _BRACKET_MARGIN)
