"""Hugging Face's Trainer, with its inner loop replaced by the elastic training loop."""

import time
from typing import Any

import torch
import transformers
from torch.utils.data import IterableDataset
from transformers.trainer_callback import ProgressCallback, TrainerControl
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint

from lockstep.torch import Step, get_rank, run_on_rank_zero
from lockstep.torch.loop import is_in_job
from lockstep.torch.models import evaluation_mode
from lockstep.transformers.arguments import check_arguments
from lockstep.transformers.trainer_loop import TrainerLoop

_CONTROL_FLAGS = ("should_training_stop", "should_save", "should_evaluate", "should_log")
_METRIC_DRIVEN_SCHEDULERS = ("ReduceLROnPlateau", "GreedyLR")

_StockTrainer: Any = transformers.Trainer


class Trainer(_StockTrainer):  # type: ignore[misc]
    """A drop-in subclass that survives failures and resizes. Outside a job it is the stock class.

    The global batch is per_device_train_batch_size x gradient_accumulation_steps x the worker
    count with which the job was created.
    """

    _loop: TrainerLoop | None = None
    _has_begun_training = False
    _requested_checkpoint: str | None = None

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not is_in_job():
            return super().train(resume_from_checkpoint, *args, **kwargs)
        check_arguments(self.args)
        # The job's own state takes precedence over resume_from_checkpoint. If the job has none,
        # _inner_training_loop rejects resume_from_checkpoint.
        if resume_from_checkpoint is True:
            resume_from_checkpoint = get_last_checkpoint(self.args.output_dir)
        self._requested_checkpoint = resume_from_checkpoint or None
        return super().train(None, *args, **kwargs)

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        if not is_in_job():
            return super()._inner_training_loop(*args, **kwargs)
        if kwargs.get("trial") is not None:
            raise ValueError(
                "lockstep: hyperparameter_search is not supported; run a job per trial"
            )
        self._ignore_keys_for_eval = kwargs.get("ignore_keys_for_eval")
        self._loop = self._create_loop()
        self._start_time = time.time()
        with self._loop as loop:
            if self._requested_checkpoint is not None and loop.steps_done == 0:
                raise ValueError(
                    f"lockstep: resume_from_checkpoint={self._requested_checkpoint} is not "
                    "supported in a new job; load its weights with from_pretrained"
                )
            self._run_steps(loop)
        sample_count = sum(map(loop.get_batch_size, range(loop.steps_done)))
        return self._finalize_training(None, sample_count, self._start_time)

    def _create_loop(self) -> TrainerLoop:
        self.accelerator.free_memory()
        transformers.set_seed(self.args.seed)  # The sampler takes its seed from PyTorch's.
        dataloader = self.get_train_dataloader()
        if isinstance(dataloader.dataset, IterableDataset):
            raise TypeError("lockstep: IterableDataset is not supported; use a map-style dataset")
        # TrainerLoop.make_plan sets the step counts, once it knows the global batch size.
        self._init_training_state(1, 1, 1, None, None)
        _, dataloader = self._prepare_for_training(1, dataloader, None)
        self._tr_loss = torch.tensor(0.0, device=self.args.device)
        self._total_loss_scalar = 0.0
        self._globalstep_last_logged = 0
        return TrainerLoop(self, dataloader)

    def _notify_callbacks(self, event: str) -> None:
        handle_event = getattr(self.callback_handler, event)
        self.control: Any = handle_event(self.args, self.state, self.control)

    def _run_steps(self, loop: TrainerLoop) -> None:
        self._initial_num_input_tokens_seen = self.state.num_input_tokens_seen
        self._notify_callbacks("on_train_begin")
        self._has_begun_training = True
        if self.args.eval_on_start and loop.steps_done == 0:
            self._evaluate(None, self._ignore_keys_for_eval, skip_scheduler=True)
        current_epoch = None
        for step in loop:
            epoch = (step.number - 1) // loop.steps_per_epoch
            if epoch != current_epoch:
                current_epoch = epoch
                self._notify_callbacks("on_epoch_begin")
            self._notify_callbacks("on_step_begin")
            for index, inputs in enumerate(step):
                if index > 0:
                    self._notify_callbacks("on_substep_end")
                self._run_micro_batch(step, inputs)
            if step.reduce_gradients():
                self._finish_step(loop, step, epoch)

    def _run_micro_batch(self, step: Step, inputs: Any) -> None:
        # The stock loop divides each loss by the step's token count. This one gets each
        # micro-batch's mean, and the reduction weights the means by their counts.
        item_count = self._get_num_items_in_batch([inputs], self.args.device)
        self.current_gradient_accumulation_steps = 1
        loss = self.training_step(self.model_wrapped, inputs, item_count)
        step.record_backward(loss, 1 if item_count is None else item_count)

        step.add_count("flos", self.floating_point_ops(inputs))
        tokens_seen = self.state.num_input_tokens_seen
        self._track_num_input_tokens(inputs)
        step.add_count("tokens", self.state.num_input_tokens_seen - tokens_seen)
        self.state.num_input_tokens_seen = tokens_seen

    def _finish_step(self, loop: TrainerLoop, step: Step, epoch: int) -> None:
        model = self.model_wrapped
        self._tr_loss += step.loss
        self.current_flos += step.counts["flos"]
        self.state.num_input_tokens_seen += int(step.counts["tokens"])

        grad_norm = self._clip_grad_norm(model) if self.args.max_grad_norm > 0 else None
        grad_norm = self._get_grad_norm(model, grad_norm=grad_norm)
        self._notify_callbacks("on_pre_optimizer_step")
        self.optimizer.step()
        self._notify_callbacks("on_optimizer_step")
        learning_rate = self._get_learning_rate()
        scheduler_classes = type(self.lr_scheduler).__mro__
        is_metric_driven = any(x.__name__ in _METRIC_DRIVEN_SCHEDULERS for x in scheduler_classes)
        if not self.accelerator.optimizer_step_was_skipped and not is_metric_driven:
            self.lr_scheduler.step()
        model.zero_grad()
        self.state.global_step = step.number
        self.state.epoch = loop.count_epochs_done()

        def handle_event(event: str) -> None:
            self._notify_callbacks(event)
            self._merge_control_flags(loop)
            self._maybe_log_save_evaluate(
                self._tr_loss,
                grad_norm,
                model,
                None,
                epoch,
                self._ignore_keys_for_eval,
                self._start_time,
                learning_rate=learning_rate,
            )
            if self.control.should_training_stop:
                loop.request_stop()

        handle_event("on_step_end")
        if self.control.should_epoch_stop:
            raise ValueError("lockstep: TrainerControl.should_epoch_stop is not supported")
        if step.number % loop.steps_per_epoch == 0 or loop.is_last_step():
            handle_event("on_epoch_end")

    def _merge_control_flags(self, loop: TrainerLoop) -> None:
        """Sets each flag that a callback has set on any worker."""
        flags = [name for name in _CONTROL_FLAGS if getattr(self.control, name)]
        for remote_flags in loop.all_gather(flags) or []:
            vars(self.control).update(dict.fromkeys(remote_flags, True))

    def _set_rank(self, rank: int) -> None:
        self.args.distributed_state.process_index = self.accelerator.state.process_index = rank
        self.state.is_world_process_zero = rank == 0

    def _update_rank(self) -> None:
        is_promoted = get_rank() == 0 and not self.state.is_world_process_zero
        self._set_rank(get_rank())
        if not (is_promoted and self._has_begun_training):
            return
        # The progress bar and the report_to integrations set themselves up only on rank 0.
        handler, callbacks = self.callback_handler, self.callback_handler.callbacks
        handler.callbacks = [
            callback
            for callback in callbacks
            if isinstance(callback, ProgressCallback)
            or type(callback).__module__.startswith("transformers.integrations")
        ]
        for callback in handler.callbacks:
            callback._initialized = False
        handler.on_train_begin(self.args, self.state, TrainerControl())
        handler.callbacks = callbacks

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        save_stock_checkpoint = super()._save_checkpoint
        if self._loop is None:
            save_stock_checkpoint(model, trial)
            return
        # The stock method runs only on rank 0, but every worker needs these two side effects of it.
        self.store_flos()
        if self.state.best_global_step == self.state.global_step:
            name = f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
            self.state.best_model_checkpoint = f"{self._get_output_dir(trial).rstrip('/')}/{name}"

        def save_as_rank_zero() -> None:
            self._set_rank(0)
            save_stock_checkpoint(model, trial)
            self._set_rank(get_rank())

        run_on_rank_zero(save_as_rank_zero)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        loop = self._loop
        if loop is None or not loop.is_after_update:
            return super().evaluation_loop(dataloader, *args, **kwargs)
        is_map_style = not isinstance(dataloader.dataset, IterableDataset)
        if kwargs.get("prediction_loss_only") and is_map_style and dataloader.batch_sampler:
            # The stock loop then aggregates the results that the workers have computed.
            results = iter(self._compute_eval_losses(loop, dataloader, kwargs.get("ignore_keys")))
            self.__dict__["prediction_step"] = lambda *_, **__: (next(results), None, None)
        try:
            output = super().evaluation_loop(dataloader, *args, **kwargs)
        finally:
            self.__dict__.pop("prediction_step", None)
        # Decisions such as early stopping need equal metrics on all workers.
        metrics = loop.all_gather(output.metrics) or [output.metrics]
        return output._replace(metrics=metrics[0])

    def _compute_eval_losses(self, loop: TrainerLoop, dataloader: Any, ignore_keys: Any) -> Any:
        batches = list(dataloader.batch_sampler)

        def compute_loss(index: int) -> Any:
            inputs = dataloader.collate_fn([dataloader.dataset[i] for i in batches[index]])
            return self.prediction_step(self.model_wrapped, inputs, True, ignore_keys)[0]

        if callable(getattr(self.optimizer, "eval", None)):
            self.optimizer.eval()
        with evaluation_mode(self.model):
            losses = loop.map(compute_loss, len(batches))
        return [None if loss is None else loss.to(self.args.device) for loss in losses]
