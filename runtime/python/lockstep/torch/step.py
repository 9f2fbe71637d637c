"""One training step: this rank's micro-batches, and the reduction of their gradients."""

import collections
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from lockstep._native import EventKind, Response
from lockstep.torch.buffers import BufferMerger
from lockstep.torch.gradients import Trailer
from lockstep.torch.protocol import CollectiveTag
from lockstep.torch.rng import Stream, derive_seed, get_generator_states, seed_generators
from lockstep.torch.worker import Worker


@dataclasses.dataclass(kw_only=True)
class StepResources:
    """The objects that all steps of a loop share."""

    worker: Worker
    # Returns the current LOAD_BATCH event's batch, its sample count, and whether it is random.
    load_batch: Callable[[], tuple[Any, int, bool]]
    get_batch_size: Callable[[int], int]
    buffers: BufferMerger
    grad_scaler: GradScaler | None


class Step:
    """Iterate over it for this rank's micro-batches, and then call reduce_gradients."""

    def __init__(self, resources: StepResources) -> None:
        self._resources, self._worker = resources, resources.worker
        self._event = self._worker.event
        self._generation = self._worker.generation_count
        self.number: int = self._worker.steps_done + 1
        """Counts from 1. A step that a failure interrupts is yielded again."""
        self.loss = math.nan
        """The mean loss of the global batch, after reduce_gradients."""
        self.counts: dict[str, float] = collections.defaultdict(float)
        """The sums of `add_count` over the global batch, after reduce_gradients."""
        self.is_reduced = False
        self._local_counts: dict[str, float] = {}
        self._sample_count = 0
        self._has_begun = False
        self._result: tuple[float, float | None, float] | None = None

    @property
    def is_interrupted(self) -> bool:
        is_same_generation = self._generation == self._worker.generation_count
        return not is_same_generation or self._event.kind == EventKind.EXIT

    def __iter__(self) -> Iterator[Any]:
        worker, event = self._worker, self._event
        while not self.is_interrupted and event.kind == EventKind.LOAD_BATCH:
            batch, self._sample_count, is_batch_random = self._resources.load_batch()
            worker.advance()
            if self.is_interrupted:
                return
            self._result, self._local_counts = None, {}
            generator_states = self._begin_micro_batch()
            if self._sample_count > 0:
                yield batch
            uses_rng = generator_states is not None and generator_states != get_generator_states()
            self._end_micro_batch(is_batch_random or uses_rng)
            worker.advance()

    def _begin_micro_batch(self) -> list[Any] | None:
        """Returns the generators' states if their use in this micro-batch must be detected."""
        worker, event = self._worker, self._event
        worker.layout.clear_gradients()
        if not self._has_begun and not worker.allows_staleness:
            self._resources.buffers.begin_step()
        self._has_begun = True
        mode = worker.state.progress.micro_batching
        # In "flexible" mode, synchronous SGD needs no seed: a step that uses random numbers is
        # repeated in "fixed" mode (see Progress.micro_batching).
        if mode != "flexible" or worker.allows_staleness:
            seed = worker.settings.seed
            seed_generators(derive_seed(seed, Stream.FORWARD, event.steps_done, event.begin))
        return None if mode == "fixed" or worker.allows_staleness else get_generator_states()

    def _get_sample_scale(self) -> float:
        if self._event.is_exact:  # The event's scale is rounded to fp32.
            return 1 / self._resources.get_batch_size(self._event.steps_done)
        return float(self._event.scale)

    def backward(self, loss: Tensor, weight: float | Tensor | None = None) -> None:
        """Runs backward on the micro-batch's mean `loss`. Call it once for each micro-batch.

        `weight` is the denominator of that mean, such as a token count. The default is the sample
        count.
        """
        # The weight is applied later, in fp32, because it could overflow an fp16 gradient.
        root_gradient = self._sample_count * self._get_sample_scale()
        self._record_loss(loss, weight, root_gradient)
        if weight is None or float(weight) != 0:
            scaler = self._resources.grad_scaler
            scaled_loss = scaler.scale(loss) if scaler else loss
            scaled_loss.backward(torch.full_like(scaled_loss, root_gradient))

    def record_backward(self, loss: Tensor, weight: float | Tensor | None = None) -> None:
        """Replaces `backward` in a framework that has already called `loss.backward()`."""
        self._record_loss(loss, weight, 1)

    def add_count(self, name: str, value: float) -> None:
        """Adds a statistic of the current micro-batch, such as its token count, to `counts`."""
        if self._worker.event.is_local_sgd:
            raise RuntimeError("lockstep: add_count is not supported with localSgd or diloco")
        self._local_counts[name] = self._local_counts.get(name, 0) + float(value)

    def _record_loss(
        self, loss: Tensor, weight: float | Tensor | None, root_gradient: float
    ) -> None:
        if self._event.kind != EventKind.BACKWARD or self._result is not None:
            raise RuntimeError("lockstep: call step.backward once for each micro-batch")
        weight = None if weight is None else float(weight)
        if weight is not None and not 0 <= weight < math.inf:
            raise ValueError(f"lockstep: weight must be finite and >= 0, got {weight}")
        # With weight 0, `loss` is a mean over no values, which is NaN, so record 0.
        self._result = 0 if weight == 0 else loss.item(), weight, root_gradient

    def _end_micro_batch(self, uses_rng: bool) -> None:
        worker, event, layout = self._worker, self._event, self._worker.layout
        loss, custom_weight, root_gradient = self._result or (0, 0, 1)
        weight = self._sample_count if custom_weight is None else custom_weight
        if weight == 0:
            layout.clear_gradients()
        scaled_weight = weight * self._get_sample_scale()
        factor = scaled_weight / root_gradient

        changes = None if worker.allows_staleness else self._resources.buffers.collect_changes()
        has_record = changes is not None or bool(layout.gathered_parameters or self._local_counts)
        if has_record:
            self._add_record(
                {
                    "buffers": changes,
                    "gradients": layout.collect_gathered_gradients(factor),
                    "weight": scaled_weight,
                    "counts": self._local_counts,
                }
            )
        trailer = Trailer(
            loss_weight=scaled_weight,
            weighted_loss=loss * scaled_weight,
            has_custom_weight=custom_weight is not None and self._sample_count > 0,
            depends_on_boundaries=uses_rng or changes is not None,
            has_step_record=has_record,
        )
        layout.write_gradients(event.data, factor, trailer, event.accumulates)
        event.loss, event.loss_weight = loss, weight

    def _add_record(self, record: dict[str, Any]) -> None:
        records = self._worker.step_records.setdefault(self._event.steps_done, [])
        # A reproducible sum must not depend on which micro-batches share a rank.
        if records and not self._worker.settings.reproducible:
            total = records[0]["gradients"]
            for index, gradient in record["gradients"].items():
                total[index] = total[index] + gradient if index in total else gradient
            record["gradients"] = {}
        records.append(record)

    def reduce_gradients(self) -> bool:
        """Sets each parameter's `grad` to the gradient of the global batch, and returns True.

        Returns False if the set of workers has changed. The state is then as before the step, so
        skip the update: the loop yields the step again.
        """
        worker, event = self._worker, self._event
        if self.is_interrupted:
            return False
        if event.kind != EventKind.UPDATE or self.is_reduced:
            raise RuntimeError(
                "lockstep: call step.reduce_gradients once, after the step's last micro-batch"
            )
        worker.layout.check_parameters_unchanged()
        if event.data is None:
            worker.layout.clear_gradients()
        elif not self._apply_reduction(worker.layout.read_trailer(event.data)):
            worker.advance(Response.ABANDON_GENERATION)
            return False
        self.is_reduced = True
        worker.steps_done = self.number
        seed_generators(derive_seed(worker.settings.seed, Stream.UPDATE, self.number))
        return True

    def _apply_reduction(self, trailer: Trailer) -> bool:
        worker, layout, progress = self._worker, self._worker.layout, self._worker.state.progress
        if trailer.depends_on_boundaries and not worker.allows_staleness:
            was_flexible = progress.micro_batching == "flexible"
            progress.micro_batching = "fixed"
            if was_flexible:
                return False
        records = self._worker.step_records.pop(self._event.steps_done, [])
        if trailer.has_step_record:
            gathered = worker.protocol.all_gather(records, CollectiveTag.STEP_RECORDS)
            if gathered is None:
                return False
            records = [record for rank_records in gathered for record in rank_records]

        # No failure can interrupt the step from here on.
        if progress.micro_batching == "probing":
            progress.micro_batching = "flexible"
        is_weighted = trailer.has_custom_weight and trailer.loss_weight != 0
        layout.assign_gradients(self._event.data, trailer.loss_weight if is_weighted else 1)
        if layout.gathered_parameters:
            divisor = sum(record["weight"] for record in records) if is_weighted else 1
            terms = [record["gradients"] for record in records]
            is_finite = layout.assign_gathered_gradients(terms, divisor)
            if not is_finite and self._resources.grad_scaler is None:
                worker.protocol.reject(f"a gradient is not finite at step {self.number}")
        if changes := [record["buffers"] for record in records if record["buffers"]]:
            self._resources.buffers.apply_changes(changes)
        for record in records:
            for name, value in record["counts"].items():
                self.counts[name] += value
        self.loss = trailer.weighted_loss / trailer.loss_weight if trailer.loss_weight else 0
        return True
