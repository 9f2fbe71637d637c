"""Handles the protocol's events between the steps: configuration, state and generations.

A generation is one set of workers. Each failure or resize begins a new one.
"""

import ctypes
import dataclasses
import os
import struct
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch
from torch import nn
from torch.optim import Optimizer

from lockstep import _native
from lockstep._native import EventKind, Response
from lockstep.torch import definition
from lockstep.torch.gradients import GradientLayout
from lockstep.torch.loading import BatchFetcher, MapDataset
from lockstep.torch.protocol import CollectiveTag, Protocol, read_bytes
from lockstep.torch.serialization import deserialize, serialize
from lockstep.torch.state import Stateful, TrainingState

_FRESH_HINT = "to start over, use --fresh or another name"
_LENGTH = struct.Struct("<Q")


class BatchPlan(NamedTuple):
    """The sizes that may depend on the worker count with which the job was created."""

    global_batch_size: int
    micro_batch_size: int
    total_steps: int


@dataclasses.dataclass(kw_only=True)
class WorkerOptions:
    model: nn.Module
    optimizers: Sequence[Optimizer]
    others: list[Stateful]
    dataset: MapDataset
    fetcher: BatchFetcher
    hyperparameters: Mapping[str, Any]
    requires_fixed_micro_batches: bool
    has_batch_statistics: bool
    make_plan: Callable[[int], BatchPlan]
    on_generation: Callable[[], None]
    write_model: Callable[[Path], str | None]


class Worker:
    """Runs the protocol until it reaches an event that the script's loop must handle."""

    def __init__(self, settings: _native.LoopSettings, options: WorkerOptions) -> None:
        self.protocol = Protocol(settings)
        self.settings, self.event = settings, self.protocol.event
        self.options = options
        self.layout = GradientLayout(options.optimizers)
        self.state = TrainingState(options.model, options.optimizers, options.others)
        self.plan = BatchPlan(0, 0, 0)
        self.steps_done = 0
        self.generation_count = 0
        # Micro-batch results that are all-gathered, not all-reduced: buffer changes, counts and
        # some gradients. They are keyed by step, because under `async` two steps are in progress.
        self.step_records: dict[int, list[dict[str, Any]]] = {}
        # The value of steps_done at this worker's earliest request to stop.
        self.stop_request_step: int | None = None
        # run_on_rank_zero's actions, which this worker may run if rank 0 fails before a barrier.
        self._unconfirmed_actions: list[Callable[[], None]] = []
        self._has_run_actions = False
        self._definition: definition.Definition | None = None
        self._round_start_step: int | None = None
        self._flat_weights: torch.Tensor | None = None

    @property
    def allows_staleness(self) -> bool:
        return bool(self.event.is_local_sgd or self.event.is_async)

    def advance(self, response: Response = Response.DONE) -> None:
        while True:
            self.protocol.resume(response)
            response = Response.DONE
            match self.event.kind:
                case EventKind.CONFIGURE:
                    self._configure()
                case EventKind.BEGIN_GENERATION:
                    response = self._begin_generation()
                case EventKind.SAVE_STATE:
                    self._roll_back_unfinished_round()
                    self.protocol.set_response_data(self.serialize_state())
                case EventKind.LOAD_STATE:
                    self._load_state()
                case EventKind.SAVE_RANK_STATE:
                    self._save_rank_state()
                case EventKind.LOAD_RANK_STATE:
                    self._load_rank_state()
                case EventKind.FLATTEN_WEIGHTS:
                    self._flat_weights = self.layout.flatten_weights()
                    self.event.data = self._flat_weights.data_ptr()
                case EventKind.WRITE_MODEL:
                    file = Path(os.fsdecode(ctypes.string_at(self.event.data)))
                    config = self.options.write_model(file)
                    self.protocol.set_response_data(config.encode() if config else None)
                case _:
                    return

    def _configure(self) -> None:
        if self.settings.reproducible and not self.event.is_exact:
            self.protocol.reject("spec.sync: reproducible=True needs an exact all-reduce")
        if self.settings.allows_non_finite_gradient and not self.event.is_exact:
            self.protocol.reject("spec.sync: a GradScaler needs an exact all-reduce")
        if self.event.is_local_sgd and not self.layout.is_fp32_on_cpu:
            self.protocol.reject("localSgd and diloco need dense fp32 parameters on the CPU")
        tensors = self.layout.describe_tensors()
        self.settings.tensors = (ctypes.c_uint64 * len(tensors))(*tensors)
        self.settings.tensor_count = len(tensors) // 3
        self.settings.gradient_floats = self.layout.float_count
        self.state.progress.initial_worker_count = self.event.world_size
        self.plan = self.options.make_plan(self.event.world_size)
        self.update_settings()

    def update_settings(self) -> None:
        """Copies the plan and the progress to the settings that C++ reads."""
        settings, progress, options = self.settings, self.state.progress, self.options
        if options.requires_fixed_micro_batches or options.has_batch_statistics:
            progress.micro_batching = "fixed"
        elif self.allows_staleness:  # The result depends on the worker count anyway.
            progress.micro_batching = "flexible"
        settings.has_fixed_micro_batches = progress.micro_batching != "flexible"
        settings.global_batch_size, settings.micro_batch_size, settings.total_steps = self.plan
        if progress.stopped_total_steps is not None:
            settings.total_steps = self.steps_done
        step, loss, sample_count = progress.validation or (None, 0, 0)
        settings.validation_loss = loss
        settings.validation_sample_count = sample_count if step == self.steps_done else 0

    def _describe_sample_order(self) -> dict[str, Any]:
        return {
            "samples": self.settings.sample_count,
            "global_batch_size": self.plan.global_batch_size,
            "seed": self.settings.seed,
            "shuffle": self.settings.shuffle,
            "drop_last": self.settings.drop_last,
        }

    def _compute_data_signature(self) -> dict[str, Any]:
        return definition.compute_data_signature(self.options.dataset, self.options.fetcher)

    def _describe_training(self) -> definition.Definition:
        options = self.options
        hyperparameters = {
            **options.hyperparameters,
            "micro_batch_size": self.plan.micro_batch_size,
        }
        description = definition.describe_training(
            options.model, options.optimizers, options.others, hyperparameters
        )
        return description | {"total_steps": self.plan.total_steps}

    def serialize_state(self) -> bytes:
        if self._definition is None:
            self._definition = self._describe_training() | {"data": self._compute_data_signature()}
        try:
            return self.state.serialize(
                self._describe_sample_order() | {"definition": self._definition}
            )
        except TypeError as error:
            self.protocol.reject(str(error))

    def _load_state(self) -> None:
        saved = deserialize(read_bytes(self.event.data, self.event.size))
        header = saved[0]
        worker_count = header.get("progress", {}).get("initial_worker_count")
        if worker_count not in (None, self.state.progress.initial_worker_count):
            self.plan = self.options.make_plan(worker_count)
        for name, value in self._describe_sample_order().items():
            if header[name] != value:
                self._reject_rerun(
                    f"{name} is {value}, but the job has trained with {header[name]}"
                )
        self.steps_done = self.event.steps_done
        if self.steps_done > self.plan.total_steps:
            self.protocol.reject(
                f"the job has reached step {self.steps_done}, so it cannot end at step "
                f"{self.plan.total_steps}"
            )

        stored = header.get("definition")
        has_length_changed = stored is not None and stored["total_steps"] != self.plan.total_steps
        if stored is None:
            stored = self._describe_training() | {"data": self._compute_data_signature()}
        elif self._definition is None and self.event.is_from_checkpoint:
            # A peer's state is not checked, since a script may derive settings from WORLD_SIZE.
            stored = self._check_rerun(header, has_length_changed)
        self._definition = stored
        self.state.load(saved, has_length_changed)
        if self.state.progress.stopped_total_steps != self.plan.total_steps:
            self.state.progress.stopped_total_steps = None
        self._round_start_step = None
        self._clear_actions()
        self.update_settings()

    def _save_rank_state(self) -> None:
        """Responds with the length of the serialized state, that state, and padding."""
        state = self.state.get_rank_state(includes_optimizers=self.event.is_local_sgd)
        data = serialize([state, self.step_records])
        padding = bytes(-len(data) % 4)
        self.protocol.set_response_data(_LENGTH.pack(len(data)) + data + padding)

    def _load_rank_state(self) -> None:
        (length,) = _LENGTH.unpack(read_bytes(self.event.data, _LENGTH.size))
        state, self.step_records = deserialize(read_bytes(self.event.data + _LENGTH.size, length))
        self.state.load_rank_state(state)

    def _check_rerun(
        self, header: dict[str, Any], has_length_changed: bool
    ) -> definition.Definition:
        """Rejects a script that differs from the checkpoint's. Returns the current definition."""

        def is_ignored(key: str) -> bool:
            if key == "micro_batch_size":
                is_fixed = header["progress"]["micro_batching"] == "fixed"
                return not is_fixed or self.steps_done == 0
            return has_length_changed and any(name in key for name in definition.HORIZON_KEYS)

        stored, current = header["definition"], self._describe_training()
        if differences := definition.describe_differences(stored, current, is_ignored):
            self._reject_rerun(differences)
        if definition.has_data_changed(stored["data"], self._compute_data_signature):
            self._reject_rerun("the dataset has other samples than the job has trained with")
        return current | {"data": stored["data"]}

    def _reject_rerun(self, difference: str) -> NoReturn:
        self.protocol.reject(f"{difference}; {_FRESH_HINT}")

    def begin_step(self) -> None:
        if self.event.is_local_sgd and self.event.state_step == self.steps_done:
            self.state.begin_round()
            self._round_start_step = self.steps_done

    def _roll_back_unfinished_round(self) -> None:
        if self._round_start_step is None or self.event.state_step == self.steps_done:
            return
        self.state.roll_back_round()
        self.steps_done = self._round_start_step
        # The repeated steps call run_on_rank_zero and request_stop again.
        self._clear_actions()
        if (self.stop_request_step or 0) > self.steps_done:
            self.stop_request_step = None
        self.update_settings()

    def _begin_generation(self) -> Response:
        """Agrees on the decisions that a failure may have kept from some ranks."""
        self._roll_back_unfinished_round()
        self.generation_count += 1
        self.step_records.clear()
        os.environ["RANK"] = str(self.event.rank)
        os.environ["WORLD_SIZE"] = str(self.event.world_size)
        self.options.on_generation()

        progress = self.state.progress
        local = [
            self.stop_request_step is not None or progress.stopped_total_steps is not None,
            progress.micro_batching == "fixed",
            bool(self._unconfirmed_actions),
            self._has_run_actions,
        ]
        gathered = self.protocol.all_gather_bytes(bytes(local), CollectiveTag.BEGIN_GENERATION)
        if gathered is None:
            return Response.ABANDON_GENERATION
        should_stop, is_fixed, has_actions, has_run_actions = zip(*gathered, strict=True)
        if any(should_stop):
            progress.stopped_total_steps = self.plan.total_steps
        if any(is_fixed):
            progress.micro_batching = "fixed"
        are_actions_lost = any(has_actions) and not any(has_run_actions)
        if are_actions_lost and has_actions.index(True) == self.event.rank:
            for action in self._unconfirmed_actions:
                action()
            self._has_run_actions = True
        self.update_settings()
        is_confirmed = self._run_barrier(b"") is not None
        return Response.DONE if is_confirmed else Response.ABANDON_GENERATION

    def run_on_rank_zero(self, action: Callable[[], None]) -> None:
        if self.event.rank == 0:
            action()
            self._has_run_actions = True
        else:
            self._unconfirmed_actions.append(action)

    def _clear_actions(self) -> None:
        self._unconfirmed_actions.clear()
        self._has_run_actions = False

    def _run_barrier(self, vote: bytes) -> list[bytes] | None:
        votes = self.protocol.all_gather_bytes(vote, CollectiveTag.END_STEP, is_last=True)
        if votes is not None:
            self._clear_actions()
        return votes

    def end_step(self) -> None:
        """Waits until every rank has finished the script's part of the step, and moves on."""
        if self.event.ends_round:
            votes = self._run_barrier(b"" if self.stop_request_step is None else b"stop")
            if votes is not None and any(votes):
                self.state.progress.stopped_total_steps = self.plan.total_steps
        self.update_settings()
        self.advance()
