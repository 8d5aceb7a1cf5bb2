"""The Hessian in a subset of the parameters, for an L1 penalty that holds the others at zero."""

from itertools import pairwise

import numpy as np

from torchlogit.common.arrays import Array
from torchlogit.losses import MultinomialLoss
from torchlogit.objective.rows.in_memory import InMemoryRowSums, get_host_matrix
lazy from torchlogit.backends.cpu import NumbaDense

_CHUNK_ELEMENTS = 2**22  # The rows are copied in chunks of 32 MB.
_MAX_BLAS_PRODUCTS = 5_000_000  # Up to this many multiplications, NumPy is faster than a kernel.


def compute_partial_hessian(rows: InMemoryRowSums, mask: Array) -> Array:
    """Return the Hessian with respect to parameters[mask], for `rows` in host memory.

    `mask` is shaped like the parameters, and includes the columns after the coefficients.
    """
    [active_columns] = mask.any(0).nonzero()
    if len(active_columns) < rows.shape.column_count:
        rows, mask = rows.select_columns(active_columns), mask[:, active_columns]
    if rows.loss.output_count == 1:
        return rows.compute_hessian("float64")
    loss, matrix = rows.loss, get_host_matrix(rows)
    assert isinstance(loss, MultinomialLoss)
    assert matrix is not None
    classes, columns = mask.nonzero()
    hessian = np.zeros((len(columns), len(columns)))
    class_bounds, chunk_rows = [0, *mask.sum(1).cumsum().tolist()], _CHUNK_ELEMENTS // len(columns)
    for first in range(0, matrix.row_count, chunk_rows):
        chunk = slice(first, min(first + chunk_rows, matrix.row_count))
        weights = np.ones(chunk.stop - first) if rows.weights is None else rows.weights[chunk]
        cached_logits = rows.cached_logits[:, chunk]
        transposed = np.ones((len(active_columns), len(weights)))
        selected = matrix.select_rows(np.arange(first, chunk.stop))
        selected.copy_into(transposed[: matrix.feature_count].T)
        values = transposed[columns]
        # The block of classes k and j weights each row by -p[k] * p[j].
        blocks = _compute_gram(values * loss.recover_probabilities(cached_logits)[classes], weights)
        blocks *= -1
        variances = loss.compute_hessian_diagonal(cached_logits) * weights
        for (start, stop), class_weights in zip(pairwise(class_bounds), variances, strict=True):
            if start < stop:  # Recompute the diagonal block, to avoid cancellation in p - p * p.
                blocks[start:stop, start:stop] = _compute_gram(values[start:stop], class_weights)
        hessian += blocks
    return hessian


def _compute_gram(columns: Array, weights: Array) -> Array:
    """Return columns @ diag(weights) @ columns.T."""
    if len(columns) * columns.size <= _MAX_BLAS_PRODUCTS:
        return (columns * weights) @ columns.T
    grams = NumbaDense(columns.T).compute_grams(lambda rows: weights[None, rows], 1, "float64")
    return grams[0]
