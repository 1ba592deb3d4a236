"""No command changes its input, replaces an output unasked, or leaves half of one."""

import os
import pickle
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch
from click.shell_completion import ShellComplete

import resilient_optim as ro
from resilient_optim.cli import main
from resilient_optim.serialization.format.reader import StoredTensor
from tests.cli.helpers import (
    TRAINER,
    contents,
    refusal,
    roptim,
    roptim_json,
    saved,
    tensors,
    trained,
)
from tests.s3_servers import moto_server  # noqa: F401
from tests.support import ROOT, assert_same, shake, state_of
from tools.benchmarks import streaming

WRITERS = {
    "convert": lambda source, out: ["convert", source, out, "--state", "8bit"],
    "torch": lambda source, out: ["convert", source, out, "--to", "torch"],
    "dcp": lambda source, out: ["convert", source, out, "--to", "dcp"],
    "merge": lambda source, out: ["merge", source, source, "-o", out, "--mode", "average"],
}
writers = pytest.mark.parametrize("command", WRITERS.values(), ids=WRITERS)


@writers
def test_inputs_and_earlier_outputs_are_left_alone(tmp_path, command):
    source, out = tmp_path / "ин put [1]" / "a", tmp_path / "out [2] é*"
    trained(source)
    before = contents(source)
    (tmp_path / "link").symlink_to(source)
    for alias in (source, source / "inner", source.parent, tmp_path / "link", f"file://{source}/"):
        assert "never changed" in refusal(*command(source, alias), "--overwrite", status=2)
    roptim(*command(source, out))
    written = contents(out)
    assert "--overwrite" in refusal(*command(source, out))
    assert contents(out) == written
    roptim(*command(source, out), "--overwrite")
    assert len(contents(out)) == len(written)
    assert roptim_json("inspect", out)["step"] == 10
    assert contents(source) == before


def test_an_output_of_the_wrong_kind_is_refused(tmp_path):
    (tmp_path / "file").write_text("notes")
    (tmp_path / "folder").mkdir()
    assert "is a file" in refusal("convert", TRAINER, tmp_path / "file", "--overwrite")
    assert "is a folder" in refusal(
        "convert", TRAINER, tmp_path / "folder", "--to", "torch", "--overwrite"
    )
    assert "already exists" in refusal("convert", TRAINER, tmp_path)
    roptim("convert", TRAINER, tmp_path / "folder")
    assert "would hide" in refusal(
        "convert", TRAINER, tmp_path / "folder", "--to", "dcp", "--overwrite"
    )
    assert (tmp_path / "file").read_text() == "notes"


@writers
@pytest.mark.parametrize("earlier", [False, True])
def test_an_interruption_leaves_what_was_there(tmp_path, monkeypatch, command, earlier):
    trained(source := tmp_path / "a")
    (outputs := tmp_path / "outputs").mkdir()
    if earlier:
        roptim(*command(source, outputs / "b"))
    before, read, interrupted = contents(outputs), StoredTensor.read, []

    def interrupting(self, rows=None):
        if len([path for path in outputs.rglob("*") if path.is_file()]) > len(before):
            interrupted.append(self.key)
            raise KeyboardInterrupt
        return read(self, rows)

    monkeypatch.setattr("resilient_optim.serialization.exports.dcp._FILE_BYTES", 10_000)
    monkeypatch.setattr(StoredTensor, "read", interrupting)
    roptim(*command(source, outputs / "b"), "--overwrite", status=1)
    assert interrupted
    assert contents(outputs) == before


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Each moment is one tensor of 268 MB."""
    folder = tmp_path_factory.mktemp("large")
    streaming.write_adam(folder / "source", {"w": (16384, 4096)})
    yield folder
    shutil.rmtree(folder)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc, and needs a pseudo-terminal")
class TestLarge:
    # The 8-bit encoder is compiled, which takes memory too.
    @pytest.mark.parametrize(("name", "limit"), [("8bit", 400e6), ("average", 268e6)])
    def test_no_tensor_is_ever_whole_in_memory(self, large, name, limit):
        before, peak = streaming.peak_memory(*streaming.commands(large)[name])
        shutil.rmtree(large / "out")
        assert peak - before < limit

    def test_a_terminal_gets_a_bar_and_ctrl_c_leaves_nothing(self, large):
        terminal, line = os.openpty()
        command = [
            sys.executable,
            "-m",
            "resilient_optim",
            "convert",
            large / "source",
            large / "cut",
        ]
        environment = os.environ | {"TERM": "xterm", "ROPTIM_PROGRESS": "1"}
        with subprocess.Popen(
            [*command, "--state", "lowrank:8"],
            stdout=subprocess.PIPE,
            stderr=line,
            cwd=ROOT,
            env=environment,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as process:
            os.close(line)
            shown = b""
            while b"Writing cut" not in shown:
                shown += os.read(terminal, 4096)
            while process.poll() is None and not list(large.glob("cut/*")):
                time.sleep(0.002)
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 1
        os.close(terminal)
        assert not list(large.glob("cut/*"))


class Code:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize(
    "cause", ["only a model's weights", "empty", "LFS", "truncated|cut short|download", "code"]
)
def test_bad_input_gets_one_line(tmp_path, cause):
    (folder := tmp_path / "in").mkdir()
    source = folder / "optimizer.pt"
    if "weights" in cause:
        torch.save(torch.nn.Linear(2, 2).state_dict(), source)
    elif cause == "LFS":
        source.write_text(
            f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n"
        )
    elif "truncated" in cause:
        source.write_bytes((TRAINER / "optimizer.pt").read_bytes()[:100_000])
    elif cause == "code":
        source.write_bytes(pickle.dumps(Code(tmp_path / "ran"), protocol=2))
    else:
        source = folder
    commands = [command(source, tmp_path / "out") for command in WRITERS.values()]
    for arguments in (*commands, ["inspect", source, "--stats"], ["diff", TRAINER, source]):
        message = refusal(*arguments).replace(str(tmp_path), "")
        assert message.count("\n") == 1
        assert any(word in message for word in cause.split("|")), message
    assert os.listdir(tmp_path) == ["in"]


def test_every_format_goes_to_s3_and_back(tmp_path, moto_server):  # noqa: F811
    moto_server.client().create_bucket(Bucket=(bucket := f"convert-{os.getpid()}"))
    options = {"storage_options": moto_server.storage_options}
    model = tensors(w=(4, 32))
    shake(model, optimizer := ro.AdamW(model))
    ro.save(source := f"s3://{bucket}/ours", optimizer, model, **options)
    for to in ("torch", "dcp", "roptim"):
        for overwrite in (False, True):
            ro.convert(
                source, url := f"s3://{bucket}/{to} é", to=to, overwrite=overwrite, **options
            )
        with pytest.raises(ro.CheckpointExistsError):
            ro.convert(source, url, to=to, **options)
        ro.convert(url, tmp_path / to, **options)
        assert_same(saved(tmp_path / to), state_of(optimizer))
    with pytest.raises(ro.InvalidArgumentError, match="is the input"):
        ro.convert(source, source + "/", overwrite=True, **options)


@pytest.mark.parametrize("name", main.list_commands(None))
def test_help_has_an_example(name):
    assert f"  roptim {name} " in roptim(name, "--help").stdout.partition("Example")[2]


def test_shell_completion():
    def complete(*words):
        shell = ShellComplete(main, {}, "roptim", "_ROPTIM_COMPLETE")
        return [(c.type, c.value) for c in shell.get_completions(list(words[:-1]), words[-1])]

    assert complete("conv") == [("plain", "convert")]
    assert complete("convert", "a", "b", "--state", "f") == [
        ("plain", "fp32"),
        ("plain", "factored"),
    ]
    assert complete("convert", "a", "b", "--optimizer", "li") == [("plain", "Lion")]
    assert complete("inspect", "ru") == [("file", "ru")]
