"""The command line. Only what a command needs is imported, so that `--help` answers at once."""

from __future__ import annotations

import json
import textwrap
from typing import Any

import click

from ..core.files import write_text
from ..errors import UsageError
from ..version import __version__
from . import console, flags


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="fxguard", message="%(prog)s %(version)s")
def main() -> None:
    """Find the batch sizes at which a PyTorch model fails, repair it, and prove the repair."""


@main.command(epilog=flags.EPILOG)
@click.argument("models", nargs=-1, metavar="[MODEL]...")
@flags.applied(*flags.OF_A_MODEL, flags.META, *flags.OF_THE_OUTPUT, *flags.OF_THE_COMMAND)
def check(models: tuple[str, ...], **values: Any) -> None:
    """Find the batch sizes at which each MODEL fails. With none, check all that [tool.fxguard] lists."""
    from . import checking

    checking.run(models, values, repair=False)


@main.command(epilog=flags.EPILOG)
@click.argument("models", nargs=-1, metavar="[MODEL]...")
@flags.applied(*flags.OF_A_MODEL, *flags.OF_THE_OUTPUT, *flags.OF_THE_COMMAND)
@click.option("--save", type=click.Path(dir_okay=False), help="Write the patched model here, with torch.save.")
@click.option("--inplace", is_flag=True, help="Save the model with its own class, rather than as a GraphModule.")
def report(models: tuple[str, ...], **values: Any) -> None:
    """Find, repair and verify."""
    from . import checking

    checking.run(models, values, repair=True)


@main.command(epilog=flags.EPILOG)
@click.argument("model")
@flags.applied(*flags.OF_A_MODEL, *flags.OF_THE_COMMAND)
@click.option("--diff", is_flag=True, help="Print the edits as a patch, and write nothing.")
def fix(model: str, **values: Any) -> None:
    """Edit MODEL's source where a repair is an edit to one call. Each edit is verified first."""
    from . import fixing

    fixing.run(model, values)


_OF_A_COMMAND_LINE = [
    click.argument("words", nargs=-1, type=click.UNPROCESSED, metavar="SCRIPT [ARGUMENT]..."),
    click.option("-m", "is_a_module", is_flag=True, help="SCRIPT is a module, as for python -m."),
    *flags.SHARED_WITH_A_SCRIPT,
    *flags.OF_A_SCRIPT,
    *flags.OF_THE_OUTPUT,
    *flags.OF_THE_COMMAND,
]


@main.command("dry-run", epilog=flags.EPILOG_OF_A_SCRIPT, context_settings={"allow_interspersed_args": False})
@flags.applied(*_OF_A_COMMAND_LINE)
@click.option("--fix", is_flag=True, help="Write the edits that a second dry run shows to work.")
@click.option("--diff", is_flag=True, help="Print those edits as a patch, and write nothing.")
def dry_run(words: tuple[str, ...], is_a_module: bool, **values: Any) -> None:
    """Go through a whole training script, and compute only what is new. Nothing that it writes is kept."""
    from . import dry_running

    dry_running.run(("-m", *words) if is_a_module else words, values)


@main.command(epilog=flags.EPILOG_OF_A_RUN, context_settings={"allow_interspersed_args": False})
@flags.applied(*_OF_A_COMMAND_LINE)
def run(words: tuple[str, ...], is_a_module: bool, **values: Any) -> None:
    """Make a dry run, and then start the real job with the repairs. No file is edited."""
    from . import running

    running.run(("-m", *words) if is_a_module else words, values)


@main.command()
@click.argument("code")
def explain(code: str) -> None:
    """Describe one rule, by code or name."""
    from ..diagnose import registry

    with console.errors():
        rule = registry.lookup(code, registry.installed())
    paragraphs = [f"{rule.code} {rule.name}", *rule.explanation().split("\n\n")]
    console.show("\n\n".join(textwrap.fill(paragraph, 78) for paragraph in paragraphs))


@main.command()
def rules() -> None:
    """List the rules."""
    from ..diagnose import registry

    with console.errors():
        console.table(
            [(rule.code, rule.name, rule.title()) for rule in registry.installed()], ("code", "name", "finds")
        )


@main.command()
def zoo() -> None:
    """List the small faulty models, which are named zoo:NAME."""
    from ..diagnose import registry

    models = registry.bundled("models_zoo")
    entries = {name: models.load(name) for name in models.names()}
    console.table([(entry.code, name, entry.summary) for name, entry in entries.items()], ("shows", "name", "model"))


@main.command()
@click.argument("output", type=click.Path(dir_okay=False))
def probe(output: str) -> None:
    """Measure CUDA's size limits on this machine's GPU, and write them to OUTPUT.

    Use them with --set cuda-limit.limits=OUTPUT --set large-batch-norm.limits=OUTPUT.
    """
    import torch

    from ..diagnose import registry

    with console.errors():
        console.require_writable(output)
        if not torch.cuda.is_available():
            raise UsageError("the probe needs a CUDA GPU, and there is none")
        measured: dict[str, Any] = {}
        for rule in registry.installed():
            measured.update(rule.measure(lambda line: click.echo(line, err=True)))
        write_text(output, json.dumps(measured, indent=2))
