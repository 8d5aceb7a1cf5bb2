"""The schema of the model file, and its conversion to and from the runtime classes.

A record's field names are keys in the file and in `--json` output, so they never change. A new
field goes last, with a default under which an older file predicts as it did.

`_RUNTIME_CLASSES` pairs each record with a dataclass, and their fields correspond by position. A
dataclass and its fields can therefore be renamed freely, but not reordered.
"""

import dataclasses
from typing import Any, Literal

import msgspec
import polars as pl

from torchlogit import metrics, tables
from torchlogit.common.arrays import Array
from torchlogit.model import predictor, report_data

type Floats = tuple[float, ...]
type Bounds = tuple[float, float]


class Record(msgspec.Struct, frozen=True):
    """The base class of the JSON objects in a model file."""


class SchemaRecord(Record, frozen=True):
    kinds: dict[str, Literal["number", "date", "category", "text"]]
    notations: dict[str, str]
    lenient: tuple[str, ...]
    ranges: dict[str, Bounds]
    units: dict[str, str]
    na_values: dict[str, tuple[str, ...]] = {}
    sentinel_bounds: dict[str, Bounds] = {}
    first_years: dict[str, int] = {}
    case_sensitive: tuple[str, ...] = ()
    sentinel_counts: dict[str, int] = {}
    target_na_values: tuple[str, ...] = ()


class NumberEncoderRecord(Record, frozen=True):
    column: str
    mean: float
    scale: float
    indicator: bool
    bounds: Bounds | None = None
    missing_fraction: float | None = None
    max_deviation: float = 0.0


class CategoryEncoderRecord(Record, frozen=True):
    column: str
    levels: tuple[str, ...]
    missing_fraction: float | None = None
    pooled_fraction: float = 0.0


class SplineEncoderRecord(Record, frozen=True):
    column: str
    knots: Floats


class VocabularyRecord(Record, frozen=True):
    words: pl.Series
    terms: Array


class TextEncoderRecord(Record, frozen=True):
    column: str
    bag: Literal["tfidf", "counts", "binary"]
    vocabulary: VocabularyRecord
    idf: Array
    missing_fraction: float | None = None


class ColumnEncoderRecord(Record, frozen=True):
    numbers: tuple[NumberEncoderRecord, ...]
    categories: tuple[CategoryEncoderRecord, ...]
    splines: tuple[SplineEncoderRecord, ...]
    pairs: tuple[tuple[str, str], ...]
    texts: tuple[TextEncoderRecord, ...]


class LayerRecord(Record, frozen=True):
    weight: Array
    bias: Array


class PredictorRecord(Record, frozen=True):
    design: ColumnEncoderRecord
    layers: tuple[LayerRecord, ...]
    means: Array
    thresholds: Array | None = None


class FitMetadataRecord(Record, frozen=True):
    model: str
    seed: int
    folds: int
    group: str | None
    time: str | None
    weights: str | None
    separate_test: bool
    threshold_from_costs: bool
    refitted: bool
    streamed_rows: int | None = None
    tuning_rows: int | None = None
    duplicate_rows: int = 0


class TuningRecord(Record, frozen=True):
    alpha: float
    l1_ratio: float
    alphas: Floats = ()
    losses: Floats = ()
    errors: Floats = ()


class ComparisonRecord(Record, frozen=True):
    logistic_loss: float
    mlp_loss: float
    standard_error: float
    worth_it: bool


class AssessmentRecord(Record, frozen=True):
    rows: int
    accuracy: float
    baseline_accuracy: float
    auc: float
    log_loss: float
    confusion: tuple[tuple[int | float, ...], ...]
    average_precision: float
    brier: float
    calibration_slope: float
    intervals: dict[str, Bounds] = {}
    class_intervals: dict[str, tuple[Bounds, ...]] = {}
    subgroups: dict[str, dict[str, AssessmentRecord]] = {}


class LossCurveRecord(Record, frozen=True):
    training: Floats
    validation: Floats = ()
    best_epoch: int = 0


class RankingCurveRecord(Record, frozen=True):
    code: int
    false_alarms: Floats
    recall: Floats
    precision: Floats


class CalibrationRecord(Record, frozen=True):
    claimed: Floats
    observed: Floats


class ThresholdCurveRecord(Record, frozen=True):
    thresholds: Floats
    precision: Floats
    recall: Floats
    macro_f1: Floats


class EffectRecord(Record, frozen=True):
    column: str
    change: str
    label: str
    versus: str
    odds_ratio: float
    low: float | None = None
    high: float | None = None


class TopWordsRecord(Record, frozen=True):
    column: str
    label: str
    terms: tuple[str, ...]
    weights: Floats


class MisclassificationRecord(Record, frozen=True):
    row: int
    actual: str
    predicted: str
    probability: float
    file: str | None = None
    file_number: int | None = None


class DecisionSurfaceRecord(Record, frozen=True):
    ranges: dict[str, Bounds]
    typical: dict[str, float | str | None]


class ReportDataRecord(Record, frozen=True):
    loss: LossCurveRecord
    rankings: tuple[RankingCurveRecord, ...]
    calibration: CalibrationRecord
    trade_off: ThresholdCurveRecord | None
    effects: tuple[EffectRecord, ...]
    words: tuple[TopWordsRecord, ...]
    mistakes: tuple[MisclassificationRecord, ...]
    plane: DecisionSurfaceRecord | None


class ModelRecord(Record, frozen=True):
    """The root object, whose runtime class is `Model`. Its last two fields are saved empty."""

    target: str
    classes: tuple[str, ...]
    label_type: Literal["text", "integer", "float", "boolean"]
    positive: str | None
    threshold: float | None
    majority: str
    schema: SchemaRecord
    predictor: PredictorRecord
    excluded: dict[str, str]
    flagged: dict[str, str]
    blank_targets: int
    zero_weights: int
    procedure: FitMetadataRecord
    tuning: TuningRecord
    comparison: ComparisonRecord | None
    train: AssessmentRecord
    validation: AssessmentRecord | None
    test: AssessmentRecord
    baseline: AssessmentRecord
    findings: ReportDataRecord
    row_contents: None = None
    input_paths: tuple[str, ...] = ()


_RUNTIME_CLASSES: dict[type[Record], type] = {
    SchemaRecord: tables.Schema,
    NumberEncoderRecord: tables.NumberEncoder,
    CategoryEncoderRecord: tables.CategoryEncoder,
    SplineEncoderRecord: tables.SplineEncoder,
    VocabularyRecord: tables.Vocabulary,
    TextEncoderRecord: tables.TextEncoder,
    ColumnEncoderRecord: tables.ColumnEncoder,
    LayerRecord: predictor.Layer,
    PredictorRecord: predictor.Predictor,
    FitMetadataRecord: report_data.FitMetadata,
    TuningRecord: report_data.Tuning,
    ComparisonRecord: report_data.Comparison,
    AssessmentRecord: metrics.Assessment,
    LossCurveRecord: report_data.LossCurve,
    RankingCurveRecord: metrics.RankingCurve,
    CalibrationRecord: metrics.CalibrationCurve,
    ThresholdCurveRecord: report_data.ThresholdCurve,
    EffectRecord: report_data.Effect,
    TopWordsRecord: report_data.TopWords,
    MisclassificationRecord: report_data.Misclassification,
    DecisionSurfaceRecord: report_data.DecisionSurface,
    ReportDataRecord: report_data.ReportData,
}
_RECORD_CLASSES = {runtime: record for record, runtime in _RUNTIME_CLASSES.items()}


def convert_to_record(value: Any, record_class: type[Record] | None = None) -> Any:
    """Return `value` with each dataclass in it replaced by its record.

    Pass `record_class` for a `Model`, which `_RUNTIME_CLASSES` omits to avoid a circular import.
    """
    if record_class := record_class or _RECORD_CLASSES.get(type(value)):
        fields = zip(record_class.__struct_fields__, dataclasses.fields(value), strict=True)
        return record_class(**{key: convert_to_record(getattr(value, x.name)) for key, x in fields})
    if isinstance(value, dict):
        return {key: convert_to_record(item) for key, item in value.items()}
    return tuple(map(convert_to_record, value)) if isinstance(value, tuple) else value


def convert_from_record(value: Any, runtime_class: type | None = None) -> Any:
    """Return `value` with each record in it replaced by its dataclass.

    Pass `runtime_class` for a `ModelRecord`.
    """
    if runtime_class := runtime_class or _RUNTIME_CLASSES.get(type(value)):
        return runtime_class(*map(convert_from_record, msgspec.structs.astuple(value)))
    if isinstance(value, dict):
        return {key: convert_from_record(item) for key, item in value.items()}
    return tuple(map(convert_from_record, value)) if isinstance(value, tuple) else value
