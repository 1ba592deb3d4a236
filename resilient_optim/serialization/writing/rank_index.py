"""Combine what each rank wrote into one index. `format.reader.SplitTensor` reads it back.

A piece for each rank and tensor would make the manifest of a large job gigabytes long. So each rank
lists its pieces of sharded tensors in a file of its own, which a reader fetches only if it needs
them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ...schema.slots import Shape
from ..format.document import JsonTensor
from ..format.filenames import INDEX
from ..format.index import Index
from .writer import Draft


class RowsOfTensor(NamedTuple):
    """The rows that this rank writes of a tensor, and that tensor's full shape."""

    shape: Shape
    rows: range


class SplitRecord(NamedTuple):
    """A sharded tensor: chunks of `rows` rows, each written by the rank in `writers`."""

    dtype: str
    shape: Shape
    rows: int
    writers: tuple[int, ...]


def publish(
    draft: Draft,
    index: Index,
    wholes: Mapping[str, RowsOfTensor],
    splits: Mapping[str, SplitRecord],
) -> dict[str, Any]:
    """Write this rank's list of pieces, and return as JSON data what `joined` needs of it.

    `index` has this rank's rows of each tensor as if they were a tensor of their own.
    """
    listed, tensors = {}, {}
    for key, record in index.tensors.items():
        (piece,) = record["pieces"]
        if key in splits:
            listed[key] = piece["file"], piece["offset"], piece["checksums"]
        elif key in wholes:
            shape, rows = wholes[key]
            pieces = [piece | {"rows": (rows.start, rows.stop)}]
            tensors[key] = record | {"shape": shape, "pieces": pieces}
        else:
            tensors[key] = record
    own = draft.write({INDEX: {INDEX: JsonTensor(listed)}}, {}, Index()) if listed else Index()
    return {
        "files": index.files | own.files,
        "tensors": tensors,
        "nonfinite": index.nonfinite,
        "rewritten": index.rewritten,
        "index": own.tensors.get(INDEX),
    }


def joined(reports: Sequence[Mapping[str, Any]], splits: Mapping[str, SplitRecord]) -> Index:
    """`reports` are in the order of the ranks, which is that of the rows."""
    index = Index()
    for report in reports:
        index.files |= report["files"]
        for key, record in report["tensors"].items():
            index.tensors.setdefault(key, record | {"pieces": []})["pieces"] += record["pieces"]
    index.nonfinite = list(dict.fromkeys(key for report in reports for key in report["nonfinite"]))
    index.rewritten = sorted({name for report in reports for name in report["rewritten"]})
    numbers: dict[tuple[int, ...], int] = {}
    for key, (dtype, shape, rows, writers) in splits.items():
        split = {"rows": rows, "writers": numbers.setdefault(writers, len(numbers))}
        index.tensors[key] = {"dtype": dtype, "shape": shape, "split": split}
    if splits:
        index.writers, index.indexes = list(numbers), [report["index"] for report in reports]
    return index
