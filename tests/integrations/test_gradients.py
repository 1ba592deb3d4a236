"""The Trainer with an optimizer that clips, or steps in backward."""

from functools import partial

import pytest
import torch
from transformers import Trainer, TrainerCallback

import resilient_optim as ro
from tests.integrations.jobs import arguments, assert_same_run, llama, trained, trainer


def adam(**options):
    return partial(ro.AdamW, backend="torch", eps=1e-3, **options)


def short(folder, **options):
    return arguments(folder, max_steps=3, logging_steps=1, **options)


def norms(made):
    return [entry["grad_norm"] for entry in made.state.log_history if "grad_norm" in entry]


class AllFreed(TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        assert all(param.grad is None for param in model.parameters())


def test_the_optimizers_limit_replaces_the_trainers(tmp_path):
    stock = trained(llama(), short(tmp_path, max_grad_norm=0.1, save_strategy="no"), adam())
    args = short(tmp_path, max_grad_norm=0.01, save_strategy="no")
    ours = trained(llama(), args, adam(max_grad_norm=0.1))
    assert len(norms(ours)) == 3 and norms(ours) == pytest.approx(norms(stock), 1e-5)
    torch.testing.assert_close(ours.model.state_dict(), stock.model.state_dict())


@pytest.mark.filterwarnings("error::resilient_optim.ResilientOptimWarning")
def test_stepping_in_backward_with_accumulation_and_checkpointing(tmp_path):
    options = {"gradient_accumulation_steps": 2, "gradient_checkpointing": True}
    args = short(tmp_path, max_grad_norm=0, save_strategy="no", **options)
    ordinary = trained(llama(tie_word_embeddings=True), args, adam())
    model = llama(tie_word_embeddings=True)
    early = trained(model, args, adam(step_in_backward=True), callbacks=[AllFreed])
    assert_same_run(early, ordinary)
    assert norms(early) == pytest.approx(norms(ordinary), 1e-5)


def test_the_trainers_limit_becomes_the_approximate_one_and_resumes(tmp_path):
    args, optimizer = short(tmp_path, max_grad_norm=0.1), adam(step_in_backward=True)
    with pytest.warns(ro.ResilientOptimWarning, match="max_grad_norm=0.1 .* approximation"):
        whole = trained(llama(), args, optimizer)
    resumed = trained(llama(1), args, optimizer, resume=str(tmp_path / "checkpoint-2"))
    assert_same_run(resumed, whole)


@pytest.mark.filterwarnings("ignore:With step_in_backward")
def test_the_trainers_limit_is_not_saved_as_the_optimizers(tmp_path):
    class Limits(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, optimizer, **kwargs):
            seen.append({group.get("max_grad_norm") for group in optimizer.param_groups})

    def run(limit, optimizer, **options):
        args = short(tmp_path / str(limit), max_grad_norm=limit)
        return trained(llama(), args, optimizer, callbacks=[Limits], **options)

    seen, early, resume = [], adam(step_in_backward=True), str(tmp_path / "0.1" / "checkpoint-2")
    first = run(0.1, early)
    assert not any("max_grad_norm" in group for group in first.optimizer.param_groups)
    run(0.2, early, resume=resume)
    run(0.3, adam(), resume=resume)  # the Trainer clips
    assert seen == [{0.1}] * 3 + [{0.2}, {None}]


def test_the_stock_trainers_clipping_through_accelerate_draws_a_warning(tmp_path):
    optimizer = adam(step_in_backward=True)(model := llama())
    args = short(tmp_path, max_grad_norm=0.1, save_strategy="no")
    data = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 4
    with pytest.warns(ro.ResilientOptimWarning, match="neither clips nor measures"):
        Trainer(model, args, train_dataset=data, optimizers=(optimizer, None)).train()


def test_fp16_is_refused_before_any_step(tmp_path):
    made = trainer(llama(), short(tmp_path), adam(step_in_backward=True))
    made.accelerator.scaler = torch.amp.GradScaler("cpu")  # Accelerate makes one only on a GPU
    with pytest.raises(ro.InvalidArgumentError, match="fp16"):
        made.train()
    assert not made.optimizer.state
