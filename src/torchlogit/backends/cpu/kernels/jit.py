"""The decorators that compile functions with numba, and the disk cache of their machine code.

Compiled functions cannot allocate memory: the caller passes every buffer.
"""

import hashlib
import pickle
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import numba
from numba.core.caching import FunctionCache, IndexDataCacheFile, NullCache
from numba.core.ccallback import CFunc
from numba.core.serialize import dumps
from numba.core.sigutils import normalize_signature

from torchlogit.common.progress import COMPILATION_LOGGER
from torchlogit.common.warning_filters import lock_warning_filters
from torchlogit.losses import protocol as loss_protocol

# Fused multiply-add ("contract") is the only fast-math flag. NaN must propagate, because a NaN in X
# is detected through the gradient. `_nrt` is numba's allocator and reference counting.
_ARITHMETIC_OPTIONS: dict[str, Any] = {"error_model": "numpy", "fastmath": {"contract"}}
OPTIONS = {**_ARITHMETIC_OPTIONS, "nogil": True, "no_cfunc_wrapper": True, "_nrt": False}

# numba invalidates a cache entry only when the function's own file changes. Adding this digest to
# each function's name also covers the functions that it calls and the constants that it reads.
_SOURCE_FILES = [*sorted(Path(__file__).parent.glob("*.py")), Path(loss_protocol.__file__)]
_SOURCE_DIGEST = hashlib.sha256(b"".join(map(Path.read_bytes, _SOURCE_FILES))).hexdigest()[:12]

_callbacks: dict[Callable[..., Any], Any] = {}


def kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile a function that Python calls, and cache its machine code on disk."""
    return cast(F, _enable_cache(numba.njit(_add_digest(function), **OPTIONS), function))


def callback(function: Callable[..., Any], signature: Any) -> Any:
    """Compile a function that kernels call through its `.address`.

    It is compiled once, whereas numba optimizes a routine again inside each of its callers.
    """
    if function not in _callbacks:
        options = {**_ARITHMETIC_OPTIONS, "_nrt": False}
        compiled = CFunc(_add_digest(function), normalize_signature(signature), {}, options)
        _enable_cache(compiled, function).compile()
        _callbacks.setdefault(function, compiled)
    return _callbacks[function]


def routine[F: Callable[..., Any]](function: F) -> F:
    """Compile a function that only kernels call. LLVM inlines it into them."""
    return cast(F, numba.njit(function, no_cpython_wrapper=True, forceinline=True, **OPTIONS))


def summing_routine[F: Callable[..., Any]](function: F) -> F:
    """Compile a routine whose additions may be reordered, so that its reductions vectorize."""
    options = OPTIONS | {"fastmath": {"contract", "reassoc"}}
    return cast(F, numba.njit(function, no_cpython_wrapper=True, forceinline=True, **options))


def shared_routine[F: Callable[..., Any]](function: F) -> F:
    """Compile a routine that is too long to inline into each of its callers."""
    return cast(F, numba.njit(function, no_cpython_wrapper=True, **OPTIONS))


def inlined[F: Callable[..., Any]](function: F) -> F:
    """Inline a function before type inference, which compiles a long one faster than `routine`."""
    return cast(F, numba.njit(function, inline="always", **OPTIONS))


def _add_digest(function: Callable[..., Any]) -> Callable[..., Any]:
    function.__qualname__ = f"{function.__name__}_{_SOURCE_DIGEST}"
    return function


def _enable_cache(compiled: Any, function: Callable[..., Any]) -> Any:
    """Give a numba dispatcher or `CFunc` its disk cache, before it compiles anything."""
    try:
        compiled._cache = _FaultTolerantCache(function)
    except RuntimeError:  # No cache directory is writable.
        compiled._cache = _DisabledCache()
    compiled.compile = lock_warning_filters(compiled.compile)
    return compiled


def _log_cache_miss() -> None:
    COMPILATION_LOGGER.info("Compiling numerical kernels, which can take several seconds.")


class _DisabledCache(NullCache):  # type: ignore[misc]
    """Stores nothing, so every load is a cache miss."""

    def load_overload(self, signature: Any, target_context: Any) -> None:
        _log_cache_miss()


class _ChecksummedCacheFile(IndexDataCacheFile):  # type: ignore[misc]
    """Stores each entry with a checksum and its key.

    Corrupt machine code still unpickles, and then crashes the process. numba also writes the index
    before the data, so a failed or concurrent save can leave a key mapped to the wrong code.
    """

    def save(self, key: Any, data: Any) -> None:
        payload = dumps((key, data))
        super().save(key, (hashlib.sha256(payload).digest(), payload))

    def load(self, key: Any) -> Any:
        if (entry := super().load(key)) is None:
            return None
        checksum, payload = entry
        if hashlib.sha256(payload).digest() != checksum:
            return None
        stored_key, data = pickle.loads(payload)
        return data if stored_key == key else None

    def _load_index(self) -> dict[Any, str]:
        # An empty index lets the next save replace the corrupt one.
        with suppress(Exception):
            return dict(super()._load_index())
        return {}


class _FaultTolerantCache(FunctionCache):  # type: ignore[misc]
    """Treats every failure as a cache miss. Unpickling corrupt bytes can raise any exception."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file = _ChecksummedCacheFile(
            self.cache_path, self._impl.filename_base, self._impl.locator.get_source_stamp()
        )

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        with suppress(Exception):
            if (overload := super().load_overload(signature, target_context)) is not None:
                return overload
        _log_cache_miss()
        return None

    def save_overload(self, signature: Any, data: Any) -> None:
        with suppress(Exception):
            super().save_overload(signature, data)
