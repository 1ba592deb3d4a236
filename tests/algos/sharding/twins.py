"""A sharded model and a plain twin on every rank, which take the same gradients."""

from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from tests.algos.zoo import build, holder

SHAPES = {
    # On three ranks: uneven rows, empty shards, and heads and flat blocks that lie across ranks.
    "embed": (10, 64),
    "long_rows": (4, 300),
    "q_proj": (32, 32),
    "c_attn": (32, 96),
    "tall": (50, 33),
    "flat": (7, 36),
    "mlp_one_row": (1, 40),
    "kernel": (4, 5, 3, 3),
    "bias": (7,),
    "norm": (2,),
    "scalar": (),
}
BIT_FOR_BIT = {"Adam8bit", "AdamW", "Lion", "MADGRAD", "MicroAdam", "SM3"}
"""Elementwise rules, maxima, and a gathered gradient: nothing is summed in another order."""
_OPTIONS = {"AdamMini": {"overrides": {"flat": 21}}}


def line():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def spread(tensor, mesh):
    """Rows along the mesh's last axis, and replicas along the others, as FSDP2 has them."""
    if mesh is None:
        return tensor.clone()
    placements = [Replicate()] * (mesh.ndim - 1) + [Shard(0) if tensor.ndim else Replicate()]
    return distribute_tensor(tensor.clone(), mesh, placements, src_data_rank=None)


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()


class Run:
    def __init__(self, name, mesh=None, dtype=torch.float32, shapes=SHAPES, seed=0, **options):
        torch.manual_seed(seed)
        self.mesh = mesh
        tensors = {key: spread(torch.randn(shape).to(dtype), mesh) for key, shape in shapes.items()}
        self.model = holder(**tensors)
        options = {"backend": "torch", "weight_decay": 0.1, **_OPTIONS.get(name, {})} | options
        if name == "SM3":
            del options["weight_decay"]
        self.optimizer = build(name, self.model, **options)

    def train(self, steps):
        for _ in range(steps):
            torch.manual_seed(100 + self.optimizer.optim_steps)
            for param in self.model.parameters():
                if param.requires_grad:
                    scales = torch.rand(param.shape[:1] + (1,) * (param.ndim - 1)) + 0.1
                    grad = (torch.randn(param.shape) * scales).to(param.dtype)
                    param.grad = spread(grad, self.mesh)
            self.optimizer.step()
        self.optimizer.zero_grad()
        return self

    def tensors(self):
        return tensors_of(self.model, self.optimizer)


def tensors_of(model, optimizer):
    """The weights and the raw state, codes and scales included. Collective."""
    found = {}
    for name, param in model.named_parameters():
        found[name] = whole(param)
        found |= {
            f"{name}/{k}": whole(v) for k, v in sorted(optimizer.state.get(param, {}).items())
        }
    return found


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=2e-5)


def assert_same_on_all_ranks(tensors):
    everyones = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, tensors)
    for theirs in everyones:
        torch.testing.assert_close(theirs, tensors, rtol=0, atol=0)


@contextmanager
def case(*label):
    try:
        yield
    except Exception as error:
        raise AssertionError(f"In the case {label}") from error
