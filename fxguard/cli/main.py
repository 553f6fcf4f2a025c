"""The command line. Only what a command needs is imported, so that `--help` answers at once."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from ..core.files import atomic
from ..errors import UsageError
from ..report.suffixes import SUFFIXES
from ..version import __version__
from . import notation
from .request import Request

SAFE, FAILS, USAGE, UNDECIDED, INTERRUPTED = 0, 1, 2, 3, 130
_POSITIVE = click.IntRange(min=1)
_EPILOG = """\b
MODEL is package.module:name, path/to/file.py:name, zoo:NAME,
torchvision:NAME, timm:NAME or hf:ID. A name is an instance, a class, or a
factory that returns a model or (model, example).

Exit status: 0 safe, 1 fails, 2 bad usage, 3 undecided."""
_FLAGS = [
    click.argument("model"),
    click.option(
        "-i",
        "--input",
        "inputs",
        multiple=True,
        metavar="SHAPE",
        help="One sample's shape: 3x224x224, 128xBx64, input_ids=128:int64. Repeat for more inputs.",
    ),
    click.option(
        "--loader", metavar="MODULE:NAME", help="A DataLoader, or a function that makes one. Replaces --input."
    ),
    click.option("--loss", metavar="MODULE:NAME", help="loss(output, target). The last input is its target."),
    click.option("--step", metavar="MODULE:NAME", help="step(model, batch), which returns the loss."),
    click.option("-b", "--batch", metavar="SIZES", help="256 (every size up to it; the default), 1-256 or 1,2,117."),
    click.option(
        "--axis",
        "axes",
        multiple=True,
        metavar="NAME=SIZES",
        help="Another axis, which is a letter in a shape: -i Bx3xSxS --axis S=32-512. Repeat for more.",
    ),
    click.option(
        "--dims",
        multiple=True,
        metavar="PATTERN",
        help='Where the axes lie in an example that the model brings: "batch _ S S". Repeat for each input.',
    ),
    click.option(
        "--dataset-size", type=_POSITIVE, metavar="N", help="Check only the sizes that an epoch at --batch produces."
    ),
    click.option("--drop-last", is_flag=True, help="The loader drops a short last batch."),
    click.option("--replicas", type=_POSITIVE, metavar="N", help="Devices that DataParallel spreads a batch over."),
    click.option(
        "--distributed", is_flag=True, help="The replicas are ranks with a DistributedSampler; --batch is per rank."
    ),
    click.option("--batch-dim", type=int, metavar="AXIS", help="Where the batch axis goes, for shapes without B."),
    click.option(
        "--example-size", type=_POSITIVE, metavar="N", help="The batch size of the example, if only one works."
    ),
    click.option(
        "-a", "--arg", "arguments", multiple=True, metavar="NAME=VALUE", help="An argument for the class or factory."
    ),
    click.option(
        "--weights", type=click.Path(exists=True, dir_okay=False), help="A state dict, loaded without running code."
    ),
    click.option("--mode", type=click.Choice(["both", "train", "eval"]), help="Default: both."),
    click.option("--device", metavar="DEVICE", help="Where real runs happen. Default: cuda if present, else cpu."),
    click.option("--target", type=click.Choice(["cpu", "cuda"]), help="Whose kernel limits count. cuda needs no GPU."),
    click.option("--select", multiple=True, metavar="RULES", help="Only these rules, by code or name."),
    click.option("--ignore", multiple=True, metavar="RULES", help="Not these rules."),
    click.option("--rule", "rules", multiple=True, metavar="MODULE:CLASS", help="A rule of your own."),
    click.option(
        "--set", "settings", multiple=True, metavar="RULE.SETTING=VALUE", help="Such as batch-norm.gradient=stop."
    ),
    click.option(
        "--time-limit", type=click.FloatRange(min=0), metavar="SECONDS", help="For the whole check. Default: 300."
    ),
    click.option(
        "--timeout",
        type=click.FloatRange(min=0, min_open=True),
        metavar="SECONDS",
        help="Count one run as hung after this long.",
    ),
    click.option("--memory", metavar="SIZE", help="Estimate the largest batch that fits, as in 12GiB."),
    click.option(
        "--optimizer", metavar="NAME", help="Make that estimate for a training step with sgd, adam and so on."
    ),
    click.option(
        "-f",
        "--format",
        type=click.Choice(sorted(set(SUFFIXES.values()))),
        help="Default: from --output's suffix, else text.",
    ),
    click.option(
        "-o",
        "--output",
        "outputs",
        multiple=True,
        type=click.Path(dir_okay=False, allow_dash=True),
        help="Write the report here. Repeat for more formats.",
    ),
    click.option("--debug", is_flag=True, help="Show tracebacks."),
]


def _flags(command: Callable[..., Any]) -> Callable[..., Any]:
    for flag in reversed(_FLAGS):
        command = flag(command)
    return command


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="fxguard", message="%(prog)s %(version)s")
def main() -> None:
    """Find the batch sizes at which a PyTorch model fails, repair it, and prove the repair."""


@main.command(epilog=_EPILOG)
@_flags
@click.option("--meta", is_flag=True, help="Build the model on the meta device, with no memory for weights.")
def check(**flags: Any) -> None:
    """Find the batch sizes at which MODEL fails."""
    _run(flags, repair=False)


@main.command(epilog=_EPILOG)
@_flags
@click.option("--save", type=click.Path(dir_okay=False), help="Write the patched model here, with torch.save.")
@click.option("--inplace", is_flag=True, help="Save the model with its own class, rather than as a GraphModule.")
def report(**flags: Any) -> None:
    """Find, repair and verify."""
    _run(flags, repair=True)


@main.command()
@click.argument("code")
def explain(code: str) -> None:
    """Describe one rule, by code or name."""
    from ..diagnose import registry

    with _errors():
        rule = registry.lookup(code, registry.installed())
    paragraphs = [f"{rule.code} {rule.name}", *rule.explanation().split("\n\n")]
    _print("\n\n".join(textwrap.fill(paragraph, 78) for paragraph in paragraphs))


@main.command()
def rules() -> None:
    """List the rules."""
    from ..diagnose import registry

    with _errors():
        _table([(rule.code, rule.name, rule.title()) for rule in registry.installed()], ("code", "name", "finds"))


@main.command()
def zoo() -> None:
    """List the small faulty models, which are named zoo:NAME."""
    from ..diagnose import registry

    models = registry.bundled("models_zoo")
    entries = {name: models.load(name) for name in models.names()}
    _table([(entry.code, name, entry.summary) for name, entry in entries.items()], ("shows", "name", "model"))


@main.command()
@click.argument("output", type=click.Path(dir_okay=False))
def probe(output: str) -> None:
    """Measure CUDA's size limits on this machine's GPU, and write them to OUTPUT.

    Use them with --set cuda-limit.limits=OUTPUT --set large-batch-norm.limits=OUTPUT.
    """
    import torch

    from ..diagnose import registry

    with _errors():
        _require_writable(output)
        if not torch.cuda.is_available():
            raise UsageError("the probe needs a CUDA GPU, and there is none")
        measured: dict[str, Any] = {}
        for rule in registry.installed():
            measured.update(rule.measure(lambda line: click.echo(line, err=True)))
        with atomic(output) as stream:
            stream.write(json.dumps(measured, indent=2).encode())


def _run(flags: dict[str, Any], repair: bool) -> None:
    from ..report import text
    from ..report.model import fails_anywhere
    from . import supervisor

    with _errors(flags["debug"]), contextlib.ExitStack() as files:
        request, save = _request(flags, repair), flags.get("save")
        outputs = {
            path: flags["format"] or SUFFIXES.get(Path(path).suffix.lower(), "text")
            for path in flags["outputs"]
            if path != "-"
        }
        paths = [*outputs, *filter(None, [save])]
        for path in paths:
            _require_writable(path)
        if len({os.path.abspath(p) for p in (*paths, flags["weights"] or "")}) <= len(paths):
            raise UsageError("--output, --save and --weights must name different files")
        if save:  # the worker fills a hidden file, which takes the real name only once it is whole
            files.enter_context(contextlib.suppress(_NotSaved))
            request = replace(request, save=files.enter_context(atomic(save)).name)
        try:
            result, unsaved = supervisor.run(request, flags["timeout"])
        except supervisor.WorkerError as error:
            _fail(f"internal error: {error}. Run again with --debug for the traceback", UNDECIDED)
        for path, format in outputs.items():
            result.save(path, format)
        format = flags["format"] if not outputs or "-" in flags["outputs"] else None
        colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
        _print(text.render(result, colour) if format in (None, "text") else result.render(format).rstrip("\n"), format)
        status = SAFE if result.ok else FAILS if fails_anywhere(result) or not result.parity_holds else UNDECIDED
        if save and (unsaved or not result.parity_holds):
            click.echo(f"fxguard: {save} was not written: {unsaved or 'parity is broken'}", err=True)
            status = status or USAGE
            raise _NotSaved
    sys.exit(status)


class _NotSaved(Exception):
    pass


def _request(flags: dict[str, Any], repair: bool) -> Request:
    _require_references(flags)
    if not _is_reference(flags["model"]):
        raise UsageError(
            f"cannot read {flags['model']!r} as a model: write package.module:name, file.py:name or zoo:NAME"
        )
    if flags.get("meta") and flags["weights"]:
        raise UsageError("--meta builds a model with no weights, so it cannot take --weights")
    options = {
        key: flags[key]
        for key in ("mode", "device", "target", "time_limit", "memory", "optimizer")
        if flags[key] is not None
    }
    for key in ("select", "ignore"):
        if flags[key]:
            options[key] = [name for text in flags[key] for name in text.split(",")]
    settings = dict(map(notation.assignment, flags["settings"]))
    if None in settings:
        raise UsageError(
            f"cannot read --set {settings[None]!r}: write RULE.SETTING=VALUE, as in batch-norm.gradient=stop"
        )
    if flags["batch_dim"] is not None and not flags["inputs"]:
        options["batch_dim"] = flags["batch_dim"]
    inputs = notation.inputs(list(flags["inputs"]), flags["batch_dim"])
    options.update({**_batch(flags), **_axes(flags, inputs), "settings": settings})
    return Request(
        flags["model"], repair, inputs, list(map(notation.assignment, flags["arguments"])), flags["weights"],
        flags.get("meta", False), flags["example_size"], list(flags["rules"]), options,
        inplace=flags.get("inplace", False), debug=flags["debug"], loader=flags["loader"], loss=flags["loss"],
        step=flags["step"],
    )  # fmt: skip


def _is_reference(text: str) -> bool:
    where, _, name = text.rpartition(":")
    return bool(where and name)


def _require_references(flags: dict[str, Any]) -> None:
    for flag in ("loader", "loss", "step"):
        if flags[flag] is not None and not _is_reference(flags[flag]):
            raise UsageError(f"cannot read --{flag} {flags[flag]!r}: write package.module:name or file.py:name")
    if flags["loader"] and (flags["inputs"] or flags["example_size"]):
        raise UsageError("--loader gives the example, so it cannot go with --input or --example-size")


def _batch(flags: dict[str, Any]) -> dict[str, Any]:
    from ..batches import Epoch, parse
    from ..sizes import SizeSet, union

    sizes = None if flags["batch"] is None else notation.sizes(flags["batch"])
    options: dict[str, Any] = {"replicas": flags["replicas"]} if flags["replicas"] else {}
    if flags["distributed"]:
        options["replicas"] = 1
    if flags["dataset_size"]:
        if not isinstance(sizes, int):
            raise UsageError("--dataset-size needs the run's one batch size: pass --batch, such as --batch 128")
        ranks = flags["replicas"] or 1 if flags["distributed"] else 1
        options["batch"] = Epoch(flags["dataset_size"], sizes, flags["drop_last"], ranks)
    elif flags["drop_last"]:
        raise UsageError("--drop-last describes an epoch: pass --dataset-size too")
    elif sizes is not None:
        options["batch"] = sizes if isinstance(sizes, int) else union(map(SizeSet, sizes))
    parse(options.get("batch", 1))
    return options


def _axes(flags: dict[str, Any], inputs: list[notation.InputSpec]) -> dict[str, Any]:
    from ..sizes import SizeSet, union

    options: dict[str, Any] = {}
    if axes := notation.axes(list(flags["axes"]), inputs):
        options["axes"] = {name: n if isinstance(n, int) else union(map(SizeSet, n)) for name, n in axes.items()}
    if flags["dims"] and inputs:
        raise UsageError("--dims cannot go with --input: write the axis into the shape, as in Bx3xSxS")
    if dims := flags["dims"]:
        options["dims"] = dims if len(dims) > 1 else dims[0]
    return options


def _require_writable(path: str) -> None:
    target = Path(path)
    if not target.parent.is_dir():
        raise UsageError(f"cannot write {path!r}: there is no folder {str(target.parent)!r}")
    if not target.exists() or target.is_file():
        try:
            with contextlib.suppress(_NotSaved), atomic(target):
                raise _NotSaved
        except OSError as error:
            raise UsageError(f"cannot write {path!r}: {error.strerror}") from error


@contextlib.contextmanager
def _errors(debug: bool = False) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        _fail("interrupted", INTERRUPTED)
    except BrokenPipeError:
        raise
    except (UsageError, OSError) as error:
        if debug and isinstance(error, OSError):
            raise
        _fail(str(error), USAGE)


def _fail(message: str, status: int) -> Any:
    from ..report.words import printable

    click.echo(f"fxguard: {printable(message)}", err=True)
    sys.exit(status)


def _table(rows: list[tuple[str, str, str]], headers: tuple[str, ...]) -> None:
    from tabulate import tabulate

    _print(tabulate(rows, headers, maxcolwidths=[None, 20, 48], disable_numparse=True))


def _print(text: str, format: str | None = None) -> None:
    """Print in whatever the console's code page can show."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    if not encoding.lower().startswith("utf"):
        if format in ("html", "markdown"):
            text = text.encode("ascii", "xmlcharrefreplace").decode()
        text = text.replace("…", "...")
    click.echo(text.encode(encoding, "backslashreplace").decode(encoding))
