"""Rules and lists of names have limits, and a file's kind does not depend on its suffix's case."""

import json
import os

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import resilient_optim as ro
from resilient_optim.migration.rules import Pattern
from resilient_optim.serialization.rules_file import read_rules
from tests.support import assert_same, shake, state_of

BOMB = "index_map:\n  a0: &a0 [1, 1, 1]\n" + "".join(
    f"  a{i + 1}: &a{i + 1} [{', '.join([f'*a{i}'] * 10)}]\n" for i in range(12)
)
BEYOND = {
    "aliases": (BOMB, "500,000 values"),
    "an alias in itself": ("drop: &a [*a]", "recursive"),
    "values": ('{"drop": [' + "0," * 2_000_000 + "0]}", "2,000,000 values"),
    "size": ("drop: [a]\n" + "#" * (16 << 20), "16,777,216 bytes"),
    "deep YAML": ("drop: " + "[" * 100_000 + "]" * 100_000, "nest"),
    "deep JSON": ("[" * 100_000 + "]" * 100_000, "16 levels"),
    "less deep YAML": ("drop: " + "[" * 20 + "]" * 20, "16 levels"),
    "less deep JSON": ('{"drop": ' + "[" * 20 + "]" * 20 + "}", "16 levels"),
    "digits": ("index_map: {a: {0: [" + "9" * 100_000 + "]}}", "whole numbers"),
    "JSON digits": ('{"index_map": {"a": {"0": [' + "9" * 100_000 + "]}}}", "whole numbers"),
    "axis": (json.dumps({"index_map": {"a": {"9" * 100_000: [0]}}}), "number of an axis"),
    "index": (f"index_map: {{a: {{0: [{1 << 63}]}}}}", "2,147,483,647"),
    "sections": ("sections: {a: {old: [1], new: [2000000000]}}", "16,777,216"),
    "token id": (json.dumps({"vocabulary": {"a": [{"x": 0}, {"x": 1 << 40}]}}), "2,147,483,647"),
    "token": ("vocabulary: {a: [[[x]], [y]]}", "distinct tokens"),
    "name": ("drop: " + "a" * 1001, "1,000 characters"),
    "names": (json.dumps({"drop": ["a"] * 100_001}), "100,000 names"),
}


@pytest.mark.parametrize("case", BEYOND)
def test_a_rules_file_beyond_a_limit_is_refused_in_few_words(case, tmp_path):
    text, message = BEYOND[case]
    (tmp_path / "rules.yaml").write_text(text)
    with pytest.raises(ro.InvalidArgumentError, match=f"rules.yaml.*{message}") as caught:
        read_rules(tmp_path / "rules.yaml")
    assert len(str(caught.value)) < 600


def test_aliases_within_the_limits_work(tmp_path):
    (tmp_path / "rules.YAML").write_text("index_map: {a: &kept {0: [2, 0]}, b: *kept}")
    assert read_rules(tmp_path / "rules.YAML").index_map == {"a": {0: (2, 0)}, "b": {0: (2, 0)}}


def test_rules_built_in_python_have_the_same_limits():
    bomb = [1]
    for _ in range(30):
        bomb = [bomb] * 10
    for rules in (
        {"index_map": {"a": {0: bomb}}},
        {"index_map": {"a": {0: [10**5000]}}},
        {"index_map": {"a": {10**5000: [0]}}},
        {"sections": {"a": {"axis": bomb, "old": [1], "new": [1]}}},
        {"rename": bomb},
        {"drop": bomb},
    ):
        with pytest.raises(ro.InvalidArgumentError):
            ro.Rules(**rules)


def test_vocabulary_files(tmp_path):
    (tmp_path / "vocab.JSON").write_text('{"a": 0}')
    (tmp_path / "added_tokens.Json").write_text('{"b": 1}')
    rules = ro.Rules(vocabulary={"e": (tmp_path, tmp_path / "vocab.JSON")})
    assert rules.vocabulary["e"] == ({"a": 0, "b": 1},) * 2
    (tmp_path / "deep").write_text("[" * 100_000)
    with open(tmp_path / "large", "wb") as file:
        file.truncate(129 << 20)
    os.mkfifo(tmp_path / "pipe")
    for name, message in [("deep", "recursion"), ("large", "limit"), ("pipe", "ordinary")]:
        with pytest.raises(ro.InvalidArgumentError, match=message):
            ro.Rules(vocabulary={"e": (tmp_path / name, ["a"])})


@pytest.mark.parametrize(
    "text",
    [
        "(a+)+$",
        "(.*)*x",
        r"^(\w+\.?)+$",
        "(a|aa)+$",
        "(.|.)*x",
        "^" + ".*" * 9 + "x",
        "*" * 9 + "x",
    ],
)
def test_a_pattern_that_could_backtrack_for_ever_is_refused(text):
    with pytest.raises(ro.InvalidArgumentError, match="for ever"):
        Pattern(text)


@pytest.mark.parametrize(
    "text",
    [
        r"^(\w+\.)+weight$",
        r"layers(\.\d+)*\.(q|k|attn)_proj",
        r"(.*)\.(.*)\.(\d+)\.(.*)\.(.*)",
        r"^(model\.)?(layers\.|blocks\.)+(\d+)(.*)$",
        "*.*.*.*_*.*",
    ],
)
def test_ordinary_patterns_are_not(text):
    assert Pattern(text).matches("model.layers.3.q_proj.weight")


@pytest.fixture
def positional(tmp_path):
    model = nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 3))
    optimizer = torch.optim.AdamW(model.parameters())
    shake(model, optimizer)
    (tmp_path / "in").mkdir()
    torch.save(optimizer.state_dict(), tmp_path / "in/optimizer.PT")
    return model, state_of(optimizer, model)


@pytest.mark.parametrize(
    "names",
    [
        [["a", "b", "c"]],
        list("abcde"),
        [["a", "b"], ["c", "d"]],
        list("abca"),
        ["a", "b", "c", ""],
        ["a", "b", "c", "d" * 1001],
        [[list("abcd")]],
        [0, 1, 2, 3],
        {"names": list("abcd")},
        [],
        None,
    ],
)
def test_a_list_of_names_that_does_not_fit_is_an_error(names, positional, tmp_path):
    (tmp_path / "names.json").write_text(json.dumps(names))
    with pytest.raises((ro.NamingError, ro.UnsupportedFormatError), match=r"names\.json"):
        ro.convert(tmp_path / "in", tmp_path / "out", model=tmp_path / "names.json")
    assert not (tmp_path / "out").exists()


def test_suffixes_in_capitals(positional, tmp_path):
    model, state = positional
    (tmp_path / "names.JSON").write_text(json.dumps(list(state)))
    assert_same(ro.read_state(tmp_path / "in", model=tmp_path / "names.JSON"), state)
    save_file(model.state_dict(), tmp_path / "in/model.SafeTensors")
    assert_same(ro.read_weights(tmp_path / "in"), model.state_dict())
    assert ro.inspect(tmp_path / "in", html=tmp_path / "in/page.HTML")["page"]
