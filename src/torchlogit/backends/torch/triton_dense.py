"""A large dense matrix on an NVIDIA GPU, whose multinomial gradient uses a Triton kernel."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor
lazy import triton

from torchlogit.backends.torch.matrices import BLOCK_ELEMENTS, TorchDense
from torchlogit.common.arrays import Precision
from torchlogit.losses import MAX_LOGIT_GAP, MAX_TRUE_CLASS_GAP, MultinomialLoss
from torchlogit.matrices import PassSums, RowData, RowFunction
lazy from torchlogit.backends.torch.triton_kernels import differentiate_multinomial

MIN_TRITON_ELEMENTS = 2**22
"""A smaller matrix does not amortize the compilation of the kernel."""

_MIN_COMPUTE_CAPABILITY = (8, 0)  # The first with bfloat16 tensor cores.
_TILE_ELEMENTS, _MAX_TILE_CLASSES = 2048, 32  # One program's logits must fit its registers.
_ALIGNMENT = 16  # Tensor cores need matrix dimensions that are multiples of this.


def supports_triton(X: Tensor) -> bool:
    """Return whether `TritonDense` can run on the dense tensor `X`, and is faster for it."""
    if not (X.is_cuda and X.is_floating_point() and X.numel() >= MIN_TRITON_ELEMENTS):
        return False
    capability = torch.cuda.get_device_capability(X.device)
    return capability >= _MIN_COMPUTE_CAPABILITY and _is_triton_available()


@cache
def _is_triton_available() -> bool:
    """Return whether Triton initializes. It is absent on Windows, and needs a C compiler."""
    try:
        triton.runtime.driver.active.get_current_device()
    except Exception:
        return False
    return True


@dataclass(frozen=True)
class TritonDense(TorchDense):
    """Replaces the multinomial gradient of `TorchDense`, and inherits every other operation."""

    def accumulate_gradient(
        self, coef: Tensor, row_function: RowFunction, precision: Precision
    ) -> PassSums:
        if not (data := row_function.get_gradient_inputs(MultinomialLoss.name)):
            return super().accumulate_gradient(coef, row_function, precision)
        with torch.cuda.device_of(self.values):
            return self._accumulate_multinomial(coef, data, getattr(torch, precision))

    def _accumulate_multinomial(self, coef: Tensor, data: RowData, dtype: torch.dtype) -> PassSums:
        """Compute the gradient one block of rows at a time.

        A float32 product runs on tensor cores as three bfloat16 products of the operands' high and
        low parts: high * high + high * low + low * high. The parts are concatenated along the
        columns, so that one matrix product sums the three terms of the logits.
        """
        (class_count, column_count), is_split = coef.shape, dtype == torch.float32
        pitch = _round_up(column_count)
        tile_classes = min(triton.next_power_of_2(class_count), _MAX_TILE_CLASSES)
        tile_rows = _TILE_ELEMENTS // tile_classes
        padded_coef = torch.nn.functional.pad(coef, (0, pitch - column_count))
        gradient, tile_sums = torch.zeros_like(padded_coef), []
        if is_split:
            high, low = _split_bfloat16(padded_coef)
            padded_coef = torch.cat([high, high, low], 1)
        block_rows = _round_up(BLOCK_ELEMENTS // (class_count + pitch))
        for start in range(0, self.row_count, block_rows):
            rows = slice(start, start + (count := min(block_rows, self.row_count - start)))
            block = coef.new_zeros((_round_up(count), pitch), dtype=dtype)
            self._standardize_into(block[:count, :column_count], rows)
            if is_split:
                high, low = _split_bfloat16(block)
                block = torch.cat([high, low, high], 1)
            logits = _multiply(padded_coef, block.T)
            if data.offsets is not None:
                logits[:, :count] += data.offsets[:, rows]
            residuals = block.new_empty((1 + is_split, *logits.shape))
            residuals[..., count:] = 0
            tile_sums.append(coef.new_empty((triton.cdiv(count, tile_rows), 2)))
            differentiate_multinomial[len(tile_sums[-1]),](
                *(logits, len(block), count, class_count, data.labels[rows]),
                None if data.weights is None else data.weights[rows],
                *(data.cached_logits[:, rows], data.cached_logits.stride(0)),
                *(residuals[0], residuals[1] if is_split else None, tile_sums[-1]),
                *(MAX_LOGIT_GAP, MAX_TRUE_CLASS_GAP, tile_rows, tile_classes),
                enable_fp_fusion=True,
            )
            products = _multiply(residuals[0], block[:, : pitch * (1 + is_split)])
            gradient += products.unflatten(1, (-1, pitch)).sum(1)
            if is_split:
                gradient += _multiply(residuals[1], block[:, :pitch])
        losses, logit_changes = torch.cat(tile_sums).T
        loss, max_logit_change = torch.stack([losses.sum(), logit_changes.max()]).tolist()
        return PassSums(gradient[:, :column_count].contiguous(), [loss], [max_logit_change])


def _round_up(size: int) -> int:
    return triton.cdiv(size, _ALIGNMENT) * _ALIGNMENT


def _split_bfloat16(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return `values` rounded to bfloat16, and the rounding error in bfloat16."""
    high = values.bfloat16()
    return high, torch.sub(values, high, out=torch.empty_like(high))


def _multiply(left: Tensor, right: Tensor) -> Tensor:
    """Return left @ right, accumulated in float32 if the operands are bfloat16."""
    return torch.mm(left, right, torch.float32) if left.dtype == torch.bfloat16 else left @ right
