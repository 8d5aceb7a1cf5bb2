"""Build a standardized objective from a matrix, labels, weights and offsets."""

import math
from dataclasses import dataclass, replace
from functools import partial

from torchlogit.common.arrays import (
    HOST,
    DeviceArray,
    copy_array,
    flatnonzero,
    get_namespace,
    take_columns,
    to_device,
    to_precision,
)
from torchlogit.common.communicator import LOCAL_COMMUNICATOR, Communicator
from torchlogit.losses import Loss, create_log_loss
from torchlogit.matrices import Matrix, Scaling, to_user_units
from torchlogit.objective.objective import Objective
from torchlogit.objective.rows import (
    ChunkStream,
    InMemoryRowSums,
    RawBatch,
    RowSums,
    StreamedRowSums,
    distribute_row_sums,
)
from torchlogit.penalties import Penalty

# Solvers assume that a row weighs about 1. A mean weight within this factor needs no rescaling.
_MAX_UNSCALED_WEIGHT = 4


@dataclass(frozen=True)
class Problem:
    """An objective in standardized parameters, and the way back to the units of the input."""

    objective: Objective
    scaling: Scaling
    null_parameters: DeviceArray
    """Approximately the best parameters among those whose coefficients are zero."""
    penalty: Penalty
    row_indices: DeviceArray | None
    """The indices of the input rows that the objective includes, or None for all of them."""
    local_matrix: Matrix | None
    """The standardized rows in this process's memory, if it has any."""

    @property
    def has_isotropic_penalty(self) -> bool:
        """Whether the penalty is alpha * norm(coef)**2 / 2 in the units of the input."""
        return not self.objective.nonsmooth and self.penalty.is_isotropic

    def scale_penalty(self, factor: float) -> Problem:
        """Return the problem with its penalty multiplied by `factor`."""
        objective, penalty = self.objective.scale_penalty(factor), self.penalty.scale(factor)
        return replace(self, objective=objective, penalty=penalty)

    def remove_bounds(self) -> Problem:
        """Return the relaxed problem, in which no parameter has a bound."""
        nonsmooth = self.objective.separable.remove_bounds()
        return replace(self, objective=replace(self.objective, nonsmooth=nonsmooth))

    def select_columns(self, indices: DeviceArray) -> Problem:
        """Return the problem on some columns, as `Objective.select_columns` does."""
        feature_count = len(indices) - self.objective.shape.layout.trailing_count
        return replace(
            self,
            objective=self.objective.select_columns(indices),
            scaling=self.scaling.select_columns(indices[:feature_count]),
            null_parameters=take_columns(self.null_parameters, indices),
        )

    def copy_curvature(self) -> Problem:
        """Return the same problem with its own cached logits, for use on another thread."""
        rows = self.objective.rows
        assert isinstance(rows, InMemoryRowSums)
        rows = replace(rows, cached_logits=copy_array(rows.cached_logits))
        return replace(self, objective=replace(self.objective, rows=rows))

    def resample(self, counts: DeviceArray) -> Problem:
        """Return the problem with each input row repeated `counts` times, and the same scaling."""
        rows = self.objective.rows
        assert isinstance(rows, InMemoryRowSums)
        counts = counts if self.row_indices is None else counts[self.row_indices]
        rows = rows.select_rows(selected := flatnonzero(counts != 0))
        if counts.max() > 1:
            weights = rows.apply_weights(to_precision(counts[selected], "float64"))
            rows = replace(rows, weights=weights)
        total_weight = len(selected) if rows.weights is None else float(rows.weights.sum())
        return replace(
            self,
            objective=replace(self.objective, rows=rows, total_weight=total_weight),
            row_indices=selected if self.row_indices is None else self.row_indices[selected],
        )

    def to_user_units(self, parameters: DeviceArray) -> tuple[DeviceArray, DeviceArray]:
        """Return the coefficients and the intercepts of `parameters`, which may be a stack."""
        objective, layout = self.objective, self.objective.shape.layout
        if objective.nonsmooth:
            parameters = objective.project(parameters)
        coef, intercept = to_user_units(layout.split(parameters)[0], self.scaling)
        if objective.nonsmooth and layout.is_redundant:  # The coefficients do not sum to zero.
            intercept = intercept - intercept.mean(-1, keepdims=True)
        return self.penalty.snap_to_bounds(coef), intercept


def build_problem(
    batch: RawBatch,
    class_totals: list[float],
    penalty: Penalty,
    fit_intercept: bool,
    *,
    loss: Loss | None = None,
    scaling: Scaling | None = None,
    stream: ChunkStream | None = None,
    communicator: Communicator = LOCAL_COMMUNICATOR,
) -> Problem:
    """Return the problem of fitting `batch`. Every rank of `communicator` must call this.

    Parameters
    ----------
    batch : RawBatch
        This rank's rows. With a `stream`, a weighted sample of them.
    class_totals : list of float
        The positive total weight of each class, over all ranks.
    loss : Loss or None
        By default, the binary or multinomial log loss.
    scaling : Scaling or None
        By default, it is estimated from a few rows.
    """
    loss = loss or create_log_loss(len(class_totals))
    batch, row_indices = batch.drop_zero_weight_rows()
    device = batch.matrix.device
    layout = loss.create_layout(batch.matrix.feature_count, fit_intercept)
    row_count = sum(communicator.all_gather(stream.row_count if stream else len(batch.labels)))
    weight_scale = sum(class_totals) / row_count
    if 1 / _MAX_UNSCALED_WEIGHT <= weight_scale <= _MAX_UNSCALED_WEIGHT:
        weight_scale = 1.0
    # In a column with a smaller scale, the penalty has more curvature than the rows.
    min_scale = math.sqrt(penalty.min_l2_weight / weight_scale / row_count)

    def describe_typical_rows() -> tuple[Scaling, list[float]]:
        indices, offsets = batch.select_typical_rows(), [0.0]
        if batch.offsets is not None:
            ordered = get_namespace(indices).sort(batch.offsets[:, indices], axis=1)
            offsets = ordered[:, (len(indices) - 1) // 2].tolist()
        estimate = scaling or batch.matrix.estimate_scaling(indices, fit_intercept, min_scale)
        return estimate if communicator.size == 1 else estimate.to_device(HOST), offsets

    scaling, median_offsets = communicator.run_on_largest_rank(
        len(batch.labels), describe_typical_rows
    )
    scaling = scaling.to_device(device)
    standardize = partial(
        RawBatch.standardize, loss=loss, weight_unit=weight_scale, scaling=scaling
    )
    local_rows = standardize(batch) if len(batch.labels) else None
    rows: RowSums | None = local_rows
    if stream and local_rows:
        shape = replace(local_rows.shape, row_count=stream.row_count, is_streamed=True)
        rows = StreamedRowSums(lambda: map(standardize, stream.read_chunks()), local_rows, shape)
    if communicator.size > 1 or rows is None:
        rows = distribute_row_sums(rows, loss, layout, device, communicator)

    null_parameters = loss.create_null_parameters(layout, class_totals, median_offsets)
    null_parameters = to_device(null_parameters, device)
    l2_weight, nonsmooth = penalty.standardize(
        null_parameters[0], layout.feature_count, weight_scale, scaling
    )
    objective = Objective(
        rows, l2_weight, sum(class_totals) / weight_scale, weight_scale, nonsmooth
    )
    local_matrix = local_rows.matrix if local_rows else None
    return Problem(objective, scaling, null_parameters, penalty, row_indices, local_matrix)
