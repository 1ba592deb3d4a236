"""Every snippet in the manual runs, and every command and link in it exists."""

import os
import re
import shlex
import signal
from contextlib import contextmanager, nullcontext
from unittest import mock

import click
import pytest
import torch
import torch.distributed as dist
from click.testing import CliRunner

import resilient_optim as ro
from resilient_optim.cli import main
from resilient_optim.serialization.rules_file import read_rules
from tests.s3_servers import moto_server  # noqa: F401
from tests.support import ROOT, Net, train

PAGES = {page.name: page for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}


def blocks(page, language):
    return re.findall(rf"^```(?:{language})\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def anchors(page):
    """Those that GitHub gives the page's headings. A comment in a snippet is no heading."""
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


SNIPPETS = {
    f"{name}-{number}": code
    for name, page in sorted(PAGES.items())
    for number, code in enumerate(blocks(page, "python"))
}


def surroundings(code, server):
    """What a snippet takes for granted: a model in training, and the files that it names."""
    model = Net()
    optimizer = ro.AdamW(model)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 10)
    train(model, optimizer, 2, scheduler)

    def train_one_step():
        train(model, optimizer, 1, scheduler)
        os.kill(os.getpid(), signal.SIGTERM)
        return 1.0

    names = {"ro": ro, "torch": torch, "model": model, "optimizer": optimizer}
    names |= {"scheduler": scheduler, "train_one_step": train_one_step, "step": 2, "epoch": 0}
    names |= {name: server.storage_options[name] for name in ("key", "secret")}
    if "checkpoint-500" in code:
        os.makedirs("out/checkpoint-500")
        torch.save(optimizer.state_dict(), "out/checkpoint-500/optimizer.pt")
        torch.save(scheduler.state_dict(), "out/checkpoint-500/scheduler.pt")
        torch.save(model.state_dict(), "out/checkpoint-500/pytorch_model.bin")
        torch.save({"optimizer_states": [optimizer.state_dict()]}, "last.ckpt")
    if "AdamMini" in code or "ResilientTrainer" in code:
        from tests.integrations import jobs

        names |= {"model": jobs.llama(), "args": jobs.arguments("out"), "data": jobs.DATA}
    if "ResilientStrategy" in code:
        names |= lightning_run()
    return names


def lightning_run():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, batch, index):
            self.trainer.should_stop = True
            return self.net(batch).square().mean()

        def configure_optimizers(self):
            return ro.Adam8bit(self)

    data, first = (
        torch.utils.data.DataLoader(torch.arange(8), 8),
        lightning.Trainer(max_steps=1, logger=False),
    )
    first.fit(Module(), data)
    first.save_checkpoint("checkpoints/last.ckpt")
    return {"L": lightning, "module": Module(), "data": data}


@pytest.mark.parametrize("name", SNIPPETS)
def test_python_snippets_run(name, moto_server, tmp_path, monkeypatch):  # noqa: F811
    from accelerate.state import AcceleratorState, GradientState

    monkeypatch.chdir(tmp_path)
    for variable, value in moto_server.environment.items():
        monkeypatch.setenv(variable, value)
    code = SNIPPETS[name].replace("http://127.0.0.1:9000", moto_server.endpoint)
    code = code.replace("s3://bucket", moto_server.new_bucket())
    names = {"__name__": "snippet", **surroundings(code, moto_server)}
    try:
        with (
            one_rank(tmp_path)
            if "fully_shard" in code or "DistributedData" in code
            else nullcontext()
        ):
            exec(compile(code, name, "exec"), names)
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()


@contextmanager
def one_rank(folder):
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
        dist.init_process_group("gloo", f"file://{folder}/group", rank=0, world_size=1)
        try:
            yield
        finally:
            dist.destroy_process_group()


def test_the_readmes_commands_run(moto_server, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    exec(SNIPPETS["README.md-0"], {})
    bucket = moto_server.new_bucket()
    for line in blocks(PAGES["README.md"], "sh")[1].replace("s3://bucket", bucket).splitlines():
        result = CliRunner(env=moto_server.environment).invoke(main, shlex.split(line)[1:])
        assert result.exit_code == 0, result.output
    assert ro.inspect("small")["step"] == 200


def test_the_rules_in_the_manual_parse(tmp_path):
    for version in ("v1", "v2"):
        (tmp_path / "tokenizers" / version).mkdir(parents=True)
        (tmp_path / "tokenizers" / version / "vocab.json").write_text('{"a": 0}')
    (tmp_path / "rules.yaml").write_text(*blocks(PAGES["migration.md"], "yaml"))
    assert all(vars(read_rules(tmp_path / "rules.yaml")).values())


@pytest.mark.parametrize("name", sorted(PAGES))
def test_commands_and_links_exist(name):
    text = PAGES[name].read_text()
    for command, rest in re.findall(r"(?:^|`|\$ )roptim ([a-z]+)([^`\n|#]*)", text, re.MULTILINE):
        found = main.get_command(click.Context(main), command)
        assert found, command
        flags = {flag for param in found.params for flag in param.opts} | {"--help"}
        assert set(re.findall(r"--[a-z][a-z-]*", rest)) <= flags, command
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = PAGES[name].parent / path if path else PAGES[name]
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
