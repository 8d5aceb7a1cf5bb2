"""Numerical tolerances that the compiled and the general solvers share.

A decrement is the squared Newton decrement, gradient @ inverse(Hessian) @ gradient.
"""

MAX_FINAL_LOGIT_CHANGE = 0.4
"""A full Newton step is near the minimum only if it changes no row's logits by more than this."""

MIN_PIVOT = 1e-11
"""The smallest squared Cholesky pivot, relative to its diagonal element, that float64 resolves."""

MIN_CURVATURE = 1e-290
"""A smaller curvature may have underflowed in float64."""

DECREMENT_NOISE = 1e-6
"""The decrement that rounding error alone can produce along exactly dependent columns."""

DAMPING = 1e-13
"""This fraction of the curvature is added to it, so that dependent columns can be factorized."""

MAX_DAMPING_RATIO = 1e10
"""The largest factor by which the damping is assumed to exceed the curvature in any direction."""

DECREMENT_ROUNDING = 1e-16
"""A decrement below this fraction of the objective may be the gradient's rounding error."""

VALUE_ROUNDING = 1e-13
"""A step may increase the objective by this fraction, which is its rounding error."""

INTERCEPT_SAFETY_FACTOR = 10.0
"""The factor by which the intercept's part of a decrement may exceed its estimate."""
