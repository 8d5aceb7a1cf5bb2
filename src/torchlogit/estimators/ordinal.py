"""`OrdinalLogisticRegression`: the proportional odds estimator."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
import scipy.sparse
from sklearn.utils.validation import check_is_fitted

from torchlogit.backends import fit_context
from torchlogit.common.arrays import Array, DeviceArray, get_namespace, to_device_of
from torchlogit.common.communicator import Communicator
from torchlogit.common.errors import InputError
from torchlogit.data import Dataset, build_dataset, read_ordered_categories
from torchlogit.estimators.base import SingleFitClassifier, convert_like
from torchlogit.estimators.parameters import build_fit_options
from torchlogit.fitting import Coefficients, FitResult, Observer, build_penalty, fit_model
from torchlogit.losses import OrdinalLoss, compute_ordinal_log_probabilities
from torchlogit.solvers import DEFAULT_MAX_ITER, DEFAULT_TOL
lazy from torchlogit.nn.ordinal import OrdinalLogistic


class OrdinalLogisticRegression(SingleFitClassifier):
    """Logistic regression for ordered classes, which converges to the optimum by default.

    The model is ``logit P(y <= class_order_[j]) = thresholds_[j] - X @ coef_``, so a positive
    coefficient favors the higher classes. The objective and the penalty are those of
    `LogisticRegression`. The thresholds are never penalized. An `offset` has one value for each
    row, which is added to ``X @ coef_``.

    Parameters
    ----------
    alpha : float
        The strength of the penalty. 0 means none.
    l1_ratio : float
        From 0, which is ridge, to 1, which is the lasso.
    class_order : None or a list of labels
        The classes from lowest to highest. None takes the order of an ordered categorical `y`, or
        sorts numbers. Three or more classes of any other type need this parameter.
    class_weight, penalty_factor, bounds, tol, max_iter, warm_start, device, verbose
        As in `LogisticRegression`.

    Attributes
    ----------
    class_order_ : array (classes,)
        The classes of `y` from lowest to highest.
    classes_ : array (classes,)
        The same classes, sorted as scikit-learn's scorers require. The columns of `predict_proba`
        are in this order.
    coef_ : float64 array (features,)
    thresholds_ : float64 array (classes - 1,)
        They are non-decreasing. A class with zero total weight lies between two equal thresholds,
        or beyond an infinite one.
    solution_, solver_, n_iter_, n_features_in_, feature_names_in_
        As in `LogisticRegression`.
    """

    class_order_: Array
    thresholds_: Array

    def __init__(
        self,
        *,
        alpha: float = 1.0,
        l1_ratio: float = 0.0,
        class_order: Any = None,
        class_weight: Any = None,
        penalty_factor: Any = None,
        bounds: Any = None,
        tol: float = DEFAULT_TOL,
        max_iter: int = DEFAULT_MAX_ITER,
        warm_start: bool = False,
        device: Any = None,
        verbose: int = 0,
    ) -> None:
        self.alpha = alpha
        self.l1_ratio = l1_ratio
        self.class_order = class_order
        self.class_weight = class_weight
        self.penalty_factor = penalty_factor
        self.bounds = bounds
        self.tol = tol
        self.max_iter = max_iter
        self.warm_start = warm_start
        self.device = device
        self.verbose = verbose

    def decision_function(self, X: Any, offset: Any = None) -> Any:
        """Return scores whose argmax (or sign) gives the prediction, as scikit-learn requires.

        They are the log-probabilities, or for two classes the log-odds of the second.
        """
        with fit_context():
            scores = self._compute_probabilities(X, offset, log=True)
            is_binary = scores.shape[1] == 2
            return convert_like(X, scores[:, 1] - scores[:, 0] if is_binary else scores)

    def to_module(self) -> OrdinalLogistic:  # type: ignore[override]
        """Return a float64 `torchlogit.nn.OrdinalLogistic` with a copy of the parameters.

        The module numbers the classes from 0, in the order of `class_order_`.
        """
        module = OrdinalLogistic(self._get_coefficients().coef[0], self._get_thresholds())
        module.feature_names = self._get_feature_names()
        return module

    def densify(self) -> Self:
        """Convert `coef_` to a vector."""
        self.coef_ = self._get_coefficients().coef[0]
        return self

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.poor_score = (
            True  # The classes of scikit-learn's checks have no order.
        )
        return tags

    def _build_dataset(self, X: Any, y: Any, **arguments: Any) -> Dataset:
        class_order = self.class_order
        if class_order is None:
            class_order = _agree_on_categories(y, arguments["communicator"])
        dataset = build_dataset(
            X,
            y,
            class_weight=self.class_weight,
            device=self.device,
            class_order=class_order,
            logit_count=1,
            **arguments,
        )
        labels = dataset.classes.tolist()
        if class_order is None and len(labels) > 2 and isinstance(labels[0], str | bytes):
            raise InputError(
                f"y has text classes with no order: {labels}. Pass class_order, which lists them "
                "from lowest to highest, or make y an ordered categorical."
            )
        return dataset

    def _fit_dataset(
        self, dataset: Dataset, start: Coefficients | None, observer: Observer | None
    ) -> FitResult:
        penalty = build_penalty(
            dataset, self.alpha, self.l1_ratio, self.penalty_factor, self.bounds
        )
        options = build_fit_options(vars(self) | {"fit_intercept": True})
        if len(dataset.classes) > 2:  # Two classes are the same model as with the log loss.
            options = replace(options, loss=OrdinalLoss)
        return fit_model(dataset, penalty, options, start=start, observer=observer)

    def _get_fitted_attributes(self, dataset: Dataset, model: Coefficients) -> dict[str, Any]:
        attributes = super()._get_fitted_attributes(dataset, model)
        del attributes["intercept_"]
        gaps = np.empty(0) if model.extra_parameters is None else model.extra_parameters
        # The fit has thresholds only between the classes that have weight.
        fitted = np.concatenate([[-np.inf], np.cumsum([0, *gaps]) - model.intercept, [np.inf]])
        return attributes | {
            "coef_": model.coef[0],
            "thresholds_": fitted[(dataset.class_totals > 0).cumsum()[:-1]],
            "class_order_": dataset.classes,
            "classes_": np.sort(dataset.classes),
        }

    def _get_thresholds(self) -> Array:
        return np.array(self.thresholds_, np.float64)

    def _get_coefficients(self) -> Coefficients:
        """Return the model in the form of `OrdinalLoss`: intercept -thresholds_[0], and gaps."""
        check_is_fitted(self, "coef_")
        coef = self.coef_.toarray() if scipy.sparse.issparse(self.coef_) else self.coef_
        thresholds = self._get_thresholds()
        with np.errstate(invalid="ignore"):
            gaps = np.diff(thresholds)
        return Coefficients(np.array(coef, np.float64).reshape(1, -1), -thresholds[:1], gaps)

    def _get_warm_start(self, dataset: Dataset) -> Coefficients | None:
        if not np.array_equal(getattr(self, "class_order_", []), dataset.classes):
            return None
        return super()._get_warm_start(replace(dataset, classes=self.classes_))

    def _compute_probabilities(self, X: Any, offset: Any, log: bool) -> DeviceArray:
        coef = self._get_coefficients().coef
        logits = self._compute_logits(X, offset, Coefficients(coef, np.zeros(1))).T
        thresholds = to_device_of(self._get_thresholds(), logits)
        sorted_order = to_device_of(np.argsort(self.class_order_), logits)
        values = compute_ordinal_log_probabilities(logits, thresholds)[sorted_order].T
        return values if log else get_namespace(values).exp(values)


def _agree_on_categories(y: Any, communicator: Communicator) -> list[Any] | None:
    """Return the ordered categories of `y`, which must be the same on all ranks that have any."""
    found = communicator.run_and_gather(lambda: read_ordered_categories(y))
    first = next(filter(None, found), None)
    for categories in filter(None, found):
        if categories != first:
            raise InputError(
                f"y has the ordered categories {first} on one rank and {categories} on another. "
                "Pass class_order."
            )
    return first
