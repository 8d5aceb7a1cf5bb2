"""Estimated running times, which select algorithms and never affect accuracy.

Times are in nanoseconds. A cost in passes is a time divided by that of one gradient.
"""

from dataclasses import dataclass
from functools import cached_property

from torchlogit.common.arrays import Precision
from torchlogit.objective import ProblemShape


@dataclass(frozen=True)
class CostModel:
    """The speed of a device, and the sizes at which one algorithm overtakes another on it.

    The defaults were measured on a CPU. A pair (a, b) is a linear function a + b * size, and
    the formulas are in `CostEstimates`.
    """

    # A pass over the rows.
    pass_overhead: float = 60_000
    """The time of the Python calls around any pass."""
    dense_element_time: float = 0.3
    """The time to read one element from memory."""
    dense_multiply_time: float = 0.02
    """The time of the arithmetic on one element, for one output."""
    sparse_element_time: tuple[float, float] = 0.8, 0.15
    """The time for one stored value, by the number of outputs."""
    stream_element_time: float = 5
    """The additional time to load one value from a stream."""
    vector_element_time: float = 3
    """The time for one logit, which is half the time for one parameter."""
    owlqn_overheads: float = 10
    """An OWL-QN step adds this many `pass_overhead` to a gradient."""
    min_float32_overheads: float = 5
    """A gradient that is faster than this many `pass_overhead` gains nothing from float32."""
    gradient_precision: Precision | None = None
    """If given, the precision of early gradients whatever the shape."""

    # Gram matrices and Hessians.
    gram_row_time: float = 10
    dense_pair_time: float = 0.005
    """The time to add the product of two values in a row."""
    sparse_pair_time: tuple[float, float] = 0.3, 1 / 3000
    """The same by the number of columns, since scattered additions miss the cache."""
    max_sparse_pair_time: float = 0.8
    factor_time: tuple[float, float] = 10, 0.01
    """The time to factorize a matrix, for each element, by the size of the matrix."""
    max_hessian_passes: float = 12
    """Newton's method beats L-BFGS up to this cost, for one output."""
    max_hessian_owlqn_steps: float = 6
    """Proximal Newton beats OWL-QN up to this cost."""
    max_handover_owlqn_steps: float = 30
    """Up to this cost of a Hessian, proximal Newton finishes sooner than OWL-QN's last steps."""
    newton_hessian_count: float = 4
    """The Hessians that Newton's method forms, which is the budget of a first-order stage."""
    max_gram_passes: float = 60
    """A Gram matrix repays its cost as a preconditioner up to here."""
    min_rows_per_gram_column: float = 3
    max_dense_gram_size: int = 20_000
    """On dense rows within these two limits it always does, and takes less memory than they do."""
    max_initial_gram_passes: float = 3
    """Up to this cost, L-BFGS forms that Gram matrix before its first step."""
    dense_gram_speedup: float = 3
    """A dense Gram matrix repays its cost this much sooner than a sparse one."""
    hessian_precision: Precision | None = None
    """If given, the precision of the first Hessian whatever the shape."""

    # Memory for a Cholesky factor.
    always_factorized_size: int = 1100
    """The guarantee on standard errors needs a factor up to this size."""
    max_factor_size: int = 3000
    """A factorization cannot be interrupted, and this size takes half a second."""
    max_proximal_factor_size: int = 3000
    min_large_element_count: int = 12_000_000
    """From this size of X on, a factor must be small in comparison."""
    min_elements_per_factor_element: int = 10

    # The compiled solver for small problems.
    small_logit_time: float = 4
    small_multiply_time: float = 0.1
    small_pair_time: float = 0.03
    small_scaling_time: float = 0.5
    """The time to multiply one element by its row's curvature."""
    small_inversion_time: float = 0.12
    """The time to invert a matrix, divided by the cube of its size."""
    max_small_step_time: float = 700_000
    """Slower steps gain more from the general solvers' threads."""
    max_small_path_fraction: float = 0.4
    """Along a path, steps slower than this fraction of that gain more from shared Hessians."""
    max_small_gram_passes: float = 20
    """Above this cost, the preconditioner is diagonal."""
    max_diagonal_rows_per_column: float = 5
    """With more rows, correlated columns make a diagonal preconditioner too slow."""

    # Dual coordinate descent. Its curvature ratio is mean(norm(row)**2) / alpha.
    max_dual_threads: int = 8
    """It uses two threads at most, and loses to solvers that can use more than this."""
    max_dual_curvature_ratio: float = 1e4
    max_tall_dual_curvature_ratio: float = 25
    """With more rows than columns, the limit is this times column_count / row_count."""
    min_warm_dual_columns_per_row: float = 2
    """With fewer columns, L-BFGS gains more from a warm start."""
    min_parallel_dual_values: int = 1_000_000
    min_parallel_dual_values_per_column: int = 10
    """With fewer stored values, a second thread does not repay merging the coefficients."""

    # The row space of a wide problem.
    min_row_space_columns_per_row: float = 3
    max_row_space_rows: int = 1500
    max_row_products_per_sparse_column: float = 25
    min_row_space_elements: int = 300_000
    """The small solver is faster below this size."""

    # Subsamples of tall problems.
    subsample_divisor: int = 6
    """A subsample has row_count / subsample_divisor rows."""
    min_subsample_rows_per_parameter: int = 25
    min_subsample_reduction: int = 4
    """A subsample must be this many times smaller than the data."""
    min_subsampled_gradient_time: float = 300_000

    # Coordinate descent, and the Hessian of the nonzero parameters that can finish it.
    coordinate_overhead: float = 30
    dense_coordinate_time: float = 0.15
    sparse_coordinate_time: float = 1.4
    max_sparse_coordinate_values: float = 500_000
    max_dense_coordinate_elements: float = 5_000_000
    max_coordinate_rows_per_column: float = 4
    """Beyond these three limits, threaded passes or a Hessian are faster."""
    partial_hessian_overhead: float = 1_200_000
    partial_factor_time: tuple[float, float] = 25, 0.03
    partial_fill_factor: float = 100
    """The columns that a lasso selects are this much denser than the average column."""
    coordinate_budget_hessians: float = 10
    """What proximal Newton may cost far from the minimum, in such Hessians."""
    coordinate_budget_owlqn_steps: float = 100
    """What OWL-QN may cost, in its steps."""

    # Working sets.
    dense_working_set_size: int = 200
    sparse_working_set_size: int = 20_000
    """The sizes of the first working set."""
    min_rows_for_full_working_set: int = 401
    """With fewer rows, a lasso selects so few columns that a smaller set suffices."""
    max_dense_working_set_fraction: float = 0.5
    max_sparse_working_set_fraction: float = 0.9
    """A copy of a larger fraction of the columns saves too little."""
    max_values_per_column_with_empty: float = 8
    """A sparse matrix that stores more is not searched for empty columns."""
    working_set_first_columns_per_row: tuple[float, float] = 8, 45
    """From this width on, for one output and for several, most dense columns stay at zero."""


@dataclass(frozen=True)
class CostEstimates:
    """A cost model's estimates for a problem of one shape."""

    model: CostModel
    shape: ProblemShape

    @property
    def element_count(self) -> float:
        """The number of stored values."""
        return self.shape.row_count * self.shape.mean_row_length

    @cached_property
    def gradient_time(self) -> float:
        model, shape, output_count = self.model, self.shape, self.shape.output_count
        if shape.is_dense:
            element_time = max(model.dense_element_time, model.dense_multiply_time * output_count)
        else:
            element_time = _evaluate_linear(model.sparse_element_time, output_count)
        element_time += model.stream_element_time * shape.is_streamed
        vector_length = output_count * (shape.row_count + 2 * shape.column_count)
        vector_time = model.vector_element_time * vector_length
        return model.pass_overhead + element_time * self.element_count + vector_time

    @property
    def gradient_precision(self) -> Precision:
        """float32 where it saves time. One dense output is limited by memory at any precision."""
        model, shape = self.model, self.shape
        is_compute_bound = (shape.output_count > 1 or not shape.is_dense) and not shape.is_streamed
        is_slow = self.gradient_time > model.min_float32_overheads * model.pass_overhead
        return model.gradient_precision or (
            "float32" if is_compute_bound and is_slow else "float64"
        )

    @property
    def owlqn_step_time(self) -> float:
        return self.gradient_time + self.model.owlqn_overheads * self.model.pass_overhead

    @property
    def hessian_precision(self) -> Precision:
        return self.model.hessian_precision or self.shape.hessian_precision

    @cached_property
    def hessian_passes(self) -> float:
        """The cost of forming and factorizing the Hessian."""
        return self._count_passes(self.shape.hessian_block_count, self.shape.free_parameter_count)

    @property
    def hessian_owlqn_steps(self) -> float:
        """The same cost in steps of OWL-QN."""
        return self.hessian_passes * self.gradient_time / self.owlqn_step_time

    @property
    def gram_passes(self) -> float:
        """The cost of forming and factorizing one Gram matrix that all outputs share."""
        return self._count_passes(1, self.shape.column_count)

    @cached_property
    def steps_before_gram(self) -> float:
        """An expensive Gram matrix waits this many steps, since easy problems end before that."""
        return self.gram_passes / (self.model.dense_gram_speedup if self.shape.is_dense else 1)

    def _count_passes(self, gram_count: int, factor_size: int) -> float:
        model, shape, pair_time = self.model, self.shape, self.model.dense_pair_time
        if not shape.is_dense:
            pair_time = _evaluate_linear(model.sparse_pair_time, shape.column_count)
            pair_time = min(pair_time, model.max_sparse_pair_time)
        gram_time = shape.row_count * (model.gram_row_time + shape.mean_row_length**2 * pair_time)
        factor_time = factor_size**2 * _evaluate_linear(model.factor_time, factor_size)
        return (gram_count * gram_time + factor_time) / self.gradient_time

    def can_factorize(self, size: int) -> bool:
        """Return whether a Cholesky factor of this size fits the limits on time and memory."""
        model, element_count = self.model, self.element_count
        fits_in_memory = (
            element_count < model.min_large_element_count
            or model.min_elements_per_factor_element * size**2 <= element_count
        )
        return size <= model.always_factorized_size or (
            size <= model.max_factor_size and fits_in_memory
        )

    @property
    def can_factorize_nonsmooth(self) -> bool:
        """The same for proximal Newton, whose Hessian includes every class."""
        size = self.shape.output_count * self.shape.column_count
        return size <= self.model.max_proximal_factor_size and self.can_factorize(size)

    @cached_property
    def is_hessian_cheap(self) -> bool:
        """One output reuses a factor for more steps, so it can afford a more expensive one."""
        max_passes = self.model.max_hessian_passes / min(self.shape.output_count, 3)
        is_affordable = self.hessian_passes <= max_passes or self.shape.caches_hessian
        return is_affordable and self.can_factorize(self.shape.free_parameter_count)

    @cached_property
    def is_nonsmooth_hessian_cheap(self) -> bool:
        max_steps = self.model.max_hessian_owlqn_steps
        return self.can_factorize_nonsmooth and self.hessian_owlqn_steps <= max_steps

    @property
    def is_gram_cheap(self) -> bool:
        model, size = self.model, self.shape.column_count
        if self.shape.is_dense and self.shape.row_count >= model.min_rows_per_gram_column * size:
            return size <= model.max_dense_gram_size
        return self.gram_passes <= model.max_gram_passes and self.can_factorize(size)

    def estimate_partial_hessian_time(self, size: int) -> float:
        """Return the time to form the Hessian of `size` parameters and take a proximal step."""
        model, shape, density = self.model, self.shape, 1.0
        if not shape.is_dense and shape.output_count == 1:
            density = min(model.partial_fill_factor * shape.mean_row_length / shape.column_count, 1)
        element_time = model.dense_multiply_time * shape.row_count * density
        element_time += _evaluate_linear(model.partial_factor_time, size)
        return model.partial_hessian_overhead + size**2 * element_time

    def estimate_coordinate_time(self, value_count: float) -> float:
        """Return the time of one coordinate update in a column that stores `value_count` values."""
        model, shape = self.model, self.shape
        value_time = model.dense_coordinate_time if shape.is_dense else model.sparse_coordinate_time
        return model.coordinate_overhead + value_count * value_time * min(shape.output_count, 2)

    def can_form_row_gram(self, row_count: int) -> bool:
        """Return whether the inner products between `row_count` rows are worth computing."""
        model, feature_count = self.model, self.shape.feature_count
        is_wide = row_count * model.min_row_space_columns_per_row <= feature_count
        return is_wide and row_count <= model.max_row_space_rows

    @property
    def subsample_row_count(self) -> int:
        return max(
            self.shape.row_count // self.model.subsample_divisor,
            self.model.min_subsample_rows_per_parameter * self.shape.free_parameter_count,
        )

    @property
    def first_working_set_size(self) -> int:
        model, shape = self.model, self.shape
        if shape.row_count >= model.min_rows_for_full_working_set:
            return model.dense_working_set_size if shape.is_dense else model.sparse_working_set_size
        return max(shape.row_count // (shape.output_count * (2 if shape.is_dense else 1)), 2)

    @property
    def max_working_set_size(self) -> float:
        if self.shape.is_dense:
            return self.model.max_dense_working_set_fraction * self.shape.column_count
        return self.model.max_sparse_working_set_fraction * self.shape.column_count

    @cached_property
    def small_pass_time(self) -> float:
        """The time of one pass of the small solver, which holds a dense copy of X."""
        model, shape, output_count = self.model, self.shape, self.shape.output_count
        element_time = max(model.dense_element_time, model.small_multiply_time * output_count)
        row_time = model.small_logit_time * output_count + shape.column_count * element_time
        return shape.row_count * row_time

    @property
    def small_gram_time(self) -> float:
        """The time in which the small solver forms and inverts one Gram matrix."""
        model, size = self.model, self.shape.column_count
        return size**2 * (
            model.small_pair_time * self.shape.row_count + model.small_inversion_time * size
        )

    @property
    def is_small_gram_cheap(self) -> bool:
        return self.small_gram_time <= self.model.max_small_gram_passes * self.small_pass_time

    @property
    def small_step_time(self) -> float:
        """A Newton step takes about three passes, and every second step a Gram matrix."""
        return self.small_gram_time / 2 + 3 * self.small_pass_time

    @property
    def small_proximal_step_time(self) -> float:
        """Every second proximal Newton step forms and factorizes the blocks of all outputs."""
        model, shape = self.model, self.shape
        output_count, column_count = shape.output_count, shape.column_count
        element_time = model.small_pair_time * column_count + model.small_scaling_time
        block_time = shape.row_count * column_count * element_time
        hessian_time = output_count * (output_count + 1) / 2 * block_time
        factor_time = model.small_pair_time * (output_count * column_count) ** 3
        return (hessian_time + factor_time) / 2 + (1 + output_count / 2) * self.small_pass_time


def _evaluate_linear(coefficients: tuple[float, float], size: float) -> float:
    return coefficients[0] + coefficients[1] * size
