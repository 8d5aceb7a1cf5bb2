"""Logistic models with fixed effects or random effects for the levels of grouping factors."""

lazy from torchlogit.inference.grouped.fixed_result import FixedEffectsInference, fit_fixed_effects
lazy from torchlogit.inference.grouped.mixed_result import MixedEffectsInference, fit_mixed_effects

__all__ = [
    "FixedEffectsInference",
    "MixedEffectsInference",
    "fit_fixed_effects",
    "fit_mixed_effects",
]
