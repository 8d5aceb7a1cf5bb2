"""Fit a `Dataset`: one model, a regularization path, or cross-validation.

`fit_model`, `fit_path` and `cross_validate` return their diagnostics as data, and never warn.
"""

lazy from torchlogit.fitting.cross_validation import (
    CrossValidationResult,
    Fold,
    Scorer,
    build_stratified_folds,
    compute_standard_errors,
    cross_validate,
    select_penalty,
)
lazy from torchlogit.fitting.diagnostics import Diagnostic, diagnose_convergence, issue_warnings
lazy from torchlogit.fitting.model import fit_model
lazy from torchlogit.fitting.path import (
    PathResult,
    fit_path,
)
lazy from torchlogit.fitting.penalty import (
    build_penalty,
    read_alpha_grid,
    read_grid,
    validate_alpha,
    validate_alphas,
    validate_l1_ratio,
)
lazy from torchlogit.fitting.problem import (
    Coefficients,
    FitOptions,
    FitResult,
    Observer,
    convert_results,
    explain_arithmetic_errors,
    prepare_problem,
    solve_problem,
    to_coefficients,
    to_parameters,
)

__all__ = [
    "Coefficients",
    "CrossValidationResult",
    "Diagnostic",
    "FitOptions",
    "FitResult",
    "Fold",
    "Observer",
    "PathResult",
    "Scorer",
    "build_penalty",
    "build_stratified_folds",
    "compute_standard_errors",
    "convert_results",
    "cross_validate",
    "diagnose_convergence",
    "explain_arithmetic_errors",
    "fit_model",
    "fit_path",
    "issue_warnings",
    "prepare_problem",
    "read_alpha_grid",
    "read_grid",
    "select_penalty",
    "solve_problem",
    "to_coefficients",
    "to_parameters",
    "validate_alpha",
    "validate_alphas",
    "validate_l1_ratio",
]
