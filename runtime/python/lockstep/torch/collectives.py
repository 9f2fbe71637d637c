"""Lockstep's blocking collectives, for CPU tensors of any dtype and strides."""

import ctypes
import functools
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch._C._distributed_c10d import ReduceOp, Store

from lockstep import _native

# The codes are the values of the C++ enums DType and Reduction.
_DTYPE_CODES = {
    dtype: code
    for code, dtype in enumerate(
        (
            torch.float32,
            torch.float64,
            torch.int8,
            torch.int16,
            torch.int32,
            torch.int64,
            torch.uint8,
        )
    )
}
_SUM, _AVERAGE, _MAX, _MIN = range(4)
_REDUCTIONS = {
    ReduceOp.SUM.value: _SUM,
    ReduceOp.AVG.value: _AVERAGE,
    ReduceOp.MAX.value: _MAX,
    ReduceOp.MIN.value: _MIN,
}
# For these operations, each rank all-gathers the inputs and reduces them locally.
_GATHERED_REDUCTIONS: dict[int, Callable[[Tensor, Tensor], Tensor]] = {
    ReduceOp.PRODUCT.value: torch.mul,
    ReduceOp.BAND.value: torch.bitwise_and,
    ReduceOp.BOR.value: torch.bitwise_or,
    ReduceOp.BXOR.value: torch.bitwise_xor,
}


def _make_contiguous(tensor: Tensor) -> Tensor:
    if tensor.layout != torch.strided:
        raise ValueError("lockstep: sparse tensors are not supported; use the gloo backend")
    return tensor.resolve_conj().resolve_neg().contiguous()


def _get_address_and_size(tensor: Tensor | None) -> tuple[int, int]:
    return (0, 0) if tensor is None else (tensor.data_ptr(), tensor.numel() * tensor.element_size())


def _write_back(tensor: Tensor, result: Tensor) -> None:
    if result is not tensor:
        tensor.data.copy_(result.view(tensor.shape))


def _convert_for_reduction(tensor: Tensor) -> Tensor:
    """Returns `tensor` itself, or a contiguous copy with a dtype that the library can reduce."""
    if tensor.is_complex():
        return torch.view_as_real(_make_contiguous(tensor))
    if tensor.dtype in _DTYPE_CODES:
        return _make_contiguous(tensor)
    return _make_contiguous(tensor).to(torch.float32 if tensor.is_floating_point() else torch.int64)


class Collectives:
    def __init__(
        self, store: Store, rank: int, size: int, timeout: timedelta, records_metrics: bool = True
    ) -> None:
        self.rank, self.size = rank, size
        store_values = []

        def access_store(key: bytes, value: bytes | None) -> int | None:
            try:
                if value is not None:
                    store.set(key.decode(), value.decode())
                store_values.append(ctypes.create_string_buffer(value or store.get(key.decode())))
            except RuntimeError:
                return None
            return ctypes.addressof(store_values[-1])

        self._group, uses_shared_memory = ctypes.c_void_p(), ctypes.c_bool()
        callback, timeout_seconds = _native.StoreCallback(access_store), timeout.total_seconds()
        _native.connect(
            callback, rank, size, timeout_seconds, records_metrics, self._group, uses_shared_memory
        )
        self.uses_shared_memory = uses_shared_memory.value
        # At exit, another thread may still be in a collective on the group.
        weakref.finalize(self, _native.close, self._group).atexit = False

    def abort(self) -> None:
        _native.abort(self._group)

    def barrier(self) -> None:
        _native.barrier(self._group)

    def all_reduce(self, tensor: Tensor, op: Any) -> None:
        if (reduction := _REDUCTIONS.get(op_code := int(op.op))) is None:
            return _write_back(tensor, self._reduce_gathered(tensor, op_code))
        values = _convert_for_reduction(tensor)
        address, dtype = values.data_ptr(), _DTYPE_CODES[values.dtype]
        _native.all_reduce(self._group, address, values.numel(), dtype, reduction)
        return _write_back(tensor, torch.view_as_complex(values) if tensor.is_complex() else values)

    def _reduce_gathered(self, tensor: Tensor, op_code: int) -> Tensor:
        if op_code not in _GATHERED_REDUCTIONS:
            raise ValueError(
                f"lockstep: ReduceOp {ReduceOp.RedOpType(op_code).name} is not supported"
            )
        return functools.reduce(
            _GATHERED_REDUCTIONS[op_code], self.all_gather_stacked(tensor).unbind()
        )

    def reduce_scatter(self, shard: Tensor, full: Tensor, op: Any) -> None:
        self._check_shard_size(shard, full)
        copy = full.detach().clone(memory_format=torch.contiguous_format)
        if (reduction := _REDUCTIONS.get(int(op.op))) is None or copy.is_complex():
            self.all_reduce(copy, op)
        else:
            copy = _convert_for_reduction(copy)
            address, dtype = copy.data_ptr(), _DTYPE_CODES[copy.dtype]
            _native.reduce_scatter(self._group, address, copy.numel(), dtype, reduction)
        _write_back(shard, copy.view(self.size, shard.numel())[self.rank])

    def broadcast(self, tensor: Tensor, root: int) -> None:
        values = _make_contiguous(tensor)
        _native.broadcast(self._group, *_get_address_and_size(values), self._check_rank(root))
        if self.rank != root:
            _write_back(tensor, values)

    def all_gather(self, full: Tensor, shard: Tensor) -> None:
        self._check_shard_size(shard, full)
        values = _make_contiguous(full)
        values.data.view(self.size, *shard.shape)[self.rank].copy_(shard.data)
        _native.all_gather(self._group, *_get_address_and_size(values))
        _write_back(full, values)

    def all_gather_stacked(self, shard: Tensor) -> Tensor:
        full = torch.empty((self.size, *shard.shape), dtype=shard.dtype, device="cpu")
        self.all_gather(full, shard)
        return full

    def exchange(
        self, outgoing: Tensor | None, dst: int, incoming: Tensor | None, src: int
    ) -> None:
        sent, received = (None if x is None else _make_contiguous(x) for x in (outgoing, incoming))
        _native.exchange(
            self._group, *_get_address_and_size(sent), dst, *_get_address_and_size(received), src
        )
        if incoming is not None and received is not None:
            _write_back(incoming, received)

    def all_to_all(
        self, incoming: Sequence[Tensor | None], outgoing: Sequence[Tensor | None]
    ) -> None:
        if not len(incoming) == len(outgoing) == self.size:
            raise ValueError(
                f"lockstep: expected {self.size} input and output tensors, one for each rank, "
                f"got {len(outgoing)} and {len(incoming)}"
            )
        if (local_output := incoming[self.rank]) is not None and (
            local_input := outgoing[self.rank]
        ) is not None:
            _write_back(local_output, _make_contiguous(local_input))
        for distance in range(1, self.size):
            dst, src = (self.rank + distance) % self.size, (self.rank - distance) % self.size
            self.exchange(outgoing[dst], dst, incoming[src], src)

    def make_root_only_list(self, root: int, tensor: Tensor) -> list[Tensor | None]:
        """Returns an all_to_all argument that has `tensor` for `root`, and None for the rest."""
        self._check_rank(root)
        return [tensor if rank == root else None for rank in range(self.size)]

    def _check_rank(self, rank: int) -> int:
        if not 0 <= rank < self.size:
            raise ValueError(f"lockstep: rank must be in [0, {self.size}), got {rank}")
        return rank

    def _check_shard_size(self, shard: Tensor, full: Tensor) -> None:
        if full.numel() != shard.numel() * self.size:
            raise ValueError(
                f"lockstep: the full tensor has {full.numel()} elements; expected "
                f"{self.size} shards of {shard.numel()}"
            )
