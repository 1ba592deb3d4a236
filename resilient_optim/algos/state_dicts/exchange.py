"""`state_dict()` and `load_state_dict()` for our optimizers, by name.

The dictionary keeps torch's form, since other tools renumber or drop anything else. Nothing here
is collective, since trainers call it on one rank.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ...live.adapters.base import HEADER
from ...live.adapters.own import OwnAdapter
from ...live.interrupts import whole_load
from ...live.optimizer import LiveOptimizer
from ...live.restore import restore
from ...live.training_state import TrainingState
from ...migration.matching.fingerprint import fingerprint_of, take_fingerprints
from ...migration.report import Report
from ...migration.rules import Rules
from ...schema.errors import InvalidArgumentError, warn
from ...schema.slots import KEY, REMAINDERS, STEP
from ...schema.snapshot import SOLE, Snapshot
from ...tensors.portable import from_portable
from ...tensors.regions import is_distributed
from . import identify
from .bands import join_bands, take_bands_apart
from .header import header_of
from .parsed import ParsedOptimizer, parse, well_formed
from .repair import repaired


def export_state_dict(optimizer: Optimizer) -> dict[str, Any]:
    with optimizer.register_state_dict_post_hook(_add_headers, prepend=True):
        return Optimizer.state_dict(optimizer)


def _add_headers(optimizer: Any, packed: dict[str, Any]) -> None:
    training = TrainingState(optimizer, adapt=OwnAdapter)
    snapshot = training.capture_optimizers()
    state = snapshot.optimizers[SOLE]
    take_fingerprints(snapshot.weights.values())
    more: dict[str, dict[str, Any]] = {
        name: {"fingerprint": "" if is_distributed(p) else fingerprint_of(snapshot.weights[name])}
        | ({} if optimizer.owner_of(p) is None else {"owned": True})
        for name, (p, _) in training.optimizers[SOLE].members.items()
    }
    parked = [name for name in state.params if name not in more]
    # Torch returns the live dictionaries. Copy them, so that a caller cannot change the state.
    packed["state"] = {
        key: dict(held) if isinstance(held, dict) else held
        for key, held in packed["state"].items()
        if not isinstance(held, dict) or held
    }
    for name, heights in take_bands_apart(training.optimizers[SOLE], state, packed).items():
        more[name]["bands"] = heights
    for index, (group, out) in enumerate(zip(state.groups, packed["param_groups"], strict=True)):
        # NumPy scalars and config lists would not pass torch.load(weights_only=True).
        plain = {k: v for k, v in group.options.items() if not isinstance(out[k], Tensor)}
        out.update(from_portable(plain))
        out[HEADER] = header_of(state, group, [] if index else parked, more)


def import_state_dict(
    optimizer: Any, state_dict: dict[str, Any], migrate: bool | Rules | None = None
) -> Report:
    if migrate is None:
        migrate = bool(optimizer.param_groups[0].get("migrate", False))
    elif not isinstance(migrate, bool | Rules):
        raise InvalidArgumentError(f"migrate must be True, False or Rules, not {migrate!r}.")
    state_dict = dict(state_dict)
    for hook in optimizer._optimizer_load_state_dict_pre_hooks.values():
        state_dict = hook(optimizer, state_dict) or state_dict
    training = TrainingState(optimizer, adapt=OwnAdapter)
    live = training.optimizers[SOLE]
    with well_formed(
        "This is not an optimizer's state_dict ({}). It should hold 'state' and 'param_groups'. "
        "Nothing was changed."
    ):
        parsed = parse(state_dict | {"state": state_dict["state"]}, "The state_dict")
        saved = _snapshot(parsed, training)
    warn(*saved.notes, *saved.warnings)
    saved.warnings = []
    with whole_load():
        report = restore(training, saved, migrate=migrate, announce=True)
        if parsed.named and not live.named:
            _adopt_names(live, parsed.names)
        for hook in optimizer._optimizer_load_state_dict_post_hooks.values():
            hook(optimizer)
    return report


def _snapshot(parsed: ParsedOptimizer, training: TrainingState) -> Snapshot:
    live, target = training.optimizers[SOLE], training.target().snapshot
    names = [entry.name for entry in parsed.entries]
    for entry in parsed.entries if len(set(names)) < len(names) else ():
        entry.name = None
    identify.recognise(parsed, target, lazily=True)
    if parsed.family != live.family and not any(entry.weight for entry in parsed.entries):
        _adopt_namesakes(parsed, live)
    known = {}
    if not (parsed.named and live.named) and len(names) == len(live.members):
        known = dict(zip(parsed.names, live.members, strict=True))
    shapes = target.weights
    hints = {n: shapes[known.get(n, n)] for n in parsed.names if known.get(n, n) in shapes}
    snapshot = Snapshot({SOLE: parsed.as_state(hints)}, source=parsed.source, notes=parsed.notes)
    for name, entry in zip(parsed.names, parsed.entries, strict=True):
        snapshot.weights |= {name: entry.weight} if entry.weight else {}
        if entry.bands and known.get(name, name) in live.members:
            held = snapshot.optimizers[SOLE].params[name]
            join_bands(
                held, entry.bands, live.optimizer.declare(*live.members[known.get(name, name)])
            )
    snapshot.step = max((g.options.get("optim_steps", 0) for g in parsed.groups), default=0)
    return repaired(snapshot)


def _adopt_namesakes(parsed: ParsedOptimizer, live: LiveOptimizer) -> None:
    """Take state to be of the live class if it has exactly that one's slots, or none."""
    declared = {n for member in live.members.values() for n in live.optimizer.declare(*member)}
    if parsed.slot_names - {STEP} in (set(), declared - {STEP, KEY, *REMAINDERS}):
        if parsed.slot_names and parsed.facts.moments != live.adapter.facts.moments:
            parsed.notes.append(f"It has the slots of {live.name}, and is taken to be of that.")
        parsed.family, parsed.facts = live.family, live.adapter.facts


def _adopt_names(live: LiveOptimizer, names: list[str]) -> None:
    """As torch does. The load went by position, so there are as many."""
    upcoming = iter(names)
    for group in live.optimizer.param_groups:
        group["param_names"] = [next(upcoming) for _ in group["params"]]
    live.adapter.regrouped()
