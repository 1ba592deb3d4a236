import copy

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

import resilient_optim as ro
from tests.algos.zoo import holder
from tests.support import shake

SIZES = {"vocab_size": 20, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 4}


def llama(family="Llama", **more):
    config = getattr(transformers, f"{family}Config")(
        **SIZES, intermediate_size=24, num_key_value_heads=2, **more
    )
    return getattr(transformers, f"{family}ForCausalLM")(config)


def assert_blocks(model, expected, **options):
    optimizer = ro.AdamMini(model, **options)
    blocks = optimizer.blocks()
    for ending, wanted in expected.items():
        assert {text for name, text in blocks.items() if name.endswith(ending)} == {wanted}, ending
    assert sum(optimizer.count_block().values()) == len(optimizer.partition_table().splitlines())
    shake(model, optimizer)
    assert all(param.isfinite().all() for param in model.parameters())


def test_grouped_queries_with_heads_of_their_own_width():
    expected = {
        "q_proj.weight": "4 x 8 rows",
        "k_proj.weight": "2 x 8 rows",
        "v_proj.weight": "each row",
        "q_norm.weight": "whole tensor",
    }
    assert_blocks(llama("Qwen3", head_dim=8), expected)
    assert_blocks(llama("Qwen3", head_dim=8), expected, dim=16, n_heads=4)


def test_gpt2s_fused_and_transposed_projection():
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES, n_positions=8))
    expected = {"c_attn.weight": "12 x 4 columns", "c_attn.bias": "each element"}
    assert_blocks(model, expected | {"wte.weight": "each row", "ln_f.weight": "whole tensor"})


def test_bert():
    model = transformers.BertModel(transformers.BertConfig(**SIZES, intermediate_size=24))
    assert_blocks(model, {"query.weight": "4 x 4 rows", "output.LayerNorm.weight": "whole tensor"})


def test_small_lora_factors_fall_back_to_rows():
    model = get_peft_model(llama(), LoraConfig(r=2, target_modules=["q_proj"]))
    expected = dict.fromkeys(["lora_A.default.weight", "lora_B.default.weight"], "each row")
    assert_blocks(model, expected | {"q_proj.base_layer.weight": "4 x 4 rows"})


def test_the_gists_partition_and_overrides():
    expected = {
        "embed_tokens.weight": "each element",
        "q_proj.weight": "2 x 8 rows",
        "up_proj.weight": "whole tensor",
        "down_proj.weight": "each column",
    }
    assert_blocks(llama(), expected, partition="gist", overrides={"down_proj": "column"})


@pytest.mark.parametrize(
    ("rule", "view", "axes"),
    [
        ("row", (12, 12), (1,)),
        ("column", (12, 12), (0,)),
        ("head", (3, 48), (1,)),
        ("pieces", (9, 16), (1,)),
        ("tensor", (144,), (0,)),
        (8, (18, 8), (1,)),
    ],
)
def test_each_kind_of_block_is_adam_on_its_mean_square(rule, view, axes):
    model = holder(w=torch.randn(12, 12))
    optimizer = ro.AdamMini(model, lr=0.1, dim=12, n_heads=3, overrides={"w": rule})
    weight, m, v = model.w.detach().double().view(view), 0, 0
    for t in range(1, 5):
        shake(model, optimizer, 1)
        grad = model.w.grad.double().view(view)
        m, v = 0.9 * m + 0.1 * grad, 0.999 * v + 0.001 * grad.square().mean(axes, keepdim=True)
        weight -= 0.1 * m / (1 - 0.9**t) / ((v / (1 - 0.999**t)).sqrt() + 1e-8)
    torch.testing.assert_close(model.w.detach(), weight.float().view(12, 12))


def test_only_norms_and_biases_escape_decay():
    names = {"ln_f": 1.0, "LayerNorm": 1.0, "bias": 1.0, "kiln": 0.5, "mlp": 0.5}
    model = holder(**{name: torch.ones(()) for name in names})
    for param in model.parameters():
        param.grad = torch.zeros(())
    ro.AdamMini(model, lr=1.0, weight_decay=0.5).step()
    assert {name: param.item() for name, param in model.named_parameters()} == names


def test_edited_substrings_are_copied_and_saved(tmp_path):
    model = holder(dense=torch.randn(4, 4))
    optimizer = ro.AdamMini(model)
    optimizer.mlp_names.add("dense")
    shake(model, optimizer)
    ro.save(tmp_path / "saved", optimizer, model)
    loaded = ro.AdamMini(model)
    assert loaded.blocks() == {"dense": "whole tensor"}
    ro.load(tmp_path / "saved", loaded, model)
    assert loaded.blocks() == copy.deepcopy(optimizer).blocks() == {"dense": "each row"}


def test_names_are_required():
    with pytest.raises(ro.InvalidArgumentError, match="named_parameters"):
        ro.AdamMini(holder(w=torch.ones(2)).parameters())


@pytest.mark.parametrize("rule", ["row", "column", "head", "tensor"])
@pytest.mark.parametrize("shape", [(12, 8), (8, 12)])
def test_after_growth_each_moment_is_corrected_by_its_own_age(rule, shape):
    """Under a constant gradient, a rightly corrected step is exactly the learning rate."""

    def step(model, optimizer):
        before = model.w.detach().clone()
        model.w.grad = torch.ones_like(before)
        optimizer.step()
        return before - model.w.detach()

    old, new = holder(w=torch.randn(8, 8)), holder(w=torch.randn(shape))
    options = {"lr": 0.5, "dim": 8, "n_heads": 2, "overrides": {"w": rule}, "migrate": True}
    trained, migrated = ro.AdamMini(old, **options), ro.AdamMini(new, **options)
    for _ in range(20):
        step(old, trained)
    with pytest.warns(ro.ResilientOptimWarning):
        migrated.load_state_dict(trained.state_dict())
    for _ in range(3):
        torch.testing.assert_close(step(new, migrated), torch.full(shape, 0.5), rtol=1e-4, atol=0)
