"""Trains a language model on variable-length samples with lockstep.torch.train."""

import json
import os
import sys
import time
from pathlib import Path

import torch

IGNORE_INDEX = -100
BATCH_SIZE = 12


def make_training_state(settings):
    torch.manual_seed(0)
    if settings.get("use_bigram_model"):
        model = BigramModel()
    else:
        import transformers

        rates = dict.fromkeys(
            ["attn_pdrop", "embd_pdrop", "resid_pdrop"], settings.get("dropout", 0)
        )
        sizes = {"n_layer": 1, "n_head": 2, "n_embd": 16, "vocab_size": 30, "n_positions": 16}
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **rates))
    model.to(settings.get("device", "cpu"))
    texts = [torch.randint(0, 30, (2 + index * 7 % 14,)) for index in range(4 * BATCH_SIZE + 2)]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.5, weight_decay=0.01)
    return model, optimizer, texts, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)


class BigramModel(torch.nn.Module):
    """Starts faster than a `transformers` model, and has a parameter that gets no gradient."""

    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Embedding(30, 90), torch.nn.Linear(90, 30))
        self.unused = torch.nn.Parameter(torch.ones(3))

    def forward(self, tokens):
        return (self.layers(tokens),)


def collate(texts):
    return torch.nn.utils.rnn.pad_sequence(texts, batch_first=True, padding_value=IGNORE_INDEX)


def compute_loss(model, batch):
    batch = batch.to(next(model.parameters()).device)
    logits = model(batch[:, :-1].clamp(min=0))[0]
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())


def main():
    import lockstep.torch

    settings = json.loads(sys.argv[1])
    model, optimizer, texts, scheduler = make_training_state(settings)

    def after_step(step):
        if step == settings.get("raise_at"):
            raise ArithmeticError("injected failure")
        if step == settings.get("add_at"):
            optimizer.add_param_group({"params": [torch.nn.Parameter(torch.ones(1))]})
        # Throttle the job until the test has injected its faults.
        if "unthrottle_file" in settings and not Path(settings["unthrottle_file"]).exists():
            time.sleep(0.2)

    rank = lockstep.torch.train(
        model,
        optimizer,
        texts,
        compute_loss,
        global_batch_size=BATCH_SIZE,
        steps=settings["steps"],
        micro_batch_size=3,
        collate=collate,
        weight=lambda batch: (batch[:, 1:] != IGNORE_INDEX).sum(),
        clip_norm=1,
        scheduler=scheduler,
        after_step=after_step,
        shuffle=False,
        reproducible=settings.get("reproducible", False),
        log_every=1,
    )
    if rank == 0:
        time.sleep(0.3)
        Path(os.environ["LOCKSTEP_OUTPUT_DIR"], "written-after-train").write_text("done")


if __name__ == "__main__":
    main()
