"""Keep work on the host, and wait for devices."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


@contextmanager
def host_by_default() -> Iterator[None]:
    """Make tensors on the CPU, whatever default device the user has set. Also a decorator."""
    if torch.empty(0).is_cpu:  # setting a default slows every call to torch
        yield
    else:
        with torch.device("cpu"):
            yield


def is_ordinary(value: Any) -> bool:
    """Whether it is a tensor of the class that torch itself makes on its device."""
    if type(value) is Tensor or not isinstance(value, Tensor) or value.is_cpu:
        return type(value) is Tensor
    return type(value) is type(torch.empty(0, device=value.device))


def wait_for(devices: Iterable[torch.device]) -> None:
    """Finish this thread's queued work. Other threads have other streams, which do not wait."""
    for device in set(devices):
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()
