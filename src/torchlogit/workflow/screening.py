"""Screen the features for target leakage, one column at a time and in small combinations.

An excluded column is removed from the model. A flagged column stays in it, and causes a warning.
"""

from dataclasses import replace

import numpy as np

from torchlogit.common.arrays import Array, or_ones
from torchlogit.common.errors import warn
from torchlogit.metrics import Ranking, compute_auc
from torchlogit.model import log_softmax
from torchlogit.tables import (
    MIN_IMPLAUSIBLE_AUC,
    CategoricalColumn,
    Column,
    Columns,
    EncoderConfig,
    TextColumn,
    describe_certain_leak,
    describe_possible_leak,
    describe_uninformative_column,
    quote_value,
)
from torchlogit.workflow.column_roles import TypedTable, validate_features
from torchlogit.workflow.splitting import FoldRows, Split
from torchlogit.workflow.stores import EncodedRows, HeldOutLosses, Sample
lazy from torchlogit.workflow.logistic import fit_alpha_path

# A leaking column with more levels per class than this may be a subject ID instead.
_MAX_LEVELS_PER_CLASS = 4

# `flag_joint_leakage` runs its search only if `_compute_loss_ratio` is below this.
_MAX_LOSS_RATIO = 0.5
# Below this ratio, the text columns are flagged if no other columns explain the low loss.
_MAX_TEXT_LOSS_RATIO = 0.05
# Maps a number of columns to the lowest AUC that is implausible for them. It increases because
# three columns of the breast cancer data reach 0.994 without leakage.
_MIN_AUCS = {1: MIN_IMPLAUSIBLE_AUC, 2: 0.995, 3: 0.997, 4: 0.998, 5: 0.999, 6: 0.999}
# Above this many columns, each step of the elimination removes half of them.
_MAX_STEPWISE_COLUMNS = 8
# If a column is already flagged, which explains the low loss, the search needs this many training
# rows of each class. Other columns could separate a smaller class by chance.
_MIN_CLASS_ROWS_AFTER_FLAG = 50
# This bounds the time of the search, which fits a model at each step.
_MAX_SEARCH_ROWS = 4000
# The L2 penalty of the search. It is weak enough to fit the small difference of two columns, but
# keeps the coefficients finite if the classes are separable.
_SEARCH_ALPHA = 0.01


def screen_columns(
    table: TypedTable, columns: Columns, training_rows: Array, representative_columns: Columns
) -> tuple[dict[str, str], dict[str, str]]:
    """Return the excluded columns and the flagged columns, each with its reason.

    If `training_rows` are a sample, `representative_columns` (see `TrainingSummary`) decide whether
    a column is uninformative, because it may vary only outside the sample.
    """
    codes = table.labels.codes[training_rows]
    excluded, flagged = dict(table.excluded), dict(table.flagged)
    independent_fraction = 1.0
    if table.groups is not None:
        independent_fraction = len(np.unique(table.groups[training_rows])) / len(training_rows)
    for name in [name for name in columns if name not in excluded]:
        column, is_requested = columns[name].take(training_rows), name in table.requested
        is_text = isinstance(column, TextColumn)
        uninformative = describe_uninformative_column(
            column if is_text else representative_columns.get(name, column)
        )
        leak = None if uninformative else describe_certain_leak(column, codes, independent_fraction)
        # A text without terms has no features, even if the user requests it.
        if uninformative and (is_text or not is_requested):
            excluded[name] = uninformative
        elif leak and not is_requested:
            excluded[name] = leak
            if _may_identify_subjects(table, column):
                warn(
                    f"Each level of column {name!r} has one class. If the levels are subjects "
                    f"with several rows each, pass group={name!r} (--group), or the scores may be "
                    "too good."
                )
        elif leak:
            flagged[name] = leak
            _warn_of_leakage(f"Column {name!r} reveals the target by itself.")
        elif finding := describe_possible_leak(column, codes, independent_fraction):
            flagged[name] = f"it {finding}"
            _warn_of_leakage(f"Column {name!r} {finding}.")
    flagged = {name: reason for name, reason in flagged.items() if name not in excluded}
    excluded = {name: excluded[name] for name in table.raw.cells.columns if name in excluded}
    validate_features(table.raw, table.roles.target, excluded)
    return excluded, flagged


def _warn_of_leakage(finding: str) -> None:
    warn(
        f"{finding} A value that is known only after the outcome is target leakage, and makes the "
        "scores too good. Remove such a column with drop (--drop)."
    )


def _may_identify_subjects(table: TypedTable, column: Column) -> bool:
    return (
        isinstance(column, CategoricalColumn)
        and len(column.keys) > _MAX_LEVELS_PER_CLASS * len(table.labels.classes)
        and table.groups is None
        and not column.is_missing.any()
    )


def flag_joint_leakage(
    sample: Sample, split: Split, held_out: HeldOutLosses, flagged: list[str]
) -> dict[str, str]:
    """Warn of a few columns that together predict the target implausibly well.

    Return those columns with the reason. The search ignores the columns that are already `flagged`.
    """
    if flagged and np.bincount(sample.class_codes[split.train]).min() < _MIN_CLASS_ROWS_AFTER_FLAG:
        return {}
    loss_ratio = _compute_loss_ratio(sample, held_out)
    if not loss_ratio < _MAX_LOSS_RATIO:
        return {}
    text_names = [name for name, x in sample.columns.items() if isinstance(x, TextColumn)]
    other_names = [name for name in sample.columns if name not in {*text_names, *flagged}]
    if subset := _find_predictive_subset(sample, split, other_names):
        names, auc = subset
        finding = f"the target implausibly well (AUC {auc:.3f})"
    elif text_names and not flagged and loss_ratio < _MAX_TEXT_LOSS_RATIO:
        names, finding = text_names, "the target almost without error"
    else:
        return {}
    if len(names) == 1:
        _warn_of_leakage(f"Column {quote_value(names[0])} predicts {finding}.")
        return {names[0]: f"it predicts {finding}"}
    _warn_of_leakage(f"Columns {quote_value(names)} together predict {finding}.")
    return dict.fromkeys(names, f"these columns together predict {finding}")


def _compute_loss_ratio(sample: Sample, held_out: HeldOutLosses) -> float:
    """Return the held-out log loss, divided by that of predicting the class frequencies."""
    weights = or_ones(sample.get_weights(held_out.rows), len(held_out.rows))
    totals = np.bincount(sample.class_codes[held_out.rows], weights)
    totals = totals[totals > 0]
    baseline_loss = -totals @ np.log(totals / totals.sum())
    return float(weights @ held_out.losses / baseline_loss) if len(totals) > 1 else np.inf


def _find_predictive_subset(
    sample: Sample, split: Split, names: list[str]
) -> tuple[list[str], float] | None:
    """Return a small subset of `names` whose held-out AUC is implausible, with that AUC, or None.

    Backward elimination also finds a pair of columns of which neither is informative alone.
    """
    is_searched = _draw_search_rows(sample, split)
    rows = split.train[is_searched[split.train]]
    candidates = []
    while names:
        encoded = _select_columns(sample, names).take(rows).encode()
        coef, intercept = _fit_coefficients(encoded)
        logits = encoded.matrix @ coef + intercept
        auc = _compute_lowest_auc(encoded.class_codes, logits, encoded.weights)
        if auc < MIN_IMPLAUSIBLE_AUC:
            break
        if auc >= _MIN_AUCS.get(len(names), np.inf):
            candidates.append(names)
        encoders, feature_slices = encoded.encoder.encoders, encoded.encoder.feature_slices
        importances = {
            encoder.source_columns[0]: np.std(encoded.matrix[:, x] @ coef[x], axis=0).sum()
            for encoder, x in zip(encoders, feature_slices, strict=True)
        }
        kept_count = min(len(names) - 1, max(len(names) // 2, _MAX_STEPWISE_COLUMNS))
        kept = set(sorted(names, key=importances.__getitem__, reverse=True)[:kept_count])
        names = [name for name in names if name in kept]
    folds = [FoldRows(*(side[is_searched[side]] for side in fold)) for fold in split.folds]
    # Cross-validate the two smallest candidates, since the smallest may pass only on training rows.
    for names in candidates[:-3:-1]:
        auc = _cross_validate_auc(_select_columns(sample, names), folds)
        if auc >= _MIN_AUCS[len(names)]:
            return names, auc
    return None


def _draw_search_rows(sample: Sample, split: Split) -> Array:
    """Return a mask with a bounded number of rows of each class, none of them test rows."""
    is_searched, rng = np.zeros(len(sample.class_codes), bool), np.random.default_rng(0)
    for subset_rows in split.train, split.validation:
        for code in range(sample.class_count):
            rows = subset_rows[sample.class_codes[subset_rows] == code]
            count = min(len(rows), _MAX_SEARCH_ROWS // sample.class_count)
            is_searched[rng.choice(rows, count, replace=False)] = True
    return is_searched


def _select_columns(sample: Sample, names: list[str]) -> Sample:
    """Return `sample` with only the columns `names`, and without splines or interactions."""
    columns = {name: sample.columns[name] for name in names}
    return replace(sample, columns=columns, encoder_config=EncoderConfig())


def _fit_coefficients(rows: EncodedRows) -> tuple[Array, Array]:
    """Fit with a weak L2 penalty. Return the (features, outputs) coefficients and intercepts."""
    if rows.weights is not None:
        rows = rows._replace(weights=rows.weights / rows.weights.mean())
    path = fit_alpha_path(rows, np.array([_SEARCH_ALPHA]), l1_ratio=0.0)
    return path.coef[0].T, path.intercept[0]


def _cross_validate_auc(sample: Sample, folds: list[FoldRows]) -> float:
    """Return the lowest one-vs-rest AUC of the pooled held-out predictions."""
    logits, held_out_rows, codes = [], [], sample.class_codes
    for fold in folds:
        if len(fold.held_out) and len(np.unique(codes[fold.train])) == sample.class_count:
            training, held_out = sample.encode_fold(fold)
            coef, intercept = _fit_coefficients(training)
            logits.append(held_out.matrix @ coef + intercept)
            held_out_rows.append(fold.held_out)
    if not held_out_rows:
        return 0.0
    rows = np.concatenate(held_out_rows)
    return _compute_lowest_auc(codes[rows], np.vstack(logits), sample.get_weights(rows))


def _compute_lowest_auc(class_codes: Array, logits: Array, weights: Array | None) -> float:
    """Return the lowest AUC of one class against the rest, or NaN if a class is absent."""
    is_binary = logits.shape[1] == 1
    scores = logits if is_binary else log_softmax(logits)
    rankings = (Ranking(x, class_codes == code) for code, x in enumerate(scores.T, int(is_binary)))
    return float(np.min([compute_auc(ranking.count_by_score(weights)) for ranking in rankings]))
