"""`path`: the coefficients at many values of alpha."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torchlogit.common.arrays import Array
from torchlogit.common.errors import InputError
from torchlogit.data import build_dataset
from torchlogit.estimators.parameters import build_fit_options, validate_parameters
from torchlogit.fitting import build_penalty, fit_path, issue_warnings, read_alpha_grid
from torchlogit.solvers import DEFAULT_MAX_ITER, DEFAULT_TOL, Solution
lazy from torchlogit.report import draw_path

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True, eq=False)
class Path:
    """A regularization path: `coefs[i]` and `intercepts[i]` are the fit at `alphas[i]`."""

    alphas: Array
    coefs: Array
    """The shape is (alphas, 1, features) for two classes, else (alphas, classes, features)."""
    intercepts: Array
    classes: Array
    feature_names: list[str] | None
    solutions: tuple[Solution, ...]

    def plot(self, ax: Axes | None = None, label: Any = None) -> Axes:
        """Draw each coefficient against alpha, for the class `label` (by default the last)."""
        classes = self.classes.tolist()[-self.coefs.shape[1] :]
        if label is not None and label not in classes:
            raise InputError(f"label must be one of {classes}, but it is {label!r}.")
        output = -1 if label is None else classes.index(label)
        title = f"coefficient for class {classes[output]}"
        return draw_path(self.alphas, self.coefs[:, output], self.feature_names, title, ax)


def path(
    X: Any,
    y: Any,
    *,
    alphas: Any = 100,
    l1_ratio: float = 1.0,
    min_ratio: float | None = None,
    penalty_factor: Any = None,
    bounds: Any = None,
    sample_weight: Any = None,
    offset: Any = None,
    class_weight: Any = None,
    fit_intercept: bool = True,
    tol: float = DEFAULT_TOL,
    max_iter: int = DEFAULT_MAX_ITER,
    device: Any = None,
    verbose: int = 0,
) -> Path:
    """Fit `LogisticRegression` at each of `alphas`, much faster than one at a time.

    `alphas` is a list of values, or their count. A count gives a geometric sequence from the alpha
    at which the first coefficient becomes nonzero, down to `min_ratio` times that: by default 1e-3,
    or 1e-2 with more columns than rows. `verbose` shows a progress bar. The other arguments are
    those of the estimator and of its `fit`.
    """
    options = {"fit_intercept": fit_intercept, "tol": tol, "max_iter": max_iter, "verbose": verbose}
    validate_parameters({"min_ratio": min_ratio, "class_weight": class_weight, **options})
    grid = read_alpha_grid("alphas", alphas)
    dataset = build_dataset(
        X,
        y,
        sample_weight=sample_weight,
        offset=offset,
        class_weight=class_weight,
        device=device,
        streaming=False,
    )
    penalty = build_penalty(dataset, 1.0, l1_ratio, penalty_factor, bounds)
    grid, models, solutions, diagnostics = fit_path(
        dataset, penalty, grid, build_fit_options(options), min_ratio=min_ratio
    )
    issue_warnings(diagnostics)
    return Path(
        grid, models.coef, models.intercept, dataset.classes, dataset.feature_names, solutions
    )
