import os
import sys

# Before torch is imported, and for every child process: the workers share the machine's cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# No cloud client may look for a metadata server.
os.environ["AWS_EC2_METADATA_DISABLED"] = os.environ["NO_GCE_CHECK"] = "true"

import pytest


def pytest_addoption(parser):
    parser.addoption(
        "--no-skips", action="store_true", help="fail a test that skips, unless it needs a GPU"
    )


def _refuse_skip(report, config):
    if report.skipped and config.getoption("--no-skips"):
        reason = report.longrepr[2]
        if not reason.endswith("needs a GPU"):
            report.outcome, report.longrepr = "failed", f"Under --no-skips: {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _refuse_skip((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _refuse_skip((yield), collector.config)


@pytest.fixture(autouse=True)
def _seeded():
    import torch

    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _without_overrides_in_bitsandbytes():
    """The Trainer leaves some in a global, where they apply by position to any later optimizer."""
    if library := sys.modules.get("bitsandbytes.optim"):
        library.GlobalOptimManager.get_instance().initialize()


@pytest.fixture(autouse=os.environ.get("TRITON_INTERPRET") == "1")
def _quick_interpreter(monkeypatch):
    """Triton's interpreter patches its language anew at each call inside a kernel, which is most of
    its time. Once for each launch and module does the same.
    """
    from triton.runtime import interpreter

    patch, launch, done = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        module = id(function.__globals__)
        return done[module] if module in done else done.setdefault(module, patch(function))

    def launch_afresh(*arguments, **options):
        done.clear()
        return launch(*arguments, **options)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
