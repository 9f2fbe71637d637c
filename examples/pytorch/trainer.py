"""Trains a small byte-level Llama on Python's documentation, with an elastic Trainer."""

import os
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoConfig, AutoModelForCausalLM, TrainingArguments

from lockstep.transformers import Trainer

SEQUENCE_LENGTH = 64

tokens = torch.tensor(list("".join(topics.values()).encode()))
sequences = tokens.split(SEQUENCE_LENGTH)[:-1]
samples = [{"input_ids": sequence, "labels": sequence} for sequence in sequences]

torch.manual_seed(0)
config = AutoConfig.for_model(
    "llama",
    vocab_size=256,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
)
arguments = TrainingArguments(
    str(Path(os.environ.get("LOCKSTEP_OUTPUT_DIR", "."), "trainer")),
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    max_steps=100,
    learning_rate=3e-3,
    eval_strategy="steps",
    logging_steps=50,
    disable_tqdm=True,
)
model = AutoModelForCausalLM.from_config(config)
Trainer(model, arguments, train_dataset=samples[100:], eval_dataset=samples[:100]).train()
