"""Sentences that summarize a table model: its test results, cautions and how it was fitted."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from torchlogit.report.formatting import format_odds_ratio, format_percent
lazy from torchlogit.workflow import SUBJECT_REASON

if TYPE_CHECKING:
    from torchlogit.model import Comparison, Model

# Below this many test rows, the 95% interval of an accuracy can be wider than 14 points.
_MIN_RELIABLE_TEST_ROWS = 200
_MAX_NAMED_COLUMNS = 3
# Probabilities are miscalibrated if the slope's whole confidence interval is outside this range.
_ACCEPTABLE_SLOPES = 0.9, 1.1
# Probabilities are biased if their mean error is at least `_MIN_BIAS` and three standard errors,
# and four fifths of the calibration bins err in the same direction.
_MIN_BIAS = 0.05
_MIN_BIAS_TIMES_ROOT_ROWS = 1.5
_MIN_MEAN_ERROR_SIGN = 0.6


def describe_results(model: Model) -> Iterator[str]:
    """Yield the sentences at the top of the report, which explain the main test scores."""
    test = model.test
    low, high = test.intervals["accuracy"]
    interval = ""
    if math.isfinite(low):
        interval = f" (95% confidence interval {format_percent(low)} to {format_percent(high)})"
    rows = "weighted test rows" if model.procedure.weights else "test rows"
    yield (
        f"The accuracy on {test.rows:,} {rows} is {format_percent(test.accuracy)}{interval}. "
        f"Always predicting the majority class, {_quote(model.majority)}, would give "
        f"{format_percent(test.baseline_accuracy)}."
    )
    if model.positive is not None and test.support[index := model.positive_index]:
        sentence = (
            f"The model detects {format_percent(test.recall[index])} of the rows of class "
            f"{_quote(model.positive)} (recall)"
        )
        if any(counts[index] for counts in test.confusion):
            precision = format_percent(test.precision[index])
            sentence += f", and {precision} of its positive predictions are correct (precision)"
        yield f"{sentence}."
    if math.isnan(min_auc := test.intervals["auc"][0]):
        yield "There are too few test rows to show how well the model separates the classes."
    elif min_auc <= 0.5:
        yield "The test does not show that the model separates the classes better than chance."
    elif model.positive is not None:
        yield (
            "It ranks a random positive row above a random negative row "
            f"{format_percent(test.auc)} of the time (AUC). Chance would give 50%."
        )
    effects = (x for x in model.effects if format_odds_ratio(x.odds_ratio) != "1.00")
    columns = list(dict.fromkeys(effect.column for effect in effects))[:_MAX_NAMED_COLUMNS]
    if columns and not model.report_data.top_words:
        yield f"Columns with the largest effects on the odds: {', '.join(columns)}."
    if model.comparison:
        yield describe_comparison(model.comparison)


def describe_leakage(model: Model) -> Iterator[str]:
    """Yield a warning for each distinct reason in `model.flagged`, with its columns."""
    for reason in dict.fromkeys(model.flagged.values()):
        names = [_quote(name) for name in model.flagged if model.flagged[name] == reason]
        consequence = (
            "If so, these scores are optimistic for new subjects."
            if reason == SUBJECT_REASON
            else "If a value is known only after the outcome, these scores are optimistic."
        )
        yield f"Possible leakage in {', '.join(names)}: {reason}. {consequence}"


def describe_cautions(model: Model) -> Iterator[str]:
    """Yield a sentence for each reason to doubt the test scores or the probabilities."""
    test = model.test
    if absent := [x for x, count in zip(model.classes, test.support, strict=True) if not count]:
        yield f"No test row has the class {' or '.join(map(_quote, absent))}, so it is not scored."
    low, high = test.intervals["calibration_slope"]
    if high < _ACCEPTABLE_SLOPES[0] or low > _ACCEPTABLE_SLOPES[1]:
        fault = "overconfident" if high < 1 else "underconfident"
        yield f"The probabilities are {fault} on the test rows."
    if model.positive is not None and (direction := _detect_bias(model)):
        yield f"The probabilities of {_quote(model.positive)} are too {direction} on the test rows."
    if test.rows < _MIN_RELIABLE_TEST_ROWS:
        yield "There are few test rows, so the scores are uncertain."
    if model.procedure.refitted:
        yield "The model was refitted on all rows after the test. The scores precede that refit."


def _detect_bias(model: Model) -> str | None:
    """Return "high" or "low" if the predicted probabilities err consistently in that direction."""
    curve = model.report_data.calibration
    errors = np.subtract(curve.predicted_probability, curve.observed_frequency)
    min_bias = max(_MIN_BIAS, _MIN_BIAS_TIMES_ROOT_ROWS / math.sqrt(model.test.rows))
    if abs(errors.mean()) < min_bias or abs(np.sign(errors).mean()) < _MIN_MEAN_ERROR_SIGN:
        return None
    return "high" if errors.mean() > 0 else "low"


def describe_comparison(comparison: Comparison) -> str:
    """Return the conclusion of `compare="mlp"`."""
    return (
        f"An MLP is {'' if comparison.is_mlp_better else 'not '}significantly better: its held-out "
        f"log loss is {comparison.mlp_loss:.4f}, against {comparison.logistic_loss:.4f} for "
        f"logistic regression (standard error of the difference {comparison.standard_error:.4f})."
    )


def describe_fit(model: Model) -> Iterator[tuple[str, str]]:
    """Yield (title, text) pairs that describe the data, the split and the selected model."""
    procedure = model.procedure
    yield "Target", f"{model.target} ({len(model.classes)} classes)"
    if model.positive is not None:
        yield "Positive class", model.positive
    if model.ordinal:
        yield "Order", " < ".join(model.classes)
    splits = {"training": model.train, "validation": model.validation, "testing": model.test}
    yield "Rows", ", ".join(f"{split.rows:,} for {use}" for use, split in splits.items() if split)
    if rows := procedure.streamed_rows:
        yield "Streamed", f"fitted to {rows:,} rows, and tuned on {procedure.tuning_rows:,}"
    if model.blank_targets:
        yield "Rows excluded for a missing target", f"{model.blank_targets:,}"
    if model.zero_weights:
        yield "Rows excluded for a weight of 0", f"{model.zero_weights:,}"
    if sentinel_counts := model.schema.sentinel_counts:
        counts = ", ".join(f"{count:,} in {name}" for name, count in sentinel_counts.items())
        yield "Sentinel values read as missing", counts
    yield "Split", _describe_split(model)
    if procedure.weights:
        yield "Weights", procedure.weights
    tuned_by = "the validation rows"
    if not model.validation:
        tuned_by = f"{procedure.folds}-fold cross-validation"
    yield "Model", _describe_estimator(model, tuned_by)
    if model.threshold is not None:
        if procedure.threshold_from_costs:
            origin = "from the costs"
        elif model.threshold == 0.5:
            origin = "no other is clearly better"
        else:
            origin = f"tuned for macro F1 by {tuned_by}"
        yield "Threshold", f"{model.threshold:.4g} ({origin})"


def _describe_split(model: Model) -> str:
    procedure = model.procedure
    text = (
        f"by time in {procedure.time}" if procedure.time else f"stratified, seed {procedure.seed}"
    )
    if procedure.group:
        text += f", with the rows of each {procedure.group} kept together"
    if procedure.duplicate_rows:
        text += f"; {procedure.duplicate_rows:,} duplicate rows kept together"
    return f"a separate test table; for tuning, {text}" if procedure.separate_test else text


def _describe_estimator(model: Model, tuned_by: str) -> str:
    tuning = model.tuning
    penalty = f"alpha={tuning.alpha:.3g}"
    if tuning.l1_ratio:
        penalty += f", l1_ratio={tuning.l1_ratio:g}"
    if model.procedure.model == "mlp":
        widths = " and ".join(str(len(layer.bias)) for layer in model.predictor.layers[:-1])
        epoch_count = model.report_data.loss_curve.best_epoch + 1
        text = f"MLP with layers of {widths}, {penalty}, {epoch_count} epochs chosen by {tuned_by}"
    else:
        text = f"{'ordinal ' if model.ordinal else ''}logistic regression, {penalty}"
        if len(tuning.alphas) > 1:
            text += f" chosen by {tuned_by}"
    return f"{text}, refitted on all rows after the test" if model.procedure.refitted else text


def describe_odds(model: Model) -> str:
    """Return whose odds the model's odds ratios multiply, such as "of class yes"."""
    if model.ordinal:
        return "of a higher class"
    if model.positive:
        return f"of class {model.positive}"
    return f"against class {model.effects[0].versus if model.effects else model.majority}"


def _quote(text: str) -> str:
    return f"\N{LEFT DOUBLE QUOTATION MARK}{text}\N{RIGHT DOUBLE QUOTATION MARK}"
