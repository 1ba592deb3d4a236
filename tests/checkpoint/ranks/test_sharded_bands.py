"""Bands and 4-bit codes on shards: no band spans two ranks, and any layout loads any other's."""

import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import resilient_optim as ro
from tests.algos.zoo import build, holder
from tests.checkpoint.ranks.jobs import gathered, on_ranks
from tests.support import actions, assert_same

SHAPES = {
    "even": (96, 16),
    "uneven": (75, 13),
    "prime": (74, 16),
    "short": (102, 41),
    "wide": (6, 301),
    "vector": (4608,),
}
CASES = [("Adam8bit", "8bit", 0), ("Adam8bit", "4bit", 0), ("Automagic", "8bit", 0)]
CASES += [("Adam8bit", "4bit", -1)]


class Run:
    def __init__(self, name, state_format, axis, size=None):
        self.mesh, self.axis = size and init_device_mesh("cpu", (size,)), axis
        self.model = holder(**{key: self.spread(torch.ones(s)) for key, s in SHAPES.items()})
        self.optimizer = build(name, self.model, backend="torch", state_format=state_format)
        self.both = self.optimizer, self.model

    def spread(self, tensor):
        placements = [Shard(self.axis % tensor.ndim)]
        return distribute_tensor(tensor, self.mesh, placements) if self.mesh else tensor

    def step(self, seed):
        torch.manual_seed(seed)
        for param in self.model.parameters():
            param.grad = self.spread(torch.randn(param.shape))
        self.optimizer.step()
        return self.tensors()

    def tensors(self):
        return gathered(self.model, self.optimizer)

    def from_dcp(self, folder):
        state = get_state_dict(self.model, self.optimizer)
        both = dict(zip("mo", state, strict=True))
        dcp.load(both, checkpoint_id=folder)
        set_state_dict(*self.both[::-1], model_state_dict=both["m"], optim_state_dict=both["o"])
        return self


def save_and_resume(folder):
    results = []
    for number, case in enumerate(CASES):
        run, place = Run(*case, 2), folder / str(number)
        results.append(run.step(0))
        if case[2]:
            with pytest.warns(ro.ResilientOptimWarning, match="encoded again"):
                ro.save(place / "own", *run.both)
        else:
            ro.save(place / "own", *run.both)
        ro.save(place / "exact", *run.both, state_format="fp32")
        state = get_state_dict(run.model, run.optimizer)
        dcp.save(dict(zip("mo", state, strict=True)), checkpoint_id=place / "dcp")
        expected = run.step(1)

        report = ro.load(place / ("exact" if case[2] else "own"), *(again := Run(*case, 2)).both)
        assert case[2] or not actions(report)
        assert_same(again.step(1), expected)
        assert_same(Run(*case, 2).from_dcp(place / "dcp").step(1), expected)

    run = Run("Adam8bit", "fp32", 0, 2)
    results.append(run.step(0))
    ro.save(folder / "narrowed", *run.both, state_format="4bit")
    return results


def load_elsewhere(folder, size):
    results = []
    warnings.filterwarnings("ignore", ".*converted")
    for number, case in enumerate(CASES):
        run = Run(*case[:2], 0, size)
        ro.load(folder / str(number) / "own", *run.both)
        results.append([run.tensors()])
        if not case[2]:
            results[-1].append(Run(*case, size).from_dcp(folder / str(number) / "dcp").tensors())
        run.step(1)
    return results


def assert_near(actual, expected, bound):
    for name, slots in expected.items():
        for key, values in slots.items():
            assert (actual[name][key] - values).float().norm() <= bound * values.float().norm()


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_two_ranks_resume_exactly_and_three_or_one_within_a_rounding(tmp_path):
    *saved, exact = on_ranks(2, save_and_resume, tmp_path)[0]
    assert_near(ro.read_state(tmp_path / "narrowed"), exact["state"], 0.25)
    for loaded in on_ranks(3, load_elsewhere, tmp_path, 3)[0], load_elsewhere(tmp_path, None):
        for case, routes, expected in zip(CASES, loaded, saved, strict=True):
            for actual in routes:
                assert_same(actual["weights"], expected["weights"])
                assert_near(actual["state"], expected["state"], 0.04 if "8bit" in case else 0.3)
