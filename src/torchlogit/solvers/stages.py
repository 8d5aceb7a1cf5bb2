"""A plan is a sequence of stages. Each runs one algorithm, and is recorded with its outcome."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum, auto

from torchlogit.common.arrays import DeviceArray


class Algorithm(StrEnum):
    """What a stage runs. The values are the names in `Solution.stages`."""

    RELAXATION = "relaxation"
    SMALL_NEWTON = "small-newton"
    DUAL_COORDINATE_DESCENT = "dual-cd"
    ROW_SPACE = "row-space"
    SUBSAMPLE = "subsample"
    COORDINATE_DESCENT = "coordinate-descent"
    WORKING_SET = "working-set"
    LBFGS = "l-bfgs"
    OWLQN = "orthant-l-bfgs"
    NEWTON_CG = "newton-cg"
    NEWTON_CHOLESKY = "newton-cholesky"
    PROXIMAL_NEWTON = "proximal-newton"
    PROXIMAL_GRADIENT = "proximal-gradient"


class StageRole(StrEnum):
    """When a stage ends the fit."""

    WARM_UP = auto()
    """Never. It finds a starting point for the next stage."""
    ATTEMPT = auto()
    """If it converges."""
    FINAL = auto()
    """Always, whatever its status."""


@dataclass(frozen=True)
class Stage:
    """One step of a plan."""

    algorithm: Algorithm
    role: StageRole = StageRole.FINAL
    max_steps: float = math.inf
    """L-BFGS and OWL-QN hand over to the next stage after this many steps."""
    max_curvature_ratio: float = math.inf
    """Dual coordinate descent declines unless mean(norm(row)**2) / alpha is below this."""
    needs_certificate: bool = False
    """Whether OWL-QN hands over unless a duality gap, and not an estimate, shows convergence."""
    skip_with_hessian: bool = False
    """Whether to skip the stage if a subsample has supplied an approximate Hessian."""
    preconditioner: Callable[[DeviceArray], DeviceArray] | None = None
    """An approximate inverse Hessian for L-BFGS, which then forms no Gram matrix."""


type Plan = tuple[Stage, ...]


class StageOutcome(StrEnum):
    """What became of a stage's work."""

    FINISHED = auto()
    """It ended the fit, with the status of the `Solution`."""
    HANDED_OVER = auto()
    """The next stage continued from its parameters."""
    DISCARDED = auto()
    """It did not apply or made no usable progress, and the next stage started without it."""


@dataclass(frozen=True)
class StageResult:
    """The record of a stage that ran."""

    name: str
    outcome: StageOutcome
    iterations: int
    """How many of the iterations in `Solution.history` it took."""
