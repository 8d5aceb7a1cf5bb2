"""`logit`: read a formula's outcome, build its `Dataset`, and fit it."""

import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np

from torchlogit.backends import fit_context
from torchlogit.common.arrays import Array, or_ones
from torchlogit.common.errors import InputError
from torchlogit.common.progress import show_delayed_progress
from torchlogit.data import Dataset, build_dataset
from torchlogit.fitting import FitOptions, issue_warnings
from torchlogit.fitting.unpenalized import UnpenalizedProblem, solve_unpenalized
from torchlogit.inference.covariance import normalize_weights, read_covariance_options
from torchlogit.inference.design_matrices import repeat_rows
from torchlogit.inference.estimate import Estimate
from torchlogit.inference.formula.design import FormulaDesign
from torchlogit.inference.formula.group_syntax import split_group_terms
from torchlogit.inference.formula.groups import GroupDesign
from torchlogit.inference.formula.model_data import ModelData
from torchlogit.inference.formula.model_frame import (
    ModelFrame,
    build_model_frame,
    load_column_codes,
)
from torchlogit.inference.formula.outcome import Outcome, read_outcome
from torchlogit.inference.formula.parser import (
    find_names,
    validate_formula,
)
from torchlogit.inference.formula.support import (
    COUNTS,
    HC3,
    MULTICLASS,
    SAMPLING_WEIGHTS,
    ModelKind,
    select_model_kind,
    validate_options,
)
from torchlogit.inference.formula.syntax import Environment, replace_quote_calls
from torchlogit.inference.glm_result import GlmInference
from torchlogit.inference.result import Inference
from torchlogit.inference.weights import validate_weight_kind
from torchlogit.tables import Dialect, MissingValues, parse_level_order
lazy from torchlogit.inference.conditional import fit_conditional
lazy from torchlogit.inference.grouped import fit_fixed_effects, fit_mixed_effects
lazy from torchlogit.inference.ordinal import fit_ordinal

# In rows times squared parameters. A smaller fit is brief, and an observer would exclude the
# specialized solvers.
MIN_OBSERVED_WORK = 1e10
MAX_CLUSTER_DIMENSIONS = 8  # A longer list is read as one label for each row.


def logit(
    formula: str,
    data: Any,
    *,
    weights: Any = None,
    weight_kind: str | None = None,
    offset: Any = None,
    cov: str | None = None,
    cluster: Any = None,
    survey_strata: Any = None,
    firth: bool = False,
    ordinal: Iterable[Any] | bool | None = None,
    quadrature_points: int | Literal["auto"] = "auto",
    bias_correction: bool = False,
    reference: Mapping[str, Any] | None = None,
    positive: Any = None,
    context: Mapping[str, Any] | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
    date_order: str | None = None,
    separator: str | None = None,
    header: bool = True,
    column_names: Iterable[str] | str | None = None,
    na_values: MissingValues | None = None,
    keep_sentinels: bool = False,
    case_sensitive: bool | None = None,
) -> Inference:
    """Fit a formula such as "low ~ age + smoke + race" without a penalty, as R's glm does.

    Rows with a missing value in any column that is used are dropped.

    Parameters
    ----------
    formula : str
        The model, in R's syntax. `+ strata(g)` makes it conditional, `| a + b` adds fixed effects,
        and `+ (1 + x | g)` adds random effects. It is evaluated as Python code, so it must be
        trusted.
    data : DataFrame, dict or path
        A pandas or Polars frame, a dict of columns, or a file.
    weights, offset, cluster, survey_strata : str or array-like, optional
        Each is the name of a column, or has a value for each row. A list of them as `cluster`
        gives multi-way clusters. With sampling weights, `cluster` is the primary sampling unit.
    weight_kind : {"frequency", "sampling"}, optional
        Whether each weight counts observations or is a survey weight. It is required with
        `weights`, unless the rows are a table of counts.
    cov : {"HC0", "HC1", "HC3"}, optional
        A robust (sandwich) covariance. The default is the inverse of the information matrix.
    firth : bool
        Whether to use Firth's penalized likelihood, whose estimate is finite under separation.
    ordinal : list or True, optional
        Fits proportional odds. It lists the outcome's levels from lowest to highest, or is True if
        the outcome is numeric or an ordered categorical.
    quadrature_points : int or "auto"
        With random effects, the number of adaptive Gauss-Hermite points, where 1 is the Laplace
        approximation. "auto" adds points until the fit converges if there is one scalar effect,
        and is otherwise 1.
    bias_correction : bool
        With fixed effects, whether to correct the incidental-parameter bias.
    reference : dict, optional
        Maps a column to its reference level, and makes that column a category.
    positive : optional
        The class whose probability is modeled, if there are two.
    context : dict, optional
        The variables that the formula can use besides the columns. The default is the caller's.
    encoding, decimal, date_order, separator, header, column_names, na_values, keep_sentinels, \
case_sensitive
        How to read the data, as for `torchlogit.fit`.
    """
    validate_formula(formula)
    caller, text = sys._getframe(1), replace_quote_calls(formula)
    names = {**caller.f_globals, **caller.f_locals} if context is None else context
    dialect = Dialect(
        encoding,
        decimal,
        date_order,
        separator,
        header,
        column_names,
        na_values,
        keep_sentinels,
        case_sensitive,
    )
    syntax = split_group_terms(text, has_strata_function=callable(names.get("strata")))
    level_order = parse_level_order(ordinal)
    kind = select_model_kind(syntax, is_ordinal=level_order is not None)
    is_used = {
        "firth": firth,
        "cov": cov is not None,
        HC3: str(cov).upper() == "HC3",
        "cluster": cluster is not None,
        SAMPLING_WEIGHTS: weight_kind == "sampling",
        "survey_strata": survey_strata is not None,
        "quadrature_points": not (
            isinstance(quadrature_points, str) and quadrature_points == "auto"
        ),
        "bias_correction": bias_correction,
    }
    validate_options(kind, [option for option in is_used if is_used[option]])
    if kind not in ("plain", "mixed"):
        # The thresholds, strata or fixed effects absorb the intercept, so no category may span it.
        syntax.formula += " + 1"
    cluster_options = _name_cluster_options(cluster)
    row_options = {"weights": weights, "offset": offset, "survey_strata": survey_strata}
    environment = Environment.from_names(text, names)
    row_options |= cluster_options
    model_frame = build_model_frame(
        syntax, data, row_options, reference or {}, environment, dialect, kind == "ordinal"
    )
    outcome = read_outcome(model_frame, positive, level_order)
    is_used = {COUNTS: outcome.counts is not None, MULTICLASS: len(outcome.classes) > 2}
    validate_options(kind, [option for option in is_used if is_used[option]])
    design = FormulaDesign(model_frame, outcome.row_copies, offset)

    with fit_context(), show_delayed_progress() as report_progress:
        dataset = _build_dataset(model_frame, outcome, design, kind)
        if weight_kind is None and survey_strata is None and outcome.row_weights is not None:
            name = weights if isinstance(weights, str) else getattr(weights, "name", None)
            load = partial(load_column_codes, data, text, dialect, model_frame.is_complete, name)
            _validate_frequencies(model_frame, outcome, dataset, name, load)
        labels = {x: repeat_rows(y, outcome.row_copies) for x, y in model_frame.options.items()}
        clusters, strata = [labels[x] for x in cluster_options], labels.get("survey_strata")
        groups = GroupDesign(syntax, model_frame, outcome.row_copies)
        if groups.strata and strata is not None and not clusters:
            clusters = [groups.strata.codes]  # The rows of a stratum are sampled together.
        options = read_covariance_options(
            dataset, cov, clusters or None, weight_kind, firth, strata
        )
        if outcome.counts is not None:
            if options.has_sampling_weights:
                raise InputError("Sampling weights need a row for each observation, not counts.")
            frequencies = or_ones(outcome.row_weights, len(model_frame.frame))
            options = replace(options, row_frequencies=frequencies)
        model_data = ModelData(
            formula,
            outcome.classes,
            normalize_weights(dataset) if options.has_sampling_weights else dataset,
            design,
            groups,
            options,
            len(model_frame.is_complete) - len(model_frame.frame),
            outcome.row_copies,
            model_frame.frame.index,
            report_progress,
        )
        match kind:
            case "ordinal":
                return fit_ordinal(model_data)
            case "conditional":
                return fit_conditional(model_data)
            case "plain":
                return _fit_plain(model_data, bool(firth))
            case "fixed":
                return fit_fixed_effects(model_data, bias_correction=bias_correction)
            case "mixed":
                return fit_mixed_effects(model_data, quadrature_points=quadrature_points)


def _name_cluster_options(cluster: Any) -> dict[str, Any]:
    """Return each dimension of `cluster`, by the name that an error message gives it."""
    if hasattr(cluster, "columns") or isinstance(cluster, Mapping):
        cluster = [cluster[name] for name in getattr(cluster, "columns", cluster)]
    elif getattr(cluster, "ndim", 1) == 2:
        cluster = list(cluster.T)
    if isinstance(cluster, list | tuple) and 0 < len(cluster) <= MAX_CLUSTER_DIMENSIONS:
        names = [x for x in cluster if isinstance(x, str)]
        if len(set(names)) == len(names) and all(isinstance(x, str) or np.ndim(x) for x in cluster):
            return {f"cluster[{index}]": labels for index, labels in enumerate(cluster)}
    return {} if cluster is None else {"cluster": cluster}


def _fit_plain(data: ModelData, firth: bool) -> Inference:
    """Fit a binary or multinomial model with no grouping terms."""
    has_intercept = data.design.has_intercept
    problem = UnpenalizedProblem(data.dataset, has_intercept, firth=firth)

    def report_iteration(_: object) -> bool:
        data.report_progress("Fitting")
        return False

    work = len(data.dataset.labels) * (problem.term_count * (problem.class_count - 1)) ** 2
    observer = report_iteration if work > MIN_OBSERVED_WORK else None
    fit, separation = solve_unpenalized(problem, FitOptions(has_intercept), observer=observer)
    issue_warnings(fit.diagnostics)
    start = problem.reparameterization.to_parameters(fit.coefficients)
    estimate = Estimate.refine(problem, start, separation)
    return GlmInference(
        **data.get_result_fields(),
        _estimate=estimate,
    )


def _build_dataset(
    model_frame: ModelFrame, outcome: Outcome, design: FormulaDesign, kind: ModelKind
) -> Dataset:
    weights, offset = outcome.row_weights, design.offset
    if outcome.counts is not None:
        weights = (outcome.counts * or_ones(weights, len(model_frame.frame))).ravel()
    if (argument := model_frame.options.get("offset")) is not None:
        offset = argument if offset is None else offset + argument
    return build_dataset(
        repeat_rows(design.X, outcome.row_copies),
        outcome.class_indices,
        sample_weight=weights,
        offset=repeat_rows(offset, outcome.row_copies),
        feature_names=design.column_names,
        logit_count=1 if kind == "ordinal" else None,
        streaming=False,
    )


def _validate_frequencies(
    model_frame: ModelFrame,
    outcome: Outcome,
    dataset: Dataset,
    weight_name: object,
    load_codes: Callable[[], list[Array]],
) -> None:
    """Call `validate_weight_kind`, with codes of the columns that the outcome is computed from."""
    frame = model_frame.frame
    names = [name for name in find_names(model_frame.formula.outcome) if name in frame]
    groups = frame.groupby(names or outcome.class_indices[: len(frame)], dropna=False)
    outcome_codes = groups.ngroup().to_numpy()
    validate_weight_kind(None, dataset, outcome.row_weights, weight_name, outcome_codes, load_codes)
