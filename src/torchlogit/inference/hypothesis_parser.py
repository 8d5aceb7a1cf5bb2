"""Parse linear hypotheses such as "2 * age - lwt = 0.01". The text is never evaluated as code.

A coefficient's name can contain any character, as in "dose[T.10-24]" or "I(a > 0)". So the longest
known name at each position is a token, and only the remaining text is split into operators.
"""

import difflib
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from torchlogit.common.arrays import Array
from torchlogit.common.errors import InputError

MAX_NESTING_DEPTH = 50  # Keeps the recursive descent far from Python's recursion limit.
_MAX_LISTED_NAMES = 10
_NUMBER = re.compile(r"(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_OPERATOR = re.compile(r"==|[-+*/(),=]")
_QUOTED_NAME = re.compile(r"`([^`]*)`")
_WORD = re.compile(r"[^-+*/,=\s]*")


class Hypotheses(NamedTuple):
    """The equations `matrix @ coef = values`."""

    matrix: Array
    values: Array


class _Token(NamedTuple):
    kind: str
    """The operator itself, "name", "number" or "end"."""
    text: str


def parse_hypotheses(
    texts: Sequence[str], indices_by_name: Mapping[str, Sequence[int]], coefficient_count: int
) -> Hypotheses:
    """Parse comma-separated equations. A name with several coefficients gives one for each."""
    rows = np.concatenate(
        [_Parser(text, indices_by_name, coefficient_count).parse_equations() for text in texts]
    )
    return Hypotheses(rows[:, :-1], 0.0 - rows[:, -1])


def format_hypotheses(hypotheses: Hypotheses, names: Sequence[str]) -> list[str]:
    """Return the left side of each equation, in the syntax that `parse_hypotheses` reads."""

    def format_summand(multiplier: float, name: str) -> str:
        factor = "" if abs(multiplier) == 1 else f"{abs(multiplier):g} * "
        return f"{'-' if multiplier < 0 else '+'} {factor}{name}"

    sums = (
        " ".join(format_summand(row[j], names[j]) for j in np.flatnonzero(row).tolist())
        for row in hypotheses.matrix
    )
    return [text[0].strip("+") + text[2:] for text in sums]


class _Parser:
    """A recursive-descent parser for one string.

    An expression's value has a row for each equation: the multipliers, and then the constant.
    """

    def __init__(
        self, text: str, indices_by_name: Mapping[str, Sequence[int]], coefficient_count: int
    ) -> None:
        self._text, self._indices_by_name = text, indices_by_name
        self._column_count = coefficient_count + 1
        self._tokens = [_Token("end", ""), *reversed(self._tokenize())]

    def _create_error(self, cause: str) -> InputError:
        return InputError(f"The hypothesis {self._text!r} cannot be used: {cause}.")

    def _tokenize(self) -> list[_Token]:
        tokens, remainder = [], self._text
        while remainder := remainder.lstrip():
            name, number = self._match_name(remainder), _NUMBER.match(remainder)
            if number and len(number[0]) >= len(name):
                token, length = _Token("number", number[0]), number.end()
            elif name:
                token, length = _Token("name", name), len(name)
            elif (quoted := _QUOTED_NAME.match(remainder)) and quoted[1] in self._indices_by_name:
                token, length = _Token("name", quoted[1]), quoted.end()
            elif operator := _OPERATOR.match(remainder):
                token, length = _Token(operator[0][0], operator[0]), operator.end()
            else:
                raise self._create_unknown_name_error(remainder)
            tokens.append(token)
            remainder = remainder[length:]
        return tokens

    def _match_name(self, text: str) -> str:
        """Return the longest name that starts `text` and is followed by an operator or a space."""
        names = (
            name
            for name in self._indices_by_name
            if text.startswith(name) and re.match(r"[-+*/),=<>!^\s]|$", text[len(name) :])
        )
        return max(names, key=len, default="")

    def _create_unknown_name_error(self, remainder: str) -> InputError:
        if remainder[0] in "<>!^":
            return self._create_error("it must be a linear equation, with only +, -, *, / and =")
        match = _QUOTED_NAME.match(remainder) or _WORD.match(remainder)
        word, names = match[0].strip("`") if match else remainder, list(self._indices_by_name)
        similar = difflib.get_close_matches(word, names)
        hint = (
            f"Similar names are {similar}" if similar else f"Some are {names[:_MAX_LISTED_NAMES]}"
        )
        return self._create_error(f"{word!r} is not a coefficient or a term. {hint}")

    def _accept(self, *kinds: str) -> _Token | None:
        return self._tokens.pop() if self._tokens[-1].kind in kinds else None

    def _create_syntax_error(self) -> InputError:
        text = self._tokens[-1].text
        return self._create_error(f"{text!r} is unexpected" if text else "it is incomplete")

    def parse_equations(self) -> Array:
        """Return the left side minus the right side of each equation. Without "=", it equals 0."""
        equations: list[Array] = []
        while not equations or self._accept(","):
            sides = [self._parse_sum(0)]
            while self._accept("="):
                sides.append(self._parse_sum(0))
            equations += [self._add(side, -sides[-1]) for side in sides[:-1]] or sides
        if not self._accept("end"):
            raise self._create_syntax_error()
        if not np.isfinite(rows := np.concatenate(equations)).all():
            raise self._create_error("it has a value that is not finite")
        if not rows[:, :-1].any(1).all():
            raise self._create_error("an equation does not depend on any coefficient")
        return rows

    def _add(self, left: Array, right: Array) -> Array:
        if len(left) != len(right) and left[:, :-1].any() and right[:, :-1].any():
            raise self._create_error(
                f"it combines terms of {len(left)} and {len(right)} coefficients"
            )
        return left + right

    def _parse_sum(self, depth: int) -> Array:
        value = self._parse_product(depth)
        while operator := self._accept("+", "-"):
            summand = self._parse_product(depth)
            value = self._add(value, summand if operator.kind == "+" else -summand)
        return value

    def _parse_product(self, depth: int) -> Array:
        value = self._parse_operand(depth)
        while operator := self._accept("*", "/"):
            operand = self._parse_operand(depth)
            if operator.kind == "*" and operand[:, :-1].any():
                value, operand = operand, value
            if operand[:, :-1].any():
                raise self._create_error("it is not linear in the coefficients")
            value = value * operand[0, -1] if operator.kind == "*" else value / operand[0, -1]
        return value

    def _parse_operand(self, depth: int) -> Array:
        if depth > MAX_NESTING_DEPTH:
            raise self._create_error(f"it is nested more than {MAX_NESTING_DEPTH} levels deep")
        if sign := self._accept("+", "-"):
            return self._parse_operand(depth + 1) * (1 if sign.kind == "+" else -1)
        if self._accept("("):
            value = self._parse_sum(depth + 1)
            if not self._accept(")"):
                raise self._create_syntax_error()
            return value
        if not (token := self._accept("number", "name")):
            raise self._create_syntax_error()
        is_name = token.kind == "name"
        indices = self._indices_by_name[token.text] if is_name else [-1]
        value = np.zeros((len(indices), self._column_count))
        value[np.arange(len(indices)), indices] = 1 if is_name else float(token.text)
        return value
