"""The public `Model` that `torchlogit.fit` returns, and `load`."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, Unpack

import msgspec
import polars as pl

from torchlogit.common.arrays import Array
from torchlogit.common.atomic import (
    FilePath,
    open_atomic,
    validate_output_paths,
    validate_output_stream,
)
from torchlogit.common.errors import InputError
from torchlogit.common.forking import make_fork_safe
from torchlogit.common.progress import show_progress
from torchlogit.metrics import Assessment, replace_non_finite
from torchlogit.model.column_names import ColumnNames, parse_column_names
from torchlogit.model.evaluation import evaluate_table
from torchlogit.model.explanations import DEFAULT_REASON_COUNT, parse_explanation_options
from torchlogit.model.prediction import predict_batches, predict_on_grid
from torchlogit.model.predictor import TableClassifier
from torchlogit.model.records import ModelRecord, convert_from_record, convert_to_record
from torchlogit.model.report_data import (
    Comparison,
    Effect,
    FitMetadata,
    ReportData,
    RowContents,
    Tuning,
)
from torchlogit.model.storage import create_damaged_file_error, read_model_file, write_model_file
from torchlogit.tables import (
    Dialect,
    DialectOptions,
    Source,
    convert_like_frame,
    get_output_separator,
    is_path,
    write_csv,
)
lazy from torchlogit.report import describe_model, draw_plot, write_report

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True, repr=False, eq=False)
class Model(TableClassifier):
    """A classifier that was fitted to a table, with its encoders, threshold and test scores.

    The methods that read a table accept the reading options of `fit` as keyword arguments, such as
    `encoding`, `separator` and `na_values`.

    Attributes
    ----------
    excluded : dict
        Maps each column that the model does not use to the reason.
    flagged : dict
        Maps each column that the model uses, but that may leak the target, to the reason.
    blank_targets, zero_weights : int
        The numbers of rows that were skipped for a missing target and for a weight of 0.
    procedure, tuning : FitMetadata, Tuning
        How the model was trained, and the selected penalty with the held-out loss of each alpha.
    comparison : Comparison or None
        The result of `fit(compare="mlp")`.
    train, validation, test : Assessment
        The scores of each subset of the rows. `validation` is None without a validation set.
    baseline : Assessment
        The test scores of always predicting the class frequencies of the training rows.
    """

    excluded: dict[str, str]
    flagged: dict[str, str]
    blank_targets: int
    zero_weights: int
    procedure: FitMetadata
    tuning: Tuning
    comparison: Comparison | None
    train: Assessment
    validation: Assessment | None
    test: Assessment
    baseline: Assessment
    report_data: ReportData
    row_contents: RowContents | None = None
    input_paths: tuple[str, ...] = ()
    """The paths that `fit` read, which `save` and `report` never overwrite. They are not saved."""

    @property
    def alpha(self) -> float:
        """The penalty strength that the model was trained with."""
        return self.tuning.alpha

    @property
    def effects(self) -> tuple[Effect, ...]:
        """The odds ratios of the columns, with the most influential column first."""
        return self.report_data.effects

    @make_fork_safe
    def predict(
        self,
        table: Source,
        *,
        keep: ColumnNames = (),
        explain: bool = False,
        towards: object = None,
        top: int | None = None,
        **dialect: Unpack[DialectOptions],
    ) -> Any:
        """Return a data frame with a prediction for each row of `table`.

        Its columns are those named in `keep`, `prediction`, and `probability`, which is that of the
        positive class. With more than two classes there is a `probability_<class>` for each. It is
        a pandas frame if `table` is one, and otherwise a Polars frame. `explain`, `towards` or
        `top` adds the reasons that the method `explain` describes.
        """
        explanation = parse_explanation_options(self, explain, towards, top)
        batches = predict_batches(
            self, table, parse_column_names(keep), explanation, Dialect(**dialect)
        )
        result_count = 1 + (1 if self.positive is not None else len(self.classes))
        result_count += explanation.reason_count if explanation else 0
        return convert_like_frame(pl.concat(list(batches)), table, result_count)

    def explain(
        self,
        table: Source,
        *,
        keep: ColumnNames = (),
        towards: object = None,
        top: int = DEFAULT_REASON_COUNT,
        **dialect: Unpack[DialectOptions],
    ) -> Any:
        """Return the output of `predict`, with each row's `top` largest feature contributions.

        They are in the columns `reason_1`, `reason_2` and so on. A positive contribution raises
        the log odds of the class `towards`. By default that is the positive class or, with more
        than two classes, the row's predicted class. For an ordinal model it is any higher class.
        """
        return self.predict(table, keep=keep, explain=True, towards=towards, top=top, **dialect)

    @make_fork_safe
    def write_predictions(
        self,
        table: Source,
        output: FilePath | BinaryIO,
        *,
        keep: ColumnNames = (),
        explain: bool = False,
        towards: object = None,
        top: int | None = None,
        progress: bool = False,
        **dialect: Unpack[DialectOptions],
    ) -> int:
        """Write the output of `predict` as CSV in bounded memory, and return the row count."""
        explanation = parse_explanation_options(self, explain, towards, top)
        with show_progress(None, progress) as advance:
            batches = predict_batches(
                self, table, parse_column_names(keep), explanation, Dialect(**dialect), advance
            )
            input_paths = [table] if is_path(table) else []
            if not is_path(output):
                validate_output_stream(output, input_paths)
                return write_csv(batches, output)
            validate_output_paths([output], input_paths)
            separator = get_output_separator(Path(output))
            with open_atomic(output) as file:
                return write_csv(batches, file, separator)

    @make_fork_safe
    def evaluate(
        self, table: Source, *, by: ColumnNames = (), **dialect: Unpack[DialectOptions]
    ) -> Assessment:
        """Score the labeled rows of `table`, with 95% confidence intervals.

        Each level of the columns named in `by` is also scored as a subgroup.
        """
        subgroup_names = parse_column_names(by)
        return evaluate_table(self, self.procedure, table, subgroup_names, Dialect(**dialect))

    def report(self, path: FilePath, *, show_rows: bool = False) -> None:
        """Write a self-contained HTML report. `show_rows` adds the values of some test rows."""
        validate_output_paths([], self.input_paths, report=path)
        write_report(self if show_rows else self._remove_row_data(), path, show_rows)

    def plot(self, name: str, ax: Axes | None = None) -> Axes:
        """Draw one of the report's plots, and return its Matplotlib axes.

        `name` is "roc", "precision_recall", "calibration", "confusion", "threshold",
        "cross_validation", "loss", "effects", "words" or "regions".
        """
        return draw_plot(self, name, ax)

    @make_fork_safe
    def compute_decision_grid(self) -> tuple[tuple[Array, Array], Array]:
        """Return the x and y coordinates of the "regions" plot, and its (y, x, class) scores.

        At each grid point, the class with the highest score is the predicted class.
        """
        if (surface := self.report_data.decision_surface) is None:
            raise InputError("A decision grid needs a model with exactly two numeric columns.")
        return predict_on_grid(self, surface)

    def save(self, path: FilePath) -> None:
        """Write a safetensors file, which `torchlogit.load` opens."""
        validate_output_paths([], self.input_paths, model=path)
        write_model_file(convert_to_record(self._remove_row_data(), ModelRecord), path)

    def to_dict(self) -> dict[str, Any]:
        """Return the results as JSON-compatible values, as `torchlogit fit --json` prints them."""

        def convert_to_builtins(value: object) -> Any:
            return msgspec.to_builtins(convert_to_record(value))

        values = {
            **self.describe_target(),
            "columns": self.schema.column_types,
            "excluded": self.excluded,
            "flagged": self.flagged,
            "blank_targets": self.blank_targets,
            "zero_weights": self.zero_weights,
            "sentinels": self.schema.sentinel_counts,
            **convert_to_builtins(self.procedure),
            "alpha": self.alpha,
            "l1_ratio": self.tuning.l1_ratio,
            "comparison": convert_to_builtins(self.comparison),
            "train": self.train.to_dict(),
            "validation": self.validation and self.validation.to_dict(),
            "test": self.test.to_dict(),
            "baseline": self.baseline.to_dict(),
            "effects": convert_to_builtins(self.effects),
        }
        return replace_non_finite(values)

    def describe_target(self) -> dict[str, Any]:
        """Return the JSON fields that say what the model predicts."""
        return {
            "target": self.target,
            "classes": self.classes,
            "positive": self.positive,
            "threshold": self.threshold,
        }

    def _remove_row_data(self) -> Model:
        """Return a copy without the values of test rows and the names of their files."""
        # A model from a version 1 file has no file numbers, and keeps the names that it stored.
        misclassifications = tuple(
            replace(row, file=None) if row.file_number else row
            for row in self.report_data.misclassifications
        )
        report_data = replace(self.report_data, misclassifications=misclassifications)
        return replace(self, row_contents=None, input_paths=(), report_data=report_data)

    def __repr__(self) -> str:
        return describe_model(self)


def load(path: FilePath) -> Model:
    """Open a file that `Model.save` wrote. Loading runs no code from the file."""
    model: Model = convert_from_record(read_model_file(path), Model)
    try:
        encoders = model.predictor.encoder.encoders
        source_columns = {name for encoder in encoders for name in encoder.source_columns}
        is_consistent = (
            source_columns == model.schema.column_types.keys()
            and model.predictor.has_consistent_shapes(len(model.classes))
            and {model.positive or model.majority, model.majority} <= set(model.classes)
        )
    except LookupError, TypeError, InputError:
        is_consistent = False
    if not is_consistent:
        raise create_damaged_file_error(path, "its schema, layers and classes are inconsistent")
    return model
