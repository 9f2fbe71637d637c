"""`train`, which runs the elastic training loop for a model, an optimizer and a loss function."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.utils.data import default_collate

from lockstep.torch.gradients import list_trained_parameters
from lockstep.torch.loading import MapDataset
from lockstep.torch.loop import Loop, check_minimum, get_rank, is_successful_exit
from lockstep.torch.state import Stateful


def _clip_gradients(parameters: list[nn.Parameter], max_norm: float) -> None:
    """Like clip_grad_norm_, but also for sparse gradients."""
    gradients = [p.grad for p in parameters if p.grad is not None]
    norm = nn.utils.get_total_norm([g.values() if g.is_sparse else g for g in gradients])
    foreach = False if any(gradient.is_sparse for gradient in gradients) else None
    nn.utils.clip_grads_with_norm_(parameters, max_norm, norm, foreach)


def _average_training_loss(loop: Loop, loss: float, ends_interval: bool) -> float:
    """Returns the mean loss of the steps since the last interval ended."""
    total, count = loop.extra_state.pop("training_loss", (0.0, 0))
    total, count = total + loss, count + 1
    if not ends_interval:
        loop.extra_state["training_loss"] = total, count
    return float(total / count)


def train(
    model: nn.Module,
    optimizer: Optimizer,
    dataset: MapDataset,
    loss: Callable[[Any, Any], Tensor],
    *,
    global_batch_size: int,
    epochs: int | None = None,
    steps: int | None = None,
    micro_batch_size: int | None = None,
    collate: Callable[[list[Any]], Any] = default_collate,
    weight: Callable[[Any], float | Tensor] | None = None,
    clip_norm: float | None = None,
    scheduler: LRScheduler | None = None,
    state: Sequence[Stateful] = (),
    after_step: Callable[[int], None] | None = None,
    seed: int = 0,
    shuffle: bool = True,
    drop_last: bool = False,
    reproducible: bool = False,
    log_every: int = 10,
    num_workers: int = 0,
    eval_dataset: MapDataset | None = None,
    eval_every_steps: int | None = None,
    after_evaluation: Callable[[int, float], None] | None = None,
) -> int:
    """Trains to the end, and returns this worker's rank. A worker that is scaled down exits.

    `loss(model, batch)` returns the mean loss of a micro-batch. If that is a mean over tokens,
    `weight(batch)` returns their count. docs/pytorch.md describes the other arguments.
    """
    check_minimum(1, eval_every_steps=eval_every_steps)
    if eval_dataset is not None:
        check_minimum(1, **{"len(eval_dataset)": len(eval_dataset)})
    elif eval_every_steps is not None or after_evaluation is not None:
        raise ValueError("lockstep: eval_every_steps and after_evaluation need an eval_dataset")
    plateau_scheduler = scheduler if isinstance(scheduler, ReduceLROnPlateau) else None
    if plateau_scheduler is not None and plateau_scheduler.mode != "min":
        raise ValueError("lockstep: ReduceLROnPlateau gets a loss, so its mode must be 'min'")
    parameters = list_trained_parameters([optimizer])
    exit_request: SystemExit | None = None

    def run_callback(callback: Callable[..., None] | None, *arguments: Any) -> None:
        """Defers sys.exit(0) until all workers have stopped and the final model is saved."""
        nonlocal exit_request
        try:
            if callback is not None:
                callback(*arguments)
        except SystemExit as error:
            if not is_successful_exit(error):
                raise
            exit_request = error
            loop.request_stop()

    def run_evaluation(step_number: int, is_scheduled: bool) -> None:
        assert eval_dataset is not None
        eval_loss = loop.evaluate(eval_dataset, loss, weight)
        if get_rank() == 0:
            print(f"step {step_number}: evaluation loss {eval_loss:.6g}")
        # The scheduler ignores an extra evaluation after the last step, so that a longer run has
        # the same learning rates.
        if plateau_scheduler is not None and is_scheduled:
            plateau_scheduler.step(eval_loss)
        run_callback(after_evaluation, step_number, eval_loss)

    with Loop(
        model,
        optimizer,
        dataset,
        global_batch_size=global_batch_size,
        epochs=epochs,
        steps=steps,
        micro_batch_size=micro_batch_size,
        collate=collate,
        num_workers=num_workers,
        state=[*([scheduler] if scheduler else []), *state],
        hyperparameters={"clip_norm": clip_norm},
        seed=seed,
        shuffle=shuffle,
        drop_last=drop_last,
        reproducible=reproducible,
        log_every=log_every,
    ) as loop:
        if plateau_scheduler is not None and eval_dataset is None and loop.is_local_sgd:
            raise ValueError("lockstep: under local SGD, ReduceLROnPlateau needs an eval_dataset")
        for step in loop:
            for batch in step:
                batch_weight = float(weight(batch)) if weight else None
                if batch_weight != 0:
                    step.backward(loss(model, batch), batch_weight)
            if not step.reduce_gradients():
                continue
            if clip_norm:
                _clip_gradients(parameters, clip_norm)
            optimizer.step()

            ends_interval = step.number % (eval_every_steps or loop.steps_per_epoch) == 0
            if plateau_scheduler is None:
                if scheduler:
                    scheduler.step()
            elif eval_dataset is None:
                mean_loss = _average_training_loss(loop, step.loss, ends_interval)
                if ends_interval:
                    plateau_scheduler.step(mean_loss)
            run_callback(after_step, step.number)
            if eval_dataset is not None and (ends_interval or loop.is_last_step()):
                run_evaluation(step.number, ends_interval)
    if exit_request is not None:
        raise exit_request
    return get_rank()
