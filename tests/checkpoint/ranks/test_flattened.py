"""A model whose values and state lie in DeepSpeed's or FSDP1's flat buffers is refused."""

import os

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel

import resilient_optim as ro
from tests.checkpoint.ranks.jobs import on_ranks, stock


def assert_refused(folder, match, *objects):
    with pytest.raises(ro.InvalidArgumentError, match=match):
        ro.save(folder / "refused", *objects)
    with pytest.raises(ro.InvalidArgumentError, match=match):
        ro.load(folder / "plain", *objects)
    assert not (folder / "refused").exists()


def flattened(folder):
    os.environ.update(DS_ACCELERATOR="cpu", RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # use gloo, and build no C++
    for stage in range(4):
        optimizer = ro.Adam8bit(model := nn.Linear(64, 64), backend="torch")
        config = {
            "train_batch_size": 4,
            "zero_optimization": {"stage": stage},
            "zero_allow_untested_optimizer": True,
        }
        engine, wrapper, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        engine.backward(engine(torch.randn(4, 64)).square().mean())
        engine.step()
        if stage == 0:
            ro.save(folder / "plain", optimizer, model)
            continue
        for objects in ((optimizer, model), (optimizer,), (wrapper, engine), (wrapper,)):
            assert_refused(folder, "DeepSpeed.*save_checkpoint", *objects)
        for option in ({"max_grad_norm": 1.0}, {"step_in_backward": True}):
            optimizer = ro.AdamW(model := nn.Linear(64, 64), backend="torch", **option)
            engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
            with pytest.raises(ro.InvalidArgumentError, match="gradient_clipping"):
                engine.backward(engine(torch.randn(4, 64)).square().mean()), engine.step()
            assert not optimizer.optim_steps
    for keep in (True, False):
        cpu = torch.device("cpu")
        model = FullyShardedDataParallel(nn.Linear(64, 64), use_orig_params=keep, device_id=cpu)
        for objects in ((stock(model), model), (stock(model),)):
            assert_refused(folder, "FullyShardedDataParallel.*fully_shard", *objects)


def test_zero_and_fsdp1_are_refused(tmp_path):
    on_ranks(1, flattened, tmp_path)
    assert set(ro.read_state(tmp_path / "plain")) == {"weight", "bias"}
