"""Decide which rank writes which rows. Every rank computes the same plan by itself."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from ...containers.coding import recoded
from ...containers.tiled8bit import untiled
from ...live.training_state import PARTITIONED
from ...migration.losses import listed
from ...migration.precision import in_format
from ...schema.errors import InvalidArgumentError, warn
from ...schema.snapshot import SlotState, Snapshot, TensorRef
from ...serialization.format.document import FlatSnapshot
from ...serialization.format.manifest import checksum
from ...serialization.format.shard_writer import SMALL
from ...serialization.writing.frozen_weights import frozen_keys
from ...serialization.writing.rank_index import RowsOfTensor, SplitRecord
from ...tensors.refs import MemoryRef, is_whole, region_in, rows_of
from .coordinator import Peers


@dataclass
class RankShare:
    """One rank's part of a checkpoint. `flat` has the whole document, but only this rank's rows."""

    flat: FlatSnapshot
    frozen: list[str]
    wholes: dict[str, RowsOfTensor] = field(default_factory=dict)
    """The tensors of which this rank writes only some rows."""
    splits: dict[str, SplitRecord] = field(default_factory=dict)
    """The tensors whose rows are written by the ranks that hold them."""
    owned: set[str] = field(default_factory=set)
    """The tensors whose rows are in host memory that training does not change."""
    layout: str = ""
    """A hash of what must be the same on every rank."""


def _slots(snapshot: Snapshot) -> Iterator[tuple[str, SlotState]]:
    for optimizer in snapshot.optimizers.values():
        for name, state in optimizer.params.items():
            yield from ((name, held) for held in state.slots.values())


def refuse_partial(snapshot: Snapshot) -> None:
    """Raise if a tensor is sharded, for a process that saves alone."""
    refs = [(name, weight.live) for name, weight in snapshot.weights.items() if weight.live]
    refs += [(name, ref) for name, held in _slots(snapshot) for ref in held.parts.values()]
    spread = [f"The {key}" for key in snapshot.metadata.get(PARTITIONED, ())]
    spread += [name for name, ref in refs if not is_whole(ref)]
    if spread:
        raise InvalidArgumentError(
            f"{spread[0]}, or its state, is spread over several ranks, so one process cannot "
            "save it. Save on every rank, without process_group='alone'."
        )


def _in_whole_blocks(snapshot: Snapshot) -> Snapshot:
    """The snapshot with its encoded state in the blocks of whole rows, as a checkpoint has it."""
    optimizers, names = {}, []
    for key, optimizer in snapshot.optimizers.items():
        optimizers[key] = replace(optimizer, params=dict(optimizer.params))
        for name, state in optimizer.params.items():
            slots = {n: recoded(s, untiled(s.slot.storage)) for n, s in state.slots.items()}
            if any(slots[n] is not held for n, held in state.slots.items()):
                optimizers[key].params[name] = replace(state, slots=slots)
                names.append(name)
    if names:
        warn(
            f"The shards of {listed(names)} cut through blocks, so their state is encoded "
            "again for the checkpoint, which adds about one step's rounding. To resume bit for "
            "bit, save with state_format='fp32'."
        )
    return replace(snapshot, optimizers=optimizers)


def converted(snapshot: Snapshot, state_format: str | None) -> Snapshot:
    """`in_format`, with the regions kept. No band spans two ranks, so no row moves."""
    result = _in_whole_blocks(
        snapshot if state_format is None else in_format(snapshot, state_format)
    )
    for (_, before), (_, after) in zip(_slots(snapshot), _slots(result), strict=True):
        region = next(map(region_in, before.parts.values()), None)
        if region is None or after is before:
            continue
        old, shape = before.slot.storage, before.slot.shape
        chunk = region.chunk * old.height
        if len(region.holders[0]) > 1 and chunk:
            fitted = recoded(before, after.slot.storage.in_chunks(shape, chunk))
            after.slot, after.parts = fitted.slot, fitted.parts
        new = after.slot.storage
        rows = new.bands(old.rows_of(region.rows, shape[0]))
        if old.height != new.height:
            region = region._replace(rows=rows, chunk=-(-chunk // new.height), grid=None)
        for ref in after.parts.values():
            vars(ref).setdefault("region", region)
    return result


def plan_writes(
    flat: FlatSnapshot, peers: Peers, holding: Mapping[str, tuple[int, ...]] | None = None
) -> RankShare:
    """`holding` has the ranks that hold each unsharded tensor, unless all do."""
    holding = holding or {}
    everyone = tuple(range(peers.rank_info.size))
    common = flat.sections["model"] | flat.sections["optimizer"]
    frozen, rank = frozen_keys(flat.document, flat.sections["model"]), peers.rank_info.rank
    splits, rows = _held_rows(common, peers)
    replicated = {key: ref for key, ref in common.items() if key not in splits}
    # Buffers may differ, as batch statistics do, and DDP's rule is that the first rank's count.
    for weight in flat.document["weights"].values():
        for key in weight["parts"].values() if weight["buffer"] else ():
            if replicated.pop(key, None) is not None and rank == holding.get(key, everyone)[0]:
                rows[key] = None
    # Frozen weights are divided separately. If their ranges moved, their files could not be reused.
    frozen_tensors = {key: replicated.pop(key) for key in frozen if key in replicated}
    for tensors in (frozen_tensors, replicated):
        teams = {id(team): team for team in holding.values()}.values() if holding else [everyone]
        for team in (team for team in teams if rank in team):
            theirs = {key: ref for key, ref in tensors.items() if holding.get(key, team) is team}
            rows |= _equal_share(theirs, team.index(rank), len(team))

    share = RankShare(flat, [key for key in frozen if key in rows], splits=splits)
    sections = {"extras": flat.sections["extras"]}
    for section in ("model", "optimizer"):
        sections[section] = {key: ref for key, ref in flat.sections[section].items() if key in rows}
        for key, ref in sections[section].items():
            if (some := rows[key]) is not None:
                sections[section][key] = rows_of(ref, some)
                share.wholes[key] = RowsOfTensor(ref.shape, some)
            if isinstance(ref, MemoryRef) and not ref.borrowed:
                share.owned.add(key)
    cuts = {key: (split.rows, hash(split.writers)) for key, split in splits.items()}
    layout = [(key, ref.shape, ref.dtype, cuts.get(key)) for key, ref in common.items()]
    digest = checksum(json.dumps([layout, frozen, list(flat.document["weights"])]).encode())
    return replace(share, flat=FlatSnapshot(flat.document, sections), layout=digest)


def _held_rows(
    tensors: Mapping[str, TensorRef], peers: Peers
) -> tuple[dict[str, SplitRecord], dict[str, range | None]]:
    """Each sharded tensor goes to the replica that has had the least to write so far."""
    positions = {member: rank_info for rank_info, member in enumerate(peers.members)}
    loads: dict[int, int] = {}
    writers: dict[int, tuple[tuple[int, ...], bool]] = {}
    splits, rows = {}, {}
    for key, ref in tensors.items():
        if (region := region_in(ref)) is None:
            continue
        replica = min(region.holders, key=lambda replica: loads.get(replica[0], 0))
        loads[replica[0]] = loads.get(replica[0], 0) + ref.nbytes
        if id(replica) not in writers:
            if outside := set(replica) - positions.keys():
                raise InvalidArgumentError(
                    f"Rank {min(outside)} holds some of {key}, but is not in process_group. Pass "
                    "a group with all the ranks that the model is spread over."
                )
            found = tuple(positions[member] for member in replica)
            writers[id(replica)] = found, peers.rank_info.rank in found
        found, mine = writers[id(replica)]
        splits[key] = SplitRecord(ref.dtype, ref.shape, region.chunk, found)
        if mine and region.rows:
            rows[key] = region.rows
    return splits, dict(rows)


def _equal_share(tensors: Mapping[str, TensorRef], rank: int, size: int) -> dict[str, range | None]:
    """This rank's rows by tensor, when all their bytes are cut into `size` equal ranges.

    A value of None means the whole tensor.
    """
    total = sum(ref.nbytes for ref in tensors.values()) + 1
    low, high = total * rank // size, total * (rank + 1) // size
    rows: dict[str, range | None] = {}
    start = 0
    for key, ref in tensors.items():
        if ref.nbytes <= SMALL:
            if low <= start < high:
                rows[key] = None
        else:
            length, width = ref.shape[0], ref.nbytes // ref.shape[0]
            first, stop = (min(max(-((start - at) // width), 0), length) for at in (low, high))
            if first < stop:
                rows[key] = None if stop - first == length else range(first, stop)
        start += ref.nbytes
    return rows
