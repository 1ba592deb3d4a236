"""The rules of `docs/architecture.md`: layers, no cycles, small folders, one meaning to a name."""

import ast
import re
from collections import defaultdict
from graphlib import TopologicalSorter

import pytest

from tests.support import ROOT

PACKAGE = ROOT / "resilient_optim"
LAYERS = {
    "": "cli integrations demo doctor checkpoint analysis serialization algos live migration "
    "adapters declarations containers tensors kernels schema _version",
    "serialization": "opening rules_file foreign exports writing runs format store progress",
    "serialization.foreign": "checking reader discovery toolkit naming positions plain_state "
    "models parsing",
}
"""By package, its members from the top down."""
PICKLE_ALIASES = {"algos.live.parking", "containers.refs"}


def name_of(file):
    return ".".join(file.relative_to(PACKAGE).with_suffix("").parts).removesuffix("__init__")


FILES = {name_of(file).rstrip("."): file for file in PACKAGE.rglob("*.py")}
TREES = {name: ast.parse(file.read_text()) for name, file in FILES.items()}


def imports_of(name):
    """The modules that one imports anywhere, also inside functions and for type checking."""
    folder = FILES[name].relative_to(PACKAGE).parts[:-1]
    for node in ast.walk(TREES[name]):
        if isinstance(node, ast.ImportFrom) and node.level:
            source = [*folder[: len(folder) + 1 - node.level], *filter(None, [node.module])]
            for alias in node.names:
                submodule = ".".join([*source, alias.name])
                yield submodule if submodule in FILES else ".".join(source)


IMPORTS = {name: set(imports_of(name)) for name in FILES}


@pytest.mark.parametrize("package", LAYERS)
def test_imports_point_down_the_layers(package):
    order, prefix = LAYERS[package].split(), f"{package}." if package else ""
    layers = {
        name: name.removeprefix(prefix).partition(".")[0]
        for name in FILES
        if name.startswith(prefix) and name not in ("", "__main__")
    }
    assert set(layers.values()) == set(order)
    upward = [
        f"{name} imports {other}"
        for name, layer in layers.items()
        for other in IMPORTS[name] & layers.keys()
        if order.index(layers[other]) < order.index(layer)
    ]
    assert upward == []


def test_there_is_no_import_cycle():
    assert set(TopologicalSorter(IMPORTS).static_order()) == set(FILES)


def test_only_pickles_use_the_old_import_paths():
    assert FILES.keys() >= PICKLE_ALIASES
    assert [name for name, imported in IMPORTS.items() if imported & PICKLE_ALIASES] == []


def test_no_folder_lists_more_than_18_modules():
    folders = {file.parent for file in FILES.values()}
    assert [folder for folder in folders if len(list(folder.glob("*.py"))) > 18] == []


def test_no_two_classes_share_a_name():
    modules = defaultdict(list)
    for name, tree in TREES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                modules[node.name.lstrip("_")].append(name)
    assert {kind: names for kind, names in modules.items() if len(names) > 1} == {}


def test_every_package_says_its_job_in_one_line():
    for folder in {file.parent for file in FILES.values()}:
        text = ast.get_docstring(ast.parse((folder / "__init__.py").read_text()))
        assert re.fullmatch(r".+\.", text.split("\n\n")[0]), folder


def test_the_folders_of_the_tests_mirror_the_package():
    tests = ROOT / "tests"
    folders = {".".join(file.parent.relative_to(tests).parts) for file in tests.rglob("test_*.py")}
    assert folders - FILES.keys() == {"package"}


def test_the_modules_that_the_architecture_page_names_exist():
    text = (ROOT / "docs" / "architecture.md").read_text()
    paths = set(re.findall(r"(?<![\w/.])(?:[a-z_]+/)+(?:[a-z_]+\.py|(?=`))", text))
    assert len(paths) > 30
    assert [p for p in paths if not ((PACKAGE / p).exists() or (ROOT / p).exists())] == []
