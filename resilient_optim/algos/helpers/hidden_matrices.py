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
