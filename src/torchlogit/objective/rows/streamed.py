"""Sums over rows that are read again, chunk by chunk, in every pass.

No per-row state is stored, so the rows may arrive in any order. Each pass first reevaluates a chunk
at the previous parameters, which restores its curvature and detects a source that has changed.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torchlogit.common.arrays import (
    Device,
    DeviceArray,
    Precision,
    copy_array,
    get_namespace,
    take_columns,
)
from torchlogit.common.errors import InputError
from torchlogit.losses import Loss
from torchlogit.objective.rows.in_memory import InMemoryRowSums
from torchlogit.objective.rows.protocol import LossSums, ProblemShape
from torchlogit.objective.rows.raw_batch import RawBatch

# If step @ hessian @ step is below this, the solver will reuse its Hessian, so `evaluate` does not
# compute a new one.
_MAX_FINAL_STEP = 1e-3
_REORDERING_TOLERANCE = 1e-10  # The relative change in the loss from another order of summation.


class ChunkStream(NamedTuple):
    """A source that can be read repeatedly. It yields no zero weight and no empty chunk."""

    read_chunks: Callable[[], Iterator[RawBatch]]
    row_count: int


def create_changed_source_error(difference: str) -> InputError:
    """Return the error for a source whose rows differ between passes."""
    return InputError(
        f"The source changed between passes: {difference}. An exact fit reads it several times, "
        "and needs the same rows each time, in any order. Turn off random augmentation, sampling "
        "and drop_last."
    )


class _CachedHessian(NamedTuple):
    owner: StreamedRowSums
    """The object that computed it. Another column selection has a different Hessian."""
    precision: Precision
    hessian: DeviceArray


@dataclass
class _LastEvaluation:
    """The state that a stream shares with every result of its `select_columns`."""

    parameters: DeviceArray | None = None
    loss: float = math.nan
    cached_hessian: _CachedHessian | None = None
    needs_float64: bool = False
    """Whether a solver has found a float32 Hessian too imprecise."""


@dataclass(frozen=True, eq=False)
class StreamedRowSums:
    """Implements `RowSums` by adding up the `InMemoryRowSums` of each chunk."""

    read_chunks: Callable[[], Iterator[InMemoryRowSums]]
    sampled_rows: InMemoryRowSums
    """A weighted sample that stays in memory, with all columns."""
    shape: ProblemShape
    selected_columns: DeviceArray | None = None
    _last: _LastEvaluation = field(default_factory=_LastEvaluation)

    @property
    def loss(self) -> Loss:
        return self.sampled_rows.loss

    @property
    def device(self) -> Device:
        return self.sampled_rows.device

    def _iter_chunks(self) -> Iterator[InMemoryRowSums]:
        """Yield each chunk, with all columns and with the curvature of the last evaluation."""
        last, loss = self._last, 0.0
        for chunk in self.read_chunks():
            if last.parameters is not None:
                loss += chunk.evaluate(last.parameters, "float64").losses[0]
            yield chunk
        is_unchanged = math.isclose(loss, last.loss, rel_tol=_REORDERING_TOLERANCE)
        if math.isfinite(last.loss) and not is_unchanged:
            raise create_changed_source_error("its values differ")

    def _restrict(self, rows: InMemoryRowSums) -> InMemoryRowSums:
        columns = self.selected_columns
        return rows if columns is None else rows.select_columns(columns)

    def _sum_chunks(self, compute: Callable[[InMemoryRowSums], DeviceArray]) -> DeviceArray:
        parts = (compute(self._restrict(chunk)) for chunk in self._iter_chunks())
        return sum(parts, next(parts))

    def evaluate(self, parameters: DeviceArray, precision: Precision) -> LossSums:
        xp, last = get_namespace(parameters), self._last
        columns = slice(None) if self.selected_columns is None else self.selected_columns
        full_shape = len(parameters), self.sampled_rows.shape.column_count
        full = xp.zeros(full_shape, dtype=xp.float64, device=parameters.device)
        full[:, columns] = parameters
        hessian_precision = "float64" if last.needs_float64 else self.shape.hessian_precision
        caches_hessian = self.shape.caches_hessian and not self._is_final_step(full, columns)
        gradient, loss, max_logit_change, hessian = xp.zeros_like(full), 0.0, 0.0, None
        if caches_hessian:
            size = self.shape.free_parameter_count
            hessian = xp.zeros((size, size), dtype=xp.float64, device=parameters.device)
        for chunk in self._iter_chunks():
            # `precision` is ignored, since the next pass must reproduce this loss in float64.
            sums = chunk.evaluate(full, "float64")
            gradient += sums.gradient
            loss += sums.losses[0]
            max_logit_change = max(max_logit_change, sums.max_logit_changes[0])
            if hessian is not None:
                hessian += self._restrict(chunk).compute_hessian(hessian_precision)
        last.parameters, last.loss, last.cached_hessian = full, loss, None
        if hessian is not None:
            last.cached_hessian = _CachedHessian(self, hessian_precision, hessian)
        if self.selected_columns is not None:
            gradient = take_columns(gradient, self.selected_columns)
        return LossSums(gradient, [loss], [max_logit_change])

    def _is_final_step(self, parameters: DeviceArray, columns: DeviceArray | slice) -> bool:
        """Return whether the step to `parameters` is so short that no new Hessian is needed."""
        previous, cached = self._last.parameters, self._last.cached_hessian
        if previous is None or cached is None or cached.owner is not self:
            return False
        step = (parameters - previous)[:, columns]
        free_step = (step[1:] - step[0] if self.shape.layout.is_redundant else step).ravel()
        return float(free_step @ cached.hessian @ free_step) < _MAX_FINAL_STEP

    def compute_hessian(self, precision: Precision) -> DeviceArray:
        cached = self._last.cached_hessian
        if cached and cached.owner is self and cached.precision in (precision, "float64"):
            return copy_array(cached.hessian)
        self._last.needs_float64 |= precision == "float64"
        return self._sum_chunks(lambda rows: rows.compute_hessian(precision))

    def hessian_vector_product(self, direction: DeviceArray, precision: Precision) -> DeviceArray:
        return self._sum_chunks(lambda rows: rows.hessian_vector_product(direction, precision))

    def compute_curvature_sums(self, precision: Precision) -> DeviceArray:
        return self._sum_chunks(lambda rows: rows.compute_curvature_sums(precision))

    def compute_curvature_totals(self) -> DeviceArray:
        return self._sum_chunks(InMemoryRowSums.compute_curvature_totals)

    def compute_pooled_gram(self, precision: Precision) -> DeviceArray:
        return self._sum_chunks(lambda rows: rows.compute_pooled_gram(precision))

    def compute_pooled_diagonal(self) -> DeviceArray:
        return self._sum_chunks(InMemoryRowSums.compute_pooled_diagonal)

    def sample_rows(self, count: int) -> InMemoryRowSums:
        """Return the sample that is in memory, regardless of `count`."""
        return self._restrict(self.sampled_rows)

    def select_columns(self, columns: DeviceArray) -> StreamedRowSums:
        if self.selected_columns is not None:
            columns = self.selected_columns[columns]
        sample_shape = self.sampled_rows.select_columns(columns).shape
        shape = replace(sample_shape, row_count=self.shape.row_count, is_streamed=True)
        return replace(self, shape=shape, selected_columns=columns)
