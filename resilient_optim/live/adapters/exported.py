"""What only an optimizer's own `state_dict()` shows, and only its `load_state_dict` can restore."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from textwrap import shorten
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ...migration.optimizer_plan import Arrival
from ...schema.errors import UnstorableValueError
from ...schema.plain import simplify
from ...tensors.portable import to_portable
from ...tensors.regions import local_of
from .base import Held
from .places import By, Survey, address, assign, place_of, slot_name, tensors_in

OWN_KEYS = "state_dict keys"
"""The key in `shared` of what `state_dict()` has beside the state and the groups."""
FROM_STATE_DICT = "resilient_optim from a state_dict"
"""A key in `shared` of state that was read from one, and so may be in a form of its own."""
LAYER = "state_dict"
"""Stands for a layer in the place of a slot that `state_dict()` has, and no attribute."""
_TORCHS = ("state", "param_groups")


def has_own_form(optimizer: Any) -> bool:
    method = getattr(type(optimizer), "state_dict", Optimizer.state_dict)
    return method is not Optimizer.state_dict and not method.__module__.startswith(
        "resilient_optim."
    )


def exported_name(key: Any) -> str:
    return slot_name((LAYER, "state", By.TENSOR, key))


def _state_dict(optimizer: Any) -> dict[Any, Any]:
    hooked = getattr(optimizer, "_optimizer_state_dict_post_hooks", None)
    return dict(optimizer.state_dict()) if hooked or has_own_form(optimizer) else {}


def _by_position(optimizer: Any, state_dict: Mapping[Any, Any]) -> dict[Any, Tensor]:
    """The parameter for each key of the state, if the dictionary has torch's form."""
    keys = [key for group in state_dict.get("param_groups", ()) for key in group["params"]]
    params = [param for group in optimizer.param_groups for param in group["params"]]
    return dict(zip(keys, params, strict=True)) if len(keys) == len(params) else {}


def take_the_rest(
    optimizer: Any, survey: Survey, attributes: Mapping[str, Any], declared: Mapping[Tensor, Held]
) -> dict[Any, Any]:
    """Add the slots that the survey missed, and return whatever else it did."""
    try:
        state_dict = _state_dict(optimizer)
    except Exception as error:
        problem = shorten(f"{type(error).__name__}: {error}", 160)
        survey.left_out.append(f"what its state_dict() has, which failed ({problem})")
        return {}
    if not state_dict:
        return {}
    inner = (state for layer in survey.layers for state in getattr(layer, "state", {}).values())
    known = [*survey.tensors, *(tensor for state in inner for tensor in tensors_in(state))]
    addresses = set(map(address, known)) - {0} | set(map(id, known))

    def is_missed(value: Any) -> bool:
        return any(
            addresses.isdisjoint((id(tensor), address(tensor)))
            and not survey.is_link(tensor)
            and not any(_is_copy(tensor, other) for other in known)
            for tensor in tensors_in(_without_groups(value))
        )

    names = {name.lstrip("_") for held in attributes.values() for name in held}
    params = _by_position(optimizer, state_dict)
    loose: dict[Any, Any] = {}
    for key, state in state_dict.get("state", {}).items() if params else ():
        if key in params:
            param = params[key]
            unseen = not survey.slots.get(param) and not declared.get(param, ((), {}))[1]
            for name, value in state.items():
                if unseen or is_missed(value):
                    survey.add(param, value, place_of(exported_name(name)))
        elif is_missed(state):
            raise UnstorableValueError(
                f"The state_dict() of {type(optimizer).__name__} has state under {key!r} that is "
                "neither a parameter's nor held by the optimizer. Nothing was saved."
            )
        elif key not in getattr(optimizer, "state", ()) and str(key).lstrip("_") not in names:
            loose |= {} if _has_tensors(state) else {key: state}
    own = {
        key: value
        for key, value in state_dict.items()
        if not (params and key in _TORCHS)
        and (is_missed(value) or not (key in names or _holds_state(value)))
    }
    own |= {"state": loose} if loose else {}
    return dict(to_portable(own, "The optimizer's state_dict()", objects=True))


def _without_groups(value: Any) -> Any:
    if isinstance(value, dict):
        return [_without_groups(v) for key, v in value.items() if key != "param_groups"]
    return list(map(_without_groups, value)) if isinstance(value, list) else value


def _has_tensors(value: Any) -> bool:
    return any(True for _ in tensors_in(value))


def _holds_state(value: Any) -> bool:
    """Whether it is the state of parameters, or that of an inner optimizer."""
    members = value if isinstance(value, list) else [value]
    nested = any(isinstance(member, dict) and "param_groups" in member for member in members)
    return _has_tensors(value) or nested or value == {}


def _is_copy(tensor: Tensor, other: Tensor) -> bool:
    if (tensor.shape, tensor.dtype, tensor.layout) != (other.shape, other.dtype, torch.strided):
        return False
    return torch.equal(local_of(tensor), local_of(other).to(tensor.device))


def to_load(
    optimizer: Any, saved: Mapping[Any, Any], arguments: Collection[str], arrival: Arrival
) -> dict[Any, Any]:
    """The saved keys that differ from the live ones, and that the policy loads."""
    if not saved or arrival.is_live:
        return {}
    live = _state_dict(optimizer)

    def differing(theirs: Mapping[Any, Any], ours: Mapping[Any, Any]) -> Iterator[tuple[Any, Any]]:
        for key, value in theirs.items():
            if isinstance(value, dict) and isinstance(ours.get(key), dict) and _is_record(value):
                if inner := dict(differing(value, ours[key])):
                    yield key, inner
            elif key in ours and _is_equal(value, ours[key]):
                continue
            elif _holds_bytes(value):
                arrival.warnings.append(
                    f"The saved {key!r} of {type(optimizer).__name__} differs from the live one, "
                    "which stays: it holds bytes, which the optimizer might unpickle."
                )
            elif arrival.policy == "saved" or key not in arguments:
                yield key, value

    return dict(differing(saved, live))


def _is_record(value: Mapping[Any, Any]) -> bool:
    return all(isinstance(key, str) for key in value) and "param_groups" not in value


def _is_equal(saved: Any, live: Any) -> bool:
    if _has_tensors(live):
        return False
    return bool(simplify(saved) == simplify(to_portable(live, "state_dict()", objects=True)))


def _holds_bytes(value: Any) -> bool:
    members = value.values() if isinstance(value, dict) else getattr(value, "payload", value)
    if isinstance(members, bytes | str) or not isinstance(members, Collection):
        return isinstance(members, bytes)
    return any(map(_holds_bytes, members))


def load(
    optimizer: Any,
    layers: Sequence[Any],
    own_keys: Mapping[Any, Any],
    slots: Sequence[tuple[Tensor, str, Any]],
) -> None:
    """Pass these through `load_state_dict`. The groups stay the same objects."""
    state_dict = _overlaid(dict(optimizer.state_dict()), own_keys)
    keys = {param: key for key, param in _by_position(optimizer, state_dict).items()}
    if slots:
        state_dict["state"] = {key: dict(held) for key, held in state_dict["state"].items()}
    for param, name, value in slots:
        assign(state_dict["state"], (keys[param], *place_of(name)[3:]), param, value)
    before = [(layer, vars(layer).get("param_groups")) for layer in layers]
    optimizer.load_state_dict(state_dict)
    for layer, groups in before:
        if groups is not None:
            layer.param_groups = groups


def _overlaid(live: dict[Any, Any], saved: Mapping[Any, Any]) -> dict[Any, Any]:
    nested = {k for k, v in saved.items() if isinstance(v, dict) and _is_record(v)}
    return live | {
        key: _overlaid(live[key], value)
        if key in nested and isinstance(live.get(key), dict)
        else value
        for key, value in saved.items()
    }
