"""Average marginal effects of any model, from its mean probabilities at changed design matrices."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from torchlogit.common.arrays import Array
from torchlogit.inference.covariance import compute_delta_errors
from torchlogit.inference.design_matrices import repeat_rows, replace_columns, to_dense
from torchlogit.inference.protocols import Counterfactual

if TYPE_CHECKING:
    from torchlogit.inference.result import Inference

# A central difference that changes the logits by this much has a relative error of about 1e-9.
LOGIT_STEP = 1e-4


def differentiate_mean_probabilities(result: Inference) -> Iterator[tuple[str, Array]]:
    """Yield each effect's name, and its estimate and standard error by reported class."""
    design, classes = result._design, result._reported_classes
    X = repeat_rows(design.X, result._row_copies)

    def compute_means(columns: list[int], values: Array, counterfactual: Counterfactual) -> Array:
        """Return each class's mean probability, followed by its gradient."""
        rows = replace_columns(X, columns, values)
        return np.column_stack(result._compute_risks(rows, counterfactual))[classes]

    variables = zip(design.variable_names, design.iter_variable_changes(), strict=True)
    for variable, (columns, changes, reference, _) in variables:
        levels = [] if reference is None else design.find_levels(variable) or []
        at_levels = [Counterfactual({variable: level}) for level in levels]
        at_reference = (
            None if reference is None else compute_means(columns, reference, at_levels[0])
        )
        for index, (name, change) in enumerate(changes, 1):
            # The extreme rows bound the change in the logits, and use every column that changes.
            extremes = np.zeros((len(columns), X.shape[1]))
            extremes[:, columns] = change[np.abs(change).argmax(0)]
            matrix = np.zeros((len(columns), result.coef.size))
            matrix[:, result._column_indices[0]] = extremes
            logits, gradients = result._evaluate_combinations(matrix)
            if not (np.isfinite(logits).all() and result._is_estimable(extremes).all()):
                yield name, np.full((len(classes), 2), np.nan)
                continue
            if reference is None:
                errors = np.nan_to_num(compute_delta_errors(gradients, result._covariance))
                step = LOGIT_STEP / ((np.abs(logits) + errors).max() or 1)
                values = to_dense(X[:, columns])
                high, low = (
                    compute_means(
                        columns, values + x * change, Counterfactual(increments={variable: x})
                    )
                    for x in (step, -step)
                )
                means = (high - low) / (2 * step)
            else:
                means = compute_means(columns, reference + change, at_levels[index]) - at_reference
            yield name, np.c_[means[:, 0], compute_delta_errors(means[:, 1:], result._covariance)]
