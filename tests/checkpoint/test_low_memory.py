"""`low_memory`: verify everything, and then stream it in."""

import copy

import pytest
import torch

import resilient_optim as ro
from resilient_optim.live import restore
from resilient_optim.tensors import memory
from tests.support import Net, assert_same, everything, python, train


def trained(kind=ro.Adam8bit, steps=3, **options):
    model = Net(**options)
    train(model, optimizer := kind(model.named_parameters()), steps)
    return optimizer, model


def damage(folder):
    (file,) = folder.glob("optimizer-*")
    data = bytearray(file.read_bytes())
    data[len(data) * 2 // 3] ^= 1
    file.write_bytes(data)


@pytest.mark.filterwarnings("ignore::resilient_optim.ResilientOptimWarning")
@pytest.mark.parametrize(
    ("kind", "source"),
    [(kind, None) for kind in (ro.Adam8bit, ro.MADGRAD, ro.SM3, torch.optim.AdamW)]
    + [(ro.Adam8bit, torch.optim.AdamW), (torch.optim.AdamW, ro.Adam8bit)],
)
@pytest.mark.parametrize("vocabulary", [20, 26])
def test_it_gives_what_an_ordinary_load_gives(kind, source, vocabulary, tmp_path):
    ro.save(tmp_path, *trained(source or kind))
    first = trained(kind, 1, vocabulary=vocabulary)
    second = copy.deepcopy(first)
    ordinary = ro.load(tmp_path, *first, migrate=True, low_memory=False)
    streamed = ro.load(tmp_path, *second, migrate=True, low_memory=True)
    assert str(streamed) == str(ordinary)
    assert_same(everything(*second), everything(*first))


def test_damage_is_found_before_anything_changes(tmp_path):
    ro.save(tmp_path, *trained())
    damage(tmp_path)
    before = everything(*(live := trained(steps=1)))
    with pytest.raises(ro.CorruptCheckpointError):
        ro.load(tmp_path, *live, low_memory=True)
    assert_same(everything(*live), before)


@pytest.mark.parametrize("kind", [ro.Adam8bit, torch.optim.AdamW])
def test_after_a_failed_second_pass_it_neither_steps_nor_saves(kind, tmp_path, monkeypatch):
    saved = trained(kind)
    with ro.CheckpointManager(tmp_path, *saved) as run:
        run.save(1)
        run.save(2)
    optimizer, model = trained(kind, 1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 100)
    step = optimizer.step

    def verify_then_damage(parts, verify=restore.verify_all):
        verify(parts)
        damage(tmp_path / max(path.name for path in tmp_path.glob("step-*")))

    with ro.CheckpointManager(tmp_path, optimizer, model) as run:
        with monkeypatch.context() as patch:
            patch.setattr(restore, "verify_all", verify_then_damage)
            with pytest.raises(ro.PartialLoadError, match="partly loaded.*fails its checksum"):
                run.resume(low_memory=True)
        for use in optimizer.step, lambda: run.save(3), lambda: ro.rebind(optimizer, model):
            with pytest.raises(ro.PartialLoadError):
                use()
        run.resume(step=1, low_memory=True)
    assert optimizer.step is step
    assert_same(everything(optimizer, model)["state"], everything(*saved)["state"])
    train(model, optimizer, 1, scheduler)


@pytest.mark.filterwarnings("error::resilient_optim.ResilientOptimWarning")
def test_by_default_it_is_taken_only_if_a_copy_would_not_fit(tmp_path, monkeypatch):
    ro.save(tmp_path, *(live := trained()))
    monkeypatch.setattr(restore, "_STREAMING_BYTES", 100)
    ro.load(tmp_path, *live)
    monkeypatch.setattr(restore, "available", lambda _: 1000)
    with pytest.warns(ro.ResilientOptimWarning, match="streamed in"):
        ro.load(tmp_path, *live)
    ro.load(tmp_path, *live, low_memory=True)
    monkeypatch.delattr(restore, "verify_all")
    ro.load(tmp_path, *live, low_memory=False)
    with pytest.raises(ro.InvalidArgumentError, match="low_memory"):
        ro.load(tmp_path, *live, low_memory="yes")


@pytest.mark.parametrize(
    ("line", "folder", "limit", "use"),
    [
        ("0::/job/step", "job", "memory.max", "anon"),
        ("4:memory:/job/step", "memory/job", "memory.limit_in_bytes", "total_rss"),
    ],
)
def test_a_jobs_limit_counts(line, folder, limit, use, tmp_path, monkeypatch):
    (tmp_path / "own").write_text(f"1:cpu:/\n{line}\n")
    for path, size in (tmp_path / folder, "9000"), (tmp_path / folder / "step", "max"):
        path.mkdir(parents=True)
        (path / limit).write_text(f"{size}\n")
        (path / "memory.stat").write_text(f"file 7000\n{use} 1000\n")
    monkeypatch.setattr(memory, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    assert memory.available(sharing=4) == 2000


MEASURED = """
import re, sys, torch, resilient_optim as ro
def peak(key):
    return int(re.search(key + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) >> 10
model = torch.nn.Linear(8192, 8192, bias=False)
optimizer = ro.Lion(model, state_format="bf16")
model.weight.grad = model.weight.detach()
optimizer.step()
ro.save(sys.argv[1], optimizer, model)
optimizer.step()
before = peak("VmRSS")
open("/proc/self/clear_refs", "w").write("5")
ro.load(sys.argv[1], optimizer, model, low_memory=True)
print(peak("VmHWM") - before)
"""


def test_it_holds_no_whole_tensor(tmp_path):
    assert int(python("-c", MEASURED, tmp_path)) < 128  # MiB, of a weight of 256
