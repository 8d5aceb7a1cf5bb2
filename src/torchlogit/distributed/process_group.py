"""The collective operations of a `torch.distributed` process group."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from torchlogit.common.communicator import Communicator
from torchlogit.common.errors import InputError, RankError


class TorchCommunicator(Communicator):
    """Communicates within `group`, or within the default process group if that is None."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        if not dist.is_initialized():
            raise InputError(
                "There is no process group. Start the script with torchrun, and call "
                "torch.distributed.init_process_group first."
            )
        self._group = group
        self.size, self.rank = dist.get_world_size(group), dist.get_rank(group)
        if self.rank < 0:
            raise InputError("This process is not a member of the process group.")
        self._device = "cuda" if dist.get_backend(group) == "nccl" else "cpu"

    def run_and_gather[T](self, task: Callable[[], T]) -> list[T]:
        result = cause = None
        try:
            result = task()
        except Exception as error:
            cause = error
        outcomes: list[Any] = [None] * self.size
        with _detect_rank_failure():
            dist.all_gather_object(
                outcomes, (result, cause and _to_picklable_error(cause)), self._group
            )
        for rank, (_, failure) in enumerate(outcomes):
            if failure:
                raise type(failure)(f"Rank {rank}: {failure}") from cause
        return [result for result, _ in outcomes]

    def all_reduce_sum(self, values: Any) -> Any:
        if isinstance(values, np.ndarray):
            return self.all_reduce_sum(torch.from_numpy(values.copy())).numpy()
        buffer = values.to(self._device)
        with _detect_rank_failure():
            dist.all_reduce(buffer, group=self._group)
        return buffer.to(values.device)


def _to_picklable_error(error: Exception) -> Exception:
    """Return an error with the same text that other ranks can unpickle."""
    if isinstance(error, InputError):
        return InputError(str(error))
    return RankError(f"{type(error).__name__}: {error}")


@contextmanager
def _detect_rank_failure() -> Iterator[None]:
    """Raise `RankError` in place of the backend's error about a lost connection or a timeout."""
    try:
        yield
    except RuntimeError as error:
        raise RankError(
            "Another rank has died or timed out, so the fit cannot continue."
        ) from error


@contextmanager
def open_process_group() -> Iterator[None]:
    """Initialize the default process group from torchrun's environment, and destroy it on exit."""
    with _detect_rank_failure():
        dist.init_process_group("gloo")
    try:
        yield
    finally:
        dist.destroy_process_group()
