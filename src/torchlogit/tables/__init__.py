"""Read tables, parse their cells into typed columns, and encode those as a feature matrix.

- `io` turns files and data frames into a `Table` of raw cells.
- `parsing` turns cells into typed columns, and records how in a `Schema`.
- `encoders` turns typed columns into a matrix, from statistics of the training rows.
"""

lazy from torchlogit.tables.cells import (
    MISSING_TEXTS,
    casefold,
    find_empty_rows,
    find_indices,
    mask_missing_cells,
    mask_placeholders,
    to_string,
)
lazy from torchlogit.tables.dialect import Dialect, DialectOptions, MissingValues
lazy from torchlogit.tables.encoders.drift import DriftDetector
lazy from torchlogit.tables.encoders.features import (
    CategoryEncoder,
    ColumnEncoder,
    EncoderConfig,
    Matrix,
    NumberEncoder,
    SplineEncoder,
    TermWeighting,
    TextEncoder,
    encode_sparse,
)
lazy from torchlogit.tables.encoders.privacy import select_levels
lazy from torchlogit.tables.encoders.screening import (
    MIN_IMPLAUSIBLE_AUC,
    MIN_REPEAT_COUNT,
    describe_certain_leak,
    describe_possible_leak,
    describe_uninformative_column,
)
lazy from torchlogit.tables.encoders.statistics import ColumnStatistics, TermStatistics
lazy from torchlogit.tables.io.delimited import EMPTY_LINE
lazy from torchlogit.tables.io.files import get_output_separator, write_csv
lazy from torchlogit.tables.io.frames import convert_like_frame, mask_summary_rows, read_frame
lazy from torchlogit.tables.io.sources import (
    Source,
    estimate_fit_bytes,
    is_path,
    read_batches,
    read_table,
)
lazy from torchlogit.tables.io.spill import DiskList, SpilledTable
lazy from torchlogit.tables.parsing.columns import (
    CategoricalColumn,
    Column,
    Columns,
    NumericColumn,
    build_column,
    concatenate_columns,
    concatenate_optional,
    take_rows,
)
lazy from torchlogit.tables.parsing.dates import format_date
lazy from torchlogit.tables.parsing.labels import (
    MAX_CLASSES,
    MAX_NUMBERED_CLASSES,
    MIN_CLASS_ROWS,
    Labels,
    LabelType,
    choose_positive_class,
    find_missing_labels,
    infer_positive_index,
    match_labels,
    order_classes,
    order_labels,
    parse_level_order,
    parse_numeric_labels,
    read_label_levels,
    read_labels,
)
lazy from torchlogit.tables.parsing.missing_values import (
    MISSING_LEVEL,
    find_sentinel_bounds,
    find_sentinels,
    mask_cells,
    mask_na_values,
    resolve_na_values,
    set_null,
    validate_na_names,
)
lazy from torchlogit.tables.parsing.notation import (
    NumericParser,
    parse_candidates,
    select_numeric_types,
)
lazy from torchlogit.tables.parsing.numbers import find_unit, parse_plain_numbers
lazy from torchlogit.tables.parsing.personal_data import (
    PERSONAL_DATA_PREFIX,
    describe_personal_data,
)
lazy from torchlogit.tables.parsing.schema import FeatureReader, Schema
lazy from torchlogit.tables.parsing.text import TextColumn, Vocabulary
lazy from torchlogit.tables.parsing.type_detection import (
    MAX_DISCRETE_VALUES,
    DetectedTypes,
    detect_column_types,
    detect_ids,
)
lazy from torchlogit.tables.ranges import (
    MIN_ROW_COUNT,
    Range,
    compute_outer_range,
    compute_trimmed_range,
    compute_typical_range,
    round_quantiles,
    select_tails,
)
lazy from torchlogit.tables.table import (
    ROWS_PER_FILE,
    ColumnType,
    FullTable,
    NumericType,
    Table,
    quote_value,
)

__all__ = [
    "EMPTY_LINE",
    "MAX_CLASSES",
    "MAX_DISCRETE_VALUES",
    "MAX_NUMBERED_CLASSES",
    "MIN_CLASS_ROWS",
    "MIN_IMPLAUSIBLE_AUC",
    "MIN_REPEAT_COUNT",
    "MIN_ROW_COUNT",
    "MISSING_LEVEL",
    "MISSING_TEXTS",
    "PERSONAL_DATA_PREFIX",
    "ROWS_PER_FILE",
    "CategoricalColumn",
    "CategoryEncoder",
    "Column",
    "ColumnEncoder",
    "ColumnStatistics",
    "ColumnType",
    "Columns",
    "DetectedTypes",
    "Dialect",
    "DialectOptions",
    "DiskList",
    "DriftDetector",
    "EncoderConfig",
    "FeatureReader",
    "FullTable",
    "LabelType",
    "Labels",
    "Matrix",
    "MissingValues",
    "NumberEncoder",
    "NumericColumn",
    "NumericParser",
    "NumericType",
    "Range",
    "Schema",
    "Source",
    "SpilledTable",
    "SplineEncoder",
    "Table",
    "TermStatistics",
    "TermWeighting",
    "TextColumn",
    "TextEncoder",
    "Vocabulary",
    "build_column",
    "casefold",
    "choose_positive_class",
    "compute_outer_range",
    "compute_trimmed_range",
    "compute_typical_range",
    "concatenate_columns",
    "concatenate_optional",
    "convert_like_frame",
    "describe_certain_leak",
    "describe_personal_data",
    "describe_possible_leak",
    "describe_uninformative_column",
    "detect_column_types",
    "detect_ids",
    "encode_sparse",
    "estimate_fit_bytes",
    "find_empty_rows",
    "find_indices",
    "find_missing_labels",
    "find_sentinel_bounds",
    "find_sentinels",
    "find_unit",
    "format_date",
    "get_output_separator",
    "infer_positive_index",
    "is_path",
    "mask_cells",
    "mask_missing_cells",
    "mask_na_values",
    "mask_placeholders",
    "mask_summary_rows",
    "match_labels",
    "order_classes",
    "order_labels",
    "parse_candidates",
    "parse_level_order",
    "parse_numeric_labels",
    "parse_plain_numbers",
    "quote_value",
    "read_batches",
    "read_frame",
    "read_label_levels",
    "read_labels",
    "read_table",
    "resolve_na_values",
    "round_quantiles",
    "select_levels",
    "select_numeric_types",
    "select_tails",
    "set_null",
    "take_rows",
    "to_string",
    "validate_na_names",
    "write_csv",
]
