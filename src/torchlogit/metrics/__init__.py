"""Classification scores, their confidence intervals, and the curves that illustrate them."""

lazy from torchlogit.metrics.assessment import Assessment, compute_assessment, replace_non_finite
lazy from torchlogit.metrics.curves import (
    CalibrationCurve,
    FloatTuple,
    RankingCurve,
    compute_calibration_curve,
    compute_ranking_curves,
)
lazy from torchlogit.metrics.intervals import assign_blocks, compute_jackknife_error
lazy from torchlogit.metrics.scores import (
    Predictions,
    Ranking,
    Scores,
    compute_auc,
    compute_scores,
    predict_codes,
)

__all__ = [
    "Assessment",
    "CalibrationCurve",
    "FloatTuple",
    "Predictions",
    "Ranking",
    "RankingCurve",
    "Scores",
    "assign_blocks",
    "compute_assessment",
    "compute_auc",
    "compute_calibration_curve",
    "compute_jackknife_error",
    "compute_ranking_curves",
    "compute_scores",
    "predict_codes",
    "replace_non_finite",
]
