"""Compares the `lockstep` backend with Gloo: each collective, then DDP, ZeRO and FSDP2."""

import copy
import itertools
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import ReduceOp
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import lockstep.torch  # noqa: F401

DEVICE = os.environ.get("TENSOR_DEVICE", "cpu")
FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
INTEGERS = [torch.int8, torch.uint8, torch.int32, torch.int64]
SHAPES = [(), (0,), (7,), (3, 5), (40, 1001)]


def make_random_tensor(shape, dtype, seed_offset=0):
    """Returns small integers, whose sums and products are exact in every dtype."""
    generator = torch.Generator().manual_seed(100 * dist.get_rank() + seed_offset)
    return torch.randint(0, 2 if dtype == torch.bool else 4, shape, generator=generator).to(dtype)


def make_noncontiguous(tensor):
    """Returns the same values with a stride of 2."""
    return torch.stack([tensor, tensor], dim=-1)[..., 0]


def run_collectives(group, shape, dtype, apply_layout):
    """Yields (name, result) for each collective.

    Gloo gets only contiguous tensors, because it misreads strided ones.
    """
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    root = dist.get_global_rank(group, size - 1)

    def make_tensor(seed_offset=0, rows=()):
        return apply_layout(make_random_tensor((*rows, *shape), dtype, seed_offset))

    def make_tensor_list(seed_offset):
        return [make_tensor(seed_offset + i) for i in range(size)]

    ops = [ReduceOp.SUM] + (
        [] if dtype.is_complex else [ReduceOp.MAX, ReduceOp.MIN, ReduceOp.PRODUCT]
    )
    for op in ops + ([ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR] if dtype in INTEGERS else []):
        dist.all_reduce(values := make_tensor(), op, group, async_op=True).wait()
        yield f"all_reduce {op}", values
    dist.broadcast(values := make_tensor(), root, group)
    yield "broadcast", values
    dist.all_gather(parts := make_tensor_list(1), make_tensor(), group)
    yield "all_gather", parts
    if dtype.is_complex or not shape or 0 in shape:
        return
    dist.reduce(values := make_tensor(), root, group=group)
    yield "reduce", values if rank == size - 1 else None
    dist.gather(
        make_tensor(), parts := make_tensor_list(1) if rank == size - 1 else None, root, group
    )
    yield "gather", parts
    dist.scatter(
        values := make_tensor(), make_tensor_list(1) if rank == size - 1 else None, root, group
    )
    yield "scatter", values
    dist.all_gather_into_tensor(
        gathered := apply_layout(torch.cat(make_tensor_list(1))), make_tensor(), group
    )
    yield "all_gather_into_tensor", gathered
    dist.reduce_scatter_tensor(
        values := make_tensor(), apply_layout(torch.cat(make_tensor_list(1))), group=group
    )
    yield "reduce_scatter_tensor", values
    dist.reduce_scatter(values := make_tensor(), make_tensor_list(1), group=group)
    yield "reduce_scatter", values
    rows = [rank + other + 1 for other in range(size)]
    incoming = make_tensor(1, [sum(rows)])
    dist.all_to_all_single(incoming, make_tensor(2, [sum(rows)]), rows, rows, group)
    yield "all_to_all_single", incoming
    if size > 1:
        next_rank, previous_rank = (
            dist.get_global_rank(group, (rank + offset) % size) for offset in (1, -1)
        )
        received = make_tensor_list(1)[:2]
        pending = [dist.irecv(item, previous_rank, group, tag) for tag, item in enumerate(received)]
        pending += [dist.isend(make_tensor(tag + 9), next_rank, group, tag) for tag in (1, 0)]
        for work in pending:
            work.wait()
        yield "isend and irecv", received


def compare_operations(lockstep_group, gloo_group):
    for shape, dtype in itertools.product(
        SHAPES, [*FLOATS, *INTEGERS, torch.bool, torch.complex64]
    ):
        expected = list(run_collectives(gloo_group, shape, dtype, lambda tensor: tensor))
        for apply_layout in (lambda tensor: tensor, make_noncontiguous):
            for (name, actual), (_, expected_value) in zip(
                run_collectives(lockstep_group, shape, dtype, apply_layout), expected, strict=True
            ):
                case = f"{name} of {dtype} {shape}"
                torch.testing.assert_close(actual, expected_value, rtol=0, atol=0, msg=case)


def compare_objects():
    rank, size = dist.get_rank(), dist.get_world_size()
    dist.all_gather_object(objects := [None] * size, {"rank": "x" * rank})
    assert objects == [{"rank": "x" * other} for other in range(size)]
    dist.broadcast_object_list(objects := [rank, str(rank)], size - 1)
    assert objects == [size - 1, str(size - 1)]
    dist.gather_object(rank, objects := [None] * size if rank == 0 else None)
    assert objects == (list(range(size)) if rank == 0 else None)
    dist.scatter_object_list(objects := [None], [f"to {other}" for other in range(size)])
    assert objects == [f"to {rank}"]
    dist.all_reduce(mean := torch.tensor([float(rank)]), ReduceOp.AVG)
    assert mean.item() == (size - 1) / 2


def train_three_steps(model, optimizer):
    for step in range(3):
        optimizer.zero_grad()
        model(make_random_tensor((5, 6), torch.float32, step).to(DEVICE)).square().mean().backward()
        optimizer.step()
    return [
        item.full_tensor() if hasattr(item, "full_tensor") else item for item in model.parameters()
    ]


def compare_wrappers(gloo):
    torch.manual_seed(0)
    initial_model = nn.Sequential(nn.Linear(6, 7), nn.Tanh(), nn.Linear(7, 2)).to(DEVICE)
    reference = DistributedDataParallel(copy.deepcopy(initial_model), process_group=gloo)
    expected = train_three_steps(reference, torch.optim.Adam(reference.parameters()))

    ddp = DistributedDataParallel(copy.deepcopy(initial_model), find_unused_parameters=True)
    torch.testing.assert_close(train_three_steps(ddp, torch.optim.Adam(ddp.parameters())), expected)
    ddp = DistributedDataParallel(copy.deepcopy(initial_model))
    zero = ZeroRedundancyOptimizer(ddp.parameters(), torch.optim.Adam)
    torch.testing.assert_close(train_three_steps(ddp, zero), expected)
    zero.consolidate_state_dict()
    sharded = copy.deepcopy(initial_model)
    for part in (sharded[0], sharded):
        fully_shard(part, mesh=DeviceMesh.from_group(dist.group.WORLD, DEVICE))
    torch.testing.assert_close(
        train_three_steps(sharded, torch.optim.Adam(sharded.parameters())), expected
    )


def compare_uneven_and_batched():
    rank, size = dist.get_rank(), dist.get_world_size()
    ddp = DistributedDataParallel(nn.Linear(2, 1).to(DEVICE), find_unused_parameters=True)
    with ddp.join():
        for _ in range(1 + rank):
            ddp.zero_grad()
            ddp(torch.ones(2, device=DEVICE)).backward()
    if rank == size - 1:
        assert ddp.module.bias.grad.item() == pytest.approx(1 / size)
    if size > 1:
        sent, actual = torch.tensor([rank], device=DEVICE), torch.tensor([-1], device=DEVICE)
        ring = [(dist.isend, sent, (rank + 1) % size), (dist.irecv, actual, (rank - 1) % size)]
        for work in dist.batch_isend_irecv([dist.P2POp(*item) for item in ring]):
            work.wait()
        assert actual.item() == (rank - 1) % size


def main():
    dist.init_process_group("lockstep")
    size = dist.get_world_size()
    gloo = dist.new_group(backend="gloo")
    compare_wrappers(gloo)
    compare_objects()
    compare_uneven_and_batched()
    compare_operations(dist.group.WORLD, gloo)
    for ranks in ([0, size - 1], [size - 1]) if size > 2 else ():
        lockstep_group, gloo_group = dist.new_group(ranks), dist.new_group(ranks, backend="gloo")
        if dist.get_rank() in ranks:
            compare_operations(lockstep_group, gloo_group)

    dist.barrier(gloo)
    if size > 1 and dist.get_rank() == 0:
        with pytest.raises(RuntimeError, match="has disconnected"):
            dist.all_reduce(torch.ones(3))
    print(f"rank {dist.get_rank()} agrees with Gloo", flush=True)
    os._exit(0)


main()
