"""One BLAS thread for each chain: more would fight the chains for the cores."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import scipy.linalg  # noqa: F401  XLA calls its LAPACK, which must be loaded to be limited.
from threadpoolctl import ThreadpoolController

# The search for libraries holds the loader's lock while it waits for the GIL, and a thread that
# compiles can do the reverse. So it is made here, before any of leapjet's threads exists.
_pools = ThreadpoolController()
_lock = threading.Lock()
_limit = ExitStack()
_users = 0


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Limit BLAS in the whole process. The last of several runs to end lifts the limit."""
    global _users
    with _lock:
        if _users == 0:
            _limit.enter_context(_pools.limit(limits=1, user_api="blas"))
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if _users == 0:
                _limit.close()
