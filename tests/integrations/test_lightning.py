"""Lightning, with two optimizers and their schedulers."""

import copy

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR, StepLR
from torch.utils.data import DataLoader

import resilient_optim as ro
from resilient_optim.integrations.lightning import ResilientStrategy, load_from_checkpoint
from tests.support import Net, actions, assert_same, state_of

pytestmark = pytest.mark.filterwarnings(
    "ignore::lightning.fabric.utilities.warnings.PossibleUserWarning",
    "ignore:Checkpoint directory",
)
TOKENS = torch.randint(20, (24,), generator=torch.Generator().manual_seed(1))


class Pair(L.LightningModule):
    def __init__(self, order="abc", vocabulary=20, swapped=False, stock=False):
        super().__init__()
        self.save_hyperparameters()
        self.automatic_optimization = False
        self.net, self.critic = Net(order, vocabulary), nn.Linear(8, 1)

    def training_step(self, tokens):
        logits = nn.functional.dropout(self.net(tokens), 0.1).float()
        loss = nn.functional.cross_entropy(logits, tokens.roll(1))
        self.manual_backward(loss + self.critic(logits[:, :8]).square().mean())
        for optimizer, scheduler in zip(self.optimizers(), self.lr_schedulers(), strict=True):
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()

    def validation_step(self, tokens):
        self.log("size", self.net(tokens).square().mean())

    def configure_optimizers(self):
        first, second = (torch.optim.AdamW,) * 2 if self.hparams.stock else (ro.Adam8bit, ro.Lion)
        optimizers = [first(self.net.parameters(), 1e-2), second(self.critic.parameters(), 1e-3)]
        schedulers = [StepLR(optimizers[0], 2, 0.5), ExponentialLR(optimizers[1], 0.9)]
        order = -1 if self.hparams.swapped else 1
        return optimizers[::order], schedulers[::order]


class Single(Pair):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = True

    def training_step(self, tokens):
        return nn.functional.cross_entropy(self.net(tokens), tokens.roll(1))

    def configure_optimizers(self):
        return ro.Adam8bit(self.net, lr=1e-2)


def fit(module, folder, epochs, resume=None, *, strategy=None, shuffle=True, keep=None, **options):
    saver = ModelCheckpoint(folder, "{epoch}", **{"save_top_k": -1} if keep is None else keep)
    trainer = L.Trainer(
        accelerator="cpu",
        strategy=strategy or ResilientStrategy(),
        max_epochs=epochs,
        callbacks=[saver, *options.pop("callbacks", ())],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    trainer.fit(module, DataLoader(TOKENS, 8, shuffle=shuffle), ckpt_path=resume)
    return trainer


def outcome(trainer):
    module, states = trainer.lightning_module, {}
    for optimizer in trainer.optimizers:
        states |= state_of(optimizer, module)
    schedulers = (config.scheduler for config in trainer.lr_scheduler_configs)
    return {
        "weights": module.state_dict(),
        "state": states,
        "schedulers": {type(each).__name__: each.state_dict() for each in schedulers},
        "step": trainer.global_step,
    }


@pytest.mark.parametrize(
    "changes", [{}, {"order": "cab", "swapped": True}], ids=["same", "reordered"]
)
def test_two_optimizers_resume_bit_for_bit_by_name(tmp_path, changes):
    whole = fit(Pair(), tmp_path / "a", 3)
    resumed = fit(Pair(**changes), tmp_path / "b", 3, tmp_path / "a/epoch=0.ckpt")
    assert resumed.strategy.resume_report.counts() == {"kept": 11}
    assert_same(outcome(resumed), outcome(whole))
    assert len(ro.inspect(tmp_path / "a/epoch=0.ckpt")["optimizers"]) == 2


def test_automatic_optimization_with_bf16_accumulation_and_averaging(tmp_path):
    def run(folder, resume=None):
        options = {"precision": "bf16-mixed", "accumulate_grad_batches": 2}
        return fit(
            Single(), folder, 3, resume, callbacks=[EMAWeightAveraging(decay=0.5)], **options
        )

    whole = run(tmp_path / "a")
    assert_same(outcome(run(tmp_path / "b", tmp_path / "a/epoch=0.ckpt")), outcome(whole))


@pytest.mark.filterwarnings("error:.*was not asked for")
def test_what_lightning_loads_itself_is_not_called_unused(tmp_path):
    def run(*resume, **options):
        return fit(Single(), tmp_path, *resume, callbacks=[EMAWeightAveraging()], **options)

    run(1, strategy="auto")
    report = run(2, tmp_path / "epoch=0.ckpt").strategy.resume_report
    assert "not asked for" not in " ".join(report.warnings)


@pytest.mark.filterwarnings("error::resilient_optim.ResilientOptimWarning")
@pytest.mark.parametrize("saved_by", ["auto", None])
def test_an_average_follows_an_edit(tmp_path, saved_by):
    class Unswapped(EMAWeightAveraging):
        def on_train_end(self, trainer, module):
            """The module keeps the trained weights."""

    def run(module, *arguments, **options):
        callback = Unswapped(decay=0.5)
        fit(module, tmp_path, *arguments, callbacks=[callback], **options)
        return callback

    torch.manual_seed(0)
    first, edited = Single(), Single()
    before = run(first, 1, strategy=saved_by)
    edited.load_state_dict(first.state_dict())
    edited.net.d, edited.net.b, edited.net.order = edited.net.b, nn.Linear(32, 32), "adbc"
    grown = torch.cat([edited.net.embed.weight.data, torch.randn(4, 32)])
    edited.net.embed.weight = edited.net.head.weight = nn.Parameter(grown)
    weights = copy.deepcopy(edited.state_dict())
    edited.net.norm.running_mean.add_(1e-3)
    path = tmp_path / "epoch=0.ckpt"
    with pytest.raises(ro.MismatchError):
        run(copy.deepcopy(edited), 1, path)
    after = run(edited, 1, path, strategy=ResilientStrategy(migrate=True))

    old = before._average_model.module.state_dict()
    expected = old | {k: v for k, v in weights.items() if k.startswith("net.b.")}
    expected |= {f"net.d.{leaf}": old[f"net.b.{leaf}"] for leaf in ("weight", "bias")}
    embed = torch.cat([old["net.embed.weight"], grown[20:]])
    expected |= {"net.embed.weight": embed, "net.head.weight": embed}
    assert_same(after._average_model.module.state_dict(), expected)
    assert_same(edited.state_dict(), weights)
    assert after._average_model.n_averaged == 3 and after.state_dict() == before.state_dict()
    assert (
        run(edited, 2, path, strategy=ResilientStrategy(migrate=True))._average_model.n_averaged
        == 6
    )


def test_an_edit_that_keeps_every_name_and_shape(tmp_path):
    def run(module, *arguments, **options):
        callback = EMAWeightAveraging(decay=0.5)
        trainer = fit(module, tmp_path, *arguments, callbacks=[callback], **options)
        return callback._average_model.module.net, state_of(trainer.optimizers[0], module)

    torch.manual_seed(0)
    first, edited = Single(), Single()
    before, state = run(first, 1)
    edited.load_state_dict(first.state_dict())
    edited.net.a, edited.net.b = edited.net.b, edited.net.a
    path = tmp_path / "epoch=0.ckpt"
    after, loaded = run(edited, 1, path, strategy=ResilientStrategy(migrate=True))
    assert_same(after.a.state_dict(), before.b.state_dict())
    assert_same(after.b.state_dict(), before.a.state_dict())
    assert_same(loaded["net.a.weight"], state["net.b.weight"])


def test_an_edited_model(tmp_path):
    first = outcome(fit(Pair(), tmp_path, 1))
    with pytest.raises(ro.MismatchError, match=r"net.embed.weight  saved \(20, 32\)"):
        fit(Pair(vocabulary=24), tmp_path, 2, tmp_path / "epoch=0.ckpt")
    strategy = ResilientStrategy(migrate=True)
    loaded = fit(Pair("abcd", 24), tmp_path, 1, tmp_path / "epoch=0.ckpt", strategy=strategy)
    fresh = {"net.d.weight": "fresh", "net.d.bias": "fresh"}
    assert actions(strategy.resume_report) == {"net.embed.weight": "resized"} | fresh
    after = outcome(loaded)
    assert_same(after["weights"]["net.embed.weight"][:20], first["weights"]["net.embed.weight"])
    assert_same(after["state"]["net.c.weight"], first["state"]["net.c.weight"])
    assert after["schedulers"] == first["schedulers"]


def test_a_plain_checkpoint_is_resumed_and_replaced(tmp_path):
    keep = {"save_last": True, "save_top_k": 0}
    plain = outcome(fit(Pair(stock=True), tmp_path, 1, strategy="auto", keep=keep))
    last = tmp_path / "last.ckpt"
    assert_same(outcome(fit(Pair("cba", swapped=True, stock=True), tmp_path / "b", 1, last)), plain)
    assert last.is_file()
    fit(Pair(stock=True), tmp_path, 2, "last", keep=keep)
    assert ro.inspect(last)["step"] == 12
    assert not list(tmp_path.glob("*.replaced"))
    assert fit(Pair(stock=True), tmp_path, 3, "last", keep=keep).strategy.resume_report.step == 12


@pytest.mark.parametrize("last", [True, "link"])
def test_older_checkpoints_are_removed(tmp_path, last):
    fit(Pair(), tmp_path, 3, keep={"save_last": last})
    assert sorted(each.name for each in tmp_path.iterdir()) == ["epoch=2.ckpt", "last.ckpt"]
    assert ro.inspect(tmp_path / "last.ckpt")["step"] == 18


def test_evaluating_and_loading_the_module(tmp_path):
    trainer = fit(Pair(vocabulary=22), tmp_path, 1)
    path, data = tmp_path / "epoch=0.ckpt", DataLoader(TOKENS, 8)
    trainer.save_checkpoint(tmp_path / "weights.ckpt", weights_only=True)
    for location in (path, tmp_path / "weights.ckpt"):
        loaded = load_from_checkpoint(Pair, location)
        assert_same(loaded.state_dict(), trainer.lightning_module.state_dict())
    assert trainer.validate(Pair(vocabulary=22), data, path) == trainer.validate(loaded, data)


def test_a_url(tmp_path, moto_server, monkeypatch):
    for name, value in moto_server.environment.items():
        monkeypatch.setenv(name, value)
    bucket = moto_server.new_bucket()
    torch.manual_seed(0)
    whole = fit(Pair(), tmp_path / "a", 3)
    torch.manual_seed(0)
    fit(Pair(), f"{bucket}/run", 2, keep={})
    keys = moto_server.client().list_objects_v2(Bucket=bucket.removeprefix("s3://"))["Contents"]
    assert {each["Key"].split("/")[1] for each in keys} == {"epoch=1.ckpt"}
    assert_same(
        outcome(fit(Pair(), tmp_path / "b", 3, f"{bucket}/run/epoch=1.ckpt")), outcome(whole)
    )


def test_bad_input(tmp_path):
    module = Pair()
    ro.save(tmp_path / "bare", ro.Lion(module), module)
    with pytest.raises(ro.UnsupportedFormatError, match="not saved by Lightning"):
        fit(Pair(), tmp_path, 1, tmp_path / "bare")
    with pytest.raises(ro.InvalidArgumentError, match="ResilientDDPStrategy"):
        fit(Pair(), tmp_path, 1, devices=2)


def test_a_run_never_gives_the_loop_one_step_and_the_optimizers_another(tmp_path):
    fit(Pair(), tmp_path / "a", 2)
    for epoch in (0, 1):
        ro.copy(tmp_path / f"a/epoch={epoch}.ckpt", tmp_path / f"run/checkpoint-{epoch}")
    (shard,) = tmp_path.glob("run/checkpoint-1/optimizer-*")
    shard.write_bytes(shard.read_bytes()[:-64] + bytes(range(64)))
    with pytest.raises(ro.CorruptCheckpointError, match="checkpoint-1"):
        fit(Pair(), tmp_path / "b", 3, tmp_path / "run")
    shard.unlink()
    with pytest.warns(ro.ResilientOptimWarning, match="Skipped checkpoint-1"):
        resumed = fit(Pair(), tmp_path / "b", 3, tmp_path / "run")
    assert resumed.strategy.resume_report.source.endswith("checkpoint-0")
