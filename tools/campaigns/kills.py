"""SIGKILL a job at random moments of saving and pruning. The next job checks what it resumes.

python -m tools.campaigns.kills --count 1000
python -m tools.campaigns.kills --count 100 --store minio
"""

from __future__ import annotations

import atexit
import gc
import multiprocessing
import random
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import resilient_optim as ro
from resilient_optim.serialization.store import open_store

from .subject import (
    Place,
    Reference,
    Subject,
    arguments,
    opened,
    quietly,
    require,
    show,
    unlisted_files,
)

RULES: dict[str, Any] = {"keep_last": 3, "keep_optimizer_last": 2}


def job(place: Place, pipe: Connection, seed: int, last: bool) -> None:
    """Resume, and then save every step, in each of the ways there are, until killed."""
    rng, subject = random.Random(seed), Subject()
    with quietly(), subject.manager(place, **RULES) as run:
        step = subject.resume(run).step
        checked = ro.verify(place.url, storage_options=place.options) if step else None
        found = {c["step"]: c["status"] for c in checked["checkpoints"]} if checked else {}
        pipe.send(("resumed", step, subject.digest(), found, unlisted_files(place)))
        if found.get(step - 1) == "ok" and rng.random() < 0.15 and not last:
            subject.resume(run, step - 1)
        while True:
            start, step = time.monotonic(), subject.train()
            for overwrite in (False, True)[: 1 + (rng.random() < 0.25)]:
                pipe.send(("saving", step))
                run.save(step, blocking=rng.random() < 0.5, overwrite=overwrite)
                run.wait()
                pipe.send(("committed", step, time.monotonic() - start))
            if last:
                pending = open_store(*place).pending_uploads()
                pipe.send(("left", unlisted_files(place) + pending))
                return


def _messages(pipe: Connection) -> Iterator[Any]:
    with suppress(EOFError):
        while True:
            yield pipe.recv()


def _warm_up(place: Place) -> None:
    """Do the imports here, so that each forked job starts at once."""
    open_store(*place)
    for _ in range(2):
        ours, theirs = multiprocessing.Pipe(duplex=False)
        with ours, theirs:
            job(Place("memory://warm-up"), theirs, 0, last=True)
    gc.freeze()  # or each job's first collection would copy the whole heap
    atexit.register(gc.unfreeze)


def campaign(place: Place, count: int, seed: int = 0) -> Counter[str]:
    rng, reference, tally = random.Random(seed), Reference(), Counter[str]()
    _warm_up(place)
    committed, cycle = 0, 0.05
    allowed = {0}
    """The last committed step, and those whose saves began after it."""
    for trial in range(count + 1):
        ours, theirs = multiprocessing.Pipe(duplex=False)
        settings = (place, theirs, rng.getrandbits(32), trial == count)
        process = multiprocessing.get_context("fork").Process(target=job, args=settings)
        process.start()
        theirs.close()
        try:
            require(ours.poll(120), f"job {trial} hangs")
            first = next(_messages(ours), None)
            if trial < count:
                time.sleep(rng.uniform(0, 3 * cycle))
            else:
                process.join(120)
        finally:
            process.kill()
            process.join()
        require(first and process.exitcode == (-9 if trial < count else 0), f"job {trial} failed")
        assert first is not None
        _, step, digest, found, debris = first
        require(step in allowed, f"job {trial} resumed step {step}, not one of {allowed}")
        require(digest == reference[step], f"job {trial} resumed other bits than were saved")
        require("damaged" not in found.values(), f"job {trial} found damage: {found}")
        if trial:
            tally["kills, each followed by a bit-exact resume"] += 1
            tally["resumes that found files of a save or prune cut short"] += bool(debris)
            tally["resumes of a step whose save had not returned"] += step != committed
        committed, allowed = step, {step}
        for kind, *content in _messages(ours):
            if kind == "saving":
                tally["saves over an existing step"] += content[0] in {committed, *found}
                allowed.add(content[0])
            elif kind == "committed":
                committed, allowed = content[0], {content[0]}
                cycle += (content[1] - cycle) / 4
                tally["saves that returned"] += 1
            else:
                require(not content[0], f"a whole save did not clear {content[0]}")
        ours.close()
        if len(allowed) > 1 and committed == step:
            cycle *= 1.05  # or a slow store might never get as far as a commit
    return tally


if __name__ == "__main__":
    options = arguments(__doc__, 1000)
    with opened(options.store) as where:
        show(campaign(where.below("run"), options.count, options.seed))
