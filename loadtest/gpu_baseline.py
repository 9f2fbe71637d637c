"""The PyTorch baselines of the GPU benchmark, and the process that runs one of them."""

import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from loadtest.baseline_process import BaselineProcess
from tests.harness.job import Job, Json

ROUND_TIMEOUT_SECONDS = 30

# Several baselines compile at once, and each spends most of that time in a single Python thread.
_COMPILE_THREAD_COUNT = 4


@dataclass(frozen=True)
class GpuBaseline:
    """One PyTorch configuration to time. `name` selects it in --baselines."""

    name: str
    label: str
    compiles_model: bool = False
    compiles_optimizer: bool = False
    # "inductor" is torch.compile's reduce-overhead mode, and "step" captures the whole step.
    cuda_graph: Literal["none", "inductor", "step"] = "none"
    uses_tuned_gpt2: bool = False
    # A member of torch.nn.attention.SDPBackend, or None to let PyTorch choose.
    attention_backend: str | None = None

    def matches(self, name: str) -> bool:
        return name == self.name or (name == "tuned" and self.uses_tuned_gpt2)


def _make_tuned_gpt2(name: str, label: str, attention_backend: str | None) -> GpuBaseline:
    return GpuBaseline(
        name, label, compiles_model=True, uses_tuned_gpt2=True, attention_backend=attention_backend
    )


# These apply to a manifest that sets spec.model.layers.
_LAYER_BASELINES = [
    GpuBaseline("eager", "PyTorch, eager"),
    GpuBaseline(
        "compile", "torch.compile, reduce-overhead", compiles_model=True, cuda_graph="inductor"
    ),
    GpuBaseline("graph", "Eager, whole-step CUDA graph", cuda_graph="step"),
    GpuBaseline(
        "compile-graph",
        "torch.compile, whole-step CUDA graph",
        compiles_model=True,
        cuda_graph="step",
    ),
    GpuBaseline(
        "compile-optimizer",
        "torch.compile with the optimizer, whole-step CUDA graph",
        compiles_model=True,
        compiles_optimizer=True,
        cuda_graph="step",
    ),
]
_TRANSFORMERS = GpuBaseline("transformers", "transformers, eager")
# Each attention backend has its own process, so that the backends are compared by full step time
# and a failure of one does not affect the other.
_BF16_GPT2_BASELINES = [
    _make_tuned_gpt2("tuned-cudnn", "Tuned PyTorch, cuDNN attention", "CUDNN_ATTENTION"),
    _make_tuned_gpt2("tuned-flash", "Tuned PyTorch, flash attention", "FLASH_ATTENTION"),
    _TRANSFORMERS,
]
# Neither cuDNN attention nor flash attention supports fp32.
_FP32_GPT2_BASELINES = [_make_tuned_gpt2("tuned", "Tuned PyTorch", None), _TRANSFORMERS]

BASELINE_NAMES = list(
    dict.fromkeys(
        baseline.name for baseline in _LAYER_BASELINES + _FP32_GPT2_BASELINES + _BF16_GPT2_BASELINES
    )
)


def select_baselines(job: Job, names: list[str]) -> list[GpuBaseline]:
    """Returns the baselines among `names` that apply to the model and precision of `job`."""
    if not job.get("model.gpt2"):
        candidates = _LAYER_BASELINES
    elif job.get("training.precision") == "bf16":
        candidates = _BF16_GPT2_BASELINES
    else:
        candidates = _FP32_GPT2_BASELINES
    return [baseline for baseline in candidates if any(map(baseline.matches, names))]


class GpuBaselineProcess(BaselineProcess):
    """Runs loadtest.baselines.gpu_steps, which compiles once and then waits for run_round()."""

    def __init__(self, job: Job, baseline: GpuBaseline, directory: Path, seconds: float) -> None:
        default_cache = Path(tempfile.gettempdir(), f"torchinductor_{os.getuid()}")
        cache = Path(os.environ.get("TORCHINDUCTOR_CACHE_DIR", default_cache))
        environment = {
            # Baselines that differ only in the attention backend trace the same graph, and must
            # not load each other's compiled code.
            "TORCHINDUCTOR_CACHE_DIR": str(cache / baseline.name),
            "TORCHINDUCTOR_COMPILE_THREADS": str(_COMPILE_THREAD_COUNT),
            "HF_HUB_OFFLINE": "1",
        }
        request = {"manifest": job.manifest, "baseline": baseline, "seconds": seconds}
        super().__init__(
            "gpu_steps", directory, request, default_malloc=True, extra_environment=environment
        )

    def run_round(self) -> Json:
        """Lets the baseline time one round, and returns its `seconds` per step and `used_bytes`."""
        (self._directory / "response.json").unlink()
        (self._directory / "start-round").touch()
        return dict(self.wait_for_response(ROUND_TIMEOUT_SECONDS, interval=0.02))
