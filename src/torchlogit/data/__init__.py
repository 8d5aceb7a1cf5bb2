"""Build a `Dataset` from arrays, tensors, frames or sparse matrices: whole, streamed or sharded."""

lazy from torchlogit.data.categories import read_ordered_categories
lazy from torchlogit.data.dataset import Dataset, build_dataset, prefer_numpy, validate_allocation
lazy from torchlogit.data.features import (
    MAX_VALUE,
    Features,
    format_column,
    format_columns,
    is_frame,
    read_features,
    reorder_columns,
    select_device,
    validate_values,
)
lazy from torchlogit.data.streams import batch_tensor_loader
lazy from torchlogit.data.targets import (
    count_logits,
    encode_labels,
    read_offset,
    read_sample_weight,
    sum_class_weights,
    to_host,
)

__all__ = [
    "MAX_VALUE",
    "Dataset",
    "Features",
    "batch_tensor_loader",
    "build_dataset",
    "count_logits",
    "encode_labels",
    "format_column",
    "format_columns",
    "is_frame",
    "prefer_numpy",
    "read_features",
    "read_offset",
    "read_ordered_categories",
    "read_sample_weight",
    "reorder_columns",
    "select_device",
    "sum_class_weights",
    "to_host",
    "validate_allocation",
    "validate_values",
]
