"""Read the order of the classes from the dtype of a target."""

from typing import Any

lazy import narwhals as nw

from torchlogit.common.warning_filters import lock_warning_filters


@lock_warning_filters
def read_ordered_categories(y: Any) -> list[Any] | None:
    """Return the categories of `y` from lowest to highest, if it is an ordered categorical."""
    series = nw.from_native(y, series_only=True, pass_through=True)
    if not isinstance(series, nw.Series):  # A pandas.Categorical is not a series.
        return list(y.categories) if getattr(y, "ordered", False) else None
    if isinstance(series.dtype, nw.Enum):  # This reads no rows, so it needs no Polars thread.
        return list(series.dtype.categories)
    return series.cat.get_categories().to_list() if nw.is_ordered_categorical(series) else None
