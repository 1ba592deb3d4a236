"""Whatever is wrong with the input, the answer is one line that names the cause."""

import argparse
import os
import pickle
import random
import subprocess

import pytest
import torch

from resilient_optim.schema.errors import (
    CheckpointNotFoundError,
    CorruptCheckpointError,
    ResilientOptimError,
    UnsupportedFormatError,
)
from resilient_optim.serialization import foreign
from tests.serialization.foreign.cases import FIXTURES, Twins, copy_of, train, values

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 297715\n"
OPTIMIZER = FIXTURES / "torch_named" / "optimizer.pt"


def assert_refused(path, error, cause):
    with pytest.raises(error, match=cause) as caught:
        values(foreign.read(path))
    assert "\n" not in str(caught.value)


def test_nothing_there(tmp_path):
    assert_refused(tmp_path, CheckpointNotFoundError, "empty folder")
    assert_refused(tmp_path / "absent", CheckpointNotFoundError, "no checkpoint")
    (tmp_path / "notes.txt").touch()
    assert_refused(tmp_path, UnsupportedFormatError, "only 'notes.txt'")
    (tmp_path / "optimizer.pt.part").touch()
    assert_refused(tmp_path, UnsupportedFormatError, "unfinished download")


def test_a_model_alone(tmp_path):
    torch.save(Twins().state_dict(), tmp_path / "a.pt")
    torch.save({"state_dict": Twins().state_dict(), "epoch": 1}, tmp_path / "b.ckpt")
    base = FIXTURES / "hf_trainer_lora" / "base"
    for path in (tmp_path / "a.pt", tmp_path / "b.ckpt", base, base / "model.safetensors"):
        assert_refused(path, UnsupportedFormatError, "only a model's weights")
    assert_refused(tmp_path, UnsupportedFormatError, "several files")


@pytest.mark.parametrize(
    ("content", "error", "cause"),
    [
        (POINTER, UnsupportedFormatError, "Git LFS pointer"),
        (b"<!DOCTYPE html><html>", UnsupportedFormatError, "web page"),
        (b"hello\n", UnsupportedFormatError, "not a checkpoint"),
        (b"", CorruptCheckpointError, "is empty"),
        (bytes(1000), CorruptCheckpointError, "did not finish"),
        (OPTIMIZER.read_bytes()[:150_000], CorruptCheckpointError, "cut short"),
        (OPTIMIZER.read_bytes()[:9], CorruptCheckpointError, "cut short"),
    ],
    ids=range(7),
)
def test_in_place_of_the_file(tmp_path, content, error, cause):
    (tmp_path / "optimizer.pt").write_bytes(content)
    assert_refused(tmp_path, error, cause)
    assert_refused(tmp_path / "optimizer.pt", error, cause)


@pytest.mark.parametrize(
    ("case", "name"),
    [
        ("dcp_fsdp2", "checkpoint/__1_0.distcp"),
        ("dcp_fsdp2", "checkpoint/.metadata"),
        ("torch_named", "model.safetensors"),
    ],
)
def test_half_of_another_file(tmp_path, case, name):
    file = copy_of(case, tmp_path) / name
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    assert_refused(file.parent, CorruptCheckpointError, f"{file.name} is cut short")


def test_missing_files_of_a_distributed_checkpoint(tmp_path):
    folder = copy_of("dcp_fsdp2", tmp_path) / "checkpoint"
    (folder / "__1_0.distcp").unlink()
    assert_refused(folder, CorruptCheckpointError, "__1_0.distcp', which is missing")
    (folder / ".metadata").unlink()
    assert_refused(folder, UnsupportedFormatError, "lacks .metadata")


def test_a_flipped_bit_fails_the_crc_whole_and_by_rows(tmp_path):
    name = "model.embed_tokens.weight"
    data = bytearray(OPTIMIZER.read_bytes())
    data[data.index(values(foreign.read(OPTIMIZER))[f"{name}/exp_avg"].numpy().tobytes()) + 99] ^= 1
    (tmp_path / "a.pt").write_bytes(data)
    assert_refused(tmp_path / "a.pt", CorruptCheckpointError, "CRC")
    ref = foreign.read(tmp_path).optimizers["optimizer"].params[name].slots["exp_avg"].parts[""]
    ref.read(range(100))
    with pytest.raises(CorruptCheckpointError, match="CRC"):
        ref.read(range(100, 131))


class Calls:
    def __init__(self, function, argument):
        self.call = function, (argument,)

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("writer", ["zip", "legacy", "pickle"])
@pytest.mark.parametrize("function", [os.mkdir, eval, subprocess.Popen])
def test_code_is_refused_and_not_run(tmp_path, writer, function):
    marker, file = tmp_path / "ran", tmp_path / "a.pt"
    argument = {eval: f"open({str(marker)!r}, 'w')", os.mkdir: str(marker)}
    code = Calls(function, argument.get(function, ["touch", str(marker)]))
    content = {"optimizer": {"state": {0: {"slot": code}}, "param_groups": [{"params": [0]}]}}
    if writer == "pickle":
        file.write_bytes(pickle.dumps(content))
    else:
        torch.save(content, file, _use_new_zipfile_serialization=writer == "zip")
    assert_refused(
        file, UnsupportedFormatError, f"pickle with code: it calls .*{function.__name__}"
    )
    assert not marker.exists()


class Settings:
    built = 0

    def __init__(self):
        self.rate = 1

    def __setstate__(self, state):
        Settings.built += 1


def test_settings_objects_are_left_behind_unbuilt(tmp_path):
    optimizer = train(torch.optim.AdamW(Twins().named_parameters()))
    content = {"opt": optimizer.state_dict(), "args": argparse.Namespace(out=tmp_path)}
    torch.save(content | {"settings": Settings()}, tmp_path / "a.pt")
    snapshot = foreign.read(tmp_path / "a.pt")
    assert len(values(snapshot)) == 12
    assert [note.split()[0] for note in snapshot.notes] == ["'args'", "'settings'"]
    assert Settings.built == 0


def test_a_pickled_optimizer(tmp_path):
    torch.save(train(torch.optim.AdamW(Twins().parameters())), tmp_path / "a.pt")
    assert_refused(tmp_path / "a.pt", UnsupportedFormatError, r"AdamW.*state_dict\(\)")


@pytest.mark.parametrize(
    "groups", [[1], [{"params": 3}], [{"params": [0], "betas": 1, "eps": 0}], [{"params": [0, 0]}]]
)
def test_malformed_state(tmp_path, groups):
    state = {0: {"step": 1, "exp_avg": torch.ones(2), "exp_avg_sq": torch.ones(2)}}
    torch.save({"state": state, "param_groups": groups}, tmp_path / "a.pt")
    assert_refused(tmp_path / "a.pt", ResilientOptimError, "malformed|twice")


@pytest.mark.parametrize("part", ["absmax1", "qmap2"])
def test_quantised_parts_that_do_not_fit_are_refused_before_any_value_is_read(tmp_path, part):
    saved = torch.load(FIXTURES / "bnb_adamw8bit" / "optimizer.pt", weights_only=True)
    states = (s.get("__bnb_optimizer_quant_state__", s) for s in saved["state"].values())
    state = next(state for state in states if part in state)
    state[part] = state[part][:-3].clone()
    torch.save(saved, tmp_path / "a.pt")
    with pytest.raises(CorruptCheckpointError, match="quantised exp_avg"):
        foreign.read(tmp_path / "a.pt")


def test_any_damage_to_a_zip_is_refused_or_harmless(tmp_path):
    file = tmp_path / "a.pt"
    torch.save(train(torch.optim.AdamW(Twins().named_parameters())).state_dict(), file)
    original, wanted = file.read_bytes(), values(foreign.read(file))
    chance, refused = random.Random(0), 0
    for _ in range(200):
        data = bytearray(original)
        data[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
        file.write_bytes(data)
        try:
            found = values(foreign.read(file))
        except ResilientOptimError:
            refused += 1
        else:
            assert all(torch.equal(found[key], wanted[key]) for key in wanted)
    assert refused > 50


def test_a_whole_file_is_read_whatever_lies_beside_it(tmp_path):
    folder = copy_of("torch_named", tmp_path)
    (folder / "model.safetensors").write_bytes(b"")
    snapshot = foreign.read(folder / "optimizer.pt")
    assert len(values(snapshot)) == 60 and not snapshot.weights
    assert "model.safetensors is empty" in snapshot.notes[0]
