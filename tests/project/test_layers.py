"""Who may import what."""

import ast
import re
from graphlib import TopologicalSorter

import pytest
from scripts import ROOT

from runtime.run_config import RunConfig

PACKAGES = ("corpus", "tokenizer", "saved_models", "training", "runtime", "inference")
SCRIPTS = {"data_process", "pretrain", "sft", "dpo", "chat", "eval", "compare", "export", "launcher"}
BASE = {"cli", "storage"}
# What each part may import, besides itself. The scripts may import any.
BELOW = {
    "model": set(),
    "cli": set(),
    "storage": {"cli"},
    "tokenizer": BASE,
    "corpus": BASE | {"tokenizer"},
    "saved_models": BASE | {"tokenizer", "model"},
    "training": BASE | {"tokenizer", "corpus", "model", "saved_models"},
    "runtime": BASE | {"tokenizer", "corpus", "model", "saved_models", "training"},
    "inference": BASE | {"tokenizer", "corpus", "model", "saved_models", "training", "runtime"},
}
OURS = {*PACKAGES, *SCRIPTS, *BELOW, "benchmarks", *(path.stem for path in ROOT.glob("benchmarks/*.py"))}


def read(*patterns):
    """Each file's text, by its module's name."""
    paths = sorted(path for pattern in patterns for path in ROOT.glob(pattern))
    return {".".join(path.relative_to(ROOT).with_suffix("").parts): path.read_text("utf-8") for path in paths}


SOURCE = read("*.py", *(f"{package}/**/*.py" for package in PACKAGES))
BENCHMARKS = read("benchmarks/*.py")


def part(name):
    return name.partition(".")[0]


def names_used(module, text):
    """The full names of all that a file imports from our code, or reads on what it has imported."""
    nodes, imported, used = list(ast.walk(ast.parse(text))), {}, set()
    for node in nodes:
        if isinstance(node, ast.Import):
            for alias in node.names:
                imported[alias.asname or part(alias.name)] = alias.name if alias.asname else part(alias.name)
                used.add(alias.name)
        elif isinstance(node, ast.ImportFrom):
            origin = ".".join(filter(None, [part(module) if node.level else None, node.module]))
            for alias in node.names:
                imported[alias.asname or alias.name] = f"{origin}.{alias.name}"
                used.add(f"{origin}.{alias.name}")
    for node in nodes:
        if isinstance(node, ast.Attribute):
            first, _, rest = ast.unparse(node).partition(".")
            if first in imported and rest.replace(".", "").isidentifier():
                used.add(f"{imported[first]}.{rest}")
    return {name for name in used if part(name) in OURS}


def private(module, name):
    words = set(name.split(".")) - {"_asdict", "_fields", "_make", "_replace"}  # a NamedTuple's are public
    return any(word.startswith("_") and not word.endswith("__") for word in words)


def against_the_layers(module, name):
    if part(module) in SCRIPTS:
        return part(name) == "benchmarks"
    return part(name) not in {part(module), *BELOW[part(module)]}


def breaches(rule, files):
    return "\n".join(
        f"{module}: {name}"
        for module, text in files.items()
        for name in sorted(names_used(module, text))
        if rule(module, name)
    )


def test_no_file_uses_anothers_private_name():
    assert not breaches(private, SOURCE | BENCHMARKS)


def test_imports_go_down_the_layers():
    assert not breaches(against_the_layers, SOURCE)


@pytest.mark.parametrize(
    "rule, module, text",
    [
        (private, "sft", "from cli import _printable"),
        (private, "sft", "import corpus._pairs"),
        (private, "benchmarks.speed", "from training import step as s\ns._attempt()"),
        (private, "training.step", "def f():\n    from .state import _shard"),
        (against_the_layers, "training.step", "from runtime.run import Run"),
        (against_the_layers, "runtime.run", "def f():\n    import pretrain"),
        (against_the_layers, "model", "from training import loss"),
    ],
)
def test_each_rule_notices_a_breach(rule, module, text):
    assert breaches(rule, {module: text})


def test_no_test_imports_another():
    for module, text in read("tests/**/*.py").items():
        assert not re.search(r"^\s*(from|import) test_", text, re.MULTILINE), module


def test_there_is_no_import_circle():
    def imported(module):
        names = names_used(module, SOURCE[module])
        return {other for other in SOURCE for name in names if f"{name}.".startswith(f"{other}.")} - {module}

    assert len(list(TopologicalSorter({name: imported(name) for name in SOURCE}).static_order())) == len(
        SOURCE
    )


def test_only_load_config_and_the_scripts_assign_to_a_runs_config():
    assigned = {
        f"{module}: {name}"
        for module, text in SOURCE.items()
        for name in re.findall(r"config\.(\w+) = ", text)
        if module not in (*SCRIPTS, "runtime.resume") and name in RunConfig.__dataclass_fields__
    }
    assert assigned == {"runtime.run_config: recipe"}  # a continued run's, which needs its place in the data
