"""Make threads take turns at PyTensor's graphs, and at a user's Python code."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

from pytensor.graph.basic import Apply, Constant
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import Op

from leapjet.backend.upstream.pytensor import swap_folding_default
from leapjet.lowering.user_ops import runs_user_code

_PATIENCE_SECONDS = 0.1


class _GraphWork:
    """A thread may take this lock again. Under it, no user's Op is folded into a constant.

    Graphs are kept from call to call, so a folded Op would never be asked again. PyMC folds while
    it derives a density, and has no setting against that, so the default of all Ops is replaced
    for as long as the lock is held.
    """

    def __init__(self) -> None:
        self._lock = threading.Condition(threading.RLock())
        self._entries = 0

    def __enter__(self) -> None:
        self._lock.acquire()
        if not self._entries:
            self._default = swap_folding_default(_may_fold)
        self._entries += 1

    def __exit__(self, *_: object) -> None:
        self._entries -= 1
        if not self._entries:
            swap_folding_default(self._default)
        self._lock.release()

    def give_way(self) -> None:
        """Let other threads have the lock for a moment, if this thread holds it."""
        with suppress(RuntimeError):
            self._lock.wait(_PATIENCE_SECONDS)


def _may_fold(op: Op, fgraph: FunctionGraph, node: Apply) -> bool:
    return not (all(isinstance(x, Constant) for x in node.inputs) and runs_user_code(op))


GRAPH_WORK = _GraphWork()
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
        # The Op whose turn it is may be waiting to work on a graph.
        GRAPH_WORK.give_way()
    outer = DEPTH.set(depth + 1)
    try:
        yield
    finally:
        DEPTH.reset(outer)
        turn.release()
