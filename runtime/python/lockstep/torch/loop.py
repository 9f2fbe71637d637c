"""The elastic training loop, for scripts that keep their own `for` loop."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim import Optimizer
from torch.utils.data import IterableDataset, default_collate

from lockstep import _native
from lockstep._native import EventKind, Response
from lockstep.torch import models
from lockstep.torch.buffers import BufferMerger
from lockstep.torch.loading import BatchFetcher, BatchRequest, MapDataset, PrefetchingLoader
from lockstep.torch.protocol import CollectiveTag
from lockstep.torch.rng import Stream, derive_seed, seed_generators
from lockstep.torch.state import Stateful
from lockstep.torch.step import Step, StepResources
from lockstep.torch.worker import BatchPlan, Worker, WorkerOptions

# The epoch number in the seeds of evaluation samples, so every evaluation sees the same data.
_EVALUATION_EPOCH = -1

_active_loop: "Loop | None" = None


def is_in_job() -> bool:
    return "LOCKSTEP_POD" in os.environ


def get_rank() -> int:
    """Returns this worker's current rank, which a resize may change, or 0 outside a job."""
    return int(os.environ.get("RANK", "0"))


def get_world_size() -> int:
    """Returns the current worker count, or 1 outside a job."""
    return int(os.environ.get("WORLD_SIZE", "1"))


def request_stop() -> None:
    """Ends the training after the current step, on all workers. Any one worker may call it."""
    if _active_loop is None:
        raise RuntimeError("lockstep: request_stop was called before training began")
    _active_loop.request_stop()


def run_on_rank_zero(action: Callable[[], None]) -> None:
    """Runs `action` on rank 0. Call it on every worker.

    After an update, another worker repeats `action` if rank 0 dies before the step ends.
    """
    if _active_loop is not None and _active_loop.is_after_update:
        _active_loop._worker.run_on_rank_zero(action)
    elif get_rank() == 0:
        action()


def is_successful_exit(error: BaseException | None) -> bool:
    return isinstance(error, SystemExit) and not error.code


def check_minimum(minimum: int, **values: int | None) -> None:
    for name, value in values.items():
        if value is not None and value < minimum:
            raise ValueError(f"lockstep: {name} must be >= {minimum}, got {value}")


class Loop:
    """Trains through failures and resizes, with the same result at any worker count.

        with Loop(model, optimizer, dataset, global_batch_size=64, epochs=1) as loop:
            for step in loop:
                for batch in step:
                    step.backward(compute_loss(model, batch))
                if step.reduce_gradients():
                    optimizer.step()

    docs/pytorch.md describes the arguments. A framework may override make_plan,
    get_sample_indices, on_generation and write_model.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        dataset: MapDataset,
        *,
        global_batch_size: int,
        epochs: int | None = None,
        steps: int | None = None,
        micro_batch_size: int | None = None,
        fixed_micro_batches: bool = False,
        collate: Callable[[list[Any]], Any] = default_collate,
        num_workers: int = 0,
        state: Sequence[Stateful] = (),
        grad_scaler: GradScaler | None = None,
        hyperparameters: Mapping[str, Any] | None = None,
        seed: int = 0,
        shuffle: bool = True,
        drop_last: bool = False,
        reproducible: bool = False,
        log_every: int = 10,
    ) -> None:
        if isinstance(dataset, IterableDataset):
            raise TypeError("lockstep: IterableDataset is not supported; use a map-style dataset")
        if (epochs is None) == (steps is None):
            raise ValueError(f"lockstep: set one of epochs and steps, got {epochs=} and {steps=}")
        check_minimum(1, global_batch_size=global_batch_size, epochs=epochs, steps=steps)
        check_minimum(1, micro_batch_size=micro_batch_size, log_every=log_every)
        check_minimum(1, **{"len(dataset)": len(dataset)})
        check_minimum(0, num_workers=num_workers)
        if reproducible and micro_batch_size is None:
            raise ValueError("lockstep: reproducible=True needs a micro_batch_size")
        if grad_scaler is not None and not grad_scaler.is_enabled():
            grad_scaler = None
        if reproducible and grad_scaler is not None:
            raise ValueError("lockstep: reproducible=True cannot be used with a grad_scaler")

        self._model, self._collate, self._num_workers = model, collate, num_workers
        self._global_batch_size, self._micro_batch_size = global_batch_size, micro_batch_size
        self._epochs, self._steps = epochs, steps
        self._settings = _native.LoopSettings(
            sample_count=len(dataset),
            seed=seed,
            log_every=log_every,
            shuffle=shuffle,
            drop_last=drop_last,
            reproducible=reproducible,
            allows_non_finite_gradient=grad_scaler is not None,
        )
        self._fetcher = BatchFetcher(dataset, collate, self._settings.seed)
        self._loader: PrefetchingLoader | None = None
        models.enable_training_mode(model)
        batch_norms = [x for x in model.modules() if isinstance(x, _BatchNorm) and x.training]
        self._rejects_single_sample = any(isinstance(x, nn.BatchNorm1d) for x in batch_norms)
        options = WorkerOptions(
            model=model,
            optimizers=list(optimizer) if isinstance(optimizer, Sequence) else [optimizer],
            others=[*state, *([grad_scaler] if grad_scaler else [])],
            dataset=dataset,
            fetcher=self._fetcher,
            hyperparameters=hyperparameters or {},
            requires_fixed_micro_batches=reproducible or fixed_micro_batches,
            has_batch_statistics=bool(batch_norms),
            make_plan=self._make_checked_plan,
            on_generation=self._begin_generation,
            write_model=self.write_model,
        )
        self._worker = Worker(self._settings, options)
        self._resources = StepResources(
            worker=self._worker,
            load_batch=self._load_batch,
            get_batch_size=self.get_batch_size,
            buffers=BufferMerger(model),
            grad_scaler=grad_scaler,
        )
        self._step: Step | None = None
        self._has_checked_state = False
        self._is_new_generation = False

    @property
    def steps_done(self) -> int:
        return self._worker.steps_done

    @property
    def total_steps(self) -> int:
        return self._worker.plan.total_steps

    @property
    def steps_per_epoch(self) -> int:
        return self._count_steps_per_epoch(self._worker.plan.global_batch_size)

    @property
    def extra_state(self) -> dict[str, Any]:
        """A dict that is saved and restored with the model. All workers must change it alike."""
        return self._worker.state.progress.extra_state

    @property
    def is_local_sgd(self) -> bool:
        return bool(self._worker.event.is_local_sgd)

    @property
    def allows_staleness(self) -> bool:
        return self._worker.allows_staleness

    @property
    def is_after_update(self) -> bool:
        """Whether the script is between a successful reduce_gradients and the next step."""
        return self._step is not None and self._step.is_reduced

    def _count_steps_per_epoch(self, batch_size: int) -> int:
        count: int = self._settings.sample_count
        return count // batch_size if self._settings.drop_last else -(-count // batch_size)

    def get_batch_size(self, steps_done: int) -> int:
        """Returns the size of the global batch that follows `steps_done` steps."""
        size = self._worker.plan.global_batch_size
        return min(
            size, int(self._settings.sample_count) - steps_done % self.steps_per_epoch * size
        )

    def make_plan(self, initial_worker_count: int) -> BatchPlan:
        """Called at the start, and again if the loaded state has another `initial_worker_count`."""
        size = self._global_batch_size
        return BatchPlan(
            global_batch_size=size,
            micro_batch_size=self._micro_batch_size or -(-size // initial_worker_count),
            total_steps=self._steps or (self._epochs or 0) * self._count_steps_per_epoch(size),
        )

    def get_sample_indices(self, steps_done: int, begin: int, end: int) -> list[int]:
        """Returns the dataset indices at the positions [begin, end) of a global batch."""
        return self._worker.protocol.get_sample_indices(steps_done, begin, end)

    def on_generation(self) -> None:
        """Called for each new set of workers (a generation), once this worker has the state."""

    def write_model(self, file: Path) -> str | None:
        """Writes model.safetensors to `file`. Returns the text of config.json, if there is one."""
        return models.write_model(self._model, file)

    def _make_checked_plan(self, initial_worker_count: int) -> BatchPlan:
        plan = self.make_plan(initial_worker_count)
        if self._count_steps_per_epoch(plan.global_batch_size) == 0:
            raise ValueError(
                f"lockstep: len(dataset)={self._settings.sample_count} is less than "
                f"global_batch_size={plan.global_batch_size} with drop_last=True"
            )
        return plan

    def _begin_generation(self) -> None:
        self._is_new_generation = True
        self.on_generation()

    def _make_request(self, steps_done: int, begin: int, end: int) -> BatchRequest:
        size, micro_batch_size = self.get_batch_size(steps_done), self._settings.micro_batch_size
        if self._rejects_single_sample and size > 1 and size % micro_batch_size == 1:
            # BatchNorm1d cannot train on one sample, so it joins the previous micro-batch.
            begin, end = (size if x == size - 1 else x for x in (begin, end))
        indices = self.get_sample_indices(steps_done, begin, end)
        return BatchRequest(steps_done, begin, steps_done // self.steps_per_epoch, indices)

    def _iterate_requests(self, first: BatchRequest) -> Iterator[BatchRequest]:
        for steps_done in range(first.steps_done, self.total_steps):
            for begin, end in self._worker.protocol.get_micro_batches(steps_done):
                request = self._make_request(steps_done, begin, end)
                if request.indices and (steps_done > first.steps_done or begin >= first.begin):
                    yield request

    def _load_batch(self) -> tuple[Any, int, bool]:
        event = self._worker.event
        request = self._make_request(event.steps_done, event.begin, event.end)
        if not request.indices:
            return None, 0, False
        if self._loader is None:
            batch, uses_rng = self._fetcher[request]
        else:
            batch, uses_rng = self._loader.load(request, lambda: self._iterate_requests(request))
        return batch, len(request.indices), uses_rng

    def __enter__(self) -> Self:
        """Joins the job, and loads its current state into the model and the other objects."""
        global _active_loop  # noqa: PLW0603
        if not is_in_job():
            raise ValueError("lockstep: the loop runs as a job's command: lockstep run JOB.yaml")
        if _active_loop is not None:
            raise ValueError("lockstep: a job can run only one training loop")
        _active_loop = self
        if self._settings.reproducible:
            torch.set_num_threads(1)
        parameters = self._worker.layout.parameters
        if (scaler := self._resources.grad_scaler) is not None:
            # This initializes the scaler, which an idle worker would never do.
            scaler.scale(torch.ones((), device=parameters[0].device))
        if self._num_workers > 0:
            pin_memory = any(parameter.is_cuda for parameter in parameters)
            self._loader = PrefetchingLoader(self._fetcher, self._num_workers, pin_memory)
        try:
            self._worker.advance()
            self._exit_if_scaled_down()
        except BaseException:
            self._close()
            raise
        return self

    def __iter__(self) -> Iterator[Step]:
        """Yields steps until training ends. Exits the process if this worker is scaled down."""
        if _active_loop is not self:
            raise RuntimeError("lockstep: iterate over a Loop inside `with Loop(...) as loop`")
        worker = self._worker
        while worker.protocol.is_running:
            worker.begin_step()
            self._step = step = Step(self._resources)
            yield step
            if step.is_reduced:
                self._end_step()
            elif not step.is_interrupted:
                raise RuntimeError(f"lockstep: step {step.number} ended without reduce_gradients")
        self._exit_if_scaled_down()

    def _end_step(self) -> None:
        self._step = None
        if not self._has_checked_state and get_rank() == 0:
            # Fail now, not at the first checkpoint, if the state cannot be serialized. An
            # optimizer creates its state in the first update, so this cannot be checked earlier.
            self._worker.serialize_state()
        self._has_checked_state = True
        if self._is_new_generation and get_rank() == 0:
            self._report_idle_workers()
        self._is_new_generation = False
        self._worker.end_step()

    def _report_idle_workers(self) -> None:
        batch_size, micro_batch_size, _ = self._worker.plan
        idle_count = get_world_size() - -(-batch_size // micro_batch_size)
        if idle_count > 0 and self._worker.state.progress.micro_batching == "fixed":
            print(
                f"lockstep: {idle_count} of {get_world_size()} workers are idle, because the "
                f"global batch of {batch_size} has fixed micro-batches of {micro_batch_size}"
            )

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        """After `break` or `sys.exit(0)`, stops the training and saves the final model."""
        try:
            if self._worker.protocol.is_running and (error is None or is_successful_exit(error)):
                self._stop_now()
        finally:
            self._close()

    def _stop_now(self) -> None:
        worker = self._worker
        worker.stop_request_step = 0
        if self.is_after_update:
            self._end_step()
        elif worker.event.kind == EventKind.BACKWARD:
            self._resources.buffers.collect_changes()
        # Force a new rendezvous, after which all workers agree on the stop request.
        while worker.protocol.is_running:
            worker.advance(Response.ABANDON_GENERATION)
        self._exit_if_scaled_down()

    def _exit_if_scaled_down(self) -> None:
        if not self._worker.protocol.is_running and self._worker.event.rank < 0:
            raise SystemExit

    def _close(self) -> None:
        self._step = None
        self._worker.protocol.cancel()
        self._worker.layout.clear_gradients()  # They are views of memory that has been freed.
        if self._loader is not None:
            self._loader.close()

    def request_stop(self) -> None:
        if self._worker.stop_request_step is None:
            self._worker.stop_request_step = self.steps_done

    def is_last_step(self) -> bool:
        """Returns whether training ends with this update. Call it on every worker."""
        worker = self._worker
        if self.steps_done == self.total_steps:
            return True
        if not self.is_after_update or not worker.event.ends_round:
            return False
        vote = b"" if worker.stop_request_step is None else b"stop"
        return any(worker.protocol.all_gather_bytes(vote, CollectiveTag.STOP_VOTE) or [vote])

    def all_gather(self, value: Any) -> list[Any] | None:
        """Returns each worker's `value`, or None after a failure. Call it after an update."""
        if not self.is_after_update:
            raise RuntimeError("lockstep: call all_gather after reduce_gradients has returned True")
        return self._worker.protocol.all_gather(value, CollectiveTag.USER)

    def map(self, function: Callable[[int], Any], count: int) -> list[Any]:
        """Returns `function(i)` for each i in range(count). Call it on every worker.

        After an update, the workers divide the calls. At any other time, or if a peer fails, each
        worker makes the remaining calls itself.
        """
        results: dict[int, Any] = {}

        def compute_missing(indices: range) -> None:
            for index in indices:
                if index not in results:
                    seed_generators(derive_seed(self._settings.seed, Stream.MAP, index))
                    results[index] = function(index)

        if self.is_after_update:
            event = self._worker.event
            compute_missing(range(event.rank, count, event.world_size))
            for remote in self._worker.protocol.all_gather(results, CollectiveTag.MAP) or []:
                results.update(remote)
        compute_missing(range(count))
        seed_generators(derive_seed(self._settings.seed, Stream.UPDATE, self.steps_done, 1))
        return [results[index] for index in range(count)]

    def evaluate(
        self,
        dataset: MapDataset,
        loss: Callable[[Any, Any], Tensor],
        weight: Callable[[Any], float | Tensor] | None = None,
    ) -> float:
        """Returns the mean of `loss(model, batch)` over `dataset`. Call it on every worker."""
        check_minimum(1, **{"len(eval_dataset)": len(dataset)})
        fetcher = BatchFetcher(dataset, self._collate, self._settings.seed)
        size: int = self._settings.micro_batch_size

        def evaluate_batch(index: int) -> tuple[float, float]:
            indices = list(range(index * size, min((index + 1) * size, len(dataset))))
            batch, _ = fetcher[BatchRequest(_EVALUATION_EPOCH, index, _EVALUATION_EPOCH, indices)]
            count = float(weight(batch)) if weight else len(indices)
            return (loss(self._model, batch).item() * count if count else 0), count

        with models.evaluation_mode(self._model):
            sums = self.map(evaluate_batch, -(-len(dataset) // size))
        total_weight = sum(count for _, count in sums)
        mean: float = sum(total for total, _ in sums) / total_weight if total_weight else 0
        if self.is_after_update:
            self._worker.state.progress.validation = (self.steps_done, mean, len(dataset))
        return mean
