"""Separate `strata(g)`, fixed effects `| a + b` and random effects `(1 + x | g)` from a formula.

This works on the formula's text, since the grouping columns must be known before the data are read.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from torchlogit.common.errors import InputError
from torchlogit.inference.formula.syntax import QUOTED_TEXT

_COLUMN = r"`(?P<quoted>[^`]*)`|(?P<plain>[^\W\d][\w.]*(?:-[\w.]+)*)"
_CATEGORY_CALL = re.compile(r"(?:C|factor|as\.factor)\((.*)\)", re.DOTALL)
_STRATA_CALL = re.compile(r"(?<![\w.])strata\s*\(")

type Grouping = tuple[str, ...]
"""The columns whose combinations of values are the levels of one grouping factor."""


class RandomTermSyntax(NamedTuple):
    """One `(slopes | grouping)`."""

    slopes: str
    """The text before the bar, which is the right side of a formula."""
    grouping: Grouping
    is_correlated: bool


@dataclass
class GroupSyntax:
    """A formula without its grouping terms, and those terms."""

    formula: str
    strata: Grouping = ()
    fixed: list[Grouping] = field(default_factory=list)
    random: list[RandomTermSyntax] = field(default_factory=list)

    @property
    def groupings(self) -> list[Grouping]:
        """Each distinct grouping, in the formula's order."""
        groupings = [self.strata, *self.fixed, *(term.grouping for term in self.random)]
        return list(dict.fromkeys(filter(None, groupings)))

    @property
    def column_names(self) -> list[str]:
        return list(dict.fromkeys(name for grouping in self.groupings for name in grouping))


def _mask_quoted(text: str) -> str:
    return re.sub(QUOTED_TEXT, lambda match: "_" * len(match[0]), text)


def _mask_nested(text: str) -> str:
    """Replace each character inside quotes or brackets with an underscore."""
    characters, depth = [], 0
    for character in _mask_quoted(text):
        depth -= character in ")]}"
        characters.append("_" if depth > 0 else character)
        depth += character in "([{"
    return "".join(characters)


def _split_top_level(text: str, separator: str) -> list[str]:
    """Split `text` at each match of the pattern `separator` outside quotes and brackets."""
    matches = re.finditer(separator, _mask_nested(text))
    bounds = [0, *(index for match in matches for index in match.span()), len(text)]
    return [text[start:stop] for start, stop in zip(bounds[::2], bounds[1::2], strict=True)]


def _parse_column(text: str) -> str:
    text = text.strip()
    if call := _CATEGORY_CALL.fullmatch(text):  # A grouping column is a category in any case.
        text = call[1].strip()
    if not (match := re.fullmatch(_COLUMN, text)):
        raise InputError(
            f"A grouping factor must be a column's name, or an interaction such as a:b, but the "
            f"formula has {text!r}. Make it a column of the data first."
        )
    return match["plain"] or match["quoted"]


def _parse_grouping(text: str, separator: str = "[:^]") -> Grouping:
    """Parse `a`, or the interaction `a:b`, which R's fixest writes as `a^b`."""
    return tuple(dict.fromkeys(map(_parse_column, _split_top_level(text, separator))))


def _iter_nested_groupings(text: str) -> Iterator[Grouping]:
    """Expand `a/b` to `a` and `b:a`, as R's lme4 does."""
    grouping: Grouping = ()
    for part in _split_top_level(text, "/"):
        grouping = tuple(dict.fromkeys((*_parse_grouping(part), *grouping)))
        yield grouping


def _parse_random_terms(text: str) -> list[RandomTermSyntax]:
    """Parse the `text` inside the parentheses of a random term."""
    slopes, *groupings = _split_top_level(text, r"\|\|?")
    if len(groupings) > 1 or not slopes.strip():
        raise InputError(f"A random term has one bar, as in (1 + x | g), but it is ({text}).")
    is_correlated = "||" not in _mask_nested(text)
    return [
        RandomTermSyntax(slopes.strip(), grouping, is_correlated)
        for grouping in _iter_nested_groupings(groupings[0])
    ]


def _parse_fixed_effects(text: str) -> list[Grouping]:
    by_columns = {frozenset(x): x for x in map(_parse_grouping, _split_top_level(text, r"\+"))}
    return list(by_columns.values())


def split_group_terms(formula: str, has_strata_function: bool = False) -> GroupSyntax:
    """Return the parts of `formula`. If the caller `has_strata_function`, it keeps that name."""
    left, _, right = formula.partition("~")
    right, *absorbed = _split_top_level(right, r"\|")
    if len(absorbed) > 1:
        raise InputError(
            "A formula has at most one | outside parentheses, before the fixed effects, as in "
            "'y ~ x | a + b'. Write a random effect as (1 | g), and a condition inside I(...)."
        )
    syntax = GroupSyntax(formula, fixed=_parse_fixed_effects(absorbed[0]) if absorbed else [])
    # Each summand keeps its sign, so joining the remaining ones restores their text.
    remaining = []
    for summand in _split_top_level(right, r"(?=[-+])"):
        term = summand.strip().removeprefix("+").strip()
        masked, arguments = _mask_nested(term), term.partition("(")[2][:-1]
        if re.fullmatch(r"\(_*\)", masked) and "|" in _mask_nested(arguments):
            syntax.random += _parse_random_terms(arguments)
        elif not has_strata_function and re.fullmatch(r"strata\s*\(_*\)", masked):
            syntax.strata = tuple(dict.fromkeys(syntax.strata + _parse_grouping(arguments, "[,:]")))
        else:
            remaining.append(summand)
    text = "".join(remaining).strip()
    if not has_strata_function and _STRATA_CALL.search(_mask_quoted(text)):
        raise InputError("strata(...) must be added with +, and be in no interaction.")
    if syntax.groupings:
        syntax.formula = f"{left}~ {text.removeprefix('+').strip() or 1}"
    return syntax
