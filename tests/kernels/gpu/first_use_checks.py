"""`backend="auto"` tests each Triton kernel before it uses it.

These need `TRITON_INTERPRET=1`, so pytest collects them only when `test_triton.py` names this file.
"""

import pytest
import torch

import resilient_optim as ro
from resilient_optim.kernels import dispatch
from resilient_optim.kernels.gpu import backend, checking, compiler, products, source
from resilient_optim.kernels.matrices.products import product
from resilient_optim.kernels.probe import sample
from resilient_optim.kernels.program import Signature
from tests.kernels.targets import CPU, assert_identical, mixed, parts, steps


@pytest.mark.parametrize("fault", ["disagrees", "failed", None])
def test_auto_checks_an_interpreted_kernel_before_it_trusts_it(fault, monkeypatch, recwarn):
    monkeypatch.setattr(dispatch, "choose", lambda name, _: None if name == "torch" else backend)
    monkeypatch.setattr(checking, "_verdicts", {})
    monkeypatch.setattr(checking, "_SHAPES", [(3, 300)])
    monkeypatch.setattr(backend, "kernel_for", compiler.Kernel)
    if fault:
        monkeypatch.setitem(
            source._OPERATIONS, "abs", "{} * 0.9" if fault == "disagrees" else "no({})"
        )
    ours, theirs = (sample(mixed(), [0.25], (2, 40), CPU) for _ in range(2))
    for _ in range(2):
        assert bool(dispatch.run([ours], "auto")) == (fault is None)
        dispatch.run([theirs], "torch")
    assert_identical(parts(ours)[1:], parts(theirs)[1:])
    messages = [str(w.message) for w in recwarn if w.category is ro.ResilientOptimWarning]
    assert [f"mixed_rule {fault}" in message for message in messages] == [True] * bool(fault)
    assert torch.allclose(ours.weight.decode(), theirs.weight.decode())


@pytest.mark.parametrize("fault", [None, "never moves", "stops at the first tensor"])
def test_the_check_of_an_interpreted_kernel_sees_faults_under_a_warm_up(fault, monkeypatch):
    def descend(weight, grad, lr):
        return weight - lr * grad

    def first_only(job, launch=backend.launch):
        width = len(job.table) // len(job.members)
        job.table, job.scalars = job.table[:width], job.scalars[:1]
        launch(job)

    monkeypatch.setattr(checking, "_SHAPES", [(3, 300)])
    if fault == "never moves":
        monkeypatch.setitem(source._OPERATIONS, "*", "{} * 0.0 * {}")
    elif fault:
        monkeypatch.setattr(backend, "launch", first_only)
    signature = Signature(descend, "float32", "float32", (), (("lr", "scalar"),))
    assert checking._agrees(signature, [0.0], CPU) == (fault is None)


@pytest.mark.parametrize("faulty", [False, True])
def test_auto_checks_the_interpreted_micro_adam(faulty, monkeypatch, recwarn):
    sizes, run = [], backend.run_micro_adam

    def spy(work, states, numbers):
        sizes.append(work.shape[1])
        run(work, states, numbers._replace(lr=numbers.lr * (1 + faulty)))

    monkeypatch.setattr(dispatch, "choose", lambda name, _: None if name == "torch" else backend)
    monkeypatch.setattr(checking, "_verdicts", {})
    monkeypatch.setattr(checking, "_SHAPES", [(3, 300)])
    monkeypatch.setattr(backend, "run_micro_adam", spy)
    model = torch.nn.Linear(10, 10, bias=False)
    steps(model, ro.MicroAdam(model, selection_block_size=4096), range(1))
    assert (100 in sizes) != faulty
    assert any("MicroAdam disagrees" in str(warning.message) for warning in recwarn) == faulty


@pytest.mark.parametrize("faulty", [False, True])
def test_auto_checks_the_interpreted_products(faulty, monkeypatch, recwarn):
    shapes, multiply = [], products.multiply

    def spy(out, left, right, base, alpha, *rest):
        shapes.append(out.shape)
        multiply(out, left, right, base, alpha * (1 + faulty), *rest)

    monkeypatch.setattr(checking, "_verdicts", {})
    monkeypatch.setattr(dispatch, "choose", lambda *_: backend)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(products, "multiply", spy)
    ones = torch.ones(1, 2, 2).bfloat16()
    assert torch.equal(product(ones, ones, backend="auto"), 2 * ones)
    assert ((1, 2, 2) in shapes) != faulty
    assert any("products disagrees" in str(warning.message) for warning in recwarn) == faulty
