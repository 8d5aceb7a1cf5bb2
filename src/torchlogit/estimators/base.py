"""The base classes of the estimators: predictions, and the fit of one model."""

import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import scipy.sparse
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.callback import CallbackSupportMixin
from sklearn.utils.metadata_routing import AutoRequestMixin
from sklearn.utils.validation import check_is_fitted, validate_data
lazy import torch
lazy from sklearn.metrics import accuracy_score

from torchlogit.backends import fit_context
from torchlogit.backends.cpu import RowRanges, split_rows
from torchlogit.common.arrays import (
    Array,
    DeviceArray,
    get_namespace,
    is_tensor,
    to_device,
    to_numpy,
)
from torchlogit.common.communicator import LOCAL_COMMUNICATOR, Communicator
from torchlogit.common.errors import InputError
from torchlogit.common.warning_filters import lock_warning_filters
from torchlogit.data import (
    MAX_VALUE,
    Dataset,
    read_features,
    read_offset,
    reorder_columns,
    to_host,
    validate_values,
)
from torchlogit.estimators.callbacks import FitCallbacks, has_callbacks, tear_down_callbacks
from torchlogit.estimators.parameters import validate_metadata, validate_parameters
from torchlogit.fitting import Coefficients, FitResult, Observer, issue_warnings
from torchlogit.losses import create_log_loss
lazy from torchlogit.nn.modules import Logistic

_BLOCK_ELEMENTS = 2**15  # The temporary arrays of this many probabilities fit in the L2 cache.
_MAX_STACKED_CLASSES = 4  # Up to this, copying class by class is faster than one transposition.
_NANOSECONDS_PER_PROBABILITY = 10  # Mostly one call of exp.


class LinearClassifier(CallbackSupportMixin, ClassifierMixin, AutoRequestMixin, BaseEstimator):  # type: ignore[misc]
    """The methods of a fitted linear classifier.

    Predictions are float64: a tensor on the input's device for a tensor, and otherwise an array.
    A model with another loss overrides `_get_coefficients`, `_get_fitted_attributes` and
    `_compute_probabilities`.
    """

    classes_: Array
    coef_: Any
    intercept_: Array

    def decision_function(self, X: Any, offset: Any = None) -> Any:
        """Return the logits: of the second class if there are two, and otherwise of each class."""
        with fit_context():
            logits = self._compute_logits(X, offset, self._get_coefficients())
            return convert_like(X, logits[:, 0] if logits.shape[1] == 1 else logits)

    def predict_proba(self, X: Any, offset: Any = None) -> Any:
        """Return the probability of each class, in the order of `classes_`."""
        with fit_context():
            return convert_like(X, self._compute_probabilities(X, offset, log=False))

    def predict_log_proba(self, X: Any, offset: Any = None) -> Any:
        """Return the logarithm of `predict_proba`, which is finite even where that rounds to 0."""
        with fit_context():
            return convert_like(X, self._compute_probabilities(X, offset, log=True))

    def predict(self, X: Any, offset: Any = None) -> Any:
        """Return the most probable class. Non-numeric labels are an array even for a tensor `X`."""
        with fit_context():
            if (model := self._get_coefficients()).extra_parameters is None:
                scores = self._compute_logits(X, offset, model)
            else:
                scores = self._compute_probabilities(X, offset, log=True)
        xp = get_namespace(scores)
        indices = (
            xp.astype(scores[:, 0] > 0, xp.int64) if scores.shape[1] == 1 else scores.argmax(1)
        )
        if is_tensor(X) and self.classes_.dtype.kind in "biuf":
            return torch.tensor(self.classes_, device=X.device)[convert_like(X, indices)]
        return self.classes_.take(to_numpy(indices))

    def score(self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None) -> float:
        """Return the accuracy."""
        predicted = to_host(self.predict(X, offset))
        compute_accuracy = lock_warning_filters(accuracy_score)
        return float(compute_accuracy(to_host(y), predicted, sample_weight=to_host(sample_weight)))

    def to_module(self) -> Logistic:
        """Return a float64 `torchlogit.nn.Logistic` with a copy of the coefficients.

        The module numbers the classes from 0, in the order of `classes_`.
        """
        model = self._get_coefficients()
        bias = torch.from_numpy(model.intercept) if self.fit_intercept else None
        module = Logistic.from_weights(torch.from_numpy(model.coef), bias)
        module.feature_names = self._get_feature_names()
        return module

    def sparsify(self) -> Self:
        """Convert `coef_` to a sparse matrix."""
        self.coef_ = scipy.sparse.csr_array(self._get_coefficients().coef)
        return self

    def densify(self) -> Self:
        """Convert `coef_` to an array."""
        self.coef_ = self._get_coefficients().coef
        return self

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _get_coefficients(self) -> Coefficients:
        """Build the model from `coef_` and `intercept_` at each call, as users may assign them."""
        if not hasattr(self, "coef_"):
            check_is_fitted(self, "coef_")
        coef = self.coef_.toarray() if scipy.sparse.issparse(self.coef_) else self.coef_
        return Coefficients(
            np.require(coef, np.float64, ["C", "W"]), np.array(self.intercept_, np.float64)
        )

    def _get_feature_names(self) -> list[str] | None:
        return list(getattr(self, "feature_names_in_", ())) or None

    def _get_fitted_attributes(self, dataset: Dataset, model: Coefficients) -> dict[str, Any]:
        """Return the attributes that describe `model`, from which `_get_coefficients` reads it."""
        attributes: dict[str, Any] = {
            "coef_": model.coef,
            "intercept_": model.intercept,
            "classes_": dataset.classes,
            "n_features_in_": dataset.matrix.feature_count,
        }
        if dataset.feature_names:
            attributes["feature_names_in_"] = np.array(dataset.feature_names, object)
        return attributes

    def _store_model(self, dataset: Dataset, model: Coefficients) -> None:
        """Set the attributes. Call this last, so a failed fit keeps the previous model."""
        self.__dict__.pop("feature_names_in_", None)
        self.__dict__.update(self._get_fitted_attributes(dataset, model))

    def _compute_probabilities(self, X: Any, offset: Any, log: bool) -> DeviceArray:
        """Return probabilities or their logarithms, with shape (rows, classes)."""
        logits = self._compute_logits(X, offset, self._get_coefficients())
        loss = create_log_loss(len(self.classes_))
        predict = loss.predict_log_probabilities if log else loss.predict_probabilities
        if is_tensor(logits) or len(logits) * loss.class_count <= _BLOCK_ELEMENTS:
            return predict(logits.T).T
        return _predict_in_blocks(predict, logits, loss.class_count)

    def _compute_logits(self, X: Any, offset: Any, model: Coefficients) -> DeviceArray:
        """Return X @ coef.T + intercept + offset, with shape (rows, outputs)."""
        expected_names = self._get_feature_names()
        matrix, names = read_features(X)
        if names and names != expected_names:
            matrix, names = read_features(X := reorder_columns(X, expected_names))
        if names != expected_names or matrix.feature_count != model.coef.shape[1]:
            # This issues scikit-learn's warning or error about the names and the column count.
            validate_data(self, X, reset=False, skip_check_array=True)
        if model.coef.shape[1:] != (matrix.feature_count,):
            raise InputError(
                f"X has {matrix.feature_count} columns, but coef_ has shape {model.coef.shape}."
            )
        logits = matrix.matmul(to_device(model.coef, matrix.device))
        if not math.isfinite(logits.sum()):
            validate_values(matrix, names, MAX_VALUE)
        if (offsets := read_offset(offset, matrix.row_count, len(model.coef))) is not None:
            logits += to_device(offsets, matrix.device).T
        logits += to_device(model.intercept, matrix.device)
        return logits


def _predict_in_blocks(predict: Callable[[Array], Array], logits: Array, class_count: int) -> Array:
    """Return `predict(logits.T).T`, computed by several threads in blocks that stay in cache.

    The result overwrites `logits` if it has the same shape.
    """
    shape, step = (len(logits), class_count), max(_BLOCK_ELEMENTS // class_count, 1)
    result = logits if logits.shape == shape else np.empty(shape)

    def predict_ranges(ranges: RowRanges) -> None:
        for start, stop in ranges:
            block, output = logits[start:stop].T, result[start:stop]
            # NumPy is slow along a short contiguous axis, so the longer axis is made contiguous.
            predictions = predict(np.ascontiguousarray(block) if step > class_count else block)
            if class_count <= _MAX_STACKED_CLASSES:
                np.stack(list(predictions), axis=1, out=output)
            else:
                output[:] = predictions.T

    split_rows(predict_ranges, len(logits), result.size * _NANOSECONDS_PER_PROBABILITY, step)
    return result


def convert_like(X: Any, values: DeviceArray) -> Any:
    """Return `values` in row-major order: as a tensor if `X` is one, and otherwise as an array."""
    if is_tensor(X):
        return torch.as_tensor(values, device=X.device).contiguous()
    return np.ascontiguousarray(to_numpy(values))


class SingleFitClassifier(LinearClassifier):
    """A classifier that fits one model, to rows in memory, in chunks or across ranks.

    A subclass implements `_build_dataset` and `_fit_dataset`, and has the parameters `max_iter`
    and `warm_start`. This class adds callbacks, warm starts, warnings and the fitted attributes.
    """

    def fit(
        self, X: Any, y: Any = None, sample_weight: Any = None, offset: Any = None, **metadata: Any
    ) -> Self:
        """Fit the model to the rows of `X` and their labels `y`.

        `sample_weight` counts each row that many times. `offset` is added to the logits, and has
        the shape of `decision_function(X)`.

        `X` alone may instead be a source of chunks that can be read repeatedly, such as a
        DataLoader. Each chunk is (X, y), optionally followed by `sample_weight` and `offset`.

        With scikit-learn's metadata routing enabled, `metadata` goes to callbacks that request it.
        """
        validate_metadata(self, "fit", metadata)
        return self._fit_on_ranks(LOCAL_COMMUNICATOR, X, y, sample_weight, offset, metadata)

    def _build_dataset(self, X: Any, y: Any, **arguments: Any) -> Dataset:
        """Call `build_dataset` with `arguments`, and with the estimator's own parameters."""
        raise NotImplementedError

    def _fit_dataset(
        self, dataset: Dataset, start: Coefficients | None, observer: Observer | None
    ) -> FitResult:
        """Call `fit_model` with the estimator's penalty and options."""
        raise NotImplementedError

    def _fit_on_ranks(
        self,
        communicator: Communicator,
        X: Any,
        y: Any,
        sample_weight: Any,
        offset: Any,
        metadata: dict[str, Any],
    ) -> Self:
        try:
            validate_parameters(vars(self))
            dataset = self._build_dataset(
                X, y, sample_weight=sample_weight, offset=offset, communicator=communicator
            )
            callbacks = None
            if has_callbacks(self):
                # One more subtask than iterations: the last finds that the fit has converged.
                callbacks = FitCallbacks(self, X, y, dataset, metadata, int(self.max_iter) + 1)
            start = self._get_warm_start(dataset) if self.warm_start else None
            model, solution, diagnostics = self._fit_dataset(
                dataset, start, callbacks.observe_iteration if callbacks else None
            )
            issue_warnings(diagnostics)
            if callbacks:
                callbacks.end_iterations()
            self._store_model(dataset, model)
            self.solution_, self.solver_ = solution, solution.method
            self.n_iter_ = np.array([solution.iterations], np.int32)
            if callbacks:
                callbacks.end_fit()
        finally:
            tear_down_callbacks(self)
        return self

    def _get_warm_start(self, dataset: Dataset) -> Coefficients | None:
        """Return the previous fit if it has the classes and the column count of `dataset`.

        If both have the same column names, the coefficients are reordered to match `dataset`.
        """
        if not np.array_equal(getattr(self, "classes_", []), dataset.classes):
            return None
        model = self._get_coefficients()
        coef = model.coef
        if coef.shape[1] != dataset.matrix.feature_count or not np.isfinite(model.intercept).all():
            return None
        index_of = {name: index for index, name in enumerate(self._get_feature_names() or ())}
        if dataset.feature_names and index_of.keys() == set(dataset.feature_names):
            coef = coef[:, [index_of[name] for name in dataset.feature_names]]
        return Coefficients(coef, model.intercept, model.extra_parameters)
