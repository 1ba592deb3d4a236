"""A stand-in for `cuda:0`: tensors that hold real values on the host, and keep CUDA's rules.

It refuses mixed devices, divides by a number as CUDA does, can run out of memory, and counts waits
and bytes. It runs no GPU code, so steps take the torch path. Importing it changes torch for good.
"""

import ctypes
import gc
import subprocess
import tempfile
import weakref
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.utils._device import _device_constructors
from torch.utils._pytree import tree_leaves, tree_map

from resilient_optim.kernels import dispatch

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
aten = torch.ops.aten
counts = Counter()
"""`bytes` and their `peak`, `waits`, bytes copied `to_host`, and `pinned` bytes, cached or not."""
host = SimpleNamespace(limit=None, capturing=False, generator=torch.zeros(16, dtype=torch.uint8))
_storages = set()


@contextmanager
def room_for(size):
    gc.collect()
    host.limit = counts["bytes"] + size
    try:
        yield
    finally:
        host.limit = None


def _free(key, size):
    _storages.discard(key)
    counts["bytes"] -= size


def _allocate(storage):
    if storage._cdata not in _storages:
        if host.limit is not None and counts["bytes"] + storage.nbytes() > host.limit:
            raise torch.OutOfMemoryError("CUDA out of memory")
        _storages.add(storage._cdata)
        counts["bytes"] += storage.nbytes()
        counts["peak"] = max(counts["peak"], counts["bytes"])
        weakref.finalize(storage, _free, storage._cdata, storage.nbytes())


@contextmanager
def _plain():
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        yield


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        _allocate(values.untyped_storage())
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        made = cls._make_wrapper_subclass(
            cls, values.shape, dtype=values.dtype, device=CUDA, **layout
        )
        made.held = values
        return made

    def __repr__(self):
        return f"OnDevice({self.held})"

    def data_ptr(self):
        return self.held.data_ptr()

    def tolist(self):
        counts["waits"] += 1
        return self.held.tolist()

    def is_set_to(self, other):
        return isinstance(other, OnDevice) and self.held.is_set_to(other.held)

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        name, kwargs = op.overloadpacket.__name__, dict(kwargs or {})
        tensors = [a for a in tree_leaves((args, kwargs)) if isinstance(a, torch.Tensor)]
        _check_devices(name, args, [t for t in tensors if not isinstance(t, OnDevice)])
        leaves = kwargs.get("device") is not None and torch.device(kwargs["device"]) == CPU
        counts["waits"] += leaves or name in ("_local_scalar_dense", "nonzero", "equal")
        counts["to_host"] += args[0].nbytes if leaves and name == "_to_copy" else 0
        kwargs |= {"device": CPU} if "device" in kwargs else {}
        given = {id(_held(tensor)): tensor for tensor in tensors}
        args, kwargs = tree_map(_held, (args, kwargs))
        with _plain():
            by_number = name in ("div", "div_") and isinstance(args[1], int | float) and args[1]
            if by_number and args[0].dtype == torch.float32 and not kwargs:
                op = aten.mul_.Tensor if name == "div_" else aten.mul.Tensor
                args = args[0], float(1 / torch.tensor(float(args[1])))
            result = op(*args, **kwargs)

        def wrapped(value):
            if leaves or not isinstance(value, torch.Tensor):
                return value
            return given[id(value)] if id(value) in given else OnDevice(value)

        return tree_map(wrapped, result)


def _held(value):
    return value.held if isinstance(value, OnDevice) else value


def _check_devices(name, args, on_host):
    if name in ("copy_", "_foreach_copy_"):
        counts["waits"] += bool(on_host) and not any(args[2:])
        if name == "copy_" and not isinstance(args[0], OnDevice):
            counts["to_host"] += args[0].nbytes
        return
    if name.strip("_").startswith("index_put") or name == "index":
        counts["waits"] += bool(on_host)  # indices may come from the host
        on_host = [a for a in (args[0], *args[2:3]) if not isinstance(a, OnDevice)]
    written = name.endswith("_") and any(args[0] is tensor for tensor in on_host)
    if written or any(tensor.ndim for tensor in on_host):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")


def _factory(op):
    def make(*args, **kwargs):
        with _plain():
            return OnDevice(op(*args, **kwargs | {"device": CPU, "pin_memory": False}))

    return make


def _empty(*size, pin_memory=False, _real=torch.empty, **options):
    """As torch's pinned allocator: sizes are powers of two, and freed blocks stay locked."""
    tensor = _real(*size, **options)
    if pin_memory:
        size = 1 << (tensor.nbytes - 1).bit_length()
        counts["pinned"] += size
        weakref.finalize(tensor.untyped_storage(), counts.update, {"cached": size})
    return tensor


def _empty_host_cache():
    counts["pinned"] -= counts.pop("cached", 0)


def _load_guard():
    root, source = Path(torch.__file__).parent, Path(__file__).with_name("guard.cpp")
    abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
    with tempfile.TemporaryDirectory() as folder:
        command = ["g++", "-std=c++20", "-shared", "-fPIC", abi, f"-I{root}/include", source]
        subprocess.run([*command, f"-L{root}/lib", "-lc10", "-o", f"{folder}/g.so"], check=True)
        ctypes.CDLL(f"{folder}/g.so")


_load_guard()
_library = torch.library.Library("aten", "IMPL")
for _name in (
    *("empty.memory_format", "empty_strided", "eye", "linspace", "scalar_tensor"),
    *("arange", "arange.start", "arange.start_step"),
):
    _packet, _, _overload = _name.partition(".")
    _library.impl(_name, _factory(getattr(getattr(aten, _packet), _overload or "default")), "CUDA")
torch._C._set_only_lift_cpu_tensors(True)
torch.__future__.set_overwrite_module_params_on_conversion(True)
_device_constructors()  # fills its cache with the real `torch.empty`
torch.empty, torch.accelerator.empty_host_cache = _empty, _empty_host_cache
vars(torch.cuda).update(
    _lazy_init=lambda: None,
    current_device=lambda: 0,
    is_current_stream_capturing=lambda: host.capturing,
    current_stream=lambda _=None: SimpleNamespace(synchronize=lambda: counts.update(["waits"])),
    get_rng_state=lambda _=None: host.generator.clone(),
    set_rng_state=lambda state, _=None: host.generator.copy_(state),
)
dispatch._AUTOMATIC["cuda"] = "torch"
