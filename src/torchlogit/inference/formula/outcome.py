"""Read the left side of a formula as classes, ordered levels, or counts of successes."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from torchlogit.common.arrays import Array
from torchlogit.common.errors import InputError
from torchlogit.common.warning_filters import lock_warning_filters
from torchlogit.inference.formula.expressions import Expression
from torchlogit.inference.formula.model_frame import ModelFrame
from torchlogit.inference.formula.parser import reraise_as_formula_error
from torchlogit.inference.formula.syntax import restore_names
from torchlogit.inference.formula.values import cast_whole_numbers, set_reference_level, to_category
from torchlogit.tables import MAX_CLASSES, MAX_NUMBERED_CLASSES, order_classes

COUNT_TOLERANCE = 1e-6  # A proportion times its trials may differ from an integer by this much.


class Outcome(NamedTuple):
    """The left side of a formula.

    Grouped binomial data have counts of successes and failures in each row. They are fitted as two
    copies of the rows, weighted by the successes and then by the failures.
    """

    classes: tuple[Any, ...]
    """The classes in the formula's order, with the reference first."""
    class_indices: Array
    row_weights: Array | None
    """The `weights` argument by row. None if absent, or used as a proportion's trial counts."""
    counts: Array | None = None
    """For grouped data, shape (2, rows): the numbers of successes and of failures."""

    @property
    def row_copies(self) -> int:
        return 1 if self.counts is None else 2


@lock_warning_filters
def read_outcome(
    model_frame: ModelFrame, positive: Any, level_order: tuple[str, ...] | None
) -> Outcome:
    """Evaluate the left side as classes, as cbind(successes, failures), or as a proportion.

    With the `level_order` that `parse_level_order` returns, the classes are ordered levels.
    """
    code, frame = model_frame.formula.outcome, model_frame.frame
    name, index, weights = restore_names(code), frame.index, model_frame.options.get("weights")
    with reraise_as_formula_error():
        if code in frame:
            values = frame[code]
        else:
            values = Expression(code, model_frame.environment).evaluate_outcome(frame)
        weights = None if weights is None else np.asarray(weights, float)
        if np.ndim(values) == 2 and np.shape(values)[1] == 2:
            return _read_counts(name, np.asarray(values, float).T, weights, index, positive)
        if np.shape(values) != (len(index),):
            raise InputError(
                f"The outcome {name} must be one column, or cbind(successes, failures)."
            )
        column = pd.Series(values, index, name=name)
        if column.hasnans:
            row = index[column.isna().argmax()]
            raise InputError(f"The outcome {name} has a missing value in row {row}.")
        if level_order is not None:
            if positive is not None:
                raise InputError(
                    "An ordinal model has no positive class. Order its levels instead."
                )
            return Outcome(*_read_ordered_levels(column, level_order), weights)
        if not (_is_numeric(column) and (column != column.round()).any()):
            return Outcome(*_read_classes(column, positive), weights)
        if weights is None or not column.between(0, 1).all():
            raise InputError(
                f"The outcome {name} has fractions, which are not classes. For successes out of "
                "trials, write cbind(successes, failures), or pass the trials as weights."
            )
        return _read_counts(name, np.array([column, 1 - column]) * weights, None, index, positive)


def _is_numeric(column: pd.Series) -> bool:
    return bool(pd.api.types.is_numeric_dtype(column) and column.dtype != bool)


def _validate_class_count(name: object, class_count: int, max_count: int) -> None:
    if not 2 <= class_count <= max_count:
        raise InputError(
            f"The outcome {name} needs from 2 to {max_count} classes, and has {class_count:,}."
        )


def _read_ordered_levels(
    column: pd.Series, listed: tuple[str, ...]
) -> tuple[tuple[Any, ...], Array]:
    """Return the levels of `column` from the lowest, and each row's index among them."""
    category = to_category(cast_whole_numbers(column)).cat
    levels = category.categories
    _validate_class_count(column.name, len(levels), MAX_CLASSES)
    if not listed and category.ordered:
        order = np.arange(len(levels))
    elif not listed and levels.dtype.kind in "biuf":
        order = levels.argsort()
    else:
        order = np.array(order_classes(str(column.name), list(map(str, levels)), listed))
    return tuple(levels[order].tolist()), order.argsort()[category.codes.to_numpy()]


def _read_classes(column: pd.Series, positive: Any) -> tuple[tuple[Any, ...], Array]:
    """Return the levels of `column`, ordered as those of a predictor, and each row's index."""
    max_count = MAX_NUMBERED_CLASSES if _is_numeric(column) else MAX_CLASSES
    column = to_category(column.astype(int) if _is_numeric(column) else column)
    classes, indices = tuple(column.cat.categories.tolist()), column.cat.codes.to_numpy()
    _validate_class_count(column.name, len(classes), max_count)
    if positive is None:
        return classes, indices
    if len(classes) > 2:
        raise InputError("positive needs two classes. With more, set the reference class.")
    is_first = set_reference_level(column, positive).cat.categories[0] == classes[0]
    return (classes[::-1], 1 - indices) if is_first else (classes, indices)


def _read_counts(
    name: str, counts: Array, weights: Array | None, index: pd.Index, positive: Any
) -> Outcome:
    if positive not in (None, "success"):
        raise InputError(f"positive needs classes, and {name} counts successes. Swap the counts.")
    is_valid = ((counts >= 0) & (np.abs(counts - counts.round()) < COUNT_TOLERANCE)).all(0)
    if not is_valid.all():
        row = is_valid.argmin()
        raise InputError(
            f"The outcome {name} has {counts[:, row].tolist()} successes and failures in row "
            f"{index[row]}. They must be whole numbers, 0 or more."
        )
    return Outcome(("failure", "success"), np.repeat([1, 0], len(index)), weights, counts)
