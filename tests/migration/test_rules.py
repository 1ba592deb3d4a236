"""Rules, in Python and in files."""

import json

import pytest
import torch
from torch import nn

import resilient_optim as ro
from resilient_optim.serialization.rules_file import read_rules
from tests.migration.edits import block, migrated, reinitialised, trained
from tests.support import Net, actions, assert_same, shake, state_of

pytestmark = pytest.mark.filterwarnings("error")


def linears(**shapes):
    return nn.ModuleDict({name: nn.Linear(*shape) for name, shape in shapes.items()})


@pytest.mark.parametrize(
    "rename",
    [
        {"layers": "blocks"},
        {"layers.": "blocks."},
        {"layers.*.*": "blocks.*.*"},
        {r"^layers\.(\d+)": r"blocks.\1"},
    ],
)
def test_rename_by_pattern(rename, tmp_path):
    model, _, before = trained(tmp_path)
    model._modules["blocks"] = model._modules.pop("layers")
    _, after = migrated(tmp_path, reinitialised(model), migrate=ro.Rules(rename=rename))
    assert_same(after, {name.replace("layers", "blocks"): slots for name, slots in before.items()})


def test_an_insertion_in_the_middle_by_rule(tmp_path):
    model, _, before = trained(tmp_path)
    model.layers.insert(1, block())
    rules = ro.Rules(rename={"layers.1": "layers.2", "layers.2": "layers.3"})
    report, after = migrated(tmp_path, reinitialised(model), migrate=rules)
    assert_same(after["layers.3.q_proj.weight"], before["layers.2.q_proj.weight"])
    assert report.entries["layers.1.q_proj.weight"].action == "fresh"


def test_drop_reset_and_copy(tmp_path):
    saved, _, before = trained(tmp_path, model=Net("abc"))
    model = Net("abcd")
    own = model.a.weight.detach().clone()
    rules = ro.Rules(drop=["a"], reset="b.weight", copy_from={"d": "c"})
    report, after = migrated(tmp_path, model, migrate=rules)
    assert actions(report) == {
        **dict.fromkeys(("a.weight", "a.bias", "b.weight"), "fresh"),
        **dict.fromkeys(("a.weight (saved)", "a.bias (saved)"), "dropped"),
        **dict.fromkeys(("d.weight", "d.bias"), "renamed"),
    }
    assert_same(after["d.weight"], before["c.weight"])
    assert_same(after["c.weight"], before["c.weight"])
    assert torch.equal(model.a.weight, own)
    assert torch.equal(model.b.weight, saved.b.weight)


def test_index_map(tmp_path):
    saved, _, before = trained(tmp_path, model=nn.Linear(4, 5))
    model = nn.Linear(2, 3)
    rules = ro.Rules(index_map={"*": {0: [4, -1, 0]}, "weight": {1: torch.tensor([3, 1])}})
    _, after = migrated(tmp_path, model, migrate=rules)
    assert_same(after["weight"]["exp_avg"][[0, 2]], before["weight"]["exp_avg"][[4, 0]][:, [3, 1]])
    assert torch.equal(model.bias[[0, 2]], saved.bias[[4, 0]])
    assert after["bias"]["exp_avg"][1] == 0


def test_vocabulary_from_two_tokenizers(tmp_path):
    from tokenizers import Tokenizer, models

    old, new = (
        Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="a"))
        for words in ("abcd", "dxab")
    )
    new.add_tokens(["c"])
    _, _, before = trained(tmp_path / "run", model=nn.Embedding(4, 16))
    for name, tokenizer in {"old": old, "new": new}.items():
        (tmp_path / name).mkdir()
        tokenizer.save(str(tmp_path / name / "tokenizer.json"))
    (tmp_path / "rules.yaml").write_text("vocabulary:\n  weight: {old: old, new: new}\n")
    for rules in (ro.Rules(vocabulary={"weight": (old, new)}), tmp_path / "rules.yaml"):
        _, after = migrated(tmp_path / "run", nn.Embedding(8, 16), migrate=rules)  # padded rows
        assert_same(
            after["weight"]["exp_avg"][[0, 2, 3, 4]], before["weight"]["exp_avg"][[3, 0, 1, 2]]
        )
        assert not after["weight"]["exp_avg"][[1, 5, 6, 7]].any()


@pytest.mark.parametrize("kind", [ro.AdamW, ro.Adam8bit, torch.optim.AdamW])
def test_fuse_and_split_are_exact_inverses(kind, tmp_path):
    parts = {"q": (32, 8), "k": (32, 4), "v": (32, 4)}
    saved, _, before = trained(tmp_path / "apart", kind, linears(**parts))
    fused = linears(qkv=(32, 16))
    optimizer = kind(fused.parameters())
    ro.load(tmp_path / "apart", optimizer, fused, migrate=ro.Rules(fuse={"qkv": ["q", "k", "v"]}))
    joined = torch.cat([before[f"{name}.weight"]["exp_avg_sq"] for name in parts])
    assert_same(state_of(optimizer, fused)["qkv.weight"]["exp_avg_sq"], joined)
    ro.save(tmp_path / "fused", optimizer, fused)
    model = linears(**parts)
    _, after = migrated(tmp_path / "fused", model, kind, ro.Rules(split={"qkv": ["q", "k", "v"]}))
    assert_same(after, before)
    assert_same(model.state_dict(), saved.state_dict())


def test_fused_parts_keep_their_own_step_counts(tmp_path):
    model = linears(q=(4, 2), k=(4, 2))
    optimizer = ro.AdamW(model)
    shake(model, optimizer, 2)
    model.k.requires_grad_(False)
    shake(model, optimizer, 3)
    ro.save(tmp_path, optimizer, model)
    _, after = migrated(tmp_path, linears(qk=(4, 4)), migrate=ro.Rules(fuse={"qk": ["q", "k"]}))
    assert (after["qk.weight"]["step"] - after["qk.weight"]["birth_0"]).tolist() == [5, 5, 2, 2]


def test_transpose_of_a_square_matrix(tmp_path):
    saved, _, before = trained(tmp_path, model=nn.Linear(5, 5))
    model = nn.Linear(5, 5)
    _, after = migrated(tmp_path, model, migrate=ro.Rules(transpose=["weight"]))
    assert_same(after["weight"]["exp_avg"], before["weight"]["exp_avg"].T)
    assert torch.equal(model.weight, saved.weight.T)


def test_unequal_sections(tmp_path):
    _, _, before = trained(tmp_path, model=nn.Linear(4, 8))
    rules = ro.Rules(sections={"*": {"axis": 0, "old": [4, 2, 2], "new": [6, 3, 3]}})
    _, after = migrated(tmp_path, nn.Linear(4, 12), migrate=rules)
    assert_same(after["bias"]["exp_avg"][[0, 1, 2, 3, 6, 7, 9, 10]], before["bias"]["exp_avg"])


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"rename": {"z.weight": "a.weight"}}, "matches no saved name; the closest is"),
        ({"rename": {"a": "z"}}, "leads to z.weight"),
        ({"rename": {"a": "c", "b": "c", "c": "a"}}, "c.weight has two sources"),
        ({"rename": {"a": "b"}}, "b.weight has two sources"),
        ({"drop": ["z"]}, "matches no saved name"),
        ({"reset": ["z*"]}, "matches no name in the model"),
        ({"drop": ["a"], "copy_from": {"b": "a"}}, "dropped by one rule and used by another"),
        ({"index_map": {"a.bias": {0: [0, 1]}}}, "needs 32 indices"),
        ({"index_map": {"a.bias": {0: range(1, 33)}}}, "the index 32"),
        ({"index_map": {"a.bias": {1: [0]}}}, "does not fit a.bias"),
        ({"fuse": {"a": ["b", "c"]}, "drop": ["a"]}, "do not add up"),
    ],
)
def test_a_rule_that_does_not_fit_is_an_error(rules, message, tmp_path):
    trained(tmp_path, model=Net())
    with pytest.raises(ro.MismatchError, match=message):
        migrated(tmp_path, Net(), migrate=ro.Rules(**rules))


YAML = """\
# A comment
rename:
  0.10: 0.2
  "*.old": '*.new'
drop: [on]
reset:
index_map:
  head: {0: [2, -1, null]}
"""
DATA = {
    "rename": {"0.10": "0.2", "*.old": "*.new"},
    "drop": ["on"],
    "index_map": {"head": {0: [2, -1, -1]}},
}


@pytest.mark.parametrize("text", [YAML, json.dumps(DATA, indent="\t")], ids=["yaml", "json"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_editors_save_them(text, encoding, tmp_path):
    (tmp_path / "rules").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert read_rules(tmp_path / "rules") == ro.Rules(**DATA)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("renames: {a: b}", "Did you mean 'rename'"),
        ("rename: {a: b, a: c}", "appears twice"),
        ('{"drop": ["a"], "drop": ["b"]}', "appears twice"),
        ("drop: [*.bias]", "in quotes"),
        ("rename: [a, b]", "must map patterns"),
        ("index_map: {a: {0: [1.5]}}", "whole numbers"),
        ("", "mapping with keys"),
    ],
)
def test_a_bad_file_names_its_fault(text, message, tmp_path):
    (tmp_path / "rules.yaml").write_text(text)
    with pytest.raises(ro.InvalidArgumentError, match=f"rules.yaml.*{message}"):
        read_rules(tmp_path / "rules.yaml")
