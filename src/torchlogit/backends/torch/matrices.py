"""Dense and sparse matrices in plain PyTorch, which run on any device.

They use each loss's reference formula, so the tests compare the compiled kernels with them.
"""

import re
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, Self

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from torchlogit.common.arrays import Array, Precision
from torchlogit.matrices import (
    UNSCALED,
    PassSums,
    RowFunction,
    RowWeights,
    Scaling,
    estimate_dense_scaling,
    estimate_sparse_scaling,
)

BLOCK_ELEMENTS = 2**26
"""The number of temporary elements for one block of rows: 512 MB, enough to saturate a GPU."""

_TEMPORARIES_PER_OUTPUT = 4  # The arrays shaped like the logits that a loss formula holds at once.
_CSR_FILTER = "ignore", re.compile("Sparse CSR tensor support is in beta"), UserWarning, None, 0


@cache
def discard_csr_beta_warning() -> None:
    """Trigger and ignore the warning that PyTorch issues for the first CSR tensor of a process.

    It adds and removes one filter. `warnings.catch_warnings` would restore the whole list, and so
    undo the concurrent changes of other threads.
    """
    filters: list[object] = warnings.filters  # type: ignore[assignment]
    filters.insert(0, _CSR_FILTER)
    try:
        torch.zeros(1, 1, device="cpu").to_sparse_csr()
    finally:
        filters.remove(_CSR_FILTER)


def to_coo_tensor(csr: Any) -> Tensor:
    """Return the validated SciPy matrix `csr` as a float64 COO tensor on the CPU."""
    coo = csr.tocoo()
    indices = torch.from_numpy(np.stack(coo.coords))
    values = torch.from_numpy(coo.data.astype(np.float64))
    return torch.sparse_coo_tensor(indices, values, coo.shape, device="cpu", check_invariants=False)


def _to_csr_tensor(values: Tensor) -> Tensor:
    discard_csr_beta_warning()
    return values.to_sparse_csr()


def _read_pass_sums(gradient: Tensor, sums: Tensor, maxima: Tensor) -> PassSums:
    """Copy `sums` and `maxima` to the host in one transfer."""
    values = torch.cat([sums, maxima]).tolist()
    return PassSums(gradient, values[: len(sums)], values[len(sums) :])


@dataclass(frozen=True)
class _TorchMatrix(ABC):
    """The methods that dense and sparse tensors share."""

    values: Tensor
    scaling: Scaling = UNSCALED

    @property
    def device(self) -> torch.device:
        return self.values.device

    @property
    def row_count(self) -> int:
        return len(self.values)

    @property
    def feature_count(self) -> int:
        return self.values.shape[1]

    def select_columns(self, features: Tensor) -> Self:
        values = self.values.index_select(1, features)
        values = values.coalesce() if values.is_sparse else values
        return replace(self, values=values, scaling=self.scaling.select_columns(features))

    @abstractmethod
    def _read_block(self, rows: slice, dtype: torch.dtype) -> Tensor:
        """Return `rows` as a dense standardized tensor, with any intercept column."""

    def _iter_blocks(self, output_count: int = 1) -> Iterator[slice]:
        row_elements = self.feature_count + _TEMPORARIES_PER_OUTPUT * output_count
        step, row_count = max(1, BLOCK_ELEMENTS // row_elements), self.row_count
        return (slice(start, min(start + step, row_count)) for start in range(0, row_count, step))

    def compute_grams(self, weights: RowWeights, count: int, precision: Precision) -> Tensor:
        size = self.feature_count + self.scaling.has_intercept
        grams = torch.zeros((count, size, size), dtype=torch.float64, device=self.device)
        for rows in self._iter_blocks(count):
            # `precision` is ignored, because a float32 sum over a whole block is too inaccurate.
            block = self._read_block(rows, torch.float64)
            for gram, weight in zip(grams, weights(rows), strict=True):
                gram.addmm_(block.T * weight, block)
        return grams


@dataclass(frozen=True)
class TorchDense(_TorchMatrix):
    """Implements `Matrix` for a strided tensor, which is standardized one block at a time."""

    rows: Tensor | None = None

    @property
    def row_count(self) -> int:
        return len(self.values if self.rows is None else self.rows)

    @property
    def mean_row_length(self) -> float:
        return self.feature_count

    def _read_block(self, rows: slice, dtype: torch.dtype) -> Tensor:
        if self.scaling.center is None:
            return self._read_values(rows).to(dtype)
        shape = len(range(self.row_count)[rows]), self.feature_count + self.scaling.has_intercept
        self._standardize_into(block := self.values.new_empty(shape, dtype=dtype), rows)
        return block

    def _read_values(self, rows: slice) -> Tensor:
        return self.values[rows if self.rows is None else self.rows[rows]]

    def _standardize_into(self, block: Tensor, rows: slice) -> None:
        center, scale, raw = self.scaling.center, self.scaling.scale, self._read_values(rows)
        assert center is not None
        assert scale is not None
        features, block[:, self.feature_count :] = block[:, : self.feature_count], 1
        if raw.dtype == block.dtype:  # A center is a value of its column, so the cast is exact.
            torch.sub(raw, center.to(raw.dtype), out=features).div_(scale.to(raw.dtype))
        else:
            torch.div(raw - center, scale, out=features)

    def select_rows(self, rows: Tensor) -> Self:
        return replace(self, rows=rows if self.rows is None else self.rows[rows])

    def read_rows(self, rows: Tensor | None) -> Array:
        selected = self if rows is None else self.select_rows(rows)
        return selected._read_block(slice(None), torch.float64).cpu().numpy()

    def estimate_scaling(self, rows: Tensor, has_intercept: bool, min_scale: float) -> Scaling:
        scaling = estimate_dense_scaling(self.read_rows(rows), has_intercept, min_scale)
        return scaling.to_device(self.device)

    def standardize(self, scaling: Scaling) -> Self:
        return replace(self, scaling=scaling)

    def find_invalid_value(self, limit: float) -> tuple[int, int, float] | None:
        for rows in self._iter_blocks():
            block = self.values[rows].double()
            for row, column in (~(block.abs() <= limit)).nonzero()[:1].tolist():
                return rows.start + row, column, block[row, column].item()
        return None

    def matmul(self, coef: Tensor) -> Tensor:
        return torch.cat(
            [self._read_block(rows, coef.dtype) @ coef.T for rows in self._iter_blocks()]
        )

    def accumulate_gradient(
        self, coef: Tensor, row_function: RowFunction, precision: Precision
    ) -> PassSums:
        dtype, gradient = getattr(torch, precision), torch.zeros_like(coef)
        block_sums, block_maxima = [], []
        for rows in self._iter_blocks(len(coef)):
            block = self._read_block(rows, dtype)
            residuals, sums, maxima = row_function.apply((coef.to(dtype) @ block.T).double(), rows)
            gradient += residuals.to(dtype) @ block
            block_sums.append(sums)
            block_maxima.append(maxima)
        sums, maxima = torch.stack(block_sums).sum(0), torch.stack(block_maxima).amax(0)
        return _read_pass_sums(gradient, sums, maxima)

    def compute_gram_diagonal(self, weights: RowWeights) -> Tensor:
        size = self.feature_count + self.scaling.has_intercept
        diagonal = torch.zeros(size, dtype=torch.float64, device=self.device)
        for rows in self._iter_blocks():
            diagonal += weights(rows) @ self._read_block(rows, torch.float64).square()
        return diagonal


@dataclass(frozen=True)
class TorchSparse(_TorchMatrix):
    """Implements `Matrix` for a coalesced float64 COO tensor, with `scaling` already applied."""

    @property
    def mean_row_length(self) -> float:
        return len(self.values.values()) / max(self.row_count, 1)

    @cached_property
    def _csr(self) -> Tensor:
        return _to_csr_tensor(self.values)

    @cached_property
    def _transposed_csr(self) -> Tensor:
        """A CSR copy of X.T, since products with a transposed view are far slower."""
        return _to_csr_tensor(self.values.t().coalesce())

    def _read_block(self, rows: slice, dtype: torch.dtype) -> Tensor:
        block = self.values.narrow_copy(0, rows.start, rows.stop - rows.start).to_dense()
        return torch.nn.functional.pad(block, (0, self.scaling.has_intercept), value=1).to(dtype)

    def _sum_weighted_rows(self, transposed: Tensor, weights: Tensor) -> Tensor:
        """Return weights @ transposed.T, followed by the total weights if there is an intercept."""
        sums = (transposed @ weights.T.contiguous()).T
        if self.scaling.has_intercept:
            return torch.cat([sums, weights.sum(1, keepdim=True)], 1)
        return sums.contiguous()

    def select_rows(self, rows: Tensor) -> Self:
        return replace(self, values=self.values.index_select(0, rows).coalesce())

    def read_rows(self, rows: Tensor | None) -> Array:
        return (self if rows is None else self.select_rows(rows)).values.to_dense().cpu().numpy()

    def estimate_scaling(self, rows: Tensor, has_intercept: bool, min_scale: float) -> Scaling:
        sample = self.select_rows(rows).values.cpu()
        csr = csr_array((sample.values().numpy(), sample.indices().numpy()), shape=sample.shape)
        return estimate_sparse_scaling(csr, has_intercept, min_scale).to_device(self.device)

    def standardize(self, scaling: Scaling) -> Self:
        if scaling.center is None or scaling.scale is None:
            return replace(self, scaling=scaling)
        # Every row gets an entry of -center in each centered column, and coalescing sums them.
        all_rows = torch.arange(self.row_count, device=self.device)
        shifts = torch.cartesian_prod(all_rows, scaling.center.nonzero()[:, 0]).T
        indices = torch.cat([self.values.indices(), shifts], 1)
        entries = torch.cat([self.values.values(), -scaling.center[shifts[1]]])
        values = torch.sparse_coo_tensor(
            indices, entries, self.values.shape, check_invariants=False
        )
        values = values.coalesce()
        values.values().div_(scaling.scale[values.indices()[1]])
        return replace(self, values=values, scaling=scaling)

    def find_invalid_value(self, limit: float) -> tuple[int, int, float] | None:
        values = self.values.values()
        for (entry,) in (~(values.abs() <= limit)).nonzero()[:1].tolist():
            row, column = self.values.indices()[:, entry].tolist()
            return row, column, values[entry].item()
        return None

    def matmul(self, coef: Tensor) -> Tensor:
        return self._csr @ coef.T.contiguous()

    def accumulate_gradient(
        self, coef: Tensor, row_function: RowFunction, precision: Precision
    ) -> PassSums:
        logits = self.matmul(coef[:, : self.feature_count]).T
        if self.scaling.has_intercept:
            logits = logits + coef[:, -1:]
        residuals, sums, maxima = row_function.apply(logits, slice(None))
        return _read_pass_sums(
            self._sum_weighted_rows(self._transposed_csr, residuals), sums, maxima
        )

    def compute_gram_diagonal(self, weights: RowWeights) -> Tensor:
        squares = self._transposed_csr * self._transposed_csr
        return self._sum_weighted_rows(squares, weights(slice(None))[None])[0]
