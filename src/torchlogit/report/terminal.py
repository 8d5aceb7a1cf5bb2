"""Results as terminal text. Text from the data is never interpreted as markup or control codes."""

import io
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.table import Table

from torchlogit.report import formatting, summary
from torchlogit.report.formatting import TextTable, escape_control_characters, format_score

if TYPE_CHECKING:
    from torchlogit.metrics import Assessment, Scores
    from torchlogit.model import Model

type _TitledTable = tuple[str, TextTable]

_NO_MARKUP: dict[str, Any] = {"markup": False, "emoji": False, "highlight": False}
# The width of output that goes to a file or a string, and one that makes no table wrap.
_DEFAULT_WIDTH, _UNLIMITED_WIDTH = 100, 10_000
# The HTML report has the complete lists.
_MAX_EFFECTS, _MAX_WORDS = 8, 8


def print_model(model: Model) -> None:
    """Print how `model` was fitted, its scores and its largest effects."""
    _render_model(_create_console(), model)


def describe_model(model: Model) -> str:
    """Return the text that `print_model` prints."""
    _render_model(console := _create_string_console(), model)
    return _read_string_console(console)


def print_assessment(model: Model, scores: Assessment) -> None:
    """Print the result of `model.evaluate`."""
    titles = "Target", "Positive class", "Threshold"
    baseline = f"{format_score(scores.baseline_accuracy)}, by always predicting {model.majority}"
    console = _create_console()
    _render_fields(console, (field for field in summary.describe_fit(model) if field[0] in titles))
    _render_fields(console, [("Rows", f"{scores.rows:,}"), ("Baseline accuracy", baseline)])
    overall = formatting.tabulate_scores(scores, {})
    _render_tables(console, [("Scores", overall), *_tabulate_details(model, scores)])


def describe_scores(scores: Scores, classes: Sequence[str]) -> str:
    """Return the overall scores, the scores of each class and the confusion matrix."""
    overall_scores = {
        "Accuracy": scores.accuracy,
        "Majority baseline": scores.baseline_accuracy,
        "AUC": scores.auc,
        "Log loss": scores.log_loss,
    }
    console = _create_string_console()
    for table in (
        TextTable([], [[title, format_score(value)] for title, value in overall_scores.items()]),
        formatting.tabulate_classes(scores, classes),
        formatting.tabulate_confusion(scores, classes),
    ):
        console.print(_to_rich_table(table), "")
    return _read_string_console(console)


def describe_table(table: TextTable) -> str:
    """Return `table` with each row on one line, however wide that is."""
    console = _create_string_console(_UNLIMITED_WIDTH)
    console.print(_to_rich_table(table))
    return _read_string_console(console)


def print_message(message: str) -> None:
    """Print `message` to standard error."""
    lines = map(escape_control_characters, message.split("\n"))
    Console(stderr=True, **_NO_MARKUP).print(*lines, sep="\n", soft_wrap=True)


def _render_model(console: Console, model: Model) -> None:
    for sentence in summary.describe_leakage(model):
        console.print(f"{escape_control_characters(sentence)}\n", style="bold", soft_wrap=True)
    _render_fields(console, summary.describe_fit(model))
    has_one_logit = model.positive is not None or model.ordinal
    effects = formatting.tabulate_effects(model.effects[:_MAX_EFFECTS], has_one_logit)
    top_words = [
        [words.column, words.label, ", ".join(words.terms[:_MAX_WORDS])]
        for words in model.report_data.top_words
    ]
    tables = [
        ("Scores", formatting.tabulate_model_scores(model)),
        *_tabulate_details(model, model.test),
        (f"Largest effects on the odds {summary.describe_odds(model)}", effects),
        ("Top words", TextTable([], top_words, 3)),
        ("Columns used", formatting.tabulate_used_columns(model)),
        ("Columns excluded", formatting.tabulate_excluded_columns(model)),
    ]
    _render_tables(console, tables)
    if model.comparison:
        console.print(f"\n{summary.describe_comparison(model.comparison)}", soft_wrap=True)


def _tabulate_details(model: Model, scores: Assessment) -> Iterator[_TitledTable]:
    yield "Test rows by class", formatting.tabulate_classes(scores, model.classes)
    yield "Confusion matrix of the test rows", formatting.tabulate_confusion(scores, model.classes)
    for table in formatting.tabulate_subgroups(model, scores):
        yield f"Test rows by {table.header[0]}", table


def _render_fields(console: Console, fields: Iterable[tuple[str, str]]) -> None:
    for title, text in fields:
        console.print(escape_control_characters(f"{title}: {text}"), soft_wrap=True)


def _render_tables(console: Console, tables: Iterable[_TitledTable]) -> None:
    for title, table in tables:
        if table.rows:
            console.print(f"\n{escape_control_characters(title)}", style="bold")
            console.print(_to_rich_table(table))


def _to_rich_table(table: TextTable) -> Table:
    header = map(escape_control_characters, table.header)
    rich_table = Table(*header, box=None, show_header=bool(table.header))
    for row in table.rows:
        rich_table.add_row(*map(escape_control_characters, row))
    for index, column in enumerate(rich_table.columns):
        column.justify = "left" if index < table.text_column_count else "right"
        column.overflow = "fold"
    return rich_table


def _create_console() -> Console:
    console = Console(**_NO_MARKUP)
    if not console.is_terminal:
        console.width = _DEFAULT_WIDTH
    return console


def _create_string_console(width: int = _DEFAULT_WIDTH) -> Console:
    return Console(
        file=io.StringIO(), width=width, color_system=None, force_jupyter=False, **_NO_MARKUP
    )


def _read_string_console(console: Console) -> str:
    assert isinstance(console.file, io.StringIO)
    return "\n".join(line.rstrip() for line in console.file.getvalue().rstrip().split("\n"))
