"""Decision curve analysis (Vickers and Elkin, 2006)."""

from typing import TYPE_CHECKING, Any

import numpy as np

from torchlogit.common.arrays import Array
from torchlogit.common.errors import InputError, reraise_as_input_error
from torchlogit.inference.result_table import ResultTable
lazy from torchlogit.report import draw_decision_curve

if TYPE_CHECKING:
    from matplotlib.axes import Axes

DEFAULT_THRESHOLDS = np.arange(1, 100) / 100
MAX_THRESHOLDS = 1000  # Each resample stores a net benefit for each threshold.
_MAX_PRINTED_ROWS = 20


def read_thresholds(thresholds: Any) -> Array:
    """Return the validated `thresholds`, or the default ones for None."""
    if thresholds is None:
        return DEFAULT_THRESHOLDS.copy()
    with reraise_as_input_error("thresholds", TypeError):
        values = np.array(thresholds, float, ndmin=1)
    if values.ndim != 1 or not 1 <= len(values) <= MAX_THRESHOLDS:
        raise InputError(
            f"thresholds must be a list of 1 to {MAX_THRESHOLDS:,} probabilities, but its shape "
            f"is {values.shape}."
        )
    if len(invalid := values[~((values > 0) & (values < 1))]):
        raise InputError(f"thresholds must be above 0 and below 1, but one is {invalid[0]:g}.")
    return values


class DecisionCurve(ResultTable):
    """The net benefit of treating the rows whose risk is at least each `threshold`.

    It is (true positives - false positives * threshold / (1 - threshold)) / observations. The
    columns are `threshold`, `net_benefit`, `treat_all` and `treat_none`, and after a bootstrap
    also `corrected`, which is `net_benefit` less its optimism.
    """

    _scalar_names = "event", "prevalence"
    _decimals = 4

    def __init__(
        self,
        event: str,
        prevalence: float,
        thresholds: Array,
        net_benefit: Array,
        corrected: Array | None = None,
    ) -> None:
        self.event, self.prevalence = event, prevalence
        columns = {"threshold": thresholds, "net_benefit": net_benefit}
        notes = ["The net benefit is that of the fitted rows, so it is optimistic."]
        if corrected is not None:
            columns["corrected"] = corrected
            notes = ["The corrected net benefit subtracts the bootstrap's estimate of optimism."]
        columns["treat_all"] = prevalence - (1 - prevalence) * thresholds / (1 - thresholds)
        columns["treat_none"] = np.zeros(len(thresholds))
        self._row_step = -(-len(thresholds) // _MAX_PRINTED_ROWS)
        if self._row_step > 1:
            notes.append(f"One in {self._row_step} thresholds is shown. to_pandas() has them all.")
        header = [f"Decision curve for the risk of {event}, whose prevalence is {prevalence:.3g}"]
        super().__init__(columns, header, notes)

    def _get_printed_columns(self) -> dict[str, Any]:
        rows = slice(self._row_step - 1, None, self._row_step)
        columns = {name: values[rows] for name, values in self.columns.items()}
        return columns | {"threshold": [f"{x:g}" for x in self.threshold[rows]]}

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw the net benefit of the model, of treating all rows and of treating none."""
        return draw_decision_curve(self, ax)
