"""A c10d process group on Lockstep's collectives. c10d dictates the method names."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import PrefixStore, Store, _create_work_from_future

from lockstep.torch.collectives import Collectives

_SUM = dist.ReduceOp(dist.ReduceOp.SUM)


class _ExecutorWork(dist.Work):
    """Runs an operation on an executor. Unlike PyTorch's future-based Work, `wait` raises."""

    def __init__(
        self, executor: ThreadPoolExecutor, action: Callable[[], None], result: Any
    ) -> None:
        super().__init__()
        self._future: torch.futures.Future[Any] = torch.futures.Future()
        self._executor_future = executor.submit(self._run, action, result)

    def _run(self, action: Callable[[], None], result: Any) -> None:
        try:
            action()
        except Exception as error:
            self._future.set_exception(error)
            raise
        self._future.set_result(result)

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._executor_future.result(timeout.total_seconds() if timeout else None)
        return True

    def is_completed(self) -> bool:
        return self._executor_future.done()

    def get_future(self) -> torch.futures.Future[Any]:
        # C++ sees a Python exception only if a callback raises it, which value() does.
        return self._future.then(lambda future: future.value())


def _find_first_tensor(nested: Any) -> Tensor | None:
    while isinstance(nested, list):
        nested = nested[0] if nested else None
    return nested if isinstance(nested, Tensor) else None


def _as_collective(body: Callable[..., None]) -> Any:
    """Runs `body` after all earlier operations. The Work's result is `body`'s first argument."""

    @functools.wraps(body)
    def run_operation(self: "LockstepGroup", *arguments: Any, **options: Any) -> Any:
        first = arguments[0] if arguments else []
        tensor = _find_first_tensor(first)
        tensor = _find_first_tensor(arguments[1]) if tensor is None and arguments[1:] else tensor
        if tensor is not None and tensor.is_cuda:
            return getattr(self.nccl, body.__name__)(*arguments, **options)
        result = first if isinstance(first, list) else [] if tensor is None else [first]
        result = result[0] if result and isinstance(result[0], list) else result
        if self.executor is not None:
            return _ExecutorWork(self.executor, lambda: body(self, *arguments, **options), result)
        body(self, *arguments, **options)
        future: torch.futures.Future[Any] = torch.futures.Future()
        future.set_result(result)
        return _create_work_from_future(future)

    return run_operation


def _get_reduce_op(options: Any) -> Any:
    return _SUM if options is None else getattr(options, "reduceOp", options)


class LockstepGroup(dist.ProcessGroup):
    def __init__(self, store: Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self._store, self._timeout = store, timeout
        self._collectives = Collectives(PrefixStore("all", store), rank, size, timeout)
        # On shared memory, operations run inline: the handoff to a thread would take longer.
        self.executor = None if self._collectives.uses_shared_memory else ThreadPoolExecutor(1)
        self._p2p_executors: dict[str, ThreadPoolExecutor] = {}
        self._p2p_collectives: dict[str, Collectives] = {}
        self._name = self._description = ""

    @functools.cached_property
    def nccl(self) -> Any:
        store = PrefixStore("nccl", self._store)
        return dist.ProcessGroupNCCL(store, self.rank(), self.size(), self._timeout)  # type: ignore[arg-type]

    def getBackendName(self) -> str:
        return "lockstep"

    # batch_isend_irecv reads this attribute of the backend.
    supports_coalescing = False

    def _get_backend(self, device: torch.device) -> Any:
        return self

    # The base class stores the name and the description in a backend, which a Python group lacks.
    def _set_group_name(self, name: str) -> None:
        self._name = name

    def _set_group_desc(self, description: str) -> None:
        self._description = description

    def getGroupName(self) -> str:
        return self._name

    def getGroupDesc(self) -> str:
        return self._description

    group_name = property(getGroupName)
    group_desc = property(getGroupDesc)

    def abort(self) -> None:
        for collectives in (self._collectives, *self._p2p_collectives.values()):
            collectives.abort()

    def shutdown(self) -> None:
        for executor in filter(None, (self.executor, *self._p2p_executors.values())):
            executor.shutdown()

    @_as_collective
    def barrier(self, opts: Any = None) -> None:
        self._collectives.barrier()

    @_as_collective
    def allreduce(self, tensors: list[Tensor] | Tensor, opts: Any = None) -> None:
        for tensor in [tensors] if isinstance(tensors, Tensor) else tensors:
            self._collectives.all_reduce(tensor, _get_reduce_op(opts))

    @_as_collective
    def reduce(self, tensors: list[Tensor], opts: Any) -> None:
        for tensor in tensors:
            is_root = opts.rootRank == self._collectives.rank
            self._collectives.all_reduce(
                tensor if is_root else tensor.detach().clone(), opts.reduceOp
            )

    @_as_collective
    def broadcast(self, tensors: list[Tensor], opts: Any) -> None:
        for tensor in tensors:
            self._collectives.broadcast(tensor, opts.rootRank)

    @_as_collective
    def allgather(self, lists: list[list[Tensor]], tensors: list[Tensor], opts: Any = None) -> None:
        for outputs, shard in zip(lists, tensors, strict=True):
            self._collectives.all_to_all(outputs, [shard] * self._collectives.size)

    @_as_collective
    def _allgather_base(self, full: Tensor, shard: Tensor, opts: Any = None) -> None:
        self._collectives.all_gather(full, shard)

    @_as_collective
    def allgather_into_tensor_coalesced(
        self, full_tensors: list[Tensor], shards: list[Tensor], opts: Any = None
    ) -> None:
        for full, shard in zip(full_tensors, shards, strict=True):
            self._collectives.all_gather(full, shard)

    @_as_collective
    def reduce_scatter(
        self, shards: list[Tensor], lists: list[list[Tensor]], opts: Any = None
    ) -> None:
        for shard, inputs in zip(shards, lists, strict=True):
            self._collectives.reduce_scatter(shard, torch.stack(inputs), _get_reduce_op(opts))

    @_as_collective
    def _reduce_scatter_base(self, shard: Tensor, full: Tensor, opts: Any = None) -> None:
        self._collectives.reduce_scatter(shard, full, _get_reduce_op(opts))

    @_as_collective
    def reduce_scatter_tensor_coalesced(
        self, shards: list[Tensor], full_tensors: list[Tensor], opts: Any = None
    ) -> None:
        for shard, full in zip(shards, full_tensors, strict=True):
            self._collectives.reduce_scatter(shard, full, _get_reduce_op(opts))

    @_as_collective
    def gather(self, lists: list[list[Tensor]], tensors: list[Tensor], opts: Any) -> None:
        is_root = opts.rootRank == self._collectives.rank
        incoming = lists[0] if is_root else [None] * self._collectives.size
        self._collectives.all_to_all(
            incoming, self._collectives.make_root_only_list(opts.rootRank, tensors[0])
        )

    @_as_collective
    def scatter(self, tensors: list[Tensor], lists: list[list[Tensor]], opts: Any) -> None:
        is_root = opts.rootRank == self._collectives.rank
        outgoing = lists[0] if is_root else [None] * self._collectives.size
        self._collectives.all_to_all(
            self._collectives.make_root_only_list(opts.rootRank, tensors[0]), outgoing
        )

    @_as_collective
    def alltoall(self, incoming: list[Tensor], outgoing: list[Tensor], opts: Any = None) -> None:
        self._collectives.all_to_all(incoming, outgoing)

    @_as_collective
    def alltoall_base(
        self,
        incoming: Tensor,
        outgoing: Tensor,
        incoming_rows: list[int],
        outgoing_rows: list[int],
        opts: Any = None,
    ) -> None:
        def split_rows(full: Tensor, rows: list[int]) -> tuple[Tensor, ...]:
            return full.data.split_with_sizes(rows or [len(full) // self.size()] * self.size())

        self._collectives.all_to_all(
            split_rows(incoming, incoming_rows), split_rows(outgoing, outgoing_rows)
        )

    # Names that other versions of PyTorch use.
    allreduce_coalesced = allreduce
    all_gather_single = _allgather_base
    all_gather_single_coalesced = allgather_into_tensor_coalesced
    reduce_scatter_single = _reduce_scatter_base
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced
    all_to_all_single = alltoall_base

    def send(self, tensors: list[Tensor], dst: int, tag: int) -> Any:
        if tensors[0].is_cuda:
            return self.nccl.send(tensors, dst, tag)
        return self._start_p2p(self._collectives.rank, dst, tag, tensors)

    def recv(self, tensors: list[Tensor], src: int, tag: int) -> Any:
        if tensors[0].is_cuda:
            return self.nccl.recv(tensors, src, tag)
        return self._start_p2p(src, self._collectives.rank, tag, tensors)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Any:
        raise ValueError(
            "lockstep: recv needs a src rank; receiving from any source is not supported"
        )

    def _start_p2p(self, sender: int, receiver: int, tag: int, tensors: list[Tensor]) -> dist.Work:
        """Each direction and tag has a connection and a thread, so none waits for another."""
        if (
            sender == receiver
            or not 0 <= min(sender, receiver) <= max(sender, receiver) < self.size()
        ):
            raise ValueError(f"lockstep: rank {sender} cannot send to rank {receiver}")
        key, is_sender = f"{sender}/{receiver}/{tag}", sender == self._collectives.rank

        def transfer_tensor() -> None:
            if key not in self._p2p_collectives:
                # A store client runs one call at a time, and this rendezvous may block.
                store = PrefixStore(key, self._store.clone())
                self._p2p_collectives[key] = Collectives(
                    store, int(is_sender), 2, self._timeout, False
                )
            outgoing, incoming = (tensors[0], None) if is_sender else (None, tensors[0])
            self._p2p_collectives[key].exchange(
                outgoing, int(not is_sender), incoming, int(not is_sender)
            )

        if key not in self._p2p_executors:
            self._p2p_executors[key] = ThreadPoolExecutor(1)
        return _ExecutorWork(self._p2p_executors[key], transfer_tensor, tensors)
