"""The coefficient table of an unpenalized fit, as `Inference.table` returns it."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
lazy import pandas as pd
lazy import polars as pl
lazy from scipy.special import chdtrc

from torchlogit.metrics import replace_non_finite
from torchlogit.report.documents import Document, tabulate_columns, to_indexed_frame, to_records
from torchlogit.report.formatting import (
    TextTable,
    format_count,
    format_number,
    format_p_value,
)

if TYPE_CHECKING:
    from torchlogit.inference import Inference
    from torchlogit.inference.protocols import ModelDescription

_ODDS_COLUMNS = "odds_ratio", "odds_low", "odds_high"
# The attributes of `Inference` that `to_dict` includes.
_RESULT_ATTRIBUTES = (
    *("formula", "classes", "firth", "cov", "nobs", "dropped_rows", "aliased", "separated"),
    *("loglik", "loglik_null", "aic", "bic", "pseudo_r2", "residual_df"),
)


class CoefficientTable:
    """Each coefficient with its standard error, p-value, confidence interval and odds ratio.

    `columns` maps a column's name to its values, with one for each term. With more than two
    classes, the terms repeat for each class except the reference class.
    """

    def __init__(
        self, result: Inference, level: float, method: str, description: ModelDescription
    ) -> None:
        self.result, self.level, self.method = result, level, method
        self.description = description
        low, high = result.conf_int(level, method).reshape(-1, 2).T
        terms = result.terms
        self.columns: dict[str, Any] = {}
        if result.coef.ndim > 1:
            self.columns["class"] = [label for label in result.classes[1:] for _ in terms]
        self.columns["term"] = terms * len(np.atleast_2d(result.coef))
        self._label_columns = list(self.columns)
        self.columns |= {name: getattr(result, name).ravel() for name in ("coef", "se", "z", "p")}
        self.columns |= {"low": low, "high": high}
        with np.errstate(over="ignore"):
            odds_ratios = np.exp([result.coef.ravel(), low, high])
        self.columns |= dict(zip(_ODDS_COLUMNS, odds_ratios, strict=True))
        self.p_method = "wald"
        if result.firth and method == "profile":  # Show the test that these intervals invert.
            self.p_method, statistics = "likelihood_ratio", result.lr_statistics.ravel()
            self.columns |= {"p": chdtrc(1, statistics), "chi2": statistics}

    @property
    def sections(self) -> dict[str, pd.DataFrame]:
        """The tables that follow the coefficients, such as thresholds or random effects."""
        return {x.key: to_indexed_frame(x.columns) for x in self.description.sections}

    def to_pandas(self) -> pd.DataFrame:
        """Return the table, indexed by term, or by class and term."""
        return pd.DataFrame(self.columns).set_index(self._label_columns)

    def to_polars(self) -> pl.DataFrame:
        """Return the table as a Polars frame."""
        return pl.DataFrame(self.columns)

    def to_dict(self) -> dict[str, Any]:
        """Return the table and the fit statistics for JSON, with None for a non-finite value."""
        values = {name: getattr(self.result, name) for name in _RESULT_ATTRIBUTES}
        values["classes"] = list(map(str, self.result.classes))
        values |= {"level": self.level, "method": self.method, "p_method": self.p_method}
        values["coefficients"] = to_records(self.columns)
        values |= {x.key: to_records(x.columns) for x in self.description.sections}
        return replace_non_finite(values | dict(self.description.json_fields))

    def __repr__(self) -> str:
        return self._build_document().to_text()

    def _repr_html_(self) -> str:
        return self._build_document().to_html()

    def _build_document(self) -> Document:
        sections = [(x.title, tabulate_columns(x.columns)) for x in self.description.sections]
        notes = [*self._describe_undefined_values(), *self.description.notes]
        return Document(self._describe_fit(), [("", self._tabulate()), *sections], notes)

    def _describe_fit(self) -> list[str]:
        result, title = self.result, self.description.title
        observations = f"Observations: {format_count(result.nobs)}"
        if result.dropped_rows:
            observations += f" (rows dropped for missing values: {result.dropped_rows:,})"
        likelihood = f"Log likelihood {result.loglik:.2f}"
        if math.isfinite(result.aic):
            likelihood += f", AIC {result.aic:.2f}, BIC {result.bic:.2f}"
        if math.isfinite(result.loglik_null):
            likelihood += f", McFadden's R\N{SUPERSCRIPT TWO} {result.pseudo_r2['mcfadden']:.3f}"
        test = "Wald" if self.p_method == "wald" else "penalized likelihood ratio"
        if result.residual_df is not None:
            test += f", t with {result.residual_df:,} degrees of freedom"
        return [
            f"{title}: {result.formula}" if result.formula else title,
            f"Modeled: the odds {result._describe_odds()}",
            observations,
            *self.description.details,
            likelihood,
            f"Standard errors: {result.cov}. P-values: {test}.",
            f"Confidence intervals of the odds ratios: {100 * self.level:g}%, "
            f"{self.method.title()}.",
        ]

    def _describe_undefined_values(self) -> list[str]:
        result, notes = self.result, []
        if terms := ", ".join(result.aliased):
            notes.append(f"Aliased, as a linear combination of earlier terms: {terms}.")
        if terms := ", ".join(result.separated):
            remedy = self.description.separation_remedy
            notes.append(f"Separation leaves no finite estimate for {terms}. {remedy}")
        if result.residual_df == 0:
            notes.append("P-values and intervals need more sampling units than coefficients.")
        if np.isnan(self.columns["se"]).all() and np.isfinite(self.columns["coef"]).any():
            notes.append("Robust standard errors need more rows than coefficients.")
        return notes

    def _tabulate(self) -> TextTable:
        columns, labels = self.columns, self._label_columns
        statistic = "chi2" if "chi2" in columns else "z"
        rows = [
            [
                *(str(columns[name][i]) for name in labels),
                *(format_number(columns[name][i]) for name in ("coef", "se")),
                format_number(columns[statistic][i], digit_count=3),
                self._format_p_value(i),
                *(format_number(columns[name][i]) for name in _ODDS_COLUMNS),
            ]
            for i in range(len(columns["term"]))
        ]
        statistic_title = statistic if self.result.residual_df is None else "t"
        titles = "coef", "se", statistic_title, "p", "odds ratio", "odds low", "odds high"
        return TextTable([*labels, *titles], rows, len(labels))

    def _format_p_value(self, row: int) -> str:
        """Return the p-value, or the reason why the coefficient has no estimate."""
        if not math.isfinite(self.columns["coef"][row]):
            return "aliased" if self.columns["term"][row] in self.result.aliased else "separated"
        return format_p_value(self.columns["p"][row])
