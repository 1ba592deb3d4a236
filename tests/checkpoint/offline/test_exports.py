"""The way out: stock PyTorch and the Trainer go on from an export as if nothing had happened."""

import copy
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import resilient_optim as ro
from resilient_optim.serialization.exports import dcp as dcp_export
from tests.cli.helpers import FIXTURES, refusal, roptim, saved, tensors, trained
from tests.support import Net, assert_same, shake, state_of, train

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def grouped(kind, model, **options):
    """Two groups, in another order than the model's."""
    named = list(model.named_parameters())
    vectors, matrices = ([p for _, p in named if (p.ndim > 1) == wide] for wide in (False, True))
    return kind([{"params": vectors, "weight_decay": 0.0}, {"params": matrices}], **options)


def finish(model, optimizer, scheduler=None):
    torch.manual_seed(1)
    train(model, optimizer, 5, scheduler)
    return model.state_dict()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.AdamW, {"amsgrad": True}),
        (torch.optim.SGD, {"momentum": 0.9}),
        (torch.optim.Adafactor, {}),
    ],
)
def test_a_stock_run_goes_in_and_out_bit_for_bit(tmp_path, kind, options):
    model = Net()
    train(model, optimizer := grouped(kind, model, lr=3e-3, **options), 10)
    torch.save(
        {"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "in.pt"
    )
    ro.convert(tmp_path / "in.pt", tmp_path / "ours", model=model)
    roptim("convert", tmp_path / "ours", tmp_path / "out.pt", "--to", "torch")
    fresh = grouped(kind, twin := copy.deepcopy(model))
    fresh.load_state_dict(torch.load(tmp_path / "out.pt", weights_only=True, mmap=True))
    assert_same(finish(twin, fresh), finish(model, optimizer))
    assert_same(saved(tmp_path / "out.pt"), saved(tmp_path / "ours"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_8bit_state_comes_out_in_torchs_own_form(tmp_path, dtype):
    model = Net().to(dtype)
    train(model, ours := ro.Adam8bit(model, weight_decay=0.1), 4)
    ro.save(tmp_path / "a", ours, model)
    roptim("convert", tmp_path / "a", tmp_path / "a.pt", "--to", "torch")
    exported = torch.load(tmp_path / "a.pt", weights_only=True)
    train(model, stock := torch.optim.AdamW(model.named_parameters(), weight_decay=0.1), 1)
    (group,) = stock.state_dict()["param_groups"]
    assert exported["param_groups"] == [{"decoupled_weight_decay": True} | group]  # not in 2.6

    def layout(state_dict):
        return {
            i: {k: (v.shape, v.dtype) for k, v in s.items()} for i, s in state_dict["state"].items()
        }

    assert layout(exported) == layout(stock.state_dict())
    stock.load_state_dict(exported)
    tolerance = {"rtol": 2**-7 * (dtype == torch.bfloat16), "atol": 0}
    torch.testing.assert_close(state_of(stock, model), state_of(ours), **tolerance)


def test_rows_that_an_edit_added_keep_their_step_size(tmp_path):
    trained(tmp_path / "a", ro.AdamW, steps=30)
    model = Net(vocabulary=24)
    ro.load(tmp_path / "a", ours := ro.AdamW(model), model, migrate=True)
    shake(model, ours, 2)
    ro.save(tmp_path / "b", ours, model)
    assert (
        "rescaled" in roptim("convert", tmp_path / "b", tmp_path / "b.pt", "--to", "torch").stdout
    )
    exported = torch.load(tmp_path / "b.pt")["state"][0]
    assert set(exported) == {"step", "exp_avg", "exp_avg_sq"}
    young = state_of(ours)["embed.weight"]["exp_avg_sq"][20:] / (1 - 0.999**2)
    torch.testing.assert_close(exported["exp_avg_sq"][20:] / (1 - 0.999**32), young)


def test_coupled_decay_is_pointed_out(tmp_path):
    trained(tmp_path / "a", ro.AdamW, decouple=False)
    assert (
        "into torch.optim.Adam:"
        in roptim("convert", tmp_path / "a", tmp_path / "a.pt", "--to", "torch").stdout
    )
    assert "dense" in refusal(
        "convert", tmp_path / "a", tmp_path / "b.pt", "--to", "torch", "--state", "8bit", status=2
    )


def test_dcp_loads_the_model_the_optimizer_and_the_scheduler(tmp_path, monkeypatch):
    monkeypatch.setattr(dcp_export, "_CHUNK_ELEMENTS", 300)
    monkeypatch.setattr(dcp_export, "_FILE_BYTES", 30_000)

    def build(kind):
        model = Net()
        model.unused = torch.nn.Linear(2, 2)
        optimizer = grouped(kind, model, lr=3e-3)
        return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 4)

    model, optimizer, scheduler = build(ro.AdamW)
    train(model, optimizer, 10, scheduler)
    ro.save(tmp_path / "a", optimizer, model, extras={"scheduler": scheduler})
    for _ in range(2):
        roptim("convert", tmp_path / "a", tmp_path / "dcp", "--to", "dcp", "--overwrite")
    assert len({file.name[:14] for file in (tmp_path / "dcp").glob("*.distcp")}) == 1

    twin, stock, schedule = build(torch.optim.AdamW)
    weights, state = get_state_dict(twin, stock)
    tree = {"model": weights, "optimizer": state, "scheduler": schedule}
    dcp.load(tree, checkpoint_id=tmp_path / "dcp")
    set_state_dict(twin, stock, model_state_dict=tree["model"], optim_state_dict=tree["optimizer"])
    torch.testing.assert_close(finish(twin, stock, schedule), finish(model, optimizer, scheduler))
    assert schedule.get_last_lr() == scheduler.get_last_lr()


def test_several_optimizers_are_exported_by_key(tmp_path):
    roptim("convert", FIXTURES / "torch_muon", tmp_path / "both.pt", "--to", "torch")
    exported = torch.load(tmp_path / "both.pt", weights_only=True)
    assert sorted(len(state_dict["state"]) for state_dict in exported.values()) == [6, 14]


def test_an_export_of_lion_loads_into_ours(tmp_path):
    model = tensors(w=(4, 32))
    shake(model, optimizer := ro.Lion(model, state_format="8bit"))
    ro.save(tmp_path / "a", optimizer, model)
    assert (
        "No torch.optim class"
        in roptim("convert", tmp_path / "a", tmp_path / "a.pt", "--to", "torch").stdout
    )
    (fresh := ro.Lion(model)).load_state_dict(torch.load(tmp_path / "a.pt"))
    assert_same(state_of(fresh), state_of(optimizer))


def test_the_trainer_resumes_from_an_export(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.from_pretrained(FIXTURES / "torch_named")
    data = [{"input_ids": row, "labels": row} for row in torch.randint(131, (24, 8))]

    def run(output, resume=None):
        torch.manual_seed(0)
        arguments = transformers.TrainingArguments(
            tmp_path / output,
            max_steps=6,
            save_steps=3,
            per_device_train_batch_size=4,
            learning_rate=1e-2,
            weight_decay=0.1,
            use_cpu=True,
            report_to=[],
            disable_tqdm=True,
        )
        model = transformers.AutoModelForCausalLM.from_config(config)
        transformers.Trainer(model, arguments, train_dataset=data).train(resume)
        return model.state_dict()

    expected = run("first")
    roptim(
        "convert", tmp_path / "first" / "checkpoint-3", tmp_path / "ours", "--optimizer", "AdamW"
    )
    folder = shutil.copytree(
        tmp_path / "first" / "checkpoint-3",
        tmp_path / "resumed",
        ignore=shutil.ignore_patterns("optimizer.pt", "scheduler.pt"),
    )
    roptim("convert", tmp_path / "ours", folder / "optimizer.pt", "--to", "torch")
    # Without scheduler.pt the Trainer skips the optimizer, and does not say so.
    with pytest.raises(AssertionError):
        torch.testing.assert_close(run("second", str(folder)), expected)
    roptim("convert", tmp_path / "ours", tmp_path / "all.pt", "--to", "torch", "--full")
    torch.save(torch.load(tmp_path / "all.pt")["scheduler"], folder / "scheduler.pt")
    torch.testing.assert_close(run("third", str(folder)), expected)
