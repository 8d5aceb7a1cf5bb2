"""Parse and validate the options of `torchlogit.fit`, before any data is read."""

import dataclasses
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

from torchlogit.common.errors import InputError
from torchlogit.fitting import validate_alpha, validate_l1_ratio
from torchlogit.model import parse_column_names
from torchlogit.tables import (
    ColumnType,
    Dialect,
    Source,
    TermWeighting,
    casefold,
    parse_level_order,
)
lazy from torchlogit.data import read_ordered_categories

_MAX_SEED = 2**32 - 1  # The limit of NumPy's RandomState, which draws the split.
_MAX_LAYER_WIDTH, _MAX_LAYERS = 4096, 16
_DEFAULT_TEST_FRACTION = 0.2
_SPLIT_SUM_TOLERANCE = 0.011  # This accepts 33/33/33, whose sum is 0.01 too low.
_MIN_THRESHOLD = 1e-15  # The minimum distance from 0 and 1, which keeps the log odds finite.


class SplitFractions(NamedTuple):
    """The fractions of the rows in each subset, which sum to 1."""

    training: float
    validation: float
    test: float


@dataclass(frozen=True)
class FitSettings:
    """The validated options of `fit`. Column names are still spelled as the user typed them."""

    target: str
    positive: object
    level_order: tuple[str, ...] | None
    """The levels that `ordinal` lists, which are none if it is True, or None if it is unset."""
    target_categories: list[Any] | None
    """With `ordinal`, the categories of a data frame's target, if it is an ordered categorical."""
    use: tuple[str, ...]
    drop: tuple[str, ...]
    types: dict[str, ColumnType]
    bag: TermWeighting
    splines: bool | tuple[str, ...]
    interactions: bool | tuple[Any, ...]
    fractions: SplitFractions
    test: Source | None
    group: str | bool | None
    time: str | None
    seed: int
    weights: str | None
    alpha: float | None
    l1_ratio: float
    rule: str
    threshold: float | None
    """The decision threshold that `cost` implies, or None to tune it."""
    model: str
    hidden: tuple[int, ...]
    compare: str | None
    by: tuple[str, ...]
    refit: bool
    dialect: Dialect
    """The options for reading a table, such as `encoding` and `na_values`."""

    def __post_init__(self) -> None:
        if not (isinstance(self.seed, Integral) and 0 <= self.seed <= _MAX_SEED):
            raise InputError(f"seed must be an integer from 0 to {_MAX_SEED}, not {self.seed!r}.")
        _validate_choice("bag", self.bag, "tfidf", "counts", "binary")
        _validate_choice("rule", self.rule, "best", "1se")
        _validate_choice("model", self.model, "logistic", "mlp")
        _validate_choice("compare", self.compare or "mlp", "mlp")
        for name, column_type in self.types.items():
            _validate_choice(f"types[{name!r}]", column_type, "number", "category", "date", "text")
        if self.model == "mlp" and self.l1_ratio:
            raise InputError("l1_ratio must be 0 for an MLP, which has only an L2 penalty.")
        if self.level_order is not None and self.model == "mlp":
            raise InputError("ordinal (--ordinal) needs the model 'logistic', not 'mlp'.")
        if self.level_order is not None and self.positive is not None:
            raise InputError("An ordinal target has no positive class. Order its levels instead.")
        if isinstance(self.group, str) and self.time is not None:
            raise InputError("The rows can be split by group or by time, but not by both.")


def parse_settings(options: Mapping[str, Any]) -> FitSettings:
    """Return the settings for `options`, which maps every parameter of `fit` to its argument."""
    splines, interactions, alpha = options["splines"], options["interactions"], options["alpha"]
    interactions = [interactions] if isinstance(interactions, str) else interactions or False
    target, level_order = str(options["target"]), parse_level_order(options["ordinal"])
    return FitSettings(
        target=target,
        positive=options["positive"],
        level_order=level_order,
        target_categories=_read_categories(options["table"], target) if level_order == () else None,
        use=parse_column_names(options["use"]),
        drop=parse_column_names(options["drop"]),
        types={str(name): column_type for name, column_type in (options["types"] or {}).items()},
        bag=options["bag"],
        splines=splines if isinstance(splines, bool) else parse_column_names(splines),
        interactions=interactions if isinstance(interactions, bool) else tuple(interactions),
        fractions=_parse_split(options["split"], has_test_table=options["test"] is not None),
        test=options["test"],
        group=options["group"],
        time=options["time"],
        seed=options["seed"],
        weights=options["weights"],
        alpha=None if alpha is None else validate_alpha(alpha),
        l1_ratio=validate_l1_ratio(options["l1_ratio"]),
        rule=options["rule"],
        threshold=_parse_cost(options["cost"]),
        model=options["model"],
        hidden=_parse_hidden(options["hidden"]),
        compare=options["compare"],
        by=parse_column_names(options["by"]),
        refit=bool(options["refit"]),
        dialect=Dialect(**{x.name: options[x.name] for x in dataclasses.fields(Dialect)}),
    )


def _read_categories(table: Any, target: str) -> list[Any] | None:
    """Return the ordered categories of a frame's column, which reading it as cells would lose."""
    names = [x for x in getattr(table, "columns", ()) if casefold(str(x)) == casefold(target)]
    if not names:
        return None
    return read_ordered_categories(table[target if target in names else names[0]])


def _validate_choice(name: str, value: object, *choices: str) -> None:
    if value not in choices:
        raise InputError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}.")


def _parse_numbers(value: Any) -> list[float]:
    """Parse an iterable of numbers or text such as "60/20/20". Return [] if it is invalid."""
    is_collection = isinstance(value, Iterable) and not isinstance(value, str)
    try:
        items = value if is_collection else re.split(r"[/:,]", str(value).replace("%", ""))
        return [float(item) for item in items]
    except TypeError, ValueError:
        return []


def _parse_split(split: Any, *, has_test_table: bool) -> SplitFractions:
    """Parse two or three percentages or fractions. With a test table, the second is validation."""
    if split is None:
        test = 0.0 if has_test_table else _DEFAULT_TEST_FRACTION
        return SplitFractions(1 - test, 0.0, test)
    sizes = _parse_numbers(split)
    total = sum(sizes)
    sum_error = min(abs(total - 1), abs(total / 100 - 1))
    if not (len(sizes) in (2, 3) and min(sizes) > 0 and sum_error < _SPLIT_SUM_TOLERANCE):
        raise InputError(
            "split must be two or three percentages that add up to 100, such as 80/20 or "
            f"60/20/20, not {split!r}."
        )
    training, *held_out = (size / total for size in sizes)
    if not has_test_table:
        return SplitFractions(training, held_out[0] if len(held_out) == 2 else 0.0, held_out[-1])
    if len(held_out) == 2:
        raise InputError(
            "With a test table, split must have two percentages, for training and validation."
        )
    return SplitFractions(training, held_out[0], 0.0)


def _parse_cost(cost: Mapping[str, float] | str | None) -> float | None:
    """Return the threshold fp / (fp + fn), which minimizes the expected cost."""
    if cost is None:
        return None
    try:
        pairs = [x.split("=") for x in cost.split(",")] if isinstance(cost, str) else cost.items()
        costs = {"fn": 1.0, "fp": 1.0} | {key.strip().lower(): float(value) for key, value in pairs}
    except AttributeError, TypeError, ValueError:
        costs = {}
    if costs.keys() != {"fn", "fp"} or not all(0 < value < math.inf for value in costs.values()):
        raise InputError(
            "cost must give positive numbers for a false negative (fn) and a false positive (fp), "
            f"such as fn=5,fp=1, not {cost!r}."
        )
    return min(max(1 / (1 + costs["fn"] / costs["fp"]), _MIN_THRESHOLD), 1 - _MIN_THRESHOLD)


def _parse_hidden(hidden: Any) -> tuple[int, ...]:
    """Return the widths of an MLP's hidden layers."""
    widths = _parse_numbers(hidden)
    are_valid = all(width.is_integer() and 0 < width <= _MAX_LAYER_WIDTH for width in widths)
    if not (are_valid and 0 < len(widths) <= _MAX_LAYERS):
        raise InputError(
            f"hidden must be up to {_MAX_LAYERS} widths from 1 to {_MAX_LAYER_WIDTH:,}, such as "
            f"64,32, not {hidden!r}."
        )
    return tuple(map(int, widths))
