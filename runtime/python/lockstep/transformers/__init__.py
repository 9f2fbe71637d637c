"""An elastic Hugging Face Trainer. Import this before constructing TrainingArguments."""

from lockstep.torch.loop import is_in_job
from lockstep.transformers.arguments import disable_static_process_group
from lockstep.transformers.trainer import Trainer

if is_in_job():
    disable_static_process_group()

__all__ = ["Trainer"]
