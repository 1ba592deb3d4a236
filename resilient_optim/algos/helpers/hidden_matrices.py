"""Tell a model's hidden matrices, which Muon-like optimizers take, from its other parameters."""

from __future__ import annotations

import re

from torch import Tensor, nn

_EMBEDDING = re.compile(
    r"embed|embd|(^|\.)(wte|wpe|tok_emb|pos_emb|cls_token)(\.|$)", re.IGNORECASE
)
_HEAD = re.compile(
    r"(^|\.)(\w+_head|head|classifier|score|qa_outputs)\.|^(module\.)?(output|fc)\.weight$"
)
_NORM = re.compile(r"(Layer|RMS|Group|Batch|Instance)Norm(\dd|Gated)?$")
_TABLE = re.compile(r"(^|[._])(bias(es)?(_[kv])?|table|tokens?|A_log|rel_pos(_[hw])?|logit_scale)$")


def outer_parameters(model: nn.Module) -> set[Tensor]:
    """The embeddings and the head. Where nothing is called a head, the last linear layer is."""
    modules = list(model.modules())
    outer: list[nn.Module] = [
        module for module in modules if isinstance(module, nn.Embedding | nn.EmbeddingBag)
    ]
    linear = [module for module in modules if isinstance(module, nn.Linear)]
    # A Transformers model says what its head is, and may have none.
    telling = next((m for m in modules if hasattr(m, "get_output_embeddings")), None)
    if telling is not None:
        outer += filter(None, [telling.get_output_embeddings()])  # type: ignore[operator]
    elif not any(_HEAD.search(name) for name, _ in model.named_parameters()):
        matrices = sum(param.ndim > 1 for param in model.parameters())
        outer += linear[-1:] if matrices > 1 else []
    return {param for module in outer for param in module.parameters()}


def is_hidden(param: Tensor, name: str, outer: set[Tensor]) -> bool:
    named_outer = _EMBEDDING.search(name) or _HEAD.search(name)
    return param.ndim > 1 and param not in outer and not named_outer


def scales(model: nn.Module) -> set[Tensor]:
    """What a norm holds, and what is a vector but for axes of length 1 and no layer's weight.

    Any other bare parameter may well be a linear map, as stacked experts are.
    """
    return {
        param
        for module in model.modules()
        for leaf, param in module.named_parameters(recurse=False)
        if _NORM.search(type(module).__name__)
        or (
            "weight" not in leaf
            and not nn.parameter.is_lazy(param)
            and param.numel() in param.shape
        )
    }


def is_named_as_table(name: str) -> bool:
    """Such as Mamba's `A_log`, Swin's table of position biases, or the biases of experts."""
    return name.endswith("bias") or bool(_TABLE.search(name))
