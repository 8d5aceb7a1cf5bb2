"""Score a module or a fitted classifier on held-out rows, and plot its decision regions."""

import reprlib
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
lazy import narwhals.stable.v2 as nw

from torchlogit.common.arrays import Array
from torchlogit.common.errors import InputError
from torchlogit.data import batch_tensor_loader, encode_labels, to_host
from torchlogit.metrics import Scores, compute_scores
from torchlogit.nn.inputs import (
    ROW_CHUNK_SIZE,
    ColumnAligner,
    InputPlacement,
    RowIndexer,
    as_tensor,
    read_pair,
    read_source,
    validate_finite,
)
from torchlogit.nn.introspection import evaluation_mode, infer_convention, is_multilabel
lazy from torchlogit.report import describe_scores, draw_regions

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_GRID_SIZE = 250  # Grid points per axis of a plot, enough for smooth class boundaries.
_GRID_MARGIN = 1 / 12  # The plot extends beyond the data by this fraction of their range.
_GRID_CHUNK_ELEMENTS = 2**22  # Limits the memory for grid points that have many columns.


@dataclass(frozen=True)
class Evaluation(Scores):
    """`Scores`, with per-class values in the order of `classes`. Printing it gives a report."""

    classes: tuple[Any, ...]

    def __str__(self) -> str:
        return describe_scores(self, [str(label) for label in self.classes])


@dataclass(frozen=True)
class MultilabelEvaluation:
    """One binary `Evaluation` for each label. The three scores are means over the labels."""

    labels: tuple[Evaluation, ...]

    @property
    def accuracy(self) -> float:
        return fmean(label.accuracy for label in self.labels)

    @property
    def log_loss(self) -> float:
        return fmean(label.log_loss for label in self.labels)

    @property
    def auc(self) -> float:
        return fmean(label.auc for label in self.labels)

    def __str__(self) -> str:
        return "\n\n".join(f"Label {index}\n{label}" for index, label in enumerate(self.labels))


def evaluate(
    model: Any, X: Any, y: Any = None, *, train_labels: Any = None, threshold: float | None = None
) -> Evaluation | MultilabelEvaluation:
    """Score a module that returns logits, or a fitted classifier with `predict_proba`.

    Without `y`, `X` is a pair (X, y) or a DataLoader. The result includes a baseline that always
    predicts the majority class of `train_labels`, or else of `y`. With two classes, `threshold` is
    the probability above which the second is predicted. A multi-label module is scored on each
    column of `y`.
    """
    if y is None and isinstance(X, tuple) and len(X) == 2:
        X, y = X
    if y is None:
        log_probabilities, y = _predict_batches(model, X)
    else:
        log_probabilities = _predict_log_probabilities(model, X)
    output_count = log_probabilities.shape[1]
    if _is_multilabel_model(model, output_count):
        return _score_multilabel(log_probabilities, y, train_labels, threshold)
    classes = _get_classes(model, output_count)
    return _score_classes(log_probabilities, classes, y, train_labels, threshold)


def plot_regions(
    model: Any, X: Any, y: Any = None, *, columns: Sequence[int] = (0, 1), ax: Axes | None = None
) -> Axes:
    """Draw the decision regions in the plane of two `columns`, with a scatter plot of `X`.

    Any other columns are held at their medians.
    """
    tensor = as_tensor(X, "X").detach().cpu().double()
    if tensor.ndim != 2 or tensor.layout != torch.strided or not len(tensor):
        raise InputError(
            f"X must be a dense matrix, but it is {tensor.layout} {tuple(tensor.shape)}."
        )
    column_count = tensor.shape[1]
    if len(columns) != 2 or len(set(columns) & set(range(column_count))) != 2:
        raise InputError(
            f"columns must be two different indices below {column_count}, but it is {columns}."
        )
    validate_finite(tensor)
    points = tensor.numpy()[:, columns]
    lower, upper = points.min(0), points.max(0)
    margin = np.where(upper > lower, (upper - lower) * _GRID_MARGIN, 1)
    x_axis, y_axis = np.linspace(lower - margin, upper + margin, _GRID_SIZE).T
    grid = np.stack(np.meshgrid(x_axis, y_axis), -1).reshape(-1, 2)
    medians, predictions = np.median(tensor.numpy(), axis=0), []
    for chunk in np.array_split(grid, len(grid) * column_count // _GRID_CHUNK_ELEMENTS + 1):
        rows = np.tile(medians, (len(chunk), 1))
        rows[:, columns] = chunk
        predictions.append(_predict_log_probabilities(model, _copy_column_names(rows, X)))
    surface = np.concatenate(predictions).reshape(_GRID_SIZE, _GRID_SIZE, -1)
    if _is_multilabel_model(model, surface.shape[2]):
        raise InputError(
            "plot_regions draws one class at each point, but the module is multi-label."
        )
    classes = _get_classes(model, surface.shape[2])
    class_indices = None if y is None else _find_class_indices(y, classes, "y", len(points))
    titles = [str(X.columns[j]) if hasattr(X, "columns") else f"column {j}" for j in columns]
    class_names = list(map(str, classes))
    return draw_regions((x_axis, y_axis), surface, points, class_indices, class_names, titles, ax)


def _copy_column_names(rows: Array, X: Any) -> Any:
    """Return `rows` as a frame like `X`, if it is one, for an estimator fitted to a frame."""
    if not (hasattr(X, "columns") and all(isinstance(name, str) for name in X.columns)):
        return rows
    return nw.from_numpy(rows, list(X.columns), backend=nw.get_native_namespace(X)).to_native()


def _predict_batches(model: Any, data: Any) -> tuple[Array, Array]:
    """Return the log probabilities and the labels of a pair (X, y), or of all batches."""
    aligner = ColumnAligner(model)
    source = read_source(data, "Without y, X", aligner)
    if isinstance(source, tuple):
        batches = [data if isinstance(data, list) else source]  # Keep a frame's column names.
    else:
        batches = batch_tensor_loader(source)
    log_probabilities, labels = [], []
    for batch in batches:
        X, y = read_pair(batch, "Each batch of X", aligner)
        if hasattr(model, "feature_names_in_"):  # An estimator matches a frame's names itself.
            X = batch[0]
        log_probabilities.append(_predict_log_probabilities(model, X))
        labels.append(to_host(y))
    if not labels:
        raise InputError("X yielded no batch.")
    return np.concatenate(log_probabilities), np.concatenate(labels)


def _predict_log_probabilities(model: Any, X: Any) -> Array:
    """Return an array of shape (rows, classes) from a module or a scikit-learn classifier."""
    if isinstance(model, nn.Module):
        log_probabilities = _run_module(model, as_tensor(ColumnAligner(model).align(X), "X"))
    elif hasattr(model, "predict_log_proba"):
        with np.errstate(divide="ignore"):
            log_probabilities = to_host(model.predict_log_proba(X))
    elif hasattr(model, "predict_proba"):
        with np.errstate(divide="ignore"):
            log_probabilities = np.log(model.predict_proba(X))
    else:
        raise InputError(
            f"model must be an nn.Module or have predict_proba, but it is a {type(model).__name__}."
        )
    if (has_nan := np.isnan(log_probabilities).any(1)).any():
        raise InputError(f"The model's output for row {has_nan.argmax()} is NaN.")
    return log_probabilities


def _run_module(module: nn.Module, X: Tensor) -> Array:
    """Return the module's log probabilities, computed in float64 from its logits."""
    if not (X.ndim and len(X)):
        raise InputError(f"X has no rows: its shape is {tuple(X.shape)}.")
    validate_finite(X)
    placement, rows = InputPlacement(module), RowIndexer(X)
    convention = infer_convention(module, placement.move(rows[:ROW_CHUNK_SIZE]), needs_logits=True)
    with evaluation_mode(module), torch.no_grad():
        logits = [
            module(placement.move(chunk)).reshape(len(chunk), -1)
            for chunk in rows.iter_chunks(ROW_CHUNK_SIZE)
        ]
    return convention.compute_log_probabilities(torch.cat(logits).cpu().double().squeeze(1)).numpy()


def _is_multilabel_model(model: Any, output_count: int) -> bool:
    return isinstance(model, nn.Module) and is_multilabel(model, output_count)


def _get_classes(model: Any, class_count: int) -> list[Any]:
    return np.asarray(getattr(model, "classes_", range(class_count))).tolist()


def _find_class_indices(
    y: Any, classes: list[Any], name: str, row_count: int | None = None
) -> Array:
    """Return the index in `classes` of each label of `y`. Error messages refer to `y` as `name`."""
    labels = np.asarray(to_host(y))
    if not labels.ndim or labels.size != len(labels) or not labels.size:
        raise InputError(
            f"{name} must hold one label for each row, but its shape is {labels.shape}."
        )
    try:
        distinct_labels, label_indices = encode_labels(labels.ravel(), row_count)
    except InputError as error:  # Its message always names the argument y.
        raise InputError(error if name == "y" else f"In {name}: {error}") from None
    index_by_class = {label: index for index, label in enumerate(classes)}
    class_indices = np.array([index_by_class.get(x, -1) for x in distinct_labels.tolist()])
    class_indices = class_indices[label_indices]
    if (is_unknown := class_indices < 0).any():
        row = is_unknown.argmax()
        raise InputError(
            f"{name}[{row}] is {labels.ravel().tolist()[row]!r}, which is none of the model's "
            f"classes: {reprlib.repr(classes)}."
        )
    return class_indices


def _score_classes(
    log_probabilities: Array, classes: list[Any], y: Any, train_labels: Any, threshold: float | None
) -> Evaluation:
    class_indices = _find_class_indices(y, classes, "y", len(log_probabilities))
    if threshold is not None and not (
        len(classes) == 2 and isinstance(threshold, Real) and 0 <= threshold <= 1
    ):
        raise InputError(f"threshold needs two classes, and must be from 0 to 1: {threshold=}.")
    train_indices = class_indices
    if train_labels is not None:
        train_indices = _find_class_indices(train_labels, classes, "train_labels")
    majority_index = int(np.bincount(train_indices).argmax())
    scores = compute_scores(class_indices, log_probabilities, majority_index, threshold)
    return Evaluation(**vars(scores), classes=tuple(classes))


def _score_multilabel(
    log_probabilities: Array, y: Any, train_labels: Any, threshold: float | None
) -> MultilabelEvaluation:
    label_count = log_probabilities.shape[1]

    def split_columns(name: str, values: Any) -> list[Array]:
        matrix = np.asarray(to_host(values))
        if matrix.shape[1:] != (label_count,):
            raise InputError(
                f"The module is multi-label, so {name} must have one column of 0 and 1 for each of "
                f"its {label_count} labels, but its shape is {matrix.shape}."
            )
        return list(matrix.T)

    columns = split_columns("y", y)
    train_columns = columns if train_labels is None else split_columns("train_labels", train_labels)
    # Float64 resolves log(1 - p) until p is within about 1e-308 of 1.
    log_complements = np.log(np.maximum(-np.expm1(log_probabilities), np.finfo(np.float64).tiny))
    by_label = np.stack([log_complements.T, log_probabilities.T], -1)
    return MultilabelEvaluation(
        tuple(
            _score_classes(label_log_probabilities, [0, 1], column, train_column, threshold)
            for label_log_probabilities, column, train_column in zip(
                by_label, columns, train_columns, strict=True
            )
        )
    )
