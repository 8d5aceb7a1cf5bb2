"""Translate R's formula syntax into Python's, and hold the names that a formula can use.

A column name that is not an ASCII Python identifier, or is in `FUNCTIONS`, becomes an *alias*:
an identifier that encodes the name, and that `restore_names` decodes in labels and messages.
"""

import keyword
import re
from collections.abc import Collection, Iterator, Mapping
from importlib import import_module
from types import ModuleType
from typing import Any, Self

from torchlogit.common.errors import InputError
from torchlogit.inference.formula.functions import FUNCTIONS

_STRING = r"""(?P<string>"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')"""
QUOTED_TEXT = rf"`(?P<quoted>[^`]*)`|{_STRING}"
_TOKEN = rf"{QUOTED_TEXT}|\^|&&?|\|\|?|!(?!=)|(?<![\w.])(?P<name>[^\W\d][\w.]*)"
_COMPOUND = r"[\w.]+(?:[-/][\w.]+)+"  # A name with - or / in it, such as km/h.
_CATEGORY = r"\b(?:C|factor|relevel)\(\s*(?:`([^`]*)`|([\w./-]+))\s*[,)]"
_RANGE = r"(?<=[(,=%])\s*(?P<start>-?\d{1,3}):(?P<stop>-?\d{1,3})(?=\s*(?:[,)~]|and\b|or\b))"
_OPERAND = r"[\w.]*\((?:[^()]|\([^()]*\))*\)|[\w.]++"
_INFIX = (
    rf"(?<![\w.])(?P<left>{_OPERAND})\s*(?P<symbol>%%|%/%|%in%(?=\s*c\())\s*"
    rf"(?P<right>{_OPERAND})(?!\s*(?:\*\*|[.\[(]))"
)
_INFIX_TEMPLATES = {"%%": "({} % {})", "%/%": "({} // {})", "%in%": "{}.isin({})"}
_FROM_R = {
    **{"^": "**", "as.factor": "factor", "TRUE": "True", "FALSE": "False"},
    # Python's keywords have the precedence of R's symbols, below that of a comparison.
    **{"&": " and ", "&&": " and ", "|": " or ", "||": " or ", "!": " not "},
}


def to_alias(name: str) -> str:
    """Return `name` if Python can use it as a variable, and otherwise its alias."""
    is_identifier = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
    return name if is_identifier and name not in FUNCTIONS else f"_x{name.encode().hex()}_x"


def restore_names(text: object) -> str:
    """Return `str(text)` with each alias replaced by the original name."""
    return re.sub(r"\b_x((?:[0-9a-f]{2})+)_x\b", lambda x: bytes.fromhex(x[1]).decode(), str(text))


def find_category_names(formula: str) -> set[str]:
    """Return the columns that `formula` passes directly to `C`, `factor` or `relevel`."""
    return {quoted or plain for quoted, plain in re.findall(_CATEGORY, formula)}


def replace_quote_calls(formula: str) -> str:
    """Replace statsmodels' Q("a name") with R's backticks."""
    return re.sub(r"""\bQ\(\s*(["'])(.*?)\1\s*\)""", r"`\2`", formula)


def find_compound_names(formula: str) -> list[str]:
    """Return the unquoted text that may name a column with a - or / in it, such as `km/h`."""
    return re.findall(_COMPOUND, re.sub(QUOTED_TEXT, " ", formula))


def quote_compound_names(formula: str, columns: Collection[str]) -> str:
    """Put backticks around each of the `columns`, such as education-num, that has an operator."""
    names = [x for x in columns if re.fullmatch(_COMPOUND, x) and re.search(r"[^\W\d]", x)]
    if not names:
        return formula

    def quote_name(match: re.Match[str]) -> str:
        if (name := match["name"]) is None:
            return match[0]
        if all(part in columns or part.isdecimal() for part in re.split("[-/]", name)):
            operation = re.sub("[-/]", r" \g<0> ", name)
            raise InputError(
                f"{name} is ambiguous. Write `{name}` in backticks for the column of that name, "
                f"or {operation} with spaces for the operator."
            )
        return f"`{name}`"

    alternatives = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    return re.sub(
        rf"{QUOTED_TEXT}|(?<![\w.])(?P<name>{alternatives})(?![\w.(])", quote_name, formula
    )


def translate_to_python(formula: str, variables: Collection[str]) -> str:
    """Return `formula` in Python's syntax, with an alias for each of the `variables`."""

    def translate_token(token: re.Match[str]) -> str:
        if token["quoted"] is not None:
            return to_alias(token["quoted"])
        if token["string"]:  # Formulaic's tokenizer counts the brackets inside a string too.
            return re.sub(r"[][(){}`]", lambda x: f"\\x{ord(x[0]):02x}", token[0])
        name, rest = token["name"] or "", formula[token.end() :].lstrip()
        if re.match("=(?!=)", rest):  # A parameter, such as R's Boundary.knots.
            return to_alias(name) if "." in name else token[0]
        if name and name in variables and not rest.startswith("("):
            return to_alias(name)
        return _FROM_R.get(token[0], token[0])

    return _translate_infixes(_expand_ranges(re.sub(_TOKEN, translate_token, formula)))


def _expand_ranges(text: str) -> str:
    """Replace an argument such as 1:3 with c(1, 2, 3), except in a string, slice or dict."""

    def expand_range(match: re.Match[str]) -> str:
        if match["start"] is None:
            return match[0]
        start, stop = int(match["start"]), int(match["stop"])
        step = 1 if start <= stop else -1
        return f"c({', '.join(map(str, range(start, stop + step, step)))})"

    return re.sub(rf"{_STRING}|\[[^][]*\]|\{{[^{{}}]*\}}|{_RANGE}", expand_range, text)


def _translate_infixes(text: str) -> str:
    """Replace R's %%, %/% and %in%, which bind more tightly than * does.

    Next to a power or a minus sign, which may bind more tightly still, they stay a syntax error.
    """

    def translate_infix(match: re.Match[str]) -> str:
        if match["string"] or match.string[: match.start()].rstrip().endswith(("**", "-", "%")):
            return match[0]
        return _INFIX_TEMPLATES[match["symbol"]].format(match["left"], match["right"])

    while "%" in text and (new := re.sub(f"{_STRING}|{_INFIX}", translate_infix, text)) != text:
        text = new
    return text


def _is_function_or_module(value: Any) -> bool:
    return callable(value) or isinstance(value, ModuleType)


class Environment(Mapping[str, Any]):
    """The names that a formula can use besides the columns: `FUNCTIONS` and the caller's variables.

    An `Inference` stores it, so it keeps only the variables in use, and can be pickled.
    """

    def __init__(self, variables: Mapping[str, Any]) -> None:
        self.variables = dict(variables)

    @classmethod
    def from_names(cls, formula: str, names: Mapping[str, Any]) -> Self:
        """Keep the `names` that occur in `formula`, but no callable that shadows `FUNCTIONS`."""
        words = set(re.findall(r"\w+", formula)) & names.keys()
        shadowed = {x for x in words & FUNCTIONS.keys() if _is_function_or_module(names[x])}
        return cls({to_alias(word): names[word] for word in words - shadowed})

    def __getitem__(self, name: str) -> Any:
        return FUNCTIONS[name] if name in FUNCTIONS else self.variables[name]

    def __iter__(self) -> Iterator[str]:
        return iter(FUNCTIONS | self.variables)

    def __len__(self) -> int:
        return len(FUNCTIONS) + len(self.variables)

    def __getstate__(self) -> tuple[dict[str, Any], dict[str, str]]:
        """Replace each module, which cannot be pickled, with its name."""
        modules = {k: x.__name__ for k, x in self.variables.items() if isinstance(x, ModuleType)}
        return {k: x for k, x in self.variables.items() if k not in modules}, modules

    def __setstate__(self, state: tuple[dict[str, Any], dict[str, str]]) -> None:
        self.variables = state[0] | {name: import_module(path) for name, path in state[1].items()}
