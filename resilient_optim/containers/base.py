"""`Container`, the base class of all encodings, and the registry of their kinds."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from types import EllipsisType
from typing import ClassVar, TypeVar

import torch
from torch import Tensor

from ..schema.errors import UnsupportedFormatError
from ..schema.slots import Shape, Storage
from ..schema.snapshot import TensorRef
from ..tensors.refs import row_chunks, torch_dtype

Layout = dict[str, tuple[Shape, str]]
"""The shape and dtype of each part."""

_KINDS: dict[str, type[Container]] = {}
C = TypeVar("C", bound="Container")


class Container(ABC):
    """A typed view over the plain tensors (`parts`) that hold one slot's values."""

    kind: ClassVar[str]
    rowwise: ClassVar[bool] = False
    """A row of each part holds `storage.height` rows of the values, and depends on no other."""

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            _KINDS[cls.kind] = cls

    def __init__(self, storage: Storage, shape: Shape, parts: dict[str, Tensor]) -> None:
        self.storage, self.shape, self.parts = storage, shape, parts

    @classmethod
    @abstractmethod
    def layout(cls, storage: Storage, shape: Shape) -> Layout:
        """The parts that values of this shape need."""

    @abstractmethod
    def decode(self) -> Tensor:
        """The values in fp32 (fp64 if held so). May share memory with `parts`."""

    @abstractmethod
    def store(self, values: Tensor, noise: Tensor | None = None) -> None:
        """Encode in place: stochastically given 16 bits of noise per element, else to nearest."""

    @classmethod
    def encode_lazily(cls, storage: Storage, values: TensorRef) -> dict[str, TensorRef] | None:
        """The parts of `values`, each computed when it is read, without holding all the values.

        Only a container that is not `rowwise` needs this. None means that it has no such way.
        """
        return None

    @classmethod
    def decode_lazily(
        cls, storage: Storage, shape: Shape, parts: Mapping[str, TensorRef]
    ) -> TensorRef | None:
        """The reverse of `encode_lazily`: values whose rows are read from a part of the parts."""
        return None

    def row_decoder(self) -> Callable[[slice], Tensor]:
        """A function that decodes some rows into memory of their own."""
        values = self.decode()
        return lambda rows: values[rows].clone()

    @property
    def codec(self) -> str:
        return self.kind

    @property
    def rounds(self) -> bool:
        return False

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts.values())

    @classmethod
    def zeros(cls: type[C], storage: Storage, shape: Shape, device: torch.device | str) -> C:
        """Zeroed parts decode to zeros, in every container."""
        parts = {
            name: torch.zeros(size, dtype=torch_dtype(dtype), device=device)
            for name, (size, dtype) in cls.layout(storage, shape).items()
        }
        return cls(storage, shape, parts)

    @property
    def height(self) -> int:
        """The rows that are encoded together."""
        return self.storage.height

    def rows(self: C, rows: range) -> C | None:
        """A view of some rows, unless they are encoded together with others."""
        if not self.rowwise or not self.shape:
            return None
        held = self.storage.bands(rows)
        if self.height > 1 and self.storage.rows_of(held, self.shape[0]) != rows:
            return None
        parts = {name: part[held.start : held.stop] for name, part in self.parts.items()}
        return type(self)(self.storage, (len(rows), *self.shape[1:]), parts)

    def chunks(self: C) -> Iterator[tuple[slice | EllipsisType, C]]:
        """Views that are small enough to decode, each with its index in the values."""
        for rows in row_chunks(self.shape, multiple=self.height):
            if rows is None or (view := self.rows(rows)) is None:
                yield ..., self
                return
            yield slice(rows.start, rows.stop), view

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.storage.label}, shape={tuple(self.shape)})"


def container_type(storage: Storage) -> type[Container]:
    if storage.kind not in _KINDS:
        raise UnsupportedFormatError(
            f"The container {storage.kind!r} is unknown to this release. Upgrade resilient_optim."
        )
    return _KINDS[storage.kind]
