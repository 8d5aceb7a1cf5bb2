"""The results of a table fit as plain values, which the model file stores and the report shows.

`records` converts these classes by position, so their fields must not be reordered.
"""

from dataclasses import dataclass

from torchlogit.metrics import CalibrationCurve, RankingCurve

type Floats = tuple[float, ...]
type CellValue = float | str | None


@dataclass(frozen=True)
class FitMetadata:
    """How a model was trained and validated. `group`, `time` and `weights` are column names."""

    model: str
    seed: int
    folds: int
    """The number of cross-validation folds, which is 1 with a validation set."""
    group: str | None
    time: str | None
    weights: str | None
    separate_test: bool
    threshold_from_costs: bool
    refitted: bool
    streamed_rows: int | None = None
    """The number of training rows, if they were streamed from disk."""
    tuning_rows: int | None = None
    """The number of training rows that hyperparameter tuning used."""
    duplicate_rows: int = 0
    """The number of rows that the split kept together with a duplicate."""


@dataclass(frozen=True)
class Tuning:
    """The selected penalty, and the held-out log loss of each alpha that was evaluated."""

    alpha: float
    l1_ratio: float
    alphas: Floats = ()
    losses: Floats = ()
    standard_errors: Floats = ()


@dataclass(frozen=True)
class LossCurve:
    """The mean penalized loss at each solver iteration, or an MLP's losses by epoch on one fold."""

    training: Floats
    validation: Floats = ()
    best_epoch: int = 0


@dataclass(frozen=True)
class ThresholdCurve:
    """The scores at each decision threshold, on the held-out folds or the validation set."""

    thresholds: Floats
    precision: Floats
    recall: Floats
    macro_f1: Floats


@dataclass(frozen=True)
class Comparison:
    """The held-out log losses of both model types, and the standard error of their difference."""

    logistic_loss: float
    mlp_loss: float
    standard_error: float
    is_mlp_better: bool


@dataclass(frozen=True)
class Effect:
    """The odds ratio of class `label` against class `versus` for a `change` in one column.

    `low` and `high` are its 95% confidence interval, which only an unpenalized logistic
    regression has.
    """

    column: str
    change: str
    label: str
    versus: str
    odds_ratio: float
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True)
class TopWords:
    """The terms of a text column that increase the logit of class `label` most.

    `weights` holds each term's derivative of that logit minus the mean logit of the other classes.
    """

    column: str
    label: str
    terms: tuple[str, ...]
    weights: Floats


@dataclass(frozen=True)
class Misclassification:
    """A test row whose predicted class is wrong."""

    row: int
    """The row number in its file, as a spreadsheet would show it."""
    actual: str
    predicted: str
    probability: float
    """The probability of the predicted class."""
    file: str | None = None
    """The row's file, if the table is a directory. It may be personal data, so it is not saved."""
    file_number: int | None = None
    """The file's position in the reading order, from 1."""


@dataclass(frozen=True)
class DecisionSurface:
    """The plot limits of a model's two numeric columns, and a typical value of every column."""

    ranges: dict[str, tuple[float, float]]
    typical_values: dict[str, CellValue]


@dataclass(frozen=True)
class ReportData:
    """Everything that the report shows besides the scores."""

    loss_curve: LossCurve
    ranking_curves: tuple[RankingCurve, ...]
    calibration: CalibrationCurve
    threshold_curve: ThresholdCurve | None
    effects: tuple[Effect, ...]
    top_words: tuple[TopWords, ...]
    misclassifications: tuple[Misclassification, ...]
    decision_surface: DecisionSurface | None


@dataclass(frozen=True)
class RowContents:
    """The values of individual test rows, which are never saved."""

    misclassified_rows: tuple[dict[str, str], ...]
    points: tuple[tuple[float, float, int], ...]
    """The (x, y, class index) of the rows that are plotted over the decision surface."""
