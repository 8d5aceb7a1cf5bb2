"""Resources of the operating system: available memory and temporary files."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
lazy from tempfile import NamedTemporaryFile, TemporaryFile

lazy import psutil

DESCRIPTOR_DIRECTORY = Path("/proc/self/fd")
"""Where Linux gives a path to each open file, even to one without a name."""

_CGROUP_ROOT = Path("/sys/fs/cgroup")


def get_available_memory() -> int:
    """Return the number of bytes that this process can still allocate.

    This is the minimum over the machine's available memory and, on Linux, what remains under the
    process's resource limits and the limits of its control groups.
    """
    available_bytes = [psutil.virtual_memory().available]
    if sys.platform == "linux":
        process = psutil.Process()
        usage = process.memory_info()
        for resource, used_bytes in (psutil.RLIMIT_AS, usage.vms), (psutil.RLIMIT_DATA, usage.data):
            if (soft_limit := process.rlimit(resource)[0]) != psutil.RLIM_INFINITY:
                available_bytes.append(soft_limit - used_bytes)
        available_bytes += [limit - usage.rss for limit in _read_cgroup_limits()]
    return max(min(available_bytes), 0)


def _read_cgroup_limits() -> list[int]:
    """Return the memory limit of cgroup v1, and those of the cgroup v2 and its ancestors."""
    limit_files, limits = [_CGROUP_ROOT / "memory" / "memory.limit_in_bytes"], []
    with suppress(OSError):
        cgroup = _CGROUP_ROOT / Path("/proc/self/cgroup").read_text().split(":/")[-1].strip()
        limit_files += [directory / "memory.max" for directory in (cgroup, *cgroup.parents)]
    for limit_file in limit_files:
        with suppress(OSError, ValueError):  # The file is absent, or contains "max".
            limits.append(int(limit_file.read_text()))
    return limits


@contextmanager
def create_temporary_path() -> Iterator[Path]:
    """Yield the path, without a suffix, of an empty temporary file.

    The file may hold a user's rows. On Linux it has no name, so the system deletes it however the
    process ends. Elsewhere it outlives a killed process.
    """
    if DESCRIPTOR_DIRECTORY.is_dir():
        with TemporaryFile() as file:
            yield DESCRIPTOR_DIRECTORY / str(file.fileno())
    else:
        with NamedTemporaryFile(prefix="torchlogit-", delete_on_close=False) as named_file:
            named_file.close()  # Windows may refuse to open it twice.
            yield Path(named_file.name)
