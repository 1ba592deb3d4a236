import runpy

import pytest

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
