"""A tiny language model and its Trainer. As a script, a job that is killed inside a save."""

import os
import signal
import sys
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    LlamaConfig,
    LlamaForCausalLM,
    MixtralConfig,
    MixtralForCausalLM,
    TrainingArguments,
)

import resilient_optim as ro
from resilient_optim.integrations.transformers import ResilientTrainer
from tests.support import OURS, assert_same, state_of

NAMES = OURS
TOKENS = torch.randint(48, (20, 8), generator=torch.Generator().manual_seed(1))
DATA = [{"input_ids": row, "labels": row} for row in TOKENS]
"""Five batches to an epoch, so that six steps cross into the second."""


def llama(seed=0, **options):
    """It has dropout, so a resume that loses the random generators goes another way."""
    torch.manual_seed(seed)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 48}
    config = LlamaConfig(**sizes | options, num_attention_heads=4, attention_dropout=0.1)
    return LlamaForCausalLM(config)


def mixtral():
    """Its experts are one tensor in memory, and several in the files of `save_pretrained`."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 2}
    return MixtralForCausalLM(MixtralConfig(vocab_size=48, **sizes, **heads))


def lora(base, rank=4, **options):
    targets = ["q_proj", "v_proj", "up_proj"]
    return get_peft_model(base, LoraConfig(r=rank, target_modules=targets, **options))


def arguments(folder, **options):
    usual = {"max_steps": 6, "save_steps": 2, "per_device_train_batch_size": 4}
    quiet = {"use_cpu": True, "disable_tqdm": True, "report_to": "none"}
    return TrainingArguments(str(folder), **usual | quiet | {"learning_rate": 1e-3} | options)


def trainer(model, args, optimizer=ro.Adam8bit, **options):
    args = arguments(args) if isinstance(args, Path) else args
    return ResilientTrainer(model, args, train_dataset=DATA, optimizer=optimizer, **options)


def trained(*given, resume=None, **options):
    made = trainer(*given, **options)
    made.train(resume)
    return made


def outcome(made):
    return {
        "weights": dict(made.model.state_dict()),
        "state": state_of(made.optimizer, made.model),
        "rates": [group["lr"] for group in made.optimizer.param_groups],
    }


def assert_same_run(actual, expected):
    assert actual.state.global_step == expected.state.global_step
    assert_same(outcome(actual), outcome(expected))


def die_in_the_second_save(at):
    """SIGKILL when the save of step 4 opens a file whose name starts with `at`."""

    def watch(event, details):
        if event == "open" and f"checkpoint-4/{at}" in str(details[0]):
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)


if __name__ == "__main__":
    trained(llama(), Path(sys.argv[1]) / "warm-up")
    for at in sys.argv[2:]:  # forked, so that the libraries are imported once
        if (child := os.fork()) == 0:
            die_in_the_second_save(at)
            trained(llama(), arguments(Path(sys.argv[1]) / at, save_total_limit=1))
            os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
