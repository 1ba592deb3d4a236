"""What is not plain data is left behind beside the state, and is never taken for damage."""

import argparse
import enum
import functools
import os
import pickle
import sys
import zipfile

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

from resilient_optim.schema.errors import CorruptCheckpointError, UnsupportedFormatError
from resilient_optim.serialization import foreign
from resilient_optim.serialization.foreign.parsing import archives
from resilient_optim.serialization.foreign.parsing.files import locate
from resilient_optim.tensors.portable import from_portable
from tests.serialization.foreign.cases import Twins, train, values

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


class Hub:
    class Mode(enum.Enum):
        FAST = 1

    class Part:
        pass

    def mean(self):
        pass

    @classmethod
    def make(cls):
        pass


class Settings(dict):
    pass


class Members(list):
    pass


class Wrapper(torch.Tensor):
    def __new__(cls):
        return torch.Tensor._make_wrapper_subclass(cls, (2,))

    @classmethod
    def __torch_dispatch__(cls, *arguments):
        raise NotImplementedError


def message_hub():
    hub = pytest.importorskip("mmengine.logging").MessageHub("hub")
    hub.update_scalar("loss", 1.0)
    return hub.state_dict()


def quantised(dtype):
    return torch.quantize_per_tensor(torch.ones(4), 0.1, 0, dtype)


OBJECTS = {
    "message hub": message_hub,
    "function": lambda: os.getcwd,
    "method": lambda: Hub().mean,
    "method of plain data": lambda: [].append,
    "class method called": lambda: Calls(Hub.make),
    "partial called": lambda: Calls(functools.partial(int, 1)),
    "nested class": Hub.Part,
    "enum": lambda: Hub.Mode.FAST,
    "dict subclass": lambda: Settings(a=1),
    "list subclass": lambda: Members([1]),
    "namespace": lambda: argparse.Namespace(kind=dict, mean=Hub().mean),
    "array": lambda: np.arange(3),
    "numpy generator": np.random.default_rng,
    "generator": torch.Generator,
    "module": lambda: torch.nn.Linear(2, 2),
    "storage": lambda: torch.ones(2).untyped_storage(),
    "sparse": lambda: torch.eye(2).to_sparse(),
    "csr": lambda: torch.eye(2).to_sparse_csr(),
    "nested": lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]),
    "qint8": lambda: quantised(torch.qint8),
    "quint4x2": lambda: quantised(torch.quint4x2),
    "meta": lambda: torch.ones(2, device="meta"),
    "complex128": lambda: torch.ones(2, dtype=torch.complex128),
    "complex32": lambda: torch.ones(2, dtype=torch.complex32),
    "e8m0": lambda: torch.ones(2).to(torch.float8_e8m0fnu),
    "bits": lambda: torch.ones(2, dtype=torch.uint8).view(torch.bits8),
    "wrapper": Wrapper,
}
WRITERS = {
    "zip": torch.save,
    "protocol 1": functools.partial(torch.save, pickle_protocol=1),
    "protocol 5": functools.partial(torch.save, pickle_protocol=5),
    "legacy": functools.partial(torch.save, _use_new_zipfile_serialization=False),
}


@pytest.fixture
def state():
    return train(torch.optim.AdamW(Twins().named_parameters())).state_dict()


@pytest.fixture
def file(tmp_path):
    return tmp_path / "a.pt"


def read(file, content, write=torch.save):
    write(content, file)
    snapshot = foreign.read(file)
    assert len(values(snapshot)) == 12
    return snapshot


@pytest.mark.parametrize("writer", ["zip", "protocol 5", "legacy"])
@pytest.mark.parametrize("kind", OBJECTS)
def test_beside_the_state_it_is_left_behind(file, state, kind, writer):
    snapshot = read(file, {"opt": state, "it": OBJECTS[kind](), "epoch": 3}, WRITERS[writer])
    assert list(snapshot.extras) == ["epoch"]
    assert [note.partition(":")[0] for note in snapshot.notes] == ["'it' is left behind"]


@pytest.mark.parametrize("kind", OBJECTS)
def test_as_a_slot_it_is_unsupported(file, state, kind):
    state["state"][0]["exp_avg"] = OBJECTS[kind]()
    with pytest.raises(UnsupportedFormatError):
        read(file, state)


@pytest.mark.parametrize(
    "layout",
    [
        lambda state, code: {"opt": state, "hook": code},
        lambda state, code: (state, code),
        lambda state, code: {"opts": [state, code]},
        lambda state, code: {"run": {"opt": state, "hook": code}},
        lambda state, code: {"run": {"opt": state, "hook": code}, "model": Twins().state_dict()},
    ],
)
def test_code_anywhere_beside_the_state_is_noted_and_not_run(tmp_path, file, state, layout):
    snapshot = read(file, layout(state, Calls(os.mkdir, str(tmp_path / "ran"))))
    assert sum("mkdir" in note for note in snapshot.notes) == 1
    assert not (tmp_path / "ran").exists()


def test_nothing_is_imported(tmp_path, file, state, monkeypatch):
    (tmp_path / "not_yet_imported.py").write_text("def make(): pass")
    monkeypatch.syspath_prepend(tmp_path)
    torch.save({"opt": state, "it": Calls(__import__("not_yet_imported").make)}, file)
    del sys.modules["not_yet_imported"]
    assert "not_yet_imported.make" in foreign.read(file).notes[0]
    assert "not_yet_imported" not in sys.modules


def test_a_scaler_that_is_not_plain_is_noted(tmp_path, state):
    torch.save(state, tmp_path / "optimizer.pt")
    torch.save({"scale": Hub().mean}, tmp_path / "scaler.pt")
    assert "scaler.pt is left behind" in foreign.read(tmp_path).notes[0]


@pytest.mark.parametrize("place", ["state", "parameter", "group"])
def test_an_object_in_place_of_a_dictionary_is_unsupported(file, state, place):
    holder, key = {
        "state": (state, "state"),
        "parameter": (state["state"], 0),
        "group": (state["param_groups"], 0),
    }[place]
    holder[key] = Settings(holder[key])
    with pytest.raises(UnsupportedFormatError, match="Settings"):
        read(file, state)


@pytest.mark.parametrize("writer", ["zip", "legacy"])
def test_views_are_read(file, state, writer):
    base = torch.randn(3, 4, dtype=torch.complex64)
    views = [base[1:, ::2].T, base[0].expand(2, 4), base[:0]]
    views += [base.conj(), base.clone().conj().imag]
    snapshot = read(file, {"opt": state, "views": views}, WRITERS[writer])
    assert all(map(torch.equal, from_portable(snapshot.extras["views"].load()), views))


def test_a_tensor_of_a_device_without_storages_is_read(file, state):
    rebuild = torch._utils._rebuild_device_tensor_from_cpu_tensor
    tensor = Calls(rebuild, torch.arange(2.0), torch.float32, "xla:0", False)
    snapshot = read(file, {"opt": state, "it": tensor})
    assert from_portable(snapshot.extras["it"].load()).tolist() == [0, 1]


def test_a_view_of_a_storage_is_read(file):
    class Early(pickle.Pickler):
        def persistent_id(self, value):
            view = "storage", torch.FloatStorage, "0", "cpu", 4, ("1", 1, 3)
            return view if value is Ellipsis else None

    with file.open("wb") as stream:
        for part in (torch.serialization.MAGIC_NUMBER, 1001, {}):
            pickle.dump(part, stream, 2)
        Early(stream, 2).dump(Calls(torch._utils._rebuild_tensor, ..., 1, (2,), (1,)))
        pickle.dump(["0"], stream, 2)
        stream.write((4).to_bytes(8, "little") + torch.arange(4.0).numpy().tobytes())
    assert archives.load(locate(file, None)).read().tolist() == [2, 3]


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", range(6))
def test_every_protocol(file, state, protocol, zipped):
    write = functools.partial(
        torch.save, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped
    )
    content = {"opt": state, "args": argparse.Namespace(a=1)}
    if protocol:
        assert len(read(file, content, write).notes) == 1
    else:
        with pytest.raises(UnsupportedFormatError, match="protocol 0"):
            read(file, content, write)


def test_tensors_that_pickle_itself_wrote_are_unsupported(file, state):
    file.write_bytes(pickle.dumps(state))
    with pytest.raises(UnsupportedFormatError, match="_load_from_bytes"):
        foreign.read(file)


def repack(file, change):
    with zipfile.ZipFile(file) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    change(members)
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)


def test_an_instance_of_a_class_that_code_makes_is_unsupported(file, state):
    torch.save(state, file)
    made = b"\x80\x02cdill._dill\n_create_type\n)R)\x81."
    repack(file, lambda members: members.update({"a/data.pkl": made}))
    with pytest.raises(UnsupportedFormatError, match="cannot be read without running"):
        foreign.read(file)


@pytest.mark.parametrize(
    "damage",
    [
        lambda members: members.pop("a/data/1"),
        lambda members: members.update({"a/data/1": b"1234"}),
        lambda members: members.update({"a/data.pkl": members["a/data.pkl"][:200]}),
        lambda members: members.update({"a/data.pkl": b"\x80\x02\xff."}),
    ],
)
def test_damage_stays_corrupt_whatever_the_checksums_say(file, state, damage):
    torch.save(state, file)
    repack(file, damage)
    with pytest.raises(CorruptCheckpointError):
        foreign.read(file)


@pytest.mark.parametrize("text", ["count,loss\n1,2\n", "(see the notes)\n"])
def test_text_is_not_taken_for_a_damaged_pickle(file, text):
    file.write_text(text)
    with pytest.raises(UnsupportedFormatError, match="not a checkpoint"):
        foreign.read(file)


def test_in_a_distributed_checkpoint(tmp_path, state):
    odd = {"wide": torch.ones(2, dtype=torch.complex128), "method": Hub().mean}
    dcp.save({"opt": state, **odd}, checkpoint_id=tmp_path, no_dist=True)
    snapshot = foreign.read(tmp_path)
    assert len(values(snapshot)) == 12 and not snapshot.extras
    assert sorted(note.split()[0] for note in snapshot.notes) == ["'method'", "'wide'"]
