"""Whatever is saved beside the optimizer comes back as it was, or is refused by name."""

import random
from collections import Counter, OrderedDict, UserList, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import resilient_optim as ro
from tests.support import Net, assert_same, everything, train


@pytest.fixture
def run():
    model = Net()
    optimizer = ro.Adam8bit(model)
    train(model, optimizer)
    return optimizer, model


class Counted:
    def __init__(self, count, picky=False):
        self.count, self.picky = count, picky

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]
        if self.picky:
            raise ValueError("too many workers")


def test_plain_data_keeps_its_types(run, tmp_path):
    data = {
        "numbers": [None, True, 2**80, -0.0, float("inf"), float("nan"), 1j, 0.1],
        "collections": ((1,), {2}, frozenset({3}), deque([4], 5), Counter("aab"), OrderedDict(a=1)),
        "keys": {1: "int", (1, 2): "tuple", "$": "dollar", None: b"\0\xff", "\udc80": "\udc80"},
        "torch": [
            torch.bfloat16,
            torch.device("cpu"),
            torch.eye(2)[:, 0],
            torch.tensor([1j]).conj(),
        ],
        "others": [np.arange(4, dtype=np.uint16)[::2], Path("a b"), torch.zeros(0, 3)],
    }
    ro.save(tmp_path, *run, extras=data)
    assert repr(ro.load(tmp_path, *run).extras) == repr(data)


def test_plain_data_reaches_the_callers_objects(run, tmp_path):
    ro.save(tmp_path, *run, extras={"epoch": 3, "best": {"loss": 0.5}, "mean": torch.ones(2)})
    best, mean = {"stale": 1}, torch.zeros(2)
    extras = {"epoch": 0, "best": best, "mean": mean}
    ro.load(tmp_path, *run, extras=extras)
    assert (extras["epoch"], best, mean.tolist()) == (3, {"loss": 0.5}, [1, 1])


def test_stateful_objects_and_generators(run, tmp_path):
    def build(seed):
        return {
            "scaler": torch.amp.GradScaler("cpu", init_scale=2.0**seed),
            "loader": Counted(seed),
            "average": nn.Linear(2, 2),
            "torch": torch.Generator().manual_seed(seed),
            "numpy": np.random.default_rng(seed),
            "python": random.Random(seed),
        }

    def draw(extras):
        own = [
            torch.rand(1, generator=extras["torch"]),
            extras["numpy"].random(),
            extras["python"].random(),
        ]
        kept = [
            extras["scaler"].get_scale(),
            extras["loader"].count,
            extras["average"].bias.tolist(),
        ]
        return [*own, *kept, torch.rand(1), np.random.randn(), random.random()]

    first = build(1)
    ro.save(tmp_path, *run, extras=first)
    expected, second = draw(first), build(2)
    ro.load(tmp_path, *run, extras=second)
    assert draw(second) == expected


def test_an_extra_that_refuses_its_state_leaves_everything_as_it_was(run, tmp_path):
    ro.save(tmp_path, *run, extras={"first": Counted(1), "second": Counted(2)})
    train(run[1], run[0])
    extras, before = {"first": Counted(7), "second": Counted(8, picky=True)}, everything(*run)
    with pytest.raises(ro.MismatchError, match="'second'(.|\n)*too many workers"):
        ro.load(tmp_path, *run, extras=extras)
    assert [extra.count for extra in extras.values()] == [7, 8]
    assert_same(everything(*run), before)


def test_missing_and_unasked_extras_are_never_silent(run, tmp_path):
    ro.save(tmp_path, *run, extras={"loader": Counted(1)})
    with pytest.warns(ro.ResilientOptimWarning, match="'loader' was not asked for"):
        assert ro.load(tmp_path, *run).extras == {"loader": {"count": 1}}
    with pytest.raises(ro.MismatchError, match="'sampler'. was not saved"):
        ro.load(tmp_path, *run, extras={"sampler": Counted(0)})
    with pytest.warns(ro.ResilientOptimWarning, match="'sampler'|'loader'"):
        ro.load(tmp_path, *run, extras={"sampler": Counted(0)}, migrate=True)


def test_numpy_scalars_and_list_likes_among_the_options_become_plain(tmp_path):
    model = Net()
    optimizer = ro.AdamW(model, lr=np.float32(0.25), betas=UserList([np.float64(0.5), 0.75]))
    optimizer.param_groups[0]["warm_up"] = np.int64(3)
    train(model, optimizer)
    ro.save(tmp_path, optimizer, model)
    second = ro.AdamW(model)
    ro.load(tmp_path, second, model)
    for group in (second.param_groups[0], optimizer.state_dict()["param_groups"][0]):
        assert repr([group["lr"], *group["betas"], group["warm_up"]]) == "[0.25, 0.5, 0.75, 3]"


def test_what_cannot_be_stored_is_refused_by_name_before_anything_is_written(run, tmp_path):
    loop = []
    loop.append(loop)
    for value in ({"deep": [object()]}, loop, torch.ones(1, dtype=torch.complex128)):
        with pytest.raises(ro.UnstorableValueError, match=r"extras\['config'\]"):
            ro.save(tmp_path, *run, extras={"config": value})
    run[0].param_groups[0]["schedule"] = lambda step: step
    with pytest.raises(
        ro.UnstorableValueError, match=r"param_groups\[0\]\['schedule'\] is a function"
    ):
        ro.save(tmp_path, *run)
    assert not list(tmp_path.iterdir())


def test_buffers_and_module_state_come_back_unless_weights_are_declined(tmp_path):
    class Tagged(nn.Linear):
        tag = None

        def get_extra_state(self):
            return {"tag": self.tag}

        def set_extra_state(self, state):
            self.tag = state["tag"]

    model, other = Net(), Net()
    model.a, other.a = Tagged(32, 32), Tagged(32, 32)
    model.a.tag = "trained"
    optimizer, second = ro.AdamW(model), ro.AdamW(other)
    train(model, optimizer)
    ro.save(tmp_path, optimizer, model)
    ro.load(tmp_path, second, other, weights=False)
    assert (other.a.tag, other.norm.num_batches_tracked) == (None, 0)
    ro.load(tmp_path, second, other)
    assert_same(other.state_dict(), model.state_dict())


def test_asking_for_weights_that_were_not_saved_is_a_warning(run, tmp_path):
    ro.save(tmp_path, *run, weights=False)
    assert not list(tmp_path.glob("model*"))
    with pytest.warns(ro.ResilientOptimWarning, match="holds no weights"):
        ro.load(tmp_path, *run)
