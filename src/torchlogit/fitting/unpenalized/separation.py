"""Prove separation by linear programming, and find the columns that cause it.

A *pair* is a row and a class other than its own. Its *margin* is the row's own logit minus that
class's logit. The data are separated if some direction in parameter space raises the margins of
some pairs and lowers none (Albert and Anderson, 1984). The likelihood then has no maximum.
"""

from dataclasses import dataclass

import numpy as np
lazy from scipy import sparse
lazy from scipy.linalg import null_space
lazy from scipy.optimize import linprog

from torchlogit.common.arrays import Array
from torchlogit.fitting.unpenalized.rank import TINY

MIN_SEPARATED_MARGIN = 12.0  # A fit drives the margin of every separated pair far beyond this.
NULL_SPACE_TOLERANCE = 1e-9  # A smaller relative singular value counts as zero.
ZERO_TOLERANCE = 1e-7  # A smaller product of unit vectors counts as zero.
MIN_RELATIVE_EFFECT = 1e-6  # A relatively smaller entry of a direction is rounding error.
CONSTRAINT_CHUNK_SIZE = 300  # Pairs that are added to a linear program at a time.
MAX_PRUNED_COEFFICIENTS = 30  # Pruning solves one linear program for each coefficient.


@dataclass(frozen=True)
class Separation:
    """A proof of separation, with its effect on the coefficients."""

    undetermined_directions: Array
    """Shape (parameters, directions): a basis that changes only the margins of separated pairs."""
    direction: Array
    """A sparse direction of the coefficients that raises the margin of every separated pair."""
    is_undetermined: Array
    """A mask of the coefficients that change along `undetermined_directions`."""
    row_count: int
    """The number of rows with a separated pair."""
    is_complete: bool
    """Whether every pair is separated. Otherwise the separation is quasi-complete."""


def find_separation(
    design: Array, class_indices: Array, logits: Array, coefficient_map: Array, scales: Array
) -> Separation | None:
    """Return the separation among the pairs to which the fitted `logits` give a large margin.

    `coefficient_map` maps parameters to coefficients. `scales` has the scale of each coefficient's
    column, and 0 for an intercept, to omit it from the L1 norm that makes the direction sparse.
    """
    class_count = logits.shape[1]
    rows, other_classes = (np.arange(class_count) != class_indices[:, None]).nonzero()
    own_classes = class_indices[rows]
    is_candidate = logits[rows, own_classes] - logits[rows, other_classes] > MIN_SEPARATED_MARGIN
    if not is_candidate.any():
        return None

    # Each row of `gradients` is the gradient of a margin. Equilibrate its rows and columns.
    indicators = np.eye(class_count)[:, 1:]
    signs = indicators[own_classes] - indicators[other_classes]
    gradients = (signs[:, :, None] * design[rows, None, :]).reshape(len(rows), -1)
    gradients /= _compute_norms(gradients, axis=1)[:, None]
    gradients /= (column_norms := _compute_norms(gradients, axis=0))
    gradients /= _compute_norms(gradients, axis=1)[:, None]
    coefficient_map = coefficient_map / column_norms

    while True:
        # Search the directions that leave the other pairs' margins unchanged. If none raises all
        # candidates, keep only the separable candidates and repeat.
        basis = null_space(np.linalg.qr(gradients[~is_candidate], "r"), NULL_SPACE_TOLERANCE)
        margins = gradients[is_candidate] @ basis
        can_change = np.abs(margins).max(1, initial=0) > ZERO_TOLERANCE
        if not can_change.any():
            return None
        basis_coefficients = coefficient_map @ basis
        effects = scales[:, None] * basis_coefficients
        if (combination := _find_sparse_direction(margins[can_change], effects)) is not None:
            break
        if (is_separable := _find_separable_pairs(margins)).all():
            return None
        is_candidate[is_candidate] = is_separable
    is_candidate[is_candidate] = can_change

    direction = basis_coefficients @ combination
    sensitivities = _compute_norms(basis_coefficients, axis=1, minimum=0)
    return Separation(
        undetermined_directions=basis / column_norms[:, None],
        direction=np.where(_is_nonzero(direction * scales), direction, 0),
        is_undetermined=sensitivities / _compute_norms(coefficient_map, axis=1) > ZERO_TOLERANCE,
        row_count=len(np.unique(rows[is_candidate])),
        is_complete=bool(is_candidate.all()),
    )


def _compute_norms(matrix: Array, axis: int, minimum: float = TINY) -> Array:
    return np.linalg.norm(matrix, axis=axis).clip(min=minimum)


def _is_nonzero(effects: Array) -> Array:
    return np.abs(effects) > MIN_RELATIVE_EFFECT * np.abs(effects).max()


def _find_sparse_direction(margins: Array, effects: Array) -> Array | None:
    """Return d with `margins @ d > 0` and few nonzero entries in `effects @ d`, if one exists.

    It minimizes their L1 norm, and then tries to set each entry to zero, smallest first.
    """
    effects = effects / np.abs(effects).max(initial=TINY)
    if (direction := _minimize_l1_norm(margins, effects, np.zeros(len(effects), bool))) is None:
        return None
    magnitudes = np.abs(effects @ direction)
    is_fixed = ~_is_nonzero(magnitudes)
    if len(nonzero := np.flatnonzero(~is_fixed)) > MAX_PRUNED_COEFFICIENTS:
        return direction
    for index in nonzero[magnitudes[nonzero].argsort()][:-1]:
        is_fixed[index] = True
        if (sparser := _minimize_l1_norm(margins, effects, is_fixed)) is None:
            is_fixed[index] = False
        else:
            direction = sparser
    return direction


def _minimize_l1_norm(margins: Array, effects: Array, is_fixed: Array) -> Array | None:
    """Minimize sum(abs(effects @ d)) subject to `margins @ d >= 1`. Return None if infeasible.

    The effects marked in `is_fixed` must be zero. To keep the program small, it starts from a
    subset of the margin constraints, and adds any others whose margin falls below 0.5.
    """
    (effect_count, dimension), identity = effects.shape, sparse.eye_array(len(effects))
    active = np.arange(0, len(margins), len(margins) // CONSTRAINT_CHUNK_SIZE + 1)
    while True:
        constraints = [[-margins[active], None], [effects, -identity], [-effects, -identity]]
        result = linprog(
            np.r_[np.zeros(dimension), np.ones(effect_count)],
            sparse.block_array(constraints),
            np.r_[-np.ones(len(active)), np.zeros(2 * effect_count)],
            bounds=[(None, None)] * dimension + [(0, 0 if fixed else None) for fixed in is_fixed],
        )
        if not result.success:
            return None
        attained = margins @ result.x[:dimension]
        attained[active] = np.inf
        smallest = attained.argsort()[:CONSTRAINT_CHUNK_SIZE]
        if not len(violated := smallest[attained[smallest] < 0.5]):
            return np.asarray(result.x[:dimension])
        active = np.r_[active, violated]


def _find_separable_pairs(margins: Array) -> Array:
    """Mark the largest set of pairs whose margins one direction raises while it lowers none."""
    distinct, inverse = np.unique(margins.round(12), axis=0, return_inverse=True)
    pair_count, dimension = distinct.shape
    # Maximize sum(t) subject to margins @ d >= t and 0 <= t <= 1. Each t ends at 0 or 1.
    result = linprog(
        np.r_[np.zeros(dimension), -np.ones(pair_count)],
        sparse.hstack([-distinct, sparse.eye_array(pair_count)]),
        np.zeros(pair_count),
        bounds=[(None, None)] * dimension + [(0, 1)] * pair_count,
    )
    return (result.x[dimension:] > 0.5)[inverse] if result.success else np.zeros(len(margins), bool)
