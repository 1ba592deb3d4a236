"""The package as a whole: its start-up, its size claims and its demo."""

import json

import pytest
import torch
from click.testing import CliRunner
from torch import nn

import resilient_optim as ro
from resilient_optim.cli import main
from resilient_optim.demo.language_model import LanguageModel
from tests.support import python, shake
from tools.benchmarks.common import gpt2_shapes


@pytest.mark.parametrize("name", ro.__all__)
def test_every_public_name_is_documented(name):
    assert getattr(ro, name).__doc__


def test_adam8bit_holds_at_most_2_1_bytes_per_parameter_of_gpt2():
    params = [nn.Parameter(torch.empty(shape, device="meta")) for shape in gpt2_shapes().values()]
    optimizer = ro.Adam8bit(params)
    held = sum(
        container.nbytes
        for _, state, _ in optimizer.loop_params(check_grad=False)
        for container in state.values()
    )
    assert 2 < held / sum(param.numel() for param in params) <= 2.1


def test_inspect_folds_700_parameters_into_a_screen_without_torch_or_shards(tmp_path):
    model = LanguageModel(layers=59, width=32)
    optimizer = ro.Adam8bit(model)
    shake(model, optimizer, 1)
    ro.save(tmp_path, optimizer, model)
    for file in tmp_path.glob("*.safetensors"):
        file.unlink()
    script = (
        "import sys; from resilient_optim.cli import main; main(standalone_mode=False);"
        "assert not {'torch', 'numpy', 'numba', 'fsspec'} & set(sys.modules)"
    )
    text = python("-c", script, "inspect", tmp_path)
    assert len(text.splitlines()) <= 30
    assert "layers.{0-58}.q_proj.weight" in text

    summary = json.loads(CliRunner().invoke(main, ["inspect", str(tmp_path), "--json"]).stdout)
    assert len(summary["optimizers"]["optimizer"]["params"]) > 700
    held = sum(tensor.nbytes for state in optimizer.state.values() for tensor in state.values())
    assert summary["totals"]["state_bytes"] == held
    assert summary["totals"]["fp32_adam_bytes"] == 8 * sum(p.numel() for p in model.parameters())


def test_the_demo(tmp_path):
    text = python("-m", "resilient_optim", "demo", "run [1]", cwd=tmp_path)
    for words in ("killed", "every loss is identical", "(128, 64) to (136, 64)", "from layers.1.*"):
        assert words in text
    assert ro.inspect(tmp_path / "run [1]" / "checkpoint")["step"] == 250
