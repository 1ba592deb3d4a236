"""The job that the demo starts and kills: `python -m ...job DIRECTORY LAST_STEP [edit]`."""

from __future__ import annotations

import sys
from pathlib import Path

import torch
from torch.optim.lr_scheduler import LambdaLR

from ..algos.adam import Adam8bit
from ..checkpoint.loading import load
from ..checkpoint.saving import save
from ..checkpoint.weights import read_weights
from .language_model import Block, LanguageModel, batch, tokens

WORDS = (" the", " of", " is", " and", "tion", "ing", " object", " class")
SAVE_EVERY = 50


def run(checkpoint: Path, last_step: int, edit: bool) -> None:
    torch.manual_seed(0)
    model = LanguageModel(dropout=0.05)
    if edit:
        # Edit the trained weights, so that the load can recognise the moved layer by its values.
        model.load_state_dict(read_weights(checkpoint))
        model.add_tokens(len(WORDS))
        model.layers.insert(1, Block(64, 4, 256, dropout=0.05).silence())
    data = tokens(WORDS if edit else ())
    optimizer = Adam8bit(model, lr=4e-3, weight_decay=0.01)
    scheduler = LambdaLR(optimizer, lambda step: min((step + 1) / 20, 1 - step / 400))
    extras = {"scheduler": scheduler}

    done = 0
    if (checkpoint / "manifest.json").exists():
        report = load(checkpoint, optimizer, model, extras=extras, migrate=edit)
        print(report, flush=True)
        done = report.step
    for step in range(done + 1, last_step + 1):
        loss = model(batch(data, 16, 64))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        saving = step % SAVE_EVERY == 0
        if saving:
            save(checkpoint, optimizer, model, step=step, extras=extras, overwrite=True)
        print(f"step {step} loss {loss.item()!r}{' saved' if saving else ''}", flush=True)


if __name__ == "__main__":
    run(Path(sys.argv[1]), int(sys.argv[2]), edit="edit" in sys.argv[3:])
