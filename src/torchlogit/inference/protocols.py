"""What a model and its design matrix provide to `Inference`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from torchlogit.common.arrays import Array

if TYPE_CHECKING:
    import pandas as pd

    from torchlogit.inference.predictions import VariableChanges


class DesignInfo(Protocol):
    """Describes how the caller's variables and terms map to the columns of X."""

    @property
    def column_names(self) -> Sequence[str]:
        """The names of the columns of X, which has no intercept."""

    @property
    def term_columns(self) -> dict[str, list[int]]:
        """The column indices of each term, such as a category or a spline."""

    @property
    def droppable_terms(self) -> Sequence[str]:
        """The terms that are not part of a higher-order interaction."""

    @property
    def X(self) -> Any:
        """The dense or sparse matrix of the training rows, with each input row once."""

    @property
    def row_labels(self) -> pd.Index:
        """The label of each row of X."""

    @property
    def variable_names(self) -> list[str]:
        """The names of the variables that X is computed from."""

    def get_values(self, name: str) -> Any:
        """Return the value of the variable `name` in each row of X."""

    def find_levels(self, name: str) -> list[Any] | None:
        """Return a variable's levels, reference first, or None for a number of over two values."""

    def find_interacting_variables(self, name: str) -> list[str]:
        """Return the other variables that share a term with the variable `name`."""

    def encode_assignment(self, values: Mapping[str, Any]) -> tuple[list[int], Array]:
        """Return the columns of X that depend on some variables, with those set to `values`.

        The results are the columns' indices and contents, as one row if all rows are equal.
        """

    def encode_rows(self, data: Any, offset: Any) -> tuple[Any, Any]:
        """Return the dense or sparse X of new rows, and their offset."""

    def iter_variable_changes(self) -> Iterator[VariableChanges]:
        """Yield how each variable changes X in the training rows."""


class Counterfactual(NamedTuple):
    """A change of some variables in every fitted row."""

    values: Mapping[str, Any] = frozendict()
    """The value that each variable is set to."""
    increments: Mapping[str, float] = frozendict()
    """A small amount that is added to each numeric variable, and is applied to first order."""


class FittedRows(NamedTuple):
    """The rows of the design matrix. One that the model ignores is kept, with the weight 0.

    Grouped binomial data have each row twice: all the successes, and then all the failures.
    """

    class_indices: Array
    weights: Array
    offsets: Array | None = None


class EventRows(NamedTuple):
    """The rows that have weight, with an outcome that is reduced to an event or its absence."""

    event: str
    is_event: Array
    """Marks the classes that count as the event."""
    indices: Array
    """Each row's index in `FittedRows`."""
    logits: Array
    """The fitted log odds of the event."""
    signs: Array
    """+1 for an event, and otherwise -1."""
    weights: Array

    @property
    def prevalence(self) -> float:
        return float(self.weights[self.signs > 0].sum() / self.weights.sum())


class ModelStructure(NamedTuple):
    """The parts of a model outside its design matrix, which decide whether two fits are nested."""

    family: str = "logit"
    """Only fits of one family are comparable. A mixed-effects model has the default family."""
    eliminated_factors: Sequence[Array] = ()
    """For each stratum variable or absorbed factor, an integer code for each row."""
    random_terms: Sequence[tuple[str, Sequence[str]]] = ()
    """For each block of correlated random effects, its group and the names of its terms."""
    random_groups: Mapping[str, Array] = frozendict()
    """For each group of `random_terms`, an integer code for each row."""
    quadrature_points: int | None = None
    is_quadrature_automatic: bool = False
    """Whether `quadrature_points` was raised until the likelihood converged."""


class TableSection(NamedTuple):
    """A table that follows the coefficients, such as thresholds or random effects."""

    key: str
    """Its name in `CoefficientTable.sections` and in JSON."""
    title: str
    columns: Mapping[str, Any]
    """Maps a name to a list or an array. The text columns come first, and label the rows."""


class ModelDescription(NamedTuple):
    """The parts of the coefficient table that depend on the kind of model."""

    title: str
    odds: str | None = None
    """What is modeled, as in "the odds {odds}". The default is "of yes against no"."""
    details: Sequence[str] = ()
    """Header lines, which follow the number of observations."""
    sections: Sequence[TableSection] = ()
    notes: Sequence[str] = ()
    """Sentences below the tables."""
    json_fields: Mapping[str, Any] = frozendict()
    separation_remedy: str = "Use Firth's method."
