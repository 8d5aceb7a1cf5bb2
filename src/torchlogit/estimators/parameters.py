"""Validate the estimators' parameters, and translate those that exist only for scikit-learn."""

import math
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np
from sklearn import get_config
from sklearn.utils.metadata_routing import get_routing_for_object

from torchlogit.common.errors import InputError, warn
from torchlogit.fitting import FitOptions, validate_alpha, validate_l1_ratio

_SOLVERS = (
    *("auto", "lbfgs", "liblinear", "newton-cd", "newton-cd-gram"),
    *("newton-cg", "newton-cholesky", "sag", "saga"),
)
NO_PENALTY = None, "none"
_PENALTIES = "auto", "l1", "l2", "elasticnet", *NO_PENALTY
# Tuples, because every fit checks these and a union type would be rebuilt at each call.
_NUMBER_TYPES, _BOOL_TYPES = (float, int, Real), (bool, np.bool_)


def _is_number(value: Any) -> bool:
    return isinstance(value, _NUMBER_TYPES)


def _is_bool(value: Any) -> bool:
    return isinstance(value, _BOOL_TYPES)


# Each parameter's predicate, and its description in the error message.
_CONSTRAINTS: dict[str, tuple[Callable[[Any], Any], str]] = {
    "C": (lambda x: x is None or (_is_number(x) and x > 0), "None or a number above 0"),
    "penalty": (
        lambda x: (x is None or isinstance(x, str)) and x in _PENALTIES,
        "'auto', 'l1', 'l2', 'elasticnet' or None",
    ),
    "multi_class": (
        lambda x: x in ("auto", "multinomial", "ovr"),
        "'auto', 'multinomial' or 'ovr'",
    ),
    "dual": (_is_bool, "True or False"),
    "intercept_scaling": (lambda x: _is_number(x) and 0 < x < math.inf, "a finite number above 0"),
    "use_legacy_attributes": (
        lambda x: _is_bool(x) and not x,
        "False, since scores_ and coefs_paths_ are always arrays",
    ),
    "min_ratio": (lambda x: x is None or (_is_number(x) and 0 < x <= 1), "above 0, and at most 1"),
    "rule": (lambda x: x in ("best", "1se"), "'best' or '1se'"),
    "firth": (_is_bool, "True or False"),
    "refit": (_is_bool, "True or False"),
    "scoring": (lambda x: x is None or isinstance(x, str) or callable(x), "a scorer or its name"),
    "fit_intercept": (_is_bool, "True or False"),
    "class_weight": (
        lambda x: x is None or isinstance(x, Mapping) or (isinstance(x, str) and x == "balanced"),
        "None, 'balanced' or a dict from class to weight",
    ),
    "solver": (lambda x: x in _SOLVERS, "'auto' or the name of a solver in scikit-learn"),
    "tol": (lambda x: _is_number(x) and 0 <= x < math.inf, "a finite number, 0 or more"),
    "max_iter": (lambda x: isinstance(x, (int, Integral)) and int(x) >= 0, "an integer, 0 or more"),
    "warm_start": (_is_bool, "True or False"),
}


def validate_parameters(parameters: Mapping[str, Any]) -> None:
    """Raise `InputError` for the first invalid value. Names without a constraint are ignored."""
    if "alpha" in parameters:
        validate_alpha(parameters["alpha"])
    if parameters.get("l1_ratio") is not None:
        validate_l1_ratio(parameters["l1_ratio"])
    for name, (is_valid, expected) in _CONSTRAINTS.items():
        if name in parameters and not is_valid(value := parameters[name]):
            raise InputError(f"{name} must be {expected}, but it is {value!r}.")


def build_fit_options(parameters: Mapping[str, Any]) -> FitOptions:
    """Return the options that the validated `parameters` of an estimator or of `path` describe."""
    return FitOptions(
        fit_intercept=bool(parameters["fit_intercept"]),
        tol=float(parameters["tol"]),
        max_iter=int(parameters["max_iter"]),
        verbose=bool(parameters["verbose"]),
    )


def resolve_alpha(alpha: float, C: float | None, penalty: str | None) -> float:
    """Return the alpha that `alpha`, `C` and `penalty` specify together."""
    if C is not None and alpha != 1:
        raise InputError(f"Pass alpha or C, which is 1 / alpha, but not both: {alpha=}, {C=}.")
    if penalty not in NO_PENALTY:
        return float(alpha) if C is None else 1 / float(C)
    if alpha not in (0, 1):
        raise InputError(f"{penalty=} means alpha=0, which contradicts {alpha=}. Pass only one.")
    # Not an error, since common grid searches combine every `penalty` with every `C`.
    if C not in (None, 1, math.inf):
        warn(UserWarning(f"{penalty=} fits without a penalty, so {C=} has no effect."))
    return 0.0


def resolve_l1_ratios(penalty: str | None, name: str, l1_ratios: list[float] | None) -> list[float]:
    """Return the L1 ratios implied by `penalty` and `l1_ratios`, whose name in errors is `name`."""
    if penalty == "elasticnet" and l1_ratios is None:
        raise InputError(f"penalty='elasticnet' needs {name}, from 0 to 1, but it is None.")
    if penalty == "elasticnet" and l1_ratios == [0]:
        message = f"penalty='elasticnet' with {name}=0, the default, has no L1 term: it is ridge."
        warn(UserWarning(f"{message} Set {name} above 0, or use penalty='l2'."))
    if penalty not in ("l1", "l2"):
        return l1_ratios or [0.0]
    implied = float(penalty == "l1")
    # Not an error, since common grid searches combine every `penalty` with every L1 ratio.
    if l1_ratios and l1_ratios not in ([0], [implied]):
        values = ", ".join(map(str, l1_ratios))
        message = f"{penalty=} means an L1 ratio of {implied:g}, so {name}={values} has no effect."
        warn(UserWarning(f"{message} To apply it, use penalty='elasticnet'."))
    return [implied]


def validate_multi_class(multi_class: str, class_count: int) -> None:
    """Reject one-vs-rest where it would differ from the multinomial model."""
    if multi_class == "ovr" and class_count > 2:
        raise InputError(
            f"multi_class='ovr' needs two classes, but y has {class_count}. Omit it for a "
            "multinomial model, or wrap the estimator in sklearn.multiclass.OneVsRestClassifier."
        )


def is_routing_enabled() -> bool:
    return bool(get_config()["enable_metadata_routing"])


def validate_metadata(estimator: Any, method: str, metadata: dict[str, Any]) -> None:
    """Raise unless some callback, scorer or splitter of the estimator requests each entry."""
    if not metadata:
        return
    if not is_routing_enabled():
        raise InputError(
            f"Passing {sorted(metadata)} to {type(estimator).__name__}.{method} is only supported "
            "if enable_metadata_routing=True, which sklearn.set_config sets."
        )
    get_routing_for_object(estimator).validate_metadata(method=method, params=metadata)
