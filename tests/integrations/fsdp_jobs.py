"""Jobs under the three libraries' real FSDP2, on gloo ranks that fork from one interpreter.

As a script, it runs the checks that are named, or all, and writes each one's outcome to a file.
"""

import json
import os
import signal
import sys
import traceback
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from accelerate import Accelerator, FullyShardedDataParallelPlugin, PartialState
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import DistributedType
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import distributed, nn
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, PrinterCallback, Trainer, TrainerCallback

import resilient_optim as ro
from resilient_optim.integrations.accelerate import ResilientAccelerator
from resilient_optim.integrations.lightning import ResilientModelParallelStrategy
from tests.integrations import jobs, test_accelerate, test_lightning
from tests.integrations.jobs import DATA, llama, lora
from tests.integrations.test_trainer import Scores
from tests.s3_servers import HOST, free_port
from tests.support import Net, actions, assert_same, shake, state_of

CHECKS = {}
"""By name: the launch that it shares, and the function that every rank runs."""
LAUNCHES = {"killed": 2, "deepspeed": 2, "two": 2, "three": 3}
"""In order, with their ranks. The checks of a later one take up an earlier one's files."""


def on(launch, *cases):
    def register(check):
        named = {f"{check.__name__}[{case}]": partial(check, case=case) for case in cases}
        CHECKS.update({n: (launch, f) for n, f in (named or {check.__name__: check}).items()})
        return check

    return register


def allow_fsdp_on_cpus():
    """Accelerate turns FSDP on only for accelerators, and otherwise falls back to DDP."""
    original = AcceleratorState.__init__

    def with_fsdp(self, *args, **kwargs):
        original(self, *args, **kwargs)
        if kwargs.get("fsdp_plugin") and self.distributed_type == DistributedType.MULTI_CPU:
            self.distributed_type = DistributedType.FSDP
            PartialState._shared_state["distributed_type"] = DistributedType.FSDP
            self.fsdp_plugin = kwargs["fsdp_plugin"]

    AcceleratorState.__init__ = with_fsdp


def reset_accelerate():
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    for name in ("ACCELERATE_MIXED_PRECISION", "FSDP_CPU_RAM_EFFICIENT_LOADING"):
        os.environ.pop(name, None)


def whole(model, *optimizers):
    """The gathered weights and state, of a model that must really be sharded."""
    state = {k: v for optimizer in optimizers for k, v in state_of(optimizer, model).items()}
    weights = {}
    for name, param in model.state_dict().items():
        weights[name] = param.full_tensor() if isinstance(param, DTensor) else param.clone()
    for param in model.parameters():
        assert isinstance(param, DTensor) and param.device_mesh.size() > 1
    return {"weights": weights, "state": state}


def files(folder):
    distributed.barrier()
    return sorted(each.name for each in folder.iterdir())


# The Trainer

NO_FSDP = {"fsdp": None, "fsdp_config": None}


def trainer(model, folder, optimizer="Adam8bit", fsdp=(), args=(), kind=None, **options):
    """Two ranks and three take the same six examples in a step."""
    reset_accelerate()
    config = {"transformer_layer_cls_to_wrap": ["LlamaDecoderLayer"], **dict(fsdp)}
    batch = 6 // int(os.environ["WORLD_SIZE"])
    usual = {"per_device_train_batch_size": batch, "seed": int(os.environ["RANK"]), "data_seed": 0}
    usual |= {"ddp_backend": "gloo", "fsdp": True, "fsdp_config": config, "max_steps": 4}
    args = jobs.arguments(folder, **usual | dict(args))
    if kind:
        made = kind(model, args, train_dataset=DATA, **options)
    else:
        made = jobs.trainer(model, args, optimizer, **options)
    made.remove_callback(PrinterCallback)
    if config.get("cpu_offload"):  # only a machine with an accelerator has pinned memory
        made.accelerator.state.fsdp_plugin.cpu_offload.pin_memory = False
    return made


def trained(*given, resume=None, **options):
    made = trainer(*given, **options)
    made.train(resume)
    distributed.barrier()
    return made


def outcome(made):
    return whole(made.model, made.optimizer) | {"step": made.state.global_step}


def resumes_exactly(folder, build=llama, *optimizer, **options):
    expected = outcome(trained(build(), folder / "a", *optimizer, **options))
    resumed = trained(
        build(), folder / "b", *optimizer, **options, resume=folder / "a/checkpoint-2"
    )
    assert set(resumed.resume_report.counts()) == {"kept"}
    assert not resumed.resume_report.warnings
    assert_same(outcome(resumed), expected)
    start = build().state_dict()
    moved = [not torch.equal(v.float(), start[k].float()) for k, v in expected["weights"].items()]
    assert sum(moved) == len(expected["state"]) + build().config.tie_word_embeddings
    return expected


class AtStart(TrainerCallback):
    def on_train_begin(self, args, state, control, model, optimizer, **others):
        self.loaded = whole(model, optimizer)


@on("killed")
def the_trainer_is_killed_in_a_background_save(folder):
    class Keep(TrainerCallback):
        def on_save(self, args, state, control, model, optimizer, **others):
            if state.global_step == 2:
                torch.save(whole(model, optimizer), folder / f"step-2-{args.process_index}.pt")

    def die_at_the_commit(event, details):
        if event == "open" and "checkpoint-4/manifest.json." in str(details[0]):
            while not (folder / "run/checkpoint-4/trainer_state.json").exists():
                pass
            for rank in pids:
                os.kill(rank, signal.SIGKILL)

    args = {"max_steps": 6, "save_total_limit": 1}
    made = trainer(llama(), folder / "run", args=args, background=True, callbacks=[Keep()])
    distributed.all_gather_object(pids := [0, 0], os.getpid())
    pids.reverse()
    sys.addaudithook(die_at_the_commit)
    made.train()
    raise AssertionError("It was not killed.")


@on("three")
def the_killed_trainer_resumes_on_three_with_added_tokens(folder):
    killed = folder.parent / "the_trainer_is_killed_in_a_background_save"
    assert files(killed / "run") == ["checkpoint-2", "checkpoint-4"]
    model, start = llama(seed=1), AtStart()
    model.resize_token_embeddings(53, mean_resizing=False)
    new_rows = {name: tensor[48:].clone() for name, tensor in model.state_dict().items()}
    options = {"args": {"max_steps": 6}, "resume": True}
    with pytest.raises(ro.MismatchError, match="embed_tokens"):
        trained(llama(vocab_size=53), killed / "run", **options)
    with pytest.warns(ro.ResilientOptimWarning, match="checkpoint-4. Its save was cut short"):
        made = trained(model, killed / "run", **options, migrate=True, callbacks=[start])
    grown = ("model.embed_tokens.weight", "lm_head.weight")
    assert actions(made.resume_report) == dict.fromkeys(grown, "resized")
    assert "trainer_state" not in str(made.resume_report.warnings)
    saved = torch.load(killed / "step-2-0.pt")
    for name, tensor in saved["weights"].items():
        expected = torch.cat([tensor, new_rows[name]]) if name in grown else tensor
        assert_same(start.loaded["weights"][name], expected)
        for slot in ("exp_avg", "exp_avg_sq"):
            loaded = start.loaded["state"][name][slot][: len(tensor)]
            before = saved["state"][name][slot]
            assert_same(loaded, before)
    assert made.state.global_step == 6
    assert_same(ro.read_weights(killed / "run"), outcome(made)["weights"])


@on("two", "Automagic", "Trion", "AdamMini")
def an_optimizer_trains_as_under_ddp_and_resumes(folder, case):
    """Accelerate shards the parameters after the optimizer has looked at them."""
    options = {"name": case, "backend": "torch"} | ({"rank": 8} if case == "Trion" else {})
    expected = resumes_exactly(folder, llama, options, model_files=False)
    with mock.patch.dict(os.environ, ACCELERATE_USE_FSDP="false"):
        replicated = trained(
            llama(), folder / "ddp", options, args=NO_FSDP | {"save_strategy": "no"}
        )
    torch.testing.assert_close(
        replicated.model.state_dict(), expected["weights"], atol=1e-6, rtol=0
    )


SETTINGS = {
    "mixed precision": {"build": lambda: llama().bfloat16(), "args": {"bf16": True}},
    "CPU offload": {
        "fsdp": {"cpu_offload": True},
        "args": {"gradient_accumulation_steps": 2},
        "low_memory": True,
    },
    "tied, loaded on one rank": {
        "build": partial(llama, tie_word_embeddings=True),
        "fsdp": {"cpu_ram_efficient_loading": True, "activation_checkpointing": True},
    },
}


@on("two", *SETTINGS)
def the_trainer_resumes_with(folder, case):
    expected = resumes_exactly(
        folder, **SETTINGS[case], optimizer={"name": "Adam8bit", "backend": "numba"}
    )
    loaded = AutoModelForCausalLM.from_pretrained(folder / "a/checkpoint-4", dtype=torch.float32)
    assert_same(loaded.state_dict(), expected["weights"])
    shards = [name for name in files(folder / "a/checkpoint-4") if name.startswith("optimizer-")]
    assert len(shards) == 2, shards


@on("two", "FULL_STATE_DICT", "SHARDED_STATE_DICT")
def the_trainer_resumes_a_lora(folder, case):
    options = {"fsdp": {"state_dict_type": case}, "args": {"bf16": True}}
    expected = resumes_exactly(folder, lambda: lora(llama()), **options)
    saved = folder / "a/checkpoint-4"
    assert_same(ro.read_weights(saved), {k: expected["weights"][k] for k in expected["state"]})
    assert "adapter_config.json" in files(saved)
    assert ("adapter_model.safetensors" in files(saved)) == (case == "FULL_STATE_DICT")


@on("three")
def a_lora_resumes_on_three_with_a_higher_rank(folder):
    saved = folder.parent / "the_trainer_resumes_a_lora[SHARDED_STATE_DICT]/a/checkpoint-2"
    start = AtStart()
    model = lora(llama(), rank=8, lora_alpha=16)
    made = trained(model, folder, resume=saved, migrate=True, callbacks=[start])
    assert set(made.resume_report.counts()) == {"resized"}
    for name, before in ro.read_weights(saved).items():
        assert_same(start.loaded["weights"][name][: len(before), : before.shape[1]], before)


@on("two")
def the_trainer_loads_the_best_model(folder):
    class Best(Scores):
        def on_evaluate(self, args, state, control, metrics, model, **others):
            metrics["eval_loss"] = abs(state.global_step - 2)
            if state.global_step == 2:
                self.best = whole(model)

    args = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
    options = {"eval_dataset": DATA[:2], "callbacks": [best := Best()], "background": True}
    made = trained(llama(), folder, args=args | {"save_total_limit": 1}, **options)
    assert_same(whole(made.model), best.best)
    assert files(folder) == ["checkpoint-2"]


@on("two", "FULL_STATE_DICT", "SHARDED_STATE_DICT")
def a_stock_trainers_folder_resumes(folder, case):
    options = {"fsdp": {"state_dict_type": case}, "args": {"optim": "adamw_torch"}}
    expected = outcome(trained(llama(), folder / "a", kind=Trainer, **options))
    resumed = trained(llama(1), folder / "b", None, **options, resume=folder / "a/checkpoint-2")
    assert_same(outcome(resumed), expected)


@on("two")
def fsdp1_is_refused(folder):
    with pytest.raises(ro.InvalidArgumentError, match="FSDP1 .*'version': 2"):
        trainer(llama(), folder, fsdp={"version": 1, "sync_module_states": "false"})
    reset_accelerate()
    plugin = FullyShardedDataParallelPlugin(fsdp_version=1, sync_module_states=False)
    with pytest.raises(ro.InvalidArgumentError, match="FSDP1 .* fsdp_version=2"):
        ResilientAccelerator(cpu=True, fsdp_plugin=plugin).prepare(Net())


# From DeepSpeed

STEADY = {"logging_steps": 1, "optim": "adamw_torch", "seed": 0, "max_steps": 4, "warmup_steps": 1}
STEADY |= {"dataloader_drop_last": True, "weight_decay": 0.1, "learning_rate": 1e-2}


def steady_llama(seed=0):
    """Without dropout, which would differ with the number of ranks."""
    model = llama(seed)
    model.model.layers[0].self_attn.attention_dropout = 0.0
    return model


def logged(folder, key):
    history = json.loads((folder / "checkpoint-4/trainer_state.json").read_text())["log_history"]
    return torch.tensor([entry[key] for entry in history if "loss" in entry])


@on("deepspeed", "the Trainer's schedule", "its own schedule")
def deepspeed_trains(folder, case):
    os.environ["ACCELERATE_USE_FSDP"] = "false"
    automatic = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_clipping")
    config = dict.fromkeys(automatic, "auto") | {"zero_optimization": {"stage": 3}}
    config["zero_optimization"] |= {"reduce_bucket_size": 50_000, "stage3_prefetch_bucket_size": 0}
    if case == "its own schedule":
        limits = dict.fromkeys(("warmup_max_lr", "warmup_num_steps", "total_num_steps"), "auto")
        config["scheduler"] = {"type": "WarmupDecayLR", "params": limits}
    args = (
        STEADY
        | {
            "deepspeed": config,
        }
        | NO_FSDP
    )
    with pytest.raises(ro.InvalidArgumentError, match="DeepSpeed .* resumes DeepSpeed's"):
        trainer(steady_llama(), folder, args=args)
    trained(steady_llama(), folder, kind=Trainer, args=args)
    assert "global_step2" in files(folder / "checkpoint-2")


@on("three", "torch.optim.AdamW", "Adam8bit")
def a_deepspeed_trainer_goes_on_under_fsdp2(folder, case):
    theirs = folder.parent / "deepspeed_trains[the Trainer's schedule]"
    made = trained(steady_llama(1), folder, case, args=STEADY, resume=theirs / "checkpoint-2")
    assert set(made.resume_report.counts()) <= {"kept", "converted"}
    tolerance = 1e-3 if case == "Adam8bit" else 1e-5
    torch.testing.assert_close(
        logged(folder, "loss"), logged(theirs, "loss"), atol=tolerance, rtol=0
    )
    assert_same(logged(folder, "learning_rate"), logged(theirs, "learning_rate"))
    expected = ro.read_weights(theirs / "checkpoint-4")
    torch.testing.assert_close(outcome(made)["weights"], expected, atol=tolerance * 5, rtol=0)


@on("three")
def deepspeeds_own_schedule_is_replaced(folder):
    saved = folder.parent / "deepspeed_trains[its own schedule]/checkpoint-2"
    with pytest.warns(ro.ResilientOptimWarning, match="DeepSpeed's own.* step 2"):
        trained(steady_llama(1), folder, args=STEADY, resume=saved)
    assert logged(folder, "learning_rate")[2:].tolist() == pytest.approx([2e-2 / 3, 1e-2 / 3])


# Accelerate


def job(vocabulary=20, offload=False, state_dict_type=None, **options):
    reset_accelerate()
    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2,
        cpu_offload=CPUOffloadPolicy(pin_memory=False) if offload else False,
        state_dict_type=state_dict_type,
    )
    torch.manual_seed(0)
    model = Net(vocabulary=vocabulary)
    model.norm = nn.LayerNorm(32)  # running statistics would differ among the ranks
    made = test_accelerate.Job(model=model, fsdp_plugin=plugin, **options)
    torch.manual_seed(distributed.get_rank())
    return made


@on("two", "plain", "bf16, offloaded, in the background")
def accelerate_resumes(folder, case):
    more = case != "plain"
    options = {"offload": more, "mixed_precision": "bf16" if more else "no"}
    first = job(**options).train(3)
    first.accelerator.save_state(folder, background=more)
    expected = whole(first.train(3).model, first.optimizer)
    first.accelerator.wait_for_save()
    resumed = job(**options)
    resumed.accelerator.load_state(folder)
    assert_same(whole(resumed.train(3).model, resumed.optimizer), expected)
    assert resumed.counter.value == 6


@on("two", "FULL_STATE_DICT", "SHARDED_STATE_DICT")
def a_plain_accelerators_folder_resumes(folder, case):
    options = {"optimizer": torch.optim.AdamW, "state_dict_type": case}
    first = job(kind=Accelerator, **options).train(3)
    first.accelerator.save_state(str(folder))
    expected = whole(first.train(3).model, first.optimizer)
    resumed = job(**options)
    resumed.accelerator.load_state(folder)
    assert_same(whole(resumed.train(3).model, resumed.optimizer), expected)


def assert_grown(loaded, saved, grown):
    for name, tensor in ro.read_weights(saved).items():
        assert_same(loaded["weights"][name][: len(tensor)], tensor)
    for name, slots in ro.read_state(saved).items():
        assert_same(loaded["state"][name]["exp_avg"][: len(slots["exp_avg"])], slots["exp_avg"])
    assert len(loaded["weights"][grown]) == 25


@on("three")
def accelerate_resumes_on_three_with_added_tokens(folder):
    saved, made = folder.parent / "accelerate_resumes[plain]", job(vocabulary=25)
    assert actions(made.accelerator.load_state(saved, migrate=True)) == {"embed.weight": "resized"}
    assert_grown(whole(made.model, made.optimizer), saved, "embed.weight")
    made.train(1)


# Lightning


class Sharded(test_lightning.Pair):
    offload = False

    def configure_model(self):
        self.net.norm = nn.LayerNorm(32)
        options = {"offload_policy": CPUOffloadPolicy(pin_memory=False)} if self.offload else {}
        for module in (self.net.a, self.net, self.critic):
            fully_shard(module, mesh=self.device_mesh["data_parallel"], **options)

    def on_train_start(self):
        self.loaded = whole(self, *self.trainer.optimizers)


def fit(module, *given, kind=ResilientModelParallelStrategy, precision="32-true", **options):
    ranks = distributed.get_world_size()
    strategy = kind(data_parallel_size=ranks, tensor_parallel_size=1, **options)
    made = test_lightning.fit(module, *given, strategy=strategy, devices=ranks, precision=precision)
    return made, whole(module, *made.optimizers) | {"step": made.global_step}


def pair(*args, offload=False, **kwargs):
    torch.manual_seed(0)
    module = Sharded(*args, **kwargs)
    module.offload = offload
    torch.manual_seed(distributed.get_rank())
    return module


@on("two", "plain", "bf16, offloaded, in the background")
def lightning_resumes(folder, case):
    more = case != "plain"
    options = {"background": more, "precision": "bf16-mixed" if more else "32-true"}
    _, expected = fit(pair(offload=more), folder / "a", 3, **options)
    module = pair("cab", swapped=True, offload=more)
    made, resumed = fit(module, folder / "b", 3, folder / "a/epoch=0.ckpt", **options)
    assert_same(resumed, expected)
    assert made.strategy.resume_report.counts() == {"kept": 11}
    assert_same(ro.read_weights(folder / "b/epoch=2.ckpt"), expected["weights"])


class Split(test_lightning.Pair):
    def configure_model(self):
        self.net.norm = nn.LayerNorm(32)
        plan = {"a": ColwiseParallel(), "b": RowwiseParallel()}
        parallelize_module(self.net, self.device_mesh["tensor_parallel"], plan)


@on("two")
def lightning_resumes_under_tensor_parallelism(folder):
    def run(name, *resume):
        torch.manual_seed(0)
        options = {"strategy": ResilientModelParallelStrategy(), "devices": 2}
        made = test_lightning.fit(module := Split(stock=True), folder / name, 2, *resume, **options)
        assert module.net.b.weight.placements == (Shard(1),)
        made.validate(loaded := Split(), data, folder / name / "epoch=1.ckpt", verbose=False)
        assert_same(loaded.net.b.weight.full_tensor(), weight := module.net.b.weight.full_tensor())
        return {"weight": weight, "state": state_of(made.optimizers[0], module)}

    data = DataLoader(test_lightning.TOKENS, 24)
    expected = run("a")
    assert_same(run("b", folder / "a/epoch=0.ckpt"), expected)


@on("two")
def lightning_evaluates_a_checkpoint(folder):
    made, expected = fit(pair(), folder, 1)
    made.save_checkpoint(folder / "weights.ckpt", weights_only=True)
    for name in ("epoch=0.ckpt", "weights.ckpt"):
        made.validate(module := pair(), DataLoader(test_lightning.TOKENS, 8), folder / name, False)
        assert_same(whole(module)["weights"], expected["weights"])
    with pytest.raises(ro.MismatchError, match="net.embed.weight"):
        made.validate(
            pair(vocabulary=25), DataLoader(test_lightning.TOKENS), folder / "epoch=0.ckpt"
        )


@on("two", "folder", "file")
def lightnings_own_checkpoint_resumes(folder, case):
    stock = {"kind": ModelParallelStrategy, "save_distributed_checkpoint": case == "folder"}
    first, expected = fit(pair(stock=True), folder / "a", 1, **stock)
    made, _ = fit(module := pair(stock=True), folder / "b", 2, folder / "a/epoch=0.ckpt")
    assert_same(module.loaded | {"step": first.global_step}, expected)
    assert [each.scheduler.last_epoch for each in made.lr_scheduler_configs] == [4, 4]


@on("three")
def lightning_resumes_on_three_with_added_tokens(folder):
    saved = folder.parent / "lightning_resumes[plain]/a/epoch=0.ckpt"
    made, _ = fit(module := pair(vocabulary=25), folder, 2, saved, migrate=True)
    assert actions(made.strategy.resume_report) == {"net.embed.weight": "resized"}
    assert_grown(module.loaded, saved, "net.embed.weight")


# Launching


def rank_main(root, checks):
    """After a failure the ranks are out of step, so the rest of the launch does not run."""
    distributed.init_process_group("gloo")
    for name, check in checks.items():
        (root / name).mkdir(exist_ok=True)
        try:
            check(root / name)
        except BaseException:
            (root / f"{name}.{os.environ['RANK']}.failed").write_text(traceback.format_exc())
            return 1
        (root / f"{name}.{os.environ['RANK']}.passed").touch()
    return 0


def launch(root, ranks, checks):
    shared = {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "MASTER_PORT": free_port()}
    children = []
    for rank in range(ranks):
        if child := os.fork():
            children.append(child)
            continue
        own = shared | {"RANK": rank, "LOCAL_RANK": rank}
        os.environ.update({name: str(value) for name, value in own.items()})
        signal.alarm(500)
        try:
            os._exit(rank_main(root, checks))
        finally:
            os._exit(2)
    return [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]


if __name__ == "__main__":
    os.environ.update(MASTER_ADDR=HOST, TORCHELASTIC_RUN_ID="tests", GROUP_RANK="0")
    os.environ.update(GLOO_SOCKET_IFNAME="lo" if sys.platform == "linux" else "lo0")
    os.environ.update(ACCELERATE_USE_FSDP="true", FSDP_VERSION="2", HF_HUB_OFFLINE="1")
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # use gloo, and build no C++
    allow_fsdp_on_cpus()
    shake(model := lora(llama()), ro.Adam8bit(model))  # the ranks inherit what this imports
    root, wanted = Path(sys.argv[1]), sys.argv[2:] or [""]
    for title, ranks in LAUNCHES.items():
        own = {name: check for name, (at, check) in CHECKS.items() if at == title}
        own = {name: own[name] for name in own if any(word in name for word in wanted)}
        while own:  # anew after a failure, with the checks that have not run
            if launch(root, ranks, own) == [-signal.SIGKILL] * ranks and title == "killed":
                for rank in range(ranks):
                    (root / f"{next(iter(own))}.{rank}.passed").touch()
            own = {name: own[name] for name in list(own)[1:] if not (root / name).exists()}
