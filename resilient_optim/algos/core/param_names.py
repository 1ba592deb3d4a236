"""Record parameters' names in an optimizer's groups, and look them up."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from ...migration.names import strip_wrappers
from ...schema.errors import InvalidArgumentError

Group = dict[str, Any]
Params = nn.Module | Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[Group]


def unpacked(group: Group) -> Group:
    """A copy with a plain list in `params`, and whatever names came with it in `param_names`."""
    members = group["params"]
    if isinstance(members, set):
        raise InvalidArgumentError("Pass parameters as a list: a set has no fixed order.")
    if isinstance(members, nn.Module):
        members = members.named_parameters()
    members = [members] if isinstance(members, Tensor) else list(members)
    params = [member[1] if isinstance(member, tuple) else member for member in members]
    if len(set(map(id, params))) < len(params):
        raise InvalidArgumentError("A group lists a parameter twice. List tied weights once.")
    names = [member[0] for member in members if isinstance(member, tuple)]
    names = names or list(group.get("param_names", ()))
    if names and len(names) != len(params):
        raise InvalidArgumentError("A group names only some of its parameters. Name all or none.")
    return group | {"params": params, "param_names": names}


def match_naming(group: Group, others: Sequence[Group], model: nn.Module | None) -> None:
    """Give an unpacked group names, or take them away: torch wants them in all groups or in none.

    The first group with parameters decides. The model's names are preferred, since a group that
    was made from a submodule knows only the ends of them.
    """
    names = group.pop("param_names")
    undecided = not any(other["params"] for other in others)
    if undecided and names:
        for other in others:
            other["param_names"] = []
    elif not (others and "param_names" in others[0]):
        return
    params = group["params"]
    names = names or [f"group{len(others)}.{index}" for index in range(len(params))]
    known = {param: name for name, param in model.named_parameters()} if model is not None else {}
    group["param_names"] = [known.get(p, name) for p, name in zip(params, names, strict=True)]


def locations(groups: Sequence[Group]) -> dict[Tensor, tuple[int, str | None]]:
    """Each parameter's position over all groups, and its name if it has one."""
    found: dict[Tensor, tuple[int, str | None]] = {}
    for group in groups:
        names = group.get("param_names") or ()
        for index, param in enumerate(group["params"]):
            found[param] = len(found), strip_wrappers(names[index]) if index < len(names) else None
    return found
