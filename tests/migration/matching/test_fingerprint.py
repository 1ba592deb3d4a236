"""A fingerprint does not depend on which other tensors it was taken with."""

import torch

from resilient_optim.live.model import describe_weight
from resilient_optim.migration.matching.fingerprint import fingerprint_of, take_fingerprints


def test_fingerprints_in_batches_are_those_of_single_tensors():
    torch.manual_seed(0)
    shapes = [(16, 96), (), (0, 3), (7,), (96, 32), (200,)]
    tensors = [torch.randn(shapes[index % 6]) for index in range(300)]  # more than one batch
    tensors += [t.to(dtype) for t in tensors[:12] for dtype in (torch.bfloat16, torch.complex64)]
    tensors += [torch.ones(7), tensors[0].T]
    together, alone = ([describe_weight("", t, values=True) for t in tensors] for _ in range(2))
    take_fingerprints(together)
    assert all(weight.fingerprint for weight in together[:-1])
    assert list(map(fingerprint_of, together)) == list(map(fingerprint_of, alone))
