"""Checkpoints from the real DeepSpeed on gloo ranks, each with the values that it reports."""

import copy
import os
from argparse import Namespace
from functools import partial
from unittest import mock

os.environ["DS_ACCELERATOR"] = "cpu"

import bitsandbytes
import deepspeed
import torch
import torch.distributed as dist
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state
from transformers import Trainer

import resilient_optim as ro
from tests.integrations.jobs import DATA, arguments, llama
from tests.serialization.foreign.zero_model import (
    BATCH,
    LAST,
    OPTIONS,
    SAVED_AT,
    Tiny,
    batch,
    groups,
    mean_over_ranks,
    schedule,
)
from tests.support import assert_same

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # use gloo, and build no C++
MOMENTS = ("exp_avg", "exp_avg_sq")
BUCKETS = {"reduce_bucket_size": 50_000, "allgather_bucket_size": 50_000}
STAGE_3 = {"stage": 3, "sub_group_size": 1000, "stage3_prefetch_bucket_size": 0}


def as_launched():
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)


def reported(engine, slots=MOMENTS):
    # Below stage 3 its accessors know only the first group's state, until it is linked again.
    getattr(engine.optimizer, "_relink_hp_params_optimizer_state", bool)()
    truth = {}
    for name, param in engine.module.named_parameters():
        if param.requires_grad:
            truth[f"{name}/master"] = safe_get_full_fp32_param(param).clone()
            for slot in slots:
                truth[f"{name}/{slot}"] = safe_get_full_optimizer_state(param, slot).clone()
    return truth


def job(
    folder, zero, kind=torch.optim.AdamW, last=SAVED_AT, slots=MOMENTS, reloads=False, **config
):
    as_launched()
    model = Tiny()
    optimizer = kind(groups(model), **OPTIONS)
    config |= {
        "train_batch_size": BATCH,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": zero | BUCKETS,
    }
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=optimizer,
        lr_scheduler=schedule(optimizer),
        config=config,
        dist_init_required=False,
    )
    losses = []
    for step in range(last):
        loss = engine(batch(step))
        engine.backward(loss)
        engine.step()
        losses.append(mean_over_ranks(loss))
        if step + 1 in (SAVED_AT - 1, SAVED_AT):
            engine.save_checkpoint(folder / "run", client_state={"epoch": 2, "args": Namespace()})
            truth = reported(engine, slots)
    if reloads:
        before = copy.deepcopy(optimizer.state_dict()["state"])
        assert "exp_avg::codes" in before[0]
        engine.backward(engine(batch(last)))
        engine.step()
        engine.load_checkpoint(folder / "run")
        assert_same(optimizer.state_dict()["state"], before)
    if dist.get_rank() == 0:
        torch.save({"state": truth, "losses": losses[SAVED_AT:]}, folder / "truth")
    engine.destroy()


def check_stage_1(folder):
    job(folder, {"stage": 1}, bf16={"enabled": True}, data_types={"grad_accum_dtype": "fp32"})


def check_stage_2(folder):
    job(folder, {"stage": 2, "parameter_alignment": True}, bf16={"enabled": True})


def check_stage_3(folder):
    job(folder, STAGE_3, last=LAST)


def check_8_bits(folder):
    job(folder, {"stage": 2}, partial(bitsandbytes.optim.AdamW8bit, min_8bit_size=999), slots=())


@mock.patch("resilient_optim.schema.slots.MIN_BANDED", 999)  # the partitions are small
def check_our_8_bits(folder):
    job(folder, {"stage": 2}, partial(ro.Adam8bit, backend="torch"), slots=(), reloads=True)


def check_trainer(folder):
    as_launched()
    config = {"train_micro_batch_size_per_gpu": "auto", "zero_optimization": STAGE_3 | BUCKETS}
    args = arguments(
        folder / "run", max_steps=2, deepspeed=config, ddp_backend="gloo", optim="adamw_torch"
    )
    trainer = Trainer(llama(tie_word_embeddings=True), args, train_dataset=DATA)
    trainer.train()
    truth = reported(trainer.model_wrapped)
    if dist.get_rank() == 0:
        torch.save({"state": truth}, folder / "truth")
