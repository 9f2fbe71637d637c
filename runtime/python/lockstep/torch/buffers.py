"""Makes a step's changes to a model's buffers independent of which rank ran each micro-batch."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

_COUNT_BUFFER = "num_batches_tracked"
_STATISTICS_BUFFERS = ("running_mean", "running_var")

# The indices of the buffers that a micro-batch changed, and their concatenated bytes.
BufferChanges = tuple[list[int], Tensor]


def copy_if_different(buffer: Tensor, value: Tensor) -> None:
    """Skips an unchanged buffer, which may be an expanded view that cannot be written."""
    if not torch.equal(buffer, value.to(buffer)):
        buffer.data.copy_(value)


class BufferMerger:
    """Runs every micro-batch on the buffers of the step's start, and merges the changes in order.

    The running statistics of a normalization layer get the value that one process would compute.
    Any other buffer gets its value after the first micro-batch that changed it, as in DDP, where
    rank 0's value wins. A buffer that is replaced by one of another shape is a cache, and is left
    as it is.
    """

    def __init__(self, model: nn.Module) -> None:
        self._buffer_keys = [
            (module, name)
            for module in model.modules()
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
            if buffer.layout == torch.strided
        ]
        self._originals: dict[int, tuple[Tensor, Tensor]] = {}  # The buffer and a copy, by index.

    def begin_step(self) -> None:
        self._originals = {
            index: (buffer, buffer.detach().clone())
            for index, (module, name) in enumerate(self._buffer_keys)
            if (buffer := module._buffers[name]) is not None
        }

    def collect_changes(self) -> BufferChanges | None:
        """Returns the changes since begin_step, and undoes them."""
        indices, chunks = [], []
        for index, (_, copy) in self._originals.items():
            module, name = self._buffer_keys[index]
            buffer = module._buffers[name]
            if buffer is None or (buffer.shape, buffer.dtype) != (copy.shape, copy.dtype):
                continue
            if buffer.device == copy.device and not torch.equal(buffer, copy):
                indices.append(index)
                chunks.append(buffer.detach().flatten().contiguous().view(torch.uint8).cpu())
        if not indices:
            return None
        changes = indices, torch.cat(chunks)
        for index in indices:
            module, name = self._buffer_keys[index]
            original, copy = self._originals[index]
            copy_if_different(original, copy)
            module._buffers[name] = original
        return changes

    def apply_changes(self, micro_batches: list[BufferChanges]) -> None:
        by_module: dict[nn.Module, list[dict[str, Tensor]]] = {}
        for changes in micro_batches:
            for module, values in self._unpack(changes).items():
                by_module.setdefault(module, []).append(values)
        for module, sequence in by_module.items():
            merged = {name: value for values in sequence[::-1] for name, value in values.items()}
            if isinstance(module, _NormBase) and module.track_running_stats and len(sequence) > 1:
                merged |= _replay_statistics(module, sequence)
            for name, value in merged.items():
                getattr(module, name).data.copy_(value)

    def _unpack(self, changes: BufferChanges) -> dict[nn.Module, dict[str, Tensor]]:
        indices, data = changes
        values: dict[nn.Module, dict[str, Tensor]] = {}
        offset = 0
        for index in indices:
            module, name = self._buffer_keys[index]
            buffer = getattr(module, name)
            chunk = data[offset : offset + buffer.nbytes].clone()  # Aligns it for view(dtype).
            values.setdefault(module, {})[name] = chunk.view(buffer.dtype).view(buffer.shape)
            offset += buffer.nbytes
        return values


def _replay_statistics(module: Any, sequence: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    """Chains running averages that each started from the module's current statistics."""
    initial = {name: getattr(module, name).cpu().double() for name in _STATISTICS_BUFFERS}
    merged = dict(initial)
    count = initial_count = int(module.num_batches_tracked)
    for values in sequence:
        call_count = int(values.get(_COUNT_BUFFER, initial_count)) - initial_count
        for name, start in initial.items():
            value = values.get(name, start).double()
            if module.momentum is None:  # A cumulative average.
                added = (initial_count + call_count) * value - initial_count * start
                merged[name] = (count * merged[name] + added) / max(count + call_count, 1)
            else:  # An exponential average. InstanceNorm does not count its calls, so assume one.
                decay = (1 - module.momentum) ** max(call_count, 1)
                merged[name] = value + decay * (merged[name] - start)
        count += call_count
    return merged | {_COUNT_BUFFER: torch.tensor(count)}
