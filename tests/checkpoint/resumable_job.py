"""`python -m tests.checkpoint.resumable_job DIRECTORY` takes each run there from step 10 to 20."""

import random
import sys
from pathlib import Path

import numpy as np
import torch

import resilient_optim as ro
from resilient_optim.demo.language_model import LanguageModel, batch, tokens

KINDS = {
    "Adam8bit": lambda model: ro.Adam8bit(model, lr=1e-2, weight_decay=0.1),
    "AdamW": lambda model: ro.AdamW(model.parameters(), lr=1e-2, backend="torch"),
    "stock": lambda model: torch.optim.AdamW(model.parameters(), lr=1e-2),
}


def job(kind, stop, load=None, save=None):
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(1 if load else 0)
    model = LanguageModel(layers=1, dropout=0.1).bfloat16()
    optimizer = KINDS[kind](model)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=30)
    extras = {"scheduler": scheduler}
    done = ro.load(load, optimizer, model, extras=extras).step if load else 0
    data = tokens()
    for _ in range(done, stop):
        optimizer.zero_grad()
        model(batch(data, random.randint(1, 3), np.random.randint(8, 16))).backward()
        optimizer.step()
        scheduler.step()
    ro.save(save, optimizer, model, step=stop, extras=extras)


if __name__ == "__main__":
    for name in KINDS:
        job(name, 20, load=Path(sys.argv[1], name, "half"), save=Path(sys.argv[1], name, "resumed"))
