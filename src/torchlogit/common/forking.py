"""Run Polars code for a forked process, in a worker process.

A fork copies the state of Polars' thread pools but not their threads, so the child's next query
waits forever, and Polars cannot restart them. Such a child sends its calls to a fresh interpreter,
which starts at the first call and exits with the child. Pickling a Polars frame needs no pool.
"""

import io
import os
import pickle
import re
import signal
import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Any, BinaryIO
lazy import subprocess
lazy from multiprocessing.connection import Connection, Pipe
lazy from queue import SimpleQueue

lazy import cloudpickle

from torchlogit.common.errors import InputError, warn

_PF_FORKNOEXEC = 0x40  # The Linux process flag for "forked, and has not called exec since".
_WORKER_SCRIPT = (
    "import sys; sys.path[:] = sys.argv[2:];"
    "from torchlogit.common.forking import serve_calls; serve_calls(int(sys.argv[1]))"
)


def _has_polars_threads(process_id: int) -> bool:
    """Return whether a Polars thread pool runs in that process, or True where /proc is absent."""
    tasks = Path(f"/proc/{process_id}/task")
    prefix = re.escape(os.environ.get("POLARS_THREAD_NAME", "polars"))
    for name_file in tasks.glob("*/comm"):
        with suppress(OSError):  # The thread has exited.
            if re.match(rf"{prefix}-\d|async-executor|tokio-".encode(), name_file.read_bytes()):
                return True
    return not tasks.exists()


def _was_forked_before_import() -> bool:
    """Return whether this process is a fork that the hooks below were too late to observe."""
    with suppress(OSError):
        flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
        return bool(int(flags) & _PF_FORKNOEXEC)
    return False


class _ProcessState:
    def __init__(self, has_inherited_pools: bool) -> None:
        self.has_inherited_pools = has_inherited_pools
        self.child_inherits_pools = has_inherited_pools
        self.worker: _Worker | None = None
        self.worker_lock = threading.Lock()

    def prepare_fork(self) -> None:
        if not self.child_inherits_pools and "polars" in sys.modules:
            self.child_inherits_pools = _has_polars_threads(os.getpid())

    def reset_in_child(self) -> None:
        if self.worker:
            self.worker.connection.close()
        self.has_inherited_pools = self.child_inherits_pools
        self.worker, self.worker_lock = None, threading.Lock()


_state = _ProcessState(_was_forked_before_import() and _has_polars_threads(os.getppid()))
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_state.prepare_fork, after_in_child=_state.reset_in_child)


def has_inherited_polars_pools() -> bool:
    """Return whether a Polars query could hang in this process."""
    return _state.has_inherited_pools


def make_fork_safe[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Make `function` run in the worker process wherever Polars could hang in this one.

    There it receives copies of its arguments, so it must not modify them, except by writing to a
    binary file. Its result, exception and warnings reach the caller. Use this as a decorator, since
    the worker finds `function` by its name.
    """

    @wraps(function)
    def dispatch_call(*args: P.args, **kwargs: P.kwargs) -> T:
        if not _state.has_inherited_pools:
            return function(*args, **kwargs)
        return _call_in_worker(dispatch_call, args, kwargs)

    return dispatch_call


def _call_in_worker(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    files: list[BinaryIO] = []

    def replace_file(value: Any) -> Any:
        if not hasattr(type(value), "write"):
            return value
        files.append(value)
        return _RemoteFile(len(files) - 1)

    args, kwargs = [*map(replace_file, args)], {k: replace_file(v) for k, v in kwargs.items()}
    try:
        request = cloudpickle.dumps((Path.cwd(), function, args, kwargs))
    except (pickle.PicklingError, TypeError) as error:
        raise InputError(
            f"Polars cannot run in this forked process, and the arguments of {function.__name__} "
            f"cannot be sent to another: {error}. Use the start method 'spawn' or 'forkserver'."
        ) from None
    with _state.worker_lock:
        if _state.worker is None or _state.worker.process.poll() is not None:
            _state.worker = _Worker()
        result, exception, issued_warnings = _state.worker.send_request(request, files)
    for warning in issued_warnings:
        warn(warning)
    if exception is not None:
        raise exception
    return result


class _Worker:
    def __init__(self) -> None:
        environment = dict(os.environ)
        if torch := sys.modules.get("torch"):  # A pool's processes often limit their threads.
            environment["OMP_NUM_THREADS"] = str(torch.get_num_threads())
        self.connection, worker_connection = Pipe()
        with worker_connection:
            descriptor = worker_connection.fileno()
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", _WORKER_SCRIPT, str(descriptor), *map(str, sys.path)],
                pass_fds=[descriptor],
                env=environment,
            )

    def send_request(self, request: bytes, files: list[BinaryIO]) -> Any:
        """Return the response, after performing the worker's writes to `files`."""
        try:
            self.connection.send_bytes(request)
            while (message := self.connection.recv())[0] is not None:
                file_index, data = message
                files[file_index].write(data)
        except BaseException as error:
            # The response to an abandoned call must not be taken for that of the next.
            self.connection.close()
            self.process.kill()
            status = self.process.wait()
            if isinstance(error, EOFError | ConnectionResetError):
                raise RuntimeError(
                    f"The worker process that runs Polars for this forked process exited with "
                    f"status {status}."
                ) from None
            raise
        return pickle.loads(message[1])


class _RemoteFile(io.RawIOBase):
    """In the worker, forwards writes to a file of the calling process."""

    connection: Connection

    def __init__(self, index: int) -> None:
        self.index = index

    def __reduce__(self) -> tuple[Any, ...]:
        return _RemoteFile, (self.index,)

    def write(self, data: Any, /) -> int:
        self.connection.send((self.index, bytes(data)))
        return len(data)


def _receive_requests(connection: Connection, requests: SimpleQueue[bytes]) -> None:
    """Exit as soon as the calling process does, even in the middle of a call."""
    try:
        while True:
            requests.put(connection.recv_bytes())
    finally:
        os._exit(0)


def serve_calls(descriptor: int) -> None:
    """Run the worker process: answer the requests on the socket `descriptor` until it closes."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The caller decides what Ctrl-C means.
    connection = _RemoteFile.connection = Connection(descriptor)
    requests: SimpleQueue[bytes] = SimpleQueue()
    threading.Thread(target=_receive_requests, args=(connection, requests), daemon=True).start()
    issued_warnings: list[Any] = []
    warnings.simplefilter("always")  # The caller's filters apply when it issues them again.
    warnings.showwarning = lambda message, *_: issued_warnings.append(message)
    with suppress(ConnectionError):
        while True:
            request = requests.get()
            try:
                directory, function, args, kwargs = pickle.loads(request)
                os.chdir(directory)
                response = cloudpickle.dumps((function(*args, **kwargs), None, issued_warnings))
            except Exception as error:
                response = cloudpickle.dumps((None, error, issued_warnings))
            connection.send((None, response))
            issued_warnings.clear()
