"""`infer`: inference for an estimator that was fitted to a matrix."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
lazy import pandas as pd
lazy from sklearn.utils.validation import check_is_fitted

from torchlogit.backends import fit_context
from torchlogit.common.arrays import Array
from torchlogit.common.communicator import LOCAL_COMMUNICATOR, Communicator
from torchlogit.common.errors import InputError, reraise_as_input_error
from torchlogit.data import Dataset, build_dataset, read_features, reorder_columns
from torchlogit.fitting import Coefficients, explain_arithmetic_errors, issue_warnings
from torchlogit.fitting.unpenalized import UnpenalizedProblem
from torchlogit.inference.covariance import normalize_weights, read_covariance_options
from torchlogit.inference.design_matrices import to_dense
from torchlogit.inference.estimate import Estimate
from torchlogit.inference.glm_result import GlmInference
from torchlogit.inference.predictions import VariableChanges
from torchlogit.inference.result import Inference
from torchlogit.inference.weights import validate_weight_kind


@dataclass(frozen=True)
class MatrixDesign:
    """The `DesignInfo` of a matrix, in which each column is one term and one numeric variable."""

    column_names: list[str]
    has_names: bool
    """Whether the names came from a data frame, so that a new frame must have them too."""
    dataset: Dataset
    index: Any = None
    """The index of X, if it is a pandas frame."""

    @property
    def X(self) -> Array:
        return self.dataset.matrix.read_rows(None)

    @property
    def row_labels(self) -> pd.Index:
        return pd.RangeIndex(len(self.dataset.labels)) if self.index is None else self.index

    @property
    def variable_names(self) -> list[str]:
        return self.column_names

    def get_values(self, name: str) -> Array:
        return self.X[:, self.column_names.index(name)]

    def find_levels(self, name: str) -> list[Any] | None:
        values = np.unique(self.get_values(name)[self.dataset.positive_weight_rows])
        return (
            [int(x) if x.is_integer() else x for x in values.tolist()] if len(values) == 2 else None
        )

    def find_interacting_variables(self, name: str) -> list[str]:
        return []

    def encode_assignment(self, values: Mapping[str, Any]) -> tuple[list[int], Array]:
        with reraise_as_input_error("at", TypeError):
            row = np.asarray_chkfinite([list(values.values())], float)
        return [self.column_names.index(name) for name in values], row

    @property
    def term_columns(self) -> dict[str, list[int]]:
        return {name: [index] for index, name in enumerate(self.column_names)}

    @property
    def droppable_terms(self) -> list[str]:
        return self.column_names

    def encode_rows(self, data: Any, offset: Any) -> tuple[Array, Any]:
        matrix, names = read_features(reorder_columns(data, self.column_names))
        expected_names = self.column_names if self.has_names else None
        _validate_columns(matrix.feature_count, names, len(self.column_names), expected_names)
        return matrix.read_rows(None), offset

    def iter_variable_changes(self) -> Iterator[VariableChanges]:
        for index, name in enumerate(self.column_names):
            yield VariableChanges([index], [(name, np.ones((1, 1)))])


def infer(
    model: Any,
    X: Any,
    y: Any,
    *,
    sample_weight: Any = None,
    weight_kind: str | None = None,
    offset: Any = None,
    cov: str | None = None,
    cluster: Any = None,
    survey_strata: Any = None,
) -> Inference:
    """Return standard errors, confidence intervals and tests for a model fitted with alpha=0.

    Parameters
    ----------
    model : LogisticRegression
        A fitted estimator, from torchlogit or scikit-learn, without a penalty, bounds or class
        weights.
    X, y, sample_weight, offset
        The data that `model` was fitted to.
    weight_kind : {"frequency", "sampling"}, optional
        Whether each weight counts observations or is a survey weight. It is required with
        `sample_weight`, unless the rows are a table of counts.
    cov : {"HC0", "HC1", "HC3"}, optional
        A robust (sandwich) covariance. The default is the inverse of the information matrix.
    cluster : array-like, optional
        A label for each row. Rows with the same label need not be independent. A frame, a matrix
        or a list of such columns gives multi-way clusters.
    survey_strata : array-like, optional
        Each row's stratum in a survey, whose primary sampling unit is `cluster`. It implies
        `weight_kind="sampling"`.
    """
    return infer_across_ranks(
        model,
        X,
        y,
        LOCAL_COMMUNICATOR,
        sample_weight,
        weight_kind,
        offset,
        cov,
        cluster,
        survey_strata,
    )


def infer_across_ranks(
    model: Any,
    X: Any,
    y: Any,
    communicator: Communicator,
    sample_weight: Any = None,
    weight_kind: str | None = None,
    offset: Any = None,
    cov: str | None = None,
    cluster: Any = None,
    survey_strata: Any = None,
) -> Inference:
    """Run `infer` on the rows of every rank of `communicator`. All ranks must call this."""
    communicator.run_synchronized(lambda: _validate_unpenalized(model))
    model = communicator.broadcast(model)
    fitted_names = getattr(model, "feature_names_in_", None)
    firth = bool(getattr(model, "firth", False))
    with fit_context():
        X = reorder_columns(np.asarray(X) if isinstance(X, np.memmap) else X, fitted_names)
        dataset = build_dataset(
            X, y, sample_weight=sample_weight, offset=offset, communicator=communicator
        )
        if any(communicator.all_gather(dataset.stream is not None)):
            raise InputError("infer needs the rows in memory or in a memory map, not in chunks.")
        coef, feature_count = np.asarray(to_dense(model.coef_), float), dataset.matrix.feature_count
        _validate_columns(feature_count, dataset.feature_names, coef.shape[1], fitted_names)
        if dataset.classes.tolist() != model.classes_.tolist():
            raise InputError(
                f"y has the classes {dataset.classes}, but the model has {model.classes_}."
            )
        weight_name = getattr(sample_weight, "name", None)
        if survey_strata is None:
            validate_weight_kind(weight_kind, dataset, dataset.weights, weight_name)
        options = read_covariance_options(dataset, cov, cluster, weight_kind, firth, survey_strata)
        dataset = normalize_weights(dataset) if options.has_sampling_weights else dataset
        problem = UnpenalizedProblem(dataset, bool(model.fit_intercept), firth=firth)
        coefficients = Coefficients(coef, np.zeros(len(coef)) + model.intercept_)
        with explain_arithmetic_errors(dataset):
            estimate = Estimate.from_coefficients(problem, coefficients)
    issue_warnings(problem.diagnose_estimability(estimate.separation))
    names = dataset.feature_names or (None if fitted_names is None else list(fitted_names))
    column_names = names or [f"x{index}" for index in range(feature_count)]
    design = MatrixDesign(
        column_names, bool(names), dataset, X.index if hasattr(X, "iloc") else None
    )
    result = GlmInference(
        classes=tuple(dataset.classes.tolist()),
        _design=design,
        _covariance_options=options,
        _estimate=estimate,
    )
    if communicator.size > 1:
        _ = result.vcov, result.loglik_null  # Cache these, so that one rank can print the table.
    return result


def _validate_unpenalized(model: Any) -> None:
    if hasattr(model, "named_steps"):
        raise InputError(
            "model is a pipeline. Pass infer its last step, and X as the other steps transform it."
        )
    with reraise_as_input_error("model", TypeError):
        check_is_fitted(model, ["coef_", "intercept_", "classes_"])
    C = getattr(model, "C", None)
    alpha = 1 / C if isinstance(C, int | float) else getattr(model, "alpha", None)
    alpha = 0 if getattr(model, "penalty", "auto") in (None, "none") else alpha
    if hasattr(model, "alpha_") or alpha != 0:
        raise InputError(
            "A penalty biases the coefficients, so p-values would be wrong. Fit "
            "LogisticRegression(alpha=0), with firth=True if the classes are separated."
        )
    if getattr(model, "class_weight", None) is not None:
        raise InputError(
            "class_weight changes the number of observations, so p-values would be wrong. Fit "
            "without it and move the decision threshold, or pass sample_weight with "
            "weight_kind='sampling'."
        )
    if getattr(model, "bounds", None) is not None:
        raise InputError("With bounds, p-values would be wrong. Fit without them.")


def _validate_columns(count: int, names: Any, expected_count: int, expected_names: Any) -> None:
    if count != expected_count:
        raise InputError(f"X has {count} columns, and the model has {expected_count}.")
    if names and expected_names is not None and list(names) != list(expected_names):
        missing_names = [name for name in expected_names if name not in names]
        raise InputError(f"X lacks the model's columns {missing_names}.")
