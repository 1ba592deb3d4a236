import importlib
import re
import runpy

import pytest
from transformers import GPT2Tokenizer

from tests.integrations.jobs import llama
from tests.support import ROOT


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("trainer", ["(64, 64) to (72, 64)", "72 tokens"]),
        ("accelerate_loop", ["(64, 32) to (96, 32)", "epoch 6"]),
        ("lightning_module", ["(32, 64) to (48, 64)", "a code of 48"]),
    ],
)
def test_an_example_resumes_its_edited_model(tmp_path, capsys, name, words):
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["main"](str(tmp_path))
    text = capsys.readouterr().out
    assert all(each in text for each in words), text


def test_the_sft_example_ships_what_it_trained(tmp_path, capsys, monkeypatch):
    vocabulary = {"<|endoftext|>": 0, "Ġ": 1} | {chr(33 + i): i + 2 for i in range(94)}
    template = "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
    GPT2Tokenizer(vocabulary, [], chat_template=template).save_pretrained(tmp_path / "base")
    llama(vocab_size=96, tie_word_embeddings=True).save_pretrained(tmp_path / "base")
    monkeypatch.syspath_prepend(ROOT / "examples")  # the job that is killed imports it anew
    importlib.import_module("sft_lora").main(str(tmp_path), str(tmp_path / "base"), 4)
    text = capsys.readouterr().out
    assert "last checkpoint is of step 2" in text
    assert "(4, 64) to (8, 64)" in text
    assert float(re.search(r"has 98 tokens. Its logits differ by (\S+)\.\n", text)[1]) < 1e-5


def test_the_diffusers_example_ships_its_average(tmp_path, capsys):
    runpy.run_path(str(ROOT / "examples/diffusers_lora.py"))["main"](str(tmp_path), None, 6)
    text = capsys.readouterr().out
    effect, *errors = map(float, re.findall(r" by (\S+)\.\n", text))
    assert re.findall(r"step (\d+)", text) == ["3", "6"]
    assert len(errors) == 2
    assert max(errors) < effect / 100
