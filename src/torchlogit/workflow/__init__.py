"""Fit a `Model` to a table: read, group, split, screen, tune, train and evaluate."""

lazy from torchlogit.workflow.fitting import demo, fit, fit_across_ranks
lazy from torchlogit.workflow.grouping import SUBJECT_REASON

__all__ = ["SUBJECT_REASON", "demo", "fit", "fit_across_ranks"]
