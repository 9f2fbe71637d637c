"""The training state that checkpoints and joining workers receive."""

import copy
import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lockstep.torch.buffers import copy_if_different
from lockstep.torch.definition import HORIZON_KEYS
from lockstep.torch.models import strip_compile_prefix
from lockstep.torch.serialization import serialize_checked


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


@dataclasses.dataclass
class Progress:
    """The loop's own state. The field names are stored in checkpoints."""

    initial_worker_count: int = 0
    # "fixed" splits the global batch into the same micro-batches at any worker count; "flexible"
    # need not. "probing" runs one step as "fixed", to find out whether the model needs that.
    micro_batching: Literal["probing", "fixed", "flexible"] = "probing"
    # After an early stop, the run's total_steps. A rerun with another total_steps resumes training.
    stopped_total_steps: int | None = None
    validation: tuple[int, float, int] | None = None  # The step, the loss and the sample count.
    extra_state: dict[str, Any] = dataclasses.field(default_factory=dict)


def _keep_current_horizon(saved: Any, current: Any) -> Any:
    """Returns a scheduler's `saved` state with the HORIZON_KEYS of its `current` state."""
    if isinstance(saved, dict) and isinstance(current, dict):
        result = saved | {key: current[key] for key in HORIZON_KEYS if key in current}
        if "_schedulers" in saved and "_schedulers" in current:
            pairs = zip(saved["_schedulers"], current["_schedulers"], strict=False)
            result["_schedulers"] = [_keep_current_horizon(*pair) for pair in pairs]
        return result
    return saved


class TrainingState:
    """Serializes to a list: a header, then the state dicts of the model and the other objects."""

    def __init__(
        self, model: nn.Module, optimizers: Sequence[Optimizer], others: list[Stateful]
    ) -> None:
        self._model, self._optimizers = model, optimizers
        self.others = others
        self.progress = Progress()
        self._round_start: Any = None

    def _get_non_persistent_buffers(self) -> dict[str, Tensor]:
        return {
            strip_compile_prefix(f"{prefix}.{name}".lstrip(".")): buffer
            for prefix, module in self._model.named_modules()
            for name in module._non_persistent_buffers_set
            if (buffer := getattr(module, name, None)) is not None
            and buffer.layout == torch.strided
        }

    def serialize(self, header: dict[str, Any]) -> bytes:
        header = header | {
            "progress": vars(self.progress),
            "non_persistent_buffers": self._get_non_persistent_buffers(),
            "eval_modules": [
                strip_compile_prefix(name)
                for name, module in self._model.named_modules()
                if not module.training and "_orig_mod" not in module._modules
            ],
        }
        objects: list[Stateful] = [self._model, *self._optimizers, *self.others]
        return serialize_checked(
            [header, *(x.state_dict() for x in objects)],
            ["extra_state", *(type(x).__name__ for x in objects)],
        )

    def load(self, saved: list[Any], has_length_changed: bool) -> None:
        """Loads the deserialized result of `serialize`."""
        header, model_state, *states = saved
        objects: list[Stateful] = [*self._optimizers, *self.others]
        if len(states) != len(objects):
            raise ValueError(
                f"lockstep: the script has {len(objects)} optimizers, schedulers and other "
                f"objects with state, but the job has trained with {len(states)}"
            )
        self._load_model(header, model_state)
        for target, state in zip(objects, states, strict=True):
            if has_length_changed and isinstance(target, LRScheduler):
                _load_rescaled_scheduler(target, state)
            else:
                target.load_state_dict(state)
        if "progress" in header:
            self.progress = Progress(**header["progress"])
        self._round_start = None

    def _load_model(self, header: dict[str, Any], saved: dict[str, Any]) -> None:
        # The script may have added or removed torch.compile since it saved the state.
        current = self._model.state_dict()
        names = {strip_compile_prefix(name): name for name in current}
        current.clear()  # This keeps the modules' versions, in its attribute `_metadata`.
        current.update({names.get(strip_compile_prefix(k), k): v for k, v in saved.items()})
        self._model.load_state_dict(current)

        saved_buffers = header.get("non_persistent_buffers", {})
        for name, buffer in self._get_non_persistent_buffers().items():
            if name in saved_buffers and saved_buffers[name].shape == buffer.shape:
                copy_if_different(buffer, saved_buffers[name])
        if "eval_modules" in header:
            eval_modules = set(header["eval_modules"])
            for name, module in self._model.named_modules():
                module.training = strip_compile_prefix(name) not in eval_modules

    def get_rank_state(self, includes_optimizers: bool) -> dict[str, Any]:
        """Returns the state that differs between ranks under `async` and local SGD."""
        optimizers = self._optimizers if includes_optimizers else []
        return {
            "buffers": self._get_dense_buffers(),
            "optimizers": [optimizer.state_dict()["state"] for optimizer in optimizers],
        }

    def load_rank_state(self, saved: dict[str, Any]) -> None:
        self._load_buffers(saved["buffers"])
        for optimizer, state in zip(self._optimizers, saved["optimizers"], strict=False):
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})

    def _get_dense_buffers(self) -> dict[str, Tensor]:
        return {
            strip_compile_prefix(name): buffer.detach()
            for name, buffer in self._model.named_buffers()
            if buffer.layout == torch.strided
        }

    def _load_buffers(self, saved: dict[str, Tensor]) -> None:
        for name, buffer in self._get_dense_buffers().items():
            if name in saved and saved[name].shape == buffer.shape:
                copy_if_different(buffer, saved[name])

    def begin_round(self) -> None:
        """Copies what roll_back_round restores: all but the weights and the optimizer's moments.

        Under local SGD, C++ restores the weights, and each rank keeps its own moments.
        """
        groups = [
            {key: value for key, value in group.items() if key != "params"}
            for optimizer in self._optimizers
            for group in optimizer.param_groups
        ]
        buffers = self._get_dense_buffers()
        states = [x.state_dict() for x in self.others]
        self._round_start = copy.deepcopy((self.progress, groups, buffers, states))

    def roll_back_round(self) -> None:
        self.progress, saved_groups, buffers, states = copy.deepcopy(self._round_start)
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        for group, saved_group in zip(groups, saved_groups, strict=True):
            group.update(saved_group)
        self._load_buffers(buffers)
        for target, state in zip(self.others, states, strict=True):
            target.load_state_dict(state)


def _load_rescaled_scheduler(scheduler: Any, saved: dict[str, Any]) -> None:
    """Loads a scheduler's progress into its schedule for a run of another length."""
    state = _keep_current_horizon(saved, scheduler.state_dict())
    scheduler.load_state_dict(state)
    has_new_horizon = any(state.get(key) != saved.get(key) for key in HORIZON_KEYS)
    if has_new_horizon and hasattr(scheduler, "_get_closed_form_lr"):
        # These schedulers derive each rate from the previous one, which may have decayed to 0.
        rates = scheduler._get_closed_form_lr()
        for group, rate in zip(scheduler.optimizer.param_groups, rates, strict=True):
            group["lr"] = group["lr"] * 0 + rate  # A tensor stays a tensor.
