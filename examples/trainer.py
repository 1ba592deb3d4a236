"""Train with the Transformers Trainer, add tokens, and resume.

python examples/trainer.py [FOLDER]
"""

import sys
import tempfile

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, TrainingArguments

import resilient_optim as ro
from resilient_optim.integrations.transformers import ResilientTrainer


def train(folder: str, vocabulary: int, steps: int) -> None:
    config = LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
    )
    counting = [(start + torch.arange(16)) % vocabulary for start in range(vocabulary)]
    args = TrainingArguments(
        folder,
        max_steps=steps,
        learning_rate=3e-3,
        lr_scheduler_type="constant",
        weight_decay=0.01,
        save_steps=10,
        save_total_limit=2,
        logging_steps=10,
        disable_tqdm=True,
    )
    trainer = ResilientTrainer(
        AutoModelForCausalLM.from_config(config),
        args,
        train_dataset=[{"input_ids": row, "labels": row} for row in counting],
        optimizer=ro.Adam8bit,
        migrate=True,
    )
    trainer.train(trainer.last_checkpoint())


def main(folder: str) -> None:
    train(folder, vocabulary=64, steps=20)
    train(folder, vocabulary=72, steps=40)
    model = AutoModelForCausalLM.from_pretrained(f"{folder}/checkpoint-40")
    print(f"from_pretrained gives a model with {model.config.vocab_size} tokens.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1] if sys.argv[1:] else scratch)
