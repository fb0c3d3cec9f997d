"""One BLAS thread for each chain: more would fight the chains for the cores."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

import scipy.linalg  # noqa: F401  XLA calls its LAPACK, which must be loaded to be limited.
from threadpoolctl import ThreadpoolController

_pools = cache(ThreadpoolController)
_lock = threading.Lock()
_limit = ExitStack()
_users = 0


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Limit BLAS in the whole process. The last of several runs to end lifts the limit."""
    global _users
    with _lock:
        if _users == 0:
            _limit.enter_context(_pools().limit(limits=1, user_api="blas"))
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if _users == 0:
                _limit.close()
