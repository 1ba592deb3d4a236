"""Tensor, expert and pipeline parallelism: steps, and checkpoints that load in any other layout."""

import itertools
import warnings
from contextlib import contextmanager
from functools import cache

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import resilient_optim as ro
from resilient_optim.live import placement
from resilient_optim.serialization.opening import open_checkpoint
from resilient_optim.tensors.regions import local_of
from tests.algos.sharding.twins import case
from tests.algos.zoo import ZOO, build, holder
from tests.checkpoint.ranks.jobs import Loader, gathered, on_ranks
from tests.support import assert_same, state_of

ELEMENTWISE = ("Adam8bit", "AdamW", "AdamW8bit", "Lion", "MADGRAD")
EPS = 1e-5
"""With a smaller one, Adam makes whole steps of the rounding in a gradient near zero."""


@cache
def mesh(*shape):
    """On the first ranks. All ranks must ask for it."""
    ranks = torch.arange(torch.Size(shape).numel()).view(shape)
    return DeviceMesh("cpu", ranks, mesh_dim_names=("dp", "tp")[-len(shape) :])


def eight_bit(model):
    return ro.Adam8bit(model, lr=1e-2, backend="torch")


def stock(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-2, eps=EPS)


def fp32(model):
    return ro.AdamW(model, lr=1e-2, eps=EPS, backend="torch")


@contextmanager
def encoding_again(expected=True):
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", ".*cut through blocks")
        yield
    assert any("encoded again" in str(warning.message) for warning in caught) == expected


def assert_near(actual, expected):
    """To within the levels of 8 bits, which lie up to an eighth apart."""
    torch.testing.assert_close(actual, expected, rtol=0.13, atol=1e-5)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=2e-5)


# Tensors that are placed by hand, and given their gradients

R, S = Replicate(), Shard
PLACED = {
    "columns": ((6, 90), (R, S(1))),
    "blocks": ((3, 1024), (S(0), S(1))),
    "uneven_blocks": ((5, 513), (S(0), S(1))),
    "nested": ((5, 40), (S(0), S(0))),
    "nested_columns": ((2, 37), (S(1), S(1))),
    "fsdp_of_tp": ((7, 40), (_StridedShard(0, split_factor=2), S(0))),
    "packed": ((2, 12, 8), (S(0), _StridedShard(1, split_factor=2))),
    "packed_rows": ((12, 33), (R, _StridedShard(0, split_factor=3))),
    "experts": ((4, 6, 10), (S(0), S(2))),
    "empty_shards": ((1, 1, 40), (S(0), S(1))),
    "bias": ((3,), (S(0), S(0))),
    "copies": ((4, 32), (R, R)),
    "scalar": ((), (R, R)),
}
CROSSED = ("columns", "uneven_blocks", "nested_columns", "packed", "experts", "empty_shards")
LAYOUTS = {
    "placed": lambda name, shape: (mesh(2, 2), PLACED[name][1]),
    "last_axis": lambda name, shape: (mesh(4), [S(len(shape) - 1) if shape else R]),
    "unpacked": lambda name, shape: (mesh(2, 2), (R, R) if "packed" in name else PLACED[name][1]),
    "rows": lambda name, shape: (mesh(4), [S(0) if shape else R]),
}


class Placed:
    def __init__(self, layout, make=fp32, seed=0, grown=0):
        torch.manual_seed(seed)
        self.layout = LAYOUTS.get(layout)
        shapes = {name: shape for name, (shape, _) in PLACED.items()}
        shapes["columns"] = (6 + grown, 90 + grown)
        self.model = holder(**{n: self.spread(n, torch.randn(s)) for n, s in shapes.items()})
        self.optimizer = make(self.model)
        self.both = self.optimizer, self.model

    def spread(self, name, tensor):
        if self.layout is None:
            return tensor
        return distribute_tensor(tensor, *self.layout(name, tensor.shape), src_data_rank=None)

    def train(self, *seeds):
        for seed in seeds:
            torch.manual_seed(seed)
            for name, param in self.model.named_parameters():
                param.grad = self.spread(name, torch.randn(param.shape))
            self.optimizer.step()
        return self

    def all(self):
        return gathered(self.model, self.optimizer)


def check_elementwise_optimizers_step_as_one_process_does(folder):
    for name in ELEMENTWISE:

        def make(model, name=name):
            return getattr(ro, name)(model, weight_decay=0.1, state_format="fp32", backend="torch")

        with case(name):
            assert_close(
                Placed("placed", make).train(1, 2).all(), Placed(None, make).train(1, 2).all()
            )


def check_they_do_in_8_bits_too(folder):
    exact = Placed(None).train(1, 2).all()
    for backend in ("torch", "numba"):
        run = Placed(
            "placed",
            lambda m, b=backend: ro.AdamW(m, 1e-2, eps=EPS, state_format="8bit", backend=b),
        )
        first = run.train(1).all()["state"]
        assert_near(first, Placed(None).train(1).all()["state"])
        torch.testing.assert_close(
            run.train(2).all()["weights"], exact["weights"], rtol=0, atol=2e-3
        )
        for name in (*CROSSED, "blocks"):
            codes = run.optimizer.state[getattr(run.model, name)]["exp_avg::codes"]
            assert codes.to_local().shape == getattr(run.model, name).to_local().shape
        replicas = [None] * 4
        dist.all_gather_object(replicas, run.model.columns.to_local().detach())
        assert_same(torch.cat(replicas[:2]), torch.cat(replicas[2:]))
    run.optimizer.param_groups[0]["state_format"] = "fp32"
    assert "exp_avg" in run.train(3).optimizer.state[run.model.columns]


def check_the_others_are_refused_at_construction(folder):
    for name in set(ZOO) - set(ELEMENTWISE):
        for placements in ([R, S(1)], [S(0), S(0)]):
            model = holder(odd=distribute_tensor(torch.ones(8, 8), mesh(2, 2), placements))
            with pytest.raises(
                ro.InvalidArgumentError, match="odd is placed as .* not elementwise"
            ):
                build(name, model)


def check_any_layout_loads_into_any_other(folder):
    for make in (fp32, stock):
        saved = {}
        for layout in ("placed", "last_axis"):
            run = Placed(layout, make).train(1, 2)
            ro.save(folder / make.__name__ / layout, *run.both)
            saved[layout] = run.all(), run.train(3).all()
        for source, target in [
            *itertools.product(["placed"], ["placed", "last_axis", "rows", None]),
            ("last_axis", "placed"),
        ]:
            with case(make.__name__, source, target):
                run = Placed(target, make, seed=1)
                report = ro.load(
                    folder / make.__name__ / source, *run.both, low_memory=source != target
                )
                assert report.counts() == {"kept": len(PLACED)}
                assert_same(run.all(), saved[source][0])
                (assert_same if source == target else assert_close)(
                    run.train(3).all(), saved[source][1]
                )
    ro.save(folder / "alone" / str(dist.get_rank()), *Placed(None).both, process_group="alone")
    ro.save(folder / "fresh", *Placed("placed").both)
    alone, fresh = (
        open_checkpoint(folder / name).snapshot.weights for name in ("alone/0", "fresh")
    )
    assert [w.fingerprint for w in alone.values()] == [w.fingerprint for w in fresh.values()]


def check_masters_go_between_layouts_and_precisions(folder):
    def narrow(bits):
        return lambda model: ro.AdamW(model.bfloat16(), master_bits=bits, backend="torch")

    def partitioned(model):
        options = {"master_bits": 32, "backend": "torch"}
        return ZeroRedundancyOptimizer(model.bfloat16().parameters(), ro.AdamW, **options)

    def masters(state):
        return {name: slots["master"] for name, slots in state.items()}

    run = Placed("rows").train(1)
    exact = run.all()["weights"]
    ro.save(folder / "0", *run.both)
    for number, (layout, make) in enumerate([("placed", narrow(32)), (None, partitioned)]):
        run = Placed(layout, make, seed=1)
        ro.load(folder / str(number), *run.both, low_memory=True)
        ro.save(folder / str(number + 1), *run.both)
        assert_same(masters(ro.read_state(folder / str(number + 1))), exact)
    run = Placed("last_axis", seed=1)
    ro.load(folder / "2", *run.both)
    assert_same(run.all()["weights"], exact)
    run = Placed("placed", narrow(32), seed=1)
    ro.load(folder / "2", *run.both)
    run.optimizer.param_groups[0]["master_bits"] = 24
    ro.rebind(*run.both)
    torch.testing.assert_close(masters(run.all()["state"]), exact, rtol=2**-15, atol=0)


def check_8_bit_blocks_that_are_cut_are_encoded_again(folder):
    run = Placed("placed", eight_bit).train(1, 2)
    with encoding_again():
        ro.save(folder / "8bit", *run.both)
    ro.save(folder / "exact", *run.both, state_format="fp32")
    before, after = run.all(), run.train(3).all()
    params = open_checkpoint(folder / "8bit").snapshot.optimizers["optimizer"].params
    assert {params[name].slots["exp_avg"].slot.storage.kind for name in CROSSED} == {"auto8bit"}
    for layout in ("placed", "rows", None):
        again = Placed(layout, eight_bit, seed=1)
        report = ro.load(folder / "8bit", *again.both, low_memory=True)
        converted = [name for name, entry in report.entries.items() if entry.action == "converted"]
        assert converted == (list(CROSSED) if layout == "placed" else [])
        assert ("encoded again" in str(report)) == (layout == "placed")
        state = again.all()["state"]
        assert_near(state, before["state"])
        for name in PLACED.keys() - CROSSED:
            assert_same(state[name], before["state"][name])
    again = Placed("placed", eight_bit, seed=1)
    ro.load(folder / "exact", *again.both)
    assert_same(again.train(3).all(), after)


def check_a_load_follows_an_edit(folder):
    ro.save(folder, *Placed("last_axis").train(1, 2).both)
    runs = [Placed(layout, seed=1, grown=3) for layout in ("placed", None)]
    for run in runs:
        assert (
            ro.load(folder, *run.both, migrate=True, low_memory=True).entries["columns"].action
            == "resized"
        )
    assert_close(*(run.train(3).all() for run in runs))
    run = runs[0]
    run.model.columns = nn.Parameter(run.spread("columns", torch.ones(9, 100)))
    with pytest.raises(ro.InvalidArgumentError, match="some lie on another rank"):
        ro.rebind(*run.both)


def check_rebind_keeps_the_tiles_of_an_edited_model(folder):
    run = Placed("placed", eight_bit).train(1)
    before = run.all()["state"]
    run.model.late = nn.Parameter(run.spread("columns", torch.ones(4, 70)))
    assert ro.rebind(*run.both).counts() == {"kept": len(PLACED), "fresh": 1}
    assert_same(run.all()["state"], before)


def check_state_dicts_and_torchs_own_checkpoints(folder):
    for flat in (False, True):
        options = StateDictOptions(flatten_optimizer_state_dict=flat)
        run, again = (
            Placed("unpacked", eight_bit).train(1, 2),
            Placed("unpacked", eight_bit, seed=1),
        )
        states = [
            dict(enumerate(get_state_dict(r.model, r.optimizer, options=options)))
            for r in (run, again)
        ]
        dcp.save(states[0], checkpoint_id=folder / str(flat))
        dcp.load(states[1], checkpoint_id=folder / str(flat))
        loaded = {"model_state_dict": states[1][0], "optim_state_dict": states[1][1]}
        set_state_dict(again.model, again.optimizer, **loaded, options=options)
        run.optimizer.load_state_dict(run.optimizer.state_dict())
        if not flat:
            plain, options = Placed(None, eight_bit), StateDictOptions(full_state_dict=True)
            with pytest.warns(ro.ResilientOptimWarning, match="5 converted"):
                plain.optimizer.load_state_dict(get_state_dict(*run.both[::-1], options=options)[1])
            assert_near(plain.all()["state"], run.all()["state"])
        assert_same(again.train(3).all(), run.train(3).all())


def check_a_state_dict_of_tiles_is_converted(folder):
    for old, new in [(fp32, eight_bit), (eight_bit, fp32), (stock, eight_bit)]:
        run, again = Placed("placed", old).train(1), Placed("placed", new)
        with pytest.warns(ro.ResilientOptimWarning, match="converted"):
            again.optimizer.load_state_dict(run.optimizer.state_dict())
        assert_near(again.all()["state"], run.all()["state"])
    with pytest.raises(ro.InvalidArgumentError, match="some lie on another rank"):
        Placed("last_axis", eight_bit).optimizer.load_state_dict(run.optimizer.state_dict())


# A model that trains under torch's own tensor, data and pipeline parallelism


class Block(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.norm, self.up, self.down = (
            nn.LayerNorm(34),
            nn.Linear(34, hidden),
            nn.Linear(hidden, 34),
        )
        self.calls = 0

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())

    def get_extra_state(self):
        return self.calls

    def set_extra_state(self, state):
        self.calls = state


class Stack(nn.Module):
    def __init__(self, keep=range(4), seed=0, hidden=74, order=range(4)):
        super().__init__()
        torch.manual_seed(seed)
        blocks = [Block(hidden) for _ in range(5)]
        self.layers = nn.ModuleDict({str(i): blocks[order[i]] for i in keep})

    def forward(self, x):
        for layer in self.layers.values():
            x = layer(x)
        return x


def parallel(model, tp=None, dp=None):
    for block in model.layers.values() if tp else ():
        parallelize_module(block, tp, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    if dp:
        for block in model.layers.values():
            fully_shard(block, mesh=dp)
        fully_shard(model, mesh=dp)
    return model


def batch(seed):
    return torch.randn(2, 12, 34, generator=torch.Generator().manual_seed(seed))


def fit(model, optimizer, *seeds, part=0, parts=1):
    for seed in seeds:
        inputs, targets = batch(seed).chunk(parts, 1)[part]
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()


def check_fsdp2_with_tensor_parallelism(folder):
    grid, three, rank = mesh(2, 2), mesh(3), dist.get_rank()
    for make in (fp32, stock, eight_bit):
        url, plain = folder / make.__name__, Stack(range(2))
        model = parallel(Stack(range(2)), grid["tp"], grid["dp"])
        assert type(model.layers["0"].up.weight.placements[0]) is _StridedShard
        assert model.layers["0"].down.weight.placements == (S(0), S(1))
        optimizer, reference = make(model), make(plain)
        fit(plain, reference, 1, 2)
        with encoding_again(make is eight_bit), ro.CheckpointManager(url, optimizer, model) as run:
            fit(model, optimizer, 1, 2, part=rank // 2, parts=2)
            saved = gathered(model, optimizer)
            run.save(2)
            fit(model, optimizer, 3, part=rank // 2, parts=2)  # while that is being written
        if make is eight_bit:
            torch.testing.assert_close(
                saved["weights"], dict(plain.named_parameters()), rtol=0, atol=5e-3
            )
        else:
            assert_close(saved, gathered(plain, reference))
            again = parallel(Stack(range(2), seed=1), grid["tp"], grid["dp"])
            with ro.CheckpointManager(url, resumed := make(again), again) as run:
                assert run.resume().step == 2
            fit(again, resumed, 3, part=rank // 2, parts=2)
            assert_same(gathered(again, resumed), gathered(model, optimizer))
        other = parallel(Stack(range(2), seed=1), dp=three if rank < 3 else None)
        group = three.get_group() if rank < 3 else "alone"
        ro.load(url, loaded := make(other), other, process_group=group)
        assert isinstance(other.layers["0"].up.weight, DTensor) == (rank < 3)
        (assert_near if make is eight_bit else assert_same)(gathered(other, loaded), saved)


def grouped(model):
    matrices = [item for item in model.named_parameters() if item[1].ndim > 1]
    vectors = [item for item in model.named_parameters() if item[1].ndim < 2]
    groups = [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]
    return ro.AdamW(groups, lr=1e-2, eps=EPS, backend="torch")


def part_of(everything, model):
    names = dict(model.named_parameters())
    return {kind: {name: tensors[name] for name in names} for kind, tensors in everything.items()}


def check_two_pipeline_stages_make_one_checkpoint(folder):
    """Two replicas of the pipeline: ranks 0 and 1 are its first stage."""
    stage, group = dist.get_rank() // 2, mesh(2, 2).get_group("dp")

    def start(seed):
        model = Stack(range(2 * stage, 2 * stage + 2), seed)
        optimizer = grouped(model)
        extras = {"schedule": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)}
        extras |= {} if stage else {"loader": Loader()}
        x = torch.zeros(6, 34, requires_grad=True)
        part = PipelineStage(model, stage, 2, torch.device("cpu"), x, x, group=group)
        return model, optimizer, extras, ScheduleGPipe(part, 2, nn.functional.mse_loss)

    def step(seed, model, optimizer, extras, schedule):
        optimizer.zero_grad()
        schedule.step(target=batch(seed)[1]) if stage else schedule.step(batch(seed)[0])
        optimizer.step()
        extras["schedule"].step()

    model, optimizer, extras, _ = job = start(0)
    step(1, *job)
    extras.get("loader", Loader()).position = 7
    for name, block in model.layers.items():
        block.calls = 10 + int(name)
    with ro.CheckpointManager(folder, optimizer, model, extras=extras) as run:
        run.save(1, {"loss": 0.5} if stage else None)
        step(2, *job)
    again = start(1)
    with ro.CheckpointManager(folder, again[1], again[0], extras=again[2]) as run:
        report = run.resume()
    assert (report.counts(), report.lost) == ({"kept": 12}, [])
    assert stage or again[2]["loader"].position == 7
    step(2, *again)
    assert_same(gathered(*again[:2]), gathered(model, optimizer))

    plain, loaded = Stack(), Stack(seed=1)
    fit(plain, reference := grouped(plain), 1)
    optimizer = grouped(loaded)
    extras = {
        "schedule": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5),
        "loader": Loader(),
    }
    assert ro.load(folder, optimizer, loaded, extras=extras, process_group="alone").lost == []
    assert_close(gathered(loaded, optimizer), gathered(plain, reference))
    assert [block.calls for block in loaded.layers.values()] == [10, 11, 12, 13]
    assert (extras["loader"].position, optimizer.param_groups[1]["lr"]) == (7, 5e-3)
    saved = open_checkpoint(next(folder.glob("step-*"))).snapshot
    assert saved.metadata["metrics"] == {"loss": 0.5}
    assert [len(group.params) for group in saved.optimizers["optimizer"].groups] == [8, 16]


def check_stages_of_any_kind_and_number(folder):
    rank, grid, plain = dist.get_rank(), mesh(2, 2), Stack()
    fit(plain, reference := stock(plain), 1)
    expected = gathered(plain, reference)
    ro.save(folder / "0", reference, plain)
    halves = range(rank // 2 * 2, rank // 2 * 2 + 2)
    layouts = [
        lambda: parallel(Stack(halves, 1), tp=grid["tp"]),
        lambda: Stack([rank], 1),
        lambda: parallel(Stack([0] if rank % 2 else [1, 2, 3], 1), dp=grid["dp"]),
        lambda: parallel(Stack(seed=1), tp=grid["tp"]),  # each of two meshes has a copy
        lambda: parallel(Stack([0, 1 + rank % 2, 3], 1), tp=grid["dp"]),  # and of some layers only
        lambda: Stack(seed=1),
    ]
    for number, layout in enumerate(layouts):
        with case(number):
            optimizer = stock(model := layout())
            assert ro.load(folder / str(number), optimizer, model, low_memory=True).lost == []
            assert_same(gathered(model, optimizer), part_of(expected, model))
            ro.save(folder / str(number + 1), optimizer, model)
    prints = [
        {name: w.fingerprint for name, w in open_checkpoint(url).snapshot.weights.items()}
        for url in folder.iterdir()
    ]
    assert all(each == prints[0] for each in prints)


def check_experts_under_names_of_their_own(folder):
    """Every rank has a tile of the router, and an expert that no other has."""

    def start(experts, seed):
        torch.manual_seed(seed)
        router, weights = torch.randn(4, 40), torch.randn(4, 3, 40)
        router = router if experts[1:] else distribute_tensor(router, mesh(2, 2), [S(0), S(1)])
        model = holder(router=router, **{f"expert{i}": weights[i].clone() for i in experts})
        return stock(model), model

    runs = start([dist.get_rank()], 0), start(range(4), 0)
    for optimizer, model in runs:
        for param in model.parameters():
            param.grad = param.detach().cos()
        optimizer.step()
    ro.save(folder, *runs[0])
    for experts in ([3 - dist.get_rank()], range(4)):
        ro.load(folder, *(run := start(experts, 1)))
        assert_close(gathered(*run[::-1]), part_of(gathered(*runs[1][::-1]), run[1]))


def check_an_edit_may_move_a_layer_to_another_stage(folder):
    last = dist.get_rank() >= 2
    model = Stack([2, 3] if last else [0, 1])
    fit(model, optimizer := stock(model), 1)
    ro.save(folder, optimizer, model)
    state, weights = ro.read_state(folder), ro.read_weights(folder)
    order = [0, 4, 1, 2, 3]
    edited = Stack([2, 3, 4] if last else [0, 1], order=order)
    for name, param in edited.named_parameters():
        source = f"layers.{order[int(name[7])]}{name[8:]}"
        param.data = weights.get(source, param.data)
    with pytest.raises(ro.MismatchError):
        ro.load(folder, stock(edited), edited)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The extra state of the module|No module takes")
        report = ro.load(folder, optimizer := stock(edited), edited, migrate=True)
    assert (report.counts(), report.lost) == (
        {"renamed": 18} if last else {"kept": 6, "fresh": 6},
        [],
    )
    if last:
        assert_same(
            state_of(optimizer, edited)["layers.2.up.weight"], dict(state["layers.1.up.weight"])
        )
    shorter = Stack([2] if last else [0, 1])
    with pytest.warns(ro.ResilientOptimWarning) as caught:
        report = ro.load(folder, stock(shorter), shorter, migrate=True)
    assert any("layers.3" in str(w.message) for w in caught) and len(report.lost) == 6


def check_stages_whose_optimizers_differ(folder):
    last = dist.get_rank() >= 2

    def start(make, seed):
        model = Stack([2, 3] if last else [0, 1], seed)
        return make(model), model

    makers = {
        "rates": lambda model: torch.optim.AdamW(model.parameters(), lr=0.1 if last else 0.2),
        "classes": lambda model: (ro.Lion if last else ro.Adam8bit)(model, backend="torch"),
    }
    for name, make in makers.items():
        run, again = start(make, 0), start(make, 1)
        fit(*run[::-1], 1)
        ro.save(folder / name, *run)
        again[0].param_groups[0]["lr"] = 1.0
        assert ro.load(folder / name, *again).lost == []
        assert again[0].param_groups[0]["lr"] == run[0].param_groups[0]["lr"]
        assert_same(gathered(*again[::-1]), gathered(*run[::-1]))


def check_the_stages_schedules_follow_their_layers(folder):
    """Each layer has a rate of its own, and each stage as many groups as there are milestones."""
    schedules, rank = torch.optim.lr_scheduler, dist.get_rank()

    def start(layers):
        model = Stack(layers)
        groups = [{"params": model.layers[str(i)].parameters(), "lr": 1.0 + i} for i in layers]
        optimizer = torch.optim.SGD(groups)
        parts = [schedules.LambdaLR(optimizer, lambda t, i=i: 1 / (i + t)) for i in (1, 2, 3)]
        return optimizer, model, schedules.SequentialLR(optimizer, parts, [1, 3])

    def rates(optimizer, model, schedule, steps):
        for _ in range(steps):
            optimizer.step()
            schedule.step()
        return dict(zip(model.layers, schedule.get_last_lr(), strict=True))

    expected, run = rates(*start(range(4)), 4), start([2, 3] if rank >= 2 else [0, 1])
    rates(*run, 2)
    ro.save(folder, *run[:2], extras={"schedule": run[2]})
    for layers, group in [(run[1].layers, None), ([3 - rank], None), (range(4), "alone")]:
        again = start(list(map(int, layers)))
        ro.load(folder, *again[:2], extras={"schedule": again[2]}, process_group=group)
        assert rates(*again, 2) == {name: expected[name] for name in again[1].layers}
    rates(*run, rank // 2)  # schedules that differ otherwise stay each rank's own
    ro.save(folder, *run[:2], extras={"schedule": run[2]}, overwrite=True)
    again = start(list(map(int, run[1].layers)))
    ro.load(folder, *again[:2], extras={"schedule": again[2]})
    assert rates(*again, 2) == rates(*run, 2)


def assert_resumes(folder, start):
    def step(optimizer, model):
        for param in model.parameters():
            param.grad = param.detach().cos()
        optimizer.step()
        return {name: local_of(param).detach() for name, param in model.named_parameters()}

    run, again = start(0), start(1)
    step(*run)
    ro.save(folder, *run)
    assert ro.load(folder, *again).lost == []
    assert_same(step(*again), step(*run))


def check_stages_whose_replicas_divide_the_state(folder):
    group, layers = mesh(2, 2).get_group("tp"), [dist.get_rank() // 2]
    makers = {
        "zero": lambda m: ZeroRedundancyOptimizer(m.parameters(), torch.optim.AdamW, group),
        "trion": lambda m: ro.Trion(m, process_group=group, backend="torch"),
    }
    for name, make in makers.items():
        assert_resumes(folder / name, lambda seed, make=make: (make(m := Stack(layers, seed)), m))
        assert len(ro.read_state(folder / name)) == 12


def check_meshes_and_shards_that_are_degenerate(folder):
    cases = [(mesh(4, 1), 74, "SM3"), (mesh(2, 2), 1, "MADGRAD"), (mesh(2, 2), 1, None)]
    for number, (grid, hidden, name) in enumerate(cases):

        def start(seed, grid=grid, hidden=hidden, name=name):
            model = parallel(Stack([0], seed, hidden), grid["tp"], grid["dp"])
            return build(name, model, backend="torch") if name else stock(model), model

        assert_resumes(folder / str(number), start)


def check_frozen_tiles_of_a_stage_are_written_once(folder):
    model = parallel(Stack([dist.get_rank() // 2]), mesh(2, 2)["tp"])
    next(iter(model.layers.values())).down.requires_grad_(False)
    weights = gathered(model, optimizer := stock(model))["weights"]
    with ro.CheckpointManager(folder, optimizer, model, state_format="8bit") as run:
        for step in (1, 2):
            fit(model, optimizer, step)
            run.save(step)
    assert len(list((folder / "shared").iterdir())) == 4
    frozen = {name: values for name, values in weights.items() if "down" in name}
    assert_same({name: ro.read_weights(folder)[name] for name in frozen}, frozen)


def check_tiles_are_not_traded_unless_the_ranks_agree(folder):
    run = Placed("placed").train(1)
    if dist.get_rank() == 3:
        del run.optimizer.state[run.model.experts]
    with pytest.raises(ro.RankError, match="Rank 3 and rank 0 hold different state"):
        ro.save(folder, *run.both)
    assert not folder.exists()


def check_one_name_for_two_tensors_is_refused(folder):
    stage = dist.get_rank() // 2
    for tp in (None, mesh(2, 2)["tp"]):
        model = parallel(Stack([0], seed=stage), tp=tp)
        with pytest.raises(
            ro.RankError, match="under the name layers.0.up.weight. Nothing was saved"
        ):
            ro.save(folder, stock(model), model)
    assert not folder.exists()


CHECKS = [name for name in dir() if name.startswith("check_")]


def run_checks(folder, names):
    placement._READ_ELEMENTS = 1000  # so that the larger tiles are read in several parts
    for name in names:
        with case(name):
            globals()[name](folder / name)


@pytest.mark.parametrize("half", [0, 1])
def test_on_four_ranks(tmp_path, half):
    on_ranks(4, run_checks, tmp_path, CHECKS[half::2])
    checkpoints = [manifest.parent for manifest in tmp_path.rglob("manifest.json")]
    assert checkpoints and all(ro.verify(url)["ok"] for url in checkpoints)
