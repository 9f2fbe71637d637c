"""Trains with Hugging Face's Trainer and with Lightning, without importing lockstep."""

import sys
from pathlib import Path

import lightning
import torch
import torch.distributed as dist
import transformers

directory = Path(sys.argv[1])
torch.manual_seed(0)
tokens = torch.randint(0, 50, (64, 12))
config = transformers.GPT2Config(n_layer=1, n_head=2, n_embd=16, vocab_size=50, n_positions=12)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = transformers.GPT2LMHeadModel(config)

    def training_step(self, batch):
        return self.model(batch, labels=batch).loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


model = transformers.GPT2LMHeadModel(config)
arguments = transformers.TrainingArguments(
    directory / "trainer", max_steps=6, use_cpu=True, ddp_backend="gloo", report_to=[]
)
samples = [{"input_ids": row, "labels": row} for row in tokens]
transformers.Trainer(model, arguments, train_dataset=samples).train()

module = Module()
options = {"max_epochs": 1, "logger": False, "enable_checkpointing": False, "strategy": "ddp"}
trainer = lightning.Trainer(
    accelerator="cpu", devices=1, num_nodes=dist.get_world_size(), **options
)
if sys.argv[2] == "one-node":
    trainer = lightning.Trainer(accelerator="cpu", devices=dist.get_world_size(), **options)
trainer.fit(module, torch.utils.data.DataLoader(tokens, batch_size=8))

if trainer.is_global_zero:
    assert trainer.world_size == 2
    torch.save([model.state_dict(), module.state_dict()], directory / "weights.pt")
