"""The conditional likelihood as an `UnpenalizedProblem`.

It depends only on differences between rows of a stratum, so X is replaced by the differences from
one row of each stratum. A column that is constant within every stratum is then exactly zero.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.special import betaln

from torchlogit.backends.cpu import RowRanges, split_rows
from torchlogit.backends.cpu.kernels.column_products import TILE_ROWS
from torchlogit.backends.cpu.kernels.conditional import (
    StrataArrays,
    Workspace,
    differentiate_strata,
    gather_differences,
)
from torchlogit.backends.cpu.kernels.memory import aligned_empty, aligned_zeros
from torchlogit.backends.cpu.kernels.products import BLOCK_SIZE, GROUP_SIZE
from torchlogit.common.arrays import Array
from torchlogit.common.errors import InputError
from torchlogit.data import MAX_VALUE, Dataset, format_columns
from torchlogit.fitting import Diagnostic
from torchlogit.fitting.unpenalized import Reparameterization, Separation, UnpenalizedProblem
from torchlogit.fitting.unpenalized.objectives import ObjectiveEvaluation
from torchlogit.fitting.unpenalized.problem import ELEMENT_CHUNK_SIZE, MAX_SEPARATION_ELEMENTS
from torchlogit.fitting.unpenalized.rank import (
    RANK_TOLERANCE,
    SAMPLE_ROWS_PER_COLUMN,
    TINY,
    QrFactor,
    decompose_rank,
    factorize_rows,
    is_well_conditioned,
)
from torchlogit.inference.conditional.strata import (
    StrataLayout,
    compute_half_widths,
    count_recursion_entries,
)
from torchlogit.inference.convex_model import find_margin_separation

_MIN_SAMPLE_ROWS = 3000  # A sample this large includes all but the rarest levels.
_MAX_PAIR_ELEMENTS = 5_000_000  # Up to here, the separation check compares all pairs of rows.
# Time estimates, from which `split_rows` chooses a thread count.
_ROW_NANOSECONDS, _ELEMENT_NANOSECONDS, _PRODUCT_NANOSECONDS = 20, 0.7, 0.03


class ConditionalObjective:
    """The negative conditional log likelihood, where `transform @ parameters` multiplies X."""

    is_hessian_exact = True

    def __init__(self, strata: StrataArrays, transform: Array) -> None:
        self.strata, self.transform = strata, transform
        self.weight_scale = float(strata.weights.mean())
        sizes, width = np.diff(strata.starts), strata.X.shape[1]
        entries = count_recursion_entries(sizes, strata.event_counts)
        row_nanoseconds = _ROW_NANOSECONDS + width**2 * _PRODUCT_NANOSECONDS
        costs = sizes * row_nanoseconds + (sizes + entries) * width * _ELEMENT_NANOSECONDS
        self._cumulative_costs = costs.cumsum()
        self._max_size, self._max_entries = int(sizes.max()), int(entries.max())
        self._max_event_count = int(strata.event_counts.max())

    @property
    def X(self) -> Array:
        """The rows without their padding."""
        return self.strata.X[:-BLOCK_SIZE, : self.strata.column_count]

    def _allocate_workspace(self) -> Workspace:
        width = self.strata.X.shape[1]
        return Workspace(
            left=aligned_empty(TILE_ROWS + self._max_size, width, float),
            right=aligned_empty(TILE_ROWS + self._max_size, width, float),
            row_values=np.empty((3, self._max_size + BLOCK_SIZE)),
            bands=np.empty((2, self._max_size + 1), np.intp),
            forward=np.empty(self._max_event_count + 2),
            moments=aligned_empty(self._max_event_count + 2, width, float),
            backward=np.empty(self._max_entries),
        )

    def evaluate_with_residuals(self, parameters: Array) -> tuple[float, Array, Array, Array]:
        """Return the value, the gradient, the Hessian, and each row's y - P(y = 1)."""
        strata, transform, costs = self.strata, self.transform, self._cumulative_costs
        size, width = strata.column_count, strata.X.shape[1]
        coef, residuals = np.zeros(width), np.empty(len(strata.offsets))
        coef[:size] = transform @ parameters

        def accumulate(ranges: RowRanges) -> tuple[float, Array, Array]:
            workspace = self._allocate_workspace()
            loss, gradient, products = 0.0, np.zeros(width), np.zeros((width, width))
            for start, stop in ranges:
                loss += differentiate_strata(
                    strata, start, stop, coef, workspace, residuals, gradient, products
                )
            return loss, gradient[:size], products[:size, :size]

        def find_stratum(fraction: float) -> int:
            return int(np.searchsorted(costs, fraction * costs[-1], "right"))

        parts = split_rows(accumulate, len(costs), costs[-1], find_row=find_stratum)
        loss, gradient, products = (np.sum(part, 0) for part in zip(*parts, strict=True))
        if strata.is_symmetric:
            products = np.tril(products) + np.tril(products, -1)
        hessian = transform.T @ (products + products.T) @ transform / 2
        return float(np.fmin(loss, np.inf)), gradient @ transform, hessian, residuals

    def evaluate(self, parameters: Array) -> ObjectiveEvaluation:
        results = (self.evaluate_with_residuals(vector)[:3] for vector in parameters)
        return ObjectiveEvaluation(*map(np.array, zip(*results, strict=True)))


def _allocate_padded(row_count: int, column_count: int) -> Array:
    """Return zeros with the padding of `StrataArrays.X`."""
    return aligned_zeros(row_count + BLOCK_SIZE, column_count + -column_count % GROUP_SIZE, float)


def _gather_differences(X: Array, magnitudes: Array, layout: StrataLayout) -> Array:
    differences = _allocate_padded(len(layout.rows), X.shape[1])
    arguments = X, 1 / magnitudes.clip(min=TINY), layout.rows, layout.starts, layout.signs

    def gather(ranges: RowRanges) -> None:
        for start, stop in ranges:
            gather_differences(*arguments, start, stop, differences)

    split_rows(gather, len(layout.signs), _ELEMENT_NANOSECONDS * differences.size)
    return differences


def _compute_typical_magnitudes(rows: Array) -> Array:
    """Return the median of each column's nonzero magnitudes, which no outlier affects, or 0."""
    magnitudes = np.sort(np.abs(rows.T))
    return magnitudes[range(len(magnitudes)), -1 - np.count_nonzero(magnitudes, axis=1) // 2]


class ConditionalProblem(UnpenalizedProblem):
    """The likelihood of `dataset`, given the number of events in each stratum of `layout`."""

    def __init__(self, dataset: Dataset, layout: StrataLayout) -> None:
        self.layout, self._X = layout, dataset.matrix.read_rows(None)
        sample_size = min(
            len(layout.rows), _MIN_SAMPLE_ROWS + SAMPLE_ROWS_PER_COLUMN * self._X.shape[1]
        )
        self._sample_positions = np.random.default_rng(0).choice(
            len(layout.rows), sample_size, replace=False
        )
        self._magnitudes = _compute_typical_magnitudes(self._X[layout.rows[self._sample_positions]])
        self._padded_differences = _gather_differences(self._X, self._magnitudes, layout)
        super().__init__(dataset, has_intercept=False)

    @property
    def _differences(self) -> Array:
        return self._padded_differences[:-BLOCK_SIZE, : self.term_count]

    def _select_reparameterization(self) -> Reparameterization:
        """Scale the columns if a sample's Gram matrix proves full rank, or else orthogonalize."""
        differences, center = self._differences, np.zeros(self.term_count)
        sample = differences[self._sample_positions]
        scales = _compute_typical_magnitudes(sample)
        # A difference far below the values themselves is their rounding error.
        min_scales = RANK_TOLERANCE * self._magnitudes
        if (scales > min_scales).all() and is_well_conditioned(sample.T @ sample):
            return Reparameterization(2, False, center, np.diag(1 / scales), None)
        self.dataset.validate_values(MAX_VALUE)
        size = max(ELEMENT_CHUNK_SIZE // self.term_count, 2 * self.term_count)
        bounds = range(size, len(differences), size)
        triangle, norms = factorize_rows(np.split(differences, bounds), center, has_intercept=False)
        magnitudes = np.maximum(self._X.max(0), -self._X.min(0))
        is_constant = norms <= RANK_TOLERANCE * magnitudes
        rank = decompose_rank(QrFactor(triangle * ~is_constant, np.maximum(norms, magnitudes)))
        if not len(rank.independent):
            raise InputError(f"{self._describe_constant(rank.aliased)} No other term is left.")
        return Reparameterization.from_rank(2, center, rank, len(differences))

    def _describe_constant(self, columns: Array) -> str:
        return (
            f"The values of {format_columns(columns, self.dataset.feature_names)} are constant "
            "within each stratum, so a conditional model can estimate only their interactions "
            "with other columns."
        )

    def diagnose_rank(self) -> list[Diagnostic]:
        """Return a diagnostic for any constant columns, and one for any other aliased ones."""
        if (rank := self.reparameterization.rank) is None:
            return []
        is_dependent, messages = rank.combinations.any(0), []
        if not is_dependent.all():
            messages.append(self._describe_constant(rank.aliased[~is_dependent]))
        if is_dependent.any():
            combinations = rank.combinations[:, is_dependent]
            rank = replace(rank, aliased=rank.aliased[is_dependent], combinations=combinations)
            description = rank.describe(self.dataset.feature_names, has_intercept=False)
            messages.append(description.replace(" among ", " within strata among ", 1))
        return [Diagnostic("collinearity", message) for message in messages]

    @cached_property
    def log_loss(self) -> ConditionalObjective:
        layout, row_count = self.layout, len(self.layout.rows)
        X, transform = self._padded_differences, self.reparameterization.transform
        if self.reparameterization.rank:  # The Hessian of X itself would be ill-conditioned.
            X = _allocate_padded(row_count, size := transform.shape[1])
            X[:row_count, :size], transform = self._differences @ transform, np.eye(size)
        signs, offsets = np.repeat(layout.signs, layout.sizes), np.zeros(row_count)
        if self.dataset.offsets is not None:
            offsets = signs * self.dataset.offsets[0, layout.rows]
        strata = StrataArrays(
            X,
            len(transform),
            offsets,
            (self.dataset.class_indices[layout.rows] == 1) == (signs > 0),
            layout.starts,
            layout.event_counts,
            compute_half_widths(layout.sizes, layout.event_counts),
            layout.weights,
            is_symmetric=bool(layout.event_counts.max() == 1),
        )
        return ConditionalObjective(strata, transform)

    def compute_null_log_likelihood(self) -> float:
        layout = self.layout
        if self.dataset.offsets is None:  # Each assignment of the events is equally probable.
            sizes, counts = layout.sizes + 1, layout.event_counts
            return float(layout.weights @ (np.log(sizes) + betaln(sizes - counts, counts + 1)))
        zeros = np.zeros((1, self.reparameterization.transform.shape[1]))
        return -float(self.log_loss.evaluate(zeros).values[0])

    def compute_scores(self, parameters: Array) -> Array:
        """Return the gradient of each level's log likelihood, which is 0 if it is uninformative."""
        objective, layout = self.log_loss, self.layout
        *_, residuals = objective.evaluate_with_residuals(parameters)
        entries = residuals, np.arange(len(residuals)), layout.starts
        scores = np.zeros((len(layout.all_weights), len(parameters)))
        scores[layout.codes] = sparse.csr_array(entries) @ objective.X @ objective.transform
        return scores

    def compute_event_probabilities(self, parameters: Array) -> Array:
        """Return each dataset row's probability of an event, given its stratum's event count."""
        *_, residuals = self.log_loss.evaluate_with_residuals(parameters)
        layout, probabilities = self.layout, self.dataset.class_indices.astype(float)
        signs = np.repeat(layout.signs, layout.sizes)
        probabilities[layout.rows] = probabilities[layout.rows] - signs * residuals
        return probabilities.clip(0, 1)

    def _list_pairs(self, logits: Array) -> tuple[Array, Array]:
        """Return the positions of pairs of an event and a non-event of the same stratum.

        If all pairs are too many, each row is paired with the closest opposite row in `logits`.
        """
        layout, is_event = self.layout, self.log_loss.strata.is_event
        strata = np.repeat(np.arange(len(layout.sizes)), layout.sizes)
        order = np.lexsort((logits, is_event, strata))  # The events are last in each stratum.
        events, others = order[is_event[order]], order[~is_event[order]]
        other_counts = layout.sizes - layout.event_counts
        other_stops = other_counts.cumsum()
        if other_counts @ layout.event_counts * self.term_count <= _MAX_PAIR_ELEMENTS:
            counts = other_counts[strata[events]]
            shifts = np.repeat(other_stops[strata[events]] - counts.cumsum(), counts)
            return np.repeat(events, counts), others[np.arange(counts.sum()) + shifts]
        lowest_events = events[layout.event_counts.cumsum() - layout.event_counts]
        highest_others = others[other_stops - 1]
        return (
            np.r_[events, lowest_events[strata[others]]],
            np.r_[highest_others[strata[events]], others],
        )

    def find_separation(self, parameters: Array) -> Separation | None:
        """Return any separation of the margins between the events and non-events of a stratum."""
        X, transform = self.log_loss.X, self.log_loss.transform
        if X.size > MAX_SEPARATION_ELEMENTS:
            return None
        logits = X @ (transform @ parameters) + self.log_loss.strata.offsets
        events, others = self._list_pairs(logits)
        return find_margin_separation(
            (X[events] - X[others]) @ transform,
            logits[events] - logits[others],
            self.reparameterization.coefficient_map,
            np.abs(self._differences).mean(0),
        )
