"""Tune and train a model on the training rows, and only then score it on the test rows."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from itertools import compress
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
import polars as pl

from torchlogit.common.arrays import Array
from torchlogit.common.errors import warn
from torchlogit.common.progress import ProgressCallback
from torchlogit.metrics import (
    Assessment,
    Predictions,
    compute_assessment,
    compute_calibration_curve,
    compute_ranking_curves,
)
from torchlogit.model import (
    ORDINAL_DIRECTIONS,
    CellValue,
    Comparison,
    DecisionRule,
    DecisionSurface,
    Effect,
    FitMetadata,
    LossCurve,
    Misclassification,
    Model,
    Predictor,
    ReportData,
    RowContents,
    ThresholdCurve,
    Tuning,
    assess_with_subgroups,
)
from torchlogit.tables import (
    ROWS_PER_FILE,
    Columns,
    ColumnType,
    DriftDetector,
    NumericColumn,
    Table,
    compute_outer_range,
    concatenate_optional,
    mask_missing_cells,
    quote_value,
    to_string,
)
from torchlogit.workflow.effects import compute_effects, compute_typical_values, find_top_words
from torchlogit.workflow.grouping import SUBJECT_REASON
from torchlogit.workflow.preparation import PreparedData
from torchlogit.workflow.screening import flag_joint_leakage
from torchlogit.workflow.settings import FitSettings
from torchlogit.workflow.splitting import Subset
from torchlogit.workflow.stores import HeldOutLosses, Sample, TrainingRows
from torchlogit.workflow.threshold import tune_threshold
lazy from torchlogit.fitting import FitOptions
lazy from torchlogit.losses import OrdinalLoss
lazy from torchlogit.workflow.logistic import AlphaSearch, estimate_contrast_errors, fit_logistic
lazy from torchlogit.workflow.mlp import compare_models, fit_mlp, get_mlp_alpha, select_epoch_count

# These bound the size of the report.
_MAX_MISCLASSIFICATIONS, _MAX_CELL_LENGTH, _MAX_PLOTTED_ROWS = 10, 500, 500
# With more decimals, a stored probability could disclose its row's value in a one-column model.
_PROBABILITY_DECIMALS = 3
_MAX_PLOTTED_VALUE = 1e300  # The axis limits of a larger value could overflow.
_PLOT_TAIL_FRACTION = 0.002  # The axis limits ignore this fraction of outliers at each end.
_AXIS_MARGIN_DIVISOR = 12  # Each end of an axis is extended by its range divided by this.


class _TunedModel(NamedTuple):
    """A type of model whose hyperparameters have been selected."""

    fit: Callable[[TrainingRows], tuple[Predictor, LossCurve]]
    """Trains a new model with those hyperparameters."""
    tuning: Tuning
    held_out: HeldOutLosses


def build_model(data: PreparedData, settings: FitSettings, advance: ProgressCallback) -> Model:
    """Tune, train and score a model, and collect what its report shows."""
    tuned, comparison = _tune_model(data, settings, advance)
    rule, threshold_curve = _choose_decision_rule(data, settings, tuned.held_out)
    leaking = [name for name, reason in data.flagged.items() if reason != SUBJECT_REASON]
    flagged = data.flagged | flag_joint_leakage(data.sample, data.split, tuned.held_out, leaking)

    advance("Fitting")
    fitted_sample = data.sample.take(data.split.train)
    predictor, loss_curve = tuned.fit(data.store.encode_training_rows(fitted_sample))

    advance("Scoring")
    predict = partial(_predict_subset, data, predictor, rule)
    training_scores = compute_assessment(predict(Subset.TRAINING), with_intervals=False)
    validation_scores = None
    if settings.fractions.validation:
        validation_scores = compute_assessment(predict(Subset.VALIDATION), with_intervals=False)
    test, test_rows = predict(Subset.TEST), data.scored_rows[Subset.TEST]
    if settings.test is not None:
        _warn_of_test_drift(data, predictor)

    if settings.refit:
        advance("Refitting on all rows")
        all_rows, fitted_sample = data.store.encode_all_rows(data.sample, test_rows, data.schema)
        predictor, loss_curve = tuned.fit(all_rows)

    column_types, class_totals = data.schema.column_types, data.training_summary.class_totals
    logit_classes = (
        (ORDINAL_DIRECTIONS, np.ones(2)) if data.is_ordinal else (rule.classes, class_totals)
    )
    typical_values = compute_typical_values(fitted_sample.columns)
    surface = _build_decision_surface(fitted_sample.columns, column_types, typical_values)
    misclassifications, misclassified_cells = _find_worst_misclassifications(data, test)
    report_data = ReportData(
        loss_curve=loss_curve,
        ranking_curves=compute_ranking_curves(test),
        calibration=compute_calibration_curve(test),
        threshold_curve=threshold_curve,
        effects=_estimate_effects(data, settings, predictor, rule, fitted_sample, typical_values),
        top_words=find_top_words(predictor, *logit_classes),
        misclassifications=misclassifications,
        decision_surface=surface,
    )
    subgroup_columns = [
        test_rows.store.read_cells([name], test_rows.rows).cells[name]
        for name in data.subgroup_names
    ]
    return Model(
        **vars(rule),
        schema=data.schema,
        predictor=predictor,
        excluded=data.excluded,
        flagged=flagged,
        blank_targets=data.store.row_filter.missing_target_count,
        zero_weights=data.store.row_filter.zero_weight_count,
        procedure=_build_metadata(data, settings),
        tuning=tuned.tuning,
        comparison=comparison,
        train=training_scores,
        validation=validation_scores,
        test=assess_with_subgroups(test, subgroup_columns, column_types),
        baseline=_assess_baseline(test, class_totals),
        report_data=report_data,
        row_contents=RowContents(
            _format_rows(misclassified_cells, list(column_types)),
            _draw_plotted_points(data, test, surface) if surface else (),
        ),
    )


def _tune_model(
    data: PreparedData, settings: FitSettings, advance: ProgressCallback
) -> tuple[_TunedModel, Comparison | None]:
    """Return the tuned model of type `settings.model`, and any comparison of the two types."""
    sample, folds, models = data.sample, data.split.folds, dict[str, _TunedModel]()
    # The MLP is tuned first, so that its error for too many weights is raised early.
    if settings.model == "mlp" or settings.compare:
        search = select_epoch_count(sample, folds, settings, advance)
        fit = partial(fit_mlp, class_count=sample.class_count, settings=settings, search=search)
        models["mlp"] = _TunedModel(fit, Tuning(get_mlp_alpha(settings), 0.0), search.held_out)
    if settings.model == "logistic" or settings.compare:
        options = FitOptions(loss=OrdinalLoss if data.is_ordinal else None)
        tuning, held_out = AlphaSearch(sample, folds, settings, options, advance).select_alpha()
        fit = partial(fit_logistic, tuning=tuning, options=options)
        models["logistic"] = _TunedModel(fit, tuning, held_out)
    comparison = None
    if settings.compare:
        comparison = compare_models(sample, models["logistic"].held_out, models["mlp"].held_out)
    return models[settings.model], comparison


def _choose_decision_rule(
    data: PreparedData, settings: FitSettings, held_out: HeldOutLosses
) -> tuple[DecisionRule, ThresholdCurve | None]:
    """Return the rule, and for two classes the held-out scores at each candidate threshold."""
    labels, positive, threshold, curve = data.table.labels, data.positive, None, None
    if positive is not None:
        tuned, curve = tune_threshold(data.sample, held_out, labels.classes.index(positive))
        threshold = tuned if settings.threshold is None else settings.threshold
    majority = labels.classes[data.training_summary.class_totals.argmax()]
    target = data.table.roles.target
    return DecisionRule(target, labels.classes, labels.type, positive, threshold, majority), curve


def _build_metadata(data: PreparedData, settings: FitSettings) -> FitMetadata:
    roles = data.table.roles
    return FitMetadata(
        model="ordinal" if data.is_ordinal else settings.model,
        seed=int(settings.seed),
        folds=len(data.split.folds),
        group=roles.group,
        time=roles.time,
        weights=roles.weights,
        separate_test=settings.test is not None,
        threshold_from_costs=settings.threshold is not None,
        refitted=settings.refit,
        streamed_rows=data.training_summary.streamed_row_count,
        tuning_rows=len(data.split.train),
        duplicate_rows=data.table.duplicate_row_count,
    )


def _predict_subset(
    data: PreparedData, predictor: Predictor, rule: DecisionRule, subset: Subset
) -> Predictions:
    store, rows, groups = data.scored_rows[subset]
    batches = store.map_batches(
        rows,
        list(data.schema.column_types),
        lambda batch: (predictor.predict_log_probabilities(batch.columns), batch.weights),
    )
    log_probabilities, weights = map(concatenate_optional, zip(*batches, strict=True))
    class_codes = store.class_codes[rows].astype(int)
    return rule.build_predictions(class_codes, log_probabilities, weights, groups)


def _warn_of_test_drift(data: PreparedData, predictor: Predictor) -> None:
    store = data.scored_rows[Subset.TEST].store
    detector = DriftDetector(predictor.encoder, data.schema.column_types, data.schema.ranges)
    for batch in store.iter_local_batches():
        detector.update(batch.columns)
    detector.issue_warnings(store.first_row.source)


def _assess_baseline(test: Predictions, class_totals: Array) -> Assessment:
    """Score the test rows with the class frequencies of the training rows as probabilities."""
    row_count = len(test.codes)
    baseline = replace(
        test,
        log_probabilities=np.tile(np.log(class_totals / class_totals.sum()), (row_count, 1)),
        predicted=np.full(row_count, test.majority_code),
    )
    return compute_assessment(baseline, with_intervals=False)


def _estimate_effects(
    data: PreparedData,
    settings: FitSettings,
    predictor: Predictor,
    rule: DecisionRule,
    sample: Sample,
    typical_values: dict[str, CellValue],
) -> tuple[Effect, ...]:
    """Return the odds ratios, with confidence intervals for an unpenalized fit in memory."""
    summary, errors = data.training_summary, None
    if settings.model == "logistic" and settings.alpha == 0 and not summary.streamed_row_count:
        errors = estimate_contrast_errors(sample, predictor)
    is_binary = rule.positive is not None
    reference = 1 - rule.positive_index if is_binary else int(summary.class_totals.argmax())
    classes, reference = (ORDINAL_DIRECTIONS, 0) if data.is_ordinal else (rule.classes, reference)
    column_types = data.schema.column_types
    effects = compute_effects(
        predictor, sample.columns, column_types, typical_values, classes, reference, errors
    )
    if errors and (names := list(dict.fromkeys(x.column for x in effects if x.low is None))):
        warn(
            f"The rows do not determine the odds ratios of {quote_value(names)}, because of "
            "collinearity or separation. Drop one of the columns, or set alpha above 0."
        )
    return effects


def _find_worst_misclassifications(
    data: PreparedData, test: Predictions
) -> tuple[tuple[Misclassification, ...], Table]:
    """Return the misclassified test rows with the highest log loss, and their raw cells."""
    store, test_rows, _ = data.scored_rows[Subset.TEST]
    wrong = np.flatnonzero(test.predicted != test.codes)
    worst = wrong[np.argsort(-test.losses[wrong], kind="stable")[:_MAX_MISCLASSIFICATIONS]]
    # A store needs ascending indices. The double argsort then restores the order of `worst`.
    table = store.read_cells(list(data.schema.column_types), test_rows[np.sort(worst)])
    table, classes = table.take(worst.argsort().argsort()), data.table.labels.classes

    def describe_row(position: int, row: int) -> Misclassification:
        (file, row_number), predicted = table.get_location(position), test.predicted[row]
        return Misclassification(
            row=row_number,
            actual=classes[test.codes[row]],
            predicted=classes[predicted],
            probability=round(
                math.exp(test.log_probabilities[row, predicted]), _PROBABILITY_DECIMALS
            ),
            file=str(Path(file).relative_to(table.source)) if table.files else None,
            file_number=table.row_numbers[position] // ROWS_PER_FILE + 1 if table.files else None,
        )

    return tuple(describe_row(position, row) for position, row in enumerate(worst)), table


def _format_rows(table: Table, names: list[str]) -> tuple[dict[str, str], ...]:
    """Return the cells of the columns `names` as text, with a dict for each row."""
    row_count = len(table.row_numbers)
    cells = pl.concat([to_string(table.cells[table.find_column(name)]) for name in names])
    texts = mask_missing_cells(cells).str.head(_MAX_CELL_LENGTH).fill_null("").to_list()
    return tuple(dict(zip(names, texts[row::row_count], strict=True)) for row in range(row_count))


def _build_decision_surface(
    columns: Columns, column_types: Mapping[str, ColumnType], typical_values: dict[str, CellValue]
) -> DecisionSurface | None:
    """Return the limits of the decision region plot, if there are exactly two numeric columns."""
    names = [name for name, column_type in column_types.items() if column_type == "number"]
    if len(names) != 2:
        return None
    ranges = {}
    for name in names:
        values = cast(NumericColumn, columns[name]).non_missing_values
        if np.abs(values).max(initial=0) > _MAX_PLOTTED_VALUE:
            return None
        low, high = compute_outer_range(values, _PLOT_TAIL_FRACTION) if len(values) else (0.0, 0.0)
        margin = (high - low) / _AXIS_MARGIN_DIVISOR or abs(low) / 2 or 1.0
        ranges[name] = low - margin, high + margin
    return DecisionSurface(ranges, typical_values)


def _draw_plotted_points(
    data: PreparedData, test: Predictions, surface: DecisionSurface
) -> tuple[tuple[float, float, int], ...]:
    """Return the (x, y, class index) of random test rows that have both coordinates."""
    store, test_rows, _ = data.scored_rows[Subset.TEST]
    count = min(len(test_rows), _MAX_PLOTTED_ROWS)
    drawn = np.sort(np.random.default_rng(0).choice(len(test_rows), count, replace=False))
    columns = store.load_columns(test_rows[drawn], list(surface.ranges))
    x, y = (cast(NumericColumn, column).values for column in columns.values())
    points = zip(x.tolist(), y.tolist(), test.codes[drawn].tolist(), strict=True)
    return tuple(compress(points, np.isfinite(x + y)))
