"""Times PyTorch's all-reduce like `lockstep bench allreduce`: the median call time on rank 0."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist

from loadtest.baselines import common

SECONDS_PER_SIZE = 0.3
MIN_CALL_COUNT = 7


def measure_microseconds(call: Callable[[], object], buffer: torch.Tensor | None = None) -> float:
    def measure_median_seconds(call_count: int) -> float:
        times = []
        for _ in range(call_count):
            if buffer is not None:
                buffer.fill_(1)
            dist.barrier()
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
        median = torch.tensor(statistics.median(times))
        dist.broadcast(median, 0)
        return float(median)

    return 1e6 * measure_median_seconds(
        max(MIN_CALL_COUNT, int(SECONDS_PER_SIZE / measure_median_seconds(3)))
    )


def main() -> None:
    request = common.read_request()
    common.set_batch_scheduling(request["batch_scheduling"])
    common.init_process_group(request.get("backend", "gloo"))
    common.write_response(
        [
            {
                "floats": len(buffer),
                "microseconds": measure_microseconds(partial(dist.all_reduce, buffer), buffer),
            }
            for buffer in map(torch.empty, request["floats"])
        ]
    )


if __name__ == "__main__":
    main()
