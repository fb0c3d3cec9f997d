"""Locks, by which threads take turns at PyTensor's graphs and at a user's Python code."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

_PATIENCE_SECONDS = 0.1

GRAPH_WORK = threading.Condition(threading.RLock())
"""PyTensor changes graphs and its global settings in place, so one thread at a time uses it."""

DEPTH = ContextVar("leapjet_depth", default=0)
"""This counts the turns at a user's code that enclose the code that is running."""

_TURNS: dict[int, threading.Lock] = {}


@contextmanager
def user_code(depth: int) -> Iterator[None]:
    """Wait until no other thread runs a user's code, and keep the others out.

    All Ops share the turn, as they may share state. An Op may itself call a program that calls
    back on another thread. Such inner code runs within the outer turn, so it competes only with
    code of its own `depth`, which is the value of `DEPTH` where the program was called.
    """
    turn = _TURNS.setdefault(depth, threading.Lock())
    while not turn.acquire(timeout=_PATIENCE_SECONDS):
        # The Op whose turn it is may be waiting for the graphs, which this thread may hold.
        with suppress(RuntimeError):
            GRAPH_WORK.wait(_PATIENCE_SECONDS)
    outer = DEPTH.set(depth + 1)
    try:
        yield
    finally:
        DEPTH.reset(outer)
        turn.release()
