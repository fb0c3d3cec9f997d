"""Limit BLAS to one thread for each of leapjet's own: more would fight those for the cores."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import scipy.linalg  # noqa: F401  XLA calls its LAPACK, which must be loaded to be limited.
from threadpoolctl import ThreadpoolController

# The search for libraries holds the loader's lock while it waits for the GIL, and a thread that
# compiles can do the reverse. So it is made here, before any of leapjet's threads exists.
_pools = ThreadpoolController()
_lock, _limits, _users = threading.Lock(), ExitStack(), list[None]()


@contextmanager
def blas_threads(count: int | None = 1) -> Iterator[None]:
    """Limit BLAS in the whole process. The last of several calls to end lifts the limits."""
    with _lock:
        if count is not None:
            _limits.enter_context(_pools.limit(limits=count, user_api="blas"))
        _users.append(None)
    try:
        yield
    finally:
        with _lock:
            _users.pop()
            if not _users:
                _limits.close()
