"""Sums over the rows of several processes, with one all-reduce for each pass."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from torchlogit.common.arrays import (
    Device,
    DeviceArray,
    Precision,
    get_device_namespace,
    get_namespace,
    to_device,
)
from torchlogit.common.communicator import Communicator
from torchlogit.losses import Loss, ParameterLayout
from torchlogit.objective.rows.protocol import LossSums, ProblemShape, RowSums

_MIN_SAMPLE_ROWS_PER_RANK = 2000  # Rows are drawn in blocks, so a smaller sample could be empty.


def distribute_row_sums(
    local: RowSums | None,
    loss: Loss,
    layout: ParameterLayout,
    device: Device,
    communicator: Communicator,
) -> DistributedRowSums:
    """Combine the `local` sums of all ranks. All must call this, with None if they have no rows."""
    shape = local.shape if local else ProblemShape(0, 0, layout)
    sizes = np.array([shape.row_count, shape.row_count * shape.mean_row_length, shape.is_streamed])
    totals = communicator.all_reduce_sum(to_device(sizes.astype(np.float64), device))
    row_count, value_count, stream_count = totals.tolist()
    shape = ProblemShape(round(row_count), value_count / row_count, layout, stream_count > 0)
    return DistributedRowSums(local, loss, shape, device, communicator)


@dataclass(frozen=True)
class DistributedRowSums:
    """Implements `RowSums`. Every rank receives the same sums, so all take the same steps."""

    local: RowSums | None
    loss: Loss
    shape: ProblemShape
    device: Device
    communicator: Communicator

    def _all_reduce(self, compute: Callable[[RowSums], DeviceArray], *shape: int) -> DeviceArray:
        """Return the sum of `compute` over the ranks. If it fails on one rank, all raise.

        A failing rank still joins the all-reduce, and sets the last element of `message` as a flag.
        """
        xp = get_device_namespace(self.device)
        message = xp.zeros(math.prod(shape) + 1, dtype=xp.float64, device=self.device)
        errors: list[Exception] = []
        try:
            if self.local:
                message[:-1].reshape(shape)[...] = compute(self.local)
        except Exception as error:
            errors.append(error)
            message[-1] = 1

        def raise_local_error() -> None:
            if errors:
                raise errors[0]

        if (message := self.communicator.all_reduce_sum(message))[-1]:
            self.communicator.run_and_gather(raise_local_error)
        return message[:-1].reshape(shape)

    def evaluate(self, parameters: DeviceArray, precision: Precision) -> LossSums:
        size, communicator = math.prod(parameters.shape), self.communicator

        def pack_sums(rows: RowSums) -> DeviceArray:
            gradient, [loss], [max_logit_change] = rows.evaluate(parameters, precision)
            # Each rank has its own element for the logit change, so a sum also gives the maximum.
            scalars = np.zeros(1 + communicator.size)
            scalars[0], scalars[1 + communicator.rank] = loss, max_logit_change
            parts = [gradient.ravel(), to_device(scalars, self.device)]
            return get_namespace(gradient).concat(parts)

        total = self._all_reduce(pack_sums, size + 1 + communicator.size)
        loss, *logit_changes = total[size:].tolist()
        return LossSums(total[:size].reshape(parameters.shape), [loss], [max(logit_changes)])

    def hessian_vector_product(self, direction: DeviceArray, precision: Precision) -> DeviceArray:
        return self._all_reduce(
            lambda rows: rows.hessian_vector_product(direction, precision), *direction.shape
        )

    def compute_hessian(self, precision: Precision) -> DeviceArray:
        size = self.shape.free_parameter_count
        return self._all_reduce(lambda rows: rows.compute_hessian(precision), size, size)

    def compute_curvature_sums(self, precision: Precision) -> DeviceArray:
        shape = self.shape.output_count, self.shape.column_count
        return self._all_reduce(lambda rows: rows.compute_curvature_sums(precision), *shape)

    def compute_curvature_totals(self) -> DeviceArray:
        output_count = self.shape.output_count
        return self._all_reduce(lambda rows: rows.compute_curvature_totals(), output_count, 1)

    def compute_pooled_gram(self, precision: Precision) -> DeviceArray:
        size = self.shape.column_count
        return self._all_reduce(lambda rows: rows.compute_pooled_gram(precision), size, size)

    def compute_pooled_diagonal(self) -> DeviceArray:
        return self._all_reduce(
            lambda rows: rows.compute_pooled_diagonal(), self.shape.column_count
        )

    def sample_rows(self, count: int) -> DistributedRowSums:
        local, fraction = self.local, count / self.shape.row_count
        if local:
            local_count = round(fraction * local.shape.row_count)
            local = local.sample_rows(max(local_count, _MIN_SAMPLE_ROWS_PER_RANK))
        layout = self.shape.layout
        return distribute_row_sums(local, self.loss, layout, self.device, self.communicator)

    def select_columns(self, columns: DeviceArray) -> DistributedRowSums:
        local, layout = self.local and self.local.select_columns(columns), self.shape.layout
        layout = layout._replace(feature_count=len(columns) - layout.trailing_count)
        return distribute_row_sums(local, self.loss, layout, self.device, self.communicator)
