"""Imports run one way, rules see only the rule API, and a saved model loads none of the analysis."""

import ast
import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import fxguard.rules

ROOT = Path(__file__).parents[2]
#: Each may import those before it.
LAYERS = [
    "version", "errors", "sizes", "grid", "batches", "repair", "core", "contract", "emit", "runtime", "rules", "report",
    "source", "confine", "isolate", "steps", "inputs", "record", "sweep", "diagnose", "verify", "engine", "api",
    "backend", "testing", "callbacks", "cli", "passes", "nn", "__main__", "__init__",
]  # fmt: skip
ANALYSIS = [f"fxguard.{name}" for name in ("source", "record", "sweep", "diagnose", "verify", "report")]


def files(folder):
    return sorted((ROOT / folder).rglob("*.py"))


def imports(path, package):
    """The full name of all that a file imports, also inside functions."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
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


def test_built_in_rules_import_only_the_rule_api():
    api = {f"fxguard.rules.{name}" for name in fxguard.rules.__all__}
    libraries = {"torch", "numpy", *sys.stdlib_module_names}
    wrong = []
    for path in files("passes"):
        # Under this name, a relative import that leaves the folder does not resolve.
        for name in imports(path, ".".join(path.relative_to(ROOT).parts[:-1])):
            if name not in api and name.split(".")[0] not in {"passes", *libraries}:
                wrong.append(f"{path.relative_to(ROOT)} imports {name}")
    assert wrong == []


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
