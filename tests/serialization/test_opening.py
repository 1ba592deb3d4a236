"""Which of a folder's `checkpoint-N` is opened, when their names are unusual."""

import pytest
import torch
from torch import nn

import resilient_optim as ro
from tests.support import shake


def write(folder, steps, ours):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.AdamW(model.named_parameters())
    shake(model, optimizer, steps)
    if ours:
        ro.save(folder, optimizer, model)
    else:
        folder.mkdir()
        torch.save(optimizer.state_dict(), folder / "optimizer.pt")


@pytest.mark.filterwarnings("ignore:Skipped checkpoint")
@pytest.mark.parametrize("ours", [True, False])
@pytest.mark.parametrize(
    ("newest", "empty"),
    [
        ("checkpoint-10", None),
        ("checkpoint_10", None),
        ("checkpoint-5", "checkpoint_5"),
        ("checkpoint-05", "checkpoint-5"),
        ("checkpoint-1766227378000000000", None),
    ],
)
def test_the_highest_number_is_opened(newest, empty, ours, tmp_path):
    write(tmp_path / "checkpoint-2", 1, ours)
    write(tmp_path / newest, 3, ours)
    if empty:
        (tmp_path / empty).mkdir()
    assert ro.inspect(tmp_path)["step"] == 3
