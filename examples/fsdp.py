"""Train a sharded model, on any number of ranks, from wherever the last job stopped.

torchrun --standalone --nproc-per-node=2 examples/fsdp.py run 20
torchrun --standalone --nproc-per-node=3 examples/fsdp.py run 40
"""

from __future__ import annotations

import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import resilient_optim as ro
from resilient_optim.demo.language_model import LanguageModel, batch, tokens


def main(url: str, steps: int) -> None:
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    torch.manual_seed(0)
    model = LanguageModel()
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh)
    optimizer = ro.Adam8bit(model, lr=3e-3)
    torch.manual_seed(1 + dist.get_rank())  # each rank draws batches of its own
    text = tokens()

    with ro.CheckpointManager(
        url, optimizer, model, keep_last=2, every_steps=10, save_on_signals=True
    ) as run:
        step = start = run.resume().step
        while step < steps and not run.should_stop:
            step += 1
            optimizer.zero_grad()
            loss = model(batch(text, 8, 64))
            loss.backward()
            optimizer.step()
            run.maybe_save(step, {"loss": loss})
    if dist.get_rank() == 0:
        print(f"{dist.get_world_size()} ranks went from step {start} to {step}.")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main(sys.argv[1], int(sys.argv[2]))
    dist.destroy_process_group()
