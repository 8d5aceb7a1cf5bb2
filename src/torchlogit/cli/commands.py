"""The commands. Each parses its arguments, calls the library and prints the result.

Results go to standard output, and everything else to standard error. The library is imported
lazily, so that `--help` is fast. A command's docstring is its help text.
"""

import os
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any
lazy import json

import typer

from torchlogit.cli.options import (
    JsonFlag,
    ModelArgument,
    ModelOutputOption,
    OrdinalCommand,
    OrdinalOption,
    ReportOption,
    SubgroupOption,
    TableArgument,
    WeightsOption,
    add_dialect_options,
    define_flag,
    define_option,
    parse_ordinal,
)
from torchlogit.common.errors import InputError, RankError
from torchlogit.common.progress import COMPILATION_LOGGER, show_delayed_progress
lazy from torchlogit import Model, datasets, distributed, inference, load, workflow
lazy from torchlogit.common.atomic import open_atomic, validate_output_paths
lazy from torchlogit.data import prefer_numpy
lazy from torchlogit.distributed.process_group import open_process_group
lazy from torchlogit.report import terminal

Columns = list[str] | None

# Plain help starts faster than Rich's, and does not interpret markup in the arguments it echoes.
app = typer.Typer(
    description="Exact, fast logistic regression.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


@app.command("demo")
def run_demo(
    output: ModelOutputOption = None, report: ReportOption = None, as_json: JsonFlag = False
) -> None:
    """Fit and evaluate a model of the breast cancer data."""
    with _report_errors():
        validate_output_paths([], [], model=output, report=report)
        _write_results(workflow.demo(), output, report, show_rows=False, as_json=as_json)


@app.command("sample-data")
def write_sample_data(
    file: Annotated[str, typer.Argument(metavar="FILE", help="A new CSV file, such as loans.csv.")],
) -> None:
    """Write 1,000 simulated loans to a CSV file."""
    with _report_errors():
        if not file.lower().endswith(".csv"):
            raise InputError(f"FILE must end in .csv, but it is {file!r}.")
        loans = datasets.make_loans()
        with open_atomic(file, overwrite=False) as output:
            output.write(loans.write_csv().encode())
    terminal.print_message(f"Saved {len(loans):,} simulated loans to {file}")


@app.command("fit", cls=OrdinalCommand)
@add_dialect_options
def fit_model(
    file: TableArgument,
    target: Annotated[str, define_option("COLUMN", "The column to predict.")],
    positive: Annotated[
        str | None,
        define_option("CLASS", "The positive class. By default it is inferred from the labels."),
    ] = None,
    ordinal: OrdinalOption = None,
    output: ModelOutputOption = None,
    report: ReportOption = None,
    show_rows: Annotated[
        bool, define_flag("--show-rows", "Include values of individual test rows in the report.")
    ] = False,
    as_json: JsonFlag = False,
    use: Annotated[Columns, define_option("COLUMNS", "Never exclude these columns.")] = None,
    drop: Annotated[Columns, define_option("COLUMNS", "Exclude these columns.")] = None,
    number: Annotated[
        Columns, define_option("COLUMNS", "Read as numbers. Other values become missing.")
    ] = None,
    date: Annotated[
        Columns, define_option("COLUMNS", "Read as dates. Other values become missing.")
    ] = None,
    category: Annotated[Columns, define_option("COLUMNS", "Read as categories.")] = None,
    text: Annotated[Columns, define_option("COLUMNS", "Read as free text.")] = None,
    bag: Annotated[
        str, define_option("tfidf|counts|binary", "The encoding of text. Default: tfidf.")
    ] = "tfidf",
    splines: Annotated[
        bool, define_flag("--splines", "Fit nonlinear effects of all numbers and dates.")
    ] = False,
    spline: Annotated[
        Columns, define_option("COLUMNS", "Fit nonlinear effects of these columns.")
    ] = None,
    interactions: Annotated[
        bool, define_flag("--interactions", "Add the interactions of all pairs of columns.")
    ] = False,
    interaction: Annotated[Columns, define_option("A:B", "Add this interaction.")] = None,
    split: Annotated[
        str | None,
        define_option("SIZES", "Such as 60/20/20, with a validation set. Default: 80/20."),
    ] = None,
    test: Annotated[str | None, define_option("FILE", "Read the test rows from this file.")] = None,
    group: Annotated[
        str | None, define_option("COLUMN", "Keep rows with the same value in the same split.")
    ] = None,
    no_groups: Annotated[
        bool, define_flag("--no-groups", "Do not group duplicates or repeated IDs.")
    ] = False,
    time: Annotated[str | None, define_option("COLUMN", "Test on the latest rows.")] = None,
    seed: Annotated[int, typer.Option(help="The random seed of the split and the folds.")] = 42,
    weights: WeightsOption = None,
    alpha: Annotated[
        float | None, define_option("NUMBER", "The penalty strength. By default it is tuned.")
    ] = None,
    l1_ratio: Annotated[
        float, define_option("NUMBER", "From 0 (ridge, the default) to 1 (lasso).")
    ] = 0.0,
    rule: Annotated[
        str, define_option("best|1se", "1se selects alpha by the one-standard-error rule.")
    ] = "best",
    cost: Annotated[
        str | None,
        define_option("fn=5,fp=1", "Set the threshold from false negative and positive costs."),
    ] = None,
    model: Annotated[str, define_option("logistic|mlp", "The model type.", "--model")] = "logistic",
    hidden: Annotated[
        str, define_option("WIDTHS", "An MLP's hidden layers. Default: 32,32.")
    ] = "32,32",
    compare: Annotated[str | None, define_option("mlp", "Test whether an MLP is better.")] = None,
    by: SubgroupOption = None,
    refit: Annotated[bool, define_flag("--refit", "After the test, refit on all rows.")] = False,
    stream: Annotated[
        bool | None,
        define_flag("--stream/--no-stream", "Stream from disk. Default: if memory is too small."),
    ] = None,
    **dialect: Any,
) -> None:
    """Fit a model to a table, and evaluate it on held-out rows.

    For COLUMNS, separate the names with commas or repeat the option.
    """
    with _report_errors():
        validate_output_paths([], [file, test], model=output, report=report)
        if group and no_groups:
            raise InputError("--group and --no-groups cannot be used together.")
        fitted_model = _fit_table(
            file,
            target,
            positive=positive,
            ordinal=parse_ordinal(ordinal),
            use=use or (),
            drop=drop or (),
            types=_parse_column_types(number=number, date=date, category=category, text=text),
            bag=bag,
            splines=splines or spline or False,
            interactions=interactions or interaction or False,
            split=split,
            test=test,
            group=False if no_groups else group,
            time=time,
            seed=seed,
            weights=weights,
            alpha=alpha,
            l1_ratio=l1_ratio,
            rule=rule,
            cost=cost,
            model=model,
            hidden=hidden,
            compare=compare,
            by=by or (),
            refit=refit,
            stream=stream,
            progress=sys.stderr.isatty(),
            **dialect,
        )
        if fitted_model:
            _write_results(fitted_model, output, report, show_rows, as_json)


@app.command("predict")
@add_dialect_options
def write_predictions(
    model_file: ModelArgument,
    file: TableArgument,
    output: Annotated[
        str | None,
        define_option("FILE", "The CSV file to write. Default: standard output.", "--output", "-o"),
    ] = None,
    keep: Annotated[Columns, define_option("COLUMNS", "Copy these columns to the output.")] = None,
    explain: Annotated[
        bool, define_flag("--explain", "Add each row's largest feature contributions.")
    ] = False,
    towards: Annotated[
        str | None,
        define_option("CLASS", "Explain the log odds of this class. Default: the positive class."),
    ] = None,
    top: Annotated[
        int | None, define_option("N", "Explain with this many contributions. Default: 3.")
    ] = None,
    as_json: JsonFlag = False,
    **dialect: Any,
) -> None:
    """Write a prediction and a probability for each row, in order."""
    with _report_errors():
        validate_output_paths([output], [model_file, file])
        if as_json and output is None:
            raise InputError("--json needs -o, since the predictions would go to standard output.")
        model = load(model_file)
        row_count = model.write_predictions(
            file,
            sys.stdout.buffer if output is None else output,
            keep=keep or (),
            explain=explain,
            towards=towards,
            top=top,
            progress=sys.stderr.isatty() and output is not None,
            **dialect,
        )
    if as_json:
        _print_json({**model.describe_target(), "rows": row_count, "output": output})
        return
    if model.positive is not None:
        terminal.print_message(f"Positive class: {model.positive}")
    if output is not None:
        terminal.print_message(f"Saved {row_count:,} rows to {output}")


@app.command("evaluate")
@add_dialect_options
def evaluate_model(
    model_file: ModelArgument,
    file: TableArgument,
    by: SubgroupOption = None,
    as_json: JsonFlag = False,
    **dialect: Any,
) -> None:
    """Evaluate a saved model on labeled rows."""
    with _report_errors():
        model = load(model_file)
        scores = model.evaluate(file, by=by or (), **dialect)
    if as_json:
        _print_json({**model.describe_target(), "test": scores.to_dict()})
    else:
        terminal.print_assessment(model, scores)


@app.command("summary", cls=OrdinalCommand)
@add_dialect_options
def print_summary(
    file: TableArgument,
    formula: Annotated[str, define_option("TEXT", 'Such as "default ~ age + income + region".')],
    positive: Annotated[
        str | None, define_option("CLASS", "The positive class of a binary outcome.")
    ] = None,
    reference: Annotated[
        list[str] | None, define_option("COLUMN=LEVEL", "The reference level of a category.")
    ] = None,
    weights: WeightsOption = None,
    weight_kind: Annotated[
        str | None,
        define_option("frequency|sampling", "The type of weights. Not needed for a count table."),
    ] = None,
    cov: Annotated[str | None, define_option("HC0|HC1|HC3", "Use robust standard errors.")] = None,
    cluster: Annotated[
        Columns, define_option("COLUMNS", "Cluster the standard errors by each of these columns.")
    ] = None,
    survey_strata: Annotated[
        str | None,
        define_option("COLUMN", "A survey's strata. --cluster is then the primary sampling unit."),
    ] = None,
    ordinal: OrdinalOption = None,
    quadrature_points: Annotated[
        int | None,
        define_option("N", "For random effects, where 1 is Laplace. Default: until convergence."),
    ] = None,
    bias_correction: Annotated[
        bool, define_flag("--bias-correction", "Correct the bias of a fit with fixed effects.")
    ] = False,
    firth: Annotated[
        bool, define_flag("--firth", "Use Firth's estimate, which is finite under separation.")
    ] = False,
    profile: Annotated[
        bool, define_flag("--profile", "Use profile likelihood confidence intervals, not Wald's.")
    ] = False,
    level: Annotated[
        float, define_option("FRACTION", "The confidence level. Default: 0.95.")
    ] = 0.95,
    as_json: JsonFlag = False,
    **dialect: Any,
) -> None:
    """Print a formula's coefficients and their standard errors.

    The fit has no penalty. In the formula, + strata(g) conditions on the strata g, | a + b adds
    fixed effects, and + (1 + x | g) adds random effects.
    """
    with _report_errors(), prefer_numpy():
        if invalid_pairs := [pair for pair in reference or () if "=" not in pair]:
            raise InputError(f"--reference needs COLUMN=LEVEL, not {invalid_pairs[0]!r}.")
        with show_delayed_progress(delay_seconds=0) as report_progress:
            report_progress("Reading")
            result = inference.logit(
                formula,
                file,
                weights=weights,
                weight_kind=weight_kind,
                cov=cov,
                cluster=_split_column_names(cluster or ()) or None,
                survey_strata=survey_strata,
                firth=firth,
                ordinal=parse_ordinal(ordinal),
                quadrature_points="auto" if quadrature_points is None else quadrature_points,
                bias_correction=bias_correction,
                reference=dict(pair.split("=", 1) for pair in reference or ()),
                positive=positive,
                context={},
                **dialect,
            )
            report_progress("Computing the intervals")
            table = result.table(level, "profile" if profile else "wald")
        if as_json:
            _print_json(table.to_dict())
        else:
            print(table)


@contextmanager
def _report_errors() -> Iterator[None]:
    """Print warnings and expected errors without a traceback. An error exits with status 1."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: terminal.print_message(f"Warning: {message}")
        try:
            yield
        except (InputError, RankError, MemoryError) as error:
            message = "There is not enough memory." if isinstance(error, MemoryError) else error
            terminal.print_message(f"Error: {message}")
            raise typer.Exit(1) from None


def _split_column_names(arguments: Iterable[str]) -> list[str]:
    """Return the distinct names in comma-separated `arguments`."""
    names = (name.strip() for argument in arguments for name in argument.split(","))
    return list(dict.fromkeys(filter(None, names)))


def _parse_column_types(**names_by_type: Columns) -> dict[str, str]:
    column_types: dict[str, str] = {}
    for column_type, names in names_by_type.items():
        for name in names or ():
            if (first_type := column_types.setdefault(name, column_type)) != column_type:
                raise InputError(
                    f"Column {name!r} is given two types, by --{first_type} and --{column_type}."
                )
    return column_types


def _fit_table(file: str, target: str, **options: Any) -> Model | None:
    """Fit in this process, or as one of the ranks that torchrun started.

    Only rank 0 prints and writes files, so the other ranks return None.
    """
    if os.environ.get("WORLD_SIZE", "1") == "1" or not {"RANK", "MASTER_ADDR"} <= set(os.environ):
        return workflow.fit(file, target, **options)
    if not (is_first_rank := os.environ["RANK"] == "0"):
        warnings.simplefilter("ignore")
        COMPILATION_LOGGER.disabled = True
        options["progress"] = False
    with open_process_group():
        model = distributed.fit_table(file, target, **options)
    return model if is_first_rank else None


def _write_results(
    model: Model, output: str | None, report: str | None, show_rows: bool, as_json: bool
) -> None:
    if output is not None:
        model.save(output)
    if report is not None:
        model.report(report, show_rows=show_rows)
    if as_json:
        _print_json(model.to_dict())
    else:
        terminal.print_model(model)
    for path in filter(None, (output, report)):
        terminal.print_message(f"Saved {path}")


def _print_json(value: object) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))
