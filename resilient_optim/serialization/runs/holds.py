"""A hold keeps a step from being pruned or replaced. It is a file beside the step's directory."""

from __future__ import annotations

from contextlib import suppress

from ..store import Store


def hold_name(step: Store) -> str:
    return f"held-{step.name}.txt"


def is_held(step: Store) -> bool:
    with suppress(FileNotFoundError):
        return step.parent().size(hold_name(step)) >= 0
    return False


def hold(step: Store, reason: str) -> None:
    """Only the file's name counts. Its text is for whoever finds it."""
    text = f"{reason}\nWhile this file exists, {step.name} is neither pruned nor replaced.\n"
    with suppress(FileExistsError):
        step.parent().commit(hold_name(step), text.encode(errors="replace"), overwrite=False)


def release_hold(step: Store) -> None:
    step.parent().remove(hold_name(step))


def how_to_release(step: Store) -> str:
    return (
        f"To release it, run `roptim prune {step.parent().url} --release "
        f"{step.name.removeprefix('step-')}`, or delete {hold_name(step)} there."
    )
