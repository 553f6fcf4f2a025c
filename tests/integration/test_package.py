"""The installed distribution, run from a folder that has a `passes/` and a `models_zoo/` of its own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.packaging
ROOT = Path(__file__).parents[2]


def run(*command, **options):
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_install_runs_the_main_job(way, tmp_path):
    pip, site, project = (sys.executable, "-m", "pip", "--quiet"), tmp_path / "site", tmp_path / "project"
    source = f"git+{ROOT.as_uri()}"
    if way == "wheel":
        shutil.copytree(ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
        run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, tmp_path / "source")
        (source,) = tmp_path.glob("*.whl")
    run(*pip, "install", "--no-deps", "--target", site, source)
    assert (site / "fxguard" / "py.typed").is_file()
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"bin", "fxguard"}
    for name in ("passes", "models_zoo"):
        (project / name).mkdir(parents=True)
        (project / name / "__init__.py").write_text("raise SystemExit('the user has a package of this name')")
    options = {"cwd": project, "env": {**os.environ, "PYTHONPATH": str(site)}}
    report = run(
        sys.executable, site / "bin" / "fxguard", "report", "zoo:point_cloud", "-b", "4", "-f", "html", **options
    )
    assert "Repaired: safe" in report and str(site / "fxguard" / "models_zoo") in report
