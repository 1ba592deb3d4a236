"""Describe the public interface as JSON data, and compare two such descriptions.

`python -m tests.package.interface NAME` records it as tests/fixtures/released/interface-NAME.json.
"""

import dataclasses
import enum
import inspect
import json
import sys
import tempfile
from importlib import import_module
from pathlib import Path

import click
import pytest
import torch
from click.testing import CliRunner
from torch import nn

import resilient_optim as ro
from resilient_optim.cli import main
from tests.support import OURS, ROOT, shake

RELEASED = ROOT / "tests" / "fixtures" / "released"
DOCUMENTED = {
    "algos.cohorts": "CohortOptimizer",
    "algos.limits": "Limits",
    "algos.sharding": "gradient",
    "cli": "main",
    "demo.language_model": "LanguageModel batch tokens",
    "integrations.accelerate": "ResilientAccelerator",
    "integrations.lightning": "ResilientDDPStrategy ResilientStrategy ResilientStrategyMixin "
    "load_from_checkpoint",
    "integrations.transformers": "ResilientTrainer ResilientTrainerMixin",
    "kernels.ops": "Value cbrt maximum minimum sign sqrt where",
    "schema.slots": "FP32",
}
"""The import paths that the README, the manual and the examples show."""
REQUIRED = "required arguments"
"""The one list that may shrink and must not grow."""


def differences(released, current, path=""):
    """What a program that was written against `released` would miss. Additions are none."""
    if isinstance(released, dict) and isinstance(current, dict):
        for key, value in released.items():
            if key not in current:
                yield f"{path} {key} is gone"
            elif key == REQUIRED:
                yield from (f"{path} now needs {n}" for n in current[key] if n not in value)
            else:
                yield from differences(value, current[key], f"{path} {key}")
    elif isinstance(released, list) and isinstance(current, list):
        yield from (f"{path} {item} is gone" for item in released if item not in current)
    elif released != current:
        yield f"{path} was {released}, and is {current}"


# Python


def is_ours(kind):
    return kind.__module__.startswith("resilient_optim")


def signature(function):
    arguments = inspect.signature(function).parameters.values()
    described = {REQUIRED: []}
    for position, argument in enumerate(arguments):
        if argument.kind in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD):
            described["*" if argument.kind is argument.VAR_POSITIONAL else "**"] = {}
            continue
        facts = described[argument.name] = {}
        if argument.kind is not argument.KEYWORD_ONLY:
            facts["position"] = position
        if argument.default is argument.empty:
            described[REQUIRED].append(argument.name)
        else:
            facts["default"] = repr(argument.default)
    return described


def members(name, kind):
    """The constructor and the public members that this package gives a class."""
    bases = [b for b in kind.__mro__[1:] if b.__module__ == "builtins" or b.__name__ in ro.__all__]
    yield name, {"bases": [base.__name__ for base in bases]}
    if issubclass(kind, enum.Enum):
        yield f"{name} values", {member.name: member.value for member in kind}
        return
    own = {key for base in kind.__mro__ if is_ours(base) for key in vars(base)}
    if dataclasses.is_dataclass(kind):
        own |= {field.name for field in dataclasses.fields(kind)}
    for key in sorted(own):
        if not key.startswith("_") or key in ("__init__", "__enter__", "__exit__"):
            member = getattr(kind, key, None)
            yield f"{name}.{key}", signature(member) if inspect.isroutine(member) else {}


def names():
    found = {name: getattr(ro, name) for name in [*ro.__all__, "__version__"]}
    for module, listed in DOCUMENTED.items():
        loaded = import_module(f"resilient_optim.{module}")
        found |= {f"{module}.{name}": getattr(loaded, name) for name in listed.split()}
    for name, value in found.items():
        if isinstance(value, type) and is_ours(value):
            yield from members(name, value)
        else:
            yield name, signature(value) if inspect.isfunction(value) else {}


def attributes(instance):
    return [name for name in dir(instance) if not name.startswith("_")]


def small_model():
    torch.manual_seed(0)
    return nn.ModuleDict({"embed": nn.Embedding(6, 32), "q_proj": nn.Linear(32, 8)})


def objects(folder):
    """What the classes do not show: instances, and what a call returns or a hook is given."""
    for name in OURS:
        yield f"{name}() options", list(getattr(ro, name)(small_model()).defaults)
    model, cohorts = small_model(), []

    class Spy(ro.SM3):
        def update_cohort(self, cohort):
            cohorts.append(cohort)

    shake(model, Spy(model), 1)
    state = cohorts[0].first
    yield "a cohort", attributes(cohorts[0])
    yield "a parameter's state", attributes(state)
    yield "a container", attributes(state["accumulator_0"])
    yield "a shard", [n for n in ("sum", "max", "mean", "gather", "cut") if hasattr(state.shard, n)]
    with ro.CheckpointManager(folder / "objects", ro.AdamW(model), model) as run:
        run.save(1)
        yield "CheckpointManager()", attributes(run)
    report = ro.load(folder / "objects", ro.AdamW(model, lr=0.5), model)
    yield "an entry of a report", attributes(report.entries["embed.weight"])
    yield "a change in a report", attributes(report.hyperparameters[0])
    yield "Report.to_dict()", keys(report.to_dict())
    yield "MismatchError()", [n for n in vars(ro.MismatchError("")) if not n.startswith("_")]
    kinds = [field.name for field in dataclasses.fields(ro.Rules)]
    yield "a rules file", [kind for kind in kinds if ro.Rules.from_dict({kind: None})]


# The command line


def commands():
    for name in main.list_commands(click.Context(main)):
        params = main.get_command(click.Context(main), name).params
        arguments = [param for param in params if isinstance(param, click.Argument)]
        described = {REQUIRED: [], "arguments": {str(i): a.nargs for i, a in enumerate(arguments)}}
        for param in params:
            label = f"argument {arguments.index(param)}" if param in arguments else param.opts[-1]
            if param.required:
                described[REQUIRED].append(label)
            for flag in () if param in arguments else param.opts:
                described[flag] = {
                    "takes a value": not param.is_flag,
                    "repeats": [True] if param.multiple else [],
                    "choices": list(getattr(param.type, "choices", ())),
                }
                if isinstance(param.default, str | int | float):
                    described[flag]["default"] = param.default
        yield f"roptim {name}", described


CALLS = """
--version
-h
inspect run --stats --html page.html --json
inspect run/step-1 --json
inspect missing
inspect run --unknown
inspect non-finite --stats --json
diff run/step-1 run/step-1 --json
diff run/step-1 run/step-2 --json
diff run/step-1 non-finite --json
verify run --json
verify non-finite --json
convert run small --state bf16 --json
convert run small --state bf16
convert run lion --optimizer lion --json
convert run other --state unknown
diff run small --json
merge run/step-1 run/step-2 -o mean --mode average --json
merge run/step-1 run/step-2 -o union
migrate run grown --model grown.pt --json
export run release --config . --json
copy run copied --json
prune run
prune run --keep-last 1 --dry-run --json
"""


def keys(data):
    """The keys of JSON data, at every depth. Those of a list's items are put together."""
    if isinstance(data, dict):
        return {key: keys(value) for key, value in data.items()}
    merged = {}
    for item in data if isinstance(data, list) else ():
        merged |= keys(item)
    return merged


def outcomes(folder):
    """The exit status and the JSON keys of each call."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        model = small_model()
        optimizer = ro.Adam8bit(model)
        extras = {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1)}
        with ro.CheckpointManager("run", optimizer, model, extras=extras) as run:
            for step in (1, 2):
                shake(model, optimizer, 1)
                extras["scheduler"].step()
                run.save(step, {"loss": 1.0})
        Path("run/step-2/manifest.json.0123456789abcdef.tmp").touch()
        Path("config.json").write_text("{}")
        torch.save(model.state_dict() | {"embed.weight": torch.randn(7, 32)}, "grown.pt")
        model.q_proj.bias.data[0] = torch.nan
        ro.save("non-finite", optimizer, model)
        for call in CALLS.strip().splitlines():
            result = CliRunner().invoke(main, call.split(), catch_exceptions=False)
            printed = json.loads(result.stdout) if "--json" in call else None
            yield f"roptim {call}", {"status": result.exit_code, "keys": keys(printed)}


def describe(folder):
    return json.loads(
        json.dumps(dict([*names(), *objects(folder), *commands(), *outcomes(folder)]))
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        entries = describe(Path(scratch)).items()
    with open(RELEASED / f"interface-{sys.argv[1]}.json", "x") as file:
        lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries)
        file.write("{\n" + ",\n".join(lines) + "\n}\n")
