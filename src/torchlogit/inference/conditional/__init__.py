"""Conditional logistic regression, for a formula with `strata(g)`."""

lazy from torchlogit.inference.conditional.result import ConditionalInference, fit_conditional

__all__ = ["ConditionalInference", "fit_conditional"]
