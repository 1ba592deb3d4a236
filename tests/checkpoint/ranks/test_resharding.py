"""What some ranks save, any number of ranks load: the same state, and only their own rows."""

import json
import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist
from click.testing import CliRunner
from torch import nn

import resilient_optim as ro
from resilient_optim.cli import main
from resilient_optim.serialization.opening import open_checkpoint
from resilient_optim.serialization.store.local import LocalStore
from tests.algos import zoo
from tests.checkpoint.ranks.jobs import (
    Loader,
    Uneven,
    gathered,
    job,
    on_ranks,
    stock,
    train,
    whole,
    wrapped,
)
from tests.support import actions, assert_same, shake

OURS = {name: partial(zoo.build, name, backend="torch") for name in zoo.ZOO}
OURS["AdamMini"] = partial(OURS["AdamMini"], dim=40)
BUILDERS = OURS | {
    "stock": stock,
    "fused": lambda model: torch.optim.Adam(model.parameters(), fused=True),
    "Adagrad": lambda model: torch.optim.Adagrad(model.parameters()),
}
CASES = [("fsdp", name) for name in BUILDERS] + [("ddp", n) for n in ("stock", "Adam8bit", "Trion")]


def save_all(folder):
    results = {}
    for how, name in CASES:
        model, optimizer = job(how, BUILDERS[name])
        train(model, optimizer)
        ro.save(folder / how / name, optimizer, model)
        results[how, name] = gathered(model, optimizer)
        expected = train(model, optimizer), gathered(model, optimizer)

        model, optimizer = job(how, BUILDERS[name], seed=1)
        assert actions(ro.load(folder / how / name, optimizer, model)) == {}
        assert train(model, optimizer) == expected[0], (how, name)
        assert_same(gathered(model, optimizer), expected[1], name)
    return results


def load_all(folder, copies, ways):
    results = {}
    for how, name in CASES:
        model, optimizer = job(ways[how], BUILDERS[name], seed=1)
        assert actions(ro.load(folder / how / name, optimizer, model)) == {}
        results[how, name] = gathered(model, optimizer)
        ro.save(copies / how / name, optimizer, model)
        train(model, optimizer, 1)
    return results


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Saved on two ranks, which have also gone on from it bit for bit."""
    folder = tmp_path_factory.mktemp("saved")
    return folder, on_ranks(2, save_all, folder)[0]


def stored(path):
    """The bytes of the weights and the state, 8-bit codes and all, and the fingerprints."""
    checkpoint = open_checkpoint(path)
    tensors = {k: t.read() for k, t in checkpoint.tensors.items() if t.section != "extras"}
    return tensors | {f"{n}?": w.fingerprint for n, w in checkpoint.snapshot.weights.items()}


@pytest.mark.parametrize(
    ("size", "ways"),
    [
        (1, {"fsdp": "alone", "ddp": "alone"}),
        (3, {"fsdp": "fsdp", "ddp": "ddp"}),
        (4, {"fsdp": "hsdp", "ddp": "fsdp"}),
    ],
)
def test_two_ranks_save_and_any_number_load(saved, tmp_path, size, ways):
    folder, expected = saved
    for results in on_ranks(size, load_all, folder, tmp_path, ways):
        assert_same(results, expected)
    for how, name in CASES:
        assert_same(stored(tmp_path / how / name), stored(folder / how / name), name)
    assert "embed.weight/exp_avg::codes" in stored(tmp_path / "fsdp" / "Adam8bit")


def roptim(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)))
    assert result.exit_code == 0, result.output
    return result.stdout


def test_the_commands_take_a_sharded_checkpoint(saved, tmp_path):
    path = saved[0] / "fsdp" / "Adam8bit"
    assert any("split" in tensor.record for tensor in open_checkpoint(path).tensors.values())
    assert "embed.weight" in roptim("inspect", path)
    assert json.loads(roptim("verify", path, "--json"))["ok"]
    roptim("copy", path, tmp_path / "copy")
    assert_same(stored(tmp_path / "copy"), stored(path))
    assert "spread" not in open_checkpoint(tmp_path / "copy").document
    roptim("diff", path, tmp_path / "copy")
    roptim("convert", path, tmp_path / "fp32", "--state", "fp32")
    roptim("merge", path, path, "-o", tmp_path / "mean", "--mode", "average")
    expected = saved[1]["fsdp", "Adam8bit"]
    assert_same(ro.read_state(tmp_path / "fp32"), expected["state"])
    assert_same(ro.read_weights(path), expected["weights"])


def deeper_and_wider(old):
    """Tokens are added, and a layer is put in the middle."""
    model = Uneven(vocabulary=18, layers=3)
    with torch.no_grad():
        for name, values in old.items():
            model.get_parameter(name.replace("layers.1", "layers.2"))[: len(values)] = values
    return model


def load_edited(folder, how):
    results = {}
    for name in ("stock", "Adam8bit", "MADGRAD", "SM3"):
        torch.manual_seed(5)
        model = wrapped(deeper_and_wider(ro.read_weights(folder / "fsdp" / name)), how)
        optimizer = BUILDERS[name](model)
        with pytest.raises(ro.MismatchError, match="does not match"):
            ro.load(folder / "fsdp" / name, optimizer, model)
        report = ro.load(folder / "fsdp" / name, optimizer, model, migrate=True)
        assert ("not compared row by row" in str(report)) == (how == "fsdp")
        results[name] = gathered(model, optimizer) | {"actions": actions(report)}
        train(model, optimizer, 1)
    return results


def test_three_ranks_follow_an_edit_as_one_process_does(saved):
    expected = load_edited(saved[0], "alone")
    assert expected["stock"]["actions"]["layers.2.weight"] == "renamed"
    assert expected["stock"]["actions"]["embed.weight"] == "resized"
    for results in on_ranks(3, load_edited, saved[0], "fsdp"):
        assert_same(results, expected)


def count_bytes(folder):
    """The bytes that this rank writes, holds for a background save, and reads."""
    counts, moved = {}, []
    write, read = LocalStore.write, LocalStore.read_into
    LocalStore.write = lambda s, n, chunks, size: (moved.append(size), write(s, n, chunks, size))
    LocalStore.read_into = lambda s, n, at, *to: (moved.extend(map(len, to)), read(s, n, at, *to))
    for how in ("ddp", "fsdp"):
        model, optimizer = job(how, vocabulary=60_000)  # one tensor is nearly everything
        train(model, optimizer, 1)
        with ro.CheckpointManager(folder / how, optimizer, model) as run:
            run.save(1)
            run.wait()
            counts[how, "held"] = sum(ref.nbytes for ref in run._staging._buffers.values())
        counts[how, "written"] = sum(moved)
        moved.clear()
    ro.load(folder / "fsdp", optimizer, model)
    counts["fsdp", "read"] = sum(moved)

    # Added tokens move every cut, so each rank now needs parts of two ranks' pieces.
    moved.clear()
    model, optimizer = job("fsdp", partial(ro.AdamW, backend="torch"), vocabulary=60_100)
    ro.load(folder / "fsdp", optimizer, model, migrate=True)
    return counts, sum(moved)


def test_each_rank_writes_holds_and_reads_its_share(tmp_path):
    results, total = on_ranks(4, count_bytes, tmp_path), 3 * 4 * 60_000 * 40
    for counts, edited in results:
        for what, count in counts.items():
            assert count == pytest.approx(total / 4, rel=0.02), what
        assert edited < 0.52 * total
    assert ro.verify(tmp_path / "ddp")["ok"]


def save_narrow(folder):
    for how in ("ddp", "fsdp"):
        model, optimizer = job(how, vocabulary=3005)  # the shards hold whole bands of 6 rows
        train(model, optimizer)
        ro.save(folder / how / "exact", optimizer, model)
        ro.save(folder / how / "narrow", optimizer, model, state_format="8bit")


def test_ranks_narrow_the_state_to_the_codes_that_one_process_gives(tmp_path):
    on_ranks(3, save_narrow, tmp_path)
    for how in ("ddp", "fsdp"):
        roptim("convert", tmp_path / how / "exact", tmp_path / how / "one", "--state", "8bit")
        assert_same(stored(tmp_path / how / "narrow"), stored(tmp_path / how / "one"))


def save_extras(path):
    model, optimizer = job("fsdp")
    rank = dist.get_rank()
    train(model, optimizer)
    with torch.no_grad():
        model(torch.arange(4))  # leaves the parameters gathered
    extras = {"loader": Loader(10 + rank), "clock": Loader(7), "seen": [rank], "epoch": 3}
    ro.save(path, optimizer, model, extras=extras)
    return torch.rand(()).item()


def load_extras(path):
    model, optimizer = job("fsdp", seed=1)
    extras = {"loader": Loader(), "clock": Loader(), "seen": [], "epoch": 0}
    with warnings.catch_warnings(record=True):
        warnings.simplefilter("always")
        report = ro.load(path, optimizer, model, extras=extras)
    values = [extras["loader"].position, extras["clock"].position, extras["seen"], extras["epoch"]]
    return values, torch.rand(()).item(), str(report)


def test_extras_and_generators_are_each_ranks_own(tmp_path):
    draws = on_ranks(2, save_extras, tmp_path)
    assert len(set(draws)) == 2
    personal = {name for name in open_checkpoint(tmp_path).snapshot.runtime if "/" in name}
    assert personal == {"rank-1/extras/loader", "rank-1/extras/seen", "rank-1/runtime/rng"}
    for rank, (values, draw, report) in enumerate(on_ranks(2, load_extras, tmp_path)):
        assert (values, draw) == ([10 + rank, 7, [rank], 3], draws[rank])
        assert "ranks" not in report.partition("\n")[2]

    results = on_ranks(3, load_extras, tmp_path)
    assert [draw for _, draw, _ in results[:2]] == draws
    assert results[2][1] not in draws
    for values, _, report in results:
        assert values == [0, 7, [0], 3]
        assert "2 ranks saved this, and 3 load it. extras['loader'] differed" in report
        assert "ranks from 2 on keep their own random generators" in report


def park_and_return(folder):
    model, optimizer = job("fsdp", OURS["Adam8bit"])
    train(model, optimizer)
    ro.save(folder / "all", optimizer, model)
    expected = gathered(model, optimizer)["state"]
    rest = [(name, param) for name, param in model.named_parameters() if name != "embed.weight"]
    optimizer = OURS["Adam8bit"](rest)
    model.embed.requires_grad_(False)
    assert actions(ro.load(folder / "all", optimizer, model)) == {"embed.weight": "parked"}
    ro.save(folder / "parked", optimizer, model, weights={"head.weight"})
    assert_same(ro.read_state(folder / "parked"), expected)
    model.embed.requires_grad_(True)
    optimizer.add_param_group({"params": [("embed.weight", model.embed.weight)]})
    train(model, optimizer, 1)
    assert ro.named_state(optimizer, model)["embed.weight"]["step"] == 3


def test_a_sharded_parameter_gets_its_parked_state_back(tmp_path):
    on_ranks(3, park_and_return, tmp_path)


def load_one_process_checkpoint(path):
    torch.manual_seed(1)
    model = nn.Sequential(nn.Linear(8, 7), nn.BatchNorm1d(7))
    optimizer = stock(wrapped(model, "fsdp"))
    ro.load(path / "one", optimizer, model)
    model[1].running_mean += dist.get_rank()
    ro.save(path / "two", optimizer, model)
    return whole(model[0].weight), torch.rand(()).item()


def test_ranks_load_what_one_process_saved_and_keep_the_first_ranks_buffers(tmp_path):
    model = nn.Sequential(nn.Linear(8, 7), nn.BatchNorm1d(7))
    optimizer = stock(model)
    shake(model, optimizer)
    ro.save(tmp_path / "one", optimizer, model)
    (weight, draw), (_, other) = on_ranks(2, load_one_process_checkpoint, tmp_path)
    assert_same(weight, model[0].weight.detach())
    assert draw == torch.rand(()).item() != other
    assert_same(stored(tmp_path / "two"), stored(tmp_path / "one"))
