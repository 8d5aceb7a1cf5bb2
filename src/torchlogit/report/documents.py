"""A header, tables and notes, rendered alike as terminal text and as notebook HTML."""

import math
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
lazy import pandas as pd

from torchlogit.report.formatting import (
    TextTable,
    escape_control_characters,
    format_number,
    format_p_value,
)
from torchlogit.report.terminal import describe_table

type Columns = Mapping[str, Any]
"""Maps a name to a list or an array. The text columns come first, and label the rows."""

_P_VALUE_COLUMNS = "p", "p_holm", "p_tukey"


class Document(NamedTuple):
    """The printed form of a result. All its strings are plain text."""

    header: Sequence[str]
    tables: Sequence[tuple[str, TextTable]]
    """Pairs of a title, which may be empty, and a table."""
    notes: Sequence[str] = ()

    def to_text(self) -> str:
        def join_lines(lines: Iterable[str]) -> str:
            return "".join(f"{escape_control_characters(line)}\n" for line in lines if line)

        tables = [f"{join_lines([title])}{describe_table(x)}\n" for title, x in self.tables]
        blocks = join_lines(self.header), *tables, join_lines(self.notes)
        return "\n".join(filter(None, blocks)).removesuffix("\n")

    def to_html(self) -> str:
        header, notes = (
            f"<p>{'<br>'.join(map(escape, lines))}</p>" if lines else ""
            for lines in (self.header, self.notes)
        )
        tables = "".join(_render_html_table(title, table) for title, table in self.tables)
        # These classes stop MathJax from reading the dollar signs of a label as a formula.
        return f'<div class="tex2jax_ignore mathjax_ignore">{header}{tables}{notes}</div>'


def _render_html_table(title: str, table: TextTable) -> str:
    def render_row(tag: str, cells: Sequence[str]) -> str:
        sides = ("left" if i < table.text_column_count else "right" for i in range(len(cells)))
        return "<tr>{}</tr>".format(
            "".join(
                f'<{tag} style="text-align: {side}">{escape(cell)}</{tag}>'
                for side, cell in zip(sides, cells, strict=True)
            )
        )

    heading = f"<p><b>{escape(title)}</b></p>" if title else ""
    head, body = render_row("th", table.header), "".join(render_row("td", x) for x in table.rows)
    return f'{heading}<table class="dataframe"><thead>{head}</thead><tbody>{body}</tbody></table>'


def _get_label_names(columns: Columns) -> list[str]:
    """Return the names of the text columns."""
    return [name for name, x in columns.items() if len(x) and isinstance(x[0], str)]


def tabulate_columns(columns: Columns, decimals: int | None = None) -> TextTable:
    """Return `columns` as text, with `decimals` places or else four significant digits."""

    def format_cell(name: str, value: Any) -> str:
        if not isinstance(value, Real):
            return str(value)
        if isinstance(value, Integral):
            return f"{value:,}"
        if decimals is not None and math.isfinite(value):
            return f"{value:z.{decimals}f}"
        return (format_p_value if name in _P_VALUE_COLUMNS else format_number)(float(value))

    cells = ([format_cell(name, value) for value in values] for name, values in columns.items())
    header = list(columns)
    return TextTable(header, list(zip(*cells, strict=True)), len(_get_label_names(columns)))


def to_indexed_frame(columns: Columns) -> pd.DataFrame:
    """Return `columns` as a frame that is indexed by the text columns."""
    frame, names = pd.DataFrame(dict(columns)), _get_label_names(columns)
    return frame.set_index(names) if names else frame


def to_records(columns: Columns) -> list[dict[str, Any]]:
    """Return a dict of Python values for each row of `columns`."""
    lists = ([x.item() if isinstance(x, np.generic) else x for x in y] for y in columns.values())
    return [dict(zip(columns, row, strict=True)) for row in zip(*lists, strict=True)]
