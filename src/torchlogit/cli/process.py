"""The entry point, which sets up signals and standard streams before any slow import."""

import gc
import io
import logging
import os
import signal
import sys
from collections.abc import Buffer, Iterator
from contextlib import contextmanager
from typing import TextIO
lazy import resource

from torchlogit.common.progress import COMPILATION_LOGGER
lazy from torchlogit.cli.commands import app

# Importing the numerical libraries creates up to a million objects. Scanning them for reference
# cycles, during the imports and again at exit, would take up to a second.
_GARBAGE_COLLECTION_THRESHOLD = 1_000_000
# Sent by terminals, by resource limits, and by batch schedulers ahead of a time limit.
_TERMINATING_SIGNALS = "INT", "TERM", "HUP", "QUIT", "BREAK", "XCPU", "ALRM", "USR1", "USR2"
# By the shell's convention, the exit status after a signal is this plus the signal's number.
_SIGNAL_STATUS_OFFSET = 128


def main() -> None:
    """Run the `torchlogit` command."""
    _replace_standard_streams()
    COMPILATION_LOGGER.setLevel(logging.INFO)
    COMPILATION_LOGGER.addHandler(_FirstRecordHandler())
    COMPILATION_LOGGER.propagate = False
    gc.set_threshold(_GARBAGE_COLLECTION_THRESHOLD)
    if sys.platform == "linux" and _has_memory_limit():
        # Polars' allocator would retain the memory that it frees, which counts against the limit.
        os.environ["_RJEM_MALLOC_CONF"] = "retain:false"
    try:
        with _exit_on_signals():
            app()
    except StandardOutputError as error:
        sys.exit(f"Error: {error}")
    finally:
        gc.freeze()


class _FirstRecordHandler(logging.Handler):
    """Prints only its first record, to standard error."""

    _has_printed = False

    def emit(self, record: logging.LogRecord) -> None:
        if not self._has_printed:
            self._has_printed = True
            # A progress bar replaces sys.stderr while it is shown.
            print(record.getMessage(), file=sys.stderr)


def _has_memory_limit() -> bool:
    limits = map(resource.getrlimit, (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    return any(soft_limit != resource.RLIM_INFINITY for soft_limit, _ in limits)


@contextmanager
def _exit_on_signals() -> Iterator[None]:
    """On a terminating signal, unwind the stack to delete temporary files, and exit silently."""
    received_signals: list[int] = []

    def handle_signal(number: int, _: object) -> None:
        # A closing terminal sends SIGHUP twice. Only a second Ctrl-C may interrupt the cleanup.
        if received_signals and number != signal.SIGINT and sys.exception() is not None:
            return
        received_signals.append(number)
        sys.unraisablehook = lambda _: None
        raise KeyboardInterrupt

    for name in _TERMINATING_SIGNALS:
        number = getattr(signal, f"SIG{name}", None)
        # An ignored signal stays ignored: SIGHUP under nohup, SIGINT in a background job.
        if number and signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
            signal.signal(number, handle_signal)
    try:
        yield
    finally:
        # Exit on any exception: Matplotlib's compiled code turns the interrupt into a ValueError.
        if received_signals:
            sys.exit(_SIGNAL_STATUS_OFFSET + received_signals[0])


class StandardOutputError(Exception):
    """Writing the results failed. A handler would attribute an `OSError` to an output file."""


class _FlushingWriter(io.BufferedWriter):
    """Flushes each write, so that an error surfaces at once. Output after an error is discarded."""

    def write(self, data: Buffer, /) -> int:
        try:
            super().write(data)
            self.flush()
        except OSError as error:
            with open(os.devnull, "wb") as null_device:  # noqa: PTH123
                os.dup2(null_device.fileno(), self.fileno())
            self.handle_error(error)
        return memoryview(data).nbytes

    def handle_error(self, error: OSError) -> None:
        """Ignore `error`, so that a lost warning or progress bar does not abort the command."""


class _ResultWriter(_FlushingWriter):
    """Ends the command if a write fails."""

    def handle_error(self, error: OSError) -> None:
        if isinstance(error, BrokenPipeError):  # The reader, such as `head`, has exited.
            sys.exit(1)
        raise StandardOutputError(f"Standard output cannot be written: {error.strerror}.")


def _replace_standard_streams() -> None:
    """Make a failed write to standard output end the command, but not one to standard error."""
    # A stream that a calling program has replaced may have no file descriptor, and is kept.
    if sys.stdout is sys.__stdout__:
        sys.stdout = _reopen_stream(sys.stdout, _ResultWriter)
    if sys.stderr is sys.__stderr__:
        sys.stderr = _reopen_stream(sys.stderr, _FlushingWriter)


def _reopen_stream(stream: TextIO | None, writer_type: type[_FlushingWriter]) -> TextIO:
    # `stream` is None if it was closed at startup. Writes to a read-only descriptor fail likewise.
    descriptor = os.open(os.devnull, os.O_RDONLY) if stream is None else stream.fileno()
    return io.TextIOWrapper(
        writer_type(open(descriptor, "wb", buffering=0, closefd=False)),
        encoding=None if stream is None else stream.encoding,
        errors="backslashreplace",  # A label outside the encoding must not lose the results.
        write_through=True,
    )
