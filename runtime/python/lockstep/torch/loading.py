"""Loads and collates micro-batches, in this process or in DataLoader workers."""

import collections
import signal
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate

from lockstep.torch.rng import Stream, derive_seed, get_generator_states, seed_generators


class MapDataset(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Any: ...


class BatchRequest(NamedTuple):
    steps_done: int
    begin: int  # The position of the first sample in the global batch.
    epoch: int
    indices: list[int]


def is_in_memory(dataset: Any) -> bool:
    """Returns whether indexing `dataset` runs no code of the script."""
    if type(dataset) is Subset:
        return is_in_memory(dataset.dataset)
    return type(dataset) in (torch.Tensor, TensorDataset, np.ndarray, list, tuple, range)


class BatchFetcher:
    """Maps a BatchRequest to its batch, and to whether `collate` used random numbers.

    A sample's random numbers depend only on the seed, the epoch and its index.
    """

    def __init__(self, dataset: MapDataset, collate: Callable[[list[Any]], Any], seed: int) -> None:
        self._dataset, self._collate, self._seed = dataset, collate, seed
        self._is_in_memory = is_in_memory(dataset)
        self._get_items = getattr(dataset, "__getitems__", None)
        self._can_fetch_in_bulk = self._get_items is not None

    def __getitem__(self, request: BatchRequest) -> tuple[Any, bool]:
        samples = self.fetch_samples(request.epoch, request.indices)
        if self._collate is default_collate:
            return default_collate(samples), False
        seed_generators(derive_seed(self._seed, Stream.COLLATE, request.steps_done, request.begin))
        states = get_generator_states()
        return self._collate(samples), states != get_generator_states()

    def fetch_samples(self, epoch: int, indices: Sequence[int]) -> Any:
        if self._is_in_memory:
            return [self._dataset[index] for index in indices]
        if self._can_fetch_in_bulk and self._get_items is not None:
            states = get_generator_states()
            batch = self._get_items(list(indices))
            if states == get_generator_states():
                return batch
            if not isinstance(batch, list):
                raise TypeError(
                    "lockstep: __getitems__ uses random numbers, so it must return a list of "
                    f"samples, which can be seeded one by one; got {type(batch).__name__}"
                )
            self._can_fetch_in_bulk = False
        samples = []
        for index in indices:
            seed_generators(derive_seed(self._seed, Stream.SAMPLE, epoch, index))
            samples.append(self._get_items([index])[0] if self._get_items else self._dataset[index])
        return samples


class _RequestSampler:
    """Passes the current iterator of requests to a DataLoader, and records those it has taken."""

    def __init__(self) -> None:
        self.upcoming: Iterator[BatchRequest] = iter(())
        self.in_flight: collections.deque[BatchRequest] = collections.deque()

    def __iter__(self) -> Iterator[BatchRequest]:
        for request in self.upcoming:
            self.in_flight.append(request)
            yield request


def _ignore_stop_signals(worker_id: int) -> None:
    """Stop signals reach the whole Unix process group, but the parent must finish its step."""
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)


def _return_unchanged(item: Any) -> Any:
    return item


class PrefetchingLoader:
    """Runs a BatchFetcher in DataLoader worker processes, which survive a resize of the job.

    Create it before joining the job, so that those processes inherit no connections to peers.
    """

    def __init__(self, fetcher: BatchFetcher, worker_count: int, pin_memory: bool) -> None:
        self._sampler = _RequestSampler()
        self._loader: DataLoader[Any] = DataLoader(
            fetcher,  # type: ignore[arg-type]
            batch_size=None,
            sampler=self._sampler,
            num_workers=worker_count,
            collate_fn=_return_unchanged,
            pin_memory=pin_memory,
            worker_init_fn=_ignore_stop_signals,
            multiprocessing_context="fork",
            generator=torch.Generator(),
            persistent_workers=True,
        )
        self._iterator: Any = iter(self._loader)

    def load(
        self, request: BatchRequest, iterate_requests: Callable[[], Iterator[BatchRequest]]
    ) -> tuple[Any, bool]:
        """`iterate_requests` returns `request`, and then those that are expected to follow it."""
        in_flight = self._sampler.in_flight
        if not in_flight or in_flight[0] != request:
            in_flight.clear()
            self._sampler.upcoming = iterate_requests()
            self._iterator = iter(self._loader)
        batch, uses_rng = next(self._iterator)
        in_flight.popleft()
        return batch, uses_rng

    def close(self) -> None:
        self._iterator._shutdown_workers()
