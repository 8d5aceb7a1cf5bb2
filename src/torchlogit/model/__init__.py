"""The fitted table model: its predictions, explanations, evaluation and file format."""

lazy from torchlogit.model.column_names import ColumnNames, find_columns, parse_column_names
lazy from torchlogit.model.duplicates import (
    MAX_GROUP_FRACTION,
    DuplicateFinder,
    DuplicateLinks,
    RowHashes,
    merge_groups,
    read_groups,
    read_optional_groups,
)
lazy from torchlogit.model.evaluation import LabeledRowFilter, assess_with_subgroups, format_value
lazy from torchlogit.model.model import Model, load
lazy from torchlogit.model.predictor import (
    DecisionRule,
    Layer,
    Predictor,
    build_column_from_values,
    expand_binary_logits,
    log_softmax,
)
lazy from torchlogit.model.report_data import (
    CellValue,
    Comparison,
    DecisionSurface,
    Effect,
    FitMetadata,
    LossCurve,
    Misclassification,
    ReportData,
    RowContents,
    ThresholdCurve,
    TopWords,
    Tuning,
)

__all__ = [
    "MAX_GROUP_FRACTION",
    "CellValue",
    "ColumnNames",
    "Comparison",
    "DecisionRule",
    "DecisionSurface",
    "DuplicateFinder",
    "DuplicateLinks",
    "Effect",
    "FitMetadata",
    "LabeledRowFilter",
    "Layer",
    "LossCurve",
    "Misclassification",
    "Model",
    "Predictor",
    "ReportData",
    "RowContents",
    "RowHashes",
    "ThresholdCurve",
    "TopWords",
    "Tuning",
    "assess_with_subgroups",
    "build_column_from_values",
    "expand_binary_logits",
    "find_columns",
    "format_value",
    "load",
    "log_softmax",
    "merge_groups",
    "parse_column_names",
    "read_groups",
    "read_optional_groups",
]
