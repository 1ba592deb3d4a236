"""A Trainer whose checkpoints are on an S3 server."""

import pytest
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback

import resilient_optim as ro
from tests.integrations.jobs import DATA, arguments, assert_same_run, llama, trained, trainer
from tests.integrations.test_trainer import Scores, with_best
from tests.support import assert_same


class Bucket:
    def __init__(self, server):
        self.client, root = server.client(), server.new_bucket()
        self.name, self.url = root.removeprefix("s3://"), f"{root}/run"
        self.storage = {"storage_options": server.storage_options}
        self.options = {"checkpoint_url": self.url} | self.storage

    def keys(self):
        return [each["Key"] for each in self.client.list_objects_v2(Bucket=self.name)["Contents"]]

    def folders(self):
        return sorted({key.split("/")[1] for key in self.keys()})


@pytest.fixture
def bucket(moto_server):
    return Bucket(moto_server)


class Stop(TrainerCallback):
    def on_save(self, args, state, control, **others):
        control.should_training_stop = state.global_step == 4


def test_another_machine_resumes_and_gets_the_best_model(tmp_path, bucket):
    scores, options = Scores(), {"save_total_limit": 2}
    whole = trained(llama(), **with_best(tmp_path / "whole", scores, **options))
    first = trainer(
        llama(), **with_best(tmp_path / "a", Scores(), Stop(), **options), **bucket.options
    )
    first.train(first.last_checkpoint())
    assert ro.inspect(bucket.url, **bucket.storage)["step"] == 4
    AutoModelForCausalLM.from_pretrained(tmp_path / "a" / "checkpoint-4")
    (tmp_path / "a").rename(tmp_path / "lost")

    second = with_best(tmp_path / "b", Scores(), **options)
    resumed = trained(llama(seed=1), **second, **bucket.options, resume=True)
    assert resumed.resume_report.source == f"{bucket.url}/checkpoint-4"
    assert_same_run(resumed, whole)
    assert_same(resumed.model.state_dict(), scores.best)
    assert bucket.folders() == ["checkpoint-2", "checkpoint-6"]


def test_an_upload_that_was_cut_short(tmp_path, bucket):
    whole = trained(llama(), arguments(tmp_path / "a", save_steps=4), **bucket.options)
    bucket.client.delete_object(Bucket=bucket.name, Key="run/checkpoint-6/manifest.json")
    # Where the Trainer got to the end of that save, the manifest was lost afterwards.
    with pytest.raises(ro.CorruptCheckpointError, match="no optimizer state"):
        trained(llama(), tmp_path / "a", **bucket.options, resume=True)
    with pytest.warns(ro.ResilientOptimWarning, match="checkpoint-6. Its save was cut short"):
        resumed = trained(llama(seed=1), tmp_path / "b", **bucket.options, resume=True)
    assert_same_run(resumed, whole)
    assert ro.inspect(bucket.url, **bucket.storage)["step"] == 6


def test_a_plain_checkpoint_at_a_url(tmp_path, bucket):
    whole = Trainer(llama(), arguments(tmp_path / "a"), train_dataset=DATA)
    whole.train()
    for file in (tmp_path / "a" / "checkpoint-4").iterdir():
        key = f"run/checkpoint-4/{file.name}"
        bucket.client.put_object(Bucket=bucket.name, Key=key, Body=file.read_bytes())
    resumed = trained(llama(seed=1), tmp_path / "b", None, **bucket.storage, resume=bucket.url)
    assert_same_run(resumed, whole)
