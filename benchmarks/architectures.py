"""Hold fxguard against eager runs, on a small member of every family of models in several libraries.

    python benchmarks/architectures.py [--second-axis] [--again OUTCOME] [--summary] [NAME_PREFIX ...]

Each model's row is added to a file, and a later run skips the models that have one. Prints the totals, and exits with 1
if any model is wrong. Needs the `models` extra. docs/libraries.md has the method.
"""

from __future__ import annotations

import os

os.environ["HF_HUB_OFFLINE"] = "1"  # before transformers is imported, since some configurations fetch a backbone's

import argparse
import dataclasses
import functools
import gc
import subprocess
import sys
import warnings
import zlib
from collections.abc import Callable
from pathlib import Path

from libraries import from_timm, from_torchvision, from_transformers, judge, listed, results, worker
from libraries.results import Outcome
from libraries.subject import Subject

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "build" / "architectures"
TIME_LIMIT = 120
WARM_UP = "transformers/llama"


def builders() -> dict[str, Callable[[str], Subject]]:
    """Each takes the member that an earlier run chose, or nothing."""
    libraries = {
        "timm": (from_timm.families(), from_timm.build),
        "torchvision": (from_torchvision.families(), from_torchvision.build),
        "transformers": (from_transformers.families(), from_transformers.build),
        "smp": (list(listed.SMP_SIDES), listed.build_smp),
        "monai": (list(listed.MONAI), listed.build_monai),
        "pyg": (list(listed.GRAPH_NETWORKS), listed.build_pyg),
    }
    return {
        f"{library}/{family}": functools.partial(build, family)
        for library, (families, build) in libraries.items()
        for family in families
    }


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prefixes", nargs="*", help="such as timm/ or transformers/bert; default: every model")
    outcomes = [outcome.value for outcome in Outcome]
    parser.add_argument("--again", action="append", default=[], choices=[*outcomes, "all"], help="rerun these rows too")
    parser.add_argument("--second-axis", action="store_true", help="vary the side or the length too; much slower")
    parser.add_argument("--summary", action="store_true", help="run nothing")
    parser.add_argument("--time-limit", type=float, default=TIME_LIMIT, help="seconds for each transform")
    parser.add_argument("--results", type=Path, help="default: batch.jsonl or grid.jsonl in build/architectures/")
    options = parser.parse_args()
    options.results = options.results or RESULTS / ("grid.jsonl" if options.second_axis else "batch.jsonl")
    return options


def prepare(build: Callable[[str], Subject], member: str, second_axis: bool) -> Subject:
    subject = build(member)
    return subject if second_axis else subject.with_batch_alone()


def main() -> bool:
    options = arguments()
    build = builders()
    names = [name for name in build if name.startswith(tuple(options.prefixes or [""]))]
    rows = results.read(options.results)
    again = {outcome for outcome in Outcome if {outcome.value, "all"} & set(options.again)}
    due = [name for name in names if name not in rows or rows[name].outcome in again]
    if due and not options.summary:
        described = subprocess.run(["git", "describe", "--always", "--dirty"], cwd=ROOT, capture_output=True, text=True)
        judge.transform(prepare(build[WARM_UP], "", False), TIME_LIMIT)  # so that no worker pays for lazy imports
        gc.freeze()  # or each worker's collector would copy every page
        for name in sorted(due, key=lambda name: zlib.crc32(name.encode())):  # a part of a run is then a fair sample
            member = rows[name].member if name in rows else ""
            subject = functools.partial(prepare, build[name], member, options.second_axis)
            row = worker.run(name, subject, options.time_limit)
            rows[name] = dataclasses.replace(row, commit=described.stdout.strip())
            results.append(options.results, rows[name])
            print(rows[name], flush=True)
    print(results.summary(names, rows))
    return not any(rows[name].outcome in results.WRONG for name in names if name in rows)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    sys.exit(not main())
