"""An unpickled `state_dict`, with its placeholders as the portable values that they stand for."""

from __future__ import annotations

from typing import Any

from ...algos.state_dicts.parsed import refusal
from ...schema.plain import Tagged
from ...tensors.portable import MAX_DEPTH, to_portable
from .parsing.file_tensors import FileTensor, loaded
from .parsing.pickles import Opaque, TensorSubclass, objects


def as_plain(state_dict: dict[Any, Any], source: str, notes: list[str]) -> dict[Any, Any]:
    """No object is built here. A load builds those that `tensors.objects` allows."""

    def plain(value: Any, where: Any, depth: int = 0) -> Any:
        if depth > MAX_DEPTH:
            raise refusal(source, f"nests {where!r} over {MAX_DEPTH} deep.")
        if isinstance(value, dict):
            return {k: plain(v, k if depth < 2 else where, depth + 1) for k, v in value.items()}
        if type(value) in (list, tuple):
            return type(value)(plain(member, where, depth + 1) for member in value)
        if (kind := next(objects(value), None)) is None:
            return value
        if kind.endswith(("DTensor", "ShardedTensor")):
            raise refusal(source, "holds one rank's shards. Save it with torch's DCP instead.")
        if isinstance(value, TensorSubclass) and value.attributes:
            held, dtype = plain(value.attributes, where, depth + 1), Tagged("dtype", value.dtype)
            return Tagged("subclass", [kind, value.shape, dtype, to_portable(held, kind), None])
        is_object = isinstance(value, Opaque) and isinstance(value.state, dict)
        if is_object and not (value.args or value.entries or value.is_code):
            held = {k: _laid_out(v) for k, v in plain(value.state, where, depth + 1).items()}
            return Tagged("object", [kind, to_portable(held, kind)])
        raise refusal(source, f"keeps {where!r} as a pickled {kind}, which is not supported.")

    def without_objects(members: dict[Any, Any], title: str) -> dict[Any, Any]:
        found = {key: next(objects(value), None) for key, value in members.items()}
        left = ((key, kind) for key, kind in found.items() if kind)
        notes.extend(
            f"{title}{key!r} is left behind: it is a pickled {kind}." for key, kind in left
        )
        return {key: value for key, value in members.items() if not found[key]}

    groups = [loaded(without_objects(group, "The option ")) for group in state_dict["param_groups"]]
    rest = {key: value for key, value in state_dict.items() if key not in ("state", "param_groups")}
    state = plain(state_dict.get("state", {}), "state")
    return without_objects(rest, "") | {"state": state, "param_groups": groups}


def _laid_out(value: Any) -> Any:
    """A transposed matrix stays one, since its products round accordingly."""
    if not isinstance(value, FileTensor):
        return value
    order = sorted(range(len(value.shape)), key=value.stride.__getitem__, reverse=True)
    shape, stride = ([sizes[axis] for axis in order] for sizes in (value.shape, value.stride))
    base = FileTensor(value.blob, value.dtype, shape, stride, value.offset)
    return value if order == sorted(order) else Tagged("permuted", [base, order])
