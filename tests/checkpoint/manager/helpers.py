import json
import threading
from contextlib import contextmanager
from unittest import mock

import pytest
from click.testing import CliRunner

import resilient_optim as ro
from resilient_optim.cli import main
from resilient_optim.serialization.store.local import LocalStore
from tools.campaigns.fuzz import sealed
from tools.campaigns.subject import Subject

strict = pytest.mark.filterwarnings("error::resilient_optim.ResilientOptimWarning")


def warns(match):
    return pytest.warns(ro.ResilientOptimWarning, match=match)


def advance(subject, run, count):
    """Train and save `count` steps. Returns the digest of each."""
    digests = {}
    for _ in range(count):
        run.save(subject.train())
        digests[subject.step] = subject.digest()
    run.wait()
    return digests


def filled(place, count, **options):
    subject = Subject()
    with subject.manager(place, **options) as run:
        return advance(subject, run, count)


def resumed(place, step=None):
    subject = Subject()
    return subject.resume(subject.manager(place), step).step, subject.digest()


def flip(directory, pattern="optimizer-*"):
    (path,) = directory.glob(pattern)
    data = path.read_bytes()
    path.write_bytes(data[:-2] + bytes([data[-2] ^ 1]) + data[-1:])


def edit_manifest(directory, edit):
    path = directory / "manifest.json"
    document = json.loads(path.read_bytes())
    edit(document)
    path.write_bytes(sealed(document))


def contents(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def roptim(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


@contextmanager
def held_at(method):
    """Stop the first background call of a store's method until the block ends.

    Yields an event that is set when the writer has got there.
    """
    arrived, go, original = threading.Event(), threading.Event(), getattr(LocalStore, method)

    def held(*args, **kwargs):
        if threading.current_thread() is not threading.main_thread() and not arrived.is_set():
            arrived.set()
            go.wait(60)
        return original(*args, **kwargs)

    with mock.patch.object(LocalStore, method, held):
        try:
            yield arrived
        finally:
            go.set()
