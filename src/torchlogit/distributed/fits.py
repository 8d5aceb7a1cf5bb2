"""The estimators, inference and the table workflow, as collective calls that every rank makes."""

from typing import TYPE_CHECKING, Any

import numpy as np
from torch.distributed import ProcessGroup

from torchlogit.common.errors import InputError
from torchlogit.distributed.process_group import TorchCommunicator
lazy from torchlogit import inference
lazy from torchlogit.data import to_host
lazy from torchlogit.estimators import SingleFitClassifier
lazy from torchlogit.tables import is_path
lazy from torchlogit.workflow import fit_across_ranks

if TYPE_CHECKING:
    from torchlogit.model import Model

# The estimator's parameters that may differ between ranks, since they do not affect the result.
_LOCAL_PARAMETERS = {"device", "verbose", "random_state"}


def fit[Estimator: SingleFitClassifier](
    estimator: Estimator,
    X_local: Any,
    y_local: Any = None,
    sample_weight: Any = None,
    offset: Any = None,
    *,
    group: ProcessGroup | None = None,
) -> Estimator:
    """Fit `estimator` to the rows of all ranks, and return it. Every rank gets the same model.

    A rank may have no rows, rows of one class only, or a source of chunks. Invalid input on one
    rank raises the same `InputError` on all. If a rank exits, the others raise `RankError`.
    """
    communicator = TorchCommunicator(group)

    def get_shared_parameters() -> dict[str, Any]:
        if not isinstance(estimator, SingleFitClassifier):
            raise InputError(
                "estimator must be torchlogit's LogisticRegression or OrdinalLogisticRegression, "
                f"but it is {estimator!r}."
            )
        parameters = {"estimator": type(estimator).__name__, **estimator.get_params()}
        return {name: to_host(x) for name, x in parameters.items() if name not in _LOCAL_PARAMETERS}

    _validate_equal_arguments(communicator.run_and_gather(get_shared_parameters))
    return estimator._fit_on_ranks(communicator, X_local, y_local, sample_weight, offset, {})


def infer(
    model: Any, X_local: Any, y_local: Any, *, group: ProcessGroup | None = None, **options: Any
) -> inference.Inference:
    """Run `torchlogit.infer`, with its options, on the rows of all ranks.

    A cluster may span ranks. Every rank must call the methods of the result that read the rows
    again: `lr_tests`, `lr_model`, `marginal_effects`, `auc`, and profile intervals.
    """
    communicator = TorchCommunicator(group)
    shared_options = {name: options.get(name) for name in ("weight_kind", "cov")}
    _validate_equal_arguments(communicator.all_gather(shared_options))
    return inference.infer_across_ranks(model, X_local, y_local, communicator, **options)


def fit_table(
    table: Any, target: str, *, process_group: ProcessGroup | None = None, **options: Any
) -> Model:
    """Run `torchlogit.fit` on a directory that every rank can read. Each rank reads some files."""
    communicator = TorchCommunicator(process_group)
    test = options.get("test")
    if not all(communicator.all_gather(is_path(table) and (test is None or is_path(test)))):
        raise InputError(
            "table and test must be paths, not data frames, since the ranks divide their files."
        )
    shared_options = options | {"target": target, "progress": None}
    _validate_equal_arguments(communicator.all_gather(shared_options))
    return fit_across_ranks(table, target, communicator, **options)


def _validate_equal_arguments(arguments_by_rank: list[dict[str, Any]]) -> None:
    expected = arguments_by_rank[0]
    for rank, arguments in enumerate(arguments_by_rank):
        for name in sorted(arguments.keys() | expected.keys()):
            if not _is_equal(value := arguments.get(name), expected.get(name)):
                raise InputError(
                    f"Rank {rank} has {name}={value!r}, but rank 0 has {expected.get(name)!r}."
                )


def _is_equal(left: Any, right: Any) -> bool:
    if isinstance(left, list | tuple) and isinstance(right, list | tuple):
        return len(left) == len(right) and all(map(_is_equal, left, right, strict=True))
    return np.array_equal(to_host(left), to_host(right))
