"""The entry points of a table fit: `torchlogit.fit`, its distributed form, and the demo."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from torchlogit.common.communicator import LOCAL_COMMUNICATOR, Communicator
from torchlogit.common.errors import InputError
from torchlogit.common.forking import make_fork_safe
from torchlogit.common.progress import show_progress
from torchlogit.common.resources import get_available_memory
from torchlogit.model import ColumnNames, Model
from torchlogit.tables import (
    ColumnType,
    MissingValues,
    Source,
    TermWeighting,
    estimate_fit_bytes,
    is_path,
)
from torchlogit.workflow.disk_store import open_disk_storage
from torchlogit.workflow.preparation import prepare_data
from torchlogit.workflow.settings import FitSettings, parse_settings
from torchlogit.workflow.stores import InMemoryStore
from torchlogit.workflow.training import build_model

_MIN_STREAMED_BYTES = 2e8  # A fit with a smaller memory estimate is not streamed by default.
_MAX_IMPORT_BYTES = 8e9  # A bound on the address space for importing the solvers or PyTorch.
_BREAST_CANCER_MEASUREMENTS = (
    "radius",
    "texture",
    "perimeter",
    "area",
    "smoothness",
    "compactness",
    "concavity",
    "concave points",
    "symmetry",
    "fractal dimension",
)


@make_fork_safe
def fit(
    table: Source,
    target: str,
    *,
    positive: object = None,
    ordinal: Iterable[Any] | bool | None = None,
    use: ColumnNames = (),
    drop: ColumnNames = (),
    types: Mapping[str, ColumnType] | None = None,
    bag: TermWeighting = "tfidf",
    splines: bool | ColumnNames = False,
    interactions: bool | Iterable[str | tuple[str, str]] = False,
    split: str | Sequence[float] | None = None,
    test: Source | None = None,
    group: str | bool | None = None,
    time: str | None = None,
    seed: int = 42,
    weights: str | None = None,
    alpha: float | None = None,
    l1_ratio: float = 0.0,
    rule: str = "best",
    cost: Mapping[str, float] | str | None = None,
    model: str = "logistic",
    hidden: Sequence[int] | str = (32, 32),
    compare: str | None = None,
    by: ColumnNames = (),
    refit: bool = False,
    encoding: str | None = None,
    decimal: str | None = None,
    date_order: str | None = None,
    separator: str | None = None,
    header: bool = True,
    column_names: Iterable[str] | str | None = None,
    na_values: MissingValues | None = None,
    keep_sentinels: bool = False,
    case_sensitive: bool | None = None,
    stream: bool | None = None,
    progress: bool = False,
) -> Model:
    """Train a classifier on a raw table, and score it on held-out test rows.

    It detects the column types, encodes the columns, splits the rows, and selects the penalty and
    the decision threshold by cross-validation. It raises `InputError` if the table or an option
    cannot be used.

    Parameters
    ----------
    table : path or data frame
        A file such as CSV, Parquet or Excel, a directory of files, or a pandas or Polars frame.
    target : str
        The column to predict.
    positive : class label or None
        The positive class of a binary target. By default it is the larger number or the
        affirmative label, and otherwise the rarer class.
    ordinal : list, True or None
        Fits proportional odds to ordered classes. It lists them from lowest to highest, or is True
        if the target is numeric or an ordered categorical.
    use, drop : column names
        The columns to keep although they would be excluded, and the columns to exclude.
    types : dict or None
        Maps a column to "number", "category", "date" or "text", overriding the detected type.
    bag : "tfidf", "counts" or "binary"
        The term weighting of text columns.
    splines : bool or column names
        The numeric and date columns that get a spline, or True for all of them.
    interactions : bool or pairs of column names
        The pairs that get an interaction, such as `["age:income"]`, or True for all pairs.
    split : str, sequence of numbers or None
        The percentages of training and test rows ("80/20" by default), or of training, validation
        and test rows ("60/20/20"). With `test`, two percentages are for training and validation.
    test : path, data frame or None
        A separate test table, which replaces the test split.
    group : str, False or None
        Rows with the same value in this column stay in the same subset and fold. By default an ID
        column with repeated values is detected and used. False disables grouping.
    time : str or None
        A column that orders the rows, so that held-out rows are later than the training rows.
    seed : int
        The seed of the split, of the folds and of an MLP's training.
    weights : str or None
        A column of sample weights.
    alpha, l1_ratio : float
        The penalty, as in `LogisticRegression`. By default `alpha` minimizes the held-out log loss,
        or is 1 for an MLP.
    rule : "best" or "1se"
        "1se" selects the largest `alpha` whose loss is within one standard error of the lowest.
    cost : dict, str or None
        The costs of a false negative and a false positive, such as `{"fn": 5, "fp": 1}` or
        "fn=5,fp=1". They determine the decision threshold.
    model : "logistic" or "mlp"
        The type of model to train: a logistic regression or a multilayer perceptron (MLP).
    hidden : sequence of int
        The widths of an MLP's hidden layers.
    compare : "mlp" or None
        Test whether an MLP has a lower held-out log loss than the logistic regression. The test
        rows are not used.
    by : column names
        Also score the test rows separately for each level of these columns.
    refit : bool
        After scoring, train the model again on all rows.
    encoding, decimal, date_order : str or None
        The text encoding, decimal mark and date order, such as "cp1250", "," and "dmy". By default
        they are detected.
    separator : str or None
        The field separator of a text file. By default it is detected.
    header : bool
        False if the first row of the file is data.
    column_names : list of str or None
        Replaces the names in the header, or names the columns of a file without one.
    na_values : list, dict or None
        Additional missing values, for all columns or by column: `[-9]` or `{"age": [98, 99]}`.
    keep_sentinels : bool
        Read detected sentinel values, such as -999, as numbers instead of missing values.
    case_sensitive : bool or None
        Whether levels that differ only in letter case are distinct. By default it is inferred.
    stream : bool or None
        Keep the table on disk and process it in batches. By default a table is streamed if it
        would not fit in memory.
    progress : bool
        Show a progress bar on standard error.
    """
    return _fit_table(locals(), LOCAL_COMMUNICATOR)


@make_fork_safe
def fit_across_ranks(
    table: Source, target: str, communicator: Communicator, **options: Any
) -> Model:
    """Run `fit` on files that are sharded across the ranks. All ranks must call this."""
    arguments = inspect.signature(fit).bind(table, target, **options)
    arguments.apply_defaults()
    return _fit_table(arguments.arguments, communicator)


def _fit_table(arguments: Mapping[str, Any], communicator: Communicator) -> Model:
    """Fit a table, where `arguments` maps every parameter of `fit` to its value."""
    table, stream, settings = arguments["table"], arguments["stream"], parse_settings(arguments)
    stream = communicator.size > 1 or (
        _exceeds_memory(table, settings) if stream is None else stream
    )
    if stream and settings.model != "logistic":
        raise InputError(
            "An MLP needs the table in the memory of one process, so it cannot be streamed or "
            "distributed. Use fewer rows."
        )
    storage = open_disk_storage(communicator) if stream else nullcontext(InMemoryStore)
    with show_progress(None, arguments["progress"]) as advance, storage as create_store:
        model = build_model(prepare_data(table, settings, create_store, advance), settings, advance)
    input_paths = tuple(str(Path(x).absolute()) for x in (table, settings.test) if is_path(x))
    return replace(model, input_paths=input_paths)


def _exceeds_memory(table: Source, settings: FitSettings) -> bool:
    """Return whether an in-memory fit is estimated to need more memory than is available."""
    required = estimate_fit_bytes(table) + estimate_fit_bytes(settings.test)
    if required < _MIN_STREAMED_BYTES or required + _MAX_IMPORT_BYTES < get_available_memory():
        return False
    # The libraries that training needs count against the limit too, so load them first.
    needs_pytorch = settings.model == "mlp" or settings.compare
    import_module("torchlogit.workflow.mlp" if needs_pytorch else "torchlogit.workflow.logistic")
    return required > get_available_memory()


def demo() -> Model:
    """Fit the Wisconsin breast cancer data, which has 30 measurements of each of 569 tumors."""
    return fit(load_breast_cancer(), "diagnosis", positive="malignant")


def load_breast_cancer() -> pl.DataFrame:
    """Read scikit-learn's copy of the data directly, because importing that package is slow."""
    package = find_spec("sklearn")
    assert package is not None  # scikit-learn is a dependency.
    path = Path(str(package.origin)).parent / "datasets" / "data" / "breast_cancer.csv"
    header, *lines = path.read_text().splitlines()
    _, _, *classes = header.split(",")  # The header has the shape, and then the class names.
    values = np.loadtxt(lines, delimiter=",")
    names = [
        template.format(measurement)
        for template in ("mean {}", "{} error", "worst {}")
        for measurement in _BREAST_CANCER_MEASUREMENTS
    ]
    diagnosis = pl.Series("diagnosis", classes).gather(values[:, -1].astype(int))
    return pl.DataFrame(values[:, :-1], schema=names, orient="row").with_columns(diagnosis)
