"""Moves gradients between the parameters and the flat fp32 buffer that C++ all-reduces."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer, SparseAdam

_ALIGNMENT_FLOATS = 16
_FLAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# C++ allocates new buffers whenever the set of workers changes, so the cache of views is bounded.
_MAX_CACHED_BUFFERS = 8


class Trailer(NamedTuple):
    """Values that follow the gradients in the buffer, and are summed over all micro-batches."""

    loss_weight: float = 0
    weighted_loss: float = 0
    # Each field below is 0 or 1 for one micro-batch, so its sum is a count of micro-batches.
    has_custom_weight: float = 0
    depends_on_boundaries: float = 0  # It used random numbers or changed a module's buffer.
    has_step_record: float = 0  # It added to Worker.step_records, which must be all-gathered.


class _BufferViews(NamedTuple):
    flat: Tensor
    by_parameter: list[Tensor]
    floats: Any  # The same memory as a ctypes array, which is faster for scalars.


def _align(count: int) -> int:
    return -(-count // _ALIGNMENT_FLOATS) * _ALIGNMENT_FLOATS


def list_trained_parameters(optimizers: Sequence[Optimizer]) -> list[nn.Parameter]:
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    return list({id(p): p for group in groups for p in group["params"] if p.requires_grad}.values())


class GradientLayout:
    """Assigns each trained parameter a range of the flat buffer.

    After the ranges come a Trailer and, for each range, a count of the micro-batches that used its
    parameter. The buffer cannot hold fp64, complex or SparseAdam's gradients, so those of
    `gathered_parameters` are all-gathered instead.
    """

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = optimizers
        self.parameters = list_trained_parameters(optimizers)
        self._parameter_ids = set(map(id, self.parameters))
        sparse_optimizers = [x for x in optimizers if isinstance(x, SparseAdam)]
        self._sparse_ids = set(map(id, list_trained_parameters(sparse_optimizers)))
        self._flat_parameters: list[nn.Parameter] = []
        self.gathered_parameters: list[nn.Parameter] = []
        self._ranges: list[slice] = []
        offset = 0
        for parameter in self.parameters:
            if parameter.dtype not in _FLAT_DTYPES or id(parameter) in self._sparse_ids:
                self.gathered_parameters.append(parameter)
                continue
            self._flat_parameters.append(parameter)
            self._ranges.append(slice(offset, offset + parameter.numel()))
            offset += _align(parameter.numel())
        self._trailer_offset = offset
        self._trailer_end = offset + len(Trailer._fields) + len(self._ranges)
        self.float_count = _align(self._trailer_end)
        self.is_fp32_on_cpu = not self.gathered_parameters and all(
            parameter.is_cpu and parameter.dtype == torch.float32 for parameter in self.parameters
        )
        self._views_by_address: dict[int, _BufferViews] = {}

    def describe_tensors(self) -> list[int]:
        """Returns the begin offset, the end offset and the row count of each non-empty tensor."""
        return [
            number
            for parameter, span in zip(self._flat_parameters, self._ranges, strict=True)
            if span.stop > span.start
            for number in (span.start, span.stop, len(parameter) if parameter.dim() > 1 else 1)
        ]

    def _split(self, flat: Tensor) -> list[Tensor]:
        pairs = zip(self._flat_parameters, self._ranges, strict=True)
        return [flat[span].view(parameter.shape) for parameter, span in pairs]

    def _get_views(self, address: int) -> _BufferViews:
        if address not in self._views_by_address:
            if len(self._views_by_address) >= _MAX_CACHED_BUFFERS:
                self._views_by_address.clear()
            floats = (ctypes.c_float * self.float_count).from_address(address)
            flat = torch.frombuffer(floats, dtype=torch.float32)
            self._views_by_address[address] = _BufferViews(flat, self._split(flat), floats)
        return self._views_by_address[address]

    def flatten_weights(self) -> Tensor:
        """Makes the parameters views of one buffer with this layout, and returns that buffer."""
        weights = torch.zeros(self.float_count, dtype=torch.float32, device="cpu")
        for parameter, view in zip(self._flat_parameters, self._split(weights), strict=True):
            parameter.data = view.copy_(parameter.data)
        return weights

    def check_parameters_unchanged(self) -> None:
        if not self._parameter_ids.issuperset(map(id, list_trained_parameters(self._optimizers))):
            raise ValueError("lockstep: a parameter was unfrozen or added after training began")

    def clear_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def write_gradients(
        self, address: int, factor: float, trailer: Trailer, accumulates: bool
    ) -> None:
        """Writes or adds `trailer`, and `factor` times the gradients, to the buffer."""
        _, views, floats = self._get_views(address)
        values = list(trailer)
        for parameter, view in zip(self._flat_parameters, views, strict=True):
            values.append(float((gradient := parameter.grad) is not None))
            if gradient is None:
                if not accumulates:
                    view.zero_()
            elif accumulates:
                view.add_(gradient.to_dense().cpu(), alpha=factor)
            else:
                view.copy_(gradient.to_dense())
                if factor != 1:
                    view.mul_(factor)
        span = slice(self._trailer_offset, self._trailer_end)
        if accumulates:
            values = [new + old for new, old in zip(values, floats[span], strict=True)]
        floats[span] = values

    def read_trailer(self, address: int) -> Trailer:
        begin = self._trailer_offset
        return Trailer(*self._get_views(address).floats[begin : begin + len(Trailer._fields)])

    def assign_gradients(self, address: int, divisor: float) -> None:
        """Sets each parameter's gradient to its part of the buffer, divided by `divisor`."""
        flat, views, floats = self._get_views(address)
        use_counts = floats[self._trailer_offset + len(Trailer._fields) : self._trailer_end]
        if divisor != 1:
            flat.div_(divisor)
        for parameter, view, count in zip(self._flat_parameters, views, use_counts, strict=True):
            gradient = view if self.is_fp32_on_cpu else view.to(parameter)
            if not parameter.is_contiguous():  # A fused optimizer needs equal strides.
                gradient = torch.empty_like(parameter).copy_(gradient)
            parameter.grad = gradient if count else None

    def collect_gathered_gradients(self, factor: float) -> dict[int, Tensor]:
        """Returns `factor` times the gradients of `gathered_parameters`, by index."""
        return {
            index: (p.grad if id(p) in self._sparse_ids else p.grad.to_dense()).cpu() * factor
            for index, p in enumerate(self.gathered_parameters)
            if p.grad is not None
        }

    def assign_gathered_gradients(self, terms: list[dict[int, Tensor]], divisor: float) -> bool:
        """Sums `terms` in order. Returns whether the results are finite."""
        is_finite = True
        for index, parameter in enumerate(self.gathered_parameters):
            if gradients := [term[index] for term in terms if index in term]:
                total = functools.reduce(torch.add, gradients) / divisor
                if total.is_sparse:
                    total = total.coalesce()
                    parameter.grad = total.to(parameter.device)
                else:
                    parameter.grad = torch.empty_like(parameter).copy_(total)
                is_finite &= bool((total.values() if total.is_sparse else total).isfinite().all())
        return is_finite
