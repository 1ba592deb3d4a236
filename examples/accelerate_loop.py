"""An Accelerate loop with bf16 and accumulation, resumed with a wider hidden layer.

python examples/accelerate_loop.py [FOLDER_OR_URL]
"""

import sys
import tempfile

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import resilient_optim as ro
from resilient_optim.integrations.accelerate import ResilientAccelerator


def train(location: str, width: int, epochs: int, *, resume: bool) -> None:
    accelerator = ResilientAccelerator(mixed_precision="bf16", gradient_accumulation_steps=2)
    inputs = torch.randn(256, 32, generator=torch.Generator().manual_seed(0))
    loader = DataLoader(TensorDataset(inputs, inputs.sin()), batch_size=16, shuffle=True)
    model = nn.Sequential(nn.Linear(32, width), nn.GELU(), nn.Linear(width, 32))
    optimizer = ro.Adam8bit(model, lr=1e-2)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

    done = 0
    if resume:
        report = accelerator.load_state(location, migrate=True)
        accelerator.print(report)
        done = report.step
    for epoch in range(done + 1, epochs + 1):
        for x, y in loader:
            with accelerator.accumulate(model):
                loss = nn.functional.mse_loss(model(x), y)
                accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
        accelerator.save_state(location, step=epoch)
        accelerator.print(f"epoch {epoch}: loss {loss.item():.3f}")


def main(location: str) -> None:
    train(location, width=64, epochs=3, resume=False)
    train(location, width=96, epochs=6, resume=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1] if sys.argv[1:] else scratch)
