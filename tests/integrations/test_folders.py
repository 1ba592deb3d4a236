"""Rotation removes only folders that the Trainer could have written."""

from torch import nn

import resilient_optim as ro
from resilient_optim.integrations.folders import TrainerFolder, rotate


def test_rotation_leaves_other_spellings_alone(tmp_path):
    model = nn.Linear(2, 2)
    for name in ("checkpoint-002", "checkpoint_3", "checkpoint-4", "checkpoint-6"):
        ro.save(tmp_path / name, ro.AdamW(model), model)
    (tmp_path / "checkpoint-001").mkdir()
    (tmp_path / "checkpoint-001" / "notes.txt").write_text("mine")
    rotate(TrainerFolder(str(tmp_path)), 1, protected={6})
    left = sorted(path.name for path in tmp_path.iterdir())
    assert left == ["checkpoint-001", "checkpoint-002", "checkpoint-6", "checkpoint_3"]
