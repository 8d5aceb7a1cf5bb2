"""Validate and convert the arguments with one entry for each row: labels, weights and offsets."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
lazy import torch
lazy from sklearn.utils import column_or_1d, compute_class_weight
lazy from sklearn.utils.multiclass import check_classification_targets

from torchlogit.common.arrays import Array, DeviceArray, is_tensor
from torchlogit.common.errors import InputError, reraise_as_input_error
from torchlogit.common.warning_filters import lock_warning_filters

_MAX_COUNTED_LABEL = 2**16  # Smaller integer labels use `np.bincount`, which avoids a sort.
_MAX_PLAUSIBLE_CLASS_COUNT = 1000  # With more, a `y` of mostly distinct values is an error.
_BINCOUNT_CHUNK_SIZE = 2**17  # `np.bincount` copies its input to int64, so it is given slices.
_MAX_CLASS_TOTAL = 1e300  # The totals of all classes must still add up in float64.


def to_host(values: Any) -> Any:
    """Return a tensor as a NumPy array, with half precision as float32, and other input as is."""
    if not is_tensor(values):
        return values
    is_half_precision = values.is_floating_point() and values.element_size() < 4
    return (values.float() if is_half_precision else values).numpy(force=True)


def encode_labels(y: Any, row_count: int | None = None) -> tuple[Array, Array]:
    """Return the sorted classes of `y`, and each row's int32 index into them.

    Missing and fractional labels raise `InputError`, and so does a length other than `row_count`.
    A single class is accepted, since `y` may be one chunk of many.
    """
    if y is None:
        raise InputError("LogisticRegression requires y to be passed, but the target y is None.")
    if np.ma.is_masked(y):
        raise _make_missing_label_error("a masked value", int(y.mask.argmax()))
    labels = np.asarray(to_host(y))
    if isinstance(y, list | tuple) and labels.dtype.kind == "U" and set(map(type, y)) != {str}:
        labels = np.asarray(y, dtype=object)  # NumPy would convert a NaN among strings to "nan".
    if labels.ndim != 1 or labels.dtype.kind == "c":
        with reraise_as_input_error("y"):
            labels = lock_warning_filters(column_or_1d)(labels, warn=True)
    if row_count is not None and len(labels) != row_count:
        raise InputError(f"y has {len(labels)} labels, but X has {row_count} rows.")
    return _encode_array(labels) if len(labels) else (labels, np.zeros(0, np.int32))


def encode_device_labels(
    y: Any, row_count: int, device: Any
) -> tuple[Array, DeviceArray, Array] | None:
    """Return the classes, class indices and class counts of `y` without copying it to the host.

    Return None unless `y` is a valid label tensor on the accelerator `device`. `encode_labels`
    then handles it, and reports any error.
    """
    if not (is_tensor(y) and y.device == device and not y.is_cpu):
        return None
    if y.shape != (row_count,) or y.is_complex():
        return None
    distinct, counts = y.detach().unique(return_counts=True)
    if not np.isfinite(classes := to_host(distinct)).all() or (classes % 1).any():
        return None
    if y.dtype != torch.bool:
        y = torch.searchsorted(distinct, y.contiguous(), out_int32=True)
    return classes, y.int(), to_host(counts).astype(float)


def _encode_array(labels: Array) -> tuple[Array, Array]:
    kind = labels.dtype.kind
    if kind == "O":
        return _encode_objects(labels)
    if kind in "fmM" and not (is_finite := np.isfinite(labels)).all():
        row = int(is_finite.argmin())
        raise _make_missing_label_error("infinity" if np.isinf(labels[row]) else "NaN", row)
    if kind == "f" and (is_fractional := labels != labels.round()).any():
        raise InputError(
            "Unknown label type: y is continuous, with values such as "
            f"{labels[is_fractional][0]}. Logistic regression predicts classes."
        )
    if kind in "biuf":
        low, high = int(labels.min()), int(labels.max())
        if max(-low, high) < _MAX_COUNTED_LABEL:
            return _encode_small_integers(labels, low, high)
    classes = np.unique(labels)
    return classes, np.searchsorted(classes, labels).astype(np.int32)


def _encode_small_integers(labels: Array, low: int, high: int) -> tuple[Array, Array]:
    classes, class_indices = np.arange(low, high + 1), labels.astype(np.int32)
    if low:
        class_indices -= low
    if len(classes) > 2 and not (is_present := sum_class_weights(class_indices) > 0).all():
        classes = classes[is_present]
        class_indices = (is_present.cumsum(dtype=np.int32) - 1)[class_indices]
    return classes.astype(labels.dtype), class_indices


def _encode_objects(labels: Array) -> tuple[Array, Array]:
    items = labels.tolist()
    distinct = set(items)
    for label in distinct:
        # NaN differs from itself, and comparing pandas' NA returns NA.
        if label is None or not isinstance(label == label, bool | np.bool_) or label != label:
            row = next(index for index, item in enumerate(items) if item is label)
            raise _make_missing_label_error("NaN or None", row)
    if all(isinstance(label, numbers.Real | np.bool_) for label in distinct):
        return _encode_array(np.array(items, dtype=np.array([*distinct]).dtype))
    try:
        classes = sorted(distinct)
    except TypeError:
        type_names = ", ".join(sorted({type(label).__name__ for label in distinct}))
        raise InputError(
            f"Unknown label type: y holds values that have no order ({type_names})."
        ) from None
    index_of = {label: index for index, label in enumerate(classes)}
    class_indices = np.fromiter(map(index_of.__getitem__, items), np.int32, len(items))
    return np.fromiter(classes, object, len(classes)), class_indices


def _make_missing_label_error(description: str, row: int) -> InputError:
    return InputError(f"y contains {description} in row {row}. Drop the rows that have no label.")


def merge_classes(class_arrays: Sequence[Array]) -> tuple[Array, list[Array]]:
    """Return the sorted union of the arrays, and the indices of each array's classes in it."""
    is_one_kind = len({classes.dtype.kind for classes in class_arrays}) == 1
    union, indices = _encode_array(
        np.concatenate(class_arrays, dtype=None if is_one_kind else object)
    )
    boundaries = np.cumsum([len(classes) for classes in class_arrays[:-1]], dtype=int)
    return union, np.split(indices, boundaries)


def argsort_classes(classes: Array, class_order: Any) -> Array:
    """Return the indices that put `classes` in `class_order`, which may also list absent ones."""
    with reraise_as_input_error("class_order", TypeError):
        order = np.asarray(to_host(class_order), object).tolist()
        rank_of = {label: rank for rank, label in enumerate(order)}
    if isinstance(order, str) or len(rank_of) != len(order):
        raise InputError(f"class_order must list each class once, but it is {class_order!r}.")
    labels = classes.tolist()
    if unlisted := [label for label in labels if label not in rank_of]:
        raise InputError(f"y has the class {unlisted[0]!r}, which is not in class_order={order}.")
    return np.argsort([rank_of[label] for label in labels])


def validate_class_count(class_count: int, row_count: int) -> None:
    """Raise or warn if most labels are distinct, since `y` is then unlikely to hold classes."""
    if class_count <= max(row_count / 2, 2):
        return
    if class_count > _MAX_PLAUSIBLE_CLASS_COUNT:
        raise InputError(
            f"y has {class_count} different values in {row_count} rows, so it looks like a "
            "continuous measurement or an ID. Logistic regression predicts classes."
        )
    # scikit-learn's estimators issue their warning about this case through this function.
    lock_warning_filters(check_classification_targets)(np.arange(row_count) % class_count)


def sum_class_weights(
    class_indices: Array, weights: Array | None = None, class_count: int = 0
) -> Array:
    """Return the float64 total weight of each class, for at least `class_count` classes."""
    if len(class_indices) <= _BINCOUNT_CHUNK_SIZE:
        return np.bincount(class_indices, weights, class_count).astype(np.float64)
    class_count = max(class_count, int(class_indices.max()) + 1)
    if class_count == 2 and weights is None:
        positive_count = np.count_nonzero(class_indices)
        return np.array([len(class_indices) - positive_count, positive_count], np.float64)
    totals = np.zeros(class_count)
    for start in range(0, len(class_indices), _BINCOUNT_CHUNK_SIZE):
        rows = slice(start, start + _BINCOUNT_CHUNK_SIZE)
        chunk_weights = None if weights is None else weights[rows]
        totals += np.bincount(class_indices[rows], chunk_weights, class_count)
    return totals


def read_sample_weight(sample_weight: Any, row_count: int) -> Array | None:
    """Return `sample_weight` as a contiguous float64 vector. A scalar applies to every row."""
    if sample_weight is None:
        return None
    weights = _read_finite_array("sample_weight", sample_weight, (row_count,))
    if weights.min() < 0:
        row = weights.argmin()
        raise InputError(f"sample_weight must not be negative, but row {row} has {weights[row]}.")
    return np.require(weights, requirements=["C", "W"])


def apply_class_weight(
    class_weight: Any, classes: Array, totals: Array
) -> tuple[Array | None, Array]:
    """Return each class's factor (None without `class_weight`), and `totals` times the factors.

    Raise `InputError` unless at least two classes have a positive total.
    """
    factors = None
    if class_weight is not None:
        factors = _compute_class_factors(class_weight, classes, totals)
        totals = totals * factors
    weighted_class_count = np.count_nonzero(totals)
    if weighted_class_count == 0:
        raise InputError(
            "Every weight is zero: sample_weight and class_weight leave no row to fit."
        )
    if not totals.max() < _MAX_CLASS_TOTAL:
        raise InputError("The sum of the weights overflows: scale down sample_weight.")
    if weighted_class_count == 1:
        qualifier = " among the rows with any weight" if len(classes) > 1 else ""
        label = classes.tolist()[totals.argmax()]
        raise InputError(f"y has only one class{qualifier}, {label!r}. A fit needs at least two.")
    return factors, totals


def _compute_class_factors(class_weight: Any, classes: Array, totals: Array) -> Array:
    if isinstance(class_weight, Mapping):
        with reraise_as_input_error("class_weight"):
            factors: Array = compute_class_weight(dict(class_weight), classes=classes, y=classes)
        if not (np.isfinite(factors) & (factors >= 0)).all():
            raise InputError(f"class_weight must be finite and not negative: {class_weight}.")
        return factors
    # "balanced": total weight / (class count * class total), over the classes that have weight.
    divisors = np.count_nonzero(totals) * totals
    return np.divide(totals.sum(), divisors, out=np.zeros_like(totals), where=totals > 0)


def combine_weights(
    sample_weights: Array | None, class_factors: Array | None, class_indices: Array
) -> Array | None:
    """Return each row's sample weight times its class's factor, or None if both are None."""
    if class_factors is None:
        return sample_weights
    weights = class_factors[class_indices]
    if sample_weights is not None:
        weights *= sample_weights
    return weights


def count_logits(class_count: int) -> int:
    """Return the log loss's number of logits per row: 1 for two classes, else `class_count`."""
    return 1 if class_count == 2 else class_count


def read_offset(offset: Any, row_count: int, logit_count: int) -> Array | None:
    """Return a copy of `offset` with shape (logits, rows). A scalar applies to every logit."""
    if offset is None:
        return None
    shape = (row_count,) if logit_count == 1 else (row_count, logit_count)
    return np.array(_read_finite_array("offset", offset, shape).T, order="C", ndmin=2)


def _read_finite_array(name: str, values: Any, shape: tuple[int, ...]) -> Array:
    with reraise_as_input_error(name):
        array = np.ma.filled(np.asanyarray(to_host(values), dtype=np.float64), np.nan)
    if array.ndim == 0:
        array = np.full(shape, array)
    if array.shape != shape:
        raise InputError(f"{name} has shape {array.shape}, but X and y require {shape}.")
    if not (is_finite := np.isfinite(array)).all():
        row = np.argwhere(~is_finite)[0, 0]
        raise InputError(f"{name} contains NaN or infinity in row {row}.")
    return array
