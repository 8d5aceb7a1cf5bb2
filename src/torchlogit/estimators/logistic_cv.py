"""`LogisticRegressionCV`: the estimator that selects its penalty by cross-validation."""

from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping, get_routing_for_object
from sklearn.utils.validation import check_is_fitted

from torchlogit.common.arrays import Array
from torchlogit.common.errors import InputError
from torchlogit.data import Dataset, build_dataset
from torchlogit.estimators.base import LinearClassifier
from torchlogit.estimators.callbacks import FitCallbacks, has_callbacks, tear_down_callbacks
from torchlogit.estimators.model_selection import (
    DEFAULT_SCORING,
    apply_scorer,
    build_fold_scorer,
    read_folds,
    read_scorer,
    route_to_scorer,
)
from torchlogit.estimators.parameters import (
    NO_PENALTY,
    build_fit_options,
    is_routing_enabled,
    resolve_l1_ratios,
    validate_metadata,
    validate_multi_class,
    validate_parameters,
)
from torchlogit.fitting import (
    CrossValidationResult,
    build_penalty,
    compute_standard_errors,
    cross_validate,
    issue_warnings,
    read_alpha_grid,
    read_grid,
    validate_l1_ratio,
)
from torchlogit.solvers import DEFAULT_MAX_ITER, DEFAULT_TOL
lazy from torchlogit.report import draw_validation_curve

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_DEFAULT_ALPHA_COUNT = 10


class LogisticRegressionCV(LinearClassifier):
    """`LogisticRegression` with `alpha` and `l1_ratio` selected by cross-validation.

    Parameters
    ----------
    alphas : int or list
        The values to try, or the size of a geometric grid, from 1e4 down to 1e-4 for standardized
        columns. The grid is rescaled for other columns, and is shifted while the best value is at
        one of its ends.
    l1_ratios : list
        The values of `l1_ratio` to try.
    Cs : int, list or None
        1 / alphas, as an alternative to `alphas`.
    cv : int, splitter, list of (train, test) rows, or None
        An integer is a number of stratified, unshuffled folds, which never split a group. None
        means 5.
    scoring : str, scorer or None
        With None, the negative log loss selects the penalty, and `score` returns the accuracy.
    rule : "best" or "1se"
        "1se" takes the largest alpha whose score is within a standard error of the best.
    refit : bool
        If False, the model is the mean of the folds' coefficients at the selected penalty.
    verbose : int or bool
        Show a progress bar on standard error.
    use_legacy_attributes : False
        Only False is accepted: the fitted attributes are arrays, never dictionaries.

    The other parameters are `LogisticRegression`'s.

    Attributes
    ----------
    alpha_, C_, l1_ratio_ : float
    alphas_, Cs_, l1_ratios_ : array
    scores_, n_iter_ : array (folds, ratios, alphas)
    coefs_paths_ : array (folds, ratios, alphas, outputs, features + 1)
        The intercept is last, if there is one.

    The other attributes are `LogisticRegression`'s.
    """

    __metadata_request__fit: ClassVar = {"groups": True}

    def __init__(
        self,
        *,
        alphas: Any = _DEFAULT_ALPHA_COUNT,
        l1_ratios: Any = (0.0,),
        Cs: Any = None,
        penalty: str = "auto",
        cv: Any = None,
        scoring: Any = None,
        rule: str = "best",
        refit: bool = True,
        fit_intercept: bool = True,
        class_weight: Any = None,
        penalty_factor: Any = None,
        bounds: Any = None,
        solver: str = "auto",
        multi_class: str = "auto",
        dual: bool = False,
        intercept_scaling: float = 1.0,
        tol: float = DEFAULT_TOL,
        max_iter: int = DEFAULT_MAX_ITER,
        n_jobs: Any = None,
        random_state: Any = None,
        device: Any = None,
        verbose: int = 0,
        use_legacy_attributes: bool = False,
    ) -> None:
        self.alphas = alphas
        self.l1_ratios = l1_ratios
        self.Cs = Cs
        self.penalty = penalty
        self.cv = cv
        self.scoring = scoring
        self.rule = rule
        self.refit = refit
        self.fit_intercept = fit_intercept
        self.class_weight = class_weight
        self.penalty_factor = penalty_factor
        self.bounds = bounds
        self.solver = solver
        self.multi_class = multi_class
        self.dual = dual
        self.intercept_scaling = intercept_scaling
        self.tol = tol
        self.max_iter = max_iter
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.device = device
        self.verbose = verbose
        self.use_legacy_attributes = use_legacy_attributes

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        offset: Any = None,
        groups: Any = None,
        **metadata: Any,
    ) -> Self:
        """Select the penalty, and fit the model with it.

        The arguments are those of `LogisticRegression.fit`, but the rows must be in memory. Rows
        with the same value of `groups` stay in the same fold.

        With metadata routing enabled, the scorer and the splitter get the `metadata` they request.
        """
        validate_metadata(self, "fit", metadata)
        try:
            self._select_and_fit(X, y, sample_weight, offset, groups, metadata)
        finally:
            tear_down_callbacks(self)
        return self

    def _select_and_fit(
        self, X: Any, y: Any, sample_weight: Any, offset: Any, groups: Any, metadata: dict[str, Any]
    ) -> None:
        validate_parameters(vars(self))
        alphas, l1_ratios = self._read_alphas(), self._read_l1_ratios()
        dataset = build_dataset(
            X,
            y,
            sample_weight=sample_weight,
            offset=offset,
            class_weight=self.class_weight,
            device=self.device,
            streaming=False,
        )
        validate_multi_class(self.multi_class, len(dataset.classes))
        # The search replaces this alpha and L1 ratio, and keeps the factors and the bounds.
        penalty = build_penalty(dataset, 1.0, 0.0, self.penalty_factor, self.bounds)
        routable = metadata | {"sample_weight": sample_weight, "offset": offset, "groups": groups}
        folds = read_folds(self.cv, X, routable, dataset)
        scorer = build_fold_scorer(self.scoring, X, routable, dataset)
        callbacks = None
        if has_callbacks(self):
            callbacks = FitCallbacks(self, X, y, dataset, metadata, max_subtasks=None)
        result = cross_validate(
            dataset,
            penalty,
            folds,
            alphas,
            l1_ratios,
            build_fit_options(vars(self)),
            scorer=scorer,
            rule=self.rule,
            refit=bool(self.refit),
            fold_context=callbacks.report_fold if callbacks else nullcontext,
        )
        issue_warnings(result.diagnostics)
        self._store_result(dataset, result, l1_ratios)
        if callbacks:
            callbacks.end_fit()

    def _store_result(
        self, dataset: Dataset, result: CrossValidationResult, l1_ratios: list[float]
    ) -> None:
        grid, solution, index = result.grid, result.solution, result.alpha_index
        self._store_model(dataset, result.coefficients)
        self.solution_, self.solver_ = solution, solution.method if solution else None
        self.alphas_, self.Cs_ = grid.alphas, _compute_reciprocals(grid.alphas)
        self.alpha_, self.C_ = float(self.alphas_[index]), float(self.Cs_[index])
        self.l1_ratios_, self.l1_ratio_ = np.array(l1_ratios), l1_ratios[result.ratio_index]
        self.scores_, self.n_iter_ = grid.scores, grid.iterations
        self.coefs_paths_ = grid.coefs_paths if self.fit_intercept else grid.coefs_paths[..., :-1]

    def _read_alphas(self) -> int | Array:
        """Return the values that `alphas` or `Cs` specifies, or their count."""
        if self.Cs is None:
            return read_alpha_grid("alphas", self.alphas)
        if not np.array_equal(self.alphas, _DEFAULT_ALPHA_COUNT):
            raise InputError("Pass alphas or Cs, which are 1 / alphas, but not both.")
        if isinstance(self.Cs, int | np.integer):
            return read_alpha_grid("Cs", self.Cs)
        Cs = read_grid("Cs", self.Cs)
        alphas = _compute_reciprocals(Cs)
        if not (is_valid := (Cs > 0) & np.isfinite(alphas)).all():
            raise InputError(f"Cs must be above 0, but it holds {Cs[~is_valid][0]}.")
        return alphas

    def _read_l1_ratios(self) -> list[float]:
        if self.penalty in NO_PENALTY:
            raise InputError(
                f"penalty={self.penalty!r} leaves no alpha to select. Use LogisticRegression."
            )
        l1_ratios = self.l1_ratios
        if l1_ratios is not None:
            values = read_grid("l1_ratios", l1_ratios).tolist()
            l1_ratios = [validate_l1_ratio(value, "Each of l1_ratios") for value in values]
        return resolve_l1_ratios(self.penalty, "l1_ratios", l1_ratios)

    def score(
        self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None, **metadata: Any
    ) -> float:
        """Return the score of `scoring`, or the accuracy if `scoring` is None."""
        if sample_weight is not None and is_routing_enabled():
            validate_metadata(self, "score", {"sample_weight": sample_weight})
        validate_metadata(self, "score", metadata)
        if self.scoring is None:
            return super().score(X, y, sample_weight, offset)
        model, names = self._get_coefficients(), self._get_feature_names()
        scorer, routable = read_scorer(self.scoring), {"sample_weight": sample_weight, **metadata}
        arguments = route_to_scorer(scorer, routable, weights_are_optional=False)
        return apply_scorer(scorer, model, self.classes_, names, X, y, arguments, offset)

    def get_metadata_routing(self) -> MetadataRouter:
        """Route metadata to this estimator, its splitter, its scorer and its callbacks."""
        requests = BaseEstimator.get_metadata_routing(self)
        router = MetadataRouter(owner=self)
        router.add(
            splitter=self.cv, method_mapping=MethodMapping().add(caller="fit", callee="split")
        )
        if self.scoring is not None:
            scorer = read_scorer(self.scoring)
            mapping = MethodMapping().add(caller="fit", callee="score")
            router.add(scorer=scorer, method_mapping=mapping.add(caller="score", callee="score"))
            accepts_weights = get_routing_for_object(scorer).consumes("score", ["sample_weight"])
            if hasattr(scorer, "get_metadata_routing") and not accepts_weights:
                requests.score.add_request(param="sample_weight", alias=False)
        return self._add_callback_routing(router.add_self_request(requests))

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw the mean score against alpha, with its standard error, and mark the selected one."""
        check_is_fitted(self, "scores_")
        scoring = self.scoring or DEFAULT_SCORING
        name = scoring if isinstance(scoring, str) else "score"
        curves = self.scores_.mean(0), compute_standard_errors(self.scores_)
        return draw_validation_curve(self.alphas_, self.l1_ratios_, *curves, self.alpha_, name, ax)


def _compute_reciprocals(values: Array) -> Array:
    with np.errstate(divide="ignore", over="ignore"):
        return 1 / values
