"""R's model formulas: parse one, read its data, build its design matrix, and fit it."""

lazy from torchlogit.inference.formula.fit import logit

__all__ = ["logit"]
