"""The doctor's findings, as text."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any


def render(found: dict[str, Any]) -> Iterator[str]:
    versions = (f"{name} {number}" for name, number in found["versions"].items() if number)
    yield f"Versions    {', '.join(versions)}"
    yield "Device      {device}: {name}; threads: {threads}".format_map(found["device"])
    for reason in dict.fromkeys(each["reason"] for each in found["optimizers"]):
        yield f"Backend     {reason}."
    for each in found["optimizers"]:
        sound = "runs" if each["backend"] == "torch" else "agrees with the torch path"
        yield f"  {each['name']:10}{each['backend']:8}{each['problem'] or sound}"
    saved = found["checkpoint"]["problem"] or "resumes bit for bit"
    yield f"Checkpoint  A background save {saved}."
    for index, race in enumerate(found["speed"]):
        timed = race["problem"] or (
            "Adam8bit {adam8bit_ms:.2f} ms, fused AdamW {fused_adamw_ms:.2f} ms: {speed_up:.2f}x"
        ).format_map(race)
        size = f"{race['parameters'] / 1e6:.0f} million {race['weights']} weights"
        yield f"{'' if index else 'Step':12}{size}: {timed}"
    if found["ok"]:
        yield "All checks passed."
    else:
        yield "A check failed. backend='torch' avoids the kernels. Please report this output."
