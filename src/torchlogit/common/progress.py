"""A progress bar on standard error, and the logger that reports compilation."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

lazy from rich.console import Console
lazy from rich.progress import Progress

type ProgressCallback = Callable[[str], None]
"""Advances the progress bar by one step, and sets its description."""

PROGRESS_DELAY_SECONDS = 2.0  # A shorter fit ends before a progress bar could be read.

COMPILATION_LOGGER = logging.getLogger("torchlogit.compilation")
"""Receives an INFO record before each kernel is compiled."""

_enclosing_callback = ContextVar[ProgressCallback | None]("enclosing_callback", default=None)


@contextmanager
def show_progress(total: int | None, enabled: bool) -> Iterator[ProgressCallback]:
    """Show a progress bar of `total` steps if `enabled`, and yield the callback that advances it.

    With `total=None` the bar is indeterminate, and is erased on exit.
    """
    if not enabled:
        yield lambda _: None
        return
    console = Console(stderr=True)
    with Progress(console=console, redirect_stdout=False, transient=total is None) as bar:
        task = bar.add_task("", total=total)
        yield lambda description: bar.update(task, advance=1, description=description)


@contextmanager
def show_delayed_progress(
    delay_seconds: float = PROGRESS_DELAY_SECONDS,
) -> Iterator[ProgressCallback]:
    """Yield a callback that starts an indeterminate bar once `delay_seconds` have passed.

    The bar is drawn only in a terminal or a notebook, and is erased on exit. Nested calls share it.
    """
    if enclosing := _enclosing_callback.get():
        yield enclosing
        return
    start_time = time.monotonic()
    advance: ProgressCallback | None = None

    def report_progress(description: str) -> None:
        nonlocal advance
        if advance is None and time.monotonic() - start_time >= delay_seconds:
            is_visible = "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
            advance = stack.enter_context(show_progress(None, is_visible))
        if advance is not None:
            advance(description)

    with ExitStack() as stack, _enclosing_callback.set(report_progress):
        yield report_progress
