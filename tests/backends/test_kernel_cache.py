"""A corrupt or unwritable cache of machine code causes a compilation, but no error."""

import errno
import logging

import numba
import pytest
from numba.core.caching import IndexDataCacheFile

from torchlogit.backends.cpu.kernels import jit


def triple(value):
    return 3 * value


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(jit, "_callbacks", {})


def call_kernel(value):
    """Return the result and the cache hit count of a kernel that has compiled nothing yet."""
    kernel = jit.kernel(triple)
    return kernel(value), kernel.stats.cache_hits.total()


def call_callback(value):
    jit._callbacks.clear()
    callback = jit.callback(triple, numba.int64(numba.int64))
    return callback.ctypes(value), callback.cache_hits


def corrupt_machine_code(content):
    """Overwrite bytes inside the pickled object file, so that the pickle itself stays valid."""
    return content[:400] + bytes(200) + content[600:]


@pytest.mark.parametrize("call", [call_kernel, call_callback])
@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
@pytest.mark.parametrize(
    "corrupt",
    [lambda _: b"", lambda x: x[: len(x) // 2], lambda x: x[::-1], corrupt_machine_code],
    ids=["empty", "truncated", "reversed", "zeroed"],
)
def test_corrupt_file_is_rebuilt(tmp_path, call, pattern, corrupt):
    assert call(2) == (6, 0)
    [path] = tmp_path.rglob(pattern)
    path.write_bytes(corrupt(path.read_bytes()))
    assert [call(2), call(2)] == [(6, 0), (6, 1)]


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
def test_unreadable_file_is_bypassed(tmp_path, pattern):
    call_kernel(2)
    [path] = tmp_path.rglob(pattern)
    path.unlink()
    path.mkdir()  # Permissions would not stop root.
    assert call_kernel(2) == (6, 0)


def test_full_disk_does_not_leave_code_under_another_signature(tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    call_kernel(2)
    next(tmp_path.rglob("*.nbi")).unlink()
    with monkeypatch.context() as patch:
        patch.setattr(IndexDataCacheFile, "_save_data", raise_disk_full)
        assert call_kernel(0.5) == (1.5, 0)
    assert call_kernel(0.5) == (1.5, 0)


@pytest.mark.parametrize("call", [call_kernel, call_callback])
@pytest.mark.parametrize(("has_cache", "expected_count"), [(True, 1), (False, 2)])
def test_each_compilation_is_logged(monkeypatch, caplog, call, has_cache, expected_count):
    def raise_no_locator(_):
        raise RuntimeError("no locator available")

    if not has_cache:
        monkeypatch.setattr(jit, "_FaultTolerantCache", raise_no_locator)
    with caplog.at_level(logging.INFO, "torchlogit.compilation"):
        assert [call(2)[0], call(2)[0]] == [6, 6]
    assert len(caplog.records) == expected_count
