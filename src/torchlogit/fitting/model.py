"""Fit one model, by the penalized, maximum likelihood or Firth method."""

from dataclasses import dataclass

from torchlogit.backends import fit_context
from torchlogit.common.communicator import Communicator
from torchlogit.common.errors import InputError
from torchlogit.data import Dataset
from torchlogit.fitting.problem import (
    DEFAULT_OPTIONS,
    Coefficients,
    FitOptions,
    FitResult,
    Observer,
    fit_penalized,
)
from torchlogit.penalties import ElasticNet
lazy from torchlogit.fitting.unpenalized import can_check_estimability, fit_unpenalized


def fit_model(
    dataset: Dataset,
    penalty: ElasticNet,
    options: FitOptions = DEFAULT_OPTIONS,
    *,
    start: Coefficients | None = None,
    firth: bool = False,
    check_estimability: bool = True,
    observer: Observer | None = None,
) -> FitResult:
    """Minimize the summed weighted loss plus `penalty`, from `start` if it is given.

    Without a penalty the estimate may not be unique or finite. With `check_estimability`, a log
    loss model that is small enough is then tested for collinearity and separation. `firth` selects
    Firth's estimate, which is always finite, and ignores `start` and `observer`.

    Every rank of a distributed dataset must make this call, and all get the same result.
    """
    is_unpenalized = penalty.alpha == 0 and penalty.bounds is None
    if firth and not is_unpenalized:
        raise InputError("firth=True is itself a penalty: it requires alpha=0 and bounds=None.")
    communicator = dataset.communicator
    start = communicator.broadcast(start)
    has_observer = any(communicator.all_gather(observer is not None))
    shared = _SharedObserver(observer, communicator) if has_observer else None
    with fit_context():
        if firth or (
            is_unpenalized
            and check_estimability
            and options.loss is None
            and can_check_estimability(dataset, options.fit_intercept)
        ):
            result = fit_unpenalized(dataset, options, start=start, firth=firth, observer=shared)
        else:
            result = fit_penalized(dataset, penalty, options, start, shared)
    if shared and shared.is_stopped:  # A requested stop is not a convergence failure.
        diagnostics = tuple(x for x in result.diagnostics if x.kind != "convergence")
        result = result._replace(diagnostics=diagnostics)
    return communicator.broadcast(result)  # Ranks on different hardware may round differently.


@dataclass
class _SharedObserver:
    """Stops every rank as soon as the observer of any rank returns True."""

    local_observer: Observer | None
    communicator: Communicator
    is_stopped: bool = False

    def __call__(self, model: Coefficients) -> bool:
        should_stop = self.local_observer is not None and self.local_observer(model)
        self.is_stopped = any(self.communicator.all_gather(should_stop))
        return self.is_stopped
