"""Consoles that show text as text."""

from __future__ import annotations

import os
import sys
from typing import IO, TYPE_CHECKING

from rich.console import Console

if TYPE_CHECKING:
    from orchestrator.report.results import Results

_PIPED_WIDTH = 10_000  # nothing is wrapped in a log


class _Console(Console):
    """A sweep must not die because `head` or `tee` did, or because its terminal was closed."""

    def _check_buffer(self) -> None:
        try:
            super()._check_buffer()
        except OSError:
            self.on_broken_pipe()

    def on_broken_pipe(self) -> None:
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


def new_console(stderr: bool = False, file: IO[str] | None = None) -> Console:
    width = None if (file or (sys.stderr if stderr else sys.stdout)).isatty() else _PIPED_WIDTH
    return _Console(file=file, stderr=stderr, markup=False, emoji=False, highlight=False, width=width)


def show_results(console: Console, results: Results) -> None:
    from orchestrator.report import table

    console.print(table.to_terminal(results))
    console.print()
    for note in table.footnotes(results):
        console.print(note, soft_wrap=True)
