"""What the results of fixed-effects and mixed-effects models have in common."""

from abc import abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.linalg import null_space

from torchlogit.backends import fit_context
from torchlogit.common.arrays import Array
from torchlogit.common.errors import InputError
from torchlogit.data import Dataset, format_columns, read_offset
from torchlogit.fitting.diagnostics import Diagnostic
from torchlogit.fitting.unpenalized import Reparameterization, Separation
from torchlogit.inference.design_matrices import to_dense
from torchlogit.inference.estimate import ELEMENT_CHUNK_SIZE
from torchlogit.inference.formula.groups import GroupDesign
from torchlogit.inference.result import Inference

SEPARATION_REMEDY = "Remove the term, or merge its rare levels."


def diagnose_separation(separation: Separation, names: Sequence[str], first: int) -> Diagnostic:
    """Name the separating columns. `first` is the index of the first one among the coefficients."""
    is_named = separation.direction if separation.direction.any() else separation.is_undetermined
    columns = format_columns(np.flatnonzero(is_named[first:]), names)
    return Diagnostic(
        "separation",
        f"No finite estimate exists: there is "
        f"{'complete' if separation.is_complete else 'quasi-complete'} separation of "
        f"{separation.row_count:,} rows by {columns}, whose coefficients grow without limit. "
        f"{SEPARATION_REMEDY}",
    )


def validate_group(group: object, names: Collection[str]) -> None:
    """Raise `InputError` unless `group` is one of the grouping factors' `names`."""
    if not (isinstance(group, str) and group in names):
        raise InputError(f"group must be one of {', '.join(map(repr, names))}, not {group!r}.")


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class GroupedInference(Inference):
    """A binary model whose logits add effects of levels to those of the columns of X."""

    _dataset: Dataset
    _groups: GroupDesign
    _reparameterization: Reparameterization
    _parameters: Array
    """The coefficients of the design of `_reparameterization`."""
    _separation: Separation | None

    @abstractmethod
    def _maximize_loglik(self, basis: Array) -> float:
        """Return the maximum log likelihood with `_parameters` in the span of `basis`."""

    @property
    def terms(self) -> list[str]:
        intercept = ["Intercept"] if self._reparameterization.has_intercept else []
        return [*intercept, *self._design.column_names]

    @cached_property
    def coef(self) -> Array:
        coef = self._reparameterization.coefficient_map @ self._parameters
        coef[self._reparameterization.aliased] = np.nan
        if separation := self._separation:
            coef[separation.is_undetermined] = np.nan
            is_infinite = separation.direction != 0
            coef[is_infinite] = separation.direction[is_infinite] * np.inf
        return coef

    @property
    def aliased(self) -> list[str]:
        return [self.terms[index] for index in self._reparameterization.aliased]

    @property
    def separated(self) -> list[str]:
        return self._select_terms(self._separation.is_undetermined) if self._separation else []

    def _is_estimable(self, changes: Array) -> Array:
        return self._reparameterization.is_estimable(changes)

    @fit_context()
    def _compute_lr_statistic(self, columns: list[int]) -> tuple[int, float]:
        constraints = self._reparameterization.build_drop_constraints(columns)
        if not len(constraints):
            return 0, 0.0
        basis = null_space(constraints / np.linalg.norm(constraints, axis=1, keepdims=True))
        return len(constraints), max(2 * (self.loglik - self._maximize_loglik(basis)), 0.0)

    def _compute_column_logits(self, X: Any, offset: Any) -> Array:
        """Return the logits of the dense or sparse `X`, with `offset` and without level effects."""
        offsets = read_offset(offset, X.shape[0], 1)
        logits = np.zeros(X.shape[0]) if offsets is None else offsets[0].astype(float)
        size = ELEMENT_CHUNK_SIZE // X.shape[1] + 1
        for start in range(0, X.shape[0], size):
            design = self._reparameterization.build_design(to_dense(X[start : start + size]))
            logits[start : start + size] += design @ self._parameters
        return logits

    def _compute_training_logits(self, X: Any = None) -> Array:
        """Return `_compute_column_logits` with the training offset, by default for their X."""
        dataset = self._dataset
        offset = None if dataset.offsets is None else dataset.offsets[0]
        return self._compute_column_logits(
            dataset.matrix.read_rows(None) if X is None else X, offset
        )
