"""Other libraries' optimizers, and how each is built and stepped."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from functools import cache, partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

Loss = Callable[[], Tensor]
Build = Callable[..., Any]
"""Takes the model and keyword options, and gives an optimizer."""

SHORT_PERIODS = dict.fromkeys(
    (
        *("k", "keep_num", "memory_length", "warmup_steps", "warmup_epoch", "grad_accu_steps"),
        *("update_period", "update_interval", "update_proj_gap", "lookahead_merge_time"),
        *("precondition_frequency", "preconditioning_compute_steps", "inverse_steps"),
        "start_preconditioning_step",
    ),
    3,
)
"""So that what happens only now and then does happen, both before the save and after it."""
CANNOT_TRAIN = {
    "pytorch_optimizer.CPUOffloadOptimizer": "needs CUDA",
    "pytorch_optimizer.DeMo": "needs einops, which the tests do not install",
    "galore_torch.GaLoreAdamW8bit": "passes its arguments in the order of an older bitsandbytes",
}
"""Here, with or without a checkpoint."""


def plainly(optimizer: Any, loss: Loss, **options: Any) -> None:
    loss().backward(**options)
    optimizer.step()


def with_closure(optimizer: Any, loss: Loss, *, pair: bool = False) -> None:
    @torch.enable_grad()
    def closure() -> Any:
        optimizer.zero_grad()
        (value := loss()).backward()
        return (None, value) if pair else value

    closure()
    optimizer.step(closure)


def in_backward(optimizer: Any, loss: Loss) -> None:
    optimizer.fused_backward(loss(), optimizer.lr)


def scaled(optimizer: Any, loss: Loss) -> None:
    optimizer.backward(loss())
    optimizer.step()


def two_tasks(optimizer: Any, loss: Loss) -> None:
    optimizer.pc_backward([loss(), loss().square()])
    optimizer.step()


class Recipe(NamedTuple):
    build: Build
    step: Callable[[Any, Loss], None] = plainly
    distributed: bool = False


def everything(model: nn.Module) -> list[Any]:
    return list(model.parameters())


def split(model: nn.Module, matrices: dict[str, Any], vectors: dict[str, Any]) -> list[Any]:
    return [
        {"params": [p for p in model.parameters() if p.ndim == ndim], **options}
        for ndim, options in ((2, matrices), (1, vectors))
    ]


def matrices(model: nn.Module) -> list[Any]:
    return [p for p in model.parameters() if p.ndim == 2]


def one_pair(model: Any) -> list[Any]:
    return [model["second"].weight, model["head"].weight]


MUON = partial(split, matrices={"use_muon": True}, vectors={"use_muon": False})
PROJECTED = {"rank": 8, "update_proj_gap": 3, "scale": 1.0}
LOW_RANK = partial(
    split, matrices=PROJECTED | {"proj_type": "std", "projection_type": "std"}, vectors={}
)


def built(kind: Any, given: Callable[[Any], Any] = everything, **fixed: Any) -> Build:
    taken = inspect.signature(kind.__init__).parameters
    usual: dict[str, Any] = {name: n for name, n in SHORT_PERIODS.items() if name in taken}
    if "momentum" in taken and taken["momentum"].default == 0:
        usual["momentum"] = 0.5  # Else there may be no state to lose.
    return lambda model, **options: kind(given(model), **usual | fixed | options)


def around(kind: Any, inner: Any = torch.optim.AdamW, **fixed: Any) -> Build:
    return lambda model, **options: kind(inner(everything(model), **options), **fixed)


def classes(module: Any) -> dict[str, Any]:
    return {
        name: kind
        for name, kind in sorted(vars(module).items())
        if isinstance(kind, type) and hasattr(kind, "step") and not name.endswith("Scheduler")
        if not issubclass(kind, torch.optim.lr_scheduler.LRScheduler)
    }


def pytorch_optimizer(po: Any) -> Iterator[tuple[str, Recipe]]:
    adamw = torch.optim.AdamW

    def gsam(model: nn.Module, **options: Any) -> Any:
        rho = SimpleNamespace(step=lambda: 0.05)
        return po.GSAM(everything(model), adamw(everything(model), **options), model, rho)

    def wsam(model: nn.Module, **options: Any) -> Any:
        return po.WSAM(model, everything(model), adamw, **options)

    special = {
        "AliG": Recipe(built(po.AliG, max_lr=0.1, momentum=0.9), with_closure),
        "Alice": Recipe(built(po.Alice, rank=8, leading_basis=4)),
        "BSAM": Recipe(built(po.BSAM, num_data=1000, lr=0.01), with_closure),
        "GSAM": Recipe(gsam, partial(with_closure, pair=True)),
        "LBFGS": Recipe(built(po.LBFGS, max_iter=2, lr=0.1), with_closure),
        "LoRARite": Recipe(built(po.LoRARite, one_pair)),
        "AdamMini": Recipe(built(po.AdamMini, lambda model: model, lr=1e-3)),
        "PCGrad": Recipe(around(po.PCGrad), two_tasks),
        "Ranger21": Recipe(built(po.Ranger21, num_iterations=16)),
        "SaRA": Recipe(built(po.SaRA, threshold=0.05, lr=1e-3)),
        "SafeFP16Optimizer": Recipe(around(po.SafeFP16Optimizer), scaled),
        "ScheduleFreeWrapper": Recipe(around(po.ScheduleFreeWrapper, torch.optim.RMSprop)),
        "SpectralSphere": Recipe(
            built(po.SpectralSphere, matrices, msign_steps=2, solver_max_iterations=2)
        ),
        "WSAM": Recipe(wsam, with_closure),
    }
    for name, kind in classes(po).items():
        if name in special:
            yield name, special[name]
        elif name in ("SAM", "LookSAM", "FriendlySAM", "SSAM"):
            yield name, Recipe(built(kind, base_optimizer=adamw), with_closure)
        elif name in ("Lookahead", "Magma", "OrthoGrad", "TRAC"):
            yield name, Recipe(around(kind))
        elif name in ("LOMO", "AdaLOMO"):
            yield name, Recipe(built(kind, lambda model: model), in_backward)
        elif name in ("AdaHessian", "SophiaH"):
            yield name, Recipe(built(kind), partial(plainly, create_graph=True))
        elif "Muon" in name or name == "AdaGO":
            yield name, Recipe(built(kind, MUON), distributed=name == "DistributedMuon")
        elif name in ("APOLLO", "Conda", "Fira", "GaLore"):
            yield name, Recipe(built(kind, LOW_RANK))
        else:
            yield name, Recipe(built(kind))


def schedulefree(module: Any) -> Iterator[tuple[str, Recipe]]:
    for name, kind in classes(module).items():
        build = (
            around(kind, partial(torch.optim.SGD, momentum=0.5))
            if "Wrapper" in name
            else built(kind)
        )
        yield name, Recipe(build, with_closure if "Closure" in name else plainly)


def named(*names: str, **fixed: Any) -> Callable[[Any], Iterator[tuple[str, Recipe]]]:
    """The classes of these names, or else all of a module's."""
    return lambda module: (
        (name, Recipe(built(getattr(module, name), **fixed))) for name in names or classes(module)
    )


def prodigyopt(module: Any) -> Iterator[tuple[str, Recipe]]:
    yield "Prodigy", Recipe(built(module.Prodigy))
    yield "Prodigy(slice_p=11)", Recipe(built(module.Prodigy, slice_p=11))


def galore_torch(module: Any) -> Iterator[tuple[str, Recipe]]:
    for name, kind in classes(module).items():
        fixed = {"relative_step": False} if name == "GaLoreAdafactor" else {}
        yield name, Recipe(built(kind, LOW_RANK, lr=1e-3, **fixed))


LIBRARIES = {
    "torch.optim": named("AdamW", "Adafactor"),
    "pytorch_optimizer": pytorch_optimizer,
    "bitsandbytes.optim": named(
        *(
            f"{paged}{rule}{bits}bit"
            for paged in ("", "Paged")
            for rule in ("Adam", "AdamW", "Lion")
            for bits in (8, 32)
        )
    ),
    "torchao.optim": named("Adam8bit", "AdamW8bit", "Adam4bit", "AdamW4bit"),
    "prodigyopt": prodigyopt,
    "schedulefree": schedulefree,
    "came_pytorch": named("CAME", lr=1e-3),
    "optimi": named(lr=1e-3, triton=False),
    "galore_torch": galore_torch,
    "heavyball": named("AdamW", "LaProp", "ADOPT", "SFAdamW", "MuonAdamW", "SOAP", "PSGDKron"),
}


@cache
def recipes(library: str) -> dict[str, Recipe]:
    """By full name, such as `optimi.Lion`. Only this library is imported."""
    found = LIBRARIES[library](import_module(library))
    return {f"{library}.{name}": recipe for name, recipe in found}


def recipe(name: str) -> Recipe:
    return recipes(name.rpartition(".")[0])[name]
