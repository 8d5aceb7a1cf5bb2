"""Sums over rows that are all in host memory or on one device."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from torchlogit.backends.cpu import (
    CsrMatrix,
    HostMatrix,
    compute_row_curvatures,
    create_loss_kernel,
    find_loss_kernel,
)
from torchlogit.common.arrays import (
    Device,
    DeviceArray,
    Precision,
    flatnonzero,
    get_diagonal,
    get_namespace,
    take_columns,
    to_device,
    to_precision,
)
from torchlogit.losses import Loss
from torchlogit.losses.protocol import (
    GRADIENT,
    HESSIAN_BLOCKS,
    HESSIAN_DIAGONAL,
    HESSIAN_PRODUCT,
    HESSIAN_TRACE,
)
from torchlogit.matrices import Matrix, RowData, RowWeights
from torchlogit.objective.rows.protocol import LossSums, ProblemShape, RowSums
lazy from torchlogit.backends.cpu.kernels.loss_kernel import LossKernel

MIN_CLASS_FRACTION = 0.2
"""`sample_rows(count)` targets at least this fraction of count / class_count rows per class."""

_SAMPLE_RUN_LENGTH = 64  # Consecutive rows share one random draw, so they are read contiguously.
_CHUNK_ELEMENTS = 2**16  # Limits the size of the temporary arrays on the host.
_ALL = slice(None)


@dataclass(frozen=True)
class InMemoryRowSums:
    """Implements `RowSums` for a standardized matrix. All its arrays are on the matrix's device."""

    matrix: Matrix
    loss: Loss
    labels: DeviceArray
    """The int32 class indices."""
    weights: DeviceArray | None
    """The float64 row weights, all positive."""
    offsets: DeviceArray | None
    """The float64 offsets of the logits, shaped (outputs, rows)."""
    cached_logits: DeviceArray
    """The float32 values from `Loss.differentiate` that determine each row's curvature, shaped
    (models * loss.cached_logit_count, rows). Each evaluation overwrites them."""

    @cached_property
    def shape(self) -> ProblemShape:
        matrix = self.matrix
        layout = self.loss.create_layout(matrix.feature_count, matrix.scaling.has_intercept)
        return ProblemShape(matrix.row_count, matrix.mean_row_length, layout)

    @property
    def device(self) -> Device:
        return self.matrix.device

    @property
    def model_count(self) -> int:
        """The number of models in one evaluation, which is 1 except after `replicate_models`."""
        return len(self.cached_logits) // self.loss.cached_logit_count

    def evaluate(self, parameters: DeviceArray, precision: Precision) -> LossSums:
        return self._run_pass(GRADIENT, parameters, precision)

    def hessian_vector_product(self, direction: DeviceArray, precision: Precision) -> DeviceArray:
        return self._run_pass(HESSIAN_PRODUCT, direction, precision).gradient

    def _run_pass(self, task: int, parameters: DeviceArray, precision: Precision) -> LossSums:
        layout = self.shape.layout
        linear, extra = layout.split(parameters)
        row_function = _LossRowFunction(self, task, extra)
        gradient, sums, maxima = self.matrix.accumulate_gradient(linear, row_function, precision)
        losses, extra_gradient = sums[: len(maxima)], sums[len(maxima) :]
        if extra is not None:
            gradient = layout.join(gradient, to_device(np.array(extra_gradient), self.device))
        return LossSums(gradient, losses, maxima)

    def compute_hessian(self, precision: Precision) -> DeviceArray:
        block_count, free_count = self.shape.hessian_block_count, self.shape.free_output_count
        weights = self._create_row_weights(HESSIAN_BLOCKS, block_count)
        blocks = self.matrix.compute_grams(weights, block_count, precision)
        if free_count == 1:
            return self._insert_extra_rows(blocks[0], precision)
        size = blocks.shape[1]
        hessian = self._create_zeros(free_count, size, free_count, size)
        for k in range(free_count):
            # The blocks (k, 0) to (k, k) are consecutive. Each is symmetric, and also fills (j, k).
            first = k * (k + 1) // 2
            hessian[k, :, : k + 1] = blocks[first : first + k + 1].swapaxes(0, 1)
            hessian[:k, :, k] = blocks[first : first + k]
        return hessian.reshape(free_count * size, -1)

    def compute_curvature_sums(self, precision: Precision) -> DeviceArray:
        zeros = self._create_zeros(self.loss.output_count, self.shape.column_count)
        return self._run_pass(HESSIAN_DIAGONAL, zeros, precision).gradient

    def compute_curvature_totals(self) -> DeviceArray:
        totals = self._create_zeros(self.loss.output_count, 1)
        for rows in self._split_rows(_CHUNK_ELEMENTS // len(self.cached_logits) + 1):
            curvatures = self.loss.compute_hessian_diagonal(self.cached_logits[:, rows])
            totals += self.apply_weights(curvatures, rows).sum(1, keepdims=True)
        return totals

    def _split_rows(self, chunk_rows: int) -> list[slice]:
        """Return slices of `chunk_rows` rows on the host, and one slice on a device."""
        step = chunk_rows if get_host_matrix(self) else len(self.labels)
        return [slice(start, start + step) for start in range(0, len(self.labels), step)]

    def compute_pooled_gram(self, precision: Precision) -> DeviceArray:
        grams = self.matrix.compute_grams(self._create_row_weights(HESSIAN_TRACE, 1), 1, precision)
        return self._insert_extra_rows(grams[0], precision)

    def compute_pooled_diagonal(self) -> DeviceArray:
        weights, layout = self._create_row_weights(HESSIAN_TRACE, 1), self.shape.layout
        diagonal = self.matrix.compute_gram_diagonal(lambda rows: weights(rows)[0])
        if not layout.extra_count:
            return diagonal
        extra_block = self._compute_extra_rows("float64")[:, layout.feature_count :]
        return layout.join(diagonal[None], get_diagonal(extra_block[:, : layout.extra_count]))[0]

    def _create_zeros(self, *shape: int) -> DeviceArray:
        xp = get_namespace(self.labels)
        return xp.zeros(shape, dtype=xp.float64, device=self.device)

    def _create_row_weights(self, task: int, count: int) -> RowWeights:
        """Return the function that computes the `count` weighted curvatures of `task` per row."""
        if get_host_matrix(self) and find_loss_kernel(self.loss, task):
            loss_kernel = self.create_kernel(task)
            return lambda rows: compute_row_curvatures(loss_kernel, rows, count)

        def compute_curvatures(rows: slice) -> DeviceArray:
            cached_logits = self.cached_logits[:, rows]
            if task == HESSIAN_TRACE:
                return self.apply_weights(
                    self.loss.compute_hessian_trace(cached_logits)[None], rows
                )
            return self.apply_weights(self.loss.compute_hessian_blocks(cached_logits), rows)

        return compute_curvatures

    def _compute_extra_rows(self, precision: Precision) -> DeviceArray:
        """Return the Hessian's row for each extra parameter, as its product with a unit vector."""
        layout = self.shape.layout
        units = self._create_zeros(layout.extra_count, layout.column_count)
        get_diagonal(units[:, layout.feature_count :][:, : layout.extra_count])[:] = 1
        products = [self.hessian_vector_product(unit[None], precision) for unit in units]
        return get_namespace(units).concat(products)

    def _insert_extra_rows(self, gram: DeviceArray, precision: Precision) -> DeviceArray:
        """Return the Hessian of one output, given `gram`, which omits the extra parameters."""
        layout, xp = self.shape.layout, get_namespace(gram)
        if not layout.extra_count:
            return gram
        extra_rows, start = self._compute_extra_rows(precision), layout.feature_count
        cross_block, _ = layout.split(extra_rows)
        linear_rows = xp.concat([gram[:, :start], cross_block.T, gram[:, start:]], axis=1)
        hessian = xp.concat([linear_rows[:start], extra_rows, linear_rows[start:]])
        return (hessian + hessian.T) / 2  # Rounding makes the products slightly asymmetric.

    def sample_rows(self, count: int) -> Self:
        xp, chunks = get_namespace(self.labels), self._split_rows(_CHUNK_ELEMENTS)
        totals: DeviceArray = sum(self._sum_class_weights(rows) for rows in chunks)
        # A row is drawn with probability rates[label] * weight, and reweighted by its inverse.
        # A class without rows has an infinite rate, which is never read.
        rates = count * MIN_CLASS_FRACTION / len(totals) / totals
        rates = to_precision(xp.maximum(rates, count / totals.sum()), "float32")
        generator, indices, probabilities = np.random.default_rng(0), [], []
        for rows in chunks:
            probability = self.apply_weights(rates[self.labels[rows]], rows)
            draws = generator.random(-(-len(probability) // _SAMPLE_RUN_LENGTH), np.float32)
            draws = to_device(draws, self.device)[:, None]
            draws = xp.broadcast_to(draws, (len(draws), _SAMPLE_RUN_LENGTH)).reshape(-1)
            selected = flatnonzero(draws[: len(probability)] < probability)
            indices.append(selected + rows.start)
            probabilities.append(probability[selected].clip(max=1))
        sample = self.select_rows(xp.concat(indices))
        inverse_probabilities = 1 / to_precision(xp.concat(probabilities), "float64")
        return replace(sample, weights=sample.apply_weights(inverse_probabilities))

    def _sum_class_weights(self, rows: slice) -> DeviceArray:
        weights = None if self.weights is None else self.weights[rows]
        totals = get_namespace(self.labels).bincount(
            self.labels[rows], weights, self.loss.class_count
        )
        return to_precision(totals, "float64")

    def select_rows(self, rows: DeviceArray) -> Self:
        """Return the sums over `rows`, in increasing order, with a copy of their curvature."""
        return replace(
            self,
            matrix=self.matrix.select_rows(rows),
            labels=self.labels[rows],
            weights=None if self.weights is None else self.weights[rows],
            offsets=None if self.offsets is None else take_columns(self.offsets, rows),
            cached_logits=take_columns(self.cached_logits, rows),
        )

    def select_columns(self, columns: DeviceArray) -> Self:
        features = columns[: len(columns) - self.shape.layout.trailing_count]
        return replace(self, matrix=self.matrix.select_columns(features))

    def replicate_models(self, parents: DeviceArray) -> Self:
        """Return sums whose `evaluate` takes one row of parameters for each entry of `parents`.

        `parents` are indices of this object's models. New model i starts with a copy of the cached
        logits of model parents[i]. The loss must have `LossCapability.SHARED_HESSIAN`.
        """
        return replace(self, cached_logits=self.cached_logits[to_device(parents, self.device)])

    def apply_weights(self, values: DeviceArray, rows: slice = _ALL) -> DeviceArray:
        """Return `values`, whose last axis runs over `rows`, times the weights of those rows."""
        return values if self.weights is None else values * self.weights[rows]

    def create_kernel(self, task: int, extra_values: DeviceArray | None = None) -> LossKernel:
        """Return the CPU kernel of the loss for `task`, bound to these rows in host memory."""
        arrays = self.labels, self.weights, self.offsets, self.cached_logits
        return create_loss_kernel(self.loss, task, *arrays, extra_values)


class _LossRowFunction(NamedTuple):
    """Implements `RowFunction` for one task of the loss."""

    sums: InMemoryRowSums
    task: int
    extra_values: DeviceArray | None
    """The extra parameters for a gradient, and their part of the direction otherwise."""

    def create_cpu_kernel(self) -> LossKernel | None:
        if find_loss_kernel(self.sums.loss, self.task) is None:
            return None
        return self.sums.create_kernel(self.task, self.extra_values)

    def get_gradient_inputs(self, loss_name: str) -> RowData | None:
        sums = self.sums
        if sums.loss.name != loss_name or self.task != GRADIENT or sums.model_count > 1:
            return None
        return RowData(sums.labels, sums.weights, sums.offsets, sums.cached_logits)

    def apply(
        self, logits: DeviceArray, rows: slice
    ) -> tuple[DeviceArray, DeviceArray, DeviceArray]:
        sums, loss, xp = self.sums, self.sums.loss, get_namespace(logits)
        labels, cached_logits = sums.labels[rows], sums.cached_logits[:, rows]
        if self.task == GRADIENT:
            if sums.offsets is not None:
                logits = logits + sums.offsets[:, rows]
            losses, residuals, updated = loss.differentiate(logits, labels, self.extra_values)
            totals = sums.apply_weights(losses, rows).reshape(sums.model_count, -1).sum(1)
            maxima = xp.amax(abs(updated - cached_logits).reshape(sums.model_count, -1), 1)
            cached_logits[...] = updated
        else:
            totals = maxima = xp.zeros(1, dtype=logits.dtype, device=logits.device)
            if self.task == HESSIAN_DIAGONAL and not loss.extra_count:
                residuals = loss.compute_hessian_diagonal(cached_logits)
            else:
                # For one output, the diagonal is the product with a unit change in the logit.
                change = logits if self.task == HESSIAN_PRODUCT else xp.ones_like(logits)
                multiply = loss.create_hessian_product(cached_logits, labels)
                residuals = multiply(change, self.extra_values)
        residuals = sums.apply_weights(residuals, rows)
        if loss.extra_count:
            totals = xp.concat([totals, loss.sum_extra_gradient(residuals, labels)])
        return residuals[: len(logits)], totals, maxima


def get_in_memory_rows(rows: RowSums) -> InMemoryRowSums | None:
    """Return `rows` if this process has all of them in memory, as per-row algorithms require."""
    return rows if isinstance(rows, InMemoryRowSums) else None


def get_host_matrix(rows: RowSums) -> HostMatrix | None:
    """Return the matrix of `rows` if all of it is in host memory, as compiled solvers require."""
    return _get_matrix(rows, HostMatrix)


def get_csr_matrix(rows: RowSums) -> CsrMatrix | None:
    """Return the matrix of `rows` if all of it is in host memory in CSR format."""
    return _get_matrix(rows, CsrMatrix)


_implements: dict[tuple[type, type], bool] = {}  # Caches the slow `isinstance` of a protocol.


def _get_matrix(rows: RowSums, protocol: type) -> Any:
    if not isinstance(rows, InMemoryRowSums):
        return None
    if (key := (type(rows.matrix), protocol)) not in _implements:
        _implements[key] = isinstance(rows.matrix, protocol)
    return rows.matrix if _implements[key] else None
