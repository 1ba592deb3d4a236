"""Long comparisons, kept one run to a line so that they can be stopped and taken up again."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import click

Run = dict[str, Any]


class Results:
    """A file of JSON lines. A run is known by its experiment, its contender and its seed."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)

    def ensure(self, experiment: str, name: str, seed: int, run: Callable[[], Run]) -> None:
        """Make this run, unless it is there already."""
        if seed in self.of(experiment, name):
            return
        start = time.process_time()
        result = {"experiment": experiment, "name": name, "seed": seed, **run()}
        result["seconds"] = round(time.process_time() - start)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("a") as file:
            print(json.dumps(result), file=file)
        click.echo(result, err=True)

    def of(self, experiment: str, name: str) -> dict[int, Run]:
        runs = map(json.loads, self.path.read_text().splitlines() if self.path.exists() else ())
        return {r["seed"]: r for r in runs if (r["experiment"], r["name"]) == (experiment, name)}

    def echo_gaps(self, experiment: str, names: Iterable[str]) -> None:
        """Final losses against the first contender's on the same seed, with the standard error."""
        runs = {name: self.of(experiment, name) for name in names}
        reference = next(iter(runs.values()))
        click.echo(f"\n| {experiment} | State, bytes | Loss | Gap | By seed |\n{'|---' * 5}|")
        for name, by_seed in runs.items():
            if seeds := sorted(by_seed.keys() & reference.keys()):
                size, loss = (fmean(by_seed[s][key] for s in seeds) for key in ("bytes", "final"))
                gaps = {s: by_seed[s]["final"] / reference[s]["final"] - 1 for s in seeds}
                each = ", ".join(f"{seed}: {gap:+.2%}" for seed, gap in gaps.items())
                mean = f"{fmean(gaps.values()):+.2%}"
                if len(seeds) > 1:
                    mean += f" ± {stdev(gaps.values()) / len(seeds) ** 0.5:.2%}"
                click.echo(f"| {name} | {size:.2f} | {loss:.4f} | {mean} | {each} |")


results_option = click.option(
    "--results",
    type=Results,
    default="build/runs.jsonl",
    metavar="FILE",
    show_default=True,
    help="Keeps each run. A run that is there is not made again, whatever has changed.",
)
seeds_option = click.option(
    "--seed", "seeds", type=int, multiple=True, default=(0, 1, 2), show_default=True
)
