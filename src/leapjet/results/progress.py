"""The progress display: redrawn in a terminal or a notebook, a line now and then in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

import numpy as np
from rich.console import Console, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from leapjet.inference.blocks import Status

REDRAW_SECONDS = 0.2
LOG_SECONDS = 15.0
MOST_ROWS = 8


class _Clock:
    """The time left, from the pace of the current phase."""

    def __init__(self) -> None:
        self._phase, self._since, self._from = "", 0.0, 0

    def left(self, status: Status) -> str:
        now, done = time.monotonic(), int(status.draws.sum())
        if status.phase != self._phase:
            self._phase, self._since, self._from = status.phase, now, done
        remaining = status.total * len(status.draws) - done
        if remaining > 0 and done == self._from:
            return ""
        return str(
            timedelta(seconds=round(remaining * (now - self._since) / max(done - self._from, 1)))
        )


def _step(sizes: np.ndarray) -> str:
    return "" if np.isnan(sizes).any() else f"{np.median(sizes):.3g}"


def _table(status: Status, left: str, note: str) -> Table:
    chains = len(status.draws)
    headers = ("Chain", status.phase.capitalize(), "Draws", "Divergences", "Step size", "Time left")
    table = Table(*headers, box=None, caption=Text(note) if note else None, caption_justify="left")
    for group in np.array_split(np.arange(chains), min(chains, MOST_ROWS)):
        done = int(status.draws[group].min())
        divergences = int(status.divergences[group].sum())
        table.add_row(
            f"{group[0]}" + (f"-{group[-1]}" if len(group) > 1 else ""),
            ProgressBar(max(status.total, 1), done, width=24, complete_style="blue"),
            f"{done}/{status.total}",
            Text(str(divergences), "red" if divergences and status.phase != "tuning" else ""),
            _step(status.step_sizes[group]),
            left if group[0] == 0 else "",
        )
    return table


def _line(status: Status, left: str, note: str) -> Text:
    """Write the progress as one line, which leaves out what is not known yet."""
    step = _step(status.step_sizes)
    facts = [
        f"{status.phase}: {status.draws.min()}/{status.total} draws in {len(status.draws)} chains",
        f"{status.divergences.sum()} divergences",
        step and f"step size {step}",
        left and f"time left {left}",
    ]
    return Text(f"{', '.join(filter(None, facts))}{note and '; '}{note}")


@contextmanager
def display(
    enabled: bool, console: Console | None = None, note: Callable[[], str] = str
) -> Iterator[Callable[[Status], None]]:
    """Show the progress of a run, and give the function to report it to.

    `note` gives a line to show with it.
    """
    if not enabled:
        yield lambda status: None
        return
    console = console or Console()
    clock = _Clock()
    shown_at = -np.inf
    latest: Status | None = None
    with surface(console) as redraw:

        def draw(status: Status) -> None:
            if redraw:
                redraw(_table(status, clock.left(status), note()))
            else:
                console.print(_line(status, clock.left(status), note()), soft_wrap=True)

        def report(status: Status) -> None:
            nonlocal shown_at, latest
            is_new_phase = latest is None or status.phase != latest.phase
            latest = status
            interval = REDRAW_SECONDS if redraw else LOG_SECONDS
            if is_new_phase or time.monotonic() - shown_at >= interval:
                shown_at = time.monotonic()
                draw(status)

        try:
            yield report
        finally:
            if latest is not None:
                draw(latest)


@contextmanager
def surface(console: Console) -> Iterator[Callable[[RenderableType], None] | None]:
    """Give the function that redraws a display in a notebook or a terminal, or None in a log."""
    if console.is_jupyter:
        # Rich's own live display needs ipywidgets there.
        from IPython.display import DisplayHandle

        handle = DisplayHandle()
        handle.display(Text(""))
        yield handle.update
    elif console.is_terminal and not console.is_dumb_terminal:
        with Live(console=console, auto_refresh=False) as live:
            yield lambda shown: live.update(shown, refresh=True)
    else:
        yield None
