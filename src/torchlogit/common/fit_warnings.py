"""The warnings that subclass scikit-learn's. Import this module lazily: it loads that library."""

from sklearn import exceptions


class ConvergenceWarning(exceptions.ConvergenceWarning):  # type: ignore[misc]
    """A fit did not converge to the optimum. The message gives the cause and the remedy."""


class SeparationWarning(ConvergenceWarning):
    """Some columns separate the classes perfectly, so no finite unpenalized estimate exists."""
