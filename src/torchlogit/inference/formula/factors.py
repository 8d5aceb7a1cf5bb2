"""Formula functions, with R's signatures, that create a categorical or set its contrasts.

Contrasts are the matrix that encodes each level as values of design columns. A
`stateful_transform` fills `_state` from the training rows, and reuses it for new rows.
"""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic.materializers.types import FactorValues
from formulaic.transforms import C, ContrastsRegistry, stateful_transform
from formulaic.transforms.contrasts import Contrasts

from torchlogit.common.arrays import Array
from torchlogit.fitting.unpenalized import MAX_PARAMETERS
from torchlogit.inference.formula.values import (
    cast_whole_numbers,
    match_levels,
    set_reference_level,
    to_category,
)

MAX_LABEL_DIGITS = 17  # Enough to tell any two floats apart.
RANGE_MARGIN = 1e-3  # R's `cut` extends the range by this fraction at each end.


def validate_size(name: str, value: Any, minimum: int = 1) -> int:
    """Return an argument that sets a number of columns, as an integer."""
    if np.ndim(value) or value not in range(minimum, MAX_PARAMETERS + 1):
        raise ValueError(f"{name} must be one integer from {minimum} to {MAX_PARAMETERS:,}")
    return int(value)


class CodedCategory(NamedTuple):
    """A category, with the arguments that formulaic's `C` needs to encode it."""

    values: pd.Categorical
    contrasts: Any
    spans_intercept: bool = True

    def to_factor_values(self, column: pd.Series) -> Any:
        """Attach the contrasts' encoder to `column`, which is `values` with the training levels."""

        def encode(values: Any, *, reduced_rank: bool, **options: Any) -> Any:
            # At full rank R has a column for each level. Formulaic would apply a custom matrix.
            contrasts = self.contrasts if reduced_rank or not self.spans_intercept else None
            encoder = C(column, contrasts).__formulaic_metadata__.encoder
            return encoder(values, reduced_rank=reduced_rank, **options)

        return FactorValues(
            column, kind="categorical", spans_intercept=self.spans_intercept, encoder=encode
        )


class TreatmentArguments(NamedTuple):
    """The arguments of `contr.treatment`. `n` is R's level count, or formulaic's base level."""

    n: Any = None
    base: Any = None


def _is_integer(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def _create_contrasts(contrast_type: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Ignore R's first argument, the number of levels, which the data determine."""
    has_level_count = bool(arguments) and _is_integer(arguments[0])
    return contrast_type(*arguments[has_level_count:], **options)


CONTRASTS: dict[str, Any] = {
    name: partial(_create_contrasts, getattr(ContrastsRegistry, name))
    for name in ("SAS", "diff", "helmert", "poly", "sum")
} | {"custom": ContrastsRegistry.custom, "treatment": TreatmentArguments}
contr = SimpleNamespace(**CONTRASTS)


def _convert_argument(values: Any) -> pd.Series:
    """Return a category from a column, or from the result of another formula function."""
    values = values.values if isinstance(values, CodedCategory) else values
    return to_category(cast_whole_numbers(pd.Series(getattr(values, "__wrapped__", values))))


def _select_levels(values: Any, levels: Any) -> pd.Series:
    """Return a category with these `levels`, in which any other value is missing."""
    category = _convert_argument(values)
    if levels is None:
        return category
    if not pd.api.types.is_list_like(levels):
        raise ValueError("levels must be a list such as c('a', 'b'); use C() to set contrasts")
    return match_levels(category, cast_whole_numbers(pd.Series(list(levels))).tolist())


def _apply_labels(codes: Array, labels: Any, level_count: int) -> pd.Categorical:
    """Return each code's label. Equal labels merge their levels, and the code -1 stays missing."""
    if not pd.api.types.is_list_like(labels) or len(labels) != level_count:
        raise ValueError(f"labels must have one value for each of the {level_count} levels")
    label_codes, distinct = pd.factorize(pd.Index(labels))
    return pd.Categorical.from_codes(np.append(label_codes, -1)[codes], distinct)


def _get_level(levels: list[Any], number: int) -> Any:
    if not 1 <= number <= len(levels):
        raise ValueError(f"the level number {number} is not between 1 and {len(levels)}")
    return levels[number - 1]


@stateful_transform
def factor(
    x: Any, levels: Any = None, labels: Any = None, *, ordered: bool = False, _state: Any = None
) -> Any:
    """Return `x` as a category. An `ordered` one has polynomial contrasts."""
    if labels is None:
        values = _select_levels(x, levels).array
    else:
        category = _select_levels(x, _state.get("levels", levels))
        levels = _state.setdefault("levels", category.cat.categories.tolist())
        values = _apply_labels(category.cat.codes.to_numpy(), labels, len(levels))
    return CodedCategory(values, ContrastsRegistry.poly()) if ordered else values


@stateful_transform
def relevel(x: Any, ref: Any, _state: Any = None) -> pd.Categorical:
    """Make `ref` the first level. For a category, an integer can be a level's number, as in R."""
    category = _convert_argument(x)
    if _state:  # New rows need not hold the reference, and get the training order later.
        return category.array
    levels = category.cat.categories.tolist()
    if _is_integer(ref) and not pd.api.types.is_numeric_dtype(x) and 1 <= ref <= len(levels):
        if ref in levels and levels[ref - 1] != ref:
            raise ValueError(
                f"ref={ref} is ambiguous, since level number {ref} is {levels[ref - 1]!r}. Quote "
                f"the level's name, as in ref='{ref}'"
            )
        ref = levels[ref - 1]
    _state["reference"] = ref
    return set_reference_level(category, ref).array


@stateful_transform
def set_contrasts(
    x: Any,
    contrasts: Any = None,
    *,
    levels: Any = None,
    base: Any = None,
    spans_intercept: bool = True,
    _state: Any = None,
) -> Any:
    """Implement `C`. `contrasts` is an object of `contr`, its name, or a matrix."""
    category = _select_levels(x, levels)
    if contrasts is None and base is None and spans_intercept:
        return x if isinstance(x, CodedCategory) and levels is None else category.array
    if not _state:
        _state["contrasts"] = _resolve_contrasts(contrasts, base, to_category(category))
    return CodedCategory(category.array, _state["contrasts"], spans_intercept)


def _resolve_contrasts(contrasts: Any, base: Any, category: pd.Series) -> Any:
    """Return formulaic's contrasts, or a matrix, for the arguments of `C`."""
    level_count = len(category.cat.categories)
    if contrasts is None or isinstance(contrasts, str):
        name = "treatment" if contrasts is None else contrasts.removeprefix("contr.")
        if name not in CONTRASTS:
            known_names = ", ".join(f"contr.{x}" for x in CONTRASTS)
            raise ValueError(f"the contrasts {contrasts!r} are not one of {known_names}")
        contrasts = CONTRASTS[name]
    if base is not None:
        if contrasts is not TreatmentArguments:
            raise ValueError("base applies only to contr.treatment")
        contrasts = TreatmentArguments(level_count, base)
    contrasts = contrasts() if callable(contrasts) else contrasts
    if isinstance(contrasts, TreatmentArguments):
        return ContrastsRegistry.treatment(_find_base_level(contrasts, category))
    if isinstance(contrasts, Contrasts | dict):
        return contrasts
    if np.ndim(contrasts) != 2 or len(contrasts) != level_count:
        raise ValueError(
            f"contrasts must be a name such as contr.sum, or a matrix of {level_count} rows. To "
            "order the levels, pass levels="
        )
    return np.asarray(contrasts, float)


def _find_base_level(arguments: TreatmentArguments, category: pd.Series) -> Any:
    """Return the reference level that a call of `contr.treatment` selects."""
    (n, base), levels = arguments, category.cat.categories.tolist()
    if n is not None and _is_integer(base):
        return _get_level(levels, base)
    if base is None and _is_integer(n) and n == len(levels):
        if n in levels[1:]:
            raise ValueError(f"{n} is both the number of levels and a level. Write base='{n}'")
    elif base is None:
        base = n
    return levels[0] if base is None else set_reference_level(category, base).cat.categories[0]


@stateful_transform
def cut(
    x: Any,
    breaks: Any,
    labels: Any = None,
    include_lowest: bool = False,
    right: bool = True,
    dig_lab: int = 3,
    _state: Any = None,
) -> Any:
    """Return the interval of each value. `breaks` are the edges, or a number of equal intervals."""
    x = np.asarray(x, float)
    if not _state:
        _state["edges"] = _compute_edges(x, np.ravel(breaks))
    edges = _state["edges"]
    codes = np.searchsorted(edges, x, "left" if right else "right") - 1
    if include_lowest:
        codes[x == edges[0 if right else -1]] = 0 if right else len(edges) - 2
    codes[codes == len(edges) - 1] = -1
    if labels is False:
        return np.where(codes < 0, np.nan, codes + 1)
    if labels is None:
        labels = _format_intervals(edges, include_lowest, right, dig_lab)
    return _apply_labels(codes, labels, len(edges) - 1)


def _compute_edges(x: Array, breaks: Array) -> Array:
    if len(breaks) == 1:
        edges = np.linspace(np.nanmin(x), np.nanmax(x), validate_size("breaks", breaks[0], 2) + 1)
        edges[[0, -1]] += RANGE_MARGIN * np.ptp(edges) * np.array([-1, 1])
    else:
        edges = np.sort(breaks.astype(float))
    if not (edges[1:] > edges[:-1]).all():
        raise ValueError(f"breaks must be distinct, but they are {edges.tolist()[:20]}")
    return edges


def _format_intervals(edges: Array, include_lowest: bool, right: bool, digits: int) -> list[str]:
    """Return R's labels such as "(0,18]", with enough digits to tell the edges apart."""
    for digit_count in range(min(digits, MAX_LABEL_DIGITS), MAX_LABEL_DIGITS + 1):
        texts = [f"{edge + 0:.{digit_count}g}".replace("inf", "Inf") for edge in edges]
        if len(set(texts)) == len(texts):
            break
    labels = [f"({low},{high}]" if right else f"[{low},{high})" for low, high in pairwise(texts)]
    if include_lowest:
        index = 0 if right else -1
        labels[index] = f"[{labels[index][1:-1]}]"
    return labels
