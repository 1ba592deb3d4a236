"""`ZeroRedundancyOptimizer`, on real ranks."""

import pytest
import torch
from torch.distributed.optim import ZeroRedundancyOptimizer

import resilient_optim as ro
from tests.checkpoint.ranks.jobs import on_ranks
from tests.others import assert_go_on_alike, fit, library, loaded, saved
from tests.support import assert_same, state_of

INNER = {
    "AdamW": torch.optim.AdamW,
    "ours": ro.Adam8bit,
    "bitsandbytes": library("bitsandbytes.optim.AdamW8bit"),
    "Yogi": library("pytorch_optimizer.Yogi"),
}
PRODIGY = library("prodigyopt.Prodigy")


def zero(name):
    kind = type(INNER[name]([torch.ones(1)]))
    return lambda params: ZeroRedundancyOptimizer(params, kind, lr=1e-3)


def save_all(folder):
    results = {}
    for name in INNER:
        model, optimizer = saved(folder / name, zero(name))
        with pytest.raises(ro.InvalidArgumentError, match="spread over several ranks"):
            ro.save(folder / "alone", optimizer, model, process_group="alone")
        results[name] = fit(model, optimizer, range(5, 9)).state_dict()
    return results


def load_all(folder):
    results = {}
    for name in INNER:
        model, optimizer, report = loaded(folder / name, zero(name), hyperparameters="current")
        assert (report.counts(), report.warnings) == ({"kept": 4}, [])
        assert 0 < len(optimizer.optim.state) < 4
        results[name] = fit(model, optimizer, range(5, 9)).state_dict()
    return results


def test_it_resumes_on_another_number_of_ranks_and_without_any(tmp_path):
    expected = on_ranks(2, save_all, tmp_path)[0]
    for found in on_ranks(3, load_all, tmp_path):
        assert_same({name: found[name] for name in expected}, expected)
    for name in expected:
        model, optimizer, _ = loaded(tmp_path / name, INNER[name])
        assert len(state_of(optimizer, model)) == 4
        assert_same(fit(model, optimizer, range(5, 9)).state_dict(), expected[name])


def with_progress_by_rank(folder):
    def build(params):
        return ZeroRedundancyOptimizer(params, type(PRODIGY([torch.ones(1)])), lr=1.0, d0=1e-3)

    first = saved(folder, build, steps=15)
    learnt = first[1].param_groups[0]["d"]
    assert_go_on_alike(first, loaded(folder, build))
    return learnt


def test_each_rank_gets_its_own_progress_back(tmp_path):
    learnt = on_ranks(2, with_progress_by_rank, tmp_path)
    with pytest.warns(ro.ResilientOptimWarning, match="differed by rank"):
        assert loaded(tmp_path, PRODIGY)[1].param_groups[0]["d"] == learnt[0] != learnt[1]
