"""Builds a manifest's model, data and optimizer in PyTorch, for test oracles and baselines.

Only the fields that the manifest sets are passed on, so all defaults are PyTorch's.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from tests.harness.arrays import read_array
from tests.harness.job import Job, Json, count_gpt2_flops_per_sample
from tests.harness.weights import Weights, read_weights

_LAYERS_WITHOUT_OPTIONS: dict[str, type[nn.Module]] = {
    "flatten": nn.Flatten,
    "dropout": nn.Dropout,
    "relu": nn.ReLU,
    "gelu": nn.GELU,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
}
_OPTIMIZERS = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}
_OPTION_NAMES = {"learningRate": "lr", "weightDecay": "weight_decay", "epsilon": "eps"}


@dataclass(frozen=True)
class Samples:
    inputs: Tensor
    labels: Tensor
    scale: float | None  # The input multiplier, or None if the inputs are already preprocessed.

    @staticmethod
    def read(job: Job, split: str = "train") -> Samples:
        if context := job.get("model.gpt2.context"):
            text, file = (job.get(f"data.{split}.{name}") for name in ("text", "tokens"))
            tokens = np.fromfile(text, np.uint8) if text else read_array(Path(file))
            sequences = torch.from_numpy(tokens.astype(np.int64)).unfold(0, context + 1, context)
            return Samples(sequences[:, :-1], sequences[:, 1:], None)
        inputs, labels = (
            torch.from_numpy(read_array(Path(job.get(f"data.{split}.{name}"))))
            for name in ("inputs", "labels")
        )
        inputs = inputs.reshape(len(inputs), *job.get("data.shape", inputs.shape[1:] or [1]))
        labels = labels.reshape(-1).long() if _has_class_labels(job) else labels.float()
        return Samples(inputs, labels, job.get("data.scale", 1.0))

    def __len__(self) -> int:
        return len(self.inputs)

    def to_float(self) -> Samples:
        """Returns a copy with preprocessed inputs, which uses more memory but batches faster."""
        return Samples(self._preprocess(self.inputs), self.labels, None)

    def get_batch(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        inputs = self._preprocess(self.inputs.index_select(0, indices))
        return inputs, self.labels.index_select(0, indices)

    def _preprocess(self, inputs: Tensor) -> Tensor:
        return inputs if self.scale is None else inputs.float() * self.scale


class Residual(nn.Sequential):
    def forward(self, inputs: Tensor) -> Tensor:
        return inputs + cast(Tensor, super().forward(inputs))  # type: ignore[no-untyped-call]


class Model(nn.Module):
    """The layers and the loss in one module, so that torch.compile can fuse them."""

    def __init__(self, job: Job, samples: Samples) -> None:
        super().__init__()
        torch.manual_seed(job.get("training.seed", 0))
        self.loss = job.get("loss", "crossEntropy")
        self._uses_bf16 = job.get("training.precision") == "bf16"
        self._is_gpt2 = job.get("model.gpt2") is not None
        self.gemm_flops_per_sample = 0
        weights = read_weights(Path(file)) if (file := job.get("model.weights")) else {}
        if self._is_gpt2:
            self.layers = self._make_gpt2(job.get("model.gpt2"), weights)
        else:
            self.layers = nn.Sequential()
            self._append_layers(
                self.layers, job.get("model.layers"), samples.get_batch(torch.arange(1))[0]
            )
        self.train()
        if weights:
            self.load_weights(weights)

    def _append_layers(
        self, layers: nn.Sequential, descriptions: list[Json], activations: Tensor
    ) -> Tensor:
        for description in descriptions:
            layers.append(layer := _make_layer(description, activations.shape).eval())
            if isinstance(layer, Residual):
                activations = self._append_layers(layer, description["layers"], activations)
                continue
            # One GEMM each for forward, the weight gradient and, if required, the input gradient.
            gemm_count = 3 if activations.requires_grad else 2
            activations = layer(activations)
            if isinstance(layer, nn.Linear | nn.Conv2d):
                mac_count = activations.numel() * layer.weight[0].numel()
                self.gemm_flops_per_sample += gemm_count * 2 * mac_count
        return activations

    def _make_gpt2(self, sizes: Json, weights: Weights) -> nn.Module:
        import transformers  # Imported here, because the import takes seconds.

        layers, width, context = sizes["layers"], sizes["width"], sizes["context"]
        position_counts = [
            len(value) for name, value in weights.items() if name.endswith("wpe.weight")
        ]
        settings = {
            "n_layer": layers,
            "n_head": sizes["heads"],
            "n_embd": width,
            "n_positions": max([context, *position_counts]),
            "vocab_size": sizes["vocabulary"],
            **dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0),
            **dict.fromkeys(["bos_token_id", "eos_token_id"], 0),
            "activation_function": "gelu_pytorch_tanh",  # GPT-2's GELU, as a single kernel.
            "use_cache": False,
        }
        self.gemm_flops_per_sample = count_gpt2_flops_per_sample(sizes)
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(**settings))

    def compute_outputs(self, inputs: Tensor) -> Tensor:
        """Returns the fp32 outputs of the last layer. GPT-2 has one row of logits per token."""
        if inputs.dim() == 4:
            inputs = inputs.contiguous(memory_format=torch.channels_last)
        with torch.autocast(inputs.device.type, torch.bfloat16, enabled=self._uses_bf16):
            outputs = self.layers(inputs)
        return cast(Tensor, outputs.logits.flatten(0, 1) if self._is_gpt2 else outputs).float()

    def forward(self, inputs: Tensor, labels: Tensor) -> Tensor:
        outputs = self.compute_outputs(inputs)
        if self.loss == "crossEntropy":
            return functional.cross_entropy(outputs, labels.flatten())
        if self.loss == "binaryCrossEntropy":
            return functional.binary_cross_entropy_with_logits(outputs, labels.view_as(outputs))
        return functional.mse_loss(outputs, labels.view_as(outputs))

    def load_weights(self, weights: Weights) -> None:
        state = {name: torch.tensor(value) for name, value in weights.items()}
        if self._is_gpt2:
            state = {name: value for name, value in state.items() if not _is_attention_mask(name)}
            state["lm_head.weight"] = state["transformer.wte.weight"]
        self.layers.load_state_dict(state)

    def get_weights(self) -> Weights:
        """Returns the tensors that Lockstep saves in model.safetensors."""
        return {
            name: value.contiguous().numpy().copy()
            for name, value in self.layers.state_dict().items()
            if not name.endswith(("num_batches_tracked", "lm_head.weight"))
        }


class WeightUpdater:
    """Applies gradient clipping, the learning-rate schedule and the optimizer step."""

    def __init__(
        self, job: Job, model: nn.Module, total_steps: int, **optimizer_options: Any
    ) -> None:
        settings = {"type": "adamw", "learningRate": 1e-3, **job.get("optimizer", {})}
        make_optimizer = _OPTIMIZERS[settings.pop("type")]
        options = {_OPTION_NAMES.get(name, name): value for name, value in settings.items()}
        self._parameters = list(model.parameters())
        self.optimizer: torch.optim.Optimizer = make_optimizer(
            self._parameters, **options, **optimizer_options
        )
        self._learning_rate = options["lr"]
        self._clip_norm = job.get("training.clipNorm")
        self._schedule = job.get("training.schedule.type", "constant")
        self._warmup_steps: int = job.get("training.schedule.warmupSteps", 0)
        self._total_steps = total_steps

    def apply(self, step_index: int) -> None:
        if self._clip_norm:
            nn.utils.clip_grad_norm_(self._parameters, self._clip_norm)
        self.optimizer.param_groups[0]["lr"] = self._learning_rate * self._get_schedule_factor(
            step_index
        )
        self.optimizer.step()

    def _get_schedule_factor(self, step_index: int) -> float:
        if step_index < self._warmup_steps:
            return (step_index + 1) / self._warmup_steps
        progress = (step_index - self._warmup_steps) / (self._total_steps - self._warmup_steps)
        if self._schedule == "linear":
            return 1 - progress
        if self._schedule == "cosine":
            return (1 + math.cos(math.pi * progress)) / 2
        return 1


def _has_class_labels(job: Job) -> bool:
    return bool(job.get("loss", "crossEntropy") == "crossEntropy")


def _is_attention_mask(name: str) -> bool:
    return name.endswith((".attn.bias", ".attn.masked_bias"))


def _make_layer(description: Json, shape: torch.Size) -> nn.Module:
    match description:
        case {"type": "linear", "units": units}:
            return nn.Linear(shape[-1], units)
        case {"type": "layerNorm"}:
            return nn.LayerNorm(shape[-1])
        case {"type": "conv2d", "channels": channels, "kernel": kernel}:
            options = {key: description[key] for key in ("stride", "padding") if key in description}
            layer = nn.Conv2d(shape[1], channels, kernel, **options)
            layer.weight.data = layer.weight.data.contiguous(memory_format=torch.channels_last)
            return layer
        case {"type": "maxPool2d", "kernel": kernel}:
            return nn.MaxPool2d(kernel)
        case {"type": "avgPool2d", "kernel": kernel}:
            return nn.AvgPool2d(kernel)
        case {"type": "batchNorm"}:
            return (nn.BatchNorm2d if len(shape) == 4 else nn.BatchNorm1d)(shape[1])
        case {"type": "dropout", "rate": rate}:
            return nn.Dropout(rate)
        case {"type": "residual"}:
            return Residual()
    return _LAYERS_WITHOUT_OPTIONS[description["type"]]()
