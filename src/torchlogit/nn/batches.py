"""Iterate over the validated batches of an epoch, in one process or on several ranks."""

from collections.abc import Iterable, Iterator
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from torchlogit.common.errors import InputError
from torchlogit.data import batch_tensor_loader
from torchlogit.nn.criterion import Criterion
from torchlogit.nn.inputs import RowIndexer, TensorPair, count_rows, read_pair, read_source

_BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.LazyBatchNorm1d


class BatchIterator(Protocol):
    """Yields (X, targets) on the module's device, in the loss's dtypes. One pass is one epoch."""

    def __iter__(self) -> Iterator[TensorPair]: ...

    def __len__(self) -> int:
        """Return the number of batches, which may take a pass to count."""


def create_batches(
    data: Any, name: str, criterion: Criterion, batch_size: int | None, shuffle_seed: int | None
) -> BatchIterator:
    """Return the batches of `data`. `name` is the argument's name in error messages.

    A pair (X, y) is split into batches of `batch_size`, and shuffled in every epoch unless
    `shuffle_seed` is None. A loader keeps its own batches.
    """
    source = read_source(data, name, criterion.aligner)
    if not isinstance(source, tuple):
        if batch_size is not None and shuffle_seed is not None:
            raise InputError("batch_size applies to a pair (X, y): a DataLoader has its own.")
        return _LoaderBatches(batch_tensor_loader(source), name, criterion)

    X, y = criterion.placement.move(source[0].detach()), source[1].detach()
    criterion.validate_batch(X, y, name)
    targets = criterion.convert_labels(y)
    if batch_size is None or batch_size >= len(targets):
        return [(X, targets)]
    if shuffle_seed is None:
        chunks = RowIndexer(X).iter_chunks(batch_size)
        return list(zip(chunks, targets.split(batch_size), strict=True))
    full_batch_count, remainder = divmod(len(targets), batch_size)
    batch_sizes = [batch_size] * full_batch_count
    if remainder == 1 and any(isinstance(x, _BATCH_NORMS) for x in criterion.module.modules()):
        batch_sizes[-1] += 1  # Batch normalization cannot estimate a variance from one row.
    elif remainder:
        batch_sizes.append(remainder)
    return _ShuffledBatches(X, targets, batch_sizes, shuffle_seed)


class _ShuffledBatches:
    """Mini-batches of tensors, in an order that a private generator draws for each epoch."""

    def __init__(self, X: Tensor, targets: Tensor, batch_sizes: list[int], seed: int) -> None:
        self._rows, self._targets, self._batch_sizes = RowIndexer(X), targets, batch_sizes
        self._generator = torch.Generator().manual_seed(seed)

    def __len__(self) -> int:
        return len(self._batch_sizes)

    def __iter__(self) -> Iterator[TensorPair]:
        targets, sizes = self._targets, self._batch_sizes
        order = torch.randperm(len(targets), generator=self._generator, device="cpu")
        order = order.to(targets.device)
        for rows, batch_targets in zip(
            order.split(sizes), targets[order].split(sizes), strict=True
        ):
            yield self._rows[rows], batch_targets


class _LoaderBatches:
    """The batches of a loader. Their values are validated in the first epoch only."""

    def __init__(self, loader: Iterable[Any], name: str, criterion: Criterion) -> None:
        self._loader, self._name, self._criterion = loader, name, criterion
        self._is_validated = False

    def __len__(self) -> int:
        loader = self._loader
        if isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset):
            return len(loader)
        return sum(1 for _ in loader)

    def __iter__(self) -> Iterator[TensorPair]:
        criterion, index = self._criterion, -1
        for index, batch in enumerate(self._loader):
            X, y = read_pair(batch, f"Each batch of {self._name}", criterion.aligner)
            X = criterion.placement.move(X)
            if not self._is_validated:
                criterion.validate_batch(X, y, f"batch {index} of {self._name}")
            yield X, criterion.convert_labels(y)
        if index < 0:
            raise InputError(f"{self._name} yielded no batch.")
        self._is_validated = True


class Shard:
    """Weights one rank's batches and reduces its losses, under `DistributedDataParallel`.

    The wrapper averages gradients over ranks, so the weights make the ranks minimize the mean loss
    over all rows. Every rank must call the constructor and each method, in the same order.
    """

    def __init__(self, wrapper: DistributedDataParallel, data: Any, batch_count: int) -> None:
        self._group, self._device = wrapper.process_group, next(wrapper.parameters()).device
        self._rank_count = dist.get_world_size(self._group)
        sampled_count = count_rows(data)
        distinct_count = _count_distinct_rows(data) or sampled_count
        sampled_total, self.total_row_count = self.all_reduce_sum(sampled_count, distinct_count)
        max_batch_count = torch.tensor(batch_count, device=self._device)
        dist.all_reduce(max_batch_count, dist.ReduceOp.MAX, self._group)
        self.step_count = int(max_batch_count)
        self._mean_batch_size = sampled_total / (self._rank_count * self.step_count)

    def all_reduce_sum(self, *values: float) -> list[float]:
        totals = torch.tensor(values, dtype=torch.float64, device=self._device)
        dist.all_reduce(totals, group=self._group)
        return totals.tolist()

    def average_loss(self, loss: Tensor) -> Tensor:
        """Return the detached mean of `loss` over the ranks, which matches the mean gradient."""
        total = loss.detach().clone()
        dist.all_reduce(total, group=self._group)
        return total / self._rank_count

    def weight_batches(self, batches: BatchIterator) -> Iterator[tuple[Tensor, Tensor, float]]:
        """Yield `step_count` batches, each with the loss factor: its size / the mean batch size.

        A rank with fewer batches repeats its last with the factor 0, since each step is collective.
        """
        remaining_count = self.step_count
        for X, targets in batches:
            remaining_count -= 1
            yield X, targets, len(targets) / self._mean_batch_size
        for _ in range(remaining_count):
            yield X, targets, 0.0


def create_shard(module: nn.Module, data: Any, batches: BatchIterator) -> Shard | None:
    """Return this rank's shard of `data`, or None unless `module` is trained on several ranks."""
    for submodule in module.modules():
        if isinstance(submodule, DistributedDataParallel) and submodule.process_group.size() > 1:
            return Shard(submodule, data, len(batches))
    return None


def _count_distinct_rows(data: Any) -> float | None:
    """Return dataset rows / ranks if `data` uses a `DistributedSampler`, and otherwise None.

    The sampler's own length differs, because it repeats or drops rows to make the ranks equal.
    """
    if not isinstance(data, DataLoader):
        return None
    sampler = getattr(data.batch_sampler, "sampler", None)
    if not isinstance(sampler, DistributedSampler):
        return None
    return len(sampler.dataset) / sampler.num_replicas  # type: ignore[arg-type]
