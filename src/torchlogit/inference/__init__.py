"""Standard errors, confidence intervals and tests for a fit without a penalty."""

lazy from torchlogit.inference.comparison import ModelComparison
lazy from torchlogit.inference.contrasts import Contrast
lazy from torchlogit.inference.decision_curve import DecisionCurve
lazy from torchlogit.inference.estimator import infer, infer_across_ranks
lazy from torchlogit.inference.formula import logit
lazy from torchlogit.inference.predictions import build_contrast_errors
lazy from torchlogit.inference.result import Inference
lazy from torchlogit.inference.validation import Validation
lazy from torchlogit.inference.wald import WaldTest

__all__ = [
    "Contrast",
    "DecisionCurve",
    "Inference",
    "ModelComparison",
    "Validation",
    "WaldTest",
    "build_contrast_errors",
    "infer",
    "infer_across_ranks",
    "logit",
]
