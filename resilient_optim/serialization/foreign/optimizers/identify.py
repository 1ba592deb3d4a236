"""Infer which optimizer wrote a `state_dict`, which does not say, from its options and slots."""

from __future__ import annotations

from typing import Any

import torch

from ....live import stock
from ....schema.slots import STEP, Shape
from ....schema.snapshot import Snapshot, TensorRef
from ....tensors.refs import MemoryRef
from . import originals, ours
from .parsed import ParsedOptimizer, ParsedParam, refusal
from .quantised import QuantisedRef

_STOCK = (
    # The class, its family, and the options that mark it. The first that fits is the one.
    ("torch.optim.Muon", "muon", "ns_steps momentum ns_coefficients"),
    ("transformers.optimization.Adafactor", "transformers_adafactor", "decay_rate relative_step"),
    ("torch.optim.Adafactor", "adafactor", "beta2_decay d"),
    ("torch.optim.NAdam", "nadam", "betas momentum_decay"),
    ("torch.optim.RMSprop", "rmsprop", "alpha centered momentum"),
    ("torch.optim.SGD", "sgd", "momentum dampening nesterov"),
    ("torch.optim.Adagrad", "adagrad", "lr_decay initial_accumulator_value"),
    ("torch.optim.Adadelta", "adadelta", "rho eps"),
    ("torch.optim.ASGD", "asgd", "lambd t0"),
    ("torch.optim.Rprop", "rprop", "etas step_sizes"),
    ("torch.optim.LBFGS", "lbfgs", "history_size max_iter"),
)
_MOMENTS = {STEP, "exp_avg", "exp_avg_sq"}
_NOT_ADAM = ("trust_clip", "always_adapt", "max_grad_norm", "delta", "wd_ratio", "rectify", "rank")
"""Options of LAMB, AdamP, GaLore and others that keep Adam's slots but take other steps."""


def recognise(saved: ParsedOptimizer, live: Snapshot | None) -> None:
    """Set the name and family, rename slots and options, and work out the parameters' shapes."""
    if ours.recognise(saved):
        return
    if "state1" in saved.slot_names:
        _bitsandbytes(saved)
    if not (originals.recognise(saved, live) or _stock(saved) or _adam_like(saved)):
        saved.notes.append("The optimizer is not one that we know, so its slots promise nothing.")
    _adopt_undeclared(saved, live)
    for entry in saved.entries:
        if saved.describe is None:
            entry.shape = _shape(entry, saved.family)
        if saved.family == "adam" and isinstance(step := entry.values.get(STEP), int | float):
            entry.values[STEP] = MemoryRef(
                torch.tensor(float(step), dtype=torch.float32, device="cpu")
            )


def _stock(saved: ParsedOptimizer) -> bool:
    for name, family, marks in _STOCK:
        if all(set(marks.split()) <= set(group.options) for group in saved.groups):
            saved.name, saved.family = name, family
            return True
    return False


def _adam_like(saved: ParsedOptimizer) -> bool:
    slots, options = saved.slot_names, saved.option_names
    if not {"betas", "eps"} <= options or not options.isdisjoint(_NOT_ADAM):
        return False
    if "exp_inf" in slots:
        saved.name, saved.family = "torch.optim.Adamax", "adamax"
    elif slots and slots - {"max_exp_avg_sq"} != _MOMENTS:
        return False
    elif "amsgrad" not in options and "foreach" in options:
        saved.name, saved.family = "torch.optim.RAdam", "radam"
    elif "weight_decay" not in options and "maximize" in options:
        saved.name, saved.family = "torch.optim.SparseAdam", "sparse_adam"
    else:
        saved.family = "adam"
        _adam(saved)
    return True


def _adam(saved: ParsedOptimizer) -> None:
    values = (value for entry in saved.entries for value in entry.values.values())
    label = next((value.label for value in values if isinstance(value, QuantisedRef)), "")
    first = saved.groups[0].options
    if "decouple" in first:
        saved.name = "ai-toolkit Adam8bit"
    elif label.startswith("torchao"):
        saved.name = f"torchao AdamW{label.split()[1].capitalize()}"
    elif not saved.name.startswith("bitsandbytes"):
        coupled = first.get("decoupled_weight_decay") is False
        saved.name = "torch.optim.Adam" if coupled else "torch.optim.AdamW"
    for group in saved.groups:
        options = group.options
        if "decouple" in options:
            options["decoupled_weight_decay"] = options.pop("decouple")
        if "foreach" not in options:  # torchao needs a tensor, which torch's defaults refuse.
            options |= {key: float(options[key]) for key in ("lr", "initial_lr") if key in options}
        options.setdefault("amsgrad", False)
    decays = any(group.options.get("weight_decay") for group in saved.groups)
    if decays and "decoupled_weight_decay" not in first:
        saved.notes.append(
            "The file does not say whether weight decay was decoupled (AdamW) or not (Adam): "
            "the optimizer that loads it decides."
        )


def _bitsandbytes(saved: ParsedOptimizer) -> None:
    """Its optimizers all use `state1` and `state2`, and keep other options in `betas`."""
    first = saved.groups[0].options
    if first.get("alpha") or len(first["betas"]) != 2:
        raise refusal(saved.source, "is from bitsandbytes' AdEMAMix, which is not supported.")
    if "state2" in saved.slot_names:
        kind, slots = "AdamW", {"state1": "exp_avg", "state2": "exp_avg_sq"}
    elif first["eps"] == 0 and first["betas"][1] >= 0.5:  # No dampening is as large.
        kind, slots = "Lion", {"state1": "exp_avg"}
    elif first["eps"] == 0:
        kind, slots = "SGD", {"state1": "momentum_buffer"}
    elif any(first["betas"]):
        kind, slots = "RMSprop", {"state1": "square_avg"}
    else:
        kind, slots = "Adagrad", {"state1": "sum"}
    coded = any(isinstance(entry.values.get("state1"), QuantisedRef) for entry in saved.entries)
    saved.name = f"bitsandbytes {kind}{'8bit' if coded else ''}"
    for entry in saved.entries:
        entry.values = {slots.get(name, name): value for name, value in entry.values.items()}
    for group in saved.groups:
        group.options = _bitsandbytes_options(kind, group.options)


def _bitsandbytes_options(kind: str, options: dict[str, Any]) -> dict[str, Any]:
    first, second = options["betas"]
    unused, own = {
        "AdamW": ("alpha t_alpha t_beta3", {"decoupled_weight_decay": True}),
        "Lion": ("eps", {}),
        "SGD": ("eps betas", {"momentum": first, "dampening": second, "nesterov": False}),
        "RMSprop": ("betas", {"alpha": first, "momentum": 0.0, "centered": False}),
        "Adagrad": ("betas", {"lr_decay": 0.0, "initial_accumulator_value": 0.0}),
    }[kind]
    return {key: value for key, value in options.items() if key not in unused.split()} | own


def _adopt_undeclared(saved: ParsedOptimizer, live: Snapshot | None) -> None:
    """Take an unknown optimizer to be of the live one's class if it has the same options."""
    scheduled = {"initial_lr"}
    for optimizer in live.optimizers.values() if live else ():
        options = {key for group in optimizer.groups for key in group.options}
        if optimizer.family.startswith("undeclared:") and (
            options - scheduled == saved.option_names - scheduled
        ):
            saved.name, saved.family, saved.describe = optimizer.name, optimizer.family, None
            return


def _shape(entry: ParsedParam, family: str) -> Shape | None:
    shapes = {n: value.shape for n, value in entry.values.items() if isinstance(value, TensorRef)}
    if "exp_avg_sq_row" in shapes and "exp_avg_sq_col" in shapes:
        return (*shapes["exp_avg_sq_row"], *shapes["exp_avg_sq_col"][-1:])
    if "row_var" in shapes and "col_var" in shapes:
        return (*shapes["row_var"][:-1], *shapes["col_var"][-1:])
    found = set(shapes.values()) - {()}
    if family not in stock.DECLARATIONS:
        return found.pop() if len(found) == 1 and family != "lbfgs" else None
    found = {shape for name, shape in shapes.items() if name != STEP}
    if len(found - {()}) > 1:
        raise ValueError(f"the slots of one parameter have the shapes {sorted(found)}")
    return max(found, key=len, default=None)
