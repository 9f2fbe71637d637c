"""Handles wrapped modules and Hugging Face models, and writes the final model."""

import contextlib
import copy
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

_COMPILED_PREFIX = re.compile(r"(^|(?<=\.))_orig_mod(\.|$)")


def unwrap_model(model: nn.Module) -> nn.Module:
    while True:
        if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
            model = model.module
        elif "_orig_mod" in model._modules:
            model = model.get_submodule("_orig_mod")
        else:
            return model


def strip_compile_prefix(name: str) -> str:
    """Returns the name that a module or tensor would have without torch.compile."""
    return _COMPILED_PREFIX.sub("", name).rstrip(".")


def enable_training_mode(model: nn.Module) -> None:
    """Undoes the eval() of `from_pretrained`, but keeps that of any other submodule."""
    for module in (model, unwrap_model(model)):
        if not module.training:
            module.train()
    for module in model.modules():
        is_pretrained = hasattr(type(module), "save_pretrained")
        is_trainable = (parameter.requires_grad for parameter in module.parameters())
        if is_pretrained and not module.training and any(is_trainable):
            module.train()


@contextlib.contextmanager
def evaluation_mode(model: nn.Module) -> Iterator[None]:
    """Disables autograd and training mode, and then restores each submodule's mode."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, is_training in modes:  # A parent precedes its children.
            if module.training != is_training:
                module.train(is_training)


def write_model(model: nn.Module, file: Path) -> str | None:
    """Writes the model's tensors to `file`. Returns the text of its config.json, if it has one."""
    plain_model = unwrap_model(model)
    # Tensors that share memory are each saved in full. Non-tensor values are only in checkpoints.
    tensors = {
        strip_compile_prefix(name): value.to_dense().to(
            "cpu", copy=True, memory_format=torch.contiguous_format
        )
        for name, value in plain_model.state_dict().items()
        if isinstance(value, Tensor)
    }
    safetensors.torch.save_file(tensors, file, {"format": "pt"})
    if not hasattr(type(plain_model), "save_pretrained"):
        return None
    return _write_hugging_face_files(plain_model, Path(os.environ["LOCKSTEP_OUTPUT_DIR"]))


def _write_hugging_face_files(model: Any, output_directory: Path) -> str | None:
    if hasattr(model, "peft_config"):
        with tempfile.TemporaryDirectory() as directory:
            model.save_pretrained(directory)
            Path(directory, "README.md").unlink(missing_ok=True)
            shutil.copytree(
                directory, output_directory, copy_function=shutil.copyfile, dirs_exist_ok=True
            )
        return None
    if not hasattr(getattr(model, "config", None), "to_json_string"):
        return None
    config_file = output_directory / "config.json"
    if config_file.exists() and "model_type" not in config_file.read_text():
        print(f"lockstep: {config_file} is the script's own, so the model's is not published")
        return None
    if generation_config := getattr(model, "generation_config", None):
        generation_config.to_json_file(output_directory / "generation_config.json")
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    config.dtype = str(model.dtype).removeprefix("torch.")
    return str(config.to_json_string())
