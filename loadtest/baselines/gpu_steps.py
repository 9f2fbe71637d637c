"""Times the training step of one GpuBaseline, once for each GpuBaselineProcess.run_round() call."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from loadtest import nvidia_smi
from loadtest.baselines import common
from loadtest.baselines.tuned_gpt2 import TunedGpt2
from loadtest.gpu_baseline import GpuBaseline
from tests.harness.job import Job, count_gpt2_flops_per_sample
from tests.harness.torch_job import Model, Samples, WeightUpdater

Step = Callable[[], None]

WARMUP_STEP_COUNT = 3
WARMUP_SECONDS = 0.2


def capture_cuda_graph(step: Step) -> Step:
    """Captures batch selection, forward, backward and the optimizer, and returns the replay."""
    # Autograd ties each parameter's gradient accumulation to the stream of its forward pass, so the
    # warm-up runs on the stream that is then captured.
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(WARMUP_STEP_COUNT):
            step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        step()
    return graph.replay


class Trainer:
    """Keeps the whole dataset on the device, and uses a constant learning rate."""

    def __init__(self, job: Job, baseline: GpuBaseline) -> None:
        self._device = torch.device(job.get("device"))
        self._baseline = baseline
        self._clip_norm = job.get("training.clipNorm")
        samples = Samples.read(job).to_float()
        self._inputs = samples.inputs.to(self._device).contiguous()
        self._labels = samples.labels.to(self._device).contiguous()
        batch_size = min(job.batch_size, len(samples))
        self._batch_count = len(samples) // batch_size
        order = torch.randperm(len(samples), device=self._device)
        self._batches = order[: self._batch_count * batch_size].view(-1, batch_size)
        # A CUDA graph cannot read a Python counter, so this device tensor selects the batch.
        self._device_step_count = torch.zeros(1, dtype=torch.long, device=self._device)
        self._step_count = 0
        self._loss = torch.zeros(())

        self._model, flops_per_sample = self._make_model(job, samples)
        self.flops_per_step = flops_per_sample * batch_size
        captures_step = baseline.cuda_graph == "step" and self._device.type == "cuda"
        options: dict[str, Any] = {} if baseline.compiles_optimizer else {"fused": True}
        if captures_step and job.get("optimizer.type") != "sgd":
            options["capturable"] = True
        self._optimizer = WeightUpdater(job, self._model, 1, **options).optimizer
        self._update: Callable[[], object] = self._optimizer.step
        self._forward: Callable[[Tensor], Tensor] = self._compute_loss
        if baseline.compiles_optimizer:
            self._update = torch.compile(self._update)
        if baseline.compiles_model:
            # Otherwise reduce-overhead would copy the dataset into its CUDA graph at every step.
            for tensor in (self._inputs, self._labels):
                torch._dynamo.mark_static_address(tensor)
            mode = "reduce-overhead" if baseline.cuda_graph == "inductor" else None
            self._forward = torch.compile(self._forward, mode=mode, dynamic=False)
        self._step = capture_cuda_graph(self._run_step) if captures_step else self._run_step

    def _make_model(self, job: Job, samples: Samples) -> tuple[nn.Module, int]:
        """Returns the model on the device, and its GEMM FLOPs per sample."""
        if self._baseline.uses_tuned_gpt2:
            sizes = job.get("model.gpt2")
            with self._device:
                tuned_model = TunedGpt2(sizes, job.get("training.precision") == "bf16")
            return tuned_model, count_gpt2_flops_per_sample(sizes)
        model = Model(job, samples).to(self._device)
        # Unlike contiguous(), to() also changes the strides of a filter with one input channel.
        # Otherwise the first convolution would produce NCHW.
        model.to(memory_format=torch.channels_last)
        return model, model.gemm_flops_per_sample

    def _compute_loss(self, indices: Tensor) -> Tensor:
        inputs, labels = (data.index_select(0, indices) for data in (self._inputs, self._labels))
        loss: Tensor = self._model(inputs, labels)
        return loss

    def _select_next_batch(self) -> Tensor:
        if self._baseline.cuda_graph == "step":
            self._device_step_count.add_(1).remainder_(self._batch_count)
            return self._batches.index_select(0, self._device_step_count)[0]
        self._step_count += 1
        return self._batches[self._step_count % self._batch_count]

    def _run_step(self) -> None:
        self._optimizer.zero_grad(set_to_none=True)
        if self._baseline.cuda_graph == "inductor":
            torch.compiler.cudagraph_mark_step_begin()
        loss = self._forward(self._select_next_batch())
        loss.backward()
        if self._clip_norm:
            nn.utils.clip_grad_norm_(self._model.parameters(), self._clip_norm)
        self._update()
        self._loss = loss.detach()

    def time_steps(self, step_count: int) -> float:
        """Runs `step_count` steps, waits for the device, and returns the mean step time."""
        begin = time.perf_counter()
        for _ in range(step_count):
            self._step()
        if self._device.type == "cuda":
            torch.cuda.synchronize()
        seconds = (time.perf_counter() - begin) / step_count
        # Reject the timing of a diverged model: constant operands draw less power, so the GPU runs
        # faster.
        if not self._loss.isfinite():
            raise FloatingPointError(f"the loss is {self._loss.item()}")
        return seconds

    def time_round(self, seconds: float) -> float:
        """Warms up, and returns the mean step time over about `seconds`."""
        self.time_steps(1)  # This step reallocates the memory that empty_cache() released.
        estimate = self.time_steps(1 + int(WARMUP_SECONDS / self.time_steps(WARMUP_STEP_COUNT)))
        return self.time_steps(1 + int(seconds / estimate))


def serve_rounds(job: Job, baseline: GpuBaseline, seconds: float) -> None:
    trainer = Trainer(job, baseline)
    # reduce-overhead records its CUDA graphs only after the steps that compile and warm up.
    trainer.time_steps(2 * WARMUP_STEP_COUNT)
    response: dict[str, Any] = {"flops": trainer.flops_per_step, "ready_at": time.time()}
    trigger_file = common.get_directory() / "start-round"
    while True:
        torch.cuda.empty_cache()  # The activations of all baselines might not fit at once.
        common.write_response(response)
        while not trigger_file.exists():
            time.sleep(0.02)
        trigger_file.unlink()
        response = {"seconds": trainer.time_round(seconds)}
        # The caching allocator has released nothing yet, so the usage is the round's peak.
        response["used_bytes"] = nvidia_smi.get_used_bytes() if job.get("model.gpt2") else None


def main() -> None:
    request = common.read_request()
    baseline = GpuBaseline(**request["baseline"])
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    with contextlib.ExitStack() as stack:
        if baseline.attention_backend:
            stack.enter_context(sdpa_kernel(getattr(SDPBackend, baseline.attention_backend)))
        serve_rounds(Job(request["manifest"]), baseline, request["seconds"])


if __name__ == "__main__":
    main()
