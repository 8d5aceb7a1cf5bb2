"""`LogisticRegression`: the binary and multinomial estimator."""

from typing import Any

from torchlogit.data import Dataset, build_dataset
from torchlogit.estimators.base import SingleFitClassifier
from torchlogit.estimators.parameters import (
    build_fit_options,
    resolve_alpha,
    resolve_l1_ratios,
    validate_multi_class,
)
from torchlogit.fitting import Coefficients, FitResult, Observer, build_penalty, fit_model
from torchlogit.solvers import DEFAULT_MAX_ITER, DEFAULT_TOL


class LogisticRegression(SingleFitClassifier):
    """Binary or multinomial logistic regression, which converges to the optimum by default.

    It minimizes ``sum(weight * log_loss) + alpha * sum(penalty_factor * (l1_ratio * abs(coef) +
    (1 - l1_ratio) / 2 * coef ** 2))``, in the units of `X`.

    Parameters
    ----------
    alpha : float
        The strength of the penalty. 0 means none. The intercept is never penalized.
    l1_ratio : float
        From 0, which is ridge, to 1, which is the lasso.
    C : float or None
        1 / alpha, as an alternative to `alpha`.
    penalty : "auto", "l1", "l2", "elasticnet" or None
        "l1" and "l2" set `l1_ratio`, and None or "none" sets alpha=0. The others change nothing.
    fit_intercept : bool
        Whether the model has an intercept.
    class_weight : None, "balanced" or a dict from class to weight
        Multiplies the rows' weights. "balanced" gives every class the same total weight.
    penalty_factor : None or one number for each column
        Multiplies that column's penalty. 0 leaves it unpenalized.
    bounds : None or (low, high)
        Limits on the coefficients: each a number, one for each column, or None.
    firth : bool
        With alpha=0, use Firth's estimate, which is finite even if the classes are separated.
    solver : str
        scikit-learn's names are accepted, and all mean "auto".
    multi_class : "auto", "multinomial" or "ovr"
        Ignored, except that "ovr" is an error for more than two classes.
    dual, intercept_scaling : bool, float
        Ignored: the solver is chosen automatically, and the intercept is never penalized.
    tol : float
        The largest accepted (objective - minimum) / objective.
    max_iter : int
        The maximum number of solver iterations.
    warm_start : bool
        Start from the previous fit, if it had the same classes and columns.
    n_jobs : any
        Ignored: `torch.set_num_threads` or OMP_NUM_THREADS sets the number of threads.
    random_state : any
        Ignored: a fit always gives the same result.
    device : str, torch.device or None
        The device on which to fit. The default is that of `X`.
    verbose : int or bool
        Print each iteration's objective to standard error.

    Attributes
    ----------
    classes_ : array (classes,)
    coef_ : float64 array (1, features) for two classes, otherwise (classes, features)
    intercept_ : float64 array (1,) or (classes,)
    solution_ : Solution
        The status, the objective, its distance from the minimum, its history and the solver stages.
    solver_ : str
        The algorithm that finished the fit.
    n_iter_, n_features_in_, feature_names_in_
        As in scikit-learn.
    """

    def __init__(
        self,
        *,
        alpha: float = 1.0,
        l1_ratio: float | None = 0.0,
        C: float | None = None,
        penalty: str | None = "auto",
        fit_intercept: bool = True,
        class_weight: Any = None,
        penalty_factor: Any = None,
        bounds: Any = None,
        firth: bool = False,
        solver: str = "auto",
        multi_class: str = "auto",
        dual: bool = False,
        intercept_scaling: float = 1.0,
        tol: float = DEFAULT_TOL,
        max_iter: int = DEFAULT_MAX_ITER,
        warm_start: bool = False,
        n_jobs: Any = None,
        random_state: Any = None,
        device: Any = None,
        verbose: int = 0,
    ) -> None:
        self.alpha = alpha
        self.l1_ratio = l1_ratio
        self.C = C
        self.penalty = penalty
        self.fit_intercept = fit_intercept
        self.class_weight = class_weight
        self.penalty_factor = penalty_factor
        self.bounds = bounds
        self.firth = firth
        self.solver = solver
        self.multi_class = multi_class
        self.dual = dual
        self.intercept_scaling = intercept_scaling
        self.tol = tol
        self.max_iter = max_iter
        self.warm_start = warm_start
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.device = device
        self.verbose = verbose

    def _build_dataset(self, X: Any, y: Any, **arguments: Any) -> Dataset:
        return build_dataset(X, y, class_weight=self.class_weight, device=self.device, **arguments)

    def _fit_dataset(
        self, dataset: Dataset, start: Coefficients | None, observer: Observer | None
    ) -> FitResult:
        validate_multi_class(self.multi_class, len(dataset.classes))
        alpha = resolve_alpha(self.alpha, self.C, self.penalty)
        l1_ratios = None if self.l1_ratio is None else [self.l1_ratio]
        [l1_ratio] = resolve_l1_ratios(self.penalty, "l1_ratio", l1_ratios)
        return fit_model(
            dataset,
            build_penalty(dataset, alpha, l1_ratio, self.penalty_factor, self.bounds),
            build_fit_options(vars(self)),
            start=start,
            firth=bool(self.firth),
            observer=observer,
        )
