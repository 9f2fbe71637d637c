"""Trains a tiny Llama with a Trainer. The test runs make_trainer with the stock class too."""

import json
import os
from pathlib import Path

import torch
import transformers

KILL_STEP = 6


def collate(samples):
    def pad(value):
        rows = [sample["input_ids"] for sample in samples]
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=value)

    return {"input_ids": pad(0), "labels": pad(-100)}


def make_trainer(trainer_class, output_directory, accumulation_steps):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=32,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        tie_word_embeddings=True,
    )
    model = transformers.LlamaForCausalLM(config).eval()
    samples = [{"input_ids": torch.randint(1, 32, (3 + index % 9,))} for index in range(46)]
    # The tokens are random, so the evaluation loss soon rises, and the training stops early.
    arguments = transformers.TrainingArguments(
        output_directory,
        per_device_train_batch_size=2,
        per_device_eval_batch_size=4,
        gradient_accumulation_steps=accumulation_steps,
        num_train_epochs=10,
        learning_rate=0.01,
        warmup_steps=0.1,
        logging_steps=2,
        eval_strategy="steps",
        eval_steps=3,
        save_steps=3,
        load_best_model_at_end=True,
        include_num_input_tokens_seen="all",
        use_cpu=True,
        report_to=[],
    )
    return trainer_class(
        model,
        arguments,
        collate,
        train_dataset=samples[:35],
        eval_dataset=samples[35:],
        callbacks=[transformers.EarlyStoppingCallback(3)],
    )


def main():
    from faults import kill_once, wait_for_file

    from lockstep.transformers import Trainer

    class FaultyTrainer(Trainer):
        def save_model(self, *args, **kwargs):
            if self.state.global_step == KILL_STEP:
                wait_for_file("resized")
                kill_once("killed")
            super().save_model(*args, **kwargs)

    output_directory = Path(os.environ["LOCKSTEP_OUTPUT_DIR"])
    trainer = make_trainer(FaultyTrainer, str(output_directory / "trainer"), 2)
    trainer.train()
    if trainer.is_world_process_zero():
        (output_directory / "history.json").write_text(json.dumps(trainer.state.log_history))


if __name__ == "__main__":
    main()
