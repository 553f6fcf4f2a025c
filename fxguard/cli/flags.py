"""The flags that several commands share. Those of a model are also the keys of its configuration."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import click

from ..report.suffixes import SUFFIXES

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]
_POSITIVE = click.IntRange(min=1)
EPILOG = """\b
MODEL is package.module:name, path/to/file.py:name, zoo:NAME,
torchvision:NAME, timm:NAME or hf:ID. A name is an instance, a class, or a
factory that returns a model or (model, example).

Exit status: 0 safe, 1 fails, 2 bad usage, 3 undecided."""
EPILOG_OF_A_SCRIPT = """\b
SCRIPT is a file, or any command that starts Python. All that follows it is
its own, so fxguard's options come first.

Exit status: 0 it ran to its end, 1 the real run would fail, 2 it cannot
start, 3 undecided."""
EPILOG_OF_A_RUN = """\b
SCRIPT is as for dry-run. fxguard prints to standard error only.

Exit status: the job's own, or 1 if it would fail and 2 if it cannot start."""
OF_A_MODEL = [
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
    click.option("--read", metavar="SIZE", help="How much of the loader's data to read: all, or 8GiB. Default: 2GiB."),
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
        "--weights", type=click.Path(exists=True), help="A checkpoint's file or folder. No code from it runs."
    ),
    click.option("--weights-key", metavar="KEY", help="Which copy to load from a file that has several, such as ema."),
    click.option("--mode", type=click.Choice(["both", "train", "eval"]), help="Default: both."),
    click.option("--device", metavar="DEVICE", help="Where real runs happen. Default: where the model is."),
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
]
META = click.option("--meta", is_flag=True, help="Build the model on the meta device, with no memory for weights.")
OF_THE_OUTPUT = [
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
    click.option("-v", "--verbose", is_flag=True, help="Also show nodes, graph diffs, parity and counts of sizes."),
]
OF_A_SCRIPT = [
    click.option("--gpus", type=_POSITIVE, metavar="N", help="Tell the script of N GPUs, and run it on the CPU."),
    click.option("--allow-network", is_flag=True, help="Let the script connect, as for a first download."),
    click.option("--unconfined", is_flag=True, help="Start even where the kernel has no guard against writes."),
]
OF_THE_COMMAND = [
    click.option(
        "--config",
        type=click.Path(exists=True, dir_okay=False),
        help="The file with [tool.fxguard]. Default: the nearest pyproject.toml that has it.",
    ),
    click.option("--no-config", is_flag=True, help="Read no configuration."),
    click.option("--debug", is_flag=True, help="Show tracebacks."),
]


def applied(*flags: Decorator) -> Decorator:
    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        for flag in reversed(flags):
            command = flag(command)
        return command

    return decorate


def by_key(*flags: Decorator) -> dict[str, click.Parameter]:
    """By the long name without its dashes."""
    parameters = click.command()(applied(*flags)(lambda: None)).params
    return {max(parameter.opts, key=len).removeprefix("--"): parameter for parameter in parameters}


#: Those of a model's flags that a dry run takes too.
SHARED_WITH_A_SCRIPT = [
    flag for flag in OF_A_MODEL if by_key(flag).keys() & {"read", "target", "select", "ignore", "set", "time-limit"}
]
