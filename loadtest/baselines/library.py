"""Times the PyTorch equivalents of the operations in native/library.cpp."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import cast

import psutil
import torch
import torch.distributed as dist
from torch import Tensor, nn

from loadtest.baselines import common
from loadtest.baselines.allreduce import measure_microseconds

SIZES = [1_000, 10_000, 100_000, 1_000_000, 10_000_000]
SUBMISSION_COUNT, SUBMITTED_FLOATS, WRAPPER_COUNT, SAMPLE_COUNT = 16, 10_000, 1_000, 32

Measurement = tuple[str, int, float]  # (name, size, value)


def time_collectives(floats: int) -> Iterator[Measurement]:
    full, local = torch.empty(floats), torch.empty(floats // dist.get_world_size())
    calls: dict[str, Callable[[], object]] = {
        "broadcast": partial(dist.broadcast, full, 0),
        "all-gather": partial(dist.all_gather_into_tensor, full, local),
        "reduce-scatter": partial(dist.reduce_scatter_tensor, local, full),
        "gradient sync": lambda: dist.all_reduce(full.mul_(0.5)),  # DDP also scales each bucket.
    }
    for name, call in calls.items():
        yield name, floats, measure_microseconds(call, full)


def create_and_destroy_group() -> None:
    group = cast(dist.ProcessGroup, dist.new_group())
    dist.barrier(group)  # Otherwise the other rank may still be connecting.
    dist.destroy_process_group(group)


def submit_and_wait(gradients: list[Tensor]) -> None:
    for work in [dist.all_reduce(gradient, async_op=True) for gradient in gradients]:
        work.wait()


def time_ddp_wrapper() -> Iterator[Measurement]:
    layers = [nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10)]
    model, inputs = nn.Sequential(*layers), torch.full((SAMPLE_COUNT, 784), 0.5)
    wrapped = common.wrap_in_ddp(model)
    yield "forward alone", SAMPLE_COUNT, measure_microseconds(lambda: model(inputs))
    yield "forward through the wrapper", SAMPLE_COUNT, measure_microseconds(lambda: wrapped(inputs))
    before = psutil.Process().memory_info().rss
    for _ in range(WRAPPER_COUNT):
        common.wrap_in_ddp(model)
    yield "KiB retained", WRAPPER_COUNT, (psutil.Process().memory_info().rss - before) / 1024


def main() -> None:
    common.set_batch_scheduling(True)
    common.init_process_group()
    lines = [("group start and end", 2, measure_microseconds(create_and_destroy_group))]
    lines += [line for floats in SIZES for line in time_collectives(floats)]
    gradients = [torch.zeros(SUBMITTED_FLOATS) for _ in range(SUBMISSION_COUNT)]
    lines += [
        (
            "submit and await",
            SUBMISSION_COUNT,
            measure_microseconds(lambda: submit_and_wait(gradients)),
        )
    ]
    common.write_response([*lines, *time_ddp_wrapper()])


if __name__ == "__main__":
    main()
