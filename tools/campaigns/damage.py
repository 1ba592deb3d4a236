"""Flip a bit in a checkpoint, or truncate a file. No wrong value may load, and nothing may change.

python -m tools.campaigns.damage --count 1000
"""

from __future__ import annotations

import random
from collections import Counter
from pathlib import Path

import resilient_optim as ro

from .subject import Place, Reference, Subject, arguments, opened, quietly, require, show


def _regions(directory: Path) -> dict[str, list[tuple[Path, range]]]:
    manifest = directory / "manifest.json"
    regions = {"manifest": [(manifest, range(manifest.stat().st_size))], "header": [], "tensor": []}
    for shard in sorted(directory.glob("*.safetensors")):
        data = shard.read_bytes()
        header = 8 + int.from_bytes(data[:8], "little")
        regions["header"].append((shard, range(header)))
        regions["tensor"].append((shard, range(header, len(data))))
    return regions


def campaign(place: Place, count: int, seed: int = 0) -> Counter[str]:
    rng, reference, subject, tally = random.Random(seed), Reference(), Subject(), Counter[str]()
    with subject.manager(place) as run:
        for _ in range(2):
            run.save(subject.train())
    newest, run = Path(place.url, "step-2"), subject.manager(place)
    regions = _regions(newest)
    for _ in range(count):
        region = rng.choice(list(regions))
        path, span = rng.choice(regions[region])
        original, at = path.read_bytes(), rng.choice(span)
        flipped = original[:at] + bytes([original[at] ^ 1 << rng.randrange(8)]) + original[at + 1 :]
        kind, damaged = ("flip", flipped) if rng.random() < 0.75 else ("cut", original[:at])
        what = f"a {kind} at byte {at} of {path.name}"
        path.write_bytes(damaged)
        before = subject.digest()
        try:
            ro.load(newest, subject.optimizer, subject.model, extras=subject.extras)
        except ro.CorruptCheckpointError:
            require(subject.digest() == before, f"{what} changed the run")
        else:
            require(False, f"{what} went unnoticed")
        require(not ro.verify(newest)["ok"], f"{what} passed verify")
        with quietly():
            report = subject.resume(run)
        require(report.step == 1 and subject.digest() == reference[1], f"{what} broke resume")
        require("Skipped step 2" in report.warnings[0], f"resume was silent about {what}")
        path.write_bytes(original)
        tally[f"{kind}s in a {region}: refused, found by verify, and skipped by resume"] += 1
    return tally


if __name__ == "__main__":
    options = arguments(__doc__, 1000)
    if options.store != "disk":
        raise SystemExit("This campaign edits files on a disk.")
    with opened("disk") as where:
        show(campaign(where, options.count, options.seed))
