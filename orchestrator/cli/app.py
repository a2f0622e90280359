"""The commands and their flags. Each imports what it needs when it runs, which keeps `--help` quick."""

from __future__ import annotations

import io
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from orchestrator.errors import INTERRUPTED, BadInput, OrchestratorError

app = typer.Typer(
    help="Run AI-agent evaluations sealed, capped and scanned.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they show local variables, and one may be a key
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

SweepFile = Annotated[Path, typer.Argument(help="The sweep file.")]
Sandbox = Annotated[str | None, typer.Option(metavar="NAME", help="auto, bubblewrap, seatbelt or docker.")]


def _show_version(is_asked: bool) -> None:
    if is_asked:
        from importlib import metadata

        typer.echo(f"orchestrate {metadata.version('orchestrate')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


@app.command()
def sweep(
    file: SweepFile,
    out: Annotated[
        str | None, typer.Option(metavar="DIR", help="Where results go. Default: runs/NAME.")
    ] = None,
    sandbox: Sandbox = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check, show the plan and start nothing.")
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Spend real money without asking.")] = False,
) -> None:
    """Run a sweep. The same command again resumes it.

    Exits 0 when every attempt has a counted try, 1 when some have none, 2 on bad input and 130 when
    interrupted.
    """
    from orchestrator.cli.sweep import run_sweep

    raise typer.Exit(run_sweep(file, out, sandbox, dry_run, yes))


@app.command()
def results(
    out: Annotated[Path, typer.Argument(help="A sweep's output folder.")],
    as_json: Annotated[bool, typer.Option("--json", help="Every attempt and try, as JSON.")] = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Every try, as CSV.")] = False,
    as_markdown: Annotated[bool, typer.Option("--markdown", help="The table, as Markdown.")] = False,
) -> None:
    """Show a sweep's results."""
    from orchestrator.cli.terminal import new_console, show_results
    from orchestrator.report import table
    from orchestrator.report.results import load_results, to_csv, to_json
    from orchestrator.store.reader import Store

    forms = [
        form
        for form, is_asked in ((to_json, as_json), (to_csv, as_csv), (table.to_markdown, as_markdown))
        if is_asked
    ]
    if len(forms) > 1:
        raise BadInput("choose one of --json, --csv and --markdown")
    loaded = load_results(Store(out))
    if forms:
        sys.stdout.write(forms[0](loaded))
        sys.stdout.flush()
    else:
        show_results(new_console(), loaded)


@app.command()
def prepare(file: SweepFile, sandbox: Sandbox = None) -> None:
    """Build and pull what a sweep needs, ahead of it. Exits 1 if something failed."""
    from orchestrator.cli.prepare import run_prepare

    raise typer.Exit(run_prepare(file, sandbox))


@app.command()
def check(
    tasks: Annotated[list[Path], typer.Argument(metavar="TASK...", help="Task folders, or folders of them.")],
    sandbox: Sandbox = None,
    image: Annotated[
        str | None, typer.Option(metavar="NAME", help="For portable tasks on containers.")
    ] = None,
    allow: Annotated[
        list[str] | None, typer.Option(metavar="HOST", help="A host that tasks may reach.")
    ] = None,
) -> None:
    """Lint tasks, and run their reference and empty answers. Exits 1 on a problem, 2 on a bad task."""
    from orchestrator.cli.check import Options, run_check

    raise typer.Exit(run_check(tasks, Options(sandbox, image, allow or [])))


@app.command()
def clean(
    images: Annotated[bool, typer.Option("--images", help="Also remove the images that we built.")] = False,
) -> None:
    """Remove the containers, volumes and folders that ended runs left behind."""
    from orchestrator.cli.clean import run_clean

    raise typer.Exit(run_clean(images))


@app.command()
def init(folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where the copy goes.")]) -> None:
    """Make a working copy of the starter sweep and tasks."""
    from orchestrator.cli.starter import copy_starter

    typer.echo(f"Copied the starter. It needs no key and no network:\n  {copy_starter(folder)}")


@app.command()
def doctor() -> None:
    """Check that this machine can run a sweep. Exits 1 if not, saying what to do."""
    from orchestrator.cli.doctor import run_doctor

    raise typer.Exit(run_doctor())


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        app()
    except OrchestratorError as error:
        _fail(str(error), error.exit_code)
    except KeyboardInterrupt:
        _fail("interrupted", INTERRUPTED)
    except OSError as error:
        place = f"{os.fsdecode(error.filename)}: " if isinstance(error.filename, str | bytes | Path) else ""
        _fail(f"{place}{error.strerror or error}", 1)


def _fail(message: str, exit_code: int) -> None:
    print(f"orchestrate: {message}", file=sys.stderr)
    sys.exit(exit_code)
