"""Imports run one way, rules see only the rule API, and a saved model loads none of the analysis."""

import ast
import importlib.util
import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import networkx as nx

import fxguard.rules

ROOT = Path(__file__).parents[2]
#: Each may import those before it.
LAYERS = [
    "version", "errors", "sizes", "grid", "batches", "repair", "core", "contract", "emit", "runtime", "rules", "report",
    "source", "confine", "isolate", "steps", "inputs", "record", "sweep", "diagnose", "verify", "engine", "script",
    "api", "backend", "testing", "callbacks", "cli", "passes", "nn", "__main__", "__init__",
]  # fmt: skip
ANALYSIS = [f"fxguard.{name}" for name in ("source", "record", "sweep", "diagnose", "verify", "report")]


def files(folder):
    return sorted((ROOT / folder).rglob("*.py"))


SOURCE = [*files("fxguard"), *files("passes")]


def imports(path, package, at_run_time=False):
    """The full name of all that a file imports, also inside functions."""
    tree = ast.parse(path.read_text("utf-8"))
    if at_run_time:
        tree.body = [node for node in tree.body if not ast.unparse(node).startswith("if TYPE_CHECKING")]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def test_imports_run_one_way():
    wrong = []
    for path in files("fxguard"):
        parts = path.relative_to(ROOT).with_suffix("").parts
        allowed = LAYERS[: LAYERS.index(parts[1]) + 1]
        for name in imports(path, ".".join(parts[:-1])):
            if name.startswith("fxguard.") and name.split(".")[1] not in allowed:
                wrong.append(f"{'/'.join(parts)} imports {name}")
    assert wrong == []


def test_built_in_rules_import_only_the_rule_api_and_their_own_package():
    api = {f"fxguard.rules.{name}" for name in fxguard.rules.__all__}
    helpers = {f"fxguard.rules.{path.stem}" for path in files("fxguard/rules")}
    libraries = {"torch", "numpy", *sys.stdlib_module_names}
    wrong = []
    for path in filter(has_code, files("passes")):
        parts = path.relative_to(ROOT).with_suffix("").parts
        # Under this name, a relative import that leaves the folder does not resolve.
        for name in imports(path, ".".join(parts[:-1])):
            is_public = name in api | helpers or (name.rpartition(".")[0] in helpers and "._" not in name)
            if not (is_public or name.startswith(f"passes.{parts[1]}.") or name.split(".")[0] in libraries):
                wrong.append(f"{path.relative_to(ROOT)} imports {name}")
    assert wrong == []


def classes(path):
    return [node.name for node in ast.parse(path.read_text("utf-8")).body if isinstance(node, ast.ClassDef)]


def has_code(path):
    """A file that only imports is there for the saved models that name its path."""
    return any(isinstance(node, (ast.ClassDef, ast.FunctionDef)) for node in ast.parse(path.read_text("utf-8")).body)


def test_no_files_import_each_other():
    modules = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in SOURCE}
    graph = nx.DiGraph()
    for module, path in modules.items():
        for name in imports(path, module.rpartition(".")[0], at_run_time=True):
            owner = name.rpartition(".")[0]
            targets = [name, f"{name}.__init__", owner, f"{owner}.__init__"]
            graph.add_edges_from([(module, target) for target in targets if target in modules][:1])
    assert [sorted(part) for part in nx.strongly_connected_components(graph) if len(part) > 1] == []


def test_no_two_classes_have_one_name():
    counts = Counter(name for path in SOURCE for name in classes(path))
    assert [name for name, count in counts.items() if count > 1] == []


LOAD_AND_RUN = """
import io, json, sys, torch

saved = torch.load(sys.argv[1], weights_only=False)
for content, inputs, _ in saved.values():
    torch.load(io.BytesIO(content), weights_only=False)(*inputs)
print(json.dumps([len(saved), list(sys.modules)]))
"""


def test_a_saved_model_loads_none_of_the_analysis():
    command = [sys.executable, "-c", LOAD_AND_RUN, str(ROOT / "tests" / "stored" / "repairs-1.pt")]
    done = subprocess.run(command, cwd=ROOT / "tests", capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    count, loaded = json.loads(done.stdout)
    assert count > 0 and "fxguard.passes.tail_split.rule" in loaded
    assert [name for name in (*ANALYSIS, "networkx", "jinja2", "tabulate", "parso") if name in loaded] == []
