"""A live model's parameters, buffers and extra state, by names without training wrappers."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Mapping
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from ..migration.names import strip_wrappers
from ..schema.errors import InvalidArgumentError
from ..schema.slots import Shape
from ..schema.snapshot import TensorRef, Weight
from ..tensors.portable import storable_ref
from ..tensors.refs import ComputedRef, MemoryRef, dtype_name
from ..tensors.regions import is_distributed

Model = nn.Module | Mapping[str, nn.Module]

_REPLICATORS = (nn.parallel.DistributedDataParallel, nn.DataParallel)
_STATE_HOOKS = attrgetter("get_extra_state", "_save_to_state_dict")
_TUNED = "_resilient_optim_tuned"


class _Dequantised(TensorRef):
    borrowed = True

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self.shape, self.dtype = tensor, tuple(tensor.shape), dtype_name(tensor.dtype)

    def read(self, rows: range | None = None) -> Tensor:
        with torch.no_grad():
            return MemoryRef(self._tensor.dequantize()).read(rows)


def was_conv1d(layer: nn.Module | None) -> bool:
    """Transformers quantises the transpose of a `Conv1D`'s weight, in a linear layer."""
    return getattr(getattr(layer, "source_cls", None), "__name__", "") == "Conv1D"


def _unpacked(tensor: Any, holder: nn.Module | None) -> Weight | None:
    """The values of a weight that bitsandbytes has quantised, laid out as they were before."""
    if not type(tensor).__module__.startswith("bitsandbytes") or tensor.is_meta:
        return None
    state = getattr(tensor, "quant_state", None)
    if state is None and tensor.dtype != torch.int8:
        return None
    # Once an 8-bit layer has run, its scales are no longer on its weight.
    scales: Any = getattr(getattr(holder, "state", None), "SCB", None)
    scales = getattr(tensor, "SCB", None) if scales is None else scales

    def compute(rows: range | None) -> Tensor:
        if state is None:
            values = tensor.data * (scales[:, None] / 127)
        else:
            values = sys.modules["bitsandbytes"].functional.dequantize_4bit(tensor.data, state)
        return MemoryRef((values.T if flipped else values).float().contiguous()).read(rows)

    shape, flipped = tuple((tensor if state is None else state).shape), was_conv1d(holder)
    values = ComputedRef(shape[::-1] if flipped else shape, "float32", compute)
    values.borrowed = True  # so that it is read whole, and not unpacked anew for each chunk
    known = state is not None or scales is not None
    return Weight(values.shape, values.dtype, frozen=True, live=values if known else None)


def inner_tensors(tensor: Tensor) -> dict[str, Tensor]:
    """The plain tensors that hold the values: the tensor itself, or a subclass's inner ones."""
    if not hasattr(tensor, "__tensor_flatten__") or is_distributed(tensor):
        return {"": tensor}
    return {
        f"{name}.{part}".rstrip("."): inner
        for name in tensor.__tensor_flatten__()[0]
        for part, inner in inner_tensors(getattr(tensor, name)).items()
    }


def memory_of(value: Any) -> tuple[Any, ...] | None:
    """What is equal for two tensors that are the same values in the same memory."""
    if not isinstance(value, Tensor) or value.layout != torch.strided or not value.data_ptr():
        return None
    return value.device, value.data_ptr(), value.dtype, value.shape, value.stride()


def shape_of(name: str, tensor: Tensor) -> Shape:
    if nn.parameter.is_lazy(tensor):
        raise InvalidArgumentError(
            f"{name} is lazy and has no shape yet. Run one forward pass first."
        )
    return tuple(tensor.shape)


def describe_weight(
    name: str, tensor: Tensor, *, values: bool, holder: nn.Module | None = None, **more: Any
) -> Weight:
    shape = shape_of(name, tensor)
    inner = inner_tensors(tensor)
    live: TensorRef | None = None
    parts: dict[str, TensorRef] = {
        k: storable_ref(part, name) for k, part in inner.items() if values
    }
    if not (tensor.is_meta or tensor.is_sparse):
        live = (parts.get("") or MemoryRef(tensor, name)) if "" in inner else _Dequantised(tensor)
    unpacked = _unpacked(tensor, holder)
    more |= {"unpacked": unpacked, "quantised": unpacked is not None or "" not in inner}
    return Weight(shape, dtype_name(tensor.dtype), parts, live=live, **more)


def as_module(model: Model) -> nn.Module:
    """The module itself, or a dict of modules as an `nn.ModuleDict`."""
    if isinstance(model, nn.Module):
        return model
    if not isinstance(model, Mapping):
        raise InvalidArgumentError(
            f"model must be a torch.nn.Module or a dict of them, not {type(model).__name__}. The "
            "order of the arguments is: location, optimizer, model."
        )
    if not model:
        raise InvalidArgumentError("A dict of modules needs at least one.")
    for key, module in model.items():
        if not isinstance(module, nn.Module):
            raise InvalidArgumentError(
                f"model[{key!r}] must be a torch.nn.Module, not {type(module).__name__}. Pass the "
                "modules themselves, and anything else in extras."
            )
        if not isinstance(key, str) or not key or "." in key:
            raise InvalidArgumentError(
                f"A dict of modules needs names without dots as its keys, not {key!r}."
            )
    whole = nn.ModuleDict()
    whole._modules.update(model)  # its own `update` refuses a key such as "train"
    return whole


def unreplicated(module: nn.Module) -> nn.Module:
    """The module inside DDP, or inside Lightning Fabric's wrapper, which lists it twice."""
    if type(module).__name__ == "_FabricModule":
        return unreplicated(module.get_submodule("_original_module"))
    return unreplicated(module.module) if isinstance(module, _REPLICATORS) else module


def _modules(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    module = unreplicated(module)
    yield prefix, module
    for name, child in module._modules.items():
        if child is not None:
            yield from _modules(child, f"{prefix}{name}.")


def _reshard(modules: Iterable[nn.Module]) -> None:
    """After a forward pass with no backward, FSDP2 leaves the parameters unsharded."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if kind := getattr(fsdp, "FSDPModule", None):
        for module in modules:
            if isinstance(module, kind):
                module.reshard()


class LiveModel:
    """An index of a module's tensors. A tied tensor is listed once, under its first name."""

    def __init__(self, model: Model) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.names: dict[int, list[str]] = {}
        """Every name of a tensor, by its `id`."""
        self.buffers: set[str] = set()
        self.stateful: dict[str, nn.Module] = {}
        """The modules that save more than their parameters and buffers."""
        self._holders: dict[str, nn.Module] = {}
        modules = list(_modules(as_module(model)))
        self.modules = {strip_wrappers(prefix).rstrip("."): module for prefix, module in modules}
        _reshard(module for _, module in modules)
        for prefix, module in modules:
            persistent = {
                name: buffer
                for name, buffer in module._buffers.items()
                if name not in module._non_persistent_buffers_set
            }
            for leaf, tensor in (module._parameters | persistent).items():
                if tensor is not None:
                    name = strip_wrappers(prefix + leaf)
                    names = self.names.setdefault(id(tensor), [])
                    names.append(name)
                    if len(names) == 1:
                        self.tensors[name], self._holders[name] = tensor, module
                        if leaf in persistent:
                            self.buffers.add(name)
            if _module_state(module):
                self.stateful[strip_wrappers(prefix).rstrip(".")] = module

    def weights(self, *, values: bool) -> dict[str, Weight]:
        return {
            name: describe_weight(
                name,
                tensor,
                values=values,
                holder=self._holders[name],
                aliases=tuple(self.names[id(tensor)][1:]),
                buffer=name in self.buffers,
                frozen=not tensor.requires_grad,
                tuned=name.rpartition(".")[2] in vars(self._holders[name]).get(_TUNED, ()),
            )
            for name, tensor in self.tensors.items()
        }

    def mark_tuned(self, names: Iterable[str]) -> None:
        """Have later checkpoints say that these frozen weights are not the published ones."""
        for name in self._holders.keys() & names:
            vars(self._holders[name]).setdefault(_TUNED, set()).add(name.rpartition(".")[2])

    def module_states(self) -> dict[str, ModuleState]:
        return {name: ModuleState(module) for name, module in self.stateful.items()}


def _own_state(module: nn.Module) -> dict[str, Any]:
    state: dict[str, Any] = {}
    module._save_to_state_dict(state, "", keep_vars=True)
    return state


def _module_state(module: nn.Module) -> dict[str, Any]:
    if _STATE_HOOKS(type(module)) == _STATE_HOOKS(nn.Module):
        return {}
    tensors = module._parameters | module._buffers
    covered = {n for n, t in tensors.items() if t is not None and "" not in inner_tensors(t)}
    return {
        key: value
        for key, value in _own_state(module).items()
        if key not in tensors and key.partition(".")[0] not in covered
    }


class ModuleState:
    """What one module adds to its `state_dict` by itself, such as `get_extra_state()`."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def state_dict(self) -> dict[str, Any]:
        return _module_state(self._module)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        errors: list[str] = []
        whole = _own_state(self._module) | state
        self._module._load_from_state_dict(whole, "", {}, False, [], [], errors)
        if errors:
            raise RuntimeError(errors[0])
