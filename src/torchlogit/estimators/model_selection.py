"""Convert scikit-learn's splitters and scorers to the folds and scorers of `cross_validate`."""

import inspect
import numbers
from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn.utils import _safe_indexing
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping, get_routing_for_object
lazy from sklearn.metrics import get_scorer
lazy from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold, check_cv

from torchlogit.backends import as_host_array
from torchlogit.common.arrays import Array, DeviceArray, is_tensor
from torchlogit.common.errors import InputError, reraise_as_input_error
from torchlogit.common.forking import make_fork_safe
from torchlogit.common.warning_filters import lock_if_scikit_learn, lock_warning_filters
from torchlogit.data import Dataset, read_sample_weight, to_host
from torchlogit.estimators.base import LinearClassifier
from torchlogit.estimators.parameters import is_routing_enabled
from torchlogit.fitting import Coefficients, Fold, Scorer, build_stratified_folds

DEFAULT_SCORING = "neg_log_loss"

_DEFAULT_FOLD_COUNT = 5  # As in scikit-learn.


def read_folds(cv: Any, X: Any, metadata: dict[str, Any], dataset: Dataset) -> list[Fold]:
    """Return the folds of `cv`. `metadata` holds `groups`, and whatever a splitter may request."""
    class_indices, row_count = dataset.class_indices, len(dataset.labels)
    class_counts = np.bincount(class_indices)
    if cv is None:
        cv = max(2, min(_DEFAULT_FOLD_COUNT, int(class_counts.max())))
    is_count = isinstance(cv, numbers.Integral)
    if is_count and metadata.get("groups") is None and 2 <= cv <= class_counts.min():
        return build_stratified_folds(class_indices, int(cv))
    splitter_X = np.empty((row_count, 0)) if is_count or is_tensor(X) else X
    splitter_y = class_indices if is_count else dataset.classes[class_indices]
    rows = np.arange(row_count)  # Indexing it converts masks and negative indices.
    with reraise_as_input_error("cv", TypeError, IndexError):
        folds = [
            Fold.from_rows(rows[train], rows[test], row_count)
            for train, test in _run_splitter(cv, splitter_X, splitter_y, metadata)
        ]
    if not folds:
        raise InputError("cv gave no fold. A generator of folds can be read only once.")
    return folds


def _run_splitter(cv: Any, X: Any, y: Array, metadata: dict[str, Any]) -> Iterator[tuple[Any, Any]]:
    """Yield the training and test rows of each fold."""
    groups = to_host(metadata.get("groups"))
    if isinstance(cv, numbers.Integral):
        cv = StratifiedKFold(cv) if groups is None else StratifiedGroupKFold(cv)
    splitter = check_cv(cv)
    requested = _route_metadata(splitter, "split", metadata) if is_routing_enabled() else {}
    groups = to_host(requested.pop("groups", groups))
    pairs = iter(lock_if_scikit_learn(splitter.split, splitter)(X, y, groups, **requested))
    get_next_pair = lock_if_scikit_learn(lambda: next(pairs, None), splitter)
    while (pair := get_next_pair()) is not None:
        yield pair


def read_scorer(scoring: Any) -> Any:
    """Return the scikit-learn scorer that `scoring` names, or `scoring` if it is callable."""
    with reraise_as_input_error("scoring"):
        return get_scorer(scoring)


def build_fold_scorer(
    scoring: Any, X: Any, metadata: dict[str, Any], dataset: Dataset
) -> Scorer | None:
    """Return a scorer of held-out rows, or None for the log loss, which needs no scikit-learn.

    `metadata` holds the arguments of `fit` other than `X` and `y`. As in scikit-learn, the scorer's
    `sample_weight` is the sample weight times the class weight.
    """
    if scoring in (None, DEFAULT_SCORING):
        return None
    scorer, row_count = read_scorer(scoring), len(dataset.labels)
    arguments = route_to_scorer(
        scorer,
        metadata | {"sample_weight": dataset.weights},
        weights_are_optional=metadata.get("sample_weight") is None,
    )
    # A named scorer such as "f1" takes 1 as the positive class, so it gets class indices.
    classes = np.arange(len(dataset.classes)) if isinstance(scoring, str) else dataset.classes
    X = _to_host_matrix(X)
    X = X.tocsr() if hasattr(X, "tocsr") else X

    def compute_scores(models: Coefficients, rows: Array) -> Array:
        offset = None
        if (offsets := dataset.offsets) is not None:
            offset = offsets[0, rows] if len(offsets) == 1 else offsets[:, rows].T
        held_out = (
            _take_rows(X, rows),
            classes[dataset.class_indices[rows]],
            {name: _take_metadata_rows(x, rows, row_count) for name, x in arguments.items()},
            offset,
        )
        return np.array(
            [
                apply_scorer(scorer, models.select(i), classes, dataset.feature_names, *held_out)
                for i in range(len(models.coef))
            ]
        )

    return Scorer(compute_scores, read_sample_weight(arguments.get("sample_weight"), row_count))


class _ScoredClassifier(LinearClassifier):
    """The estimator that a scorer receives. It holds the offset, which scorers do not pass."""

    def __init__(self, offset: Any = None) -> None:
        self.offset = offset

    def _compute_logits(self, X: Any, offset: Any, model: Coefficients) -> DeviceArray:
        return super()._compute_logits(X, self.offset, model)


def apply_scorer(
    scorer: Any,
    model: Coefficients,
    classes: Array,
    feature_names: list[str] | None,
    X: Any,
    y: Any,
    arguments: dict[str, Any],
    offset: Any,
) -> float:
    """Return `scorer(estimator, X, y, **arguments)` for an estimator that holds `model`."""
    estimator = _ScoredClassifier(offset)
    estimator.classes_, estimator.coef_, estimator.intercept_ = classes, model.coef, model.intercept
    estimator.n_features_in_ = model.coef.shape[1]
    if feature_names is not None:
        estimator.feature_names_in_ = np.array(feature_names, object)
    arguments = {name: to_host(value) for name, value in arguments.items()}
    try:
        inspect.signature(scorer).bind(estimator, X, y, **arguments)
    except TypeError as error:
        expected = ", ".join(["estimator", "X", "y", *arguments])
        raise InputError(f"scoring must take ({expected}): {error}.") from None
    locked_scorer = lock_if_scikit_learn(scorer, scorer)
    return float(locked_scorer(estimator, _to_host_matrix(X), to_host(y), **arguments))


def route_to_scorer(
    scorer: Any, metadata: dict[str, Any], weights_are_optional: bool
) -> dict[str, Any]:
    """Return the scorer's keyword arguments.

    They include `sample_weight`, unless the scorer's metadata requests exclude it. Set
    `weights_are_optional` if the user passed no `sample_weight`: the weights then come from
    `class_weight`, and are passed only if the scorer accepts `sample_weight` or `**kwargs`.
    """
    has_requests = hasattr(scorer, "get_metadata_routing")
    if has_requests and is_routing_enabled():
        return _route_metadata(scorer, "score", metadata)
    if (weights := metadata.get("sample_weight")) is None:
        return {}
    if has_requests:
        requests = getattr(get_routing_for_object(scorer), "score", None)
        parameters = {"sample_weight": True} if requests is None else requests.requests
    else:
        parameters = inspect.signature(scorer).parameters
    default_request = not weights_are_optional or _takes_any_keyword(scorer)
    if parameters.get("sample_weight", default_request) is False:
        return {}
    return {"sample_weight": weights}


def _takes_any_keyword(scorer: Any) -> bool:
    """Return whether the scorer, or the metric that `make_scorer` wrapped, has `**kwargs`."""
    parameters = inspect.signature(getattr(scorer, "_score_func", scorer)).parameters
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())


def _route_metadata(consumer: Any, method: str, metadata: dict[str, Any]) -> dict[str, Any]:
    """Return the keyword arguments that the consumer requests for `method`, by its own names."""
    mapping = MethodMapping().add(caller="fit", callee=method)
    router = MetadataRouter(owner="LogisticRegressionCV")
    router.add(consumer=consumer, method_mapping=mapping)
    return dict(router.route_params(caller="fit", params=metadata).consumer[method])


def _to_host_matrix(X: Any) -> Any:
    return as_host_array(X.detach().cpu()) if is_tensor(X) else X


def _take_rows(values: Any, rows: Array) -> Any:
    if type(values).__module__.startswith("polars."):
        return _take_polars_rows(values, rows)
    return lock_warning_filters(_safe_indexing)(values, rows)


@make_fork_safe
def _take_polars_rows(values: Any, rows: Array) -> Any:
    return values[rows]


def _take_metadata_rows(metadata: Any, rows: Array, row_count: int) -> Any:
    """Return `rows` of metadata that has one entry for each row, and other metadata unchanged."""
    metadata = to_host(metadata)
    is_sequence = isinstance(metadata, list | tuple)
    shape = (len(metadata),) if is_sequence else getattr(metadata, "shape", ())
    return _take_rows(metadata, rows) if shape[:1] == (row_count,) else metadata
