"""The arguments and options that several commands share."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperCommand


def define_option(metavar: str, help_text: str, *names: str) -> Any:
    """Return an option that takes a value. By default its name is that of its parameter."""
    return typer.Option(*names, metavar=metavar, help=help_text, show_default=False)


def define_flag(name: str, help_text: str) -> Any:
    return typer.Option(name, help=help_text)


TableArgument = Annotated[
    str,
    typer.Argument(metavar="FILE", help="A file such as CSV, Parquet or Excel, or a directory."),
]
ModelArgument = Annotated[str, typer.Argument(metavar="MODEL", help="A file saved by fit -o.")]
JsonFlag = Annotated[bool, define_flag("--json", "Print the results as one JSON object.")]
ModelOutputOption = Annotated[
    str | None, define_option("FILE", "Save the model to this file.", "--output", "-o")
]
ReportOption = Annotated[str | None, define_option("FILE", "Write an HTML report to this file.")]
SubgroupOption = Annotated[
    list[str] | None, define_option("COLUMNS", "Also score each level of these columns.")
]
OrdinalOption = Annotated[
    str | None,
    define_option(
        "[LEVELS]",
        "Fit proportional odds. List text levels from lowest to highest, such as low,mid,high.",
    ),
]
WeightsOption = Annotated[str | None, define_option("COLUMN", "The column of row weights.")]


class OrdinalCommand(TyperCommand):
    """A command whose --ordinal may have no value, which Typer cannot declare."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        # A list of levels has a comma, which tells it from a file or the next option.
        def has_levels(index: int) -> bool:
            return any("," in x and not x.startswith("--") for x in args[index + 1 : index + 2])

        arguments = [
            "--ordinal=" if argument == "--ordinal" and not has_levels(index) else argument
            for index, argument in enumerate(args)
        ]
        return super().parse_args(ctx, arguments)


def parse_ordinal(levels: str | None) -> Any:
    """Return the `ordinal` argument for the value of --ordinal, which is "" if it has none."""
    return True if levels == "" else levels


def _declare_dialect_options(
    *,
    encoding: Annotated[
        str | None, define_option("NAME", "The file's encoding, such as cp1250.")
    ] = None,
    decimal: Annotated[
        str | None, define_option(".|,", "The decimal mark, if the values are ambiguous.")
    ] = None,
    date_order: Annotated[
        str | None, define_option("dmy|mdy|ymd", "The order of a date's fields, if ambiguous.")
    ] = None,
    separator: Annotated[
        str | None, define_option("CHARACTER", "The field separator. By default it is detected.")
    ] = None,
    header: Annotated[
        bool, define_flag("--header/--no-header", "Whether the file has a row of column names.")
    ] = True,
    column_names: Annotated[
        str | None, define_option("NAMES", "A name for each column, separated by commas.")
    ] = None,
    na_values: Annotated[
        list[str] | None, define_option("[COLUMN=]VALUES", "Additional values to read as missing.")
    ] = None,
    keep_sentinels: Annotated[
        bool, define_flag("--keep-sentinels", "Read sentinel values such as -999 as numbers.")
    ] = False,
    case_sensitive: Annotated[
        bool | None,
        define_flag(
            "--case-sensitive/--no-case-sensitive", "Whether levels such as a and A differ."
        ),
    ] = None,
) -> None:
    """The parameters of this function are the options of every command that reads a table."""


def add_dialect_options(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the reading options in place of the `**dialect` parameter of `command`."""

    @functools.wraps(command)
    def run_command(*, na_values: list[str] | None, **options: Any) -> None:
        command(na_values=_parse_na_values(na_values or []), **options)

    signature = inspect.signature(command)
    *named, _ = signature.parameters.values()
    shared = inspect.signature(_declare_dialect_options).parameters.values()
    run_command.__signature__ = signature.replace(parameters=[*named, *shared])  # type: ignore[attr-defined]
    run_command.__annotations__ = command.__annotations__ | _declare_dialect_options.__annotations__
    return run_command


def _parse_na_values(arguments: list[str]) -> dict[str | None, list[str]]:
    """Parse arguments such as `-9` and `age=98,99`. The key None stands for every column."""
    values_by_name: dict[str | None, list[str]] = {}
    for argument in arguments:
        name, _, values = argument.rpartition("=")
        values_by_name.setdefault(name or None, []).extend(values.split(","))
    return values_by_name
