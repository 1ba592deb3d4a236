"""`torch.save` files and safetensors files, as plain data whose tensors are not read yet."""

from __future__ import annotations

import io
import json
import re
import zipfile
from typing import Any

from ....schema.errors import StorageError
from ....schema.snapshot import DTYPES
from .file_tensors import Blob, FileTensor, ZipMember
from .files import MAX_JSON_BYTES, ForeignFile
from .pickles import unpickle

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_PICKLE = re.compile(rb"\x80|c[\w.]+\n\w+\n|\([dl]p0\n|L%dL\n" % _LEGACY_MAGIC)
"""Before protocol 2 a pickle has no header: it opens with a class, a container or the magic."""
_SAFETENSORS_DTYPES = {code: name for name, (code, _) in DTYPES.items()}


class Safetensors(dict[str, FileTensor]):
    """The tensors of a safetensors file. Their order means nothing."""

    metadata: dict[str, str]


def load(file: ForeignFile) -> Any:
    """What a file holds, whichever of the formats it has."""
    head = file.head()
    if head.startswith(b"PK"):
        return _load_zip(file)
    if head[8:9] == b"{" and head[4:8] == bytes(4):
        return _load_safetensors(file)
    if _PICKLE.match(head):
        return _load_pickle(file)
    if not any(head):
        raise file.corrupt("starts with zeros: its download did not finish. Get it again.")
    raise file.unsupported("is not a checkpoint: neither torch.save nor safetensors wrote it.")


def _load_zip(file: ForeignFile) -> Any:
    with file.parsing("zip"):
        try:
            with zipfile.ZipFile(file.stream()) as archive:
                infos = archive.infolist()
        except zipfile.BadZipFile as error:
            if isinstance(error.__context__, StorageError):  # zipfile blames the file for these.
                raise error.__context__ from None
            raise file.cut_short() from None
    members = {info.filename.partition("/")[2]: ZipMember(file, info) for info in infos}
    if "data.pkl" not in members or "constants.pkl" in members:
        raise file.unsupported("is a zip archive, but not one from torch.save. Unpack it first.")

    def content(name: str) -> bytes:
        return members[name].read(0, members[name].size).numpy().tobytes()

    if "byteorder" in members and content("byteorder") != b"little":
        raise file.unsupported("was written on a big-endian machine, which is not supported.")
    return unpickle(io.BytesIO(content("data.pkl")), file, lambda key, _: members[f"data/{key}"])


def _load_pickle(file: ForeignFile) -> Any:
    """A bare pickle, or torch's format before 1.6: five pickles, then each storage in turn."""
    stream = file.stream()
    first = unpickle(stream, file)
    if type(first) is not int or first != _LEGACY_MAGIC:
        return first
    blobs: dict[str, Blob] = {}
    *_, value, keys = [
        unpickle(stream, file, lambda key, size: blobs.setdefault(key, Blob(file, size)))
        for _ in range(4)
    ]
    position = stream.tell()
    with file.parsing("pickled data"):
        if sorted(keys) != sorted(blobs):
            raise ValueError("its list of storages is not that of its tensors")
    for key in keys:
        blobs[key].start = position + 8  # After the number of elements.
        position += 8 + blobs[key].size
    if position > file.size:
        raise file.cut_short()
    return value


def _load_safetensors(file: ForeignFile) -> Safetensors:
    length = int.from_bytes(file.bytes(0, 8), "little")
    tensors = Safetensors()
    with file.parsing("safetensors"):
        header = json.loads(file.bytes(8, min(length, MAX_JSON_BYTES)))
        tensors.metadata = dict(header.pop("__metadata__", None) or {})
        for name, entry in header.items():
            if entry["dtype"] not in _SAFETENSORS_DTYPES:
                raise file.unsupported(f"holds {name} as {entry['dtype']}, which is not supported.")
            begin, end = entry["data_offsets"]
            blob = Blob(file.window(8 + length + begin, end - begin), end - begin)
            tensors[name] = FileTensor(blob, _SAFETENSORS_DTYPES[entry["dtype"]], entry["shape"])
    return tensors
