"""The elastic training loop with a Trainer's batch sizes, sample order and state."""

import dataclasses
import functools
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers.trainer_callback import ExportableState

from lockstep.torch import Loop
from lockstep.torch.rng import Stream, derive_seed, seed_generators
from lockstep.torch.worker import BatchPlan
from lockstep.transformers.arguments import get_hyperparameters

# The fields of TrainerState that follow from the arguments or the rank, and are not transferred.
_LOCAL_STATE_FIELDS = {
    *("max_steps", "num_train_epochs", "logging_steps", "eval_steps", "save_steps"),
    *("is_local_process_zero", "is_world_process_zero"),
}
_LOSS_ATTRIBUTES = ("_total_loss_scalar", "_globalstep_last_logged", "current_flos")


class _TrainerProgress:
    """The state of a Trainer, of its callbacks, and of a scheduler that it has created."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def _get_stateful_callbacks(self) -> dict[str, Any]:
        callbacks = self._trainer.callback_handler.callbacks
        stateful = (callback for callback in callbacks if isinstance(callback, ExportableState))
        return {f"{index}.{type(x).__name__}": x for index, x in enumerate(stateful)}

    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        fields = dataclasses.asdict(trainer.state)
        callbacks = self._get_stateful_callbacks()
        return {
            "state": {k: v for k, v in fields.items() if k not in _LOCAL_STATE_FIELDS},
            "callbacks": {name: x.state()["attributes"] for name, x in callbacks.items()},
            "attributes": {name: getattr(trainer, name) for name in _LOSS_ATTRIBUTES},
            "loss": trainer._tr_loss,
            "scheduler": trainer._created_lr_scheduler and trainer.lr_scheduler.state_dict(),
        }

    def load_state_dict(self, saved: dict[str, Any], /) -> None:
        trainer = self._trainer
        # TrainerState.stateful_callbacks needs a key for each callback, including a new one.
        stateful_callbacks = trainer.state.stateful_callbacks
        vars(trainer.state).update(saved["state"], stateful_callbacks=stateful_callbacks)
        for name, callback in self._get_stateful_callbacks().items():
            for attribute, value in saved["callbacks"].get(name, {}).items():
                setattr(callback, attribute, value)
        vars(trainer).update(saved["attributes"])
        trainer._tr_loss.copy_(saved["loss"])
        if saved["scheduler"]:
            trainer.lr_scheduler.load_state_dict(saved["scheduler"])


class TrainerLoop(Loop):
    def __init__(self, trainer: Any, dataloader: Any) -> None:
        self._trainer, self._dataloader = trainer, dataloader
        args = trainer.args
        custom_schedulers = [] if trainer._created_lr_scheduler else [trainer.lr_scheduler]
        super().__init__(
            trainer.model,
            trainer.optimizer,
            dataloader.dataset,
            # Placeholders: make_plan computes the batch size and the step count.
            global_batch_size=1,
            steps=1,
            # Trainer's loss may be any function of a batch, so a batch is never split.
            fixed_micro_batches=True,
            collate=dataloader.collate_fn,
            num_workers=args.dataloader_num_workers,
            state=[_TrainerProgress(trainer), *custom_schedulers],
            grad_scaler=trainer.accelerator.scaler,
            hyperparameters=get_hyperparameters(args),
            seed=args.seed,
            log_every=1,
        )
        # Cache two epochs, because prefetching may be one epoch ahead.
        self._get_epoch_order = functools.lru_cache(2)(self._compute_epoch_order)
        self._settings.sample_count = len(self._get_epoch_order(0))

    def _compute_epoch_order(self, epoch: int) -> Any:
        """Returns the dataset indices in the order of the Trainer's own sampler."""
        if hasattr(self._dataloader, "set_epoch"):
            self._dataloader.set_epoch(epoch)
        seed_generators(derive_seed(self._settings.seed, Stream.SAMPLE, epoch))
        batches = list(self._dataloader.batch_sampler or ())
        size = self._trainer._train_batch_size
        if not batches or any(len(batch) != size for batch in batches[:-1]):
            raise ValueError(
                "lockstep: the training DataLoader must yield batches of "
                f"per_device_train_batch_size={size} samples, and at least one"
            )
        return np.concatenate(batches)

    def get_sample_indices(self, steps_done: int, begin: int, end: int) -> list[int]:
        epoch, step_in_epoch = divmod(steps_done, self.steps_per_epoch)
        offset = step_in_epoch * self._worker.plan.global_batch_size
        return list(self._get_epoch_order(epoch)[offset + begin : offset + end].tolist())

    def count_epochs_done(self) -> float:
        """Returns TrainerState.epoch, whose fraction counts per-device batches."""
        plan = self._worker.plan
        epoch, step_in_epoch = divmod(self.steps_done, self.steps_per_epoch)
        batches_done = step_in_epoch * plan.global_batch_size // plan.micro_batch_size
        batch_count: int = math.ceil(self._settings.sample_count / plan.micro_batch_size)
        return epoch + batches_done / batch_count

    def make_plan(self, initial_worker_count: int) -> BatchPlan:
        trainer, args = self._trainer, self._trainer.args
        if self.allows_staleness:
            raise ValueError("lockstep: Trainer does not support async, localSgd or diloco")
        micro_batch_size = trainer._train_batch_size
        batch_size = micro_batch_size * args.gradient_accumulation_steps * initial_worker_count
        steps_per_epoch = self._count_steps_per_epoch(batch_size)
        total_steps = args.max_steps
        if total_steps <= 0:
            total_steps = math.ceil(args.num_train_epochs * steps_per_epoch)

        trainer.state.max_steps = total_steps
        trainer.state.num_train_epochs = math.ceil(total_steps / steps_per_epoch)
        trainer.state.compute_steps(args, total_steps)
        if trainer._created_lr_scheduler:
            trainer.lr_scheduler = None
            trainer.create_scheduler(num_training_steps=total_steps)
            trainer.callback_handler.lr_scheduler = trainer.lr_scheduler
        return BatchPlan(batch_size, micro_batch_size, total_steps)

    def on_generation(self) -> None:
        self._trainer._update_rank()

    def write_model(self, file: Path) -> str | None:
        trainer = self._trainer
        best_checkpoint = trainer.state.best_model_checkpoint
        if not trainer.args.load_best_model_at_end or best_checkpoint is None:
            return super().write_model(file)
        if not Path(best_checkpoint).exists():
            raise FileNotFoundError(
                f"lockstep: the best checkpoint, {best_checkpoint}, is not on this worker's file "
                "system; put output_dir under LOCKSTEP_OUTPUT_DIR or on a shared volume"
            )
        # This worker may still be the source of a state transfer, so restore the last weights.
        last_weights = {
            name: value.to("cpu", copy=True)
            for name, value in trainer.model.state_dict().items()
            if isinstance(value, torch.Tensor)
        }
        trainer._load_best_model()
        config = super().write_model(file)
        trainer.model.load_state_dict(last_weights, strict=False)
        return config
