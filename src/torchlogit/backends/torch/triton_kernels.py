"""The multinomial log loss in Triton. `losses.multinomial` has the reference formula."""

import triton
import triton.language as tl


@triton.jit
def _log1p(x: tl.tensor) -> tl.tensor:
    """Return log(1 + x), by its Taylor series where 1 + x would lose the low bits of x."""
    return tl.where(x < 1e-5, x * (1 - x * (0.5 - x / 3)), tl.log(1 + x))


@triton.jit
def _load_logits(
    logits: tl.tensor, pitch: tl.tensor, k: tl.tensor, rows: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    return tl.load(logits + k[:, None] * pitch + rows[None, :], mask, -float("inf"))


@triton.jit
def _compute_odds(gap: tl.tensor, MAX_LOGIT_GAP: tl.constexpr) -> tl.tensor:
    return tl.where(gap <= -MAX_LOGIT_GAP, 0.0, tl.exp(gap))


@triton.jit(do_not_specialize=["row_count", "cache_pitch"])
def differentiate_multinomial(
    logits: tl.tensor,
    pitch: tl.tensor,
    row_count: tl.tensor,
    class_count: tl.tensor,
    labels: tl.tensor,
    weights: tl.tensor,
    cached_logits: tl.tensor,
    cache_pitch: tl.tensor,
    residuals: tl.tensor,
    residual_errors: tl.tensor,
    tile_sums: tl.tensor,
    MAX_LOGIT_GAP: tl.constexpr,
    MAX_TRUE_CLASS_GAP: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_CLASSES: tl.constexpr,
) -> None:
    """Compute the `residuals` of `logits`, shaped (classes, rows), and update `cached_logits`.

    Each program handles TILE_ROWS rows, and writes their loss and their largest logit change to
    `tile_sums`. `residual_errors`, unless None, receives the rounding errors of `residuals`.
    `pitch` is the stride between classes, and `cache_pitch` is that of `cached_logits`.
    """
    rows = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    is_row, class_offsets = rows < row_count, tl.arange(0, TILE_CLASSES).to(tl.int64)
    label = tl.load(labels + rows, is_row, 0).to(tl.int64)
    true_logit = tl.load(logits + label * pitch + rows, is_row, 0.0)
    weight = is_row.to(true_logit.dtype)
    if weights is not None:
        weight = tl.load(weights + rows, is_row, 0.0).to(true_logit.dtype)

    # An online softmax: the sum is rescaled whenever the maximum grows.
    max_logit, other_odds = true_logit, tl.zeros_like(true_logit)
    for first in range(0, class_count, TILE_CLASSES):
        k = first + class_offsets
        is_other = (k < class_count)[:, None] & is_row[None, :] & (k[:, None] != label[None, :])
        tile = _load_logits(logits, pitch, k, rows, is_other)
        new_max = tl.maximum(max_logit, tl.max(tile, 0))
        other_odds = other_odds * _compute_odds(max_logit - new_max, MAX_LOGIT_GAP) + tl.sum(
            _compute_odds(tile - new_max[None, :], MAX_LOGIT_GAP), 0
        )
        max_logit = new_max
    true_odds = _compute_odds(true_logit - max_logit, MAX_LOGIT_GAP)
    factor = weight / (other_odds + true_odds)
    max_change = tl.zeros((TILE_CLASSES, TILE_ROWS), tl.float32)

    for first in range(0, class_count, TILE_CLASSES):
        k = first + class_offsets
        mask, is_true = (k < class_count)[:, None] & is_row[None, :], k[:, None] == label[None, :]
        gap = _load_logits(logits, pitch, k, rows, mask) - max_logit[None, :]
        odds = _compute_odds(gap, MAX_LOGIT_GAP)
        residual = tl.where(is_true, -other_odds[None, :], odds) * factor[None, :]
        indices = k[:, None] * pitch + rows[None, :]
        rounded = residual.to(residuals.dtype.element_ty)
        tl.store(residuals + indices, rounded, mask)
        if residual_errors is not None:
            tl.store(residual_errors + indices, residual - rounded.to(residual.dtype), mask)
        min_gap = tl.where(is_true, -MAX_TRUE_CLASS_GAP, -MAX_LOGIT_GAP)
        clipped = tl.maximum(gap, min_gap).to(tl.float32)
        cached = cached_logits + k[:, None] * cache_pitch + rows[None, :]
        change = tl.where(mask, tl.abs(clipped - tl.load(cached, mask)), 0.0)
        max_change = tl.maximum(max_change, change)
        tl.store(cached, clipped, mask)

    losses = _log1p((other_odds + (true_odds - 1)).to(tl.float64)) + (max_logit - true_logit)
    tl.store(tile_sums + 2 * tl.program_id(0), tl.sum(weight * losses))
    tl.store(tile_sums + 2 * tl.program_id(0) + 1, tl.max(max_change).to(tl.float64))
