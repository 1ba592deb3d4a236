"""Mutate a manifest, and seal it again, so that it gets past its checksum to the parsers behind.

Every reader must either succeed or raise one of our errors, and a refused load changes nothing.

python -m tools.campaigns.fuzz --count 2000
"""

from __future__ import annotations

import json
import random
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import resilient_optim as ro
from resilient_optim.analysis.runs import render_run, summarise_run
from resilient_optim.analysis.summary import render
from resilient_optim.serialization.format.manifest import checksum

from .subject import Place, Subject, arguments, opened, quietly, show

VALUES: list[Any] = [
    *(None, True, False, 0, 1, -1, 2**31, 2**63, 10**400, 0.5, 1e308, float("nan"), float("inf")),
    *("", "x", "../x.safetensors", "/x.safetensors", "\0", "\x1b[2J", "\ud800", "float64", "uint8"),
    *([], [[]], [0], [1, 2], [-1], [2**40, 2**40], [1] * 40, ["x"], [None], {}, {"x": 1}),
    *(
        {"$": kind, "v": v}
        for kind in ("tensor", "scalar", "tagged", "set")
        for v in ("x", [[], 1])
    ),
]
SLOW_SECONDS = 5.0


def _places(node: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(node, dict | list):
        for key in list(node) if isinstance(node, dict) else range(len(node)):
            yield node, key
            yield from _places(node[key])


def mutate(document: dict[str, Any], rng: random.Random) -> str:
    section = rng.choice([key for key in document if key != "checksum"])
    parent, key = rng.choice([(document, section), *_places(document[section])])
    old, roll = parent[key], rng.random()
    if roll < 0.15:
        del parent[key]
        return f"{section}: {key!r} removed"
    if roll < 0.3:
        donor, other = rng.choice(list(_places(document)))
        parent[key] = json.loads(json.dumps(donor[other]))
    elif roll < 0.5 and type(old) is int:
        parent[key] = old + rng.choice((-1, 1, old, 1 << 20))
    else:
        parent[key] = rng.choice(VALUES)
    return f"{section}: {key!r} set to {parent[key]!r:.60}"


def sealed(document: dict[str, Any]) -> bytes:
    """As the writer seals one, but with none of its refusals."""
    data = json.dumps(document | {"checksum": "0" * 16}).encode()
    return data.replace(b"0" * 16, checksum(data).encode(), 1)


def _readers(place: Place, subject: Subject) -> dict[str, Callable[[], object]]:
    url, live = f"{place.url}/step-2", (subject.optimizer, subject.model)
    return {
        "load": lambda: ro.load(url, *live, extras=subject.extras),
        "read_state": lambda: [dict(slots) for slots in ro.read_state(url).values()],
        "inspect": lambda: render(ro.inspect(url)),
        "inspect a run": lambda: render_run(summarise_run(place.url) or {}),
        "verify": lambda: ro.verify(place.url),
        "copy": lambda: ro.copy(url, "memory://fuzzed", overwrite=True),
        "prune": lambda: ro.prune(place.url, keep_best=1, keep_optimizer_last=1, dry_run=True),
    }


def campaign(place: Place, count: int, seed: int = 0) -> tuple[Counter[str], list[str]]:
    """Returns the outcomes, and the failures."""
    rng, subject, tally, failures = random.Random(seed), Subject(), Counter[str](), []
    with subject.manager(place) as run:
        for _ in range(2):
            run.save(subject.train(), {"loss": 1.0})
    path = Path(place.url, "step-2", "manifest.json")
    original = path.read_bytes()
    for _ in range(count):
        document, subject = json.loads(original), Subject()
        change, before = mutate(document, rng), subject.digest()
        path.write_bytes(sealed(document))
        for name, read in _readers(place, subject).items():
            start = time.process_time()
            try:
                with quietly():
                    read()
                tally[f"{name}: answered"] += 1
            except ro.ResilientOptimError:
                tally[f"{name}: refused"] += 1
                if name == "load" and subject.digest() != before:
                    failures.append(f"a refused load changed the run, with {change}")
            except Exception as error:
                frames = traceback.extract_tb(error.__traceback__)
                frame = next(f for f in reversed(frames) if "resilient_optim" in f.filename)
                where = f"{Path(frame.filename).name}:{frame.lineno}"
                failures.append(f"{where}: {name} raised {error!r:.100}, with {change}")
            if time.process_time() - start > SLOW_SECONDS:
                failures.append(f"{name} was slow, with {change}")
    return tally, failures


if __name__ == "__main__":
    options = arguments(__doc__, 2000)
    if options.store != "disk":
        raise SystemExit("This campaign edits files on a disk.")
    with opened("disk") as where:
        outcomes, failed = campaign(where, options.count, options.seed)
    show(outcomes)
    raise SystemExit("\n".join(sorted(failed)) or 0)
