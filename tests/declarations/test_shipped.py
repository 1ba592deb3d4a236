"""The libraries that we declare: exact resumes, growth, their own files and conversion."""

import copy

import pytest
import torch

import resilient_optim as ro
from resilient_optim.containers.blockwise import blockwise, codebook
from resilient_optim.containers.coding import encode
from tests.others import assert_go_on_alike, fit, library, loaded, net, saved, step, strict
from tests.support import assert_same, python, state_of

pytestmark = strict
BNB, AO = "bitsandbytes.optim.", "torchao.optim."
PRODIGY = library("prodigyopt.Prodigy")
FREE = library("schedulefree.AdamWScheduleFree", lr=1e-2)
SHIPPED = {
    **{
        n: library(BNB + n)
        for n in ("Adam8bit", "AdamW", "PagedAdamW8bit", "Lion8bit", "PagedLion")
    },
    **{f"ao {n}": library(AO + n) for n in ("Adam8bit", "AdamW4bit", "AdamWFp8")},
    "Prodigy": PRODIGY,
    "AdamWScheduleFree": FREE,
    "RAdamScheduleFree": library("schedulefree.RAdamScheduleFree"),
    "SGDScheduleFree": library("schedulefree.SGDScheduleFree", lr=0.1),
    "CAME": library("came_pytorch:CAME", lr=1e-3),
    **{
        f"optimi {name}": library(f"optimi.{name}", lr=1e-3, triton=False)
        for name in ("AdamW", "RAdam", "StableAdamW", "Ranger", "Adan", "Lion")
    },
    "optimi SGD": library("optimi.SGD", lr=0.1, momentum=0.9),
}
each = pytest.mark.parametrize("name", SHIPPED)


def kinds(optimizer, model):
    """The type, dtype and shape of all that it holds for a matrix."""
    held = optimizer.state[model[1].weight].items()
    return {k: (type(v), getattr(v, "dtype", None), getattr(v, "shape", None)) for k, v in held}


@each
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_resumes_exactly_in_its_own_containers(name, dtype, tmp_path):
    first = saved(tmp_path, SHIPPED[name], dtype=dtype)
    second = loaded(tmp_path, SHIPPED[name], dtype=dtype, hyperparameters="current")
    assert second[2].counts() == {"kept": 4}
    assert kinds(second[1], second[0]) == kinds(first[1], first[0])
    assert_go_on_alike(first, second)


@each
def test_it_loads_its_own_file(name, tmp_path):
    model, optimizer = saved(tmp_path / "ours", SHIPPED[name])
    torch.save(
        {"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "a.pt"
    )
    second = loaded(tmp_path / "a.pt", SHIPPED[name])
    assert second[2].counts() == {"kept": 4}
    assert_go_on_alike((model, optimizer), second)


@each
def test_it_follows_growth(name, tmp_path):
    before = state_of(*saved(tmp_path, SHIPPED[name])[::-1])
    model, optimizer, report = loaded(tmp_path, SHIPPED[name], outputs=68, migrate=True)
    assert (report.counts(), report.lost) == ({"kept": 2, "resized": 2}, [])
    for key, slots in state_of(optimizer, model).items():
        for slot, values in slots.items():
            old = before[key][slot]
            assert_same(values[tuple(map(slice, old.shape))], old, f"{key}/{slot}")
    fresh = SHIPPED[name]((other := net(outputs=68)).parameters())
    fit(other, fresh)
    assert kinds(optimizer, model) == kinds(fresh, other)
    assert all(p.isfinite().all() for p in fit(model, optimizer).parameters())


@pytest.mark.parametrize("name", [name for name in SHIPPED if name != "SGDScheduleFree"])
@pytest.mark.parametrize("source", ["checkpoint", "file"])
def test_it_converts_to_ours(name, source, tmp_path):
    """Under a constant gradient, the moments are its powers, less the target's bias."""
    power = 1 if name.endswith(("Lion", "Lion8bit", "SGD", "Adan")) else 2
    model, steps = net(), 400 if name in ("optimi Lion", "optimi SGD") else 4  # they count none
    theirs = SHIPPED[name](model.parameters())
    getattr(theirs, "train", lambda: None)()
    if name == "Prodigy":
        theirs.param_groups[0] |= {"d": 1e-3, "d_max": 1e-3, "growth_rate": 1.0}
    for _ in range(steps):
        for param in model.parameters():
            param.grad = torch.full_like(param, 0.5)
        step(theirs)
    ro.save(tmp_path / "checkpoint", theirs, model)
    torch.save({"model": model.state_dict(), "optimizer": theirs.state_dict()}, tmp_path / "file")
    target, slot = [("Lion", "exp_avg"), ("AdamW", "exp_avg_sq")][power - 1]
    ro.convert(
        tmp_path / source, tmp_path / "out", optimizer=target, options={"betas": (0.9, 0.99)}
    )
    found = ro.read_state(tmp_path / "out")["1.weight"][slot]
    wanted = torch.full_like(found, 0.5**power * (1 - 0.99**steps))
    torch.testing.assert_close(found, wanted, rtol=0.02, atol=0)


@pytest.mark.parametrize("name", ["Adam8bit", "ao Adam8bit", "Lion8bit"])
def test_quantised_state_goes_to_ours_and_back(name, tmp_path):
    build, ours = SHIPPED[name], ro.Lion if "Lion" in name else ro.Adam8bit
    model, optimizer = saved(tmp_path / "theirs", build)
    wanted = state_of(optimizer, model)["0.weight"]["exp_avg"]
    direct = ours(net())
    with pytest.warns(ro.ResilientOptimWarning):
        direct.load_state_dict(optimizer.state_dict())
    middle = loaded(tmp_path / "theirs", ours)
    assert_same(
        state_of(direct)["0.weight"]["exp_avg"], state_of(*middle[1::-1])["0.weight"]["exp_avg"]
    )
    ro.save(tmp_path / "ours", middle[1], middle[0])
    back = loaded(tmp_path / "ours", build)
    assert kinds(back[1], back[0]) == kinds(optimizer, model)
    found = state_of(back[1], back[0])["0.weight"]["exp_avg"]
    assert (found - wanted).norm() < 0.04 * wanted.norm()


def test_the_codebooks_are_the_libraries_own():
    from bitsandbytes.functional import create_dynamic_map
    from torchao.optim import subclass_4bit

    assert_same(codebook("signed8"), create_dynamic_map(signed=True))
    assert_same(codebook("unsigned8"), create_dynamic_map(signed=False))
    assert_same(codebook("signed4"), torch.tensor(subclass_4bit.get_qmap_signed()))
    assert_same(codebook("unsigned4"), torch.tensor(subclass_4bit.get_qmap_unsigned()))
    values = torch.tensor([1.0, 1e-12, 0.0])
    assert encode(blockwise("", "unsigned8", 256), values).decode().sign().tolist() == [1, 1, 0]


def test_bitsandbytes_keeps_a_module_in_32_bits_if_told_to(tmp_path):
    from bitsandbytes.optim import GlobalOptimManager

    saved(tmp_path, SHIPPED["Adam8bit"])
    model, manager = net(), GlobalOptimManager.get_instance()
    manager.register_module_override(model[0], "weight", {"optim_bits": 32})
    try:
        ro.load(tmp_path, optimizer := SHIPPED["Adam8bit"](model.parameters()), model)
    finally:
        manager.initialize()
    dtypes = [optimizer.state[layer.weight]["state1"].dtype for layer in model]
    assert dtypes == [torch.float32, torch.uint8]


@pytest.mark.parametrize("policy", ["saved", "current"])
def test_a_new_first_group_takes_over_prodigys_step_size(policy, tmp_path):
    old = net()
    old[0].requires_grad_(False)
    fit(old, first := PRODIGY(old[1].parameters()), range(30))
    ro.save(tmp_path, first, old)
    model = net()
    second = PRODIGY([{"params": layer.parameters()} for layer in model])
    ro.load(tmp_path, second, model, migrate=True, hyperparameters=policy)
    assert [group["d"] for group in second.param_groups] == [first.param_groups[0]["d"]] * 2
    assert first.param_groups[0]["d"] > 1e-5


def test_prodigy_starts_a_resized_sample_from_the_weights(tmp_path):
    build = library("prodigyopt.Prodigy", slice_p=11)
    assert_go_on_alike(saved(tmp_path, build), loaded(tmp_path, build))
    with pytest.warns(ro.ResilientOptimWarning, match="1.weight.*reset"):
        model, optimizer, _ = loaded(tmp_path, build, outputs=68, migrate=True)
    assert_same(optimizer.state[model[1].weight]["p0"], model[1].weight.flatten()[::11])


def test_steps_counted_by_group_warn_of_a_new_parameter_unless_it_has_its_own(tmp_path):
    model = saved(tmp_path, FREE)[0].append(torch.nn.Linear(64, 64))
    with pytest.warns(ro.ResilientOptimWarning, match="counts steps by group.*2.weight"):
        ro.load(tmp_path, FREE(model.parameters()), model, migrate=True)
    optimizer = FREE([{"params": model[:2].parameters()}, {"params": model[2].parameters()}])
    ro.load(tmp_path, optimizer, model, migrate=True)
    assert [(g["k"], g["train_mode"]) for g in optimizer.param_groups] == [(5, True), (0, True)]


@pytest.mark.parametrize("name", [name for name in SHIPPED if "Free" in name])
def test_a_schedule_free_run_gives_its_averaged_weights(name, tmp_path):
    model, optimizer = saved(tmp_path / "train", SHIPPED[name], steps=12)
    training = copy.deepcopy(model.state_dict())
    optimizer.eval()
    ro.save(tmp_path / "eval", optimizer, model)
    assert not torch.equal(training["0.weight"], model[0].weight)
    assert_same(ro.read_weights(tmp_path / "train", averaged=False), training)
    assert_same(ro.read_weights(tmp_path / "train"), model.state_dict())
    assert_same(ro.read_weights(tmp_path / "eval"), model.state_dict())
    (tmp_path / "config.json").write_text("{}")
    ro.export(tmp_path / "train", tmp_path / "out", config=tmp_path / "config.json")
    from safetensors.torch import load_file

    assert_same(load_file(tmp_path / "out" / "model.safetensors"), model.state_dict())
    with pytest.warns(ro.ResilientOptimWarning, match="needs the weights of that mode"):
        ro.load(tmp_path / "train", SHIPPED[name](model.parameters()), model, weights=False)


def test_weights_that_cannot_be_averaged_say_so(tmp_path):
    saved(tmp_path / "undeclared", library("pytorch_optimizer.ScheduleFreeAdamW"))
    with pytest.warns(ro.ResilientOptimWarning, match="not its averaged ones"):
        ro.read_weights(tmp_path / "undeclared")
    fit(model := net(), optimizer := FREE(model.parameters()))
    with ro.CheckpointManager(tmp_path / "run", optimizer, model, keep_optimizer_last=1) as run:
        run.save(1), run.save(2)
    with pytest.warns(ro.ResilientOptimWarning, match="not its averaged ones"):
        ro.read_weights(min((tmp_path / "run").glob("step-*")))


@pytest.mark.parametrize("name", ["Prodigy", "AdamWScheduleFree", "optimi AdamW", "CAME"])
def test_an_export_loads_into_the_library_itself(name, tmp_path):
    first = saved(tmp_path / "ours", SHIPPED[name])
    ro.convert(tmp_path / "ours", tmp_path / "a.pt", to="torch")
    optimizer = SHIPPED[name]((model := copy.deepcopy(first[0])).parameters())
    optimizer.load_state_dict(torch.load(tmp_path / "a.pt"))
    assert_go_on_alike(first, (model, optimizer))


@pytest.mark.parametrize("name", ["Adam8bit", "ao AdamW4bit", "Prodigy", "CAME", "optimi AdamW"])
def test_checkpoints_of_it_are_averaged_and_have_statistics(name, tmp_path):
    states = [state_of(*saved(tmp_path / str(s), SHIPPED[name], seed=s)[::-1]) for s in (0, 1)]
    ro.merge([tmp_path / "0", tmp_path / "1"], tmp_path / "mean", mode="average", state="fp32")
    if name != "Prodigy":  # whose moments are first brought to one step size
        wanted = sum(state["0.weight"]["exp_avg"] for state in states) / 2
        torch.testing.assert_close(ro.read_state(tmp_path / "mean")["0.weight"]["exp_avg"], wanted)
    loaded(tmp_path / "mean", SHIPPED[name])
    assert "exp_avg" in str(ro.inspect(tmp_path / "0", stats=True)["stats"])


def test_no_library_is_imported_to_declare_or_to_convert(tmp_path):
    saved(tmp_path / "a", SHIPPED["Adam8bit"])
    code = (
        "import sys, resilient_optim as ro; ro.declare('prodigyopt.Prodigy', {})\n"
        "ro.inspect(sys.argv[1]); print('torch' in sys.modules)\n"
        "ro.convert(*sys.argv[1:], optimizer='AdamW')\n"
        "print({'bitsandbytes', 'torchao', 'prodigyopt'} & set(sys.modules))"
    )
    assert python("-c", code, tmp_path / "a", tmp_path / "b").split() == ["False", "set()"]
