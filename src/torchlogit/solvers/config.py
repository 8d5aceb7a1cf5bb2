"""The cost model of each device, and overrides of the planner for tests and benchmarks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from torchlogit.objective import Objective, ProblemShape
from torchlogit.solvers.cost_model import CostEstimates, CostModel
from torchlogit.solvers.stages import Stage

COST_MODELS = {"cpu": CostModel()}
"""Cost models by device type. A device without a measured model uses the CPU's."""


@dataclass(frozen=True)
class SolverConfig:
    """The arguments of `solver_config`."""

    cost_model: CostModel | None = None
    plan: Sequence[Stage] | None = None
    polish_small_problems: bool = True


_config = SolverConfig()


def get_solver_config() -> SolverConfig:
    return _config


@contextmanager
def solver_config(
    *,
    cost_model: CostModel | None = None,
    plan: Sequence[Stage] | None = None,
    polish_small_problems: bool = True,
) -> Iterator[None]:
    """Override how every fit in this process, on any thread, selects its algorithms.

    Parameters
    ----------
    cost_model : CostModel or None
        Replaces the device's cost model, in the planner and within the algorithms.
    plan : sequence of Stage or None
        Replaces the planner's stages. Subsamples and working sets are still planned.
    polish_small_problems : bool
        False stops small problems at the tolerance of large ones, which first-order methods reach.
    """
    global _config
    previous, _config = _config, SolverConfig(cost_model, plan, polish_small_problems)
    try:
        yield
    finally:
        _config = previous


def get_cost_model(objective: Objective) -> CostModel:
    """Return the cost model of the device that holds `objective`."""
    device = objective.l2_weight.device
    device_type = device if isinstance(device, str) else device.type
    return _config.cost_model or COST_MODELS.get(device_type, COST_MODELS["cpu"])


def estimate_costs(objective: Objective, shape: ProblemShape | None = None) -> CostEstimates:
    """Return the estimates for `objective`, or for another `shape` on the same device."""
    return CostEstimates(get_cost_model(objective), shape or objective.shape)
