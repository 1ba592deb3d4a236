"""SM3 and MADGRAD, on the gradients of a real sparse embedding."""

import copy

import pytest
import torch
from torch import nn

import resilient_optim as ro
from tests.algos.zoo import holder
from tests.support import assert_same, state_of

BATCHES = [[1, 1, 4], [4, 0], [], [1, 5, 5, 5]]


def look_up(table, optimizer, tokens):
    optimizer.zero_grad()
    (table(torch.tensor(tokens, dtype=torch.int64)) * torch.arange(1, 41)).sin().sum().backward()
    optimizer.step()


@pytest.mark.parametrize("weight_decay", [0.0, 0.1])
def test_sparse_madgrad_equals_dense(weight_decay):
    sparse = nn.Embedding(8, 40, sparse=True)
    dense = nn.Embedding.from_pretrained(sparse.weight.detach().clone(), freeze=False)
    for table in (sparse, dense):
        optimizer = ro.MADGRAD(table, lr=1e-4, momentum=0, weight_decay=weight_decay)
        for tokens in BATCHES:
            look_up(table, optimizer, tokens)
    torch.testing.assert_close(sparse.weight, dense.weight)


def test_sparse_sm3_sums_duplicates_and_remembers_untouched_rows():
    table = nn.Embedding(8, 40, sparse=True)
    optimizer = ro.SM3(table, momentum=0.9)
    weight, rows = table.weight.detach().clone(), torch.zeros(8, 1)
    for tokens in BATCHES:
        look_up(table, optimizer, tokens)
        grad = table.weight.grad.to_dense()
        weight -= 0.1 * grad / (rows + grad**2 + 1e-30).sqrt()
        rows = (rows + grad**2).amax(1, keepdim=True)
    torch.testing.assert_close(table.weight.detach(), weight)
    torch.testing.assert_close(state_of(optimizer)["weight"]["accumulator_0"], rows)


@pytest.mark.parametrize("kind", [ro.SM3, ro.MADGRAD])
def test_narrow_weights_and_state_resume_and_leave_other_rows_alone(kind):
    table = nn.Embedding(8, 40, sparse=True, dtype=torch.bfloat16)
    optimizer, before = kind(table, momentum=0, state_format="8bit"), table.weight.detach().clone()
    look_up(table, optimizer, [1, 2])
    copied = copy.deepcopy((table, optimizer))
    for tokens in BATCHES:
        look_up(table, optimizer, tokens)
        look_up(*copied, tokens)
    assert_same(copied[0].weight.data, table.weight.data)
    assert (table.weight != before).any(1).nonzero().flatten().tolist() == [0, 1, 2, 4, 5]


@pytest.mark.parametrize("kind", [ro.SM3, ro.MADGRAD])
def test_zero_over_zero_is_zero(kind):
    model = holder(w=torch.ones(2, 3), v=torch.ones(3))
    for param in model.parameters():
        param.grad = torch.zeros_like(param)
    kind(model, eps=0.0).step()
    assert all((param == 1).all() for param in model.parameters())
