"""Describes what a job trains, so that a rerun with other settings or data can be rejected."""

import dataclasses
import math
import numbers
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import TensorDataset

from lockstep.torch.loading import BatchFetcher, MapDataset, is_in_memory
from lockstep.torch.models import strip_compile_prefix, unwrap_model

# LR scheduler attributes that are usually derived from the total step count.
HORIZON_KEYS = ("T_max", "total_steps", "total_iters", "_schedule_phases", "_milestones")
# Keys that select an implementation or record progress, and do not define the training.
_IGNORED_KEYS = {
    *("params", "param_names", "foreach", "fused", "capturable", "differentiable", "inplace"),
    *("lr_lambdas", "last_epoch", "_step_count", "_last_lr", "_is_initial", "verbose"),
    *("transformers_version", "use_cache", "architectures", "_name_or_path", "dtype"),
}
_MAX_LISTED_DIFFERENCES = 5
_MAX_HASHED_SAMPLES = 16
_MAX_HASHED_IN_MEMORY_SAMPLES = 1024
_CHUNK_ELEMENTS = 2**20
# Floating-point samples may come from preprocessing, whose rounding differs between processors.
_RELATIVE_TOLERANCE = 1e-5

Definition = dict[str, Any]


def _flatten_scalars(prefix: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Tensor | np.generic | np.ndarray) and math.prod(value.shape) == 1:
        value = value.item()
    if isinstance(value, Mapping):
        for key, item in value.items():
            if key not in _IGNORED_KEYS:
                yield from _flatten_scalars(f"{prefix}.{key}" if prefix else str(key), item)
    elif isinstance(value, list | tuple):
        yield f"len({prefix})", len(value)
        for index, item in enumerate(value):
            yield from _flatten_scalars(f"{prefix}[{index}]", item)
    elif value is None or type(value) in (bool, int, float, str):
        yield prefix, value


def describe_training(
    model: nn.Module,
    optimizers: Sequence[Optimizer],
    stateful_objects: Sequence[Any],
    hyperparameters: Mapping[str, Any],
) -> Definition:
    """Returns the initial settings by name. Call it before the first step."""
    model = unwrap_model(model)
    settings: dict[str, Any] = dict(hyperparameters)
    for index, optimizer in enumerate(optimizers):
        # A scheduler has already scaled `lr` by a factor that may depend on the run's length.
        groups = [{**g, "lr": g.get("initial_lr", g.get("lr"))} for g in optimizer.param_groups]
        settings[f"optimizer{index or ''}"] = {
            "class": type(getattr(optimizer, "optimizer", optimizer)).__name__,
            "param_groups": [{k: v for k, v in g.items() if k != "initial_lr"} for g in groups],
        }
    schedulers = [x for x in stateful_objects if isinstance(x, LRScheduler)]
    settings["schedulers"] = [{"class": type(x).__name__, **x.state_dict()} for x in schedulers]
    config = getattr(model, "config", None)
    if config is not None and hasattr(config, "to_dict"):
        name = str(getattr(config, "name_or_path", "")).rstrip("/").rpartition("/")[2]
        settings["model.config"] = {**config.to_dict(), "name": name}

    structure = {}
    for name, module in model.named_modules(prefix="model"):
        if "_orig_mod" not in module._modules:
            plain_name = strip_compile_prefix(name)
            constants = ["training", *getattr(module, "__constants__", ())]
            settings[plain_name] = {key: vars(module).get(key) for key in constants}
            if type(module).__module__.startswith("torch.nn."):
                structure[plain_name] = type(module).__name__
    for name, parameter in model.named_parameters(prefix="model"):
        suffix = "" if parameter.requires_grad else " (frozen)"
        structure[strip_compile_prefix(name)] = f"{parameter.dtype}{list(parameter.shape)}{suffix}"
    return {"structure": structure, "settings": dict(_flatten_scalars("", settings))}


def describe_differences(
    stored: Definition, current: Definition, is_ignored: Callable[[str], bool]
) -> str:
    """Returns the differences as text, which is empty if there are none."""
    pairs = [
        (key, stored["structure"].get(key, "absent"), current["structure"].get(key, "absent"))
        for key in stored["structure"] | current["structure"]
    ]
    # Another version of PyTorch may have other settings, so only the common ones are compared.
    pairs += [
        (key, value, current["settings"][key])
        for key, value in stored["settings"].items()
        if key in current["settings"] and not is_ignored(key)
    ]
    differences = [
        f"{key} is {new}, but the job has trained with {old}"
        for key, old, new in pairs
        if old != new and repr(old) != repr(new)  # NaN is unequal to itself.
    ]
    if (extra_count := len(differences) - _MAX_LISTED_DIFFERENCES) > 0:
        differences[_MAX_LISTED_DIFFERENCES:] = [f"{extra_count} more values differ"]
    return "; ".join(differences)


class _DataHasher:
    """Fingerprints data, so that floating-point values can be compared with a tolerance.

    Integers, strings and bytes update `crc`. Each floating-point chunk appends to `projections`
    its dot product with a fixed vector, and its L2 norm, which scales the tolerance.
    """

    def __init__(self) -> None:
        self.crc = 0
        self.projections: list[tuple[float, float]] = []  # (dot product, L2 norm)

    def add(self, value: Any) -> None:
        if isinstance(value, Tensor):
            self._add_tensor(value.detach().to_dense())
        elif isinstance(value, str | bytes | numbers.Integral):
            self.crc = zlib.crc32(str(value).encode(errors="replace"), self.crc)
        elif isinstance(value, Mapping):
            self.add([value[key] for key in sorted(value, key=str)])
        elif isinstance(value, list | tuple):
            for item in value:
                self.add(item)
        elif isinstance(value, float) or hasattr(value, "__array_interface__"):
            array = np.asarray(value)
            if array.dtype.kind not in "biufc":
                self.add(array.tolist())
                return
            flat = array.reshape(-1)
            for offset in range(0, flat.size, _CHUNK_ELEMENTS):
                chunk = flat[offset : offset + _CHUNK_ELEMENTS]
                self._add_tensor(torch.from_numpy(chunk.astype(chunk.dtype.newbyteorder("="))))
        elif dataclasses.is_dataclass(value):
            self.add([getattr(value, field.name) for field in dataclasses.fields(value)])

    def _add_tensor(self, tensor: Tensor) -> None:
        for chunk in tensor.flatten().split(_CHUNK_ELEMENTS):
            if not (chunk.is_floating_point() or chunk.is_complex()):
                self.crc = zlib.crc32(chunk.cpu().contiguous().numpy().tobytes(), self.crc)
                continue
            values = (chunk.abs() if chunk.is_complex() else chunk).cpu().double()
            values = values.nan_to_num(0, 0, 0)
            weights = torch.arange(len(values), dtype=torch.float64, device="cpu").cos()
            self.projections.append((float(values @ weights), float(values.norm())))


def compute_data_signature(dataset: MapDataset, fetcher: BatchFetcher) -> dict[str, Any]:
    """Hashes a Tensor, ndarray or TensorDataset in full, or else evenly spaced samples."""
    hasher = _DataHasher()
    if type(dataset) in (Tensor, np.ndarray, TensorDataset):
        hasher.add(getattr(dataset, "tensors", dataset))
    else:
        limit = _MAX_HASHED_IN_MEMORY_SAMPLES if is_in_memory(dataset) else _MAX_HASHED_SAMPLES
        count = min(limit, len(dataset))
        indices = [i * (len(dataset) - 1) // max(count - 1, 1) for i in range(count)]
        hasher.add(fetcher.fetch_samples(0, indices))
    projections = torch.tensor(hasher.projections, dtype=torch.float64, device="cpu").view(-1, 2)
    return {"crc": hasher.crc, "projections": projections}


def has_data_changed(stored: dict[str, Any], compute: Callable[[], dict[str, Any]]) -> bool:
    def is_equal(first: dict[str, Any], second: dict[str, Any]) -> bool:
        a, b = first["projections"], second["projections"]
        if first["crc"] != second["crc"] or a.shape != b.shape:
            return False
        return bool(((a - b).abs() <= _RELATIVE_TOLERANCE * a[:, 1:]).all())

    current = compute()
    # A dataset with its own RNG has a different signature on each call of `compute`. Such a
    # dataset cannot be compared, so it is reported as unchanged.
    return not is_equal(stored, current) and is_equal(current, compute())
