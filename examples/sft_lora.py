"""A LoRA run under TRL's SFTTrainer: killed, resumed with new tokens at a higher rank, and merged.

python examples/sft_lora.py [FOLDER] [--model NAME] [--steps N]
"""

import argparse
import multiprocessing
import os
import signal
import tempfile
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import SFTConfig, SFTTrainer

import resilient_optim as ro
from resilient_optim.integrations.transformers import ResilientTrainerMixin

TAGS = ["<sum>", "</sum>"]


class Trainer(ResilientTrainerMixin, SFTTrainer):  # type: ignore[misc]
    pass


class Kill(TrainerCallback):
    """Stands in for a preemption."""

    def __init__(self, step: int) -> None:
        self.step = step

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step == self.step:
            os.kill(os.getpid(), signal.SIGKILL)


def chat(a: int, b: int, tagged: bool) -> dict[str, list[dict[str, str]]]:
    answer = f"<sum>{a + b}</sum>" if tagged else str(a + b)
    return {
        "prompt": [{"role": "user", "content": f"What is {a} + {b}?"}],
        "completion": [{"role": "assistant", "content": answer}],
    }


def train(run: str, name: str, steps: int, rank: int, tagged: bool, kill_at: int = 0) -> Trainer:
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    lora = LoraConfig(r=rank, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    if tagged:
        tokenizer.add_tokens(TAGS)
        model.resize_token_embeddings(len(tokenizer))
        lora.modules_to_save = ["embed_tokens", "lm_head"]
        lora.ensure_weight_tying = model.config.tie_word_embeddings
    args = SFTConfig(
        run,
        max_steps=steps,
        per_device_train_batch_size=4,
        learning_rate=3e-4,
        lr_scheduler_type="constant",
        save_steps=2,
        save_total_limit=2,
        logging_steps=2,
        bf16=False,
        activation_checkpointing=False,
        disable_tqdm=True,
    )
    trainer = Trainer(
        model,
        args,
        train_dataset=Dataset.from_list([chat(a, b, tagged) for a in range(9) for b in range(9)]),
        processing_class=tokenizer,
        peft_config=lora,
        callbacks=[Kill(kill_at)],
        optimizer=ro.Adam8bit,
        migrate=True,
    )
    trainer.train(trainer.last_checkpoint())
    return trainer


def main(folder: str, name: str, steps: int) -> None:
    run, release = f"{folder}/run", f"{folder}/release"
    job = {"rank": 4, "tagged": False, "kill_at": steps // 2 + 1}
    first = multiprocessing.get_context("spawn").Process(
        target=train, args=(run, name, steps), kwargs=job
    )
    first.start()
    first.join()
    if first.exitcode != -signal.SIGKILL:
        raise SystemExit("The first job did not reach its kill. Start in an empty folder.")
    print(f"The first job was killed. Its last checkpoint is of step {ro.inspect(run)['step']}.")

    trained = train(run, name, steps, rank=8, tagged=True).model
    ro.export(run, release, merge=True)

    tokenizer = AutoTokenizer.from_pretrained(release)
    merged = AutoModelForCausalLM.from_pretrained(release)
    example = chat(2, 3, tagged=True)
    text = tokenizer.apply_chat_template(example["prompt"] + example["completion"], tokenize=False)
    tokens = tokenizer(text, return_tensors="pt").input_ids
    with torch.no_grad():
        expected = trained.cpu().eval()(tokens).logits
        difference = (merged(tokens).logits - expected).abs().max()
    print(f"The release has {len(tokenizer)} tokens. Its logits differ by {difference:.1e}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=12)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(options.folder or scratch, options.model, options.steps)
