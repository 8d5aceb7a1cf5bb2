"""The proportional odds model of `logit(..., ordinal=)`."""

lazy from torchlogit.inference.ordinal.contrast_errors import build_ordinal_contrast_errors
lazy from torchlogit.inference.ordinal.result import OrdinalInference, fit_ordinal

__all__ = ["OrdinalInference", "build_ordinal_contrast_errors", "fit_ordinal"]
