"""A progress bar for one count: redrawn in a terminal or notebook, an occasional line in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from leapjet.results.progress import LOG_SECONDS, REDRAW_SECONDS, surface


@contextmanager
def tally(
    label: str, total: int | None, console: Console | None, unit: str = "draws"
) -> Iterator[Callable[[int], None]]:
    """Give the function that counts finished draws. Without a console, nothing is shown."""
    if console is None:
        yield lambda count: None
        return
    started = shown = time.monotonic()
    done = 0

    def show() -> None:
        seconds = time.monotonic() - started
        state = f"{done} {unit}" if total is None else f"{done}/{total} {unit}"
        if total is None or done == total:
            state += f" in {seconds:.1f} s"
        elif done:
            state += f", time left {timedelta(seconds=round(seconds * (total - done) / done))}"
        if redraw is None:
            console.print(Text(f"{label}: {state}"), soft_wrap=True)
            return
        row = Table.grid(padding=(0, 1))
        bar = [] if total is None else [ProgressBar(max(total, 1), done, width=24)]
        row.add_row(Text(label), *bar, Text(state))
        redraw(row)

    def advance(count: int) -> None:
        nonlocal done, shown
        done += count
        if time.monotonic() - shown >= (REDRAW_SECONDS if redraw else LOG_SECONDS):
            shown = time.monotonic()
            show()

    with surface(console) as redraw:
        if redraw:
            show()
        yield advance
        show()
