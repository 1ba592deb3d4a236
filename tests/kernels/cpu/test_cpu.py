"""The CPU kernels among threads, forks and caches, and life without them."""

import os
import platform
import textwrap

import pytest
import torch
from torch import nn

import resilient_optim as ro
from resilient_optim.kernels import dispatch
from resilient_optim.kernels.probe import sample
from tests.kernels.targets import (
    CPU,
    assert_identical,
    mixed,
    parts,
    reducing,
    steps,
    using_threads,
)
from tests.support import python

pytest.importorskip("numba")

# Processes of their own use the kernels directly: an optimizer would import all of Dynamo.
PRELUDE = """
import numpy, os, sys, warnings, torch
from resilient_optim.kernels import dispatch
from resilient_optim.kernels.probe import SampleContainer
from resilient_optim.kernels.update import Update

def rule(weight, grad, *, lr):
    return weight + lr * grad

def step():
    # NumPy fills these, so that nothing here needs torch's own threads.
    grad = torch.from_numpy(numpy.ones((4, 100_000), "float32"))
    weight = SampleContainer("float32", torch.zeros(1))
    weight.shape, weight.parts = grad.shape, {"0": torch.from_numpy(grad.numpy().copy())}
    dispatch.run([Update(rule, weight, grad, {}, {"lr": 2.0}, 0)])
    assert (weight.parts["0"].numpy() == 3).all()
"""


def script(body, **environment):
    variables = os.environ | {name: str(value) for name, value in environment.items()}
    return python("-c", PRELUDE + textwrap.dedent(body), env=variables, timeout=300)


def test_the_same_bits_on_any_number_of_threads():
    def outcome(threads):
        updates = [sample(mixed(), [0.25], shape, CPU) for shape in [(700, 300), (9, 4200)]]
        reduction = sample(reducing("sum", "max", "bfloat16"), [], (300, 4200), CPU)
        with using_threads(threads):
            dispatch.run(updates)
            return [*map(parts, updates), dispatch.reduce(reduction)]

    assert_identical(outcome(2), alone := outcome(1))
    assert_identical(outcome(5), alone)


SAMPLES = """
import resilient_optim as ro
from resilient_optim.kernels.cpu import lanes
from resilient_optim.kernels.probe import sample
from tests.kernels.targets import CPU, NOT_FINITE, mixed, parts, sprinkle

has = lanes.has_feature
wide = os.environ["WIDE"] == "1"  # LLVM splits vectors that the processor has no room for
lanes.has_feature = lambda name: wide if name == "avx512f" else has(name)
torch.manual_seed(0)
signatures = mixed("bfloat16"), mixed("bfloat16+8", "4")._replace(banded=True)
shapes = [(9, 512), (3, 320), (2, 300)], [(200, 16), (50, 12)]
updates = [sample(s, [0.25], shape, CPU) for s, some in zip(signatures, shapes) for shape in some]
for update in updates:
    sprinkle(update.grad, NOT_FINITE[2:3])
dispatch.run(updates)
adam = ro.Adam8bit([weight := torch.nn.Parameter(torch.randn(9, 520))], amsgrad=True)
for _ in range(3):  # its weights are computed in the second pass
    weight.grad = torch.randn(9, 520)
    adam.step()
torch.save([*map(parts, updates), [weight.data]], os.environ["RESULT"])
"""


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="for x86")
def test_the_same_bits_on_any_x86_processor(tmp_path):
    """This one, with and without the code that AVX-512 gets, and one that has only SSE2."""
    oldest = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": ""}
    results = []
    for number, (wide, processor) in enumerate([(0, {}), (1, {}), (0, oldest)]):
        places = {"RESULT": tmp_path / "result", "ROPTIM_CACHE_DIR": tmp_path / str(number)}
        script(SAMPLES, WIDE=wide, **places, **processor)
        results.append(torch.load(tmp_path / "result"))
    assert_identical(results[1], results[0])
    assert_identical(results[2], results[0])


@pytest.mark.parametrize("name", ["Adam8bit", "AdamW", "Lion", "MADGRAD", "SM3", "Automagic"])
def test_a_step_allocates_nothing_of_a_parameters_size(name):
    model = nn.Linear(1024, 512)
    optimizer = steps(model, getattr(ro, name)(model), range(1))
    with torch.profiler.profile(profile_memory=True) as profile:
        optimizer.step()
        torch.empty(100)
    largest = max(event.cpu_memory_usage for event in profile.events())
    assert 400 <= largest < model.weight.numel() // 16


def test_new_shapes_and_rates_compile_nothing(monkeypatch):
    steps(model := nn.Linear(64, 2), ro.Adam8bit(model), range(1))
    monkeypatch.delattr(dispatch.load("numba"), "compile_kernel")
    steps(model := nn.Linear(301, 7), ro.Adam8bit(model, lr=0.3, betas=(0.1, 0.2)), range(2))


def test_forked_children_and_data_loaders():
    script("""
        import signal
        torch.set_num_threads(2)
        torch.ones(1 << 20).sum()  # starts the OpenMP pool, which no child inherits

        def in_a_child():
            if (child := os.fork()) == 0:
                signal.alarm(120)
                step()
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0

        if sys.platform == "linux":
            assert "numba" not in sys.modules
            in_a_child()
        step()
        in_a_child()
        options = {"num_workers": 2, "multiprocessing_context": "fork"}
        for _ in torch.utils.data.DataLoader(range(3), collate_fn=lambda _: step(), **options):
            step()
    """)


def test_a_cache_that_is_warm_damaged_or_unwritable(tmp_path):
    script(
        """
        from pathlib import Path
        from resilient_optim.kernels.cpu import backend, compiler

        def compiles():
            '''Whether a process that had no kernel in memory would have to.'''
            backend._kernel.cache_clear()
            for name in [name for name in sys.modules if name.startswith("roptim_kernel_")]:
                del sys.modules[name]
            step()
            (module,) = (m for name, m in sys.modules.items() if name.startswith("roptim_kernel_"))
            return not module.kernel.cache_hits

        cache = compiler.cache_directory()
        assert [compiles(), compiles()] == [True, False]
        for suffix in "nbi", "nbc":
            (path,) = cache.rglob(f"*.{suffix}")
            path.write_bytes(path.read_bytes()[:40])
            assert [compiles(), compiles()] == [True, False]
            data = bytearray(path.read_bytes())
            data[data.find(b"ELF") + 200 if suffix == "nbc" else -30] ^= 1
            path.write_bytes(data)
            assert [compiles(), compiles()] == [True, False]
        (source,) = cache.glob("*.py")
        text = source.read_text()
        source.write_text(text.replace("first = stop", "first = last"))
        assert not compiles() and source.read_text() == text
        os.environ["ROPTIM_CACHE_DIR"] = str(path / "beneath a file")
        assert [compiles(), compiles()] == [True, True]
        assert not list(Path(compiler.__file__).parent.rglob("*.nb?"))
        """,
        ROPTIM_CACHE_DIR=tmp_path,
    )


def test_processes_that_share_a_damaged_cache_all_mend_it(tmp_path):
    script(
        """
        from resilient_optim.kernels.cpu import compiler

        def in_children(count, cached=False):
            for _ in range(count):
                if os.fork() == 0:
                    step()
                    (name,) = (name for name in sys.modules if name.startswith("roptim_kernel_"))
                    os._exit(cached and not sys.modules[name].kernel.cache_hits)
            assert [os.wait()[1] for _ in range(count)] == [0] * count

        in_children(2)
        for path in compiler.cache_directory().rglob("*.nbc"):
            data = path.read_bytes()
            code = data.index(b"ELF") + 63
            path.write_bytes(data[:code] + bytes(1024) + data[code + 1024 :])
        in_children(3)
        in_children(1, cached=True)
        """,
        ROPTIM_CACHE_DIR=tmp_path,
    )


def test_a_processor_without_avx2_gives_the_same_bits(tmp_path):
    script(
        """
        from tests.kernels import test_codecs, targets
        for code in "signed", "positive", "float16":
            test_codecs.test_kernels_store_the_same_bits(targets.Target("numba", targets.CPU), code)
        """,
        NUMBA_CPU_NAME="generic",
        ROPTIM_CACHE_DIR=tmp_path,
    )


def test_without_numba_the_torch_path_runs_and_says_so_once():
    output = script("""
        sys.modules["numba"] = None
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            step(), step()
            SampleContainer("signed", torch.ones(1000, 1000)).decode()
        print(*(warning.message for warning in caught), sep="\\n")
        try:
            dispatch.check_backend("numba", torch.device("cpu"))
        except ValueError as error:
            print(error)
    """)
    warning, refusal = output.splitlines()
    assert "slower torch path: Numba cannot be imported" in warning
    assert "Install numba" in refusal
