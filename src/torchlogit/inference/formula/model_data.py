"""`ModelData`, the input of every model that `logit` fits."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from torchlogit.common.progress import ProgressCallback
from torchlogit.data import Dataset
from torchlogit.inference.covariance import CovarianceOptions
from torchlogit.inference.formula.design import FormulaDesign
from torchlogit.inference.formula.groups import GroupDesign


@dataclass(frozen=True)
class ModelData:
    """A formula evaluated on the rows without a missing value."""

    formula: str
    classes: tuple[Any, ...]
    """The outcome's levels, with the reference or the lowest level first."""
    dataset: Dataset
    """X without an intercept column, the class indices, the weights and the total offset."""
    design: FormulaDesign
    groups: GroupDesign
    covariance_options: CovarianceOptions
    dropped_rows: int
    row_copies: int
    """2 for grouped binomial data, whose rows are fitted once as successes and once as failures."""
    row_index: pd.Index
    """The labels of the input rows that are fitted."""
    report_progress: ProgressCallback
    """To be called once in each iteration. A result must not keep it, as it cannot be pickled."""

    def get_result_fields(self) -> dict[str, Any]:
        """Return the keyword arguments that every subclass of `Inference` takes."""
        return {
            "classes": self.classes,
            "_design": self.design,
            "_covariance_options": self.covariance_options,
            "formula": self.formula,
            "dropped_rows": self.dropped_rows,
        }
