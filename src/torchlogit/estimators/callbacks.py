"""Report the progress of a fit to scikit-learn's callbacks."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sklearn.callback import with_callbacks
from sklearn.utils.metadata_routing import MetadataRouter

from torchlogit.data import Dataset
from torchlogit.estimators.parameters import is_routing_enabled
from torchlogit.fitting import Coefficients

_BEGIN_HOOK, _END_HOOK = "on_fit_task_begin", "on_fit_task_end"


class FitCallbacks:
    """Reports one fit to the callbacks as a root task, with a subtask for each iteration or fold.

    The constructor calls each callback's `setup`, and then its `on_fit_task_begin` for the root.
    """

    def __init__(
        self,
        estimator: Any,
        X: Any,
        y: Any,
        dataset: Dataset,
        metadata: dict[str, Any],
        max_subtasks: int | None,
    ) -> None:
        self._estimator, self._dataset, self._data = estimator, dataset, {"X": X, "y": y}
        self._iteration_task: Any = None
        self._root_task = estimator._init_callback_context(max_subtasks=max_subtasks)
        weights = None if dataset.stream else dataset.weights
        if is_routing_enabled():
            router = estimator._add_callback_routing(MetadataRouter(owner=estimator))
            routed = router.route_params(caller="fit", params=metadata | {"sample_weight": weights})
            self._metadata = routed.callback
        else:
            self._metadata = estimator._get_manual_callback_params(weights)
        self._root_task.call_on_fit_task_begin(**self._get_arguments(_BEGIN_HOOK))

    def observe_iteration(self, model: Coefficients) -> bool:
        """End any iteration subtask, and begin the next unless returning True to stop the fit."""
        attributes = self._estimator._get_fitted_attributes(self._dataset, model)
        if hasattr(self._estimator, "feature_names_in_"):  # It may belong to the previous fit.
            attributes.setdefault("feature_names_in_", None)
        task, self._iteration_task = self._iteration_task, None
        if task is not None and task.call_on_fit_task_end(
            **self._get_arguments(_END_HOOK), reconstruction_attributes=attributes
        ):
            return True
        self._iteration_task = self._begin_subtask("iteration", attributes)
        return False

    def end_iterations(self) -> None:
        """End the last subtask, in which the solver took no further step."""
        if self._iteration_task is not None:
            self._iteration_task.call_on_fit_task_end(estimator=self._estimator)

    @contextmanager
    def report_fold(self) -> Iterator[None]:
        """Report the enclosed code as the subtask of one fold, which no callback can stop."""
        task = self._begin_subtask("fold", None)
        yield
        task.call_on_fit_task_end(estimator=self._estimator)

    def end_fit(self) -> None:
        """End the root task. The estimator must have its fitted attributes."""
        self._root_task.call_on_fit_task_end(
            **self._get_arguments(_END_HOOK), reconstruction_attributes={}
        )

    def _begin_subtask(self, name: str, attributes: dict[str, Any] | None) -> Any:
        return self._root_task.subcontext(task_name=name).call_on_fit_task_begin(
            **self._get_arguments(_BEGIN_HOOK), reconstruction_attributes=attributes
        )

    def _get_arguments(self, hook: str) -> dict[str, Any]:
        return {"estimator": self._estimator, "metadata": self._metadata[hook], **self._data}


def has_callbacks(estimator: Any) -> bool:
    return hasattr(estimator, "_skl_callbacks")


def tear_down_callbacks(estimator: Any) -> None:
    """Call each callback's `teardown`, however the fit has ended.

    `with_callbacks` does not decorate `fit`, because warnings would then be attributed to its
    wrapper instead of the user's code.
    """
    if has_callbacks(estimator):
        with_callbacks(lambda _: None)(estimator)
