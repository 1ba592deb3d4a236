"""Fine-tune a pretrained language model on a text file, across kills and model edits.

    python examples/finetune.py book.txt --steps 40    # kill it at any moment...
    python examples/finetune.py book.txt --steps 40    # ...and it goes on from its last save
    python examples/finetune.py book.txt --steps 60 --add-tokens Ishmael Queequeg --add-layers 1

With `--life-cycle` it does those three things by itself, killing the first run for real.
Needs the `transformers` extra.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import resilient_optim as ro


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--run", default="finetune-run", help="a directory or an fsspec URL")
    parser.add_argument("--steps", type=int, default=30, help="the step to stop at")
    parser.add_argument("--save-every", type=int, default=10)
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--length", type=int, default=64)
    parser.add_argument("--add-tokens", nargs="+", default=[], metavar="TOKEN")
    parser.add_argument("--add-layers", type=int, default=0, metavar="N", help="at the end")
    parser.add_argument("--life-cycle", action="store_true")
    options = parser.parse_args()
    try:
        data = options.text.read_bytes()
        utf16 = data.startswith((b"\xff\xfe", b"\xfe\xff"))
        options.content = data.decode("utf-16" if utf16 else "utf-8-sig").replace("\r\n", "\n")
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {options.text} as UTF-8 text: {error}")
    return options


def build(options: argparse.Namespace) -> tuple[Any, Any]:
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    config = AutoConfig.from_pretrained(options.model)
    config.num_hidden_layers += options.add_layers
    model = AutoModelForCausalLM.from_pretrained(options.model, config=config)
    for name, param in model.named_parameters():
        layer = next((int(word) for word in name.split(".") if word.isdigit()), -1)
        is_new = layer >= config.num_hidden_layers - options.add_layers
        if is_new and any(word in name for word in ("c_proj", "o_proj", "down_proj")):
            torch.nn.init.zeros_(param)  # a new layer starts as the identity
    if tokenizer.add_tokens(options.add_tokens):
        model.resize_token_embeddings(len(tokenizer))
    return model.to("cuda" if torch.cuda.is_available() else "cpu").train(), tokenizer


def train(options: argparse.Namespace) -> None:
    torch.manual_seed(0)
    model, tokenizer = build(options)
    data = torch.tensor(tokenizer(options.content, verbose=False).input_ids)
    if len(data) <= options.length:
        sys.exit(f"{options.text} has {len(data)} tokens, and --length needs more than that.")

    optimizer = ro.Adam8bit(model, lr=options.lr, weight_decay=0.01)  # fused, on the CPU too
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / 5))
    extras = {"scheduler": scheduler}
    with ro.CheckpointManager(options.run, optimizer, model, extras=extras, keep_last=2) as run:
        report = run.resume(migrate=bool(options.add_tokens or options.add_layers))
        print(report, flush=True)
        for step in range(report.step + 1, options.steps + 1):
            starts = torch.randint(len(data) - options.length, (options.batch, 1))
            batch = data[starts + torch.arange(options.length)].to(model.device)
            loss = model(batch, labels=batch).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
            if step % options.save_every == 0 or step == options.steps:
                run.save(step)
                run.wait()  # leave this out to train on while the checkpoint is written
            print(f"step {step} loss {loss.item():.6f}", flush=True)


def life_cycle(options: argparse.Namespace) -> None:
    command = [sys.executable, *(word for word in sys.argv if word != "--life-cycle")]
    first_save, second_save = options.save_every, 2 * options.save_every
    print(f"== Train, and get killed after step {first_save + 1}", flush=True)
    with subprocess.Popen([*command, f"--steps={second_save}"], stdout=subprocess.PIPE) as job:
        for line in job.stdout or ():
            print(line.decode(), end="", flush=True)
            if line.startswith(f"step {first_save + 1} ".encode()):
                job.kill()
                break
        else:
            sys.exit(
                job.wait() or f"{options.run} is past that step already. Choose another --run."
            )
    print("== Resume", flush=True)
    subprocess.run([*command, f"--steps={second_save}"], check=True)
    counts = Counter(word for word in options.content.split() if len(word) > 5 and word.isalpha())
    words = [f" {word}" for word, _ in counts.most_common(4)]
    print(f"== Add the tokens {words} and a layer, and resume again", flush=True)
    edit = ["--add-layers=1", "--add-tokens", *words]
    subprocess.run([*command, f"--steps={3 * options.save_every}", *edit], check=True)


if __name__ == "__main__":
    arguments = parse()
    try:
        (life_cycle if arguments.life_cycle else train)(arguments)
    except ro.ResilientOptimError as error:
        sys.exit(f"{type(error).__name__}: {error}")
