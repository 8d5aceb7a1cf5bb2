"""Parse a formula into its outcome and its terms, and validate its names and its size."""

import ast
import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import reduce
from itertools import chain, combinations
from typing import Any, NamedTuple

import numpy as np
from formulaic import Formula
from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser, DefaultOperatorResolver
from formulaic.parser.types import Operator, OrderedSet, Token

from torchlogit.common.errors import InputError
from torchlogit.fitting.unpenalized import MAX_PARAMETERS
from torchlogit.inference.formula.factors import CONTRASTS
from torchlogit.inference.formula.syntax import (
    Environment,
    quote_compound_names,
    restore_names,
    to_alias,
    translate_to_python,
)

MAX_EXPANDED_TERMS = 2 * MAX_PARAMETERS  # A later `-` can remove some of them.
_FORMULA_ERRORS = FormulaicError, ValueError, TypeError, NameError
_PYTHON_TYPES = "bool", "float", "int", "str"  # As in x.astype(int).
_FUNCTION_HINTS = {  # The equivalents of functions that occur in R's formulas.
    "cluster": "Pass the column as cluster (--cluster).",
    "ordered": "For an ordinal outcome, pass ordinal (--ordinal).",
    "Surv": "Write a conditional model as 'y ~ x + strata(g)'.",
}


class ParsedFormula(NamedTuple):
    """The two sides of a formula, which refer to columns by their aliases."""

    outcome: str
    """The Python code of the left side."""
    terms: Any
    """Formulaic's terms of the right side. A term is a product of factors, and a factor's `expr`
    is a column's alias or the code of an expression."""
    column_names: list[str]
    """The original names of the data's columns that either side uses."""
    names: set[str]
    """The aliases of all columns, variables and functions that either side uses."""


@contextmanager
def reraise_as_formula_error() -> Iterator[None]:
    """Convert an error from parsing or evaluating a formula to an `InputError`."""
    try:
        with np.errstate(all="ignore"):
            yield
    except InputError:
        raise
    except SyntaxError as error:
        code = f" in {restore_names(error.text).strip()}" if error.text else ""
        raise InputError(
            f"The formula has a syntax error{code}: {restore_names(error.msg)}. The arguments of a "
            "function are Python expressions."
        ) from None
    except _FORMULA_ERRORS as error:
        cause = restore_names(error).partition("\n")[0]
        raise InputError(f"The formula cannot be used with these data: {cause}") from None


def create_missing_column_error(name: str, columns: list[str]) -> InputError:
    """Return an error that suggests the most similar of the `columns`."""
    nearest = get_close_matches(name.lower(), by_case := {x.lower(): x for x in columns}, 1)
    advice = f"Did you mean {by_case[nearest[0]]!r}?" if nearest else f"They have {columns[:20]}."
    return InputError(f"The data have no column {name!r}. {advice}")


def validate_formula(formula: object) -> None:
    """Raise unless `formula` is a string with one ~ and a left side."""
    if not (
        isinstance(formula, str) and formula.count("~") == 1 and formula.partition("~")[0].strip()
    ):
        raise InputError(
            f"A formula is an outcome, a ~ and terms, such as 'y ~ a + b', not {formula!r}."
        )


def find_names(code: str) -> list[str]:
    """Return the names that the expression `code` reads and does not bind."""
    nodes = list(ast.walk(ast.parse(code, mode="eval")))
    names = [node for node in nodes if isinstance(node, ast.Name)]
    bound = {node.arg for node in nodes if isinstance(node, ast.arg)}
    bound |= {node.id for node in names if isinstance(node.ctx, ast.Store)}
    return sorted({node.id for node in names} - bound)


def get_function_name(code: str) -> str | None:
    """Return the name of the function, if the whole expression `code` is one call of it."""
    match ast.parse(code, mode="eval").body:
        case ast.Call(ast.Name(name)):
            return name
    return None


def _is_array(value: Any) -> bool:
    return isinstance(value, list | tuple) or np.ndim(value) > 0


@dataclass
class _ExpressionNormalizer(ast.NodeTransformer):
    """Normalize an expression's R idioms, and validate its names."""

    columns: list[str]
    environment: Environment

    def __post_init__(self) -> None:
        self.aliases = set(map(to_alias, self.columns))

    def is_defined(self, name: str) -> bool:
        return name in self.aliases or name in self.environment.variables

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        """Turn `and` and `or`, which gave R's & and | their precedence, back into & and |."""
        symbol = ast.BitAnd() if isinstance(node.op, ast.And) else ast.BitOr()
        return reduce(lambda x, y: ast.BinOp(x, symbol, y), map(self.visit, node.values))

    def visit_keyword(self, node: ast.keyword) -> ast.AST:
        """Read an argument such as scale=F as a boolean, unless F is a variable."""
        match node.value:
            case ast.Name("T" | "F" as name) if name not in self.aliases:
                if not np.isscalar(self.environment.get(name)):
                    node.value = ast.Constant(name == "T")
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        match node:
            case ast.Call(ast.Name("C"), [_, ast.Name(name)]) if not self.is_defined(name):
                if name in CONTRASTS:  # R's C(g, sum).
                    node.args[1] = ast.Constant(f"contr.{name}")
            case ast.Call(ast.Name(name)) if not callable(self.environment.get(name)):
                hint = _FUNCTION_HINTS.get(name, "NumPy's are under np.")
                raise InputError(f"A formula has no function {name!r}. {hint}")
        return self.generic_visit(node)

    def normalize(self, code: str) -> str:
        code = ast.unparse(self.visit(ast.parse(code.strip(), mode="eval")))
        if code.isidentifier():
            self.validate_term_name(code)
        for name in find_names(code):
            if not (name in self.aliases or name in self.environment or name in _PYTHON_TYPES):
                raise create_missing_column_error(restore_names(name), self.columns)
        return code

    def validate_term_name(self, name: str) -> None:
        """Raise for a name that is neither a column nor an array of the caller's."""
        if name == "or":
            raise InputError(
                "Add a random effect with +, as in 'y ~ x + (1 | g)', and write a condition inside "
                "I(...), as in I(a > 0 | b)."
            )
        if name in ("and", "not"):
            raise InputError("Write a condition inside I(...), as in I(a > 0 & b).")
        if name not in self.aliases and not _is_array(self.environment.variables.get(name)):
            raise create_missing_column_error(restore_names(name), self.columns)


@dataclass
class _TermParser(DefaultFormulaParser):  # type: ignore[misc]
    """Validate every name, even one that `-` removes. Mark each expression as a plain name, so
    that formulaic looks up its precomputed values instead of evaluating it."""

    normalizer: _ExpressionNormalizer = field(kw_only=True)
    names: set[str] = field(default_factory=set)
    offsets: set[str] = field(default_factory=set)

    def get_tokens_from_formula(self, formula: str, *, context: Any) -> Iterable[Any]:
        tokens = list(super().get_tokens_from_formula(formula, context=context))
        for token in tokens:
            if token.kind is Token.Kind.NAME:
                self.normalizer.validate_term_name(token.token)
                self.names.add(token.token)
            elif token.kind is Token.Kind.PYTHON:
                token.token, token.kind = (
                    self.normalizer.normalize(token.token),
                    Token.Kind.NAME,
                )
                self.names.update(find_names(token.token))
                if get_function_name(token.token) == "offset":
                    self.offsets.add(token.token)
            elif token.kind is Token.Kind.OPERATOR and re.search(r"[<=>]|\*\*-", token.token):
                raise InputError("Write a comparison or a power inside I(...), as in I(a > 0).")
        return tokens


def _create_limit_error() -> InputError:
    return InputError(
        f"The formula has more than {MAX_PARAMETERS:,} coefficients, the limit for inference."
    )


def _collect_terms(terms: Iterable[Any]) -> Any:
    """Return the distinct terms in order. Stop as soon as there are too many."""
    distinct: dict[Any, None] = {}
    for term in terms:
        distinct[term] = None
        if len(distinct) > MAX_EXPANDED_TERMS:
            raise _create_limit_error()
    return OrderedSet(distinct)


def _multiply_terms(left: Any, right: Any) -> Any:
    """Implement `:`."""
    if len(left) == 1 and left == right:
        name = restore_names(next(iter(left)))
        raise InputError(f"The interaction of {name} with itself is {name}. Write I({name}^2).")
    return _collect_terms(first * second for first in left for second in right)


def _cross_terms(left: Any, right: Any) -> Any:
    """Implement `*`."""
    return _collect_terms(chain(left, right, _multiply_terms(left, right)))


def _raise_terms(terms: Any, exponent: Any) -> Any:
    """Implement `^`, one interaction order at a time."""
    base, order = (restore_names(" + ".join(map(str, side))) for side in (terms, exponent))
    if sum(term.degree > 0 for term in terms) < 2 or not order.isdecimal():
        raise InputError(
            "In a formula, ^ and ** give the interactions of several terms, up to an integer "
            f"order. For a power, write I({base if len(terms) == 1 else f'({base})'}^{order})."
        )
    result = newest = terms
    for _ in range(min(int(order), len(terms)) - 1):
        newest = _multiply_terms(newest, terms) - result
        result = _collect_terms(chain(result, newest))
    return result


def _remove_terms(left: Any, right: Any) -> Any:
    """Implement binary `-`."""
    for term in right:
        if term.degree == 0 and str(term) != "1":
            raise InputError(f"In a formula, - removes a term. To subtract, write I(x - {term}).")
    return left - right


class _BoundedOperatorResolver(DefaultOperatorResolver):  # type: ignore[misc]
    """Formulaic's operators, with a limit on the term count, and errors for no-ops such as x^2."""

    @property
    def operators(self) -> list[Any]:
        replacements: dict[str, Callable[[Any, Any], Any]] = {
            ":": _multiply_terms,
            "*": _cross_terms,
            "**": _raise_terms,
            "-": _remove_terms,
        }
        return [
            Operator(
                x.symbol,
                arity=2,
                precedence=x.precedence,
                associativity=x.associativity,
                to_terms=replacements[x.symbol],
            )
            if x.symbol in replacements and x.arity == 2
            else x
            for x in super().operators
        ]


def _validate_offsets(offsets: set[str], terms: Any) -> None:
    added = {term.factors[0].expr for term in terms if len(term.factors) == 1}
    crossed = {x.expr for term in terms if len(term.factors) > 1 for x in term.factors}
    if invalid := (offsets - added) | (offsets & crossed):
        raise InputError(
            f"{restore_names(min(invalid))} must be added with +, and be in no interaction. "
            "Put any sign or multiplier inside offset(...)."
        )


def parse_formula(
    formula: str, columns: list[str], dot_columns: Collection[str], environment: Environment
) -> ParsedFormula:
    """Parse `formula` for data with these `columns`, of which "." expands to the `dot_columns`."""
    variables = {*columns, *map(restore_names, environment.variables)}
    text = translate_to_python(quote_compound_names(formula, columns), variables)
    left, _, right = map(str.strip, text.partition("~"))
    normalizer = _ExpressionNormalizer(columns, environment)
    with reraise_as_formula_error():
        is_braced = left.startswith("{") and left.endswith("}")
        left = normalizer.normalize(left[1:-1] if is_braced else left)
        match ast.parse(left, mode="eval").body:
            case ast.BinOp(op=ast.Add() | ast.Sub() | ast.Mult()) if not is_braced:
                raise InputError("The outcome must be one column, or cbind(successes, failures).")
        names = set(find_names(left))
        available = [name for name in map(to_alias, dot_columns) if name not in names]
        parser = _TermParser(_BoundedOperatorResolver(), normalizer=normalizer)
        terms: Any = Formula(
            f"~ {right}", _parser=parser, _context={"__formulaic_variables_available__": available}
        )
    _validate_offsets(parser.offsets, terms)
    for code in {factor.expr for term in terms for factor in term.factors}:
        names.update(find_names(code))
    for name in sorted(parser.names - normalizer.aliases - names):
        if _is_array(environment.variables.get(name)):  # Only `-` uses it, so a column was meant.
            raise create_missing_column_error(restore_names(name), columns)
    return ParsedFormula(left, terms, [name for name in columns if to_alias(name) in names], names)


def validate_coefficient_count(
    terms: Iterable[Any], level_counts: Mapping[str, int], column_counts: Mapping[str, int]
) -> None:
    """Raise if a model exceeds `MAX_PARAMETERS`, before its matrix is built.

    `level_counts` sizes each categorical factor, and `column_counts` each numeric one. A term spans
    the product of its numeric factors with the contrasts of every subset of its categories.
    """
    spanned: set[frozenset[str]] = set()
    total = 0
    for term in terms:
        names = [factor.expr for factor in term.factors]
        numeric = [name for name in names if name in column_counts]
        categorical = [name for name in names if level_counts.get(name, 0) > 1]
        column_count = math.prod(column_counts[name] for name in numeric)
        for size in range(len(categorical), -1, -1):
            for subset in combinations(categorical, size):
                if (key := frozenset((*numeric, *subset))) in spanned:
                    continue
                spanned.add(key)
                count = column_count * math.prod(level_counts[name] - 1 for name in subset)
                if count > MAX_PARAMETERS:
                    raise InputError(
                        f"{restore_names(term)} has {count:,} coefficients, and a model may have "
                        f"{MAX_PARAMETERS:,}."
                    )
                if (total := total + count) > MAX_PARAMETERS:
                    raise _create_limit_error()
