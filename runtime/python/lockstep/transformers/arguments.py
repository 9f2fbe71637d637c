"""Adapts TrainingArguments to a job whose workers change."""

import os
from typing import Any

import torch
import torch.distributed as dist
from transformers import TrainingArguments

from lockstep.torch import get_rank

_LAUNCHER_ENV_VARS = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
_UNSUPPORTED_ARGUMENTS = {
    "deepspeed": "it needs a fixed set of workers",
    "fsdp": "it needs a fixed set of workers",
    "parallelism_config": "it needs a fixed set of workers",
    "auto_find_batch_size": "the global batch size must stay constant",
    "save_on_each_node": "only rank 0 saves",
}


def disable_static_process_group() -> None:
    """Makes TrainingArguments set up one process on this worker's device.

    It would otherwise create a process group from torchrun's variables, in which a worker that
    joins later would wait forever.
    """
    cached_property = vars(TrainingArguments)["_setup_devices"]
    set_up_stock_devices = cached_property.func

    def set_up_devices(args: Any) -> torch.device:
        hidden = {name: os.environ.pop(name) for name in _LAUNCHER_ENV_VARS if name in os.environ}
        try:
            device: torch.device = set_up_stock_devices(args)
        finally:
            os.environ.update(hidden)
        state = args.distributed_state
        state.process_index = get_rank()
        state.local_process_index = int(hidden.get("LOCAL_RANK", "0"))
        if device.type == "cuda":
            index = state.local_process_index % torch.cuda.device_count()
            state.device = device = torch.device("cuda", index)
            torch.cuda.set_device(device)
            args._n_gpu = 1  # With more, Trainer would use DataParallel.
        return device

    cached_property.func = set_up_devices


def check_arguments(args: Any) -> None:
    """Raises ValueError for a setting with which the training cannot be elastic."""
    for name, reason in _UNSUPPORTED_ARGUMENTS.items():
        if getattr(args, name, None):
            raise ValueError(f"lockstep: TrainingArguments.{name} is not supported: {reason}")
    optimizer_name = getattr(args.optim, "value", args.optim)
    if "lomo" in optimizer_name or "layerwise" in optimizer_name:
        raise ValueError(
            f"lockstep: optim={optimizer_name} is not supported: it updates the weights during "
            "backward, before the gradients are reduced"
        )
    if dist.is_initialized():
        raise ValueError(
            "lockstep: torch.distributed is already initialized, and its fixed world size prevents "
            "elastic training; do not call init_process_group(), and import lockstep.transformers "
            "before constructing TrainingArguments"
        )


def get_hyperparameters(args: Any) -> dict[str, Any]:
    """Returns the settings that define the training, apart from those in the optimizer."""
    names = (
        *("bf16", "fp16", "data_seed", "label_smoothing_factor", "lr_scheduler_kwargs"),
        *("lr_scheduler_type", "max_grad_norm", "neftune_noise_alpha", "train_sampling_strategy"),
        "warmup_steps",
    )
    values = {name: getattr(args, name, None) for name in names}
    return {name: getattr(value, "value", value) for name, value in values.items()}
