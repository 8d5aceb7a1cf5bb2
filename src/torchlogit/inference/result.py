"""`Inference`, the base class of every result of `infer` and `logit`."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import chdtrc
lazy import pandas as pd

from torchlogit.backends import fit_context
from torchlogit.common.arrays import Array
from torchlogit.common.communicator import LOCAL_COMMUNICATOR, Communicator
from torchlogit.common.errors import InputError, warn
from torchlogit.common.warning_filters import lock_warning_filters
from torchlogit.inference.covariance import CovarianceOptions, compute_delta_errors
from torchlogit.inference.diagnostics import AucEstimate, compute_variance_inflation, estimate_auc
from torchlogit.inference.distributions import compute_critical_value, compute_p_values
from torchlogit.inference.events import select_event_rows
from torchlogit.inference.protocols import (
    Counterfactual,
    DesignInfo,
    EventRows,
    FittedRows,
    ModelDescription,
    ModelStructure,
    TableSection,
)
from torchlogit.inference.residuals import compute_residuals
from torchlogit.inference.weights import INTEGER_TOLERANCE
lazy from torchlogit.inference.comparison import ModelComparison, compare_fits
lazy from torchlogit.inference.contrasts import Contrast, compute_contrast
lazy from torchlogit.inference.decision_curve import DecisionCurve
lazy from torchlogit.inference.marginal_effects import differentiate_mean_probabilities
lazy from torchlogit.inference.resampling import Refit
lazy from torchlogit.inference.validation import Validation, compute_decision_curve, validate_fit
lazy from torchlogit.inference.wald import WaldTest, run_term_tests, run_wald_test
lazy from torchlogit.report import CoefficientTable, draw_forest

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_TEST_COLUMNS = "df", "statistic", "p"


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Inference(ABC):
    """The coefficients of an unpenalized fit, with standard errors, intervals and tests.

    Arrays have one entry for each of `terms`. With two classes, the model is for the probability
    of `classes[1]`. In a multinomial model, arrays have a row for each class after the first, the
    reference.

    The entries of a linearly dependent column are NaN. A column that separates the classes has an
    infinite coefficient and no standard error. A method that does not apply to the kind of model
    raises `InputError`.
    """

    classes: tuple[Any, ...]
    _design: DesignInfo
    _covariance_options: CovarianceOptions
    formula: str | None = None
    dropped_rows: int = 0
    """The number of rows that `logit` dropped for missing values."""

    # Every subclass implements the abstract members. Its *parameters* are the finite values that
    # it estimates, in any variables: the coefficients, and any thresholds or variances.

    @property
    @abstractmethod
    def terms(self) -> list[str]:
        """The names of the coefficients, with any intercept first."""

    @property
    @abstractmethod
    def coef(self) -> Array:
        """The coefficients, in log odds."""

    @property
    @abstractmethod
    def loglik(self) -> float:
        """The log likelihood, without Firth's penalty."""

    @property
    @abstractmethod
    def _covariance(self) -> Array:
        """The covariance matrix of the parameters."""

    @property
    @abstractmethod
    def _rows(self) -> FittedRows:
        """The outcome, weights and offsets of the rows of the design matrix."""

    @abstractmethod
    def _describe_model(self, level: float) -> ModelDescription:
        """Return the model's own parts of the table, for the confidence level `level`."""

    @abstractmethod
    def _is_estimable(self, changes: Array) -> Array:
        """Return whether the effect of each row of `changes` in X is unaffected by aliasing."""

    # The other hooks have defaults. Those that raise disable the public methods that need them.

    @property
    def _coefficient_map(self) -> Array:
        """Shape (coefficients, parameters): the derivatives of `coef.ravel()`.

        By default, the parameters start with the finite coefficients.
        """
        is_finite = np.isfinite(self.coef).ravel()
        coefficient_map = np.zeros((len(is_finite), len(self._covariance)))
        coefficient_map[is_finite, np.arange(is_finite.sum())] = 1
        return coefficient_map

    @property
    def _structure(self) -> ModelStructure:
        """The parts of the model that are not columns of the design matrix."""
        return ModelStructure()

    @property
    def _fitted_probabilities(self) -> Array:
        """Shape (rows, classes): the fitted probabilities of `_rows`."""
        raise self._create_unsupported_error("Fitted probabilities")

    def _compute_mean_probabilities(self, X: Array) -> tuple[Array, Array]:
        """Return each class's mean probability over `_rows`, if their design matrix were `X`.

        The second result holds the gradients, with shape (classes, parameters).
        """
        raise self._create_unsupported_error("Effects on the probability")

    def _compute_risks(self, X: Array, counterfactual: Counterfactual) -> tuple[Array, Array]:
        """Return `_compute_mean_probabilities(X)`, where `X` encodes `counterfactual`.

        A model that also uses the variables outside `X`, as in random slopes, overrides this.
        """
        return self._compute_mean_probabilities(X)

    def _compute_lr_statistic(self, columns: list[int]) -> tuple[int, float]:
        """Return the df and the likelihood-ratio statistic for dropping these `columns` of X."""
        raise self._create_unsupported_error("Likelihood-ratio tests of each term")

    def _compute_profile_limits(self, deviance: float) -> Array:
        """Return where each coefficient's profile deviance is `deviance`, as (coefficients, 2)."""
        raise self._create_unsupported_error("Profile intervals")

    def _build_refit(self, rows: EventRows) -> Refit:
        """Return the function that fits this model to bootstrap resamples of `rows`."""
        raise self._create_unsupported_error("Bootstrap validations")

    @property
    def _is_calibrated(self) -> bool:
        """Whether a fit's calibration line on its own rows is always the identity."""
        return False

    @property
    def _communicator(self) -> Communicator:
        return LOCAL_COMMUNICATOR

    @property
    def _model_covariance(self) -> Array:
        """The covariance of the parameters that `vif` uses."""
        return self._covariance

    @property
    def _ranking_scores(self) -> Array:
        """The values by which `auc` ranks the rows: for each class, or for the second of two."""
        return self._fitted_probabilities[:, self._reported_classes]

    def _evaluate_combinations(self, matrix: Array) -> tuple[Array, Array]:
        """Return `matrix @ coef.ravel()`, with 0 for an aliased coefficient, and its gradients.

        The gradient of a combination that separation leaves undetermined is NaN.
        """
        coef = np.where(self._is_aliased, 0, self.coef.ravel())
        is_finite = np.isfinite(coef)
        infinite_parts = np.where(
            matrix[:, ~is_finite], matrix[:, ~is_finite] * coef[~is_finite], 0
        )
        estimates = matrix[:, is_finite] @ coef[is_finite] + infinite_parts.sum(1)
        is_estimated = np.isfinite(self.coef).ravel()
        gradients = matrix[:, is_estimated] @ self._coefficient_map[is_estimated]
        return estimates, np.where(np.isfinite(estimates)[:, None], gradients, np.nan)

    def _iter_marginal_effects(self) -> Iterator[tuple[str, Array]]:
        """Yield each effect's name, and its estimate and standard error by reported class."""
        return differentiate_mean_probabilities(self)

    # These helpers are the same for every model.

    @property
    def _row_copies(self) -> int:
        """2 for grouped binomial data, which are fitted as successes and again as failures."""
        return len(self._rows.weights) // max(len(self._design.row_labels), 1) or 1

    @property
    def _reported_classes(self) -> range:
        """The indices of all classes, or of only the second if there are two."""
        return range(1 if len(self.classes) == 2 else 0, len(self.classes))

    @property
    def _is_aliased(self) -> Array:
        """Marks the aliased entries of `coef.ravel()`."""
        aliased = set(self.aliased)
        return np.resize(np.array([term in aliased for term in self.terms], bool), self.coef.size)

    @property
    def _column_indices(self) -> Array:
        """Shape (classes with coefficients, columns of X): the indices in `coef.ravel()`."""
        indices = np.atleast_2d(np.arange(self.coef.size).reshape(self.coef.shape))
        return indices[:, max(len(self.terms) - len(self._design.column_names), 0) :]

    def _describe_odds(self) -> str:
        modeled = self.classes[1] if len(self.classes) == 2 else "each class"
        return self._describe_model(0.95).odds or f"of {modeled} against {self.classes[0]}"

    def _validate_local_rows(self, name: str) -> None:
        if self._communicator.size > 1:
            raise InputError(f"{name} needs every row in the memory of one process.")

    def _validate_absolute_risks(self, plural_subject: str) -> None:
        """Raise if each level has its own intercept, which its own outcomes determine."""
        if self._structure.eliminated_factors:
            raise self._create_unsupported_error(plural_subject)

    def _create_unsupported_error(self, plural_subject: str) -> InputError:
        title = self._describe_model(0.95).title
        return InputError(f"{plural_subject} are not available for this model ({title}).")

    @property
    def firth(self) -> bool:
        """Whether the fit used Firth's penalized likelihood."""
        return False

    @property
    def cov(self) -> str:
        """A description of the covariance estimator, such as "model-based" or "HC3"."""
        return self._covariance_options.describe()

    @property
    def aliased(self) -> list[str]:
        """The terms that are linear combinations of earlier ones."""
        return self._select_terms(np.isnan(self.coef))

    @property
    def separated(self) -> list[str]:
        """The terms that separation leaves without a finite estimate."""
        return self._select_terms(np.isinf(self.coef))

    def _select_terms(self, is_selected: Array) -> list[str]:
        terms = self.terms
        return [terms[index] for index in np.flatnonzero(np.atleast_2d(is_selected).any(0))]

    @cached_property
    def vcov(self) -> Array:
        """The covariance matrix of the coefficients, ordered class by class."""
        is_finite = np.isfinite(self.coef).reshape(-1, 1)
        coefficient_map = np.where(is_finite, self._coefficient_map, np.nan)
        return coefficient_map @ self._covariance @ coefficient_map.T

    @property
    def se(self) -> Array:
        """The standard errors of the coefficients."""
        errors = compute_delta_errors(self._coefficient_map, self._covariance)
        return np.where(np.isfinite(self.coef), errors.reshape(self.coef.shape), np.nan)

    @property
    def z(self) -> Array:
        """The Wald statistics, `coef / se`."""
        with np.errstate(divide="ignore", invalid="ignore"):
            return self.coef / self.se

    @property
    def p(self) -> Array:
        """Two-sided Wald p-values: normal, or with sampling weights t with `residual_df`."""
        return compute_p_values(self.z, self.residual_df)

    @property
    def design_df(self) -> int | None:
        """The number of sampling units minus that of strata, or None without sampling weights."""
        return self._covariance_options.design_df

    @property
    def residual_df(self) -> int | None:
        """`design_df + 1 - n_params`, as in R's svyglm, or None without sampling weights."""
        return None if self.design_df is None else max(self.design_df + 1 - self.n_params, 0)

    @property
    def odds_ratios(self) -> Array:
        """The odds ratios, `exp(coef)`."""
        with np.errstate(over="ignore"):
            return np.exp(self.coef)

    @property
    def nobs(self) -> float:
        """The sum of the weights. Sampling weights are first scaled to sum to the row count."""
        return round_count(float(self._rows.weights.sum()))

    @property
    def n_params(self) -> int:
        """The number of estimated parameters, which excludes aliased coefficients."""
        return len(self._covariance)

    @property
    def loglik_penalized(self) -> float:
        """The log likelihood, plus log(det(information)) / 2 if the fit is Firth's."""
        return self.loglik

    @property
    def loglik_null(self) -> float:
        """The log likelihood of the model without predictors, or NaN if it is not computed."""
        return np.nan

    @property
    def aic(self) -> float:
        """Akaike's criterion, `2 * n_params - 2 * loglik`, or NaN with sampling weights."""
        if self._covariance_options.has_sampling_weights:
            return np.nan
        return 2 * (self.n_params - self.loglik)

    @property
    def bic(self) -> float:
        """The Bayesian criterion, `log(nobs) * n_params - 2 * loglik`, or NaN like `aic`."""
        return float(self.aic + self.n_params * (np.log(self.nobs) - 2))

    @property
    def pseudo_r2(self) -> dict[str, float]:
        """The pseudo R-squared values, by the keys "mcfadden", "cox_snell" and "nagelkerke"."""
        cox_snell = -np.expm1(2 * (self.loglik_null - self.loglik) / self.nobs)
        return {
            "mcfadden": 1 - self.loglik / self.loglik_null,
            "cox_snell": float(cox_snell),
            "nagelkerke": float(cox_snell / -np.expm1(2 * self.loglik_null / self.nobs)),
        }

    @fit_context()
    def conf_int(self, level: float = 0.95, method: str = "wald") -> Array:
        """Return the lower and upper confidence limits of each coefficient, along the last axis.

        `method` is "wald", or "profile" for the profile likelihood interval.
        """
        if method == "wald":
            critical_value = compute_critical_value(level, self.residual_df)
            return self.coef[..., None] + self.se[..., None] * [-critical_value, critical_value]
        if method != "profile":
            raise InputError(f"method must be 'wald' or 'profile', but it is {method!r}.")
        self._validate_likelihood("Profile intervals")
        limits = self._compute_profile_limits(compute_critical_value(level) ** 2)
        return limits.reshape(*self.coef.shape, 2)

    @property
    def lr_statistics(self) -> Array:
        """Each coefficient's likelihood-ratio statistic against 0, penalized in a Firth fit."""
        self._validate_likelihood("Likelihood-ratio tests")
        first = len(self.terms) - len(self._design.column_names)
        statistics = np.full(len(self.terms), np.nan)
        for index in np.flatnonzero(np.isfinite(self.coef[first:])).tolist():
            statistics[first + index] = self._compute_lr_statistic([index])[1]
        return statistics

    def _validate_likelihood(self, description: str) -> None:
        """Raise or warn if the likelihood does not describe how the rows were sampled."""
        if self._covariance_options.has_sampling_weights:
            raise InputError(f"{description} do not hold with sampling weights. Use the Wald ones.")
        if self._covariance_options.is_clustered:
            warn(f"{description} assume independent rows, and ignore the clusters.")

    @fit_context()
    def lr_tests(self) -> pd.DataFrame:
        """Return a likelihood-ratio test for dropping each term, as R's `drop1` does.

        The columns are `df`, `statistic` and `p`. A term that is part of an interaction is not
        tested. A Firth fit uses the penalized likelihood.
        """
        self._validate_likelihood("Likelihood-ratio tests")
        columns, terms = self._design.term_columns, self._design.droppable_terms
        tests = {term: self._run_lr_test(columns[term]) for term in terms}
        return pd.DataFrame.from_dict(tests, "index", columns=list(_TEST_COLUMNS))

    @fit_context()
    def lr_model(self) -> dict[str, float]:
        """Return the likelihood-ratio test against the model without predictors."""
        self._validate_likelihood("Likelihood-ratio tests")
        return dict(zip(_TEST_COLUMNS, self._run_lr_test(self._predictor_columns), strict=True))

    @property
    def _predictor_columns(self) -> list[int]:
        """The columns of X that the null model omits."""
        return list(range(len(self._design.column_names)))

    def _run_lr_test(self, columns: list[int]) -> tuple[int, float, float]:
        df, statistic = self._compute_lr_statistic(columns)
        return df, statistic, float(chdtrc(df, statistic)) if df else np.nan

    @fit_context()
    def wald_test(self, hypotheses: Any, values: Any = None) -> WaldTest:
        """Test linear hypotheses jointly. The result has `statistic`, `df` and `p`.

        `hypotheses` is a string such as "smoke = 0.5, age = 2 * lwt", or a list of them. A term's
        name stands for each of its coefficients, and an expression without "=" equals 0. It can
        also be a matrix L, which tests `L @ coef.ravel() = values`, by default against 0. A frame's
        columns, or a Series' index, name the coefficients.
        """
        return run_wald_test(self, hypotheses, values)

    @fit_context()
    def wald_tests(self) -> pd.DataFrame:
        """Return a joint Wald test of each term's coefficients, as `df`, `statistic` and `p`.

        With sampling weights they are F tests, with the further columns `f` and `df_denominator`.
        """
        return pd.DataFrame(run_term_tests(self)).set_index("term").rename_axis(None)

    @fit_context()
    def compare(self, other: Inference) -> ModelComparison:
        """Return the likelihood-ratio test between this fit and `other`, in either order.

        It raises `InputError` unless the models are nested and are fitted to the same rows.
        """
        if not isinstance(other, Inference):
            raise InputError(
                f"other must be a result of logit or infer, not {type(other).__name__}."
            )
        for fit in self, other:
            fit._validate_local_rows("compare")
            fit._validate_likelihood("Likelihood-ratio tests")
        return compare_fits(self, other)

    @fit_context()
    def contrast(
        self,
        factor: str,
        at: Mapping[str, Any] | None = None,
        scale: str = "odds_ratio",
        *,
        level: float = 0.95,
        adjust: str = "holm",
    ) -> Contrast:
        """Compare each pair of levels of the variable `factor`.

        Parameters
        ----------
        at : dict, optional
            A value, or a list of values, for other variables. The rest keep their observed values,
            and the comparison is averaged over the rows. A list for `factor` sets its levels.
        scale : {"odds_ratio", "risk_difference", "risk_ratio"}
            A risk is the mean probability with `factor` set to one level in every row.
        level : float
            The confidence level of the intervals, which are not adjusted.
        adjust : {"holm", "tukey"}
            How the column `p_holm` or `p_tukey` adjusts for multiple comparisons.
        """
        self._validate_local_rows("contrast")
        return compute_contrast(self, factor, at, scale, level, adjust)

    @fit_context()
    def residuals(self, kind: str = "deviance") -> pd.Series | pd.DataFrame:
        """Return the "deviance", "pearson" or "response" residual of each fitted row, as in R.

        With over two classes, the last two kinds are a frame with a column for each class.
        """
        values = compute_residuals(kind, self._rows, self._fitted_probabilities, self._row_copies)
        if values.ndim == 1:
            return pd.Series(values, self._design.row_labels, name=kind)
        return pd.DataFrame(values, self._design.row_labels, pd.Index(self.classes))

    @fit_context()
    def validate(
        self, resamples: int = 200, seed: int = 0, *, thresholds: Any = None, event: Any = None
    ) -> Validation:
        """Return the AUC, calibration line and Brier score, corrected for optimism by bootstrap.

        It resamples any clusters, and otherwise observations. `thresholds` and `event` are those of
        `decision_curve`, and the result's own `decision_curve()` has the corrected net benefit.
        """
        return validate_fit(
            self, self._select_event("Bootstrap validations", event), resamples, seed, thresholds
        )

    @fit_context()
    def decision_curve(self, thresholds: Any = None, *, event: Any = None) -> DecisionCurve:
        """Return the net benefit of treating the fitted rows whose risk reaches each threshold.

        `thresholds` defaults to 0.01, 0.02, ..., 0.99. With over two classes, `event` names the
        class whose risk is meant, and in an ordinal model includes the higher levels.
        """
        return compute_decision_curve(self._select_event("Decision curves", event), thresholds)

    def _select_event(self, plural_subject: str, event: Any) -> EventRows:
        self._validate_local_rows("A validation or a decision curve")
        self._validate_absolute_risks(plural_subject)
        is_ordinal, probabilities = self._structure.family == "ordinal", self._fitted_probabilities
        return select_event_rows(event, self.classes, is_ordinal, self._rows, probabilities)

    @fit_context()
    def marginal_effects(self, level: float = 0.95) -> pd.DataFrame:
        """Return each variable's effect on the probability, averaged over the fitted rows.

        It is the derivative for a numeric variable, and for a categorical one, each level's
        difference from the reference level. `level` is the confidence level of `low` and `high`.
        """
        classes, rows = self._reported_classes, dict[Any, Array]()
        for name, effects in self._iter_marginal_effects():
            for class_index, row in zip(classes, effects, strict=True):
                rows[name if len(classes) == 1 else (self.classes[class_index], name)] = row
        effect, error = np.reshape(list(rows.values()), (-1, 2)).T
        z, margin = effect / error, compute_critical_value(level, self.residual_df) * error
        p = compute_p_values(z, self.residual_df)
        values = np.array([effect, error, z, p, effect - margin, effect + margin]).T
        columns = ["estimate", "se", "z", "p", "low", "high"]
        return pd.DataFrame(values, pd.Index(list(rows)), columns)

    def predict(self, data: Any, offset: Any = None) -> Array:
        """Return the probability of `classes[1]`, or of each class if there are more than two.

        A row with a missing value gives NaN.
        """
        raise self._create_unsupported_error("Predictions")

    def predict_interval(self, data: Any, level: float = 0.95, offset: Any = None) -> pd.DataFrame:
        """Return each row's `probability`, with its `se` and the confidence limits `low`, `high`.

        They are computed from the log odds `link` and its standard error `link_se`, which are
        columns too. With more than two classes, each class has these columns under its label.
        """
        raise self._create_unsupported_error("Intervals of predictions")

    @lock_warning_filters
    @fit_context()
    def vif(self) -> pd.Series:
        """Return each term's generalized variance inflation factor (Fox and Monette, 1992)."""
        columns = np.full(self.coef.size, -1)
        columns[self._column_indices] = np.arange(self._column_indices.shape[1])
        is_included = np.isfinite(self.coef).ravel() & (columns >= 0)
        coefficient_map = self._coefficient_map[is_included]
        covariance = coefficient_map @ self._model_covariance @ coefficient_map.T
        factors = compute_variance_inflation(
            covariance, columns[is_included], self._design.term_columns
        )
        return pd.Series(factors, name="vif", dtype=float)

    @property
    def leverage(self) -> Array:
        """The diagonal of the hat matrix: the leverage of each fitted row, with all its weight."""
        raise self._create_unsupported_error("Leverages")

    @property
    def cooks_distance(self) -> Array:
        """Cook's distance of each fitted row: how far deleting it would move the coefficients."""
        raise self._create_unsupported_error("Cook's distances")

    @fit_context()
    def auc(self, level: float = 0.95) -> AucEstimate:
        """Return the AUC on the fitted rows, as `estimate`, `se`, `low` and `high`.

        The interval is DeLong's, adjusted for any clusters and sampling weights.
        """
        self._validate_absolute_risks("Estimates of the AUC")
        critical_value = compute_critical_value(level, self.design_df)
        return estimate_auc(
            self._ranking_scores,
            self._rows,
            self._covariance_options,
            critical_value,
            self._communicator,
        )

    def table(self, level: float = 0.95, method: str = "wald") -> CoefficientTable:
        """Return the printable coefficient table, with `to_pandas`, `to_polars` and `to_dict`."""
        description = self._describe_model(level)
        if self._covariance_options.has_sampling_weights and self._design.term_columns:
            with fit_context():
                tests = TableSection("term_tests", "Joint Wald tests", run_term_tests(self))
            description = description._replace(sections=[*description.sections, tests])
        return CoefficientTable(self, level, method, description)

    def plot(self, ax: Axes | None = None, level: float = 0.95, method: str = "wald") -> Axes:
        """Draw a forest plot of the odds ratios and their confidence intervals."""
        return draw_forest(self.table(level, method), ax)

    def __repr__(self) -> str:
        return repr(self.table())

    def _repr_html_(self) -> str:
        return self.table()._repr_html_()


def round_count(total: float) -> float:
    """Return a sum of weights as an integer if it is one up to rounding error."""
    return round(total) if abs(total - round(total)) < INTEGER_TOLERANCE * total else total
