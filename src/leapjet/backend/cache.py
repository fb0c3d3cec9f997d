"""Keep in memory the executables that have been compiled from one traced function."""

import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

import jax
from jax.stages import Compiled, Lowered

from leapjet.backend.executables import CompilerOptions, executable


class _Waiting(threading.local):
    """The work that begins when this thread next has a program ready for XLA."""

    def __init__(self) -> None:
        self.work: dict[ThreadPoolExecutor, Callable[[], object]] = {}

    def begin(self) -> None:
        while self.work:
            pool, work = self.work.popitem()
            pool.submit(work)


_waiting = _Waiting()


@contextmanager
def beside_the_next_program(work: Callable[[], object]) -> Iterator[None]:
    """Compile ahead on another thread, once this one has lowered its next program.

    Lowering holds the GIL and XLA does not, so work that began sooner would delay that program.
    The work may never begin, and its errors are dropped, so whoever needs it must ask again.
    """
    waiting = _waiting.work
    with ThreadPoolExecutor(1, "leapjet-compile") as pool:
        waiting[pool] = work
        try:
            yield
        finally:
            waiting.pop(pool, None)


class ExecutableKey(NamedTuple):
    """A key holds everything besides the traced function that an executable depends on."""

    purpose: str
    devices: Sequence[jax.Device]
    details: Hashable = ()


class ExecutableCache:
    """The cache compiles each executable once, however many threads ask for it."""

    def __init__(self) -> None:
        self._entries: dict[ExecutableKey, Compiled] = {}
        self._lock = threading.Lock()

    def get(
        self,
        key: ExecutableKey,
        lower: Callable[[], Lowered],
        cpu_options: CompilerOptions | None = None,
    ) -> Compiled:
        """Return the executable for `key`, and compile what `lower` gives if there is none yet."""
        with self._lock:
            if key not in self._entries:
                device, *others = key.devices
                lowered = lower()
                _waiting.begin()
                self._entries[key] = executable(lowered, device, cpu_options, others)
            _waiting.begin()
            return self._entries[key]
