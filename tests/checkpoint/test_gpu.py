"""Saving, loading and migrating state that lives on a GPU."""

import pytest
import torch

import resilient_optim as ro
from resilient_optim.demo.language_model import Block, LanguageModel, batch, tokens
from tests.support import OURS, actions, assert_same, shake, state_of

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def build(name, model):
    if name == "fused":
        return torch.optim.AdamW(model.parameters(), fused=True)
    return getattr(ro, name)(model)


@pytest.mark.parametrize("name", [*OURS, "fused"])
def test_resume_is_exact_and_the_state_moves_between_devices(name, tmp_path):
    model, other, host = (LanguageModel().bfloat16().to(d) for d in ("cuda", "cuda", "cpu"))
    optimizer, second, third = (build(name, m) for m in (model, other, host))
    shake(model, optimizer)
    ro.save(tmp_path, optimizer, model)
    shake(model, optimizer)
    assert actions(ro.load(tmp_path, second, other)) == {}
    shake(other, second)  # the gradients come from the restored CUDA generator
    assert_same(other.state_dict(), model.state_dict())
    assert actions(ro.load(tmp_path, third, host)) == {}
    assert_same(state_of(third, host), ro.read_state(tmp_path))


@pytest.mark.parametrize("name", [*OURS, "fused"])
@pytest.mark.parametrize("live", [True, False])
def test_an_edit_is_followed(name, live, tmp_path):
    model = LanguageModel().cuda()
    optimizer = build(name, model)
    shake(model, optimizer)
    ro.save(tmp_path, optimizer, model)
    with torch.device("cuda"):
        model.add_tokens(8)
        model.layers.insert(0, Block(64, 4, 256))
    if not live:
        optimizer = build(name, model)
    report = (
        ro.rebind(optimizer, model) if live else ro.load(tmp_path, optimizer, model, migrate=True)
    )
    assert report.entries["embed_tokens.weight"].action == "resized"
    for _ in range(2):
        optimizer.zero_grad()
        model(batch(tokens(), 2, 16).cuda()).backward()
        optimizer.step()
    assert all(param.isfinite().all() for param in model.parameters())
