"""Maximum likelihood and Firth fits, with their rank and separation diagnostics."""

lazy from torchlogit.fitting.unpenalized.fit import (
    can_check_estimability,
    fit_unpenalized,
    solve_unpenalized,
)
lazy from torchlogit.fitting.unpenalized.objectives import minimize_objective
lazy from torchlogit.fitting.unpenalized.problem import (
    MAX_PARAMETERS,
    UnpenalizedProblem,
    subtract_reference_class,
)
lazy from torchlogit.fitting.unpenalized.rank import (
    compute_pseudoinverse,
    invert_positive_definite,
)
lazy from torchlogit.fitting.unpenalized.reparameterization import Reparameterization
lazy from torchlogit.fitting.unpenalized.separation import Separation

__all__ = [
    "MAX_PARAMETERS",
    "Reparameterization",
    "Separation",
    "UnpenalizedProblem",
    "can_check_estimability",
    "compute_pseudoinverse",
    "fit_unpenalized",
    "invert_positive_definite",
    "minimize_objective",
    "solve_unpenalized",
    "subtract_reference_class",
]
