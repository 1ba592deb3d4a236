"""bitsandbytes and torchao, which keep Adam's and Lion's slots in codes of their own."""

from __future__ import annotations

import math
from typing import Any

from ..containers.blockwise import blockwise, codebook
from ..containers.coding import cast
from ..schema.plain import Tagged
from ..schema.slots import FP32, PLAIN, STEP, ResolvedSlot, Shape, Slot, Storage, part_key
from .form import Coded, Form, Holder, InWeightsDtype
from .registry import Options, declare
from .torch_optim import PLAIN_COUNTER, adam, mean

WRAPPED = "__bnb_optimizer_quant_state__"
_BLOCKS = (256, 2048, 4096)
"""Today's, then those of earlier releases of bitsandbytes. The state does not say which."""


def _code(slot: ResolvedSlot, bits: int) -> str:
    return f"{'signed' if slot.power == 1 else 'unsigned'}{bits}"


class Bitsandbytes(Form):
    """It numbers its slots: `state1`, with `absmax1` and `qmap1` if that is quantised."""

    def __init__(self, *names: str, **fixed: Any) -> None:
        super().__init__(**fixed)
        self.names = dict(zip("12", names, strict=False))

    def unpack(self, state: dict[Any, Any]) -> dict[Any, Any]:
        state = {**state, **state.get(WRAPPED, {})}
        state.pop(WRAPPED, None)
        for n, name in self.names.items():
            if (codes := state.pop(f"state{n}", None)) is None:
                continue
            if codes.dtype == "uint8":
                size = math.prod(codes.shape)
                if (scales := state.pop(f"absmax{n}", None)) is not None:
                    block = next((b for b in _BLOCKS if scales.shape == (-(-size // b),)), 256)
                else:  # block_wise=False, in earlier releases
                    scales, block = state.pop(f"max{n}"), size
                    state.pop(f"new_max{n}", None)
                storage = blockwise("bnb", "signed8" if n == "1" else "unsigned8", block)
                parts = {"codes": codes, "scales": scales, "codebook": state.pop(f"qmap{n}")}
                codes = Coded(storage, codes.shape, parts)
            state[name] = codes
        return state

    def storage(
        self, holder: Holder, slot: ResolvedSlot, held: Storage | None, saved_dtype: str
    ) -> Storage:
        if slot.axes == ():
            return PLAIN
        optimizer, param = holder.optimizer, holder.param
        config, overrides = dict(vars(optimizer.args)), optimizer.mng.index2config
        for index, group in enumerate(optimizer.param_groups if overrides else ()):
            for position in (i for i, other in enumerate(group["params"]) if other is param):
                config |= overrides.get((index, position), {})
        config |= optimizer.mng.pid2config.get(id(param), {})
        # It looks at the overrides by module only in its first step.
        for module, name, override in optimizer.mng.module_weight_config_triple:
            config |= override if getattr(module, name) is param else {}
        if config["optim_bits"] == 8 and math.prod(slot.shape) >= config["min_8bit_size"]:
            return blockwise("bnb", _code(slot, 8), _BLOCKS[0])
        return FP32

    def pack(self, holder: Holder, state: dict[str, Any]) -> dict[str, Any]:
        for n, name in self.names.items():
            if (values := state.pop(name, None)) is None:
                values = state.pop(part_key(name, "codes"))
                state[f"absmax{n}"] = state.pop(part_key(name, "scales"))
                levels = state.pop(part_key(name, "codebook"))
                fresh = codebook("signed8" if n == "1" else "unsigned8")
                state[f"qmap{n}"] = levels if levels.any() else levels.copy_(fresh)
            if holder.optimizer.is_paged:
                values = holder.optimizer.get_state_buffer(holder.param, values.dtype).copy_(values)
            state[f"state{n}"] = values.contiguous()
        return state


class Torchao(InWeightsDtype):
    """Its large slots are tensor subclasses around `codes`, `scale` and `qmap`."""

    def __init__(self, bits: int | None = None, **fixed: Any) -> None:
        super().__init__(**fixed)
        self.bits = bits

    def unpack(self, state: dict[Any, Any]) -> dict[Any, Any]:
        return {name: self._coded(value) or value for name, value in state.items()}

    def _coded(self, value: Any) -> Coded | None:
        if not isinstance(value, Tagged) or value.kind != "subclass":
            return None
        name, shape, _, held, _ = value.payload
        if not name.startswith("torchao.") or "OptimState" not in name:
            return None
        parts, code = {"codes": held["codes"], "scales": cast(held["scale"], "float32")}, "float8"
        if "qmap" in held:
            parts["codebook"] = held["qmap"]
            code = f"{'' if held['signed'] else 'un'}signed{held['qmap'].shape[0].bit_length() - 1}"
        block = math.prod(shape) // held["scale"].shape[0]
        return Coded(blockwise("torchao", code, block), tuple(shape), parts)

    def storage(
        self, holder: Holder, slot: ResolvedSlot, held: Storage | None, saved_dtype: str
    ) -> Storage:
        size, block = math.prod(slot.shape), holder.optimizer.block_size
        if size < 4096 or size % block:
            return super().storage(holder, slot, held, saved_dtype)
        return blockwise("torchao", _code(slot, self.bits) if self.bits else "float8", block)

    def pack(self, holder: Holder, state: dict[str, Any]) -> dict[str, Any]:
        for name in [key.removesuffix("::codes") for key in state if key.endswith("::codes")]:
            state[name] = made = holder.optimizer._new_buffer(holder.param, name == "exp_avg")
            made.codes.copy_(state.pop(part_key(name, "codes")))
            made.scale.copy_(state.pop(part_key(name, "scales")))
            if (levels := state.pop(part_key(name, "codebook"), None)) is not None and levels.any():
                made.qmap.copy_(levels)
        return state


def _adam(shape: Shape, group: Options) -> dict[str, Slot]:
    return adam(shape, {"betas": group["betas"]}) | {STEP: PLAIN_COUNTER}


def _lion(shape: Shape, group: Options) -> dict[str, Slot]:
    return {STEP: PLAIN_COUNTER, "exp_avg": mean(1, group["betas"][1])}


def _declare_all() -> None:
    # Its Adam decouples the weight decay too.
    form = Bitsandbytes("exp_avg", "exp_avg_sq", decoupled_weight_decay=True, maximize=False)
    for name in (f"{paged}{{}}{bits}" for paged in ("", "Paged") for bits in ("", "8bit", "32bit")):
        for kind in ("Adam", "AdamW"):
            cls = f"bitsandbytes.optim.{kind.lower()}.{name.format(kind)}"
            declare(cls, _adam, moments=(1, 2), derivable=True, family="adam", form=form)
        cls, lion = f"bitsandbytes.optim.lion.{name.format('Lion')}", Bitsandbytes("exp_avg")
        declare(cls, _lion, moments=(1,), scaling="sign", derivable=True, family="Lion", form=lion)
    for suffix, bits in (("8bit", 8), ("4bit", 4), ("Fp8", None)):
        for kind in ("Adam", "AdamW"):
            codes = Torchao(bits, decoupled_weight_decay=kind == "AdamW", maximize=False)
            cls = f"torchao.optim.adam.{kind}{suffix}"
            declare(cls, adam, moments=(1, 2), derivable=True, family="adam", form=codes)


_declare_all()
