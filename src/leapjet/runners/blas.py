"""One BLAS thread for each chain: more would fight the chains for the cores."""

from collections.abc import Iterator
from contextlib import contextmanager

import scipy.linalg  # noqa: F401  XLA calls its LAPACK, which must be loaded to be limited.
from threadpoolctl import ThreadpoolController

from leapjet.backend.settings import shared_by_threads

# The search for libraries holds the loader's lock while it waits for the GIL, and a thread that
# compiles can do the reverse. So it is made here, before any of leapjet's threads exists.
_pools = ThreadpoolController()


@shared_by_threads
@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Limit BLAS in the whole process. The last of several runs to end lifts the limit."""
    with _pools.limit(limits=1, user_api="blas"):
        yield
