"""A progress bar for one count: redrawn in a terminal or notebook, an occasional line in a log."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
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


class Refits:
    """This is one display for fits that another library asks for, without telling their number."""

    def __init__(self, console: Console | None) -> None:
        self._console = console
        self._count, self._seconds, self._shown = 0, 0.0, -math.inf
        self._redraw: Callable[[Text], None] | None = None

    @contextmanager
    def one_more(self) -> Iterator[None]:
        """Count the fit that is made inside this."""
        console, started = self._console, time.monotonic()
        with ExitStack() as stack:
            if console and console.is_jupyter and not self._redraw:
                self._redraw = stack.enter_context(surface(console))
            if self._redraw:
                self._redraw(self._text(", one running"))
            elif console and console.is_terminal:
                # Nothing says which fit is the last, so the line cannot outlast its own.
                stack.enter_context(console.status(self._text(", one running")))
            yield
        self._count += 1
        self._seconds += time.monotonic() - started
        if self._redraw:
            self._redraw(self._text())
        elif console and not console.is_terminal and time.monotonic() - self._shown >= LOG_SECONDS:
            self._shown = time.monotonic()
            console.print(self._text())

    def _text(self, note: str = "") -> Text:
        return Text(f"Refits: {self._count} in {self._seconds:.1f} s{note}")
