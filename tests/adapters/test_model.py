"""The record of a model's adapters gives the model's function, and so does what stands for it."""

import json
from dataclasses import replace

import pytest
import torch

import resilient_optim as ro
from resilient_optim.adapters.finding import adapters_of
from resilient_optim.adapters.merging import delta, merged, values_of
from resilient_optim.adapters.names import file_key
from resilient_optim.schema.adapters import AdaptedWeight
from resilient_optim.serialization.opening import open_snapshot
from tests.adapters.kinds import KINDS, PEFT, assert_plays, base, trained

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.mark.parametrize("kind", KINDS)
def test_the_merged_weights_give_the_adapted_output(kind, tmp_path):
    model = KINDS[kind]()
    ro.save(tmp_path, trained(model), model)
    snapshot = open_snapshot(tmp_path)
    values, plain = values_of(snapshot.weights), base()
    assert not torch.allclose(plain(), model(), atol=1e-2)
    for each in snapshot.adapters:
        after = merged(each, values, values[each.base])
        assert torch.allclose(after.read(range(1, 3)), after.read()[1:3], atol=1e-6)
        change = delta(each, values, values[each.base]).read()
        assert torch.allclose(values[each.base].read() + change, after.read(), atol=1e-6)
        plain.get_parameter(each.target.removeprefix("unet.")).data.copy_(after.read())
        assert AdaptedWeight.from_json(json.loads(json.dumps(each.to_json()))) == each
    assert_plays(plain, model())


@pytest.mark.parametrize("kind", KINDS)
def test_without_a_record_names_and_config_tell_the_same(kind, tmp_path):
    model = KINDS[kind]()
    ro.save(tmp_path, trained(model, steps=1), model)
    snapshot = open_snapshot(tmp_path)
    inferred = adapters_of(replace(snapshot, adapters=[]))
    assert [e.scale for e in inferred] == pytest.approx([e.scale for e in snapshot.adapters])
    assert [replace(e, scale=0, alpha=0) for e in inferred] == [
        replace(e, scale=0, alpha=0) for e in snapshot.adapters
    ]


@pytest.mark.parametrize("kind", sorted(PEFT.keys() - {"injected"}))
def test_keys_are_those_of_pefts_files(kind):
    import peft

    model = PEFT[kind]()
    names = {file_key(name) for name, p in model.named_parameters() if p.requires_grad}
    assert names == set(peft.get_peft_model_state_dict(model, save_embedding_layers=False))
