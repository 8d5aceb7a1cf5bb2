"""Reduce an outcome to one event, whose risk a validation or a decision curve assesses."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from torchlogit.common.arrays import Array
from torchlogit.common.errors import InputError
from torchlogit.inference.protocols import EventRows, FittedRows


def compute_event_logits(probabilities: Array, is_event: Array) -> Array:
    """Return the log odds of the classes that `is_event` marks, which are always finite."""
    risks = (probabilities @ np.column_stack([is_event, ~is_event])).clip(min=np.finfo(float).tiny)
    return np.log(risks[:, 0]) - np.log(risks[:, 1])


def select_event_rows(
    event: Any, classes: Sequence[Any], is_ordinal: bool, rows: FittedRows, probabilities: Array
) -> EventRows:
    """Return the rows with the class `event` as their outcome, or that level and higher ones."""
    first = int(is_ordinal)  # Every row is at the lowest level or higher.
    if event is None and len(classes) == 2:
        event = classes[1]
    matches = [i for i in range(first, len(classes)) if str(classes[i]) == str(event)]
    if event is None or not matches:
        raise InputError(
            f"event must name the class whose risk is assessed, one of {list(classes[first:20])}, "
            f"but it is {event!r}."
        )
    differences = np.arange(len(classes)) - matches[0]
    is_event = differences >= 0 if is_ordinal else differences == 0
    indices = np.flatnonzero(rows.weights > 0)
    return EventRows(
        f"level {event} or higher" if is_event.sum() > 1 else f"class {event}",
        is_event,
        indices,
        compute_event_logits(probabilities[indices], is_event),
        np.where(is_event[rows.class_indices[indices]], 1.0, -1.0),
        rows.weights[indices],
    )
